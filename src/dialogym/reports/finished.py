"""A finished run as `show` reads it: four text files of its folder. No model is opened and no code is run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from dialogym.arguments import without_arguments
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.errors import DialogymError
from dialogym.files import read_json
from dialogym.runs.folder import RunFolder
from dialogym.settings import read_config

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class Turn(BaseModel):
    role: str
    content: str


class Sample(BaseModel):
    """A row of `samples.jsonl`. Those of version 0.1 have no rewards."""

    query: str
    context: list[str] = []
    conversation_id: Any = None
    extras: dict[str, Any] = {}
    before: str
    after: str
    reward_before: _Number | None = None
    reward_after: _Number | None = None
    sampled_reward_after: _Number | None = None
    """The query's part in the report's reward. The two above are of the decoded replies."""
    conversation_before: list[Turn] = []
    conversation_after: list[Turn] = []

    @property
    def prompt(self) -> Dialogue:
        return Dialogue(
            as_dialogue([*self.context, self.query]), {"conversation_id": self.conversation_id} | self.extras
        )

    @property
    def gain(self) -> float | None:
        return (
            None if self.reward_before is None or self.reward_after is None else self.reward_after - self.reward_before
        )

    def turns(self, moment: str) -> list[Turn]:
        """The conversation `before` or `after` training, less the prompt. It is empty if there was only one reply."""
        turns: list[Turn] = getattr(self, f"conversation_{moment}")
        prompt, spoken = [*self.context, self.query], [turn for turn in turns if turn.role != "system"]
        return spoken[len(prompt) :] if [turn.content for turn in spoken[: len(prompt)]] == prompt else turns


class _Figures(BaseModel):
    reward: _Number | None


class _Learned(BaseModel):
    phrases: list[str] = []
    examples: list[Sample] = []


class _Report(BaseModel):
    """What every report has, so that a damaged one is named before any of it is shown."""

    queries: Annotated[int, Field(strict=True)]
    before: _Figures
    after: _Figures
    change_errors: dict[str, _Number | None]
    warnings: list[str]
    verdict: str = ""
    reason: str = ""
    learned: _Learned = _Learned()


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    report: dict[str, Any]
    samples: list[Sample]
    settings: dict[str, Any]

    @classmethod
    def open(cls, path: str | Path) -> Self:
        folder = _finished_folder(Path(path).expanduser())
        report = read_json(folder.path / "report.json")
        try:
            file = "report.json"
            _Report.model_validate(report)
            file = "samples.jsonl"
            samples = [Sample.model_validate(row) for row in folder.read_lines(file)]
        except ValidationError as error:
            fault = error.errors()[0]
            raise DialogymError(
                f"{folder.path / file} is damaged ({'.'.join(map(str, fault['loc'])) or 'its content'}: "
                f"{fault['msg']}). Remove report.json to have both made again. {folder.how_to_resume}"
            ) from None
        return cls(folder.path, report | {"run": str(folder.path)}, samples, read_config(folder.path / "config.toml"))

    @property
    def terms(self) -> list[str]:
        """Those of its reward, as they were named."""
        by_turn = [f"{term} each turn" for term in self.settings.get("turn_reward", ())]
        return [*map(str, self.settings.get("reward", ())), *by_turn]

    @property
    def reward(self) -> str:
        """As a page shows it."""
        return " + ".join(map(without_arguments, self.terms)) or "the environment's"


def _finished_folder(path: Path) -> RunFolder:
    if (path / "comparison.json").is_file():
        raise DialogymError(f"{path} is a comparison of systems, and not a run. Its page is {path / 'report.html'}.")
    if path.is_file():
        raise DialogymError(f"{path} is a file. Give a run's folder, such as {path.parent}.")
    if not (path / "run.json").exists() and (inside := sorted(path.glob("*/report.json"))):
        raise DialogymError(f"{path} is not a run, but it holds some. Name one or more, such as {inside[0].parent}.")
    folder = RunFolder.open(path)
    if not folder.has("report.json"):
        raise DialogymError(f"The run in {path} has not finished, so it has no report. {folder.how_to_resume}")
    return folder


def logged_steps(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows of `metrics.jsonl` that are about reinforcement learning. There are none if the file is gone."""
    path = folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # one that a crash or a full disk cut off
            row = json.loads(line)
            if isinstance(row, dict) and "step" in row and ("reward" in row or "check/reward" in row):
                yield row
