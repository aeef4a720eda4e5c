"""A small player of Negotiation-v0 that `Learner` can train."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Turn
from dialogym.envs.negotiation.messages import game_of, write_choice
from dialogym.models.negotiator import END, HEAD, IMPOSSIBLE, NO_DEAL, SELECTION, SHARES, UNKNOWN, NegotiatorNetwork
from dialogym.models.turns import Trainable
from dialogym.policies.policy import copied_dialogues

_Drawn = list[list[tuple[int, float]]]
"""For each row, its new ids with their log-probabilities."""


class Negotiator(Trainable):
    """It talks a word at a time, and its private choice is a turn of one id.

    `sample` draws the choice as it draws the words, so that both are trained. `respond` takes the likeliest choice.
    """

    def __init__(self, network: NegotiatorNetwork, temperature: float = 0.0, most_words: int = 32) -> None:
        super().__init__()
        self.network, self.reference = network, copy.deepcopy(network).requires_grad_(False)
        self.temperature, self.width, self._most_words = temperature, network.sizes["width"], most_words
        self.eval()
        network.lstm.train()  # it has no dropout of its own, and cuDNN gives no gradient otherwise

    def respond(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
        dialogues = copied_dialogues(dialogues)
        seeds = [0] * len(dialogues) if seeds is None else seeds
        return [turn.text for turn in self._turns(dialogues, seeds, draws_choice=False)] if dialogues else []

    def sample(self, dialogues: Sequence[Dialogue], seeds: Sequence[int]) -> list[Turn]:
        return self._turns(dialogues, seeds, draws_choice=True)

    def rescore(self, turns: Sequence[Turn], reference: bool = False) -> tuple[Tensor, Tensor]:
        """A talk is read once for all its turns."""
        network = self.reference if reference else self.network
        rows, homes = _longest([turn.prompt + turn.ids[:-1] for turn in turns])
        places = [
            (home, len(turn.prompt) - HEAD - 1 + step, chosen, _is_choosing(turn.prompt))
            for turn, home in zip(turns, homes, strict=True)
            for step, chosen in enumerate(turn.ids)
        ]
        row, place, chosen, is_choice = torch.from_numpy(np.array(places)).to(network.device).T
        sides, ids, own, _ = network.padded(rows)
        each, whole = network.read(network.describe(sides), ids, own, row, place)
        words, choices = is_choice == 0, is_choice == 1
        scores = whole.new_zeros(len(places))
        for part, logits in (
            (words, _word_logits(network, each[words], whole[words], ids[row, place][words])),
            (choices, network.choice_logits(each[choices], whole[choices], sides[row[choices], :3])),
        ):
            scores[part] = self._chances(logits).gather(1, chosen[part, None])[:, 0]
        return scores, whole

    @torch.no_grad()
    def _turns(self, dialogues: Sequence[Dialogue], seeds: Sequence[int], draws_choice: bool) -> list[Turn]:
        network, rows = self.network, [self.network.encode(*game_of(dialogue)) for dialogue in dialogues]
        # With the row in the seed, a caller that keeps one seed for a whole talk still gets fresh draws at each turn.
        rngs = (np.random.default_rng([seed, len(row)]) for seed, row in zip(seeds, rows, strict=True))
        luck = torch.from_numpy(np.array([rng.random(self._most_words) for rng in rngs])).to(network.device)
        sides, *talks = network.padded(rows)
        items = network.describe(sides)
        state = network.read_to_ends(items, *talks)
        drawn: _Drawn = [[] for _ in rows]

        is_choosing = torch.tensor([_is_choosing(row) for row in rows], device=network.device)
        which = is_choosing.nonzero()[:, 0]
        logits = network.choice_logits(*network.pool(items[which], state[which, 0]), sides[which, :3])
        self._draw(logits, luck[which, 0] if draws_choice else None, which, drawn)

        which = (~is_choosing).nonzero()[:, 0]
        state, last = state[which], torch.full_like(which, END)
        for step in range(self._most_words):
            logits = _word_logits(network, *network.pool(items[which], state[:, 0]), last)
            last = self._draw(logits, luck[which, step], which, drawn)
            if not (goes_on := (last != END) & (last != SELECTION)).any():
                break
            which, last = which[goes_on], last[goes_on]
            state = network.read_own_word(items[which], last, state[goes_on])
        return [self._turn(row, pairs) for row, pairs in zip(rows, drawn, strict=True)]

    def _chances(self, logits: Tensor) -> Tensor:
        return (logits / (self.temperature or 1.0)).log_softmax(1)

    def _draw(self, logits: Tensor, luck: Tensor | None, which: Tensor, drawn: _Drawn) -> Tensor:
        """Add an id to each row that `which` names, by that row's own number from 0 to 1, or else the likeliest."""
        chances = self._chances(logits)
        if luck is None or not self.temperature:
            ids = chances.argmax(1)
        else:
            total = chances.exp().double().cumsum(1)
            ids = (total <= luck[:, None] * total[:, -1:]).sum(1)
        scores = chances.gather(1, ids[:, None])[:, 0]
        for row, number, score in zip(which.tolist(), ids.tolist(), scores.tolist(), strict=True):
            drawn[row].append((number, score))
        return ids

    def _turn(self, row: list[int], drawn: list[tuple[int, float]]) -> Turn:
        ids, scores = [number for number, _ in drawn], [score for _, score in drawn]
        if _is_choosing(row):
            return Turn(row, ids, scores, "no deal" if ids == [NO_DEAL] else write_choice(SHARES[ids[0]]))
        return Turn(row, ids, scores, self.network.decode(ids), ids[-1] not in (END, SELECTION))


def _is_choosing(row: Sequence[int]) -> bool:
    return len(row) > HEAD + 1 and row[-2] == SELECTION


def _word_logits(network: NegotiatorNetwork, each: Tensor, whole: Tensor, last: Tensor) -> Tensor:
    """It never says an unknown word or nothing at all, and `<selection>` is a whole turn."""
    logits = network.word_logits(each, whole)
    logits[:, UNKNOWN] = logits[last == END, END] = logits[last != END, SELECTION] = IMPOSSIBLE
    return logits


def _longest(rows: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """The rows that begin no other, and for each row the place of one of those that begins with it."""
    kept: list[list[int]] = []
    homes = [0] * len(rows)
    for number in sorted(range(len(rows)), key=rows.__getitem__, reverse=True):
        if not kept or kept[-1][: len(rows[number])] != rows[number]:
            kept.append(rows[number])
        homes[number] = len(kept) - 1
    return kept, homes
