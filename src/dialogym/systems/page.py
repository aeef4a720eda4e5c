"""A comparison's `report.html`: one file with no script, which opens with the claims and has the papers' figures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dialogym.files import read_json, write_json, write_text
from dialogym.reports.pages import render
from dialogym.reports.plots import png, word_curves
from dialogym.reports.terminal import one_line
from dialogym.systems.figures import results_of
from dialogym.systems.records import ComparisonFolder, SystemRecord
from dialogym.systems.tables import Results, claim_text, coverage, kinships, remarks, tables

_EXAMPLES = 12
_COLOURS = [colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]
_GREEN, _RED, _GREY = "#1a7f37", "#cf222e", "#57606a"
_OUTCOMES = {"held": ("Holds", _GREEN), "did not hold": ("Does not hold", _RED), "unclear": ("Unclear", _GREY)}


class Plot(NamedTuple):
    title: str
    png: bytes
    caption: str


class ClaimGroup(NamedTuple):
    outcome: str
    colour: str
    claims: list[Mapping[str, Any]]

    @property
    def texts(self) -> list[str]:
        return [*map(claim_text, self.claims)]


def write_report(folder: ComparisonFolder, failed: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Write `results.json` and the page. `failed` has the cause for each system that failed; by default, as before."""
    records, path = [record for record in folder.records() if record.instruments], folder.path / "results.json"
    results = results_of(folder, records) | {"failed": read_json(path)["failed"] if failed is None else failed}
    write_json(path, results)
    examples = [
        {**query, "replies": {record.name: record.replies[row] for record in records}}
        for row, query in enumerate(folder.queries()[:_EXAMPLES])
    ]
    plots = [*_similarity_plots(results), *_attention_plots(records)]
    parts: dict[str, Any] = {"tables": tables(results), "plots": plots, "remarks": remarks(results)}
    parts |= {"findings": grouped_claims(results), "opening": _opening_plot(results), "kinships": kinships(results)}
    page = render("templates/comparison.html", results=results, examples=examples, **parts)
    write_text(folder.path / "report.html", page)
    return results


def grouped_claims(results: Results) -> list[ClaimGroup]:
    """The claims by their outcome. Those that await people's ratings stand apart, by what the judges say."""
    disputed = [claim for claim in results["claims"] if _is_disputed(claim)]
    agreed = [claim for claim in results["claims"] if not _is_disputed(claim)]
    judges = "every judge" if len(results["judges"]) > 1 else "the critic"
    found = [
        ClaimGroup(outcome + note, colour, [claim for claim in agreed if claim.get(key) == verdict])
        for key, note in (("verdict", ""), ("by_critic", f" by {judges}; untested by people"))
        for verdict, (outcome, colour) in _OUTCOMES.items()
    ]
    found.append(ClaimGroup("The judges differ; untested by people", _GREY, disputed))
    return [group for group in found if group.claims]


def _is_disputed(claim: Mapping[str, Any]) -> bool:
    return any(other["verdict"] != claim["by_critic"] for other in claim.get("other_judges", {}).values())


def _opening_plot(results: Results) -> Plot:
    """The evidence for the claims, or the systems' standing if there is no claim to test."""
    if results["claims"]:
        caption = (
            "Each line is a paired difference with its 95% interval, on a scale of its own. A claim holds if all its "
            "lines lie to the right of zero, and does not if one lies to the left. " + coverage(results)
        )
        if len(results["judges"]) > 1:
            main = results["judges"]["critic"]["name"]
            caption += f" The judge here is {main}, and the table of claims has the rest."
        return Plot("The evidence for each claim", png(_evidence(grouped_claims(results))), caption)
    caption = "The critic's probability that the response is the real one, with its 95% interval."
    return Plot("The systems' standing", png(_standing(results["systems"] | {"human": results["human"]})), caption)


def _evidence(found: Sequence[ClaimGroup]) -> Figure:
    claims = [(claim, group.colour) for group in found for claim in group.claims]
    figure = Figure(figsize=(8.5, 0.3 + 0.23 * sum(1 + len(claim["evidence"]) for claim, _ in claims)))
    axes, row = figure.add_axes((0.44, 0, 0.32, 1)), 0
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": 9}
    for claim, colour in claims:
        axes.text(-1.36, row, claim["claim"], color=colour, weight="bold", **beside)
        for label, lead in claim["evidence"].items():
            row, (low, high) = row + 1, lead["interval"]
            own, scale = _GREEN if low > 0 else _RED if high < 0 else _GREY, max(abs(low), abs(high)) or 1
            axes.plot([low / scale, high / scale], [row, row], color=own, lw=2)
            axes.plot(lead["difference"] / scale, row, "o", color=own, ms=5)
            axes.text(-1.3, row, label, **beside)
            axes.text(1.04, row, f"{lead['difference']:+.3f} ± {(high - low) / 2:.3f}", **beside)
        row += 1
    axes.vlines(0, 0.5, row - 0.5, color="black", lw=0.8)
    axes.text(0.5, row, "0", ha="center", **beside)
    axes.set(xlim=(-1.05, 1.05), ylim=(row + 0.6, -0.6))
    axes.set_axis_off()
    return figure


def _standing(systems: Mapping[str, Mapping[str, Any]]) -> Figure:
    figure = Figure(figsize=(8.5, 0.7 + 0.28 * len(systems)), layout="constrained")
    axes, names = figure.subplots(), sorted(systems, key=lambda name: systems[name]["critic"])
    for row, name in enumerate(names):
        axes.plot(systems[name]["intervals"]["critic"], [row, row], color="C0", lw=2)
        axes.plot(systems[name]["critic"], row, "o", color="C0", ms=5)
    axes.set_yticks(range(len(names)), [one_line(name)[:40] for name in names], parse_math=False)
    axes.set(xlabel="critic's score", ylim=(-0.6, len(names) - 0.4))
    axes.grid(alpha=0.3, axis="x")
    return figure


def _similarity_plots(results: Results) -> Iterator[Plot]:
    names, bins = list(results["systems"]), results["by_similarity"]
    if not (names and bins):
        return
    similarity = "Similarity is the Jaccard index of the query and the retrieved query. Bars are 95% intervals."
    if results["ratings"]:
        picture = _against_similarity(bins, names, "human_score", "human score")
        yield Plot("Figure 3. People's ratings against query similarity", picture, similarity)
    picture = _against_similarity(bins, names, "critic", "critic's score")
    yield Plot("Figure 3. The critic's score against query similarity", picture, similarity)
    picture = _against_similarity(bins, names, "edit_distance", "edit distance, in words", ("ir", "ir-rerank"))
    caption = "A system that reads no retrieved response, such as seq2seq, shows the distance that chance gives."
    yield Plot("Figure 4. Change from the retrieved response against query similarity", picture, caption)


def _against_similarity(
    bins: list[dict[str, Any]], names: list[str], measure: str, label: str, left_out: tuple[str, ...] = ()
) -> bytes:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes, labels = figure.subplots(), []
    lines: list[Any] = []
    for number, name in enumerate([*names, "human"]):
        rows = [(place, part["systems"][name]) for place, part in enumerate(bins) if measure in part["systems"][name]]
        if name in left_out or not rows:
            continue
        places = np.array([place for place, _ in rows]) + 0.3 * (number / len(names) - 0.5)
        means = np.array([row[measure] for _, row in rows])
        margins = abs(np.array([row["intervals"][measure] for _, row in rows]).T - means)
        colour, style = ("black", ":") if name == "human" else (_COLOURS[number % len(_COLOURS)], "-")
        lines.append(axes.errorbar(places, means, margins, color=colour, ls=style, marker="o", ms=4, elinewidth=0.6))
        labels.append(f" {one_line(name)[:40]}")  # the space keeps a label that starts with an underscore
    ticks = ["{:.1f}–{:.1f}\n{} queries".format(*part["similarity"], part["queries"]) for part in bins]
    axes.set_xticks(range(len(bins)), ticks)
    axes.set(xlabel="query similarity", ylabel=label)
    axes.grid(alpha=0.3, axis="y")
    for text in figure.legend(lines, labels, loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return png(figure)


def _attention_plots(records: Sequence[SystemRecord]) -> Iterator[Plot]:
    named = {record.name: record for record in records}
    said = {"Human": "human", "Without the response weight": "rgrw-no-rw", "With it": "rgrw"}
    for row, attentions in enumerate(named["rgrw"].findings["attentions"] if "rgrw" in named else ()):
        caption = " ".join(f"{label}: “{named[name].responses[row]}”" for label, name in said.items() if name in named)
        curves = word_curves(attentions["words"], {key: values for key, values in attentions.items() if key != "words"})
        yield Plot(f"RGRW, Table 6. Attention on query {row + 1}", png(curves), caption)
