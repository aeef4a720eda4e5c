"""Say whether a gain is real, from a file of replies before and after any training.

A line has "query" or "context" (a list of turns), "before" and "after", and optionally "reference".
With no --reward, the scores in "reward_before" and "reward_after" are used, if the file has them.

Example: dialogym verdict replies.jsonl --reward mine.py:kind"""

import json
from collections.abc import Sequence

from dialogym.experiments._command import Parser, command, fail_unless
from dialogym.reports.display import display
from dialogym.reports.tables import print_report
from dialogym.settings import HeldOutSettings, VerdictSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("verdict", __doc__, "reward critic judge run expect sign", {"reward": ["match"]})
    parser.add_argument("file", metavar="FILE", help="JSON Lines or a table, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_reward_options("run")
    parser.add_settings(HeldOutSettings, only=("judge",))
    parser.add_settings(VerdictSettings)
    parser.add_fail_unless()
    options = parser.options(argv)
    path, as_json, wanted = options.pop("file"), options.pop("json", False), options.pop("fail_unless", None)

    from dialogym.jobs.evaluate import judge_texts
    from dialogym.jobs.stored_replies import read_sides

    with display() as progress:
        report = judge_texts(read_sides(path), progress, **options)
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print_report(report | {"file": path})
    fail_unless(wanted, report)


if __name__ == "__main__":
    main()
