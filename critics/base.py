"""What every critic offers, and the two equations that are built on its scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self
from zlib import crc32

import torch
from torch import Tensor

from dialogym.corpus.text import PAD, Vocabulary
from dialogym.models.network import Network
from dialogym.models.tokens import MOST_TOKENS

Dialogues = Sequence[Sequence[str]]
UNREAD = 4.0
"""What it costs a reply that none of it is read. A good reply and a random one differ by about as much."""


class Critic(Network):
    """Scores how well a response answers a dialogue. It reads text, so it suits any policy's vocabulary."""

    turns: int = 1
    """How many of a dialogue's last turns it reads."""
    usual_rate: float
    """A learning rate that suits this kind of critic."""
    longest: int | None = None
    """The most tokens of a response that it trains on."""

    @property
    def origin(self) -> str:
        """The pretrained model that it reads with, or else a checksum of its weights."""
        weights = (each.cpu().numpy().tobytes() for each in self.state_dict().values())
        return self.sizes.get("model") or f"{self.kind} {crc32(b''.join(weights)):08x}"

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        """Scores [B, K] of the K candidates of each dialogue, whose last turn is the query.

        With `in_batch`, more columns follow: the scores of other rows' first candidates. Unless a subclass can pair
        them cheaply, a row meets only that of the row before it.
        """
        if in_batch:
            candidates = [[*row, candidates[place - 1][0]] for place, row in enumerate(candidates)]
        return self.of_candidates(dialogues, candidates).view(len(dialogues), -1)

    def of_candidates(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        """The B × K scores, for a subclass that reads each pair anew."""
        raise NotImplementedError

    @torch.no_grad()
    def score(self, dialogues: Dialogues, candidates: Dialogues, chunk: int = 256) -> Tensor:
        """Like a call, but in chunks and without gradients."""
        starts = range(0, len(dialogues), chunk)
        return torch.cat([self(dialogues[i : i + chunk], candidates[i : i + chunk]) for i in starts])

    def unread(self, turns: Sequence[str], reply: str) -> float:
        """The share of a reply that is past this critic's limit, and that its score takes no account of."""
        return 0.0

    def unread_costs(self, dialogues: Dialogues, replies: Sequence[str]) -> Tensor:
        """[B], to take from an agent's scores. Or else it could say anything in the part that is not read."""
        return UNREAD * torch.tensor([*map(self.unread, dialogues, replies)], device=self.device)


class WordCritic(Critic):
    """One that keeps a vocabulary beside its weights."""

    vocabulary: Vocabulary

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.vocabulary.save(folder)

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        return super().load(folder, vocabulary=Vocabulary.load(folder), **parts)


def unread_share(text: str, encode: Callable[[str], Sequence[Any]], most: int = MOST_TOKENS) -> float:
    """Of a text's words and marks, those past the `most` that are read. A text of few characters need not be split."""
    return 0.0 if len(text) <= most else 1 - most / max(len(encode(text)), most)


def log_share(scores: Tensor) -> Tensor:
    """The log of the softmax share of each row's first candidate: [B, K] to [B].

    With the human response first, this is the critic's objective (Cai et al., Eq. 12). With the
    generated one first, it is the agents' reward (Eq. 13).
    """
    return scores.log_softmax(-1)[:, 0]


def with_other_rows(own: Tensor, every: Tensor) -> Tensor:
    """Append to a row's `own` scores [B, K] those of every row's response [B, B], less its own."""
    diagonal = torch.eye(len(every), dtype=torch.bool, device=every.device)
    return torch.cat([own, every.masked_fill(diagonal, -torch.inf)], 1)


def occurs(candidates: Tensor, turn: Tensor, codes: int) -> Tensor:
    """Whether each code of [B, K, L], or of [1, K, L] for all rows alike, is in the row of `turn`: [B, K, L]."""
    if len(candidates) == len(turn):
        return (candidates[..., None] == turn[:, None, None]).any(-1) & (candidates != PAD)
    in_turn = torch.zeros(len(turn), codes, dtype=torch.bool, device=turn.device).scatter_(1, turn, turn != PAD)
    return in_turn[:, candidates[0]]


def paired(dialogues: Dialogues, candidates: Dialogues) -> list[tuple[Sequence[str], str]]:
    return [(turns, text) for turns, row in zip(dialogues, candidates, strict=True) for text in row]
