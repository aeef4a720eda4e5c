"""Where a run's figures go besides `metrics.jsonl`: TensorBoard, Weights & Biases, or a user's callback."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from dialogym.errors import DialogymError, import_extra
from dialogym.files import read_json
from dialogym.plugins import describe_failure
from dialogym.runs.folder import RunFolder
from dialogym.settings import CommonSettings

Tracker = Callable[[dict[str, Any]], object]
"""It is given each line of `metrics.jsonl`: `stage`, `step`, `seconds` and the figures. None is no value."""
Note = Callable[[str], None]


def summary_writer() -> Any:
    return import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter


def check_trackers(settings: CommonSettings) -> None:
    if settings.tensorboard:
        summary_writer()
    if settings.wandb:
        import_extra("wandb", "wandb")


def open_trackers(
    folder: RunFolder, settings: CommonSettings, callback: Tracker | None, note: Note, held: ExitStack
) -> list[Tracker]:
    """They close with `held`."""
    trackers = [_tensorboard(folder, held)] if settings.tensorboard else []
    trackers += [_wandb(folder, settings, note, held)] if settings.wandb else []
    return trackers + ([_forgiving(callback, note)] if callback else [])


def _figures(row: Mapping[str, Any]) -> dict[str, float]:
    """Every pretraining stage has a loss, and counts its steps from 1, so each gets a curve of its own."""
    return {
        f"{name}/{row['stage']}" if name in ("loss", "check/loss") else name: value
        for name, value in row.items()
        if name not in ("stage", "step", "seconds") and value is not None
    }


def _tensorboard(folder: RunFolder, held: ExitStack) -> Tracker:
    board = held.enter_context(summary_writer()(folder.path / "tensorboard"))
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
