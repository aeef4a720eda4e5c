"""The one record of a played and scored episode."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue

PARTNER_FAILED, AGENT_STOPPED = "partner_failed", "agent_stopped"
"""The endings that are no part of an environment's rules. Each is a figure too."""
AGENT_FAILED = "agent_failed"
"""The ending where the agent's server gave no answer. Only `rank` goes on after that."""


@dataclass(frozen=True)
class Turn:
    """What an agent wrote in one turn. Training uses these ids: the text, if encoded again, might give others."""

    prompt: list[int]
    ids: list[int]
    """With the end token, if the agent wrote one. Empty where a policy gives only text."""
    log_probabilities: list[float]
    text: str
    """The reply, without any reasoning."""
    is_cut: bool = False
    """Whether it reached the cap on its length, and so has no end token."""
    thought: str = ""
    """The reasoning before the reply."""


@dataclass
class Transcript:
    """An episode as messages, with what it earned and how it ended.

    A rollout makes these, a file of anyone's replies is read into them, and trainers and the verdict read them.
    """

    prompt: Dialogue
    """The messages that the episode began with. Its `extras` are the prompt's columns."""
    messages: Dialogue
    """The prompt and all that followed it, without reasoning."""
    reward: float = math.nan
    """NaN if the episode could not be scored."""
    terms: dict[str, float] = field(default_factory=dict)
    """Each term of the reward, before its weight."""
    ending: str = ""
    """Why the episode ended, in its environment's word, such as `turns`, `deal` or `partner_failed`."""
    cut: bool | None = None
    """Whether the cap on tokens cut a reply off. None where that is not known."""
    thought: str = ""
    """The reasoning before the last reply."""
    figures: dict[str, float] = field(default_factory=dict)
    """Whatever else was measured. NaN marks a figure that does not apply to this episode."""
    results: dict[str, Any] = field(default_factory=dict)
    """What the environment told the reward of the outcome, such as its `score`. `messages.extras` has these too."""
    partner_error: str = ""
    """How the partner failed, if it did. The episode is then unscored."""
    agent_error: str = ""
    """Likewise for the agent's server."""
    turns: list[Turn] = field(default_factory=list, repr=False)
    """The agent's turns as they were sampled. These and `paid` are for a trainer, and are not stored."""
    paid: list[float] = field(default_factory=list, repr=False)
    """What was paid after each of those turns."""

    @classmethod
    def of_reply(cls, prompt: Dialogue, reply: str, **known: Any) -> "Transcript":
        return cls(prompt, Dialogue([*prompt, {"role": "assistant", "content": reply}], prompt.extras), **known)

    @property
    def replies(self) -> list[str]:
        """What the agent said in each of its turns."""
        return [message["content"] for message in self.messages[len(self.prompt) :] if message["role"] == "assistant"]

    def row(self, prompt: int) -> dict[str, Any]:
        """As it is stored. The prompt is stored apart, and `prompt` is its number. JSON has null for NaN."""
        return {
            "prompt": prompt,
            "conversation": list(self.messages),
            "reward": stored(self.reward),
            "terms": {name: stored(value) for name, value in self.terms.items()},
            "figures": {name: stored(value) for name, value in self.figures.items()},
            "ending": self.ending,
            "results": json.loads(json.dumps(self.results, default=plain_value)),
        }

    @classmethod
    def of_row(cls, row: Mapping[str, Any], prompts: Sequence[Dialogue]) -> "Transcript":
        def numbers(values: Mapping[str, Any]) -> dict[str, float]:
            return {name: math.nan if value is None else value for name, value in values.items()}

        prompt, results, figures = prompts[row["prompt"]], row.get("results", {}), numbers(row["figures"])
        if "length" in figures:  # version 1 of learn's folder, which has no ending and no results either
            figures["tokens"] = figures.pop("length")
        return cls(
            prompt,
            Dialogue(row["conversation"], prompt.extras | results),
            reward=math.nan if row["reward"] is None else row["reward"],
            terms=numbers(row["terms"]),
            ending=row.get("ending", ""),
            cut=figures["cut_share"] > 0,
            figures=figures,
            results=results,
        )


def rewards_of(transcripts: Iterable[Transcript]) -> np.ndarray:
    return np.array([transcript.reward for transcript in transcripts], dtype=float)


def mean_reward(transcripts: Iterable[Transcript]) -> float:
    """Of those that were scored. NaN if none was."""
    return fmean([each.reward for each in transcripts if not math.isnan(each.reward)] or [math.nan])


def by_name(rows: Iterable[Mapping[str, float]]) -> dict[str, np.ndarray]:
    """The `terms` or the `figures` of some transcripts, as an array for each name. One that a row lacks is NaN."""
    rows = list(rows)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows], dtype=float) for name in names}


def stored(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
