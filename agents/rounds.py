"""Rounds in which agents learn to fool a sense critic, and the critic then learns from their replies."""

from dataclasses import replace

import numpy as np

from dialogym.agents.reinforce import Reinforce
from dialogym.corpus.corpus import Corpus
from dialogym.critics.base import Critic
from dialogym.critics.sense import SenseCritic
from dialogym.critics.wary import Schooling
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_generator, play_masker
from dialogym.models.devices import seed_stage, uniform
from dialogym.progress import Progress
from dialogym.rewards.built_in import critic as critic_reward
from dialogym.rewards.mix import Mix
from dialogym.runs.critics import open_critic
from dialogym.runs.resources import MATCHER, Resources
from dialogym.settings import Settings

_MOST_DIALOGUES = 12000
_LOOSE = {"generator_anchor": 0.03}  # weaker than a run's, so that these agents go further than a run's will


def harden(critic: Critic, resources: Resources, corpus: Corpus, progress: Progress) -> Critic:
    """A wary critic, if this is a sense critic and the settings ask for rounds. It learns only from `corpus`."""
    settings = resources.settings
    if not (isinstance(critic, SenseCritic) and settings.critic_rounds):
        return critic
    teacher = open_critic(settings.critic_teacher).to(resources.device) if settings.critic_teacher else None
    seed_stage(settings.seed, "wary critic", same_in_all=True)
    school, count = Schooling(critic, teacher, corpus, progress), min(settings.critic_samples, _MOST_DIALOGUES)
    school.read_corpus(count, settings.seed)
    school.learn("Teach the critic", lesson_steps := -(-settings.critic_steps // 4))

    neighbours = resources.neighbours if resources.folder.has(MATCHER) else resources.word_neighbours
    examples = Examples.of(resources.corpus, neighbours, "train")
    examples = replace(examples, rows=examples.rows[np.isin(examples.rows[:, 0], corpus.split("train"))])
    batch = CascadeBatch(examples, Mix(lambda episodes: critic_reward(episodes, school.critic)), resources.device)
    for number in range(1, settings.critic_rounds + 1):
        own = Settings.resolve({"size": settings.size, "seed": (settings.seed + number) % 2**32} | _LOOSE)
        trainer, steps = Reinforce(batch, resources.masker, resources.lstm, own), -(-lesson_steps // 7)
        for _ in progress.track(f"Round {number}: agents fool the critic", range(steps), steps):
            trainer.step()
        asked = seed_stage(own.seed, "round", same_in_all=True).permutation(len(examples))[: -(-count // 30)]
        school.read_agents(examples.rows[asked, 0].tolist(), _replies(trainer, asked, settings.temperature))
        school.learn(f"Round {number}: the critic learns", lesson_steps)
    return school.critic


def _replies(trainer: Reinforce, asked: np.ndarray, temperature: float) -> list[tuple[str, ...]]:
    """For each example, the agents' likeliest reply and two samples."""
    batch, columns = trainer.batch, []
    for is_sampled in (False, True, True):
        batch.reset(asked, batch.examples.rows[asked, 0])
        play_masker(batch, trainer.masker, uniform(batch.keep) if is_sampled else None)
        play_generator(batch, trainer.generator, uniform(batch.response) if is_sampled else None, temperature)
        columns.append(batch.episodes().responses)
    return [*zip(*columns, strict=True)]
