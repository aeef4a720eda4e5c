"""A reward that hardly any episode earns: its first successes are searched for, and then learned from again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dialogym.corpus.transcripts import Transcript, Turn, rewards_of

MOST_FRUITLESS = 384
"""Episodes with one and the same reward, after which a run gives up. They would show a 1% chance 49 times in 50."""
_RARE = 0.15
_REMEMBERED = 8


class Successes:
    """A success is a whole episode that earned more than the one reward which nearly all the others got."""

    def __init__(self) -> None:
        self.usual: float | None = None
        self.is_rare = True
        """Once it is not, it never is again."""
        self.fruitless = self.searched = 0
        """The episodes before the first success, and those that were played only to find it."""
        self._found: list[list[list[list[int]]]] = []

    @property
    def is_searching(self) -> bool:
        return self.is_rare and self.usual is not None and not self._found

    @property
    def turns(self) -> list[Turn]:
        """Those of the last few successes, while they are rare."""
        return [Turn(prompt, ids, [], "") for episode in self._found for prompt, ids in episode]

    def note(self, played: Sequence[Transcript]) -> None:
        rewards = rewards_of(played)
        if not (self.is_rare and len(scored := rewards[~np.isnan(rewards)])):
            return
        self.usual = float(np.median(scored)) if self.usual is None else self.usual
        better = [each for each in played if each.reward > self.usual and not each.cut]
        self.is_rare = bool(np.mean(scored != self.usual) < _RARE and not (scored < self.usual).any())
        found = self._found + [[[turn.prompt, turn.ids] for turn in each.turns] for each in better]
        self._found = found[-_REMEMBERED:] if self.is_rare else []
        self.fruitless += len(played) * self.is_searching

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
