"""RLOO, GRPO and PPO, as pure functions from a batch of episodes to advantages and from those to a loss."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rollouts:
    """Each tensor but `rewards` is [episodes, actions]. A row has the agent's actions in order, and then padding."""

    ids: Tensor
    written: Tensor
    """Which of the ids the agent wrote. Nothing else gets a gradient."""
    turns: Tensor
    """The turn that each action belongs to, from 0."""
    old_log_probabilities: Tensor
    """By the policy that sampled the actions. Like the next, they are 0 where nothing was written."""
    reference_log_probabilities: Tensor
    """By the policy before training."""
    rewards: Tensor
    """float64 [episodes, turns]: what was paid after each turn. A NaN leaves its episode out."""
    samples: int
    """This many episodes in a row are a group: they began with the same prompt."""

    @property
    def scored(self) -> Tensor:
        """bool [episodes]."""
        return ~self.rewards.isnan().any(1)

    def select(self, rows: Tensor) -> Self:
        """Some episodes, for a loss. They no longer make whole groups."""
        return replace(self, **{part.name: getattr(self, part.name)[rows] for part in fields(self)[:-1]}, samples=1)


# RLOO, GRPO and PPO, as pure functions from `Rollouts` to advantages and from those to a loss.
# Advantages, values and log-probabilities are [episodes, actions]. Each action is credited with the rewards of its own
# turn and of the later ones. A loss is a sum over an episode's actions and a mean over episodes: a mean over actions
# would favour replies of some lengths. `anchor` weighs the KL divergence from the reference policy.

ALGORITHMS = ("rloo", "grpo", "ppo")
_SMALL = 1e-4  # as in TRL
Pool = Callable[[Tensor], Tensor]
"""From the values of these rollouts to those of the whole batch, of which they may be one process's share."""


def others_lead(rewards: Tensor) -> Tensor:
    """Each reward less the mean of its group's others: [groups, samples, ...]. NaN is left out, and gets 0."""
    # As differences, so that a group of equal rewards has an advantage of exactly zero.
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    return (rewards[:, :, None] - rewards[:, None]).nansum(2) / others.clamp(min=1)


def rloo_advantages(rollouts: Rollouts, anchor: float = 0.0) -> Tensor:
    """Ahmadian et al. (2024): the baseline is the mean of the group's other episodes. The KL is part of the reward."""
    returns = _to_go(rollouts.rewards - anchor * _by_turn(rollouts, _drift(rollouts)))
    return _by_action(rollouts, others_lead(_grouped(rollouts, returns)))


def grpo_advantages(rollouts: Rollouts) -> Tensor:
    """Shao et al. (2024): the return less its group's mean, over the group's standard deviation."""
    returns = _grouped(rollouts, _to_go(rollouts.rewards))
    count = (~returns.isnan()).sum(1, keepdim=True)
    centred = others_lead(returns) * (count - 1) / count.clamp(min=1)
    deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    return _by_action(rollouts, centred / (deviation + _SMALL))


def ppo_advantages(rollouts: Rollouts, values: Tensor, anchor: float = 0.0, decay: float = 1.0) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), with no discount and `decay` as its λ.

    `values` has the value before each action. The KL is part of each action's reward.
    """
    counted = rollouts.written & rollouts.scored[:, None]
    # The return before each action, and how it falls from each action to the next, which is that action's reward.
    returns = _to_go(rollouts.rewards.nan_to_num()).gather(1, rollouts.turns) - anchor * _to_go(_drift(rollouts))
    surprises = (returns - values) * counted
    advantages = torch.zeros_like(surprises)
    later = later_surprise = torch.zeros_like(surprises[:, 0])
    for place in reversed(range(surprises.shape[1])):
        here, surprise = counted[:, place], surprises[:, place]
        later = torch.where(here, surprise - later_surprise + decay * later, later)
        advantages[:, place], later_surprise = later * here, torch.where(here, surprise, later_surprise)
    return advantages.float()


def whitened(rollouts: Rollouts, advantages: Tensor, pool: Pool = torch.clone) -> Tensor:
    """With a mean of 0 and a standard deviation of 1 over the actions that count, as PPO has them."""
    counted = rollouts.written & rollouts.scored[:, None]
    if len(whole := pool(advantages[counted])) < 2:
        return advantages
    deviation, mean = torch.std_mean(whole)
    return (advantages - mean) / (deviation + 1e-8) * counted


def advantages_of(
    algorithm: str,
    rollouts: Rollouts,
    values: Tensor | None,
    anchor: float = 0.0,
    decay: float = 1.0,
    pool: Pool = torch.clone,
) -> tuple[Tensor, Tensor | None]:
    """With, for PPO, what the values should have been."""
    if algorithm != "ppo":
        return rloo_advantages(rollouts, anchor) if algorithm == "rloo" else grpo_advantages(rollouts), None
    assert values is not None
    advantages = ppo_advantages(rollouts, values, anchor, decay)
    return whitened(rollouts, advantages, pool), advantages + values


def policy_loss(
    algorithm: str, rollouts: Rollouts, advantages: Tensor, log_probabilities: Tensor, clip: float, anchor: float = 0.0
) -> Tensor:
    """The clipped objective (Schulman et al., 2017, Eq. 7). RLOO takes a turn as one action, and the others a token.

    GRPO adds its estimate of the KL (Shao et al., Eq. 4), times the ratio, which makes that term's gradient exact
    at each visited state.
    """
    counted = rollouts.written & rollouts.scored[:, None]
    log_ratios = (log_probabilities - rollouts.old_log_probabilities) * counted
    if algorithm == "rloo":
        lengths = _by_turn(rollouts, counted.float()).clamp(min=1)
        log_ratios, advantages = _by_turn(rollouts, log_ratios), _by_turn(rollouts, advantages) / lengths
    ratios = log_ratios.exp()
    losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
    if algorithm == "grpo" and anchor:
        gaps = (rollouts.reference_log_probabilities - log_probabilities) * counted
        losses = losses + anchor * ratios * (gaps.exp() - gaps - 1)
    return losses.sum(1).mean()


def value_loss(rollouts: Rollouts, values: Tensor, targets: Tensor) -> Tensor:
    return ((values - targets).square() * (rollouts.written & rollouts.scored[:, None])).sum(1).mean() / 2


class ValueHead(torch.nn.Sequential):
    """PPO's value before an action, from the policy's features [..., width]. Its loss does not reach the policy."""

    def __init__(self, width: int) -> None:
        super().__init__(torch.nn.LayerNorm(width, elementwise_affine=False), torch.nn.Linear(width, 1))
        for weight in self.parameters():
            torch.nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        # Scaled so that a step of Adam moves the value about as far as it moves the bias, whatever the width.
        return self[1](self[0](features.detach().float()) / features.shape[-1] ** 0.5)[..., 0]


def _drift(rollouts: Rollouts) -> Tensor:
    return (rollouts.old_log_probabilities - rollouts.reference_log_probabilities) * rollouts.written


def _to_go(values: Tensor) -> Tensor:
    return values.flip(1).cumsum(1).flip(1)


def _by_turn(rollouts: Rollouts, values: Tensor) -> Tensor:
    return values.new_zeros(rollouts.rewards.shape).scatter_add(1, rollouts.turns, values)


def _grouped(rollouts: Rollouts, returns: Tensor) -> Tensor:
    return returns.masked_fill(~rollouts.scored[:, None], torch.nan).unflatten(0, (-1, rollouts.samples))


def _by_action(rollouts: Rollouts, grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).gather(1, rollouts.turns).float() * rollouts.written
