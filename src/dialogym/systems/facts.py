"""GenDS, CCM and ConKADI, RGRW's rivals that read a knowledge graph, and their mixture of word sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from dialogym.corpus.text import END, PAD, UNK, tokenize
from dialogym.errors import DialogymError
from dialogym.models.devices import uniform
from dialogym.models.network import BANNED, BiEncoder, Responder, masked_softmax
from dialogym.models.tokens import actions_of, lengths, pad, trim
from dialogym.systems.knowledge import WHERE_TO_GET, Fact, TransE
from dialogym.systems.pointers import KEPT_QUERIES, PointingGenerator, PointingState, PointingSystem, matches, mixture
from dialogym.systems.settings import CompareSettings
from dialogym.systems.workshop import Batch, Workshop

COMMON, ENTITY, COPIED = range(3)
"""The sources of a word."""
_HIDDEN_SHARE, _TINY = 0.1, 1e-9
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


class GenDsNetwork(FactGenerator):
    """GenDS (Zhu et al., 2017): a gate between common words and the dynamic knowledge enquirer.

    It knows an entity by its type, and has no vectors of the graph. A fact's type is its relation.
    The type's vector is added to the linked word's, where the paper replaces it.
    """

    kind = "gends"

    def __init__(self, types: int, entity_size: int, **sizes: Any) -> None:
        super().__init__(0, types, entity_size, **sizes)
        words, memory, hidden = sizes["embedding_size"], self.memory_size, self.decoder.hidden_size
        self.types = nn.Embedding(types, words)
        self.types.weight.data *= 0.2
        self.asked, self.offered = nn.Linear(memory, memory), nn.Linear(memory + 2 * words, memory)
        self.matching = nn.Linear(memory, 1)
        self.entity_update = nn.Linear(hidden, 2)  # for an entity that is yet to be written, and for one that was
        self.type_update = nn.Linear(hidden, types)
        self.knowledge_gate = nn.Linear(hidden + memory, 2)

    def start_from(self, query: Tensor, facts: Facts) -> FactState:
        types, real = self.types(facts.types), facts.words != PAD
        linked = facts.links(query).float()
        own_types = linked @ types / linked.sum(-1, keepdim=True).clamp(min=1)
        memory = self._encode(query, self._query_vectors(query) + own_types)
        offered = self.offered(torch.cat([linked.mT @ memory[0], types, self._words(facts.words)], -1))
        matching = logsigmoid(self.matching(torch.tanh(self.asked(memory[2])[:, None] + offered))[..., 0])
        return self._state(memory, query, facts, (matching, facts.types, torch.zeros_like(real)))

    def _decoder_inputs(self, state: Any, tokens: Tensor) -> Tensor:
        return self._words(tokens)

    def sources(self, state: FactState, inputs: Tensor) -> tuple[Sources, FactState]:
        """A fact's chance goes with the product of its matching, entity update and type update scores."""
        matching, types, written = state.own
        decoded, after = self._decode(state, inputs)
        written = written[:, None] | ((inputs[..., None] == state.fact_words[:, None]).cumsum(1) > 0)
        entity_update = logsigmoid(self.entity_update(decoded)).gather(-1, written.long())
        type_update = logsigmoid(self.type_update(decoded)).gather(-1, types[:, None].expand_as(written))
        facts = masked_softmax(matching[:, None] + entity_update + type_update, (state.fact_words != PAD)[:, None])
        common = self._attended(state, decoded)
        sources = Sources(self.knowledge_gate(torch.cat([decoded, common], -1)), common, facts)
        return sources, replace(after, own=(matching, types, written[:, -1]))


class Gends(FactSystem):
    name, network_type, uses_transe = "gends", GenDsNetwork, False


class CcmNetwork(FactGenerator):
    """CCM (Zhou et al., 2018): static graph attention in the encoder, and dynamic graph attention in the decoder.

    Each word of the query has a graph. Unlike the paper's, that has only the candidate facts that are linked to it,
    and the decoder's input has the triple that its last word came from, in place of its last step's attention.
    """

    kind = "ccm"

    def __init__(self, types: int, entity_size: int, **sizes: Any) -> None:
        super().__init__(3 * entity_size, types, entity_size, **sizes)
        size, memory, hidden = entity_size, self.memory_size, self.decoder.hidden_size
        inputs = sizes["embedding_size"] + 2 * size
        self.query_encoder = BiEncoder(inputs, sizes["encoder_size"], sizes["layers"], dropout=sizes["dropout"])
        self.entity, self.relation = nn.Linear(size, size), nn.Linear(size, size)  # from TransE's space to the text's
        for layer in (self.entity, self.relation):
            layer.weight.data *= size**0.5  # TransE's vectors have unit length
        self.static_ends, self.static_relation = nn.Linear(2 * size, size), nn.Linear(size, size, bias=False)
        self.graph_state, self.graph_key = nn.Linear(hidden, size), nn.Linear(2 * size, size, bias=False)
        self.graph_score = nn.Linear(size, 1, bias=False)
        self.triple_key = nn.Linear(hidden, 3 * size, bias=False)
        self.knowledge = nn.Linear(5 * size, memory, bias=False)
        self.entity_gate = nn.Linear(hidden + memory + 5 * size, 2)

    def start_from(self, query: Tensor, facts: Facts) -> FactState:
        head, relation, tail = facts.vectors.unbind(2)
        head, relation, tail = map(torch.tanh, (self.entity(head), self.relation(relation), self.entity(tail)))
        members, ends = facts.links(query), torch.cat([head, tail], -1)
        scores = (self.static_relation(relation) * torch.tanh(self.static_ends(ends))).sum(-1)
        graphs = masked_softmax(scores[:, None].expand_as(members), members) @ ends
        memory = self._encode(query, torch.cat([self._query_vectors(query), graphs], -1))
        return self._state(memory, query, facts, (graphs, torch.cat([head, relation, tail], -1), members))

    def _decoder_inputs(self, state: Any, tokens: Tensor) -> Tensor:
        return torch.cat([self._words(tokens), matches(tokens, state.fact_words) @ state.own[1]], -1)

    def sources(self, state: FactState, inputs: Tensor) -> tuple[Sources, FactState]:
        """It attends to the graphs, and then to the triples within each. A fact's chance is the product."""
        graphs, triples, members = state.own
        decoded, after = self._decode(state, inputs)
        keys = torch.tanh(self.graph_state(decoded)[:, :, None] + self.graph_key(graphs)[:, None])
        of_graphs = masked_softmax(self.graph_score(keys)[..., 0], members.any(-1)[:, None])
        facts = of_graphs.float() @ members.float() * softmax_within(self.triple_key(decoded) @ triples.mT, members)
        knowledge, attended = torch.cat([of_graphs @ graphs, facts @ triples], -1), self._attended(state, decoded)
        gate = self.entity_gate(torch.cat([decoded, attended, knowledge], -1))
        return Sources(gate, attended + self.knowledge(self.dropout(knowledge)), facts), after


def softmax_within(scores: Tensor, members: Tensor) -> Tensor:
    """A softmax of scores [B, T, F] within each graph of `members` [B, G, F]; 0 for a fact that is in none."""
    owners = torch.where(members.any(1), members.long().argmax(1), members.shape[1])[:, None].expand_as(scores)
    scores, empty = scores.float(), scores.new_zeros(*scores.shape[:2], members.shape[1] + 1).float()
    peaks = empty.scatter_reduce(-1, owners, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks.gather(-1, owners)).exp()
    return weights / empty.scatter_add(-1, owners, weights).gather(-1, owners) * members.any(1)[:, None]


class Ccm(FactSystem):
    name, network_type = "ccm", CcmNetwork


class ConKadiNetwork(FactGenerator):
    """ConKADI (Wu et al., 2020): a selector of felicitous facts, their fusion with the context, and three word sources.

    Only `loss` is given the response. `start_from`, and so every reply and perplexity, uses the prior.
    """

    kind = "conkadi"

    def __init__(self, types: int, entity_size: int, **sizes: Any) -> None:
        memory = 2 * sizes["encoder_size"]
        super().__init__(2 * memory, types, entity_size, **sizes)
        hidden = self.decoder.hidden_size
        self.response_encoder = BiEncoder(sizes["embedding_size"], sizes["encoder_size"])
        self.fact = nn.Linear(3 * entity_size, memory)
        self.fact.weight.data *= entity_size**0.5  # TransE's vectors have unit length
        self.fact_keys = nn.Linear(memory, 2 * memory)  # for the selector, and for the decoder
        self.prior, self.posterior = nn.Linear(memory, memory), nn.Linear(2 * memory, memory)
        self.bags = nn.ModuleList(nn.Linear(size, memory) for size in (memory, hidden))
        self.copy_keys, self.pointers = nn.Linear(memory, memory), nn.Linear(hidden, 2 * memory)
        self.selector_share, self.mode = nn.Linear(hidden + memory, 1), nn.Linear(hidden + memory, 3)

    def start_from(self, query: Tensor, facts: Facts) -> FactState:
        return self._select(query, facts, None)[0]

    def loss(self, query: Tensor, facts: Facts, response: Tensor) -> Tensor:
        """Adds KL(posterior ‖ prior), the posterior's error at which facts the response uses, and two bags of words."""
        state, prior, posterior = self._select(query, facts, response)
        real, vectors = facts.words != PAD, state.own[0]
        divergence = posterior * ((posterior + _TINY).log() - (prior + _TINY).log())
        is_used = (facts.words[..., None] == response[:, None]).any(-1) & real
        cues = -(torch.where(is_used, posterior, 1 - posterior).clamp(min=_TINY).log() * real).sum(-1)
        summaries = (posterior[:, None] @ vectors)[:, 0], state.hidden[:, -1]
        features = torch.stack([bag(part) for bag, part in zip(self.bags, summaries, strict=True)])
        words = self.output(features).float().log_softmax(-1).sum(0)
        bags = -(words.gather(1, self._known(response)) * (response != PAD)).sum(-1) / lengths(response).clamp(min=1)
        return self._decoding_loss(state, response) + divergence.sum() + (cues * is_used.any(-1)).sum() + bags.sum()

    def _select(self, query: Tensor, facts: Facts, response: Tensor | None) -> tuple[FactState, Tensor, Tensor]:
        """The first state, the prior over the facts, and the distribution that the state was made by."""
        memory = self._encode(query, self._query_vectors(query))
        vectors = torch.tanh(self.fact(facts.vectors.flatten(2)))
        selector_keys, decoder_keys = torch.tanh(self.fact_keys(vectors)).chunk(2, -1)

        def choose(context: Tensor) -> Tensor:
            return masked_softmax((selector_keys @ torch.tanh(context)[..., None])[..., 0].float(), facts.words != PAD)

        chosen = prior = choose(self.prior(memory[2]))
        if response is not None:
            _, answer = self.response_encoder(self._words(response), lengths(response))
            chosen = choose(self.posterior(torch.cat([memory[2], answer], -1)))
        own = vectors, decoder_keys, chosen, torch.tanh(self.copy_keys(memory[0]))
        return self._state(memory, query, facts, own, (chosen[:, None] @ vectors)[:, 0]), prior, chosen

    def _decoder_inputs(self, state: Any, tokens: Tensor) -> Tensor:
        copied = matches(tokens, state.query_words) @ state.query
        return torch.cat([self._words(tokens), matches(tokens, state.fact_words) @ state.own[0], copied], -1)

    def sources(self, state: FactState, inputs: Tensor) -> tuple[Sources, FactState]:
        """A fact's chance is a learned blend of the selector's, which is fixed, and this step's own attention."""
        _, keys, chosen, copy_keys = state.own
        decoded, after = self._decode(state, inputs)
        common, (at_facts, at_query) = self._attended(state, decoded), torch.tanh(self.pointers(decoded)).chunk(2, -1)
        joined = torch.cat([decoded, common], -1)
        dynamic = masked_softmax(at_facts @ keys.mT, (state.fact_words != PAD)[:, None])
        share = self.selector_share(joined).sigmoid()
        copies = masked_softmax(at_query @ copy_keys.mT, state.query_mask[:, None])
        return Sources(self.mode(joined), common, share * chosen[:, None] + (1 - share) * dynamic, copies), after


class Conkadi(FactSystem):
    name, network_type, copies = "conkadi", ConKadiNetwork, True
