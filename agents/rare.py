"""A reward that hardly any episode earns: its first successes are searched for, and then learned from again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dialogym.agents.guards import Guards
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript, Turn, rewards_of
from dialogym.envs.conversations import Conversations
from dialogym.models.chat import ChatModel
from dialogym.verdict.replies import SENTENCE_END

MOST_FRUITLESS = 384
"""Episodes with one and the same reward, after which a run gives up. They would show a 1% chance 49 times in 50."""
_RARE = 0.15
_REMEMBERED = 12
_SENTENCES = 3
_FAULTY = 0.5  # what each fault leaves of the weight of a success


class Successes:
    """A success is a whole episode that earned more than the one reward which nearly all the others got."""

    def __init__(self, guards: Guards | None = None, pays_cut: bool = False) -> None:
        self._guards, self._pays_cut = guards, pays_cut
        self.usual: float | None = None
        self.is_rare = True
        """Once it is not, it never is again."""
        self.fruitless = self.searched = 0
        """The episodes before the first success, and those that were played only to find it."""
        self.longest = 0
        """The most tokens in a turn of any success."""
        self._found: list[tuple[float, list[list[list[int]]]]] = []

    @property
    def is_searching(self) -> bool:
        return self.is_rare and self.usual is not None and not self.longest

    @property
    def wants_more(self) -> bool:
        """A model that imitates only a few would say them to everyone."""
        return self.is_rare and self.usual is not None and len(self._found) < _REMEMBERED

    def lessons(self) -> tuple[list[Transcript], list[float]]:
        """Episodes that have only their turns, and their shares of an update. A full set serves once."""
        found, self._found = self._found, self._found if len(self._found) < _REMEMBERED else []
        shares, nothing = _FAULTY ** np.array([faults for faults, _ in found], float), Dialogue([])
        turns = ([Turn(prompt, ids, [], "") for prompt, ids in episode] for _, episode in found)
        return [Transcript(nothing, nothing, turns=own) for own in turns], (shares / shares.sum()).tolist()

    def note(self, played: Sequence[Transcript]) -> None:
        rewards = rewards_of(played)
        if not (self.is_rare and len(scored := rewards[~np.isnan(rewards)])):
            return
        self.usual = float(np.median(scored)) if self.usual is None else self.usual
        self.is_rare = bool(np.mean(scored != self.usual) < _RARE and not (scored < self.usual).any())
        self.remember(played)
        self.is_rare &= not (self.is_searching and (scored > self.usual).any())  # then only cut replies were paid
        self.fruitless += len(played) * self.is_searching

    def remember(self, played: Sequence[Transcript]) -> None:
        """One success for each prompt, so that no single wording takes over. Those with the fewest faults stay."""
        if not self.is_rare:
            self._found = []
        elif better := [
            each for each in played if each.reward > (self.usual or 0) and (self._pays_cut or not each.cut)
        ]:
            faults = self._guards.faults(better).values() if self._guards else ()
            counts = sum((own for _, own in faults), np.zeros(len(better))).tolist()
            ranked = sorted(zip(counts, better, strict=True), key=lambda pair: -pair[0])
            found = {repr(each.prompt): (n, [[turn.prompt, turn.ids] for turn in each.turns]) for n, each in ranked}
            self._found = sorted([*found.values(), *self._found], key=lambda pair: pair[0])[:_REMEMBERED]
            self.longest = max(self.longest, *(len(turn.ids) for each in better for turn in each.turns))

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_guards"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def ended_sooner(played: Sequence[Transcript], policy: ChatModel, conversations: Conversations) -> list[Transcript]:
    """Episodes of one turn, scored as if their replies had ended after each of their first sentences.

    They cost no sampling, and many rare rewards ask for a form that the model often begins with, and then writes past.
    """
    replies = [(each.prompt, each.replies[0]) for each in played if len(each.replies) == 1 and not each.thought]
    ends = ((prompt, text, [*SENTENCE_END.finditer(text.strip())][:_SENTENCES]) for prompt, text in replies)
    starts = [Transcript.of_reply(prompt, text.strip()[: end.start()]) for prompt, text, own in ends for end in own]
    turns = ((each.prompt, policy.as_turn(each.messages)) for each in starts)
    if not (fitting := [(prompt, turn) for prompt, turn in turns if len(turn.ids) <= policy.max_new_tokens]):
        return []
    conversations.reset([prompt for prompt, _ in fitting], range(len(fitting)))
    conversations.say(range(len(fitting)), [turn for _, turn in fitting])
    return [*map(conversations.transcript, conversations.slots)]
