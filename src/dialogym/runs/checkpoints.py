"""The checkpoints of a stage in progress, and what they can hold of a reward, which is a user's code."""

import functools
import inspect
import random
import shutil
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.files import damaged_file, new_folder, read_manifest, write_manifest
from dialogym.models.state import TrainingState, passed_over, state_of
from dialogym.progress import Resumable
from dialogym.runs.folder import SPENT, file_stem

FORMAT_VERSION = 1
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_ITEMS, _DEPTH = 30, 3


class Checkpoints:
    """Those of one stage of a run. Every process makes the same calls, and the first writes."""

    def __init__(self, run: Path, stage: str, note: Callable[[str], None]) -> None:
        self._folder, self._stage, self._note = run / "checkpoints" / file_stem(stage), stage, note
        self._saved = time.monotonic()

    def resume(self, state: Resumable) -> int:
        """Put `state` back as the last checkpoint has it. Gives that one's step, or 0 if there is none."""
        if done := processes.by_first(self.last_good):
            state.restore(self.read(done))
            self._note(f"{self._stage}: going on after step {done:,}.")
        self._saved = time.monotonic()
        return done

    def save(self, step: int, state: Resumable, seconds: float) -> None:
        """Write a checkpoint, if the last one is `seconds` old."""
        if processes.gathered(time.monotonic() - self._saved >= seconds)[0]:
            captured = state.capture()
            if processes.rank() == 0:
                self.write(step, captured)
            self._saved = time.monotonic()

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
        if processes.rank() == 0 and self._folder.is_dir():
            (self._folder / SPENT).touch()

    def last_good(self) -> int:
        """Its step, or 0. Damaged ones that are later are named and removed."""
        for step in self._steps():
            damaged = damaged_file(self._folder / str(step), must_be_listed=True)
            if not damaged:
                return step
            self._note(f"The checkpoint {damaged} is damaged. Going back to the one before, or to the stage's start.")
            shutil.rmtree(self._folder / str(step))
        return 0

    def read(self, step: int) -> Any:
        folder = self._folder / str(step)
        outline = read_manifest(folder / "checkpoint.json", "checkpoint", FORMAT_VERSION)["state"]
        return _filled(outline, load_file(folder / "state.safetensors"))

    def _steps(self) -> list[int]:
        return sorted((int(path.name) for path in self._folder.glob("*") if path.name.isdecimal()), reverse=True)


class Stateful(NamedTuple):
    """What a trainer's checkpoints hold, each thing by its name."""

    shared: Mapping[str, Any]
    """Alike in every process, with the `optimizer`. A trainer that has none gets no checkpoints."""
    own: Mapping[str, Any]
    rewards: Mapping[str, Any]
    """The user's. Each process has its own of these too."""


class TrainerCheckpoints(TrainingState):
    """Those of reinforcement learning, which calls a user's code and must lose no step when that fails.

    A step asks for its rewards before it changes a weight. So if it fails, the weights as they are and a copy of all
    else from its beginning make a checkpoint of the step before. A process may fail alone, so each has all the copies.
    """

    def __init__(self, run: Path, stage: str, things: Stateful, note: Callable[[str], None]) -> None:
        """Make this just before the first check, which a resumed run repeats.

        A checkpoint puts the rewards' attributes back, so that check must see those that the run began with, or the
        two sides would be scored differently.
        """
        super().__init__(things.shared, {**things.own, **things.rewards})
        self._files, self._note = Checkpoints(run, stage, note), note
        self._starting, rewards = Checkpoints(run, "rewards-before-training", note), TrainingState({}, things.rewards)
        if processes.by_first(self._starting.last_good):
            rewards.restore(self._starting.read(1))
        self._starting_state = copied(rewards.capture()) if any(map(state_of, things.rewards.values())) else None
        self._named: set[tuple[str, str]] = set()
        self._is_updated = False
        # A list that the hook empties. If the hook held `self`, the optimiser's memory would outlive the stage.
        self._before_update = copies = list[dict[str, Any]]()
        if things.shared:
            things.shared["optimizer"].register_step_pre_hook(lambda *_: copies.clear())

    def resume(self) -> int:
        self._globals = self._marks()
        return self._files.resume(self)

    @contextmanager
    def salvaging(self, step: int) -> Iterator[None]:
        """If the step within fails or is stopped, this names it and checkpoints the work before it."""
        for owner, thing in self._own.items():
            self._name(owner, passed_over(thing))
        self._is_updated = False
        self._before_update[:] = processes.gathered(copied(self._capture_own()))
        try:
            yield
        except DialogymError as error:
            error.args = (f"{error} {self._salvage(step)}",)
            raise
        except KeyboardInterrupt as stop:
            stop.add_note(self._salvage(step))
            raise
        for owner, marks in self._marks().items():
            self._name(owner, [name for name in marks if marks[name] != self._globals[owner].get(name)], "the global ")

    def mark_updated(self, step: int) -> None:
        """Nothing is left of the step but its live check. A run that fails before the first leaves nothing behind."""
        self._is_updated = True
        if step == 1 and self._starting_state and processes.rank() == 0:
            self._starting.write(1, self._starting_state)
            self._starting.mark_finished()

    def save(self, step: int, seconds: float) -> None:
        if self._shared:
            self._files.save(step, self, seconds)

    def mark_finished(self) -> None:
        self._files.mark_finished()

    def _salvage(self, step: int) -> str:
        is_whole = self._is_updated and processes.count() == 1  # only the live check failed
        if self._shared and self._before_update and step > 1:
            self._files.write(step - 1, self._with_shared(self._before_update))
        elif self._shared and is_whole and all(weight.isfinite().all() for weight in self._weights):
            self._files.write(step, self.capture())
        kept = self._files.last_good()
        holds = f", and a checkpoint holds the work up to step {kept:,}" if kept else ""
        return f"That was at step {step:,}{holds}."

    def _marks(self) -> dict[str, dict[str, str]]:
        return {owner: _global_marks(thing) for owner, thing in self._own.items() if not hasattr(thing, "state_dict")}

    def _name(self, owner: str, names: list[str], kind: str = "") -> None:
        """State that a checkpoint leaves out is named once, when it is first seen."""
        if new := [name for name in names if (owner, name) not in self._named]:
            self._named.update((owner, name) for name in new)
            self._note(
                f"Checkpoints leave out {kind}{', '.join(new)} of the {owner.replace('/', ' ')}. "
                "Where such state changes, a resumed run may differ from an unbroken one. To keep it, give your object "
                "the methods state_dict() and load_state_dict(), and no secret in them."
            )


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


def _global_marks(thing: Any) -> dict[str, str]:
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
