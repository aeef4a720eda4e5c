"""Rewrite the manual's tables from the code: python docs/tables.py

A table stands between the lines `<!-- generated: NAME -->` and `<!-- end -->` of any page.
"""

import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from dialogym.verdict.signs import SIGNS

_REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_COMMANDS = ("cascade", "learn", "sb3")
_USUAL = """
    reward judge size seed device precision algorithm steps batch samples temperature test-queries check-every
    recipe baseline masker-anchor generator-anchor generator drafts beam
    env anchor rate max-new-tokens lora-rank micro-batch turns
""".split()
"""All the flags would take longer to read than the rest of the manual. `--help-all` has them."""


def flags_of(command: str) -> dict[str, tuple[str, str]]:
    """Each flag's meaning and default, as `--help-all` shows them."""
    with patch.dict(os.environ, COLUMNS="1000"), redirect_stdout(io.StringIO()) as shown, suppress(SystemExit):
        import_module(f"dialogym.experiments.{command}").main(["--help-all"])
    flags = {}
    for name, text in re.findall(r"^  (--[\w-]+).*?\s{2,}(.*)", shown.getvalue(), re.MULTILINE):
        found = re.fullmatch(r"(.*) \(default: ([^;]*)(?:; (.*))?\)", text)
        flags[name] = (found[1] + (f" ({found[3]})" if found[3] else ""), found[2]) if found else (text, "")
    return flags


def flags() -> str:
    by_command = {command: flags_of(command) for command in _COMMANDS}
    rows = []
    for name in (f"--{name}" for name in _USUAL):
        found = {command: own[name] for command, own in by_command.items() if name in own}
        commands = defaultdict(list)
        for command, (_, default) in found.items():
            commands[default].append(command)
        defaults = (f"{', '.join(names)}: {f'`{value}`' if value else 'none'}" for value, names in commands.items())
        meaning = next(iter(found.values()))[0]
        rows.append((f"`{name}`", meaning, "; ".join(defaults)))
    return _table(("Flag", "Meaning", "Commands and defaults"), rows)


def signs() -> str:
    """A warning's figures are left out of its words."""
    found = defaultdict(list)
    for sign in SIGNS:
        words = re.sub(r"( in)? \{.*", "", sign.finding.partition(":")[0]).partition(". ")[0]
        rise = sign.rise if abs(sign.rise) > 1e-6 else 0
        least = f"+{100 * rise:.0f} points" if rise > 0 else f"a fall by {-rise:.0%}" if rise else "any"
        found[sign.name].append(f"{words} ({least}{'' if sign.is_fault else ', only a warning'}).")
    return _table(
        ("Sign", "What it finds, and the least change"), ((f"`{n}`", " ".join(each)) for n, each in found.items())
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return "".join(["\n", head, "|---" * len(header), "|\n", *body, "\n"])


def rewritten(page: str) -> str:
    tables = {"flags": flags, "signs": signs}
    return _REGION.sub(lambda region: region[1] + tables[region[2]]() + region[3], page)


if __name__ == "__main__":
    for path in Path(__file__).parent.rglob("*.md"):
        path.write_text(rewritten(path.read_text(encoding="utf-8")), encoding="utf-8")
