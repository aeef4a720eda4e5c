"""The base of the systems that read a knowledge graph."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.text import tokenize
from dialogym.errors import DialogymError
from dialogym.models.tokens import pad
from dialogym.systems.knowledge import WHERE_TO_GET, Fact
from dialogym.systems.rgrw_paper.fact_networks import FactGenerator, Facts, FactState
from dialogym.systems.rgrw_paper.pointer_systems import PointingSystem
from dialogym.systems.rgrw_paper.transe import TransE
from dialogym.systems.settings import CompareSettings
from dialogym.systems.workshop import Batch, Workshop

_COUNTED_PAIRS = 5000


class FactSystem(PointingSystem):
    network_type: ClassVar[type[FactGenerator]]
    uses_transe: ClassVar[bool] = True
    copies: ClassVar[bool] = False

    def __init__(self, workshop: Workshop) -> None:
        settings, self.graph = workshop.settings, workshop.graph
        self._linked: dict[str, list[Fact]] = {}
        self._transe: TransE | None = None
        if self.uses_transe:
            given = self.graph, settings.entity_size, settings.transe_steps, workshop.device, workshop.progress
            self._transe = workshop.network("transe", TransE, lambda: TransE.fit(*given), shared=True)
            self.helper_updates = settings.transe_steps
        super().__init__(workshop)

    @classmethod
    def check(cls, settings: CompareSettings) -> None:
        if not settings.knowledge:
            raise DialogymError(f"{cls.name} reads a knowledge graph: add --knowledge FILE. {WHERE_TO_GET}")

    def build(self) -> FactGenerator:
        found = self.findings()
        if not found["knowledge"]["train"]["with_fact"]:
            raise DialogymError("No training query has a word of the knowledge graph. Is it in the corpus's language?")
        self.workshop.progress.note(found["notes"][0])
        network = self.network_type(
            types=2 * len(self.graph.relations), entity_size=self.workshop.settings.entity_size, **self.sizes
        )
        return network.initialize(self.workshop.vectors)

    def facts(self, query: str) -> list[Fact]:
        """The candidates. Those of the latest queries are kept."""
        if query not in self._linked:
            shop = self.workshop
            if len(self._linked) >= 256:
                self._linked.clear()
            self._linked[query] = self.graph.link(shop.words(query), shop.settings.facts, shop.corpus.stop_words)
        return self._linked[query]

    def offered(self, query: str) -> Sequence[str]:
        entities = [self.graph.entities[fact.target] for fact in self.facts(query)]
        return [*entities, *super().offered(query)] if self.copies else entities

    def start(self, batch: Batch) -> FactState:
        return self.network.start_from(self.query_ids(batch), self._candidates(batch))

    def loss(self, batch: Batch) -> Tensor:
        return self.network.loss(self.query_ids(batch), self._candidates(batch), self.targets(batch))

    def _candidates(self, batch: Batch) -> Facts:
        linked, device = [*map(self.facts, batch.queries)], self.workshop.device
        rows = zip(self.lexicons(batch), linked, strict=True)
        words = pad(
            [[lexicon.id(self.graph.entities[fact.target]) for fact in facts] for lexicon, facts in rows], device
        )
        table = np.zeros((*words.shape, len(Fact._fields)), dtype=np.int64)
        for row, facts in zip(table, linked, strict=True):
            row[: len(facts)] = np.reshape(facts, (-1, table.shape[2]))
        places, source, relation, target, is_reversed = torch.from_numpy(table).to(device).unbind(-1)
        vectors = torch.zeros(*words.shape, 3, 0, device=device)
        if transe := self._transe:  # tail − relation lies near the head
            along = transe.relations(relation) * (1 - 2 * is_reversed[..., None])
            vectors = torch.stack([transe.entity(source), along, transe.entity(target)], 2)
        return Facts(words, places, 2 * relation + is_reversed, vectors)

    def shown(self, batch: Batch, responses: Sequence[str]) -> dict[str, Sequence[str]]:
        used = self.network.used_facts(self.start(batch), self.targets(batch._replace(responses=responses))).tolist()
        linked, graph = [*map(self.facts, batch.queries)], self.graph
        return {
            "linked_words": [
                ", ".join(dict.fromkeys(graph.entities[fact.source] for fact in facts)) for facts in linked
            ],
            "facts": [
                "; ".join(graph.describe(facts[place]) for place in dict.fromkeys(places) if place >= 0)
                for facts, places in zip(linked, used, strict=True)
            ],
        }

    def findings(self) -> Mapping[str, Any]:
        corpus, graph = self.workshop.corpus, self.graph
        shares = {}
        for split in ("train", "test"):
            counts = []
            for pair in np.random.default_rng(0).permutation(corpus.split(split))[:_COUNTED_PAIRS].tolist():
                facts, texts = self.facts(corpus.query(pair)), [tokenize(corpus.text(pair + side)) for side in (0, 1)]
                counts.append([len(facts), bool(facts), any(graph.is_useful(fact, *texts) for fact in facts)])
            shares[split] = dict(
                zip(("facts_a_query", "with_fact", "with_useful_fact"), np.mean(counts, 0).tolist(), strict=True)
            )
        note = (
            f"Of the graph's {len(graph.triples):,} triples, {shares['test']['with_fact']:.0%} of the test pairs link "
            f"to some. {shares['train']['with_useful_fact']:.1%} of the training pairs and "
            f"{shares['test']['with_useful_fact']:.1%} of the test pairs have a useful fact: one whose other end is in "
            "the response and not in the query."
        )
        return {"knowledge": shares, "notes": [note]}
