"""What REINFORCE subtracts from the reward, and the running normalisation of the reward's terms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dialogym import processes
from dialogym.agents.algorithms import others_lead, users_code
from dialogym.errors import DialogymError
from dialogym.plugins import load_callable
from dialogym.rewards.episodes import Episodes
from dialogym.settings import ReinforceSettings

_DECAY = 0.99


@dataclass(frozen=True)
class Groups:
    """One step's episodes, in a group for each query."""

    rewards: Tensor
    """float64 [queries, samples]."""
    episodes: Episodes
    """The samples of each query, in a row."""
    greedy_rewards: Callable[[], Tensor]
    """Plays both agents' likeliest actions, and gives their reward: [queries]."""


Baseline = Callable[[Groups], Any]
"""It gives a tensor that broadcasts to [queries, samples].

The gradient is unbiased as long as an episode's baseline does not depend on that episode's own actions.
"""


def leave_one_out(groups: Groups) -> Tensor:
    """The mean reward of the query's other samples."""
    return groups.rewards - others_lead(groups.rewards)


class MovingAverage:
    """Of earlier steps' rewards; zero at the first step."""

    def __init__(self, decay: float) -> None:
        self._decay, self._weight = decay, 0.0
        self._mean = 0.0

    def __call__(self, groups: Groups) -> float:
        before = self._mean
        self._weight = self._decay * self._weight + 1
        self._mean = before + (float(processes.averaged(groups.rewards.mean())) - before) / self._weight
        return before


class Learned(nn.Module):
    """A small network that predicts the reward from the example's words, and then learns from the step.

    It may read the reference and the random response, which no action changes.
    """

    _FIELDS = ("queries", "retrieved_responses", "references", "random_responses")
    _WIDTH = 16

    def __init__(self, words: int, rate: float, device: torch.device) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(words, self._WIDTH, padding_idx=0) for _ in self._FIELDS)
        for weight in self.bags.parameters():
            nn.init.normal_(weight, std=0.01)
        self.head = nn.Sequential(nn.Linear(len(self._FIELDS) * self._WIDTH, 32), nn.Tanh(), nn.Linear(32, 1))
        self._mean = MovingAverage(0.9)  # the network learns only the rest, whatever the reward's level
        self._optimizer = torch.optim.Adam(self.to(device).parameters(), rate)

    def get_extra_state(self) -> dict[str, Any]:
        return {"mean": vars(self._mean), "optimizer": self._optimizer.state_dict()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self._mean).update(state["mean"])
        self._optimizer.load_state_dict(state["optimizer"])

    @torch.enable_grad()
    def forward(self, groups: Groups) -> Tensor:
        samples = groups.rewards.shape[1]
        texts = [groups.episodes.tokens(field).ids[::samples].contiguous() for field in self._FIELDS]
        features = torch.cat([bag(ids) for bag, ids in zip(self.bags, texts, strict=True)], -1)
        prediction = self.head(features) + self._mean(groups)
        self._optimizer.zero_grad()
        (prediction - groups.rewards).square().mean().backward()
        self._optimizer.step()
        return prediction.detach()


BUILT_IN: dict[str, Callable[[ReinforceSettings, int, torch.device], Baseline]] = {
    "none": lambda *_: lambda groups: 0.0,
    "moving-average": lambda settings, *_: MovingAverage(settings.baseline_decay),
    "self-critical": lambda *_: lambda groups: groups.greedy_rewards(),
    "leave-one-out": lambda *_: leave_one_out,
    "learned": lambda settings, words, device: Learned(words, settings.baseline_rate, device),
}
"""Each is made from the settings, the vocabulary's size and the device."""


def make_baseline(settings: ReinforceSettings, words: int, device: torch.device, is_value: bool = False) -> Baseline:
    """With `is_value`, it is for an algorithm that needs learned values, whatever `--baseline` says."""
    if is_value:
        return BUILT_IN["learned"](settings, words, device)
    if ":" in settings.baseline:
        return load_callable(settings.baseline, "baseline")
    if settings.baseline not in BUILT_IN:
        raise DialogymError(
            f"There is no baseline called {settings.baseline!r}. Choose from {', '.join(BUILT_IN)}, "
            "or give your own as file.py:name."
        )
    if settings.baseline == "leave-one-out" and settings.samples < 2:
        raise DialogymError("The leave-one-out baseline needs --samples 2 or more. Or choose another --baseline.")
    return BUILT_IN[settings.baseline](settings, words, device)


def advantages(baseline: Baseline, name: str, groups: Groups) -> Tensor:
    """The rewards less the baseline, whose answer is checked: [queries, samples].

    An episode that was not scored gets 0. A baseline sees it with the mean reward of its group's scored ones.
    """
    if baseline is leave_one_out:
        return others_lead(groups.rewards)
    scored = ~groups.rewards.isnan()
    rewards = torch.where(scored, groups.rewards, groups.rewards.nanmean(1, keepdim=True).nan_to_num())
    groups = replace(groups, rewards=rewards.clone())
    with users_code(f"baseline {name}"):
        values = torch.as_tensor(baseline(groups), dtype=rewards.dtype, device=rewards.device).detach()
    if values.shape not in ((), (len(rewards),), (len(rewards), 1), rewards.shape) or not values.isfinite().all():
        raise DialogymError(
            f"The baseline {name} must return finite numbers: one, one for each query, or shape "
            f"{tuple(rewards.shape)}. It returned shape {tuple(values.shape)}, "
            f"starting {values.flatten()[:3].tolist()}."
        )
    return (rewards - (values[:, None] if values.ndim == 1 else values)) * scored


class Normalizer:
    """Standardises each term by its mean and deviation over the last hundred steps or so.

    Only the first step is scaled by its own figures, which would otherwise bias the gradient.
    """

    def __init__(self) -> None:
        self._moments: dict[str, Tensor] = {}
        self._weight = 0.0

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def update(self, terms: Mapping[str, Tensor]) -> None:
        self._weight = _DECAY * self._weight + 1
        for name, values in terms.items():
            moments = _moments(values)
            self._moments[name] = self._moments.get(name, moments).to(values.device).lerp(moments, 1 / self._weight)

    def __call__(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {}
        for name, values in terms.items():
            mean, square = self._moments.get(name, _moments(values))
            variance = square - mean.square()
            # A term that has been constant has no scale yet.
            scaled[name] = (values - mean) / torch.where(variance > 1e-12 * square, variance, 1.0).sqrt()
        return scaled


def _moments(values: Tensor) -> Tensor:
    return processes.averaged(torch.stack([values.nanmean(), values.square().nanmean()]).nan_to_num())
