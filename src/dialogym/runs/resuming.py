"""Deciding whether a command goes on with a stopped run, and saying how to when it is stopped."""

import errno
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dialogym.errors import DialogymError
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder
from dialogym.settings import CommonSettings

_FREE = ("device", "checkpoint_seconds", "wandb")


def is_resumed(path: Path, resume: bool, has_out: bool, has_options: bool, progress: Progress) -> bool:
    """A run that was stopped before it had a folder starts again, if the command still says what to run."""
    if resume and not has_out:
        raise DialogymError("--resume needs the stopped run's folder as --out.")
    if not resume or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
        return resume
    if not has_options:
        raise DialogymError(
            f"There is no run in {path} to resume. If it was stopped before it had stored anything, "
            "repeat its whole command."
        )
    progress.note(f"There is nothing to resume in {path}, so it starts now.")
    return False


def resumed_settings(folder: RunFolder, chosen: Mapping[str, Any], schema: type[CommonSettings]) -> Any:
    """A stopped run goes on with the settings that it started with; only those that shape no result may change."""
    stored = folder.settings(schema)
    settings = schema.resolve(stored.model_dump(), chosen)
    for name in chosen:
        if name not in _FREE and getattr(settings, name) != getattr(stored, name):
            flag = "--continue-from" if folder.has("trained") else "--config"
            source = shlex.quote(str(folder.path if folder.has("trained") else folder.path / "config.toml"))
            raise DialogymError(
                f"The run in {folder.path} started with {name} = {getattr(stored, name)}, and cannot be resumed "
                f"with {getattr(settings, name)}. Leave that option out, or start a new run with {flag} {source}."
            )
    return settings


@contextmanager
def keeping_work(command: str, path: Path) -> Iterator[None]:
    advice = f"What was stored so far is kept. To go on: dialogym {command} --resume --out {shlex.quote(str(path))}"
    try:
        yield
    except KeyboardInterrupt as stop:
        stop.add_note(advice)
        raise
    except (OSError, SafetensorError) as error:
        if not is_out_of_space(error):
            raise
        raise DialogymError(f"The disk is full, or cannot be written ({error}). Make room. {advice}") from error


def is_out_of_space(error: BaseException) -> bool:
    """By the text, since safetensors gives no error number. NumPy says only how much it has "written"."""
    signs = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), " written"]
    return isinstance(error, OSError | SafetensorError) and any(sign in str(error) for sign in signs)
