"""`dialogym/Negotiation-v0` and its batched twin."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.negotiation.game import Negotiations
from dialogym.envs.negotiation.messages import TURNS, opening
from dialogym.envs.negotiation.scenarios import Scenario, checked_scenario, scenarios_from
from dialogym.envs.single import DialogueEnv
from dialogym.envs.text_task import TextTask
from dialogym.envs.vector import DialogueVectorEnv
from dialogym.policies.naming import open_policy
from dialogym.rewards.mix import Mix, RewardSpec


class _Openings(Sequence[Dialogue]):
    """Each scenario's prompt, made when it is asked for."""

    def __init__(self, scenarios: Sequence[Scenario], system_prompt: str, first: str | None) -> None:
        self.scenarios, self.first = scenarios, first
        self.system = [{"role": "system", "content": system_prompt}] if system_prompt else []

    def __len__(self) -> int:
        return len(self.scenarios)

    def __getitem__(self, number: Any) -> Any:
        return self.of(self.scenarios[number])

    def of(self, scenario: Scenario) -> Dialogue:
        prompt = opening(scenario)
        return Dialogue(self.system + prompt, prompt.extras | {"first": self.first})


class NegotiationTask(TextTask):
    option = "scenario"
    prompts: _Openings

    def __init__(
        self,
        slots: int,
        scenarios: str | os.PathLike[str] | Iterable[Sequence[Sequence[int]]] | None = None,
        system_prompt: str = "",
        reward: RewardSpec | None = None,
        turn_reward: RewardSpec | None = None,
        turns: int = TURNS,
        partner: Any = None,
        first: str | None = None,
        device: str = "cpu",
        **unknown: Any,
    ) -> None:
        self.refuse(unknown)
        pool = scenarios_from(scenarios)
        talks = Negotiations(
            None if reward is None else Mix(reward),
            None if turn_reward is None else Mix(turn_reward),
            None if partner is None else open_policy(partner, str(device)),
            turns,
        )
        super().__init__(slots, talks, _Openings(pool, system_prompt, first))

    def prompt_of(self, value: Any) -> Dialogue:
        return self.prompts.of(checked_scenario(value))

    def info(self, talk: Any, reward: float = 0.0) -> dict[str, Any]:
        return super().info(talk, reward) | (talk.outcome if talk.speaker is None else {})


class NegotiationEnv(DialogueEnv):
    """Divide books, hats and balls with a partner who values them differently (Lewis et al., 2017).

    ## Description
    The sides talk until one writes `<selection>`. Then each says in private what it takes.

    ## Action Space
    Any text: the agent's next turn, or at the end its choice, such as `books=1 hats=0 balls=2`.

    ## Observation Space
    Any text. The first states the game, and the one after `<selection>` asks for the choice. The others are the
    partner's turns. `info["messages"]` has the whole dialogue so far.

    ## Rewards
    At the end, the worth of the agent's items, from 0 to 10, if the two choices fit together. Otherwise 0.

    ## Episode End
    It terminates with the choice, or when each side has had `turns` turns. It is truncated when the partner fails or
    answers nothing, and is then unscored.

    ## Arguments
    `scenarios`, `system_prompt`, `reward`, `turn_reward`, `turns`, `partner`, `first`, `device`, `render_mode`:
    see docs/environments/negotiation.md.
    """

    task_type = NegotiationTask


class NegotiationVectorEnv(DialogueVectorEnv):
    task_type = NegotiationTask
