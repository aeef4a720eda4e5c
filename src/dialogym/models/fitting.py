"""The supervised training loop that every network shares."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.models.state import TrainingState
from dialogym.progress import Progress

PRETRAINED_RATE = 0.05
"""The share of the learning rate for pretrained weights that are trained beside new ones."""
_LOG_EVERY, _CHECK_EVERY = 20, 500
_SORTED_BATCHES = 16
_PATIENCE = 3  # checks


class Batches:
    """Endless batches of positions, epoch by epoch. A batch has examples of like `sizes`, to save padding.

    Its state has that of `rng`, so whatever else a step draws from `rng` is restored with it.
    """

    def __init__(self, sizes: np.ndarray, batch: int, rng: np.random.Generator, divided: bool = True) -> None:
        """If `divided`, each process draws its own part of a batch, by an `rng` of its own."""
        self._sizes, self._rng = sizes, rng
        self._batch = min(-(-batch // processes.count()) if divided else batch, len(sizes))
        self._order = np.zeros(0, dtype=np.int64)
        self._epoch: Any = None
        self._ready: list[np.ndarray] = []
        self._used = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> np.ndarray:
        if not self._ready:
            if self._used >= len(self._order):
                self._shuffle()
            group = self._order[self._used : self._used + self._batch * _SORTED_BATCHES]
            ordered = group[np.argsort(self._sizes[group], kind="stable")]
            self._ready = list(self._rng.permutation(ordered.reshape(-1, self._batch)))
            self._used += len(group)
        return self._ready.pop(0)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "used": self._used, "ready": self._ready, "rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["epoch"]
        self._shuffle()
        self._used, self._ready, self._rng.bit_generator.state = state["used"], state["ready"], state["rng"]

    def _shuffle(self) -> None:
        self._epoch, self._used, count = self._rng.bit_generator.state, 0, len(self._sizes)
        self._order = self._rng.permutation(count)[: count // self._batch * self._batch]


def rate_groups(network: nn.Module, pretrained: Collection[Tensor], weight_decay: float = 0.0) -> list[dict[str, Any]]:
    """An optimiser's groups of the trained weights, each with its `share` of the learning rate."""
    slow, trained = {id(weight) for weight in pretrained}, [p for p in network.parameters() if p.requires_grad]
    return [
        {"params": chosen, "weight_decay": weight_decay * matrix, "share": PRETRAINED_RATE if old else 1.0}
        for old in (False, True)
        for matrix in (True, False)
        if (chosen := [p for p in trained if (id(p) in slow) == old and (p.ndim > 1) == matrix])
    ]


@dataclass
class Best:
    """The weights whose held-out loss was the lowest, of those at the start and after `every` so many steps."""

    every: int
    step: int = 0
    loss: float = 0.0
    first_loss: float = 0.0
    weights: list[Tensor] = field(default_factory=list)

    def offer(self, step: int, loss: float, weights: Collection[Tensor]) -> None:
        self.first_loss = self.first_loss if step else loss
        if loss < self.loss or not step:
            self.step, self.loss, self.weights = step, loss, [each.detach().to("cpu", copy=True) for each in weights]


def fit(
    network: nn.Module,
    next_loss: Callable[[], Tensor],
    draws: Batches | None,
    *,
    stage: str,
    steps: int,
    rate: float,
    clip_norm: float,
    progress: Progress,
    weight_decay: float = 0.05,
    pretrained: Collection[Tensor] = (),
    held_out_loss: Callable[[], Tensor] | None = None,
    best: Best | None = None,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """AdamW, with a rate that rises over the first twentieth of the steps and then falls to zero.

    `next_loss` must take all its chance from `draws` and torch, so that a checkpoint can restore it.
    `held_out_loss` is logged a few times along the way, to show whether more steps would help. With `best`, the
    training stops once that has not fallen for a few checks, and the network ends with the best weights.
    """

    @torch.no_grad()
    def check(step: int, loss: Callable[[], Tensor]) -> float:
        network.eval()
        found = float(processes.averaged(loss()) if best else loss())  # all processes must stop together
        network.train()
        if best:
            best.offer(step, found, parameters)
        return found

    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(rate_groups(network, pretrained, weight_decay), rate, betas=(0.9, 0.98), fused=True)
    shared = {"network": network, "optimizer": optimizer} | ({"best": best} if best else {})
    state = TrainingState(shared, {"draws": draws})
    if best and held_out_loss:
        check(0, held_out_loss)
    next_loss = processes.parallel(next_loss, network)
    warmup, losses = max(steps // 20, 1), []
    network.train()
    for step in progress.steps(stage, steps, state):
        for group in optimizer.param_groups:
            group["lr"] = group["share"] * rate * min(step / warmup, (steps - step + 1) / (steps - warmup + 1))
        optimizer.zero_grad()
        loss = next_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, clip_norm)
        optimizer.step()
        losses.append(loss.detach())
        is_checked = step % (best.every if best else _CHECK_EVERY) == 0 or step == steps
        if step % _LOG_EVERY == 0 or is_checked:
            mean = processes.averaged(torch.stack(losses).mean())
            if not mean.isfinite():
                raise DialogymError(f"{stage}: the loss is {float(mean)} at step {step}. Lower the learning rate.")
            figures = {"loss": float(mean)}
            if held_out_loss and is_checked:
                figures["check/loss"] = check(step, held_out_loss)
            progress.log(step, figures)
            losses.clear()
        if after_step:
            after_step(step)
        if best and step - best.step >= _PATIENCE * best.every:
            progress.advance()
            progress.finish()
            break
    for parameter, kept in zip(parameters, best.weights if best else (), strict=False):
        parameter.data.copy_(kept)
    optimizer.zero_grad()
    network.eval()
