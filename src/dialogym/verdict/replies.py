"""What one policy said to a set of prompts, and what that earned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.text import tokenize
from dialogym.corpus.transcripts import Transcript, by_name, rewards_of
from dialogym.errors import DialogymError


class Reply(NamedTuple):
    """One turn of the agent."""

    episode: int
    turn: int
    """How many turns the agent had taken in that episode."""
    text: str
    words: list[str]
    """Its tokens, punctuation too."""
    query: str
    earlier: Dialogue
    """All the messages before it."""

    @property
    def query_words(self) -> list[str]:
        return tokenize(self.query)


@dataclass(frozen=True)
class Replies:
    """An entry for each episode. A prompt that was sampled several times comes several times."""

    prompts: list[Dialogue]
    conversations: list[Dialogue]
    """Each prompt and all that followed it."""
    rewards: np.ndarray
    """NaN for an episode that could not be scored."""
    terms: dict[str, np.ndarray] = field(default_factory=dict)
    cut: np.ndarray | None = None
    """Whether a reply of the episode was cut at the cap on tokens, if that is known."""
    figures: dict[str, float] = field(default_factory=dict)
    """Whatever else was measured. The report passes it on."""
    partner_failed: np.ndarray | None = None
    """Whether the episode ended since its partner could not answer, if it had one."""
    are_decoded: bool = False
    """Whether the texts are decoded ones, while the rewards and figures are of sampled ones."""

    def __post_init__(self) -> None:
        arrays = [self.rewards, *self.terms.values(), *([] if self.cut is None else [self.cut])]
        if not self.prompts or {len(self.conversations), *map(len, arrays)} != {len(self.prompts)}:
            raise DialogymError("Replies need at least one prompt, and one conversation and one reward for each.")

    @classmethod
    def of(cls, side: "Sequence[Transcript] | Replies", more: Mapping[str, float] | None = None) -> "Replies":
        if isinstance(side, Replies):
            return side
        figures = by_name(each.figures for each in side)
        means = {name: float(np.nanmean(values)) for name, values in figures.items() if not np.isnan(values).all()}
        return cls(
            [each.prompt for each in side],
            [each.messages for each in side],
            rewards_of(side),
            by_name(each.terms for each in side),
            None if any(each.cut is None for each in side) else np.array([each.cut for each in side]),
            means | dict(more or {}),
            figures.get("partner_failed"),
        )

    @cached_property
    def said(self) -> list[Reply]:
        """The agent's turns of all episodes. An episode in which it never spoke has an empty one."""
        found = []
        for episode, (prompt, talk) in enumerate(zip(self.prompts, self.conversations, strict=True)):
            places = [place for place in range(len(prompt), len(talk)) if talk[place]["role"] == "assistant"]
            for turn, place in enumerate(places or [len(talk)]):
                text, earlier = talk[place]["content"] if places else "", Dialogue(talk[:place])
                found.append(Reply(episode, turn, text, tokenize(text), "".join(turns_of(earlier)[-1:]), earlier))
        return found

    @property
    def last_said(self) -> list[Reply]:
        return [*{reply.episode: reply for reply in self.said}.values()]


def answered(prompts: Sequence[Dialogue], texts: Sequence[str]) -> list[Dialogue]:
    """The conversations of one reply to each prompt."""
    return [
        Dialogue([*prompt, {"role": "assistant", "content": text}], prompt.extras)
        for prompt, text in zip(prompts, texts, strict=True)
    ]


def stored(reward: float) -> float | None:
    """As JSON has it, where an unscored episode's is null."""
    return None if np.isnan(reward) else float(reward)
