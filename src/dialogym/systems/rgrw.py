"""RGRW as a compared system, with its ablations and variants, and the two shortcuts that make its training cheaper."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.agents.pretraining import check_rgrw, ensure, new_rgrw
from dialogym.corpus.text import PAD, split_cased
from dialogym.models.hub import fetch_tokenizer
from dialogym.models.quantized import Product, replacing
from dialogym.models.response_weight import train_response_weight
from dialogym.models.rgrw import Rgrw, RgrwState
from dialogym.models.tokens import actions_of
from dialogym.progress import Progress
from dialogym.runs.resources import RESPONSE_WEIGHT
from dialogym.systems.generative import GenerativeSystem
from dialogym.systems.settings import CompareSettings
from dialogym.systems.system import SystemReply
from dialogym.systems.workshop import Batch, Workshop

_PLOTTED = 4
_CHUNK = 64
_MOST_BYTES = 2**31
_COUNTED, _PREDICTED = 50_000, 192
_SURE_SHARE, _LEAST_SHARE = 6e-5, 4e-7


class EncodedQueries:
    """The frozen encoder's states and the response weights of the training queries."""

    def __init__(self, network: Rgrw, queries: Sequence[str], states: dict[str, Tensor], progress: Progress) -> None:
        """`states` is filled if it is empty, and then serves every system. It is left so if they would pass 2 GB."""
        self._network, self._states, self._weights = network, states, dict[str, Tensor]()
        distinct, size = list(dict.fromkeys(queries)), 2 * network.encoder.config.hidden_size
        if size * sum(len(query.split()) + 2 for query in distinct) > _MOST_BYTES:
            return
        by_length = sorted(zip(distinct, network.query_ids(distinct), strict=True), key=lambda row: len(row[1]))
        starts = range(0, len(distinct), _CHUNK)
        for start in progress.track("Encode the queries", starts, len(starts)):
            texts, asked = zip(*by_length[start : start + _CHUNK], strict=True)
            if texts[0] not in states:
                states |= zip(texts, (own.to("cpu", torch.float16) for own in network.encode(asked)), strict=True)
            self._weights |= zip(texts, (own.cpu() for own in network.weigh(asked)), strict=False)

    def start(self, queries: Sequence[str]) -> RgrwState:
        if not all(query in self._states for query in queries):
            return self._network.start_from(queries, None)
        weights = [self._weights[query] for query in queries] if self._weights else []
        return self._network.start_with([self._states[query] for query in queries], weights)


def sampled_softmax_loss(table: Tensor, chances: Tensor, features: Tensor, targets: Tensor, also: Tensor) -> Tensor:
    """The summed loss of `targets` [N], given `features` [N, width] and the frozen output layer [tokens, width].

    The denominator is summed over the targets, the tokens in `also` and a fresh sample, each divided by its chance.
    That sum is unbiased. It also varies little, if the tokens that have nearly all the probability are always in.
    """
    chances = chances.clamp(max=1).index_fill(0, torch.cat([targets, also]), 1)
    drawn = (torch.rand_like(chances) < chances).nonzero().squeeze(1)
    logits = nn.functional.linear(features, table.index_select(0, drawn), -chances[drawn].log())
    return nn.functional.cross_entropy(logits.float(), torch.searchsorted(drawn, targets), reduction="sum")


class SampledLoss:
    """The likelihood's loss, in which most logits are never worked out."""

    PAYS_FROM = 2 * _PREDICTED
    """The pairs of training from which it saves more than it costs to set up."""

    def __init__(self, network: Rgrw, responses: Iterable[str]) -> None:
        """`network` is untrained, and `responses` are those of training, in random order.

        A token is likely to be sampled if they have it, or if GPT-2 expects it in them: a line break, say, must be
        unlearned.
        """
        self._network, subwords = network, network.subwords
        actions = actions_of(subwords.encode([*islice(responses, _COUNTED)]))
        counts = torch.bincount(subwords.to_own(actions[actions != PAD]), minlength=subwords.size)
        expected = [self._expected(rows.to(network.device)) for rows in actions[:_PREDICTED].split(_CHUNK // 2)]
        shares = torch.maximum(counts / counts.sum(), torch.stack(expected).mean(0).cpu()) + _LEAST_SHARE
        chances = (shares / _SURE_SHARE).to(network.device)
        self._softmax = partial(sampled_softmax_loss, network.decoder.lm_head.weight, chances)

    @torch.no_grad()
    def _expected(self, actions: Tensor) -> Tensor:
        network = self._network
        features = network.follow(network.start_from([""] * len(actions), None), actions)[0]
        return network.decoder.lm_head(features)[:, : network.subwords.size].softmax(1).mean(0)

    def __call__(self, state: RgrwState, queries: Sequence[str], responses: Tensor) -> Tensor:
        """Minus the summed log-likelihood. A response may copy its query's tokens, so those are always sampled."""
        subwords, actions = self._network.subwords, actions_of(responses)
        features, rows, columns = self._network.follow(state, actions)
        asked = subwords.to_own(subwords.encode(queries, responses.device)).flatten()
        return self._softmax(features, subwords.to_own(actions[rows, columns]), asked)


class RgrwSystem(GenerativeSystem):
    name, network_type = "rgrw", Rgrw
    chunk = 48
    plain_attention: ClassVar[bool] = True
    weighted_attention: ClassVar[bool] = True
    trained_third: ClassVar[str] = ""
    """The `first` or the `last` third of GPT-2's blocks is trained, in place of those of the `unfreeze` setting."""
    _encoded: EncodedQueries | None = None
    _sampled: SampledLoss | None = None
    _training_products: Mapping[nn.Module, Product]

    def __init__(self, workshop: Workshop) -> None:
        settings, folder = workshop.settings, workshop.folder
        if self.weighted_attention:
            self.helper_updates = 0 if settings.response_weight else settings.weight_steps + settings.response_steps
            if not (settings.response_weight or folder.has(f"pretrained/{self.name}")):
                given = workshop.corpus, settings, workshop.device, workshop.progress
                ensure(folder, RESPONSE_WEIGHT, lambda: train_response_weight(*given))
        super().__init__(workshop)
        self._encoded, self._sampled, self._training_products = None, None, {}

    @classmethod
    def check(cls, settings: CompareSettings) -> None:
        check_rgrw(settings)

    def budget(self) -> dict[str, Any]:
        shop, steps = self.workshop, self.workshop.settings.tuning_steps
        if shop.settings.equal_pairs:
            steps = -(-shop.settings.generator_steps * shop.batch_size() // shop.batch_size(tuning=True))
        return {"steps": steps, "tuning": True}

    def build(self) -> Rgrw:
        shop, settings, corpus = self.workshop, self.workshop.settings, self.workshop.corpus
        weight = shop.resources.response_weight if self.weighted_attention else None
        blocks = range(fetch_tokenizer(settings.rgrw_decoder, "gpt2")[0].n_layer)
        third = max(len(blocks) // 3, 1)
        unfrozen = {"first": blocks[:third], "last": blocks[-third:]}.get(self.trained_third, ())
        torch.manual_seed(settings.seed)
        network = new_rgrw(settings, weight, self.plain_attention, unfrozen).to(shop.device)

        pairs = np.random.default_rng(0).permutation(corpus.split("train")).tolist()
        if 2 * self.pairs >= len(pairs):  # a shorter training is quicker to encode its own batches, padding and all
            self._encoded = EncodedQueries(network, [*map(corpus.query, pairs)], shop.query_states, shop.progress)
        if not settings.exact_tuning and self.pairs > SampledLoss.PAYS_FROM:
            with shop.progress.single("Find the likely tokens"):
                self._sampled = SampledLoss(network, map(corpus.response, pairs))
            self._training_products = network.training_products() if settings.precision == "fp32" else {}
        return network

    def loss(self, batch: Batch) -> Tensor:
        """That of the held-out pairs, which has no gradient, is exact."""
        if not (self._sampled and torch.is_grad_enabled()):
            return super().loss(batch)
        with replacing(self._training_products):
            return self._sampled(self.start(batch), batch.queries, self.targets(batch))

    def start(self, batch: Batch) -> RgrwState:
        return self._encoded.start(batch.queries) if self._encoded else self.network.start_from(batch.queries, None)

    def respond(self, queries: Sequence[str]) -> Sequence[SystemReply]:
        """A query alone is decoded with narrow weights, which moves a log-probability by about 0.003.

        A batch shares the reading of the weights, and so has no need of them.
        """
        with replacing(self._decoding_products if len(queries) == 1 else {}):
            return super().respond(queries)

    @cached_property
    def _decoding_products(self) -> Mapping[nn.Module, Product]:
        return self.network.decoding_products()

    def targets(self, batch: Batch) -> Tensor:
        return self.network.subwords.encode(batch.responses, self.workshop.device)

    def max_length(self) -> int:
        return self.network.subwords.max_length

    def texts(self, batch: Batch, ids: list[list[int]]) -> list[str]:
        return [*map(self.network.subwords.decode, ids)]

    def findings(self) -> Mapping[str, Any]:
        settings = self.workshop.settings
        notes = [
            f"The rgrw systems start from {settings.rgrw_encoder} and {settings.rgrw_decoder}, and take "
            f"{settings.tuning_batch} pairs an update where the others take {settings.pretraining_batch}. They have "
            "no <unk> to stand for rare words, so their perplexity compares only among themselves."
        ]
        if blocks := self.network.sizes["unfrozen"]:
            notes.append(f"{self.name} also trains these blocks of GPT-2: {', '.join(map(str, blocks))}.")
        found = {"notes": notes, "unfrozen_blocks": blocks}
        if self.name != "rgrw":
            return found
        queries = [row["query"] for row in self.workshop.folder.queries()[:_PLOTTED]]
        return found | {"attentions": [*map(self._attentions, map(split_cased, queries))]}

    def _attentions(self, words: list[str]) -> dict[str, Any]:
        return {
            "words": words,
            "BERT's attention": self.network.encoder_attention(words).tolist(),
            "response weight": self.network.weight.of_words([words])[0].tolist(),
        }


class RgrwNoEda(RgrwSystem):
    name, plain_attention = "rgrw-no-eda", False


class RgrwNoRw(RgrwSystem):
    name, weighted_attention = "rgrw-no-rw", False


class RgrwLow(RgrwSystem):
    name, trained_third = "rgrw-low", "first"


class RgrwHigh(RgrwSystem):
    name, trained_third = "rgrw-high", "last"
