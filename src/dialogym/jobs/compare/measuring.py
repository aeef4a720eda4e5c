"""The measurements of each response that need a model or the corpus. They are kept in the system's record."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from dialogym.corpus.text import tokenize
from dialogym.files import digest
from dialogym.jobs.compare.judges import Judge, critic_digest
from dialogym.jobs.compare.recording import Queries
from dialogym.jobs.compare.vectors import Embedder, choose_vectors
from dialogym.metrics.embedding import average_similarity, extrema_similarity
from dialogym.metrics.wording import surprisal
from dialogym.runs.records import Record
from dialogym.systems.settings import OWN
from dialogym.systems.workshop import Workshop

__all__ = ["Measuring", "critic_digest"]


class Measuring:
    def __init__(self, workshop: Workshop, queries: Queries, names: list[str]) -> None:
        self._shop, self._queries = workshop, queries
        self._vectors, self._open_vectors = choose_vectors(workshop, names)
        main, *others = (Judge(name, workshop, queries) for name in workshop.settings.judges)
        self._judges = {"critic": main} | {f"critic_{number}": judge for number, judge in enumerate(others, 2)}
        file = workshop.settings.word_vectors
        self.instruments: dict[str, Any] = {
            "judge": main.name,
            "judge_digest": main.digest,
            "judges": {
                key: {"name": judge.name or OWN, "digest": judge.digest, "kinship": judge.kinship()}
                for key, judge in self._judges.items()
            },
            "judged_queries": min(workshop.settings.judged_queries or len(queries), len(queries)),
            "word_vectors": self._vectors,
            "word_vectors_digest": digest(Path(file).expanduser()) if file else self._vectors,
        }

    def judge(self, records: Sequence[Record]) -> None:
        """Score all that `complete` will need, in one stage for each judge."""
        for judge in self._judges.values():
            if unknown := [record.responses for record in records if not self._known(record, judge)]:
                judge.learn(unknown)

    def complete(self, record: Record) -> bool:
        """Measure the record, unless these very instruments have. Says whether it changed."""
        before, responses = dict(record.instruments), record.responses
        judged = {key: self._known(record, judge) or judge.chances(responses) for key, judge in self._judges.items()}
        record.measures = {key: value for key, value in record.measures.items() if "critic" not in key} | judged
        if before.get("word_vectors_digest") != self.instruments["word_vectors_digest"]:
            embed = self._embedder
            pairs = [(embed(text), embed(row["reference"])) for text, row in zip(responses, self._queries, strict=True)]
            record.measures["embedding_average"] = [average_similarity(*pair) for pair in pairs]
            record.measures["embedding_extrema"] = [extrema_similarity(*pair) for pair in pairs]
            record.measures["surprisal"] = surprisal([*map(tokenize, responses)], self._word_counts)
        record.instruments = self.instruments
        return before != self.instruments

    def _known(self, record: Record, judge: Judge) -> list[float]:
        """What the record has from this judge, if that covers the judged queries."""
        count, before = self.instruments["judged_queries"], record.instruments
        for key, earlier in before.get("judges", {"critic": {"digest": before.get("judge_digest")}}).items():
            if earlier["digest"] == judge.digest and len(record.measures[key]) >= count:
                return record.measures[key][:count]
        return []

    @cached_property
    def _embedder(self) -> Embedder:
        return self._open_vectors()

    @cached_property
    def _word_counts(self) -> Counter[str]:
        corpus = self._shop.corpus
        return Counter(word for pair in corpus.split("train") for word in tokenize(corpus.response(pair)))
