"""A run's two agents, and the cascade as a system that answers: retrieve, mask, rewrite."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym.agents.baselines import Baseline
from dialogym.corpus.corpus import NOTHING
from dialogym.corpus.text import tokenize
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_masker, play_search
from dialogym.models.cascade import Masker
from dialogym.models.decoding import search
from dialogym.models.language import TextResponder
from dialogym.models.meaning import Retriever
from dialogym.models.network import State
from dialogym.models.tokens import encode, pad
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, Term
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.resources import AnyGenerator, Resources, load_generator, subwords_of

Agents = tuple[Masker, AnyGenerator]
_DRAFT = ("retrieved_query", "retrieved_response", "skeleton")


@dataclass(frozen=True)
class Run:
    """A run whose folder has the corpus and every pretrained model."""

    resources: Resources
    terms: list[Term]
    baseline: Baseline | None
    """Set where the user passed a callable, and not a name."""
    progress: Progress
    algorithm: Any = None
    """Likewise."""


class Cascade:
    """With the given `agents`, or else a run's trained ones, or else those that its training starts from.

    Of a long query, the last `max_length` tokens are read; by a language model, the last half of its context.
    """

    def __init__(self, resources: Resources, retriever: Retriever | None = None, agents: Agents | None = None) -> None:
        self._corpus, self._settings, self._device = resources.corpus, resources.settings, resources.device
        if not agents and resources.folder.has("trained"):
            agents = load_trained(resources.folder.part("trained"), self._device)
        self.masker, self.generator = agents or starting_agents(resources)
        self._subwords = subwords_of(self.generator)
        no_examples = Examples(self._corpus, np.zeros((0, 2), dtype=np.int64), self._corpus.split("test"))
        self._batch = CascadeBatch(no_examples, Mix("length", resources), self._device, self._subwords)
        self._retriever = retriever or resources.retriever

    def answers(self, queries: Sequence[str]) -> list[dict[str, str]]:
        """Each reply, and the texts behind it."""
        self._mask(queries, [self.retrieve(query)[0] for query in queries])
        play_search(self._batch, self.generator, self._settings.beam, self._settings.beam_repeats)
        return self._texts(*_DRAFT, "response")

    def retrieve(self, query: str, count: int = 1) -> list[int]:
        """The best candidates, and past those the next most similar queries."""
        words = tokenize(query)[-self._corpus.max_length :]
        found = self._retriever.ranked(words)
        found += self._retriever.similar(words, count) if len(found) < count else []
        return list(dict.fromkeys(found))[:count] or [NOTHING]

    def drafts(self, queries: Sequence[str], pairs: Sequence[int]) -> list[dict[str, str]]:
        """Each query's retrieved pair, and the masker's likeliest skeleton of it."""
        self._mask(queries, pairs)
        return self._texts(*_DRAFT)

    def _mask(self, queries: Sequence[str], pairs: Sequence[int]) -> None:
        self._batch.ask(queries, pairs)
        play_masker(self._batch, self.masker, None)

    def _texts(self, *fields: str) -> list[dict[str, str]]:
        return [{field: texts[field] for field in fields} for texts in self._batch.episodes().describe()]

    @torch.no_grad()
    def write(self, queries: Sequence[str], skeletons: Sequence[str]) -> tuple[list[str], list[float]]:
        """Responses to any skeletons, such as several joined, and the mean log-probability a token of each."""
        settings, state = self._settings, self._start(queries, skeletons)
        tokens, most = self._subwords or self._corpus.vocabulary, (self._subwords or self._corpus).max_length
        found = search(self.generator, state, len(queries), settings.beam, most, settings.beam_repeats)
        return [*map(tokens.decode, found.responses[:, 0].tolist())], found.scores[:, 0].tolist()

    @torch.no_grad()
    def log_likelihood(self, queries: Sequence[str], skeletons: Sequence[str], responses: Sequence[str]) -> list[float]:
        ids = self._subwords.encode(responses, self._device) if self._subwords else self._ids(responses)
        return self.generator.likelihood(self._start(queries, skeletons), ids).tolist()

    def _start(self, queries: Sequence[str], skeletons: Sequence[str]) -> State:
        if isinstance(self.generator, TextResponder):
            return self.generator.start_from(queries, skeletons)
        ids = pad([self._corpus.vocabulary.ids(skeleton.split()) for skeleton in skeletons], self._device)
        return self.generator.start(self._ids(queries), ids)

    def _ids(self, texts: Sequence[str]) -> Tensor:
        return encode(self._corpus.vocabulary, texts, self._corpus.max_length, self._device)


def save_trained(run: RunFolder, masker: Masker, generator: AnyGenerator) -> None:
    def save(folder: Path) -> None:
        for name, network in (("masker", masker), ("generator", generator)):
            (folder / name).mkdir()
            network.save(folder / name)

    run.store("trained", save)


def load_trained(folder: Path, device: torch.device | str = "cpu") -> Agents:
    return Masker.load(folder / "masker").to(device), load_generator(folder / "generator").to(device)


def starting_agents(resources: Resources) -> Agents:
    """As a run's training finds them: pretrained, or as the run that it continues left them."""
    if resources.settings.continue_from:
        return load_trained(resources.folder.part(START), resources.device)
    return resources.masker, resources.generator
