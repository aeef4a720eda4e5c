"""Test a reward before training on it.

Example: dialogym audit --reward mine.py:exclaims"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import print_table, print_texts
from dialogym.reports.terminal import console, plain

_WORST_SHOWN = 3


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

    from dialogym.rewards.audit import RIVALS, audit, correlate, rank_written
    from dialogym.rewards.files import read_responses
    from dialogym.rewards.mix import open_mix

    tests = {"ratings": correlate, "adversarial": rank_written}
    files = {name: read_responses(options.pop(name), part) for name in tests if name in options}
    with display() as progress:
        mix = open_mix(progress, **options)
        result: dict[str, Any] = {name: tests[name](lines, mix, progress) for name, lines in files.items()}
        result = audit(mix, pairs, progress) | result
    if "ratings" in result and result["ratings"]["interval"][0] <= 0:
        result["verdict"].append("There is no evidence that it agrees with people's ratings.")
    if as_json:
        print(json.dumps(result, indent=1, ensure_ascii=False))
    else:
        _print(result, RIVALS)


def _print(result: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    screen, rivals = console(), result["rivals"]
    for table in _tables(result, labels):
        print_table(table)
    for kind in sorted(rivals, key=lambda kind: rivals[kind]["wins"])[:_WORST_SHOWN]:
        worst = rivals[kind]["worst"]
        if worst and worst["rival_reward"] >= worst["human_reward"]:
            screen.print(f"Worst against {labels[kind]}", style="bold")
            sides = {f"{side} {worst[f'{side}_reward']:.3f}": worst[side] for side in ("human", "rival")}
            print_texts({"query": worst["query"]} | sides)
    screen.print(plain(f"Verdict: {result['verdict'][0]}", "bold"), *map(plain, result["verdict"][1:]), sep="\n")


def _tables(result: Mapping[str, Any], labels: Mapping[str, str]) -> Iterator[Table]:
    length, heads = result["length"], ("against", "wins", "95% interval")
    yield Table(
        f"The human response, in {result['pairs']} pairs",
        (*heads, "ties", ""),
        [
            (labels[kind], f"{row['wins']:.2f}", _interval(row), f"{row['ties']:.2f}", row["result"])
            for kind, row in result["rivals"].items()
        ],
        f"Correlation with length: {length['spearman']:+.2f} ({_interval(length)})\n"
        f"Mean reward by tokens: {', '.join(f'{span}: {mean:.3g}' for span, mean in length['by_length'].items())}",
    )
    if ratings := result.get("ratings"):
        corpora = ratings["corpora"] | ({"mean": ratings} if len(ratings["corpora"]) > 1 else {})
        rows = [(name, str(row["rows"]), f"{row['spearman']:.3f}", _interval(row)) for name, row in corpora.items()]
        yield Table("Spearman with people's ratings", ("corpus", "rows", "correlation", "95% interval"), rows)
    if written := result.get("adversarial"):
        contests = [(kind, f"{row['wins']:.3f}", _interval(row)) for kind, row in written["rivals"].items()]
        yield Table(f"Good responses, {written['dialogues']} dialogues", heads, contests)


def _interval(row: Mapping[str, Any]) -> str:
    return "{:.2f} to {:.2f}".format(*row["interval"])


if __name__ == "__main__":
    main()
