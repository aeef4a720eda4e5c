"""The figures of policies that have played the same scenarios, each scenario in one trial or more."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import combinations
from math import comb, inf
from statistics import fmean
from typing import Any, TypeVar

from dialogym.metrics.significance import Estimate

Episode = Mapping[str, Any]
"""It has `task_id`, `reward` and `success`. Either of the last two may be None, and `error` says why if one failed.

Any `prompt_hash` sets it apart from another environment's scenario of that id.
"""
T = TypeVar("T")
_MOST_K = 64


def ranking(episodes: Mapping[str, Sequence[Episode]]) -> dict[str, Any]:
    """`policies`, the best first, and the `differences` of each pair on the scenarios that both have a reward for.

    Every scenario weighs the same, and errors are over scenarios, since the trials of one are not independent.
    """
    rewards = {name: _by_scenario(own, "reward", fmean) for name, own in episodes.items()}
    order = sorted(episodes, key=lambda name: -fmean(rewards[name].values()) if rewards[name] else inf)
    differences = []
    hashes = {
        name: {str(each["task_id"]): each.get("prompt_hash") for each in own if each["reward"] is not None}
        for name, own in episodes.items()
    }
    for first, second in combinations(order, 2):
        alike = (
            task for task in rewards[first] if task in rewards[second] and hashes[first][task] == hashes[second][task]
        )
        leads = [rewards[first][task] - rewards[second][task] for task in alike]
        differences.append({"first": first, "second": second, "scenarios": len(leads)} | _estimate("lead", leads))
    policies = {name: _estimate("reward", [*rewards[name].values()]) | _figures(episodes[name]) for name in order}
    return {"policies": policies, "differences": differences}


def pass_chances(counts: Collection[tuple[int, int]]) -> list[float]:
    """pass^k (Yao et al., 2024) for k = 1, 2, …: the chance that k trials of a scenario all succeed.

    A scenario with c successes in n trials gives C(c, k) / C(n, k), which is unbiased. It counts only for k up to n.
    """
    most = min(max((n for _, n in counts), default=0), _MOST_K)
    return [fmean(comb(c, k) / comb(n, k) for c, n in counts if n >= k) for k in range(1, most + 1)]


def _figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    chances = pass_chances(_by_scenario(episodes, "success", lambda own: (sum(n >= 1 for n in own), len(own))).values())
    scored = [each for each in episodes if each["reward"] is not None]
    errors = [str(each["error"]) for each in episodes if each["reward"] is None and each.get("error")]
    return {
        "success": chances[0] if chances else None,
        "pass": chances,
        "scenarios": len({str(each["task_id"]) for each in scored}),
        "episodes": len(scored),
        "unscored": len(episodes) - len(scored) - len(errors),
        "failed": len(errors),
        "first_failure": errors[0] if errors else None,
    }


def _by_scenario(episodes: Iterable[Episode], figure: str, summary: Callable[[list[float]], T]) -> dict[str, T]:
    values = defaultdict(list)
    for episode in episodes:
        if episode["reward"] is not None and episode[figure] is not None:
            values[str(episode["task_id"])].append(episode[figure])
    return {task: summary(own) for task, own in values.items()}


def _estimate(name: str, values: Sequence[float]) -> dict[str, float | None]:
    """One scenario gives no error."""
    mean, error = Estimate.of(values) if values else (None, None)
    return {name: mean, "error": error if len(values) > 1 else None}
