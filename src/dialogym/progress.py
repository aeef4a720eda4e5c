"""How long work reports on itself. This base class shows nothing; `dialogym.reports` has the displays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Resumable(Protocol):
    def capture(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Progress:
    def start(self, stage: str, total: int, done: int = 0) -> None:
        """Begin a stage of `total` steps, or 0 if that is unknown. A resumed one has some `done` already."""

    def advance(self, steps: int = 1) -> None:
        """Count finished steps of the current stage."""

    def expect(self, total: int) -> None:
        """Correct the current stage's total."""

    def finish(self) -> None:
        """End a stage whose total was unknown."""

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        """Record the figures of one step of the current stage."""

    def show(self, examples: Sequence[Mapping[str, Any]]) -> None:
        """Offer fresh episodes, each with `query` and `response`, and for several turns `conversation`."""

    def warn(self, warnings: Sequence[str]) -> None:
        """Replace the signs of reward hacking or collapse that stand now."""

    def note(self, text: str) -> None:
        """Say one thing that the user should know."""

    @contextmanager
    def single(self, stage: str) -> Iterator[None]:
        """Run a stage of one step."""
        self.start(stage, 1)
        yield
        self.advance()

    def track(self, stage: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Run a stage with one step for each item."""
        self.start(stage, total)
        for item in items:
            yield item
            self.advance()
        if not total:
            self.finish()

    def steps(self, stage: str, total: int, state: Resumable) -> Iterator[int]:
        """Run a training stage, with steps numbered from 1. In a run, `state` is checkpointed between them."""
        return self.track(stage, range(1, total + 1), total)


SILENT = Progress()
