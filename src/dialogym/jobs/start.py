"""Starting or resuming a cascade's run: its settings, every quick check, its folder, then its pretrained models."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from dialogym import processes
from dialogym.agents.baselines import Baseline, Groups, advantages, make_baseline
from dialogym.agents.preparation import Run, check_language_model, check_response_weight, needs_response_weight, prepare
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.corpus import Corpus
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.envs.play import play_responses
from dialogym.errors import DialogymError
from dialogym.jobs.launch import launch
from dialogym.models.devices import pick_device
from dialogym.plugins import spec_of
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, Term, trains_on
from dialogym.runs.folder import START, RunFolder, resumed_settings
from dialogym.runs.resources import (
    LANGUAGE_MODEL,
    MATCHER,
    MATCHES,
    RESPONSE_WEIGHT,
    Resources,
    cascade_run,
    check_judge,
    critic_part,
    is_same_corpus,
    open_critic,
)
from dialogym.settings import (
    CorpusSettings,
    CriticSettings,
    EpisodeSettings,
    LanguageModelSettings,
    PretrainingSettings,
    ReinforceSettings,
    RewardSettings,
    Settings,
    WeightSettings,
    stored_under,
)
from dialogym.trust import vet

PRETRAINED = tuple(f"pretrained/{name}" for name in ("vectors", "masker", "generator", "inverse", "judge", "matcher"))
_NOT_IN_PRETRAINING = {"near_copy"}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: RunFolder | None = None
    models: tuple[str, ...] = ()
    """The parts to copy from `source`."""
    same_corpus: bool = False

    def inherited(self, progress: Progress) -> Resources | None:
        """The source's models with the new run's corpus, if the plan takes either from it."""
        if self.source is None or not (self.models or self.same_corpus):
            return None
        return Resources(self.source, self.settings, progress, self.same_corpus)


def make_plan(chosen: Mapping[str, Any], schema: type[Settings] = Settings) -> Plan:
    """What is taken over brings its settings along, so that `config.toml` describes the models that ran."""
    own = schema.resolve(chosen)
    if own.continue_from:
        own = schema.resolve(chosen := {**_continued_training(own, chosen), **chosen})
    scratch, earlier = Plan(schema.resolve(chosen, {"from_scratch": True})), own.run or own.continue_from
    if not earlier and (own.from_scratch or own.data or own.size != "small"):
        return scratch
    source = cascade_run(earlier)
    stored = source.settings()

    def changed(group: Any) -> list[str]:
        return [name for name, value in stored.of(group).items() if name in chosen and getattr(own, name) != value]

    if not earlier and (set(changed(CorpusSettings)) - _NOT_IN_PRETRAINING or changed(PretrainingSettings)):
        return scratch
    inherited = {"size": stored.size} | stored.of(CorpusSettings)
    models: list[str] = []
    if not own.from_scratch:
        fixed = [name for name in changed(CorpusSettings) if name in ("vocabulary_size", "max_length")]
        if own.continue_from:
            fixed += changed(LanguageModelSettings) + (changed(WeightSettings) if stored.generator == "rgrw" else [])
        for name in changed(PretrainingSettings) + fixed:
            raise DialogymError(
                f"The models in {source.path} were pretrained with {name} = {getattr(stored, name)}. "
                f"To have {getattr(own, name)}, {'start a new run' if own.continue_from else 'add --from-scratch'}."
            )
        inherited |= stored.of(PretrainingSettings)
        models += [part for part in PRETRAINED if source.has(part)]
        if source.has(critic_part(own.recipe)) and not changed(CriticSettings):
            inherited |= stored.of(CriticSettings)
            models.append(critic_part(own.recipe))
        if source.has(RESPONSE_WEIGHT) and not changed(WeightSettings):
            inherited |= stored.of(WeightSettings)
            models.append(RESPONSE_WEIGHT)
        if "generator" not in changed(LanguageModelSettings) and stored.generator != "lstm":
            inherited |= stored.of(LanguageModelSettings)
            other_weight = changed(WeightSettings) or own.response_weight not in ("", stored.response_weight)
            if own.continue_from or not (
                changed(LanguageModelSettings) or (stored.generator == "rgrw" and other_weight)
            ):
                models += [LANGUAGE_MODEL] if source.has(LANGUAGE_MODEL) else []
    vet({name: value for name, value in inherited.items() if name not in chosen}, source.path / "config.toml")
    settings = schema.resolve(inherited, chosen)
    return Plan(settings, source, tuple(models), is_same_corpus(stored, settings, chosen))


def _continued_training(own: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The reward and the other settings of the training that is continued, unless others are chosen."""
    if own.run or own.from_scratch:
        raise DialogymError("--continue-from takes all the models from its run. Leave out --run and --from-scratch.")
    source = cascade_run(own.continue_from)
    source.part("trained")
    # The steps and rates of Stable-Baselines3 mean something else here.
    groups: list[Any] = [RewardSettings, EpisodeSettings, *([] if source.command == "sb3" else [ReinforceSettings])]
    names = {
        "seed",
        "recipe",
        "precision",
        "frozen_precision",
        *(name for group in groups for name in group.model_fields),
    }
    stored = stored_under(source.path / "config.toml", chosen)
    inherited = {name: stored[name] for name in names & stored.keys() - chosen.keys()}
    vet(inherited, source.path / "config.toml")
    return inherited


def resumed_plan(folder: RunFolder, chosen: Mapping[str, Any], schema: type[Settings], progress: Progress) -> Plan:
    settings = resumed_settings(folder, chosen, schema)
    # The corpus is stored after all that is copied.
    if not folder.set_aside_damage(progress.note) and folder.has("corpus"):
        return Plan(settings, folder, (), True)
    # With the files given again, a run that has its corpus from another run would read them anew.
    return make_plan(settings.model_dump(exclude=_same_files(settings)), schema)


def _same_files(settings: Settings) -> set[str]:
    earlier = settings.run or settings.continue_from
    source = RunFolder.open(earlier).settings() if earlier else None
    return {name for name in ("data", "stop_words") if source and getattr(source, name) == getattr(settings, name)}


_TRIAL_QUERIES = 8


@contextmanager
def start_run(
    command: str,
    options: Mapping[str, Any],
    display: Progress | None,
    schema: type[Settings] = Settings,
) -> Iterator[Run]:
    """`options` has settings, and may have `out`, `resume`, `config`, and callables as `reward` and `baseline`."""
    with launch(command, options, display) as start:
        chosen, folder, shown = start.chosen, start.folder, start.display
        baseline = chosen["baseline"] if callable(chosen.get("baseline")) else None
        if baseline is not None:
            chosen["baseline"] = spec_of(baseline)
        if trains_on(start.given_terms, "skeleton_f1"):
            chosen.setdefault("retrieval", "response")

        @cache
        def checked() -> tuple[Plan, Corpus]:
            """Only the first process asks."""
            stored = folder if start.is_resumed else None
            plan = resumed_plan(stored, chosen, schema, shown) if stored else make_plan(chosen, schema)
            return plan, _checked_corpus(plan, stored, start.terms(plan.settings), baseline, shown)

        settings = by_first(lambda: checked()[0].settings)
        log = start.begin(settings)
        origin = "It goes on from what it has stored." if start.is_resumed else by_first(lambda: _origin(checked()[0]))
        shown.note(f"The run's folder is {folder.path}. {origin}")
        by_first(lambda: _copy_inherited_parts(folder, *checked()))
        resources = Resources(folder, settings, log)
        prepare(resources, log)
        yield Run(resources, start.terms(settings), baseline, log)


def _checked_corpus(
    plan: Plan, stored: RunFolder | None, terms: list[Term], baseline: Baseline | None, display: Progress
) -> Corpus:
    """Every check, from the quickest to those that need the corpus. `stored` is a resumed run's folder."""
    settings = plan.settings

    def has(part: str) -> bool:
        return part in plan.models or (stored is not None and stored.has(part))

    check_reinforcement(settings, terms)
    trial_baseline = copy.deepcopy(baseline) or make_baseline(settings, 1, torch.device("cpu"))
    if not has(LANGUAGE_MODEL):
        check_language_model(settings)
    if needs_response_weight(settings, has(LANGUAGE_MODEL)) and not has(RESPONSE_WEIGHT):
        check_response_weight(settings)
    inherited = Resources(stored, settings) if stored and stored.has("corpus") else plan.inherited(display)
    corpus = inherited.corpus if inherited else cached_corpus(settings, progress=display)
    _try_users_code(terms, trial_baseline if ":" in settings.baseline else None, corpus, settings)
    return corpus


def check_reinforcement(settings: Settings, terms: list[Term]) -> None:
    pick_device(settings.device)
    if settings.batch % processes.count():
        raise DialogymError(f"--batch {settings.batch} cannot be shared evenly among {processes.count()} processes.")
    if not any(term.weight for term in terms):
        raise DialogymError("Every reward has weight 0, so there is nothing to train on. Add one with a weight.")
    if trains_on(terms, "skeleton_f1") and settings.retrieval != "response":
        raise DialogymError("The reward skeleton_f1 needs --retrieval response: only quadruples have proxy skeletons.")
    if settings.refresh_every and not trains_on(terms, "critic", "match"):
        raise DialogymError("--refresh-every trains the critic, which only the rewards critic and match use.")
    if settings.critic:
        open_critic(settings.critic)
    check_judge(settings.judge, settings.critic)


def _try_users_code(terms: list[Term], baseline: Baseline | None, corpus: Corpus, settings: Settings) -> None:
    """On one batch, in which other training pairs stand in for the retrieved pairs and the responses."""
    own = [term for term in terms if term.reward is not None]
    rng, train = np.random.default_rng(0), corpus.split("train")
    examples = Examples(corpus, rng.choice(train, (_TRIAL_QUERIES, 2)), train)
    core = CascadeBatch(
        examples, Mix(own or (lambda episodes: rng.random(len(episodes)))), pick_device(settings.device)
    )
    every = np.arange(_TRIAL_QUERIES)
    core.reset(every, examples.random_pairs(every, rng.random(len(every))), settings.samples)
    core.mask(torch.from_numpy(rng.random(core.keep.shape) < 0.5).to(core.device))
    play_responses(core, core.retrieved_response)
    rewards = core.score().total.view(len(every), -1)
    if baseline:
        advantages(baseline, settings.baseline, Groups(rewards, core.episodes(), lambda: rewards[:, 0]))


def _copy_inherited_parts(folder: RunFolder, plan: Plan, corpus: Corpus) -> None:
    """Copy in all that the run takes over, so that its folder stands alone."""
    if plan.source is not None:
        retrievals = ("retrieval", MATCHES) if MATCHER in plan.models else ("retrieval",)
        for part in (*plan.models, *filter(plan.source.has, retrievals if plan.same_corpus else ())):
            if not folder.has(part):
                folder.copy_from(plan.source, part)
        if plan.settings.continue_from and not folder.has(START):
            folder.copy_from(plan.source, "trained", START)
    if not folder.has("corpus"):
        folder.store_corpus(corpus)


def _origin(plan: Plan) -> str:
    if plan.source is None or not plan.models:
        return "Pretraining what it lacks."
    if plan.settings.continue_from:
        return f"It goes on from the trained agents of {plan.source.path}."
    if plan.source.has("trained"):
        return (
            f"It has the models of {plan.source.path} as they were before its reinforcement learning. "
            "To start from its trained agents, give --continue-from in place of --run."
        )
    return "It has the starter weights." if plan.source.is_starter else f"It has the models of {plan.source.path}."
