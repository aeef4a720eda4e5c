"""`dialogym show`: finished runs' reports, their paired differences, and their page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError
from dialogym.files import write_text
from dialogym.reports.finished import FinishedRun
from dialogym.reports.pages import MARK, render_run_page

_HEAD_BYTES = 1000


def write_page(runs: Sequence[FinishedRun], differences: Sequence[Mapping[str, Any]], out: str | None = None) -> Path:
    """To `out`; or else into the folder of a single run, or into the current folder for several."""
    path = Path(out).expanduser() if out else runs[0].path if len(runs) == 1 else Path()
    path = path / "report.html" if path.is_dir() else path
    try:
        if path.exists() and not _is_our_page(path):
            raise DialogymError(f"{path} was not written by show, and is never overwritten. Name another by --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, render_run_page(runs, differences))
    except OSError as error:
        raise DialogymError(f"Cannot write {path}: {error.strerror}. Name another file by --out.") from error
    return path


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or MARK.encode() in head
