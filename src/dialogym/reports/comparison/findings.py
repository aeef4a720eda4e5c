"""What a comparison's page opens with: which of the papers' claims hold, and a plot of the evidence."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from dialogym.reports.comparison.plots import Plot
from dialogym.reports.comparison.tables import claim_text, coverage
from dialogym.reports.plots import png
from dialogym.reports.terminal import one_line

_GREEN, _RED, _GREY = "#1a7f37", "#cf222e", "#57606a"
_OUTCOMES = {"held": ("Holds", _GREEN), "did not hold": ("Does not hold", _RED), "unclear": ("Unclear", _GREY)}


class Finding(NamedTuple):
    outcome: str
    colour: str
    claims: list[Mapping[str, Any]]

    @property
    def texts(self) -> list[str]:
        return [*map(claim_text, self.claims)]


def findings(results: Mapping[str, Any]) -> list[Finding]:
    """The claims by their outcome. Those that await people's ratings stand apart, by what the judges say."""
    disputed = [claim for claim in results["claims"] if _is_disputed(claim)]
    agreed = [claim for claim in results["claims"] if not _is_disputed(claim)]
    judges = "every judge" if len(results.get("judges", ())) > 1 else "the critic"
    found = [
        Finding(outcome + note, colour, [claim for claim in agreed if claim.get(key) == verdict])
        for key, note in (("verdict", ""), ("by_critic", f" by {judges}; untested by people"))
        for verdict, (outcome, colour) in _OUTCOMES.items()
    ]
    found.append(Finding("The judges differ; untested by people", _GREY, disputed))
    return [finding for finding in found if finding.claims]


def _is_disputed(claim: Mapping[str, Any]) -> bool:
    return any(other["verdict"] != claim["by_critic"] for other in claim.get("other_judges", {}).values())


def opening_plot(results: Mapping[str, Any]) -> Plot:
    """The evidence for the claims, or the systems' standing if there is no claim to test."""
    if results["claims"]:
        caption = (
            "Each line is a paired difference with its 95% interval, on a scale of its own. A claim holds if all its "
            "lines lie to the right of zero, and does not if one lies to the left. " + coverage(results)
        )
        if len(results.get("judges", ())) > 1:
            caption += (
                f" The judge here is {results['judges']['critic']['name']}, and the table of claims has the rest."
            )
        return Plot("The evidence for each claim", png(_evidence(findings(results))), caption)
    caption = "The critic's probability that the response is the real one, with its 95% interval."
    return Plot("The systems' standing", png(_standing(results["systems"] | {"human": results["human"]})), caption)


def _evidence(found: Sequence[Finding]) -> Figure:
    claims = [(claim, finding.colour) for finding in found for claim in finding.claims]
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
