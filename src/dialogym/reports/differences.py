"""How the trained agents of two runs differ, paired by query."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from math import hypot
from typing import Any

import numpy as np

from dialogym.corpus.text import tokenize
from dialogym.files import digest
from dialogym.reports.finished import FinishedRun, Sample
from dialogym.settings import RewardSettings
from dialogym.verdict.pairing import CONVERSATION, FEWEST_PROMPTS, Pairing

_REWARD_SETTINGS = ("env", "turns", "partner", *RewardSettings.model_fields)
_MODELS_READ = {"critic": "critic", "match": "critic", "mmi": "inverse", "fluency": "inverse"}
_MODELS_READ |= {"embedding": "vectors", "novelty": "vectors"}


def by_query(run: FinishedRun) -> dict[Hashable, list[Sample]]:
    """A query is told from another by the turns before it, and by the conversation that its prompt names, if any."""
    found: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in run.samples:
        found[str(sample.extras.get(CONVERSATION)), *sample.context, sample.query].append(sample)
    return dict(found)


def other_reward(first: FinishedRun, other: FinishedRun) -> str:
    """What makes two runs' rewards mean different things, or "" if nothing that they store does."""
    if sorted(first.terms) != sorted(other.terms):
        return f"{other.reward} against {'other arguments' if other.reward == first.reward else first.reward}"
    for name in _REWARD_SETTINGS:
        ours, theirs = other.settings.get(name), first.settings.get(name)
        if name != "reward" and None not in (ours, theirs) and ours != theirs:
            return f"--{name.replace('_', '-')} is {ours!r} against {theirs!r}"
    for term in first.settings.get("reward", ()):
        model = _MODELS_READ.get(name := str(term).partition("=")[0])
        if model and len({_fingerprint(run, model) for run in (first, other)} - {None}) > 1:
            return f"each run has a model of its own behind {name}"
    return ""


def _fingerprint(run: FinishedRun, model: str) -> str | None:
    if model == "critic" and run.settings.get("critic"):
        return None  # the setting names it, and the settings are equal
    part = f"critic-{run.settings.get('recipe')}" if model == "critic" else model
    weights = run.path / "pretrained" / part / "weights.safetensors"
    return digest(weights) if weights.is_file() else None


def difference(first: FinishedRun, other: FinishedRun) -> dict[str, Any]:
    """`other` less `first`, after training. A figure that cannot be had is None, and one of the `notes` says why."""
    ours, theirs = by_query(other), by_query(first)
    shared = [query for query in theirs if query in ours]
    sides = [[sample for query in shared for sample in side[query]] for side in (theirs, ours)]
    mismatch = other_reward(first, other)
    unscored = [run for run in (first, other) if all(sample.sampled_reward_after is None for sample in run.samples)]
    found: dict[str, Any] = {"run": str(other.path), "against": str(first.path), "queries": len(shared)}
    found |= dict.fromkeys(("reward", "reward_error", "length", "length_error", "same_share")) | {"paired": False}
    if shared:
        pairing = Pairing(
            *([theirs[query][0].prompt for query in shared for _ in run[query]] for run in (theirs, ours))
        )
        found["length"], found["length_error"] = pairing.change(*([*map(_length, side)] for side in sides))
        same = [{s.after for s in ours[query]} == {s.after for s in theirs[query]} for query in shared]
        found["same_share"] = float(np.mean(same))
        rewards = [np.array([sample.sampled_reward_after for sample in side], dtype=np.float64) for side in sides]
        if not mismatch and pairing.scored(*rewards)[0].any():
            found["reward"], found["reward_error"] = pairing.change(*rewards)
            found["paired"] = True
    is_same_set = len(shared) == len(ours) == len(theirs)
    if unscored and is_same_set and not mismatch:
        found |= _unpaired(first.report["after"], other.report["after"])
    notes = _notes(found, (len(theirs), len(ours)), mismatch, unscored)
    return found | {"reading": _reading(found), "notes": list(notes)}


def _length(sample: Sample) -> int:
    return len(tokenize(sample.after))


def _unpaired(first: dict[str, Any], other: dict[str, Any]) -> dict[str, float]:
    if not all(isinstance(side.get(name), float) for side in (first, other) for name in ("reward", "reward_error")):
        return {}
    error = hypot(first["reward_error"], other["reward_error"])
    return {"reward": other["reward"] - first["reward"], "reward_error": error}


def _reading(found: dict[str, Any]) -> str:
    if found["reward"] is None:
        return "not comparable"
    if found["queries"] < FEWEST_PROMPTS:
        return "too few queries"
    if abs(found["reward"]) <= 2 * found["reward_error"]:
        return "within chance"
    return "higher" if found["reward"] > 0 else "lower"


def _notes(
    found: dict[str, Any], counts: tuple[int, int], mismatch: str, unscored: Sequence[FinishedRun]
) -> Iterator[str]:
    shared = found["queries"]
    if not shared:
        yield "The runs were tested on different queries and share none, so nothing can be paired."
    elif counts != (shared, shared):
        yield (
            f"The runs were tested on different queries: {found['against']} on {counts[0]:,} and {found['run']} on "
            f"{counts[1]:,}. Only the {shared:,} that they share are compared."
        )
    if mismatch:
        yield (
            f"The runs have different rewards ({mismatch}), so their rewards are not compared. "
            "`dialogym assess RUN --reward NAME` judges each by one reward."
        )
    elif unscored and shared:
        instead = "" if found["reward"] is None else " The difference is that of the two reports, and is not paired."
        yield f"No reward for each query is stored in {' or '.join(str(run.path) for run in unscored)}.{instead}"
