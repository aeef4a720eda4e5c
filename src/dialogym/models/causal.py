"""Any Hugging Face causal language model as the responding agent. It reads the query and the skeleton as a prompt."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest
from dialogym.models.hub import fetch, library
from dialogym.models.language import (
    Subwords,
    TextResponder,
    add_lora,
    cache_argument,
    export,
    gaps,
    packable_length,
    tidy,
)
from dialogym.models.network import FORMAT_VERSION, State
from dialogym.models.packing import pack
from dialogym.models.tokens import pad, trim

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
    cache: Any
    mask: Tensor

    def select(self, rows: Tensor) -> Self:
        self.cache.reorder_cache(rows)
        return replace(self, mask=self.mask[rows])


class CausalLm(TextResponder):
    """Its folder is also a Hugging Face one, with any LoRA weights merged in."""

    kind = "causal-language-model"

    def __init__(self, model: Any, tokenizer: Any, words: int, lora_rank: int = 0) -> None:
        super().__init__()
        self.sizes = {"words": words, "lora_rank": lora_rank}
        self.model, self.subwords = model.eval(), Subwords(model.config, tokenizer, words, LEAD)
        self._adapters: list[Any] = []  # peft's wrapper, out of torch's sight: it changes `model` in place
        self._cache_name, self._packable = cache_argument(model), packable_length(model.config)
        # Most models can take packed rows, and have a plain output layer that can be applied to the wanted tokens
        # alone. One with ALiBi or capped logits, say, cannot. Only a trial against its own forward pass tells.
        for self._lean in (True, False):
            if self._agrees():
                return
        raise DialogymError(
            f"The model {model.name_or_path} ({model.config.model_type}) gives other results in a batch with a "
            "key/value cache than alone, so it cannot be an agent. Choose a transformer, such as distilbert/distilgpt2."
        )

    def train(self, mode: bool = True) -> Self:
        """Never with dropout: it is tuned for less than an epoch."""
        return super().train(False)

    def unfreeze(self) -> Self:
        rank = self.sizes["lora_rank"]
        if not rank:
            return self.requires_grad_()
        self._adapters = [add_lora(self.model, rank)]
        return self.eval()

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return [] if self.sizes["lora_rank"] else list(self.parameters())

    def start_from(self, queries: Sequence[str], skeletons: Sequence[str] | None, repeats: int = 1) -> _Prompts:
        rows = self.subwords.own_ids([*map(prompt, queries, skeletons or [""] * len(queries))], start=True)
        return _Prompts([row[-self.subwords.room :] for row in rows], repeats)

    def logits(self, features: Tensor) -> Tensor:
        return self.subwords.shifted(self.model.get_output_embeddings()(features) if self._lean else features)

    def read(self, state: _Prompts | _Cached, inputs: Tensor) -> tuple[Tensor, _Cached]:
        """One token at a time. The first is `END`, which stands for the prompt."""
        if isinstance(state, _Cached):
            return self._continue(
                self.subwords.to_own(inputs), nn.functional.pad(state.mask, (0, 1), value=1), state.cache
            )
        mask = pad([[1] * len(row) for row in state.ids], self.device).flip(1)
        if not self._packs(state.ids):
            return self._continue(pad([row[::-1] for row in state.ids], self.device).flip(1), mask, None)
        features, places, packed_cache = self._packed(state.ids, state.repeats, use_cache=True)
        index, cache = pad([row[::-1] for row in places], self.device).flip(1), library().DynamicCache()
        for number, layer in enumerate(packed_cache.layers):
            keys, values = (part.transpose(1, 2).flatten(0, 1)[index] for part in (layer.keys, layer.values))
            cache.update(keys.transpose(1, 2), values.transpose(1, 2), number)
        return features[index[:, -1:]], _Cached(cache, mask)

    def follow(self, state: _Prompts, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = (trim(actions) != PAD).nonzero(as_tuple=True)
        counts, own = (actions != PAD).sum(1).tolist(), self.subwords.to_own(actions).tolist()
        sequences = [given + row[: count - 1] for given, row, count in zip(state.ids, own, counts, strict=True)]
        if self._packs(sequences):
            features, places, _ = self._packed(sequences, state.repeats, use_cache=False)
        else:
            ids = pad(sequences, self.device)  # no token attends to the padding after it
            features = (self.model.base_model if self._lean else self.model)(input_ids=ids, use_cache=False)[0].flatten(
                0, 1
            )
            places = [[row * ids.shape[1] + i for i in range(len(tokens))] for row, tokens in enumerate(sequences)]
        wanted = [place for row, count in zip(places, counts, strict=True) for place in row[-count:]]
        return features.index_select(0, torch.tensor(wanted, device=self.device)), rows, columns

    def _packs(self, sequences: list[list[int]]) -> bool:
        return self._lean and max(map(len, sequences)) <= self._packable

    def _packed(self, sequences: list[list[int]], group: int, use_cache: bool) -> tuple[Tensor, list[list[int]], Any]:
        packed = pack(sequences, group, self.device)
        output = self.model.base_model(
            input_ids=packed.ids,
            position_ids=packed.positions,
            attention_mask=packed.attention_mask,
            use_cache=use_cache,
            **{self._cache_name: library().DynamicCache() if use_cache else None},
        )
        return output.last_hidden_state.flatten(0, 1), packed.places, getattr(output, self._cache_name)

    def _continue(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, _Cached]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = (self.model.base_model if self._lean else self.model)(
            input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, **{self._cache_name: cache}
        )
        return output[0][:, -1:], _Cached(getattr(output, self._cache_name), mask)

    @torch.no_grad()
    def _agrees(self) -> bool:
        state = _Prompts([[5, 6, 7, 8], [5, 6, 9]], 2)
        actions = self.subwords.from_own(torch.tensor([[10, 11], [11, 10]], device=self.device))
        alone = [torch.tensor([row], device=self.device) for row in ([5, 6, 7, 8, 10], [5, 6, 9, 11])]
        wanted = self.subwords.shifted(torch.cat([self.model(input_ids=ids).logits[:, -1] for ids in alone]))
        try:
            stepped = self.read(self.read(state, torch.full_like(actions[:, :1], END))[1], actions[:, :1])[0][:, 0]
            found = [self.logits(features) for features in (stepped, self.follow(state, actions)[0][1::2])]
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        spread = float(wanted[:, END].abs().max() + wanted[wanted > wanted.min()].std())
        return all(torch.allclose(logits, wanted, rtol=0, atol=1e-4 * spread) for logits in found)

    def save(self, folder: Path) -> None:
        write_manifest(folder / "model.json", self.kind, FORMAT_VERSION, sizes=self.sizes)
        model = copy.deepcopy(self._adapters[0]).merge_and_unload() if self._adapters else self.model
        export(model, self.subwords.tokenizer, self.subwords.ends, folder)

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        sizes = read_manifest(folder / "model.json", cls.kind, FORMAT_VERSION)["sizes"]
        return cls(*fetch(folder, "causal"), **sizes).eval()
