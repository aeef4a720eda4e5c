"""The critic of the guarded recipe: whether a response fits its dialogue, and whether it makes sense."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.text import tokenize
from dialogym.corpus.vocabulary import PAD, UNK, Vocabulary
from dialogym.critics.base import Critic, Dialogues, unread_share, with_other_rows
from dialogym.critics.lexicon import Lexicon
from dialogym.models.layers import BiEncoder
from dialogym.models.tokens import MOST_TOKENS, lengths, pad, trim
from dialogym.models.word_vectors import WordVectors

LEARNED = {"answer": 0.3, "topic": 0.45, "earlier topic": 0.25, "overlap": 0.2}
RULES = {"cosine": 0.5, "echo": -4.5}
"""The fit's terms. These weights and those below are a design, which `docs/results.md` accounts for."""
_BONUS, _LOOPS, _STEEPNESS, _LEVEL = 4.5, 0.75, 4.0, 0.3
_NOTHING_NEW = 0.5  # half an echo, since "Tea." does answer "Tea or coffee?"
_WHOLENESS = 0.3  # a low power, since people's chat often looks broken too

_GROUP, _POOLED, _COUNTED = 96, 32, 4
_BIGRAM_CODES = 32749  # a prime


class Reading(NamedTuple):
    """What is known of each text before it meets another."""

    ids: Tensor
    words: Tensor
    """The set of the ids, so that repeating a word earns nothing."""
    bigrams: Tensor
    """The set of its bigrams' codes."""
    topic: Tensor

    def of(self, rows: Tensor) -> "Reading":
        width = trim(self.ids[rows.flatten()]).shape[1]
        ids, words, bigrams = (part[:, :width][rows] for part in self[:3])
        return Reading(ids, words, bigrams, self.topic[rows])


class Contest(NamedTuple):
    """B dialogues, with K candidates each."""

    turns: list[Reading]
    """The query, and then the turns before it, latest first."""
    query_states: Tensor
    candidates: Reading
    states: Tensor

    def of_first_candidates(self) -> "Contest":
        """In which every dialogue meets the first candidate of every other."""
        firsts = Reading(*(part[None, :, 0] for part in self.candidates))
        return self._replace(candidates=firsts, states=self.states[None, :, 0])


class SenseCritic(Critic):
    """The score is a response's fit, less a penalty for loops, plus a bonus for its sense.

    The fit is a weighted sum of `LEARNED` and `RULES`. The learned terms together tell the human response from
    responses to other dialogues; the first is Eq. 12 of Cai et al. The sense grows with the chances that the response
    is neither generated nor broken. It does not read the dialogue, so the bonus is paid only as far as the response
    fits. Otherwise an agent would learn to say something well formed, whatever it was asked.
    """

    kind = "sense-critic"
    usual_rate = 4e-3
    turns = 3
    blend: Tensor
    shape: Tensor
    is_word: Tensor

    def __init__(
        self,
        vocabulary: Vocabulary,
        vector_size: int,
        common_words: int,
        embedding_size: int,
        encoder_size: int,
        max_length: int,
        dropout: float = 0.0,
    ) -> None:
        """Each word has a fixed vector. The first `common_words` also have a learned embedding."""
        super().__init__()
        self.keep_sizes(locals(), "vector_size common_words embedding_size encoder_size max_length dropout")
        self.vocabulary, self.max_length = vocabulary, max_length
        self.lexicon = Lexicon(len(vocabulary), vector_size)
        self.embedding = nn.Embedding(common_words, embedding_size)
        self.encoder = BiEncoder(embedding_size + min(embedding_size, vector_size), encoder_size)
        self.dropout = nn.Dropout(dropout)
        self.bilinear = nn.Linear(2 * encoder_size, 2 * encoder_size, bias=False)
        self.word_weights = nn.Parameter(torch.zeros(len(vocabulary)))
        self.topic = nn.Parameter(torch.zeros(vector_size, vector_size))
        self.turn_weights = nn.Parameter(torch.tensor([1.2, 0.4, 0.2]))
        self.overlap = nn.Sequential(nn.Linear(4 * self.turns, 16), nn.ReLU(), nn.Linear(16, 1, bias=False))
        self.word_signs = nn.Linear(2 * encoder_size, _POOLED)
        self.soundness = nn.Sequential(
            nn.Linear(2 * encoder_size + 2 * _POOLED + _COUNTED, 64), nn.ReLU(), nn.Linear(64, 2)
        )
        is_word = [word[0].isalnum() for word in vocabulary.words]
        self.register_buffer("is_word", torch.tensor(is_word), persistent=False)
        # Stored with the weights, so that a run's critic stays what it was.
        self.register_buffer("blend", torch.tensor([*(LEARNED | RULES).values()]))
        self.register_buffer("shape", torch.tensor([_BONUS, _LOOPS, _STEEPNESS, _LEVEL, _WHOLENESS]))

    def start_from(self, lexicon: Lexicon, vectors: WordVectors) -> "SenseCritic":
        self.lexicon.load_state_dict(lexicon.state_dict())
        self.word_weights.data.copy_(lexicon.rarity)
        axes = torch.linalg.svd(vectors.weight.T @ vectors.weight).U[:, : self.embedding.embedding_dim]
        self.embedding.weight.data.copy_(3 * nn.functional.normalize(vectors.weight @ axes))
        return self.to(vectors.device)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        contest = self.read(dialogues, candidates)
        own = self._scores(contest)
        return with_other_rows(own, self._scores(contest.of_first_candidates())) if in_batch else own

    def ids(self, text: str) -> list[int]:
        """A last full stop and the spelling "do n't" are habits of a corpus, and are not read."""
        words = tokenize(text.replace(" n't", "n't"))
        return self.vocabulary.ids(words[:-1] if words and words[-1] in ".。" else words)

    def unread(self, turns: Sequence[str], reply: str) -> float:
        return unread_share(reply, self.ids)

    def read(self, dialogues: Dialogues, candidates: Dialogues) -> Contest:
        """Each distinct text is read once. The LSTM reads the end of the query, and no earlier turn."""
        heard = [[*turns[: -self.turns - 1 : -1], *[""] * (self.turns - len(turns))] for turns in dialogues]
        ids = {text: tuple(self.ids(text)) for text in {text for row in (*heard, *candidates) for text in row}}
        places: dict[tuple[int, ...], int] = {}

        def place(rows: Sequence[Sequence[str]], part: slice) -> Tensor:
            found = [[places.setdefault(ids[text][part], len(places)) for text in row] for row in rows]
            return torch.from_numpy(np.array(found)).to(self.device)

        said = place(candidates, slice(MOST_TOKENS))
        asked = place([turns[:1] for turns in heard], slice(-self.max_length, None))[:, 0]
        encoded = len(places)
        turns = place(heard, slice(-2 * self.max_length, None))
        texts = self._reading(pad([*places], self.device))
        states = self._states(texts.of(torch.arange(encoded, device=self.device)))
        return Contest([*map(texts.of, turns.T)], states[asked], texts.of(said), states[said])

    def _scores(self, contest: Contest) -> Tensor:
        fit = torch.cat([self.learned(contest), self.rules(contest)], -1) @ self.blend
        human, whole = self.soundness(contest.states).sigmoid().unbind(-1)
        loops = _repeated_bigrams(contest.candidates) / lengths(contest.candidates.ids).clamp(min=1)
        bonus, penalty, steepness, level, power = self.shape
        return fit - penalty * loops + bonus * human * whole**power * (steepness * (fit - level)).sigmoid()

    def rules(self, contest: Contest) -> Tensor:
        """The terms of `RULES`: [B, K, 2]."""
        turns, candidates = contest.turns, contest.candidates
        cosine = (self.lexicon.embed(turns[0].words)[:, None] * self.lexicon.embed(candidates.words)).sum(-1)
        copied = [_occurs(candidates.bigrams, turn.bigrams, _BIGRAM_CODES + 1).sum(-1) for turn in turns]
        # The few bigrams of a very short response are often in a turn by chance.
        echo = (torch.stack(copied).amax(0) / lengths(candidates.ids).clamp(min=5)).square()
        # One word of the query has no bigram to copy, and the highest cosine.
        is_new = self.is_word[candidates.words] & ~_occurs(candidates.words, turns[0].words, len(self.vocabulary))
        return torch.stack([cosine, echo.maximum(_NOTHING_NEW * ~is_new.any(-1))], -1)

    def learned(self, contest: Contest) -> Tensor:
        """The terms of `LEARNED`: [B, K, 4]."""
        turns, candidates, width = contest.turns, contest.candidates, self.bilinear.in_features
        asked = self.bilinear(self.dropout(contest.query_states[:, :width]))
        answer = torch.einsum("bd,bkd->bk", asked, self.dropout(contest.states[..., :width]))
        query, *earlier = (weight * turn.topic for weight, turn in zip(self.turn_weights, turns, strict=True))
        wanted = 4 * torch.stack([query + turns[0].topic @ self.topic, torch.stack(earlier).sum(0)], 1)
        topics = torch.einsum("btd,bkd->bkt", wanted, candidates.topic)
        rarity, size = self.lexicon.rarity[candidates.words], lengths(candidates.words).clamp(min=1)
        signs = []
        for turn in turns:
            shared = _occurs(candidates.words, turn.words, len(self.vocabulary)).float()
            count = shared.sum(-1)
            own, other = count / size, count / lengths(turn.words).clamp(min=1)[:, None]
            signs += [(shared * rarity).sum(-1).tanh(), own, other, 4 * (own * other).square()]
        overlap = self.overlap(torch.stack(signs, -1)) - self.overlap(answer.new_zeros(len(signs)))
        return torch.cat([answer[..., None], topics, 4 * overlap], -1)

    def _reading(self, ids: Tensor) -> Reading:
        before = nn.functional.pad(ids, (1, 0))[:, :-1]
        bigrams = ((before * 7919 + ids) % _BIGRAM_CODES + 1) * (before != PAD) * (ids != PAD)
        words = _distinct(ids)
        summed = self.lexicon.sum(words, self.word_weights[words])
        return Reading(ids, words, _distinct(bigrams), summed / (summed.square().sum(-1, keepdim=True) + 0.5).sqrt())

    def _states(self, texts: Reading) -> Tensor:
        """The LSTM's last states, and after them the other inputs of `soundness`."""
        ids, count = texts.ids, lengths(texts.ids)
        # On the CPU, half of the work would go on padding unless rows of like length went together.
        order, read = count.argsort(), []
        for group in map(trim, ids[order].tensor_split(1 + len(ids) // _GROUP if ids.device.type == "cpu" else 1)):
            common = self.embedding(group.masked_fill(group >= self.embedding.num_embeddings, UNK))
            fixed = 4 * self.lexicon(group)[..., : self.embedding.embedding_dim]
            states, last = self.encoder(torch.cat([self.dropout(common), fixed], -1), lengths(group))
            signs = self.word_signs(states).relu() * (group != PAD)[..., None]
            read.append(torch.cat([last, signs.amax(1), signs.sum(1) / lengths(group).clamp(min=1)[:, None]], 1))
        # An LSTM this small does not notice repeats by itself. Past the length that it was trained on, they thin out.
        size = count.clamp(min=1)
        known = size.clamp(max=self.longest)
        again = self.lexicon.rarity[ids].sum(1) - self.lexicon.rarity[texts.words].sum(1)
        repeats = [2 * (each * known / size).tanh() for each in (again, _repeated_bigrams(texts) / 2)]
        counted = [*repeats, 4 * (count - lengths(texts.words)) / size, known.log() - 2]
        return torch.cat([torch.cat(read)[order.argsort()], torch.stack(counted, 1)], 1)

    @property
    def longest(self) -> int:
        """The most tokens of a response in training: more than an agent can write, so that length is no giveaway."""
        return self.max_length * 4 // 3

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.vocabulary.save(folder)

    @classmethod
    def open(cls, folder: Path) -> "SenseCritic":
        return cls.load(folder, vocabulary=Vocabulary.load(folder))


def _distinct(ids: Tensor) -> Tensor:
    """Each row as a set: sorted downwards, with padding in place of a repeat."""
    ids = ids.sort(descending=True).values
    return ids * (ids != nn.functional.pad(ids, (1, 0))[:, :-1])


def _repeated_bigrams(texts: Reading) -> Tensor:
    return (lengths(texts.ids) - 1).clamp(min=0) - lengths(texts.bigrams)


def _occurs(candidates: Tensor, turn: Tensor, codes: int) -> Tensor:
    """Whether each code of [B, K, L], or of [1, K, L] for all rows alike, is in the row of `turn`: [B, K, L]."""
    if len(candidates) == len(turn):
        return (candidates[..., None] == turn[:, None, None]).any(-1) & (candidates != PAD)
    in_turn = torch.zeros(len(turn), codes, dtype=torch.bool, device=turn.device).scatter_(1, turn, turn != PAD)
    return in_turn[:, candidates[0]]
