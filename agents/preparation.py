"""The cascade's stages before reinforcement learning. Each is skipped if the run's folder has its result."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.agents.baselines import Baseline
from dialogym.agents.pretraining import Pretraining, tune
from dialogym.corpus.cache import cached_neighbours
from dialogym.critics.base import Critic
from dialogym.critics.bitext import train_response_weight
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import new_critic, training_of
from dialogym.critics.training import CriticTraining, new_lstm_critic
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.envs.play import play_generator, play_masker
from dialogym.errors import DialogymError, import_extra
from dialogym.models.causal import CausalLm
from dialogym.models.devices import seed_stage, uniform
from dialogym.models.hub import fetch, fetch_tokenizer
from dialogym.models.meaning import train_matcher
from dialogym.models.response_weight import ResponseWeight
from dialogym.models.rgrw import Rgrw
from dialogym.models.store import Network
from dialogym.models.word_vectors import WordVectors
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, Term
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import LANGUAGE_MODEL, MATCHER, MATCHES, RESPONSE_WEIGHT, Resources, critic_part
from dialogym.settings import Settings

_CHUNK = 256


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


def new_language_model(resources: Resources) -> CausalLm | Rgrw:
    settings = resources.settings
    if settings.generator == "rgrw":
        return new_rgrw(settings, resources.response_weight).to(resources.device)
    return CausalLm(*fetch(settings.generator, "causal"), settings.max_length, settings.lora_rank).to(resources.device)


def new_rgrw(
    settings: Settings, weight: ResponseWeight | None, plain_attention: bool = True, unfrozen: Sequence[int] = ()
) -> Rgrw:
    encoder, decoder = fetch(settings.rgrw_encoder, "encoder"), fetch(settings.rgrw_decoder, "gpt2")
    shape = settings.max_length, settings.cross_size, plain_attention, unfrozen or settings.unfreeze
    return Rgrw(encoder, decoder, weight, *shape).unfreeze().eval()


@dataclass(frozen=True)
class Run:
    """A run whose folder has the corpus and every pretrained model."""

    resources: Resources
    terms: list[Term]
    baseline: Baseline | None
    """Set where the user passed a callable, and not a name."""
    progress: Progress
    algorithm: Any = None
    """Likewise."""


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
            model = new_language_model(resources)
        return tune(model, corpus, pretraining(), settings, rng, progress)

    stages: dict[str, Callable[[], Network]] = {
        "pretrained/vectors": lambda: fit_vectors(resources, progress),
        "pretrained/masker": lambda: pretraining().masker(),
        "pretrained/generator": lambda: pretraining().generator(generator_steps),
        "pretrained/inverse": lambda: pretraining().inverse(resources.lstm),
        "pretrained/judge": lambda: train_judge(resources, progress),
        critic_part(settings.recipe): lambda: train_lstm_critic(resources, progress),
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
        by_first(lambda: _ensure_matches(resources))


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
        resources.folder.store("retrieval", lambda partial: neighbours.save(partial, resources.corpus.digest))


def ensure_matcher(resources: Resources, progress: Progress) -> None:
    ensure(resources.folder, "pretrained/vectors", lambda: fit_vectors(resources, progress))
    ensure(
        resources.folder,
        MATCHER,
        lambda: train_matcher(resources.corpus, resources.vectors, resources.settings, progress),
    )


def _ensure_matches(resources: Resources) -> None:
    if not resources.folder.has(MATCHES):
        matches = resources.matches
        resources.folder.store(MATCHES, lambda partial: matches.save(partial, resources.corpus.digest))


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
    return critic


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
    core = CascadeBatch(examples, Mix("length", resources), resources.device)
    chunks = np.array_split(np.arange(len(examples)), math.ceil(len(examples) / _CHUNK))
    responses = []
    for number, chunk in enumerate(progress.track("Sample for the critic", chunks, len(chunks))):
        core.reset(chunk, examples.rows[chunk, 0])
        play_masker(core, resources.masker, uniform(core.keep))
        temperature = 1.0 if varied and number % 3 == 2 else settings.temperature
        play_generator(core, resources.lstm, uniform(core.response), temperature)
        responses += core.episodes().responses
    return dict(zip(examples.rows[:, 0].tolist(), responses, strict=True))
