"""The stage of a run in which the cascade's agents learn from its reward, with its checks and what it stores."""

import zlib
from contextlib import nullcontext
from typing import Any

from dialogym import processes
from dialogym.agents import loop
from dialogym.agents.assessment import LiveCheck, finish
from dialogym.agents.cascade import Agents, Run, save_trained, starting_agents
from dialogym.agents.guards import Guards
from dialogym.agents.lessons import teach
from dialogym.agents.pretraining import rehearsal
from dialogym.agents.reinforce import CriticRefresh, Reinforce
from dialogym.envs.cascade_batch import (
    CascadeBatch,
    Examples,
)
from dialogym.files import digest
from dialogym.models.state import load_state, state_of
from dialogym.rewards.mix import Mix
from dialogym.runs.checkpoints import Checkpoints
from dialogym.runs.folder import START
from dialogym.runs.resources import Resources
from dialogym.settings import Settings


def reinforce(run: Run) -> None:
    """Train both agents, and store them in the run's `trained` folder."""
    resources, settings, folder = run.resources, run.resources.settings, run.resources.folder
    # A refreshed critic is a copy. The checks and the report keep the frozen one, so that they compare like with like.
    judged_by = Resources(folder, settings) if settings.refresh_every else resources
    examples = Examples.of_run(resources, "train", settings.retrieval, run.progress)
    batch = CascadeBatch(examples, Mix(run.terms, judged_by), resources.device, resources.subwords)
    taught, (masker, generator) = teach(run, batch), starting_agents(resources)
    trainer = Reinforce(
        batch,
        resources.masker,
        taught or resources.generator,  # or the anchor would pull against the lessons
        _reseeded(resources),
        run.baseline,
        run.algorithm,
        (masker, taught or generator),
        rehearsal(resources.corpus, resources.neighbours, settings),
    )
    if settings.refresh_every:
        trainer.refresh = CriticRefresh(judged_by.critic, resources.corpus, settings)
    guards = trainer.guards = Guards(settings.expect) if settings.guard else None
    weights = [weight for agent in trainer.agents for weight in agent.parameters() if weight.requires_grad]
    choice = loop.Choice(weights, settings.patience, lambda: 0) if settings.patience else None
    kept = train_agents(run, "Reinforce both agents", trainer, trainer.agents, guards, choice)
    if settings.refresh_every and not processes.by_first(lambda: folder.has("refreshed-critic")):
        processes.by_first(lambda: folder.store("refreshed-critic", judged_by.critic.save))
    processes.by_first(lambda: save_trained(folder, *trainer.agents, **kept))


def train_agents(
    run: Run,
    stage: str,
    trainer: loop.Trainer,
    agents: Agents,
    guards: Guards | None = None,
    choice: loop.Choice | None = None,
) -> dict[str, Any]:
    """The loop with the cascade's live checks, for any trainer that changes `agents` in place.

    Gives the report's entries on the guards and the choice.
    """
    settings, progress, live = run.resources.settings, run.progress, LiveCheck(run, trainer.reward, guards, choice)
    first = f"Check the {'trained' if settings.continue_from else 'pretrained'} agents"

    def check(step: int) -> dict[str, float]:
        with nullcontext() if step else progress.single(first):
            return live.at(step, *agents)

    loop.train(stage, trainer, check, run.resources.folder, settings, progress, choice)
    if states := {term.name: state for term in run.terms if (state := state_of(term.reward))}:
        processes.by_first(lambda: _final_rewards(run).write(settings.steps, states))
    entries = {"guards": guards.prices} if guards else {}
    return entries | ({"kept": choice.summary(settings.steps, live.queries)} if choice else {})


def final_report(run: Run) -> dict[str, Any]:
    """A user's reward is as the training left it, even if the run was stopped since."""
    if step := (kept := _final_rewards(run)).last_good():
        for name, state in kept.read(step).items():
            load_state(next(term.reward for term in run.terms if term.name == name), state)
    return finish(run)


def _final_rewards(run: Run) -> Checkpoints:
    return Checkpoints(run.resources.folder.path, "rewards-after-training", run.progress.note)


def _reseeded(resources: Resources) -> Settings:
    """With the same seed, a continued run would draw the very queries that its agents were just trained on."""
    settings = resources.settings
    if not settings.continue_from:
        return settings
    weights = digest(*sorted(resources.folder.part(START).glob("*/*.safetensors")))
    return settings.model_copy(update={"seed": zlib.crc32(weights.encode(), settings.seed)})
