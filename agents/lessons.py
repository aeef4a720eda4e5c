"""Teaching a reward that seldom differs between a query's episodes, and so gives the policy gradient nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from dialogym import processes
from dialogym.agents.cascade import Run, starting_agents
from dialogym.agents.estimators import token_terms
from dialogym.agents.pretrained import trainable_copy
from dialogym.corpus.text import UNK
from dialogym.envs.cascade_batch import CascadeBatch, play_masker, play_responses, start_generator
from dialogym.models.devices import seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.state import undone
from dialogym.models.tokens import with_end
from dialogym.progress import SILENT
from dialogym.rewards.mix import Mix, Term
from dialogym.runs.resources import AnyGenerator, load_generator

TAUGHT = "pretrained/taught"
_SELDOM = 0.05  # a term that stands out in more of a pilot's scores is left to the policy gradient
_FOCUS = 0.25  # the share of the episodes for the queries where a rarer one applies
_SLACK = 0.5  # nats by which a lesson's token may become likelier after other queries
_PILOT, _CHUNK, _KINDS, _POOL, _TRIED, _MOST_LESSONS, _MOST_STEPS = 128, 256, 4, 32, 6, 1500, 200


def teach(run: Run, batch: CascadeBatch) -> AnyGenerator | None:
    """Repeat those of the batch's examples where a rare term applies. Gives the generator, if it has had lessons."""
    folder, examples = run.resources.folder, batch.examples
    if not processes.by_first(lambda: folder.has(TAUGHT)):
        focus, lessons = processes.by_first(lambda: Survey(run, batch).findings())
        if not len(focus):
            return None
        generator = _imitate(run, batch, lessons) if len(lessons) else None

        def save(part: Path) -> None:
            np.save(part / "focus.npy", focus)
            if generator:
                generator.save(part)

        processes.by_first(lambda: folder.store(TAUGHT, save))
    focus = np.load((part := folder.part(TAUGHT)) / "focus.npy")
    more = np.resize(focus, max(int((_FOCUS * len(examples) - len(focus)) / (1 - _FOCUS)), 0))
    batch.examples = replace(examples, rows=np.concatenate([examples.rows, examples.rows[more]]))
    return load_generator(part).to(batch.device).requires_grad_(False) if (part / "model.json").exists() else None


class Survey:
    """Scores corpus replies under the training queries.

    Where one stands out, it is tried under every query, and every reply under its query.
    """

    def __init__(self, run: Run, batch: CascadeBatch) -> None:
        settings, self._batch, self._progress = run.resources.settings, batch, run.progress
        self._rng = rng = np.random.default_rng(settings.seed)
        self._size = settings.survey * settings.steps * settings.batch * settings.samples
        self._queries, self._noise = rng.permutation(len(batch.examples))[: self._size], rng.random(len(batch.examples))
        self._replies = rng.permutation(batch.examples.corpus.split("train"))[: self._size]
        self._focus, self._lessons = np.zeros(0, dtype=np.int64), np.zeros((0, 2), dtype=np.int64)

    def findings(self) -> tuple[np.ndarray, np.ndarray]:
        """The examples where a rare term applies, and the lessons: rows of (example, the pair of a paid reply)."""
        mix = self._batch.reward
        for term in mix.terms:
            # Only the user's own: our others apply everywhere, or ask a model or a server for each score.
            if self._size and term.weight and ":" in term.source and not term.source.startswith("dialogym."):
                with undone([term.reward]):
                    self._search(term, Mix([term], mix.models))
        return self._focus, self._lessons

    def _search(self, term: Term, alone: Mix) -> None:
        # Each query meets its own reply and random ones. Where the queries are few, each meets more.
        queries, known = self._queries, len(self._focus)
        said = self._rng.choice(self._replies, (len(queries), 2 * (self._size // len(queries)) + 1))
        said[:, 0] = self._batch.examples.rows[queries, 0]
        pilot = self._paid(alone, queries[:_PILOT, None], said[:_PILOT, :3])
        if (abs(pilot - _usual(pilot)[:, None]) > 0).mean() > _SELDOM:
            return
        self._progress.note(f"{term.name} seldom differs, so it scores {said.size:,} replies. --survey 0 skips this.")
        usual = _usual(scores := self._paid(alone, queries[:, None], said, f"Survey {term.name}"))
        leads = np.nan_to_num(scores - usual[:, None])
        for kind in range(1, _KINDS + 1):  # it may pay one kind of reply after some queries, and another after others
            if not leads.any():
                break
            row, column = np.unravel_index(np.where(leads, leads, -np.inf).argmax(), leads.shape)
            sign, reply, stage = np.sign(leads[row, column]), said[row, column], f"of kind {kind} for {term.name}"
            alike = sign * (self._paid(alone, queries, reply, f"Find queries {stage}") - usual) > 0
            leads[row], leads[alike] = 0, 0
            if sign > 0 or alike.mean() < _FOCUS:
                self._focus = np.union1d(self._focus, queries[alike])
            if sign > 0:
                pool = np.append(self._replies, reply)
                lead = self._paid(alone, queries[row], pool, f"Find replies {stage}") - usual[row]
                self._choose(alone, queries[alike], usual[alike], pool[lead > 0], lead[lead > 0])
        self._progress.note(f"The survey found {len(self._focus) - known:,} queries where {term.name} applies.")

    def _choose(self, alone: Mix, asked: np.ndarray, usual: np.ndarray, pool: np.ndarray, leads: np.ndarray) -> None:
        """A query's lesson is the paid reply that the whole mix likes best, if that beats the retrieved one."""
        if not (len(asked) and len(pool)):  # the reward is noisy
            return
        examples, mix, asked = self._batch.examples, self._batch.reward, asked[:_MOST_LESSONS, None]
        ids, first = np.unique(examples.corpus.response_ids(pool), axis=0, return_index=True)
        order = np.lexsort([np.count_nonzero(ids, 1), -leads[first], (ids == UNK).any(1)])  # short ones suit more
        said = self._rng.choice(pool[first[order[:_POOL]]], (len(asked), _TRIED))
        with undone([*mix.stateful().values()]):
            gains = self._paid(mix, asked, said, "Choose lessons") - self._paid(mix, asked, examples.rows[asked, 1])
        gains = np.nan_to_num(gains) * (self._paid(alone, asked, said) > usual[: len(asked), None])
        best = np.column_stack([asked, np.take_along_axis(said, gains.argmax(1)[:, None], 1)])
        self._lessons = np.concatenate([self._lessons, best[gains.max(1) > 0]])

    def _paid(self, mix: Mix, asked: np.ndarray, said: np.ndarray, stage: str = "") -> np.ndarray:
        """The reward of pairs' responses under examples' queries. The two arrays broadcast."""
        batch, (asked, said), scores = self._batch, np.broadcast_arrays(asked, said), []
        chunks = np.array_split(np.column_stack([asked.ravel(), said.ravel()]), asked.size // _CHUNK + 1)
        for chunk in (self._progress if stage else SILENT).track(stage, chunks, len(chunks)):
            batch.reset(chunk[:, 0], batch.examples.random_pairs(chunk[:, 0], self._noise[chunk[:, 0]]))
            batch.mask(torch.ones_like(batch.keep))
            _say(batch, chunk[:, 1])
            scores.append(mix(batch.episodes()))
        return torch.cat(scores).numpy().reshape(asked.shape)


def _usual(scores: np.ndarray) -> np.ndarray:
    """The median of each row's scored replies."""
    return np.ma.median(np.ma.masked_invalid(scores), 1).filled(np.nan)


def _imitate(run: Run, batch: CascadeBatch, lessons: np.ndarray) -> AnyGenerator:
    """Other queries meet the same replies, and their own, and there it must stay as it was."""
    settings, (masker, first), pairs = run.resources.settings, starting_agents(run.resources), batch.examples.rows[:, 0]
    rng, generator = seed_stage(settings.seed, "lessons"), trainable_copy(first)
    others = np.setdiff1d(np.arange(len(pairs)), lessons[:, 0])
    draws = Batches(np.zeros(len(lessons)), -(-settings.batch // 2), rng)

    def loss() -> Tensor:
        taught = lessons[next(draws)]
        held = rng.choice(others, 3 * len(taught)) if len(others) else others
        said = np.where(rng.random(len(held)) < 0.25, pairs[held], np.resize(taught[:, 1], len(held)))
        batch.reset(asked := np.append(taught[:, 0], held), pairs[asked])
        play_masker(batch, masker, torch.rand(batch.keep.shape, device=batch.device))
        _say(batch, np.append(taught[:, 1], said))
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
        stage=f"Imitate {len(lessons):,} paid replies",
        steps=min(2 * settings.steps, _MOST_STEPS),
        rate=settings.tuning_rate if batch.subwords else 0.75 * settings.pretraining_rate,
        clip_norm=settings.clip_norm,
        progress=run.progress,
        weight_decay=0.0,
        pretrained=generator.pretrained_parameters(),
    )
    return generator


def _say(batch: CascadeBatch, pairs: np.ndarray) -> None:
    """Play the response phase with those pairs' responses."""
    corpus = batch.examples.corpus
    ids = torch.from_numpy(corpus.response_ids(pairs)).to(batch.device)
    if batch.subwords:
        ids = batch.subwords.encode([*map(corpus.response, pairs.tolist())], batch.device)
    play_responses(batch, pad(ids, (0, batch.response_length - ids.shape[1])))
