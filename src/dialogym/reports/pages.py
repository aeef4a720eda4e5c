"""`report.html` of one run or of several, and the report that shows it in a notebook. Every text is escaped."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from dialogym.arguments import without_arguments
from dialogym.reports import summary
from dialogym.reports.finished import FinishedRun, Sample, Turn, by_query, logged_steps, other_reward
from dialogym.reports.plots import png, training_curves
from dialogym.reports.terminal import one_line


def render(template: str, **values: Any) -> str:
    """`template` is a path within this folder."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_without_controls, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["without_arguments"] = without_arguments
    environment.filters["sha256"] = lambda text: hashlib.sha256(text.encode()).digest()
    return environment.get_template(template).render(values)


def _without_controls(value: Any) -> Any:
    """What a template itself wrote is markup already. In any other text, only the line breaks stay."""
    return value if hasattr(value, "__html__") else "\n".join(map(one_line, str(value).split("\n")))


MARK = '<meta name="generator" content="dialogym show">'
"""Tells a page that may be written again from any other `report.html`."""


class Answer(NamedTuple):
    """One cell of the table of replies."""

    reply: str
    conversation: list[Turn]
    """What followed the query, where there were several turns."""
    reward: float | None


class Query(NamedTuple):
    place: int
    sample: Sample
    cells: list[list[Answer]]
    """For each column, its answers. There are several where one of several runs asked a query several times."""
    gain: float | None


def render_run_page(runs: Sequence[FinishedRun], differences: Sequence[Mapping[str, Any]]) -> str:
    queries = _before_and_after(runs[0]) if len(runs) == 1 else _side_by_side(runs)
    return render(
        "templates/run.html",
        mark=MARK,
        summary=summary,
        runs=runs,
        differences=differences,
        curves=curves_picture([run.path for run in runs]),
        queries=sorted(queries, key=lambda query: (query.gain is None, -(query.gain or 0))),
        has_gains=any(query.gain is not None for query in queries),
    )


def render_fragment(report: Mapping[str, Any]) -> str:
    """For a notebook's cell: the verdict, the table, and the curves if the report is of a run."""
    curves = curves_picture([Path(report["run"])]) if "run" in report else None
    return render("templates/cell.html", summary=summary, report=report, curves=curves)


def curves_picture(folders: Sequence[Path]) -> bytes | None:
    figure = training_curves({str(folder): list(logged_steps(folder)) for folder in folders})
    return png(figure) if figure else None


def _before_and_after(run: FinishedRun) -> list[Query]:
    rows = ((sample, [[_answer(sample, "before")], [_answer(sample, "after")]]) for sample in run.samples)
    return [Query(place, sample, cells, sample.gain) for place, (sample, cells) in enumerate(rows)]


def _side_by_side(runs: Sequence[FinishedRun]) -> list[Query]:
    """The queries that all the runs share. A gain is the last run's reward less the first's."""
    found, comparable = [*map(by_query, runs)], not other_reward(runs[0], runs[-1])
    queries = []
    for place, (query, samples) in enumerate(found[0].items()):
        if all(query in own for own in found):
            cells = [[_answer(sample, "after") for sample in own[query]] for own in found]
            queries.append(Query(place, samples[0], cells, _gain(cells) if comparable else None))
    return queries


def _answer(sample: Sample, moment: str) -> Answer:
    return Answer(getattr(sample, moment), sample.turns(moment), getattr(sample, f"reward_{moment}"))


def _gain(cells: Sequence[Sequence[Answer]]) -> float | None:
    first, last = ([answer.reward for answer in cell if answer.reward is not None] for cell in (cells[0], cells[-1]))
    return fmean(last) - fmean(first) if first and last else None


class Report(dict[str, Any]):
    """A dict with the content of `report.json`. A notebook shows it as its verdict, a table and the run's curves."""

    def _repr_html_(self) -> str:
        from dialogym.reports.pages import render_fragment  # matplotlib is slow to import

        return render_fragment(self)
