"""The strong critic, which is a frozen model from the hub and a few weights of our own, and their fitting."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, rms_norm, scaled_dot_product_attention

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.text import join, tokenize
from dialogym.critics.base import UNREAD, Critic, Dialogues, paired
from dialogym.critics.choices import Reply
from dialogym.critics.training import Negatives, dialogues_of
from dialogym.metrics.wording import ngrams, repeated_share
from dialogym.models.devices import pick_dtype
from dialogym.models.hub import fetch, fetch_tokenizer
from dialogym.models.network import in_chunks, once_each
from dialogym.models.quantized import Int8Linear, has_int8
from dialogym.progress import Progress

STRONG_WEIGHTS = Path(__file__).parent / "strong-weights"
PENALTIES = {"echo": 4.0, "loops": 3.0, "unreadable": UNREAD}
"""In standard deviations of the probe, for a reply that is wholly so."""
TURNS = 3
_CHUNKS = {"cpu": 8, "cuda": 128}  # texts that are read together
_CONTEXT_WORDS, _FEWEST_WORDS, _MOST_TOKENS = 40, 8, 160
_BEFORE, _QUESTION = '{} Would B reply "', '"? Yes or no?'
_DEPTHS = (20 / 24, 22 / 24, 1)
_CONTRACTIONS = [
    (re.compile(r"\b(do|does|did|is|are|was|were|would|could|should|have|has|had|ca|wo|ai) ?n[ ']?t\b"), r"\1n't"),
    (re.compile(r"\b(i) ?(m|ve)\b"), r"\1'\2"),
    (re.compile(r"\b(you|they)(re|ve)\b"), r"\1'\2"),
    (re.compile(r"\b(that|what|there)(s)\b"), r"\1'\2"),
    (re.compile(r"\b(i|you|s?he|it|we|they|that|t?here|what|who|how|where|let) (s|d|ll|re|ve)\b(?!')"), r"\1'\2"),
]
_BROKEN = {"splice": 4.0, "swap": 3.0, "stutter": 1.0, "shuffle": 0.5, "echo": 0.5, "generic": 1.0}
_RIDGE = 4.0
# Weights are round numbers, since one set of ratings alone would teach its own quirks.
_PROBES = {"random": 0.6, "statement": 0.25, "broken": 0.25, "rated": 1.0}
_STOCK, NEWS = 0.4, 0.5
"""The weights of a reply's score after other dialogues, which counts against it, and of its `news`."""
_COMMON_TOKENS = 300


class PackedEncoder:
    """Made from a `T5EncoderModel`, which need not be kept. A text's states do not depend on the texts beside it."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        """`dtype` is that of the products, and may be int8. The states between them stay in fp32."""

        def joined(*layers: Any) -> Callable[[Tensor], Tensor]:
            weight = torch.cat([layer.weight.detach() for layer in layers])
            if dtype == torch.int8:
                return Int8Linear(weight)
            weight = weight.to(dtype)
            return lambda rows: linear(rows.to(dtype), weight).float()

        def norm(layer: Any) -> Callable[[Tensor], Tensor]:
            weight = layer.weight.detach()
            return partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=layer.variance_epsilon)

        stack = model.encoder
        self.device, self._heads = model.device, model.config.num_heads
        self._embed, self._bias = stack.embed_tokens, stack.block[0].layer[0].SelfAttention.compute_bias
        self._attending, self._feeding, self._last_norm = [], [], norm(stack.final_layer_norm)
        for first, second in (block.layer for block in stack.block):
            own, inner = first.SelfAttention, second.DenseReluDense
            self._attending.append((norm(first.layer_norm), joined(own.q, own.k, own.v), joined(own.o)))
            self._feeding.append((norm(second.layer_norm), joined(inner.wi_0, inner.wi_1), joined(inner.wo)))

    @torch.no_grad()
    def states(self, texts: Sequence[list[int]]) -> Iterator[Tensor]:
        """[all texts' tokens, width]: the normalised states that enter each layer, and then the encoder's output."""
        # Only attention sees the texts padded to one length. `padded` and `real` are the ways there and back.
        is_real = torch.arange(longest := max(map(len, texts))) < torch.tensor([*map(len, texts)])[:, None]
        padded = (is_real.flatten().cumsum(0) - 1).to(self.device)
        real = is_real.flatten().nonzero()[:, 0].to(self.device)
        bias = torch.where(is_real[:, None, None].to(self.device), self._bias(longest, longest), -torch.inf)
        bias = bias.contiguous()  # or attention takes its slow path
        x = self._embed(torch.tensor([token for text in texts for token in text], device=self.device))
        for (norm, project, merge), (second_norm, up, down) in zip(self._attending, self._feeding, strict=True):
            yield (states := norm(x))
            heads = project(states).index_select(0, padded).view(len(texts), longest, 3, self._heads, -1)
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            heard = scaled_dot_product_attention(query, key, value, bias, scale=1.0)
            x += merge(heard.transpose(1, 2).reshape(len(padded), -1).index_select(0, real))
            gate, value = up(second_norm(x)).chunk(2, 1)
            x += down(gelu(gate).mul_(value))
        yield self._last_norm(x)


def one_style(text: str) -> str:
    """In one way of writing capitals, spaces, contractions and the last full stop."""
    text = " ".join(tokenize(text.lower()))
    for pattern, spelling in _CONTRACTIONS:
        text = pattern.sub(spelling, text)
    text = join(re.sub(r"\bi\b", "I", text).split()).rstrip(". ")
    return text if text.endswith(("?", "!")) else f"{text}."


def script(turns: Sequence[str]) -> str:
    """The last words of the last turns."""
    lines, room = [], _CONTEXT_WORDS
    for back, turn in enumerate(reversed(turns[-TURNS:])):
        words = turn.split()
        if room < min(len(words), _FEWEST_WORDS):
            break
        lines.append(f"{'AB'[back % 2]}: {' '.join(words[-room:])}")
        room -= len(words)
    return " ".join(reversed(lines))


class T5Reader:
    VIEWS = len(_DEPTHS)

    def __init__(self, model: Any, tokenizer: Any, dtype: torch.dtype = torch.float32) -> None:
        self.device, self._tokenizer, self.chunk = model.device, tokenizer, _CHUNKS[model.device.type]
        self._encoder = PackedEncoder(model, dtype)
        self._question = [*self._encode(_QUESTION), tokenizer.eos_token_id]

    def views(self, pairs: Sequence[tuple[Sequence[str], str]]) -> Tensor:
        """[pairs, VIEWS × width]: the mean of a reply's states in some top layers, for turns and replies `styled`."""
        before = [self._encode(_BEFORE.format(script(turns)))[-_MOST_TOKENS:] for turns, _ in pairs]
        said = [self._encode(reply)[:_MOST_TOKENS] for _, reply in pairs]
        prompts = [start + own + self._question for start, own in zip(before, said, strict=True)]
        layers = [*self._encoder.states(prompts)]
        states = torch.cat([layers[round(depth * (len(layers) - 1))] for depth in _DEPTHS], 1)
        shares, end = torch.zeros(len(pairs), len(states)), 0
        for row, own, prompt in zip(shares, said, prompts, strict=True):
            end += len(prompt)
            row[end - len(self._question) - len(own) : end - len(self._question)] = 1 / max(len(own), 1)
        return shares.to(self.device) @ states

    def unreadable(self, reply: str) -> float:
        """The share of a reply that the model does not see: what is past its limit, or in a script that it lacks."""
        read = self._tokenizer(reply, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True)
        unknown, tokens = self._tokenizer.unk_token_id, enumerate(zip(read.input_ids, read.offset_mapping, strict=True))
        lost = "".join(
            reply[slice(*span)] for place, (token, span) in tokens if token == unknown or place >= _MOST_TOKENS
        )
        return min(sum(map(str.isalnum, lost)) / max(sum(map(str.isalnum, reply)), 1), 1)

    def news(self, turns: Sequence[str], reply: str) -> float:
        """How much a reply adds to its dialogue, by the rarity of its new words. Common tokens have the lowest ids."""
        heard = {word for turn in turns for word in tokenize(turn)}
        new = sorted(word for word in {*tokenize(reply)[:_MOST_TOKENS]} - heard - {"i"} if word[0].isalnum())
        return math.log1p(sum(math.log(max([_COMMON_TOKENS, *self._encode(word)]) / _COMMON_TOKENS) for word in new))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


class StrongCritic(Critic):
    """A linear probe of a model's states, less the `PENALTIES`. Its folder names the model, and does not hold it.

    A reply also earns its `news`, but only as far as it fits, or any rare words would pay.
    """

    kind = "strong-critic"
    usual_rate = 1e-4
    turns = TURNS

    def __init__(self, model: str, news: float = 0.0) -> None:
        super().__init__()
        self.keep_sizes(locals(), "model news")
        config, _ = fetch_tokenizer(model, "t5")
        self.probe = nn.Linear(T5Reader.VIEWS * config.hidden_size, 1)

    @property
    def reader(self) -> T5Reader:
        """In 8 bits on a CPU that has instructions for them, and elsewhere in the precision of frozen models."""
        return _open(self.sizes["model"], self.device, torch.int8 if has_int8(self.device) else pick_dtype(self.device))

    def of_candidates(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        return once_each(self._of_pairs, styled(paired(dialogues, candidates)))

    def _of_pairs(self, pairs: list[tuple[Sequence[str], str]]) -> Tensor:
        probed = self.probe(in_chunks(self.reader.views, pairs, self.reader.chunk))[:, 0]
        faults = probed.new_tensor([(*copies(turns, reply), self.reader.unreadable(reply)) for turns, reply in pairs])
        fit = probed - faults @ probed.new_tensor([*PENALTIES.values()])
        return fit + self.sizes["news"] * fit.new_tensor([*starmap(self.reader.news, pairs)]) * (2 * fit).sigmoid()


def styled(pairs: Iterable[tuple[Sequence[str], str]]) -> list[tuple[Sequence[str], str]]:
    style = cache(one_style)  # a dialogue comes once for each of its candidates
    return [(tuple(map(style, turns[-TURNS:])), style(reply)) for turns, reply in pairs]


@lru_cache(maxsize=1)
def _open(name: str, device: torch.device, dtype: torch.dtype) -> T5Reader:
    """Outside the critic, so that the model is not trained, saved or copied with it, and a judge shares it."""
    with torch.random.fork_rng([]):
        model, tokenizer = fetch(name, "t5", "ForTextEncoding")
    return T5Reader(model.to(device), tokenizer, dtype)


def copies(turns: Sequence[str], reply: str) -> tuple[float, float]:
    """How far a reply copies a turn, and itself. To the probe, a copy looks relevant."""
    own, echo = _word_pairs(reply), 0.0
    for other in map(_word_pairs, turns):
        # The few pairs of a very short reply are often in a long turn by chance, and a greeting may be returned.
        echo = max(echo, len(own & other) / max(len(own), min(len(other), 5), 3))
    return echo**2, repeated_share(tokenize(reply), 2)


def _word_pairs(text: str) -> set[tuple[Hashable, ...]]:
    return set(ngrams([word for word in tokenize(text) if word[0].isalnum()], 2))


def wrong_replies(corpus: Corpus, count: int, seed: int) -> tuple[Dialogues, Dialogues]:
    """Dialogues, and for each the human reply, another's, a statement that only looks relevant, and a broken reply.

    Pairs are chosen by a hash of their text, so that a small change to the corpus changes few of them.
    """
    turns = {pair: (corpus.query(pair), corpus.response(pair)) for pair in corpus.critic_pairs.tolist()}
    tidy = [pair for pair, own in turns.items() if all(map(_is_tidy, own))]
    pairs = sorted(tidy, key=lambda pair: crc32(" ".join(turns[pair]).encode(), seed))[:count]
    negatives = Negatives(corpus, np.random.default_rng(seed))
    rows = [
        [turns[pair][1], turns[pairs[place - 1]][1], negatives.statement(pair), negatives.draw(pair, _BROKEN)]
        for place, pair in enumerate(pairs)
    ]
    return dialogues_of(corpus, pairs, TURNS), rows


def _is_tidy(text: str) -> bool:
    return 4 <= len(text.split()) <= 20 and text[0].isupper() and text[-1] in ".?!"


@torch.no_grad()
def fit_strong_critic(
    critic: StrongCritic, dialogues: Dialogues, rows: Dialogues, rated: Sequence[Reply], progress: Progress
) -> None:
    """A probe for each kind in the rows of `wrong_replies`, and one for the ratings, are added into one.

    One more learns what a reply would score after another dialogue, and is taken away, since a stock reply suits any.
    On the rated replies, the sum has a mean of 0 and a standard deviation of 1.
    """
    reader = critic.reader
    made = in_chunks(reader.views, styled(paired(dialogues, rows)), reader.chunk, "Read the corpus", progress)
    pairs = styled((reply.turns, reply.text) for reply in rated)
    views = in_chunks(reader.views, pairs, reader.chunk, "Read the rated replies", progress)
    human, *wrong = made.view(len(rows), -1, made.shape[1]).unbind(1)
    is_human = (torch.arange(2 * len(rows), device=views.device) < len(rows)).float()
    probes = [ridge(torch.cat([human, kind]), is_human) for kind in wrong]
    each = torch.stack([*probes, ridge(views, views.new_tensor([reply.score for reply in rated]))], 1)
    weights = each / (views @ each).std(0) @ views.new_tensor([*_PROBES.values()])
    weights /= (views @ weights).std()
    weights -= _STOCK * ridge(human, (wrong[0] @ weights).roll(-1), _RIDGE / 4)  # a reply is the next row's random one
    weights /= (views @ weights).std()
    critic.probe.weight.copy_(weights)
    critic.probe.bias.copy_(-(views @ weights).mean())


def ridge(inputs: Tensor, targets: Tensor, strength: float = _RIDGE) -> Tensor:
    """The weights of a ridge regression on standardised inputs, in the inputs' own units."""
    spread = inputs.std(0) + 1e-6
    standard, width = (inputs - inputs.mean(0)) / spread, inputs.shape[1]
    penalty = strength * width * torch.eye(width, device=inputs.device)
    return torch.linalg.solve(standard.T @ standard + penalty, standard.T @ (targets - targets.mean())) / spread
