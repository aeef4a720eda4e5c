"""How varied responses are, and how far they agree with a reference."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from sacrebleu import BLEU

from dialogym.corpus.text import tokenize

Words = Sequence[Hashable]


def ngrams(words: Words, order: int) -> list[tuple[Hashable, ...]]:
    return list(zip(*(words[start:] for start in range(order)), strict=False))


def distinct(responses: Sequence[Words], order: int) -> float:
    """dist-n as Cai et al. define it: distinct n-grams over the number of tokens."""
    found = {ngram for words in responses for ngram in ngrams(words, order)}
    return len(found) / max(sum(map(len, responses)), 1)


def unique_share(responses: Sequence[Words]) -> float:
    """Distinct responses over all responses."""
    return len(set(map(tuple, responses))) / max(len(responses), 1)


def surprisal(responses: Sequence[Sequence[str]], counts: Mapping[str, int]) -> list[float]:
    """Each response's sum of −log₂ p(word), with p from `counts`. A word that was never counted counts once."""
    total = sum(counts.values())
    return [math.fsum(math.log2(total / counts.get(word, 1)) for word in words) for words in responses]


def repeated_share(words: Words, order: int) -> float:
    """The share of a response's n-grams that occurred earlier in it."""
    found = ngrams(words, order)
    return 1 - len(set(found)) / len(found) if found else 0.0


def echo_share(response: Words, query: Words) -> float:
    """The share of a response's bigrams that are in its query."""
    found, asked = ngrams(response, 2), set(ngrams(query, 2))
    return sum(bigram in asked for bigram in found) / max(len(found), 1)


def spaced(text: str) -> str:
    """The text as our tokens with spaces between them, which is what sacrebleu is given."""
    return " ".join(tokenize(text))


def corpus_bleu(responses: Sequence[str], references: Sequence[str], order: int) -> float:
    """From 0 to 100, as papers print it."""
    bleu = BLEU(tokenize="none", force=True, max_ngram_order=order)
    return bleu.corpus_score([*map(spaced, responses)], [[*map(spaced, references)]]).score


def bleu_statistics(responses: Sequence[str], references: Sequence[str]) -> np.ndarray:
    """What each response adds to corpus BLEU: its length, the reference's, and 4 matches and 4 totals."""
    bleu = BLEU(tokenize="none", force=True, effective_order=True)
    scores = (
        bleu.sentence_score(spaced(ours), [spaced(theirs)]) for ours, theirs in zip(responses, references, strict=True)
    )
    return np.array([[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores])


def bleu_of(statistics: np.ndarray, order: int) -> float:
    """`corpus_bleu`, from the sum of some responses' statistics."""
    length, wanted, *counts = statistics.astype(int).tolist()
    return BLEU.compute_bleu(counts[:order], counts[4 : 4 + order], length, wanted, "exp", max_ngram_order=order).score


def outcomes(kept: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each word: 0 if rightly blanked, 1 if wrongly blanked, 2 if wrongly kept, 3 if rightly kept."""
    return 2 * kept.astype(np.int64) + wanted


def outcome_figures(counts: np.ndarray) -> dict[str, np.ndarray]:
    """From how many words have each outcome: [..., 4]."""
    blanked, missed, wrong, hits = np.moveaxis(counts, -1, 0)
    return {
        "precision": hits / np.maximum(hits + wrong, 1),
        "recall": hits / np.maximum(hits + missed, 1),
        "f1": 2 * hits / np.maximum(2 * hits + wrong + missed, 1),
        "accuracy": (hits + blanked) / np.maximum(counts.sum(-1), 1),
    }


def skeleton_figures(kept: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """Micro-averaged over words: each argument has one bool for every word of every retrieved response."""
    counts = np.bincount(outcomes(kept, wanted), minlength=4)
    return {name: float(value) for name, value in outcome_figures(counts).items()}
