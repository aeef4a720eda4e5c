"""Print a run's report again, or several runs' paired differences, and write report.html.

Example: dialogym show runs/mine runs/other

It only reads the runs' text files. It opens no model and runs no code."""

import json
import sys
from collections.abc import Sequence

from dialogym.experiments._command import Parser, command
from dialogym.reports.finished import FinishedRun, difference
from dialogym.reports.pages import write_page
from dialogym.reports.tables import print_conversations, print_differences, print_report
from dialogym.reports.terminal import one_line


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("show", __doc__)
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a finished run's folder; others are set against the first"
    )
    parser.add_argument(
        "--out", metavar="FILE.html", help="the page (default: report.html in the run, or here for several runs)"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = parser.options(argv)

    runs = [FinishedRun.open(path) for path in options["runs"]]
    reports, differences = [run.report for run in runs], [difference(runs[0], run) for run in runs[1:]]
    try:
        if options.get("json"):
            print(json.dumps({"runs": reports, "differences": differences} if differences else reports[0], indent=1))
        elif differences:
            print_differences(reports, differences)
        else:
            print_conversations(runs[0].samples)
            print_report(reports[0])
        sys.stdout.flush()
    finally:  # a reader such as `head` may close the pipe early
        print(one_line(f"The page is {write_page(runs, differences, options.get('out'))}"), file=sys.stderr)


if __name__ == "__main__":
    main()
