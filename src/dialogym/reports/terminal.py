"""Text, episodes and curves for a terminal, in which users' text stays nothing but text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dialogym.corpus.tool_calls import as_text
from dialogym.reports.summary import speaker_of

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_BLOCKS = " ▁▂▃▄▅▆▇█"


def one_line(text: str) -> str:
    """With a space for each line break, escape code and change of writing direction."""
    return _CONTROLS.sub(" ", text)


def plain(text: str, style: str = "") -> Text:
    """Never read as markup."""
    return Text(one_line(text), style)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def episode_table(episode: Mapping[str, Any], wrap: bool, most_turns: int | None = None) -> Table:
    """The way from a query to its reply, or a whole conversation. One over `most_turns` loses its middle."""
    if messages := episode.get("conversation"):
        rows = [(speaker_of(m), plain(as_text(m), "green" if m["role"] == "assistant" else "")) for m in messages]
        if most_turns and (hidden := len(rows) - most_turns + 1) > 1:
            rows[1 : 1 + hidden] = [("", Text(f"({hidden} more turns)", "dim"))]
    else:
        rows = [("query", plain(episode["query"], "bold"))] if "query" in episode else []
        for field, text in episode.items():
            if field not in ("query", "response", "reference") and isinstance(text, str):
                shown = _skeleton_line(text) if field == "skeleton" else plain(text or "(none)")
                rows.append((field.replace("_", " "), shown))
        rows.append(("reply", plain(episode["response"], "bold green")))
    labels = Column(style="dim", width=8 if messages else 18)
    table = Table.grid(labels, Column(no_wrap=not wrap, ratio=1), padding=(0, 1), expand=True)
    for label, text in rows:
        table.add_row(plain(label), text)
    return table


def _skeleton_line(skeleton: str) -> Text:
    words = (Text("__", "dim") if word == "<blank>" else plain(word, "bold yellow") for word in skeleton.split())
    return Text(" ").join(words)


def binned(values: Sequence[float], width: int) -> np.ndarray:
    """At most `width` means of neighbouring values."""
    return np.array([part.mean() for part in np.array_split(np.asarray(values), min(width, len(values)))])


def chart(points: np.ndarray, height: int = 1) -> list[str]:
    """A bar for each point, scaled from the least to the greatest. The top row comes first."""
    points = np.nan_to_num(points, posinf=0, neginf=0)
    span = np.ptp(points)
    eighths = 1 + np.rint((points - points.min()) / (span or 1) * (8 * height - 1)).astype(int)
    return ["".join(_BLOCKS[level] for level in np.clip(eighths - 8 * row, 0, 8)) for row in reversed(range(height))]
