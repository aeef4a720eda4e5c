"""A comparison's `results.json`: every figure of every system, and the papers' claims. No model is needed for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from dialogym.corpus.text import tokenize
from dialogym.files import read_json
from dialogym.metrics.significance import Draws, Resampling
from dialogym.metrics.wording import bleu_of, bleu_statistics, outcome_figures
from dialogym.systems.ratings import Ratings, sign_test
from dialogym.systems.records import ComparisonFolder, Queries, SystemRecord
from dialogym.systems.settings import RGRW_RIVALS, SEVERAL

Leads = dict[str, Draws]
"""Paired differences that a claim says are all above zero."""
_GENERATIVE = ("seq2seq", "mmi", "editvec", "skp", "jnt")
_FEWEST_RATED = 20
_RELATIVE = ("embedding_average", "embedding_extrema", "bleu2", "bleu3", "dist1", "dist2", "entropy")
_OPTIONAL = ("human_score", "perplexity", "bleu2", "bleu3", "embedding_average", "embedding_extrema", "relative")
_SIMILARITY_EDGES = (0.0, 0.2, 0.3, 0.4, 0.6, 1.0)
_FEWEST_IN_BIN = 5


def results_of(folder: ComparisonFolder, records: Sequence[SystemRecord]) -> dict[str, Any]:
    """`records` are those of the first seed that have been measured."""
    ratings = Ratings(folder)
    again = [r for repeat in folder.repeats() for r in repeat.records() if r.instruments == records[-1].instruments]
    figures = Figures(folder.queries(), records, ratings, again)
    rows = {record.name: _row(record, figures) for record in records}
    return {
        "queries": len(figures.similarity),
        "corpus": read_json(folder.path / "corpus/corpus.json")["counts"],
        **records[-1].instruments,
        "relative_to": figures.relative_to,
        "systems": {name: row for name, row in rows.items() if name not in ("human", *SEVERAL)},
        "several_pairs": {name: row for name, row in rows.items() if name in SEVERAL},
        "human": rows["human"],
        "skeletons": {label: _with_intervals(row) for label, row in figures.skeletons.items()},
        "by_similarity": list(_by_similarity(figures)),
        "ratings": _ratings(ratings, figures),
        "claims": [claim for claim in _claims(figures) if claim["evidence"]],
    }


class Figures:
    """Every figure is worked out on the same bootstrap resamples of the test queries."""

    def __init__(
        self, queries: Queries, records: Sequence[SystemRecord], ratings: Ratings, again: Sequence[SystemRecord]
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

    def _per_query(self, record: SystemRecord) -> dict[str, np.ndarray]:
        retrieved = (
            tokenize({**row, **own}["retrieved_response"])
            for row, own in zip(self._queries, record.replies, strict=True)
        )
        distances = np.array([*map(Levenshtein.distance, map(tokenize, record.responses), retrieved)])
        return {
            name: np.pad(values, (0, len(self._queries) - len(values)), constant_values=np.nan)
            for name, values in record.measures.items()
            if name.startswith("critic")
        } | {"edit_distance": distances}

    def _of(self, record: SystemRecord, measures: Mapping[str, np.ndarray]) -> dict[str, Draws]:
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


def _row(record: SystemRecord, figures: Figures) -> dict[str, Any]:
    runs, each = figures.runs[record.name], figures.by_seed[record.name]
    row = {"pairs": None} | record.findings | dict.fromkeys(_OPTIONAL)
    row |= {name: getattr(record, name) for name in ("updates", "helper_updates", "seconds_a_reply")}
    row["seeds"] = len(runs) if record.has_seed else None
    if len(runs) > 1:
        row["by_seed"] = {name: [own[name].value for own in each] for name in each[-1]}
        if warnings := [text for run in runs for text in run.findings.get("warnings", ())]:
            row["warnings"] = list(dict.fromkeys(warnings))
    return row | _with_intervals(figures.of[record.name])


def _with_intervals(figures: Mapping[str, Draws]) -> dict[str, Any]:
    known = {name: draws for name, draws in figures.items() if np.isfinite(draws.value)}
    intervals = {name: draws.interval for name, draws in known.items()}
    return {name: draws.value for name, draws in known.items()} | {"intervals": intervals}


def _by_similarity(figures: Figures) -> Iterator[dict[str, Any]]:
    bins = np.digitize(figures.similarity, _SIMILARITY_EDGES[1:-1])
    for number, (low, high) in enumerate(pairwise(_SIMILARITY_EDGES)):
        if (chosen := bins == number).sum() >= _FEWEST_IN_BIN:
            systems = {
                name: _with_intervals({measure: figures.within(name, measure, chosen) for measure in measures})
                for name, measures in figures.per_query.items()
                if name not in SEVERAL
            }
            yield {"similarity": [low, high], "queries": int(chosen.sum()), "systems": systems}


def _ratings(ratings: Ratings, figures: Figures) -> dict[str, Any] | None:
    scores = {name: values["human_score"] for name, values in figures.per_query.items() if "human_score" in values}
    if not scores:
        return None
    best_first = sorted(scores, key=lambda name: -np.nanmean(scores[name]))
    return {
        "raters": ratings.raters,
        "agreement": ratings.agreement(),
        "queries": {name: int(np.isfinite(values).sum()) for name, values in scores.items()},
        "sign_tests": [
            {"first": first, "second": second} | sign_test(scores[first], scores[second])
            for first, second in combinations(best_first, 2)
        ],
    }


def _claims(figures: Figures) -> Iterator[dict[str, Any]]:
    """Each claim of the two papers. One that names none of the comparison's systems has no evidence."""

    def claim(text: str, basis: str, leads: Leads, about: Sequence[str] = ()) -> dict[str, Any]:
        """`seeds` is the fewest that a trained system in it has, and `missing` has the systems that it lacks."""
        seeds = min((count for lead in leads.values() for count in lead.seeds), default=None)
        missing = [name for name in about if name not in figures.of]
        return {"claim": text, "basis": basis, "seeds": seeds, **_outcome(leads), "missing": missing}

    def of_quality(text: str, leads: Callable[[str], Leads], about: Sequence[str] = ()) -> dict[str, Any]:
        """The paper's evidence is people's ratings. Until those cover the claim, the critic's result only stands in."""
        if (by_people := leads("human_score")).keys() == (by_critic := leads("critic")).keys():
            return claim(text, "ratings", by_people, about)
        found = claim(text, "critic", by_critic, about)
        others = {key: _outcome(leads(key)) for key in figures.per_query["human"] if key.startswith("critic_")}
        found |= {"verdict": "untested", "by_critic": found["verdict"]}
        return found | ({"other_judges": others} if others else {})

    def beats(*couples: tuple[str, str]) -> Callable[[str], Leads]:
        return lambda measure: {f"{a} − {b}": gain for a, b in couples if (gain := _gain(figures, measure, a, b))}

    def of_rgrw(text: str, metrics: Sequence[str], rivals: Sequence[str]) -> dict[str, Any]:
        """Against the best of the rivals in each metric."""
        present, leads = [name for name in rivals if name in figures.of and "rgrw" in figures.of], {}
        for metric in metrics if present else ():
            best = max((figures.of[name][metric].value, name) for name in present)[1]
            leads[f"{metric}, rgrw − {best}"] = figures.of["rgrw"][metric] - figures.of[best][metric]
        return claim(text, "metrics", leads, rivals)

    def lead(of: Mapping[str, Draws], first: str, second: str, unit: str = "") -> Leads:
        return {f"{unit}{first} − {second}": of[first] - of[second]} if {first, second} <= of.keys() else {}

    f1, times = {label: row["f1"] for label, row in figures.skeletons.items()}, figures.milliseconds
    yield of_quality("CAS leads the generative systems", beats(*(("cas", name) for name in _GENERATIVE)), _GENERATIVE)
    yield of_quality("Skeletons beat SKP", beats(("cas", "skp"), ("jnt", "skp")), ("cas", "jnt"))
    yield claim("CAS's skeleton F1 beats JNT's", "F1", lead(f1, "cas", "jnt"))
    yield of_quality("CAS gains most at low query similarity", lambda measure: _low_less_high(figures, measure))
    yield of_quality("Single beats Multiple", beats(("cas-single", "cas-multiple")))
    yield of_rgrw("RGRW is the most diverse and informative", ("dist1", "dist2", "entropy"), RGRW_RIVALS)
    yield of_rgrw("RGRW leads in Emb-ex", ("embedding_extrema",), RGRW_RIVALS)
    yield of_rgrw("RGRW leads in R_a", ("relative",), RGRW_RIVALS)
    yield of_rgrw("The response weight adds diversity", ("dist2", "entropy"), ("rgrw-no-rw",))
    yield of_rgrw("Both attentions beat either alone", ("relative",), ("rgrw-no-eda", "rgrw-no-rw"))
    yield claim("RGRW replies faster than ConKADI", "timing", lead(times, "conkadi", "rgrw", "ms a reply, "))


def _gain(figures: Figures, measure: str, first: str, second: str, chosen: Any = True) -> Draws | None:
    """Over the `chosen` queries on which both systems have the measure."""
    ours, theirs = (figures.per_query.get(name, {}).get(measure) for name in (first, second))
    if ours is None or theirs is None:
        return None
    known = np.isfinite(ours - theirs)
    if not (known & chosen).any() or (measure == "human_score" and known.sum() < min(_FEWEST_RATED, len(ours))):
        return None
    return figures.within(first, measure, known & chosen) - figures.within(second, measure, known & chosen)


def _low_less_high(figures: Figures, measure: str) -> Leads:
    """The queries are halved at their median similarity."""
    is_low, leads = figures.similarity <= np.median(figures.similarity), {}
    for rival in ("ir-rerank", "editvec"):
        low, high = (_gain(figures, measure, "cas", rival, half) for half in (is_low, ~is_low))
        if low and high:
            leads[f"lead over {rival}, low half − high half"] = low - high
    return leads


def _outcome(leads: Leads) -> dict[str, Any]:
    evidence = {label: {"difference": lead.value, "interval": lead.interval} for label, lead in leads.items()}
    if any(lead.interval[1] < 0 for lead in leads.values()):
        return {"verdict": "did not hold", "evidence": evidence}
    return {"verdict": "held" if all(x.interval[0] > 0 for x in leads.values()) else "unclear", "evidence": evidence}
