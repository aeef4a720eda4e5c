"""What a skeleton is worth, by the way in which its response was retrieved and the size of the index."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from dialogym.agents.cascade import load_trained
from dialogym.agents.evaluation import Evaluation
from dialogym.corpus.corpus import Corpus, distinct
from dialogym.corpus.retrieval import QueryRetriever, Words, occurrences
from dialogym.corpus.text import END
from dialogym.envs.cascade_batch import Examples
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources

_SHARES = (1 / 64, 1 / 16, 1 / 4, 1)  # of the training pairs


def measure(resources: Resources, progress: Progress) -> dict[str, Any]:
    """The lead of the masker's skeletons over blank ones, on test queries, with a run's trained agents if it has any.

    The last index also has the training pairs that are too long for the agents, cut to length.
    """
    corpus, settings, folder = resources.corpus, resources.settings, resources.folder
    pretrained = resources.masker, resources.generator
    masker, generator = load_trained(folder.part("trained"), resources.device) if folder.has("trained") else pretrained
    test = Examples.of(corpus, resources.neighbours, "test").sample(settings.test_queries)
    pairs, reward = test.rows[:, 0], Mix(settings.reward, resources)

    def evaluation(rows: np.ndarray) -> Evaluation:
        return Evaluation(replace(test, rows=rows), reward, resources.second_critic, settings, resources.subwords)

    shuffled, others = np.random.default_rng(0).permutation(corpus.split("train")), corpus.pairs["filtered"]
    indexes = [shuffled[: max(round(share * len(shuffled)), 1)] for share in _SHARES]
    usable = others[np.diff(corpus.tokens.offsets)[others + 1] >= settings.min_length]
    indexes += [np.concatenate([shuffled, usable])] if len(usable) else []
    words, rows = Words(_indexing(corpus, indexes[-1]), progress), []
    for index in progress.track("Vary the index", indexes, len(indexes)):
        smaller = _indexing(corpus, index)
        searches = {"words": QueryRetriever(smaller, settings.query_candidates, words).for_pairs}
        searches |= {"meaning": resources.by_meaning(smaller).for_pairs} if settings.search == "meaning" else {}
        for search, find in searches.items():
            tried = evaluation(np.column_stack([pairs, hits := find(pairs)]))
            own = tried.rewards(masker, generator)
            lead = tried.estimate(own - tried.rewards_with("blank", generator, 0))
            figures = {"reward": tried.estimate(own).mean, "lead": lead.mean, "error": lead.error}
            rows.append({"search": search, "pairs": len(index), **figures, "found": _found_share(corpus, pairs, hits)})
    return {"queries": len(pairs), "is_trained": folder.has("trained"), "rows": rows}


def _indexing(corpus: Corpus, pairs: np.ndarray) -> Corpus:
    return replace(corpus, pairs=corpus.pairs | {"train": np.sort(pairs)})


def _found_share(corpus: Corpus, pairs: np.ndarray, hits: np.ndarray) -> float:
    """Of the human responses' known words that are no stop words, those that the retrieved responses have."""
    ids = corpus.response_ids(pairs)
    wanted = distinct(ids * ((ids > END) & ~np.isin(ids, corpus.vocabulary.ids(corpus.stop_words))))
    found = occurrences(wanted, corpus.response_ids(hits)[:, None])
    return int(np.count_nonzero(found)) / max(int(np.count_nonzero(wanted)), 1)


def draw(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    for search in sorted({row["search"] for row in rows}):
        sizes, leads, errors = np.array([[r["pairs"], r["lead"], r["error"]] for r in rows if r["search"] == search]).T
        axes.errorbar(sizes, leads, 1.96 * errors, marker="o", markersize=4, capsize=3, label=f"Search by {search}")
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="pairs in the index", ylabel="lead in reward, with 95% interval")
    axes.set_title("The masker's skeletons against blank ones")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
