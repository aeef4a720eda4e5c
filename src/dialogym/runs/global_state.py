"""The global variables that a user's reward reaches. No checkpoint holds them, so a run says when one changes."""

import functools
import inspect
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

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
