"""Train and evaluate systems side by side, and write the papers' tables and figures.

Run it again with the same --out to go on, or to add systems, seeds or judges: a finished system is not trained again.

Example: dialogym compare --systems ir seq2seq cas --out runs/three"""

from collections.abc import Sequence
from pathlib import Path

from dialogym.errors import DialogymError
from dialogym.experiments._command import RUN_GROUPS, Parser, command
from dialogym.reports.terminal import console, plain
from dialogym.systems.settings import BUILT_IN, CompareGroup, CompareSettings


@command
def main(argv: Sequence[str] | None) -> None:
    common = "study systems seeds judge also_judge equal_pairs knowledge size seed device data"
    parser = Parser("compare", __doc__, common, CompareSettings.defaults())
    parser.add_run_options(CompareGroup, *RUN_GROUPS)
    listed = (f"  {name:<13} {text}" for name, (_, text) in BUILT_IN.items())
    parser.epilog = "\n".join(["systems:", *listed])
    options = parser.options(argv)

    from dialogym.jobs.compare import compare
    from dialogym.systems.report import print_tables

    results = compare(**options)
    print_tables(results)
    console().print(plain(f"Figures and examples: {Path(results['run']) / 'report.html'}"), soft_wrap=True)
    if results["failed"]:
        causes = "; ".join(f"{name}: {cause}" for name, cause in results["failed"].items())
        raise DialogymError(f"The other systems' results are kept, but these failed. {causes}")


if __name__ == "__main__":
    main()
