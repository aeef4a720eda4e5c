"""Searching the corpus for the replies that a rare reward pays for, and for the queries after which it does."""

import re
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from dialogym.agents.cascade import Run
from dialogym.corpus.text import UNK
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_responses
from dialogym.errors import DialogymError
from dialogym.models.state import undone
from dialogym.progress import SILENT
from dialogym.rewards.mix import Mix, Term
from dialogym.runs.prompts import PROMPTS

FOCUS = 0.25  # the share of the episodes for the queries where a rare term applies
_SELDOM = 0.05  # a term that stands out in more of a pilot's scores is left to the policy gradient
_PILOT, _CHUNK, _KINDS, _POOL, _TRIED, _MOST_LESSONS, _VARIANTS = 128, 256, 4, 32, 6, 1500, 8192


class Findings(NamedTuple):
    focus: np.ndarray
    """The run's own examples where a rare term applies."""
    lessons: np.ndarray
    """Rows of (one of `examples`, the pair of a reply that is paid there)."""
    cues: dict[str, list[str]]
    """For each rare term, a paid reply of each kind."""
    further: np.ndarray
    """The rows of the corpus's examples, if the run's own are prompts."""
    variants: list[tuple[list[str], int]]
    """Talks whose query is a lesson's with one word changed, and the pair that each retrieves."""

    def examples(self, own: Examples) -> Examples:
        """The run's own, then the further ones, and then the variants."""
        corpus, rows = own.corpus, [own.rows, self.further]
        if self.variants:
            talks, retrieved = zip(*self.variants, strict=True)
            corpus, pairs = corpus.with_talks(talks)
            rows.append(np.column_stack([pairs, retrieved]))
        return replace(own, corpus=corpus, rows=np.concatenate(rows))


class Survey:
    """Scores corpus replies under the training queries.

    Where one stands out, it is tried under every query, and every reply under its query. A user's prompts are too few
    to show where a reply belongs, so it is tried under the corpus's queries too.
    """

    def __init__(self, run: Run, batch: CascadeBatch) -> None:
        resources, settings, self._own = run.resources, run.resources.settings, batch.examples
        self._size = settings.survey * settings.steps * settings.batch * settings.samples
        further = none = np.zeros((0, 2), dtype=np.int64)
        if self._size and resources.folder.has(PROMPTS):
            further = Examples.of(resources.corpus, resources.neighbours, "train").rows
        self._found, self._progress = Findings(none[:, 0], none, {}, further, []), run.progress
        self._batch = CascadeBatch(self._found.examples(self._own), batch.reward, batch.device, batch.subwords)
        self._rng = rng = np.random.default_rng(settings.seed)
        self._queries, self._noise = rng.permutation(len(self._own))[: self._size], rng.random(len(self._own))
        self._replies = rng.permutation(self._own.corpus.split("train"))[: self._size]
        self._further = len(self._own) + rng.permutation(len(further))[: self._size]

    def findings(self) -> Findings:
        mix = self._batch.reward
        with undone([*mix.stateful().values()]):
            for term in mix.terms:
                # Only the user's own: our others apply everywhere, or ask a model or a server for each score.
                if self._size and term.weight and ":" in term.source and not term.source.startswith("dialogym."):
                    self._search(term, Mix([term], mix.models))
            return self._with_variants() if len(self._found.lessons) else self._found

    def _search(self, term: Term, alone: Mix) -> None:
        # Each query meets its own reply and random ones. Where the queries are few, each meets more.
        queries, focus = self._queries, self._found.focus[:0]
        said = self._rng.choice(self._replies, (len(queries), 2 * (self._size // len(queries)) + 1))
        said[:, 0] = self._own.rows[queries, 0]
        pilot = self._paid(alone, queries[:_PILOT, None], said[:_PILOT, :3])
        if (abs(pilot - usual_of(pilot)[:, None]) > 0).mean() > _SELDOM:
            return
        note = self._progress.note
        note(f"{term.name} seldom differs, so it scores {said.size:,} replies or more. --survey 0 skips this.")
        usual = usual_of(scores := self._paid(alone, queries[:, None], said, f"Survey {term.name}"))
        if (unscored := np.isnan(usual).mean()) > 0.5 and len(self._batch.reward.terms) > 1:
            note(f"{term.name} gives None for {unscored:.0%} of the queries, so no other reward is learned there.")
            note("If it only does not apply there, return 0.")
        leads = np.nan_to_num(scores - usual[:, None])
        if not leads.any():
            advice = "Pay for more wordings, or give a corpus or prompts whose replies it pays for."
            return note(f"{term.name} scored all of a query's replies alike, so it will hardly be learned. {advice}")
        for kind in range(1, _KINDS + 1):  # it may pay one kind of reply after some queries, and another after others
            if not leads.any():
                break
            row, column = np.unravel_index(np.where(leads, leads, -np.inf).argmax(), leads.shape)
            sign, reply, stage = np.sign(leads[row, column]), said[row, column], f"of kind {kind} for {term.name}"
            alike = sign * (self._paid(alone, queries, reply, f"Find queries {stage}") - usual) > 0
            leads[row], leads[alike] = 0, 0
            if sign > 0:
                pool, asked, level = np.union1d(self._replies, said[:, 0]), queries[alike], usual[alike]
                lead = self._paid(alone, queries[row], pool, f"Find replies {stage}") - usual[row]
                if (lead > 0).mean() > 0.5:  # an ordinary reply, beside which the query's others drew a rare penalty
                    continue
                if len(self._further) and self._reads_any_query:
                    paid, random = self._beside_random(alone, self._further, reply, f"Find more queries {stage}")
                    asked, level = np.append(asked, self._further[paid]), np.append(level, random[paid])
                self._choose(alone, asked, level, pool[lead > 0], lead[lead > 0])
                self._found.cues.setdefault(term.name, []).append(self._own.corpus.response(reply))
            if sign > 0 or alike.mean() < FOCUS:
                focus = np.union1d(focus, queries[alike])
        self._found = self._found._replace(focus=np.union1d(self._found.focus, focus))
        note(f"The survey found {len(focus):,} queries where {term.name} applies.")

    @cached_property
    def _reads_any_query(self) -> bool:
        """A reward may know only the user's prompts, by their columns or by their texts."""
        mix = self._batch.reward
        try:
            self._paid(mix, self._further[:_PILOT], self._replies[0])
        except DialogymError:
            return False
        return not any("extras" in fields for fields in mix.fields_read.values())

    def _choose(self, alone: Mix, asked: np.ndarray, usual: np.ndarray, pool: np.ndarray, leads: np.ndarray) -> None:
        """A query's lesson is the paid reply that the whole mix likes best, if that beats the retrieved one."""
        if not (len(asked) and len(pool)):  # the reward is noisy
            return
        examples, mix, asked = self._batch.examples, self._batch.reward, asked[:_MOST_LESSONS, None]
        ids, first = np.unique(examples.corpus.response_ids(pool), axis=0, return_index=True)
        order = np.lexsort([np.count_nonzero(ids, 1), -leads[first], (ids == UNK).any(1)])  # short ones suit more
        said = self._rng.choice(pool[first[order[:_POOL]]], (len(asked), _TRIED))
        gains = self._paid(mix, asked, said, "Choose lessons") - self._paid(mix, asked, examples.rows[asked, 1])
        gains = np.nan_to_num(gains) * (self._paid(alone, asked, said) > usual[: len(asked), None])
        best = np.column_stack([asked, np.take_along_axis(said, gains.argmax(1)[:, None], 1)])
        self._found = self._found._replace(lessons=np.concatenate([self._found.lessons, best[gains.max(1) > 0]]))

    def _with_variants(self) -> Findings:
        """They show which word matters, or a lesson for "I won the race" is one for "I lost the race" too."""
        found, examples, mix, rng = self._found, self._batch.examples, self._batch.reward, self._rng
        corpus, lessons = examples.corpus, rng.choice(found.lessons, min(_VARIANTS, self._size))
        words, variants = rng.choice([word for word in corpus.vocabulary.words if word[0].isalnum()], len(lessons)), []
        for (pair, retrieved), word in zip(examples.rows[lessons[:, 0]].tolist(), words, strict=True):
            parts = re.split(r"(\w+)", corpus.query(pair))  # the words are at the odd places
            parts[rng.choice(range(1, len(parts), 2) or [0])] = word
            variants.append(([*corpus.context(pair), "".join(parts), corpus.response(pair)], retrieved))
        lessons[:, 0], varied = len(examples) + np.arange(len(lessons)), found._replace(variants=variants)
        self._batch.examples = varied.examples(self._own)
        try:
            rare = Mix([term for term in mix.terms if term.name in found.cues], mix.models)
            paid, _ = self._beside_random(rare, lessons[:, 0], lessons[:, 1], "Change a word of each query")
        except DialogymError:
            return found
        # A reward that most changes undo goes by a query's whole text.
        return varied._replace(lessons=np.concatenate([found.lessons, lessons[paid]])) if paid.mean() > 0.5 else found

    def _beside_random(self, mix: Mix, asked: np.ndarray, said: np.ndarray, stage: str) -> tuple[np.ndarray, ...]:
        """Whether the reply earns more than a random one under each query, and what that one earns."""
        both = np.column_stack(np.broadcast_arrays(said, self._rng.choice(self._replies, len(asked))))
        own, random = self._paid(mix, asked[:, None], both, stage).T
        return own > random, random

    def _paid(self, mix: Mix, asked: np.ndarray, said: np.ndarray, stage: str = "") -> np.ndarray:
        """The reward of pairs' responses under examples' queries. The two arrays broadcast."""
        batch, (asked, said), scores = self._batch, np.broadcast_arrays(asked, said), []
        chunks = np.array_split(np.column_stack([asked.ravel(), said.ravel()]), asked.size // _CHUNK + 1)
        for chunk in (self._progress if stage else SILENT).track(stage, chunks, len(chunks)):
            noise = self._noise.take(chunk[:, 0], mode="wrap")
            batch.reset(chunk[:, 0], batch.examples.random_pairs(chunk[:, 0], noise))
            batch.mask(torch.ones_like(batch.keep))
            say(batch, chunk[:, 1])
            scores.append(mix(batch.episodes()))
        return torch.cat(scores).numpy().reshape(asked.shape)


def usual_of(scores: np.ndarray) -> np.ndarray:
    """The median of each row's scored replies."""
    return np.ma.median(np.ma.masked_invalid(scores), 1).filled(np.nan)


def say(batch: CascadeBatch, pairs: np.ndarray) -> None:
    """Play the response phase with those pairs' responses."""
    corpus = batch.examples.corpus
    ids = torch.from_numpy(corpus.response_ids(pairs)).to(batch.device)
    if batch.subwords:
        ids = batch.subwords.encode([*map(corpus.response, pairs.tolist())], batch.device)
    play_responses(batch, pad(ids, (0, batch.response_length - ids.shape[1])))
