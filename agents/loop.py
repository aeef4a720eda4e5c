"""The one loop of reinforcement learning, for the cascade's trainer, the chat learner and Stable-Baselines3."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from dialogym.agents.algorithms import others_lead
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.runs.checkpoints import Stateful, TrainerCheckpoints
from dialogym.runs.folder import RunFolder
from dialogym.settings import TrainingSettings

Check = Callable[[int], Mapping[str, float]]
"""Measures the policy on held-out prompts after so many steps, raises its warnings, and gives the figures to log."""


class Trainer(Protocol):
    episodes: int
    """How many it has played since it was made."""

    @property
    def reward(self) -> Mix: ...

    def step(self) -> dict[str, float]:
        """Play a batch of episodes and learn from it. Gives the figures to log."""

    def examples(self) -> Sequence[Mapping[str, Any]]:
        """Some of the last step's episodes, as `Progress.show` takes them."""

    def stateful(self) -> Stateful:
        """What a checkpoint must hold."""


def train(
    stage: str, trainer: Trainer, check: Check, folder: RunFolder, settings: TrainingSettings, progress: Progress
) -> None:
    """Take the run's steps, or those that are left after its last checkpoint."""
    checkpoints = TrainerCheckpoints(folder.path, stage, trainer.stateful(), progress.note)
    before = check(0)  # in a resumed run too, since its reward may have been mended
    done, steps = checkpoints.resume(), settings.steps
    progress.start(stage, steps, done)
    progress.log(0, {**before, "episodes": 0})
    for step in range(done + 1, steps + 1):
        with checkpoints.salvaging(step):
            figures = trainer.reward.training.during(step - 1, steps, trainer.step)
            checkpoints.mark_updated(step)
            if step % settings.check_every == 0 or step == steps:
                figures |= check(step)
            progress.log(step, figures | {"episodes": trainer.episodes * step // (step - done)})
            if examples := trainer.examples():
                progress.show(examples)
        # The last step is always kept: the evaluation that follows asks the reward too, and may fail.
        checkpoints.save(step, settings.checkpoint_seconds if step < steps else 0)
        progress.advance()
    checkpoints.mark_finished()


def group_figures(totals: Any, terms: Mapping[str, Any], samples: int) -> dict[str, torch.Tensor]:
    """For each group of a step, whether its rewards were all equal, and whether each term of a mix differed in it."""

    def differs(values: Any) -> torch.Tensor:
        return others_lead(torch.as_tensor(values).reshape(-1, samples)).any(1)

    covered = terms if len(terms) > 1 and samples > 1 else {}
    return {"tied_groups": ~differs(totals)} | {f"coverage/{name}": differs(each) for name, each in covered.items()}
