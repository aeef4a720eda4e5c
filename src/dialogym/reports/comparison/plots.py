"""The papers' figures, as PNG pictures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from dialogym.reports.plots import png, word_curves
from dialogym.reports.terminal import one_line
from dialogym.runs.records import Record

_COLOURS = [colormaps["tab20"](number) for number in (*range(0, 20, 2), *range(1, 20, 2))]


class Plot(NamedTuple):
    title: str
    png: bytes
    caption: str


def plots(results: Mapping[str, Any], records: Sequence[Record]) -> Iterator[Plot]:
    yield from _skeleton_plots(results)
    named = {record.name: record for record in records}
    for row, attentions in enumerate(named["rgrw"].findings["attentions"] if "rgrw" in named else ()):
        said = {"Human": "human", "Without the response weight": "rgrw-no-rw", "With it": "rgrw"}
        caption = " ".join(f"{label}: “{named[name].responses[row]}”" for label, name in said.items() if name in named)
        curves = {label: values for label, values in attentions.items() if label != "words"}
        yield Plot(
            f"RGRW, Table 6. Attention on query {row + 1}", png(word_curves(attentions["words"], curves)), caption
        )


def _skeleton_plots(results: Mapping[str, Any]) -> Iterator[Plot]:
    names, bins = list(results["systems"]), results["by_similarity"]
    if not (names and bins):
        return
    similarity = "Similarity is the Jaccard index of the query and the retrieved query. Bars are 95% intervals."
    if results["ratings"]:
        picture = _against_similarity(bins, names, "human_score", "human score")
        yield Plot("Figure 3. People's ratings against query similarity", picture, similarity)
    picture = _against_similarity(bins, names, "critic", "critic's score")
    yield Plot("Figure 3. The critic's score against query similarity", picture, similarity)
    yield Plot(
        "Figure 4. Change from the retrieved response against query similarity",
        _against_similarity(bins, names, "edit_distance", "edit distance, in words", ("ir", "ir-rerank")),
        "A system that reads no retrieved response, such as seq2seq, shows the distance that chance gives.",
    )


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
