"""Supervised pretraining of the masker (Cai et al., Eq. 7), the generator (Eq. 8), a language model and the inverse."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym import processes
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.neighbours import Neighbours, proxy_labels
from dialogym.corpus.skeletons import skeleton_text
from dialogym.corpus.text import tokenize
from dialogym.corpus.vocabulary import PAD
from dialogym.errors import DialogymError
from dialogym.models.devices import autocast, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.generator import Generator
from dialogym.models.language import TextResponder
from dialogym.models.masker import Masker, skeleton_loss
from dialogym.models.store import Network
from dialogym.models.tokens import apply_mask, lengths
from dialogym.models.word_vectors import VECTOR_NORM, WordVectors
from dialogym.progress import SILENT, Progress
from dialogym.settings import PretrainerSettings, Settings, TuningSettings

_UNCONDITIONAL_SHARE = 0.25
_HELD_OUT, _TUNING_HELD_OUT = 1000, 128


def generator_sizes(corpus: Corpus, settings: PretrainerSettings) -> dict[str, Any]:
    names = ("embedding_size", "encoder_size", "decoder_size", "layers", "dropout")
    return {"words": len(corpus.vocabulary)} | {name: getattr(settings, name) for name in names}


def proxy_loss(masker: Masker, corpus: Corpus, quadruples: np.ndarray, keep_weight: float) -> Tensor:
    """Minus Eq. 7, as a mean over the retrieved words."""
    pairs, hits = quadruples.T
    arrays = (
        corpus.query_ids(pairs),
        corpus.query_ids(hits),
        corpus.response_ids(hits),
        proxy_labels(corpus, quadruples),
    )
    query, retrieved_query, retrieved, labels = (torch.from_numpy(array).to(masker.device) for array in arrays)
    real = retrieved != PAD
    return skeleton_loss(masker(query, retrieved_query, retrieved), labels, real, keep_weight) / real.sum()


def rehearsal(corpus: Corpus, neighbours: Neighbours, settings: Settings) -> Callable[[Masker], Tensor] | None:
    """The masker's pretraining loss on fresh quadruples, to add to that of reinforcement learning.

    The episodes and the anchor see only what queries retrieve, so nothing else holds the masker to proxy skeletons.
    A masker with no anchor is free of this too.
    """
    quadruples = neighbours.rows(corpus, "train", "response")
    if not (settings.proxy_weight and settings.masker_anchor and len(quadruples)):
        return None

    def loss(masker: Masker) -> Tensor:
        drawn = processes.share(torch.randint(len(quadruples), (settings.batch,))).numpy()
        return settings.proxy_weight * proxy_loss(masker, corpus, quadruples[drawn], settings.keep_weight)

    return loss


class Pretraining:
    """Trains each network on the device of `vectors`, which start its embeddings.

    A batch is rows of (pair, retrieved pair).
    """

    def __init__(
        self,
        corpus: Corpus,
        neighbours: Neighbours,
        vectors: WordVectors,
        settings: PretrainerSettings,
        progress: Progress = SILENT,
    ) -> None:
        self._corpus, self._neighbours, self._vectors = corpus, neighbours, vectors
        self._settings, self._progress = settings, progress
        self._lengths = np.diff(corpus.tokens.offsets)
        self._by_query = neighbours.rows(corpus, "train", "query")
        self._quadruples = neighbours.rows(corpus, "train", "response")
        self.tokens = float(self._lengths[self._by_query[:, 0] + 1].mean()) + 1
        """A response's mean. As a fixed divisor of the loss, it lets each token count the same in any batch."""
        if not len(self._quadruples):
            raise DialogymError(
                "The corpus is too small to train on: no two training responses have a Jaccard similarity of "
                f"{settings.min_jaccard} to {settings.max_jaccard}, so there are no quadruples. "
                "Add conversations, or widen --min-jaccard and --max-jaccard."
            )

    def masker(self) -> Masker:
        settings = self._settings
        rng = seed_stage(settings.seed, "masker")
        shape = len(self._corpus.vocabulary), settings.embedding_size, settings.encoder_size
        masker = Masker(*shape, settings.masker_cell, settings.word_marks, settings.dropout).to(self._vectors.device)
        masker.embedding.weight.data.copy_(self._vectors.weight * VECTOR_NORM)

        def loss(rows: np.ndarray) -> Tensor:
            return proxy_loss(masker, self._corpus, rows, settings.keep_weight)

        draws = Batches(self._lengths[self._quadruples[:, 1] + 1], settings.pretraining_batch, rng)
        rows = (self._quadruples[drawn] for drawn in draws)
        self._fit(masker, loss, draws, rows, "response", "Pretrain the masker", settings.masker_steps)
        return masker

    def generator(self, steps: int | None = None) -> Generator:
        settings = self._settings
        rng = seed_stage(settings.seed, "generator")
        generator = Generator(**generator_sizes(self._corpus, settings)).initialize(self._vectors)

        def loss(rows: np.ndarray) -> Tensor:
            skeleton = apply_mask(self._responses(rows[:, 1]), self._labels(rows))
            query, response = self._queries(rows[:, 0]), self._responses(rows[:, 0])
            return -generator.log_likelihood(query, skeleton, response).mean() / self.tokens

        draws, lessons = self.both_retrievals(rng, settings.pretraining_batch)
        rows = (rows for rows, _ in lessons)
        self._fit(generator, loss, draws, rows, "query", "Pretrain the generator", steps or settings.generator_steps)
        return generator

    def both_retrievals(
        self, rng: np.random.Generator, batch: int
    ) -> tuple[Batches, Iterator[tuple[np.ndarray, np.ndarray]]]:
        """The draws, and from them endless batches, each with whether its rows are quadruples.

        A quadruple's proxy skeleton teaches the generator to fill blanks. The pair that a query
        retrieves has little in common with the response, and teaches it to answer from the query.
        """
        # Pairs are drawn first, or the generic responses, which have the most quadruples, would rule.
        pairs = self._by_query[:, 0]
        first = np.searchsorted(self._quadruples[:, 0], pairs)
        counts = np.searchsorted(self._quadruples[:, 0], pairs, side="right") - first
        chance = self._settings.quadruple_share / np.mean(counts > 0)
        draws = Batches(self._lengths[pairs + 1], batch, rng)

        def lesson(drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = self._by_query[drawn]
            swap = (counts[drawn] > 0) & (rng.random(len(drawn)) < chance)
            rows[swap] = self._quadruples[first[drawn[swap]] + rng.integers(counts[drawn[swap]])]
            return rows, swap

        return draws, map(lesson, draws)

    def held_out(self, retrieval: str) -> np.ndarray:
        rows = self._neighbours.rows(self._corpus, "validation", retrieval)
        return np.random.default_rng(0).permutation(rows)[:_HELD_OUT]

    def inverse(self, generator: Generator) -> Generator:
        """p(query | response), tuned from the generator. Given an empty source, it is a model of responses."""
        settings = self._settings
        rng = seed_stage(settings.seed, "inverse")
        inverse = copy.deepcopy(generator).to(generator.device).requires_grad_()  # `to` packs cuDNN's weights

        def loss(rows: np.ndarray) -> Tensor:
            source, target = self._responses(rows[:, 0]), self._queries(rows[:, 0])
            if inverse.training and rng.random() < _UNCONDITIONAL_SHARE:
                source, target = torch.zeros_like(source), source
            return -inverse.log_likelihood(source, torch.zeros_like(source), target).sum() / (lengths(target) + 1).sum()

        draws = Batches(self._lengths[self._by_query[:, 0]], settings.pretraining_batch, rng)
        rows = (self._by_query[drawn] for drawn in draws)
        self._fit(inverse, loss, draws, rows, "query", "Train the inverse model", settings.inverse_steps)
        return inverse

    def _queries(self, pairs: np.ndarray) -> Tensor:
        return torch.from_numpy(self._corpus.query_ids(pairs)).to(self._vectors.device)

    def _responses(self, pairs: np.ndarray) -> Tensor:
        return torch.from_numpy(self._corpus.response_ids(pairs)).to(self._vectors.device)

    def _labels(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(proxy_labels(self._corpus, rows)).to(self._vectors.device)

    def _fit(
        self,
        network: Network,
        loss: Callable[[np.ndarray], Tensor],
        draws: Batches,
        rows: Iterator[np.ndarray],
        held_out_retrieval: str,
        stage: str,
        steps: int,
    ) -> None:
        settings, held_out = self._settings, self.held_out(held_out_retrieval)
        fit(
            network,
            autocast(network.device, settings.precision)(lambda: loss(next(rows))),
            draws,
            stage=stage,
            steps=steps,
            rate=settings.pretraining_rate,
            clip_norm=settings.clip_norm,
            progress=self._progress,
            held_out_loss=(lambda: loss(held_out)) if len(held_out) else None,
        )


def tune(
    model: TextResponder,
    corpus: Corpus,
    pretraining: Pretraining,
    settings: TuningSettings,
    rng: np.random.Generator,
    progress: Progress,
) -> TextResponder:
    """On the same examples as the LSTM generator: a query and a proxy skeleton, from both kinds of retrieval."""
    draws, lessons = pretraining.both_retrievals(rng, settings.tuning_batch)
    rows: Iterator[np.ndarray] = (rows for rows, _ in lessons)
    held_out = pretraining.held_out("query")[:_TUNING_HELD_OUT]

    def loss(rows: np.ndarray) -> Tensor:
        (pairs, retrieved), labels = rows.T.tolist(), proxy_labels(corpus, rows).tolist()
        skeletons = [
            skeleton_text(tokenize(corpus.response(p)), keep) for p, keep in zip(retrieved, labels, strict=True)
        ]
        state = model.start_from([*map(corpus.query, pairs)], skeletons)
        responses = model.subwords.encode([*map(corpus.response, pairs)], model.device)
        return -model.likelihood(state, responses).mean() / pretraining.tokens

    fit(
        model.unfreeze(),
        autocast(model.device, settings.precision)(lambda: loss(next(rows))),
        draws,
        stage="Tune the language model",
        steps=settings.tuning_steps,
        rate=settings.tuning_rate,
        pretrained=model.pretrained_parameters(),
        weight_decay=0.0,
        clip_norm=settings.clip_norm,
        progress=progress,
        held_out_loss=lambda: loss(held_out),
    )
    return model
