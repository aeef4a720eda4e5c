"""What the built-in tasks share: a difficulty, and a user who speaks from a table of wordings."""

import marshal
import random
import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.scenario import Scenario
from dialogym.errors import DialogymError

T = TypeVar("T")
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_ARTICLE = re.compile(r" an? (?=([aeiouAEIOU])?)")
_IN_AN_HOUR = {
    "rate": 4e-4, "anchor": 0.0, "test_queries": 50, "test_episodes": 50, "check_queries": 16, "check_every": 8,
}  # fmt: skip
"""For a model of 135M weights on two cores. The score is hard to cheat, and an anchor would take one more pass."""


class RuleBased(Scenario):
    """A task whose score is read from the messages and the tools' state alone, so that it holds with any partner."""

    wordings: ClassVar[Mapping[str, Mapping[str, Sequence[str]]]]
    """For each of the two users, the ways in which it says each thing."""
    steps_in_an_hour = 16  # of reinforcement learning; a task with shorter episodes has more

    def __init__(self, difficulty: int = 2) -> None:
        if isinstance(difficulty, bool) or difficulty not in (1, 2, 3):
            raise DialogymError(f"difficulty must be 1, 2 or 3, not {difficulty!r:.60}.")
        self.difficulty = int(difficulty)

    def presets(self, size: str, has_data: bool) -> dict[str, Any]:
        own = _IN_AN_HOUR | {"steps": self.steps_in_an_hour} if size == "small" else {}
        return super().presets(size, has_data) | own

    def begin(self, prompt: Dialogue, seed: int, turns: int) -> None:
        self.chance = random.Random(seed)
        """In place of `rng`, which takes as long to make as a step does."""
        super().begin(prompt, seed, turns)

    def _opening(self, number: int) -> Dialogue:
        """A start is needed for its prompt, and again in each episode. To draw it takes as long as two steps."""
        kind: type = type(self)
        if kind.__module__.rpartition(".")[0] != __package__:  # someone's subclass may have any other state
            return super()._opening(number)
        opening, state = marshal.loads(_start(kind, self.difficulty, number))
        vars(self).update(state)
        return Dialogue(opening)

    def say(self, chance: random.Random, thing: str, **values: Any) -> str:
        text = chance.choice(self.wordings[self.which_user][thing]).format_map(values)
        text = _ARTICLE.sub(lambda found: " an " if found[1] else " a ", text)
        return text[0].upper() + text[1:]

    def outcome(self) -> dict[str, Any]:
        return {"success": bool(self.speaker is None and self.turns_taken and self.score())}


@cache
def _start(kind: Any, difficulty: int, number: int) -> bytes:
    """The opening and the state, in a form that is quick to copy."""
    episode = kind(difficulty)
    opening = Scenario._opening(episode, number)
    del episode.turns  # which the environment may set otherwise
    return marshal.dumps(([*opening], vars(episode)))


def quick(rng: np.random.Generator) -> random.Random:
    """Python's generator, seeded by NumPy's, which is twenty times slower to choose from a list."""
    return random.Random(rng.random())


def some(chance: random.Random, values: Sequence[T], count: int) -> list[T]:
    """As `chance.sample`, in a third of the time."""
    left = [*values]
    return [left.pop(int(chance.random() * len(left))) for _ in range(count)]


def wordings_of(task: str) -> dict[str, dict[str, list[str]]]:
    """The train user needs many. From a few, a small model learns the phrases and not their meaning."""
    read = tomllib.loads((Path(__file__).parent / "wordings" / f"{task}.toml").read_text("utf-8"))
    for thing, ways in read.pop("camrest", {}).items():
        read["train"][thing] = ways + read["train"].get(thing, [])
    return read
