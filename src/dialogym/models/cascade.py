"""The two networks of Cai et al.: the masker, which makes a skeleton, and the generator, which completes it."""

from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from dialogym.corpus.text import PAD, UNK
from dialogym.models.network import BiEncoder, Network, Responder, State, masked_softmax, mean_state, recur
from dialogym.models.tokens import first_occurrences, lengths, occurs_in, trim
from dialogym.models.word_vectors import VECTOR_NORM, WordVectors

_MOST_PADDING, _GROUPS = 512, 3


class _WordBag(nn.Module):
    """The weighted sum of a set of word vectors (Cai et al., Eq. 2); zero for an empty set."""

    def __init__(self, embedding_size: int, state_size: int) -> None:
        super().__init__()
        self.word = nn.Linear(embedding_size, embedding_size, bias=False)
        self.state = nn.Linear(state_size, embedding_size, bias=False)
        self.score = nn.Linear(embedding_size, 1, bias=False)

    def forward(self, words: Tensor, members: Tensor, state: Tensor) -> Tensor:
        scores = self.score(torch.tanh(self.word(words) + self.state(state)[:, None])).squeeze(-1)
        return (masked_softmax(scores, members)[:, None] @ words).squeeze(1)


class Masker(Network):
    """Cai et al., Eq. 1–4.

    Eq. 4 is linear in the edit vector, which can thus only shift all of a response's words alike.
    With `word_marks`, each word's input also says whether it occurs in the query and in the
    retrieved query, so that the query can decide which words stay.
    """

    kind = "masker"

    def __init__(
        self,
        words: int,
        embedding_size: int,
        encoder_size: int,
        cell: str = "gru",
        word_marks: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.keep_sizes(locals(), "words embedding_size encoder_size cell word_marks dropout")
        self.embedding = nn.Embedding(words, embedding_size)
        self.marks = nn.Embedding(4, embedding_size) if word_marks else None
        if self.marks is not None:
            nn.init.normal_(self.marks.weight, std=0.1)
        self.encoder = BiEncoder(embedding_size, encoder_size, cell=cell)
        self.insertions = _WordBag(embedding_size, 2 * encoder_size)
        self.deletions = _WordBag(embedding_size, 2 * encoder_size)
        self.keep_word = nn.Linear(2 * encoder_size, 1)
        self.keep_edit = nn.Linear(2 * embedding_size, 1, bias=False)
        self.dropout = nn.Dropout(dropout)

    def edit_vector(self, query: Tensor, retrieved_query: Tensor, state: Tensor) -> Tensor:
        """Eq. 1: [B, 2 embedding_size], from the retrieved response's last state."""
        inserted = first_occurrences(query) & ~occurs_in(query, retrieved_query)
        deleted = first_occurrences(retrieved_query) & ~occurs_in(retrieved_query, query)
        insertions = self.insertions(self.embedding(query), inserted, state)
        return torch.cat([insertions, self.deletions(self.embedding(retrieved_query), deleted, state)], -1)

    def encode(self, query: Tensor, retrieved_query: Tensor, retrieved_response: Tensor) -> tuple[Tensor, Tensor]:
        """The states h_i [B, L, 2 encoder_size] and the edit vector z."""
        query, retrieved_query = trim(query), trim(retrieved_query)
        words = self.dropout(self.embedding(retrieved_response))
        if self.marks is not None:
            marks = occurs_in(retrieved_response, query) + 2 * occurs_in(retrieved_response, retrieved_query)
            words = words + self.marks(marks * (retrieved_response != UNK))
        states, last = self.encoder(words, lengths(retrieved_response))
        return self.dropout(states), self.dropout(self.edit_vector(query, retrieved_query, last))

    def keep_logits(self, states: Tensor, edit_vector: Tensor) -> Tensor:
        return (self.keep_word(states).squeeze(-1) + self.keep_edit(edit_vector)).float()

    def forward(self, query: Tensor, retrieved_query: Tensor, retrieved_response: Tensor) -> Tensor:
        """Eq. 4: the logit of keeping each word, shaped like `retrieved_response`; zero on padding."""
        logits = self.keep_logits(*self.encode(query, retrieved_query, trim(retrieved_response)))
        logits = nn.functional.pad(logits, (0, retrieved_response.shape[1] - logits.shape[1]))
        return logits * (retrieved_response != PAD)


def skeleton_loss(logits: Tensor, labels: Tensor, real: Tensor, keep_weight: float) -> Tensor:
    """Minus Eq. 7, summed over the `real` words of a batch. A word that the proxy skeleton keeps has `keep_weight`."""
    weights = real * (1 + (keep_weight - 1) * labels.float())
    return nn.functional.binary_cross_entropy_with_logits(logits, labels.float(), weights, reduction="sum")


@dataclass(frozen=True)
class DecoderState(State):
    """The two memory pools with their masks, and the LSTM's state."""

    query: Tensor
    query_mask: Tensor
    skeleton: Tensor
    skeleton_mask: Tensor
    hidden: Tensor
    cell: Tensor


S = TypeVar("S", bound=DecoderState)


class Generator(Responder):
    """Cai et al., Eq. 5–6. With an empty skeleton, it is a plain attention encoder-decoder.

    Where a memory slot is as wide as a word vector (sizes `smoke` and `small`), the slot has its word's
    vector added and the output layer shares the vectors. Copying is then learnt in minutes.

    If it `reads_earlier`, the query's memory gains a slot for each given word of the turns before the query.
    """

    kind = "generator"

    def __init__(
        self,
        words: int,
        embedding_size: int,
        encoder_size: int,
        decoder_size: int,
        layers: int = 1,
        dropout: float = 0.0,
        reads_earlier: bool = False,
    ) -> None:
        super().__init__()
        self.keep_sizes(locals(), "words embedding_size encoder_size decoder_size layers dropout reads_earlier")
        memory = 2 * encoder_size
        self.tied = memory == embedding_size
        self.embedding = nn.Embedding(words, embedding_size)
        self.query_encoder = BiEncoder(embedding_size, encoder_size, layers, dropout=dropout)
        self.skeleton_encoder = BiEncoder(embedding_size, encoder_size, layers, dropout=dropout)
        self.bridge = nn.Linear(2 * memory, layers * decoder_size)
        self.decoder = nn.LSTM(
            embedding_size, decoder_size, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0
        )
        self.keys = nn.Linear(decoder_size, 2 * memory, bias=False)  # W_q and W_t
        self.fuse = nn.Linear(decoder_size + memory, memory)  # W_c
        self.gate = nn.Linear(decoder_size + 2 * memory, memory)  # f_g
        self.output = nn.Linear(memory, words)
        if self.tied:
            self.output.weight = self.embedding.weight
        self.earlier = nn.Linear(embedding_size, 2 * memory) if reads_earlier else None
        self.dropout = nn.Dropout(dropout)

    def initialize(self, vectors: WordVectors) -> Self:
        """Start from the corpus's word vectors and word frequencies, on their device."""
        self.to(vectors.device)
        self.embedding.weight.data.copy_(vectors.weight * VECTOR_NORM)
        self.output.bias.data.copy_(vectors.frequencies.log())
        return self

    def as_printed(self) -> Self:
        """Without the layer for earlier turns, which the paper's generator lacks."""
        self.earlier, self.sizes["reads_earlier"] = None, False
        return self

    def start(self, query: Tensor, skeleton: Tensor, repeats: int = 1, earlier: Tensor | None = None) -> DecoderState:
        """Encode B skeletons, and B / `repeats` queries that each serve `repeats` skeletons in a row.

        `earlier` has each query's `Corpus.earlier_ids`.
        """
        queries = self._remember(self.query_encoder, query)
        if self.earlier is not None and earlier is not None:
            words, real = self.dropout(self.embedding(earlier)), earlier != PAD
            slots, summaries = self.earlier(words).chunk(2, -1)
            queries = [
                torch.cat([queries[0], slots + words if self.tied else slots], 1),
                torch.cat([queries[1], real], 1),
                queries[2] + mean_state(summaries, real),
            ]
        if repeats > 1:
            queries = [part.repeat_interleave(repeats, 0) for part in queries]
        return self._first_state(queries, self._remember(self.skeleton_encoder, skeleton))

    def log_likelihood(self, query: Tensor, skeleton: Tensor, response: Tensor) -> Tensor:
        """Cai et al., Eq. 8, for each row: [B]."""
        return self.likelihood(self.start(query, skeleton), response)

    def _first_state(self, queries: list[Tensor], skeletons: list[Tensor]) -> DecoderState:
        """Each memory is its slots, their mask and its summary."""
        hidden = torch.tanh(self.bridge(torch.cat([queries[2], skeletons[2]], -1)))
        hidden = hidden.view(len(hidden), self.decoder.num_layers, -1)
        return DecoderState(queries[0], queries[1], skeletons[0], skeletons[1], hidden, torch.zeros_like(hidden))

    def _remember(self, encoder: BiEncoder, ids: Tensor) -> list[Tensor]:
        ids = trim(ids)
        words = self.dropout(self.embedding(ids))
        states, last = encoder(words, lengths(ids))
        return [states + words if self.tied else states, ids != PAD, last]

    def read(self, state: DecoderState, inputs: Tensor) -> tuple[Tensor, DecoderState]:
        """Feed tokens [B, T] to the decoder. Gives y_t of Eq. 6, [B, T, memory], and the state after them."""
        decoded, after = self._decode(state, inputs)
        return self._mix(state, decoded), after

    def read_at(self, state: DecoderState, inputs: Tensor, places: Tensor) -> Tensor:
        """The same y_t, but only at one of each row's `places`: [B, memory]."""
        decoded, _ = self._decode(state, inputs)
        return self._mix(state, decoded[torch.arange(len(places), device=places.device), places, None])[:, 0]

    def follow(self, state: DecoderState, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """On the CPU, the short responses go apart from the long ones, or half of the work would be on padding."""
        counts = lengths(actions)
        if not counts.is_cpu or len(counts) * counts.max() - counts.sum() < _MOST_PADDING:
            return super().follow(state, actions)
        found = []
        for group in counts.argsort(stable=True).tensor_split(_GROUPS):
            features, rows, columns = super().follow(state.select(group), actions[group])
            found.append((features, group[rows], columns))
        features, rows, columns = map(torch.cat, zip(*found, strict=True))
        order = rows.argsort(stable=True)
        return features.index_select(0, order), rows[order], columns[order]

    def _decode(self, state: S, inputs: Tensor) -> tuple[Tensor, S]:
        before = (state.hidden.transpose(0, 1).contiguous(), state.cell.transpose(0, 1).contiguous())
        decoded, (hidden, cell) = recur(self.decoder, self._decoder_inputs(state, inputs), before)
        return decoded, replace(state, hidden=hidden.transpose(0, 1), cell=cell.transpose(0, 1))

    def _decoder_inputs(self, state: DecoderState, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens))

    def _mix(self, state: DecoderState, decoded: Tensor) -> Tensor:
        query_key, skeleton_key = self.keys(decoded).chunk(2, -1)
        query = attend(query_key, state.query, state.query_mask)
        skeleton = attend(skeleton_key, state.skeleton, state.skeleton_mask)
        joined = self.dropout(torch.cat([decoded, query], -1))
        gate = torch.sigmoid(self.gate(torch.cat([joined, skeleton], -1)))
        return skeleton.lerp(self.fuse(joined), gate)

    def _tempered(self, features: Tensor, temperature: float) -> Tensor:
        # The features are far fewer than the logits.
        return nn.functional.linear(features / temperature, self.output.weight, self.output.bias / temperature).float()


def attend(keys: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
    """Eq. 5: a context vector [B, T, memory] for each of the decoder's projected states."""
    return masked_softmax(keys.bmm(memory.mT), mask[:, None]).bmm(memory)
