"""The guarded recipe's critic, of whether a response fits its dialogue and makes sense, and its training."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.text import END, PAD, UNK, Vocabulary, tokenize
from dialogym.critics.base import Critic, Dialogues, WordCritic, log_share, occurs, unread_share, with_other_rows
from dialogym.critics.training import CriticTraining, dialogues_of, new_lstm_critic
from dialogym.models.hub import fetch
from dialogym.models.network import BiEncoder, by_length, in_chunks, soft_unit
from dialogym.models.tokens import MOST_TOKENS, lengths, pad, trim
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.settings import CriticTrainingSettings

LEARNED = {"answer": 0.3, "topic": 0.45, "earlier topic": 0.25, "overlap": 0.2}
RULES = {"cosine": 0.5, "echo": -4.5}
"""The fit's terms. These weights and those below are a design, which `docs/results.md` accounts for."""
_BONUS, _LOOPS, _STEEPNESS, _LEVEL = 4.5, 0.75, 4.0, 0.3
_NOTHING_NEW = 0.5  # half an echo, since "Tea." does answer "Tea or coffee?"
_WHOLENESS = 0.3  # a low power, since people's chat often looks broken too

UNFITTING = {"echo": 1.0, "part_echo": 1.0, "query_repetition": 0.5, "keywords": 0.5, "generic": 2.0, "near_miss": 1.0}
BROKEN = {
    "splice": 3.0,
    "swap": 2.5,
    "stuffing": 1.5,
    "shuffle": 1.2,
    "stutter": 1.0,
    "cut": 0.7,
    "repetition": 0.3,
    "keywords": 0.3,
    "empty": 0.1,
}
"""How often each kind of negative is drawn."""
_GENERATED_SHARE = 0.5

_WORDS, _WIDTH, _CHUNK = 16384, 96, 256
_LEVELS = 127
_GROUP, _POOLED, _COUNTED = 96, 32, 4
_BIGRAM_CODES = 32749  # a prime


class Lexicon(nn.Module):
    """A unit vector and a rarity for each word. The vectors take a byte a number, so that many words fit in little."""

    codes: Tensor
    rarity: Tensor

    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.zeros(words, width, dtype=torch.int8))
        self.register_buffer("rarity", torch.zeros(words))

    @classmethod
    def of(cls, vectors: Tensor, frequencies: Tensor) -> "Lexicon":
        """Of each vector, it keeps the `_WIDTH` directions along which the words of a text differ most."""
        weights = frequencies.sqrt() / frequencies.sqrt().sum()
        centred = vectors - weights @ vectors
        axes, spread, _ = torch.linalg.svd((centred * weights[:, None]).T @ centred)
        # Halfway to equal spreads, or a few directions would decide every cosine.
        kept = nn.functional.normalize((centred @ axes / (spread + 1e-6) ** 0.25)[:, :_WIDTH])
        lexicon = cls(*kept.shape)
        lexicon.codes[END + 1 :] = (kept * _LEVELS).round()[END + 1 :]
        lexicon.rarity[END + 1 :] = (1e-3 / (1e-3 + frequencies))[END + 1 :]
        return lexicon

    def forward(self, ids: Tensor) -> Tensor:
        return self.codes[ids] / _LEVELS

    def sum(self, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each row's vectors: [..., L] to [..., width]."""
        real = (ids != PAD).flatten().nonzero()[:, 0]
        parts = self(ids.flatten()[real]) * weights.flatten()[real, None]
        rows = parts.new_zeros(ids.shape[:-1].numel(), parts.shape[1])
        return rows.index_add(0, real // ids.shape[-1], parts).view(*ids.shape[:-1], -1)

    def embed(self, ids: Tensor) -> Tensor:
        """The unit vector of each row's words, rare ones counting most."""
        return nn.functional.normalize(self.sum(ids, self.rarity[ids]), dim=-1)


def _make_lexicon(corpus: Corpus, vectors: WordVectors, encoder: str, progress: Progress) -> tuple[Vocabulary, Lexicon]:
    """From the corpus's own `vectors`, or from a Hugging Face `encoder`, which also knows the corpus's rarer words."""
    if not encoder:
        return corpus.vocabulary, Lexicon.of(vectors.weight.cpu(), vectors.frequencies.cpu())
    turns = np.union1d(corpus.critic_pairs, corpus.critic_pairs + 1)
    counts = Counter(word for turn in turns for word in tokenize(corpus.text(turn)))
    words = [*dict.fromkeys([*map(str.lower, corpus.vocabulary.words), *(word for word, _ in counts.most_common())])]
    words = words[: max(_WORDS, len(corpus.vocabulary))]
    model, tokenizer = fetch(encoder, "encoder")
    found = in_chunks(lambda chunk: _encode(model, tokenizer, chunk), words, _CHUNK, "Encode the words", progress)
    frequencies = torch.tensor([counts[word] for word in words]) / counts.total()
    return Vocabulary(words[END + 1 :]), Lexicon.of(found, frequencies)


@torch.no_grad()
def _encode(model: Any, tokenizer: Any, words: Sequence[str]) -> Tensor:
    """Each word's mean input embedding beside its mean last state, when the encoder reads it alone."""
    batch = tokenizer(words, padding=True, truncation=True, max_length=6, return_tensors="pt")
    real = batch.attention_mask[..., None]
    pieces = ~torch.isin(batch.input_ids, torch.tensor(tokenizer.all_special_ids))[..., None]
    views = model.get_input_embeddings()(batch.input_ids) * pieces, model.eval()(**batch)[0] * real
    return torch.cat([nn.functional.normalize(view.sum(1)) for view in views], 1)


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


class SenseCritic(WordCritic):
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
        self.longest = max_length * 4 // 3  # more than an agent can write, so that length is no giveaway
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
        return self._blended(contest, self.learned(contest), self.rules(contest), self.soundness(contest.states))

    def _blended(self, contest: Contest, learned: Tensor, rules: Tensor, soundness: Tensor) -> Tensor:
        fit, (human, whole) = torch.cat([learned, rules], -1) @ self.blend, soundness.sigmoid().unbind(-1)
        loops = _repeated_bigrams(contest.candidates) / lengths(contest.candidates.ids).clamp(min=1)
        bonus, penalty, steepness, level, power = self.shape
        return fit - penalty * loops + bonus * human * whole**power * (steepness * (fit - level)).sigmoid()

    def rules(self, contest: Contest) -> Tensor:
        """The terms of `RULES`: [B, K, 2]."""
        turns, candidates = contest.turns, contest.candidates
        cosine = (self.lexicon.embed(turns[0].words)[:, None] * self.lexicon.embed(candidates.words)).sum(-1)
        copied = [occurs(candidates.bigrams, turn.bigrams, _BIGRAM_CODES + 1).sum(-1) for turn in turns]
        # The few bigrams of a very short response are often in a turn by chance.
        echo = (torch.stack(copied).amax(0) / lengths(candidates.ids).clamp(min=5)).square()
        # One word of the query has no bigram to copy, and the highest cosine.
        is_new = self.is_word[candidates.words] & ~occurs(candidates.words, turns[0].words, len(self.vocabulary))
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
            shared = occurs(candidates.words, turn.words, len(self.vocabulary)).float()
            count = shared.sum(-1)
            own, other = count / size, count / lengths(turn.words).clamp(min=1)[:, None]
            signs += [(shared * rarity).sum(-1).tanh(), own, other, 4 * (own * other).square()]
        overlap = self.overlap(torch.stack(signs, -1)) - self.overlap(answer.new_zeros(len(signs)))
        return torch.cat([answer[..., None], topics, 4 * overlap], -1)

    def _reading(self, ids: Tensor) -> Reading:
        before = nn.functional.pad(ids, (1, 0))[:, :-1]
        bigrams = ((before * 7919 + ids) % _BIGRAM_CODES + 1) * (before != PAD) * (ids != PAD)
        words = _distinct(ids)
        return Reading(ids, words, _distinct(bigrams), soft_unit(self.lexicon.sum(words, self.word_weights[words])))

    def _states(self, texts: Reading) -> Tensor:
        """The LSTM's last states, and after them the other inputs of `soundness`."""
        ids, count = texts.ids, lengths(texts.ids)

        def read(group: Tensor) -> Tensor:
            common = self.embedding(group.masked_fill(group >= self.embedding.num_embeddings, UNK))
            fixed = 4 * self.lexicon(group)[..., : self.embedding.embedding_dim]
            states, last = self.encoder(torch.cat([self.dropout(common), fixed], -1), lengths(group))
            signs = self.word_signs(states).relu() * (group != PAD)[..., None]
            return torch.cat([last, signs.amax(1), signs.sum(1) / lengths(group).clamp(min=1)[:, None]], 1)

        # An LSTM this small does not notice repeats by itself. Past the length that it was trained on, they thin out.
        size = count.clamp(min=1)
        known = size.clamp(max=self.longest)
        again = self.lexicon.rarity[ids].sum(1) - self.lexicon.rarity[texts.words].sum(1)
        repeats = [2 * (each * known / size).tanh() for each in (again, _repeated_bigrams(texts) / 2)]
        counted = [*repeats, 4 * (count - lengths(texts.words)) / size, known.log() - 2]
        return torch.cat([by_length(read, ids, _GROUP), torch.stack(counted, 1)], 1)


def _distinct(ids: Tensor) -> Tensor:
    """Each row as a set: sorted downwards, with padding in place of a repeat."""
    ids = ids.sort(descending=True).values
    return ids * (ids != nn.functional.pad(ids, (1, 0))[:, :-1])


def _repeated_bigrams(texts: Reading) -> Tensor:
    return (lengths(texts.ids) - 1).clamp(min=0) - lengths(texts.bigrams)


class SenseTraining(CriticTraining):
    """Each pair has `hard_negatives` that do not fit its dialogue, and one that is generated or broken.

    Rare words alone would tell people from a small generator. So samples get unknown words, and some broken responses
    are stuffed with rare ones.
    """

    critic: SenseCritic
    neighbours = 4

    def loss(self, pairs: Sequence[int], generated: Sequence[str | None]) -> Tensor:
        critic, negatives = self.critic, self._negatives
        candidates, whole = [], []
        for pair, sample in zip(pairs, generated, strict=True):
            human, is_whole = negatives.shortened(self._corpus.response(pair))
            unfitting = [negatives.draw(pair, UNFITTING) for _ in range(self._hard_negatives)]
            faulty = negatives.draw(pair, BROKEN) if sample is None else negatives.with_unknown_word(sample)
            candidates.append([human, *(negatives.shortened(text)[0] for text in (*unfitting, faulty))])
            whole.append(is_whole)
        contest = critic.read(dialogues_of(self._corpus, pairs, critic.turns), candidates)

        own, every = (critic.learned(each).sum(-1) for each in (contest, contest.of_first_candidates()))
        queries = contest.turns[0].ids
        # A response to the same query is no negative.
        every = every.masked_fill((queries[:, None] == queries).all(-1), -torch.inf)
        loss = -log_share(torch.cat([own[:, :-1], every], 1)).mean()

        human_logits, faulty_logits = critic.soundness(contest.states[:, [0, -1]]).unbind(1)
        kinds = own.new_tensor([[sample is not None, sample is None] for sample in generated])
        sound = own.new_tensor(whole)[:, None] * kinds.amax(0)
        for logits, counted in ((human_logits, sound), (-faulty_logits, kinds)):
            loss = loss - (nn.functional.logsigmoid(logits) * counted / counted.sum(0).clamp(min=1)).sum() / 2
        return loss

    def samples(self, pairs: Sequence[int], generated: Mapping[int, str]) -> list[str | None]:
        """The sense of a response does not depend on its query, so any pair's sample will do."""
        pool = list(generated.values())
        return [
            pool[self._rng.integers(len(pool))] if pool and self._rng.random() < _GENERATED_SHARE else None
            for _ in pairs
        ]


def new_critic(corpus: Corpus, vectors: WordVectors, settings: CriticTrainingSettings, progress: Progress) -> Critic:
    """An untrained critic of the kind that the settings ask for."""
    if not settings.has_sense_critic:
        return new_lstm_critic(corpus, vectors, settings, settings.recipe)
    vocabulary, lexicon = _make_lexicon(corpus, vectors, settings.critic_words, progress)
    words, width = vectors.weight.shape
    sizes = (lexicon.codes.shape[1], words, -(-width // 2), settings.critic_size, corpus.max_length)
    return SenseCritic(vocabulary, *sizes, settings.critic_dropout).start_from(lexicon, vectors)


def training_of(
    critic: Critic, corpus: Corpus, settings: CriticTrainingSettings, rng: np.random.Generator
) -> CriticTraining:
    if isinstance(critic, SenseCritic):
        return SenseTraining(critic, corpus, settings, "guarded", rng)
    return CriticTraining(critic, corpus, settings, settings.recipe, rng)
