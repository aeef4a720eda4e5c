"""A `learn` run's held-out episodes before and after training, and the report that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.transcripts import Transcript, stored
from dialogym.envs.conversations import Conversations
from dialogym.files import read_json, write_json
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources
from dialogym.verdict.opinion import add_opinion
from dialogym.verdict.verdict import judge, reward_name


class Measured(NamedTuple):
    """One policy on the held-out prompts, as `before.json` and `after.json` hold it."""

    sampled: list[Transcript]
    """As in training. Each prompt has the same number of them, one after another."""
    decoded: list[Transcript]
    """One for each prompt, with the policy's likeliest actions."""
    figures: dict[str, float]

    @property
    def samples(self) -> int:
        return len(self.sampled) // len(self.decoded)

    def save(self, path: Path) -> None:
        sampled = [each.row(number // self.samples) for number, each in enumerate(self.sampled)]
        decoded = [each.row(number) for number, each in enumerate(self.decoded)]
        write_json(path, {"sampled": sampled, "decoded": decoded, "figures": self.figures})

    @classmethod
    def load(cls, path: Path, prompts: Sequence[Dialogue]) -> "Measured":
        rows = read_json(path)
        sampled, decoded = ([Transcript.of_row(row, prompts) for row in rows[kind]] for kind in ("sampled", "decoded"))
        return cls(sampled, decoded, rows["figures"])


def write_report(
    folder: RunFolder, settings: LearnSettings, conversations: Conversations, prompts: list[Dialogue], log: Progress
) -> None:
    """The verdict is on the sampled episodes. A habit that only the decoded ones show counts too: users see those."""
    sides = [
        Measured.load(path, prompts) for path in (folder.part("before.json"), folder.part("trained") / "after.json")
    ]
    before, after = (spoken(conversations, side.sampled) for side in sides)
    means = (_mean_reward(side.decoded) for side in sides)
    figures = [
        side.figures | ({} if mean is None else {"decoded_reward": mean})
        for side, mean in zip(sides, means, strict=True)
    ]
    report = judge(before, after, decoded=[spoken(conversations, side.decoded) for side in sides], figures=figures)
    report["reward"] = reward_name(conversations.named_terms)
    if settings.judge:
        add_opinion(
            report, Resources.open(judge=settings.judge, device=settings.device).named_judge, before, after, log
        )
    early, late = sides
    sampled = (late.sampled[start : start + late.samples] for start in range(0, len(late.sampled), late.samples))
    folder.write_samples(map(_sample, early.decoded, late.decoded, sampled))
    write_json(folder.path / "report.json", report)


def spoken(conversations: Conversations, played: Sequence[Transcript]) -> list[Transcript]:
    """As the verdict reads them."""
    speech = conversations.rules.speech
    return [replace(each, messages=Dialogue(speech(each.messages), each.messages.extras)) for each in played]


def shown(transcript: Transcript) -> dict[str, Any]:
    """An episode as a display takes it. Its `response` is the agent's first turn, which answers the query."""
    is_long = len(transcript.messages) > len(transcript.prompt) + 1
    whole = {"conversation": list(transcript.messages)} if is_long else {}
    return {"query": turns_of(transcript.prompt)[-1], "response": "".join(transcript.replies[:1])} | whole


def _sample(before: Transcript, after: Transcript, sampled: Sequence[Transcript]) -> dict[str, Any]:
    """A line of `samples.jsonl`, from a prompt's two decoded episodes and those that were sampled after training."""
    (*context, query), extras = turns_of(after.prompt), after.prompt.extras
    sample = {"query": query, "context": context} | ({"extras": extras} if extras else {})
    sample |= {"reference": extras["reference"]} if extras.get("reference") else {}
    is_long = "turns" in after.figures or "conversation" in shown(after)
    for moment, each in (("before", before), ("after", after)):
        sample |= {moment: shown(each)["response"], f"reward_{moment}": stored(each.reward)}
        sample |= {f"conversation_{moment}": list(each.messages)} if is_long else {}
    return sample | {"sampled_reward_after": _mean_reward(sampled)}


def _mean_reward(played: Sequence[Transcript]) -> float | None:
    rewards = [each.reward for each in played if not math.isnan(each.reward)]
    return fmean(rewards) if rewards else None
