"""What an environment asks of a task, and a task of one slot as a Gymnasium environment."""

import multiprocessing
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import gymnasium
import numpy as np
import torch
from gymnasium.error import InvalidAction, ResetNeeded

from dialogym.errors import DialogymError

Infos = dict[int, dict[str, Any]]
"""The info of each slot that has one."""


class ActionError(InvalidAction, DialogymError):
    """An action outside the space."""


class Stepped(NamedTuple):
    """Of one step. Each array is [slots]."""

    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos


class Slots(Protocol):
    observation_space: Any
    action_space: Any

    def start(
        self, slots: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None = None
    ) -> Infos:
        """Start an episode in each of `slots`, with all its chance drawn from that slot's own generator."""

    def advance(self, actions: Any) -> Stepped:
        """Take an action for every slot. A slot whose episode has ended ignores it."""

    def observe(self) -> Any:
        """Every slot's observation, as a member of the batched space."""

    def render(self) -> list[str]: ...


def row_of(observations: Any, slot: int) -> Any:
    """One slot's part of what `observe` gave."""
    if isinstance(observations, dict):
        return {name: rows[slot] for name, rows in observations.items()}
    return observations[slot]


def chosen_examples(chosen: Any, slots: int, count: int) -> np.ndarray:
    """The option `example`, which is one number for all slots or one for each, as [slots]."""
    try:
        examples = np.array([operator.index(number) for number in np.broadcast_to(chosen, slots)])
    except (TypeError, ValueError):
        examples = np.array([-1])
    if ((examples < 0) | (examples >= count)).any():
        raise DialogymError(f"There is no example {chosen!r}. Give a whole number from 0 to {count - 1}.")
    return examples


def use_one_thread_in_a_worker() -> None:
    """Of AsyncVectorEnv or SubprocVecEnv. OpenMP's threads do not survive a fork, and it would wait for ever."""
    if multiprocessing.current_process().daemon:
        torch.set_num_threads(1)


METADATA = {"render_modes": ["ansi", "human"], "render_fps": 4}
_ONLY_SLOT = np.zeros(1, dtype=np.int64)


class DialogueEnv(gymnasium.Env[Any, Any]):
    metadata = METADATA
    task_type: ClassVar[Callable[..., Slots]]

    def __init__(self, *, render_mode: str | None = None, **arguments: Any) -> None:
        self.render_mode = checked_render_mode(render_mode)
        self.task: Any = type(self).task_type(1, **arguments)
        self.observation_space, self.action_space = self.task.observation_space, self.task.action_space
        self._started = self._playing = False

    @property
    def tokenizer(self) -> Any:
        """Turns observed ids into text (`decode`), and text into actions (`encode`)."""
        return self.task.tokenizer

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        infos = self.task.start(_ONLY_SLOT, [self.np_random], options)
        self._started = self._playing = True
        return self._observe(), infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._playing:
            raise ResetNeeded(f"{'The episode has ended' if self._started else 'No episode has begun'}. Call reset().")
        rewards, terminated, truncated, infos = self.task.advance([action])
        self._playing = not (terminated[0] or truncated[0])
        return self._observe(), float(rewards[0]), bool(terminated[0]), bool(truncated[0]), infos.get(0, {})

    def render(self) -> Any:
        if self.render_mode is None:
            gymnasium.logger.warn('To render, make the environment with render_mode="ansi" or "human".')
            return None
        if not self._started:
            raise ResetNeeded("No episode has begun. Call reset().")
        (text,) = self.task.render()
        return text if self.render_mode == "ansi" else print(text)

    def _observe(self) -> Any:
        if self.render_mode == "human":
            self.render()
        return row_of(self.task.observe(), 0)


class RenderModeError(DialogymError, TypeError):
    """A `TypeError` too: on that, Stable-Baselines3's `make_vec_env` tries again without its "rgb_array"."""


def checked_render_mode(render_mode: str | None) -> str | None:
    if render_mode not in (None, "ansi", "human"):
        raise RenderModeError(f'render_mode must be "ansi", "human" or None, not {render_mode!r}.')
    return render_mode
