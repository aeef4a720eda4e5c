"""The verdict on a model that TRL trains."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.prompts import read_prompts
from dialogym.errors import DialogymError, import_extra
from dialogym.files import read_json, write_json
from dialogym.jobs.scoring import scored
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import PlainLines
from dialogym.reports.report import Report
from dialogym.reports.tables import print_report
from dialogym.rewards.mix import Mix, RewardSpec
from dialogym.rewards.trl import from_trl
from dialogym.stages.text_replies import side_of
from dialogym.verdict.replies import Replies
from dialogym.verdict.verdict import LIVE_ERRORS, judge

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = import_extra("transformers", "trl").TrainerCallback

_BATCH = 32


class VerdictCallback(TrainerCallback):
    """Warns while a `GRPOTrainer` or an `RLOOTrainer` trains, and gives the verdict at its end.

    `prompts` are held out from training, and by default are the trainer's `eval_dataset`. `reward` is by default the
    weighted sum of the trainer's reward functions. Each check takes the first `check_queries` of the prompts.
    """

    def __init__(
        self,
        trainer: Any,
        prompts: Any = None,
        reward: RewardSpec | None = None,
        check_every: int = 50,
        check_queries: int = 100,
        progress: Progress | None = None,
    ) -> None:
        if prompts is None and trainer.eval_dataset is None:
            raise DialogymError(
                "The verdict needs held-out prompts. Give prompts, or give the trainer an eval_dataset."
            )
        if min(check_every, check_queries) < 1:
            raise DialogymError("check_every and check_queries must be 1 or more.")
        self._trainer, self._check_every, self._check_queries = trainer, check_every, check_queries
        self._is_chat = not isinstance(next(iter(trainer.train_dataset))["prompt"], str)
        self._prompts = read_prompts(trainer.eval_dataset if prompts is None else prompts)
        self._mix = Mix(self._own_reward() if reward is None else reward)
        self._progress = (progress or PlainLines()) if trainer.is_world_process_zero() else SILENT
        self._before: list[list[int]] = []
        self.warnings: list[str] = []
        """Those of the last check."""
        self.report: Report | None = None
        """Set when training ends. It is also in `verdict.json`, in the trainer's `output_dir`."""

    def _own_reward(self) -> RewardSpec:
        functions, weights = self._trainer.reward_funcs, self._trainer.reward_weights.tolist()
        if any(isinstance(function, torch.nn.Module) for function in functions):
            raise DialogymError("The trainer has a reward model. Give reward, such as 'classifier(model=\"NAME\")'.")
        return [(from_trl(each, self._is_chat), weight) for each, weight in zip(functions, weights, strict=True)]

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
            self.warnings = judge(self._replies(self._before[: len(now)]), self._replies(now), LIVE_ERRORS)["warnings"]
            self._progress.warn(self.warnings)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        after = self._sample(self._prompts, "Sample replies after training")
        self.report = Report(judge(self._replies(self._before), self._replies(after)))
        if state.is_world_process_zero:
            write_json(Path(args.output_dir, "verdict.json"), self.report)
            print_report(self.report)

    def _replies(self, ids: list[list[int]]) -> Replies:
        texts = self._trainer.processing_class.batch_decode(ids, skip_special_tokens=True)
        replies = scored(side_of(self._prompts[: len(ids)], texts, "The model"), self._mix, response_ids=ids)
        return replace(replies, cut=np.array([row[-1] not in self._ends for row in ids]))

    @property
    def _ends(self) -> list[int]:
        tokenizer, config = self._trainer.processing_class, self._trainer.model.generation_config
        return [int(end) for end in np.append(config.eos_token_id, tokenizer.eos_token_id) if end is not None]

    @torch.no_grad()
    def _sample(self, prompts: Sequence[Dialogue], stage: str) -> list[list[int]]:
        """With the same chance each time, and without using up the training's. Every process takes part."""
        trainer, ends, rows = self._trainer, self._ends, []
        args, tokenizer, was_training = trainer.args, trainer.processing_class, trainer.model.training
        unwrapped = import_extra("trl.models", "trl").unwrap_model_for_generation
        sampling = {"do_sample": True, "temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k or 0}
        self._progress.start(stage, len(prompts))
        with unwrapped(trainer.model_wrapped, trainer.accelerator) as model, torch.random.fork_rng():
            model.eval()
            for start in range(0, len(prompts), _BATCH):
                texts = [self._text_of(prompt) for prompt in prompts[start : start + _BATCH]]
                inputs = tokenizer(
                    texts, padding=True, padding_side="left", add_special_tokens=not self._is_chat, return_tensors="pt"
                ).to(args.device)
                torch.manual_seed(args.seed + start)
                written = model.generate(
                    input_ids=inputs.input_ids,
                    attention_mask=inputs.attention_mask,
                    max_new_tokens=args.max_completion_length,
                    eos_token_id=ends,
                    pad_token_id=tokenizer.pad_token_id,
                    **sampling,
                )
                for row in written[:, inputs.input_ids.shape[1] :].tolist():
                    rows.append(row[: len([*takewhile(lambda token: token not in ends, row)]) + 1])
                self._progress.advance(len(texts))
            model.train(was_training)
        return rows

    def _text_of(self, prompt: Dialogue) -> str:
        if not self._is_chat:
            return "\n".join(turns_of(prompt))
        options = self._trainer.args.chat_template_kwargs or {}
        template = self._trainer.processing_class.apply_chat_template
        return template(list(prompt), tokenize=False, add_generation_prompt=True, **options)
