"""The secrets in the environment, which no message may quote."""

import os
import re

KEY_VARIABLES: set[str] = set()
"""Those that were named for a server. They hold secrets, whatever they are called."""

_VARIABLE = re.compile(r"(KEYS?|TOKEN|SECRETS?|PASSW(OR)?D|PASSPHRASE|CREDENTIALS?|(^|_)(AUTH|PASS|PAT)|_PWD)(_|\d*$)")
_ABOUT_A_SECRET = re.compile(r"_(FILE|PATH|DIR|SOCK|URL|NAME|USER|TYPE|VARIABLE)$|^GIT_CONFIG_KEY")
_NO_WORD = re.compile(r"(?=.*[^A-Za-z_ -]).{8,}|.{14,}", re.DOTALL)  # a local server's key is often "ollama"
_TELLING = 16  # so many of a secret's first characters count as the secret, since a message may cut what it quotes


def secrets() -> dict[str, str]:
    """Each with the name of its variable, the longest first."""
    found = {
        value.strip(): name
        for name, value in os.environ.items()
        if name in KEY_VARIABLES or (_VARIABLE.search(name.upper()) and not _ABOUT_A_SECRET.search(name.upper()))
    }
    values = (value for value in found if _NO_WORD.fullmatch(value) and not os.path.exists(value))
    return {value: found[value] for value in sorted(values, key=len, reverse=True)}


def masked(text: str) -> str:
    """With `[NAME]` for the value of each variable that holds a secret."""
    known = secrets()
    for value, name in known.items():
        text = text.replace(value, f"[{name}]")
    for value, name in known.items():
        text = re.sub(re.escape(value[:_TELLING]) + r"[\w+/=-]*", f"[{name}]", text)
    return text
