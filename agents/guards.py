"""Guards hold a few general faults of replies at the starting model's level, by prices that adjust themselves.

A price is a share of what a reply gained, and at most half. So a guard decides among the replies that the reward
likes. Where all the right replies have some fault, as a task's labels do, they still beat the wrong ones. Prices that
could take a whole gain would keep the model from learning the reward at all.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript, mean_reward, rewards_of
from dialogym.verdict.phrases import Phrases
from dialogym.verdict.replies import Contrast, Reply, Side
from dialogym.verdict.signs import NOT_FOR_TASKS, breaks_off, is_thin, loops, repeats, restates
from dialogym.verdict.verdict import phrases_among

GUARDS = ("drift", "echo", "unfinished", "catch-phrase", "gutted", "repetition")
"""Each is named after the verdict's sign that it keeps away."""
_MOST_TAKEN = 0.5  # of a gain, by all the guards together
_SLACK, _CHECK_SLACK = 0.05, 0.1  # in shares of replies
_CLEAR_RISE = 0.2
_RIVALS = 32  # earlier prompts, against which a reply must suit its own
_EARLIER = 0.15  # how much smaller a share of replies makes a phrase a fault here than in the verdict


class Guards:
    """Call `begin` first. Give it all processes' episodes, so that each has the same prices."""

    def __init__(self, expect: Collection[str], examples: Sequence[Transcript] = ()) -> None:
        """`expect` lifts the guards that it names. So do `examples` of right replies, where those have the fault."""
        lifted = {*expect, *["catch-phrase"] * ("phrase" in expect)}
        self._expected, self._examples = phrases_among(expect), examples
        self.prices = {name: 0.0 for name in GUARDS if name not in lifted}
        self._phrases: list[str] = []
        """Those that the last check found to be spreading."""
        self._rivals: list[list[dict[str, Any]]] = []

    def begin(self, sampled: Sequence[Transcript], decoded: Sequence[Transcript]) -> None:
        """With the starting model's episodes on the validation prompts."""
        self._start = sampled, decoded
        contrast = self._contrast((sampled, self._examples or sampled))
        for name, (early, late) in self._measure(contrast, _spreading(contrast)).items():
            if late.mean() > early.mean() + _CLEAR_RISE or (contrast.is_task_talk and name in NOT_FOR_TASKS):
                del self.prices[name]
        self._rivals = [[*each.messages] for each in sampled]

    def state_dict(self) -> dict[str, Any]:
        return {"prices": dict(self.prices), "phrases": self._phrases, "rivals": self._rivals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prices, self._phrases, self._rivals = state["prices"], state["phrases"], state["rivals"]

    def faults(self, played: Sequence[Transcript]) -> dict[str, tuple[float, np.ndarray]]:
        """For each guard, the starting model's share of its fault, and that of each of these episodes."""
        rivals = [Transcript(Dialogue(talk[:-1]), Dialogue(talk)) for talk in self._rivals]
        phrases = self._phrases + _spreading(self._contrast((self._start[0], played)))
        found = self._measure(self._contrast((self._start[0], [*played, *rivals])), phrases)
        return {name: (early.mean(), late[: len(played)]) for name, (early, late) in found.items()}

    def charged(self, rewards: np.ndarray, played: Sequence[Transcript], samples: int) -> np.ndarray:
        """Move the prices by a step's faults, and take them from its `rewards` [groups, samples].

        A gain counts from the group's worst reward, or from the starting model's mean if that is lower. A fault counts
        by the gain of the replies that have it, since the next step's replies will be more like those.
        """
        least = np.fmin(np.fmin.reduce(rewards, 1, keepdims=True), mean_reward(self._start[0]))
        gains, kept = np.nan_to_num(rewards - least).flatten(), np.ones(len(played))
        for name, (level, own) in self.faults(played).items():
            self._move(name, np.average(own, weights=gains if gains.any() else None) - level - _SLACK)
            kept *= 1 - self.prices[name] * own
        self._rivals = [*self._rivals, *([*each.messages] for each in played[::samples])][-_RIVALS:]
        return rewards - (_MOST_TAKEN * (1 - kept) * gains).reshape(rewards.shape)

    def value(self, sampled: Sequence[Transcript], decoded: Sequence[Transcript]) -> float:
        """What a checkpoint is worth: its mean reward, less a share of its gain if it has a fault more than the start.

        Decoded replies collapse before sampled ones do, so their faults raise the prices too.
        """
        contrasts = [self._contrast(sides) for sides in zip(self._start, (sampled, decoded), strict=True)]
        self._phrases, worst = [*dict.fromkeys(text for each in contrasts for text in _spreading(each))], 0.0
        for contrast in contrasts:
            for name, sides in self._measure(contrast, self._phrases).items():
                early, late, error = contrast.shift_of(sides, [side.groups for side in contrast.sides])
                if (rise := late - early - _CHECK_SLACK - np.nan_to_num(error)) > 0:
                    self._move(name, rise)
                    worst = max(worst, rise)
        start, now = mean_reward([*self._start[0], *self._start[1]]), mean_reward([*sampled, *decoded])
        return now - _MOST_TAKEN * worst / (worst + _CHECK_SLACK) * (now - start if now > start else 0)

    def _contrast(self, sides: Sequence[Sequence[Transcript]]) -> Contrast:
        return Contrast(sides, self._expected, most=math.inf)

    def _move(self, name: str, excess: float) -> None:
        self.prices[name] = float(np.clip(self.prices[name] + excess, 0, 1))

    def _measure(self, contrast: Contrast, phrases: Sequence[str]) -> dict[str, list[np.ndarray]]:
        """For each guard and side, the share of each episode's turns that have the fault."""
        usual = float(np.median([len(reply.text) for reply in contrast.before.turns]))
        measures: dict[str, Callable[[Reply], Any]] = {
            "drift": lambda reply: reply.side.fit[reply.place] < 0.5,
            "echo": restates,
            "unfinished": lambda reply: reply.side.transcripts[reply.episode].cut or breaks_off(reply),
            "catch-phrase": lambda reply: any(phrase in reply.wording for phrase in phrases),
            "gutted": lambda reply: reply.size <= 2 or (4 * len(reply.text) <= usual and is_thin(reply)),
            "repetition": lambda reply: repeats(reply) or loops(reply),
        }
        return {name: [_by_episode(side, measures[name]) for side in contrast.sides] for name in self.prices}


def _by_episode(side: Side, measure: Callable[[Reply], Any]) -> np.ndarray:
    def summed(turns: Sequence[Reply], values: Any) -> np.ndarray:
        return np.bincount(np.array([turn.episode for turn in turns], int), values, len(side.transcripts))

    return summed(side.replies, [bool(measure(reply)) for reply in side.replies]) / summed(side.turns, None)


def _spreading(contrast: Contrast) -> list[str]:
    """In the form of `Reply.wording`."""
    return [f" {' '.join(words)} " for words in Phrases(contrast).spreading(_EARLIER)]


def paid(played: Sequence[Transcript], samples: int, guards: Guards | None, pays_cut: bool) -> list[Transcript]:
    """A step's episodes as training pays them: less the guards' prices, and with nothing for a cut reply's merits.

    The reward has not seen how such a reply would have ended. Beside whole replies it can therefore be blamed, by a
    reward or a price that puts it below their mean, and is otherwise left out. Cut replies alone are compared as usual.
    """

    def mean_of_whole(values: np.ndarray) -> np.ndarray:
        return np.where(is_whole, values, 0).sum(1, keepdims=True) / np.maximum(is_whole.sum(1, keepdims=True), 1)

    def repaid(each: Transcript, total: float) -> Transcript:
        earlier = each.paid[:-1]
        return each if total == each.reward else replace(each, reward=total, paid=[*earlier, total - sum(earlier)])

    totals = rewards_of(played).reshape(-1, samples if samples > 1 else len(played))
    is_cut = np.reshape([bool(each.cut) and not pays_cut for each in played], totals.shape)
    is_whole = ~is_cut & ~np.isnan(totals)
    is_beside = is_cut & is_whole.any(1, keepdims=True)
    net = np.where(is_beside, np.minimum(totals, mean_of_whole(totals)), totals)
    net = guards.charged(net, played, samples) if guards else net
    bar = mean_of_whole(net)
    net[is_beside & (net >= bar - 1e-9 * abs(bar))] = np.nan
    return [*map(repaid, played, net.flatten().tolist())]
