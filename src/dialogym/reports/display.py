"""Progress as plain lines on standard error, and the choice between that and the dashboard."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dialogym.progress import Progress
from dialogym.reports.dashboard import Dashboard, NotebookDashboard
from dialogym.reports.summary import MISHAPS, Stage, clock, speaker_of
from dialogym.reports.terminal import console, one_line

_SECONDS_BETWEEN_LINES = 10


class PlainLines(Progress):
    def __init__(self) -> None:
        self._stage: Stage | None = None
        self._printed = 0.0
        self._example: Mapping[str, Any] = {}

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._stage, self._printed = Stage(stage, total, done, done), time.monotonic()
        self.note(f"{stage} ...")

    def advance(self, steps: int = 1) -> None:
        stage = self._stage
        assert stage is not None
        stage.done += steps
        finished = stage.is_finished
        first_result = stage.done == 1 and "reward" in stage.curves
        if finished or first_result or time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            timing = f"done in {clock(stage.elapsed)}" if finished else f"{clock(stage.left)} left"
            names = [name for name, curve in stage.curves.items() if name not in MISHAPS or any(curve)]
            figures = "".join(f"  {name} {stage.recent(name):.3g}" for name in names)
            self.note(f"{stage.name}: {stage.count}, {timing}{figures}")
            self._print_example()

    def _print_example(self) -> None:
        example, self._example = self._example, {}
        if example.get("conversation"):
            for message in example["conversation"]:
                self.note(f"  {speaker_of(message)}: {message['content']}")
        elif example:
            self.note("  " + " | ".join(example[name] for name in ("query", "skeleton", "response") if name in example))

    def finish(self) -> None:
        assert self._stage is not None
        self._stage.total = self._stage.done
        self.advance(0)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        assert self._stage is not None
        self._stage.record(
            {name: value for name, value in figures.items() if not name.startswith(("check/", "episodes"))}
        )

    def show(self, examples: Sequence[Mapping[str, Any]]) -> None:
        self._example = examples[0]

    def warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            self.note(f"Warning: {warning}")

    def note(self, text: str) -> None:
        print(one_line(text), file=sys.stderr, flush=True)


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
