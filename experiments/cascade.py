"""Pretrain what is missing, train both agents by policy gradient, and evaluate.

Example: dialogym cascade --reward critic --reward mine.py:exclaims=0.5 --out runs/mine"""

from collections.abc import Sequence

from dialogym.experiments._command import RUN_GROUPS, Parser, command, train_and_report
from dialogym.settings import PromptSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser(
        "cascade",
        __doc__,
        "reward critic judge size recipe run continue_from seed device data steps algorithm baseline generator prompts",
    )
    parser.add_run_options(*RUN_GROUPS, PromptSettings)
    parser.add_fail_unless()
    options = parser.options(argv)

    from dialogym.jobs.cascade import train

    train_and_report(train, options)


if __name__ == "__main__":
    main()
