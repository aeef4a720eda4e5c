"""A run's folder: where each of its parts lies, its settings, and whether a command goes on with it."""

import errno
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.records import json_lines_records
from dialogym.corpus.sources import Source
from dialogym.errors import DialogymError
from dialogym.files import SCRATCH, damaged_file, new_folder, read_json, read_manifest, write_manifest, write_text
from dialogym.progress import Progress
from dialogym.settings import CommonSettings, Settings, read_config

FORMAT_VERSION = 1
STARTER = Path(__file__).parents[1] / "starter"
START = "start"
"""The part of a continued run that is a copy of the earlier run's `trained`."""
SPENT = "spent"
"""Marks the checkpoints of a stage that has ended."""
_LIBRARIES = ("dialogym", "torch", "gymnasium", "numpy", "tantivy", "sacrebleu", "chitchat-dataset")
_OWN_CAP = "max_new_tokens", 0
_FREE = ("device", "checkpoint_seconds", "wandb", "micro_batch", "micro_tokens", "checkpointing", "edits")
"""The settings that shape no weight, and so may change when a run is resumed."""


@dataclass(frozen=True)
class RunFolder:
    """Each part (`corpus`, `pretrained/masker`, ...) is a folder that is either whole or absent."""

    path: Path

    @classmethod
    def open(cls, path: str | Path | None) -> "RunFolder":
        """An existing run, or the starter weights if there is no `path`."""
        folder = cls(Path(path).expanduser() if path else STARTER)
        read_manifest(folder.path / "run.json", "run", FORMAT_VERSION)
        return folder

    @classmethod
    def create(cls, path: Path, settings: CommonSettings, more: Callable[[Path], object] | None = None) -> "RunFolder":
        """A new folder appears whole. An empty one is filled where it is, since it may be a mount point."""
        require_unused(path)
        identity = uuid.uuid4().hex
        try:
            with nullcontext(path) if path.is_dir() else new_folder(path, checked=False) as folder:
                (folder / "metrics.jsonl").touch(exist_ok=False)
                write_config(folder, settings)
                if more:
                    more(folder)
                write_manifest(folder / "run.json", "run", FORMAT_VERSION, identity=identity)
        except OSError as error:
            raise DialogymError(f"Cannot start a run in {path}: {error.strerror}. Choose another --out.") from error
        if read_manifest(path / "run.json", "run", FORMAT_VERSION).get("identity") != identity:
            raise DialogymError(f"Another process has just started a run in {path}. Choose another --out.")
        return cls(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out, and clears what a killed one left half written. The lock dies with its process."""
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise DialogymError(
                f"Another process is writing the run in {self.path}. Wait for it, or stop it."
            ) from None
        with lock:
            for scratch in list(self.path.rglob(f".*{SCRATCH}")):
                shutil.rmtree(scratch, ignore_errors=True)
            yield

    @property
    def has_work(self) -> bool:
        """Whether any training has got as far as a logged step or a checkpoint, or a ranking has any episodes."""
        log = self.path / "metrics.jsonl"
        has_steps = log.is_file() and re.search(rb'"step": [1-9]', log.read_bytes())
        return bool(has_steps) or any(map(self.has, ("checkpoints", "trained", "episodes")))

    def discard(self, keep_empty: bool) -> None:
        """Undo `create`. The folder itself stays if the user made it, since it may be a mount point or a link."""
        for entry in self.path.iterdir():
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()
        if not keep_empty:
            with suppress(OSError):
                self.path.rmdir()

    def set_aside_damage(self, note: Callable[[str], None]) -> bool:
        """Each damaged part moves to `damaged/`, to be made again. Says whether an input still awaits that."""
        if self.has("report.json") and not _is_report(self.path / "report.json"):
            note(f"{self.path / 'report.json'} is damaged, and is made again.")
            (self.path / "report.json").unlink()
        patterns = "corpus", "retrieval", "matches", "knowledge", START, "trained", "pretrained/*"
        parts = [part for pattern in patterns for part in self.path.glob(pattern)]
        damaged = {part: file for part in parts if (file := damaged_file(part))}
        for part, file in damaged.items():
            note(f"{file} is damaged. Its folder moves to {self.path / 'damaged'}, and is made again.")
            (self.path / "damaged").mkdir(exist_ok=True)
            part.rename(self.path / "damaged" / f"{part.name}-{uuid.uuid4().hex[:8]}")
        names = {path.name.rpartition("-")[0] for path in self.path.glob("damaged/*")} - {"trained"}
        return not all(self.has(name) or self.has(f"pretrained/{name}") for name in names)

    @property
    def is_starter(self) -> bool:
        return self.path == STARTER

    @property
    def command(self) -> str:
        """The one that made the run."""
        for mark, command in (("learn.json", "learn"), ("comparison.json", "compare"), ("rank.json", "rank")):
            if self.has(mark):
                return command
        stored = read_config(self.path / "config.toml")
        return "sb3" if "slots" in stored else "critic" if "preferences" in stored else "cascade"

    @property
    def how_to_resume(self) -> str:
        return f"To go on: dialogym {self.command} --resume --out {shlex.quote(str(self.path))}"

    def settings(self, schema: type[CommonSettings] = Settings) -> Any:
        """Those that `schema` has: the command that made the run may have had more."""
        stored = read_config(self.path / "config.toml")
        if "slots" in stored and "slots" not in schema.model_fields:  # that algorithm was Stable-Baselines3's
            stored = {name: value for name, value in stored.items() if name not in ("algorithm", "epochs")}
        return schema.resolve({name: stored[name] for name in schema.model_fields if name in stored})

    def has(self, part: str) -> bool:
        return (self.path / part).exists()

    def part(self, part: str) -> Path:
        if not self.has(part):
            raise DialogymError(f"The run in {self.path} has no {part}. It may be unfinished. {self.how_to_resume}")
        if part.startswith(("trained", "pretrained/", START)) and (file := damaged_file(self.path / part)):
            raise DialogymError(f"{file} is damaged. To mend it, repeat its command with --resume --out {self.path}")
        return self.path / part

    def store(self, part: str, save: Callable[[Path], object]) -> None:
        """Finish a stage: write its part, after which its checkpoints are of no use."""
        with new_folder(self.path / part) as partial:
            save(partial)
        if part == "trained" or part.startswith("pretrained/"):
            for mark in list(self.path.glob(f"checkpoints/*/{SPENT}")):
                shutil.rmtree(mark.parent, ignore_errors=True)
            with suppress(OSError):  # another stage may have some still
                (self.path / "checkpoints").rmdir()

    def store_corpus(self, corpus: Corpus) -> None:
        """In place of a damaged one, it must be the same."""
        manifest = self.path / "retrieval/neighbours.json"
        if manifest.is_file() and read_json(manifest)["digest"] != corpus.digest:
            raise DialogymError(
                f"The corpus has changed since the run in {self.path} read it, and the run has no whole copy. "
                "Put its files back as they were."
            )
        self.store("corpus", corpus.save)

    def drop_checkpoints(self) -> None:
        shutil.rmtree(self.path / "checkpoints", ignore_errors=True)

    def copy_from(self, source: "RunFolder", part: str, name: str = "") -> None:
        if file := damaged_file(source.path / part):
            raise DialogymError(f"{file} is damaged. Resuming that run mends it. {source.how_to_resume}")
        with new_folder(self.path / (name or part)) as partial:
            shutil.copytree(source.part(part), partial, dirs_exist_ok=True, copy_function=shutil.copyfile)

    def write_lines(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.path / name, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def read_lines(self, name: str) -> list[dict[str, Any]]:
        """The rows of `samples.jsonl` or `metrics.jsonl`."""
        return [row for _, row in json_lines_records(Source(self.part(name)))]


def _is_report(file: Path) -> bool:
    with suppress(DialogymError, TypeError, KeyError):
        return all("reward" in read_json(file)[moment] for moment in ("before", "after"))
    return False


def write_config(path: Path, settings: CommonSettings) -> None:
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    write_text(path / "config.toml", tomli_w.dumps(settings.model_dump() | {"versions": versions}))


def require_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        resume = ", or go on with that run by --resume" if (path / "run.json").exists() else ""
        raise DialogymError(f"{path} already exists, and is never overwritten. Choose another --out{resume}.")


def file_stem(name: str) -> str:
    """Safe on any file system, and different for different names."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower())[:60]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def fresh_path(command: str) -> Path:
    """An unused name under `runs/`."""
    stem = f"runs/{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    return next(path for n in count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())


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
    for name in sorted(chosen.keys() - _FREE):
        is_runs_own = (name.endswith("precision") and chosen[name] == "auto") or (name, chosen[name]) == _OWN_CAP
        if not is_runs_own and getattr(settings, name) != getattr(stored, name):
            flag = "--continue-from" if folder.has("trained") else "--config"
            source = shlex.quote(str(folder.path if folder.has("trained") else folder.path / "config.toml"))
            raise DialogymError(
                f"The run in {folder.path} started with {name} = {getattr(stored, name)}, and cannot be resumed "
                f"with {getattr(settings, name)}. Leave that option out, or start a new run with {flag} {source}."
            )
    return stored.model_copy(update={name: getattr(settings, name) for name in chosen if name in _FREE})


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
