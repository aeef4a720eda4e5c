"""The checkpoints of a stage in progress, and what they can hold of a reward, which is a user's code."""

import functools
import inspect
import random
import shutil
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.files import damaged_file, new_folder, read_manifest, write_manifest
from dialogym.models.state import TrainingState, passed_over, state_of
from dialogym.runs.folder import SPENT, file_stem

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, run: Path, stage: str) -> None:
        self._folder = run / "checkpoints" / file_stem(stage)

    def write(self, step: int, state: Any) -> None:
        tensors: dict[str, torch.Tensor] = {}
        outline = _outline(state, tensors)
        with new_folder(self._folder / str(step)) as partial:
            save_file(tensors, partial / "state.safetensors")
            write_manifest(partial / "checkpoint.json", "checkpoint", FORMAT_VERSION, state=outline)
        for old in self._steps()[2:]:
            shutil.rmtree(self._folder / str(old), ignore_errors=True)  # processes that fail together all write

    def mark_finished(self) -> None:
        """The stage has ended, so they may go once its result is stored."""
        if self._folder.is_dir():
            (self._folder / SPENT).touch()

    def last_good(self, note: Callable[[str], None]) -> int:
        """Its step, or 0. Damaged ones that are later are named and removed."""
        for step in self._steps():
            damaged = damaged_file(self._folder / str(step), must_be_listed=True)
            if not damaged:
                return step
            note(f"The checkpoint {damaged} is damaged. Going back to the one before it, or to the stage's start.")
            shutil.rmtree(self._folder / str(step))
        return 0

    def read(self, step: int) -> Any:
        folder = self._folder / str(step)
        outline = read_manifest(folder / "checkpoint.json", "checkpoint", FORMAT_VERSION)["state"]
        return _filled(outline, load_file(folder / "state.safetensors"))

    def _steps(self) -> list[int]:
        return sorted((int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)


def copied(state: Any) -> Any:
    """As a checkpoint would give it back."""
    tensors: dict[str, torch.Tensor] = {}
    return _filled(_outline(state, tensors), tensors)


def _outline(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which all but None, a whole number and a text is a pair of its kind and its content."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"):
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
        tensors[str(len(tensors))] = tensor.clone(memory_format=torch.contiguous_format)
        kind = "tensor" if isinstance(value, torch.Tensor) else "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, str(len(tensors) - 1)]
    if isinstance(value, np.random.Generator):
        return ["generator", _outline(value.bit_generator.state, tensors)]
    if isinstance(value, dict):
        return ["dict", _outline(list(value.items()), tensors)]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_outline(item, tensors) for item in value]]
    if isinstance(value, float):
        return ["float", value.hex()]
    raise DialogymError(
        f"A state_dict() holds a value of the type {type(value).__name__}, which a checkpoint cannot store. "
        "Give only numbers, texts, numeric arrays and tensors, in lists, tuples and dicts."
    )


def _filled(outline: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match outline:
        case ["tensor", name]:
            return tensors[name].clone()
        case ["array", name]:
            return tensors[name].numpy().copy()
        case ["scalar", name]:
            return tensors[name].numpy()[()]
        case ["generator", content]:
            state = _filled(content, tensors)
            bits = getattr(np.random, state["bit_generator"])()
            bits.state = state
            return np.random.Generator(bits)
        case ["dict", items]:
            return dict(_filled(items, tensors))
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_filled(item, tensors) for item in items)
        case ["float", digits]:
            return float.fromhex(digits)
    return outline


_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_ITEMS, _DEPTH = 30, 3


def global_marks(thing: Any) -> dict[str, str]:
    """For each variable of a module or class that the user's code names, a text that changes when its value does."""
    marks: dict[str, str] = {}
    seen: set[int] = set()

    def visit(label: str, value: Any, names: set[str]) -> None:
        while isinstance(value, functools.partial):
            value = value.func
        value = getattr(value, "__func__", value) if inspect.isroutine(value) else value
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if not is_code:
            marks.update({label: _mark(value)} if label else {})
            value = type(value)
        if id(value) in seen or not _is_users(value):
            return
        if inspect.isfunction(value):
            seen.add(id(value))
            names = {*_names(value.__code__)}
            found = {name: value.__globals__[name] for name in names & value.__globals__.keys()}
            found |= {"": value.__wrapped__} if hasattr(value, "__wrapped__") else {}
        elif inspect.isclass(value):
            seen.add(id(value))
            found = {name: each for name, each in vars(value).items() if name == "__call__" or name[:2] != "__"}
        else:  # of a module, only what the function reads; its own imports are followed no further than its names go
            found = {name: each for name, each in getattr(value, "__dict__", {}).items() if name in names}
        for name, each in found.items():
            visit(name, each, names - {name})

    visit("", getattr(thing, "__self__", thing), set())
    return marks


def _is_users(code: Any) -> bool:
    module = code if inspect.ismodule(code) else sys.modules.get(getattr(code, "__module__", ""))
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    return name == "__main__" or bool(file and not file.startswith(_INSTALLED) and not name.startswith("dialogym."))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _mark(value: Any, depth: int = _DEPTH) -> str:
    """Of a large value it reads only the size and the first items, since it is taken at every step."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return str(hash(value.getstate()))
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, dict | list | tuple | set | deque):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS if depth else 0)
        return repr([len(value), *(_mark(item, depth - 1) for item in items)])
    return _mark(vars(value), depth) if hasattr(value, "__dict__") and _is_users(type(value)) else repr(value)


class StartingRewards:
    """A user's rewards as they were before the first check. Make one just before that check.

    A resumed run repeats the check, since a reward may have been mended. A checkpoint then puts the rewards' attributes
    back, so the check must see the stored attributes too, or the two sides would be scored differently.
    """

    def __init__(self, run: Path, rewards: Mapping[str, Any], note: Callable[[str], None]) -> None:
        self._kept, state = Checkpoints(run, "rewards-before-training"), TrainingState({}, rewards)
        if processes.by_first(lambda: self._kept.last_good(note)):
            state.restore(self._kept.read(1))
        self._state = copied(state.capture()) if any(map(state_of, rewards.values())) else None

    def keep(self) -> None:
        """Call this once the first step is done. A run that fails before that leaves nothing behind."""
        if self._state and processes.rank() == 0:
            self._kept.write(1, self._state)
            self._kept.mark_finished()


class RewardedState(TrainingState):
    """`shared` has the `optimizer`, and `own` has the user's rewards and baseline.

    A step asks for its rewards before it changes a weight. So if it fails, the weights as they are and a copy of `own`
    from its beginning make a checkpoint of the step before. A process may fail alone, so each has all the copies.
    """

    def __init__(self, shared: Mapping[str, Any], own: Mapping[str, Any], before: Mapping[str, float]) -> None:
        """`before` has the figures of the check before training, by the reward as it is now."""
        super().__init__(shared, own)
        self.before, self.is_updated = before, False
        """The loop sets `is_updated` once nothing is left of a step but its live check."""
        self._globals = self._global_marks()
        self._named: set[tuple[str, str]] = set()
        # A list that the hook empties. If the hook held `self`, the optimiser's memory would outlive the stage.
        self._before_update = copies = list[dict[str, Any]]()
        shared["optimizer"].register_step_pre_hook(lambda *_: copies.clear())

    def begin_step(self, note: Callable[[str], None]) -> None:
        """An attribute is named once, when it is first seen to hold what a checkpoint leaves out."""
        for owner, thing in self._own.items():
            if new := [name for name in passed_over(thing) if (owner, name) not in self._named]:
                self._name(owner, new, "", note)
        self.is_updated = False
        self._before_update[:] = processes.gathered(copied(self._capture_own()))

    def end_step(self, note: Callable[[str], None]) -> None:
        """A global variable is named once, when it is first seen to change."""
        for owner, marks in self._global_marks().items():
            changed = [name for name, mark in marks.items() if mark != self._globals[owner].get(name)]
            if new := [name for name in changed if (owner, name) not in self._named]:
                self._name(owner, new, "the global ", note)

    def _global_marks(self) -> dict[str, dict[str, str]]:
        return {owner: global_marks(thing) for owner, thing in self._own.items() if not hasattr(thing, "state_dict")}

    def _name(self, owner: str, names: list[str], kind: str, note: Callable[[str], None]) -> None:
        self._named.update((owner, name) for name in names)
        note(
            f"Checkpoints leave out {kind}{', '.join(names)} of the {owner.replace('/', ' ')}. "
            "Where such state changes, a resumed run may differ from an unbroken one. To keep it, give your object the "
            "methods state_dict() and load_state_dict(), and no secret in them."
        )

    def salvage(self, step: int) -> tuple[int, dict[str, Any]] | None:
        """After a failure within `step`, the last step that can be checkpointed, with its state."""
        if self._before_update:
            return step - 1, self._with_shared(self._before_update)
        if self.is_updated and processes.count() == 1 and all(weight.isfinite().all() for weight in self._weights):
            return step, self.capture()  # the update is done, and the live check after it failed
        return None
