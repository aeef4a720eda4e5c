"""Learning from people's choices and ratings, as pairs of a better and a worse reply, and a critic that needs few."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from dialogym.corpus.conversation import DELETED, Utterance
from dialogym.corpus.messages import CHOSEN, CONVERSATION_IDS, REJECTED, TURN_LISTS, first_of, is_empty, listed
from dialogym.corpus.messages import SCORES as SCORES
from dialogym.corpus.records import Record
from dialogym.corpus.rows import Flags, Row, number_in
from dialogym.corpus.splits import text_key
from dialogym.corpus.text import count_words, split_cased, tokenize
from dialogym.critics.base import Critic, Dialogues, paired
from dialogym.critics.training import fit_critic
from dialogym.errors import DialogymError
from dialogym.metrics.significance import Draws, Resampling
from dialogym.metrics.wording import repeated_share
from dialogym.models.fitting import Batches
from dialogym.models.state import TrainingState
from dialogym.progress import Progress
from dialogym.settings import CorpusSettings, CriticTrainingSettings

_FEWEST_DIALOGUES, _MOST_HELD_OUT = 8, 1000
_RIVALS = 10  # so that the pairs grow only in step with the ratings
_SLOTS = 2**16
_MEASURES = 6
_MEASURE_SCALE = 4.0  # a measure stands for a whole taste, as many words together do, so its weight costs less
_CHUNK = 64


class Reply(NamedTuple):
    turns: tuple[str, ...]
    """The dialogue that it answers."""
    text: str
    dialogue: str
    """The file's name for that dialogue, if it gives one."""
    scale: str
    """Scores can be compared only within one scale. The two replies of a preference have one of their own."""
    score: float


class Choices(NamedTuple):
    replies: list[Reply]
    dialogues: np.ndarray
    """A number for each reply's dialogue."""
    train: np.ndarray
    """[pairs, 2]: the places of the better and of the worse reply."""
    held_out: np.ndarray


def preferred(records: Iterable[Record], settings: CorpusSettings, left_out: Counter[str]) -> list[Reply]:
    """The chosen and the rejected reply of each record."""
    replies: list[Reply] = []
    for place, value in records:
        row = _read(place, value, (CHOSEN, REJECTED), settings)
        ends = [*row.thread()[-1:], *row.thread(rejected=True)[-1:]]
        is_gone = any(end.text in DELETED for end in ends)
        if len(ends) < 2 or is_gone or is_empty(row.values[first_of(CHOSEN, row.values) or ""]) or not ends[0].text:
            left_out["rows that lack the chosen or the rejected reply"] += 1
            continue
        chosen, rejected = (_reply(end, row, f"pair {len(replies)} {place}", 1 - n) for n, end in enumerate(ends))
        if (chosen.turns, chosen.text) == (rejected.turns, rejected.text):
            left_out["rows whose two replies are the same"] += 1
        else:
            replies += [chosen, rejected]
    if len(replies) > 4 and len(texts := {reply.text for reply in replies}) == 2 and max(map(len, texts)) < 3:
        raise DialogymError(f'"chosen" and "rejected" must hold the replies themselves, and hold {sorted(texts)}.')
    return replies


def rated(records: Iterable[Record], source: str, settings: CorpusSettings, left_out: Counter[str]) -> list[Reply]:
    """Each distinct reply, with the mean of its scores. Each `source`, and each `corpus` in it, has its own scale."""
    scores = defaultdict[Reply, list[float]](list)
    for place, value in records:
        row = _read(place, value, (SCORES,), settings)
        thread, cell = row.thread(), listed(row.values[first_of(SCORES, row.values) or ""])
        given = [score for score in (cell if isinstance(cell, list) else [cell]) if not is_empty(score)]
        if not (given and thread and thread[-1].text not in ("", *DELETED)):
            left_out["rows with no response" if given else "rows with no score"] += 1
            continue
        reply = _reply(thread[-1], row, f"{source} {row.values.get('corpus') or ''}", 0)
        scores[reply] += [number_in(score, place, "a score") for score in given]
    return [reply._replace(score=fmean(given)) for reply, given in scores.items()]


def _read(place: str, value: Any, needs: Sequence[Sequence[str]], settings: CorpusSettings) -> Row:
    row = Row(place, value if isinstance(value, Mapping) else {}, Flags.of(settings))
    has_reply = row.ending or row.field in TURN_LISTS or len(row.thread()) > len(row.messages) or CHOSEN in needs
    if row.field and has_reply and all(first_of(names, row.values) for names in needs):
        return row
    wanted = '"response" and "score"' if SCORES in needs else '"chosen" and "rejected"'
    found = ", ".join(map(repr, value)) if row.values else repr(value)
    raise DialogymError(
        f'{place}: expected "prompt", {wanted}, and found {found:.200}. '
        "Choices between two replies go to --preferences, and scores of single replies to --ratings."
    )


def _dialogue_name(row: Mapping[str, Any]) -> str:
    name = row.get(first_of((*CONVERSATION_IDS, "dialogue"), row) or "")
    return "" if is_empty(name) or isinstance(listed(name), list) else f"{row.get('corpus') or ''} {name}"


def _reply(message: Utterance, row: Row, scale: str, score: float) -> Reply:
    turns = [said.text for said in message.earlier() if said.text and said.role not in ("system", "aside")]
    if not turns:
        raise DialogymError(f"{row.place}: the reply has no prompt. Mend or remove the row.")
    return Reply(tuple(turns[::-1]), message.text, _dialogue_name(row.values), scale, score)


def make_choices(replies: list[Reply]) -> Choices:
    """A quarter of the dialogues are held out, by a hash. No pair has a reply from each side."""
    keys = [*map(text_key, _dialogue_names(replies))]
    dialogues = np.unique(np.array(keys, dtype=np.uint64), return_inverse=True)[1]
    count = len(set(keys))
    is_held_out = dialogues < min(count // 4, _MOST_HELD_OUT)
    train, held_out = (_pairs(replies, np.flatnonzero(side)) for side in (~is_held_out, is_held_out))
    if count < _FEWEST_DIALOGUES or not (len(train) and len(held_out)):
        raise DialogymError(
            f"There is too little to learn from and to test on: {len(train) + len(held_out)} pairs of a better and a "
            f"worse reply, in {count} dialogues. Give at least {_FEWEST_DIALOGUES} dialogues, with scores that differ."
        )
    return Choices(replies, dialogues, train, held_out)


def _dialogue_names(replies: Sequence[Reply]) -> list[str]:
    """A dialogue goes by its name or its first turn. One reply to the same turns under two names is of the first."""
    openings = Counter(reply.turns[0] for reply in replies)
    greetings = {turn for turn, count in openings.items() if 4 * count > len(replies)}
    first: dict[tuple[tuple[str, ...], str], str] = {}
    return [
        first.setdefault((turns, text), name or (" ".join(turns) if turns[0] in greetings else turns[0]))
        for turns, text, name, *_ in replies
    ]


def _pairs(replies: Sequence[Reply], places: np.ndarray) -> np.ndarray:
    """A reply meets others to the same turns. One that has no such rival meets others of its scale that have none."""
    rivals, lone = defaultdict(list), defaultdict[str, list[int]](list)
    for place in np.random.default_rng(0).permutation(places).tolist():
        rivals[replies[place].scale, replies[place].turns].append(place)
    for (scale, _), group in rivals.items():
        lone[scale] += group if len(group) == 1 else []
    pairs = [
        sorted((first, second), key=lambda place: -replies[place].score)
        for group in (*rivals.values(), *lone.values())
        for start, first in enumerate(group, 1)
        for second in group[start : start + _RIVALS]
        if replies[first].score != replies[second].score
    ]
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)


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
