"""Running a causal transformer on many sequences: packed into trees, with no padding, or as the model pads them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.errors import DialogymError
from dialogym.models.devices import release_memory
from dialogym.models.hub import cache_argument, library, packable_length
from dialogym.models.tokens import pad

_ROW = 640
"""Tokens in a packed row. Each attends to its whole row, so attention costs more in longer ones."""
_DOUBLING_ROW = 2000  # about the length at which attention costs as much as all the rest
_SPARE_COLUMNS = 64
Watcher = Callable[[list[int]], AbstractContextManager[Any]]
"""Surrounds each packed pass through the model, and is given the `keys` of its tokens."""


class Packed(NamedTuple):
    ids: Tensor
    positions: Tensor
    """Like `ids`, [rows, width]: each token's place in its own sequence."""
    visible: Tensor
    """bool [rows, width, all columns so far]: the tokens that each may attend to."""
    keys: list[int]
    """For each token of the flattened rows, a hash of its sequence so far."""


class Trees:
    """Each row is a tree of tokens, in which a path from the root is a sequence. A token is known by its column.

    Sequences may be added several times, as a key/value cache grows. Each time, `take` gives the new columns.
    """

    def __init__(self, rows: int) -> None:
        self.width = 0
        """The columns that were taken."""
        self._children: list[dict[tuple[int, int], int]] = [{} for _ in range(rows)]
        self._nodes: list[list[tuple[int, ...]]] = [[] for _ in range(rows)]  # token, position, ancestors as bits, key

    def add(self, row: int, tokens: Sequence[int], after: int = -1) -> list[int]:
        """The columns of `tokens`, which follow the column `after`. Those that the row has already are not added."""
        children, nodes, columns = self._children[row], self._nodes[row], []
        for token in tokens:
            column = children.setdefault((after, token), len(nodes))
            if column == len(nodes):
                _, position, ancestors, key = nodes[after] if after >= 0 else (0, -1, 0, 0)
                nodes.append((token, position + 1, ancestors | 1 << column, hash((key, token))))
            columns.append(after := column)
        return columns

    def keep(self, rows: Sequence[int]) -> None:
        self._children, self._nodes = [self._children[row] for row in rows], [self._nodes[row] for row in rows]

    def key(self, row: int, column: int) -> int:
        return self._nodes[row][column][3]

    def places(self) -> dict[int, tuple[int, int]]:
        """For each key, a row and a column that have it."""
        return {node[3]: (row, column) for row, nodes in enumerate(self._nodes) for column, node in enumerate(nodes)}

    def take(self, device: torch.device) -> Packed:
        """What was added since the last time. A row is padded with copies of its first token."""
        start, self.width = self.width, max(map(len, self._nodes))
        for nodes in self._nodes:
            nodes += [(nodes[0][0], 0, 1 << column, nodes[0][3]) for column in range(len(nodes), self.width)]
        new, shape = (
            [node for nodes in self._nodes for node in nodes[start:]],
            (len(self._nodes), self.width - start, -1),
        )
        table = torch.tensor([node[:2] for node in new], device=device).view(shape)
        bits = np.frombuffer(b"".join(node[2].to_bytes(self.width // 8 + 1, "little") for node in new), np.uint8)
        visible = torch.from_numpy(np.unpackbits(bits.reshape(shape), -1, self.width, "little"))
        return Packed(table[..., 0], table[..., 1], visible.to(device).bool(), [node[3] for node in new])


def planted(groups: Sequence[Sequence[list[int]]], growth: int = 0) -> tuple[Trees, list[tuple[int, list[int]]]]:
    """Trees that hold each group in one row, and each sequence's row and columns. Each will gain `growth` tokens."""

    def size(group: Sequence[list[int]]) -> int:
        alone = Trees(1)
        return 1 + max(alone.add(0, tokens)[-1] for tokens in group) + len(group) * growth

    def spread(count: int) -> tuple[float, list[int]]:
        filled, rows = [0] * count, [0] * len(sizes)
        for group in sorted(range(len(sizes)), key=lambda group: -sizes[group]):
            rows[group] = filled.index(min(filled))
            filled[rows[group]] += sizes[group]
        return count * max(filled) * (_DOUBLING_ROW + max(filled)), rows

    sizes = [*map(size, groups)]
    usual = min(math.ceil(sum(sizes) / _ROW), len(sizes))
    rows = min(map(spread, range(max(usual - 2, 1), usual + 3)))[1]  # the cheapest, with its padding and attention
    trees = Trees(max(rows) + 1)
    return trees, [(row, trees.add(row, tokens)) for row, group in zip(rows, groups, strict=True) for tokens in group]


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


def _split(sequences: Sequence[list[int]], size: int) -> list[Sequence[list[int]]]:
    return [sequences[start : start + size] for start in range(0, len(sequences), size)]


class PackedReading:
    """A prefix is read once, whether samples share a prompt, prompts a system message, or a turn the earlier ones."""

    def __init__(self, model: Any, growth: int = 0, watcher: Watcher = nullcontext) -> None:
        """`growth` is how many tokens each sequence is expected to gain in all, for choosing the number of rows."""
        self._model, self._growth, self._watcher, self._cache = model, growth, watcher, _growing_cache()
        self._trees, self._features, self._tips = Trees(0), list[Tensor](), list[tuple[int, int]]()
        self.keys: list[int] = []
        """Those of the tokens whose features were last given."""

    def start(self, prompts: Sequence[list[int]], group: int = 0) -> Tensor:
        """The features [prompts, width] of the next token of each. What the last call has read is reused.

        Each `group` prompts in a row are kept together, or by default those that are the same.
        """
        most = max(_ROW // max(self._growth, 1), 1)
        runs = _split(prompts, group) if group else [list(same) for _, same in groupby(prompts)]
        earlier = self._trees.places()
        self._trees, places = planted([part for run in runs for part in _split(run, most)], self._growth)
        known = [sum(self._trees.key(row, column) in earlier for column in own) for row, own in places if earlier]
        if known and all(known):
            self._trees = Trees(1 + max(row for row, _ in places))
            for (row, _), ids, count in zip(places, prompts, known, strict=True):
                self._trees.add(row, ids[:count])
            self._carry_over(earlier, self._trees.take(self._model.device))
            places = [(row, self._trees.add(row, ids)) for (row, _), ids in zip(places, prompts, strict=True)]
        else:
            self._cache.layers, self._features = [], []
        return self._read([(row, columns[-1]) for row, columns in places])

    def _carry_over(self, earlier: dict[int, tuple[int, int]], kept: Packed) -> None:
        """Move what was read of `kept` to its new places. Later tokens would pay for any padding and finished talks."""
        row, column = kept.ids.new_tensor([earlier[key] for key in kept.keys]).T.unflatten(1, kept.ids.shape)
        for layer in self._cache.layers:
            parts = [part[row, :, column].transpose(1, 2) for part in (layer.keys, layer.values)]
            layer.keys = layer.values = parts[0].new_empty(0)
            layer.update(*parts)
            release_memory()
        self._features = [*torch.stack(self._features, 1)[row, column].unbind(1)]

    def select(self, kept: Tensor) -> None:
        """Go on with these of the last call's sequences. One may be named twice."""
        self._tips = [self._tips[place] for place in kept.tolist()]

    def forget_others(self) -> None:
        """Drop the rows in which no sequence goes on, once those are a quarter of all. Attention reads every row."""
        rows = sorted({row for row, _ in self._tips})
        if len(rows) <= 0.75 * len(self._features[0]):
            kept = torch.tensor(rows, device=self._model.device)
            self._trees.keep(rows)
            self._cache.batch_select_indices(kept)
            self._features = [*torch.stack(self._features)[:, kept]]
            self._tips = [(rows.index(row), column) for row, column in self._tips]

    def extend(self, tokens: Tensor) -> Tensor:
        """Give each sequence one more token."""
        tips = zip(self._tips, tokens.tolist(), strict=True)
        return self._read([(row, self._trees.add(row, [token], column)[0]) for (row, column), token in tips])

    def _read(self, tips: list[tuple[int, int]]) -> Tensor:
        if max(column for _, column in tips) >= self._trees.width:
            with _shared_keys(self._model.config):
                self._features += self._run(self._trees, self._cache).unbind(1)
        self._tips, self.keys = tips, [self._trees.key(*tip) for tip in tips]
        return torch.stack([self._features[column][row] for row, column in tips])

    def follow(self, sequences: Sequence[list[int]], counts: Sequence[int], group: int = 0) -> Tensor:
        """In one pass and with no cache: the features after each of the last `counts` tokens of each sequence."""
        trees, places = planted(_split(sequences, group or max(len(sequences) * _ROW // sum(counts), 1)))
        wanted = [(row, column) for (row, own), count in zip(places, counts, strict=True) for column in own[-count:]]
        features, self.keys = self._run(trees, None).flatten(0, 1), [trees.key(*place) for place in wanted]
        flat = [row * trees.width + column for row, column in wanted]
        return features.index_select(0, torch.tensor(flat, device=features.device))

    def _run(self, trees: Trees, cache: Any) -> Tensor:
        packed = trees.take(self._model.device)
        with self._watcher(packed.keys):
            return self._model.base_model(
                input_ids=packed.ids,
                position_ids=packed.positions,
                attention_mask=torch.where(packed.visible, 0.0, -1e9)[:, None].to(self._model.dtype),
                use_cache=cache is not None,
                **{cache_argument(self._model): cache},
            )[0]


def _growing_cache() -> Any:
    """transformers' own copies all keys and values for each new token, which is most of a long reply's cost."""
    cache = library().DynamicCache()
    cache.layer_class_to_replicate = _growing_layer()
    return cache


@functools.cache
def _growing_layer() -> type:
    def appended(old: Tensor, new: Tensor) -> Tensor:
        """`old` is the first columns of a larger tensor, while that has room."""
        known, whole = old.shape[-2] if old.numel() else 0, old._base
        size = known + new.shape[-2]
        if whole is None or whole.shape[-2] < size:
            whole = new.new_empty(*new.shape[:-2], size + _SPARE_COLUMNS, new.shape[-1])
            whole[..., :known, :] = old if known else 0
        whole[..., known:size, :] = new
        return whole[..., :size, :]

    def update(layer: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = appended(layer.keys, keys), appended(layer.values, values)
        return layer.keys, layer.values

    return type("GrowingLayer", (library().DynamicLayer,), {"update": update})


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
    """For windowed attention, ALiBi, capped logits and the like. Its features are the states, and then the logits.

    It never needs to know a token that it is given, so it also serves for writing on a GPU.
    """

    def __init__(self, model: Any) -> None:
        self._model, self.keys = model, list[int]()

    def start(self, prompts: Sequence[list[int]], group: int = 0) -> Tensor:
        distinct = {ids: place for place, ids in enumerate(dict.fromkeys(map(tuple, prompts)))}
        self._cache: Any = None
        self._mask = pad([[1] * len(ids) for ids in distinct], self._model.device).flip(1)
        features = self._read(pad([ids[::-1] for ids in distinct], self._model.device).flip(1))
        for layer in getattr(self._cache, "layers", ()):
            with suppress(AttributeError):  # a hybrid model's recurrent layers always are
                layer.is_compileable = True  # or transformers reads the mask back at each token, to try to drop it
        self.select(rows := self._mask.new_tensor([distinct[tuple(ids)] for ids in prompts]))
        return features[rows]

    def select(self, kept: Tensor) -> None:
        self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]

    def extend(self, tokens: Tensor) -> Tensor:
        self._mask = nn.functional.pad(self._mask, (0, 1), value=1)
        return self._read(tokens[:, None])

    def _read(self, ids: Tensor) -> Tensor:
        name, positions = cache_argument(self._model), (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        given = {"attention_mask": self._mask, "position_ids": positions, name: self._cache}
        features, output = self._run(lambda states: states[:, -1], input_ids=ids, use_cache=True, **given)
        self._cache = getattr(output, name)
        return features

    def follow(self, sequences: Sequence[list[int]], counts: Sequence[int], group: int = 0) -> Tensor:
        ids = pad(sequences, self._model.device)  # no token attends to the padding after it
        ends = enumerate(zip(map(len, sequences), counts, strict=True))
        wanted = [row * ids.shape[1] + place for row, (end, count) in ends for place in range(end - count, end)]
        return self._run(lambda states: states.flatten(0, 1)[wanted], input_ids=ids, use_cache=False)[0]

    def _run(self, pick: Callable[[Tensor], Tensor], **given: Any) -> tuple[Tensor, Any]:
        """Only the picked states reach the output layer. The logits of a long prompt would take gigabytes."""
        picked = []

        def narrow(_: nn.Module, states: tuple[Tensor, ...]) -> Tensor:
            picked.append(pick(states[0]))
            return picked[0][None]

        with self._model.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self._model(**given)
        return torch.cat([picked[0], output.logits[0]], -1), output


Reading = PackedReading | PaddedReading


class Reader:
    """Knows the ways in which a model can be read. No configuration tells that, so each is tried."""

    def __init__(self, model: Any) -> None:
        self.model, self.width = model, model.get_output_embeddings().weight.shape[1]
        self._packable = packable_length(model.config) if self._is_faithful(PackedReading(model)) else 0
        if not ((self._packable and model.device.type == "cpu") or self._is_faithful(PaddedReading(model))):
            raise DialogymError(
                f"The model {model.name_or_path} ({model.config.model_type}) gives other results in a batch with a "
                "key/value cache than alone. Choose a transformer, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    def reading(self, longest: int, growth: int = 0, watcher: Watcher = nullcontext) -> Reading:
        """For sequences that reach `longest`. A growing tree must know each token, and so would wait for a GPU."""
        if longest > self._packable or (growth and self.model.device.type != "cpu"):
            return PaddedReading(self.model)
        return PackedReading(self.model, growth, watcher)

    def logits(self, features: Tensor) -> Tensor:
        is_padded = features.shape[1] > self.width
        return features[:, self.width :].clone() if is_padded else self.model.get_output_embeddings()(features)

    @torch.no_grad()
    def _is_faithful(self, reading: Reading) -> bool:
        model, sequences = self.model, [[5, 6, 7, 8, 10], [5, 6, 9, 11]]
        alone = [torch.tensor([ids], device=model.device) for ids in sequences]
        own = [model(input_ids=ids).logits[0] for ids in alone]
        wanted = torch.stack([logits[-1] for logits in own]).float()
        try:
            if isinstance(reading, PackedReading):  # a cap on the logits changes small ones too little to show below
                uncapped = model.get_output_embeddings()(model.base_model(input_ids=alone[0])[0])[0]
                if not torch.equal(own[0], uncapped.to(own[0].dtype)):
                    return False
                if torch.equal(own[0], model(input_ids=alone[0], position_ids=0 * alone[0]).logits[0]):
                    return False  # it goes by columns, as ALiBi does, and in bf16 that too may not show below
            reading.start([ids[:-1] for ids in sequences])
            features = reading.extend(alone[0].new_tensor([10, 11])), reading.follow(sequences, [1, 1])
            found = [self.logits(part).float() for part in features]
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        tolerance = float(wanted.abs().max()) * (2e-4 if model.dtype == torch.float32 else 0.05)
        return all(torch.allclose(logits, wanted, rtol=0, atol=tolerance) for logits in found)
