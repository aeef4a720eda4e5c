"""The sense critic with two corrections: a suspicion of the tricks that have fooled it, and a teacher's taste."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.text import Vocabulary
from dialogym.critics.base import Critic, Dialogues, occurs
from dialogym.critics.sense import Contest, SenseCritic
from dialogym.critics.strong import ridge
from dialogym.critics.training import Negatives, dialogues_of
from dialogym.models.fitting import fit
from dialogym.models.network import in_chunks
from dialogym.models.tokens import lengths
from dialogym.progress import Progress

TRICKS = {"aside": 2.0, "graft": 0.9, "agent": 0.5}
"""What it costs the training that a reply of each kind beats the human one, where a needless suspicion costs 1."""
_HONEST = ("random", "near_miss")
_TAUGHT: list[Mapping[str, float]] = [
    {"random": 1, "near_miss": 1},
    {"statement": 1, "generic": 0.3, "swap": 0.3, "splice": 0.3},
    {"graft": 1},
]
"""The replies that the teacher scores beside the human one."""
_OF_PAIR, _OF_DIALOGUE, _WIDTH = 17, 4, 32
_FITS = 1.5  # the sense critic's score halfway between a random reply and a human one
_TEACHER_SCALE, _RIDGE = 2.0, 10.0
_TASTE_SHARE = 0.5  # with all of it, most of what agents gain is for stock replies that would suit any query
_BATCH, _CHUNK, _TEACHER_CHUNK = 256, 256, 16


class WaryCritic(SenseCritic):
    """The taste reads the reply without its dialogue, so like the sense it pays only as far as the reply fits.

    A small network that learned a teacher's whole score would learn that sharing a word with the query is a fault,
    since most wrong replies in its lessons do. So the fit stays as it was, and the suspicion can only take away.
    """

    kind = "wary-critic"
    centre: Tensor
    spread: Tensor
    taste: Tensor

    def __init__(self, vocabulary: Vocabulary, teacher: str = "", **sizes: Any) -> None:
        """`teacher` is the `origin` of the critic that it has learned from, for the reports that this one judges."""
        super().__init__(vocabulary, **sizes)
        self.sizes["teacher"], states = teacher, cast(nn.Linear, self.soundness[0]).in_features
        self.register_buffer("centre", torch.zeros(_OF_PAIR + _OF_DIALOGUE + states))
        self.register_buffer("spread", torch.ones_like(self.centre))
        self.register_buffer("taste", torch.zeros(_OF_DIALOGUE + states))
        self.suspicion = _Suspicion(states)

    def _scores(self, contest: Contest) -> Tensor:
        signs = self.signs(contest)
        return self.tasted(signs) - self.suspected(signs)

    def tasted(self, signs: Tensor) -> Tensor:
        """The score but for the suspicion. The dialogue's part evens out the scores of long and short dialogues."""
        parts = (signs - self.centre)[..., _OF_PAIR:] * self.taste
        dialogue, reply = parts[..., :_OF_DIALOGUE].sum(-1), parts[..., _OF_DIALOGUE:].sum(-1)
        return signs[..., 0] + dialogue + reply.clamp(max=0) + reply.clamp(min=0) * (signs[..., 0] - _FITS).sigmoid()

    def suspected(self, signs: Tensor) -> Tensor:
        return self.suspicion((signs - self.centre) / self.spread)

    def signs(self, contest: Contest) -> Tensor:
        """[B, K, signs]: the sense critic's score and other figures of a pair, of its dialogue, and of its reply."""
        query, said, lexicon = contest.turns[0], contest.candidates, self.lexicon
        is_copied = occurs(said.words, query.words, len(self.vocabulary))
        rarity, asked = lexicon.rarity[said.words], lexicon.rarity[query.words]
        copied, fresh = rarity * is_copied, rarity * ~is_copied
        learned, rules, soundness = self.learned(contest), self.rules(contest), self.soundness(contest.states)
        figures = [
            self._blended(contest, learned, rules, soundness),
            *(each for part in (copied, fresh) for each in (part.amax(-1), part.sum(-1).log1p())),
            copied.amax(-1) / (asked.amax(-1, keepdim=True) + 0.01),
            copied.sum(-1) / (rarity.sum(-1) + 0.01),
            lengths(said.ids).float().log1p(),
        ]
        parts = [
            *(each[..., None] for each in figures),
            learned[..., 1::2],
            rules,
            soundness,
            lexicon.embed(said.words * ~is_copied) @ torch.stack([lexicon.embed(t.words) for t in contest.turns], 2),
            learned[..., ::2],  # the answer and the earlier topic, whose level differs much between dialogues
            torch.stack([asked.sum(-1).log1p(), lengths(contest.turns[1].ids) > 0], -1)[:, None],
            contest.states,
        ]
        return torch.cat([part.expand(*copied.shape[:2], -1) for part in parts], -1)


class _Suspicion(nn.Module):
    def __init__(self, states: int) -> None:
        super().__init__()
        self.reply = nn.Sequential(nn.Dropout(0.2), nn.Linear(states, _WIDTH))
        self.layers = nn.Sequential(nn.Linear(_OF_PAIR + _OF_DIALOGUE + _WIDTH, 64), nn.GELU(), nn.Linear(64, 1))

    def forward(self, signs: Tensor) -> Tensor:
        figures, states = signs.tensor_split([_OF_PAIR + _OF_DIALOGUE], -1)
        return softplus(2 * self.layers(torch.cat([figures, self.reply(states)], -1))[..., 0] - 4)


class Schooling:
    """Gathers the lessons of a wary critic. The sense critic within it stays as it is, so each reply is read once."""

    def __init__(self, sense: SenseCritic, teacher: Critic | None, corpus: Corpus, progress: Progress) -> None:
        self.critic = WaryCritic(sense.vocabulary, teacher.origin if teacher else "", **sense.sizes)
        self.critic.to(sense.device).eval()
        self.critic.load_state_dict(sense.state_dict(), strict=False)
        self._teacher, self._corpus, self._progress = teacher, corpus, progress
        self._lessons: list[tuple[Tensor, Tensor, Tensor]] = []
        """The signs of replies, those of the human ones beside them, and their costs, which are 0 for honest ones."""
        self._taught: list[tuple[Tensor, Tensor]] = []
        self._bar = torch.inf

    def read_corpus(self, count: int, seed: int) -> None:
        """Tricks that rules make, for `count` dialogues. The teacher is slow, and scores replies to fewer."""
        kinds = [*_HONEST, "aside", "graft"]
        signs = self._signs(*self._drawn(count, seed + 1, [{kind: 1} for kind in kinds]), "Read tricks")
        self.critic.centre.copy_(signs[:, 0].mean(0))
        self.critic.spread.copy_(signs.flatten(0, 1).std(0) + 0.05)
        self._add(signs, signs.new_tensor([0, *(TRICKS.get(kind, 0) for kind in kinds)]))
        if self._teacher:
            dialogues, rows = self._drawn(max(count // 12, 2), seed, _TAUGHT)
            scores = self._ask(
                self._teacher, dialogues, rows, self._signs(dialogues, rows, "Read the teacher's replies")
            )
            self._bar = float(scores[:, :2].mean())

    def read_agents(self, pairs: Sequence[int], replies: Dialogues) -> None:
        """Each reply is a trick, unless the teacher puts it nearer to people's than to random ones."""
        dialogues = self._dialogues(pairs)
        rows = [[self._corpus.response(pair), *own] for pair, own in zip(pairs, replies, strict=True)]
        signs = self._signs(dialogues, rows, "Read the agents' replies")
        costs = torch.full_like(signs[..., 0], TRICKS["agent"])
        costs[:, 0] = 0
        if self._teacher:
            costs[:, 1:] *= self._ask(self._teacher, dialogues, replies, signs[:, 1:]) < self._bar
        self._add(signs, costs)

    def learn(self, stage: str, steps: int) -> None:
        """From all the lessons so far."""
        critic = self.critic
        if self._taught:
            signs, scores = map(torch.cat, zip(*self._taught, strict=True))
            critic.taste.copy_(ridge(signs[:, _OF_PAIR:], _TEACHER_SCALE * scores - signs[:, 0], _RIDGE))
            critic.taste[_OF_DIALOGUE:] *= _TASTE_SHARE
        signs, humans, costs = map(torch.cat, zip(*self._lessons, strict=True))
        leads = critic.tasted(signs) - critic.tasted(humans)

        def loss() -> Tensor:
            drawn = torch.randint(len(signs), (_BATCH,)).to(signs.device)
            cost, taken = costs[drawn], critic.suspected(signs[drawn])
            return torch.where(cost > 0, 3 * cost * softplus(leads[drawn] - taken), taken).mean()

        options: dict[str, Any] = {"rate": 3e-3, "clip_norm": 5, "weight_decay": 0.1, "progress": self._progress}
        fit(critic.suspicion.requires_grad_(), loss, None, stage=stage, steps=steps, **options)
        critic.requires_grad_(False)

    def _drawn(self, count: int, seed: int, kinds: Sequence[Mapping[str, float]]) -> tuple[Dialogues, Dialogues]:
        rng = np.random.default_rng(seed)
        pairs, negatives = rng.permutation(self._corpus.split("train"))[:count].tolist(), Negatives(self._corpus, rng)
        rows = [[self._corpus.response(pair), *(negatives.draw(pair, kind) for kind in kinds)] for pair in pairs]
        return self._dialogues(pairs), rows

    def _dialogues(self, pairs: Sequence[int]) -> Dialogues:
        """Every third is the query alone, as many prompts are."""
        dialogues = dialogues_of(self._corpus, pairs, self.critic.turns)
        return [turns if place % 3 else turns[-1:] for place, turns in enumerate(dialogues)]

    @torch.no_grad()
    def _signs(self, dialogues: Dialogues, rows: Dialogues, stage: str) -> Tensor:
        return self._each(lambda *chunk: self.critic.signs(self.critic.read(*chunk)), dialogues, rows, _CHUNK, stage)

    def _each(
        self, read: Callable[..., Tensor], dialogues: Dialogues, rows: Dialogues, size: int, stage: str
    ) -> Tensor:
        items = [*zip(dialogues, rows, strict=True)]
        return in_chunks(lambda chunk: read(*zip(*chunk, strict=True)), items, size, stage, self._progress)

    def _ask(self, teacher: Critic, dialogues: Dialogues, rows: Dialogues, signs: Tensor) -> Tensor:
        scores = self._each(teacher.score, dialogues, rows, _TEACHER_CHUNK, "Ask the teacher")
        self._taught.append((signs.flatten(0, 1), scores.flatten()))
        return scores

    def _add(self, signs: Tensor, costs: Tensor) -> None:
        """The first reply of each row is the human one."""
        humans = signs[:, :1].expand_as(signs)
        self._lessons.append((signs.flatten(0, 1), humans.flatten(0, 1), costs.expand(signs.shape[:2]).flatten()))
