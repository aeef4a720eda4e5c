"""The systems of Skeleton-to-Response (Cai et al., 2019), and the networks that only they use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dialogym.agents.assessment import LiveCheck
from dialogym.agents.cascade import Cascade, Run
from dialogym.agents.cascade_training import reinforce
from dialogym.agents.pretraining import prepare
from dialogym.corpus.corpus import NOTHING
from dialogym.corpus.text import PAD, proxy_skeleton, skeleton_text
from dialogym.critics.base import Dialogues
from dialogym.models.cascade import DecoderState, Generator, Masker, skeleton_loss
from dialogym.models.decoding import search
from dialogym.models.network import mean_state
from dialogym.models.tokens import pad, trim
from dialogym.rewards.mix import parse_terms
from dialogym.runs.critics import critic_part
from dialogym.systems.generative import GenerativeSystem
from dialogym.systems.system import System, SystemReply
from dialogym.systems.workshop import Batch, Workshop


class Seq2Seq(GenerativeSystem):
    """Seq2Seq: the attention encoder-decoder, which is the cascade's generator without a skeleton."""

    name, network_type = "seq2seq", Generator

    def start(self, batch: Batch) -> DecoderState:
        skeletons = batch.retrieved_responses or [""] * len(batch.queries)
        return self.network.start(self.workshop.ids(batch.queries), self.workshop.ids(skeletons))


class Skp(Seq2Seq):
    """SKP: the cascade's generator, given the intact retrieved response as its skeleton."""

    name, retrieves = "skp", True


class Mmi(Seq2Seq):
    """MMI (Li et al., 2016): of Seq2Seq's best responses, the one from which the query is likeliest."""

    chunk = 4

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self._inverse, self.helper_updates = _inverse_model(workshop), workshop.settings.inverse_steps

    def respond(self, queries: Sequence[str]) -> Sequence[str]:
        shop, width = self.workshop, self.workshop.settings.candidates
        state, most = self.start(Batch(queries)), shop.corpus.max_length
        found = search(self.network, state, len(queries), width, most, shop.settings.beam_repeats, kept=width)
        chosen = (
            responses[_best_explaining(self._inverse, shop.ids([query]), responses[scores.isfinite()])]
            for query, responses, scores in zip(queries, *found, strict=True)
        )
        return [shop.corpus.vocabulary.decode(ids.tolist()) for ids in chosen]


def _inverse_model(workshop: Workshop) -> Generator:
    """p(query | response), tuned from Seq2Seq's weights."""
    return workshop.network(
        "inverse", Generator, lambda: workshop.pretraining.inverse(Seq2Seq(workshop).network), shared=True
    )


def _best_explaining(inverse: Generator, query: Tensor, responses: Tensor) -> int:
    """The place, among `responses` [N, L'], of the one from which the `query` [1, L] is likeliest."""
    no_skeleton = torch.zeros_like(responses[:, :1])
    return int(inverse.log_likelihood(responses, no_skeleton, query.expand(len(responses), -1)).argmax())


class Ir(System):
    """IR: the response to the most similar training query, by BM25."""

    def respond(self, queries: Sequence[str]) -> Sequence[SystemReply]:
        corpus = self.workshop.corpus
        return [
            {"retrieved_query": corpus.query(pair), "response": corpus.response(pair)}
            for pair in map(self._choose, queries)
        ]

    def _choose(self, query: str) -> int:
        """A query that shares no word with any other gets an empty response."""
        return next(iter(self.workshop.retriever.similar(self.workshop.words(query), 1)), NOTHING)


class IrRerank(Ir):
    """IR+rerank: of the responses to the most similar queries, the one that the inverse model prefers."""

    chunk = 8

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        self._inverse = _inverse_model(workshop)
        self.helper_updates = workshop.settings.generator_steps + workshop.settings.inverse_steps

    def _choose(self, query: str) -> int:
        shop = self.workshop
        pairs = shop.retriever.similar(shop.words(query), shop.settings.candidates) or [NOTHING]
        return pairs[_best_explaining(self._inverse, shop.ids([query]), shop.ids([*map(shop.corpus.response, pairs)]))]


class _Editor(Generator):
    """The masker takes the place of the skeleton's encoder, and shares the word vectors."""

    def __init__(self, cell: str, word_marks: bool, **sizes: Any) -> None:
        super().__init__(**sizes)
        self.sizes |= {"cell": cell, "word_marks": word_marks}
        del self.skeleton_encoder
        shape = sizes["words"], sizes["embedding_size"], sizes["encoder_size"]
        self.masker = Masker(*shape, cell, word_marks, self.dropout.p)
        self.masker.embedding = self.embedding

    def _retrieved_memory(self, states: Tensor, retrieved_response: Tensor) -> list[Tensor]:
        real = retrieved_response != PAD
        return [states + self.embedding(retrieved_response) if self.tied else states, real, mean_state(states, real)]


@dataclass(frozen=True)
class _EditState(DecoderState):
    edit_vector: Tensor


class EditGenerator(_Editor):
    """Wu et al. (2019): it attends to the retrieved response, and knows of the query only by the edit vector."""

    kind = "edit-generator"

    def __init__(self, cell: str, word_marks: bool = False, **sizes: Any) -> None:
        super().__init__(cell, word_marks, **sizes)
        del self.query_encoder
        old = self.decoder
        self.decoder = nn.LSTM(3 * old.input_size, old.hidden_size, old.num_layers, True, True, old.dropout)

    def start_from(self, query: Tensor, retrieved_query: Tensor, retrieved: Tensor) -> DecoderState:
        retrieved = trim(retrieved)
        states, edit_vector = self.masker.encode(query, retrieved_query, retrieved)
        slots, real, mean = self._retrieved_memory(states, retrieved)
        no_query = [torch.zeros_like(part) for part in (slots[:, :1], real[:, :1], mean)]
        return _EditState(**vars(self._first_state(no_query, [slots, real, mean])), edit_vector=edit_vector)

    def _decoder_inputs(self, state: Any, tokens: Tensor) -> Tensor:
        edit_vector = state.edit_vector[:, None].expand(-1, tokens.shape[1], -1)
        return torch.cat([super()._decoder_inputs(state, tokens), edit_vector], -1)


class JointGenerator(_Editor):
    """Cai et al.'s joint integration: the states that decide the masks are the skeleton memory."""

    kind = "joint-generator"

    def start_from(self, query: Tensor, retrieved_query: Tensor, retrieved: Tensor) -> tuple[DecoderState, Tensor]:
        """With the logits of Eq. 4, shaped like the `retrieved` response."""
        states, edit_vector = self.masker.encode(query, retrieved_query, retrieved)
        memories = self._remember(self.query_encoder, query), self._retrieved_memory(states, retrieved)
        return self._first_state(*memories), self.masker.keep_logits(states, edit_vector)


class Editvec(GenerativeSystem):
    """EditVec (Wu et al., 2019): rewrite the retrieved response, with the edit vector at every decoding step."""

    name, retrieves = "editvec", True
    network_type: ClassVar[type[_Editor]] = EditGenerator

    def build(self) -> Generator:
        return EditGenerator(self.workshop.settings.masker_cell, **self.sizes).initialize(self.workshop.vectors)

    def start(self, batch: Batch) -> DecoderState:
        return self.network.start_from(*self._inputs(batch))

    def _inputs(self, batch: Batch) -> list[Tensor]:
        return [*map(self.workshop.ids, (batch.queries, batch.retrieved_queries, batch.retrieved_responses))]


class Jnt(Editvec):
    """JNT: the masker and the generator as one network, trained on both tasks at once (Cai et al., Eq. 7–9)."""

    name, network_type = "jnt", JointGenerator

    def build(self) -> JointGenerator:
        settings = self.workshop.settings
        return JointGenerator(settings.masker_cell, settings.word_marks, **self.sizes).initialize(self.workshop.vectors)

    def start(self, batch: Batch) -> DecoderState:
        return self.network.start_from(*self._inputs(batch))[0]

    def loss(self, batch: Batch) -> Tensor:
        """Minus Eq. 9. As for the cascade's masker, only quadruples have proxy skeletons to learn."""
        shop, inputs = self.workshop, self._inputs(batch)
        state, logits = self.network.start_from(*inputs)
        loss = -self.network.likelihood(state, self.targets(batch)).sum()
        if not any(batch.is_quadruple):
            return loss
        texts = zip(map(shop.words, batch.responses), map(shop.words, batch.retrieved_responses), strict=True)
        labels = pad([proxy_skeleton(own, retrieved, shop.corpus.stop_words) for own, retrieved in texts], shop.device)
        real = (inputs[2] != PAD) & torch.tensor(batch.is_quadruple, device=shop.device)[:, None]
        return loss + shop.settings.joint_weight * skeleton_loss(logits, labels, real, shop.settings.keep_weight)

    def shown(self, batch: Batch, responses: Sequence[str]) -> dict[str, Sequence[str]]:
        keep = (self.network.masker(*self._inputs(batch)) > 0).tolist()
        words = map(self.workshop.words, batch.retrieved_responses)
        return super().shown(batch, responses) | {"skeleton": [*map(skeleton_text, words, keep)]}

    def maskers(self) -> Mapping[str, Masker]:
        return {"jnt": self.network.masker}


class _Cascading(System):
    """The cascade, pretrained and then trained by reinforcement learning, within the others' budget."""

    chunk, reads_earlier = 16, True

    def __init__(self, workshop: Workshop) -> None:
        super().__init__(workshop)
        settings, resources = workshop.settings, workshop.resources
        self.updates = settings.generator_steps
        pretraining = (settings.generator_steps - settings.steps) * workshop.batch_size()
        self.pairs = pretraining + settings.steps * settings.batch
        self.helper_updates = settings.masker_steps + (0 if settings.critic else settings.critic_steps)
        if not resources.folder.has("trained"):
            self._train()
        self.cascade = Cascade(resources, **self._decoding())

    def respond(self, queries: Dialogues) -> Sequence[SystemReply]:
        return self.cascade.answers(queries)

    def _decoding(self) -> dict[str, Any]:
        return {}

    def _run(self) -> Run:
        return Run(self.workshop.resources, parse_terms(self.workshop.settings.reward), None, self.workshop.progress)

    def _train(self) -> None:
        run, settings = self._run(), self.workshop.settings
        if any(term.source in ("mmi", "fluency") for term in run.terms):
            _inverse_model(self.workshop)  # a comparison's is tuned from Seq2Seq, and not from this generator
        skipped = ["pretrained/inverse", *([critic_part(settings.recipe)] if settings.critic else [])]
        prepare(run.resources, run.progress, skipped, settings.generator_steps - settings.steps)
        reinforce(run)


class Cas(_Cascading):
    """CAS: the cascade, as a run decodes it."""

    def log_likelihood(self, queries: Dialogues, responses: Sequence[str]) -> Sequence[float] | None:
        return self.cascade.log_likelihood(queries, responses)

    def maskers(self) -> Mapping[str, Masker]:
        return {"cas": self.cascade.masker, "cas, pretrained": self.workshop.resources.masker}

    def findings(self) -> Mapping[str, Any]:
        resources, check = self.workshop.resources, LiveCheck(self._run())
        check.at(0, resources.masker, resources.generator)
        check.at(resources.settings.steps, self.cascade.masker, self.cascade.generator)
        return {"warnings": check.warnings, "reinforcement_updates": resources.settings.steps}


class CasSingle(_Cascading):
    """A response from each of several pairs, of which the likeliest is given (Cai et al., Table 4)."""

    def _decoding(self) -> dict[str, Any]:
        return {"drafts": self.workshop.settings.retrieved_pairs, "draft_critic": 0.0}


class CasCritic(CasSingle):
    """A response from each pair; the critic alone chooses."""

    def _decoding(self) -> dict[str, Any]:
        return super()._decoding() | {"draft_critic": 1e6}


class CasMultiple(CasSingle):
    """One response from all the skeletons, one after another."""

    def respond(self, queries: Dialogues) -> Sequence[SystemReply]:
        return self.cascade.from_all_skeletons(queries)
