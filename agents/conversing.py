"""A trainable policy playing whole episodes of a text environment."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dialogym import processes
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Turn
from dialogym.envs.talks import Talks
from dialogym.errors import DialogymError
from dialogym.models.turns import Trainable


@dataclass(frozen=True)
class Played:
    """Each field has an entry for each episode."""

    prompts: Sequence[Dialogue]
    turns: list[list[Turn]]
    rewards: list[list[float]]
    """What was paid after each of the agent's turns. NaN is a turn that could not be scored."""
    conversations: list[Dialogue]
    terms: dict[str, np.ndarray]
    figures: dict[str, np.ndarray]

    @property
    def totals(self) -> np.ndarray:
        return np.array([sum(rewards) if rewards else np.nan for rewards in self.rewards])


def check_partner(errors: Sequence[str]) -> None:
    """Raise if the partner failed in most episodes. `errors` has how it failed in each of this process's."""
    errors = [error for own in processes.gathered(errors) for error in own]
    if len(failed := [*filter(None, errors)]) > len(errors) / 2:
        raise DialogymError(f"The partner failed in {len(failed)} of {len(errors)} episodes: {failed[0].rstrip('.')}.")


def play(policy: Trainable, talks: Talks, prompts: Sequence[Dialogue], seeds: Sequence[int]) -> Played:
    """An episode takes all its chance from its seed, the partner's included."""
    talks.reset(prompts, seeds)
    turns: list[list[Turn]] = [[] for _ in prompts]
    rewards: list[list[float]] = [[] for _ in prompts]
    with policy.playing(talks.turns):
        while slots := talks.waiting():
            dialogues = talks.dialogues
            if full := [s for s in slots if dialogues[s] != prompts[s] and not policy.fits(dialogues[s])]:
                for slot, reward in zip(full, talks.end(full).tolist(), strict=True):
                    if rewards[slot]:  # a partner that speaks first may leave no room for any turn
                        rewards[slot][-1] += reward
                continue
            # The third number sets the agent's chance apart from the partner's.
            own = [int(np.random.SeedSequence([seeds[s], len(turns[s]), 1]).generate_state(1)[0]) for s in slots]
            said = policy.sample([dialogues[slot] for slot in slots], own)
            thoughts, cut = [turn.thought for turn in said], [turn.is_cut for turn in said]
            paid = talks.say(slots, [turn.text for turn in said], [turn.ids for turn in said], thoughts, cut)
            for slot, turn, reward in zip(slots, said, paid.tolist(), strict=True):
                turns[slot].append(turn)
                rewards[slot].append(reward)
    counts = np.array([[len(own), sum(len(t.ids) for t in own), sum(t.is_cut for t in own)] for own in turns]).T
    figures = dict(zip(("length", "cut_share"), counts[1:] / np.maximum(counts[0], 1), strict=True))
    return Played(prompts, turns, rewards, talks.dialogues, talks.terms, figures | talks.figures())
