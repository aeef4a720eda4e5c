"""A task of many slots, as a Gymnasium vector environment: the batched twin of a single one."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from dialogym.envs.single import METADATA, Infos, Slots, checked_render_mode, row_of
from dialogym.errors import DialogymError


class DialogueVectorEnv(VectorEnv):
    """Equals `SyncVectorEnv` of the single environment step for step, in every autoreset mode."""

    metadata = METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    task_type: ClassVar[Callable[..., Slots]]

    def __init__(
        self,
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **arguments: Any,
    ) -> None:
        if num_envs < 1:
            raise DialogymError(f"num_envs must be 1 or more, not {num_envs}.")
        self.num_envs, self.render_mode = num_envs, checked_render_mode(render_mode)
        if autoreset_mode not in (*AutoresetMode, *(names := [mode.value for mode in AutoresetMode])):
            raise DialogymError(f"autoreset_mode must be one of {', '.join(names)}, not {autoreset_mode!r}.")
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = self.metadata | {"autoreset_mode": self.autoreset_mode}
        self.task: Any = type(self).task_type(num_envs, **arguments)
        self.single_observation_space, self.single_action_space = self.task.observation_space, self.task.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._rngs = [np.random.default_rng() for _ in range(num_envs)]
        self._started = np.zeros(num_envs, dtype=bool)
        self._ended = np.zeros(num_envs, dtype=bool)

    @property
    def tokenizer(self) -> Any:
        return self.task.tokenizer

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Slot `i` is seeded with `seed + i`. `options["reset_mask"]` resets only some slots."""
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))
            seed = range(seed, seed + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else seed
        chosen = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool)))
        if len(seeds) != self.num_envs:
            raise DialogymError(f"There are {self.num_envs} slots, and {len(seeds)} seeds.")
        if chosen.shape != (self.num_envs,) or chosen.dtype != bool:
            raise DialogymError(f"reset_mask must be an array of {self.num_envs} bools.")
        for slot in np.flatnonzero(chosen).tolist():
            if seeds[slot] is not None:
                self._rngs[slot] = seeding.np_random(seeds[slot])[0]
        infos = _batched(self._begin(chosen, options), self.num_envs)
        return self._observe(), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        if not self._started.all():
            raise ResetNeeded("No episode has begun. Call reset().")
        if self.autoreset_mode == AutoresetMode.DISABLED and self._ended.any():
            raise ResetNeeded(
                f"The episode has ended in slots {np.flatnonzero(self._ended).tolist()}. "
                'Call reset(options={"reset_mask": terminated | truncated}).'
            )
        rewards, terminated, truncated, infos = self.task.advance(actions)
        finished, final = terminated | truncated, {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP:
            final = self._final(infos, finished) if finished.any() else {}
            infos |= self._begin(finished)
        else:
            infos |= self._begin(self._ended.copy())
            self._ended |= finished
        return self._observe(), rewards, terminated, truncated, final | _batched(infos, self.num_envs)

    def render(self) -> Any:
        if self.render_mode == "human":
            print(*self.task.render(), sep="\n")
        return tuple(self.task.render()) if self.render_mode == "ansi" else None

    def _begin(self, chosen: np.ndarray, options: dict[str, Any] | None = None) -> Infos:
        if not chosen.any():
            return {}
        infos = self.task.start(np.flatnonzero(chosen), self._rngs, options)
        self._started |= chosen
        self._ended &= ~chosen
        return infos

    def _final(self, infos: Infos, finished: np.ndarray) -> dict[str, Any]:
        slots, last = np.flatnonzero(finished).tolist(), self.task.observe()
        observations = np.full(self.num_envs, None, dtype=object)
        for slot in slots:
            observations[slot] = row_of(last, slot)
        final = _batched({slot: {"final_info": infos[slot]} for slot in slots}, self.num_envs)
        return final | {"final_obs": observations, "_final_obs": finished.copy()}

    def _observe(self) -> Any:
        if self.render_mode == "human":
            self.render()
        return self.task.observe()


def _batched(infos: Infos, size: int) -> dict[str, Any]:
    """In Gymnasium's vector form: for each key an array, and a `_mask` of the slots that have it."""
    batched: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos.values() for key in info):
        values = {slot: info[key] for slot, info in infos.items() if key in info}
        first = next(iter(values.values()))
        if isinstance(first, dict):
            batched[key] = _batched(values, size)
        else:
            batched[key] = np.zeros(size, type(first)) if isinstance(first, int | float) else np.full(size, None)
            for slot, value in values.items():
                batched[key][slot] = value
        batched[f"_{key}"] = np.zeros(size, dtype=bool)
        batched[f"_{key}"][list(values)] = True
    return batched
