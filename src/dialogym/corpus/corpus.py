"""A prepared corpus: its turns as text and ids, and the pairs of each split."""

import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, takewhile
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from dialogym.corpus.conversation import CONTEXT_TURNS
from dialogym.corpus.text import END, Vocabulary
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest

SPLITS = ("train", "validation", "test")
FORMAT_VERSION = 1
NOTHING = -1
"""Stands for the pair of a search that found none. Its query and response are empty."""
EARLIER_WORDS = 8
"""The models read the two turns before a query as so many of their rarest words."""
_EARLIER_TURNS, _IN_MEMORY = 2, 2**22


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_ids(cls, rows: Iterable[Sequence[int]], folder: Path | None = None) -> "Ragged":
        writer = RaggedWriter("i", folder)
        for row in rows:
            writer.add([*row], [len(row)])
        return writer.finish()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def extended(self, rows: Sequence[Sequence[int]]) -> "Ragged":
        more = np.fromiter(chain.from_iterable(rows), self.values.dtype)
        ends = self.offsets[-1] + np.cumsum([*map(len, rows)])
        return Ragged(np.append(self.values, more), np.append(self.offsets, ends))

    def padded(self, rows: np.ndarray, width: int) -> np.ndarray:
        """The first `width` values of each row, then zeros: int64 [*rows.shape, width]."""
        places = self.offsets[rows][..., None] + np.arange(width)
        real = places < self.offsets[rows + 1][..., None]
        return np.where(real, self.values[np.where(real, places, 0)], 0).astype(np.int64)


class RaggedWriter:
    """Takes a few rows at a time. Many values go to a nameless file in `folder`, and come back memory-mapped."""

    def __init__(self, typecode: str, folder: Path | None = None) -> None:
        self._values, self._offsets, self._written = array(typecode), array("q", [0]), 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def add(self, values: bytes | list[int], lengths: Iterable[int]) -> None:
        """Some rows, given as all their values in one run. Bytes are for a writer of bytes."""
        self._offsets.extend(accumulate(lengths, initial=self._offsets.pop()))
        self._values += array(self._values.typecode, values)
        if len(self._values) > _IN_MEMORY:
            self._spill()

    def finish(self) -> Ragged:
        with self._file:
            if not self._written:
                return Ragged(np.asarray(self._values), np.asarray(self._offsets))
            self._spill()
            values = np.memmap(self._file, self._values.typecode, "r+", shape=self._written)
            return Ragged(np.asarray(values), np.asarray(self._offsets))

    def _spill(self) -> None:
        self._file.write(self._values)
        self._file.flush()
        self._written += len(self._values)
        del self._values[:]


@dataclass(frozen=True)
class Corpus:
    """A pair is known by the number of its query's turn; its response is the next turn."""

    texts: Ragged
    tokens: Ragged
    first_turn: np.ndarray
    """For each turn, the first turn of its conversation."""
    pairs: dict[str, np.ndarray]
    """By split. `filtered` has the training pairs that are too long or short for the agents."""
    vocabulary: Vocabulary
    stop_words: frozenset[str]
    max_length: int
    counts: dict[str, int]
    digest: str
    """Changes with the text and the pairs, which are all that retrieval depends on."""
    ready_quadruples: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), dtype=np.int64))
    """Rows of (pair, retrieved pair) that came with the corpus; `NOTHING` for a retrieved pair that is left out."""

    def split(self, name: str) -> np.ndarray:
        if name not in SPLITS:
            raise DialogymError(f"There is no split called {name!r}. The splits are {', '.join(SPLITS)}.")
        return self.pairs[name]

    @property
    def critic_pairs(self) -> np.ndarray:
        """The training pairs of any length."""
        return np.concatenate([self.pairs["train"], self.pairs["filtered"]])

    def text(self, turn: int) -> str:
        return self.texts[turn].tobytes().decode()

    def query(self, pair: int) -> str:
        return "" if pair == NOTHING else self.text(pair)

    def response(self, pair: int) -> str:
        return "" if pair == NOTHING else self.text(pair + 1)

    def context(self, pair: int) -> list[str]:
        """The turns before the query, oldest first. They start after any empty turn, which marks a gap or a branch."""
        turns = map(self.text, reversed(range(max(self.first_turn[pair], pair - CONTEXT_TURNS), pair)))
        return list(takewhile(bool, turns))[::-1]

    def query_ids(self, pairs: np.ndarray) -> np.ndarray:
        """[pairs, max_length], padded."""
        return self.tokens.padded(np.maximum(pairs, 0), self.max_length) * (pairs != NOTHING)[:, None]

    def response_ids(self, pairs: np.ndarray) -> np.ndarray:
        """[pairs, max_length], padded."""
        return self.tokens.padded(pairs + 1, self.max_length) * (pairs != NOTHING)[:, None]

    def earlier_ids(self, pairs: np.ndarray) -> np.ndarray:
        """[pairs, EARLIER_WORDS], padded. They are from the last turns of `context`."""
        turns = pairs[:, None] - 1 - np.arange(_EARLIER_TURNS)
        is_own = (turns >= self.first_turn[pairs, None]) & (self.texts.offsets[turns + 1] > self.texts.offsets[turns])
        ids = self.tokens.padded(turns.clip(min=0), self.max_length) * is_own.cumprod(1)[..., None]
        return _rarest(ids.reshape(len(pairs), _EARLIER_TURNS * self.max_length))

    def earlier_ids_of(self, dialogues: Sequence[Sequence[str]]) -> np.ndarray:
        """The same for dialogues that are not the corpus's, each of which ends with its query."""
        ids = np.zeros((len(dialogues), _EARLIER_TURNS, self.max_length), dtype=np.int64)
        for rows, turns in zip(ids, dialogues, strict=True):
            for row, turn in zip(rows, takewhile(bool, turns[-2::-1]), strict=False):
                own = self.vocabulary.encode(turn)[: self.max_length]
                row[: len(own)] = own
        return _rarest(ids.reshape(len(dialogues), _EARLIER_TURNS * self.max_length))

    def with_talks(self, talks: Sequence[Sequence[str]]) -> tuple["Corpus", np.ndarray]:
        """A copy with more conversations, which are in no split, and the last pair of each."""
        sizes, turns = np.array([*map(len, talks)]), [turn for talk in talks for turn in talk]
        ends, ids = len(self.texts) + sizes.cumsum(), [*map(self.vocabulary.encode, turns)]
        for query in ends - 2 - len(self.texts):  # of a long one, the agents read the end
            ids[query] = ids[query][-self.max_length :]
        texts, tokens = self.texts.extended([turn.encode() for turn in turns]), self.tokens.extended(ids)
        first_turn = np.append(self.first_turn, (ends - sizes).repeat(sizes))
        return replace(self, texts=texts, tokens=tokens, first_turn=first_turn), ends - 2

    def save(self, folder: Path) -> None:
        arrays = {
            "texts": self.texts.values,
            "text_offsets": self.texts.offsets,
            "tokens": self.tokens.values,
            "token_offsets": self.tokens.offsets,
            "first_turn": self.first_turn,
            **self.pairs,
        }
        if "ready_quadruples" in self.counts:
            arrays["ready_quadruples"] = self.ready_quadruples
        for name, values in arrays.items():
            np.save(folder / f"{name}.npy", values)
        self.vocabulary.save(folder)
        write_manifest(
            folder / "corpus.json",
            "corpus",
            FORMAT_VERSION,
            stop_words=sorted(self.stop_words),
            max_length=self.max_length,
            counts=self.counts,
            digest=self.digest,
        )

    @classmethod
    def load(cls, folder: Path) -> "Corpus":
        manifest = read_manifest(folder / "corpus.json", "corpus", FORMAT_VERSION)
        return cls(
            Ragged(_load_array(folder, "texts"), _load_array(folder, "text_offsets")),
            Ragged(_load_array(folder, "tokens"), _load_array(folder, "token_offsets")),
            _load_array(folder, "first_turn"),
            {name: _load_array(folder, name) for name in (*SPLITS, "filtered")},
            Vocabulary.load(folder),
            frozenset(manifest["stop_words"]),
            manifest["max_length"],
            manifest["counts"],
            manifest["digest"],
            *([_load_array(folder, "ready_quadruples")] if "ready_quadruples" in manifest["counts"] else []),
        )


def distinct(ids: np.ndarray) -> np.ndarray:
    """Each row's words once, in any order, with 0 for the rest."""
    ordered = np.sort(ids, -1)
    ordered[..., 1:] *= ordered[..., 1:] != ordered[..., :-1]
    return ordered


def _rarest(ids: np.ndarray) -> np.ndarray:
    """Each row's highest distinct ids, since a vocabulary has the commonest words first."""
    return -np.sort(-distinct(np.pad(ids * (ids > END), ((0, 0), (EARLIER_WORDS, 0)))))[:, :EARLIER_WORDS]


def _load_array(folder: Path, name: str) -> np.ndarray:
    with reading_arrays(folder / f"{name}.npy") as path:
        return np.asarray(np.load(path, mmap_mode="r"))


@contextmanager
def reading_arrays(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise DialogymError(
            f"{path} is damaged or missing ({error}). If its folder is a cache, delete the folder."
        ) from error
