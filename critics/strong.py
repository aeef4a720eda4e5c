"""The strong critic: a frozen model from the hub, and a few weights of our own."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor, nn

from dialogym.corpus.text import tokenize
from dialogym.critics.base import UNREAD, Critic, Dialogues, with_neighbours
from dialogym.critics.transcript import TURNS, Transcripts, uniform
from dialogym.metrics.diversity import ngrams, repeated_share
from dialogym.models.hub import fetch, fetch_tokenizer

STRONG_WEIGHTS = Path(__file__).parent / "strong-weights"
PENALTIES = {"echo": 4.0, "loops": 3.0, "unreadable": UNREAD}
"""In standard deviations of the probe, for a reply that is wholly so."""
CHUNK = 8


class StrongCritic(Critic):
    """A linear probe of a model's states, less the `PENALTIES`. Its folder names the model, and does not hold it."""

    kind = "strong-critic"
    usual_rate = 1e-4
    turns = TURNS

    def __init__(self, model: str) -> None:
        super().__init__()
        self.keep_sizes(locals(), "model")
        config, _ = fetch_tokenizer(model, "t5")
        self.probe = nn.Linear(Transcripts.VIEWS * config.hidden_size, 1)

    @property
    def transcripts(self) -> Transcripts:
        return _open(self.sizes["model"], self.device)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        candidates = with_neighbours(candidates) if in_batch else candidates
        heard = [tuple(map(uniform, turns[-TURNS:])) for turns in dialogues]
        pairs = [(turns, uniform(text)) for turns, row in zip(heard, candidates, strict=True) for text in row]
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}
        distinct, transcripts = [*places], self.transcripts
        chunks = (zip(*distinct[start : start + CHUNK], strict=True) for start in range(0, len(distinct), CHUNK))
        probed = self.probe(torch.cat([transcripts.views(*chunk) for chunk in chunks]))[:, 0]
        faults = probed.new_tensor([(*_copies(turns, reply), transcripts.unreadable(reply)) for turns, reply in places])
        scores = probed - faults @ probed.new_tensor([*PENALTIES.values()])
        return scores[[places[pair] for pair in pairs]].view(len(dialogues), -1)

    @classmethod
    def open(cls, folder: Path) -> "StrongCritic":
        return cls.load(folder)


@lru_cache(maxsize=1)
def _open(name: str, device: torch.device) -> Transcripts:
    """Outside the critic, so that the model is not trained, saved or copied with it, and a judge shares it."""
    with torch.random.fork_rng([]):
        model, tokenizer = fetch(name, "t5", "ForTextEncoding")
    return Transcripts(model.to(device), tokenizer)


def _copies(turns: Sequence[str], reply: str) -> tuple[float, float]:
    """How far a reply copies a turn, and itself. To the probe, a copy looks relevant."""
    own, echo = _word_pairs(reply), 0.0
    for other in map(_word_pairs, turns):
        # The few pairs of a very short reply are often in a long turn by chance, and a greeting may be returned.
        echo = max(echo, len(own & other) / max(len(own), min(len(other), 5), 3))
    return echo**2, repeated_share(tokenize(reply), 2)


def _word_pairs(text: str) -> set[tuple[Hashable, ...]]:
    return set(ngrams([word for word in tokenize(text) if word[0].isalnum()], 2))
