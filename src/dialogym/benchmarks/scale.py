"""The benchmark of scale: from a large file of pairs to its quadruples."""

import json
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.retrieval import Neighbours, SimilarTurns, Words, by_response, find_quadruples
from dialogym.corpus.text import split_cased
from dialogym.progress import Progress
from dialogym.reports.display import PlainLines
from dialogym.settings import Settings

_SAMPLED = 1000


def measure(pairs: int, progress: Progress) -> dict[str, Any]:
    """At a tenth of `pairs`, and at all of them. Each has a new process, so that its peak memory is its own."""
    results = {}
    for name, size in (("tenth", pairs // 10), ("whole", pairs)):
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(Path(folder) / "pairs.jsonl", size, progress)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name] = pool.submit(_prepare, Path(folder)).result()
    return results | {"ratio": results["whole"]["seconds"] / results["tenth"]["seconds"]}


def write_corpus(path: Path, pairs: int, progress: Progress) -> None:
    """Each turn is a walk of 2 to 24 tokens over the built-in corpus's word pairs, as often as they occur there."""
    ids: dict[str, int] = defaultdict(lambda: len(ids), {"": 0})
    turns = (split_cased(turn) for chat in read_conversations(Settings()) for turn in chat.turns)
    text = np.array([ids[word] for turn in turns if len(turn) <= 24 for word in ("", *turn)] + [0])
    followers, counts = text[1:][text[:-1].argsort(kind="stable")], np.bincount(text[:-1])
    starts, spellings, rng = counts.cumsum() - counts, list(ids), np.random.default_rng(0)
    progress.start(f"Make up {pairs:,} pairs", pairs)
    with path.open("w", encoding="utf-8") as file:
        while pairs:
            walks = np.zeros((20000, 26), dtype=np.int64)
            for place in range(1, 26):
                walks[:, place] = followers[starts[walks[:, place - 1]] + rng.integers(counts[walks[:, place - 1]])]
            lengths = (walks[:, 1:] == 0).argmax(1)
            rows = zip(walks[lengths >= 2].tolist(), lengths[lengths >= 2].tolist(), strict=True)
            made = [" ".join(spellings[word] for word in walk[1 : length + 1]) for walk, length in rows]
            couples = list(zip(made[::2], made[1::2], strict=False))[:pairs]
            file.writelines(json.dumps(couple) + "\n" for couple in couples)
            pairs -= len(couples)
            progress.advance(len(couples))


def _prepare(folder: Path) -> dict[str, float]:
    import resource  # not on Windows

    settings, progress, started = Settings(data=[str(folder / "pairs.jsonl")]), PlainLines(), time.perf_counter()
    (stored := folder / "stored").mkdir()
    build_corpus(read_conversations(settings), settings, None, progress, folder).save(stored)
    corpus = Corpus.load(stored)
    words = Words(corpus, progress, folder)
    quadruples = by_response(corpus, words, settings, progress, folder)
    Neighbours(quadruples[:0], quadruples).save(stored, corpus.digest)
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    sampled = np.random.default_rng(0).permutation(corpus.split("train"))[:_SAMPLED]
    exact = find_quadruples(sampled, words, SimilarTurns(corpus, words, 1, exact=True), settings)
    found = quadruples[np.isin(quadruples[:, 0], sampled)]
    same = {*map(tuple, found.tolist())} & {*map(tuple, exact.tolist())}
    return {
        "pairs": corpus.counts["pairs"],
        "seconds": seconds,
        "memory_gb": peak / 1e9 * (1 if sys.platform == "darwin" else 1024),
        "disk_gb": sum(file.stat().st_size for file in stored.iterdir()) / 1e9,
        "quadruples": len(quadruples),
        "share_of_exact": len(found) / max(len(exact), 1),
        "same_as_exact": len(same) / max(len(exact), 1),
    }
