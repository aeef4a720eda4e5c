"""Runs that differ in some settings, each over several seeds."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from dialogym.agents.algorithms import CheckedAlgorithm
from dialogym.agents.cascade import load_trained, starting_agents
from dialogym.agents.evaluation import Evaluation
from dialogym.agents.settings import SB3_ALGORITHMS, SHARED_FIELDS, Sb3Group, Sb3Settings
from dialogym.corpus.transcripts import rewards_of
from dialogym.critics.training import dialogues_of
from dialogym.envs.cascade_batch import Examples
from dialogym.errors import DialogymError
from dialogym.files import write_json
from dialogym.jobs.cascade import check_trainer, train
from dialogym.plugins import split_names
from dialogym.progress import Progress
from dialogym.reports.plots import draw_anchors, draw_curves, summarize
from dialogym.rewards.mix import Mix, parse_terms
from dialogym.runs.folder import RunFolder, require_unused
from dialogym.runs.resources import Resources
from dialogym.settings import CorpusSettings, PretrainingSettings, ReinforceSettings, Settings

_ANCHORS, _CLIPPING = {"generator_anchor", "masker_anchor"}, {"epochs", "clip_range"}
_SHARED = {"seed", "run", "size", "from_scratch", *CorpusSettings.model_fields, *PretrainingSettings.model_fields}
_ONLY_OURS = ReinforceSettings.model_fields.keys() - SHARED_FIELDS
_RENAMED = {"cascade-ppo": "ppo"}  # in a sweep, ppo is Stable-Baselines3's
_LAST_STEPS, _DIALOGUES = 10, 8


def sweep(
    axes: Mapping[str, Sequence[Any]],
    seeds: int,
    out: Path,
    options: Mapping[str, Any],
    progress: Progress,
    resume: bool = False,
) -> dict[str, Any]:
    """Train every combination of the `axes`' values, and write `sweep.json` and `curves.png`.

    All the runs start from the first one's pretrained models, so seeds vary the reinforcement learning alone.
    A sweep of anchors alone also writes `anchors.png`, and the replies behind it to `anchors.json`.
    """
    for name in _SHARED & set(axes):
        raise DialogymError(f"A sweep's runs share their pretrained models, so it cannot vary {name}.")
    if seeds < 1:
        raise DialogymError(f"--seeds must be 1 or more, not {seeds}.")
    variants = {
        ", ".join(map(str, values)): _variant({**options, **dict(zip(axes, values, strict=True))})
        for values in itertools.product(*axes.values())
    }
    for name in set(axes).intersection(*(variant.unused for variant in variants.values())):
        raise DialogymError(f"{name} has no effect on the chosen algorithm, so the runs would all be the same.")
    if not resume:
        require_unused(out)
    first_seed = int(options.get("seed", 0))
    reports: dict[str, list[dict[str, Any]]] = {label: [] for label in variants}
    pretrained: dict[str, Any] = {}
    for seed in range(first_seed, first_seed + seeds):
        for number, (label, variant) in enumerate(variants.items(), 1):
            progress.note(f"Run {sum(map(len, reports.values())) + 1} of {seeds * len(variants)}: {label}, seed {seed}")
            path = out / f"{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:60]}" / f"seed-{seed}"
            own = {"seed": seed, "out": path, "resume": resume and path.exists(), "progress": progress}
            reports[label].append(variant.train(**variant.options | pretrained | own))
            # None leaves an option out, so that the later runs take the first one's stored corpus.
            if not (pretrained or options.get("continue_from")):
                pretrained = {"run": path, "from_scratch": False, "data": None, "stop_words": None}

    result: dict[str, Any] = {
        "varied": list(axes),
        "variants": {
            label: summarize(runs, [RunFolder.open(run["run"]).read_lines("metrics.jsonl") for run in runs])
            for label, runs in reports.items()
        },
    }
    if set(axes) <= _ANCHORS and all(variant.train is train for variant in variants.values()):
        folders = {label: [RunFolder.open(run["run"]) for run in runs] for label, runs in reports.items()}
        result["anchors"], replies = _measure_anchors(folders, progress)
        write_json(out / "anchors.json", {"queries": replies})
        draw_anchors(result["anchors"], list(axes), options.get("judge", ""), out / "anchors.png")
    write_json(out / "sweep.json", result)
    draw_curves(result["variants"], out / "curves.png")
    return result


class _Variant(NamedTuple):
    train: Callable[..., dict[str, Any]]
    options: dict[str, Any]
    unused: Set[str]
    """The settings that have no effect on it."""


def _variant(chosen: dict[str, Any]) -> _Variant:
    """A mistake in the last one is found before the first is trained."""
    if isinstance(chosen.get("reward"), str):
        chosen["reward"] = split_names(chosen["reward"], "+")
    parse_terms(chosen.get("reward", "critic"))
    if (name := chosen.get("algorithm")) in SB3_ALGORITHMS:
        Sb3Settings.resolve(chosen)
        from dialogym.jobs.sb3 import train_sb3  # which says what to install

        return _Variant(train_sb3, chosen, _ONLY_OURS)
    chosen |= {"algorithm": _RENAMED[name]} if name in _RENAMED else {}
    algorithm = CheckedAlgorithm(Settings.resolve({"algorithm": chosen["algorithm"]} if name else {})).algorithm
    unused = Sb3Group.model_fields.keys() | (set() if algorithm.is_clipped else _CLIPPING)
    chosen = {key: value for key, value in chosen.items() if key not in unused}
    check_trainer(Settings.resolve(chosen), {})
    return _Variant(train, chosen, unused)


def _measure_anchors(
    runs: Mapping[str, Sequence[RunFolder]], progress: Progress
) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """Each variant's figures on validation queries, as the mean of its runs, and the sampled replies behind them."""
    folders = [folder for seeds in runs.values() for folder in seeds]
    resources = Resources(folders[0], settings := folders[0].settings(), progress)
    examples = Examples.of(resources.corpus, resources.neighbours, "validation").sample(settings.check_queries)
    reward, critic = Mix(settings.reward, resources), resources.second_critic
    evaluation = Evaluation(examples, reward, critic, settings, resources.subwords)
    played = [evaluation.sampled(*starting_agents(resources))] + [
        evaluation.sampled(*load_trained(folder.part("trained"), resources.device))
        for folder in progress.track("Answer validation queries", folders, len(folders))
    ]

    judge = resources.named_judge or critic
    dialogues = dialogues_of(resources.corpus, examples.rows[:, 0].tolist(), judge.turns)
    replies = list(zip(*([each.replies[0] for each in own] for own in played), strict=True))
    parts = [slice(start, start + _DIALOGUES) for start in range(0, len(replies), _DIALOGUES)]
    judged = [
        judge.score(dialogues[part], replies[part]) for part in progress.track("Ask the judge", parts, len(parts))
    ]
    scores = {"reward": np.stack([*map(rewards_of, played)], 1), "judge": torch.cat(judged).cpu().numpy()}

    figures: dict[str, dict[str, Any]] = {}
    for label, seeds in runs.items():
        columns = [1 + folders.index(folder) for folder in seeds]
        gains = {name: evaluation.estimate(each[:, columns].mean(1) - each[:, 0]) for name, each in scores.items()}
        figures[label] = {"kl": fmean(map(_last_kl, seeds))}
        figures[label] |= {name: {"gain": gain.mean, "error": gain.error} for name, gain in gains.items()}
    names = ["before", *(str(folder.path) for folder in folders)]
    return figures, [
        {"context": turns, "replies": dict(zip(names, row, strict=True)), "judge": dict(zip(names, own, strict=True))}
        for turns, row, own in zip(dialogues, replies, scores["judge"].tolist(), strict=True)
    ]


def _last_kl(run: RunFolder) -> float:
    """Of both agents together, in nats per episode."""
    steps = [line for line in run.read_lines("metrics.jsonl") if "generator/kl" in line][-_LAST_STEPS:]
    return fmean(line["generator/kl"] + line.get("masker/kl", 0) for line in steps)
