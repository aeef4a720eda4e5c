"""The cascade's stages before reinforcement learning. Each is skipped if the run's folder has its result."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym import processes
from dialogym.agents.rounds import harden
from dialogym.corpus.cache import cached_neighbours
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.retrieval import Neighbours, proxy_labels
from dialogym.corpus.text import PAD, skeleton_text, tokenize
from dialogym.critics.base import Critic
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import new_critic, training_of
from dialogym.critics.training import CriticTraining, new_lstm_critic
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_generator, play_masker
from dialogym.errors import DialogymError, import_extra
from dialogym.models.cascade import Generator, Masker, skeleton_loss
from dialogym.models.causal import CausalLm
from dialogym.models.devices import autocast, seed_stage, uniform
from dialogym.models.fitting import Batches, fit
from dialogym.models.hub import fetch, fetch_tokenizer
from dialogym.models.language import TextResponder
from dialogym.models.meaning import train_matcher
from dialogym.models.network import Network
from dialogym.models.response_weight import ResponseWeight, train_response_weight
from dialogym.models.rgrw import Rgrw
from dialogym.models.tokens import apply_mask, lengths
from dialogym.models.word_vectors import VECTOR_NORM, WordVectors
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.runs.critics import critic_part
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import LANGUAGE_MODEL, MATCHER, MATCHES, RESPONSE_WEIGHT, Resources
from dialogym.settings import Settings

_UNCONDITIONAL_SHARE = 0.25
_OPENING_SHARE = 0.25  # of the generator's examples lose their earlier turns, since a user's prompts may have none
_HELD_OUT, _TUNING_HELD_OUT = 1000, 128
_CHUNK = 256


def prepare(
    resources: Resources, progress: Progress, skipped: Collection[str] = (), generator_steps: int | None = None
) -> None:
    """Fill a run's folder, which has its corpus. Each stage reads its inputs back from the folder."""
    folder, settings, corpus = resources.folder, resources.settings, resources.corpus
    by_first(lambda: ensure_retrieval(resources, progress))

    @cache
    def pretraining() -> Pretraining:
        return Pretraining(corpus, resources.word_neighbours, resources.vectors, settings, progress)

    def language_model() -> Network:
        rng = seed_stage(settings.seed, "language model")
        with progress.single("Open the language model"):
            if settings.generator == "rgrw":
                model: TextResponder = new_rgrw(settings, resources.response_weight)
            else:
                model = CausalLm(*fetch(settings.generator, "causal"), settings.max_length, settings.lora_rank)
        return pretraining().tune(model.to(resources.device), rng)

    stages: dict[str, Callable[[], Network]] = {
        "pretrained/vectors": lambda: fit_vectors(resources, progress),
        "pretrained/masker": lambda: pretraining().masker(),
        "pretrained/generator": lambda: pretraining().generator(generator_steps),
        "pretrained/inverse": lambda: pretraining().inverse(resources.lstm),
        "pretrained/judge": lambda: train_judge(resources, progress),
    }
    if needs_response_weight(settings, folder.has(LANGUAGE_MODEL)) and not settings.response_weight:
        stages[RESPONSE_WEIGHT] = lambda: train_response_weight(corpus, settings, resources.device, progress)
    if settings.generator != "lstm":
        stages[LANGUAGE_MODEL] = language_model
    for part, stage in stages.items():
        if part not in skipped:
            ensure(folder, part, stage)
    if settings.search == "meaning":
        ensure_matcher(resources, progress)
        if not by_first(lambda: folder.has(MATCHES)):
            by_first(lambda: folder.store(MATCHES, lambda path: resources.matches.save(path, corpus.digest)))
    if (part := critic_part(settings.recipe)) not in skipped:  # last, since its rounds play the episodes of a run
        ensure(folder, part, lambda: train_lstm_critic(resources, progress))


def needs_response_weight(settings: Settings, has_language_model: bool) -> bool:
    keyword = any(spec.partition("=")[0] == "keyword" for spec in settings.reward)
    return keyword or (settings.generator == "rgrw" and not has_language_model)


def ensure(folder: RunFolder, part: str, train: Callable[[], Network]) -> Path:
    """The folder of a network, which is trained and stored now if the run lacks it."""
    if not by_first(lambda: folder.has(part)):
        network = train()
        by_first(lambda: folder.store(part, network.save))
    return folder.part(part)


def ensure_retrieval(resources: Resources, progress: Progress) -> None:
    if not resources.folder.has("retrieval"):
        neighbours = cached_neighbours(resources.corpus, resources.settings, progress)
        resources.folder.store("retrieval", lambda path: neighbours.save(path, resources.corpus.digest))


def ensure_matcher(resources: Resources, progress: Progress) -> None:
    ensure(folder := resources.folder, "pretrained/vectors", lambda: fit_vectors(resources, progress))
    ensure(folder, MATCHER, lambda: train_matcher(resources.corpus, resources.vectors, resources.settings, progress))


def fit_vectors(resources: Resources, progress: Progress) -> WordVectors:
    seed_stage(resources.settings.seed, "vectors")
    with progress.single("Fit word vectors"):
        return WordVectors.fit(resources.corpus, resources.settings.embedding_size)


def train_lstm_critic(resources: Resources, progress: Progress) -> Critic:
    """The critic of the run's recipe, trained against the pretrained cascade's own samples."""
    settings = resources.settings
    rng = seed_stage(settings.seed, "critic")
    generated = cascade_samples(resources, progress, varied=settings.has_sense_critic)
    critic = new_critic(resources.corpus, resources.vectors, settings, progress)
    training_of(critic, resources.corpus, settings, rng).fit(generated, progress=progress)
    return harden(critic, resources, resources.corpus, progress)


def train_judge(resources: Resources, progress: Progress) -> LstmCritic:
    """It has another seed than the critic, and never sees the cascade's samples."""
    settings = resources.settings.model_copy(update={"critic_steps": resources.settings.judge_steps})
    rng = seed_stage(settings.seed, "judge")
    judge = new_lstm_critic(resources.corpus, resources.vectors, settings, "guarded")
    CriticTraining(judge, resources.corpus, settings, "guarded", rng).fit({}, "Train a second critic", progress)
    return judge


def cascade_samples(resources: Resources, progress: Progress, varied: bool = False) -> dict[int, str]:
    """The pretrained cascade's sampled response for some training pairs.

    If `varied`, a third are sampled at a temperature of 1. Those have rare words about as often as people's have.
    """
    settings, corpus = resources.settings, resources.corpus
    examples = Examples.of(corpus, resources.word_neighbours, "train").sample(settings.critic_samples)
    batch = CascadeBatch(examples, Mix("length", resources), resources.device)
    chunks = np.array_split(np.arange(len(examples)), math.ceil(len(examples) / _CHUNK))
    responses = []
    for number, chunk in enumerate(progress.track("Sample for the critic", chunks, len(chunks))):
        batch.reset(chunk, examples.rows[chunk, 0])
        play_masker(batch, resources.masker, uniform(batch.keep))
        temperature = 1.0 if varied and number % 3 == 2 else settings.temperature
        play_generator(batch, resources.lstm, uniform(batch.response), temperature)
        responses += batch.episodes().responses
    return dict(zip(examples.rows[:, 0].tolist(), responses, strict=True))


class Pretraining:
    """Supervised training of the masker (Cai et al., Eq. 7), the generator (Eq. 8), a language model and the inverse.

    Each is trained on the device of `vectors`, which start its embeddings. A batch is rows of (pair, retrieved pair).
    """

    def __init__(
        self, corpus: Corpus, neighbours: Neighbours, vectors: WordVectors, settings: Settings, progress: Progress
    ) -> None:
        self._corpus, self._neighbours, self._vectors = corpus, neighbours, vectors
        self._settings, self._progress = settings, progress
        self._lengths = np.diff(corpus.tokens.offsets)
        self._by_query = neighbours.rows(corpus, "train", "query")
        self._quadruples = neighbours.rows(corpus, "train", "response")
        self._tokens = float(self._lengths[self._by_query[:, 0] + 1].mean()) + 1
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
        loss = partial(proxy_loss, masker, self._corpus, keep_weight=settings.keep_weight)
        draws = Batches(self._lengths[self._quadruples[:, 1] + 1], settings.pretraining_batch, rng)
        rows = (self._quadruples[drawn] for drawn in draws)
        self._fit(masker, loss, draws, rows, self._held_out("response"), "Pretrain the masker", settings.masker_steps)
        return masker

    def generator(self, steps: int | None = None) -> Generator:
        corpus, settings = self._corpus, self._settings
        rng = seed_stage(settings.seed, "generator")
        sizes = generator_sizes(corpus, settings)
        generator = Generator(**sizes, reads_earlier=settings.recipe == "guarded").initialize(self._vectors)

        def loss(rows: np.ndarray) -> Tensor:
            arrays = corpus.query_ids(rows[:, 0]), *map(corpus.response_ids, rows.T), proxy_labels(corpus, rows)
            query, response, retrieved, labels, earlier = _tensors(generator, *arrays, corpus.earlier_ids(rows[:, 0]))
            if generator.training and generator.earlier is not None:
                earlier *= torch.rand(len(rows), 1, device=earlier.device) > _OPENING_SHARE
            state = generator.start(query, apply_mask(retrieved, labels), earlier=earlier)
            return -generator.likelihood(state, response).mean() / self._tokens

        draws, lessons = self.both_retrievals(rng, settings.pretraining_batch)
        rows, steps = (rows for rows, _ in lessons), steps or settings.generator_steps
        self._fit(generator, loss, draws, rows, self._held_out("query"), "Pretrain the generator", steps)
        return generator

    def tune(self, model: TextResponder, rng: np.random.Generator) -> TextResponder:
        """On the same examples as the LSTM generator: a query and a proxy skeleton, from both kinds of retrieval."""
        corpus, settings = self._corpus, self._settings

        def loss(rows: np.ndarray) -> Tensor:
            (pairs, retrieved), labels = rows.T.tolist(), proxy_labels(corpus, rows).tolist()
            skeletons = map(skeleton_text, (tokenize(corpus.response(pair)) for pair in retrieved), labels)
            state = model.start_from([*map(corpus.query, pairs)], [*skeletons])
            responses = model.subwords.encode([*map(corpus.response, pairs)], model.device)
            return -model.likelihood(state, responses).mean() / self._tokens

        draws, lessons = self.both_retrievals(rng, settings.tuning_batch)
        rows, held_out = (rows for rows, _ in lessons), self._held_out("query")[:_TUNING_HELD_OUT]
        own = {"rate": settings.tuning_rate, "pretrained": model.unfreeze().pretrained_parameters(), "weight_decay": 0}
        self._fit(model, loss, draws, rows, held_out, "Tune the language model", settings.tuning_steps, **own)
        return model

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

    def _held_out(self, retrieval: str) -> np.ndarray:
        rows = self._neighbours.rows(self._corpus, "validation", retrieval)
        return np.random.default_rng(0).permutation(rows)[:_HELD_OUT]

    def inverse(self, generator: Generator) -> Generator:
        """p(query | response), tuned from the generator. Given an empty source, it is a model of responses."""
        corpus, settings = self._corpus, self._settings
        rng = seed_stage(settings.seed, "inverse")
        inverse = copy.deepcopy(generator).as_printed()
        inverse.to(generator.device).requires_grad_()  # `to` packs cuDNN's weights

        def loss(rows: np.ndarray) -> Tensor:
            source, target = _tensors(inverse, corpus.response_ids(rows[:, 0]), corpus.query_ids(rows[:, 0]))
            if inverse.training and rng.random() < _UNCONDITIONAL_SHARE:
                source, target = torch.zeros_like(source), source
            return -inverse.log_likelihood(source, torch.zeros_like(source), target).sum() / (lengths(target) + 1).sum()

        draws = Batches(self._lengths[self._by_query[:, 0]], settings.pretraining_batch, rng)
        rows, held_out = (self._by_query[drawn] for drawn in draws), self._held_out("query")
        self._fit(inverse, loss, draws, rows, held_out, "Train the inverse model", settings.inverse_steps)
        return inverse

    def _fit(
        self,
        network: Network,
        loss: Callable[[np.ndarray], Tensor],
        draws: Batches,
        rows: Iterator[np.ndarray],
        held_out: np.ndarray,
        stage: str,
        steps: int,
        **own: Any,
    ) -> None:
        settings = self._settings
        own.setdefault("rate", settings.pretraining_rate)
        fit(
            network,
            autocast(network.device, settings.precision)(lambda: loss(next(rows))),
            draws,
            stage=stage,
            steps=steps,
            clip_norm=settings.clip_norm,
            progress=self._progress,
            held_out_loss=(lambda: loss(held_out)) if len(held_out) else None,
            **own,
        )


def _tensors(network: Network, *arrays: np.ndarray) -> list[Tensor]:
    return [torch.from_numpy(array).to(network.device) for array in arrays]


def generator_sizes(corpus: Corpus, settings: Settings) -> dict[str, Any]:
    names = ("embedding_size", "encoder_size", "decoder_size", "layers", "dropout")
    return {"words": len(corpus.vocabulary)} | {name: getattr(settings, name) for name in names}


def proxy_loss(masker: Masker, corpus: Corpus, quadruples: np.ndarray, keep_weight: float) -> Tensor:
    """Minus Eq. 7, as a mean over the retrieved words."""
    arrays = *map(corpus.query_ids, quadruples.T), corpus.response_ids(quadruples[:, 1])
    query, retrieved_query, retrieved, labels = _tensors(masker, *arrays, proxy_labels(corpus, quadruples))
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


def check_language_model(settings: Settings) -> None:
    if settings.generator == "rgrw":
        check_rgrw(settings)
    elif settings.generator != "lstm":
        fetch_tokenizer(settings.generator, "causal")
        if settings.lora_rank:
            import_extra("peft", "transformers")
    if settings.lora_rank and settings.generator in ("lstm", "rgrw"):
        raise DialogymError("--lora-rank is for a Hugging Face causal model. Name one as --generator.")


def check_rgrw(settings: Settings) -> None:
    tokenizer = fetch_tokenizer(settings.rgrw_encoder, "encoder")[1]
    blocks = fetch_tokenizer(settings.rgrw_decoder, "gpt2")[0].n_layer
    if any(number >= blocks for number in settings.unfreeze):
        raise DialogymError(f"{settings.rgrw_decoder} has blocks 0 to {blocks - 1}, so --unfreeze can name only those.")
    check_response_weight(settings)
    if settings.response_weight:
        theirs = ResponseWeight.load(Path(settings.response_weight).expanduser()).tokenizer
        if theirs.get_vocab() != tokenizer.get_vocab():
            raise DialogymError(
                f"The response weight in {settings.response_weight} has another tokenizer than "
                f"{settings.rgrw_encoder}, so their tokens would not line up. Train it with that --rgrw-encoder."
            )


def check_response_weight(settings: Settings) -> None:
    if settings.response_weight:
        ResponseWeight.load(Path(settings.response_weight).expanduser())
        return
    fetch_tokenizer(settings.rgrw_encoder, "encoder")
    if settings.weight_size % settings.weight_heads:
        raise DialogymError("--weight-size must be a multiple of --weight-heads.")


def new_rgrw(
    settings: Settings, weight: ResponseWeight | None, plain_attention: bool = True, unfrozen: Sequence[int] = ()
) -> Rgrw:
    encoder, decoder = fetch(settings.rgrw_encoder, "encoder"), fetch(settings.rgrw_decoder, "gpt2")
    shape = settings.max_length, settings.cross_size, plain_attention, unfrozen or settings.unfreeze
    return Rgrw(encoder, decoder, weight, *shape).unfreeze().eval()
