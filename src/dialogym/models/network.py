"""What the networks share: the stored folder, the base of those that write a response, and some layers."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest
from dialogym.models.tokens import actions_of, lengths, trim
from dialogym.progress import SILENT, Progress

FORMAT_VERSION = 2
"""In version 1, no generator or matcher has the size `reads_earlier`, and no strong critic has `news`."""
BANNED = -1e4
"""A logit bias that leaves no probability, yet is finite, so that KL terms stay numbers."""
T = TypeVar("T")


class Network(nn.Module):
    """A module stored as `weights.safetensors` and `model.json`, whose `sizes` are its constructor's keywords."""

    kind: ClassVar[str]
    sizes: dict[str, Any]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def keep_sizes(self, arguments: dict[str, Any], names: str) -> None:
        self.sizes = {name: arguments[name] for name in names.split()}

    def unfreeze(self) -> Self:
        """Let the weights that training may change have gradients."""
        return self.requires_grad_()

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """Those of a pretrained transformer, which learn at a lower rate."""
        return []

    def save(self, folder: Path) -> None:
        write_manifest(folder / "model.json", self.kind, FORMAT_VERSION, sizes=self.sizes)
        # A copy: on a GPU, cuDNN keeps a recurrent layer's weights in one buffer, which safetensors refuses.
        save_model(copy.deepcopy(self).cpu(), str(folder / "weights.safetensors"))

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        """In evaluation mode, on the CPU."""
        sizes = read_manifest(folder / "model.json", cls.kind, FORMAT_VERSION)["sizes"]
        with torch.random.fork_rng([]):  # opening a model must not move the caller's random state
            network = cls(**parts, **sizes)
        try:
            load_model(network, str(folder / "weights.safetensors"))
        except (OSError, RuntimeError, SafetensorError) as error:
            raise DialogymError(f"The weights in {folder} are damaged or missing: {error}") from error
        return network.eval()


@dataclass(frozen=True)
class State:
    """What a decoder has read so far. Subclasses add tensors, or tuples of them, each with the batch first."""

    def select(self, rows: Tensor) -> Self:
        def pick(value: Any) -> Any:
            return tuple(map(pick, value)) if isinstance(value, tuple) else value.index_select(0, rows)

        return replace(self, **{field.name: pick(getattr(self, field.name)) for field in fields(self)})


class Responder(Network):
    """A subclass makes a `State` from its own inputs, and gives `read` and `output`."""

    output: nn.Linear
    common_words: int | None = 50
    """A decoded response may repeat this many of the first words, which are the commonest; None for all."""

    def read(self, state: Any, inputs: Tensor) -> tuple[Tensor, Any]:
        """Feed tokens [B, T] to the decoder. Gives the features [B, T, width] of the next ones, and the new state."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """[N, width] to [N, words]."""
        return self.output(features).float()

    def policy_logits(self, features: Tensor, first: Tensor | bool, temperature: float) -> Tensor:
        """The policy for features [N, width], in sampling and scoring alike: [N, words].

        It never writes padding, <unk> or <blank>, and does not end a response at its `first` token.
        """
        logits = self._tempered(features, temperature)
        # Out of autograd's sight, which would copy all the logits. The banned entries have no gradient.
        logits.detach()[:, :END] = BANNED
        if first is not False:
            logits.detach()[:, END] += BANNED * first
        return logits

    def _tempered(self, features: Tensor, temperature: float) -> Tensor:
        return self.logits(features) / temperature

    def step(self, state: Any, token: Tensor, first: bool, temperature: float) -> tuple[Tensor, Any]:
        """The policy's logits [B, words] after `token` [B], which is `END` at the first step."""
        features, state = self.read(state, token[:, None])
        return self.policy_logits(features[:, 0], first, temperature), state

    def follow(self, state: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Teacher forcing. Gives features [N, width] for the N real actions of [B, T], and their rows and columns."""
        actions = trim(actions)
        features, _ = self.read(state, nn.functional.pad(actions[:, :-1], (1, 0), value=END))
        rows, columns = (actions != PAD).nonzero(as_tuple=True)
        return features.flatten(0, 1).index_select(0, rows * actions.shape[1] + columns), rows, columns

    def likelihood(self, state: Any, response: Tensor) -> Tensor:
        """The log-likelihood of each row, with the end token: [B]. No word is banned and the temperature is 1."""
        actions = actions_of(response)
        features, rows, columns = self.follow(state, actions)
        losses = nn.functional.cross_entropy(self.logits(features), actions[rows, columns], reduction="none")
        return torch.zeros(len(response), device=losses.device).index_add(0, rows, -losses)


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


def by_length(read: Callable[[Tensor], Tensor], ids: Tensor, group: int) -> Tensor:
    """`read` of a batch of ids. On the CPU, half of the work would go on padding unless like lengths went together."""
    order = lengths(ids).argsort()
    groups = ids[order].tensor_split(1 + len(ids) // group if ids.is_cpu else 1)
    return torch.cat([read(trim(rows)) for rows in groups])[order.argsort()]


def in_chunks(
    read: Callable[[Sequence[T]], Tensor], items: Sequence[T], size: int, stage: str = "", progress: Progress = SILENT
) -> Tensor:
    """The rows that `read` gives for the items, `size` at a time."""
    starts = range(0, len(items), size)
    return torch.cat([read(items[start : start + size]) for start in progress.track(stage, starts, len(starts))])


def once_each(read: Callable[[list[T]], Tensor], items: Sequence[T], key: Callable[[T], int] = lambda _: 0) -> Tensor:
    """A row for each item, from one `read` of the distinct ones in the order of `key`."""
    places = {item: place for place, item in enumerate(sorted(dict.fromkeys(items), key=key))}
    return read([*places])[[places[item] for item in items]]


def mean_state(states: Tensor, mask: Tensor) -> Tensor:
    """The mean of [B, L, width] over the real tokens; zero for a row that has none."""
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def soft_unit(vectors: Tensor) -> Tensor:
    """Near unit length, unless a vector is short: a text of common words alone has little topic."""
    return vectors / (vectors.square().sum(-1, keepdim=True) + 0.5).sqrt()


def sinusoids(places: Tensor, width: int) -> Tensor:
    """The transformer's position codes: [L] to [L, width], for an even width."""
    angles = places[:, None] * 1e4 ** (-torch.arange(0, width, 2, device=places.device) / width)
    return torch.cat([angles.sin(), angles.cos()], -1)


def masked_softmax(scores: Tensor, allowed: Tensor) -> Tensor:
    """A softmax over the allowed places of the last axis; all zero where none is allowed."""
    return scores.where(allowed, -1e9).softmax(-1) * allowed
