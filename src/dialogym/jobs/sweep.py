"""Runs that differ in some settings, each over several seeds."""

import gc
import itertools
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from dialogym.agents.algorithms import CLIPPED, CheckedAlgorithm
from dialogym.agents.cascade import load_trained, starting_agents
from dialogym.agents.evaluation import Evaluation
from dialogym.agents.settings import NEGOTIATION, SB3_ALGORITHMS, SHARED_FIELDS, LearnSettings, Sb3Group, Sb3Settings
from dialogym.corpus.transcripts import rewards_of
from dialogym.critics.training import dialogues_of
from dialogym.envs import full_id
from dialogym.envs.cascade_batch import Examples
from dialogym.errors import DialogymError
from dialogym.files import write_json
from dialogym.jobs.cascade import check_trainer, train
from dialogym.jobs.learn import learn
from dialogym.plugins import split_names
from dialogym.progress import Progress
from dialogym.reports.finished import FinishedRun, difference
from dialogym.reports.plots import draw_anchors, draw_curves, over_seeds, summarize
from dialogym.rewards.mix import Mix, parse_terms, trains_on
from dialogym.runs.critics import teaching_note
from dialogym.runs.folder import RunFolder, require_unused
from dialogym.runs.resources import Resources
from dialogym.settings import CorpusSettings, PretrainingSettings, ReinforceSettings, Settings

_ANCHORS, _CLIPPING = {"generator_anchor", "masker_anchor"}, {"epochs", "clip_range"}
_SHARED = {"run", "size", "from_scratch", *CorpusSettings.model_fields, *PretrainingSettings.model_fields}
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

    They are runs of `learn` if the options name its model. The cascade's all start from the first one's pretrained
    models, so seeds vary the reinforcement learning alone.
    A sweep of anchors alone also writes `anchors.png`, and the replies behind it to `anchors.json`.
    """
    is_learn = "model" in axes or _is_of_learn(options)
    if "seed" in axes:
        raise DialogymError("A sweep varies the seed itself. Give the first as --seed, and how many as --seeds.")
    for name in () if is_learn else _SHARED & set(axes):
        raise DialogymError(f"A sweep's runs share their pretrained models, so it cannot vary {name}.")
    if seeds < 1:
        raise DialogymError(f"--seeds must be 1 or more, not {seeds}.")
    variants = {
        ", ".join(map(str, values)): _variant({**options, **dict(zip(axes, values, strict=True))}, is_learn)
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
            gc.collect()  # a chat model's layers refer to each other, so it would outlive its run
            # None leaves an option out, so that the later runs take the first one's stored corpus.
            if not (is_learn or pretrained or options.get("continue_from")):
                pretrained = {"run": path, "from_scratch": False, "data": None, "stop_words": None}

    curves = ["reward", "length"] if is_learn else ["reward", "judge", "perplexity"]
    changes = curves + ["judge"] * (is_learn and bool(options.get("judge")))
    folders = {label: [RunFolder.open(run["run"]) for run in runs] for label, runs in reports.items()}
    first, *others = variants
    result: dict[str, Any] = {
        "varied": list(axes),
        "variants": {
            label: summarize(runs, [folder.read_lines("metrics.jsonl") for folder in folders[label]], changes, curves)
            for label, runs in reports.items()
        },
        "differences": {label: {"against": first} | _paired(folders[first], folders[label]) for label in others},
    }
    if set(axes) <= _ANCHORS and all(variant.train is train for variant in variants.values()):
        result["anchors"], replies = _measure_anchors(folders, progress)
        write_json(out / "anchors.json", {"queries": replies})
        draw_anchors(result["anchors"], list(axes), options.get("judge", ""), out / "anchors.png")
    write_json(out / "sweep.json", result)
    draw_curves(result["variants"], "validation prompts" if is_learn else "validation queries", out / "curves.png")
    return result


def _is_of_learn(options: Mapping[str, Any]) -> bool:
    if options.get("model") or full_id(str(options.get("env", ""))) == NEGOTIATION:
        return True
    return bool(earlier := options.get("continue_from")) and RunFolder.open(earlier).command == "learn"


def _paired(first: Sequence[RunFolder], other: Sequence[RunFolder]) -> dict[str, Any]:
    """The `other` runs' reward after training less the `first` ones', seed by seed and query by query."""
    sides = [[FinishedRun.open(folder.path) for folder in side] for side in (first, other)]
    by_seed = [each["reward"] for each in map(difference, *sides)]
    pooled = difference(*(replace(runs[0], samples=[each for run in runs for each in run.samples]) for runs in sides))
    reward = None if None in by_seed else over_seeds(by_seed) | {"error": pooled["reward_error"]}
    return {"reward": reward, "notes": pooled["notes"]}


class _Variant(NamedTuple):
    train: Callable[..., dict[str, Any]]
    options: dict[str, Any]
    unused: Set[str]
    """The settings that have no effect on it."""


def _variant(chosen: dict[str, Any], is_learn: bool) -> _Variant:
    """A mistake in the last one is found before the first is trained."""
    if isinstance(chosen.get("reward"), str):
        chosen["reward"] = split_names(chosen["reward"], "+")
    parse_terms(chosen.get("reward", "critic"))
    if is_learn:
        if isinstance(chosen.get("data"), list):  # the flag is the cascade's, which may repeat
            chosen["data"] = chosen["data"][-1]
        CheckedAlgorithm(LearnSettings.resolve(chosen), known=CLIPPED)
        return _Variant(learn, chosen, set())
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
    examples = Examples.of_run(resources, "validation").sample(settings.check_queries)
    reward, critic = Mix(settings.reward, resources), resources.second_critic
    evaluation = Evaluation(examples, reward, critic, settings, resources.subwords)
    played = [evaluation.sampled(*starting_agents(resources))] + [
        evaluation.sampled(*load_trained(folder.part("trained"), resources.device))
        for folder in progress.track("Answer validation queries", folders, len(folders))
    ]

    judge = resources.named_judge or critic
    if trains_on(reward.terms, "critic", "match") and (note := teaching_note(judge, resources.critic)):
        progress.note(*note.values())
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
