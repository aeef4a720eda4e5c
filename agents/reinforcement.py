"""The stage in which both agents learn from the reward, and the report that follows it."""

import zlib
from typing import Any

import torch

from dialogym import processes
from dialogym.agents.assessment import LiveCheck, finish
from dialogym.agents.cascade import save_trained, starting_agents
from dialogym.agents.preparation import Run
from dialogym.agents.pretraining import rehearsal
from dialogym.agents.reinforce import CriticRefresh, Reinforce
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.files import digest
from dialogym.models.state import load_state, state_of
from dialogym.rewards.mix import Mix
from dialogym.runs.checkpoints import Checkpoints, RewardedState, StartingRewards
from dialogym.runs.folder import START
from dialogym.runs.resources import Resources
from dialogym.settings import Settings

_REWARDS = "rewards-after-training"


def _own_rewards(run: Run) -> dict[str, Any]:
    return {term.name: term.reward for term in run.terms if term.reward is not None}


def final_report(run: Run) -> dict[str, Any]:
    """A user's reward is as the training left it, even if the run was stopped since."""
    kept = Checkpoints(run.resources.folder.path, _REWARDS)
    if step := kept.last_good(run.progress.note):
        for name, state in kept.read(step).items():
            load_state(_own_rewards(run)[name], state)
    return finish(run)


def reinforce(run: Run) -> None:
    """Train both agents, and store them in the run's `trained` folder."""
    resources, progress = run.resources, run.progress
    settings, folder = resources.settings, resources.folder
    # A refreshed critic is a copy. The checks and the report keep the frozen one, so that they compare like with like.
    judged_by = Resources(folder, settings) if settings.refresh_every else resources
    examples = Examples.of(resources.corpus, resources.neighbours, "train", settings.retrieval)
    core = CascadeBatch(examples, Mix(run.terms, judged_by), resources.device, resources.subwords)
    start = starting_agents(resources)
    agents, proxy = (resources.masker, resources.generator), rehearsal(resources.corpus, resources.neighbours, settings)
    trainer = Reinforce(core, *agents, _reseeded(resources), run.baseline, start, proxy)
    refresh = CriticRefresh(judged_by.critic, resources.corpus, settings) if settings.refresh_every else None
    check = LiveCheck(run, core.reward)

    starting = StartingRewards(folder.path, core.reward.stateful(), progress.note)
    with progress.single(f"Check the {'trained' if settings.continue_from else 'pretrained'} agents"):
        before = check.at(0, *start)
    del start
    shared, own = trainer.stateful()
    state = RewardedState(shared, own | {"refresh": refresh}, before)
    first = torch.zeros(1, dtype=torch.long, device=core.device)
    for step in progress.steps("Reinforce both agents", settings.steps, state):
        figures = core.reward.training.during(step - 1, settings.steps, trainer.step)
        if step == 1:
            starting.keep()
        if refresh and step % settings.refresh_every == 0:
            pairs = examples.rows[trainer.examples, 0].tolist()
            figures["critic/loss"] = refresh.step(pairs, core.episodes().responses[:: settings.samples])
        state.is_updated = True
        figures |= check.at(step, trainer.masker, trainer.generator)
        progress.log(step, figures | {"episodes": step * len(core) * processes.count()})
        progress.show(core.episodes(first).describe())

    def store() -> None:
        if states := {name: state for name, reward in _own_rewards(run).items() if (state := state_of(reward))}:
            Checkpoints(folder.path, _REWARDS).write(settings.steps, states)
        if refresh and not folder.has("refreshed-critic"):
            folder.store("refreshed-critic", judged_by.critic.save)
        save_trained(folder, trainer.masker, trainer.generator)

    processes.by_first(store)


def _reseeded(resources: Resources) -> Settings:
    """With the same seed, a continued run would draw the very queries that its agents were just trained on."""
    settings = resources.settings
    if not settings.continue_from:
        return settings
    weights = digest(*sorted(resources.folder.part(START).glob("*/*.safetensors")))
    return settings.model_copy(update={"seed": zlib.crc32(weights.encode(), settings.seed)})
