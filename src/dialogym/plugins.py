"""Loading a user's own reward, policy, baseline or system, named as `file.py:name` or `module:name`."""

import functools
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

from dialogym.arguments import NOT_STORED, parse_call
from dialogym.errors import DialogymError, fit_to_show


def load_callable(spec: str, kind: str) -> Callable[..., Any]:
    """The callable that `spec` names. A class is made into an instance. Either may have arguments: `name(a=1)`."""
    return load_object(spec, kind, callable)


def load_object(spec: str, kind: str, fits: Callable[[Any], bool]) -> Any:
    """As `load_callable`, for anything that `fits`."""
    call = parse_call(spec)
    return _load(call.name, kind, lambda found: made(found, call.keywords), fits)


def made(found: Any, keywords: Mapping[str, Any]) -> Any:
    """An instance of a class, or a function with the keywords that follow its one argument. An error lists them."""
    if isinstance(found, type):
        _check_arguments(found, **keywords)
        return found(**keywords)
    if not keywords or found is None:
        return found
    _check_arguments(found, None, **keywords)
    return functools.partial(found, **keywords)


def _check_arguments(function: Callable[..., Any], /, *given: Any, **keywords: Any) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # one that is not written in Python
        return
    try:
        signature.bind_partial(*given, **keywords)  # names a misspelt argument before it misses the right one
        signature.bind(*given, **keywords)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[len(given) :])
        advice = f"Its arguments are {known}: give them as in name(argument=1)" if known else "It takes no arguments"
        raise DialogymError(f"{error}. {advice}.") from None


def load_class(spec: str, base: type) -> type:
    found = _load(spec, base.__name__.lower(), lambda found: found, callable)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise DialogymError(f"{spec} must be a subclass of dialogym.{base.__name__}.")
    return found


def _load(spec: str, kind: str, make: Callable[[Any], Any], fits: Callable[[Any], bool]) -> Any:
    source, _, name = spec.rpartition(":")
    again = f"pass the same {kind} from Python again, or put it in a file and name it as file.py:name"
    if name == "<lambda>" or spec == "functools:partial":
        raise DialogymError(f"The {kind} {spec} was passed from Python, and no name can load it. To go on, {again}.")
    is_file = source.endswith(".py")
    # As under `python file.py` or `python -m module`, the code can import its neighbours.
    folder = str(Path(source).expanduser().resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = _import_file(Path(source).expanduser()) if is_file else import_module(source)
        found = make(getattr(module, name, None))
    except (Exception, SystemExit) as error:
        reason = error if isinstance(error, DialogymError) else describe_failure(error)
        raise DialogymError(f"Cannot load the {kind} {spec}: {reason}") from error
    if not fits(found):
        known = [key for key, value in vars(module).items() if fits(value) and not key.startswith("_")]
        listing = "" if source == "__main__" else f" It has: {', '.join(known) or 'nothing'}."
        stored = "" if is_file else f" If a run stored this name for something that was passed from Python, {again}."
        raise DialogymError(f"{source} has no {kind} called {name!r}.{listing}{stored}")
    return found


def spec_of(function: Callable[..., Any]) -> str:
    """`module:name`, as a run's settings record a callable that was passed from Python.

    The arguments of a `functools.partial` may be secret, so only a mark shows that there were some.
    """
    if isinstance(function, functools.partial):
        return spec_of(function.func).removesuffix(NOT_STORED) + NOT_STORED
    named = function if hasattr(function, "__name__") else type(function)
    return f"{named.__module__}:{named.__name__}"


def name_of(function: Callable[..., Any]) -> str:
    """What logs and messages call it."""
    return getattr(function, "__name__", None) or spec_of(function).removesuffix(NOT_STORED).rpartition(":")[2]


def _import_file(path: Path) -> ModuleType:
    name = f"_dialogym_plugin_{zlib.crc32(str(path.resolve()).encode() + path.read_bytes())}"
    if name not in sys.modules:
        spec = util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def describe_failure(error: BaseException) -> str:
    """An exception from a user's code in one line, with the place in their file that led to it."""
    # The exception itself is masked too, since a traceback prints it as the cause.
    error.args = tuple(fit_to_show(part) if isinstance(part, str) else part for part in error.args)
    text = fit_to_show(f"{type(error).__name__}: {error}")
    frames = traceback.walk_tb(error.__traceback__)
    for frame, line in frames:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("dialogym", "torch") and package not in sys.stdlib_module_names:
            return f"{text} ({frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name})"
    return text
