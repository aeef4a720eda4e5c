"""What is on the table, what it is worth to each side, and how a division is scored."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dialogym.errors import DialogymError

ITEMS = ("book", "hat", "ball")
TOTAL = 10
"""What the whole table is worth to each side."""
MOST_ITEMS = 20
"""Of one kind. Every division is tried to find the best ones."""

Share = tuple[int, ...]
"""A number for each of `ITEMS`."""

_SIDE = r"((?:\d{1,3}\s+){5}\d{1,3})"  # a count and a value for each item
_BOTH_SIDES = re.compile(
    rf"(?:<input>\s*)?{_SIDE}\s.*\s(?:\w*agree\w*|disconnect|<partner_input>)\s+{_SIDE}(?:\s*<\S+)?"
)


class Table(NamedTuple):
    """What the paper calls a scenario."""

    counts: Share
    """How many books, hats and balls there are."""
    values: Share
    """What one of each is worth to the agent."""
    partner_values: Share


def worth(share: Sequence[int], values: Sequence[int]) -> int:
    return sum(count * value for count, value in zip(share, values, strict=True))


def rest_of(share: Sequence[int], counts: Sequence[int]) -> Share:
    return tuple(count - taken for count, taken in zip(counts, share, strict=True))


def shares_of(counts: Sequence[int]) -> Iterator[Share]:
    """All that one side could take."""
    return product(*(range(count + 1) for count in counts))


@lru_cache(2**16)
def is_pareto(table: Table, share: Share) -> bool:
    """Whether, when the agent takes `share`, no other division gives one side more and the other no less."""

    def points(taken: Share) -> tuple[int, int]:
        return worth(taken, table.values), worth(rest_of(taken, table.counts), table.partner_values)

    own, other = points(share)
    return not any(a >= own and b >= other and a + b > own + other for a, b in map(points, shares_of(table.counts)))


def checked_table(rows: Sequence[Sequence[int]], place: str = "A scenario") -> Table:
    """Of counts, values and the partner's values. The values need not follow the paper's rules."""
    try:
        numbers = np.array(rows)
    except ValueError:
        numbers = np.array([])
    if numbers.shape != (3, 3) or numbers.dtype.kind not in "iu" or numbers.min() < 0 or numbers[0].max() > MOST_ITEMS:
        raise DialogymError(
            f"{place} needs counts, values and partner_values, each three whole numbers from 0 (for books, hats and "
            f"balls), with at most {MOST_ITEMS} items of a kind. Found {rows!r:.100}."
        )
    return Table(*map(tuple, numbers.tolist()))


@cache
def all_tables() -> Sequence[Table]:
    """By the paper's rules, there are 5 to 7 items, and 1 to 4 of each kind. They are worth 10 to each side.

    Every kind is worth something to one side at least, and some kind to both.
    """
    scenarios = []
    for counts in product(range(1, 5), repeat=3):
        if 5 <= sum(counts) <= 7:
            sides = [values for values in product(range(TOTAL + 1), repeat=3) if worth(counts, values) == TOTAL]
            for own, other in product(sides, repeat=2):
                if all(map(max, own, other)) and any(map(min, own, other)):
                    scenarios.append(Table(counts, own, other))
    return tuple(scenarios)


def tables_from(source: str | os.PathLike[str] | Iterable[Sequence[Sequence[int]]] | None) -> Sequence[Table]:
    """Of a file or a list; with neither, all that the paper's rules allow."""
    if source is None:
        return all_tables()
    if isinstance(source, str | os.PathLike):
        return read_tables(source)
    if not (scenarios := tuple(map(checked_table, source))):
        raise DialogymError("The list of scenarios is empty. Leave it out, and they are made by the paper's rules.")
    return scenarios


def read_tables(path: str | os.PathLike[str]) -> list[Table]:
    """Of the paper's selfplay.txt, which has a line for each side, or of the folder that holds it.

    Its files of dialogues, which have both sides on each line, will do too.
    """
    file = Path(path).expanduser()
    file = file / "selfplay.txt" if file.is_dir() else file
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise DialogymError(f"Cannot read scenarios from {file}: {getattr(error, 'strerror', error)}.") from error
    sides: list[tuple[str, list[int]]] = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if found := re.fullmatch(_SIDE, line) or _BOTH_SIDES.fullmatch(line):
            sides += [(f"{file}, line {number}", [*map(int, side.split())]) for side in found.groups()]
        elif line:
            raise DialogymError(
                f"{file}, line {number}: expected the count and the value of books, hats and balls, as in "
                f"1 0 1 1 3 3, and found {line!r:.60}."
            )
    if not sides or len(sides) % 2:
        raise DialogymError(f"{file} has {len(sides)} sides. Each scenario needs two lines, one for each side.")
    scenarios = []
    for (_, own), (place, other) in zip(sides[::2], sides[1::2], strict=True):
        if own[::2] != other[::2]:
            raise DialogymError(f"{place}: the two sides' counts differ, {own[::2]} and {other[::2]}.")
        scenarios.append(checked_table([own[::2], own[1::2], other[1::2]], place))
    return scenarios
