"""What the systems that read a knowledge graph share: their candidate facts, and the mixture of their word sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD, UNK, tokenize
from dialogym.errors import DialogymError
from dialogym.models.devices import uniform
from dialogym.models.network import BANNED, Responder
from dialogym.models.tokens import actions_of, pad, trim
from dialogym.systems.knowledge import WHERE_TO_GET, Fact, TransE
from dialogym.systems.pointers import KEPT_QUERIES, PointingGenerator, PointingState, PointingSystem, mixture
from dialogym.systems.settings import CompareSettings
from dialogym.systems.workshop import Batch, Workshop

COMMON, ENTITY, COPIED = range(3)
"""The sources of a word."""
_HIDDEN_SHARE = 0.1
_COUNTED_PAIRS = 5000


class Facts(NamedTuple):
    """F candidate facts for each query, seen from the end that it has. Each tensor starts [B, F]."""

    words: Tensor
    """The id that writes the other end; `PAD` where there is no fact."""
    places: Tensor
    """Of the query's token that was linked."""
    types: Tensor
    """The relation's id, with one for each direction."""
    vectors: Tensor
    """[B, F, 3, size]: TransE's, of the linked end, the relation and the other end."""

    def links(self, query: Tensor) -> Tensor:
        """[B, L, F]: whether each fact is linked to each token of the query."""
        places = torch.arange(query.shape[1], device=query.device)
        return (self.places[:, None] == places[:, None]) & (self.words != PAD)[:, None]


@dataclass(frozen=True)
class FactState(PointingState):
    fact_words: Tensor
    own: tuple[Tensor, ...]
    """What else a subclass keeps."""


class Sources(NamedTuple):
    """For each of [B, T] steps."""

    gate: Tensor
    """Logits over the sources: two, or three where it copies."""
    common: Tensor
    """The features that the common words are predicted from."""
    facts: Tensor
    """Probabilities [B, T, F]."""
    copies: Tensor | None = None
    """Probabilities [B, T, L] over the query."""


class FactGenerator(PointingGenerator):
    """A subclass gives `start_from` and `sources`."""

    def __init__(self, more_inputs: int, types: int, entity_size: int, **sizes: Any) -> None:
        super().__init__(more_inputs, **sizes)
        self.sizes |= {"types": types, "entity_size": entity_size}

    def start_from(self, query: Tensor, facts: Facts) -> FactState:
        raise NotImplementedError

    def sources(self, state: FactState, inputs: Tensor) -> tuple[Sources, FactState]:
        """Feed tokens [B, T] to the decoder."""
        raise NotImplementedError

    def read(self, state: Any, inputs: Tensor) -> tuple[Tensor, FactState]:
        sources, after = self.sources(state, inputs)
        gate = self._gate(state, sources).exp()
        common = self.output(sources.common).float().softmax(-1) * gate[..., COMMON, None]
        pointed, ids = sources.facts * gate[..., ENTITY, None], state.fact_words
        if sources.copies is not None:
            pointed = torch.cat([pointed, sources.copies * gate[..., COPIED, None]], -1)
            ids = torch.cat([ids, state.query_words], -1)
        return mixture(common, pointed, ids), after

    def loss(self, query: Tensor, facts: Facts, response: Tensor) -> Tensor:
        """Summed over the batch."""
        return self._decoding_loss(self.start_from(query, facts), response)

    def used_facts(self, state: FactState, response: Tensor) -> Tensor:
        """For each token [B, T], the fact that it came from; −1 unless facts gave most of its probability."""
        actions, gate, chances, by_fact = self._shares(state, response)
        is_from_fact = (2 * (gate.exp() * chances)[..., ENTITY] > (gate.exp() * chances).sum(-1)) & (actions > END)
        return by_fact.argmax(-1).masked_fill(~is_from_fact, -1)

    def _decoding_loss(self, state: FactState, response: Tensor) -> Tensor:
        """The response's negative log-likelihood, and that of each word's source.

        The right source is a fact if one has the word; else the query, if only it can write the word.
        """
        actions, gate, chances, _ = self._shares(state, response)
        is_entity = (actions[..., None] == state.fact_words[:, None]).any(-1)
        right = torch.where(is_entity, ENTITY, torch.where(actions >= self.sizes["words"], gate.shape[-1] - 1, COMMON))
        likelihood = (gate.exp() * chances).sum(-1).clamp(min=1e-30).log()
        return -((likelihood + gate.gather(-1, right[..., None])[..., 0]) * (actions != PAD)).sum()

    def _shares(self, state: FactState, response: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The actions [B, T]; the gate's log-probabilities; and each action's probability by each source and fact."""
        actions = trim(actions_of(response))
        sources, _ = self.sources(state, nn.functional.pad(actions[:, :-1], (1, 0), value=END))
        logits = self.output(sources.common).float().flatten(0, 1)
        common = nn.functional.cross_entropy(logits, self._known(actions).flatten(), reduction="none").neg().exp()
        by_fact = sources.facts * (actions[..., None] == state.fact_words[:, None])
        chances = [common.view_as(actions) * (actions < self.sizes["words"]), by_fact.sum(-1)]
        if sources.copies is not None:
            chances.append((sources.copies * (actions[..., None] == state.query_words[:, None])).sum(-1))
        return actions, self._gate(state, sources), torch.stack(chances, -1), by_fact

    def _gate(self, state: FactState, sources: Sources) -> Tensor:
        """A source with nothing to point at gets no share."""
        is_empty = [(words == PAD).all(-1) for words in (state.fact_words, state.query_words)]
        closed = torch.stack([torch.zeros_like(is_empty[0]), *is_empty], -1)[:, None, : sources.gate.shape[-1]]
        return sources.gate.float().masked_fill(closed, BANNED).log_softmax(-1)

    def _query_vectors(self, query: Tensor) -> Tensor:
        """In training, some words are hidden. A model that has met no unknown word cannot ask the graph about one."""
        if self.training:
            query = query.masked_fill((query != PAD) & (uniform(query) < _HIDDEN_SHARE), UNK)
        return self._words(query)

    def _encode(self, query: Tensor, inputs: Tensor) -> list[Tensor]:
        """The query's memory slots, their mask and its summary."""
        states, summary = self.query_encoder(inputs, (query != PAD).sum(-1))
        return [states, query != PAD, summary]

    def _state(
        self, memory: list[Tensor], query: Tensor, facts: Facts, own: tuple[Tensor, ...], fused: Tensor | None = None
    ) -> FactState:
        """`fused` joins the query's summary in starting the decoder."""
        second = [memory[0][:, :0], memory[1][:, :0], torch.zeros_like(memory[2]) if fused is None else fused]
        return FactState(**vars(self._first_state(memory, second)), query_words=query, fact_words=facts.words, own=own)


class FactSystem(PointingSystem):
    uses_transe: ClassVar[bool] = True
    copies: ClassVar[bool] = False

    def __init__(self, workshop: Workshop) -> None:
        settings, self.graph, stop_words = workshop.settings, workshop.graph, workshop.corpus.stop_words
        self.facts = lru_cache(KEPT_QUERIES)(lambda q: self.graph.link(workshop.words(q), settings.facts, stop_words))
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

    def build(self) -> Responder:
        found = self.findings()
        if not found["knowledge"]["train"]["with_fact"]:
            raise DialogymError("No training query has a word of the knowledge graph. Is it in the corpus's language?")
        self.workshop.progress.note(found["notes"][0])
        self.sizes |= {"types": 2 * len(self.graph.relations), "entity_size": self.workshop.settings.entity_size}
        return super().build()

    def offered(self, query: str) -> Sequence[str]:
        entities = [self.graph.entities[fact.target] for fact in self.facts(query)]
        return [*entities, *super().offered(query)] if self.copies else entities

    def start(self, batch: Batch) -> FactState:
        return self.network.start_from(self.query_ids(batch), self._candidates(batch))

    def loss(self, batch: Batch) -> Tensor:
        return self.network.loss(self.query_ids(batch), self._candidates(batch), self.targets(batch))

    def _candidates(self, batch: Batch) -> Facts:
        linked, device = [*map(self.facts, batch.queries)], self.workshop.device
        rows = zip(map(self.vocabulary_of, batch.queries), linked, strict=True)
        words = pad([[own.id(self.graph.entities[fact.target]) for fact in facts] for own, facts in rows], device)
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
        words, said = [], []
        for facts, places in zip(map(self.facts, batch.queries), used, strict=True):
            words.append(", ".join(dict.fromkeys(self.graph.entities[fact.source] for fact in facts)))
            said.append("; ".join(self.graph.describe(facts[place]) for place in dict.fromkeys(places) if place >= 0))
        return {"linked_words": words, "facts": said}

    def findings(self) -> Mapping[str, Any]:
        train, test = self._coverage("train"), self._coverage("test")
        note = (
            f"Of the graph's {len(self.graph.triples):,} triples, {test['with_fact']:.0%} of the test pairs link to "
            f"some. {train['with_useful_fact']:.1%} of the training pairs and {test['with_useful_fact']:.1%} of the "
            "test pairs have a useful fact: one whose other end is in the response and not in the query."
        )
        return {"knowledge": {"train": train, "test": test}, "notes": [note]}

    def _coverage(self, split: str) -> dict[str, float]:
        corpus, counts = self.workshop.corpus, []
        for pair in np.random.default_rng(0).permutation(corpus.split(split))[:_COUNTED_PAIRS].tolist():
            facts, texts = self.facts(corpus.query(pair)), [tokenize(corpus.text(pair + side)) for side in (0, 1)]
            counts.append([len(facts), bool(facts), any(self.graph.is_useful(fact, *texts) for fact in facts)])
        return dict(zip(("facts_a_query", "with_fact", "with_useful_fact"), np.mean(counts, 0).tolist(), strict=True))
