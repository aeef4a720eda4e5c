"""The response weight of RGRW, which is how much each token of a query matters to its response, and its training."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.text import join
from dialogym.models.devices import autocast, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.hub import context_length, fetch, library
from dialogym.models.language import tidy
from dialogym.models.network import Network, in_chunks, masked_softmax, mean_state, once_each, sinusoids
from dialogym.models.tokens import pad
from dialogym.progress import Progress
from dialogym.settings import WeightTrainingSettings

_MOST_SUBWORDS = 126
"""A longer query is read in pieces of this many."""
_RESPONSE_TOKENS = 32
_MASKED_SHARE = 0.15
_CHUNK, _HELD_OUT = 128, 512


class ResponseWeight(Network):
    """RGRW, Eq. 1–5. It shares BERT's tokenizer, so that its weights line up with BERT's states.

    Its input is BERT's word vectors, frozen, so that a word that no training query has still has a meaning.
    """

    kind = "response-weight"

    def __init__(
        self, tokenizer: Any, tokens: int, vector_size: int, size: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.keep_sizes(locals(), "tokens vector_size size layers heads dropout")
        self.tokenizer = tokenizer
        self.vectors = nn.Embedding(tokens, vector_size).requires_grad_(False)
        self.project = nn.Linear(vector_size, size)
        self.dropout = nn.Dropout(dropout)
        layer = nn.TransformerEncoderLayer(size, heads, 4 * size, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(size), enable_nested_tensor=False)
        for name, weight in self.encoder.named_parameters():
            if name.endswith(("out_proj.weight", "linear2.weight")):
                nn.init.zeros_(weight)  # each state starts as its own token's, which its weight is then about
        self.summary = nn.Linear(size, size)  # W_s and b_s
        self.bitext = nn.Linear(size, vector_size, bias=False)  # W_bt

    def ids(self, queries: Sequence[str]) -> list[list[int]]:
        """Without special tokens. Of a long query, the last `_MOST_SUBWORDS` are kept."""
        rows = self.tokenizer(list(queries), add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return [row[-_MOST_SUBWORDS:] for row in rows]

    def forward(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The weights a [B, 1 + L] (Eq. 4), with 0 for q_0 and the padding, and q^a [B, size] (Eq. 5)."""
        scores, states, real = self._scores(rows)
        weights = masked_softmax(scores, real)
        return weights, (weights[:, None] @ states).squeeze(1)

    def _scores(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor]:
        ids = pad([[self.tokenizer.cls_token_id, *row] for row in rows], self.device)
        places = torch.arange(ids.shape[1], device=self.device)
        seen = places <= torch.tensor([*map(len, rows)], device=self.device)[:, None]
        words = self.project(self.dropout(self.vectors(ids)))
        states = self.encoder(words + 0.1 * sinusoids(places, words.shape[-1]), src_key_padding_mask=~seen)
        # Eq. 2, and e_i over the root of the width, without which the softmax saturates.
        scores = (states @ self.summary(states[:, 0])[..., None]).squeeze(-1) / math.sqrt(states.shape[-1])
        return scores.float(), states, seen & (places > 0)

    def entailment(self, queries: Tensor, responses: Tensor) -> Tensor:
        """Eq. 1, for q^a [B, size] and K response vectors each, [B, K, vector_size]: [B, K]."""
        return (responses @ self.bitext(queries)[..., None]).squeeze(-1) / math.sqrt(responses.shape[-1])

    @torch.no_grad()
    def of_words(self, sentences: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Each word's weight: the mean of its subwords', or 0 if it has none."""
        weights = []
        for start in range(0, len(sentences), _CHUNK):
            split = split_words(self.tokenizer, sentences[start : start + _CHUNK])
            rows = [sentence.ids for sentence in split]
            pieces = [row[at : at + _MOST_SUBWORDS] for row in rows for at in range(0, len(row), _MOST_SUBWORDS)]
            scores, _, real = self._scores(pieces or [[]])
            for sentence, own in zip(split, scores[real].cpu().split([*map(len, rows)]), strict=True):
                weights.append(sentence.word_means(own.softmax(0).numpy()))
        return weights

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.tokenizer.save_pretrained(folder / "tokenizer")

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        network = super().load(folder, tokenizer=None)
        network.tokenizer = library().AutoTokenizer.from_pretrained(folder / "tokenizer")
        return network


class SplitWords(NamedTuple):
    """A sentence's subwords. Subword `places[i]` overlaps word `owners[i]`; one such as `?!` overlaps two."""

    ids: list[int]
    places: np.ndarray
    owners: np.ndarray
    words: int

    def word_means(self, values: np.ndarray) -> np.ndarray:
        """From a value for each subword, or for the first of them."""
        known = self.places < len(values)
        counts = np.bincount(self.owners[known], minlength=self.words)
        return np.bincount(self.owners[known], values[self.places[known]], self.words) / np.maximum(counts, 1)


def split_words(tokenizer: Any, sentences: Sequence[Sequence[str]]) -> list[SplitWords]:
    """The subwords that training reads: those of the words joined as people write them.

    Words cannot be tokenized one by one, because a tokenizer like RoBERTa's makes the space part of the next subword.
    """
    texts = [join(word for word in words if word) for words in sentences]
    split = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
    return [*map(_aligned, sentences, texts, split["input_ids"], split["offset_mapping"])]


def _aligned(words: Sequence[str], text: str, ids: list[int], spans: Sequence[tuple[int, int]]) -> SplitWords:
    """Counts characters other than spaces, since joining changes only spaces and some first letters' case."""
    solid, owner_of = "".join(text.split()), list[int]()
    for number, word in enumerate("".join(word.split()) for word in words):
        written = word if solid.startswith(word, len(owner_of)) else word[0].upper() + word[1:]
        owner_of += [number] * len(written)
    before = np.cumsum([0, *(not character.isspace() for character in text)])
    pairs = [
        (place, owner)
        for place, (start, end) in enumerate(spans)
        # A subword that is only a space belongs to the next word.
        for owner in dict.fromkeys(owner_of[before[start] : max(before[end], before[start] + 1)])
    ]
    places, owners = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return SplitWords(ids, places, owners, len(words))


def bitext_loss(scores: Tensor, smoothing: float) -> Tensor:
    """Each row of Eq. 1's scores [B, 1 + K] has the real response first. It counts as much as its K negatives."""
    real = torch.zeros_like(scores)
    real[:, 0] = 1
    labels = real * (1 - smoothing) + smoothing / 2
    losses = nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    return (losses[:, 0].mean() + losses[:, 1:].mean()) / 2


def train_response_weight(
    corpus: Corpus,
    settings: WeightTrainingSettings,
    device: torch.device,
    progress: Progress,
    after_step: Callable[[ResponseWeight, int], None] | None = None,
) -> ResponseWeight:
    """Through a classifier of whether a response belongs to a query (RGRW, Section 3), on pairs of any length."""
    rng = seed_stage(settings.seed, "response weight")
    train = rng.permutation(corpus.critic_pairs)[: settings.weight_steps * settings.weight_batch]
    pairs = np.concatenate([train, corpus.split("validation")[:_HELD_OUT]]).tolist()
    bert, tokenizer = fetch(settings.rgrw_encoder, "encoder", "ForMaskedLM")
    table = bert.get_input_embeddings().weight.detach()
    shape = settings.weight_size, settings.weight_layers, settings.weight_heads, settings.weight_dropout
    weight = ResponseWeight(tokenizer, len(table), table.shape[1], *shape).to(device)
    weight.vectors.weight.copy_((table - table.mean(0)) / table.std())

    responses = [tidy(corpus.response(pair)) for pair in pairs]
    vectors = _response_vectors(bert.to(device), tokenizer, responses, len(train), settings, rng, progress)
    queries = weight.ids([tidy(corpus.query(pair)) for pair in pairs])

    def loss(rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        candidates = np.column_stack([rows, rng.integers(len(train), size=(len(rows), settings.weight_negatives))])
        scores = weight.entailment(weight([queries[row] for row in rows])[1], vectors[torch.from_numpy(candidates)])
        return bitext_loss(scores.float(), settings.label_smoothing)

    draws = Batches(np.array([*map(len, queries[: len(train)])]), settings.weight_batch, rng)
    fit(
        weight,
        autocast(device, settings.precision)(lambda: loss(next(draws), rng)),
        draws,
        stage="Train the response weight",
        steps=settings.weight_steps,
        rate=settings.weight_rate,
        clip_norm=settings.clip_norm,
        progress=progress,
        held_out_loss=lambda: loss(np.arange(len(train), len(pairs)), np.random.default_rng(0)),
        after_step=(lambda step: after_step(weight, step)) if after_step else None,
    )
    return weight


def _response_vectors(
    bert: Any,
    tokenizer: Any,
    responses: list[str],
    tuned_on: int,
    settings: WeightTrainingSettings,
    rng: np.random.Generator,
    progress: Progress,
) -> Tensor:
    """The standardised mean of BERT's states, once masked language modelling has tuned it on the first responses."""
    most = min(_RESPONSE_TOKENS, context_length(bert.config))
    tokens = partial(tokenizer, padding=True, truncation=True, max_length=most, return_tensors="pt")
    draws = Batches(np.array([*map(len, responses[:tuned_on])]), 32, rng)

    @autocast(bert.device, settings.precision)
    def loss() -> Tensor:
        batch = tokens([responses[row] for row in next(draws)], return_special_tokens_mask=True).to(bert.device)
        ids, real = batch["input_ids"], batch.pop("special_tokens_mask") == 0
        noise = torch.rand(ids.shape, device=ids.device) + ~real
        masked = noise <= noise.min().clamp(min=_MASKED_SHARE)
        batch["input_ids"] = ids.masked_fill(masked, tokenizer.mask_token_id)
        return bert(**batch, labels=ids.masked_fill(~masked, -100)).loss

    @torch.no_grad()
    def read(texts: Sequence[str]) -> Tensor:
        batch = tokens(texts).to(bert.device)
        with autocast(bert.device, settings.precision):
            states = bert.base_model(**batch).last_hidden_state.float()
        return mean_state(states, batch["attention_mask"])

    if settings.response_steps:
        fit(
            bert,
            loss,
            draws,
            stage="Tune BERT on responses",
            steps=settings.response_steps,
            rate=1e-3,  # for the output layer, which a sentence encoder comes without
            pretrained=list(bert.base_model.parameters()),
            clip_norm=settings.clip_norm,
            progress=progress,
        )
    vectors = once_each(lambda texts: in_chunks(read, texts, _CHUNK, "Encode the responses", progress), responses, len)
    return (vectors - vectors[:tuned_on].mean(0)) / vectors[:tuned_on].std(0).clamp(min=1e-6)
