"""Parts that the networks share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class BiEncoder(nn.Module):
    """A two-way recurrent network whose result does not depend on the padding.

    Each direction is a plain network over padded rows, the second with each row's tokens reversed.
    Packed sequences would give the same result, but need the lengths on the host and miss the fused CPU kernels.
    """

    def __init__(self, inputs: int, units: int, layers: int = 1, cell: str = "lstm", dropout: float = 0.0) -> None:
        super().__init__()
        network = {"lstm": nn.LSTM, "gru": nn.GRU}[cell]
        sizes = [inputs] + [2 * units] * (layers - 1)
        self.forwards = nn.ModuleList(network(size, units, batch_first=True) for size in sizes)
        self.backwards = nn.ModuleList(network(size, units, batch_first=True) for size in sizes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, L, inputs] to the states [B, L, 2 units], and both final states joined (zero for an empty row)."""
        batch, width, _ = inputs.shape
        places = torch.arange(width, device=inputs.device)
        starts = torch.arange(batch, device=inputs.device) * width
        mirrored = torch.where(places < lengths[:, None], lengths[:, None] - 1 - places, places)
        order = (starts[:, None] + mirrored).flatten()

        def mirror(states: Tensor) -> Tensor:
            return states.flatten(0, 1).index_select(0, order).view(batch, width, -1)

        learns_on_cpu = inputs.requires_grad and inputs.is_cpu and not torch.is_autocast_enabled("cpu")
        for layer, (forwards, backwards) in enumerate(zip(self.forwards, self.backwards, strict=True)):
            inputs = self.dropout(inputs) if layer else inputs
            if isinstance(forwards, nn.GRU) and learns_on_cpu:
                ahead, behind = _side_by_side([forwards, backwards], torch.stack([inputs, mirror(inputs)]))
            else:
                ahead, behind = recur(forwards, inputs)[0], recur(backwards, mirror(inputs))[0]
            inputs = torch.cat([ahead, mirror(behind)], -1)
        last = starts + (lengths - 1).clamp(min=0)
        final = torch.cat([states.flatten(0, 1).index_select(0, last) for states in (ahead, behind)], -1)
        return inputs, final * (lengths > 0)[:, None]


def _side_by_side(grus: Sequence[nn.Module], inputs: Tensor) -> Tensor:
    """The states of G one-layer GRUs, for their inputs [G, B, L, width].

    PyTorch has no fused GRU for the CPU, so a step costs what its calls cost. Here the GRUs share each call. That
    repays the copying of their weights only where a backward pass follows.
    """
    reading, recurring, bias, own_bias = map(torch.stack, zip(*(gru.parameters() for gru in grus), strict=True))
    read = bias[:, None].baddbmm(inputs.flatten(1, 2), reading.mT).unflatten(1, inputs.shape[1:3])
    recurring, own_bias, units = recurring.mT.contiguous(), own_bias[:, None], recurring.shape[2]
    states = [inputs.new_zeros(*inputs.shape[:2], units)]
    for gates, new in zip(*(part.unbind(2) for part in read.split(2 * units, -1)), strict=True):
        own_gates, own_new = own_bias.baddbmm(states[-1], recurring).split(2 * units, -1)
        reset, update = (gates + own_gates).sigmoid_().chunk(2, -1)
        states.append(new.addcmul(reset, own_new).tanh_().lerp(states[-1], update))
    return torch.stack(states[1:], 2)


def recur(network: nn.Module, inputs: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, Any]:
    """Call a recurrent network, always in fp32: most CPUs cannot run oneDNN's LSTM in bf16, and cuDNN may take fp16."""
    kind = "cuda" if inputs.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return network(inputs, state)
    with torch.autocast(kind, enabled=False):
        return network(inputs.float(), state and tuple(part.float() for part in state))


def sinusoids(places: Tensor, width: int) -> Tensor:
    """The transformer's position codes: [L] to [L, width], for an even width."""
    angles = places[:, None] * 1e4 ** (-torch.arange(0, width, 2, device=places.device) / width)
    return torch.cat([angles.sin(), angles.cos()], -1)


def masked_softmax(scores: Tensor, allowed: Tensor) -> Tensor:
    """A softmax over the allowed places of the last axis; all zero where none is allowed."""
    return scores.where(allowed, -1e9).softmax(-1) * allowed
