"""A run's progress on its way to the display: figures go to `metrics.jsonl` and the trackers, state to checkpoints."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from dialogym import processes
from dialogym.errors import DialogymError, import_extra
from dialogym.files import read_json, write_text
from dialogym.plugins import describe_failure
from dialogym.progress import Progress, Resumable
from dialogym.runs.checkpoints import Checkpoints
from dialogym.runs.folder import RunFolder
from dialogym.settings import CommonSettings

Tracker = Callable[[dict[str, Any]], object]
"""It is given each line of `metrics.jsonl`: `stage`, `step`, `seconds` and the figures. None is no value."""
Note = Callable[[str], None]


def _summary_writer() -> Any:
    return import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter


def check_trackers(settings: CommonSettings) -> None:
    if settings.tensorboard:
        _summary_writer()
    if settings.wandb:
        import_extra("wandb", "wandb")


def _figures(row: Mapping[str, Any]) -> dict[str, float]:
    """Every pretraining stage has a loss, and counts its steps from 1, so each gets a curve of its own."""
    return {
        f"{name}/{row['stage']}" if name in ("loss", "check/loss") else name: value
        for name, value in row.items()
        if name not in ("stage", "step", "seconds") and value is not None
    }


def _tensorboard(folder: RunFolder, held: ExitStack) -> Tracker:
    board = held.enter_context(_summary_writer()(folder.path / "tensorboard"))
    return lambda row: [board.add_scalar(name, value, row["step"]) for name, value in _figures(row).items()]


def _wandb(folder: RunFolder, settings: CommonSettings, note: Note, held: ExitStack) -> Tracker:
    """A resumed run goes on in the same run of Weights & Biases. Its environment variables have the last word."""
    wandb = import_extra("wandb", "wandb")
    identity = read_json(folder.path / "run.json").get("identity")
    defaults = {"project": "dialogym", "name": folder.path.resolve().name, "dir": str(folder.path)}
    try:
        run = wandb.init(
            **{name: os.environ.get(f"WANDB_{name.upper()}", value) for name, value in defaults.items()},
            id=os.environ.get("WANDB_RUN_ID", identity),
            resume="allow",
            reinit="create_new",  # the caller may have a run of its own
            job_type=folder.command,
            config=settings.model_dump(),
            settings=wandb.Settings(console="off", silent=True),
        )
    except wandb.Error as error:
        raise DialogymError(
            f"Weights & Biases did not start: {str(error).rstrip('.')}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from error

    def finish(failure: type | None, *_: object) -> None:
        if not failure and folder.has("report.json"):
            report = read_json(folder.path / "report.json")
            run.summary.update(
                {key: report[key] for key in ("verdict", "warnings", "before", "after") if key in report}
            )
        run.finish(exit_code=int(failure is not None))

    held.push(finish)
    run.define_metric("*", step_metric="step")
    note(f"Weights & Biases has the figures at {os.path.dirname(run.dir) if run.offline else run.url}")
    return lambda row: run.log(_figures(row) | {"step": row["step"]})


def _forgiving(callback: Tracker, note: Note) -> Tracker:
    """A tracker that is down must not cost the training."""
    has_failed = False

    def call(row: dict[str, Any]) -> None:
        nonlocal has_failed
        try:
            callback(dict(row))
        except (Exception, SystemExit) as error:
            if not has_failed:
                note(f"The callback raised {describe_failure(error)}. The run goes on, and reports this only once.")
            has_failed = True

    return call


class RunLog(Progress):
    """Passes everything on to `display`. Of several processes, only the first writes."""

    def __init__(
        self, folder: RunFolder, display: Progress, settings: CommonSettings, callback: Tracker | None = None
    ) -> None:
        self._folder, self._display, self._seconds = folder.path, display, settings.checkpoint_seconds
        self._path, self._writes = folder.path / "metrics.jsonl", processes.rank() == 0
        self._stage, self._done, self._started, self._held = "", 0, 0.0, ExitStack()
        self._trackers: list[Tracker] = []
        if self._writes:
            self._trackers += [_tensorboard(folder, self._held)] if settings.tensorboard else []
            self._trackers += [_wandb(folder, settings, self.note, self._held)] if settings.wandb else []
            self._trackers += [_forgiving(callback, self.note)] if callback else []

    @contextmanager
    def running(self) -> Iterator[Self]:
        """The trackers close as this ends."""
        with self._held:
            yield self

    def start(self, stage: str, total: int, done: int = 0) -> None:
        self._stage, self._done, self._started = stage, done, time.monotonic()
        if self._writes:  # a resumed run does the steps after its checkpoint again
            rows = [row for row in self._rows() if row["stage"] != stage or (done and row["step"] <= done)]
            self._started -= max((row["seconds"] for row in rows if row["stage"] == stage), default=0)
            self._rewrite(rows)
        self._display.start(stage, total, done)

    def steps(self, stage: str, total: int, state: Resumable) -> Iterator[int]:
        checkpoints = Checkpoints(self._folder, stage, self.note)
        self.start(stage, total, done := checkpoints.resume(state))
        for step in range(done + 1, total + 1):
            yield step
            checkpoints.save(step, state, self._seconds)
            self.advance()
        checkpoints.mark_finished()

    def _restate_checks(self, before: Mapping[str, float]) -> None:
        """If the reward was changed while the run was stopped, its earlier checks do not compare with later ones."""
        rows, now = list(self._rows()), before.get("check/reward", math.nan)
        first = next((row for row in rows if (row["stage"], row["step"]) == (self._stage, 0)), {})
        if first.get("check/reward") is None or math.isclose(first["check/reward"], now, rel_tol=1e-4, abs_tol=1e-6):
            return
        self.note(
            f"Before training, the reward was {first['check/reward']:.3g}, and measured again it is {now:.3g}. "
            "The checks and the report use it as it is now. The log's earlier steps are by the earlier reward."
        )
        for row in (row for row in rows if row["stage"] == self._stage):
            for name in [name for name in row if name.startswith("check/")]:
                del row[name]
        first |= _stored(before)
        self._rewrite(rows)

    def _rewrite(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self._path, "".join(f"{json.dumps(row)}\n" for row in rows))

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        if step == 0 and self._done:
            return self._restate_checks(figures) if self._writes else None
        seconds = round(time.monotonic() - self._started, 2)
        row = {"stage": self._stage, "step": step, "seconds": seconds, **_stored(figures)}
        if self._writes:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        for tracker in self._trackers:
            tracker(row)
        self._display.log(step, figures)

    def advance(self, steps: int = 1) -> None:
        self._display.advance(steps)

    def expect(self, total: int) -> None:
        self._display.expect(total)

    def finish(self) -> None:
        self._display.finish()

    def show(self, examples: Sequence[Mapping[str, str]]) -> None:
        self._display.show(examples)

    def warn(self, warnings: Sequence[str]) -> None:
        self._display.warn(warnings)

    def note(self, text: str) -> None:
        self._display.note(text)

    def _rows(self) -> Iterator[dict[str, Any]]:
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # one that a crash or a full disk cut off
                yield json.loads(line)


def _stored(figures: Mapping[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}
