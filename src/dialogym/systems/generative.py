"""The base of the systems that are one network, trained by maximum likelihood and decoded by beam search."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from dialogym.agents.pretraining import generator_sizes
from dialogym.models.decoding import search
from dialogym.models.network import Responder, State
from dialogym.systems.system import System, SystemReply
from dialogym.systems.workshop import Batch, Workshop


class GenerativeSystem(System):
    """A subclass names its `network_type`, a `Responder`, and says how that network `start`s from a batch."""

    name: ClassVar[str]
    network_type: ClassVar[Any]
    retrieves: ClassVar[bool] = False

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self.sizes = generator_sizes(workshop.corpus, workshop.settings)
        self.updates = self.budget()["steps"]
        self.pairs = self.updates * workshop.batch_size(self.budget().get("tuning", False))
        self.network: Any = workshop.network(self.name, self.network_type, self._train)

    def budget(self) -> dict[str, Any]:
        """Keywords of `Workshop.fit`."""
        return {"steps": self.workshop.settings.generator_steps}

    def build(self) -> Responder:
        """The untrained network. This one suits a `Generator` that takes the cascade's sizes."""
        return self.network_type(**self.sizes).initialize(self.workshop.vectors)

    def start(self, batch: Batch) -> State:
        raise NotImplementedError

    def targets(self, batch: Batch) -> Tensor:
        """The responses as ids."""
        return self.workshop.ids(batch.responses)

    def max_length(self) -> int:
        return self.workshop.corpus.max_length

    def texts(self, batch: Batch, ids: list[list[int]]) -> list[str]:
        return [*map(self.workshop.corpus.vocabulary.decode, ids)]

    def loss(self, batch: Batch) -> Tensor:
        return -self.network.likelihood(self.start(batch), self.targets(batch)).sum()

    def _train(self) -> Responder:
        self.network = self.build().to(self.workshop.device)
        stage = f"Train {self.name}"
        return self.workshop.fit(self.network, self.loss, stage, retrieval=self.retrieves, **self.budget())

    def _batch(self, queries: Sequence[str]) -> Batch:
        return self.workshop.retrieve(queries) if self.retrieves else Batch(queries)

    def shown(self, batch: Batch, responses: Sequence[str]) -> dict[str, Sequence[str]]:
        """The texts that lie behind the responses."""
        if not self.retrieves:
            return {}
        return {"retrieved_query": batch.retrieved_queries, "retrieved_response": batch.retrieved_responses}

    def respond(self, queries: Sequence[str]) -> Sequence[SystemReply]:
        batch, settings = self._batch(queries), self.workshop.settings
        state = self.start(batch)
        found = search(self.network, state, len(queries), settings.beam, self.max_length(), settings.beam_repeats)
        responses = self.texts(batch, found.responses[:, 0].tolist())
        columns = self.shown(batch, responses) | {"response": responses}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def log_likelihood(self, queries: Sequence[str], responses: Sequence[str]) -> Sequence[float]:
        batch = self._batch(queries)
        return self.network.likelihood(self.start(batch), self.targets(batch._replace(responses=responses))).tolist()
