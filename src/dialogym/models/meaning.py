"""Retrieval by meaning: finding the training responses that would answer a query, whatever they were said to."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding_bag, pad

from dialogym.corpus.corpus import NOTHING, Corpus, distinct
from dialogym.corpus.retrieval import QueryRetriever, occurrences
from dialogym.corpus.text import END, PAD, tokenize
from dialogym.models.devices import seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.network import Network, soft_unit
from dialogym.models.tokens import pad as pad_rows
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import SILENT, Progress
from dialogym.settings import PretrainerSettings

QUERY, RESPONSE = 0, 1
_BATCH, _RATE = 512, 1e-2
_GAIN = 3  # unit vectors are too short an input, and too close for a softmax
MOST_INDEXED = 150_000
"""Responses. Each query meets them all, so a larger corpus gives a random sample, or it would cost its size squared."""
_SHARED_WORDS = 2.0  # the most that a response gains by having the query's rare words
_ECHO = 0.5  # the Jaccard similarity to the query above which a response only repeats it
_QUERIES, _RESPONSES = 256, 4096  # at a time


class Matcher(Network):
    """Two towers over the run's word vectors, whose dot product scores a response for a query.

    A tower gives a turn's topic, by a weighted sum of its words, and its kind, such as a question, by a small network.
    If it `reads_earlier`, the topic of the turns before a query is added to the query's.
    """

    kind = "matcher"
    table: Tensor

    def __init__(
        self, vectors: WordVectors, hidden_size: int = 128, kind_size: int = 32, reads_earlier: bool = False
    ) -> None:
        super().__init__()
        self.keep_sizes(locals(), "hidden_size kind_size reads_earlier")
        width = vectors.weight.shape[1]
        self.register_buffer("table", vectors.weight.detach().cpu(), persistent=False)
        self.word_weights = nn.Parameter(vectors.rarity().cpu().repeat(2, 1))
        self.topic = nn.Parameter(_GAIN * torch.eye(width))
        self.earlier = nn.Parameter(torch.eye(width)) if reads_earlier else None
        self.kinds = nn.ModuleList(
            nn.Sequential(nn.Linear(4 * width, hidden_size), nn.ReLU(), nn.Linear(hidden_size, kind_size))
            for _ in (QUERY, RESPONSE)
        )

    def forward(self, ids: Tensor, side: int, earlier: Tensor | None = None) -> Tensor:
        """For padded queries or responses [B, L]: [B, embedding_size + kind_size]."""
        real = ids != PAD
        words, counts = ids[real], real.sum(1)
        starts = pad(counts.cumsum(0)[:-1], (1, 0))
        topic = embedding_bag(words, self.table, starts, mode="sum", per_sample_weights=self.word_weights[side][words])
        topic, counts = soft_unit(topic), counts.clamp(min=1)[:, None]
        mean = embedding_bag(words, self.table, starts, mode="sum") / counts.sqrt()
        ends = self.table[torch.cat([ids[:, :1], ids.gather(1, counts - 1)], 1)].flatten(1)
        kind = self.kinds[side](_GAIN * torch.cat([topic.detach(), mean, ends], 1))
        topic = topic @ self.topic if side == QUERY else topic
        if self.earlier is not None and earlier is not None:
            weights = self.word_weights[side][earlier] * (earlier != PAD)
            heard = embedding_bag(earlier, self.table, mode="sum", per_sample_weights=weights)
            topic = topic + soft_unit(heard) @ self.earlier
        return torch.cat([topic, kind], 1)

    def of_pairs(self, corpus: Corpus, pairs: np.ndarray, side: int) -> Tensor:
        if side == QUERY:
            return self.of_queries(corpus.query_ids(pairs), corpus.earlier_ids(pairs))
        return self(torch.from_numpy(corpus.response_ids(pairs)).to(self.device), side)

    def of_queries(self, ids: np.ndarray, earlier: np.ndarray) -> Tensor:
        return self(torch.from_numpy(ids).to(self.device), QUERY, torch.from_numpy(earlier).to(self.device))


def train_matcher(
    corpus: Corpus, vectors: WordVectors, settings: PretrainerSettings, progress: Progress = SILENT
) -> Matcher:
    """Each training query must pick its own response from those of its batch. No reward has a part in this."""
    rng, pairs = seed_stage(settings.seed, "matcher"), corpus.critic_pairs
    matcher = Matcher(vectors, reads_earlier=settings.recipe == "guarded").to(vectors.device)
    draws = Batches(np.zeros(len(pairs)), _BATCH, rng)

    def loss(batch: np.ndarray) -> Tensor:
        scores = matcher.of_pairs(corpus, batch, QUERY) @ matcher.of_pairs(corpus, batch, RESPONSE).T
        return cross_entropy(scores, torch.arange(len(batch), device=scores.device))

    fit(
        matcher,
        lambda: loss(pairs[next(draws)]),
        draws,
        stage="Train the matcher",
        steps=settings.matcher_steps,
        rate=_RATE,
        clip_norm=settings.clip_norm,
        progress=progress,
        weight_decay=0.0,
        held_out_loss=lambda: loss(np.random.default_rng(0).permutation(corpus.split("validation"))[:_BATCH]),
    )
    return matcher


class MeaningRetriever:
    """Takes the `candidates` responses that the matcher likes best, and of those favours one with the query's words."""

    @torch.no_grad()
    def __init__(self, corpus: Corpus, candidates: int, matcher: Matcher, vectors: WordVectors) -> None:
        train = corpus.split("train")
        self._pairs = np.sort(np.random.default_rng(0).permutation(train)[:MOST_INDEXED])
        self._corpus, self._matcher, self._candidates = corpus, matcher, min(candidates, len(self._pairs))
        self._rarity, self._conversations = vectors.rarity().cpu().numpy(), corpus.first_turn[self._pairs]
        blocks = np.split(self._pairs, range(_RESPONSES, len(self._pairs), _RESPONSES))
        self._responses = torch.cat([matcher.of_pairs(corpus, block, RESPONSE) for block in blocks])

    @cached_property
    def _by_words(self) -> QueryRetriever:
        return QueryRetriever(self._corpus, 1)

    def similar(self, query: Sequence[str], count: int) -> list[int]:
        """The pairs with the most similar queries, by BM25 alone."""
        return self._by_words.similar(query, count)

    def ranked(self, query: Sequence[str]) -> list[int]:
        """The candidates, best first."""
        return self._ranked([query], self._corpus.earlier_ids_of([[]]))[0]

    def for_dialogues(self, dialogues: Sequence[Sequence[str]]) -> list[list[int]]:
        """The candidates of each, whose last turn is the query."""
        queries = [tokenize(turns[-1])[-self._corpus.max_length :] for turns in dialogues]
        return self._ranked(queries, self._corpus.earlier_ids_of(dialogues))

    def _ranked(self, queries: Sequence[Sequence[str]], earlier: np.ndarray) -> list[list[int]]:
        ids = pad_rows([*map(self._corpus.vocabulary.ids, queries)]).numpy()
        return [hits[hits != NOTHING].tolist() for hits in self._rank(ids, *self._search(ids, earlier))]

    def retrieve(self, query: Sequence[str]) -> int:
        """`NOTHING` if the models know none of its words."""
        return next(iter(self.ranked(query)), NOTHING)

    def for_pairs(self, pairs: np.ndarray, progress: Progress = SILENT) -> np.ndarray:
        """What each pair of the corpus retrieves: neither its own conversation nor a copy of itself."""
        corpus, found = self._corpus, []
        blocks = np.split(pairs, range(_QUERIES, len(pairs), _QUERIES))
        for block in progress.track("Retrieve by meaning", blocks, len(blocks)):
            ids = corpus.query_ids(block)
            hits, scores = self._search(ids, corpus.earlier_ids(block), corpus.first_turn[block])
            same = [
                (of(hits.ravel()).reshape(*hits.shape, -1) == of(block)[:, None]).all(-1)
                for of in (corpus.query_ids, corpus.response_ids)
            ]
            found.append(self._rank(ids, hits, np.where(same[0] & same[1], -np.inf, scores))[:, 0])
        return np.concatenate(found)

    @torch.no_grad()
    def _search(
        self, queries: np.ndarray, earlier: np.ndarray, conversations: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best pairs outside each query's own conversation, and their scores: [B, candidates]."""
        scores = self._matcher.of_queries(queries, earlier) @ self._responses.T
        if conversations is not None:
            starts, ends = (self._conversations.searchsorted(conversations, side) for side in ("left", "right"))
            for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
                scores[row, start:end] = -torch.inf
        best, places = scores.topk(self._candidates)
        return self._pairs[places.cpu().numpy()], best.cpu().numpy()

    def _rank(self, queries: np.ndarray, hits: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Best first, with `NOTHING` for those that are barred. An echo comes after every other response."""
        queries = distinct(queries * (queries > END))
        responses = distinct(self._corpus.response_ids(hits.ravel())).reshape(*hits.shape, -1)
        shared = occurrences(queries, responses) > 0
        either = np.count_nonzero(queries, -1)[:, None] + np.count_nonzero(responses, -1) - shared.sum(-1)
        scores = scores + _SHARED_WORDS * np.tanh((shared * self._rarity[queries][:, None]).sum(-1))
        is_barred = np.isinf(scores) | ~queries.any(-1, keepdims=True)
        order = np.lexsort(np.stack([hits, -scores.round(4), shared.sum(-1) > _ECHO * either, is_barred]))
        return np.take_along_axis(np.where(is_barred, NOTHING, hits), order, -1)


Retriever = QueryRetriever | MeaningRetriever
