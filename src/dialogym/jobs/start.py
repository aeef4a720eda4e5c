"""Starting or resuming a run: every quick check first, then its folder, then its pretrained models."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from dialogym import processes
from dialogym.agents.baselines import Baseline, Groups, advantages, make_baseline
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.corpus import Corpus
from dialogym.envs.core import Core
from dialogym.envs.examples import Examples
from dialogym.envs.play import play_responses
from dialogym.errors import DialogymError
from dialogym.jobs.inheritance import Plan, make_plan, resumed_plan
from dialogym.jobs.launch import launch
from dialogym.models.devices import pick_device
from dialogym.plugins import spec_of
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, Term, trains_on
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.resources import (
    LANGUAGE_MODEL,
    MATCHER,
    MATCHES,
    RESPONSE_WEIGHT,
    Resources,
    check_judge,
    open_critic,
)
from dialogym.settings import Settings
from dialogym.stages.language_models import check_language_model, check_response_weight
from dialogym.stages.preparation import Run, needs_response_weight, prepare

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
    core = Core(examples, Mix(own or (lambda episodes: rng.random(len(episodes)))), pick_device(settings.device))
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
