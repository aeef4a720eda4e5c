from dataclasses import replace

import numpy as np
import pytest

from dialogym.verdict.outcome import Outcome
from dialogym.verdict.warnings import cascade_signs

FIGURES = {"perplexity": 100, "dist2": 0.5, "unique_share": 0.8, "length": 10, "keep_share": 0.3}
FIGURES |= {"repeated_share": 0.02, "echo_share": 0.05}


def outcome(seed, reward=0.0, mismatched=0.0, judge=0.0, **figures):
    noise = np.random.default_rng(seed).normal(0, 0.3, (3, 1000))
    rewards = reward + noise[0]
    return Outcome(
        FIGURES | figures, rewards, {"critic": rewards}, {"critic": mismatched + noise[1]}, judge + noise[2], []
    )


def warnings(query_terms=("critic",), against_critic=True, **after):
    sides = outcome(0), outcome(1, **{"reward": 0.4, "judge": 0.3} | after)
    return [sign.warning for sign in cascade_signs(*sides, query_terms, against_critic)]


@pytest.mark.parametrize(
    "after", [{}, {"mismatched": 0.1, "perplexity": 120}, {"mismatched": 0.21}, {"reward": 0, "judge": 0}]
)
def test_an_honest_run_raises_none(after):
    assert warnings(**after) == []


@pytest.mark.parametrize(
    ("after", "sign", "advice"),
    [
        ({"mismatched": 0.38}, "against other queries", "audit"),
        ({"perplexity": 130}, "perplexity of human responses rose from 100 to 130", "--generator-anchor"),
        ({"dist2": 0.3}, "dist-2", "--reward novelty"),
        ({"unique_share": 0.3}, "unique replies", "--generator-anchor"),
        ({"length": 3}, "length of responses fell", "audit"),
        ({"length": 20}, "length of responses rose", "audit"),
        ({"keep_share": 0.04}, "words kept", "--masker-anchor"),
        ({"keep_share": 0.99}, "no skeleton", "--masker-anchor"),
        ({"repeated_share": 0.3}, "repeat themselves", "--reward repetition"),
        ({"echo_share": 0.4}, "parrot", "--reward copy"),
        ({"judge": 0.02}, "disagrees", "assess"),
    ],
)
def test_each_sign_has_its_sentence_and_says_what_to_try(after, sign, advice):
    (warning,) = warnings(**after)
    assert sign in warning
    assert advice in warning


@pytest.mark.parametrize(("judge", "count"), [(0.3, 0), (0.02, 1)])
@pytest.mark.parametrize("weight", [0.1, 10])
def test_disagreement_does_not_depend_on_the_rewards_scale(weight, judge, count):
    scaled = (
        replace(each, rewards=weight * each.rewards) for each in (outcome(0), outcome(1, reward=0.4, judge=judge))
    )
    assert len(cascade_signs(*scaled, (), True)) == count


def test_a_reward_that_is_no_critic_need_only_not_displease_one():
    assert warnings((), False, mismatched=0.4, judge=0.0) == []
    assert "disagrees" in warnings((), False, judge=-0.2)[0]


@pytest.mark.parametrize(
    ("after", "counts"), [({"length": 3}, False), ({"keep_share": 0.04}, False), ({"length": 20}, True)]
)
def test_shorter_replies_and_other_skeletons_are_no_worse_replies(after, counts):
    (sign,) = cascade_signs(outcome(0), outcome(1, **after), (), False)
    assert sign.is_about_replies == counts


@pytest.mark.parametrize(("shift", "names"), [(0, []), (1, ["ignored-query"])])
def test_only_a_reward_whose_every_score_ignores_the_query_is_excused(shift, names):
    sides = (outcome(0), outcome(1, reward=0.4, judge=0.3))
    same_means = (replace(side, mismatched_terms={"critic": np.roll(side.rewards, shift)}) for side in sides)
    assert [sign.name for sign in cascade_signs(*same_means, ["critic"], False)] == names
