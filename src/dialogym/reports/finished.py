"""Finished runs as `show` reads them, and how two differ. No model is opened and no code is run."""

import json
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import hypot
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from dialogym.corpus.dialogues import Dialogue, Message, as_dialogue
from dialogym.corpus.text import tokenize
from dialogym.corpus.tool_calls import as_text
from dialogym.errors import DialogymError
from dialogym.files import digest, read_json
from dialogym.plugins import without_arguments
from dialogym.runs.folder import RunFolder
from dialogym.settings import RewardSettings, read_config
from dialogym.verdict.pairing import CONVERSATION, FEWEST_PROMPTS, Pairing

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_REWARD_SETTINGS = ("env", "turns", "partner", *RewardSettings.model_fields)
_MODELS_READ = {"critic": "critic", "match": "critic", "mmi": "inverse", "fluency": "inverse"}
_MODELS_READ |= {"embedding": "vectors", "novelty": "vectors"}


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: str
    content: str
    tool_calls: list[_Call] = []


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
    conversation_before: list[_Message] = []
    conversation_after: list[_Message] = []

    @property
    def prompt(self) -> Dialogue:
        return Dialogue(
            as_dialogue([*self.context, self.query]), {"conversation_id": self.conversation_id} | self.extras
        )

    @property
    def gain(self) -> float | None:
        before, after = self.reward_before, self.reward_after
        return None if before is None or after is None else after - before

    def reward(self, moment: str) -> float | None:
        return getattr(self, f"reward_{moment}")

    def said(self, moment: str) -> list[Message]:
        """What followed the prompt `before` or `after` training: one reply, or the rest of a conversation."""
        messages = [
            {"role": m.role, "content": as_text(m.model_dump())} for m in getattr(self, f"conversation_{moment}")
        ]
        prompt, spoken = [*self.context, self.query], [message for message in messages if message["role"] != "system"]
        if [message["content"] for message in spoken[: len(prompt)]] == prompt:
            messages = spoken[len(prompt) :]
        return messages or [{"role": "assistant", "content": getattr(self, moment)}]


class _Figures(BaseModel):
    reward: _Number | None


class _Learned(BaseModel):
    phrases: list[str] = []
    examples: list[Sample] = []


class _Share(BaseModel):
    share: _Number | None
    sentence: str


class _Habit(_Share):
    habit: str
    error: _Number | None
    method: str


class _Rest(_Share):
    share_error: _Number | None


class _Term(BaseModel):
    verdict: str
    sentence: str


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
    explained: list[_Habit] = []
    unexplained: _Rest | None = None
    terms: dict[str, _Term] = {}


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

    @cached_property
    def by_query(self) -> dict[Hashable, list[Sample]]:
        """A query is told from another by the turns before it, and by the conversation that its prompt names."""
        found: dict[Hashable, list[Sample]] = {}
        for sample in self.samples:
            found.setdefault((str(sample.extras.get(CONVERSATION)), *sample.context, sample.query), []).append(sample)
        return found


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


def other_reward(first: FinishedRun, other: FinishedRun) -> str:
    """What makes two runs' rewards mean different things, or "" if nothing that they store does."""
    if sorted(first.terms) != sorted(other.terms):
        return f"{other.reward} against {'other arguments' if other.reward == first.reward else first.reward}"
    for name in _REWARD_SETTINGS:
        ours, theirs = other.settings.get(name), first.settings.get(name)
        if name != "reward" and None not in (ours, theirs) and ours != theirs:
            return f"--{name.replace('_', '-')} is {ours!r} against {theirs!r}"
    for term in first.settings.get("reward", ()):
        model = _MODELS_READ.get(name := str(term).partition("=")[0])
        if model and len({_fingerprint(run, model) for run in (first, other)} - {None}) > 1:
            return f"each run has a model of its own behind {name}"
    return ""


def _fingerprint(run: FinishedRun, model: str) -> str | None:
    if model == "critic" and run.settings.get("critic"):
        return None  # the setting names it, and the settings are equal
    part = f"critic-{run.settings.get('recipe')}" if model == "critic" else model
    weights = run.path / "pretrained" / part / "weights.safetensors"
    return digest(weights) if weights.is_file() else None


def difference(first: FinishedRun, other: FinishedRun) -> dict[str, Any]:
    """`other` less `first`, after training. A figure that cannot be had is None, and one of the `notes` says why."""
    ours, theirs = other.by_query, first.by_query
    shared = [query for query in theirs if query in ours]
    sides = [[sample for query in shared for sample in side[query]] for side in (theirs, ours)]
    mismatch = other_reward(first, other)
    unscored = [run for run in (first, other) if all(sample.sampled_reward_after is None for sample in run.samples)]
    found: dict[str, Any] = {"run": str(other.path), "against": str(first.path), "queries": len(shared)}
    found |= dict.fromkeys(("reward", "reward_error", "length", "length_error", "same_share")) | {"paired": False}
    if shared:
        pairing = Pairing(
            *([theirs[query][0].prompt for query in shared for _ in run[query]] for run in (theirs, ours))
        )
        lengths = ([len(tokenize(sample.after)) for sample in side] for side in sides)
        found["length"], found["length_error"] = pairing.change(*lengths)
        same = [{s.after for s in ours[query]} == {s.after for s in theirs[query]} for query in shared]
        found["same_share"] = float(np.mean(same))
        rewards = [np.array([sample.sampled_reward_after for sample in side], dtype=np.float64) for side in sides]
        if not mismatch and pairing.scored(*rewards)[0].any():
            found["reward"], found["reward_error"] = pairing.change(*rewards)
            found["paired"] = True
    is_same_set = len(shared) == len(ours) == len(theirs)
    if unscored and is_same_set and not mismatch:
        found |= _unpaired(first.report["after"], other.report["after"])
    notes = _notes(found, (len(theirs), len(ours)), mismatch, unscored)
    return found | {"reading": _reading(found), "notes": list(notes)}


def _unpaired(first: dict[str, Any], other: dict[str, Any]) -> dict[str, float]:
    if not all(isinstance(side.get(name), float) for side in (first, other) for name in ("reward", "reward_error")):
        return {}
    error = hypot(first["reward_error"], other["reward_error"])
    return {"reward": other["reward"] - first["reward"], "reward_error": error}


def _reading(found: dict[str, Any]) -> str:
    if found["reward"] is None:
        return "not comparable"
    if found["queries"] < FEWEST_PROMPTS:
        return "too few queries"
    if abs(found["reward"]) <= 2 * found["reward_error"]:
        return "within chance"
    return "higher" if found["reward"] > 0 else "lower"


def _notes(
    found: dict[str, Any], counts: tuple[int, int], mismatch: str, unscored: Sequence[FinishedRun]
) -> Iterator[str]:
    shared = found["queries"]
    if not shared:
        yield "The runs were tested on different queries and share none, so nothing can be paired."
    elif counts != (shared, shared):
        yield (
            f"The runs were tested on different queries: {found['against']} on {counts[0]:,} and {found['run']} on "
            f"{counts[1]:,}. Only the {shared:,} that they share are compared."
        )
    if mismatch:
        yield (
            f"The runs have different rewards ({mismatch}), so their rewards are not compared. "
            "`dialogym assess RUN --reward NAME` judges each by one reward."
        )
    elif unscored and shared:
        instead = "" if found["reward"] is None else " The difference is that of the two reports, and is not paired."
        yield f"No reward for each query is stored in {' or '.join(str(run.path) for run in unscored)}.{instead}"
