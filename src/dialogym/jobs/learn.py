"""`dialogym.learn`: train a chat model on prompts and a reward, and give the verdict on held-out prompts."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dialogym import processes
from dialogym.agents.held_out import Row, judge_measured, play_held_out, replies_of, sample_of, shown
from dialogym.agents.learner import Learner
from dialogym.errors import DialogymError
from dialogym.files import read_json, read_manifest, write_json, write_manifest
from dialogym.jobs.launch import Launch, launch
from dialogym.jobs.learn_settings import LearnSettings
from dialogym.jobs.learn_setup import Setup
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.turns import Trainable
from dialogym.plugins import spec_of
from dialogym.policies.policy import Policy
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.reports.pages import Report
from dialogym.rewards.mix import RewardSpec, parse_terms
from dialogym.runs.checkpoints import RewardedState, StartingRewards
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.resources import Resources, check_judge
from dialogym.verdict.opinion import add_opinion
from dialogym.verdict.verdict import LIVE_ERRORS, judge, reward_name

FORMAT_VERSION = 2
_MOST_SAMPLES = 8
_MOST_UNANSWERED = 0.75


def learn(
    model: str | Path | None = None,
    prompts: Any = None,
    reward: RewardSpec | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Do what the `learn` command does, and return `report.json` with the run's folder under `"run"`.

    `prompts` and `test_prompts` may be lists, `partner` any policy, and `turn_reward` anything that `reward` may be.
    `template` may be a dict of the chat template's keywords.
    The other keywords are `out`, `resume`, `config`, `callback` and the fields of `LearnSettings`.
    """
    options |= {"model": _model_name(model), "prompts": prompts, "reward": reward}
    given = _take_objects(options)
    with launch("learn", options, progress) as start:
        settings = _settings(start)
        if not by_first(lambda: start.is_resumed and _is_finished(start)):
            setup: Setup = resolve_name(settings.setup)(start, settings, given)
            log = start.begin(settings, lambda path: _fill(path, setup))
            log.note(f"The run's folder is {start.folder.path}.")
            if not by_first(lambda: start.folder.has("trained")):
                _train(setup, log)
            by_first(lambda: _write_report(setup, log))
        return Report(by_first(lambda: read_json(start.folder.part("report.json"))) | {"run": str(start.folder.path)})


def is_learn_run(path: str | Path) -> bool:
    return (Path(path).expanduser() / "learn.json").is_file()


def load_learned(path: str | Path, stage: str = "after", **options: Any) -> Policy:
    """It decodes as the run's `samples.jsonl` did. `options`, such as `device`, replace the run's settings."""
    folder = _open(path)
    temperature = options.pop("temperature", 0.0)  # the run's own is that of its training
    settings = LearnSettings.resolve(folder.settings(LearnSettings).model_dump(exclude={"device"}), options)
    policy = resolve_name(settings.setup).load(folder, settings, stage)
    policy.temperature = temperature
    return policy


def _open(path: str | Path) -> RunFolder:
    read_manifest(Path(path).expanduser() / "learn.json", "learn", FORMAT_VERSION)
    return RunFolder.open(path)


def _is_finished(start: Launch) -> bool:
    _open(start.folder.path).set_aside_damage(start.display.note)
    return start.folder.has("trained") and start.folder.has("report.json")


def _model_name(model: Any) -> str | None:
    """A folder goes by its whole path, so that the run opens from anywhere. A run stands for its trained model."""
    if model is not None and (not isinstance(model, str | os.PathLike) or "://" in str(model) or ".py:" in str(model)):
        raise DialogymError(
            "Only a Hugging Face model can be trained: give its name or folder. Others may be --partner."
        )
    if model is None or not (path := Path(model).expanduser()).is_dir():
        return None if model is None else str(model)
    return str((_open(path).part("trained") / "model" if (path / "run.json").is_file() else path).resolve())


def _take_objects(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are no names. What is left in `options` is what the run's settings can say of them."""
    names = ("prompts", "test_prompts", "partner")
    given = {name: options.pop(name) for name in names if not isinstance(options.get(name), str | os.PathLike | None)}
    if "partner" in given:
        options["partner"] = spec_of(given["partner"])
    if isinstance(options.get("template"), Mapping):
        options["template"] = [
            f"{name}={json.dumps(value, default=str)}" for name, value in options["template"].items()
        ]
    if options.get("turn_reward"):
        given["turn_reward"] = parse_terms(options["turn_reward"])
        options["turn_reward"] = [term.spec for term in given["turn_reward"]]
    return given


def _settings(start: Launch) -> LearnSettings:
    settings = start.settings(LearnSettings)
    if settings.continue_from and not start.is_resumed:
        earlier = _open(settings.continue_from)
        earlier.part("trained")
        stored = earlier.settings(LearnSettings).model_dump(exclude={"device", "test_prompts"})
        settings = LearnSettings.resolve(stored, start.chosen)
        for name in ("model", "lora_rank", "env", "data", "imitation_steps"):
            if getattr(settings, name) != stored[name]:
                raise DialogymError(f"{earlier.path} has {name} = {stored[name]}. To continue from it, leave that out.")
        start.vet(stored, earlier.path / "config.toml")
    pick_device(settings.device)
    check_judge(settings.judge, settings.critic)
    if settings.batch % processes.count():
        raise DialogymError(f"--batch {settings.batch} cannot be shared evenly among {processes.count()} processes.")
    if settings.samples < 2 and settings.algorithm != "ppo":
        raise DialogymError(f"{settings.algorithm} compares a prompt's samples. Give --samples 2 or more, or use ppo.")
    return settings


def _fill(path: Path, setup: Setup) -> None:
    write_manifest(path / "learn.json", "learn", FORMAT_VERSION, **setup.pinned)
    if setup.settings.continue_from:
        shutil.copytree(
            _open(setup.settings.continue_from).part("trained"), path / START, copy_function=shutil.copyfile
        )
    setup.fill(path)


def _train(setup: Setup, log: Progress) -> None:
    folder, settings, policy = setup.folder, setup.settings, setup.policy(log)
    starting = StartingRewards(folder.path, setup.talks.stateful(), log.note)
    measured = _measure(setup, policy, log, "Evaluate before training")
    _check_replies(setup, measured["sampled"])
    by_first(lambda: write_json(folder.path / "before.json", measured))
    checked = setup.held_out[: settings.check_queries]
    before = measured["sampled"][:: _samples(setup)][: len(checked)]

    def check(rows: list[Row]) -> dict[str, float]:
        found = judge(replies_of(before, checked), replies_of(rows, checked), errors=LIVE_ERRORS)
        log.warn(found["warnings"])
        return {f"check/{name}": value for name, value in found["after"].items() if value is not None}

    learner = Learner(policy, setup.talks, setup.train, settings)
    state = RewardedState(*learner.stateful(), check(before))
    for step in log.steps(f"Learn by {settings.algorithm.upper()}", settings.steps, state):
        figures = setup.talks.reward.training.during(step - 1, settings.steps, learner.step)
        if step == 1:
            starting.keep()
        state.is_updated = True
        log.show([shown(learner.played.prompts[0], learner.played.conversations[0])])
        if step % settings.check_every == 0:
            figures |= check(play_held_out(policy, setup.talks, checked, 1, settings.seed))
        log.log(step, figures | {"episodes": step * settings.batch * settings.samples})
    del learner, state  # with the optimiser's memory
    setup.finish(policy)
    measured = _measure(setup, policy, log, "Evaluate after training")

    def save(partial: Path) -> None:
        setup.save(policy, partial)
        write_json(partial / "after.json", measured)

    by_first(lambda: folder.store("trained", save))


def _check_replies(setup: Setup, rows: list[Row]) -> None:
    """Replies that are all empty earn the same, and teach nothing."""
    cut = (row for row in rows if row["figures"]["cut_share"])
    unanswered = sum(not shown(setup.held_out[row["prompt"]], row["conversation"])["response"].strip() for row in cut)
    if unanswered > _MOST_UNANSWERED * len(rows):
        raise DialogymError(
            f"In {unanswered} of {len(rows)} episodes, --max-new-tokens {setup.settings.max_new_tokens} cuts the "
            "model's reasoning off before any reply, so there is nothing to train on. Raise it: reasoning often takes "
            "1,000 tokens or more. Or train without thinking, if the model allows that."
        )


def _samples(setup: Setup) -> int:
    return min(math.ceil(setup.settings.test_episodes / len(setup.held_out)), _MOST_SAMPLES)


def _measure(setup: Setup, policy: Trainable, log: Progress, stage: str) -> dict[str, Any]:
    """Sampled episodes, as in training, and one for each prompt with the policy's likeliest actions."""
    settings, prompts, samples = setup.settings, setup.held_out, _samples(setup)
    seed_stage(settings.seed, "report")
    log.start(stage, len(prompts) * (samples + 1))
    sampled = play_held_out(policy, setup.talks, prompts, samples, settings.seed, log)
    policy.temperature = 0.0
    decoded = play_held_out(policy, setup.talks, prompts, 1, settings.seed, log)
    policy.temperature = settings.temperature
    if all(row["reward"] is None for row in sampled):
        raise DialogymError("The reward gave None for every held-out episode, so nothing can be measured or learned.")
    return {"sampled": sampled, "decoded": decoded, "figures": setup.figures(policy, log)}


def _write_report(setup: Setup, log: Progress) -> None:
    folder, prompts = setup.folder, setup.held_out
    before, after = read_json(folder.part("before.json")), read_json(folder.part("trained") / "after.json")
    report = judge_measured(before, after, prompts) | {"reward": reward_name(setup.talks.named_terms)}
    if setup.settings.judge:
        early, late = (replies_of(measured["sampled"], prompts) for measured in (before, after))
        critic = Resources.open(judge=setup.settings.judge, device=setup.settings.device).named_judge
        add_opinion(report, critic, early, late, log)
    sampled = ([*rows] for _, rows in groupby(after["sampled"], lambda row: row["prompt"]))
    folder.write_samples(map(sample_of, prompts, before["decoded"], after["decoded"], sampled))
    write_json(folder.path / "report.json", report)
