"""RGRW as a compared system, with its two ablations and two ways to unfreeze its GPT-2."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.agents.preparation import check_rgrw, ensure, new_rgrw
from dialogym.corpus.text import split_cased
from dialogym.critics.bitext import train_response_weight
from dialogym.models import rgrw
from dialogym.models.hub import fetch_tokenizer
from dialogym.models.quantized import Product, replacing
from dialogym.models.response_weight import ResponseWeight
from dialogym.runs.resources import RESPONSE_WEIGHT
from dialogym.systems.generative import GenerativeSystem
from dialogym.systems.rgrw_paper.tuning import EncodedQueries, SampledLoss
from dialogym.systems.settings import CompareSettings
from dialogym.systems.system import Reply
from dialogym.systems.workshop import Batch, Workshop

_PLOTTED = 4


class Rgrw(GenerativeSystem):
    name, network_type = "rgrw", rgrw.Rgrw
    chunk = 48
    plain_attention: ClassVar[bool] = True
    weighted_attention: ClassVar[bool] = True
    _encoded: EncodedQueries | None = None
    _sampled: SampledLoss | None = None

    def __init__(self, workshop: Workshop) -> None:
        settings, resources = workshop.settings, workshop.resources
        if self.weighted_attention:
            self.helper_updates = 0 if settings.response_weight else settings.weight_steps + settings.response_steps
            if not (settings.response_weight or resources.folder.has(f"pretrained/{self.name}")):
                given = workshop.corpus, settings, workshop.device, workshop.progress
                ensure(resources.folder, RESPONSE_WEIGHT, lambda: train_response_weight(*given))
        super().__init__(workshop)

    @classmethod
    def check(cls, settings: CompareSettings) -> None:
        check_rgrw(settings)

    def budget(self) -> dict[str, Any]:
        shop, steps = self.workshop, self.workshop.settings.tuning_steps
        if shop.settings.equal_pairs:
            steps = -(-shop.settings.generator_steps * shop.batch_size() // shop.batch_size(tuning=True))
        return {"steps": steps, "tuning": True}

    def unfrozen(self) -> Sequence[int]:
        """In place of those of the `unfreeze` setting."""
        return ()

    def build(self) -> rgrw.Rgrw:
        weight: ResponseWeight | None = self.workshop.resources.response_weight if self.weighted_attention else None
        torch.manual_seed(self.workshop.settings.seed)
        return new_rgrw(self.workshop.settings, weight, self.plain_attention, self.unfrozen())

    def _train(self) -> rgrw.Rgrw:
        shop, corpus = self.workshop, self.workshop.corpus
        network = self.network = self.build().to(shop.device)
        pairs = np.random.default_rng(0).permutation(corpus.split("train")).tolist()
        if 2 * self.pairs >= len(pairs):  # a shorter training is quicker to encode its own batches, padding and all
            self._encoded = EncodedQueries(network, [*map(corpus.query, pairs)], shop.query_states, shop.progress)
        products: Mapping[nn.Module, Product] = {}
        if not shop.settings.exact_tuning and self.pairs > SampledLoss.PAYS_FROM:
            with shop.progress.single("Find the likely tokens"):
                self._sampled = SampledLoss(network, map(corpus.response, pairs))
            products = network.training_products() if shop.settings.precision == "fp32" else {}

        def loss(batch: Batch) -> Tensor:
            with replacing(products if torch.is_grad_enabled() else {}):
                return self.loss(batch)

        shop.fit(network, loss, f"Train {self.name}", retrieval=self.retrieves, **self.budget())
        self._encoded = self._sampled = None
        return network

    def loss(self, batch: Batch) -> Tensor:
        """That of the held-out pairs, which has no gradient, is exact."""
        if not (self._sampled and torch.is_grad_enabled()):
            return super().loss(batch)
        return self._sampled(self.start(batch), batch.queries, self.targets(batch))

    def start(self, batch: Batch) -> rgrw.RgrwState:
        return self._encoded.start(batch.queries) if self._encoded else self.network.start_from(batch.queries, None)

    def respond(self, queries: Sequence[str]) -> Sequence[Reply]:
        """A batch shares the reading of the weights, and so has no need of narrow ones."""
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
        queries = [row["query"] for row in self.workshop.resources.folder.read_lines("queries.jsonl")[:_PLOTTED]]
        return found | {"attentions": [*map(self._attentions, map(split_cased, queries))]}

    def _attentions(self, words: list[str]) -> dict[str, Any]:
        return {
            "words": words,
            "BERT's attention": self.network.encoder_attention(words).tolist(),
            "response weight": self.network.weight.of_words([words])[0].tolist(),
        }


class RgrwNoEda(Rgrw):
    name, plain_attention = "rgrw-no-eda", False


class RgrwNoRw(Rgrw):
    name, weighted_attention = "rgrw-no-rw", False


class RgrwLow(Rgrw):
    name = "rgrw-low"

    def unfrozen(self) -> Sequence[int]:
        return _blocks(self.workshop.settings)[0]


class RgrwHigh(Rgrw):
    name = "rgrw-high"

    def unfrozen(self) -> Sequence[int]:
        return _blocks(self.workshop.settings)[1]


def _blocks(settings: CompareSettings) -> tuple[range, range]:
    """The third of GPT-2's blocks nearest its input, and the third nearest its output."""
    count = fetch_tokenizer(settings.rgrw_decoder, "gpt2")[0].n_layer
    third = max(count // 3, 1)
    return range(third), range(count - third, count)
