"""Whose word it takes to run code or to call a server.

What a command line or a Python call names is the user's own word. What a run's folder names is not, because the folder
may be anyone's. So the names with which this user starts a run are recorded outside it, in the user's state folder.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import platformdirs

from dialogym.errors import DialogymError
from dialogym.plugins import parse_call, without_arguments

TRUSTING = ContextVar("trusting", default=False)
"""Whether the command or the call that is under way has `--trust-code`."""

# Every other text counts, so that a new setting is covered without being listed.
_ONLY_READ = re.compile(
    r"system_prompt|rubric|expect|label|device|delimiter|\w+_column"
    r"|data|(test_)?prompts|stop_words|exclude|preferences|ratings|knowledge|word_vectors|run|continue_from|out"
)
_OURS = "dialogym.envs.negotiation.game:points"


@contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """Within this, `vet` refuses nothing if `trust_code` is set."""
    token = TRUSTING.set(TRUSTING.get() or trust_code is True)
    try:
        yield
    finally:
        TRUSTING.reset(token)


def vet(stored: Mapping[str, Any], file: Path) -> None:
    """Refuse the settings from `file` if they name any code or server that this user did not name for that run."""
    if TRUSTING.get():
        return
    if unknown := [text for text, mark in _marks(stored, file.parent, _place).items() if not os.path.exists(mark)]:
        names = dict.fromkeys(name for text in unknown for name in _code_in(text))
        raise DialogymError(
            f"{file} names code to run or a server to call: {', '.join(map(without_arguments, names))}. There is no "
            "record that you chose that yourself. Read the file and the code, and if you trust them, add --trust-code "
            "(from Python, trust_code=True)."
        )


def remember(chosen: Mapping[str, Any], folder: Path) -> None:
    """Record that these settings of the run in `folder` are this user's own."""
    if _identity(folder) is None:
        return
    with suppress(OSError):  # with no record, going on takes --trust-code
        # From another working folder, a name may find no code at all. That is no matter of trust.
        for mark in (*_marks(chosen, folder, _place).values(), *_marks(chosen, folder, lambda _: "").values()):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def texts_in(value: Any) -> Iterator[str]:
    """Those of a setting or an argument, however they are nested."""
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def names_a_key(value: Any) -> bool:
    """Whether a setting says which environment variable goes to a server."""
    for text in texts_in(value):
        with suppress(DialogymError):  # a name that cannot be read opens no server
            keywords = parse_call(text).keywords
            if "key_variable" in keywords or names_a_key([*keywords.values()]):
                return True
    return False


def _marks(settings: Mapping[str, Any], folder: Path, place: Callable[[str], str]) -> dict[str, Path]:
    """For each text that names code or a server, the file whose presence says that the user chose it.

    It depends on the run's identity and on where the code lies, and not on where the run lies. So a run may move, but a
    copy of it that comes back with a `hook.py` of its own is a stranger's.
    """
    records, marks = Path(platformdirs.user_state_dir("dialogym"), "trusted"), {}
    for text in _loaded_texts(settings):
        if names := _code_in(text):
            facts = json.dumps([_identity(folder), text, [*map(place, names)]])
            marks[text] = records / hashlib.sha256(facts.encode()).hexdigest()
    return marks


def _loaded_texts(values: Mapping[str, Any]) -> Iterator[str]:
    return texts_in([value for name, value in values.items() if not _ONLY_READ.fullmatch(name)])


def _code_in(text: str) -> list[str]:
    """Each `file.py:name`, `module:name` and `MODEL@URL` in a name and its arguments. All of them have a colon."""
    try:
        call = parse_call(text)
    except DialogymError:
        return [text] if ":" in text or "\\" in text else []
    own = [call.name] if ":" in call.name and call.name != _OURS else []
    return own + [name for argument in _loaded_texts(call.keywords) for name in _code_in(argument)]


def _place(name: str) -> str:
    """Where the working folder has the code of a name, if it has. Nothing is imported to find that out."""
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        return os.path.realpath(file) if os.path.exists(file := os.path.expanduser(source)) else ""
    top = source.partition(".")[0]
    return os.getcwd() if any(file.partition(".")[0] == top for file in os.listdir()) else ""


def _identity(folder: Path) -> Any:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return json.loads((folder / "run.json").read_bytes())["identity"]
    return None
