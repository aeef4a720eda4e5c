"""A reward that hardly any episode earns: its first successes are searched for, and then learned from again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dialogym.corpus.transcripts import Transcript, Turn, rewards_of
from dialogym.envs.conversations import Conversations
from dialogym.models.chat import ChatModel
from dialogym.verdict.replies import SENTENCE_END

MOST_FRUITLESS = 384
"""Episodes with one and the same reward, after which a run gives up. They would show a 1% chance 49 times in 50."""
_RARE = 0.15
_REMEMBERED = 12
_SENTENCES = 3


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
    def wants_more(self) -> bool:
        """A model that imitates only a few would say them to everyone."""
        return self.is_rare and self.usual is not None and len(self._found) < _REMEMBERED

    @property
    def longest(self) -> int:
        return max((len(turn.ids) for turn in self.turns), default=0)

    @property
    def turns(self) -> list[Turn]:
        """Those of the last few successes, while they are rare."""
        return [Turn(prompt, ids, [], "") for episode in self._found for prompt, ids in episode]

    def note(self, played: Sequence[Transcript]) -> None:
        rewards = rewards_of(played)
        if not (self.is_rare and len(scored := rewards[~np.isnan(rewards)])):
            return
        self.usual = float(np.median(scored)) if self.usual is None else self.usual
        self.is_rare = bool(np.mean(scored != self.usual) < _RARE and not (scored < self.usual).any())
        self.remember(played)
        self.fruitless += len(played) * self.is_searching

    def remember(self, played: Sequence[Transcript]) -> None:
        """One success for each prompt, so that no single wording takes over."""
        better = {repr(each.prompt): each for each in played if each.reward > (self.usual or 0) and not each.cut}
        found = self._found + [[[turn.prompt, turn.ids] for turn in each.turns] for each in better.values()]
        self._found = found[-_REMEMBERED:] if self.is_rare else []

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def ended_sooner(played: Sequence[Transcript], policy: ChatModel, conversations: Conversations) -> list[Transcript]:
    """Episodes of one turn, scored as if their replies had ended after each of their first sentences.

    They cost no sampling, and many rare rewards ask for a form that the model often begins with, and then writes past.
    """
    replies = [(each.prompt, each.replies[0]) for each in played if len(each.replies) == 1 and not each.thought]
    ends = ((prompt, text, [*SENTENCE_END.finditer(text.strip())][:_SENTENCES]) for prompt, text in replies)
    starts = [Transcript.of_reply(prompt, text.strip()[: end.start()]) for prompt, text, own in ends for end in own]
    if not starts:
        return []
    conversations.reset([each.prompt for each in starts], range(len(starts)))
    conversations.say(range(len(starts)), [policy.as_turn(each.messages) for each in starts])
    return [*map(conversations.transcript, conversations.slots)]
