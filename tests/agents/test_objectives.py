"""RLOO, GRPO and PPO against values worked out by hand, exact gradients, TRL and Stable-Baselines3."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dialogym.agents.algorithms import CLIPPED, GRPO, PPO, RLOO, Rollouts, generalised_advantages

NAN = math.nan


def rollouts(rewards, turns, samples, old=None, reference=None):
    """`turns` has each action's turn, or -1 for padding."""
    turns = torch.tensor(turns)
    old, reference = ((torch.zeros(turns.shape) if x is None else x) * (turns >= 0) for x in (old, reference))
    rewards = torch.tensor(rewards, dtype=torch.float64)
    return Rollouts(torch.zeros_like(turns), turns >= 0, turns.clamp(min=0), old, reference, rewards, samples, 0 * old)


def rloo_advantages(played, anchor=0.0):
    return RLOO().advantages(replace(played, anchor=anchor))


def grpo_advantages(played):
    return GRPO().advantages(played)


def ppo_advantages(played, values, anchor=0.0, gae_lambda=1.0):
    """Before they are whitened."""
    return generalised_advantages(replace(played, values=values, anchor=anchor, gae_lambda=gae_lambda))


def policy_loss(name, played, advantages, log_probabilities, clip_range, anchor):
    return CLIPPED[name]().loss(replace(played, clip_range=clip_range, anchor=anchor), advantages, log_probabilities)


def test_a_turn_is_credited_with_the_rewards_that_follow_it():
    played = rollouts([[1, 2], [0, 6], [3, 0], [5, NAN]], [[0, 1, 1], [0, 0, 1], [0, -1, -1], [0, 1, -1]], 4)
    # The returns are 3, 6 and 3 from the first turn, and 2, 6 and 0 from the second.
    assert rloo_advantages(played).tolist() == [[-1.5, -1, -1], [3, 3, 5], [-1.5, 0, 0], [0, 0, 0]]
    first, second = -1 / 3**0.5, -(2 / 3) / (28 / 3) ** 0.5
    assert grpo_advantages(played)[0].tolist() == pytest.approx([first, second, second], abs=1e-4)
    assert ppo_advantages(played, torch.ones(4, 3)).tolist() == [[2, 1, 1], [5, 5, 5], [2, 0, 0], [0, 0, 0]]


def test_equal_rewards_and_a_lone_scored_episode_have_no_advantage():
    played = rollouts([[0.1], [0.1], [0.1], [7], [NAN], [NAN]], [[0]] * 6, 3)
    assert not rloo_advantages(played).any()
    assert not grpo_advantages(played).any()


def test_whitening_counts_only_what_was_written_and_scored():
    played = rollouts([[0], [0], [NAN]], [[0, 0], [0, -1], [0, 0]], 1)
    played = replace(played, values=-torch.tensor([[1.0, 2], [3, 9], [9, 9]]))
    assert PPO().advantages(played).flatten().tolist() == pytest.approx([-1, 0, 1, 0, 0, 0])


class TwoTurns:
    """One action, and then one or two more. Each of the six episodes has its own rewards."""

    EPISODES = ((0, 0), (0, 1, 0), (0, 1, 1), (1, 0), (1, 1, 0), (1, 1, 1))
    REWARDS = torch.tensor([[0.5, 1], [0.5, -1], [0.5, 3], [-1, 2], [-1, 0], [-1, 0.5]], dtype=torch.float64)

    def __init__(self):
        torch.manual_seed(0)
        self.states = sorted({episode[:place] for episode in self.EPISODES for place in range(len(episode))})
        self.logits, reference = torch.randn(2, len(self.states), 2, dtype=torch.float64)
        self.own, self.reference = (
            self.log_probabilities(self.logits.requires_grad_()),
            self.log_probabilities(reference),
        )
        self.chances = self.own.sum(1).exp()

    def log_probabilities(self, logits):
        table = logits.log_softmax(-1)
        rows = [[table[self.states.index(e[:place]), action] for place, action in enumerate(e)] for e in self.EPISODES]
        return torch.nn.utils.rnn.pad_sequence([*map(torch.stack, rows)], True)

    def gradient(self, value):
        return torch.autograd.grad(value, self.logits, retain_graph=True)[0]

    def expected_gradient(self, algorithm, advantages_of, samples, anchor=0.0):
        """Minus the loss's, over every group that could be played."""
        total = 0
        for group in map(list, itertools.product(range(6), repeat=samples)):
            turns = [[0, 1, 1 if len(self.EPISODES[episode]) == 3 else -1] for episode in group]
            played = rollouts(
                self.REWARDS[group].tolist(), turns, samples, self.own[group].detach(), self.reference[group]
            )
            loss = policy_loss(algorithm, played, advantages_of(played, group).double(), self.own[group], 0.2, anchor)
            total = total - self.chances[group].prod().detach() * loss
        return self.gradient(total)

    def objective(self, anchor):
        return (self.chances * (self.REWARDS.sum(1) - anchor * (self.own - self.reference).sum(1))).sum()


@pytest.mark.parametrize("anchor", [0, 0.3])
def test_rloo_and_ppo_have_the_exact_gradient_of_the_reward_less_the_kl(anchor):
    task = TwoTurns()
    wanted = task.gradient(task.objective(anchor))
    values = torch.tensor(
        [[0.3, 2.0 * episode[0], -1.0 * episode[0]] for episode in task.EPISODES]
    )  # of the past alone
    rloo = task.expected_gradient("rloo", lambda played, _: rloo_advantages(played, anchor), 3)
    ppo = task.expected_gradient("ppo", lambda played, group: ppo_advantages(played, values[group], anchor), 1)
    assert torch.allclose(rloo, wanted, atol=1e-6)
    assert torch.allclose(ppo, wanted, atol=1e-6)


def test_grpo_with_two_samples_has_the_exact_gradient_of_the_chance_to_win():
    """Its advantage is then the sign of the difference, over the root of 2."""
    task = TwoTurns()
    task.REWARDS = torch.nn.functional.pad(task.REWARDS.sum(1, keepdim=True), (1, 0))
    signs = (task.REWARDS[:, 1, None] - task.REWARDS[:, 1]).sign()
    wanted = task.gradient(task.chances @ signs @ task.chances.detach() / 2**0.5)
    assert torch.allclose(
        task.expected_gradient("grpo", lambda played, _: grpo_advantages(played), 2), wanted, atol=1e-4
    )


def test_grpos_anchor_has_the_exact_gradient_of_the_kl_at_each_visited_state():
    task = TwoTurns()
    visits = (task.own.cumsum(1) - task.own).detach()
    shares = torch.tensor(
        [
            [1 / sum(o[: p + 1] == e[: p + 1] for o in task.EPISODES) if p < len(e) else 0 for p in range(3)]
            for e in task.EPISODES
        ]
    )
    wanted = task.gradient(-(shares * (visits + task.own).exp() * (task.own - task.reference)).sum())
    found = task.expected_gradient("grpo", lambda played, _: torch.zeros(1, 3), 1, anchor=1.0)
    assert torch.allclose(found, wanted, atol=1e-6)


def random_batch():
    torch.manual_seed(1)
    old, reference, new = -torch.rand(3, 8, 5)
    turns = [[0] * length + [-1] * (5 - length) for length in (5, 3, 1, 4, 2, 5, 5, 3)]
    return rollouts(torch.randn(8, 1).tolist(), turns, 4, old, reference), (old + 1.2 * new + 0.6).requires_grad_()


def test_ppos_advantages_are_those_of_stable_baselines3():
    from gymnasium.spaces import Discrete
    from stable_baselines3.common.buffers import RolloutBuffer

    (played, _), values = random_batch(), torch.randn(8, 5)
    buffer = RolloutBuffer(3, Discrete(2), Discrete(2), "cpu", gae_lambda=0.7, gamma=1)
    buffer.values[:, 0] = values[1, :3].numpy()
    buffer.rewards[:, 0] = -0.1 * (played.old_log_probabilities - played.reference_log_probabilities)[1, :3].numpy()
    buffer.rewards[2] += played.rewards[1].item()
    buffer.compute_returns_and_advantage(torch.zeros(1), np.ones(1))
    assert ppo_advantages(played, values, 0.1, 0.7)[1].tolist() == pytest.approx(
        [*buffer.advantages[:, 0], 0, 0], abs=1e-5
    )


def trl_trainer(algorithm, tiny, folder, rewards):
    import datasets
    import trl

    kind, config, more = {
        "rloo": (trl.RLOOTrainer, trl.RLOOConfig, {}),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig, {"loss_type": "dr_grpo", "use_bias_correction_kl": True}),
    }[algorithm]
    sizes = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 5,
        "disable_dropout": True,
    }
    settings = config(str(folder), use_cpu=True, bf16=False, report_to="none", beta=0.3, epsilon=0.2, **sizes, **more)
    trainer = kind(tiny.gpt2, lambda **_: rewards, settings, datasets.Dataset.from_dict({"prompt": ["Tea?"] * 8}))
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "ppo"])
def test_the_advantages_and_the_losses_are_trls(algorithm, tiny, tmp_path):
    """TRL has no PPO, but its GRPO takes an advantage for each token, and without an anchor that is PPO's loss."""
    played, new = random_batch()
    trainer = trl_trainer(algorithm.replace("ppo", "grpo"), tiny, tmp_path, played.rewards[:, 0].tolist())
    inputs = trainer._generate_and_score_completions([{"prompt": "Tea?"}] * 8)  # the KL is still 0
    advantages = (rloo_advantages if algorithm == "rloo" else grpo_advantages)(played)
    assert torch.allclose(inputs["advantages"], advantages[:, 0], atol=1e-4)
    if algorithm == "ppo":
        trainer.beta, inputs["advantages"] = 0.0, (advantages := ppo_advantages(played, torch.randn(8, 5)))
    old = played.old_log_probabilities
    inputs |= {"completion_ids": played.ids, "completion_mask": played.written.long(), "old_logps": old.sum(1)}
    inputs |= {"old_per_token_logps": old, "ref_per_token_logps": played.reference_log_probabilities}
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (new, torch.zeros_like(new), None)
    theirs = trainer._compute_loss(trainer.model, inputs) * (1 if algorithm == "rloo" else 5)
    ours = policy_loss(algorithm, played, advantages, new, 0.2, 0.3)
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-4)
    assert torch.allclose(*(torch.autograd.grad(loss, new)[0] for loss in (ours, theirs)), atol=1e-4)
    assert ours.item() != pytest.approx(policy_loss(algorithm, played, advantages, new, 100, 0.3).item(), abs=1e-3)
