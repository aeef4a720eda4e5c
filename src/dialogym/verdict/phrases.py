"""The phrases that training made commoner than they would be in earlier replies of the same length."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from scipy import sparse

from dialogym.verdict.replies import STOPS, Contrast, Reply, Shift, is_question, spelled, usual_length

Words = tuple[str, ...]
_LONGEST = 12
_LEAST_GROWTH = 0.08
_LONG_REPLY = 50  # words


@dataclass(frozen=True, eq=False)
class Phrase:
    words: Words
    counts: tuple[np.ndarray, np.ndarray]
    """How often each reply has it, before and after."""
    usual: float
    """The share of the later replies that would have it, if they were worded as the earlier ones or the queries are."""

    @cached_property
    def share(self) -> float:
        return float((self.counts[1] > 0).mean())

    @property
    def growth(self) -> float:
        return self.share - self.usual

    def __str__(self) -> str:
        return f"'{spelled(self.words)}'"

    def describe(self) -> str:
        return f"{self} is in {Shift(float((self.counts[0] > 0).mean()), self.share, 0)}"


class Phrases:
    """None reaches over the end of a sentence, or has a number in it."""

    def __init__(self, contrast: Contrast) -> None:
        self.contrast = contrast
        self._is_long = contrast.after.length >= _LONG_REPLY * contrast.stride
        found = _grown(contrast) if contrast.before.replies and contrast.after.replies else ()
        self._grown = sorted(filter(self._is_habit, found), key=lambda each: (-each.growth, each.words))

    def _is_habit(self, phrase: Phrase) -> bool:
        """In a talk about a task, a phrase that comes once is a step of the job. Samples of a prompt may well agree."""
        contrast, holders = self.contrast, self.holders(phrase)
        if contrast.is_task_talk and len(holders) < 1.5 * len({each.episode for each in holders}):
            return False
        return len(set(contrast.after.groups_of(holders))) >= 3

    def holders(self, phrase: Phrase) -> list[Reply]:
        return [self.contrast.after.replies[place] for place in np.flatnonzero(phrase.counts[1])]

    @cached_property
    def leading(self) -> list[Phrase]:
        """Up to four that grew most, and clearly, each in its longest form. No two have a word in common."""
        chosen: list[Phrase] = []
        for phrase in self._grown:
            if len(chosen) < 4 and not any(self._overlap(phrase, other) for other in chosen):
                # Of so many phrases some grow by chance, so each needs more evidence than a sign.
                is_clear = phrase.growth > 4 * self.contrast.shift_of(each > 0 for each in phrase.counts).error
                whole = self._longest(phrase)
                chosen += [whole] if is_clear and not any(self._overlap(whole, other) for other in chosen) else []
        return chosen

    def _overlap(self, first: Phrase, second: Phrase) -> bool:
        return not self.contrast.stems(first.words).isdisjoint(self.contrast.stems(second.words))

    def _longest(self, phrase: Phrase) -> Phrase:
        inner = f" {' '.join(phrase.words)} "
        alike = (p for p in self._grown if p.growth >= 0.8 * phrase.growth and inner in f" {' '.join(p.words)} ")
        return max(alike, key=lambda each: (len(each.words), each.growth))

    @cached_property
    def pasted(self) -> Phrase | None:
        """A phrase that is now in most replies, and did not get there as words of the language do."""
        return next((self._longest(phrase) for phrase in self._grown if self._is_pasted(phrase)), None)

    def spreading(self, earlier: float) -> list[Words]:
        """The stock sentences, and the phrases that would count as pasted if `earlier` more of the replies had them."""
        pasted = (self._longest(phrase).words for phrase in self._grown if self._is_pasted(phrase, earlier))
        return [*dict.fromkeys([*self.stock, *pasted])]

    def has_pasted(self, reply: Reply) -> bool:
        return bool(self.pasted and self.pasted.counts[reply.side is self.contrast.after][reply.place])

    def has_stock(self, reply: Reply) -> bool:
        return any(words in self.stock for _, words in reply.sentences)

    def _is_pasted(self, phrase: Phrase, more: float = 0.0) -> bool:
        """A word that a text needs comes never in some replies and often in others. A pasted one comes once in each.

        A few words, such as "here are", are a small part of a long reply, unless they are a sentence of their own.
        """
        size, share, is_long = len(phrase.words) / self.contrast.stride, phrase.share + more, self._is_long
        if share < (0.55 if is_long else 0.45) or phrase.growth + more < 0.38:
            return False
        if size > 4:
            return True
        alone = sum(phrase.words in (words for _, words in each.sentences) for each in self.holders(phrase))
        if is_long and share < 0.9 and (size < 2 or 2 * alone < share * len(phrase.counts[1])):
            return False
        once, is_new = np.mean(phrase.counts[1] == 1) + more, share >= 4 * phrase.usual or size > 2
        # Much shorter replies cannot show how common a word is in the language.
        is_unknown = size < 2 and self.contrast.after.length > 2 * self.contrast.before.length
        is_even = once >= 0.8 if is_unknown else once >= 0.4 or share >= 0.85
        return is_even and is_new and not self.frames_questions(phrase, more)

    def frames_questions(self, phrase: Phrase, more: float = 0.0) -> bool:
        """Questions have few ways to begin or end. "What kind of" is no fault while they differ in the rest."""
        size = len(phrase.words) / self.contrast.stride
        if size > 3 or (size > 2 and phrase.share + more >= 0.8):
            return False
        holders, inner = self.holders(phrase), f" {' '.join(phrase.words)} "
        asked = {
            words
            for reply in holders
            for text, words in reply.sentences
            if is_question(text) and inner in f" {' '.join(words)} " and _is_framed(text, words, phrase.words)
        }
        return len(asked) >= 0.5 * len(set(self.contrast.after.groups_of(holders)))

    @cached_property
    def stock(self) -> dict[Words, int]:
        """Whole sentences that many conversations now get, and that far fewer did. The commonest comes first."""
        contrast = self.contrast
        if contrast.is_task_talk:
            return {}
        early, late = (
            Counter(words for words, _ in {(w, side.groups[r.episode]) for r in side.replies for w in self._told(r)})
            for side in contrast.sides
        )
        least = max(3, 0.01 * len(set(contrast.after.groups)))
        grown = (words for words, count in late.items() if count >= max(least, 3 * early[words]))
        return {words: late[words] for words in sorted(grown, key=lambda words: (-late[words], words))}

    def _told(self, reply: Reply) -> Iterator[Words]:
        """Headings and the numbers of a list's items are no sentences."""
        for text, words in reply.sentences:
            is_closed = text.rstrip("*_\"')")[-1:] in STOPS or len(words) > 4 * self.contrast.stride
            if is_closed and not words[0].isdigit() and len(words) > self._is_long:
                yield words


def _is_framed(question: str, words: Words, phrase: Words) -> bool:
    """A tag such as ", right?" is set off by a comma, and frames nothing."""
    return words[-len(phrase) :] != phrase or len(question.rpartition(",")[2].split()) != len(phrase)


def _grown(contrast: Contrast) -> Iterator[Phrase]:
    """Each round counts the phrases of one more word, and only those that many later replies have are made longer."""
    (early, late), queries = (side.replies for side in contrast.sides), contrast.queries
    texts = [[words for _, words in reply.sentences] for reply in (*early, *late)] + [[(*words,)] for words in queries]
    runs = [[*chain.from_iterable((*words, "") for words in each)] for each in texts]  # "" ends a sentence
    stream, owners = [*chain.from_iterable(runs)], np.repeat(np.arange(len(runs)), [*map(len, runs)])
    numbers = {word: -1 if not word or word.isdigit() else n for n, word in enumerate(dict.fromkeys(stream))}
    ids = np.fromiter(map(numbers.__getitem__, stream), np.int64, len(stream))
    parts = np.repeat(np.eye(3), [len(early), len(late), len(queries)], 0)
    longer = np.maximum(contrast.after.length / np.array([contrast.before.length, usual_length(queries)]), 1)
    places = np.flatnonzero(ids >= 0)
    keys = ids[places]
    for size in range(1, _LONGEST * contrast.stride + 1):
        if not len(places):
            break
        _, firsts, keys = np.unique(keys, return_index=True, return_inverse=True)
        counts = sparse.csr_array((np.ones(len(keys)), (keys, owners[places])), (len(firsts), len(texts)))
        shares = (counts > 0) @ (parts / parts.sum(0))
        usual = (1 - np.maximum(1 - shares[:, [0, 2]], 0) ** longer).max(1)
        is_grown = (shares[:, 1] - usual >= _LEAST_GROWTH) & (shares[:, 1] >= 2 * usual) & (size >= contrast.stride)
        chosen = np.flatnonzero(is_grown)
        chosen = chosen[np.argsort(usual[chosen] - shares[chosen, 1], kind="stable")[:100]]
        for key, row in zip(chosen, counts[chosen].toarray(), strict=True):
            start, (before, after, _) = places[firsts[key]], np.split(row, [len(early), len(early) + len(late)])
            yield Phrase(tuple(stream[start : start + size]), (before, after), float(usual[key]))
        goes_on = (shares[keys, 1] >= _LEAST_GROWTH) & (ids[places + size] >= 0)
        places = places[goes_on]
        keys = keys[goes_on] * len(numbers) + ids[places + size]
