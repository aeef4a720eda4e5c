"""The verdict on a model that TRL trains."""

from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch

from dialogym.agents.assessor import open_assessor, scored
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.prompts import read_prompts
from dialogym.corpus.transcripts import Transcript
from dialogym.errors import DialogymError, import_extra
from dialogym.files import read_json, write_json
from dialogym.models.trl import TrlModel
from dialogym.plugins import name_of
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import PlainLines
from dialogym.reports.pages import Report
from dialogym.reports.tables import print_report
from dialogym.rewards.mix import RewardSpec
from dialogym.rewards.trl import from_trl

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = import_extra("transformers", "trl").TrainerCallback

_BATCH = 32


class VerdictCallback(TrainerCallback):
    """Warns while a `GRPOTrainer` or an `RLOOTrainer` trains, and gives the verdict at its end.

    `prompts` are held out from training, and by default are the trainer's `eval_dataset`. `reward` is by default the
    weighted sum of the trainer's reward functions. Each check takes the first `check_queries` of the prompts.
    `options` are those of the `verdict` command, such as `expect`, `sign`, `edits` and `judge`.
    """

    def __init__(
        self,
        trainer: Any,
        prompts: Any = None,
        reward: RewardSpec | None = None,
        check_every: int = 50,
        check_queries: int = 100,
        progress: Progress | None = None,
        **options: Any,
    ) -> None:
        if prompts is None and trainer.eval_dataset is None:
            raise DialogymError(
                "The verdict needs held-out prompts. Give prompts, or give the trainer an eval_dataset."
            )
        if min(check_every, check_queries) < 1:
            raise DialogymError("check_every and check_queries must be 1 or more.")
        self._trainer, self._check_every, self._check_queries = trainer, check_every, check_queries
        self._writer = TrlModel(trainer)
        self._is_chat = not isinstance(next(iter(trainer.train_dataset))["prompt"], str)
        self._prompts = read_prompts(trainer.eval_dataset if prompts is None else prompts)
        self._progress = (progress or PlainLines()) if trainer.is_world_process_zero() else SILENT
        self._assessor = open_assessor(self._progress, self._own_reward() if reward is None else reward, **options)
        self._assessor.encode = self._encode
        self._before: list[list[int]] = []
        self.warnings: list[str] = []
        """Those of the last check."""
        self.report: Report | None = None
        """Set when training ends. It is also in `verdict.json`, in the trainer's `output_dir`."""

    def _own_reward(self) -> RewardSpec:
        functions, weights = self._trainer.reward_funcs, self._trainer.reward_weights.tolist()
        if any(isinstance(function, torch.nn.Module) for function in functions):
            raise DialogymError("The trainer has a reward model. Give reward, such as 'classifier(model=\"NAME\")'.")
        rewards = (from_trl(self._as_in_training(function), self._is_chat) for function in functions)
        return [*zip(rewards, weights, strict=True)]

    def _as_in_training(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It gets the completions that TRL would give it, so that one which pays for reasoning agrees with the log."""
        unlogged = MethodType(lambda *_, **__: None, self._trainer)  # by which `to_trl` finds the trainer

        @wraps(function, updated=())
        def call(**given: Any) -> Any:
            completions = [*map(self._writer.completion, given["prompts"], given["completion_ids"])]
            return function(**given | {"completions": completions, "log_metric": unlogged})

        call.__name__ = name_of(function)
        return call

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A resumed training is compared with the model that it first began from."""
        stored = Path(args.output_dir, "verdict-before.json")
        if state.global_step and stored.is_file() and (earlier := read_json(stored))["prompts"] == self._prompts:
            self._before = earlier["ids"]
            return
        if state.global_step:
            self._progress.note(f"The verdict will be on the training since step {state.global_step}.")
        self._before = self._sample(self._prompts, "Sample replies before training")
        self._replies(self._before[:_BATCH])  # a faulty reward fails now, and not hours later
        if state.is_world_process_zero:
            stored.parent.mkdir(parents=True, exist_ok=True)
            write_json(stored, {"prompts": self._prompts, "ids": self._before})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._check_every == 0 and state.global_step < state.max_steps:
            now = self._sample(self._prompts[: self._check_queries], f"Check at step {state.global_step}")
            before = self._replies(self._before[: len(now)])
            self.warnings = self._assessor.check(before, self._replies(now))["warnings"]
            self._progress.warn(self.warnings)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        after = self._sample(self._prompts, "Sample replies after training")
        own = self._assessor.report(self._replies(self._before), self._replies(after))
        # A reward that samples, or asks a server, would give each process a verdict of its own.
        self.report = Report(import_extra("accelerate.utils", "trl").broadcast_object_list([own])[0])
        if state.is_world_process_zero:
            write_json(Path(args.output_dir, "verdict.json"), self.report)
            print_report(self.report)

    def _replies(self, ids: list[list[int]]) -> list[Transcript]:
        said = []
        for prompt, written in zip(self._prompts, ids, strict=False):
            thought, text = self._writer.template.split(self._ids_of(prompt), written)
            said.append(Transcript.of_reply(prompt, text, thought=thought, cut=self._writer.is_cut(written)))
        return scored(said, self._assessor.mix, ids=ids)

    def _encode(self, edited: Transcript) -> list[int]:
        """The trainer's reward functions read a reply from its ids."""
        try:
            ids = self._writer.tokenizer(edited.replies[0], add_special_tokens=False)["input_ids"]
        except Exception as error:  # one with a closed vocabulary raises no narrower class
            raise DialogymError(f"The tokenizer cannot read them: {error}.") from error
        return ids if edited.cut else [*ids, self._writer.ends[0]]

    def _sample(self, prompts: Sequence[Dialogue], stage: str) -> list[list[int]]:
        """With the same chance each time, and without using up the training's. Every process takes part."""
        rows, was_training = [], self._trainer.model.training
        self._progress.start(stage, len(prompts))
        with self._writer.unwrapped() as model, torch.random.fork_rng():
            model.eval()
            for start in range(0, len(prompts), _BATCH):
                batch = [*map(self._ids_of, prompts[start : start + _BATCH])]
                torch.manual_seed(self._trainer.args.seed + start)
                rows += self._writer.write(model, batch)
                self._progress.advance(len(batch))
            model.train(was_training)
        return rows

    def _ids_of(self, prompt: Dialogue) -> list[int]:
        return self._writer.prompt(prompt if self._is_chat else "\n".join(turns_of(prompt)))
