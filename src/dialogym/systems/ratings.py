"""People's ratings of a comparison's responses: what a rater is asked, the files, their merging and their agreement."""

import json
import os
import random
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import scipy
from pydantic import TypeAdapter, ValidationError

from dialogym.corpus.records import read_rows
from dialogym.corpus.text import join, tokenize
from dialogym.errors import DialogymError
from dialogym.runs.folder import file_stem
from dialogym.systems.records import ComparisonFolder

SCALE = {
    1: "hardly a valid response",
    2: "between 1 and 3",
    3: "valid, but not informative",
    4: "between 3 and 5",
    5: "informative: it deepens the topic or leads to a new one",
}


@dataclass(frozen=True)
class Rating:
    """One line of a rater's file. Of two lines about one response, the later counts."""

    comparison: str
    rater: str
    query: int
    """Its line in `queries.jsonl`, from 0."""
    response: str
    """As it was shown."""
    systems: list[str]
    """All those that gave this response."""
    score: int
    origin: str = ""
    """Drawn when the rater began. It tells two people of one name apart."""


_RATING = TypeAdapter(Rating)


class Ratings:
    def __init__(self, folder: ComparisonFolder) -> None:
        self._folder, self._queries = folder, len(folder.queries())
        self.responses = {r.name: [join(tokenize(text)) for text in r.responses] for r in folder.records()}
        """All in one style, or a corpus's own spacing and capitals would give its responses away."""
        self._origins: dict[str, str] = {}
        self._scores: dict[tuple[str, int], dict[str, int]] = defaultdict(dict)
        self._lines: list[Rating] = []
        for file in sorted(folder.path.glob("ratings/*.jsonl")):
            for rating in self._read(file):
                self._count(rating)

    def questions(self, rater: str, query: int, systems: Sequence[str]) -> dict[str, list[str]]:
        """Each distinct response with its systems, in an order of this rater's and this query's own."""
        found: dict[str, list[str]] = defaultdict(list)
        for name in systems:
            found[self.responses[name][query]].append(name)
        order = sorted(found)
        random.Random(f"{self._folder.identity}/{rater}/{query}").shuffle(order)
        return {response: found[response] for response in order}

    def given(self, rater: str, query: int, systems: Sequence[str]) -> int | None:
        """The rater's score of the response of these systems, if it is in for them all."""
        scores = [self._scores[name, query].get(rater) for name in systems]
        return None if None in scores else scores[0]

    def add(self, rater: str, query: int, systems: list[str], score: int) -> None:
        response, origin = self.responses[systems[0]][query], self._origins.get(rater, uuid.uuid4().hex[:12])
        self._store([Rating(self._folder.identity, rater, query, response, systems, score, origin)])

    def merge(self, files: Sequence[Path]) -> int:
        """Take in other raters' files, or nothing if one is refused. Gives the number of new ratings."""
        new, origins = list[Rating](), dict(self._origins)
        for file in files:
            known = Counter(map(repr, self._lines + new))  # a line may come twice, where a rater changed back
            for rating in self._read(file):
                if origins.setdefault(rating.rater, rating.origin) != rating.origin:
                    raise DialogymError(
                        f"{file} is by another rater called {rating.rater} than the one that is in already. "
                        'Change the name after "rater" on each of its lines.'
                    )
                known[repr(rating)] -= 1
                new += [rating] if known[repr(rating)] < 0 else []
        self._store(new)
        return len(new)

    def latest(self, file: Path | None = None) -> list[Rating]:
        """Each rater's last word on each response, in all the files or in one."""
        lines = self._read(file) if file else self._lines
        return list({(rating.rater, rating.query, rating.response): rating for rating in lines}.values())

    def file_of(self, rater: str) -> Path:
        return self._folder.path / "ratings" / f"{file_stem(rater)}.jsonl"

    @property
    def raters(self) -> list[str]:
        return sorted({rating.rater for rating in self._lines})

    def means(self, system: str) -> np.ndarray:
        """The raters' mean for each query; NaN where none has rated the system."""
        scores = (self._scores[system, query].values() for query in range(self._queries))
        return np.array([fmean(given) if given else np.nan for given in scores])

    def agreement(self) -> float | None:
        items: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        for (system, query), scores in self._scores.items():
            items[query, self.responses[system][query]] |= scores
        return krippendorff_alpha(list(scores.values()) for scores in items.values())

    def _count(self, rating: Rating) -> None:
        self._lines.append(rating)
        self._origins[rating.rater] = rating.origin
        for name in rating.systems:
            # A user's file of responses may have been replaced since it was rated.
            if name in self.responses and self.responses[name][rating.query] == rating.response:
                self._scores[name, rating.query][rating.rater] = rating.score

    def _store(self, ratings: Sequence[Rating]) -> None:
        for rating in ratings:
            file = self.file_of(rating.rater)
            file.parent.mkdir(exist_ok=True)
            with file.open("a", encoding="utf-8") as stream:
                # The break comes first, in case an editor has left none at the end.
                stream.write(("\n" if stream.tell() else "") + json.dumps(asdict(rating), ensure_ascii=False))
                stream.flush()
                os.fsync(stream.fileno())
            self._count(rating)

    def _read(self, file: Path) -> Iterator[Rating]:
        for place, value in read_rows(file, ["rater"]):
            try:
                rating = _RATING.validate_python(value)
            except ValidationError:
                raise DialogymError(f"{place}: this is not a rating that the rate command wrote.") from None
            if rating.comparison != self._folder.identity:
                raise DialogymError(f"{place}: this rating is of another comparison than {self._folder.path}.")
            if rating.score not in SCALE or rating.query not in range(self._queries):
                raise DialogymError(f"{place}: the score must be 1 to 5, and the query 0 to {self._queries - 1}.")
            yield rating


def krippendorff_alpha(items: Iterable[Sequence[float]]) -> float | None:
    """On an interval scale, from each item's ratings: 1 is full agreement and 0 is chance.

    None unless some item was rated twice and the ratings vary.
    """
    shared = [np.array(scores, dtype=np.float64) for scores in items if len(scores) > 1]
    if not shared or np.ptp(every := np.concatenate(shared)) == 0:
        return None
    within = sum(len(scores) * scores.var(ddof=1) for scores in shared) / len(every)
    return float(1 - within / every.var(ddof=1))


def sign_test(first: np.ndarray, second: np.ndarray) -> dict[str, float]:
    """Two-sided, over the queries that have both scores; NaN stands for none. Ties are left out."""
    wins, losses, ties = (int(outcome.sum()) for outcome in (first > second, first < second, first == second))
    p_value = float(scipy.stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    return {"wins": wins, "losses": losses, "ties": ties, "p": p_value}
