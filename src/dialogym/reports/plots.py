"""The plots of a run, of a sweep and of weights over words, and any plot as a PNG picture."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import stats

from dialogym.reports.summary import label_of, with_error
from dialogym.reports.terminal import binned, one_line

Rows = Sequence[Mapping[str, Any]]

_AFTER_THE_REWARD = (
    "partner_score", "agreed", "pareto", "judge", "kl", "generator/kl", "masker/kl", "length", "perplexity", "dist2",
    "cut_share", "keep_share", "partner_failed", "unscored", "tied_groups", "gradient_norm",
)  # fmt: skip
_COLUMNS, _MOST_POINTS = 3, 60
_PANELS = {
    "reward": "Reward",
    "judge": "Second critic, not trained against",
    "perplexity": "Perplexity of human responses",
    "length": "Length",
}


def word_curves(words: Sequence[str], curves: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure(figsize=(8.5, 3), layout="constrained")
    axes = figure.subplots()
    for (label, weights), colour in zip(curves.items(), ("tab:blue", "tab:red", "tab:green"), strict=False):
        axes.plot(weights, marker="o", label=label, color=colour)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if len(words) > 10 else {}
    axes.set_xticks(range(len(words)), [one_line(word)[:20] for word in words], parse_math=False, **slant)  # type: ignore[arg-type]
    axes.set(ylabel="weight", ylim=(0, None))
    axes.grid(alpha=0.3, axis="y")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # such a character shows as a box
        figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()


def habit_shares(report: Mapping[str, Any]) -> Figure | None:
    """A bar for each habit's share of the gain, and one for what is left without them all. None if none has one."""
    bars = [(habit["habit"], habit["share"], habit["error"], "C1") for habit in report.get("explained") or ()]
    if rest := report.get("unexplained"):
        bars.append(("the rest", rest["share"], rest["share_error"], "C0"))
    if not (bars := [bar for bar in bars if None not in bar]):
        return None
    names, shares, errors, colours = zip(*bars, strict=True)
    figure = Figure(figsize=(7, 0.85 + 0.3 * len(bars)), layout="constrained")
    axes, places = figure.subplots(), range(len(bars))
    axes.barh(places, shares, 0.6, xerr=errors, color=colours, alpha=0.8, capsize=3, error_kw={"lw": 1})
    axes.set_yticks(places, [one_line(name)[:40] for name in names], parse_math=False)
    axes.secondary_yaxis("right").set_yticks(places, [with_error(*bar[1:3], ".0%", "") for bar in bars])
    axes.axvline(0, color="black", lw=0.8)
    axes.axvline(1, color="grey", lw=0.8, ls="--")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set_title("Each habit's share of the gain, with its standard error", loc="left", fontsize=10)
    axes.use_sticky_edges = False
    axes.update_datalim([(1, 0)])  # the whole gain is always in view
    axes.invert_yaxis()
    return figure


def training_curves(runs: Mapping[str, Rows], most_panels: int = 6) -> Figure | None:
    """A line for the training episodes, and dots for the held-out checks. None if nothing was logged."""
    names = _panels([row for rows in runs.values() for row in rows])[:most_panels]
    if not names:
        return None
    columns, lines = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(3.5 * max(columns, 2), 2.35 * lines + 0.4), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, place)
        for number, rows in enumerate(runs.values()):
            steps, values = _series(rows, name)
            if len(steps):
                points = binned(steps, _MOST_POINTS), binned(values, _MOST_POINTS)
                axes.plot(*points, color=f"C{number}", lw=1.2, alpha=0.6, marker="." if len(steps) == 1 else "")
            checks = _series(rows, f"check/{name}")
            if name == "length" and (tokens := _series(rows, "check/tokens"))[0]:  # learn logs a length in tokens
                checks = tokens
            axes.plot(*checks, color=f"C{number}", marker="o", ms=4, ls=":", lw=1)
        axes.set_title(one_line(label_of(name))[:40], loc="left", fontsize=10, parse_math=False)
        axes.set_xlabel("step" if place > len(names) - columns else "", fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    _add_legend(figure, list(runs))
    return figure


def _add_legend(figure: Figure, runs: Sequence[str]) -> None:
    colour = "C0" if len(runs) == 1 else "grey"
    keys = [Line2D([], [], color=colour, lw=1.2, alpha=0.6), Line2D([], [], color=colour, marker="o", ms=4, ls=":")]
    labels = ["training episodes", "held-out checks"]
    if len(runs) > 1:
        keys += [Line2D([], [], color=f"C{number}", lw=3) for number in range(len(runs))]
        labels += [f" {one_line(run)[-36:]}" for run in runs]  # the space keeps one that starts with an underscore
    for text in figure.legend(keys, labels, loc="outside upper left", ncols=4, frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)


def _panels(rows: Rows) -> list[str]:
    """A figure that was zero throughout gets no panel."""
    terms = list(dict.fromkeys(name for row in rows for name in row if name.startswith("reward/")))
    others = [*(terms if len(terms) > 1 else ()), *_AFTER_THE_REWARD]
    moved = [name for name in others if any(any(_series(rows, key)[1]) for key in (name, f"check/{name}"))]
    return ["reward", *moved] if rows else []


def _series(rows: Rows, name: str) -> tuple[list[float], list[float]]:
    known = [row for row in rows if all(isinstance(row.get(key), int | float) for key in ("step", name))]
    known = [row for row in known if np.isfinite(row[name])]
    return [row["step"] for row in known], [row[name] for row in known]


def over_seeds(values: Sequence[Any]) -> dict[str, Any]:
    """The mean along the first axis, and half the width of its 95% t-interval; None for a single seed."""
    array, seeds = np.asarray(values, dtype=np.float64), len(values)
    margin = (stats.t.ppf(0.975, seeds - 1) * stats.sem(array)).tolist() if seeds > 1 else None
    return {"mean": array.mean(0).tolist(), "margin": margin, "seeds": array.tolist()}


def summarize(reports: Rows, logs: Sequence[Rows], changes: Sequence[str], curves: Sequence[str]) -> dict[str, Any]:
    """One variant's `changes` on the test queries, and its `curves` in the live checks."""
    checks = [[line for line in log if "check/reward" in line] for log in logs]
    longest = max(checks, key=len)  # a run that stopped early stays at its last check
    checks = [own + [{**own[-1], "episodes": line["episodes"]} for line in longest[len(own) :]] for own in checks]
    return {
        "runs": [report["run"] for report in reports],
        "runs_with_warnings": sum(bool(report["warnings"]) for report in reports),
        "change": {
            name: over_seeds([report["after"][name] - report["before"][name] for report in reports]) for name in changes
        },
        "episodes": np.mean([[line["episodes"] for line in lines] for lines in checks], 0).tolist(),
        "curves": {
            name: over_seeds([[line[f"check/{name}"] for line in lines] for lines in checks]) for name in curves
        },
    }


def draw_curves(variants: Mapping[str, Mapping[str, Any]], checked_on: str, path: Path) -> None:
    figure, first = Figure(figsize=(13, 4.4), layout="constrained"), next(iter(variants.values()))
    for axes, name in zip(figure.subplots(1, len(first["curves"])), first["curves"], strict=True):
        lines = []
        for variant in variants.values():
            episodes, curve = variant["episodes"], variant["curves"][name]
            lines += axes.plot(episodes, curve["mean"], marker="o", markersize=3)
            if curve["margin"] is not None:
                mean, margin = np.array(curve["mean"]), np.array(curve["margin"])
                axes.fill_between(episodes, mean - margin, mean + margin, color=lines[-1].get_color(), alpha=0.15, lw=0)
        axes.set(title=_PANELS[name], xlabel="training episodes")
        axes.grid(alpha=0.3)
    # The space keeps matplotlib from hiding a label that starts with an underscore.
    legend = figure.legend(
        lines, [f" {label}" for label in variants], loc="outside lower center", ncols=4, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    seeds = len(first["runs"])
    figure.suptitle(f"On {checked_on}: mean of {seeds} seeds, with 95% intervals" if seeds > 1 else "One seed")
    figure.savefig(path, dpi=120)


def draw_anchors(variants: Mapping[str, Mapping[str, Any]], varied: Sequence[str], judge: str, path: Path) -> None:
    """Where the reward still rises and the judge's score does not, the agents are over-optimised."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    points = sorted(variants.items(), key=lambda item: item[1]["kl"])
    titles = {"reward": "The trained reward", "judge": f"The judge: {Path(judge).name or 'the second critic'}"}
    for number, (axes, (name, title)) in enumerate(zip(figure.subplots(1, 2), titles.items(), strict=True)):
        kls, gains, errors = zip(
            (0, 0, 0), *((each["kl"], each[name]["gain"], each[name]["error"]) for _, each in points), strict=True
        )
        axes.errorbar(kls, gains, errors, marker="o", markersize=4, capsize=3, color=f"C{number}")
        for (label, _), place in zip(points, zip(kls[1:], gains[1:], strict=True), strict=True):
            axes.annotate(label, place, (5, -12), textcoords="offset points", fontsize=9)
        axes.set_title(title, parse_math=False)
        axes.set(xlabel="KL from the pretrained agents, in nats per episode", ylabel="gain")
        axes.margins(0.08)
        axes.grid(alpha=0.3)
    flags = ", ".join(f"--{name.replace('_', '-')}" for name in varied)
    figure.suptitle(f"On validation queries, with standard errors. Each point is marked with its {flags}.", fontsize=10)
    figure.savefig(path, dpi=100)
