"""Put any policies to one task, on the same scenarios, and rank them with paired errors and pass^k.

A policy is a task's expert or novice, a run's folder, a Hugging Face model, file.py:name or MODEL@URL.
A file of stored episodes, with task_id and reward, is ranked as it is, and needs no --env.

Example: dialogym rank expert novice runs/mine --env Booking-v0 --episodes 200 --trials 4"""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from dialogym.envs.settings import EnvironmentGroup, RankGroup
from dialogym.errors import DialogymError
from dialogym.experiments._command import Parser, command
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console, plain
from dialogym.settings import CommonSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("rank", __doc__, "env user partner episodes trials max_new_tokens temperature seed")
    parser.add_argument("policies", metavar="POLICY", nargs="*", help="a policy, or a file of episodes")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_run_options(RankGroup, EnvironmentGroup)
    parser.add_settings(CommonSettings, only=("seed", "device", "frozen_precision"))
    options = parser.options(argv)
    as_json = options.pop("json", False)

    from dialogym.jobs.rank import rank
    from dialogym.reports.ranking import ranking_tables

    result = rank(*options.pop("policies", ()), **options)
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        for table in ranking_tables(result):
            print_table(table)
    lines = [
        f"Of the episodes of {name}, {figures['failed']:,} failed and are left out. {figures['first_failure']}"
        for name, figures in result["policies"].items()
        if figures["failed"]
    ]
    lines += [f"To try those again: dialogym rank --resume --out {shlex.quote(result['run'])}"] * bool(lines)
    if not any(figures["episodes"] for figures in result["policies"].values()):
        raise DialogymError(" ".join(["No episode has a reward, so nothing can be ranked.", *lines]))
    for line in (*lines, f"The plot is {Path(result['run']) / 'ranking.png'}, and the episodes are beside it."):
        console(stderr=True).print(plain(line), soft_wrap=True)


if __name__ == "__main__":
    main()
