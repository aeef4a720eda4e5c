"""A critic that learns a taste from a few hundred choices: a linear score of a reply's wording, alone or added to
another critic's score."""

import math
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from dialogym.corpus.text import split_cased, tokenize
from dialogym.critics.base import Critic, Dialogues, with_neighbours
from dialogym.metrics.diversity import repeated_share

_SLOTS = 2**16
_MEASURES = 6
_MEASURE_SCALE = 4.0  # a measure stands for a whole taste, as many words together do, so its weight costs less


class TasteCritic(Critic):
    """Words and pairs of words are hashed, so it needs no vocabulary and reads any language.

    Its `base` never changes, and keeps a weight above zero. So a small set of choices cannot make it forget.
    """

    kind = "taste-critic"
    usual_rate = 5e-2
    _base: tuple[Critic, ...] = ()  # in a tuple, so that its weights are neither trained nor saved as this critic's

    def __init__(self, has_base: bool = False) -> None:
        super().__init__()
        self.sizes = {"has_base": has_base}
        self.of_marks = nn.Parameter(torch.zeros(_SLOTS, 1))
        self.of_measures = nn.Parameter(torch.zeros(_MEASURES))
        self.log_base_weight = nn.Parameter(torch.zeros(()))

    def added_to(self, base: Critic) -> "TasteCritic":
        self._base, self.turns, self.sizes["has_base"] = (base,), base.turns, True
        return self

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        candidates = with_neighbours(candidates) if in_batch else candidates
        return self.add_taste(dialogues, candidates, self.base_scores(dialogues, candidates))

    def unread(self, turns: Sequence[str], reply: str) -> float:
        return sum(base.unread(turns, reply) for base in self._base)

    def base_scores(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        nothing = torch.zeros(len(dialogues), len(candidates[0]), device=self.device)
        return sum((base.to(self.device).score(dialogues, candidates) for base in self._base), nothing)

    def add_taste(self, dialogues: Dialogues, candidates: Dialogues, base_scores: Tensor) -> Tensor:
        pairs = [(turns[-1], text) for turns, row in zip(dialogues, candidates, strict=True) for text in row]
        marks = [_marks(text) for _, text in pairs]
        slots = torch.tensor([slot for own in marks for slot in own], device=self.device)
        starts = slots.new_tensor([0, *accumulate(map(len, marks[:-1]))])
        measures = _MEASURE_SCALE * torch.tensor([_measures(*pair) for pair in pairs], device=self.device)
        taste = nn.functional.embedding_bag(slots, self.of_marks, starts, mode="sum")[:, 0]
        return (taste + measures @ self.of_measures).view_as(base_scores) + self.log_base_weight.exp() * base_scores

    def penalty(self) -> Tensor:
        """Minus the log of a prior that favours tastes of few words, and the base as it is."""
        marks = self.of_marks.abs().sum() / 2 + self.of_marks.square().sum() / 20
        return marks + self.of_measures.square().sum() / 2 + 5 * self.log_base_weight.square()

    def save(self, folder: Path) -> None:
        super().save(folder)
        for base in self._base:
            (folder / "base").mkdir(exist_ok=True)
            base.save(folder / "base")

    @classmethod
    def open(cls, folder: Path) -> "TasteCritic":
        """Without its base, which `load_critic` adds."""
        return cls.load(folder)


def _marks(text: str) -> list[int]:
    """Each counts once, so that repeating a liked word earns nothing."""
    words = ["<start>", *tokenize(text), "<end>"]
    marks = [*words, *map(" ".join, pairwise(words)), *(f"<shape> {_shape(word)}" for word in split_cased(text))]
    marks += [f"<first> {_shape(text.lstrip()[:1])}", f"<breaks> {chr(10) in text.strip()}"]
    return sorted({zlib.crc32(mark.encode(errors="replace")) % _SLOTS for mark in marks})


def _shape(word: str) -> str:
    kinds = {"capitals": word.isupper() and len(word) > 1, "capital": word[:1].isupper(), "number": word.isdigit()}
    kinds |= {"word": word[:1].isalnum(), "mark": word.isascii(), "symbol": True}
    return next(name for name, fits in kinds.items() if fits)


def _measures(query: str, text: str) -> list[float]:
    words, asked = tokenize(text), set(tokenize(query))
    shared = asked.intersection(words)
    return [
        math.log1p(len(words)),
        math.log1p(len(text)),
        sum(map(str.isupper, text)) / max(len(text), 1),
        repeated_share(words, 1),
        len(shared) / max(len(set(words)), 1),
        float(any(len(word) > 4 for word in shared)),
    ]
