"""Score the responses in a JSON Lines file or a table, and print one number a line.

A line has "response", "query" or "context" (a list of turns), and optionally "reference". Other keys reach the
reward as episodes.extras. A response that the reward cannot score gets nan.

Example: dialogym score replies.jsonl --reward match"""

from collections.abc import Sequence

from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("score", __doc__, "reward critic run")
    parser.add_argument("file", metavar="FILE", help="the file to score, or - for standard input")
    parser.add_reward_options("run")
    options = parser.options(argv)

    from dialogym.rewards.files import read_responses, score_lines
    from dialogym.rewards.mix import open_mix

    lines = read_responses(options.pop("file"))
    with display() as progress:
        rewards = score_lines(lines, open_mix(progress, **options), progress)
    print(*(f"{reward + 0:.7g}" for reward in rewards), sep="\n")


if __name__ == "__main__":
    main()
