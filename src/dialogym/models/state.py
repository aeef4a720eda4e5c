"""The state of a training loop, as the tensors and plain values that a checkpoint holds."""

import copy
import functools
import inspect
import random
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure

_LIKE_A_SECRET = re.compile(r"(?<![\w+/=-])(?=[\w+/=-]*\d|[\w+/=-]{24})[\w+/=-]{12}", re.ASCII)


class TrainingState:
    """`shared` things are alike in every process. Each process has its `own`, and its random states."""

    def __init__(self, shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        self._shared, self._own = shared, own
        self._weights = [
            weight for thing in shared.values() if isinstance(thing, nn.Module) for weight in thing.parameters()
        ]
        self._gpu = next((weight.device for weight in self._weights if weight.device.type == "cuda"), None)

    def capture(self) -> dict[str, Any]:
        return self._with_shared(processes.gathered(self._capture_own()))

    def restore(self, state: Mapping[str, Any]) -> None:
        if len(state["own"]) != processes.count():
            raise DialogymError(f"This stage began in {len(state['own'])} process(es). Resume it in as many.")
        own = state["own"][processes.rank()]
        for things, states in ((self._shared, state), (self._own, own)):
            for name, thing in things.items():
                try:
                    load_state(thing, states[name])
                except Exception as error:  # a user's load_state_dict may raise anything
                    reason = error if isinstance(error, DialogymError) else describe_failure(error)
                    raise DialogymError(
                        f"The checkpoint does not fit the {name.replace('/', ' ')}: {reason}. Put back the model or "
                        "the code that the run began with, or delete its checkpoints folder to repeat this stage."
                    ) from error
        _set_random_states(own["random"], self._gpu)

    def _capture_own(self) -> dict[str, Any]:
        return {name: state_of(thing) for name, thing in self._own.items()} | {"random": _random_states(self._gpu)}

    def _with_shared(self, own: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: state_of(thing) for name, thing in self._shared.items()} | {"own": own}


def state_of(thing: Any) -> Any:
    """A network's, less its frozen weights; else a `state_dict()`; else the attributes that are numbers or arrays.

    A text may be a secret, so only `state_dict()` can give one.
    """
    thing = _owner(thing)
    if isinstance(thing, nn.Module):
        whole = thing.state_dict(keep_vars=True).items()
        return {name: part for name, part in whole if not isinstance(part, nn.Parameter) or part.requires_grad}
    if hasattr(thing, "state_dict"):
        return thing.state_dict()
    return {name: _simplified(value) for name, value in _attributes(thing).items() if _is_saved(value)}


def load_state(thing: Any, state: Any) -> None:
    thing = _owner(thing)
    if isinstance(thing, nn.Module):
        wanted, found = state_of(thing).keys(), thing.load_state_dict(state, strict=False)  # frozen weights are absent
        for problem, names in (("missing", wanted - state.keys()), ("unknown", found.unexpected_keys)):
            if names:
                raise DialogymError(f"Of the stored weights, {len(names)} are {problem}, such as {min(names)}")
    elif hasattr(thing, "state_dict"):
        thing.load_state_dict(state)
    else:
        attributes = _attributes(thing)
        for name, value in state.items():
            held = attributes.get(name)
            if not (_is_saved(value) and _is_saved(held)):  # version 0.1 stored texts, and an old key must not return
                continue
            if isinstance(held, dict | set | deque) and isinstance(value, dict | list):  # it keeps its kind
                held.clear()
                held.extend(value) if isinstance(held, deque) else held.update(value)
            else:
                attributes[name] = value


@contextmanager
def undone(things: Sequence[Any]) -> Iterator[None]:
    """What happens within leaves no trace in the things' states, or in the global random ones."""
    states, chance = [copy.deepcopy(state_of(thing)) for thing in things], _random_states(None)
    try:
        yield
    finally:
        for thing, state in zip(things, states, strict=True):
            load_state(thing, state)
        _set_random_states(chance, None)


def passed_over(thing: Any) -> list[str]:
    """The attributes of a user's object, or the variables of a closure, that `state_of` leaves out."""
    thing = _owner(thing)
    if (getattr(thing, "__module__", None) or "").startswith("dialogym."):
        return []
    if isinstance(thing, nn.Module) and type(thing).get_extra_state is nn.Module.get_extra_state:
        left = {name: value for name, value in vars(thing).items() if name not in vars(nn.Module())}
    elif hasattr(thing, "state_dict"):
        left = {}
    else:
        left = {name: value for name, value in _attributes(thing).items() if not _is_saved(value)}
        left |= inspect.getclosurevars(thing).nonlocals if inspect.isfunction(thing) else {}
        left |= dict.fromkeys(getattr(thing, "__slots__", ()))
    is_code = inspect.isroutine, inspect.isclass, inspect.ismodule
    return [name for name, value in left.items() if not (name.startswith("__") or any(of(value) for of in is_code))]


def _owner(thing: Any) -> Any:
    """The state of a method is that of its object."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return thing.__self__ if inspect.ismethod(thing) else thing


def _attributes(thing: Any) -> dict[str, Any]:
    return {} if inspect.isclass(thing) else getattr(thing, "__dict__", {})


def _simplified(value: Any) -> Any:
    return dict(value) if isinstance(value, dict) else list(value) if isinstance(value, set | deque) else value


def _is_saved(attribute: Any) -> bool:
    return _is_plain(_simplified(attribute))


def _is_plain(value: Any) -> bool:
    if value is None or isinstance(value, int | float | Tensor | np.random.Generator):
        return True
    if type(value) is dict:
        return all(map(_is_label, value)) and all(map(_is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _is_label(key: Any) -> bool:
    """Counts by word or by reply are ordinary state, so the keys of a dict may be texts."""
    if isinstance(key, str):
        return not _LIKE_A_SECRET.search(key)
    return all(map(_is_label, key)) if type(key) is tuple else _is_plain(key)


def _random_states(gpu: torch.device | None) -> dict[str, Any]:
    """Python's and NumPy's global ones are for a user's reward."""
    states = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    return states | ({"cuda": torch.cuda.get_rng_state(gpu)} if gpu else {})


def _set_random_states(states: Mapping[str, Any], gpu: torch.device | None) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if gpu and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], gpu)
