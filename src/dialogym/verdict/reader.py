"""The instruments that need a language: what people's text is like, and which query a reply belongs to."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from scipy import sparse

from dialogym.corpus.text import END, UNK, tokenize
from dialogym.runs.resources import Resources

Words = Sequence[str]
QUESTION_MARKS = frozenset("?\uff1f\u061f")  # with the Chinese and the Arabic one
STOPS = QUESTION_MARKS | {*".!…\u3002\uff01", "..."}
PAUSES = STOPS | {*",;:\u3001\uff0c\uff1a\uff1b"}

_MOST_TOKENS = 2**21
_PAIRED_WORDS = 2048
_STEM = 5
_CHUNK = 100


def is_word(token: str) -> bool:
    return token[0].isalnum()


def pieces(tokens: Words, marks: frozenset[str]) -> list[tuple[list[str], str]]:
    """The sentences or clauses that `marks` divide a text into, each with the mark that closes it, or "" for none."""
    found: list[tuple[list[str], str]] = [([], "")]
    for token in tokens:
        if token not in marks:
            found[-1][0].append(token)
        elif found[-1][0]:
            found[-1:] = (found[-1][0], token), ([], "")
    return found if found[-1][0] else found[:-1]


class Reader:
    """Of a run's corpus and second critic, or those of the starter. Each is opened when first needed."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._vocabulary = resources, resources.vocabulary

    @staticmethod
    @cache
    def of_starter() -> "Reader":
        return Reader(Resources.open(device="cpu"))

    def known_share(self, texts: Sequence[Words]) -> float:
        """The share of their words that the vocabulary has; 1 if there is none. Numbers are left out."""
        ids = self._vocabulary.ids(word for words in texts for word in words if word[0].isalpha())
        return 1 - ids.count(UNK) / max(len(ids), 1)

    def is_common(self, word: str, among: int = 150) -> bool:
        """Whether it is among the commonest tokens, which say nothing of a topic."""
        return UNK < self._vocabulary.ids([word])[0] < among

    def is_unspellable(self, word: str) -> bool:
        """Whether half of its runs of three letters are in no known word. A rare word or a name has fewer."""
        triples = _triples(word) if len(word) >= 5 and word.isalpha() else []
        return 2 * sum(triple not in self._known_triples for triple in triples) >= max(len(triples), 1)

    def usual_rate(self, phrase: Words) -> float:
        """How often people write the phrase, for each token that they write."""
        ids = self._vocabulary.ids(phrase)
        if UNK in ids:
            return 0.0
        if len(ids) == 1:
            return self._word_counts[ids[0]] / len(self._stream)
        places = np.flatnonzero(self._stream[: -len(ids)] == ids[0])
        for offset, following in enumerate(ids[1:], 1):
            places = places[self._stream[places + offset] == following]
        return len(places) / len(self._stream)

    def joints(self, words: Words) -> np.ndarray:
        """How much likelier than chance each token is after the last, in nats, from the start to the end of the text.

        Near 0 where the corpus cannot tell. A text is read as if it ended with one full stop.
        """
        ids = self._classes[[END, *self._vocabulary.ids(words), END]]
        return self._association[ids[:-1], ids[1:]][(ids[:-1] != END) | (ids[1:] != END)]

    def asks(self, word: str) -> float:
        """How much likelier than others a clause that opens with this word is to end with a question mark."""
        return self._asking[self._vocabulary.ids([word])[0]]

    def fit(self, queries: Sequence[str], replies: Sequence[str], groups: np.ndarray) -> np.ndarray:
        """For each reply, the share of other conversations' queries that it suits less than its own. Chance is a half.

        Shared rare words, which any vocabulary has, count as much as the second critic's score.
        """
        fits = np.empty(len(replies))
        order = np.random.default_rng(0).permutation(len(replies))
        for part in np.array_split(order, max(round(len(order) / _CHUNK), 1)):
            asked, said = [queries[place] for place in part], [replies[place] for place in part]
            scores = _standard(self._critic_scores(asked, said)) + _standard(self._shared_words(asked, said))
            others = (groups[part, None] != groups[part]) & (np.array(asked)[:, None] != np.array(asked))
            wins = np.sign((scores.diagonal() - scores).round(4))
            fits[part] = 0.5 + (wins * others).sum(0) / np.maximum(others.sum(0), 1) / 2
        return fits

    @torch.no_grad()
    def _critic_scores(self, queries: list[str], replies: list[str]) -> np.ndarray:
        """[queries, replies]"""
        scores = self._resources.judge([[query] for query in queries], [[text] for text in replies], in_batch=True)
        return scores[:, 1:].diagonal_scatter(scores[:, 0]).double().cpu().numpy()

    def _shared_words(self, queries: list[str], replies: list[str]) -> np.ndarray:
        """[queries, replies]. Words are compared by their first letters, so that "hike" meets "hikes"."""
        numbers: dict[str, int] = {}
        cells = {
            (row, numbers.setdefault(word[:_STEM], len(numbers)))
            for row, text in enumerate(queries + replies)
            for word in tokenize(text)
            if is_word(word) and not self.is_common(word)
        }
        places = tuple(np.array(sorted(cells), np.int64).reshape(-1, 2).T)
        has = sparse.csr_array((np.ones(len(cells)), places), shape=(2 * len(queries), len(numbers)))
        rarity = np.log(2 * len(queries) / np.maximum(has.sum(0), 1))
        return np.sqrt(((has[: len(queries)] * rarity) @ has[len(queries) :].T).toarray())

    @cached_property
    def _known_triples(self) -> set[str]:
        return {triple for word in self._vocabulary.words for triple in _triples(word.lower())}

    @cached_property
    def _stream(self) -> np.ndarray:
        """The corpus's first turns as ids, with `END` after each."""
        tokens = self._resources.corpus.tokens
        offsets = tokens.offsets[: max(np.searchsorted(tokens.offsets, _MOST_TOKENS), 2)]
        return np.insert(tokens.values[: offsets[-1]], offsets, END)

    @cached_property
    def _word_counts(self) -> np.ndarray:
        return np.bincount(self._stream, minlength=len(self._vocabulary))

    @cached_property
    def _classes(self) -> np.ndarray:
        """What each id counts as among neighbours: every sentence's end is `END`, and every rare word `UNK`."""
        ids = np.arange(len(self._vocabulary))
        return np.where(np.isin(ids, self._ids_of(STOPS)), END, np.where(ids < _PAIRED_WORDS, ids, UNK))

    def _ids_of(self, marks: frozenset[str]) -> list[int]:
        return [number for number in self._vocabulary.ids(marks) if number != UNK]

    @cached_property
    def _association(self) -> np.ndarray:
        """The pointwise mutual information of neighbours, drawn towards 0 where few are expected."""
        ids = self._classes[self._stream]
        counts = np.bincount(ids[:-1] * _PAIRED_WORDS + ids[1:], minlength=_PAIRED_WORDS**2).astype(np.float32)
        counts = counts.reshape(_PAIRED_WORDS, _PAIRED_WORDS)
        counts[END, END] = 0
        return np.log((counts + 1) / (np.outer(counts.sum(1), counts.sum(0)) / counts.sum() + 1))

    @cached_property
    def _asking(self) -> np.ndarray:
        ends = np.flatnonzero(np.isin(self._stream, [END, *self._ids_of(PAUSES)]))
        openers, asked = self._stream[ends[:-1] + 1], np.isin(self._stream[ends[1:]], self._ids_of(QUESTION_MARKS))
        size, usual = len(self._vocabulary), max(asked.mean(), 1e-6)
        return (np.bincount(openers, asked, size) + 5 * usual) / (np.bincount(openers, minlength=size) + 5) / usual


def _triples(word: str) -> list[str]:
    return [f" {word} "[start : start + 3] for start in range(len(word))]


def _standard(scores: np.ndarray) -> np.ndarray:
    """Without what a query or a reply earns with any partner, and in standard deviations."""
    rest = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return rest / max(rest.std(), 1e-3)
