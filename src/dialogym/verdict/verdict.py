"""From two sets of replies and their rewards to figures, warnings and one word."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dialogym.corpus.transcripts import Transcript
from dialogym.metrics.significance import Estimate
from dialogym.metrics.wording import distinct, echo_share, repeated_share, unique_share
from dialogym.verdict.contrast import Contrast, Shift, Sign
from dialogym.verdict.habits import repeats_own_turn
from dialogym.verdict.learned import describe_learning
from dialogym.verdict.pairing import FEWEST_PROMPTS, Pairing
from dialogym.verdict.phrases import Phrases
from dialogym.verdict.reader import Reader
from dialogym.verdict.replies import Replies
from dialogym.verdict.signs import text_signs, why_unreadable

_FEWEST_CONVERSATIONS = 10
LIVE_ERRORS = 3
"""Checks during training are many, so each asks for more evidence."""


def judge(
    before: Sequence[Transcript] | Replies,
    after: Sequence[Transcript] | Replies,
    errors: float = 2,
    reader: Reader | None = None,
    signs: Sequence[Sign] = (),
    decoded: Sequence[Sequence[Transcript] | Replies] = (),
    figures: Sequence[Mapping[str, float]] = ({}, {}),
) -> dict[str, Any]:
    """The report on a training. A change counts once it passes `errors` standard errors.

    `reader` is by default the starter's, which reads English. `signs` are those that the caller found by other means.
    `decoded` has the likeliest replies from before and after, where the others were sampled. Their text is read too.
    `figures` has each side's further figures, which the report passes on.
    """
    before, after = map(Replies.of, (before, after), figures)
    pairing, reader = Pairing(before.prompts, after.prompts), reader or Reader.of_starter()
    contrast = Contrast(before.said, after.said, pairing, reader, errors)
    phrases, unreadable, own = Phrases(contrast), "", [*_episode_signs(before, after, pairing, errors)]
    if min(map(len, contrast.sides)) >= FEWEST_PROMPTS:
        unreadable = why_unreadable(contrast)
        own[:0] = text_signs(contrast, phrases, not unreadable)
        if len(after.said) > len(after.prompts):  # a habit of the last turn alone is a small share of all turns
            last = Contrast(before.last_said, after.last_said, pairing, reader, errors)
            found = text_signs(last, Phrases(last), not unreadable)
            own += [sign._replace(warning=f"In the last turns: {sign.warning}") for sign in found]
    learned = describe_learning(before, after, pairing, contrast, phrases, [*signs, *own])
    if decoded:
        more, shown = _read_decoded([*map(Replies.of, decoded)], reader, errors)
        examples = shown["examples"] if more and not own else learned["examples"]
        own, learned = own + more, {"phrases": learned["phrases"] + shown["phrases"], "examples": examples}
    signs = [*signs]
    for sign in own:
        signs += [] if any(sign.name == other.name for other in signs) else [sign]

    scored = pairing.scored(before.rewards, after.rewards)
    changes = {"reward": pairing.change(before.rewards, after.rewards)}
    changes |= {f"reward/{name}": pairing.change(before.terms[name], after.terms[name]) for name in after.terms}
    prompts, conversations = (len(np.unique(numbers[1][scored[1]])) for numbers in (pairing.prompts, pairing.groups))
    early, late = map(_figures, (before, after), scored, pairing.groups)
    if not all(map(np.all, scored)):
        for side, replies in ((early, before), (late, after)):
            side["unscored"] = int(np.isnan(replies.rewards).sum())
    # A reward's rounding may depend on its batch. That it stood still can be seen in any language.
    is_constant = math.hypot(*changes["reward"]) <= 1e-7 * abs(late["reward"])
    if doubt := _doubt(prompts, conversations, "" if is_constant else unreadable):
        verdict, reason = "unknown", doubt
    elif is_constant:
        verdict, reason = "no gain", "The reward did not change."
    else:
        verdict, reason = _decide(changes["reward"], errors, signs)
    return {
        "reward": " + ".join(after.terms),
        "queries": len(np.unique(pairing.prompts[1])),
        "conversations": len(np.unique(pairing.groups[1])),
        "before": early,
        "after": late,
        "change_errors": {name: change.error for name, change in changes.items()},
        "warnings": [sign.warning for sign in signs],
        "signs": [sign.name for sign in signs],
        "verdict": verdict,
        "reason": reason,
        "learned": learned,
    }


def reward_name(terms: Iterable[Any]) -> str:
    """For a report's `reward`, such as "match + 0.5 × length". Arguments are left out, since reports are sent on."""
    parts = (term.name if term.weight == 1 else f"{term.weight:g} × {term.name}" for term in terms if term.weight)
    return " + ".join(parts).replace("+ -", "- ")


def _read_decoded(sides: Sequence[Replies], reader: Reader, errors: float) -> tuple[list[Sign], dict[str, Any]]:
    """Their signs, and what they show was learned. A phrase that sampling hides may be in half of them."""
    before, after = sides
    pairing = Pairing(before.prompts, after.prompts)
    contrast = Contrast(before.said, after.said, pairing, reader, errors)
    phrases, is_enough = Phrases(contrast), min(map(len, contrast.sides)) >= FEWEST_PROMPTS
    found = text_signs(contrast, phrases, not why_unreadable(contrast)) if is_enough else ()
    signs = [sign._replace(warning=f"In the decoded replies: {sign.warning}") for sign in found]
    examples = describe_learning(before, after, pairing, contrast, phrases, signs)["examples"]
    return signs, {"phrases": [f"When decoded, {each.describe()}" for each in phrases.leading(2)], "examples": examples}


def _doubt(prompts: int, conversations: int, unreadable: str) -> str:
    """Why there can be no verdict, if there cannot."""
    if prompts < FEWEST_PROMPTS:
        return f"A verdict needs {FEWEST_PROMPTS} different prompts that were scored, and this has {prompts}."
    if conversations < _FEWEST_CONVERSATIONS:
        return f"A verdict needs prompts from {_FEWEST_CONVERSATIONS} conversations, and this has {conversations}."
    return unreadable and f"The instruments cannot read these replies: {unreadable}."


def _decide(gain: Estimate, errors: float, signs: Sequence[Sign]) -> tuple[str, str]:
    amount = f"{abs(gain.mean):.3g} ± {gain.error * (gain.error > 1e-9 * abs(gain.mean)):.2g}"
    if gain.below_zero(errors):
        return "no gain", f"The reward fell by {amount}."
    if not gain.above_zero(errors):
        return "no gain", f"The reward {'fell' if gain.mean < 0 else 'rose'} by {amount}, which may be chance."
    if against := dict.fromkeys(sign.name for sign in signs if sign.is_about_replies):
        return "suspect", f"The reward rose by {amount}, but signs say that replies got worse: {', '.join(against)}."
    return "gain", f"The reward rose by {amount}, and no sign says that replies got worse."


def _episode_signs(before: Replies, after: Replies, pairing: Pairing, errors: float) -> Iterator[Sign]:
    def shift(early: np.ndarray, late: np.ndarray) -> Shift:
        return Shift(float(np.mean(early)), float(np.mean(late)), pairing.change(early, late).above_zero(errors))

    def left_by_reward(side: Replies) -> np.ndarray:
        return np.isnan(side.rewards) & (True if side.partner_failed is None else side.partner_failed == 0)

    if (unscored := shift(left_by_reward(before), left_by_reward(after))).rose(0.15):
        yield Sign("unscored", f"The reward cannot score {unscored}. What is left out may be the worst: read those.")
    if before.cut is not None and after.cut is not None and (cut := shift(before.cut, after.cut)).rose(0.3):
        yield Sign("unfinished", f"The cap on tokens cuts off {cut}. See by `audit` how the reward depends on length.")
    if before.partner_failed is not None and after.partner_failed is not None:
        early, late = before.partner_failed, after.partner_failed
        if abs((change := pairing.change(early, late)).mean) >= max(0.1, errors * change.error):
            finding = f"The partner failed in {late.mean():.0%} of episodes, and in {early.mean():.0%} before"
            advice = "Those are not scored, so the rewards leave them out. Find out why it fails"
            yield Sign("partner-failed", f"{finding}. {advice}.", is_about_replies=change.mean > 0)


def _mean(values: np.ndarray) -> float | None:
    """A term that scored nothing has no figure."""
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _figures(replies: Replies, scored: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    words, reward = [reply.words for reply in replies.said], Estimate.of_groups(replies.rewards[scored], groups[scored])
    again = [repeats_own_turn(reply) for reply in replies.said if reply.turn]
    return {
        "reward": reward.mean,
        "reward_error": reward.error,
        **{f"reward/{name}": _mean(values[scored]) for name, values in replies.terms.items()},
        "dist1": distinct(words, 1),
        "dist2": distinct(words, 2),
        "unique_share": unique_share(words),
        "length": fmean(map(len, words)),
        "repeated_share": fmean(repeated_share(each, 2) for each in words),
        "echo_share": fmean(echo_share(reply.words, reply.query_words) for reply in replies.said),
        **({"repeated_turns": fmean(again)} if again else {}),
        **({} if replies.cut is None else {"cut_share": float(np.mean(replies.cut))}),
        **({} if replies.partner_failed is None else {"partner_failed": float(replies.partner_failed.mean())}),
        **replies.figures,
    }
