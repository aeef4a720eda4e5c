"""GenDS, CCM and ConKADI: the three rivals of RGRW that read a knowledge graph."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from dialogym.corpus.text import PAD
from dialogym.models.network import BiEncoder, masked_softmax
from dialogym.models.tokens import lengths
from dialogym.systems.facts import FactGenerator, Facts, FactState, FactSystem, Sources
from dialogym.systems.pointers import matches

_TINY = 1e-9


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
