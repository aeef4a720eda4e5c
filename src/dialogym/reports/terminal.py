"""Text and curves for a terminal, in which users' text stays nothing but text."""

import re
from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def one_line(text: str) -> str:
    """With a space for each line break, escape code and change of writing direction."""
    return _CONTROLS.sub(" ", text)


def plain(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(one_line(text), style)


def skeleton_line(skeleton: str) -> Text:
    words = (Text("__", "dim") if word == "<blank>" else plain(word, "bold yellow") for word in skeleton.split())
    return Text(" ").join(words)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


_BLOCKS = " ▁▂▃▄▅▆▇█"


def binned(values: Sequence[float], width: int) -> np.ndarray:
    """At most `width` means of neighbouring values."""
    return np.array([part.mean() for part in np.array_split(np.asarray(values), min(width, len(values)))])


def chart(points: np.ndarray, height: int = 1) -> list[str]:
    """A bar for each point, scaled from the least to the greatest. The top row comes first."""
    points = np.nan_to_num(points, posinf=0, neginf=0)
    span = np.ptp(points)
    eighths = 1 + np.rint((points - points.min()) / (span or 1) * (8 * height - 1)).astype(int)
    return ["".join(_BLOCKS[level] for level in np.clip(eighths - 8 * row, 0, 8)) for row in reversed(range(height))]
