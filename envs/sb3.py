"""The batched environments as a Stable-Baselines3 `VecEnv`."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding

from dialogym.envs.single import row_of
from dialogym.envs.task import Observation, Task
from dialogym.errors import DialogymError, import_extra

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = import_extra("stable_baselines3.common.vec_env", "sb3").VecEnv


class DialogueVecEnv(VecEnv):
    """Equals `DummyVecEnv` of the single environment, but scores a step's finished episodes in one call.

    `DialogueVecEnv("dialogym/Response-v0", 64, reward="bleu")` takes that environment's keywords.
    """

    def __init__(self, env_id: str, num_envs: int, **arguments: Any) -> None:
        twin = gymnasium.make_vec(env_id, num_envs, **arguments)
        self.task: Task = twin.task  # type: ignore[attr-defined]
        self.tokenizer = self.task.tokenizer
        self.render_mode = twin.render_mode
        super().__init__(num_envs, self.task.observation_space, self.task.action_space)
        self._rngs = [np.random.default_rng() for _ in range(num_envs)]
        self._actions: np.ndarray | None = None
        self._started = np.zeros(num_envs, dtype=bool)

    def reset(self) -> Observation:
        for slot, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            self._reset_slot(slot, seed=seed, options=options)
        self._reset_seeds()
        self._reset_options()
        return self.task.observe()

    def _reset_slot(self, slot: int, *, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is not None:
            self._rngs[slot] = seeding.np_random(seed)[0]
        self._begin(np.array([slot]), options)
        self._started[slot] = True

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        if not self._started.all():
            raise ResetNeeded("No episode has begun. Call reset().")
        rewards, finished, _, ended = self.task.advance(self._actions)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        if ended:
            last = self.task.observe()
            for slot, info in ended.items():
                infos[slot] |= info | {"terminal_observation": row_of(last, slot)}
            self._begin(np.flatnonzero(finished))
        return self.task.observe(), rewards.astype(np.float32), finished, infos

    def _begin(self, slots: np.ndarray, options: dict[str, Any] | None = None) -> None:
        for slot, info in self.task.start(slots, self._rngs, options).items():
            self.reset_infos[slot] = info

    def render(self, mode: str | None = None) -> Any:
        text = "\n".join(self.task.render())
        return print(text) if (mode or self.render_mode) == "human" else text

    def close(self) -> None:
        """There is nothing to release."""

    # The slots are not objects of their own, so this one answers for each.
    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **keywords: Any) -> list[Any]:
        """`reset` and `render` act on each of the slots, as a single environment's do."""
        slots = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        if method_name == "reset":
            for slot in slots:
                self._reset_slot(slot, *arguments, **keywords)
            seen = self.task.observe()
            return [(row_of(seen, slot), self.reset_infos[slot]) for slot in slots]
        if method_name == "render":
            texts = self.task.render()
            return [print(texts[slot]) if self.render_mode == "human" else texts[slot] for slot in slots]
        if method_name == "step":
            raise DialogymError("The slots of a DialogueVecEnv step together. Call its step() with an action for each.")
        return [getattr(self, method_name)(*arguments, **keywords)] * len(slots)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
