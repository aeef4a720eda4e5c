"""A small network that talks about a division of books, hats and balls, and the player that `learn` trains with it."""

import copy
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Turn
from dialogym.envs.negotiation.messages import game_of, write_choice
from dialogym.errors import DialogymError
from dialogym.models.network import Network
from dialogym.models.tokens import pad
from dialogym.models.turns import Trainable
from dialogym.policies.policy import copied_dialogues

END, UNKNOWN, SELECTION = range(3)
FIXED_WORDS = ("<eos>", "<unk>", "<selection>", "book", "books", "hat", "hats", "ball", "balls")
"""Every vocabulary begins with these."""
MOST_ITEMS, MOST_VALUE = 4, 10
SHARES = list(itertools.product(range(MOST_ITEMS + 1), repeat=3))
NO_DEAL = len(SHARES)
"""A choice is a position in `SHARES`, or this."""
HEAD = 7
"""A row is three counts, three values, whether this side speaks first, and then words. END comes before each turn."""
IMPOSSIBLE = -1e9
_ITEM_WORDS = slice(3, 9)

_WORD = re.compile(r"<selection>|\w+(?:'\w+)?|\S")


@lru_cache(2**14)
def split_words(text: str) -> Sequence[str]:
    """People saw a picture of a basketball, and called it by either name."""
    return [word.lower().replace("basketball", "ball") for word in _WORD.findall(re.sub("[’`]", "'", text))]


def choose_words(texts: Iterable[str], least: int = 40) -> list[str]:
    """A vocabulary of the words that occur `least` times or more."""
    counts = Counter(word for text in texts for word in split_words(text))
    return [*FIXED_WORDS, *(word for word, count in counts.most_common() if count >= least and word not in FIXED_WORDS)]


def check_range(counts: Sequence[int], values: Sequence[int]) -> None:
    if max(counts) > MOST_ITEMS or max(values) > MOST_VALUE:
        raise DialogymError(
            f"The small negotiator knows up to {MOST_ITEMS} items of a kind, each worth up to {MOST_VALUE} points, and "
            f"was given counts {tuple(counts)} with values {tuple(values)}. Use scenarios that follow the paper."
        )


class NegotiatorNetwork(Network):
    """One LSTM reads the talk three times, once for each kind of item, and the three readings are pooled.

    A reading knows its item's count and value, and sees an item's name only as "this item" or "another item".
    So what is learned about hats holds for books, and each reading has one thing to follow: who gets its item.
    """

    kind = "negotiator"

    def __init__(self, words: list[str], embedding: int = 48, width: int = 64, dropout: float = 0.1) -> None:
        super().__init__()
        self.keep_sizes(locals(), "words embedding width dropout")
        self._ids = {word: number for number, word in enumerate(words)}
        views = torch.arange(len(words)).repeat(3, 1)
        views[:, _ITEM_WORDS] = torch.tensor([[3, 4, 5, 6, 5, 6], [5, 6, 3, 4, 5, 6], [5, 6, 5, 6, 3, 4]])
        self.views: Tensor
        self.register_buffer("views", views, persistent=False)
        self.words, self.speakers = nn.Embedding(len(words), embedding), nn.Embedding(2, embedding)
        self.items = nn.Linear(3 + MOST_ITEMS + 1 + MOST_VALUE + 1 + 2, embedding + width)
        self.lstm = nn.LSTM(embedding, width, batch_first=True)
        self.reading, self.pooling = nn.Linear(width, width), nn.Linear(width, width)
        self.next_word, self.next_item = nn.Linear(width, len(words)), nn.Linear(width, 2 * width)
        self.share = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 2 * (MOST_ITEMS + 1)))
        self.refusal = nn.Linear(width, 1)
        self.dropout = nn.Dropout(dropout)
        for table in (self.words, self.speakers):
            nn.init.normal_(table.weight, std=0.5)
        with torch.no_grad():  # open forget gates, so that an offer is remembered from the start of training
            self.lstm.get_parameter("bias_hh_l0")[width : 2 * width] += 1

    def encode(self, counts: Sequence[int], values: Sequence[int], talk: Sequence[tuple[bool, str]]) -> list[int]:
        """The row of a talk in which the sides take turns. With no turns yet, this side speaks first."""
        check_range(counts, values)
        row = [*counts, *values, int(not talk or talk[0][0]), END]
        for _, text in talk:
            ids = [self._ids.get(word, UNKNOWN) for word in split_words(text)]
            if len(ids) > 1 and ids[-1] == SELECTION:  # for people it was a button, and so a turn of its own
                ids.insert(-1, END)
            row += [*ids, END]
        return row

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.sizes["words"][number] for number in ids if number != END)

    def padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Counts and values [B, 6], words [B, T], whether this side says the next word [B, T], and lengths [B]."""
        table = pad(rows, self.device)
        ids = table[:, HEAD:]
        own = ((ids == END).cumsum(1) + table[:, HEAD - 1 : HEAD] + 1) % 2
        return table[:, : HEAD - 1], ids, own, torch.tensor([len(row) - HEAD for row in rows], device=self.device)

    def describe(self, sides: Tensor) -> Tensor:
        """Counts and values [B, 6] -> what each reading knows of its item [B, 3, embedding + width]."""
        counts, values = sides[:, :3], sides[:, 3:]
        parts = [
            torch.eye(3, device=self.device).expand(len(sides), 3, 3),
            functional.one_hot(counts, MOST_ITEMS + 1),
            functional.one_hot(values, MOST_VALUE + 1),
            torch.stack([values, counts * values], -1) / 4,
        ]
        return self.items(torch.cat(parts, -1))

    def read(self, items: Tensor, ids: Tensor, own: Tensor, row: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        """What `pool` gives after N words, each named by its `row` and `place`."""
        outputs = self.lstm(self._inputs(items, ids, own))[0].unflatten(0, (-1, 3)).transpose(1, 2)
        return self.pool(items[row], outputs[row, place])

    def read_to_ends(self, items: Tensor, ids: Tensor, own: Tensor, lengths: Tensor) -> Tensor:
        """The state [B, 2, 3, width] after each row's last word: the LSTM's output, and its cell."""
        each_length = lengths.cpu().repeat_interleave(3)
        packed = pack_padded_sequence(
            self._inputs(items, ids, own), each_length, batch_first=True, enforce_sorted=False
        )
        return _joined(self.lstm(packed)[1])

    def read_own_word(self, items: Tensor, word: Tensor, state: Tensor) -> Tensor:
        """The state after one more word [B] of this side's turn."""
        inputs = self._inputs(items, word[:, None], torch.ones_like(word)[:, None])
        output, cell = state.transpose(0, 1).flatten(1, 2).contiguous().split(1)
        return _joined(self.lstm(inputs, (output, cell))[1])

    def _inputs(self, items: Tensor, ids: Tensor, own: Tensor) -> Tensor:
        known = items[:, :, None, : self.words.embedding_dim]
        return (self.words(self.views[:, ids].transpose(0, 1)) + self.speakers(own)[:, None] + known).flatten(0, 1)

    def pool(self, items: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """At N places, the features of each item [N, 3, width] and of the whole talk [N, width]."""
        each = functional.relu(self.reading(outputs) + items[:, :, self.words.embedding_dim :])
        return each, self.dropout(torch.tanh(self.pooling(each.sum(1))) + outputs.mean(1))

    def word_logits(self, each: Tensor, whole: Tensor) -> Tensor:
        """[N, words]. An item's name, singular or plural, is scored by that item's reading."""
        logits = self.next_word(whole)
        forms = self.next_item(whole).unflatten(1, (2, -1))
        logits[:, _ITEM_WORDS] += (each[:, :, None] * forms[:, None]).sum(-1).flatten(1) / 4
        return logits

    def choice_logits(self, each: Tensor, whole: Tensor, counts: Tensor) -> Tensor:
        """Log-probabilities [N, NO_DEAL + 1]. A share is scored by what it takes and by what it leaves."""
        taken, left = self.share(torch.cat([each, whole[:, None].expand_as(each)], -1)).chunk(2, -1)
        rest = counts[:, :, None] - torch.arange(MOST_ITEMS + 1, device=self.device)
        scores = (taken + left.gather(2, rest.clamp(min=0))).masked_fill(rest < 0, IMPOSSIBLE)
        books, hats, balls = scores.log_softmax(-1).unbind(1)
        shares = (books[:, :, None, None] + hats[:, None, :, None] + balls[:, None, None, :]).flatten(1)
        refusal = self.refusal(whole)
        return torch.cat([shares + functional.logsigmoid(-refusal), functional.logsigmoid(refusal)], 1)


def _joined(state: tuple[Tensor, Tensor]) -> Tensor:
    return torch.cat(state).unflatten(1, (-1, 3)).transpose(0, 1)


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
