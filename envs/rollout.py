"""Playing a policy on a text environment: for training, for held-out checks, for `evaluate` and for TRL."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from dialogym import processes
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript, Turn
from dialogym.envs.conversations import Conversations
from dialogym.envs.scenario import Scenario, open_scenario
from dialogym.errors import DialogymError
from dialogym.models.turns import Trainable
from dialogym.policies.naming import SCRIPTS, open_policy
from dialogym.policies.policy import Policy, ask, copied_dialogues
from dialogym.progress import SILENT, Progress

BATCH = 64
Written = Turn | str | DialogymError
"""An error in place of a turn ends that episode alone."""


class Script:
    """A scenario's scripted player as a policy. `rules` must be an instance that plays no episode."""

    def __init__(self, rules: Scenario, name: str) -> None:
        if not rules.defines(name):
            raise DialogymError(
                f"{type(rules).__name__} has no {name}. Give it a method {name}(self, messages, rng), or name another "
                f"policy. A folder of that name is ./{name}."
            )
        self._rules, self._name = rules, name

    def respond(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
        views = copied_dialogues(dialogues)
        rngs = map(np.random.default_rng, [None] * len(views) if seeds is None else seeds)
        return [self._rules.call(self._name, view, rng) for view, rng in zip(views, rngs, strict=True)]


def open_agent(spec: Any, env: Any, *arguments: Any, **keywords: Any) -> Policy:
    """As `open_policy`, for a policy that will play `env`, whose `expert` and `novice` it may name.

    `env` is an id, `file.py:Name` or a subclass of `Scenario`, with the arguments that the environment has.
    """
    is_script = isinstance(spec, str) and spec in SCRIPTS
    return Script(open_scenario(env)(), spec) if is_script else open_policy(spec, *arguments, **keywords)


class Player:
    """Takes the agent's turns with any policy. Only a local model tells of its ids, its reasoning and the cap.

    `earlier` has an episode's turns so far, for a subclass that goes on from their ids.
    """

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def playing(self, turns: int) -> AbstractContextManager[None]:
        return self.policy.playing(turns) if isinstance(self.policy, Trainable) else nullcontext()

    def fits(self, dialogue: Dialogue, earlier: Sequence[Turn]) -> bool:
        return not isinstance(self.policy, Trainable) or self.policy.fits(dialogue)

    def write(self, dialogues: list[Dialogue], seeds: list[int], earlier: list[list[Turn]]) -> Sequence[Written]:
        if not isinstance(self.policy, Trainable):
            return ask(self.policy, dialogues, seeds)
        if system := getattr(self.policy, "system_prompt", ""):  # a run's model keeps the one that it learned with
            for dialogue in dialogues:
                dialogue[:0] = [{"role": "system", "content": system}] * (dialogue[0]["role"] != "system")
        return self.policy.sample(dialogues, seeds)


def rollout(
    policy: Any,
    conversations: Conversations,
    prompts: Sequence[Dialogue],
    seeds: Sequence[int],
    others: Sequence[int] | None = None,
) -> list[Transcript]:
    """One whole episode of each prompt. It takes all its chance from its seed, unless the `others` have their own."""
    player = policy if isinstance(policy, Player) else Player(policy)
    conversations.reset(prompts, seeds if others is None else others)
    with player.playing(conversations.turns):
        while places := conversations.waiting():
            slots = [conversations.slots[place] for place in places]
            dialogues = [slot.scenario.agent_view() for slot in slots]
            grown = (each for each in zip(places, slots, dialogues, strict=True) if each[2] != each[1].prompt)
            if full := [place for place, slot, dialogue in grown if not player.fits(dialogue, slot.turns)]:
                conversations.end(full)
                continue
            # The third number sets the agent's chance apart from the partner's.
            keys = ([seeds[place], len(slot.turns), 1] for place, slot in zip(places, slots, strict=True))
            own = [int(np.random.SeedSequence(key).generate_state(1)[0]) for key in keys]
            said = {}
            for place, turn in zip(places, player.write(dialogues, own, [slot.turns for slot in slots]), strict=True):
                if isinstance(turn, DialogymError):
                    conversations.abandon(place, str(turn))
                else:
                    said[place] = turn
            conversations.say([*said], [*said.values()])
    return [*map(conversations.transcript, conversations.slots)]


def play_held_out(
    policy: Any,
    conversations: Conversations,
    prompts: Sequence[Dialogue],
    samples: int = 1,
    seed: int = 0,
    progress: Progress = SILENT,
) -> list[Transcript]:
    """`samples` episodes of each prompt in turn. An episode's chance is the same for every policy and every batch."""
    episodes = [(prompt, sample) for prompt in range(len(prompts)) for sample in range(samples)]
    transcripts: list[Transcript] = []
    for start in range(0, len(episodes), BATCH):
        batch = episodes[start : start + BATCH]
        played = play_numbered(policy, conversations, prompts, processes.share(batch), seed)
        transcripts += processes.everyones([replace(each, turns=[]) for each in played])
        progress.advance(len(batch))
    return transcripts


def play_numbered(
    policy: Any,
    conversations: Conversations,
    prompts: Sequence[Dialogue],
    episodes: Sequence[tuple[int, int]],
    seed: int,
) -> list[Transcript]:
    """One batch of held-out episodes, each given by the numbers of its prompt and of its sample."""
    seeds = [int(np.random.default_rng([seed, *episode]).integers(2**31)) for episode in episodes]
    return rollout(policy, conversations, [prompts[prompt] for prompt, _ in episodes], seeds)


def check_partner(transcripts: Sequence[Transcript]) -> None:
    """Raise if the partner failed in most of all the processes' episodes."""
    errors = processes.everyones([each.partner_error for each in transcripts])
    if len(failed := [*filter(None, errors)]) > len(errors) / 2:
        raise DialogymError(f"The partner failed in {len(failed)} of {len(errors)} episodes: {failed[0].rstrip('.')}.")
