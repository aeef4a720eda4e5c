"""Rate a comparison's responses blind, from 1 to 5, or merge raters' files into its tables.

Each answer is saved at once in COMPARISON/ratings/RATER.jsonl. Run it again to go on.

Example: dialogym rate runs/three --rater ann"""

import getpass
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.table import Column, Table

from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.terminal import console, plain
from dialogym.systems.ratings import SCALE, Ratings
from dialogym.systems.records import ComparisonFolder, dialogues_in


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("rate", __doc__)
    parser.add_argument("folder", metavar="COMPARISON", type=Path, help="the folder that compare made")
    parser.add_argument("--rater", metavar="NAME", help="who is rating (default: your login name)")
    parser.add_argument("--queries", type=int, default=300, metavar="N", help="how many to rate (default: 300)")
    parser.add_argument("--systems", nargs="+", metavar="NAME", help="those to rate (default: all, and human)")
    parser.add_argument(
        "--merge", nargs="*", type=Path, metavar="FILE", help="take in these files, and show the tables"
    )
    options = parser.options(argv)
    folder = ComparisonFolder.open(options["folder"])
    if not folder.has("results.json"):
        raise DialogymError(f"The comparison is unfinished. First: dialogym compare --resume --out {folder.path}")

    from dialogym.systems.report import print_tables, write_report

    ratings, screen = Ratings(folder), console()
    if "merge" in options:
        print(f"New ratings: {ratings.merge(options['merge'])}.", file=sys.stderr)
        print_tables(write_report(folder))
        return
    systems = [name for item in options.get("systems", ratings.responses) for name in item.split(",")]
    for name in set(systems) - ratings.responses.keys():
        raise DialogymError(f"The comparison has no system called {name!r}. It has: {', '.join(ratings.responses)}.")
    if options["queries"] < 1:
        raise DialogymError(f"--queries must be 1 or more, not {options['queries']}.")
    rater, queries = options.get("rater") or getpass.getuser(), dialogues_in(folder.queries())
    try:
        _ask(ratings, rater, queries[: options["queries"]], systems)
        screen.print("\nEvery response is rated.")
    except (EOFError, KeyboardInterrupt):
        screen.print("\nStopped. Run the same command to go on.")
    # No scores are shown here: a rater who is not done must not learn which system leads.
    write_report(folder)
    screen.print(plain(f"Your ratings: {ratings.file_of(rater)}"), soft_wrap=True)
    screen.print(plain(f"To see the tables: dialogym rate {folder.path} --merge"), soft_wrap=True)


def _ask(ratings: Ratings, rater: str, queries: list[tuple[str, ...]], systems: list[str]) -> None:
    screen = console()
    groups = [ratings.questions(rater, query, systems) for query in range(len(queries))]
    items = [(query, place, names) for query, group in enumerate(groups) for place, names in enumerate(group.values())]
    scale = "\n".join([*(f"  {score}  {text}" for score, text in SCALE.items()), "  b  back    q  stop"])
    screen.print(plain(f"Rating as {rater}.", "bold"), scale, sep="\n")
    position, shown, again = 0, None, False
    while position < len(items):
        query, place, names = items[position]
        if not again and ratings.given(rater, query, names):
            position += 1
            continue
        if shown != query:
            shown, table = query, Table.grid(Column(style="dim", justify="right"), Column(), padding=(0, 2))
            for number, response in enumerate(groups[query], 1):
                table.add_row(f"#{number}", plain(response or "(empty)"))
            turns = [*(plain(turn, "dim") for turn in queries[query][-3:-1]), plain(queries[query][-1], "bold")]
            screen.print(f"\nQuery {query + 1} of {len(queries)}", *turns, table, sep="\n")
        answer = screen.input(f"#{place + 1}, 1 to 5: ").strip().lower()
        if answer == "q":
            raise EOFError
        if answer == "b":
            position, again = max(position - 1, 0), True
        elif answer in map(str, SCALE):
            ratings.add(rater, query, names, int(answer))
            position, again = position + 1, False
        else:
            screen.print(scale)


if __name__ == "__main__":
    main()
