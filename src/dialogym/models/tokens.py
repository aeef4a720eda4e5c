"""Batches of token ids. A batch is int64 [rows, width], with `PAD` after each row's tokens."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.text import BLANK, END, PAD, Vocabulary

MOST_TOKENS = 256
"""Text that is encoded for scoring is cut here."""


def pad(rows: Sequence[Sequence[int]], device: torch.device | str = "cpu") -> Tensor:
    ids = np.full((len(rows), max([1, *map(len, rows)])), PAD, dtype=np.int64)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return torch.from_numpy(ids).to(device)


def encode(vocabulary: Vocabulary, texts: Sequence[str], most: int, device: torch.device | str = "cpu") -> Tensor:
    """The last `most` tokens of each text."""
    return pad([vocabulary.encode(text)[-most:] for text in texts], device)


def lengths(ids: Tensor) -> Tensor:
    return (ids != PAD).sum(-1)


def trim(ids: Tensor) -> Tensor:
    """Without the columns that are all padding, but for one. On a GPU they cost less than the wait to count them."""
    if ids.device.type != "cpu":
        return ids
    return ids[:, : max(int((ids != PAD).any(0).sum()), 1)]


def apply_mask(retrieved_response: Tensor, keep: Tensor) -> Tensor:
    """The skeleton (Cai et al., Eq. 3): `BLANK` for each word that is not kept."""
    return torch.where(keep | (retrieved_response == PAD), retrieved_response, BLANK)


def with_end(response: Tensor) -> Tensor:
    """The actions that write a response: its tokens, then `END` unless it fills the whole width."""
    places = torch.arange(response.shape[1], device=response.device)
    return torch.where(places == lengths(response)[:, None], END, response)


def actions_of(response: Tensor) -> Tensor:
    """The same, one column wider, so that every response has its `END`."""
    return with_end(torch.nn.functional.pad(response, (0, 1)))


def occurs_in(ids: Tensor, other: Tensor) -> Tensor:
    """Whether each token of `ids` is in the same row of `other`: bool, shaped like `ids`."""
    return (ids[:, :, None] == other[:, None, :]).any(-1) & (ids != PAD)


def first_occurrences(ids: Tensor) -> Tensor:
    """True where a row has a token for the first time, so that the row can be read as a set."""
    return ~(ids[:, :, None] == ids[:, None, :]).tril(-1).any(-1) & (ids != PAD)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids both begin with."""
    return sum(takewhile(bool, map(eq, first, second)))
