import math

import numpy as np
import pytest

from dialogym.metrics.significance import Estimate, bootstrap_interval, spearman
from dialogym.metrics.wording import corpus_bleu, distinct, echo_share, repeated_share, skeleton_figures, unique_share
from dialogym.reports.plots import over_seeds


def test_diversity_by_hand():
    responses = ["a b a b".split(), "a b".split(), "a b".split()]
    assert (distinct(responses, 1), distinct(responses, 2), unique_share(responses)) == (2 / 8, 2 / 8, 2 / 3)


def test_repeats_and_echoes_by_hand():
    assert repeated_share("a b a b c".split(), 2) == 1 / 4
    assert echo_share("a b c".split(), "x a b".split()) == 1 / 2


def test_bleu_by_hand():
    assert corpus_bleu(["The cat sat!"], ["the cat ran !"], 2) == pytest.approx(100 * math.sqrt(3 / 4 * 1 / 3))


def test_skeleton_figures_by_hand():
    figures = skeleton_figures(np.array([1, 1, 1, 0, 0], bool), np.array([1, 0, 0, 1, 0], bool))
    assert figures == {"precision": 1 / 3, "recall": 1 / 2, "f1": 2 / 5, "accuracy": 2 / 5}


def test_errors_and_intervals_by_hand():
    assert Estimate.of([1, 3]) == (2, 1)
    assert over_seeds([1, 3])["margin"] == pytest.approx(12.706, abs=1e-3)
    assert over_seeds([1])["margin"] is None
    assert spearman(np.array([1, 2, 3]), np.array([1, 100, 10])) == pytest.approx(0.5)


def test_copies_of_a_row_do_not_narrow_a_grouped_interval():
    values = np.random.default_rng(0).normal(size=100)
    once = bootstrap_interval(lambda rows: values[rows].mean(), np.arange(100))
    copied = bootstrap_interval(lambda rows: values.repeat(5)[rows].mean(), np.arange(100).repeat(5))
    assert copied == pytest.approx(once)
    assert once[1] - once[0] == pytest.approx(2 * 1.96 * Estimate.of(values).error, rel=0.15)
