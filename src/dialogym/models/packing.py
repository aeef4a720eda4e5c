"""Running a causal transformer on many sequences: packed into trees, with no padding, or as the model pads them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.models.hub import library
from dialogym.models.language import cache_argument
from dialogym.models.tokens import pad

_PACKED_ROW = 256  # attention costs more in longer rows, and shorter ones are filled less evenly


class Packed(NamedTuple):
    ids: Tensor
    positions: Tensor
    """Like `ids`, [rows, width]: each token's place in its own sequence."""
    visible: Tensor
    """bool [rows, width, all columns so far]: the tokens that each may attend to."""
    places: list[list[int]]
    """For each sequence, where its tokens lie in the flattened rows."""

    @property
    def attention_mask(self) -> Tensor:
        """As transformers takes it."""
        return torch.where(self.visible, 0.0, -1e9)[:, None]


class Trees:
    """Each row is a tree of tokens, in which a path from the root is a sequence. A token is known by its column.

    Sequences may be added several times, as a key/value cache grows. Each time, `take` gives the new columns.
    """

    def __init__(self, rows: int) -> None:
        self.width = 0
        """The columns that were taken."""
        self._children: list[dict[tuple[int, int], int]] = [{} for _ in range(rows)]
        self._nodes: list[list[tuple[int, int, int]]] = [[] for _ in range(rows)]  # token, position, ancestors as bits

    def add(self, row: int, tokens: Sequence[int], after: int = -1) -> list[int]:
        """The columns of `tokens`, which follow the column `after`. Those that the row has already are not added."""
        children, nodes, columns = self._children[row], self._nodes[row], []
        for token in tokens:
            column = children.setdefault((after, token), len(nodes))
            if column == len(nodes):
                _, position, ancestors = nodes[after] if after >= 0 else (0, -1, 0)
                nodes.append((token, position + 1, ancestors | 1 << column))
            columns.append(after := column)
        return columns

    def best_row(self, tokens: Sequence[int]) -> int:
        """The row that has most of `tokens` already."""

        def known(row: int) -> int:
            after = -1
            for place, token in enumerate(tokens):
                if (after := self._children[row].get((after, token), -1)) < 0:
                    return place
            return len(tokens)

        return max(range(len(self._nodes)), key=known)

    def take(self, device: torch.device) -> Packed:
        """What was added since the last time. Rows are padded with tokens that see only themselves."""
        start, self.width = self.width, max(map(len, self._nodes))
        for nodes in self._nodes:
            nodes += [(0, 0, 1 << column) for column in range(len(nodes), self.width)]
        new, size = [nodes[start:] for nodes in self._nodes], self.width // 8 + 1
        table = torch.tensor([[node[:2] for node in nodes] for nodes in new], device=device).view(len(new), -1, 2)
        bits = np.frombuffer(b"".join(node[2].to_bytes(size, "little") for nodes in new for node in nodes), np.uint8)
        visible = np.unpackbits(bits.reshape(len(new), self.width - start, size), -1, self.width, "little")
        return Packed(table[..., 0], table[..., 1], torch.from_numpy(visible).to(device).bool(), [])


def spread(sizes: Sequence[int], room: int) -> list[int]:
    """A row for each thing of these sizes, so that the rows are even and hold about `room`."""
    filled, rows = [0] * min(math.ceil(sum(sizes) / room), len(sizes)), [0] * len(sizes)
    for thing in sorted(range(len(sizes)), key=lambda thing: -sizes[thing]):
        rows[thing] = filled.index(min(filled))
        filled[rows[thing]] += sizes[thing]
    return rows


def pack(sequences: Sequence[list[int]], group: int, device: torch.device, room: int = _PACKED_ROW) -> Packed:
    """Each `group` sequences in a row stay together. Sequences in one row share their common prefixes."""
    groups, sizes = [sequences[start : start + group] for start in range(0, len(sequences), group)], []
    for members in groups:
        alone = Trees(1)
        sizes.append(1 + max(max(alone.add(0, tokens)) for tokens in members))
    rows = spread(sizes, room)
    trees = Trees(max(rows) + 1)
    added = [(row, trees.add(row, tokens)) for row, members in zip(rows, groups, strict=True) for tokens in members]
    packed = trees.take(device)
    return packed._replace(places=[[row * trees.width + column for column in columns] for row, columns in added])


_ROW = 640
"""Tokens in a packed row. Each attends to its whole row, so attention costs more in longer ones."""


class PackedReading:
    """A prefix is read once, whether samples share a prompt, prompts a system message, or a turn the earlier ones."""

    def __init__(self, model: Any, growth: int = 0) -> None:
        """`growth` is how many tokens each sequence is expected to gain in all, for choosing the number of rows."""
        self._model, self._growth, self._cache = model, growth, library().DynamicCache()
        self._trees: Trees | None = None
        self._features: list[Tensor] = []
        self._tips: list[tuple[int, int]] = []

    def start(self, prompts: Sequence[list[int]]) -> Tensor:
        """The features [prompts, width] of the next token of each. What earlier calls have read is reused."""
        if self._trees is None:
            most = max(_ROW // max(self._growth, 1), 1)
            runs = [list(same) for _, same in groupby(prompts)]
            groups = [run[start : start + most] for run in runs for start in range(0, len(run), most)]
            chosen = spread([len(group[0]) + len(group) * self._growth for group in groups], _ROW)
            rows = [row for row, group in zip(chosen, groups, strict=True) for _ in group]
            self._trees = Trees(max(rows) + 1)
        else:
            rows = [*map(self._trees.best_row, prompts)]
        return self._read([(row, self._trees.add(row, ids)[-1]) for row, ids in zip(rows, prompts, strict=True)])

    def extend(self, kept: list[int], tokens: list[int]) -> Tensor:
        """Give some of the last call's sequences one more token each, and drop the others."""
        assert self._trees is not None
        tips = zip((self._tips[place] for place in kept), tokens, strict=True)
        return self._read([(row, self._trees.add(row, [token], column)[0]) for (row, column), token in tips])

    def _read(self, tips: list[tuple[int, int]]) -> Tensor:
        assert self._trees is not None
        if max(column for _, column in tips) >= self._trees.width:
            self._features += self._run(self._trees.take(self._model.device), self._cache).unbind(1)
        self._tips = tips
        return torch.stack([self._features[column][row] for row, column in tips])

    def follow(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> Tensor:
        """In one pass and with no cache: the features after each of the last `counts` tokens of each sequence."""
        group = max(len(sequences) * _ROW // sum(counts), 1)
        packed = pack(sequences, group, self._model.device, _ROW)
        wanted = [place for places, count in zip(packed.places, counts, strict=True) for place in places[-count:]]
        return self._run(packed, None).flatten(0, 1).index_select(0, packed.ids.new_tensor(wanted))

    def logits(self, features: Tensor) -> Tensor:
        return self._model.get_output_embeddings()(features)

    def states(self, features: Tensor) -> Tensor:
        return features

    def _run(self, packed: Packed, cache: Any) -> Tensor:
        with _shared_keys(self._model.config):
            return self._model.base_model(
                input_ids=packed.ids,
                position_ids=packed.positions,
                attention_mask=packed.attention_mask.to(self._model.dtype),
                use_cache=cache is not None,
                **{cache_argument(self._model): cache},
            )[0]


@contextmanager
def _shared_keys(config: Any) -> Iterator[None]:
    """Given a mask, transformers copies the keys for each head that shares them. That slows a long talk most."""
    usual, heads = config._attn_implementation, getattr(config, "num_key_value_heads", None)
    if usual == "sdpa" and heads and heads < config.num_attention_heads:
        library().AttentionInterface.register("shared_keys", _attend)
        config._attn_implementation = "shared_keys"
    try:
        yield
    finally:
        config._attn_implementation = usual


def _attend(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **given: Any) -> tuple[Tensor, None]:
    """The heads that share keys are taken as one head with more tokens. `query` is [rows, heads, tokens, width]."""
    folded = query.unflatten(1, (key.shape[1], -1))
    mask = mask.repeat(1, 1, folded.shape[2], 1)
    mixed = nn.functional.scaled_dot_product_attention(
        folded.flatten(2, 3), key, value, mask, scale=given.get("scaling")
    )
    return mixed.unflatten(2, folded.shape[2:4]).flatten(1, 2).transpose(1, 2).contiguous(), None


class PaddedReading:
    """For windowed attention, ALiBi, capped logits and the like. Its features are the states, and then the logits."""

    def __init__(self, model: Any, growth: int = 0) -> None:
        self._model, self._width = model, model.get_output_embeddings().weight.shape[1]

    def start(self, prompts: Sequence[list[int]]) -> Tensor:
        self._cache, self._mask = None, pad([[1] * len(ids) for ids in prompts], self._model.device).flip(1)
        return self._read(pad([ids[::-1] for ids in prompts], self._model.device).flip(1))

    def extend(self, kept: list[int], tokens: list[int]) -> Tensor:
        if len(kept) < len(self._mask):
            self._cache.reorder_cache(self._mask.new_tensor(kept))  # type: ignore[attr-defined]
        self._mask = nn.functional.pad(self._mask[kept], (0, 1), value=1)
        return self._read(self._mask.new_tensor(tokens)[:, None])

    def _read(self, ids: Tensor) -> Tensor:
        name, positions = cache_argument(self._model), (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        given = {"attention_mask": self._mask, "position_ids": positions, name: self._cache, "logits_to_keep": 1}
        output = self._model(input_ids=ids, use_cache=True, output_hidden_states=True, **given)
        self._cache = getattr(output, name)
        return torch.cat([output.hidden_states[-1][:, -1], output.logits[:, -1]], -1)

    def follow(self, sequences: Sequence[list[int]], counts: Sequence[int]) -> Tensor:
        ids = pad(sequences, self._model.device)  # no token attends to the padding after it
        output = self._model(input_ids=ids, use_cache=False, output_hidden_states=True)
        ends = zip(map(len, sequences), counts, strict=True)
        wanted = [
            row * ids.shape[1] + place for row, (end, count) in enumerate(ends) for place in range(end - count, end)
        ]
        return torch.cat([part.flatten(0, 1)[wanted] for part in (output.hidden_states[-1], output.logits)], -1)

    def logits(self, features: Tensor) -> Tensor:
        return features[:, self._width :].clone()

    def states(self, features: Tensor) -> Tensor:
        return features[:, : self._width]


Reading = PackedReading | PaddedReading


def alike_groups(sequences: Sequence[list[int]]) -> Iterator[list[int]]:
    """The numbers of sequences that begin alike, in groups that each fill about one packed row."""
    group, trees = list[int](), Trees(1)
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        group.append(number)
        if trees.add(0, sequences[number])[-1] >= _ROW:
            yield group
            group, trees = [], Trees(1)
    if group:
        yield group


@torch.no_grad()
def is_faithful(model: Any, kind: type[Reading]) -> bool:
    """Whether a way of reading gives the model's own logits. No configuration tells that, so it is tried."""
    sequences, reading = [[5, 6, 7, 8, 10], [5, 6, 9, 11]], kind(model, 1)
    alone = [torch.tensor([ids], device=model.device) for ids in sequences]
    wanted = torch.cat([model(input_ids=ids).logits[:, -1] for ids in alone]).float()
    try:
        if kind is PackedReading:  # a cap on the logits changes small ones too little for the test below
            own = model(input_ids=alone[0]).logits
            if not torch.equal(own, reading.logits(model.base_model(input_ids=alone[0])[0]).to(own.dtype)):
                return False
        reading.start([ids[:-1] for ids in sequences])
        found = [reading.logits(f) for f in (reading.extend([0, 1], [10, 11]), reading.follow(sequences, [1, 1]))]
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return False
    tolerance = float(wanted.abs().max()) * (2e-4 if model.dtype == torch.float32 else 0.05)
    return all(torch.allclose(logits.float(), wanted, rtol=0, atol=tolerance) for logits in found)
