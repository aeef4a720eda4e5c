"""What an algorithm is, and the built-in ones: REINFORCE, RLOO, GRPO and PPO."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.models.state import undone
from dialogym.plugins import describe_failure, load_callable
from dialogym.settings import TrainingSettings

_SMALL = 1e-4  # as in TRL


@dataclass(frozen=True)
class Rollouts:
    """A step's episodes. Each tensor but `rewards` is [episodes, actions]: the agent's actions in order, then padding.

    In the cascade, the mask is an episode's first turn and the response its second. Its anchors are exact and are
    added outside the algorithm, so there `anchor` is 0 and the reference's log-probabilities are the old ones.
    """

    ids: Tensor
    written: Tensor
    """Which of the ids the agent wrote. Nothing else gets a gradient."""
    turns: Tensor
    """The turn that each action belongs to, from 0."""
    old_log_probabilities: Tensor
    """By the policy that sampled the actions. Like the next, they are 0 where nothing was written."""
    reference_log_probabilities: Tensor
    """By the policy before training. With no anchor, they are the old ones."""
    rewards: Tensor
    """float64 [episodes, turns]: what was paid after each turn. A NaN leaves its episode out."""
    samples: int
    """This many episodes in a row are a group: they began with the same prompt."""
    values: Tensor
    """The return expected before each action: learned if the algorithm `needs_values`, else `--baseline`'s, or 0."""
    anchor: float = 0.0
    """The weight of the KL divergence from the reference. Like the next two, it is the run's setting."""
    clip_range: float = 0.2
    gae_lambda: float = 1.0

    @property
    def scored(self) -> Tensor:
        """bool [episodes]."""
        return ~self.rewards.isnan().any(1)

    @property
    def counted(self) -> Tensor:
        """The actions that were written, in the episodes that were scored."""
        return self.written & self.scored[:, None]

    @property
    def drift(self) -> Tensor:
        """Each action's estimate of the KL divergence from the reference."""
        return (self.old_log_probabilities - self.reference_log_probabilities) * self.written

    def returns(self, anchor: float = 0.0) -> Tensor:
        """[groups, samples, turns]: the rewards from each turn on, less `anchor` times the KL. NaN if unscored."""
        returns = _to_go(self.rewards - anchor * self.by_turn(self.drift) if anchor else self.rewards)
        return returns.masked_fill(~self.scored[:, None], torch.nan).unflatten(0, (-1, self.samples))

    def by_action(self, grouped: Tensor) -> Tensor:
        """From a number for each turn, in the shape of `returns()`, to that of its turn for each action."""
        return grouped.flatten(0, 1).gather(1, self.turns).float() * self.written

    def by_turn(self, values: Tensor) -> Tensor:
        """From a number for each action to their sum in each turn: [episodes, turns]."""
        return values.new_zeros(self.rewards.shape).scatter_add(1, self.turns, values)

    def select(self, rows: Tensor) -> Self:
        """Some episodes, for a loss. They no longer make whole groups."""
        parts: dict[str, Any] = {name: part[rows] for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **parts, samples=1)


class Algorithm:
    """How a trainer turns scored episodes into a gradient. Give a subclass `advantages`, and perhaps its own `loss`.

    Name it as `--algorithm file.py:name`, or pass it as `algorithm=`. Checkpoints keep its state as they do a reward's.
    """

    needs_values = False
    """Whether `rollouts.values` must be learned."""
    compares_samples = False
    """Set only if a group of equal rewards has no advantage. `learn` then saves work on such groups."""
    is_clipped = True
    """Whether the loss suits several passes over the same episodes."""

    def __init_subclass__(cls) -> None:
        """What a parent promised of its advantages need not hold for new ones."""
        if "advantages" in vars(cls):
            cls.compares_samples = vars(cls).get("compares_samples", False)

    def advantages(self, rollouts: Rollouts) -> Tensor:
        """How much better than expected each action was: [episodes, actions]. It is called once a step."""
        raise NotImplementedError("an algorithm needs the method advantages(self, rollouts)")

    def loss(self, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor) -> Tensor:
        """The clipped objective, with an estimate of the KL (Shao et al., 2024, Eq. 3 and 4).

        That estimate is weighed by the ratio, which makes its gradient exact at each visited state.
        A loss may be given a few of a step's episodes at a time, so it is a mean over episodes. It is a sum over an
        episode's actions, since a mean over those would favour replies of some lengths.
        """
        ratios = _log_ratios(rollouts, log_probabilities).exp()
        losses = _clipped(ratios, advantages, rollouts.clip_range)
        if rollouts.anchor:
            gaps = (rollouts.reference_log_probabilities - log_probabilities) * rollouts.counted
            losses = losses + rollouts.anchor * ratios * (gaps.exp() - gaps - 1)
        return losses.sum(1).mean()


class REINFORCE(Algorithm):
    """Williams (1992), as in Cai et al., Eq. 10 and 11: the return less a baseline, times the log-probability."""

    is_clipped = False

    def advantages(self, rollouts: Rollouts) -> Tensor:
        return _surprises(rollouts).float()

    def loss(self, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor) -> Tensor:
        return -(advantages * log_probabilities).sum(1).mean()


class RLOO(Algorithm):
    """Ahmadian et al. (2024): the baseline is the mean of the group's other episodes, and a turn is one action.

    The KL is part of the reward.
    """

    compares_samples = True

    def advantages(self, rollouts: Rollouts) -> Tensor:
        return rollouts.by_action(others_lead(rollouts.returns(rollouts.anchor)))

    def loss(self, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor) -> Tensor:
        ratios = rollouts.by_turn(_log_ratios(rollouts, log_probabilities)).exp()
        advantages = rollouts.by_turn(advantages) / rollouts.by_turn(rollouts.counted.float()).clamp(min=1)
        return _clipped(ratios, advantages, rollouts.clip_range).sum(1).mean()


class GRPO(Algorithm):
    """Shao et al. (2024): the return less its group's mean, over the group's standard deviation."""

    compares_samples = True

    def advantages(self, rollouts: Rollouts) -> Tensor:
        returns = rollouts.returns()
        count = (~returns.isnan()).sum(1, keepdim=True)
        centred = others_lead(returns) * (count - 1) / count.clamp(min=1)
        deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
        return rollouts.by_action(centred / (deviation + _SMALL))


class PPO(Algorithm):
    """Schulman et al. (2017): generalised advantages, whitened over the batch. The KL is part of the reward."""

    needs_values = True

    def advantages(self, rollouts: Rollouts) -> Tensor:
        advantages = generalised_advantages(rollouts)
        if len(whole := processes.pooled(advantages[rollouts.counted])) < 2:
            return advantages
        deviation, mean = torch.std_mean(whole)
        return (advantages - mean) / (deviation + 1e-8) * rollouts.counted

    def loss(self, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor) -> Tensor:
        return _clipped(_log_ratios(rollouts, log_probabilities).exp(), advantages, rollouts.clip_range).sum(1).mean()


CLIPPED: dict[str, type[Algorithm]] = {"rloo": RLOO, "grpo": GRPO, "ppo": PPO}
ALGORITHMS: dict[str, type[Algorithm]] = {"reinforce": REINFORCE} | CLIPPED
"""REINFORCE needs a `--baseline`, which only the cascade has."""


def others_lead(rewards: Tensor) -> Tensor:
    """Each reward less the mean of its group's others: [groups, samples, ...]. NaN is left out, and gets 0."""
    # As differences, so that a group of equal rewards has an advantage of exactly zero.
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    return (rewards[:, :, None] - rewards[:, None]).nansum(2) / others.clamp(min=1)


def generalised_advantages(rollouts: Rollouts) -> Tensor:
    """Schulman et al. (2016), with no discount. Added to the values, they are what those should have been."""
    surprises, counted = _surprises(rollouts), rollouts.counted
    advantages = torch.zeros_like(surprises)
    later = later_surprise = torch.zeros_like(surprises[:, 0])
    # The return falls from each action to the next by that action's reward.
    for place in reversed(range(surprises.shape[1])):
        here, surprise = counted[:, place], surprises[:, place]
        later = torch.where(here, surprise - later_surprise + rollouts.gae_lambda * later, later)
        advantages[:, place], later_surprise = later * here, torch.where(here, surprise, later_surprise)
    return advantages.float()


def _surprises(rollouts: Rollouts) -> Tensor:
    """The return before each action, with the KL as part of the reward, less its value."""
    returns = _to_go(rollouts.rewards.nan_to_num()).gather(1, rollouts.turns) - rollouts.anchor * _to_go(rollouts.drift)
    return (returns - rollouts.values) * rollouts.counted


def _log_ratios(rollouts: Rollouts, log_probabilities: Tensor) -> Tensor:
    return (log_probabilities - rollouts.old_log_probabilities) * rollouts.counted


def _clipped(ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Minus the terms of Schulman et al. (2017), Eq. 7."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)


def _to_go(values: Tensor) -> Tensor:
    return values.flip(1).cumsum(1).flip(1)


class CheckedAlgorithm:
    """The algorithm of a run, as a trainer calls it: it may be a user's code, so each answer is checked."""

    def __init__(
        self, settings: TrainingSettings, given: Any = None, known: Mapping[str, type[Algorithm]] = ALGORITHMS
    ) -> None:
        """`given` is the algorithm or its class, if it was passed from Python and not by name."""
        self._name = name = settings.algorithm
        if given is None and name not in known and ":" not in name:
            raise DialogymError(
                f"There is no algorithm called {name!r}. Choose from {', '.join(known)}, "
                "or give your own as file.py:name."
            )
        found = given if given is not None else known.get(name) or load_callable(name, "algorithm", _is_algorithm)
        if not _is_algorithm(found):
            raise DialogymError(f"The algorithm {name} must be a subclass of dialogym.Algorithm, or one's instance.")
        with users_code(f"algorithm {name}"):
            self.algorithm: Algorithm = found() if isinstance(found, type) else found
        self.stateful = {} if name in known else {"algorithm": self.algorithm}
        """What a checkpoint must hold."""
        if settings.epochs > 1 and not self.algorithm.is_clipped:
            raise DialogymError("More --epochs than one need a clipped objective. Add --algorithm rloo, grpo or ppo.")
        if settings.samples < 2 and self.algorithm.compares_samples:
            raise DialogymError(f"{name} compares a prompt's samples, and so needs --samples 2 or more. Or use ppo.")

    def advantages(self, rollouts: Rollouts) -> Tensor:
        """They are 0 wherever an action does not count."""
        with users_code(f"algorithm {self._name}"), torch.no_grad():
            found = torch.as_tensor(self.algorithm.advantages(rollouts), device=rollouts.ids.device).float()
        if found.shape != rollouts.ids.shape:
            raise DialogymError(
                f"The algorithm {self._name} must give an advantage for each action, in the shape "
                f"{tuple(rollouts.ids.shape)}, as rollouts.by_action does. It gave the shape {tuple(found.shape)}."
            )
        if not (found := torch.where(rollouts.counted, found, 0)).isfinite().all():
            raise DialogymError(
                f"The algorithm {self._name} gave advantages that are not finite. Scale the reward down if it is huge. "
                "An algorithm of your own must allow for equal rewards, and for the NaN of an unscored episode."
            )
        return found

    def loss(self, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor) -> Tensor:
        with users_code(f"algorithm {self._name}"):
            loss = self.algorithm.loss(rollouts, advantages, log_probabilities)
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise DialogymError(
                f"The loss of the algorithm {self._name} must be a tensor of one number, computed from "
                f"log_probabilities. It gave {loss!r:.80}."
            )
        return loss

    def try_out(self, settings: TrainingSettings, device: torch.device) -> None:
        """A copy of a user's algorithm meets made-up episodes, so that a fault shows before anything slow.

        Not among several processes, where it might wait for the others.
        """
        if not self.stateful or processes.count() > 1:
            return
        with undone([]), users_code(f"algorithm {self._name}"):
            spare, shape = copy.deepcopy(self), (settings.batch * settings.samples, 3)
            old, rewards = -torch.rand(shape).to(device), torch.rand(shape[0], 1).double().to(device)
            first = torch.zeros(shape, dtype=torch.long, device=device)
            rollouts = Rollouts(first, first == 0, first, old, old, rewards, settings.samples, 0 * old)
            spare.loss(rollouts, spare.advantages(rollouts), old.clone().requires_grad_())


def _is_algorithm(thing: Any) -> bool:
    return thing is not Algorithm and issubclass(thing if isinstance(thing, type) else type(thing), Algorithm)


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """What it raises becomes one message, with the place in their file."""
    try:
        yield
    except DialogymError:
        raise
    except (Exception, SystemExit) as error:
        raise DialogymError(f"The {name} raised {describe_failure(error)}.") from error
