"""Train the starter weights anew, and put them in the package in place of the present ones.

With --strong, it makes the weights of the strong critic instead.

Example: dialogym starter --out runs/starter"""

from collections.abc import Sequence

from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.runs.folder import STARTER
from dialogym.settings import RunSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("starter", __doc__, "seed device")
    parser.add_argument("--strong", metavar="FILE", help="ConTurE's ratings, in the format of critic --ratings")
    parser.add_run_options()
    parser.add_settings(RunSettings, only=("seed", "device"))
    options = parser.options(argv)

    from dialogym.critics.strong import STRONG_WEIGHTS
    from dialogym.jobs.starter import make_starter, make_strong

    with display() as progress:
        if "strong" in options:
            make_strong(target := STRONG_WEIGHTS, options.pop("strong"), progress, **options)
        else:
            make_starter(target := STARTER, options, progress)
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.1f} MB to {target}")


if __name__ == "__main__":
    main()
