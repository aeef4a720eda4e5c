"""The prompts of a run, as they are divided and stored."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.prompts import split_prompts
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder

PROMPTS = "prompts.jsonl"


class Prompts(NamedTuple):
    """Or the conversations to imitate, whose `held_out` are for validation, and come from the training side."""

    train: list[Dialogue]
    held_out: list[Dialogue]

    @classmethod
    def apart(
        cls, given: list[Dialogue], test: list[Dialogue], key: Callable[[Dialogue], str], progress: Progress
    ) -> "Prompts":
        """No prompt is trained on that has the `key` of a test prompt."""
        known = {*map(key, test)}
        if len(train := [prompt for prompt in given if key(prompt) not in known]) < len(given):
            progress.note(f"Left {len(given) - len(train):,} prompts out of training: they are test prompts too.")
        return cls(train, test)

    def with_validation(self, most: int, are_drawn: bool) -> "Prompts":
        """The training prompts, in two parts. A scenario's own `are_drawn`, and may all open alike."""
        count = min(most, len(self.train) // 4)
        parts = (self.train[count:], self.train[:count]) if are_drawn else split_prompts(self.train, most)
        return Prompts(*parts) if all(parts) else Prompts(self.train, self.train[:most])

    def save(self, folder: Path, name: str = PROMPTS) -> None:
        sets = self._asdict()
        rows = ({"split": split, "messages": each, "extras": each.extras} for split in sets for each in sets[split])
        RunFolder(folder).write_lines(name, rows)

    @classmethod
    def stored(cls, folder: RunFolder, name: str = PROMPTS) -> "Prompts":
        prompts = cls([], [])
        for row in folder.read_lines(name):
            getattr(prompts, row["split"]).append(Dialogue(row["messages"], row["extras"]))
        return prompts
