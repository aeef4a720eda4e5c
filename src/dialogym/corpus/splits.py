"""Keeping what is evaluated apart from what is trained on: splits, near copies, and pairs of another corpus."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dialogym.corpus.conversation import Conversation
from dialogym.corpus.corpus import Corpus, Ragged
from dialogym.corpus.text import fingerprint
from dialogym.errors import DialogymError

UNSPLIT = -1
_WANTED_PAIRS = 1250  # leaves 1,000 held-out queries once copies of training pairs are taken out
_MOST_SHARE = 0.15
_TELLING_CHARACTERS = 40  # a turn this long is not shared by chance
_LEAST_IN_A_TURN = 0.3  # one long query with two unlike answers is no copy
_FEWEST_SHARED = 5  # with fewer words, two people may well say the same by chance
_HASHES, _ROUNDS, _REACH = 32, 24, 2
_MARGIN = 0.15  # for the error of a similarity that is estimated from signatures
_COMPARED_AT_ONCE = 2**11


def split_key(conversation: Conversation) -> int:
    """Conversations of one key go to one split. Ready quadruples are split by their query."""
    return text_key(" ".join(conversation.turns[:1] if conversation.retrieved else conversation.turns))


def text_key(text: str) -> int:
    """64 bits that are equal for two copies of an utterance."""
    return int.from_bytes(hashlib.sha256(fingerprint(text).encode()).digest()[:8])


def assign_splits(given: np.ndarray, keys: np.ndarray, pair_counts: np.ndarray, share: float) -> np.ndarray:
    """Each conversation's place in `SPLITS`. It depends on the text alone: on neither the seed nor the order.

    `given` has the corpus's own, or `UNSPLIT`. Those are kept, and a split that it lacks is taken from its training
    conversations. Conversations with no split, beside a corpus that has its own, are divided as they would be alone.
    """
    named = set(np.unique(given).tolist())
    if not named & {0, UNSPLIT}:  # a lone test file, given as the corpus
        given, named = np.full_like(given, UNSPLIT), {UNSPLIT}
    splits = given.clip(min=0)
    for group in (0, UNSPLIT):
        pool = np.flatnonzero(given == group)
        total = pair_counts[pool].sum()
        wanted = max(share * total, min(_WANTED_PAIRS, _MOST_SHARE * total))
        for split in (2, 1):
            if len(pool) and wanted and (split not in named or (group == UNSPLIT and 0 in named)):
                pool = pool[np.argsort(keys[pool])[::-1]]
                last = min(np.searchsorted(pair_counts[pool].cumsum(), wanted), len(pool) - 1)
                taken = keys[pool] >= keys[pool[last]]
                splits[pool[taken]], pool = split, pool[~taken]
    return splits


def are_near_copies(
    tokens: Ragged, spellings: Sequence[str], pairs: np.ndarray, others: np.ndarray, similarity: float, width: int
) -> np.ndarray:
    """For each of `pairs`, whether the Jaccard similarity of its words to one of `others` is above `similarity`.

    `tokens` has each turn as places in `spellings`, and its first `width` count. Case and punctuation are ignored, and
    a word of the query is not that word of the response. The search may miss a copy, but checks each find exactly.
    """
    found = np.zeros(len(pairs), dtype=bool)
    if similarity >= 1 or not len(pairs) or not len(others):
        return found
    words = np.array([zlib.crc32(word.lower().encode()) * word[0].isalnum() for word in spellings], dtype=np.uint32)

    def words_of(turns: np.ndarray) -> np.ndarray:
        lengths = tokens.offsets[turns + 1] - tokens.offsets[turns]
        most = min(width, max(lengths.max(), 1))
        return words[tokens.padded(turns, most)] * (np.arange(most) < lengths[:, None])

    rng = np.random.default_rng(0)
    factors = rng.integers(2**31, size=_HASHES, dtype=np.uint32) * 2 + 1
    signatures = np.zeros((len(tokens), _HASHES), dtype=np.uint8)
    for turns in _blocks(np.diff(tokens.offsets).clip(max=width).argsort(kind="stable")):
        signatures[turns] = _min_hashes(words_of(turns), factors)

    shortlist = []
    for _ in range(_ROUNDS):
        near = _nearest(signatures[:, rng.permutation(_HASHES)[:4]], pairs, others)
        agree = np.add(*((signatures[pairs + side, None] == signatures[near + side]).sum(-1) for side in (0, 1)))
        rows, columns = np.nonzero(agree > (similarity - _MARGIN) * 2 * _HASHES)
        shortlist.append(rows * len(tokens) + near[rows, columns])
    for couples in _blocks(np.unique(np.concatenate(shortlist))):
        rows, near = np.divmod(couples, len(tokens))
        shared, either = np.stack([_overlap(words_of(pairs[rows] + side), words_of(near + side)) for side in (0, 1)], 1)
        alike = (shared.sum(0) > similarity * either.sum(0)) & (shared >= _LEAST_IN_A_TURN * either).all(0)
        found[rows[alike & (shared.sum(0) >= _FEWEST_SHARED)]] = True
    return found


def _blocks(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + _COMPARED_AT_ONCE] for start in range(0, len(values), _COMPARED_AT_ONCE)]


def _min_hashes(words: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """[turns, factors]. Two turns agree in a place as often as their Jaccard similarity says (MinHash)."""
    highest = np.zeros((len(factors), len(words)), dtype=np.uint32)
    for column in words.T.copy():
        np.maximum(highest, factors[:, None] * column, out=highest)
    return (highest.T >> 8).astype(np.uint8)


def _nearest(hashes: np.ndarray, pairs: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Those of `others` beside each pair, when sorted by their two turns' four `hashes` in turn: [pairs, 2 reach]."""
    spread = np.ascontiguousarray(hashes, dtype=np.uint16).view(np.uint64)[:, 0]
    keys = spread[:-1] << np.uint64(8) | spread[1:]
    ordered = others[keys[others].argsort(kind="stable")]
    places = np.searchsorted(keys[ordered], keys[pairs])[:, None] + np.arange(-_REACH, _REACH)
    return ordered[places.clip(0, len(others) - 1)]


def _overlap(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How many distinct words are in both rows, and how many in either: [2, rows]."""
    either = _distinct(np.hstack([first, second]))
    return np.stack([_distinct(first) + _distinct(second) - either, either])


def _distinct(words: np.ndarray) -> np.ndarray:
    return np.count_nonzero(np.diff(np.sort(words), prepend=np.uint32(0)), -1)


def without_dialogues(corpus: Corpus, dialogues: Iterable[Sequence[str]]) -> Corpus:
    """Without every training conversation that shares two turns in a row, or one long turn, with a dialogue.

    Case, spaces and punctuation are ignored. The result serves critics only: its retrievals would be stale.
    """
    keys = [[fingerprint(turn) for turn in turns] for turns in dialogues]
    couples = {couple for turns in keys for couple in pairwise(turns)}
    telling = {key for turns in keys for key in turns if len(key) >= _TELLING_CHARACTERS}
    own = [fingerprint(corpus.text(turn)) for turn in range(len(corpus.texts))]
    pairs = corpus.critic_pairs.tolist()
    shared = [p for p in pairs if (own[p], own[p + 1]) in couples or own[p] in telling or own[p + 1] in telling]
    kept = {
        name: corpus.pairs[name][~np.isin(corpus.first_turn[corpus.pairs[name]], corpus.first_turn[shared])]
        for name in ("train", "filtered")
    }
    counts = {"train": len(kept["train"]), "excluded": len(pairs) - sum(map(len, kept.values()))}
    return replace(corpus, pairs=corpus.pairs | kept, counts=corpus.counts | counts)


def without_pairs_of(corpus: Corpus, trained_on: Corpus) -> Corpus:
    """Without the held-out pairs that models pretrained on another corpus have seen."""

    def key(source: Corpus, pair: int) -> tuple[str, str]:
        return fingerprint(source.query(pair)), fingerprint(source.response(pair))

    seen = {key(trained_on, pair) for pair in trained_on.critic_pairs}
    pairs, counts, digest = dict(corpus.pairs), dict(corpus.counts), hashlib.sha256(corpus.digest.encode())
    for split in ("validation", "test"):
        pairs[split] = pairs[split][[key(corpus, pair) not in seen for pair in pairs[split]]]
        counts[f"{split}_seen_in_training"] += counts[split] - len(pairs[split])
        counts[split] = len(pairs[split])
        digest.update(pairs[split].tobytes())
        if counts[split] < 2:
            raise DialogymError(f"The models were pretrained on this corpus's {split} pairs. Add --from-scratch.")
    return replace(corpus, pairs=pairs, counts=counts, digest=digest.hexdigest())
