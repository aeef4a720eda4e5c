"""What each pair retrieves: one pair by its query, and its quadruples by its response."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dialogym.corpus.corpus import NOTHING, SPLITS, Corpus, reading_arrays
from dialogym.corpus.retrieval import QueryRetriever, SimilarTurns, Words, distinct, occurrences
from dialogym.corpus.skeletons import proxy_skeleton
from dialogym.corpus.text import tokenize
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest
from dialogym.progress import SILENT, Progress
from dialogym.settings import CorpusSettings

_CHUNK = 128


@dataclass(frozen=True)
class Neighbours:
    """Rows of (pair, retrieved pair), in the order of the pairs. No held-out pair is ever retrieved."""

    by_query: np.ndarray
    """One row for each pair, with `NOTHING` where no training query shares a word with its query."""
    by_response: np.ndarray
    """The quadruples: a row for each similar response within the Jaccard bounds."""

    def rows(self, corpus: Corpus, split: str, retrieval: str) -> np.ndarray:
        if retrieval not in ("query", "response"):
            raise DialogymError(f'retrieval must be "query" or "response", not {retrieval!r}.')
        rows = self.by_query if retrieval == "query" else self.by_response
        return rows[np.isin(rows[:, 0], corpus.split(split))].astype(np.int64)

    def save(self, folder: Path, digest: str) -> None:
        np.savez_compressed(folder / "neighbours.npz", by_query=self.by_query, by_response=self.by_response)
        write_manifest(folder / "neighbours.json", "retrieval", 1, digest=digest)

    @staticmethod
    def pairs_in(folder: Path) -> np.ndarray:
        """Every pair of the corpus that a stored retrieval was made for."""
        with reading_arrays(folder / "neighbours.npz") as path, np.load(path) as arrays:
            return arrays["by_query"][:, 0]

    @classmethod
    def load(cls, folder: Path, digest: str) -> "Neighbours":
        if read_manifest(folder / "neighbours.json", "retrieval", 1)["digest"] != digest:
            raise DialogymError(f"{folder} was made for another corpus, or for another release of chitchat-dataset.")
        with reading_arrays(folder / "neighbours.npz") as path, np.load(path) as arrays:
            return cls(arrays["by_query"], arrays["by_response"])


def find_neighbours(
    corpus: Corpus, settings: CorpusSettings, progress: Progress = SILENT, scratch: Path | None = None
) -> Neighbours:
    """With a `scratch` folder, the words and the indexes lie there and not in memory."""
    words = Words(corpus, progress, scratch)
    return Neighbours(*(find(corpus, words, settings, progress, scratch) for find in (by_query, by_response)))


def by_query(
    corpus: Corpus, words: Words, settings: CorpusSettings, progress: Progress, scratch: Path | None
) -> np.ndarray:
    with progress.single("Index the queries"):
        queries = QueryRetriever(corpus, settings.query_candidates, words, scratch)
    hits = _on_all_cores(queries.for_pairs, pairs := every_pair(corpus), "Retrieve by query", progress)
    return np.column_stack([pairs, np.concatenate(hits)]).astype(np.int32)


def by_response(
    corpus: Corpus, words: Words, settings: CorpusSettings, progress: Progress, scratch: Path | None
) -> np.ndarray:
    pairs, ready = every_pair(corpus), corpus.ready_quadruples
    with progress.single("Index the responses"):
        responses = SimilarTurns(corpus, words, 1, scratch)
    search = partial(find_quadruples, words=words, responses=responses, settings=settings)
    given = ready[np.isin(ready[:, 0], pairs) & (ready[:, 1] != NOTHING)].astype(np.int32)
    found = _on_all_cores(search, pairs[~np.isin(pairs, ready[:, 0])], "Retrieve by response", progress)
    rows = np.concatenate([given, *found])
    return rows[rows[:, 0].argsort(kind="stable")] if len(given) else rows


def every_pair(corpus: Corpus) -> np.ndarray:
    return np.sort(np.concatenate([corpus.split(split) for split in SPLITS]))


def find_quadruples(pairs: np.ndarray, words: Words, responses: SimilarTurns, settings: CorpusSettings) -> np.ndarray:
    """Rows of (pair, retrieved pair): of the most similar responses, those within the Jaccard bounds.

    None is of the pair's own conversation, whose next pair has the reference as its query.
    """
    own = words.of_turns(pairs + 1)
    hits = responses.search(own, settings.response_candidates + 1)
    allowed = (hits != pairs[:, None]) & (hits != NOTHING)
    allowed &= allowed.cumsum(-1) <= settings.response_candidates
    allowed &= words.conversations[hits] != words.conversations[pairs, None]
    own, found = distinct(own), distinct(words.of_turns(hits + 1))
    shared = occurrences(own, found).sum(-1)
    similarity = shared / (np.count_nonzero(own, -1)[:, None] + np.count_nonzero(found, -1) - shared)
    rows, columns = (allowed & (settings.min_jaccard <= similarity) & (similarity <= settings.max_jaccard)).nonzero()
    return np.column_stack([pairs[rows], hits[rows, columns]]).astype(np.int32)


def _on_all_cores(
    search: Callable[[np.ndarray], np.ndarray], pairs: np.ndarray, stage: str, progress: Progress
) -> list[np.ndarray]:
    chunks = [pairs[start : start + _CHUNK] for start in range(0, len(pairs), _CHUNK)]
    pool = ThreadPoolExecutor(os.cpu_count())  # tantivy and NumPy work without the GIL
    try:
        return list(progress.track(stage, pool.map(search, chunks), len(chunks))) if chunks else []
    finally:
        pool.shutdown(cancel_futures=True)


def proxy_labels(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    """The proxy skeleton of each (pair, retrieved pair): bool [rows, max_length]."""
    words = {pair: tokenize(corpus.response(pair)) for pair in np.unique(rows).tolist()}
    labels = np.zeros((len(rows), corpus.max_length), dtype=bool)
    for label, (pair, retrieved) in zip(labels, rows.tolist(), strict=True):
        label[: len(words[retrieved])] = proxy_skeleton(words[pair], words[retrieved], corpus.stop_words)
    return labels
