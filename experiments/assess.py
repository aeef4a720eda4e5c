"""Judge a finished run's decoded responses, before and after training, by other rewards.

Example: dialogym assess runs/mine --reward mmi"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from dialogym.experiments._command import Parser, command
from dialogym.metrics.significance import Estimate
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, plain
from dialogym.settings import HeldOutSettings, VerdictSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("assess", __doc__, "reward critic judge")
    parser.add_argument("run", metavar="RUN", help="a finished run's folder")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_reward_options()
    parser.add_settings(HeldOutSettings, only=("judge",))
    parser.add_settings(VerdictSettings)
    options = parser.options(argv)
    as_json = options.pop("json", False)

    from dialogym.jobs.evaluate import assess

    with display() as progress:
        report, is_own_reward = assess(options.pop("run"), progress, **options)
    names = ["reward", *(f"reward/{name}" for name in report["terms"]), *({"judge"} & report["after"].keys())]
    figures = {name: _figures(name, report) for name in names}
    sentences = [_sentence(name, term) for name, term in report["terms"].items()]
    if is_own_reward:
        sentences.append("But the run was trained on this very reward: give another --reward or --critic.")
    queries, warnings = report["queries"], report["warnings"]
    if as_json:
        result = {"queries": queries, **figures, "warnings": warnings, "verdict": " ".join(sentences)}
        print(json.dumps(result, indent=1))
        return
    cells = "{before:.3f}", "{after:.3f}", "{change:+.3f} ± {error:.3f}"
    rows = [
        (name.replace("reward/", "  "), *(cell.format(**row) for cell in cells), row.get("verdict", ""))
        for name, row in figures.items()
    ]
    print_table(
        Table(f"Decoded responses to {queries:,} test queries", ("", "before", "after", "change", "verdict"), rows)
    )
    for line in (*(plain(f"Warning: {warning}", "bold red") for warning in warnings), *map(plain, sentences)):
        console().print(line)


def _figures(name: str, report: Mapping[str, Any]) -> dict[str, Any]:
    """The sum gets no verdict: the terms' scales are arbitrary, so one could hide another."""
    before, after = (report[moment][name] or 0.0 for moment in ("before", "after"))
    figures = {"before": before, "after": after, "change": after - before, "error": report["change_errors"][name]}
    term = report["terms"].get(name.partition("/")[2], {})
    return figures | {key: term[key] for key in ("verdict", "reason") if term}


def _sentence(name: str, term: Mapping[str, Any]) -> str:
    gain = Estimate(term["change"] * (-1 if term["weight"] < 0 else 1), term["error"])
    if not (gain.above_zero() or gain.below_zero()):
        return f"No clear change by {name}: it is within two standard errors."
    doubt = f" {term['reason']}" if gain.mean > 0 and term["verdict"] != "gain" else ""
    return f"By {name}, the responses got {'better' if gain.mean > 0 else 'worse'}.{doubt}"


if __name__ == "__main__":
    main()
