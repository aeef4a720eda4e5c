"""Test a reward before training on it.

Example: dialogym audit --reward mine.py:exclaims"""

import json
from collections.abc import Sequence
from typing import Any

from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display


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

    from dialogym.experiments._audit_view import print_audit
    from dialogym.rewards.audit import audit
    from dialogym.rewards.files import correlate, rank_written, read_rows
    from dialogym.rewards.mix import open_reward

    tests = {"ratings": correlate, "adversarial": rank_written}
    files = {name: read_rows(options.pop(name), part) for name in tests if name in options}
    with display() as progress:
        mix, resources = open_reward(progress, **options)
        result: dict[str, Any] = {name: tests[name](rows, mix, resources, progress) for name, rows in files.items()}
        result = audit(mix, resources, pairs, progress) | result
    if "ratings" in result and result["ratings"]["interval"][0] <= 0:
        result["verdict"].append("There is no evidence that it agrees with people's ratings.")
    if as_json:
        print(json.dumps(result, indent=1, ensure_ascii=False))
    else:
        print_audit(result)


if __name__ == "__main__":
    main()
