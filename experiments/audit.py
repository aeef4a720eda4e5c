"""Test a reward before training on it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Column, Table

from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.tables import number_table
from dialogym.reports.terminal import console, plain
from dialogym.rewards.audit import RIVALS

_STYLES = {"sound": "green", "weak": "yellow", "unscored": "yellow", "blind": "red", "fooled": "bold red"}
_WORST_SHOWN = 3


def print_audit(result: Mapping[str, Any]) -> None:
    screen, rivals, length = console(), result["rivals"], result["length"]
    table = number_table(
        f"The human response, in {result['pairs']} pairs", "against", "wins", "95% interval", "ties", ""
    )
    for kind, row in rivals.items():
        cells = f"{row['wins']:.2f}", _interval(row["interval"]), f"{row['ties']:.2f}"
        table.add_row(RIVALS[kind], *cells, plain(row["result"], _STYLES[row["result"]]))
    screen.print(table)
    screen.print(f"Correlation with length: {length['spearman']:+.2f} ({_interval(length['interval'])})")
    screen.print(
        "Mean reward by tokens:", ", ".join(f"{span}: {mean:.3g}" for span, mean in length["by_length"].items())
    )
    screen.print()

    if "ratings" in result:
        table = number_table("Spearman with people's ratings", "corpus", "rows", "correlation", "95% interval")
        rows = [*result["ratings"]["corpora"].items(), ("mean", result["ratings"])]
        for name, row in rows if len(rows) > 2 else rows[:1]:
            table.add_row(plain(name), str(row["rows"]), f"{row['spearman']:.3f}", _interval(row["interval"]))
        screen.print(table)
    if "adversarial" in result:
        written = result["adversarial"]
        table = number_table(f"Good responses, {written['dialogues']} dialogues", "against", "wins", "95% interval")
        for kind, row in written["rivals"].items():
            table.add_row(kind, f"{row['wins']:.3f}", _interval(row["interval"]))
        screen.print(table)

    for kind in sorted(rivals, key=lambda kind: rivals[kind]["wins"])[:_WORST_SHOWN]:
        worst = rivals[kind]["worst"]
        if worst and worst["rival_reward"] >= worst["human_reward"]:
            screen.print(f"Worst against {RIVALS[kind]}", style="bold")
            example = Table.grid(Column(style="dim"), Column(justify="right", no_wrap=True), Column(), padding=(0, 1))
            example.add_row("  query", "", plain(worst["query"]))
            for side in ("human", "rival"):
                example.add_row(f"  {side}", f"{worst[f'{side}_reward']:.3f}", plain(worst[side]))
            screen.print(example, "")
    screen.print(plain(f"Verdict: {result['verdict'][0]}", "bold"), *map(plain, result["verdict"][1:]), sep="\n")


def _interval(bounds: Sequence[float]) -> str:
    return f"{bounds[0]:.2f} to {bounds[1]:.2f}"


# Test a reward before training on it.
# Example: dialogym audit --reward mine.py:exclaims


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("audit", __doc__, "reward critic run")
    parser.add_argument("--pairs", type=int, default=300, metavar="N", help="validation pairs to test (default: 300)")
    parser.add_argument("--ratings", metavar="FILE", help='a file for `score` whose lines have people\'s "score"')
    parser.add_argument("--adversarial", metavar="FILE", help="good and bad responses in the DailyDialog++ format")
    parser.add_argument(
        "--part",
        choices=("all", "design", "report"),
        default="all",
        help="of those two files: a fixed third of the dialogues to choose designs on, or the rest to report",
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_reward_options("run", "data", "seed")
    options = parser.options(argv)
    pairs, part, as_json = options.pop("pairs"), options.pop("part"), options.pop("json", False)
    if pairs < 10:
        raise DialogymError(f"--pairs must be 10 or more, not {pairs}.")

    from dialogym.experiments.audit import print_audit
    from dialogym.rewards.audit import audit
    from dialogym.rewards.files import correlate, rank_written, read_responses
    from dialogym.rewards.mix import open_mix

    tests = {"ratings": correlate, "adversarial": rank_written}
    files = {name: read_responses(options.pop(name), part) for name in tests if name in options}
    with display() as progress:
        mix = open_mix(progress, **options)
        result: dict[str, Any] = {name: tests[name](rows, mix, progress) for name, rows in files.items()}
        result = audit(mix, pairs, progress) | result
    if "ratings" in result and result["ratings"]["interval"][0] <= 0:
        result["verdict"].append("There is no evidence that it agrees with people's ratings.")
    if as_json:
        print(json.dumps(result, indent=1, ensure_ascii=False))
    else:
        print_audit(result)


if __name__ == "__main__":
    main()
