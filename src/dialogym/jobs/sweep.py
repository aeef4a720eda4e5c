"""Runs that differ in some settings, each over several seeds."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from dialogym.agents.baselines import make_baseline
from dialogym.agents.cascade import load_trained, starting_agents
from dialogym.agents.evaluation import Evaluation
from dialogym.arguments import split_names
from dialogym.critics.training import dialogues_of
from dialogym.envs.cascade_batch import Examples
from dialogym.errors import DialogymError, import_extra
from dialogym.files import write_json
from dialogym.jobs.cascade import train
from dialogym.jobs.sb3_settings import SHARED_FIELDS, Sb3Group, Sb3Settings
from dialogym.progress import Progress
from dialogym.reports.plots import draw_anchors, draw_curves, summarize
from dialogym.rewards.mix import Mix, parse_terms
from dialogym.runs.folder import RunFolder, require_unused
from dialogym.runs.resources import Resources
from dialogym.settings import CorpusSettings, PretrainingSettings, ReinforceSettings, Settings

ANCHORS = {"generator_anchor", "masker_anchor"}
_LAST_STEPS, _DIALOGUES = 10, 8


def measure_anchors(
    runs: Mapping[str, Sequence[RunFolder]], progress: Progress
) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """Each variant's figures on validation queries, as the mean of its runs, and the sampled replies behind them."""
    folders = [folder for seeds in runs.values() for folder in seeds]
    resources = Resources(folders[0], settings := folders[0].settings(), progress)
    examples = Examples.of(resources.corpus, resources.neighbours, "validation").sample(settings.check_queries)
    evaluation = Evaluation(examples, Mix(settings.reward, resources), resources.judge, settings, resources.subwords)
    outcomes = [evaluation.outcome(*starting_agents(resources), decode=False)] + [
        evaluation.outcome(*load_trained(folder.part("trained"), resources.device), decode=False)
        for folder in progress.track("Answer validation queries", folders, len(folders))
    ]

    judge = resources.named_judge or resources.judge
    dialogues = dialogues_of(resources.corpus, examples.rows[:, 0].tolist(), judge.turns)
    replies = list(zip(*(outcome.sampled for outcome in outcomes), strict=True))
    parts = [slice(start, start + _DIALOGUES) for start in range(0, len(replies), _DIALOGUES)]
    judged = [
        judge.score(dialogues[part], replies[part]) for part in progress.track("Ask the judge", parts, len(parts))
    ]
    scores = {"reward": np.stack([each.rewards for each in outcomes], 1), "judge": torch.cat(judged).cpu().numpy()}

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


_SHARED = {"seed", "run", "size", "from_scratch", *CorpusSettings.model_fields, *PretrainingSettings.model_fields}
_ONLY_SB3 = set(Sb3Group.model_fields) - set(ReinforceSettings.model_fields)
_SB3 = ("ppo", "a2c")
_CLIPPING = {"epochs", "clip_range"}
_ONLY_OURS = set(ReinforceSettings.model_fields) - {*SHARED_FIELDS, *Sb3Group.model_fields}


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
        ", ".join(map(str, values)): _checked({**options, **dict(zip(axes, values, strict=True))})
        for values in itertools.product(*axes.values())
    }
    algorithms = {chosen.get("algorithm", "reinforce") for chosen in variants.values()}
    unused = _ONLY_OURS if algorithms <= {*_SB3} else set() if algorithms & {*_SB3} else _ONLY_SB3
    for name in set(axes) & (unused | (_CLIPPING if algorithms == {"reinforce"} else set())):
        raise DialogymError(f"{name} has no effect on the chosen algorithm, so the runs would all be the same.")
    if not resume:
        require_unused(out)
    first_seed = int(options.get("seed", 0))
    reports: dict[str, list[dict[str, Any]]] = {label: [] for label in variants}
    pretrained: dict[str, Any] = {}
    for seed in range(first_seed, first_seed + seeds):
        for number, (label, chosen) in enumerate(variants.items(), 1):
            progress.note(f"Run {sum(map(len, reports.values())) + 1} of {seeds * len(variants)}: {label}, seed {seed}")
            path = out / f"{number}-{re.sub(r'[^A-Za-z0-9.]+', '-', label)[:60]}" / f"seed-{seed}"
            reports[label].append(
                _train(chosen | pretrained | {"seed": seed, "out": path, "resume": resume and path.exists()}, progress)
            )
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
    if set(axes) <= ANCHORS and not algorithms & {*_SB3}:
        folders = {label: [RunFolder.open(run["run"]) for run in runs] for label, runs in reports.items()}
        result["anchors"], replies = measure_anchors(folders, progress)
        write_json(out / "anchors.json", {"queries": replies})
        draw_anchors(result["anchors"], list(axes), options.get("judge", ""), out / "anchors.png")
    write_json(out / "sweep.json", result)
    draw_curves(result["variants"], out / "curves.png")
    return result


def _checked(chosen: dict[str, Any]) -> dict[str, Any]:
    """One variant's options. A mistake in the last one is found before the first is trained."""
    if (algorithm := chosen.get("algorithm", "reinforce")) not in _SB3:
        unused = _ONLY_SB3 | (_CLIPPING if algorithm == "reinforce" else set())
        chosen = {name: value for name, value in chosen.items() if name not in unused}
        settings = Settings.resolve(_as_ours(chosen))
        make_baseline(settings, 1, torch.device("cpu"))
    else:
        settings = Sb3Settings.resolve(chosen)
        import_extra("stable_baselines3", "sb3")
    if isinstance(chosen.get("reward"), str):
        chosen["reward"] = split_names(chosen["reward"], "+")
    parse_terms(chosen.get("reward", settings.reward))
    return chosen


def _as_ours(options: dict[str, Any]) -> dict[str, Any]:
    """In a sweep, `ppo` is Stable-Baselines3's."""
    return options | ({"algorithm": "ppo"} if options.get("algorithm") == "cascade-ppo" else {})


def _train(options: dict[str, Any], progress: Progress) -> dict[str, Any]:
    if options.get("algorithm") not in _SB3:
        return train(progress=progress, **_as_ours(options))
    from dialogym.jobs.sb3 import train_sb3

    return train_sb3(progress=progress, **options)
