"""Reading a name with its arguments, and loading the code that it names: `file.py:name` or `module:name`."""

import ast
import functools
import inspect
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote

from dialogym.errors import DialogymError, fit_to_show, secrets

NOT_STORED = "(...)"
"""Ends a stored name whose arguments were given in Python."""
HOW_TO_GIVE_A_KEY = (
    "For a server, name the environment variable that holds its key, as in 'MODEL@URL(key_variable=\"MY_KEY\")'. "
    "OPENAI_API_KEY goes only to OpenAI and to OPENAI_BASE_URL."
)

_PLAIN = re.compile(r"[^(]*|.*:\s*\w+\s*(=[^()]*)?")  # a file's path may have brackets of its own
_OPENING = re.compile(r"(?:(?:^|:)\s*[\w.-]+|://[^\s()]*)\s*(?=\()")
_QUOTED = re.compile(r"""(["'])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)
_URL_WITH_SECRET = re.compile(r"://[^/\s]*@|://\S*[?&][\w-]*(key|token|secret|password|sig)=", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization|bearer|(^|_)auth"
    r"|(api|access|auth|secret|private|hf|hub|openai)_?(key|token)s?)$"
)
_SECRET_VALUE = re.compile(r"\b(sk-|hf_)(?=[\w-]*\d)[\w-]{16,}|^(sk-|hf_)[\w-]{16,}|\bBearer [\w.-]{16,}")
_NO_WORD = re.compile(r"(?=.*\d)[\w.+/=-]{8,}|[\w.+/=-]{24,}")


class Call(NamedTuple):
    name: str
    keywords: dict[str, Any]
    arguments: str
    """The keywords with their brackets, in one spelling however they were typed. Empty if there are none."""
    rest: str
    """What follows the closing bracket, such as a weight."""


def parse_call(text: str) -> Call:
    """A name without arguments comes back whole, as `name`."""
    refuse_url_secrets(text := text.strip())
    starts = [] if _PLAIN.fullmatch(text) else [opening.end() for opening in _OPENING.finditer(text)]
    if not starts:
        return Call(text, {}, "", "")
    end = text.rfind(")") + 1
    for start in starts:
        try:
            call = ast.parse(f"f{text[start:end]}", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and text[end:].lstrip()[:1] in ("", "="):
            name = text[:start].strip()
            keywords = _keywords(name, call)
            return Call(name, keywords, ast.unparse(call)[1:] if keywords else "", text[end:].strip())
    raise _malformed(text[: starts[0]].strip())


def _keywords(name: str, call: ast.Call) -> dict[str, Any]:
    if ast.unparse(call)[1:] == NOT_STORED:
        raise DialogymError(
            f"{name}{NOT_STORED} was a functools.partial, and a run does not store its arguments. Pass it from Python "
            "again, or give the arguments in its name, as in file.py:name(argument=1)."
        )
    try:
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
    except (ValueError, TypeError, RecursionError):
        raise _malformed(name) from None
    if call.args or len(keywords) != len(call.keywords):
        raise _malformed(name)
    refuse_secrets(repr(keywords))  # as they are once their escapes are read
    for keyword, value in keywords.items():
        if _is_secret(keyword, value):
            raise DialogymError(
                f"The argument {keyword} of {name} looks like a secret, and a run stores and shows its arguments. "
                "Put the secret in an environment variable, and read it with os.environ. "
                f"{HOW_TO_GIVE_A_KEY} If it is no secret, give the argument another name."
            )
    return keywords


def _malformed(name: str) -> DialogymError:
    """The arguments are not repeated, as one of them may be a secret."""
    return DialogymError(
        f"Cannot read the arguments of {name}. Give each once, as a keyword with a plain value, and put texts in "
        f"""quotes. In a shell, quote the whole too: '{name}(word="great", times=2)=0.5'."""
    )


def _is_secret(name: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_is_secret(str(key), item) or _is_secret(name, item) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return any(_is_secret(name, item) for item in value)
    if not (value and isinstance(value, str | bytes)):
        return False
    name, text = name.lower().replace("-", "_"), value if isinstance(value, str) else value.decode("latin-1")
    # `token="great"` and `key="topic"` are ordinary arguments, so those names count only with a value that is no word.
    is_key = re.search(r"(^|_)(key|token)$", name) and _NO_WORD.fullmatch(text)
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(text) or is_key)


def refuse_secrets(text: str) -> None:
    """For any text that a run stores."""
    for value, variable in secrets().items():
        if value in text or value in unquote(text):
            raise DialogymError(
                f"A name or a setting holds the value of {variable}, and a run stores what it is given. Take that "
                f"out, and let your code read it with os.environ. {HOW_TO_GIVE_A_KEY}"
            )


def refuse_url_secrets(text: str) -> None:
    refuse_secrets(text)
    if _URL_WITH_SECRET.search(text):
        raise DialogymError(
            "A URL holds a user name, a password or a key, and a run stores the names that it is given. "
            f"Take that out of the URL. {HOW_TO_GIVE_A_KEY}"
        )


def without_arguments(text: str) -> str:
    """A name as a page shows it. People send pages on, and an argument may be a secret that nothing tells as one."""
    return text if _PLAIN.fullmatch(text) else re.sub(r"\(.*\)|\(.*", "(…)", text, count=1, flags=re.DOTALL)


def split_names(text: str, separator: str) -> list[str]:
    """Split a list of names at one character, but not within any name's arguments."""
    parts, depth, start, place = [], 0, 0, 0
    while place < len(text):
        if depth and (quoted := _QUOTED.match(text, place)):
            place = quoted.end()
            continue
        depth = max(depth + (text[place] == "(") - (text[place] == ")"), 0)
        if text[place] == separator and not depth:
            parts.append(text[start:place])
            start = place + 1
        place += 1
    return [*parts, text[start:]]


def load_callable(spec: str, kind: str, fits: Callable[[Any], bool] = callable) -> Any:
    """What `spec` names, if it `fits`. A class is made into an instance. Either may have arguments: `name(a=1)`."""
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
