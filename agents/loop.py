"""The one loop of reinforcement learning, for the cascade's trainer, the chat learner and Stable-Baselines3."""

import math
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


class Choice:
    """Which step's weights a run keeps, and when it stops. The run's check must `offer` each step that it measures."""

    def __init__(self, weights: Sequence[torch.Tensor], patience: int, spent: Callable[[], float]) -> None:
        """A `patience` of 0 keeps the last step. `spent` is the share of any other budget that is used up."""
        self._weights, self._patience, self.spent = weights if patience else (), patience, spent
        self.kept = self.checked = self.waited = 0
        self._first, self._highest, self._copies = math.nan, -math.inf, list[torch.Tensor]()

    def offer(self, step: int, value: float, error: float) -> None:
        """A step that is within one `error` of the best is kept in its place, since it has learned from more.

        A value of NaN says nothing: the last step is kept until one has been scored, and no patience is used up.
        """
        is_near = value > self._highest - error or value == self._highest > self._first
        if not self._patience or self._highest == -math.inf or is_near:
            self.kept, self._copies = step, [each.detach().to("cpu", copy=True) for each in self._weights]
        self.checked, self.waited = step, 0 if value > self._highest else self.waited + (not math.isnan(value))
        self._first, self._highest = self._first if step else value, max(self._highest, value)

    @property
    def is_stale(self) -> bool:
        return 0 < self._patience <= self.waited

    def summary(self, steps: int, prompts: int, spent: str = "") -> dict[str, Any]:
        """The report's `kept`, for a run of at most so many `steps`. `spent` says what else would have ended it."""
        ending = f"{self._patience} checks in a row found no better model" if self.is_stale and not spent else spent
        taken = {"step": self.kept, "steps": self.checked, "ending": ending if self.checked < steps else ""}
        return taken | {"validation_prompts": prompts if self._patience else 0}

    def restore(self) -> None:
        for weight, copy in zip(self._weights, self._copies, strict=True):
            weight.data.copy_(copy)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kept", "checked", "waited", "_first", "_highest", "_copies")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the starting model's value has changed, the reward was mended, and the earlier checks do not count."""
        self.checked = state["checked"]
        if math.isnan(self._first) or math.isclose(self._first, state["_first"], rel_tol=1e-4, abs_tol=1e-6):
            vars(self).update(state)


def train(
    stage: str,
    trainer: Trainer,
    check: Check,
    folder: RunFolder,
    settings: TrainingSettings,
    progress: Progress,
    choice: Choice | None = None,
) -> None:
    """Take the run's steps, or those that are left after its last checkpoint. A `choice` may end them sooner."""

    def is_last(step: int) -> bool:
        return step == steps or bool(choice and (choice.is_stale or choice.spent() >= 1))

    def is_due(step: int) -> bool:
        return step % settings.check_every == 0 or is_last(step)

    things = trainer.stateful()
    things = things._replace(shared={**things.shared, "choice": choice}) if choice else things
    checkpoints = TrainerCheckpoints(folder.path, stage, things, progress.note)
    before = check(0)  # in a resumed run too, since its reward may have been mended
    done, steps = checkpoints.resume(), settings.steps
    progress.start(stage, steps, done)
    progress.log(0, {**before, "episodes": 0})
    if choice and choice.checked < done and is_due(done):  # the run stopped within that check
        progress.log(done, {**check(done), "episodes": done * settings.batch * settings.samples})
    step = done
    while not is_last(step):
        step += 1
        with checkpoints.salvaging(step):
            figures = trainer.reward.training.during(step - 1, steps, trainer.step)
            checkpoints.mark_updated(step)
            if is_due(step):
                figures |= check(step)
            episodes = trainer.episodes * step // (step - done) + figures.get("searched", 0)
            progress.log(step, figures | {"episodes": episodes})
            if examples := trainer.examples():
                progress.show(examples)
        # The last step is always kept: the evaluation that follows asks the reward too, and may fail.
        checkpoints.save(step, 0 if is_last(step) else settings.checkpoint_seconds)
        if choice:  # a budget may end the run before its steps do
            progress.expect(step if is_last(step) else min(steps, math.ceil(step / max(choice.spent(), 1e-9))))
        progress.advance()
    checkpoints.mark_finished()
    if choice:
        choice.restore()


def group_figures(totals: Any, terms: Mapping[str, Any], samples: int) -> dict[str, torch.Tensor]:
    """For each group of a step, whether its rewards were all equal, and whether each term of a mix differed in it."""

    def differs(values: Any) -> torch.Tensor:
        return others_lead(torch.as_tensor(values).reshape(-1, samples)).any(1)

    covered = terms if len(terms) > 1 and samples > 1 else {}
    return {"tied_groups": ~differs(totals)} | {f"coverage/{name}": differs(each) for name, each in covered.items()}
