"""Training the response weight alone, with the paper's Figure 3, and testing it as a detector of keywords."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.agents.pretraining import check_response_weight
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.records import read_rows
from dialogym.corpus.text import split_cased, tokenize
from dialogym.errors import DialogymError
from dialogym.files import new_folder, read_json, write_json
from dialogym.metrics.significance import Draws, Resampling
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.response_weight import ResponseWeight, train_response_weight
from dialogym.models.tokens import encode, pad
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.reports.plots import png, word_curves
from dialogym.rewards.files import Line
from dialogym.runs.folder import require_unused, write_config
from dialogym.settings import Settings
from dialogym.systems.ts2s import TransformerGenerator

TOP = 4
_QUERY, _RESPONSE = "Orange or gold, pick one", "Orange. Easy choice"  # those of the paper's figure
_COMMON_WORDS = 50


def top_words(words: Sequence[str], scores: Sequence[float] | np.ndarray) -> set[str]:
    """The best distinct ones, in lower case. A tie goes to the earlier word, and a score of −inf rules a word out."""
    order = np.argsort(-np.asarray(scores, dtype=np.float64), kind="stable")
    return set(list(dict.fromkeys(words[place].lower() for place in order if scores[place] > -np.inf))[:TOP])


def keyword_figures(found: Sequence[Collection[str]], wanted: Sequence[Collection[str]]) -> dict[str, Draws]:
    """In percent, micro-averaged over the texts."""
    keys = [{word.lower() for word in words} for words in wanted]
    counts = np.array([[len(key.intersection(own)), len(own), len(key)] for own, key in zip(found, keys, strict=True)])
    resampling, (hits, given, right) = Resampling(len(counts)), counts.T
    return {
        "precision": resampling.ratio(100 * hits, given),
        "recall": resampling.ratio(100 * hits, right),
        "f1": resampling.ratio(200 * hits, given + right),
    }


def train_keywords(path: Path, settings: Settings, progress: Progress) -> None:
    """The folder is what `--response-weight` takes. It also has `figure3.png`, and the word counts for the rules."""
    require_unused(path)
    check_response_weight(settings)
    device, words = pick_device(settings.device), split_cased(_QUERY)
    corpus = cached_corpus(settings, progress=progress)
    path.mkdir(parents=True, exist_ok=True)  # before the training, which a bad path would otherwise waste
    curves: dict[str, Sequence[float]] = {}

    def watch(weight: ResponseWeight, step: int) -> None:
        if step in (max(settings.weight_steps // 10, 1), settings.weight_steps):
            curves[f"response weight, step {step:,}"] = weight.eval().of_words([words])[0].tolist()
            weight.train()

    weight = train_response_weight(corpus, settings, device, progress, watch)
    rival = _transformer(corpus, settings, progress)
    ids = (encode(corpus.vocabulary, [text], len(words), device) for text in (_QUERY, _RESPONSE))
    curves["a transformer's encoder-decoder attention"] = rival.attention(*ids).tolist()
    turns = np.unique([corpus.critic_pairs, corpus.critic_pairs + 1]).tolist()
    with new_folder(path) as partial:
        weight.save(partial)
        write_config(partial, settings)
        write_json(partial / "counts.json", Counter(word for turn in turns for word in tokenize(corpus.text(turn))))
        (partial / "figure3.png").write_bytes(png(word_curves(words, curves)))


def _transformer(corpus: Corpus, settings: Settings, progress: Progress) -> TransformerGenerator:
    """TS2S, trained for a fifth as many steps as the response weight, for the figure alone."""
    rng, pairs, device = seed_stage(settings.seed, "figure"), corpus.split("train"), pick_device(settings.device)
    with progress.single("Fit word vectors"):
        network = TransformerGenerator.of(settings, WordVectors.fit(corpus, settings.embedding_size).to(device))
    draws = Batches(np.diff(corpus.tokens.offsets)[pairs + 1], 32, rng)

    def loss() -> Any:
        drawn = pairs[next(draws)]
        query, response = (pad(ids(drawn).tolist(), device) for ids in (corpus.query_ids, corpus.response_ids))
        return -network.likelihood(network.start(query), response).sum() / (len(drawn) + response.count_nonzero())

    budget: dict[str, Any] = {"steps": max(settings.weight_steps // 5, 1), "rate": settings.pretraining_rate}
    fit(network, loss, draws, stage="Train a transformer", clip_norm=settings.clip_norm, progress=progress, **budget)
    return network


def read_keywords(file: str) -> tuple[list[list[str]], list[list[str]]]:
    """Each text's words, and its keywords. Where the text is not split at its punctuation already, it is here."""
    rows = []
    for place, value in read_rows(file, ["text"]):
        if not isinstance(value, dict):
            raise DialogymError(f'{place}: expected an object with "text" and "keywords".')
        row = Line(place, [], {key.strip().lower(): item for key, item in value.items()})
        rows.append((row.text("text"), row.texts("keywords")))
    if not rows:
        raise DialogymError(f'{file} is empty. Each line must be an object with "text" and "keywords".')
    return [_words(text) for text, _ in rows], [keywords for _, keywords in rows]


def _words(text: str) -> list[str]:
    return [part for word in text.split() for part in (split_cased(word) if _is_followed(word) else [word])]


def _is_followed(word: str) -> bool:
    return word[-1] in ".,;:!?" and word.rstrip(".,;:!?").isalpha()


def evaluate_keywords(
    folder: Path, weight: ResponseWeight, texts: list[list[str]], wanted: list[list[str]]
) -> dict[str, Any]:
    """Top-four precision, recall and F1 of the weights, of two ways to help them, and of plain rules.

    A content word has three or more letters and nothing else, and is not among the corpus's commonest.
    """
    counts = Counter(read_json(folder / "counts.json")) if (folder / "counts.json").is_file() else Counter[str]()
    common, rng = {word for word, _ in counts.most_common(_COMMON_WORDS)}, np.random.default_rng(0)
    total = counts.total()

    def is_content(word: str) -> bool:
        return word.isalpha() and len(word) > 2 and word not in common

    def length_and_rarity(word: str) -> float:
        return len(word) * math.log((total + 2) / (counts[word] + 1))

    # Which words may be chosen, and the score of one from itself and its weight.
    ways: dict[str, tuple[Callable[[str], bool], Callable[[str, float], float]]] = {
        "response weight alone (Eq. 4)": (bool, lambda _, weight: weight),
        "  of content words": (is_content, lambda _, weight: weight),
        "  its root × length × rarity": (is_content, lambda word, weight: math.sqrt(weight) * length_and_rarity(word)),
        "rule: random words": (bool, lambda *_: rng.random()),
        "rule: random content words": (is_content, lambda *_: rng.random()),
        "rule: the rarest words": (str.isalpha, lambda word, _: -counts[word]),
        "rule: the longest words": (str.isalpha, lambda word, _: len(word)),
        "rule: length × rarity": (is_content, lambda word, _: length_and_rarity(word)),
    }
    weighed, results = list(zip(texts, weight.of_words(texts), strict=True)), {}
    for name, (is_allowed, score) in ways.items():
        found = []
        for words, weights in weighed:
            rows = zip(map(str.lower, words), weights, strict=True)
            found.append(top_words(words, [score(word, own) if is_allowed(word) else -math.inf for word, own in rows]))
        figures = keyword_figures(found, wanted)
        results[name] = {key: draws.value for key, draws in figures.items()} | {"interval": figures["f1"].interval}
    return results
