"""The error that stands for a user's mistake."""

import re
from importlib import import_module
from types import ModuleType

from dialogym.secrets import masked

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def fit_to_show(message: str) -> str:
    """Without terminal escapes and secrets. A message may quote a user's code, a server or a stranger's file."""
    return masked(_ESCAPES.sub("", message))


class DialogymError(ValueError):
    """A mistake in the input. The message names the cause; commands print it and exit with status 2."""

    def __str__(self) -> str:
        return fit_to_show(super().__str__())


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that comes with an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DialogymError(
            f'This needs the {extra} extra ({error}). In the Dialogym checkout, run: pip install ".[{extra}]"'
        ) from error
