"""Which episodes depend on each other, and the errors that follow from that."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import DisjointSet

from dialogym.corpus.dialogues import CONVERSATION, Dialogue, turns_of
from dialogym.metrics.significance import Estimate

FEWEST_PROMPTS = 30
"""Fewer give no error that can be trusted."""
_TEMPLATE_SHARE = 0.2


class Pairing:
    """Numbers the prompts and the conversations of two sets of episodes, the same way in both."""

    def __init__(self, before: Sequence[Dialogue], after: Sequence[Dialogue]) -> None:
        numbers: dict[Hashable, int] = {}
        both = [*before, *after]
        prompts = np.array([numbers.setdefault(_key(prompt), len(numbers)) for prompt in both])
        conversations = _conversations([both[place] for place in np.unique(prompts, return_index=True)[1]])
        self.prompts = np.split(prompts, [len(before)])
        """For each side, the number of each episode's prompt."""
        self.groups = np.split(conversations[prompts], [len(before)])
        """For each side, the number of each episode's conversation."""

    def scored(self, before: np.ndarray, after: np.ndarray) -> list[np.ndarray]:
        """For each side, the episodes that have a value and whose prompt has one on the other side too."""
        known = [np.isfinite(values) for values in (before, after)]
        shared = np.intersect1d(*(prompts[has] for prompts, has in zip(self.prompts, known, strict=True)))
        return [has & np.isin(prompts, shared) for prompts, has in zip(self.prompts, known, strict=True)]

    def change(self, before: ArrayLike, after: ArrayLike) -> Estimate:
        """Of the mean over the episodes that are `scored`."""
        early, late = np.asarray(before, np.float64), np.asarray(after, np.float64)
        first, second = self.scored(early, late)
        return Estimate.of_change(early[first], late[second], self.groups[0][first], self.groups[1][second])


def _key(prompt: Dialogue) -> Hashable:
    partner = getattr(prompt, "extras", {}).get("partner_system")  # a guessing game has one opening and many secrets
    return str(_named(prompt)), str(partner), *((message["role"], message["content"]) for message in prompt)


def _named(prompt: Dialogue) -> object:
    return getattr(prompt, "extras", {}).get(CONVERSATION)


def _conversations(prompts: Sequence[Dialogue]) -> np.ndarray:
    """Prompts are of one conversation if their `conversation_id` says so.

    Without one, they are if they share their first turn, or two turns in a row. What many prompts share is a template
    and joins nothing, unless one of them ends with it.
    """
    holders: dict[Hashable, set[int]] = defaultdict(set)
    certain: set[Hashable] = set()
    for number, prompt in enumerate(prompts):
        turns, named = turns_of(prompt), _named(prompt)
        keys = [*turns[:1], *pairwise(turns)] if named is None else [(str(named),)]
        certain.update(key for key in keys[-1:] if isinstance(key, tuple))
        for key in keys:
            holders[key].add(number)
    joined = DisjointSet(range(len(prompts)))
    for shared, numbers in holders.items():
        if shared in certain or len(numbers) <= _TEMPLATE_SHARE * len(prompts):
            for pair in pairwise(numbers):
                joined.merge(*pair)
    return np.array([joined[number] for number in range(len(prompts))])
