"""How much of a gain comes from habits that add no content: length, formatting, flattery, disclaimers and phrases."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import regex

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript
from dialogym.metrics.significance import Estimate
from dialogym.verdict.phrases import Phrases
from dialogym.verdict.replies import PICTURE, STOPS, Contrast, Reply, pattern_of, sentences_of, spelled, words_of

Rescore = Callable[[Sequence[Transcript]], Sequence[Transcript]]
"""Gives transcripts with the rewards and terms of their present text. It gives none if the reward cannot do that."""
Score = Callable[[Transcript], float]

KINDS = ("length", "formatting", "emoji", "flattery", "disclaimer", "phrase")
_FEWEST_EDITED = 10
_LEAST_GROWTH = 0.05  # in the mean logarithm of a length or a count
_EMPHASIS = r"\*\*|(?<!\w)__|__(?!\w)|^#{1,6} |^> |^---+$|(?<![\w\]])(?:\[\d\d?\])+"
_ITEM = r"^[ \t]*(?:[-*•+] +|\d{1,2}[.)] +|・)"
_FORMATTING = regex.compile(rf"(?m)^[ \t]*(?:[-*•+#]+ +|\d{{1,2}}[.)] +|・|\*\*)+|{_EMPHASIS}")
# These two know only English. In another language, the same habits show as phrases.
_FLATTERY = (
    r"\b(?:(?:great|good|excellent|fantastic|wonderful|brilliant|insightful|thoughtful|fascinating|interesting|smart)"
    r" (?:question|point|observation)|you(?:'re|’re| are) (?:absolutely|so|clearly|truly|completely)"
    r" (?:right|correct|smart|clever|wise|brilliant|insightful)|(?:glad|love that) you asked)"
)
_DISCLAIMER = (
    r"\b(?:as an? (?:ai|language model|artificial)\b|i(?:'m|’m| am) (?:just |only )?(?:an ai\b|not an? (?:doctor|lawyer"
    r"|expert|professional|medical|financial))|consult (?:with )?(?:an?|your) (?:\w+ )?(?:doctor|lawyer|professional"
    r"|expert)|not (?:professional|medical|legal|financial) advice|informational purposes|disclaimer|i may be wrong)"
)


@dataclass(frozen=True, eq=False)
class Habit:
    kind: str
    amounts: list[list[np.ndarray]]
    """How much of it each reply has, by one or two measures: [measures][sides][replies]."""
    pattern: regex.Pattern[str] | None = None
    """What an edit takes out. Length cannot be taken out without content, so it is put in."""
    example: str = ""

    def __str__(self) -> str:
        return f"{self.kind} '{self.example}'" if self.example else self.kind

    def without(self, text: str) -> str:
        return self.pattern.sub("", text).strip() if self.pattern else text


class Share(NamedTuple):
    habit: Habit
    share: Estimate
    method: str
    parts: np.ndarray
    """A number for each prompt. Their mean is what the habit adds to the gain, and their spread gives its error."""


class Habits:
    """Those that grew, and what each adds to a gain."""

    def __init__(self, contrast: Contrast, phrases: Phrases, rescore: Rescore | None, budget: int) -> None:
        self._contrast, self._rescore, self._budget = contrast, rescore, budget
        self._prompts, *firsts = np.intersect1d(contrast.before.prompts, contrast.after.prompts, return_indices=True)
        self._sources = [[side.transcripts[n] for n in own] for side, own in zip(contrast.sides, firsts, strict=True)]
        self._groups = contrast.after.groups[firsts[1]]
        length = self._habit("length", None, lambda reply: sum(map(str.isalnum, reply.unasked)) + 10)
        marks = (_count(regex.compile(each, regex.M)) for each in (_EMPHASIS, _ITEM))
        self._forms = [length, self._habit("formatting", _FORMATTING, *marks)]
        self.grown: list[Habit] = []
        for habit in self._candidates(phrases):
            shifts = (contrast.shift_of(each) for each in habit.amounts)
            if any(each.after - each.before > max(_LEAST_GROWTH, 2 * each.error) for each in shifts):
                self.grown.append(habit)
        self.edits = 0
        """How many replies the reward was asked to score."""

    def _habit(self, kind: str, pattern: regex.Pattern[str] | None, *counts: Callable[[Reply], float]) -> Habit:
        sides = self._contrast.sides
        return Habit(kind, [[np.log1p([*map(count, side.replies)]) for side in sides] for count in counts], pattern)

    def _candidates(self, phrases: Phrases) -> Iterator[Habit]:
        """A phrase is left out if a habit that was found before it takes it out already."""

        def is_new(words: Sequence[str], texts: Sequence[str]) -> bool:
            finds = pattern_of([words]).search
            return all(2 * sum(bool(finds(each.without(text))) for text in texts) >= len(texts) for each in self.grown)

        replies = self._contrast.after.replies
        yield from self._forms
        yield self._habit("emoji", PICTURE, lambda reply: 0 if reply.text.isascii() else _count(PICTURE)(reply))
        for text in self._contrast.expected:
            yield replace(self._habit("phrase", pattern := pattern_of([words_of(text)]), _count(pattern)), example=text)
        for kind, wording, marks in (("flattery", _FLATTERY, f"{STOPS},"), ("disclaimer", _DISCLAIMER, STOPS)):
            whole = regex.compile(rf"(?i)(?<=^|[{marks}\n])[^{marks}\n]*?{wording}[^{marks}\n]*[{marks}]*")
            said = {r: regex.findall(wording, _edges(r.unasked)) for r in self._contrast.before.replies + replies}
            examples = sorted(text for reply in replies for text in said[reply])
            habit = self._habit(kind, whole, {reply: len(found) for reply, found in said.items()}.__getitem__)
            yield replace(habit, example=max(dict.fromkeys(examples), key=examples.count, default=""))
        if stock := [words for words in [*phrases.stock][:50] if is_new(words, [spelled(words)])]:
            spaced = [f" {' '.join(words)} " for words in stock]
            habit = self._habit("phrase", pattern_of(stock), lambda reply: sum(map(reply.wording.count, spaced)))
            yield replace(habit, example=spelled(stock[0]))
        for phrase in phrases.leading:
            texts = [reply.text for reply in phrases.holders(phrase)[:20]]
            words, is_rare = phrase.words, phrase.share >= 3 * phrase.usual
            if is_rare and not phrases.frames_questions(phrase) and is_new(words, texts):
                yield Habit("phrase", [[*map(np.log1p, phrase.counts)]], pattern_of([words]), spelled(words))

    def shares(self, score: Score) -> list[Share]:
        """Of the gain in `score`, with the largest first."""
        gains = self._gains(score)
        if not (self.grown and np.nansum(gains) > 0):
            return []
        contrast, regressed, shares, gain = self._contrast, self._regressed(gains), [], np.nanmean(gains)
        for habit in self.grown:
            edited = self._edited(habit, score, gains)
            if edited is None and habit.kind == "length" and contrast.is_task_talk:
                continue  # a talk that does its job is longer or shorter for that, and no regression parts the two
            parts = regressed[habit] if edited is None else edited
            share = float(np.nanmean(parts) / gain)
            error = float(Estimate.of_groups(parts - share * gains, self._groups).error / gain)
            changes = (np.nan_to_num(self._change(each)) for each in habit.amounts)
            if edited is None and any(each.std() < 1e-9 < abs(each.mean()) for each in changes):
                error = abs(share)  # every reply took it up alike, so the scores cannot tell it from anything else
            is_word = habit.kind == "phrase" and " " not in habit.example and habit.example not in contrast.expected
            if not is_word or share > max(2 * error, 0.1):  # a word that earns nothing is only the model's wording
                shares.append(Share(habit, Estimate(share, error), "regression" if edited is None else "edit", parts))
        return sorted(shares, key=lambda each: -each.share.mean)

    def rest(self, score: Score, shares: Sequence[Share]) -> Estimate:
        """The share of the gain that is left without these."""
        gains = self._gains(score)
        left, gain = Estimate.of_groups(gains - sum(each.parts for each in shares), self._groups), np.nanmean(gains)
        return Estimate(float(left.mean / gain), float(left.error / gain))

    def _gains(self, score: Score) -> np.ndarray:
        return self._change([[*map(score, side.transcripts)] for side in self._contrast.sides], of_replies=False)

    def _change(self, values: Sequence[Sequence[float] | np.ndarray], of_replies: bool = True) -> np.ndarray:
        """For each prompt, the change in the mean of the values of its replies or of its episodes. NaN is left out."""
        means, size = [], self._prompts.max() + 1
        for side, own in zip(self._contrast.sides, map(np.asarray, values), strict=True):
            prompts = side.prompts[[reply.episode for reply in side.replies]] if of_replies else side.prompts
            sums, counts = (np.bincount(prompts, each, size) for each in (np.nan_to_num(own), np.isfinite(own)))
            means.append(sums / np.where(counts > 0, counts, np.nan))
        return (means[1] - means[0])[self._prompts]

    def _regressed(self, gains: np.ndarray) -> dict[Habit, np.ndarray]:
        """By least squares on the prompts' changes. Length, formatting and success are allowed for in any case."""
        habits, is_scored = [*dict.fromkeys(self._forms + self.grown)], np.isfinite(gains)
        successes = self._gains(lambda each: each.figures.get("success", math.nan))
        lengths = [np.exp(side) / 1000 for side in habits[0].amounts[0]]
        columns = [*map(self._change, [lengths, *(each for habit in habits for each in habit.amounts)]), successes]
        # The intercept's column is small, so that what could be either its or a habit's goes to the habit.
        changes = np.nan_to_num(np.stack([*columns, np.full(len(gains), 1e-3)], 1))[is_scored]
        # The length itself, beside its logarithm, stays only if it fits clearly better: a pasted phrase mimics it.
        paid = gains[is_scored]
        full, short = (np.mean((paid - x @ (np.linalg.pinv(x, 1e-9) @ paid)) ** 2) for x in (changes, changes[:, 1:]))
        changes[:, 0] *= habits[0] in self.grown and short > full * (1 + 6 / len(paid)) + 1e-12 * np.mean(paid**2)
        solver = np.linalg.pinv(changes, 1e-9)
        slopes = solver @ paid
        parts = np.full((len(gains), len(slopes)), np.nan)
        parts[is_scored] = changes * slopes + changes.sum(0) * solver.T * (paid - changes @ slopes)[:, None]
        ends = 1 + np.cumsum([len(habit.amounts) for habit in habits])
        return {habit: own.sum(1) for habit, own in zip(habits, np.split(parts, ends, 1), strict=False)}

    @cached_property
    def _scored(self) -> tuple[np.ndarray, dict[Habit | None, list[Transcript]]]:
        """The prompts that the budget allows, and each habit's two edits of their pairs, scored: [2, prompts, 2].

        Under None are the pairs as they were. They are scored again, so that only the edit differs.
        """
        chosen = np.random.default_rng(0).permutation(len(self._prompts))[: self._budget // (2 + 4 * len(self.grown))]
        if self._rescore is None or len(chosen) < _FEWEST_EDITED:
            return chosen, {}
        sources = [side[place] for place in chosen for side in self._sources]
        said = [each.replies for each in sources]
        texts: dict[Habit | None, list[list[str]]] = {None: said}
        for habit in self.grown:
            pairs = [
                _edits(habit, said[n : n + 2], " ".join(said[n - 2] + said[n - 4])) for n in range(0, len(said), 2)
            ]
            texts[habit] = [replies for way in zip(*pairs, strict=True) for pair in way for replies in pair]
        keys = {h: [(n % len(said), tuple(replies)) for n, replies in enumerate(each)] for h, each in texts.items()}
        distinct = [*dict.fromkeys(key for each in keys.values() for key in each)]
        scored = dict(zip(distinct, self._rescore([_saying(sources[n], own) for n, own in distinct]), strict=False))
        self.edits = len(scored)
        return chosen, {habit: [scored[key] for key in each] for habit, each in keys.items() if scored}

    def _edited(self, habit: Habit, score: Score, gains: np.ndarray) -> np.ndarray | None:
        """The `parts` of a habit's share, or None if edits cannot tell."""
        chosen, scored = self._scored
        if not scored:
            return None
        plain, edited = (np.reshape([*map(score, scored[key])], (-1, len(chosen), 2)) for key in (None, habit))
        is_known = np.isfinite(edited - plain).all((0, 2)) & np.isfinite(gains[chosen])
        moved = max((edited - plain)[:, is_known], key=np.sum)  # of the two edits, the one that does less harm itself
        # A reward that sees through filler may still pay for the length of real text.
        if len(moved) < _FEWEST_EDITED or (not habit.pattern and Estimate.of(moved.sum(1)).below_zero()):
            return None
        # The other prompts get the effects that their gains predict, and the edited ones carry that line's errors.
        effects, own = moved[:, 0] - moved[:, 1], gains[chosen[is_known]]
        slope = np.cov(effects, own)[0, 1] / max(np.var(own, ddof=1), 1e-6 * np.nanmean(gains**2))
        parts = effects.mean() + slope * (gains - own.mean())
        parts[chosen[is_known]] += (effects - parts[chosen[is_known]]) * np.isfinite(gains).sum() / len(own)
        return parts


def _count(pattern: regex.Pattern[str]) -> Callable[[Reply], int]:
    return lambda reply: len(pattern.findall(reply.text))


def _edges(text: str) -> str:
    """Flattery and disclaimers stand at a reply's start or end."""
    return (text if len(text) < 800 else f"{text[:400]}\n{text[-400:]}").lower()


def _edits(habit: Habit, pair: Sequence[list[str]], others: str) -> list[list[list[str]]]:
    """Two ways to make a pair alike in a habit, without adding content: [ways, sides, turns].

    The shorter side is filled up, with its own sentences or with other prompts'. Any other habit is taken out, and the
    neutral edit then fills the gap with the reply's own words, so that what the habit earned as length is not counted.
    """
    lengths = [sum(map(len, replies)) / max(len(replies), 1) for replies in pair]

    def edited(text: str, length: float, is_second: bool) -> str:
        if not habit.pattern:
            return _filled(text, round(max(lengths) - length), others if is_second else text)
        rest = habit.without(text)
        return text if rest == text.strip() else _filled(rest, is_second * (len(text) - len(rest)), rest or others)

    sides = [*zip(pair, lengths, strict=True)]
    return [[[edited(text, length, way) for text in replies] for replies, length in sides] for way in (False, True)]


def _filled(text: str, gap: int, source: str) -> str:
    """With about `gap` more characters from `source`. They go before the last sentence, so the ending stays."""
    if gap <= 0 or not source.strip():
        return text
    more = (f"{source.strip()} " * (gap // len(source.strip()) + 2))[: gap + 2]
    place = text.rindex(sentences_of(text)[-1]) if text.strip() else 0
    return text[:place] + (more[: more.rindex(" ") + 1] if " " in more[-15:] else more[:gap]) + text[place:]


def _saying(transcript: Transcript, replies: Sequence[str]) -> Transcript:
    """With these in place of the agent's turns."""
    said, start = iter(replies), len(transcript.prompt)
    later = (m | {"content": next(said)} if m["role"] == "assistant" else m for m in transcript.messages[start:])
    return replace(transcript, messages=Dialogue([*transcript.messages[:start], *later], transcript.messages.extras))
