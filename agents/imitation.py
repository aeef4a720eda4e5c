"""Supervised training of a negotiator on people's talks, and its figures on talks that it has not seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dialogym.envs.negotiation.people import Negotiation
from dialogym.models.fitting import Batches, fit
from dialogym.models.negotiator import END, NO_DEAL, SELECTION, SHARES, NegotiatorNetwork
from dialogym.progress import SILENT, Progress

_BATCH, _RATE = 32, 0.012
_CHOICE_WEIGHT = 8.0
"""A talk has some fifty words and one choice, and a game is lost by the choice."""
_EARLY_WEIGHT = 0.15
"""The choice is also guessed after each earlier turn, which teaches the network to follow the offers."""
_REFUSED_WEIGHT = 0.2
"""Of the words of a talk that ended in no deal. Such talks repeat themselves, which a low temperature exaggerates."""
_NO_LABEL = -100


class _Reading(NamedTuple):
    word_losses: Tensor
    """The sum for each talk."""
    words: Tensor
    choice_loss: Tensor
    choices: Tensor


def imitate(
    network: NegotiatorNetwork,
    train: Sequence[Negotiation],
    validation: Sequence[Negotiation],
    steps: int,
    rng: np.random.Generator,
    stage: str = "negotiator",
    progress: Progress = SILENT,
) -> None:
    """Learn to predict both sides' words, and this side's choice where the two sides' choices matched."""
    rows, labels = _examples(network, train)
    sizes = np.array([len(row) for row in rows])
    weights = torch.where(labels == NO_DEAL, _REFUSED_WEIGHT, 1.0)
    draws = Batches(sizes, _BATCH, rng)

    def next_loss() -> Tensor:
        batch = next(draws)
        reading = _read(network, [rows[number] for number in batch], labels[batch])
        # By the usual length: a batch has talks of like length, and a word should count the same in each.
        return (reading.word_losses @ weights[batch] + _CHOICE_WEIGHT * reading.choice_loss) / (
            len(batch) * sizes.mean()
        )

    def held_out_loss() -> Tensor:
        return torch.tensor(math.log(imitation_figures(network, validation)["perplexity"]))

    fit(
        network, next_loss, draws,
        stage=stage, steps=steps, rate=_RATE, clip_norm=1.0, progress=progress, held_out_loss=held_out_loss,
    )  # fmt: skip


@torch.no_grad()
def imitation_figures(network: NegotiatorNetwork, negotiations: Sequence[Negotiation]) -> dict[str, float]:
    """`perplexity` for each word or end of a turn, and `choice_accuracy` where the two people's choices matched."""
    rows, labels = _examples(network, sorted(negotiations, key=lambda one: sum(len(text) for _, text in one.talk)))
    parts = [_read(network, rows[at : at + 64], labels[at : at + 64]) for at in range(0, len(rows), 64)]
    is_right = torch.cat([part.choices for part in parts]) == labels
    loss = float(torch.cat([part.word_losses for part in parts]).sum())
    return {
        "perplexity": math.exp(loss / sum(int(part.words) for part in parts)),
        "choice_accuracy": int(is_right.sum()) / max(int((labels != _NO_LABEL).sum()), 1),
    }


def _examples(network: NegotiatorNetwork, negotiations: Sequence[Negotiation]) -> tuple[list[list[int]], Tensor]:
    rows = [network.encode(one.counts, one.values, one.talk) for one in negotiations]
    labels = [
        SHARES.index(one.share) if one.share else NO_DEAL if one.is_refused else _NO_LABEL for one in negotiations
    ]
    return rows, torch.tensor(labels, device=network.device)


def _read(network: NegotiatorNetwork, rows: Sequence[Sequence[int]], labels: Tensor) -> _Reading:
    sides, ids, own, lengths = network.padded(rows)
    items = network.describe(sides)
    row, place = (torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]).nonzero().T
    each, whole = network.read(items, ids, own, row, place)
    word, is_last = ids[row, place], place == lengths[row] - 1
    following = word.roll(-1).masked_fill(is_last | (word == SELECTION), _NO_LABEL)
    surprises = functional.cross_entropy(network.word_logits(each, whole), following, reduction="none")
    word_losses = surprises.new_zeros(len(rows)).index_add(0, row, surprises)

    ends = ((word == END) & (place > 0)).nonzero()[:, 0]
    choices = network.choice_logits(each[ends], whole[ends], sides[row[ends], :3])
    losses = functional.nll_loss(choices, labels[row[ends]], reduction="none")
    choice_loss = (losses * torch.where(is_last[ends], 1.0, _EARLY_WEIGHT)).sum()
    return _Reading(word_losses, (following != _NO_LABEL).sum(), choice_loss, choices[is_last[ends]].argmax(1))
