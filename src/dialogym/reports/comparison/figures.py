"""Every figure of every system, each on the same bootstrap resamples of the test queries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from dialogym.corpus.text import tokenize
from dialogym.metrics.significance import Draws, Resampling
from dialogym.metrics.wording import bleu_of, bleu_statistics, outcome_figures
from dialogym.runs.ratings import Ratings
from dialogym.runs.records import Record

SEVERAL = ("cas-single", "cas-multiple", "cas-critic")
RGRW_RIVALS = ("ts2s", "copy", "gends", "ccm", "conkadi")
_RELATIVE = ("embedding_average", "embedding_extrema", "bleu2", "bleu3", "dist1", "dist2", "entropy")


class Figures:
    def __init__(
        self,
        queries: Sequence[Mapping[str, Any]],
        records: Sequence[Record],
        ratings: Ratings,
        again: Sequence[Record] = (),
    ) -> None:
        """`again` has the records of further seeds. Each figure is then a mean over its system's seeds."""
        self.resampling = Resampling(len(queries))
        self.similarity = np.array([row["similarity"] for row in queries])
        self._queries = queries
        self.runs = {first.name: [first, *(r for r in again if r.name == first.name)] for first in records}
        """Each system's record for each seed."""
        self._measures = {name: [*map(self._per_query, runs)] for name, runs in self.runs.items()}
        for name, (first, *_) in self._measures.items():  # people rate the first seed's replies
            first |= {"human_score": rated} if np.isfinite(rated := ratings.means(name)).any() else {}
        self.per_query = {name: measures[0] for name, measures in self._measures.items()}
        """The first seed's `critic`, `edit_distance` and any `human_score`, with NaN for a query that has none."""
        self.by_seed = {name: [*map(self._of, runs, self._measures[name])] for name, runs in self.runs.items()}
        self.of = {name: self._over_seeds(name, each) for name, each in self.by_seed.items()}
        timings = {name: np.array([time for r in runs for time in r.timings]) for name, runs in self.runs.items()}
        self.milliseconds = {name: Resampling(len(t)).mean(1000 * t) for name, t in timings.items() if len(t)}
        systems = [name for name in self.of if name not in ("human", *SEVERAL)]
        self.relative_to = [name for name in systems if name in RGRW_RIVALS] or systems
        if self.relative_to:
            rivals = [self.of[name] for name in self.relative_to]
            for figures in self.of.values():
                figures["relative"] = relative_score(figures, rivals)
        owners = {label: record.name for record in records for label in record.skeletons}
        self.skeletons = {label: self._skeleton(owners[label], label) for label in sorted(owners, key="rule".__eq__)}

    def _over_seeds(self, system: str, each: Sequence[Mapping[str, Draws]]) -> dict[str, Draws]:
        if not self.runs[system][0].has_seed:
            return dict(each[0])
        return {name: Draws.of_seeds([own[name] for own in each if name in own]) for name in each[0]}

    def _skeleton(self, system: str, label: str) -> dict[str, Draws]:
        counts = [record.skeletons[label] for record in self.runs[system] if label in record.skeletons]
        outcomes = (outcome_figures(Resampling(len(rows)).sums(rows)) for rows in counts)
        each = [{name: Draws(values) for name, values in figures.items()} for figures in outcomes]
        return each[0] if label == "rule" else self._over_seeds(system, each)

    def _per_query(self, record: Record) -> dict[str, np.ndarray]:
        retrieved = (tokenize(row["retrieved_response"]) for row in self._queries)
        distances = np.array([*map(Levenshtein.distance, map(tokenize, record.responses), retrieved)])
        return {
            name: np.pad(values, (0, len(self._queries) - len(values)), constant_values=np.nan)
            for name, values in record.measures.items()
            if name.startswith("critic")
        } | {"edit_distance": distances}

    def _of(self, record: Record, measures: Mapping[str, np.ndarray]) -> dict[str, Draws]:
        resampling, words = self.resampling, [*map(tokenize, record.responses)]
        asked = (set(tokenize(row["query"])) for row in self._queries)
        new_words = [[word for word in own if word not in query] for own, query in zip(words, asked, strict=True)]
        references, lengths = [row["reference"] for row in self._queries], [*map(len, words)]
        figures = {name: resampling.mean(values) for name, values in measures.items()}
        for order in (1, 2):
            figures[f"dist{order}"] = resampling.distinct(words, order)
            figures[f"dist{order}_without_query"] = resampling.distinct(new_words, order)
        figures["length"] = resampling.mean(lengths)
        figures["entropy"] = resampling.ratio(record.measures["surprisal"], lengths)
        if record.name != "human":  # which is the reference itself
            totals = resampling.sums(bleu_statistics(record.responses, references))
            figures |= {f"bleu{order}": Draws(np.array([bleu_of(row, order) for row in totals])) for order in (2, 3)}
            figures |= {name: resampling.mean(record.measures[name]) for name in _RELATIVE[:2]}
        if record.log_likelihoods:
            mean = resampling.ratio(record.log_likelihoods, [len(tokenize(text)) + 1 for text in references])
            figures["perplexity"] = Draws(np.exp(np.minimum(-mean.values, 100)))
        return figures

    def within(self, system: str, measure: str, chosen: np.ndarray) -> Draws:
        """The mean of a measure over some of the queries."""
        known = (own[measure] for own in self._measures[system] if measure in own)
        each = [{measure: self.resampling.mean(np.where(chosen, values, np.nan))} for values in known]
        return self._over_seeds(system, each)[measure]


def relative_score(own: Mapping[str, Draws], rivals: Sequence[Mapping[str, Draws]]) -> Draws:
    """R_a: the mean, over the seven metrics, of the score divided by the rivals' mean.

    A metric in which the rivals all score zero counts as 1. The human responses lack some metrics, and so have NaN.
    """

    def ratio(values: np.ndarray, *theirs: np.ndarray) -> np.ndarray:
        mean = np.mean(theirs, 0)
        return np.divide(values, mean, out=values * 0 + 1, where=mean != 0)

    unknown = Draws(np.full_like(own["dist1"].values, np.nan))
    ratios = (Draws.of(ratio, own.get(name, unknown), *(rival[name] for rival in rivals)) for name in _RELATIVE)
    return Draws.of(lambda *values: np.mean(values, 0), *ratios)
