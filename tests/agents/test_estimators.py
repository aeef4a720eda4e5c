"""The policy gradient against the exact one, on a task with 24 possible episodes."""

import itertools

import numpy as np
import pytest
import torch

from dialogym.agents import estimators, reinforce
from dialogym.agents.baselines import BUILT_IN, Groups, MovingAverage, Normalizer, advantages, leave_one_out
from dialogym.agents.estimators import Drawn, mask_terms, token_terms
from dialogym.agents.reinforce import Reinforce
from dialogym.corpus.corpus import Corpus, Ragged
from dialogym.corpus.text import BLANK, END, Vocabulary
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.errors import DialogymError
from dialogym.models.cascade import Generator, Masker
from dialogym.rewards.mix import Mix
from dialogym.settings import Settings

A, B = 4, 5
TEMPERATURE = 0.8


def payoff(skeleton, response):
    """Best where only the first word is kept, and the response is "b" alone. Each is ids with the places first."""
    return 0.5 * (skeleton[0] == A) - 0.7 * (skeleton[1] == B) + (response[0] == B) - 0.8 * (response[1] > END)


def make_trainer(own_baseline=None, masker_loss=None, **settings):
    def reward(episodes):
        skeletons, responses = (episodes.tokens(field).ids.numpy().T for field in ("skeletons", "responses"))
        return payoff(skeletons, np.pad(responses, ((0, 1), (0, 0))))

    texts, vocabulary, pairs = ["a", "b", "b a", "a b"], Vocabulary(["a", "b"]), np.array([0, 2])
    tokens = Ragged.of_ids([vocabulary.encode(text) for text in texts])
    stored = Ragged(np.frombuffer("".join(texts).encode(), np.uint8), np.cumsum([0, *map(len, texts)]))
    corpus = Corpus(stored, tokens, np.array([0, 0, 2, 2]), {"train": pairs}, vocabulary, frozenset(), 2, {}, "")
    batch = CascadeBatch(Examples(corpus, np.array([[0, 2]] * 16), pairs), Mix(reward))
    torch.manual_seed(1)
    masker, generator = Masker(6, 4, 2, dropout=0.5).eval(), Generator(6, 4, 2, 4, dropout=0.5).eval()
    chosen = Settings.resolve({"masker_anchor": 0, "generator_anchor": 0, "temperature": TEMPERATURE}, settings)
    return Reinforce(batch, masker, generator, chosen, own_baseline, masker_loss=masker_loss)


def expected_reward(trainer):
    """By enumeration, with nothing of the trainer but its two networks."""
    query, total = torch.tensor([[A]]), 0
    chances = trainer.masker(query, torch.tensor([[B, A]]), torch.tensor([[A, B]]))[0].sigmoid()
    for keep in itertools.product([False, True], repeat=2):
        skeleton = [word if kept else BLANK for word, kept in zip([A, B], keep, strict=True)]
        of_mask = torch.where(torch.tensor(keep), chances, 1 - chances).prod()
        state = trainer.generator.start(query, torch.tensor([skeleton]))
        for first, second in itertools.product([A, B], [A, B, END]):
            mixed, _ = trainer.generator.read(state, torch.tensor([[END, first]]))
            logits = trainer.generator.output(mixed[0]) / TEMPERATURE
            of_response = logits[0, A:].softmax(0)[first - A] * logits[1, END:].softmax(0)[second - END]
            total = total + of_mask * of_response * payoff(skeleton, [first, second])
    return total


def gradient_errors(trainer):
    """For each agent, the distance of the estimator's mean from the exact gradient, relative to that."""

    def gradients(value):
        agents = (trainer.masker, trainer.generator)
        found = (torch.autograd.grad(value, list(a.parameters()), retain_graph=True) for a in agents)
        return [torch.cat([gradient.flatten() for gradient in each]) for each in found]

    draws = [gradients(-trainer.loss(np.zeros(2500, dtype=np.int64))[0]) for _ in range(6)]
    means = [torch.stack(each).mean(0) for each in zip(*draws, strict=True)]
    return [
        float((mean - exact).norm() / exact.norm())
        for mean, exact in zip(means, gradients(expected_reward(trainer)), strict=True)
    ]


@pytest.mark.parametrize("baseline", BUILT_IN)
@pytest.mark.slow
def test_the_estimators_mean_is_the_exact_gradient(baseline):
    assert max(gradient_errors(make_trainer(baseline=baseline))) < 0.06


@pytest.mark.slow
def test_that_test_catches_a_biased_baseline():
    assert min(gradient_errors(make_trainer(lambda groups: groups.rewards.mean(1)))) > 0.2


@pytest.mark.slow
def test_both_agents_find_the_best_policy():
    trainer = make_trainer(masker_rate=0.05, generator_rate=0.05)
    assert expected_reward(trainer) < 0.5
    for _ in range(80):
        trainer.step()
    assert expected_reward(trainer) > 1.45  # of 1.5, which neither agent can approach alone


@pytest.mark.slow
def test_the_kl_is_zero_at_first_and_the_anchors_hold_it_down():
    def kls(anchor):
        trainer = make_trainer(masker_rate=0.02, generator_rate=0.02, masker_anchor=anchor, generator_anchor=anchor)
        steps = [trainer.step() for _ in range(50)]
        return np.array([[step["masker/kl"], step["generator/kl"]] for step in steps])

    free, held = kls(0), kls(3)
    assert free[0] == pytest.approx([0, 0], abs=1e-6)
    assert (held[-1] > 0).all()
    assert (held[-1] < free[-1] / 5).all()


def test_the_hand_written_backward_pass_is_exact():
    torch.manual_seed(0)
    logits, anchor = torch.randn(2, 3, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: token_terms(x, anchor, torch.tensor([0, 4, 2]))[:2], logits.requires_grad_()
    )


@pytest.mark.parametrize("draws", [2, 3])
def test_over_all_draws_of_rare_words_the_mean_gradients_are_exact(draws):
    torch.manual_seed(0)
    logits, anchor = torch.randn(2, 5, dtype=torch.float64)
    chances, token = logits.softmax(0), 3
    words = torch.tensor(list(itertools.product([2, 3, 4], repeat=draws)))
    weights = (chances[words] / chances[2:].sum()).prod(1)

    def terms(logits, anchor):
        given = logits[:2], logits[token], chances[2:].sum(), chances[token]
        common, *rest = (value.expand(len(words), *value.shape) for value in given)
        drawn = Drawn(common, logits[words], *rest)
        chosen, entropy = drawn.log_probability()
        return chosen, drawn.kl(anchor[:2].expand_as(common), anchor[words]), entropy

    exact = token_terms(logits.requires_grad_()[None], anchor[None], torch.tensor([token]))
    chosen, kl, entropy = terms(logits, anchor)
    for found, wanted in ((chosen, exact.log_probability), (kl, exact.kl)):
        gradients = (torch.autograd.grad(value, logits, retain_graph=True) for value in (weights @ found, wanted))
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(chosen, exact.log_probability.expand_as(chosen))
    torch.testing.assert_close(weights @ entropy, exact.entropy[0])
    assert 0.5 * exact.kl < weights @ kl <= exact.kl  # the log of an unbiased sum
    assert terms(logits, logits.detach() + 7)[1].abs().max() < 1e-12


@pytest.mark.parametrize(
    ("common", "samples", "queries", "algorithm", "error"),
    [(5, 1, 16, "reinforce", 1e-4), (5, 1, 16, "ppo", 1e-4), (4, 4, 2000, "reinforce", 0.03)],
)
def test_a_recorded_pass_has_the_gradient_of_a_full_one(monkeypatch, common, samples, queries, algorithm, error):
    """With one rare word and one sample nothing is left to chance. With two and four, it must average out."""
    monkeypatch.setattr(estimators, "COMMON_WORDS", common)
    monkeypatch.setattr(reinforce, "is_worthwhile", lambda *_: True)
    trainer = make_trainer(samples=samples, baseline="none", algorithm=algorithm, masker_anchor=1, generator_anchor=1)
    for weight in (weights := [*trainer.masker.parameters(), *trainer.generator.parameters()]):
        weight.data += 0.3 * torch.randn_like(weight)
    passes = [trainer.loss(examples) for examples in (np.zeros(queries, dtype=np.int64), None)]
    recorded, full = (torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]) for loss, _ in passes)
    assert 0 < (recorded - full).norm() < error * full.norm()
    assert torch.allclose(*(figures["generator/entropy"] for _, figures in passes), rtol=error)


def test_a_masker_with_no_rate_is_frozen_and_any_other_also_learns_from_its_own_loss():
    def bias_after(**settings):
        trainer = make_trainer(lambda groups: groups.rewards, lambda masker: masker.keep_word.bias.sum(), **settings)
        before = trainer.masker.keep_word.bias.item()
        return trainer.step()["masker/gradient_norm"], trainer.masker.keep_word.bias.item() - before

    assert bias_after(masker_rate=0.1) == pytest.approx((1, -0.1))
    assert bias_after(masker_rate=0) == (0, 0)


def test_policy_terms_by_hand():
    wanted = pytest.approx([np.log(0.75), 0.75 * np.log(1.5) + 0.25 * np.log(0.5), 0.5623], abs=1e-4)
    tokens = token_terms(torch.tensor([[0.25, 0.75]]).log(), torch.zeros(1, 2), torch.tensor([1]))
    first_only = torch.tensor([[True, False]])
    words = mask_terms(torch.tensor([[3.0, 9.0]]).log(), torch.zeros(1, 2), first_only, first_only)
    assert [float(term) for term in tokens] == wanted
    assert [float(term) for term in words] == wanted


def groups(rewards):
    return Groups(torch.tensor(rewards, dtype=torch.float64), None, None)


def test_leave_one_out_by_hand_and_exactly_zero_for_equal_rewards():
    assert advantages(leave_one_out, "", groups([[1, 2, 6], [0.1, 0.1, 0.1]])).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]


def test_the_moving_average_knows_only_earlier_steps():
    average = MovingAverage(0.5)
    assert [float(average(groups([[reward]]))) for reward in (3, 6, 100)] == [0, 3, 5]


@pytest.mark.parametrize(
    ("baseline", "message"),
    [(lambda _: [1, 2, 3], "shape"), (lambda _: np.nan, "finite"), (lambda _: 1 / 0, "ZeroDivision")],
)
def test_a_bad_baseline_is_named(baseline, message):
    with pytest.raises(DialogymError, match=f"baseline mine .*{message}"):
        advantages(baseline, "mine", groups([[1, 2], [3, 4]]))


def test_normalisation_evens_out_scales_and_survives_a_constant_term():
    normalizer, terms = (
        Normalizer(),
        {"small": torch.tensor([0.0, 0.2]), "large": torch.tensor([100.0, 300.0]), "flat": torch.ones(2)},
    )
    normalizer.update(terms)
    assert torch.cat(list(normalizer(terms).values())).tolist() == pytest.approx([-1, 1, -1, 1, 0, 0])


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "ppo"])
@pytest.mark.slow
def test_both_agents_learn_by_a_clipped_objective_over_several_passes(algorithm):
    trainer = make_trainer(algorithm=algorithm, epochs=2, masker_rate=0.05, generator_rate=0.05)
    for _ in range(30):
        trainer.step()
    assert expected_reward(trainer) > 1.3  # of 1.5; neither agent can pass 1.1 alone


def test_rloos_first_pass_has_the_gradient_of_reinforce_and_a_later_one_is_clipped():
    def gradient(trainer, examples):
        weights = [*trainer.masker.parameters(), *trainer.generator.parameters()]
        return torch.cat([each.flatten() for each in torch.autograd.grad(trainer.loss(examples)[0], weights)])

    examples = np.zeros(8, dtype=np.int64)
    wanted = gradient(make_trainer(), examples)
    trainer = make_trainer(algorithm="rloo", clip_range=1e-3)
    assert torch.allclose(gradient(trainer, examples), wanted, atol=1e-6)
    trainer._rollouts.old_log_probabilities.sub_(trainer._advantages.sign())  # as if every action had moved enough
    assert not gradient(trainer, None).any()


def test_an_unscored_episode_is_left_out_of_its_group():
    rewards = [[1, np.nan, 4], [np.nan, np.nan, np.nan]]
    assert advantages(leave_one_out, "", groups(rewards)).tolist() == [[-3, 0, 3], [0, 0, 0]]
    assert advantages(lambda seen: seen.rewards.mean(1), "", groups(rewards)).tolist() == [[-1.5, 0, 1.5], [0, 0, 0]]
