"""What the systems of one comparison share: the corpus, retrieval, stored networks and the training loop."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from dialogym.agents.pretraining import Pretraining, ensure, ensure_matcher, ensure_retrieval, fit_vectors
from dialogym.corpus.text import tokenize
from dialogym.models.devices import autocast, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.meaning import Retriever
from dialogym.models.network import Network
from dialogym.models.tokens import encode
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.runs.folder import file_stem
from dialogym.runs.resources import Resources
from dialogym.systems.knowledge import Graph
from dialogym.systems.records import ComparisonFolder
from dialogym.systems.settings import CompareSettings

N = TypeVar("N", bound=Network)
_HELD_OUT = 256


class Batch(NamedTuple):
    """Each field has an entry for each query. `responses` is empty where they are to be written."""

    queries: Sequence[str]
    responses: Sequence[str] = ()
    retrieved_queries: Sequence[str] = ()
    retrieved_responses: Sequence[str] = ()
    is_quadruple: Sequence[bool] = ()


class Workshop:
    def __init__(self, folder: ComparisonFolder, settings: CompareSettings, progress: Progress) -> None:
        self.folder, self.settings, self.progress = folder, settings, progress
        self.resources = Resources(folder, settings, progress)
        self.corpus, self.device = self.resources.corpus, self.resources.device
        self._prefix = ""
        self.query_states: dict[str, Tensor] = {}
        """Those of RGRW's frozen encoder, once a system has needed them."""

    def apart(self, name: str) -> Self:
        """A user's system keeps its networks under its own name, whatever class it comes from."""
        own = copy.copy(self)
        own._prefix = f"{file_stem(name)}."
        return own

    def network(self, name: str, kind: type[N], train: Callable[[], N], shared: bool = False) -> N:
        """The stored network of this name, frozen. If there is none, `train` makes it, with torch seeded.

        A `shared` one is the same for every system.
        """

        def seeded() -> N:
            seed_stage(self.settings.seed, name)
            return train()

        # One network may ask for another as it is built, and must not depend on whether that was at hand.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            folder = ensure(self.folder, f"pretrained/{'' if shared else self._prefix}{name}", seeded)
            return kind.load(folder).to(self.device).requires_grad_(False)

    @cached_property
    def vectors(self) -> WordVectors:
        return self.network("vectors", WordVectors, lambda: fit_vectors(self.resources, self.progress), shared=True)

    @cached_property
    def pretraining(self) -> Pretraining:
        ensure_retrieval(self.resources, self.progress)
        return Pretraining(self.corpus, self.resources.word_neighbours, self.vectors, self.settings, self.progress)

    @cached_property
    def retriever(self) -> Retriever:
        if self.settings.search == "meaning":
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                ensure_matcher(self.resources, self.progress)
        return self.resources.retriever

    @cached_property
    def graph(self) -> Graph:
        return Graph.load(self.folder.part("knowledge"))

    def words(self, query: str) -> list[str]:
        """Of a long query, the last `max_length` tokens are read."""
        return tokenize(query)[-self.corpus.max_length :]

    def ids(self, texts: Sequence[str]) -> Tensor:
        return encode(self.corpus.vocabulary, texts, self.corpus.max_length, self.device)

    def retrieve(self, queries: Sequence[str]) -> Batch:
        """The queries, each with the training pair that the cascade would answer it from."""
        pairs = [self.retriever.retrieve(self.words(query)) for query in queries]
        return Batch(queries, (), [*map(self.corpus.query, pairs)], [*map(self.corpus.response, pairs)])

    def batch_size(self, tuning: bool = False) -> int:
        """The pairs in a step of `fit`."""
        wanted = self.settings.tuning_batch if tuning else self.settings.pretraining_batch
        return min(wanted, len(self.corpus.split("train")))

    def fit(
        self,
        network: N,
        loss: Callable[[Batch], Tensor],
        stage: str,
        *,
        steps: int,
        retrieval: bool = False,
        tuning: bool = False,
    ) -> N:
        """Train on batches of training pairs. `loss` is a sum over the batch, which is scaled here.

        With `retrieval`, the pairs come with retrieved ones of both kinds, as the cascade's generator gets them.
        With `tuning`, the batch and the rate are those of a pretrained language model.
        """
        settings, corpus = self.settings, self.corpus
        rng = np.random.default_rng(settings.seed)
        pairs = corpus.split("train")
        sizes = np.diff(corpus.tokens.offsets)[pairs + 1]
        held_out = np.random.default_rng(0).permutation(corpus.split("validation"))[:_HELD_OUT]
        check = self._batch(held_out)
        batches: Iterator[Batch]
        if retrieval:
            check = self.retrieve(check.queries)._replace(responses=check.responses)
            draws, drawn = self.pretraining.both_retrievals(rng, settings.pretraining_batch)
            batches = (self._batch(rows[:, 0], rows[:, 1].tolist(), flags.tolist()) for rows, flags in drawn)
        else:
            draws = Batches(sizes, self.batch_size(tuning), rng)
            batches = (self._batch(pairs[places]) for places in draws)

        tokens = float(sizes.mean()) + 1  # a fixed divisor: batches differ in length, and each token counts the same

        def scaled(batch: Batch) -> Tensor:
            return loss(batch) / (len(batch.queries) * tokens)

        fit(
            network,
            autocast(self.device, settings.precision)(lambda: scaled(next(batches))),
            draws,
            stage=stage,
            steps=steps,
            rate=settings.tuning_rate if tuning else settings.pretraining_rate,
            pretrained=network.pretrained_parameters(),
            clip_norm=settings.clip_norm,
            progress=self.progress,
            held_out_loss=lambda: scaled(check),
        )
        return network

    def _batch(self, pairs: np.ndarray, retrieved: Sequence[int] = (), is_quadruple: Sequence[bool] = ()) -> Batch:
        query, response = self.corpus.query, self.corpus.response
        texts = [[*map(text, side)] for side in (pairs.tolist(), retrieved) for text in (query, response)]
        return Batch(texts[0], texts[1], texts[2], texts[3], is_quadruple)
