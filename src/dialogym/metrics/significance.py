"""Standard errors, the correlation of ranks, and a paired bootstrap over queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import stdtrit

from dialogym.metrics.wording import Words, ngrams


class Estimate(NamedTuple):
    mean: float
    error: float
    """The standard error of the mean."""

    @classmethod
    def of(cls, values: ArrayLike) -> "Estimate":
        """For a paired difference, pass the differences."""
        array = np.asarray(values, dtype=np.float64)
        return cls(float(array.mean()), float(array.std(ddof=1) / np.sqrt(len(array))) if len(array) > 1 else 0.0)

    @classmethod
    def of_groups(cls, values: np.ndarray, groups: np.ndarray) -> "Estimate":
        """Values of one group may depend on each other, and NaN is left out. With a group each, this is `of`."""
        known = np.isfinite(values)
        return cls.of_change(np.zeros(known.sum()), values[known], groups[known], groups[known])

    @classmethod
    def of_change(
        cls, before: np.ndarray, after: np.ndarray, before_groups: np.ndarray, after_groups: np.ndarray
    ) -> "Estimate":
        """The mean after less the mean before, with the cluster-robust error. A group may have values on both sides."""
        if not (len(before) and len(after)):
            return cls(0.0, 0.0)
        pulls = np.concatenate([(before.mean() - before) / len(before), (after - after.mean()) / len(after)])
        sums = np.bincount(np.unique(np.concatenate([before_groups, after_groups]), return_inverse=True)[1], pulls)
        return cls(float(after.mean() - before.mean()), float(np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1))))

    def above_zero(self, errors: float = 2) -> bool:
        return self.mean > errors * self.error

    def below_zero(self, errors: float = 2) -> bool:
        return self.mean < -errors * self.error


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    """The correlation of ranks; 0 where either side does not vary."""
    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    from scipy.stats import rankdata  # slow to import, and training does not need it

    return float(np.corrcoef(rankdata(first), rankdata(second))[0, 1])


_RESAMPLES = 1000


@dataclass(frozen=True)
class Draws:
    values: np.ndarray
    """The figure on all the queries, and then on each resample."""
    shifts: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """Each training seed's pull on the figure. The sum of their squares is the variance that the seeds give it."""
    seeds: tuple[int, ...] = ()
    """How many seeds each trained system in it has."""

    @classmethod
    def of_seeds(cls, each: Sequence["Draws"]) -> "Draws":
        """The mean of one figure over the seeds of a system."""
        values, count = np.array([draws.values for draws in each]), len(each)
        shifts = (values[:, 0] - values[:, 0].mean()) / np.sqrt(max(count * (count - 1), 1))
        return cls(values.mean(0), shifts, (count,))

    @classmethod
    def of(cls, function: Callable[..., np.ndarray], *parts: "Draws") -> "Draws":
        """A function of figures. They are paired by seed as by query, since systems of one seed may share networks."""
        values, count = function(*(part.values for part in parts)), max(len(part.shifts) for part in parts)
        moved = function(*(part.value + np.pad(part.shifts, (0, count - len(part.shifts))) for part in parts))
        return cls(values, moved - values[0], tuple(number for part in parts for number in part.seeds))

    @property
    def value(self) -> float:
        return float(self.values[0])

    @property
    def interval(self) -> list[float]:
        """At 95%, and centred on the value: a resample repeats queries, which makes its dist-n too low.

        The seeds' margin, by Student's t, is added in quadrature.
        """
        draws = self.values[1:][np.isfinite(self.values[1:])]
        margins = np.quantile(draws - draws.mean(), [0.025, 0.975])
        if several := [count for count in self.seeds if count > 1]:
            of_seeds = stdtrit(min(several) - 1, 0.975) * np.linalg.norm(self.shifts)
            margins = np.hypot(margins, of_seeds) * [-1, 1]
        return (self.value + margins).tolist()

    def __sub__(self, other: "Draws") -> "Draws":
        return Draws.of(np.subtract, self, other)


class Resampling:
    def __init__(self, queries: int) -> None:
        drawn = np.random.default_rng(0).multinomial(queries, np.full(queries, 1 / queries), _RESAMPLES)
        self.weights = np.vstack([np.ones(queries), drawn])
        """How often each query is drawn: once in the first row, and then in each resample."""

    def sums(self, values: ArrayLike) -> np.ndarray:
        """[queries, ...] to [1 + resamples, ...]."""
        return self.weights @ np.asarray(values, dtype=np.float64)

    def ratio(self, above: ArrayLike, below: ArrayLike) -> Draws:
        return Draws(self.sums(above) / np.maximum(self.sums(below), 1))

    def mean(self, values: ArrayLike) -> Draws:
        """Over the queries whose value is not NaN."""
        known = np.isfinite(values)
        counts = self.sums(known)
        return Draws(self.sums(np.where(known, values, 0)) / np.where(counts > 0, counts, np.nan))

    def distinct(self, responses: Sequence[Words], order: int) -> Draws:
        """dist-n: distinct n-grams over the number of tokens."""
        numbers: dict[tuple, int] = {}
        found = [
            (numbers.setdefault(ngram, len(numbers)), row)
            for row, words in enumerate(responses)
            for ngram in ngrams(words, order)
        ]
        cells = np.array(found, dtype=np.int64).reshape(-1, 2).T
        holders = sparse.csr_array(
            (np.ones(len(found), np.float32), tuple(cells)), shape=(len(numbers), len(responses))
        )
        present = (holders @ self.weights.T.astype(np.float32) > 0).sum(0)
        return Draws(present / np.maximum(self.sums([*map(len, responses)]), 1))


def bootstrap_interval(statistic: Callable[[np.ndarray], float], groups: ArrayLike) -> tuple[float, float]:
    """The 95% interval of a statistic of row numbers. Rows of one group are drawn together."""
    labels = np.unique(np.asarray(groups), return_inverse=True)[1]
    draws = Resampling(labels.max() + 1).weights[1:, labels].astype(np.int64)
    low, high = np.quantile([statistic(np.arange(len(labels)).repeat(draw)) for draw in draws], [0.025, 0.975])
    return float(low), float(high)
