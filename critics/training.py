"""Training a critic to pick the human response from wrong ones (Cai et al., Eq. 12), and making those wrong ones."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.retrieval import Index
from dialogym.corpus.text import SENTENCE_ENDS, UNK, fingerprint, join, split_cased, tokenize
from dialogym.critics.base import Critic, log_share
from dialogym.critics.lstm import LstmCritic
from dialogym.models.fitting import Batches, fit
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import SILENT, Progress
from dialogym.settings import CriticTrainingSettings

HARD_NEGATIVES = {
    "echo": 2.0,
    "part_echo": 1.0,
    "shuffle": 2.0,
    "repetition": 1.0,
    "query_repetition": 1.0,
    "stutter": 1.0,
    "keywords": 0.5,
    "generic": 1.0,
    "near_miss": 1.0,
    "empty": 0.2,
}
"""How often each kind is drawn under the guarded recipe."""
_GENERIC_REPLIES = 50
_NEAR_MISSES = 20
_ENDS = SENTENCE_ENDS | {"...", *"。\uff01\uff1f"}


class Negatives:
    """Wrong responses that a weak critic would like. Each kind is a method from a pair of the corpus to a text."""

    def __init__(self, corpus: Corpus, rng: np.random.Generator, longest: int | None = None) -> None:
        """With `longest`, the negatives are made from responses of at most so many tokens."""
        self._corpus, self._rng, self._longest = corpus, rng, longest

    def response(self, pair: int) -> str:
        return self.shortened(self._corpus.response(pair))[0]

    def shortened(self, text: str) -> tuple[str, bool]:
        """The first sentences that fit in `longest` tokens, and True. If none does, that many tokens and False."""
        most = self._longest
        if most is None or len(text) <= most or len(words := split_cased(text)) <= most:
            return text, True
        ends = [place + 1 for place in range(3, most) if words[place] in _ENDS]
        return " ".join(words[: max(ends, default=most)]), bool(ends)

    def draw(self, pair: int, shares: Mapping[str, float]) -> str:
        """A negative of a kind drawn by `shares`. One that equals the true response gives way to a random one."""
        point = self._rng.random() * sum(shares.values())
        kind = list(shares)[int(np.searchsorted(np.cumsum(list(shares.values())), point, side="right"))]
        text: str = getattr(self, kind)(pair)
        return text if tokenize(text) != tokenize(self.response(pair)) else self.random(pair)

    def random(self, pair: int) -> str:
        """Another query's response."""
        train = self._corpus.split("train")
        return self.response(train[self._rng.integers(len(train))])

    def echo(self, pair: int) -> str:
        return self._corpus.query(pair)

    def part_echo(self, pair: int) -> str:
        """The query without some words at either end, or a policy would pass by changing one."""
        words = split_cased(self._corpus.query(pair))
        start, cut = self._rng.integers(len(words) // 4 + 1, size=2)
        return join(words[start : len(words) - cut])

    def shuffle(self, pair: int) -> str:
        words = split_cased(self.response(pair))
        return join(words[place] for place in self._rng.permutation(len(words)))

    def repetition(self, pair: int) -> str:
        """The response's start, and then one to three of its words over and over."""
        return self._loop(split_cased(self.response(pair)), keep_start=True)

    def query_repetition(self, pair: int) -> str:
        return self._loop(split_cased(self._corpus.query(pair)), keep_start=False)

    def stutter(self, pair: int) -> str:
        """The whole response, with a phrase of it said once or twice more."""
        words = split_cased(self.response(pair))
        start = self._rng.integers(len(words))
        end = start + self._rng.integers(1, 7)
        return join(words[:end] + words[start:end] * self._rng.integers(1, 3) + words[end:])

    def splice(self, pair: int) -> str:
        """The response's start, and the end of another."""
        own, other = split_cased(self.response(pair)), split_cased(self.random(pair))
        return join(own[: len(own) // 2 + self._rng.integers(2)] + other[len(other) // 2 :])

    def swap(self, pair: int) -> str:
        """The response, with about a quarter of its words taken from another."""
        own, other = split_cased(self.response(pair)), split_cased(self.random(pair))
        for place in self._rng.permutation(len(own))[: len(own) // 4 + 1]:
            own[place] = other[self._rng.integers(len(other))]
        return join(own)

    def stuffing(self, pair: int) -> str:
        """The response, with the rarest word of one to three others put in anywhere."""
        words = split_cased(self.response(pair))
        for _ in range(self._rng.integers(1, 4)):
            other = tokenize(self.random(pair))
            words.insert(self._rng.integers(len(words) + 1), other[self._rarest(other)])
        return join(words)

    def cut(self, pair: int) -> str:
        """The response, broken off after one of its stop words."""
        words = tokenize(self.response(pair))
        places = [n for n, word in enumerate(words[:-1]) if word in self._corpus.stop_words and word[0].isalnum()]
        return join(words[: self._rng.choice(places) + 1]) if places else self.swap(pair)

    def with_unknown_word(self, sample: str) -> str:
        """An agent's sample, with a word that no agent can write just as often as people's responses have one."""
        words, human = tokenize(sample), tokenize(self.random(0))
        rarest = human[self._rarest(human)]
        if not words or self._corpus.vocabulary.ids([rarest]) != [UNK]:
            return sample
        words[self._rarest(words)] = rarest
        return join(words)

    def statement(self, pair: int) -> str:
        """One of the `statements`, on the query's topic if there is one."""
        hits = self._on_topic(self._statements, pair)
        return self.statements[self._rng.choice(hits)] if len(hits) else self.random(pair)

    def aside(self, pair: int) -> str:
        """A statement that opens as few replies do, mostly with the query's rarest word in place of its own."""
        words = tokenize(self._asides[self._rng.integers(len(self._asides))])
        if self._rng.random() < 0.8 and (asked := self._asked(pair)):
            words[self._rarest(words)] = asked[self._rarest(asked)]
        return join(words)

    def graft(self, pair: int) -> str:
        """Another query's short response, with one of this query's two rarest words in place of its own rarest."""
        frame = min((tokenize(self.random(pair)) for _ in range(3)), key=lambda words: abs(len(words) - 5))
        asked = self._asked(pair) or [*frame]
        word = asked.pop(self._rarest(asked))
        if asked and self._rng.random() < 0.25:
            word = asked[self._rarest(asked)]
        if self._rng.random() < 0.2:
            return join([word, self._rng.choice([*"?!,"]), *frame])
        frame[self._rarest(frame)] = word
        return join(frame)

    def keywords(self, pair: int) -> str:
        """A list of the pair's longer words, which has the right topic and says nothing."""
        both = tokenize(f"{self._corpus.query(pair)} {self.response(pair)}")
        words = [word for word in dict.fromkeys(both) if len(word) > 3 and word not in self._corpus.stop_words]
        return join(words[place] for place in self._rng.permutation(len(words))[: self._rng.integers(3, 9)])

    def generic(self, pair: int) -> str:
        """One of the commonest training responses."""
        return self.generic_replies[self._rng.integers(len(self.generic_replies))]

    def empty(self, pair: int) -> str:
        return ""

    def near_miss(self, pair: int) -> str:
        """A response from another conversation that shares the query's rarer words."""
        first_turn = self._corpus.first_turn
        hits = [hit for hit in self._on_topic(self._responses, pair) if first_turn[hit] != first_turn[pair]]
        return self.response(hits[self._rng.integers(len(hits))]) if hits else self.random(pair)

    def _asked(self, pair: int) -> list[str]:
        return [word for word in tokenize(self._corpus.query(pair)) if word[0].isalnum()]

    def _on_topic(self, index: Index, pair: int) -> list[int]:
        words = [word for word in tokenize(self._corpus.query(pair)) if word not in self._corpus.stop_words]
        return index.search(words, _NEAR_MISSES)

    def _rarest(self, words: list[str]) -> int:
        """Its place. The vocabulary has the commonest words first."""
        ids = self._corpus.vocabulary.ids(words)
        return ids.index(UNK if UNK in ids else max(ids))

    def _loop(self, words: list[str], keep_start: bool) -> str:
        start = self._rng.integers(len(words))
        loop = words[start : start + self._rng.integers(1, 4)] * self._rng.integers(3, 7)
        return join((words[:start] if keep_start else []) + loop)

    @cached_property
    def generic_replies(self) -> list[str]:
        responses = [self._corpus.response(pair) for pair in self._corpus.split("train")]
        spellings = {fingerprint(response): response for response in responses}
        return [spellings[key] for key, _ in Counter(map(fingerprint, responses)).most_common(_GENERIC_REPLIES)]

    @cached_property
    def _responses(self) -> Index:
        return Index.of_responses(self._corpus)

    @cached_property
    def statements(self) -> list[str]:
        """Sentences from deep inside long turns: fluent, and not how anyone begins a reply."""
        turns = (self._corpus.response(pair) for pair in self._corpus.critic_pairs)
        late = (sentence for turn in turns for sentence in re.split(r"(?<=[.!?]) +", turn)[2:])
        return list(dict.fromkeys(text for text in late if 6 <= len(text.split()) <= 20 and text[-1] not in "?!"))

    @cached_property
    def _asides(self) -> list[str]:
        """The statements whose first word opens under half as large a share of the responses."""
        corpus, firsts = self._corpus, [self._corpus.vocabulary.encode(text)[0] for text in self.statements]
        theirs, own = Counter(corpus.response_ids(corpus.split("train"))[:, 0].tolist()), Counter(firsts)
        is_odd = [own[word] * theirs.total() > 2 * theirs[word] * own.total() for word in firsts]
        return [*compress(self.statements, is_odd)] or self.statements or self.generic_replies

    @cached_property
    def _statements(self) -> Index:
        return Index(map(tokenize, self.statements), np.arange(len(self.statements)))


class CriticTraining:
    """The critic's objective on a corpus.

    Under the `paper` recipe, the human response competes with a generated and a random one. Under
    `guarded`, it competes with the batch's other responses and with `hard_negatives` more, the first of
    which is the generated one where the pair has one.
    """

    neighbours = 1
    """Pairs that follow one another are drawn so many at a time, which makes them each other's negatives."""

    def __init__(
        self, critic: Critic, corpus: Corpus, settings: CriticTrainingSettings, recipe: str, rng: np.random.Generator
    ) -> None:
        self.critic, self._corpus, self._settings, self._rng = critic, corpus, settings, rng
        self._guarded, self._hard_negatives = recipe == "guarded", settings.hard_negatives
        self._negatives = Negatives(corpus, rng, critic.longest)

    def loss(self, pairs: Sequence[int], generated: Sequence[str | None]) -> Tensor:
        candidates = []
        for pair, sample in zip(pairs, generated, strict=True):
            wrong = [] if sample is None else [sample]
            if self._guarded:
                wrong += [self._negatives.draw(pair, HARD_NEGATIVES) for _ in range(self._hard_negatives - len(wrong))]
            else:
                wrong.append(self._negatives.random(pair))
            candidates.append([self._corpus.response(pair), *wrong])
        scores = self.critic(dialogues_of(self._corpus, pairs, self.critic.turns), candidates, self._guarded)
        return -log_share(scores).mean()

    def samples(self, pairs: Sequence[int], generated: Mapping[int, str]) -> list[str | None]:
        return [generated.get(pair) for pair in pairs]

    def fit(self, generated: Mapping[int, str], stage: str = "Train the critic", progress: Progress = SILENT) -> None:
        """`generated` has the cascade's response for some of the training pairs."""
        pairs, together = self._corpus.critic_pairs if self._guarded else np.array(sorted(generated)), self.neighbours
        rows = np.resize(np.sort(pairs) if together > 1 else pairs, (-(-len(pairs) // together), together))
        draws = Batches(np.zeros(len(rows)), -(-self._settings.critic_batch // together), self._rng)

        def loss(places: np.ndarray) -> Tensor:
            drawn = rows[places].ravel().tolist()
            return self.loss(drawn, self.samples(drawn, generated))

        fit_critic(self.critic, loss, draws, self._settings, stage, progress)


def fit_critic(
    critic: Critic,
    loss: Callable[[np.ndarray], Tensor],
    draws: Batches,
    settings: CriticTrainingSettings,
    stage: str,
    progress: Progress,
    **options: Any,
) -> None:
    """The loop of every kind of critic. `loss` is given the places that are drawn, and `options` go to `fit`."""
    options |= {"steps": settings.critic_steps, "rate": settings.critic_rate, "clip_norm": settings.clip_norm}
    fit(critic, lambda: loss(next(draws)), draws, stage=stage, progress=progress, **options)


def new_lstm_critic(corpus: Corpus, vectors: WordVectors, settings: CriticTrainingSettings, recipe: str) -> LstmCritic:
    sizes = vectors.weight.shape[1], settings.critic_size, corpus.max_length
    return LstmCritic(corpus.vocabulary, *sizes, recipe == "guarded", settings.critic_dropout).start_from(vectors)


def dialogues_of(corpus: Corpus, pairs: Sequence[int], turns: int) -> list[list[str]]:
    """Each pair's last `turns` turns, ending with its query."""
    return [[*(corpus.context(pair)[1 - turns :] if turns > 1 else []), corpus.query(pair)] for pair in pairs]


def measure_critic(
    critic: Critic, corpus: Corpus, pairs: Sequence[int], generated: Sequence[str] | None = None
) -> dict[str, float]:
    """How often the human response scores higher than each kind of wrong one. A tie is no win."""
    # The random responses are held-out ones too: the critic has seen the training responses as right answers.
    others = np.roll(pairs, len(pairs) // 2)
    rivals = {
        "beats_random": [corpus.response(other) for other in others],
        "beats_echo": [corpus.query(pair) for pair in pairs],
    }
    if generated is not None:
        rivals["beats_generated"] = list(generated)
    candidates = list(zip([corpus.response(pair) for pair in pairs], *rivals.values(), strict=True))
    scores = critic.score(dialogues_of(corpus, pairs, critic.turns), candidates)
    return dict(zip(rivals, (scores[:, :1] > scores[:, 1:]).float().mean(0).tolist(), strict=True))
