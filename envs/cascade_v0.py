"""The two-agent cascade as a PettingZoo environment: a task in which neither agent is frozen."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from dialogym.envs.one_agent import ResponseTask, SkeletonMaskTask
from dialogym.envs.single import METADATA, row_of
from dialogym.envs.task import Observation, Task
from dialogym.envs.two_players import TwoPlayerEnv

_VIEWS: dict[str, type[Task]] = {"masker_0": SkeletonMaskTask, "responder_0": ResponseTask}
MASKER, RESPONDER = _VIEWS


class _CascadeTask(Task):
    """Its action space is that of the agent whose turn it is."""

    fields = ("query", "retrieved_query", "retrieved_response", "skeleton", "response")
    in_subwords = ("response",)
    needs_words = True

    @property
    def turn(self) -> str:
        return MASKER if self.batch.masking[0] else RESPONDER

    def make_action_space(self) -> spaces.Space:
        return spaces.Discrete(2 if self.turn == MASKER else len(self.tokenizer))

    def open(self, slots: Tensor) -> None:
        self.action_space = self.make_action_space()

    def act(self, actions: Tensor) -> None:
        if self.turn == RESPONDER:
            self._respond_with(actions)
        else:
            self.batch.mask_word(actions.bool())
            self.action_space = self.make_action_space()


class CascadeEnv(TwoPlayerEnv):
    """`masker_0` decides every word of the retrieved response, and then `responder_0` writes the response.

    Their actions are those of `SkeletonMask-v0` and `Response-v0`. Both observe all the texts, and as
    `position` their own count of actions. Both get the one reward when the response ends.
    """

    metadata = METADATA | {"name": "dialogym_cascade_v0", "is_parallelizable": False}

    def __init__(self, *, render_mode: str | None = None, **arguments: Any) -> None:
        super().__init__(list(_VIEWS), render_mode)
        self.task = _CascadeTask(1, **arguments)
        position = spaces.Box(0, self.task.batch.noise_width, (1,), np.int64)
        seen = {**self.task.observation_space.spaces, "position": position}
        self.observation_spaces = {agent: spaces.Dict(seen) for agent in _VIEWS}
        self.action_spaces = {MASKER: spaces.Discrete(2), RESPONDER: spaces.Discrete(len(self.tokenizer))}

    @property
    def tokenizer(self) -> Any:
        return self.task.tokenizer

    def begin(self, options: dict[str, Any] | None) -> None:
        info = self.task.start(np.zeros(1, dtype=np.int64), [self._rng], options)[0]
        self.infos = {agent: dict(info) for agent in _VIEWS}
        self.agent_selection = self.task.turn

    def play(self, action: Any) -> None:
        rewards, finished, _, infos = self.task.advance([action])
        self.rewards = dict.fromkeys(_VIEWS, float(rewards[0]))
        self.terminations = dict.fromkeys(_VIEWS, bool(finished[0]))
        self.infos = {agent: dict(infos.get(0, {})) for agent in _VIEWS}
        self.agent_selection = self.task.turn

    def observe(self, agent: str) -> Observation:
        count = getattr(self.task.batch, str(_VIEWS[agent].position))
        return row_of(self.task.observe(), 0) | {"position": np.array(count.tolist())}


raw_env = CascadeEnv


def env(**arguments: Any) -> Any:
    """Takes the keywords of the Gymnasium environments."""
    return CascadeEnv(**arguments).wrapped()
