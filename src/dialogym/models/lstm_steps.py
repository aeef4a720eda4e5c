"""The LSTM generator's step, laid out for a CPU, and the backward pass through the steps that it has taken.

A step has few rows, so it costs what its calls and the reading of its weights cost. Here the layers are merged and
transposed beforehand. The results are those of `Generator.step` and `Generator.follow`, as the tests check.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD
from dialogym.models.cascade import DecoderState, Generator
from dialogym.models.network import BANNED, Responder, State

_FROZEN: WeakKeyDictionary[Responder, tuple[Any, "Stepper"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Pooled(State):
    memory: Tensor
    """[B, 2, L, M]: the query's slots and the skeleton's, with zeros for padding."""
    mask: Tensor
    """[B, 2, 1, L], to add to the scores."""
    hidden: Tensor
    cell: Tensor

    @classmethod
    def of(cls, state: DecoderState) -> "_Pooled":
        width = max(state.query.shape[1], state.skeleton.shape[1])

        def stack(*pools: Tensor) -> Tensor:
            return torch.stack([nn.functional.pad(pool, (0, 0, 0, width - pool.shape[1])) for pool in pools], 1)

        real = stack(state.query_mask[..., None], state.skeleton_mask[..., None])
        return cls(stack(state.query, state.skeleton) * real, -1e9 * ~real.mT, state.hidden[:, 0], state.cell[:, 0])


class _Layers(NamedTuple):
    """Each matrix is [inputs, outputs]."""

    lstm: Tensor
    """Its candidate's columns are doubled, since tanh(x) = 2 sigmoid(2x) − 1."""
    lstm_bias: Tensor
    keys: Tensor
    mix: Tensor
    """W_c beside f_g."""
    mix_bias: Tensor


class _Step(NamedTuple):
    """What a step works out on the way, with a row for each token."""

    inputs: Tensor
    gates: Tensor
    cell_before: Tensor
    squashed_cell: Tensor
    keys: Tensor
    attention: Tensor
    joined: Tensor
    mixed: Tensor
    features: Tensor


class Stepper:
    """Of a generator's weights as they now are. Made with gradients on, it keeps its steps for `follow`."""

    def __init__(self, generator: Generator, temperature: float) -> None:
        lstm, fuse, gate = dict(generator.decoder.named_parameters()), generator.fuse, generator.gate
        scale = torch.tensor([1.0, 1.0, 2.0, 1.0]).repeat_interleave(generator.decoder.hidden_size)
        fusing = nn.functional.pad(fuse.weight, (0, gate.in_features - fuse.in_features))
        self._layers = _Layers(
            torch.cat([lstm["weight_ih_l0"].T, lstm["weight_hh_l0"].T]).contiguous() * scale,
            (lstm["bias_ih_l0"] + lstm["bias_hh_l0"]) * scale,
            generator.keys.weight.T.contiguous(),
            torch.cat([fusing, gate.weight]).T.contiguous(),
            torch.cat([fuse.bias, gate.bias]),
        )
        self._vectors = generator.embedding.weight
        self._output = (generator.output.weight.detach() / temperature).T.contiguous()
        self._biases = generator.output.bias.detach().repeat(2, 1) / temperature  # later, and at the first token
        self._biases[:, :END] = self._biases[1, END] = BANNED
        self._steps: list[_Step] | None = [] if torch.is_grad_enabled() else None

    @staticmethod
    def suits(network: Responder) -> bool:
        is_plain = type(network) is Generator and network.sizes["layers"] == 1 and not network.training
        return is_plain and network.device.type == "cpu" and not torch.is_autocast_enabled("cpu")

    @torch.inference_mode()
    def step(self, state: Any, token: Tensor, first: bool, _: float) -> tuple[Tensor, State]:
        layers, state = self._layers, state if isinstance(state, _Pooled) else _Pooled.of(state)
        inputs = torch.cat([self._vectors.index_select(0, token), state.hidden], 1)
        gates = torch.addmm(layers.lstm_bias, inputs, layers.lstm).sigmoid_()
        entering, forgetting, candidate, leaving = gates.chunk(4, 1)
        cell = (state.cell * forgetting).addcmul_(entering, candidate, value=2).sub_(entering)
        hidden = (squashed := cell.tanh()) * leaving

        memory, keys = state.memory.flatten(0, 1), hidden.mm(layers.keys)
        attention = state.mask.flatten(0, 1).baddbmm(keys.view(len(memory), 1, -1), memory.mT).softmax(-1)
        joined = torch.cat([hidden, attention.bmm(memory).view_as(keys)], 1)
        mixed = torch.addmm(layers.mix_bias, joined, layers.mix)
        fused, gate = mixed.chunk(2, 1)
        features = joined[:, -gate.shape[1] :].lerp(fused, gate.sigmoid_())
        if self._steps is not None:
            self._steps.append(_Step(inputs, gates, state.cell, squashed, keys, attention, joined, mixed, features))
        return features.mm(self._output).add_(self._biases[int(first)]), _Pooled(state.memory, state.mask, hidden, cell)

    def follow(self, state: DecoderState, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `Generator.follow`, with no second forward pass. Each step must have had just the unfinished rows."""
        assert self._steps
        columns, rows = (actions != PAD).T.nonzero(as_tuple=True)
        inputs = self._vectors.index_select(0, nn.functional.pad(actions, (1, 0), value=END)[rows, columns])
        pooled = _Pooled.of(state)
        features = _Taken.apply(self._steps, rows, columns, inputs, pooled.memory, pooled.hidden, *self._layers)
        order = rows.argsort(stable=True)
        return features.index_select(0, order), rows[order], columns[order]


@torch.no_grad()
def for_decoding(network: Responder, temperature: float) -> Responder | Stepper:
    """What gives the network's `step` fastest. A frozen network's is made only once."""
    if not (isinstance(network, Generator) and Stepper.suits(network)):
        return network
    weights = list(network.parameters())
    if any(weight.requires_grad for weight in weights):
        return Stepper(network, temperature)
    version = temperature, [(weight.data_ptr(), weight._version) for weight in weights]
    if network not in _FROZEN or _FROZEN[network][0] != version:
        _FROZEN[network] = version, Stepper(network, temperature)
    return _FROZEN[network][1]


class _Taken(torch.autograd.Function):
    """The features of the steps that were taken. The N tokens lie by column, and then by row."""

    @staticmethod
    def forward(ctx: Any, steps: list[_Step], rows: Tensor, columns: Tensor, *given: Tensor) -> Tensor:
        ctx.taken, ctx.sizes = _Step(*map(torch.cat, zip(*steps, strict=True))), [len(step.keys) for step in steps]
        ctx.save_for_backward(rows, columns, *given)
        return ctx.taken.features.clone()

    @staticmethod
    def backward(ctx: Any, of_features: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, words, memory, _, *weights = ctx.saved_tensors
        taken, layers, width, units = ctx.taken, _Layers(*weights), memory.shape[-1], ctx.taken.cell_before.shape[1]
        fused, gate = taken.mixed.chunk(2, 1)
        of_fused = of_features * gate
        of_mixed = torch.cat([of_fused, (fused - taken.joined[:, -width:]).mul_(of_fused).mul_(1 - gate)], 1)
        of_joined = of_mixed @ layers.mix.T
        of_joined[:, -width:] += of_features - of_fused
        of_keys, of_memory = _attention_backward(taken, memory, rows, columns, of_joined[:, units:])
        of_hiddens = of_joined[:, :units].addmm(of_keys, layers.keys.T)
        of_gates, of_first = _lstm_backward(taken, layers.lstm[-units:], rows, ctx.sizes, of_hiddens)
        of_layers = _Layers(
            taken.inputs.T @ of_gates,
            of_gates.sum(0),
            taken.joined[:, :units].T @ of_keys,
            taken.joined.T @ of_mixed,
            of_mixed.sum(0),
        )
        return None, None, None, of_gates @ layers.lstm[: words.shape[1]].T, of_memory, of_first, *of_layers


def _attention_backward(
    taken: _Step, memory: Tensor, rows: Tensor, columns: Tensor, of_contexts: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the keys [N, 2 M] and of the memory."""
    pools, length = memory.flatten(0, 1), int(columns[-1]) + 1
    places = ((2 * rows[:, None] + torch.arange(2)) * length + columns[:, None]).flatten()

    def by_pool(values: Tensor) -> Tensor:
        values = values.reshape(len(places), -1)
        padded = values.new_zeros(len(pools) * length, values.shape[1]).index_copy_(0, places, values)
        return padded.view(len(pools), length, -1)

    of_contexts, attention = by_pool(of_contexts), by_pool(taken.attention)
    of_scores = of_contexts.bmm(pools.mT).mul_(attention)
    of_scores.addcmul_(attention, of_scores.sum(-1, keepdim=True), value=-1)
    of_memory = attention.mT.bmm(of_contexts).baddbmm(of_scores.mT, by_pool(taken.keys))
    return of_scores.bmm(pools).flatten(0, 1).index_select(0, places).view_as(taken.keys), of_memory.view_as(memory)


def _lstm_backward(
    taken: _Step, recurrent: Tensor, rows: Tensor, sizes: list[int], of_hiddens: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the gates before their sigmoid [N, 4 units], and of the first hidden state."""
    entering, forgetting, candidate, leaving = taken.gates.chunk(4, 1)
    # Each gate's slope is known before the loop, but for the gradient of the cell or, for the last gate, of the state.
    slopes = torch.cat([2 * candidate - 1, taken.cell_before, 2 * entering, taken.squashed_cell], 1)
    of_gates = torch.ops.aten.sigmoid_backward(slopes, taken.gates)
    cell_slopes, recurrent = torch.ops.aten.tanh_backward(leaving, taken.squashed_cell), recurrent.T.contiguous()
    later_hidden, later_cell = of_hiddens.new_zeros(2, sizes[0], of_hiddens.shape[1])
    steps = zip(*(values.split(sizes) for values in (rows, forgetting, cell_slopes, of_hiddens, of_gates)), strict=True)
    for live, kept, cell_slope, of_hidden, of_step in reversed(list(steps)):
        of_hidden.add_(later_hidden.index_select(0, live))
        of_cell = later_cell.index_select(0, live).addcmul_(of_hidden, cell_slope)
        of_step.mul_(torch.cat([of_cell, of_cell, of_cell, of_hidden], 1))
        later_hidden.index_copy_(0, live, of_step @ recurrent)
        later_cell.index_copy_(0, live, of_cell.mul_(kept))
    return of_gates, later_hidden
