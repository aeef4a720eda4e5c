"""`report.html` of one run or of several, and the report that shows itself in a notebook. Every text is escaped."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from dialogym.errors import DialogymError
from dialogym.files import write_text
from dialogym.plugins import without_arguments
from dialogym.reports import summary
from dialogym.reports.finished import FinishedRun, Sample, logged_steps, other_reward
from dialogym.reports.terminal import one_line

_MARK = '<meta name="generator" content="dialogym show">'
"""Tells a page that may be written again from any other `report.html`."""
_HEAD_BYTES = 1000


class Report(dict[str, Any]):
    """A dict with the content of `report.json`. A notebook shows it as its verdict, its tables and its plots."""

    def _repr_html_(self) -> str:
        return _render_reports("templates/cell.html", [self])


def write_page(runs: Sequence[FinishedRun], differences: Sequence[Mapping[str, Any]], out: str | None = None) -> Path:
    """To `out`; or else into the folder of a single run, or into the current folder for several."""
    path = Path(out).expanduser() if out else runs[0].path if len(runs) == 1 else Path()
    path = path / "report.html" if path.is_dir() else path
    try:
        if path.exists() and not _is_our_page(path):
            raise DialogymError(f"{path} was not written by show, and is never overwritten. Name another by --out.")
        queries = sorted(_queries(runs), key=lambda query: (query.gain is None, -(query.gain or 0)))
        shown = {"mark": _MARK, "runs": runs, "differences": differences, "queries": queries}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, _render_reports("templates/run.html", [run.report for run in runs], **shown))
    except OSError as error:
        raise DialogymError(f"Cannot write {path}: {error.strerror}. Name another file by --out.") from error
    return path


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or _MARK.encode() in head


class _Query(NamedTuple):
    place: int
    sample: Sample
    columns: list[tuple[list[Sample], str]]
    """Each has samples, and the moment to show of them. There are several where a run asked a query several times."""
    gain: float | None


def _queries(runs: Sequence[FinishedRun]) -> Iterator[_Query]:
    """One run's, before and after; or those that several share, where a gain is the last's reward less the first's."""
    first, *others = runs
    if not others:
        for place, sample in enumerate(first.samples):
            yield _Query(place, sample, [([sample], "before"), ([sample], "after")], sample.gain)
        return
    is_comparable = not other_reward(first, others[-1])
    for place, (query, samples) in enumerate(first.by_query.items()):
        if all(query in run.by_query for run in others):
            ends = samples, others[-1].by_query[query]
            early, late = ([each.reward_after for each in end if each.reward_after is not None] for end in ends)
            gain = fmean(late) - fmean(early) if is_comparable and early and late else None
            yield _Query(place, samples[0], [(run.by_query[query], "after") for run in runs], gain)


def _render_reports(template: str, reports: Sequence[Mapping[str, Any]], **values: Any) -> str:
    from dialogym.reports import plots  # matplotlib is slow to import

    logs = {report["run"]: [*logged_steps(Path(report["run"]))] for report in reports if "run" in report}
    curves = plots.training_curves(logs)
    return render(template, plots=plots, reports=reports, curves=curves and plots.png(curves), **values)


def render(template: str, **values: Any) -> str:
    """`template` is a path within this folder."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_without_controls, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["without_arguments"] = without_arguments
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    return environment.get_template(template).render(values, summary=summary)


def _without_controls(value: Any) -> Any:
    """What a template itself wrote is markup already. In any other text, only the line breaks stay."""
    return value if hasattr(value, "__html__") else "\n".join(map(one_line, str(value).split("\n")))
