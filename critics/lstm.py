"""The critic of Cai et al.: a two-way LSTM and a bilinear score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD, Vocabulary
from dialogym.critics.base import Dialogues, WordCritic, occurs, unread_share, with_other_rows
from dialogym.models.network import BiEncoder, by_length, soft_unit
from dialogym.models.tokens import MOST_TOKENS, encode, first_occurrences, lengths, pad
from dialogym.models.word_vectors import WordVectors

_GROUP = 64


class LstmCritic(WordCritic):
    """h_x^T M_D h_q (Cai et al., Eq. 12), where h is the LSTM's last hidden state.

    A small LSTM trained for minutes barely sees whether two turns share a topic. The `lexical` critic
    of the guarded recipe thus has two more terms: a bilinear score of the turns' weighted word vectors,
    and a learned function of the words that they share, which can favour some overlap and punish an echo.
    """

    kind = "lstm-critic"
    usual_rate = 4e-3

    def __init__(
        self,
        vocabulary: Vocabulary,
        embedding_size: int,
        encoder_size: int,
        max_length: int,
        lexical: bool,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.keep_sizes(locals(), "embedding_size encoder_size max_length lexical dropout")
        self.vocabulary, self.max_length = vocabulary, max_length
        self.embedding = nn.Embedding(len(vocabulary), embedding_size)
        self.encoder = BiEncoder(embedding_size, encoder_size)
        self.bilinear = nn.Linear(2 * encoder_size, 2 * encoder_size, bias=False)
        self.dropout = nn.Dropout(dropout)
        self.lexical = _Lexical(len(vocabulary), embedding_size) if lexical else None

    def start_from(self, vectors: WordVectors) -> "LstmCritic":
        self.embedding.weight.data.copy_(vectors.weight * 4)
        if self.lexical is not None:
            self.lexical.start_from(vectors)
        return self.to(vectors.device)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        queries = encode(self.vocabulary, [turns[-1] for turns in dialogues], self.max_length, self.device)
        texts = [text for row in candidates for text in row]
        # Training cuts long responses to save time. Scoring reads on, or the rest would be free.
        most = self.max_length if self.training else MOST_TOKENS
        responses = pad([self.vocabulary.encode(text)[:most] for text in texts], self.device)
        return self.score_ids(queries, responses.view(len(queries), -1, responses.shape[1]), in_batch)

    def unread(self, turns: Sequence[str], reply: str) -> float:
        return unread_share(reply, self.vocabulary.encode)

    def score_ids(self, queries: Tensor, candidates: Tensor, in_batch: bool = False) -> Tensor:
        """The same, for ids in this critic's vocabulary: [B, L] and [B, K, L']."""
        query, candidate = self._encode([queries, candidates.flatten(0, 1)])
        query, candidate = self.bilinear(query), candidate.view(*candidates.shape[:2], -1)
        own = (candidate @ query[..., None]).squeeze(-1)
        if self.lexical is not None:
            own = own + self.lexical(queries, candidates)
        if not in_batch:
            return own
        every = query @ candidate[:, 0].T
        if self.lexical is not None:
            every = every + self.lexical(queries, candidates[None, :, 0])
        return with_other_rows(own, every)

    def _encode(self, batches: Sequence[Tensor]) -> Sequence[Tensor]:
        width = max(batch.shape[1] for batch in batches)
        ids = torch.cat([nn.functional.pad(batch, (0, width - batch.shape[1])) for batch in batches])
        states = by_length(lambda rows: self.encoder(self.dropout(self.embedding(rows)), lengths(rows))[1], ids, _GROUP)
        return self.dropout(states).split([len(batch) for batch in batches])


class _Lexical(nn.Module):
    """The terms that read a turn as a set of words, so that repeating a word earns nothing."""

    vectors: Tensor

    def __init__(self, words: int, embedding_size: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(words, embedding_size))
        self.word_weights = nn.Parameter(torch.zeros(words))
        self.shared_weights = nn.Parameter(torch.zeros(words))
        self.topic = nn.Parameter(3 * torch.eye(embedding_size))
        self.overlap = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1, bias=False))

    def start_from(self, vectors: WordVectors) -> None:
        self.vectors.copy_(vectors.weight)
        self.word_weights.data.copy_(vectors.rarity())
        self.shared_weights.data.copy_(vectors.rarity())

    def forward(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """[B, K], for candidates [B, K, L], or [1, K, L] where all the queries have the same ones."""
        queries = queries * first_occurrences(queries)
        flat = candidates.flatten(0, 1)
        flat = flat * first_occurrences(flat)
        candidates = flat.view(candidates.shape)
        topics = self._topic(flat).view(*candidates.shape[:2], -1)
        topic = torch.einsum("bd,bkd->bk", self._topic(queries) @ self.topic, topics)

        shared = occurs(candidates, queries, len(self.vectors)).float()
        count = shared.sum(-1)
        weight = torch.einsum("bkl,bkl->bk", shared, self.shared_weights[candidates] * (candidates > END))
        shares = [count / lengths(candidates).clamp(min=1), count / lengths(queries).clamp(min=1)[:, None]]
        likeness = 4 * (shares[0] * shares[1]).square()  # near zero for all but an echo
        return topic + 4 * self.overlap(torch.stack([torch.tanh(weight), *shares, likeness], -1)).squeeze(-1)

    def _topic(self, ids: Tensor) -> Tensor:
        weights = self.word_weights[ids] * (ids != PAD)
        return soft_unit(nn.functional.embedding_bag(ids, self.vectors, mode="sum", per_sample_weights=weights))
