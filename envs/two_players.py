"""What the PettingZoo environments share, and any scenario as one of them."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from dialogym.corpus.dialogues import split_thought
from dialogym.envs.scenario import AGENT, PARTNER, unanswered
from dialogym.envs.single import METADATA, checked_render_mode
from dialogym.envs.text import AnyText, TextTask, checked_text
from dialogym.errors import DialogymError, import_extra

if TYPE_CHECKING:
    from pettingzoo import AECEnv
else:
    AECEnv = import_extra("pettingzoo", "pettingzoo").AECEnv

_PLAYERS = {AGENT: "agent_0", PARTNER: "partner_0"}


class TwoPlayerEnv(AECEnv):
    """A task of one slot, in which neither side is frozen. A subclass sets `task` and each player's spaces."""

    task: Any

    def __init__(self, players: list[str], render_mode: str | None) -> None:
        super().__init__()
        self.render_mode = checked_render_mode(render_mode)
        self.possible_agents = players
        self.agents: list[str] = []
        self._rng = np.random.default_rng()

    def begin(self, options: dict[str, Any] | None) -> None:
        """Start an episode, and set `infos` and `agent_selection`."""
        raise NotImplementedError

    def play(self, action: Any) -> None:
        """Take the selected player's action, and set `rewards`, `terminations`, `infos` and `agent_selection`."""
        raise NotImplementedError

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is not None:
            self._rng = seeding.np_random(seed)[0]
        self.begin(options)
        self.agents = players = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(players, 0.0), dict.fromkeys(players, 0.0)
        self.terminations, self.truncations = dict.fromkeys(players, False), dict.fromkeys(players, False)

    def step(self, action: Any) -> None:
        if not self.agents:
            raise ResetNeeded("No episode has begun, or it has ended. Call reset().")
        player = self.agent_selection
        if self.terminations[player]:
            self._was_dead_step(action)
            return
        self.play(action)
        self._cumulative_rewards[player] = 0.0
        self._accumulate_rewards()
        if self.render_mode == "human":
            self.render()

    def render(self) -> str | None:
        (text,) = self.task.render()
        if self.render_mode == "human":
            print(text)
        return text if self.render_mode == "ansi" else None

    def close(self) -> None:
        """There is nothing to release."""

    def wrapped(self) -> AECEnv:
        """With the wrapper that PettingZoo's own environments come in."""
        from pettingzoo.utils import OrderEnforcingWrapper

        return OrderEnforcingWrapper(self)


class _Text(str):
    """PettingZoo's API test compares each observation's `dtype` with its space's."""

    dtype = np.dtype(str)


class TextPlayersEnv(TwoPlayerEnv):
    """`agent_0` and `partner_0` each observe the last text that they were sent, and act with a text.

    A player's `info["messages"]` has the dialogue as it sees it, with its own turns as the assistant's. After a
    call it is the agent's turn again.
    """

    def __init__(self, scenario: Any, *, render_mode: str | None = None, **arguments: Any) -> None:
        super().__init__(list(_PLAYERS.values()), render_mode)
        if "partner" in arguments:
            raise DialogymError("Here the partner is the player partner_0, so there is no argument partner.")
        self.task = TextTask(1, scenario, **arguments)
        name = f"dialogym_{type(self.task.conversations.rules).__name__.lower()}_v0"
        self.metadata = METADATA | {"name": name, "is_parallelizable": False}
        self.observation_spaces = {player: AnyText() for player in self.possible_agents}
        self.action_spaces = {player: AnyText() for player in self.possible_agents}
        self._told = dict.fromkeys(self.possible_agents, "")

    def begin(self, options: dict[str, Any] | None) -> None:
        prompt, seed, _ = self.task.draw(0, self._rng, options)
        self.task.conversations.slots[0] = self.task.conversations.open(prompt, seed)
        self._told = dict.fromkeys(self.possible_agents, "")
        self._show(0.0)

    def play(self, action: Any) -> None:
        conversations, text, reward = self.task.conversations, checked_text(action), 0.0
        (slot,) = conversations.slots
        if slot.scenario.speaker == AGENT:
            reward += conversations.speak([slot], [text])[0]
        else:
            slot.scenario.add_turn(split_thought(text)[1])
        self._show(reward + conversations.settle([slot])[0])

    def observe(self, agent: str) -> str:
        return _Text(self._told[agent])

    def _show(self, reward: float) -> None:
        (slot,), (agent, partner) = self.task.conversations.slots, self.possible_agents
        scenario, paid, info = slot.scenario, float(np.nan_to_num(reward)), self.task.info(slot, reward)
        partner_paid, parting = scenario.partner_outcome(paid)
        self.infos = {agent: info, partner: info | {"messages": scenario.partner_view(), "tools": []}}
        self.rewards = {agent: paid, partner: partner_paid}
        self.terminations = dict.fromkeys(self.possible_agents, scenario.speaker is None)
        self.agent_selection = _PLAYERS[scenario.speaker or AGENT]
        if scenario.speaker is None:
            self._told = {agent: scenario.last_words, partner: parting}
        else:
            self._told[self.agent_selection] = unanswered(self.infos[self.agent_selection]["messages"])


def two_player_env(scenario: Any, **arguments: Any) -> AECEnv:
    """A scenario in PettingZoo's form. It takes the keywords of its Gymnasium environment, but not `partner`."""
    return TextPlayersEnv(scenario, **arguments).wrapped()
