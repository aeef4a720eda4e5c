"""Work in progress, as plain lines on standard error, or as a dashboard in a terminal or a notebook."""

import io
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from dialogym.corpus.tool_calls import as_text
from dialogym.progress import Progress
from dialogym.reports.summary import MISHAPS, speaker_of
from dialogym.reports.terminal import binned, chart, console, episode_table, one_line, plain

_RECENT = 10  # steps
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_FRAMES = 0.5
_MOST_WIDTH = 110
_SECONDS_AN_EXAMPLE = 4
_CHART_HEIGHT = 4
_AGENT_FIGURES = {"kl": "KL", "entropy": "entropy", "gradient_norm": "grad norm"}
_SHORT_LABELS = _AGENT_FIGURES | {"cut_share": "cut off", "score": "points", "partner_score": "partner's"}
_SHORT_LABELS |= {"partner_failed": "no partner", "agent_stopped": "context full"}
_SHOWN_ELSEWHERE = ("reward", "check/", "coverage/", "episodes", "tied_groups", "loss", "price/")
_LATEST = ("check/", "price/", "searched")
_FEWEST_TURNS = 4
_FRAME = (
    '<pre class="tex2jax_ignore mathjax_ignore" style="white-space: pre; overflow-x: auto; line-height: normal; '
    "font-family: Menlo, 'DejaVu Sans Mono', Consolas, monospace\">{}</pre>"
)


@contextmanager
def display(chosen: Progress | None = None) -> Iterator[Progress]:
    """`chosen` if there is one; else the dashboard at a terminal or in a notebook, and plain lines anywhere else."""
    screen = console(stderr=True)
    if chosen is not None:
        yield chosen
    elif screen.is_jupyter or (screen.is_terminal and not screen.is_dumb_terminal):
        with NotebookDashboard() if screen.is_jupyter else Dashboard(screen) as dashboard:
            yield dashboard
    else:
        yield PlainLines()


@dataclass
class _Stage:
    name: str
    total: int
    done: int = 0
    resumed_at: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_finished(self) -> bool:
        return self.done >= self.total > 0

    @property
    def count(self) -> str:
        return f"{self.done}/{self.total or '?'}"

    @property
    def left(self) -> float | None:
        timed = self.done - self.resumed_at
        return self.elapsed * (self.total - self.done) / timed if timed and self.total else None

    def figures(self, *but: str) -> list[str]:
        """The names worth showing, less those that start with one of `but`."""
        names = (name for name, curve in self.curves.items() if any(curve) or not name.startswith((*MISHAPS, "price/")))
        return [name for name in names if not name.startswith(but)]

    def recent(self, name: str) -> float:
        """The mean of the last values. A loss is logged as a mean already."""
        return fmean(self.curves[name][-1 if name == "loss" or name.startswith(_LATEST) else -_RECENT :])


def _clock(seconds: float | None) -> str:
    return "-:--" if seconds is None else f"{round(seconds) // 60}:{round(seconds) % 60:02}"


class _Display(Progress):
    """Keeps the current stage's count and curves."""

    _stage: _Stage | None = None

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._stage = _Stage(stage, total, done, done)

    def advance(self, steps: int = 1) -> None:
        assert self._stage is not None
        self._stage.done += steps

    def expect(self, total: int) -> None:
        assert self._stage is not None
        self._stage.total = total

    def finish(self) -> None:
        assert self._stage is not None
        self._stage.total = self._stage.done
        self.advance(0)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        assert self._stage is not None
        for name, value in figures.items():
            if not (math.isnan(value) and "reward" in name):  # a step in which no episode was scored
                self._stage.curves.setdefault(name, []).append(value)


class PlainLines(_Display):
    def __init__(self) -> None:
        self._printed = 0.0
        self._example: Mapping[str, Any] = {}

    def start(self, stage: str, total: int, done: int = 0) -> None:
        super().start(stage, total, done)
        self._printed = time.monotonic()
        self.note(f"{stage} ...")

    def advance(self, steps: int = 1) -> None:
        super().advance(steps)
        stage = self._stage
        assert stage is not None
        first_result = stage.done == 1 and "reward" in stage.curves
        if stage.is_finished or first_result or time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            timing = f"done in {_clock(stage.elapsed)}" if stage.is_finished else f"{_clock(stage.left)} left"
            figures = "".join(f"  {name} {stage.recent(name):.3g}" for name in stage.figures("check/", "episodes"))
            self.note(f"{stage.name}: {stage.count}, {timing}{figures}")
            self._print_example()

    def _print_example(self) -> None:
        example, self._example = self._example, {}
        if example.get("conversation"):
            for message in example["conversation"]:
                self.note(f"  {speaker_of(message)}: {as_text(message)}")
        elif example:
            self.note("  " + " | ".join(example[name] for name in ("query", "skeleton", "response") if name in example))

    def show(self, examples: Sequence[Mapping[str, Any]]) -> None:
        self._example = examples[0]

    def warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self.note(f"Warning: {warning}")

    def note(self, text: str) -> None:
        print(one_line(text), file=sys.stderr, flush=True)


class Dashboard(_Display):
    """A context manager. With one reward term it fits 80 columns by 24 rows, and finished stages scroll away."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._example: Mapping[str, Any] = {}
        self._shown_at = -float("inf")
        self._warnings: Sequence[str] = ()
        self._lock = threading.Lock()  # rich draws from a thread of its own
        self._live = Live(
            console=console, get_renderable=self.render, refresh_per_second=2, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_stage()
        self._live.stop()

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._end_stage()
        super().start(stage, total, done)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        with self._lock:
            super().log(step, figures)

    def show(self, examples: Sequence[Mapping[str, Any]]) -> None:
        if time.monotonic() - self._shown_at > _SECONDS_AN_EXAMPLE:
            self._example, self._shown_at = examples[0], time.monotonic()

    def warn(self, warnings: Sequence[str]) -> None:
        self._warnings = warnings

    def note(self, text: str) -> None:
        self._console.print(plain(text, "dim"))

    def render(self) -> RenderableType:
        with self._lock:
            stage = self._stage
            if stage is None:
                return Text()
            parts: list[RenderableType] = [self._progress(stage)]
            if "loss" in stage.curves:
                parts.append(self._panel(self._curve(stage, "loss"), _losses(stage)))
            if "reward" in stage.curves:
                parts += self._learning(stage)
                warnings = [plain(f"⚠ {warning}", "bold red") for warning in self._warnings]
                if self._example:
                    taken = len(self._console.render_lines(Group(*parts, *warnings))) + 2  # and the panel's borders
                    room = max(self._console.height - taken, _FEWEST_TURNS)
                    parts.append(self._panel(episode_table(self._example, False, room), "a sampled episode"))
                parts += warnings
            return Group(*parts)

    def _end_stage(self) -> None:
        stage, self._stage = self._stage, None
        if stage is None:
            return
        mark = Text("✓ ", "green") if stage.is_finished else Text("✗ ", "red")
        loss = f"  {_losses(stage)}" if "loss" in stage.curves else ""
        self._console.print(mark + plain(f"{stage.name:<32}{_clock(stage.elapsed):>6}{loss}"))
        if "reward" in stage.curves:
            self._console.print(*self._learning(stage))

    @property
    def _width(self) -> int:
        return min(self._console.width, _MOST_WIDTH)

    def _panel(self, content: RenderableType, title: str) -> Panel:
        return Panel(content, title=plain(title, "bold"), title_align="left", width=self._width, border_style="blue")

    def _progress(self, stage: _Stage) -> Table:
        row = Table.grid(Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True), padding=(0, 1))
        row.width = self._width
        timing = f"{stage.count}  {_clock(stage.elapsed)}  {_clock(stage.left)} left"
        row.add_row(plain(stage.name, "bold"), ProgressBar(stage.total or None, stage.done), timing)
        return row

    def _curve(self, stage: _Stage, name: str) -> Text:
        points = binned(stage.curves[name], max(self._width - 13, 1))
        labels = [f"{points.max():.3g}", *[""] * (_CHART_HEIGHT - 2), f"{points.min():.3g}"]
        rows = zip(labels, chart(points, _CHART_HEIGHT), strict=True)
        return Text("\n").join(Text.assemble((f"{label:>8} ", "dim"), (row, "green")) for label, row in rows)

    def _learning(self, stage: _Stage) -> list[RenderableType]:
        title = f"reward {stage.recent('reward'):.3f}"
        if "check/reward" in stage.curves:
            title += f" · held out {stage.curves['check/reward'][0]:.3f} → {stage.recent('check/reward'):.3f}"
        if "tied_groups" in stage.curves:
            title += f" · tied groups {stage.recent('tied_groups'):.0%}"
        terms = [(name.removeprefix("reward/"), name) for name in stage.curves if name.startswith("reward/")]
        reward = self._panel(Group(self._curve(stage, "reward"), self._sparklines(stage, terms)), title)
        priced = [name for name, curve in stage.curves.items() if name.startswith("price/") and any(curve)]
        prices = [f"{name.removeprefix('price/')}={stage.recent(name):.2f}" for name in priced]
        guards = [plain(f"guards' prices: {'  '.join(prices)}")] if prices else []
        if any(name.startswith(("masker/", "generator/")) for name in stage.curves):
            agents = ("masker", "generator")
            figures = [(label, f"{agent}/{name}") for name, label in _AGENT_FIGURES.items() for agent in agents]
            figures += [("words kept", "keep_share"), ("length", "length")]
            return [reward, self._panel(Group(self._sparklines(stage, figures, agents), *guards), "agents")]
        figures = [(_SHORT_LABELS.get(name, name.replace("_", " ")), name) for name in stage.figures(*_SHOWN_ELSEWHERE)]
        return [reward, self._panel(Group(self._sparklines(stage, figures), *guards), "agent")]

    def _sparklines(self, stage: _Stage, figures: list[tuple[str, str]], heads: Sequence[str] = ()) -> Text:
        """Two figures to a line, each with its label, its recent value and its curve."""
        half = max((self._width - 6) // 2, 22)
        cells = [Text(head, "bold") for head in heads]
        for label, name in figures:
            cells.append(Text())
            if name in stage.curves:
                cells[-1] = plain(label)
                cells[-1].truncate(12, overflow="ellipsis", pad=True)
                cells[-1].append(f"{stage.recent(name):>8.3g} ")
                cells[-1].append(chart(binned(stage.curves[name], half - 21))[0], "cyan")
        for cell in cells:
            cell.truncate(half, pad=True)
        return Text("\n").join(Text("  ").join(cells[start : start + 2]) for start in range(0, len(cells), 2))


def _losses(stage: _Stage) -> str:
    held_out = f" · held out {stage.recent('check/loss'):.3f}" if "check/loss" in stage.curves else ""
    return f"loss {stage.recent('loss'):.3f}{held_out}"


class NotebookDashboard(Dashboard):
    def __init__(self) -> None:
        super().__init__(Console(file=io.StringIO(), record=True, force_jupyter=False, width=100, height=60))
        self._finished_html = self._finished_text = ""
        self._output: Any = None
        self._drawn_at = -float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_stage()
        self._draw()

    def start(self, stage: str, total: int, done: int = 0) -> None:
        super().start(stage, total, done)
        self._draw()

    def advance(self, steps: int = 1) -> None:
        super().advance(steps)
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_FRAMES:
            self._draw()

    def warn(self, warnings: Sequence[str]) -> None:
        super().warn(warnings)
        self._draw()

    def note(self, text: str) -> None:
        super().note(text)
        self._draw()

    def _draw(self) -> None:
        """What the console has printed since the last frame stays for good, above the current view."""
        html, text = self._printed()
        self._finished_html, self._finished_text = self._finished_html + html, self._finished_text + text
        if self._stage is not None:
            self._console.print(self.render())
        html, text = self._printed()
        frame = {"text/html": _FRAME.format(self._finished_html + html), "text/plain": self._finished_text + text}
        if self._output is not None:
            self._output.update(frame, raw=True)
        elif frame["text/plain"]:
            self._output = import_module("IPython.display").display(frame, raw=True, display_id=True)
        self._drawn_at = time.monotonic()

    def _printed(self) -> tuple[str, str]:
        """As escaped HTML and as plain text. The console then forgets it."""
        html = self._console.export_html(clear=False, inline_styles=True, code_format="{code}")
        self._console.file = io.StringIO()
        return html, self._console.export_text()
