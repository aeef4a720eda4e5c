"""Learning people's taste from pairs of a better and a worse reply, and a critic that needs only a few hundred."""

import math
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from dialogym.corpus.text import count_words, split_cased, tokenize
from dialogym.critics.base import Critic, Dialogues, paired
from dialogym.critics.choices import Choices, Reply
from dialogym.critics.training import fit_critic
from dialogym.metrics.significance import Draws, Resampling
from dialogym.metrics.wording import repeated_share
from dialogym.models.fitting import Batches
from dialogym.models.state import TrainingState
from dialogym.progress import Progress
from dialogym.settings import CriticTrainingSettings

_SLOTS = 2**16
_MEASURES = 6
_MEASURE_SCALE = 4.0  # a measure stands for a whole taste, as many words together do, so its weight costs less
_CHUNK = 64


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

    def of_candidates(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        return self.add_taste(dialogues, candidates, self.base_scores(dialogues, candidates))

    def unread(self, turns: Sequence[str], reply: str) -> float:
        return sum(base.unread(turns, reply) for base in self._base)

    def base_scores(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        nothing = torch.zeros(len(dialogues), len(candidates[0]), device=self.device)
        return sum((base.to(self.device).score(dialogues, candidates) for base in self._base), nothing)

    def add_taste(self, dialogues: Dialogues, candidates: Dialogues, base_scores: Tensor) -> Tensor:
        pairs = [(turns[-1], text) for turns, text in paired(dialogues, candidates)]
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


def _base_scores(taste: TasteCritic, replies: Sequence[Reply], progress: Progress) -> Tensor:
    """Of each reply. The base may be slow, so it is a stage that resumes."""
    found = SimpleNamespace(parts=[])
    for step in progress.steps("Read the replies", -(-len(replies) // _CHUNK), TrainingState({"found": found}, {})):
        found.parts.append(taste.base_scores(*_texts(replies[(step - 1) * _CHUNK : step * _CHUNK]))[:, 0].cpu())
    return torch.cat(found.parts).to(taste.device)


def _texts(replies: Sequence[Reply]) -> tuple[Dialogues, Dialogues]:
    return [reply.turns for reply in replies], [[reply.text] for reply in replies]


def learn_choices(
    critic: Critic, choices: Choices, settings: CriticTrainingSettings, rng: np.random.Generator, progress: Progress
) -> dict[str, Any]:
    """By the Bradley-Terry loss, −log sigmoid(better − worse). Gives the figures on the held-out pairs."""
    replies, pairs = choices.replies, choices.train
    taste = critic if isinstance(critic, TasteCritic) else None
    base = _base_scores(taste, replies, progress) if taste else None
    draws = Batches(np.zeros(len(pairs)), settings.critic_batch, rng)
    evidence = len(np.unique(pairs)) / 2  # a rated reply is in many pairs

    def score(places: np.ndarray) -> Tensor:
        texts = _texts([replies[place] for place in places])
        return (taste.add_taste(*texts, base[places, None]) if taste and base is not None else critic(*texts))[:, 0]

    def loss(drawn: np.ndarray) -> Tensor:
        better, worse = score(pairs[drawn].flatten()).view(-1, 2).T
        return softplus(worse - better).mean() + (taste.penalty() / evidence if taste else 0)

    fit_critic(critic, loss, draws, settings, "Learn the choices", progress, weight_decay=0.0 if taste else 0.05)

    scores, wanted = np.zeros(len(replies)), np.unique(choices.held_out)
    parts = np.array_split(wanted, -(-len(wanted) // _CHUNK))
    with torch.no_grad():
        for places in progress.track("Measure on held-out pairs", parts, len(parts)):
            scores[places] = score(places).cpu()
    rules = {"longer_is_better": np.array([count_words(reply.text) for reply in replies])}
    rules |= {"before": base.cpu().numpy()} if base is not None and base.any() else {}
    return agreement(scores, choices) | {name: agreement(values, choices) for name, values in rules.items()}


def agreement(scores: np.ndarray, choices: Choices) -> dict[str, Any]:
    """The share of held-out pairs whose better reply has the higher score. A tie counts as half.

    The interval resamples dialogues. That gives no width at 100%, so it is at least as wide as Wilson's.
    """
    better, worse = scores[choices.held_out].T
    wins = (np.sign(better - worse) + 1) / 2
    first, second = np.unique(choices.dialogues[choices.held_out], return_inverse=True)[1].reshape(-1, 2).T
    counts = Resampling(max(first.max(), second.max()) + 1).weights
    weights = (drawn[first] * np.where(first == second, 1, drawn[second]) for drawn in counts)
    draws = Draws(np.array([own @ wins / own.sum() if own.any() else np.nan for own in weights]))
    wilson = scipy.stats.binomtest(round(wins.sum()), len(wins)).proportion_ci(method="wilson")
    ends = np.clip([*draws.interval, *wilson], 0, 1)
    return {"accuracy": draws.value, "interval": [float(ends.min()), float(ends.max())]}
