"""Train a chat model on your prompts and your reward, and judge it on held-out prompts.

Example: dialogym learn --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts prompts.txt --reward mine.py:asks"""

from collections.abc import Sequence

from dialogym.agents.settings import ChatGroup, LearnerGroup, LearnSettings
from dialogym.experiments._command import Parser, command, train_and_report
from dialogym.settings import CommonSettings, RewardSettings, VerdictSettings

_COMMON = (
    "model prompts system_prompt env data imitate turns partner max_new_tokens lora_rank algorithm steps reward seed "
    "device"
)


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("learn", __doc__, _COMMON, LearnSettings.defaults())
    parser.add_run_options(ChatGroup, RewardSettings, LearnerGroup, VerdictSettings, CommonSettings)
    parser.add_fail_unless()
    options = parser.options(argv)

    from dialogym.jobs.learn import learn

    train_and_report(learn, options)


if __name__ == "__main__":
    main()
