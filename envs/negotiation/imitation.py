"""The small negotiator as `learn --data` trains it: it first imitates people, whose talks this reads."""

import math
import re
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import by_name
from dialogym.envs.conversations import Conversations
from dialogym.envs.negotiation.negotiator import (
    END,
    NO_DEAL,
    SELECTION,
    SHARES,
    Negotiator,
    NegotiatorNetwork,
    check_range,
    choose_words,
)
from dialogym.envs.rollout import play_held_out
from dialogym.errors import DialogymError
from dialogym.files import read_text
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.policies.policy import Policy
from dialogym.processes import by_first
from dialogym.progress import SILENT, Progress
from dialogym.rewards.mix import NO_TERMS, Mix
from dialogym.runs.folder import START, RunFolder

Talk = tuple[tuple[bool, str], ...]
"""Turns in order: whether this side spoke, and what was said."""

_SIDE = r"\d+(?: \d+){5}"
_TALK = r"(?P<talk>(?:YOU|THEM): .*<selection>)"
_PLAIN = re.compile(rf"(?P<own>{_SIDE}) {_TALK} (?P<outcome>.* (?:agree|disagree)) (?P<other>{_SIDE})")
_TAGGED = re.compile(
    rf"<input> (?P<own>{_SIDE}) </input> <dialogue> {_TALK} </dialogue> <output> (?P<outcome>.*) </output> "
    rf"<partner_input> (?P<other>{_SIDE}) </partner_input>"
)
_TRAINING_FILES, _HELD_OUT_FILES = ("train.txt", "data.txt"), ("val.txt", "test.txt")
_HELD_OUT_ONE_IN = 12


class Record(NamedTuple):
    """One talk, as one side saw it. Numbers are for books, hats and balls.

    `share` is what this side took in an agreed deal, and `is_refused` says that both chose to have no deal.
    Where the two sides' choices did not match, or one left, neither is set.
    """

    counts: tuple[int, ...]
    values: tuple[int, ...]
    partner_values: tuple[int, ...]
    talk: Talk
    share: tuple[int, ...] | None
    is_refused: bool

    @property
    def key(self) -> str:
        """The same for both sides' views of a talk."""
        return repr((self.counts, sorted([self.values, self.partner_values]), [text for _, text in self.talk]))


class People(NamedTuple):
    train: list[Record]
    validation: list[Record]
    test: list[Record]


def read_negotiations(folder: str | Path) -> People:
    """Read `train.txt` or else `data.txt`, less every talk that `val.txt` or `test.txt` has from either side.

    In place of a missing `val.txt` or `test.txt`, a twelfth of the talks is held out by their text.
    """
    folder = Path(folder).expanduser()
    source = next((file for name in _TRAINING_FILES if (file := folder / name).is_file()), None)
    if source is None:
        raise DialogymError(
            f"{folder} is not a folder with data.txt or train.txt. Give --data the folder src/data/negotiate of "
            "https://github.com/facebookresearch/end-to-end-negotiator."
        )
    train, held_out = _read(source), []
    for part, name in enumerate(_HELD_OUT_FILES):
        if (folder / name).is_file():
            held_out.append(_read(folder / name))
        else:
            held_out.append([one for one in train if zlib.crc32(one.key.encode()) % _HELD_OUT_ONE_IN == part])
        keys = {one.key for one in held_out[-1]}
        train = [one for one in train if one.key not in keys]
    if not (train and all(held_out)):
        raise DialogymError(f"{folder} has too few negotiations to train on some and test on others. Add more.")
    return People(train, *held_out)


def _read(file: Path) -> list[Record]:
    if not (text := read_text(file)).strip():
        raise DialogymError(f"{file} is empty. Fetch it again, or remove it.")
    lines = enumerate(text.splitlines(), 1)
    return [_parse(" ".join(line.split()), f"Line {number} of {file}") for number, line in lines if line.strip()]


def _parse(line: str, place: str) -> Record:
    found = _PLAIN.fullmatch(line) or _TAGGED.fullmatch(line)
    if not found:
        raise DialogymError(
            f"{place} is not a negotiation. Mend or remove it. A line looks like this: 1 4 4 1 1 2 THEM: the hats "
            "for me <eos> YOU: <selection> item0=1 item1=0 item2=1 <eos> reward=6 agree 1 0 4 2 1 2"
        )
    own, other = (tuple(map(int, found[side].split())) for side in ("own", "other"))
    turns = [turn.strip().partition(" ") for turn in found["talk"].split("<eos>")]
    talk = tuple((speaker == "YOU:", text) for speaker, _, text in turns)
    outcome = "" if "disagree" in found["outcome"] else found["outcome"]
    share = tuple(map(int, re.findall(r"item\d=(\d+)", outcome)[:3]))
    if share and (len(share) < 3 or any(taken > count for taken, count in zip(share, own[::2], strict=True))):
        raise DialogymError(f"{place} has a choice that its items do not allow. Mend or remove it.")
    return Record(own[::2], own[1::2], other[1::2], talk, share or None, bool(re.search("no.agreement", outcome)))


_BATCH = 32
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
    train: Sequence[Record],
    validation: Sequence[Record],
    steps: int,
    rate: float,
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
        reading = _reading_of(network, [rows[number] for number in batch], labels[batch])
        # By the usual length: a batch has talks of like length, and a word should count the same in each.
        return (reading.word_losses @ weights[batch] + _CHOICE_WEIGHT * reading.choice_loss) / (
            len(batch) * sizes.mean()
        )

    def held_out_loss() -> Tensor:
        return torch.tensor(math.log(imitation_figures(network, validation)["perplexity"]))

    fit(
        network, next_loss, draws,
        stage=stage, steps=steps, rate=rate, clip_norm=1.0, progress=progress, held_out_loss=held_out_loss,
    )  # fmt: skip


@torch.no_grad()
def imitation_figures(network: NegotiatorNetwork, negotiations: Sequence[Record]) -> dict[str, float]:
    """`perplexity` for each word or end of a turn, and `choice_accuracy` where the two people's choices matched."""
    rows, labels = _examples(network, sorted(negotiations, key=lambda one: sum(len(text) for _, text in one.talk)))
    parts = [_reading_of(network, rows[at : at + 64], labels[at : at + 64]) for at in range(0, len(rows), 64)]
    is_right = torch.cat([part.choices for part in parts]) == labels
    loss = float(torch.cat([part.word_losses for part in parts]).sum())
    return {
        "perplexity": math.exp(loss / sum(int(part.words) for part in parts)),
        "choice_accuracy": int(is_right.sum()) / max(int((labels != _NO_LABEL).sum()), 1),
    }


def _examples(network: NegotiatorNetwork, negotiations: Sequence[Record]) -> tuple[list[list[int]], Tensor]:
    rows = [network.encode(one.counts, one.values, one.talk) for one in negotiations]
    labels = [
        SHARES.index(one.share) if one.share else NO_DEAL if one.is_refused else _NO_LABEL for one in negotiations
    ]
    return rows, torch.tensor(labels, device=network.device)


def _reading_of(network: NegotiatorNetwork, rows: Sequence[Sequence[int]], labels: Tensor) -> _Reading:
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


_PEOPLE, _FIRST, _SECOND = "negotiations", "pretrained/negotiator", "pretrained/second_partner"
_PARTNER_TEMPERATURE = 0.5
"""As in the paper. It is part of the game, so --temperature does not change it."""


class SmallNegotiator:
    """One network imitates people, and a copy of it is trained against it. A second, of another seed, only tests.

    This is what `learn` trains in place of a chat model, and it has the methods of `ChatStudent`.
    """

    def __init__(
        self, folder: RunFolder, settings: Any, conversations: Conversations, prompts: Sequence[Dialogue], earlier: str
    ) -> None:
        self.folder, self.settings, self._conversations = folder, settings, conversations
        self.pinned: dict[str, Any] = {}
        self._source = Path(earlier, _PEOPLE) if earlier else Path(settings.data)
        self._people = read_negotiations(self._source)
        for negotiation in (one for part in self._people for one in part):
            check_range(negotiation.counts, negotiation.values)
        for prompt in prompts:
            check_range(prompt.extras["counts"], [*prompt.extras["values"], *prompt.extras["partner_values"]])

    def fill(self, path: Path) -> None:
        (path / _PEOPLE).mkdir()
        for name in (*_TRAINING_FILES, *_HELD_OUT_FILES):
            if (file := self._source.expanduser() / name).is_file():
                shutil.copyfile(file, path / _PEOPLE / name)
        if self.settings.continue_from:
            for part in (_FIRST, _SECOND):
                RunFolder(path).copy_from(RunFolder.open(self.settings.continue_from), part)

    def policy(self, progress: Progress) -> Negotiator:
        settings, games = self.settings, self._conversations
        first = self._imitator(_FIRST, "Imitate people", progress)
        second = Negotiator(
            self._imitator(_SECOND, "Imitate people again, for a second partner", progress), _PARTNER_TEMPERATURE
        )
        if not settings.partner:
            games.partner = Negotiator(first, _PARTNER_TEMPERATURE)
        self._second_games = Conversations(games.make, Mix(NO_TERMS), None, second, games.turns)
        policy = Negotiator(_open(self.folder.part(_FIRST), settings), settings.temperature, settings.max_new_tokens)
        if settings.continue_from:
            policy.network.load_state_dict(_open(self.folder.part(START) / "model", settings).state_dict())
        return policy

    def _imitator(self, part: str, stage: str, progress: Progress) -> NegotiatorNetwork:
        settings, people = self.settings, self._people
        if not by_first(lambda: self.folder.has(part)):
            rng = seed_stage(settings.seed, part)
            network = NegotiatorNetwork(choose_words(text for one in people.train for _, text in one.talk))
            network.to(pick_device(settings.device))
            budget = settings.imitation_steps, settings.imitation_rate
            imitate(network, people.train, people.validation, *budget, rng, stage, progress)
            by_first(lambda: self.folder.store(part, network.save))
        return _open(self.folder.part(part), settings)

    def finish(self, policy: Negotiator) -> None:
        """Its weights are whole as they are."""

    def save(self, policy: Negotiator, folder: Path) -> None:
        (folder / "model").mkdir()
        policy.network.save(folder / "model")

    def figures(self, policy: Negotiator, prompts: Sequence[Dialogue], progress: Progress) -> dict[str, float]:
        progress.start("Play the second partner", len(prompts))
        played = play_held_out(policy, self._second_games, prompts, 1, self.settings.seed, progress)
        games = by_name(each.figures for each in played if not each.partner_error)
        names = ("score", "partner_score", "agreed") if games else ()
        second = {f"second_partner/{name}": float(games[name].mean()) for name in names}
        return imitation_figures(policy.network, self._people.test) | second

    @staticmethod
    def load(folder: RunFolder, settings: Any, part: str) -> Policy:
        source = folder.part(part) / "model" if part else folder.part(_FIRST)
        return Negotiator(_open(source, settings), 0.0, settings.max_new_tokens)


def _open(folder: Path, settings: Any) -> NegotiatorNetwork:
    return NegotiatorNetwork.load(folder).to(pick_device(settings.device))
