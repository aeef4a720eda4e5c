"""TransE (Bordes et al., 2013): vectors in which a triple's head plus its relation lies near its tail."""

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.models.fitting import Batches, fit
from dialogym.models.store import Network
from dialogym.progress import Progress
from dialogym.systems.knowledge import Graph

_MARGIN, _BATCH, _RATE = 0.5, 4096, 0.05


class TransE(Network):
    kind = "transe"

    def __init__(self, entities: int, relations: int, size: int) -> None:
        super().__init__()
        self.sizes = {"entities": entities, "relations": relations, "size": size}
        self.entities, self.relations = nn.Embedding(entities, size), nn.Embedding(relations, size)
        self.entities.weight.data *= 0.1
        self.relations.weight.data /= size**0.5

    def entity(self, ids: Tensor) -> Tensor:
        """Of unit length."""
        return nn.functional.normalize(self.entities(ids), dim=-1)

    def loss(self, triples: Tensor, others: Tensor, replaces_head: Tensor) -> Tensor:
        """The margin loss of triples [B, 3], against each with its head or its tail replaced by one of `others`."""
        head, tail, other = self.entity(torch.stack([triples[:, 0], triples[:, 2], others]))
        relation = self.relations(triples[:, 1])
        false = torch.where(replaces_head[:, None], other - tail, head - other) + relation
        return (_MARGIN + (head + relation - tail).norm(dim=-1) - false.norm(dim=-1)).relu().mean()

    @classmethod
    def fit(cls, graph: Graph, size: int, steps: int, device: torch.device, progress: Progress) -> "TransE":
        network, rng = cls(len(graph.entities), len(graph.relations), size).to(device), np.random.default_rng(0)
        draws, triples = Batches(np.zeros(len(graph.triples)), _BATCH, rng), torch.from_numpy(graph.triples).long()

        def loss() -> Tensor:
            drawn = triples[next(draws)].to(device)
            others = torch.randint(len(graph.entities), (len(drawn),), device=device)
            return network.loss(drawn, others, torch.rand(len(drawn), device=device) < 0.5)

        fit(network, loss, draws, stage="Train TransE", steps=steps, rate=_RATE, clip_norm=5, progress=progress)
        return network
