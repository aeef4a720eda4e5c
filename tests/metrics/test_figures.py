"""The figures of a comparison, against values worked out by hand."""

import math

import numpy as np
import pytest

from dialogym.metrics.significance import Draws, Resampling
from dialogym.metrics.wording import bleu_of, bleu_statistics, corpus_bleu, distinct, surprisal
from dialogym.systems.figures import relative_score
from dialogym.systems.measuring import average_similarity, extrema_similarity
from dialogym.systems.ratings import krippendorff_alpha, sign_test


def test_the_interval_of_a_mean_is_two_standard_errors_wide_and_skips_unknown_values():
    values = np.random.default_rng(1).normal(3, 2, 800)
    values[400:] = np.nan
    mean = Resampling(800).mean(values)
    assert mean.value == pytest.approx(values[:400].mean())
    assert np.subtract(mean.interval, mean.value) == pytest.approx([-0.196, 0.196], rel=0.2)


def test_differences_are_paired():
    resampling, values = Resampling(50), np.random.default_rng(0).normal(size=50)
    assert (resampling.mean(values + 1) - resampling.mean(values)).interval == pytest.approx([1, 1])


def over_seeds(*values):
    return Draws.of_seeds([Draws(np.full(3, float(value))) for value in values])


def test_the_spread_of_three_seeds_gives_students_interval():
    margin = 4.3027 * 2 / math.sqrt(3)
    assert over_seeds(1, 3, 5).interval == pytest.approx([3 - margin, 3 + margin], abs=1e-3)
    assert (over_seeds(1, 3, 5) - over_seeds(2)).interval == pytest.approx([1 - margin, 1 + margin], abs=1e-3)
    assert (over_seeds(1, 3, 5) - over_seeds(0, 2, 4)).interval == pytest.approx([1, 1])


def test_two_equal_systems_seldom_differ_once_their_seeds_count():
    rng, resampling = np.random.default_rng(0), Resampling(40)
    one, three = [], []
    for _ in range(200):
        first, second = ([resampling.mean(rng.normal(rng.normal(), 1, 40)) for _ in range(3)] for _ in range(2))
        one.append(np.prod((first[0] - second[0]).interval) > 0)
        three.append(np.prod((Draws.of_seeds(first) - Draws.of_seeds(second)).interval) > 0)
    assert np.mean(three) < 0.08 < 0.5 < np.mean(one)


def test_dist_n_lies_inside_its_interval():
    responses = np.random.default_rng(0).integers(400, size=(200, 6)).tolist()
    for order in (1, 2):
        draws = Resampling(200).distinct(responses, order)
        assert draws.interval[0] < draws.value == pytest.approx(distinct(responses, order))
        assert draws.value < draws.interval[1]


@pytest.mark.parametrize("order", [2, 3])
def test_summed_statistics_give_sacrebleus_corpus_score(order):
    responses, references = ["the cat sat down", "", "a dog, a dog"], ["The cat sat up.", "no", "a dog ran"]
    assert (
        bleu_of(bleu_statistics(responses, references).sum(0), order) == corpus_bleu(responses, references, order) > 0
    )


def test_embedding_metrics():
    response, reference = np.array([[3.0, 1.0], [0.0, -4.0]]), np.array([[1.0, 0.0]])
    assert average_similarity(response, reference) == pytest.approx(math.sqrt(0.5))
    assert extrema_similarity(response, reference) == pytest.approx(0.6)
    assert extrema_similarity(np.zeros((0, 2)), reference) == 0


def test_surprisal():
    assert surprisal([["a", "b"], ["unseen"], []], {"a": 4, "b": 2, "c": 2}) == [3, 3, 0]


def test_relative_score_gives_the_rgrw_papers_column():
    names = ("embedding_average", "embedding_extrema", "bleu2", "bleu3", "dist1", "dist2", "entropy")
    table = [
        [0.764, 0.845, 1.50, 0.44, 1.47, 14.17, 8.47],
        [0.868, 0.841, 5.43, 2.26, 1.73, 8.33, 7.87],
        [0.876, 0.851, 4.68, 1.79, 0.74, 3.97, 7.73],
        [0.871, 0.841, 5.18, 2.01, 1.05, 5.29, 7.73],
        [0.867, 0.852, 3.53, 1.27, 2.77, 18.78, 8.10],
        [0.794, 0.870, 1.70, 0.49, 3.24, 25.04, 11.42],
    ]
    rows = [{name: Draws(np.array([value])) for name, value in zip(names, row, strict=True)} for row in table]
    found = [relative_score(row, rows[:5]).value for row in rows]
    assert found == pytest.approx([0.87, 1.09, 0.89, 0.96, 1.19, 1.26], abs=0.021)


def test_alpha_of_krippendorffs_own_example():
    items = [[1, 1, 1], [2, 2, 3, 2], [3] * 4, [3] * 4, [2] * 4, [1, 2, 3, 4], [4] * 4, [1, 1, 2, 1], [2] * 4]
    assert krippendorff_alpha([*items, [5] * 3, [1, 1], [3]]) == pytest.approx(0.849, abs=1e-3)
    assert krippendorff_alpha([[1], [5]]) is None


def test_the_sign_test_leaves_out_ties_and_unrated_queries():
    first, second = np.array([2, 2, 2, 1, 3, np.nan]), np.array([1, 1, 1, 2, 3, 1])
    assert sign_test(first, second) == {"wins": 3, "losses": 1, "ties": 1, "p": pytest.approx(10 / 16)}
