"""Reading text files with errors that name the line, and writing files whole or not at all."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError

SCRATCH = ".unfinished"
"""Ends the name of a folder that is being written."""
_CHECKSUMS = "checksums.json"


def read_text(path: str | Path) -> str:
    try:
        text = Path(path).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise DialogymError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DialogymError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise DialogymError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # in someone else's folder, it may be a link
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_manifest(path: Path, kind: str, version: int, **content: Any) -> None:
    write_json(path, {"format": f"dialogym-{kind}", "version": version, **content})


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise DialogymError(f"{path} is damaged: {error}") from error


def format_of(path: Path) -> str | None:
    """The format that a manifest names; None if there is no such file."""
    if not path.is_file():
        return None
    manifest = read_json(path)
    return str(manifest.get("format", "unknown")) if isinstance(manifest, dict) else "unknown"


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The JSON file that says what a folder holds, if it is of this kind and no newer than `version`."""
    if not path.parent.is_dir():
        raise DialogymError(f"There is no folder {path.parent}. Give the folder of a Dialogym {kind}.")
    found = format_of(path)
    if found != f"dialogym-{kind}":
        reason = f"its format is {found}" if found else f"it has no {path.name}"
        raise DialogymError(f"{path.parent} is not a Dialogym {kind} folder: {reason}.")
    manifest = read_json(path)
    if manifest.get("version") not in range(1, version + 1):
        raise DialogymError(
            f"{path.parent} has format version {manifest.get('version')}, and this release reads up to "
            f"{version}. Upgrade Dialogym."
        )
    return manifest


@contextmanager
def new_folder(path: Path, checked: bool = True) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is complete. If `checked`, it lists its checksums."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(SCRATCH, f".{path.name}.", dir=path.parent))
    try:
        partial = scratch / path.name
        partial.mkdir()
        yield partial
        files = sorted(file for file in partial.rglob("*") if file.is_file() and file != partial / _CHECKSUMS)
        for file in files:
            with suppress(OSError):  # some file systems have no modes
                file.chmod(partial.stat().st_mode & 0o666)  # as the umask says: safetensors writes with 0600
            _sync(file)
        if checked:
            write_json(partial / _CHECKSUMS, {file.relative_to(partial).as_posix(): _checksum(file) for file in files})
        try:
            os.rename(partial, path)
        except OSError:
            if not path.is_dir():  # otherwise another process has made the same folder meanwhile
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def damaged_file(folder: Path, must_be_listed: bool = False) -> Path | None:
    """A file of a `new_folder` that has changed or gone since it was written."""
    listing = folder / _CHECKSUMS
    if not listing.exists():
        return listing if must_be_listed else None
    try:
        checksums = dict(json.loads(listing.read_bytes()))
    except (TypeError, ValueError):
        return listing
    files = ((folder / name, checksum) for name, checksum in checksums.items())
    return next((file for file, checksum in files if not file.is_file() or _checksum(file) != checksum), None)


def digest(*files: Path) -> str:
    """Short, and equal for files of equal content."""
    return "-".join(f"{_checksum(file):08x}" for file in files)


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _sync(file: Path) -> None:
    """Without this, a power cut can leave a renamed file empty."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
