"""Train one agent with Stable-Baselines3's PPO or A2C, from its pretrained weights, and evaluate.

Example: dialogym sb3 --env Response-v0 --reward critic"""

from collections.abc import Sequence

from dialogym.agents.settings import SHARED_FIELDS, Sb3Group, Sb3Settings
from dialogym.experiments._command import RUN_GROUPS, Parser, command, train_and_report
from dialogym.settings import ReinforceSettings


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser(
        "sb3",
        f"{__doc__}\n\nThe defaults of the budgets and rates depend on --env.",
        "algorithm env steps reward size run seed device data",
        Sb3Settings.defaults(),
    )
    parser.add_run_options(Sb3Group)
    parser.add_settings(ReinforceSettings, only=SHARED_FIELDS)
    parser.add_settings(*(group for group in RUN_GROUPS if group is not ReinforceSettings))
    parser.add_fail_unless()
    options = parser.options(argv)

    from dialogym.jobs.sb3 import train_sb3

    train_and_report(train_sb3, options)


if __name__ == "__main__":
    main()
