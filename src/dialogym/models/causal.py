"""Any Hugging Face causal language model as the responding agent. It reads the query and the skeleton as a prompt."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from dialogym.corpus.text import PAD
from dialogym.files import read_manifest, write_manifest
from dialogym.models.hub import fetch
from dialogym.models.language import Subwords, TextResponder, export, gaps, tidy
from dialogym.models.lora import add_lora, merge_lora
from dialogym.models.network import FORMAT_VERSION, State
from dialogym.models.packing import Reader, Reading
from dialogym.models.tokens import trim

LEAD = "B:"


def prompt(query: str, skeleton: str) -> str:
    """What the model continues, with a space and the response. `skeleton` has `<blank>` or `_` for its blanks."""
    return f"A: {tidy(query)}\nHint: {gaps(skeleton, '_')}\n{LEAD}"


@dataclass(frozen=True)
class _Prompts(State):
    ids: list[list[int]]
    repeats: int


@dataclass(frozen=True)
class _Cached(State):
    reading: Reading

    def select(self, rows: Tensor) -> Self:
        self.reading.select(rows)
        return self


class CausalLm(TextResponder):
    """Its folder is also a Hugging Face one, with any LoRA weights merged in."""

    kind = "causal-language-model"

    def __init__(self, model: Any, tokenizer: Any, words: int, lora_rank: int = 0) -> None:
        super().__init__()
        self.sizes = {"words": words, "lora_rank": lora_rank}
        self.model, self.subwords = model.eval(), Subwords(model.config, tokenizer, words, LEAD)
        self._adapters: list[Any] = []  # peft's wrapper, out of torch's sight: it changes `model` in place
        self._reader = Reader(self.model)

    def train(self, mode: bool = True) -> Self:
        """Never with dropout: it is tuned for less than an epoch."""
        return super().train(False)

    def unfreeze(self) -> Self:
        rank = self.sizes["lora_rank"]
        if not rank:
            return self.requires_grad_()
        self._adapters = [add_lora(self.model, rank, everywhere=True)]  # as the stored checkpoints have it
        return self.eval()

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return [] if self.sizes["lora_rank"] else list(self.parameters())

    def start_from(self, queries: Sequence[str], skeletons: Sequence[str] | None, repeats: int = 1) -> _Prompts:
        rows = self.subwords.own_ids([*map(prompt, queries, skeletons or [""] * len(queries))], start=True)
        return _Prompts([row[-self.subwords.room :] for row in rows], repeats)

    def logits(self, features: Tensor) -> Tensor:
        return self.subwords.shifted(self._reader.logits(features))

    def read(self, state: _Prompts | _Cached, inputs: Tensor) -> tuple[Tensor, _Cached]:
        """One token at a time. The first is `END`, which stands for the prompt."""
        if isinstance(state, _Cached):
            return state.reading.extend(self.subwords.to_own(inputs[:, 0]))[:, None], state
        growth = self.subwords.max_length
        reading = self._reader.reading(max(map(len, state.ids)) + growth, growth)
        return reading.start(state.ids, state.repeats)[:, None], _Cached(reading)

    def follow(self, state: _Prompts, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = (trim(actions) != PAD).nonzero(as_tuple=True)
        counts, own = (actions != PAD).sum(1).tolist(), self.subwords.to_own(actions).tolist()
        sequences = [given + row[: count - 1] for given, row, count in zip(state.ids, own, counts, strict=True)]
        return self._reader.reading(max(map(len, sequences))).follow(sequences, counts, state.repeats), rows, columns

    def save(self, folder: Path) -> None:
        write_manifest(folder / "model.json", self.kind, FORMAT_VERSION, sizes=self.sizes)
        model = merge_lora(copy.deepcopy(self._adapters[0])) if self._adapters else self.model
        export(model, self.subwords.tokenizer, self.subwords.ends, folder)

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        sizes = read_manifest(folder / "model.json", cls.kind, FORMAT_VERSION)["sizes"]
        return cls(*fetch(folder, "causal"), **sizes).eval()
