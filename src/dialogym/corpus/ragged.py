"""Rows of unequal length in one flat array."""

import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

_IN_MEMORY = 2**22


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of_ids(cls, rows: Iterable[Sequence[int]], folder: Path | None = None) -> "Ragged":
        return RaggedWriter("i", folder).extend(rows).finish()

    @classmethod
    def of_bytes(cls, rows: Iterable[bytes]) -> "Ragged":
        return RaggedWriter("B").extend(rows).finish()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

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

    def append(self, row: Iterable[int]) -> None:
        self.add(values := [*row], [len(values)])

    def extend(self, rows: Iterable[Iterable[int]]) -> "RaggedWriter":
        for row in rows:
            self.append(row)
        return self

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
