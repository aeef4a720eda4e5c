"""The state of a stage that learns from a reward, which is a user's code or a server and may fail at any step."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dialogym import processes
from dialogym.models.state import TrainingState, passed_over, state_of
from dialogym.runs.checkpoints import Checkpoints, copied
from dialogym.runs.global_state import global_marks


class StartingRewards:
    """A user's rewards as they were before the first check. Make one just before that check.

    A resumed run repeats the check, since a reward may have been mended. A checkpoint then puts the rewards' attributes
    back, so the check must see the stored attributes too, or the two sides would be scored differently.
    """

    def __init__(self, run: Path, rewards: Mapping[str, Any], note: Callable[[str], None]) -> None:
        self._kept, state = Checkpoints(run, "rewards-before-training"), TrainingState({}, rewards)
        if processes.by_first(lambda: self._kept.last_good(note)):
            state.restore(self._kept.read(1))
        self._state = copied(state.capture()) if any(map(state_of, rewards.values())) else None

    def keep(self) -> None:
        """Call this once the first step is done. A run that fails before that leaves nothing behind."""
        if self._state and processes.rank() == 0:
            self._kept.write(1, self._state)
            self._kept.mark_finished()


class RewardedState(TrainingState):
    """`shared` has the `optimizer`, and `own` has the user's rewards and baseline.

    A step asks for its rewards before it changes a weight. So if it fails, the weights as they are and a copy of `own`
    from its beginning make a checkpoint of the step before. A process may fail alone, so each has all the copies.
    """

    def __init__(self, shared: Mapping[str, Any], own: Mapping[str, Any], before: Mapping[str, float]) -> None:
        """`before` has the figures of the check before training, by the reward as it is now."""
        super().__init__(shared, own)
        self.before, self.is_updated = before, False
        """The loop sets `is_updated` once nothing is left of a step but its live check."""
        self._globals = self._global_marks()
        self._named: set[tuple[str, str]] = set()
        # A list that the hook empties. If the hook held `self`, the optimiser's memory would outlive the stage.
        self._before_update = copies = list[dict[str, Any]]()
        shared["optimizer"].register_step_pre_hook(lambda *_: copies.clear())

    def begin_step(self, note: Callable[[str], None]) -> None:
        """An attribute is named once, when it is first seen to hold what a checkpoint leaves out."""
        for owner, thing in self._own.items():
            if new := [name for name in passed_over(thing) if (owner, name) not in self._named]:
                self._name(owner, new, "", note)
        self.is_updated = False
        self._before_update[:] = processes.gathered(copied(self._capture_own()))

    def end_step(self, note: Callable[[str], None]) -> None:
        """A global variable is named once, when it is first seen to change."""
        for owner, marks in self._global_marks().items():
            changed = [name for name, mark in marks.items() if mark != self._globals[owner].get(name)]
            if new := [name for name in changed if (owner, name) not in self._named]:
                self._name(owner, new, "the global ", note)

    def _global_marks(self) -> dict[str, dict[str, str]]:
        return {owner: global_marks(thing) for owner, thing in self._own.items() if not hasattr(thing, "state_dict")}

    def _name(self, owner: str, names: list[str], kind: str, note: Callable[[str], None]) -> None:
        self._named.update((owner, name) for name in names)
        note(
            f"Checkpoints leave out {kind}{', '.join(names)} of the {owner.replace('/', ' ')}. "
            "Where such state changes, a resumed run may differ from an unbroken one. To keep it, give your object the "
            "methods state_dict() and load_state_dict(), and no secret in them."
        )

    def salvage(self, step: int) -> tuple[int, dict[str, Any]] | None:
        """After a failure within `step`, the last step that can be checkpointed, with its state."""
        if self._before_update:
            return step - 1, self._with_shared(self._before_update)
        if self.is_updated and processes.count() == 1 and all(weight.isfinite().all() for weight in self._weights):
            return step, self.capture()  # the update is done, and the live check after it failed
        return None
