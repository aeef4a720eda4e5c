"""Finding the training pairs whose query or response is like a given text, and what each pair of a corpus retrieves."""

import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import tantivy

from dialogym.corpus.corpus import NOTHING, SPLITS, Corpus, Ragged, distinct, reading_arrays
from dialogym.corpus.text import proxy_skeleton, tokenize
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest
from dialogym.progress import SILENT, Progress
from dialogym.settings import CorpusSettings

_EXACT_UP_TO = 150_000
"""Training pairs. Past that, a search leaves out its commonest words, or a corpus would cost its size squared."""
_POSTINGS = 8_000  # the documents that the words of such a search may have between them
_WIDENING = 3  # it takes this many times the hits, which are then ranked by all the words
_BIGRAM_WEIGHT = 2.0  # a similar text shares more words than bigrams
_BIGRAM_BUCKETS = 16_777_213
_K1, _B = 1.2, 0.75  # tantivy's
_SPARE_HITS = 8  # in place of those that are not allowed
_BLOCK = 2**15
_CHUNK = 128  # pairs that one thread searches for at a time


class Index:
    """Finds the documents most like a list of tokens. Tokens are terms: nothing is parsed as a query."""

    def __init__(self, documents: Iterable[Sequence[str]], keys: np.ndarray, scratch: Path | None = None) -> None:
        """It lies in memory, or in a temporary folder under `scratch`."""
        builder = tantivy.SchemaBuilder()
        builder.add_text_field("text", tokenizer_name="whitespace", index_option="freq")
        builder.add_unsigned_field("key", fast=True)
        self._schema = builder.build()
        if folder := tempfile.mkdtemp(dir=scratch) if scratch else None:
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        try:
            index = tantivy.Index(self._schema, folder)
            # One thread keeps the documents in order, so that ties fall the same way on every run.
            writer = index.writer(heap_size=1_000_000_000, num_threads=1)
            for key, tokens in zip(keys, documents, strict=True):
                document = tantivy.Document()
                document.add_text("text", " ".join(tokens))
                document.add_unsigned("key", int(key))
                writer.add_document(document)
            writer.commit()
            writer.wait_merging_threads()
        except ValueError as error:
            if scratch is None:
                raise
            raise OSError(str(error)) from error  # tantivy's error for a full disk
        index.reload()
        self._searcher = index.searcher()

    @classmethod
    def of_responses(cls, corpus: Corpus) -> "Index":
        pairs = corpus.split("train")
        return cls((tokenize(corpus.response(pair)) for pair in pairs), pairs)

    def search(self, tokens: Iterable[str], limit: int) -> list[int]:
        """The keys of the best matches, best first; none if no token is known. A mapping gives each token a boost."""
        boosts = tokens if isinstance(tokens, Mapping) else dict.fromkeys(tokens, 1)
        query = tantivy.Query.boolean_query([(tantivy.Occur.Should, self._term(*item)) for item in boosts.items()])
        hits = self._searcher.search(query, limit, count=False).hits
        return self._searcher.fast_field_values("key", [address for _, address in hits])  # type: ignore[return-value]

    def _term(self, token: str, boost: float) -> tantivy.Query:
        term = tantivy.Query.term_query(self._schema, "text", token, index_option="freq")
        return term if boost == 1 else tantivy.Query.boost_query(term, boost)


class Words:
    """Each turn of a pair as ids from 1. Unlike the vocabulary, these tell rare words apart."""

    def __init__(self, corpus: Corpus, progress: Progress = SILENT, scratch: Path | None = None) -> None:
        used = np.zeros(len(corpus.texts), dtype=bool)
        pairs = every_pair(corpus)
        used[pairs] = used[pairs + 1] = True
        ids = defaultdict[str, int](count(1).__next__)
        turns = progress.track("Split the turns into words", range(len(used)), len(used))
        rows = ([ids[word] for word in tokenize(corpus.text(turn))] if used[turn] else [] for turn in turns)
        self._rows = Ragged.of_ids(rows, scratch)
        self.conversations = corpus.first_turn
        self.width, self._ids, self.spellings = corpus.max_length, dict(ids), ["", *ids]

    def of_turns(self, turns: np.ndarray) -> np.ndarray:
        """[*turns.shape, width], padded with 0."""
        return self._rows.padded(turns, self.width).astype(np.int32)

    def of_tokens(self, tokens: Iterable[str]) -> np.ndarray:
        """The known ones: [1, tokens + 1]."""
        return np.array([[*(self._ids[token] for token in tokens if token in self._ids), 0]], dtype=np.int32)

    def holders(self, turns: np.ndarray) -> np.ndarray:
        """For each word, how many of the turns have it."""
        counts = np.zeros(len(self.spellings), dtype=np.int64)
        for start in range(0, len(turns), _BLOCK):
            counts += np.bincount(distinct(self.of_turns(turns[start : start + _BLOCK])).ravel(), minlength=len(counts))
        counts[0] = 0
        return counts

    def lengths(self, turns: np.ndarray) -> np.ndarray:
        return self._rows.offsets[turns + 1] - self._rows.offsets[turns]


def occurrences(words: np.ndarray, texts: np.ndarray) -> np.ndarray:
    """How often each of `words` [B, L] is in each of its `texts` [B, K, M]: [B, K, L]."""
    counts = np.zeros((*texts.shape[:2], words.shape[1]), dtype=np.int16)
    for place in range(texts.shape[2]):
        counts += texts[:, :, place, None] == words[:, None]
    return counts * (words != 0)[:, None]


class SimilarTurns:
    """BM25 over the training pairs' queries (`side` 0) or responses (1).

    A large index also has each bigram as a term. Those are rare even where their words are common, so they can
    stand in for the common words of a search.
    """

    def __init__(
        self, corpus: Corpus, words: Words, side: int, scratch: Path | None = None, exact: bool | None = None
    ) -> None:
        pairs = corpus.split("train")
        self._words, self._side, self._exact = words, side, len(pairs) <= _EXACT_UP_TO if exact is None else exact
        self._holders = np.zeros(len(words.spellings) + (0 if self._exact else _BIGRAM_BUCKETS), dtype=np.int32)

        def documents() -> Iterator[list[str]]:
            for start in range(0, len(pairs), _BLOCK):
                terms = self._terms(words.of_turns(pairs[start : start + _BLOCK] + side))
                held, counts = np.unique(distinct(terms), return_counts=True)
                self._holders[held] += counts * (held != 0)
                yield from ([str(term) for term in row if term] for row in terms.tolist())

        self._index, self._mean_length = Index(documents(), pairs, scratch), words.lengths(pairs + side).mean()
        self._size = len(pairs)

    def search(self, texts: np.ndarray, limit: int) -> np.ndarray:
        """For word ids [B, L], the best pairs first, and then `NOTHING`: [B, limit]."""
        if self._exact:
            return self._hits(texts, np.ones_like(texts), limit)
        hits, texts = self._hits(*self._stand_ins(texts), limit * _WIDENING), distinct(texts)
        turns = hits.clip(min=0) + self._side
        counts = occurrences(texts, self._words.of_turns(turns)).astype(np.float32)
        damping = _K1 * (1 - _B + _B * self._words.lengths(turns) / self._mean_length)
        scores = (counts / (counts + damping[..., None].astype(np.float32)) @ self._idf(texts)[..., None])[..., 0]
        order = np.where(hits == NOTHING, 1, -scores).argsort(-1, kind="stable")
        return np.take_along_axis(hits, order[:, :limit], -1)

    def _terms(self, texts: np.ndarray) -> np.ndarray:
        if self._exact:
            return texts
        first, second = texts[:, :-1].astype(np.int64), texts[:, 1:]
        bigrams = len(self._words.spellings) + (first * 2_654_435_761 + second) % _BIGRAM_BUCKETS
        return np.hstack([texts, bigrams * (second != 0)])

    def _stand_ins(self, texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The terms to search by and their boosts: the rarest words, and bigrams that weigh what the others would."""
        rare = distinct(texts)
        rare = np.take_along_axis(rare, self._holders[rare].argsort(-1, kind="stable"), -1)
        postings = self._holders[rare].cumsum(-1)
        rare *= (postings <= _POSTINGS) | ((postings > 0).cumsum(-1) == 1)  # the rarest is always searched
        left_out = self._idf(texts) * ~(texts[:, :, None] == rare[:, None]).any(-1)
        bigrams = self._terms(texts)[:, texts.shape[1] :]
        boosts = _BIGRAM_WEIGHT * (left_out[:, :-1] + left_out[:, 1:]) / self._idf(bigrams)
        return np.hstack([rare, bigrams * (boosts > 0)]), np.hstack([np.ones_like(rare), boosts])

    def _idf(self, terms: np.ndarray) -> np.ndarray:
        return np.log1p((self._size - self._holders[terms] + 0.5) / (self._holders[terms] + 0.5))

    def _hits(self, terms: np.ndarray, boosts: np.ndarray, limit: int) -> np.ndarray:
        hits = np.full((len(terms), limit), NOTHING)
        for row, own, weights in zip(hits, terms.tolist(), boosts.tolist(), strict=True):
            found = self._index.search({str(t): weight for t, weight in zip(own, weights, strict=True) if t}, limit)
            row[: len(found)] = found
        return hits


class QueryRetriever:
    """Finds the training pair that the cascade answers a query from.

    In a small corpus, the response to the most similar query is seldom about the new one, and no skeleton
    of it beats a blank one. So of the `candidates` most similar queries, this takes the one whose
    response has the most of the new query's rarer words. With one candidate, it is plain BM25.
    """

    def __init__(
        self, corpus: Corpus, candidates: int, words: Words | None = None, scratch: Path | None = None
    ) -> None:
        self._corpus, self._candidates, self._words = corpus, candidates, words or Words(corpus)
        self._queries, pairs = SimilarTurns(corpus, self._words, 0, scratch), corpus.split("train")
        self._rarity = np.log(len(pairs) / self._words.holders(pairs + 1).clip(min=1))
        self._rarity[self._words.of_tokens(corpus.stop_words)] = 0

    def similar(self, query: Sequence[str], count: int) -> list[int]:
        """The pairs with the most similar queries, by BM25 alone."""
        return _found(self._queries.search(self._words.of_tokens(query), count))

    def ranked(self, query: Sequence[str]) -> list[int]:
        """The candidates, best first."""
        ids = self._words.of_tokens(query)
        return _found(self._rank(ids, self._queries.search(ids, self._candidates)))

    def for_dialogues(self, dialogues: Sequence[Sequence[str]]) -> list[list[int]]:
        """The candidates of each one's last turn."""
        return [self.ranked(tokenize(turns[-1])[-self._corpus.max_length :]) for turns in dialogues]

    def retrieve(self, query: Sequence[str]) -> int:
        """`NOTHING` if no training query shares a word with it."""
        return next(iter(self.ranked(query)), NOTHING)

    def for_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """What each pair of the corpus retrieves.

        A held-out query finds neither its own conversation nor a copy of its pair, so a training query must not
        either: the generator would learn that the retrieved response is the answer.
        """
        of_turns, conversation = self._words.of_turns, self._corpus.first_turn
        hits = self._queries.search(of_turns(pairs), self._candidates + _SPARE_HITS)
        same = [(of_turns(hits.clip(min=0) + side) == of_turns(pairs + side)[:, None]).all(-1) for side in (0, 1)]
        allowed = (conversation[hits] != conversation[pairs, None]) & ~(same[0] & same[1])
        allowed &= allowed.cumsum(-1) <= self._candidates
        return self._rank(of_turns(pairs), np.where(allowed, hits, NOTHING))[:, 0]

    def _rank(self, queries: np.ndarray, hits: np.ndarray) -> np.ndarray:
        """Ties go to the more similar query, and rounding keeps them ties."""
        queries = distinct(queries)
        shared = occurrences(queries, self._words.of_turns(hits + 1)) > 0
        scores = (shared * self._rarity[queries][:, None]).sum(-1).round(9)
        return np.take_along_axis(hits, np.where(hits == NOTHING, 1, -scores).argsort(-1, kind="stable"), -1)


def _found(hits: np.ndarray) -> list[int]:
    return hits[hits != NOTHING].tolist()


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
    words, pairs = Words(corpus, progress, scratch), every_pair(corpus)
    with progress.single("Index the queries"):
        queries = QueryRetriever(corpus, settings.query_candidates, words, scratch)
    hits = np.concatenate(_on_all_cores(queries.for_pairs, pairs, "Retrieve by query", progress))
    del queries  # so that the two indexes are not held at once
    by_query = np.column_stack([pairs, hits]).astype(np.int32)
    return Neighbours(by_query, by_response(corpus, words, settings, progress, scratch))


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
