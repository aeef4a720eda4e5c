"""RGRW: a BERT encoder and a GPT-2 decoder, both frozen, joined by two trained attentions in each block."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from dialogym.corpus.text import PAD
from dialogym.files import read_manifest
from dialogym.models.hub import context_length, open_shell, save_shell
from dialogym.models.language import Subwords, TextResponder, gaps, tidy
from dialogym.models.network import FORMAT_VERSION, State
from dialogym.models.quantized import Product, fp16_layer, has_fp16, has_int8, int8_layer, screened_logits
from dialogym.models.response_weight import ResponseWeight, split_words
from dialogym.models.tokens import pad

_HEAD_SIZE = 64
_SAMPLE = "Well, I think that we could meet at the station on Friday. What do you say?"


class _CrossAttention(nn.Module):
    """Its output starts at zero, so that the untrained model is GPT-2. The memory has no norm: one would undo Eq. 6."""

    def __init__(self, width: int, memory: int, size: int) -> None:
        super().__init__()
        self.heads = size // _HEAD_SIZE if size % _HEAD_SIZE == 0 else 1
        self.norm, self.query = nn.LayerNorm(width), nn.Linear(width, size)
        self.memory, self.output = nn.Linear(memory, 2 * size), nn.Linear(size, width)
        for weight in self.output.parameters():
            nn.init.zeros_(weight)

    def remember(self, memory: Tensor, places: Tensor | None = None) -> Tensor:
        """[B, M, memory] to its keys and values: [B, 2, heads, M, head size].

        Or, to spare the padding, from the real tokens [N, memory], and the `places` [B, M] of each among them.
        """
        both = self.memory(memory) if places is None else nn.functional.embedding(places, self.memory(memory))
        return both.unflatten(-1, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)


@dataclass(frozen=True)
class RgrwState(State):
    """Keys and values are [B, 2, heads, tokens, head size]."""

    memories: tuple[Tensor, ...]
    """Those of each cross-attention, in the order of their use."""
    masks: tuple[Tensor, ...]
    """The real tokens of each of a block's memories."""
    past: tuple[Tensor, ...] = ()
    """Those of each block's self-attention."""
    sharing: int = 1
    """How many rows in a row, such as the beams of a query, share one row of `memories` and `masks`."""

    def select(self, rows: Tensor) -> Self:
        owners = rows // self.sharing
        kept, counts = owners.unique_consecutive(return_counts=True)
        kept, sharing = (kept, int(counts[0])) if len(counts.unique()) == 1 else (owners, 1)
        state = replace(self, past=tuple(part.index_select(0, rows) for part in self.past), sharing=sharing)
        if kept.equal(torch.arange(len(self.masks[0]), device=kept.device)):
            return state
        return replace(state, memories=tuple(m[kept] for m in self.memories), masks=tuple(m[kept] for m in self.masks))


class Rgrw(TextResponder):
    """Without `weight`, it is the ablation "− RW", and without `plain_attention`, "− EDA".

    `unfrozen` numbers the GPT-2 blocks that are trained too.
    """

    kind = "rgrw"

    def __init__(
        self,
        encoder: tuple[Any, Any],
        decoder: tuple[Any, Any],
        weight: ResponseWeight | None,
        words: int,
        cross_size: int,
        plain_attention: bool = True,
        unfrozen: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.sizes = {"words": words, "cross_size": cross_size, "plain_attention": plain_attention}
        self.sizes["unfrozen"] = list(unfrozen)
        (self.encoder, self.tokenizer), self.decoder, self.weight = encoder, decoder[0], weight
        self.subwords = Subwords(self.decoder.config, decoder[1], words)
        self._room = min(context_length(self.encoder.config) // 2 - 1, 126)
        if self.decoder.config.activation_function == "gelu_new":  # the same function, in one pass and not eight
            for block in self.decoder.transformer.h:
                block.mlp.act = nn.GELU("tanh")
        self._each = int(plain_attention) + int(weight is not None)
        widths = self.decoder.config.hidden_size, self.encoder.config.hidden_size
        count = self._each * len(self.decoder.transformer.h)
        self.attentions = nn.ModuleList(_CrossAttention(*widths, cross_size) for _ in range(count))

    def train(self, mode: bool = True) -> Self:
        """Training mode would turn dropout on in the frozen layers."""
        return super().train(False)

    def unfreeze(self) -> Self:
        self.requires_grad_(False).attentions.requires_grad_()
        for weight in self.pretrained_parameters():
            weight.requires_grad_()
        return self

    def pretrained_parameters(self) -> list[nn.Parameter]:
        return [p for number in self.sizes["unfrozen"] for p in self.decoder.transformer.h[number].parameters()]

    def start_from(self, queries: Sequence[str], skeletons: Sequence[str] | None, repeats: int = 1) -> RgrwState:
        """A skeleton is read after its query and a separator. Only the query has response weights."""
        asked = self.query_ids(queries)
        return self.start_with(self.encode(asked, skeletons), self.weigh(asked))

    def query_ids(self, queries: Iterable[str]) -> list[list[int]]:
        rows = self.tokenizer([*map(tidy, queries)], add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return [row[-self._room :] for row in rows]

    @torch.no_grad()
    def encode(self, asked: Sequence[list[int]], skeletons: Sequence[str] | None = None) -> list[Tensor]:
        """BERT's states for each row of `query_ids`: [tokens, width]."""
        tokenizer = self.tokenizer
        rows = [[tokenizer.cls_token_id, *row, tokenizer.sep_token_id] for row in asked]
        if skeletons is not None:
            hints = tokenizer([gaps(text, tokenizer.mask_token) for text in skeletons], add_special_tokens=False)
            rows = [[*row, *hint[: self._room], row[-1]] for row, hint in zip(rows, hints["input_ids"], strict=True)]
        real = pad([[1] * len(row) for row in rows], self.device)
        states = self.encoder(input_ids=pad(rows, self.device), attention_mask=real).last_hidden_state
        return [own[: len(row)] for own, row in zip(states, rows, strict=True)]

    @torch.no_grad()
    def weigh(self, asked: Sequence[list[int]]) -> list[Tensor]:
        """The response weights for each row of `query_ids`, [1 + tokens]; or none, in the ablation."""
        if self.weight is None:
            return []
        return [own[: 1 + len(row)] for own, row in zip(self.weight(asked)[0], asked, strict=True)]

    def start_with(self, states: Sequence[Tensor], weights: Sequence[Tensor]) -> RgrwState:
        """From what `encode` and `weigh` gave."""
        sources = [list(states)] if self.sizes["plain_attention"] else []
        if self.weight is not None:
            sources.append([a[:, None] * own[: len(a)] for a, own in zip(weights, states, strict=True)])  # Eq. 6
        masks = [pad([[1] * len(own) for own in source], self.device).bool() for source in sources]
        packed = [
            (torch.cat(source).to(self.device, torch.float32), mask.flatten().cumsum(0).view_as(mask) - 1)
            for source, mask in zip(sources, masks, strict=True)
        ]
        crosses: Any = self.attentions
        memories = (cross.remember(*packed[place % self._each]) for place, cross in enumerate(crosses))
        return RgrwState(tuple(memories), tuple(mask[:, None, None] for mask in masks))

    def read(self, state: RgrwState, inputs: Tensor) -> tuple[Tensor, RgrwState]:
        """The hidden states are those of the real tokens alone, [N, width], and are padded only to attend."""
        body, (batch, count) = self.decoder.transformer, inputs.shape
        before = state.past[0].shape[3] if state.past else 0
        places = torch.arange(before + count, device=inputs.device)
        real = (inputs != PAD).flatten().nonzero().squeeze(1) if count > 1 and (inputs == PAD).any() else None

        def gather(values: Tensor) -> Tensor:
            return values.flatten(0, 1) if real is None else values.flatten(0, 1).index_select(0, real)

        def spread(values: Tensor) -> Tensor:
            if real is not None:
                values = values.new_zeros(batch * count, values.shape[1]).index_copy(0, real, values)
            return values.view(batch, count, -1)

        def attend(queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
            # The rows that share a memory attend to it together.
            queries = queries.reshape(len(memory), -1, memory.shape[2], memory.shape[4]).transpose(1, 2)
            keys, values = memory.unbind(1)
            return gather(scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2))

        hidden, past = gather(body.wte(self.subwords.to_own(inputs)) + body.wpe(places[before:])), []
        for number, block in enumerate(body.h):
            projected = spread(block.attn.c_attn(block.ln_1(hidden))).unflatten(-1, (3, body.config.n_head, -1))
            own = projected[:, :, 1:].permute(0, 2, 3, 1, 4)
            past.append(torch.cat([state.past[number], own], 3) if state.past else own)
            earlier = places <= places[before:, None]
            hidden = hidden + block.attn.c_proj(attend(projected[:, :, 0].flatten(2), past[-1], earlier))
            for place, mask in enumerate(state.masks, number * self._each):
                cross: Any = self.attentions[place]
                queries = spread(cross.query(cross.norm(hidden)))
                hidden = hidden + cross.output(attend(queries, state.memories[place], mask))
            hidden = hidden + block.mlp(block.ln_2(hidden))
        return spread(body.ln_f(hidden)), replace(state, past=tuple(past))

    def logits(self, features: Tensor) -> Tensor:
        return self.subwords.shifted(self.decoder.lm_head(features))

    def training_products(self) -> Mapping[nn.Module, Product]:
        """For `quantized.replacing`, where this machine has them: the frozen layers of GPT-2's blocks in 8 bits."""
        frozen = [layer for layer in self._block_layers() if not layer.weight.requires_grad]
        return {layer: int8_layer(layer.weight, layer.bias) for layer in frozen} if has_int8(self.device) else {}

    @torch.no_grad()
    def decoding_products(self) -> Mapping[nn.Module, Product]:
        """For `quantized.replacing`, while no weight changes. A step for one query is bound by reading the weights."""
        head, products = self.decoder.lm_head, {}
        if has_fp16(self.device):
            crosses: Any = self.attentions
            weights = {layer: layer.weight.T for layer in self._block_layers()}
            weights |= {layer: layer.weight for cross in crosses for layer in (cross.query, cross.output)}
            products = {layer: fp16_layer(weight, layer.bias) for layer, weight in weights.items()}
        if has_int8(self.device):
            features = self.follow(self.start_from([_SAMPLE], None), self.subwords.encode([_SAMPLE]))[0]
            products[head] = screened_logits(head.weight, features.abs().mean(0))
        return products

    def _block_layers(self) -> list[Any]:
        """GPT-2 keeps their weights as [inputs, outputs]."""
        blocks = self.decoder.transformer.h
        return [layer for b in blocks for layer in (b.attn.c_attn, b.attn.c_proj, b.mlp.c_fc, b.mlp.c_proj)]

    @torch.no_grad()
    def encoder_attention(self, words: Sequence[str]) -> np.ndarray:
        """The attention that each word gets in BERT's last layer, as the mean over heads, positions and subwords."""
        encoder = copy.deepcopy(self.encoder)
        encoder.set_attn_implementation("eager")  # the fused kind gives no weights
        tokenizer, (split,) = self.tokenizer, split_words(self.tokenizer, [words])
        ids = [tokenizer.cls_token_id, *split.ids[: context_length(encoder.config) - 2], tokenizer.sep_token_id]
        attentions = encoder(input_ids=pad([ids], self.device), output_attentions=True).attentions
        weights = attentions[-1].mean((0, 1, 2))[1:-1]
        return split.word_means((weights / weights.sum()).cpu().numpy())

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_shell(self.encoder, self.tokenizer, folder / "encoder")
        save_shell(self.decoder, self.subwords.tokenizer, folder / "decoder")
        if self.weight is not None:
            (folder / "response-weight").mkdir()
            self.weight.save(folder / "response-weight")

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        read_manifest(folder / "model.json", cls.kind, FORMAT_VERSION)
        weight = ResponseWeight.load(folder / "response-weight") if (folder / "response-weight").is_dir() else None
        encoder, decoder = open_shell(folder / "encoder"), open_shell(folder / "decoder", "ForCausalLM")
        return super().load(folder, encoder=encoder, decoder=decoder, weight=weight)
