"""The model of a TRL trainer: prompted, sampled and read as that trainer does it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dialogym.corpus.dialogues import Message
from dialogym.errors import import_extra
from dialogym.models.hub import library
from dialogym.models.templates import Template

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class TrlModel:
    """Of a `GRPOTrainer` or an `RLOOTrainer`, whose `processing_class` is a tokenizer or a processor."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, processor = trainer, trainer.processing_class
        self.tokenizer = getattr(processor, "tokenizer", processor)
        own = copy.copy(self.tokenizer)  # the trainer's stays as it is
        own.chat_template = getattr(trainer, "chat_template", None) or processor.chat_template
        self.has_template = bool(own.chat_template)
        if self.has_template and processor is not self.tokenizer:
            own.apply_chat_template = self._apply_in_parts
        keywords = {"tools": getattr(trainer, "tools", None) or None, **trainer.chat_template_kwargs}
        self.template = Template(trainer.model.config, own, keywords)
        self.template.keywords = keywords  # whether the model thinks is the trainer's choice
        self.sampling = self._sampling()
        self.ends = [*trainer.eos_token_ids, *np.atleast_1d(self.sampling["eos_token_id"]).tolist()]

    def _apply_in_parts(self, messages: Sequence[Message], **options: Any) -> str:
        """A processor's template may know content only as a list of parts."""
        parted = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        template = getattr(self.trainer, "chat_template", None)
        return self.trainer.processing_class.apply_chat_template(parted, chat_template=template, **options)

    def _sampling(self) -> dict[str, Any]:
        """A trainer that samples by vLLM has no settings for `generate`, so it gets those that the two share."""
        trainer, args = self.trainer, self.trainer.args
        if not trainer.use_vllm:
            return trainer.generation_kwargs
        shared = {name: (args.generation_kwargs or {}).get(name, getattr(args, name)) for name in _SAMPLING}
        tokens = {"eos_token_id": trainer.eos_token_ids, "pad_token_id": self.tokenizer.pad_token_id}
        return shared | tokens | {"do_sample": True, "max_new_tokens": args.max_completion_length}

    def prompt(self, given: str | Sequence[Message]) -> list[int]:
        return self.tokenizer(given)["input_ids"] if isinstance(given, str) else self.template.prompt(given)

    @contextmanager
    def unwrapped(self) -> Iterator[Any]:
        """The model to `write` with. Meanwhile its own settings for `generate` give way to the trainer's."""
        trainer = self.trainer
        with import_extra("trl.models", "trl").unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
            generation_kwargs=self.sampling,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        ) as model:
            yield model

    @torch.no_grad()
    def write(self, model: Any, prompts: Sequence[list[int]], **options: Any) -> list[list[int]]:
        """The ids that follow each prompt, with the end token if there is one. `options` are those of `generate`."""
        inputs = self.tokenizer.pad({"input_ids": list(prompts)}, padding_side="left", return_tensors="pt")
        config = library().GenerationConfig(**self.sampling, disable_compile=True)
        written = model.generate(**inputs.to(model.device), generation_config=config, **options)
        return [
            ids[: next((place + 1 for place, token in enumerate(ids) if token in self.ends), len(ids))]
            for ids in written[:, inputs["input_ids"].shape[1] :].tolist()
        ]

    def is_cut(self, ids: Sequence[int]) -> bool:
        return bool(ids) and ids[-1] not in (*self.ends, self.tokenizer.pad_token_id)

    def completion(self, prompt: str | Sequence[Message], ids: list[int]) -> str | list[Message]:
        """What the trainer gives its reward functions. Only `GRPOTrainer`, which has tools, parses a reply."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        if isinstance(prompt, str):
            return text
        has_form = any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))
        if has_form and hasattr(self.trainer, "tools"):
            parse = import_extra("trl.chat_template_utils", "trl").parse_response
            return [parse(self.tokenizer, ids, prefix=self.prompt(prompt))]
        return [{"role": "assistant", "content": text}]
