"""The error that stands for a user's mistake, and the secrets that no message may quote."""

import os
import re
from importlib import import_module
from types import ModuleType
from urllib.parse import quote, quote_plus

KEY_VARIABLES: set[str] = set()
"""Those that were named for a server. They hold secrets, whatever they are called."""

_VARIABLE = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|WEBHOOK|(^|_)(AUTH|PASS|PAT)|_PWD)(_|\d*$)"
)
_ABOUT_A_SECRET = re.compile(r"(?<!WEBHOOK)_(FILE|PATH|DIR|SOCK|URL|NAME|USER|TYPE|VARIABLE)$|^GIT_CONFIG_KEY")
_PASSWORD_IN_A_URL = re.compile(r"\w://[^/:@\s]*:([^/@\s]+)@")
_NO_WORD = re.compile(r"(?=.*[^A-Za-z_ -]).{8,}|.{14,}", re.DOTALL)  # a local server's key is often "ollama"
_TELLING = 16  # so many of a secret's first characters count as the secret, since a message may cut what it quotes


def secrets() -> dict[str, str]:
    """Each with the name of its variable, the longest first. Each is also spelled as a URL and `repr` have it."""
    found: dict[str, str] = {}
    for name, value in os.environ.items():
        is_secret = name in KEY_VARIABLES or (
            _VARIABLE.search(name.upper()) and not _ABOUT_A_SECRET.search(name.upper())
        )
        for secret in [value.strip()] if is_secret else _PASSWORD_IN_A_URL.findall(value):
            if _NO_WORD.fullmatch(secret) and not os.path.exists(secret):
                raw = os.fsencode(secret)
                found |= dict.fromkeys((secret, repr(secret)[1:-1], quote(raw), quote(raw, ""), quote_plus(raw)), name)
    return {value: found[value] for value in sorted(found, key=len, reverse=True)}


def masked(text: str) -> str:
    """With `[NAME]` for the value of each variable that holds a secret."""
    known = secrets()
    for value, name in known.items():
        text = text.replace(value, f"[{name}]")
    for value, name in known.items():
        text = re.sub(re.escape(value[:_TELLING]) + r"[\w+/=-]*", f"[{name}]", text)
    return text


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
