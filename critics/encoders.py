"""The critics on a Hugging Face encoder: tuned as two towers or as a cross-encoder, or frozen under small towers."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, logsigmoid, normalize, softplus

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.retrieval import Index
from dialogym.corpus.text import END, UNK, Vocabulary, fingerprint, join, tokenize
from dialogym.critics.base import Critic, Dialogues, WordCritic, paired, unread_share, with_other_rows
from dialogym.critics.settings import CriticCommandSettings
from dialogym.critics.training import Negatives, dialogues_of, fit_critic
from dialogym.metrics.wording import ngrams, repeated_share
from dialogym.models.fitting import Batches, fit
from dialogym.models.hub import open_shell, save_shell
from dialogym.models.network import in_chunks, mean_state, once_each
from dialogym.models.tokens import actions_of, lengths, pad
from dialogym.progress import Progress

_BATCH = 48
_MOST_WORDS = 256
_SCALE = 15.0  # of the tuned towers' cosine

VIEWS = 5
_FORM_WEIGHT = 2.0
_TERM_SCALE = 10.0  # the three terms' weights are kept in tenths, so that one learning rate suits all
_DISCOUNT, _FEATURES = 0.75, 14  # of the term for form
_MALFORMED = {
    "echo": 1.5,
    "part_echo": 1.5,
    "shuffle": 3.0,
    "repetition": 1.0,
    "stutter": 2.5,
    "query_repetition": 0.5,
    "keywords": 1.0,
    "empty": 0.2,
}
_CONVERSATION_PAIRS = 10  # so that a few long chats do not use up the budget
_CHUNK = 4096
_FORM_PAIRS, _FORM_STEPS = 12000, 1000
_ONE_TURN_SHARE = 0.25
_STATEMENT_SHARE, _STATEMENT_MASS = 1 / 8, 2.0
_NEAR_MISS_WEIGHT, _NEAR_MISS_HITS = 2.0, 400


def plain_style(text: str) -> str:
    """In one case and spacing, and without a last full stop, so that a corpus's habits are no cue."""
    return re.sub(r" (?=n't\b)", "", join(tokenize(text)[-_MOST_WORDS:]).lower()).rstrip(". ")


class EncoderCritic(Critic):
    """Its folder holds the whole encoder, so that it opens with no download."""

    usual_rate = 1e-4

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__()
        self.sizes = {"turns": turns, "tokens": tokens}
        self.encoder, self.tokenizer, self.turns, self.tokens = encoder, tokenizer, turns, tokens
        tokenizer.truncation_side = "left"  # the end of a turn is what gets answered

    def encode(
        self, texts: Sequence[Any], tokens: int, pool: Callable[[Sequence[Tensor], Tensor], Tensor] | None = None
    ) -> Tensor:
        """A row for each text, or pair of texts, cut to its last `tokens` tokens.

        The row is the mean of the last states, or what `pool` makes of every layer's states and the attention mask.
        """

        def read(chunk: Sequence[Any]) -> Tensor:
            batch = self.tokenizer(chunk, padding=True, truncation=True, max_length=tokens, return_tensors="pt")
            layers = self.encoder(**batch.to(self.device), output_hidden_states=True).hidden_states
            return pool(layers, batch.attention_mask) if pool else mean_state(layers[-1], batch.attention_mask)

        return once_each(lambda distinct: in_chunks(read, distinct, _BATCH), texts, lambda text: len(str(text)))

    def unread(self, turns: Sequence[str], reply: str) -> float:
        room = self.room(turns)
        read = room / max(self.count(plain_style(reply)), room)
        return 1 - read * (1 - unread_share(reply, tokenize, _MOST_WORDS))

    def room(self, turns: Sequence[str]) -> int:
        """For a reply to `turns`, in the encoder's tokens."""
        return self.tokens - self.tokenizer.num_special_tokens_to_add()

    def count(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def history(self, dialogue: Sequence[str]) -> str:
        return f" {self.tokenizer.sep_token} ".join(map(plain_style, dialogue[-self.turns :]))

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_shell(self.encoder, self.tokenizer, folder / "encoder")

    @classmethod
    def load(cls, folder: Path, **parts: Any) -> Self:
        encoder, tokenizer = open_shell(folder / "encoder")
        return super().load(folder, encoder=encoder, tokenizer=tokenizer, **parts)


class CrossCritic(EncoderCritic):
    """It reads the dialogue and the response together."""

    kind = "cross-critic"

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__(encoder, tokenizer, turns, tokens)
        self.head = nn.Linear(encoder.config.hidden_size, 1)

    def room(self, turns: Sequence[str]) -> int:
        """The longer text of a pair is cut first."""
        both = 3 * self.tokens - self.tokenizer.num_special_tokens_to_add(pair=True)
        return max(both - self.count(self.history(turns)), both // 2)

    def of_candidates(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        pairs = [(self.history(turns), plain_style(text)) for turns, text in paired(dialogues, candidates)]
        return self.head(self.encode(pairs, 3 * self.tokens))


class TowersCritic(EncoderCritic):
    """A scaled cosine of the dialogue's and the response's vectors. Each has a projection of its own."""

    kind = "towers-critic"

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__(encoder, tokenizer, turns, tokens)
        width = encoder.config.hidden_size
        self.of_dialogue, self.of_response = nn.Linear(width, width), nn.Linear(width, width)
        for projection in (self.of_dialogue, self.of_response):  # start as the encoder's own similarity
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        asked = normalize(self.of_dialogue(self.encode([*map(self.history, dialogues)], 2 * self.tokens)))
        said = self.of_response(self.encode([plain_style(text) for row in candidates for text in row], self.tokens))
        return _dot_scores(asked, _SCALE * normalize(said), 0, in_batch)


def _dot_scores(asked: Tensor, said: Tensor, extra: Tensor | float, in_batch: bool) -> Tensor:
    """Of two towers' vectors, [B, width] and [B × K, width]. `extra` is added to each row's own scores."""
    said = said.view(len(asked), -1, said.shape[1])
    own = torch.einsum("bd,bkd->bk", asked, said) + extra
    return with_other_rows(own, asked @ said[:, 0].T) if in_batch else own


class Form(nn.Module):
    """A small classifier on a response's bigrams, repeats, length and likeness to the last two turns."""

    counts: Tensor
    followers: Tensor
    bigrams: Tensor
    bigram_counts: Tensor

    def __init__(self, vocabulary: Vocabulary, bigrams: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.register_buffer("counts", torch.zeros(len(vocabulary)))
        self.register_buffer("followers", torch.zeros(len(vocabulary)))
        self.register_buffer("bigrams", torch.zeros(bigrams, dtype=torch.long))
        self.register_buffer("bigram_counts", torch.zeros(bigrams))
        self.classify = nn.Sequential(nn.BatchNorm1d(_FEATURES), nn.Linear(_FEATURES, 32), nn.GELU(), nn.Linear(32, 1))

    @classmethod
    def count(cls, vocabulary: Vocabulary, texts: Sequence[str]) -> "Form":
        """With the bigrams of `texts`, and a classifier that has yet to be trained."""
        stream = np.array([END, *(i for text in texts for i in (*vocabulary.ids(_words(text)), END))])
        size = len(vocabulary)
        bigrams, counts = np.unique(stream[:-1] * size + stream[1:], return_counts=True)
        form = cls(vocabulary, len(bigrams))
        form.counts.copy_(torch.from_numpy(np.bincount(stream[:-1], minlength=size)))
        form.counts[UNK] = 0
        form.followers.copy_(torch.from_numpy(np.bincount(bigrams // size, minlength=size)))
        form.bigrams.copy_(torch.from_numpy(bigrams))
        form.bigram_counts.copy_(torch.from_numpy(counts))
        return form

    def forward(self, dialogues: Dialogues, responses: Sequence[str]) -> Tensor:
        """The logit that each response is well formed."""
        return self.classify(self.features(dialogues, responses)).squeeze(1)

    def features(self, dialogues: Dialogues, responses: Sequence[str]) -> Tensor:
        words = [_words(response) for response in responses]
        counted = [
            [
                float(not own),
                *(repeated_share(own, order) for order in (1, 2, 3)),
                sum(first == second for first, second in ngrams(own, 2)) / max(len(own) - 1, 1),
                *(max(_likeness(own, turn, order) for turn in turns) for order in (1, 2)),
            ]
            for own, turns in zip(words, ([*map(_words, turns[-2:])] for turns in dialogues), strict=True)
        ]
        ids = pad([self.vocabulary.ids(own) for own in words], self.counts.device)
        lifts, steps = self._lifts(ids), lengths(ids) + 1
        total, last = lifts.sum(1), lifts.gather(1, steps[:, None] - 1)[:, 0]
        order = [total / steps, total, lifts.amin(1), (lifts < 0).sum(1) / steps, lifts[:, 0], last, steps.log()]
        return torch.cat([torch.stack(order, 1), torch.tensor(counted, device=ids.device)], 1)

    def _lifts(self, ids: Tensor) -> Tensor:
        """log p(word | the word before) / p(word), by absolute discounting; 0 at unknown words and padding."""
        before, after = nn.functional.pad(ids, (1, 0), value=END), actions_of(ids)
        keys = before * len(self.counts) + after
        places = torch.searchsorted(self.bigrams, keys).clamp(max=len(self.bigrams) - 1)
        seen = (self.bigram_counts[places] * (self.bigrams[places] == keys) - _DISCOUNT).clamp(min=0)
        lift = seen * self.counts.sum() / self.counts[after] + _DISCOUNT * self.followers[before]
        return torch.where(self.counts[before] * self.counts[after] > 0, (lift / self.counts[before]).log(), 0.0)


def _words(text: str) -> list[str]:
    return [token for token in tokenize(plain_style(text)) if token[0].isalnum()]


def _likeness(first: Sequence[str], second: Sequence[str], order: int) -> float:
    left, right = set(ngrams(first, order)), set(ngrams(second, order))
    return 2 * len(left & right) / max(len(left) + len(right), 1)


class FrozenCritic(EncoderCritic, WordCritic):
    """Each turn is encoded once in training, so on a CPU it learns from fifty times the pairs of a tuned encoder.

    The score adds the towers' cosine, the encoder's own cosines of the response with the query and with the earlier
    turns, and the log-probability that the response is well formed.
    """

    kind = "frozen-critic"
    usual_rate = 2e-3
    centre: Tensor
    spread: Tensor

    def __init__(
        self, encoder: Any, tokenizer: Any, vocabulary: Vocabulary, turns: int, tokens: int, bigrams: int
    ) -> None:
        super().__init__(encoder.requires_grad_(False), tokenizer, turns, tokens)
        self.sizes["bigrams"], self.vocabulary = bigrams, vocabulary
        width = encoder.config.hidden_size
        self.register_buffer("centre", torch.zeros(VIEWS, width))
        self.register_buffer("spread", torch.ones(VIEWS, width))
        self.of_dialogue, self.of_response = _tower((VIEWS + 1) * width), _tower(VIEWS * width)
        self.term_weights = nn.Parameter(torch.tensor([1.0, 0.6, 0.2]))
        self.form = Form(vocabulary, bigrams)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        self.form.eval()
        return self

    @torch.no_grad()
    def views(self, texts: Sequence[str]) -> Tensor:
        """[texts, VIEWS, width]. The top layer has a turn's topic; middle layers keep how it opens and ends."""

        def pool(layers: Sequence[Tensor], mask: Tensor) -> Tensor:
            middle, higher = layers[len(layers) // 2], layers[min(len(layers) // 2 + 1, len(layers) - 1)]
            last_word = higher[torch.arange(len(mask), device=mask.device), mask.sum(1) - 2]
            means = [mean_state(layers[-1], mask), mean_state(middle, mask)]
            return torch.stack([*means, middle[:, 1], last_word, higher[:, 0]], 1)

        return self.encode([plain_style(text) for text in texts], self.tokens, pool)

    def dialogue_vectors(self, query: Tensor, earlier: Tensor, present: Tensor) -> Tensor:
        """From the query's views, and the first view [B, turns − 1, width] of the turns before it, latest first."""
        weights = present * 0.5 ** torch.arange(present.shape[1], device=present.device)
        topic = (earlier * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1)
        standard_topic = (topic - self.centre[0]) / self.spread[0] * present.any(1, keepdim=True)
        tower = self.of_dialogue(torch.cat([self._standard(query), standard_topic], 1))
        of_towers, of_query, of_earlier = _TERM_SCALE * self.term_weights
        likeness = of_query * normalize(query[:, 0]) + of_earlier * normalize(topic)
        return torch.cat([of_towers * normalize(tower), likeness], 1)

    def response_vectors(self, views: Tensor) -> Tensor:
        return torch.cat([normalize(self.of_response(self._standard(views))), normalize(views[:, 0])], 1)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        latest_first = [list(reversed(turns[-self.turns :])) for turns in dialogues]
        turns = [text for row in latest_first for text in row + row[:1] * (self.turns - len(row))]
        responses = [text for row in candidates for text in row]
        heard, said = self.views(turns + responses).split([len(turns), len(responses)])
        heard = heard.view(len(dialogues), self.turns, *heard.shape[1:])
        present = torch.tensor([[back < len(row) for back in range(self.turns)] for row in latest_first])
        asked = self.dialogue_vectors(heard[:, 0], heard[:, 1:, 0], present[:, 1:].to(self.device))
        form = logsigmoid(self.form([turns for turns, _ in paired(dialogues, candidates)], responses))
        return _dot_scores(asked, self.response_vectors(said), _FORM_WEIGHT * form.view(len(asked), -1), in_batch)

    def _standard(self, views: Tensor) -> Tensor:
        return ((views - self.centre) / self.spread).flatten(1)


def _tower(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(inputs, 384), nn.GELU(), nn.Dropout(0.2), nn.Linear(384, 256))


class FrozenTraining:
    """First the term for form, and then the towers. Texts are known by their rows among those that are encoded.

    The true response competes with the batch's others, statements that reply to nothing, generic replies, and a near
    miss that shares a rare word with the query.
    """

    def __init__(
        self, corpus: Corpus, settings: CriticCommandSettings, rng: np.random.Generator, progress: Progress
    ) -> None:
        self._corpus, self._settings, self._rng, self._progress = corpus, settings, rng, progress
        every = np.sort(corpus.critic_pairs)
        conversations = np.split(every, np.flatnonzero(np.diff(corpus.first_turn[every])) + 1)
        self._conversations = [conversations[place] for place in rng.permutation(len(conversations))]
        self._negatives = Negatives(corpus, rng)

    def fit(self, encoder: Any, tokenizer: Any, device: torch.device) -> FrozenCritic:
        settings, form = self._settings, self._fit_form()
        sizes = settings.critic_turns, settings.critic_tokens, len(form.bigrams)
        critic = self._critic = FrozenCritic(encoder, tokenizer, self._corpus.vocabulary, *sizes)
        critic.form = form.requires_grad_(False)
        self._encode(critic.to(device).eval(), self._choose_pairs())
        draws = Batches(np.zeros(len(self._responses)), settings.critic_batch, self._rng)
        fit_critic(critic, self._loss, draws, settings, "Train the towers", self._progress, weight_decay=0.1)
        return critic

    def _fit_form(self) -> Form:
        """The classifier's examples stay out of the counts, or every real bigram would look familiar to it."""
        corpus, progress, held = self._corpus, self._progress, max(len(self._conversations) // 7, 1)
        most = min(_FORM_PAIRS, self._settings.critic_pairs)
        pairs = self._rng.permutation(np.concatenate(self._conversations[:held]))[:most].tolist()
        examples = {corpus.response(pair) for pair in pairs}
        counted = dict.fromkeys(corpus.response(pair) for part in self._conversations[held:] for pair in part)
        with progress.single("Count bigrams"):
            form = Form.count(corpus.vocabulary, [text for text in counted if text not in examples])
            responses = [*map(corpus.response, pairs), *(self._negatives.draw(pair, _MALFORMED) for pair in pairs)]
            features = form.features(dialogues_of(corpus, pairs, 2) * 2, responses)
        labels = (torch.arange(len(features)) < len(pairs)).float()

        def loss() -> Tensor:
            drawn = torch.randint(len(features), (512,))
            return binary_cross_entropy_with_logits(form.classify(features[drawn])[:, 0], labels[drawn])

        fit(form, loss, None, stage="Train the form term", steps=_FORM_STEPS, rate=1e-2, clip_norm=5, progress=progress)
        return form

    def _choose_pairs(self) -> list[int]:
        """Distinct pairs with responses that fit. Neighbours are taken together, since they share their turns."""
        corpus, sizes, chosen = self._corpus, np.diff(self._corpus.tokens.offsets), {}
        for pairs in self._conversations:
            fitting = pairs[sizes[pairs + 1] <= 0.75 * self._settings.critic_tokens]
            start = self._rng.integers(max(len(fitting) - _CONVERSATION_PAIRS, 0) + 1)
            for pair in fitting[start : start + _CONVERSATION_PAIRS].tolist():
                chosen[fingerprint(corpus.query(pair)), fingerprint(corpus.response(pair))] = pair
        return list(chosen.values())[: self._settings.critic_pairs]

    def _encode(self, critic: FrozenCritic, pairs: list[int]) -> None:
        corpus, statements, rows = self._corpus, self._negatives.statements, dict[str, int]()

        def rows_of(texts: list[str]) -> list[int]:
            return [rows.setdefault(text, len(rows)) for text in texts]

        dialogues = [rows_of(turns)[::-1] for turns in dialogues_of(corpus, pairs, critic.turns)]
        self._turns = np.array([row + [-1] * (critic.turns - len(row)) for row in dialogues])
        self._responses = np.array(rows_of([corpus.response(pair) for pair in pairs]))
        self._generic = np.array(rows_of(self._negatives.generic_replies))
        drawn = self._rng.permutation(len(statements))[: len(pairs) // 8]
        self._statements = np.array(rows_of([statements[place] for place in drawn]), dtype=np.int64)

        self._words = [[word for word in dict.fromkeys(tokenize(text)) if len(word) > 2] for text in rows]
        self._candidates = np.union1d(self._responses, self._statements)
        index = Index((self._words[row] for row in self._candidates), self._candidates)
        self._holding = cache(lambda word: index.search([word], _NEAR_MISS_HITS))

        texts = list(rows)
        self._progress.start("Encode the turns", len(texts))
        self._views = torch.empty(len(texts), *critic.centre.shape, dtype=torch.half, device=critic.device)
        for start in range(0, len(texts), _CHUNK):  # into place, since a joining would need the memory twice
            self._views[start : start + _CHUNK] = critic.views(chunk := texts[start : start + _CHUNK])
            self._progress.advance(len(chunk))
        some = self._views[:: len(texts) // 10000 + 1].float()
        critic.centre.copy_(some.mean(0))
        critic.spread.copy_(some.std(0) + 1e-3)

    def _loss(self, drawn: np.ndarray) -> Tensor:
        critic, rng, views, batch = self._critic, self._rng, self._views, len(drawn)
        turns, responses = self._turns[drawn], self._responses[drawn]
        turns[rng.random(batch) < _ONE_TURN_SHARE, 1:] = -1
        present = torch.from_numpy(turns[:, 1:] >= 0).to(critic.device)
        asked = critic.dialogue_vectors(views[turns[:, 0]].float(), views[turns[:, 1:], 0].float(), present)

        statements = rng.choice(self._statements, min(math.ceil(batch * _STATEMENT_SHARE), len(self._statements)))
        generic = rng.choice(self._generic, batch // 32)
        near = np.array([self._near_miss(row[:2], true) for row, true in zip(turns[::2], responses[::2], strict=True)])
        groups = (responses, generic, statements, near)
        vectors = critic.response_vectors(views[np.concatenate(groups)].float()).split([len(rows) for rows in groups])
        among = asked @ vectors[0].T
        # A few statements stand for many: their weight is that of `_STATEMENT_MASS` batches.
        rivals = [among, asked @ vectors[1].T, asked @ vectors[2].T + math.log(_STATEMENT_MASS / _STATEMENT_SHARE)]
        true = torch.arange(batch, device=critic.device)
        ranking = (cross_entropy(torch.cat(rivals, 1), true) + cross_entropy(among.T, true)) / 2
        return ranking + _NEAR_MISS_WEIGHT * softplus((asked[::2] * vectors[3]).sum(1) - among.diagonal()[::2]).mean()

    def _near_miss(self, turns: np.ndarray, true: int) -> int:
        hits = [self._holding(word) for turn in turns if turn >= 0 for word in self._words[turn]]
        rare = [rows for rows in hits if 5 < len(rows) < _NEAR_MISS_HITS]
        rows = rare[self._rng.integers(len(rare))] if rare else self._candidates
        found = rows[self._rng.integers(len(rows))]
        return int(found if found != true else self._rng.choice(self._candidates))
