"""Writing `results.json` and `report.html` from a comparison's records and ratings."""

from collections.abc import Mapping
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from dialogym.files import read_json, write_json, write_text
from dialogym.metrics.raters import sign_test
from dialogym.metrics.significance import Draws
from dialogym.reports.comparison.claims import check_claims
from dialogym.reports.comparison.figures import SEVERAL, Figures
from dialogym.reports.comparison.page import render_page
from dialogym.runs.ratings import Ratings
from dialogym.runs.records import ComparisonFolder, Record

_OPTIONAL = ("human_score", "perplexity", "bleu2", "bleu3", "embedding_average", "embedding_extrema", "relative")
_SIMILARITY_EDGES = (0.0, 0.2, 0.3, 0.4, 0.6, 1.0)
_FEWEST_IN_BIN = 5


def write_report(folder: ComparisonFolder, failed: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`failed` has the cause for each system that failed; by default, those of the last report."""
    queries, ratings, path = folder.queries(), Ratings(folder), folder.path / "results.json"
    records = [record for record in folder.records() if record.instruments]
    again = [r for repeat in folder.repeats() for r in repeat.records() if r.instruments == records[-1].instruments]
    figures = Figures(queries, records, ratings, again)
    rows = {record.name: _row(record, figures) for record in records}
    results = {
        "queries": len(queries),
        "corpus": read_json(folder.path / "corpus/corpus.json")["counts"],
        **records[-1].instruments,
        "relative_to": figures.relative_to,
        "systems": {name: row for name, row in rows.items() if name not in ("human", *SEVERAL)},
        "several_pairs": {name: row for name, row in rows.items() if name in SEVERAL},
        "human": rows["human"],
        "skeletons": {label: _with_intervals(row) for label, row in figures.skeletons.items()},
        "by_similarity": _by_similarity(figures),
        "ratings": _ratings(ratings, figures),
        "claims": check_claims(figures),
        "failed": read_json(path)["failed"] if failed is None else failed,
    }
    write_json(path, results)
    write_text(folder.path / "report.html", render_page(results, queries, records))
    return results


def _row(record: Record, figures: Figures) -> dict[str, Any]:
    costs = {name: getattr(record, name) for name in ("updates", "helper_updates", "seconds_a_reply")}
    runs, each = figures.runs[record.name], figures.by_seed[record.name]
    seeds: dict[str, Any] = {"seeds": len(runs) if record.has_seed else None}
    if len(runs) > 1:
        seeds["by_seed"] = {name: [own[name].value for own in each] for name in each[-1]}
        if warnings := [text for run in runs for text in run.findings.get("warnings", ())]:
            seeds["warnings"] = list(dict.fromkeys(warnings))
    return (
        {"pairs": None}
        | record.findings
        | dict.fromkeys(_OPTIONAL)
        | costs
        | seeds
        | _with_intervals(figures.of[record.name])
    )


def _with_intervals(figures: Mapping[str, Draws]) -> dict[str, Any]:
    known = {name: draws for name, draws in figures.items() if np.isfinite(draws.value)}
    intervals = {name: draws.interval for name, draws in known.items()}
    return {name: draws.value for name, draws in known.items()} | {"intervals": intervals}


def _by_similarity(figures: Figures) -> list[dict[str, Any]]:
    bins = np.digitize(figures.similarity, _SIMILARITY_EDGES[1:-1])
    return [
        {
            "similarity": [low, high],
            "queries": int((bins == number).sum()),
            "systems": {
                name: _with_intervals({measure: figures.within(name, measure, bins == number) for measure in measures})
                for name, measures in figures.per_query.items()
                if name not in SEVERAL
            },
        }
        for number, (low, high) in enumerate(pairwise(_SIMILARITY_EDGES))
        if (bins == number).sum() >= _FEWEST_IN_BIN
    ]


def _ratings(ratings: Ratings, figures: Figures) -> dict[str, Any] | None:
    scores = {name: values["human_score"] for name, values in figures.per_query.items() if "human_score" in values}
    if not scores:
        return None
    best_first = sorted(scores, key=lambda name: -np.nanmean(scores[name]))
    return {
        "raters": ratings.raters,
        "agreement": ratings.agreement(),
        "queries": {name: int(np.isfinite(values).sum()) for name, values in scores.items()},
        "sign_tests": [
            {"first": first, "second": second} | sign_test(scores[first], scores[second])
            for first, second in combinations(best_first, 2)
        ],
    }
