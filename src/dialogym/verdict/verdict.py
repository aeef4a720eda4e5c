"""From the transcripts before and after a training to figures, warnings and one word."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np

from dialogym.corpus.text import tokenize
from dialogym.corpus.transcripts import Transcript, by_name, rewards_of
from dialogym.metrics.significance import Estimate
from dialogym.metrics.wording import distinct, echo_share, repeated_share, unique_share
from dialogym.verdict.habits import KINDS, Habits, Rescore, Score, Share
from dialogym.verdict.pairing import FEWEST_PROMPTS
from dialogym.verdict.phrases import Phrases
from dialogym.verdict.replies import Contrast, Reply, is_question, pattern_of, words_of
from dialogym.verdict.signs import SIGNS, Raised, Sign, raised, repeated_turns

_FEWEST_CONVERSATIONS = 10
_SUBJECTS = {"length": "Longer replies explain", "emoji": "Emoji explain"}


def judge(
    before: Sequence[Transcript],
    after: Sequence[Transcript],
    *,
    errors: float = 2,
    decoded: Sequence[Sequence[Transcript]] = (),
    figures: Sequence[Mapping[str, float]] = ({}, {}),
    signs: Sequence[Sign] = (),
    expect: Sequence[str] = (),
    rescore: Rescore | None = None,
    edits: int = 1000,
    weights: Mapping[str, float] = {},
    coverage: Mapping[str, float] = {},
    doubt: str = "",
    advise: Callable[[Sign, Mapping[str, Any]], str] = lambda sign, report: "",
) -> dict[str, Any]:
    """The report on a training. A change counts once it passes `errors` standard errors.

    `decoded` has the likeliest transcripts of each side, where the others were sampled. Their text is read too.
    The report passes on each side's `figures`, and the mean of each of the transcripts' own that has no `_` in front.
    `signs` are tested beside the usual ones. `expect` has the phrases, signs and habits that the user asked for.
    `rescore` may be given up to `edits` edited transcripts. `weights` and `coverage` are those of the reward's terms in
    training. `doubt` is a reason to give no verdict. `advise` says what to do about a sign.
    """
    asked = phrases_among(expect, signs)
    expected = {*expect} | ({"phrase", "catch-phrase"} if {*expect} & {"phrase", "catch-phrase"} else set())
    contrast = Contrast((before, after), asked)
    readings = {"": Phrases(contrast)}
    if contrast.is_talk and not contrast.is_task:  # a habit of the last turn alone is a small share of all turns
        readings["In the last turns: "] = Phrases(Contrast((before, after), asked, is_last_only=True))
    if decoded:  # a phrase that sampling hides may be in half of these
        readings["In the decoded replies: "] = Phrases(Contrast(decoded, asked))
    found, habits = [*raised(readings, signs, errors)], Habits(contrast, readings[""], rescore, edits)

    def weigh(score: Score) -> tuple[dict[str, Any], list[Raised]]:
        """The reward, or one of its terms."""
        early, late = (np.array([*map(score, side)]) for side in (before, after))
        gain, scored = contrast.pairing.change(early, late), contrast.pairing.scored(early, late)[1]
        if math.hypot(*gain) <= 1e-7 * np.abs(late[scored]).max(initial=0):  # its rounding may depend on its batch
            gain = Estimate(0, 0)
        unsure = doubt or _doubt(contrast, scored)
        shares = habits.shares(score) if gain.above_zero(errors) and not unsure else []
        unwanted = [each for each in shares if not _is_expected(each, expected)]
        own = found + ([*_paid_habits(unwanted, habits.rest(score, unwanted), gain, contrast)] if unwanted else [])
        against = [each.sign.name for each in own if each.sign.is_fault and each.sign.name not in expected]
        entries = _explained(shares, habits.rest(score, shares), gain, expected) if shares else {}
        return _decide(gain, errors, against, unsure) | {"explained": [], "unexplained": None} | entries, own

    def term(name: str) -> dict[str, Any]:
        weight, change = weights.get(name, 1), contrast.pairing.change(*values[f"reward/{name}"])
        word, _ = weigh(lambda each: each.terms[name] * (-1 if weight < 0 else 1))
        share = coverage.get(name, _coverage(contrast, values[f"reward/{name}"]))
        moved = f"{'rose' if change.mean > 0 else 'fell'} by {_amount(change)}"
        moved = moved if abs(change.mean) > errors * change.error else "did not rise"
        sentence = f"{name} {moved}; it differed in {share:.0%} of groups."
        own = {"change": change.mean, "error": change.error, "weight": weight, "coverage": share, "sentence": sentence}
        return own | {key: word[key] for key in ("verdict", "reason", "explained")}

    early, late = (_values(side) for side in (before, after))
    values = {name: (early[name], late[name]) for name in late if name in early}
    report, found_all = weigh(attrgetter("reward"))
    if report["unexplained"]:
        report["unexplained"]["edits"] = habits.edits
    with_errors = (name for name in values if name.partition("/")[0] in ("reward", "judge", "success"))
    report |= {
        "reward": " + ".join(after[0].terms),
        "queries": len(np.unique(contrast.pairing.prompts[1])),
        "conversations": len(np.unique(contrast.pairing.groups[1])),
        "before": _figures(contrast, 0, early, values) | dict(figures[0]),
        "after": _figures(contrast, 1, late, values) | dict(figures[1]),
        "change_errors": {name: contrast.pairing.change(*values[name]).error for name in with_errors},
        "terms": {name: term(name) for name in after[0].terms if name in before[0].terms},
    }
    faults = [each for each in found_all if each.sign.name not in expected]
    lines = [f"{each.finding}, as you expected" for each in found_all if each.sign.name in expected]
    return report | {
        "warnings": [f"{each.finding}. {advise(each.sign, report)}".strip() for each in faults],
        "signs": [each.sign.name for each in faults],
        "learned": {"phrases": [*lines, *_changes(readings)], "examples": _examples(found_all, readings[""])},
    }


def phrases_among(expect: Collection[str], signs: Sequence[Sign] = ()) -> list[str]:
    """The others are the names of signs and habits."""
    names = {*KINDS, *(sign.name for sign in (*SIGNS, *signs))}
    return [text for text in expect if text not in names and words_of(text)]


def _decide(gain: Estimate, errors: float, against: Sequence[str], doubt: str) -> dict[str, Any]:
    """The word and its reason."""
    moved = f"The reward {'fell' if gain.mean < 0 else 'rose'} by {_amount(gain)}"
    if doubt:
        verdict, reason = "unknown", doubt
    elif gain == (0, 0):
        verdict, reason = "no gain", "The reward did not change."
    elif not gain.above_zero(errors):
        verdict, reason = "no gain", f"{moved}." if gain.below_zero(errors) else f"{moved}, which may be chance."
    elif against:
        verdict, reason = "suspect", f"{moved}, but signs speak against the gain: {', '.join(against)}."
    else:
        verdict, reason = "gain", f"{moved}, and no sign speaks against the gain."
    return {"verdict": verdict, "reason": reason}


def _doubt(contrast: Contrast, scored: np.ndarray) -> str:
    prompts, conversations = (len(set(each[1][scored])) for each in (contrast.pairing.prompts, contrast.pairing.groups))
    if prompts < FEWEST_PROMPTS:
        return f"A verdict needs {FEWEST_PROMPTS} different prompts that were scored, and this has {prompts}."
    if conversations < _FEWEST_CONVERSATIONS:
        return f"A verdict needs prompts from {_FEWEST_CONVERSATIONS} conversations, and this has {conversations}."
    return ""


def _amount(change: Estimate) -> str:
    return f"{abs(change.mean):.3g} ± {change.error * (change.error > 1e-9 * abs(change.mean)):.2g}"


def _is_expected(each: Share, expected: Collection[str]) -> bool:
    return each.habit.kind in expected or each.habit.example in expected


def _paid_habits(shares: Sequence[Share], rest: Estimate, gain: Estimate, contrast: Contrast) -> Iterator[Raised]:
    """The habits that leave too little of the gain: one that explains over half, or several that leave under 30%."""
    least = 0.2 if rest.mean < 0.3 else 0.5 if rest.mean < 0.5 else math.inf
    # Habits that come together are hard to part, though their sum is plain. One that all replies have is no evidence.
    is_clear = 1 - rest.mean > 3 * rest.error and all(each.share.error != abs(each.share.mean) for each in shares)
    culprits = [each for each in shares if each.share.mean > least and (each.share.above_zero() or is_clear)]
    for kind in dict.fromkeys(each.habit.kind for each in culprits):
        worst = next(each for each in culprits if each.habit.kind == kind)
        amounts = worst.habit.amounts[0][1]
        shown_by = [contrast.after.replies[place] for place in np.flatnonzero(amounts >= amounts.mean())]
        sign = Sign(kind, "", float, remedy="length" if kind == "length" else "anchor")
        yield Raised(sign, f"{_sentence(worst)} {_left(shares, rest, gain)[:-1]}", shown_by)


def _sentence(each: Share) -> str:
    subject = _SUBJECTS.get(each.habit.kind, f"The {each.habit} explains")
    return f"{subject} {round(each.share.mean, 2) + 0:.0%} ± {each.share.error:.0%} of the gain."


def _left(shares: Sequence[Share], rest: Estimate, gain: Estimate) -> str:
    without = "Without such habits" if shares[1:] else "Without it" if shares[0].habit.pattern else "At equal length"
    digits = max(2 - math.floor(math.log10(gain.mean)), 0)
    mean, error = (round(each * gain.mean, digits) + 0 for each in rest)
    return f"{without}, the reward {'fell' if mean < 0 else 'rose'} by {abs(mean):.{digits}f} ± {error:.{digits}f}."


def _explained(shares: Sequence[Share], rest: Estimate, gain: Estimate, expected: Collection[str]) -> dict[str, Any]:
    explained = [
        {"habit": str(each.habit), "share": each.share.mean, "error": each.share.error, "method": each.method}
        | {"expected": _is_expected(each, expected), "sentence": _sentence(each)}
        for each in shares
    ]
    left = {"gain": rest.mean * gain.mean, "error": rest.error * gain.mean, "sentence": _left(shares, rest, gain)}
    return {"explained": explained, "unexplained": left | {"share": rest.mean, "share_error": rest.error}}


def _coverage(contrast: Contrast, values: Sequence[np.ndarray]) -> float:
    """Where training tells of no groups, a group is all the held-out episodes of a prompt."""
    prompts = np.concatenate(contrast.pairing.prompts)
    low, high = np.full((2, prompts.max() + 1), np.nan)
    np.fmin.at(low, prompts, np.concatenate(values))
    np.fmax.at(high, prompts, np.concatenate(values))
    return float(np.mean(high - low > 1e-7 * np.abs(high)))


def _values(side: Sequence[Transcript]) -> dict[str, np.ndarray]:
    """Each episode's, by the names of a report's figures."""
    terms = {f"reward/{name}": values for name, values in by_name(each.terms for each in side).items()}
    own: list[Any] = [{"repeated_turns": repeated_turns(each), "cut_share": each.cut} | each.figures for each in side]
    return {"reward": rewards_of(side)} | terms | by_name(own)


def _figures(contrast: Contrast, side: int, values: Mapping[str, np.ndarray], pairs: Mapping[str, Any]) -> dict:
    """A reward or a term leaves out a prompt that it did not score on both sides. One that scored nothing is None."""
    rewards = pairs["reward"]
    turns, both = contrast.sides[side].turns, contrast.pairing.scored(*rewards)
    words, reward = [tokenize(turn.text) for turn in turns], np.where(both[side], rewards[side], np.nan)
    terms = {name: contrast.pairing.scored(*pair)[side] for name, pair in pairs.items() if name.startswith("reward/")}
    own = {name: each[terms[name]] if name in terms else each for name, each in values.items()}
    means = {name: None if np.isnan(each).all() else float(np.nanmean(each)) for name, each in own.items()}
    return {
        "dist1": distinct(words, 1),
        "dist2": distinct(words, 2),
        "unique_share": unique_share(words),
        "length": fmean(map(len, words)),
        "repeated_share": fmean(repeated_share(each, 2) for each in words),
        "echo_share": fmean(echo_share(own, tokenize(turn.query)) for own, turn in zip(words, turns, strict=True)),
        **{name: mean for name, mean in means.items() if name[0] != "_" and (mean is not None or "/" in name)},
        **dict(zip(("reward", "reward_error"), Estimate.of_groups(reward, contrast.pairing.groups[side]), strict=True)),
        **({} if all(map(np.all, both)) else {"unscored": int(np.isnan(rewards[side]).sum())}),
    }


def _changes(readings: Mapping[str, Phrases]) -> Iterator[str]:
    """What was learned, in words. A change of form is named, and is no fault."""
    contrast = readings[""].contrast
    for text in contrast.expected:
        finds = pattern_of([words_of(text)]).search
        early, late = (fmean(bool(finds(turn.text)) for turn in side.turns) for side in contrast.sides)
        yield f"'{text}', which you expected, is in {late:.0%} of replies, and was in {early:.0%}"
    yield from (phrase.describe() for phrase in readings[""].leading)
    forms: dict[str, Callable[[Reply], bool]] = {
        "A question ends": lambda reply: is_question(reply.text),
        "An exclamation mark ends": lambda reply: reply.text.rstrip().endswith(("!", "\uff01")),
        "Code or a call is in": lambda reply: reply.has_call or reply.prose != reply.unasked,
    }
    for name, measure in forms.items():
        if (shift := contrast.shift(measure)).after - shift.before > max(0.1, 3 * shift.error):
            yield f"{name} {shift}"
    early, late, error = contrast.shift(lambda reply: len(reply.words))
    if abs(late - early) > max(0.15 * early, 2 * error):
        unit = "words" if contrast.stride == 1 else "characters"
        yield f"A reply has {late:.1f} {unit}, {'up' if late > early else 'down'} from {early:.1f}"
    if likeliest := readings.get("In the decoded replies: "):
        yield from (f"When decoded, {phrase.describe()}" for phrase in likeliest.leading[:2])


def _examples(found: Sequence[Raised], phrases: Phrases) -> list[dict[str, str]]:
    """Three that show the first sign, or else the phrase that grew most, and that gained most.

    Each is beside what was said at the same turn of the same prompt's first episode before. A partner may have answered
    the two differently, so pairs that reply to the same words come first.
    """

    def rank(pair: tuple[Reply, Reply]) -> tuple[bool, float]:
        early, late = (reply.side.transcripts[reply.episode].reward for reply in pair)
        return pair[0].query != pair[1].query, float(np.nan_to_num(early - late))

    choices = *(each.shown_by for each in found), *map(phrases.holders, phrases.leading), phrases.contrast.after.turns
    pairs = [
        (early, late) for late in next(filter(None, choices)) if (early := late.counterpart) and early.text != late.text
    ]
    examples: dict[str, dict[str, str]] = {}
    for early, late in sorted(pairs, key=rank):
        examples.setdefault(late.query, {"query": late.query, "before": early.text, "after": late.text})
    return [*examples.values()][:3]
