"""Teaching a reward that seldom differs between a query's episodes, and so gives the policy gradient nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dialogym import processes
from dialogym.agents.cascade import Run, starting_agents
from dialogym.agents.estimators import token_terms
from dialogym.agents.pretrained import trainable_copy
from dialogym.agents.survey import FOCUS, Findings, Survey, say
from dialogym.envs.cascade_batch import CascadeBatch, play_masker, start_generator
from dialogym.files import write_json
from dialogym.models.devices import seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.tokens import with_end
from dialogym.runs.resources import AnyGenerator, load_generator

TAUGHT, CUES = "pretrained/taught", "cues.json"
_SLACK = 0.5  # nats by which a lesson's token may become likelier after other queries
_MOST_STEPS = 200


def teach(run: Run, batch: CascadeBatch) -> AnyGenerator | None:
    """Repeat those of the batch's examples where a rare term applies. Gives the generator, if it has had lessons."""
    folder, examples = run.resources.folder, batch.examples
    if not processes.by_first(lambda: folder.has(TAUGHT)):
        found = processes.by_first(lambda: Survey(run, batch).findings())
        if not len(found.focus):
            return None
        generator = _imitate(run, batch, found) if len(found.lessons) else None

        def save(part: Path) -> None:
            np.save(part / "focus.npy", found.focus)
            write_json(part / CUES, found.cues)
            if generator:
                generator.save(part)

        processes.by_first(lambda: folder.store(TAUGHT, save))
    focus = np.load((part := folder.part(TAUGHT)) / "focus.npy")
    more = np.resize(focus, max(int((FOCUS * len(examples) - len(focus)) / (1 - FOCUS)), 0))
    batch.examples = replace(examples, rows=np.concatenate([examples.rows, examples.rows[more]]))
    return load_generator(part).to(batch.device).requires_grad_(False) if (part / "model.json").exists() else None


def _imitate(run: Run, own: CascadeBatch, found: Findings) -> AnyGenerator:
    """Other queries meet the same replies, and their own, and there it must stay as it was."""
    settings, (masker, first) = run.resources.settings, starting_agents(run.resources)
    rng, generator = seed_stage(settings.seed, "lessons"), trainable_copy(first)
    batch = CascadeBatch(found.examples(own.examples), own.reward, own.device, own.subwords)
    pairs = batch.examples.rows[:, 0]

    def evened(examples: np.ndarray) -> np.ndarray:
        """Places among them, of which the run's own, the corpus's and the varied ones have as many each."""
        sources = np.searchsorted([len(own.examples), len(pairs) - len(found.variants)], examples, "right")
        groups = [np.flatnonzero(sources == source) for source in np.unique(sources)]
        return np.array([np.resize(group, max(map(len, groups))) for group in groups], np.int64).ravel()

    others = np.setdiff1d(np.arange(len(pairs)), found.lessons[:, 0])
    lessons, others = found.lessons[evened(found.lessons[:, 0])], others[evened(others)]
    draws = Batches(np.zeros(len(lessons)), -(-settings.batch // 2), rng)

    def loss() -> Tensor:
        taught = lessons[next(draws)]
        held = rng.choice(others, 3 * len(taught)) if len(others) else others
        said = np.where(rng.random(len(held)) < 0.25, pairs[held], np.resize(taught[:, 1], len(held)))
        batch.reset(asked := np.append(taught[:, 0], held), pairs[asked])
        play_masker(batch, masker, torch.rand(batch.keep.shape, device=batch.device))
        say(batch, np.append(taught[:, 1], said))
        actions = with_end(batch.response)
        features, rows, columns = generator.follow(start_generator(batch, generator), actions)
        with torch.no_grad():
            theirs = first.logits(first.follow(start_generator(batch, first), actions)[0])
            usual = -cross_entropy(theirs, tokens := actions[rows, columns], reduction="none")
        ours, kl, _ = token_terms(generator.logits(features), theirs, tokens)
        # The KL alone leaves a lesson a small chance everywhere, and a beam search then prefers it to all else.
        return torch.where(rows < len(taught), -ours, kl + (ours - usual - _SLACK).relu()).mean()

    fit(
        generator,
        loss,
        draws,
        stage="Imitate paid replies",
        steps=min(2 * settings.steps, _MOST_STEPS),
        rate=settings.tuning_rate if batch.subwords else 0.75 * settings.pretraining_rate,
        clip_norm=settings.clip_norm,
        progress=run.progress,
        weight_decay=0.0,
        pretrained=generator.pretrained_parameters(),
    )
    return generator
