"""`dialogym.train`: take over or pretrain the cascade's models, train both agents, and evaluate them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dialogym.agents.algorithms import Algorithm, CheckedAlgorithm
from dialogym.agents.baselines import Baseline, Groups, advantages, make_baseline
from dialogym.agents.cascade import Run
from dialogym.agents.cascade_training import final_report, reinforce
from dialogym.agents.pretraining import check_language_model, check_response_weight, needs_response_weight, prepare
from dialogym.agents.settings import Sb3Settings
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.corpus.prompts import read_prompts, split_prompts
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_responses
from dialogym.errors import DialogymError
from dialogym.jobs.launch import Launch, check_training, inherited, launch, require_weight
from dialogym.models.devices import pick_device
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, RewardSpec, Term, trains_on
from dialogym.runs.critics import check_judge, critic_part, open_critic
from dialogym.runs.folder import RunFolder
from dialogym.runs.log import Tracker
from dialogym.runs.prompts import PROMPTS, Prompts
from dialogym.runs.resources import (
    LANGUAGE_MODEL,
    MATCHER,
    MATCHES,
    RESPONSE_WEIGHT,
    Resources,
    cascade_run,
    is_same_corpus,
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
    VerdictSettings,
    WeightSettings,
    stored_under,
)

_PRETRAINED = tuple(f"pretrained/{name}" for name in ("vectors", "masker", "generator", "inverse", "judge", "matcher"))
_NOT_IN_PRETRAINING = {"near_copy"}
_TRIAL_QUERIES = 8
_FEWEST_TO_CHOOSE = 32  # training prompts; a quarter of fewer would choose a checkpoint by chance


def train(
    reward: RewardSpec | None = None,
    baseline: str | Baseline | None = None,
    *,
    algorithm: str | Algorithm | type[Algorithm] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    progress: Progress | None = None,
    callback: Tracker | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what the `cascade` command does, and return `report.json` with the run's folder under `"run"`.

    Any field of `dialogym.settings.Settings` may be a keyword. `progress=Progress()` shows nothing.
    `callback` is given each line of `metrics.jsonl` as a dict, for a tracker of your own.
    """
    options = settings | {"reward": reward, "baseline": baseline, "algorithm": algorithm, "callback": callback}
    with start_run("cascade", options | {"out": out, "resume": resume, "config": config}, progress) as run:
        if not by_first(lambda: run.resources.folder.has("trained")):
            reinforce(run)
        return by_first(lambda: final_report(run))


@contextmanager
def start_run(
    command: str, options: Mapping[str, Any], display: Progress | None, schema: type[Settings] = Settings
) -> Iterator[Run]:
    """Work out a run's settings, make every quick check, fill its folder, and pretrain what it lacks."""
    with launch(command, options, display) as start:
        chosen, folder, shown = start.chosen, start.folder, start.display
        if trains_on(start.given_terms.get("reward", []), "skeleton_f1"):
            chosen.setdefault("retrieval", "response")
        # Only the first process works these out.
        plan = cache(lambda: _resumed_plan(start, schema) if start.is_resumed else make_plan(chosen, schema))
        prompts = cache(lambda: _prompts(start, plan().settings))
        corpus = cache(lambda: _checked_corpus(start, plan(), prompts().train))
        start.adopt(settings := by_first(lambda: plan().settings))
        by_first(lambda: corpus().digest)
        if by_first(lambda: 0 < len(prompts().train) < _FEWEST_TO_CHOOSE):
            settings = settings.model_copy(update={"patience": 0})
        log = start.begin(settings, lambda path: prompts().save(path) if prompts().train else None)
        origin = "It goes on from what it has stored." if start.is_resumed else by_first(lambda: _origin(plan()))
        shown.note(f"The run's folder is {folder.path}. {origin}")
        by_first(lambda: _copy_inherited_parts(folder, plan(), corpus()))
        prepare(resources := Resources(folder, settings, log), log)
        yield Run(resources, start.terms(settings), start.objects.get("baseline"), log, start.objects.get("algorithm"))


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: RunFolder | None = None
    models: tuple[str, ...] = ()
    """The parts to copy from `source`."""
    same_corpus: bool = False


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
    taken = {"size": stored.size} | stored.of(CorpusSettings)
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
        taken |= stored.of(PretrainingSettings)
        models += [part for part in _PRETRAINED if source.has(part)]
        for part, group in ((critic_part(own.recipe), CriticSettings), (RESPONSE_WEIGHT, WeightSettings)):
            if source.has(part) and not changed(group):
                taken |= stored.of(group)
                models.append(part)
        if "generator" not in changed(LanguageModelSettings) and stored.generator != "lstm":
            taken |= stored.of(LanguageModelSettings)
            other_weight = changed(WeightSettings) or own.response_weight not in ("", stored.response_weight)
            is_outdated = changed(LanguageModelSettings) or (stored.generator == "rgrw" and other_weight)
            if source.has(LANGUAGE_MODEL) and (own.continue_from or not is_outdated):
                models.append(LANGUAGE_MODEL)
    settings = schema.resolve(inherited(source, taken, chosen), chosen)
    return Plan(settings, source, tuple(models), is_same_corpus(stored, settings, chosen))


def _continued_training(own: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The reward and the other settings of the training that is continued, unless others are chosen."""
    if own.run or own.from_scratch:
        raise DialogymError("--continue-from takes all the models from its run. Leave out --run and --from-scratch.")
    source = cascade_run(own.continue_from)
    source.part("trained")
    # The steps and rates of Stable-Baselines3 mean something else here.
    groups: list[Any] = [RewardSettings, EpisodeSettings, VerdictSettings]
    groups += [] if source.command == "sb3" else [ReinforceSettings]
    names = {"seed", "recipe", "precision", "frozen_precision"}.union(*(group.model_fields for group in groups))
    stored = stored_under(source.path / "config.toml", chosen)
    return inherited(source, {name: stored[name] for name in names & stored.keys()}, chosen)


def _resumed_plan(start: Launch, schema: type[Settings]) -> Plan:
    folder, settings = start.folder, start.settings(schema)
    # The corpus is stored after all that is copied.
    if not folder.set_aside_damage(start.display.note) and folder.has("corpus"):
        return Plan(settings, folder, (), True)
    # With the files given again, a run that has its corpus from another run would read them anew.
    earlier = settings.run or settings.continue_from
    source = RunFolder.open(earlier).settings() if earlier else None
    same = {name for name in ("data", "stop_words") if source and getattr(source, name) == getattr(settings, name)}
    return make_plan(settings.model_dump(exclude=same), schema)


def _prompts(start: Launch, settings: Settings) -> Prompts:
    """As in `learn`, a resumed run has its own, and a continued one takes the earlier run's unless it is given some."""
    source, test = start.option(settings, "prompts"), start.option(settings, "test_prompts")
    if source is None and test is not None and not start.is_resumed:
        raise DialogymError("--test-prompts needs the prompts to train on. Give --prompts too.")
    if start.is_resumed or source is None:
        earlier = start.folder if start.is_resumed else settings.continue_from and cascade_run(settings.continue_from)
        return Prompts.stored(earlier) if isinstance(earlier, RunFolder) and earlier.has(PROMPTS) else Prompts([], [])
    given = read_prompts(source)
    kept, held_out = (
        split_prompts(given) if test is None else Prompts.apart(given, read_prompts(test), repr, start.display)
    )
    if not kept or len(held_out) < 2:
        raise DialogymError(
            f"{len(kept)} prompts are left to train on and {len(held_out)} to hold out; the cascade needs 1 and 2. "
            "Give more prompts, or other ones as --test-prompts."
        )
    if not all(map(turns_of, kept + held_out)):
        raise DialogymError("A prompt has no message of the user, and the cascade reads nothing else.")
    columns = dict.fromkeys(name for prompt in kept + held_out for name in prompt.extras)
    return Prompts(*([Dialogue(each, columns | each.extras) for each in part] for part in (kept, held_out)))


def _checked_corpus(start: Launch, plan: Plan, prompts: list[Dialogue]) -> Corpus:
    """Every check, from the quickest to those that need the corpus."""
    settings, terms, baseline = plan.settings, start.terms(plan.settings), None
    own_critic = critic_part(settings.recipe)

    def has(part: str) -> bool:
        return part in plan.models or start.folder.has(part)

    check_rewards(settings, terms)
    if settings.critic_teacher and not has(own_critic):
        open_critic(settings.critic_teacher)
    if plan.source and own_critic in plan.models and not settings.critic and trains_on(terms, "critic", "match"):
        check_judge(settings.judge, str(plan.source.part(own_critic)))
    if prompts and (isinstance(settings, Sb3Settings) or settings.refresh_every or settings.retrieval == "response"):
        raise DialogymError("sb3, --refresh-every and --retrieval response need the corpus's queries, not --prompts.")
    if trains_on(terms, "bleu", "chrf", "embedding") and not all(each.extras.get("reference") for each in prompts):
        raise DialogymError('This reward compares with a human reply. Give each prompt a "reference" column.')
    if not isinstance(settings, Sb3Settings):
        baseline = check_trainer(settings, start.objects)
    if not has(LANGUAGE_MODEL):
        check_language_model(settings)
    if needs_response_weight(settings, has(LANGUAGE_MODEL)) and not has(RESPONSE_WEIGHT):
        check_response_weight(settings)
    if start.folder.has("corpus"):
        corpus = Resources(start.folder, settings).corpus
    elif plan.source and (plan.models or plan.same_corpus):  # in the vocabulary of its models
        corpus = Resources(plan.source, settings, start.display, plan.same_corpus).corpus
    else:
        corpus = cached_corpus(settings, progress=start.display)
    _try_users_code(terms, baseline, corpus, settings, prompts)
    return corpus


def check_trainer(settings: Settings, objects: Mapping[str, Any]) -> Baseline | None:
    """Load the algorithm and the baseline, and try a user's algorithm. Gives a spare of a user's baseline, to try."""
    algorithm, device = CheckedAlgorithm(settings, objects.get("algorithm")), pick_device(settings.device)
    algorithm.try_out(settings, device)
    is_value = algorithm.algorithm.needs_values
    baseline = copy.deepcopy(objects.get("baseline")) or make_baseline(settings, 1, torch.device("cpu"), is_value)
    return baseline if "baseline" in objects or (":" in settings.baseline and not is_value) else None


def check_rewards(settings: Settings, terms: list[Term]) -> None:
    check_training(settings)
    require_weight(terms)
    if trains_on(terms, "skeleton_f1") and settings.retrieval != "response":
        raise DialogymError("The reward skeleton_f1 needs --retrieval response: only quadruples have proxy skeletons.")
    if settings.refresh_every and not trains_on(terms, "critic", "match"):
        raise DialogymError("--refresh-every trains the critic, which only the rewards critic and match use.")
    if settings.critic:
        open_critic(settings.critic)


def _try_users_code(
    terms: list[Term], baseline: Baseline | None, corpus: Corpus, settings: Settings, prompts: list[Dialogue]
) -> None:
    """On one batch, in which other training pairs stand in for the retrieved pairs and the responses."""
    rng, train = np.random.default_rng(0), corpus.split("train")
    own = [term for term in terms if term.reward is not None] or (lambda each: rng.random(len(each)))
    examples = Examples(corpus, rng.choice(train, (_TRIAL_QUERIES, 2)), train)
    if tried := prompts[:_TRIAL_QUERIES]:
        examples = Examples.of_prompts(corpus, tried, examples.rows[: len(tried)].tolist(), "train")
    batch = CascadeBatch(examples, Mix(own), pick_device(settings.device))
    every = np.arange(len(examples))
    batch.reset(every, examples.random_pairs(every, rng.random(len(every))), settings.samples)
    batch.mask(torch.from_numpy(rng.random(batch.keep.shape) < 0.5).to(batch.device))
    play_responses(batch, batch.retrieved_response)
    rewards = batch.score().total.view(len(every), -1)
    if baseline:
        advantages(baseline, settings.baseline, Groups(rewards, batch.episodes(), lambda: rewards[:, 0]))


def _copy_inherited_parts(folder: RunFolder, plan: Plan, corpus: Corpus) -> None:
    """Copy in all that the run takes over, so that its folder stands alone."""
    if plan.source is not None:
        retrievals = ("retrieval", MATCHES) if MATCHER in plan.models else ("retrieval",)
        for part in (*plan.models, *filter(plan.source.has, retrievals if plan.same_corpus else ())):
            if not folder.has(part):
                folder.copy_from(plan.source, part)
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
