"""COPY, and the base of every system that can write a word of its input which the vocabulary lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD, UNK, Vocabulary, join, split_cased
from dialogym.models.cascade import DecoderState, Generator, attend
from dialogym.models.network import BANNED, State
from dialogym.models.tokens import pad
from dialogym.systems.generative import GenerativeSystem
from dialogym.systems.workshop import Batch, Workshop

EXTRA_WORDS = 192
"""Ids past the vocabulary, which each example gives to the unknown words that it can point at."""
KEPT_QUERIES = 1024
"""What is worked out for a query is kept for so many, since each step asks several times for those of its batch."""


class ExtendedVocabulary:
    """The vocabulary, and after it the other words and phrases that one example can point at."""

    def __init__(self, vocabulary: Vocabulary, offered: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        spellings = {text.lower(): text for text in offered if vocabulary.ids([text.lower()]) == [UNK]}
        spellings.pop("<unk>", None)
        self._extra = list(spellings.values())[:EXTRA_WORDS]
        self._ids = {text.lower(): index for index, text in enumerate(self._extra, len(vocabulary))}
        self._longest = 1 + max((text.count(" ") for text in self._extra), default=0)

    def id(self, text: str) -> int:
        return self._ids.get(text) or self._vocabulary.ids([text])[0]

    def encode(self, words: Sequence[str]) -> list[int]:
        """An offered phrase is one token."""
        ids, start = [], 0
        while start < len(words):
            ends = range(min(start + self._longest, len(words)), start + 1, -1)
            end = next((end for end in ends if " ".join(words[start:end]) in self._ids), start + 1)
            ids.append(self.id(" ".join(words[start:end])))
            start = end
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        words = (*self._vocabulary.words, *self._extra)
        return join(word for index in ids if END < index < len(words) for word in words[index].split())


@dataclass(frozen=True)
class PointingState(DecoderState):
    query_words: Tensor


class PointingGenerator(Generator):
    """The LSTM encoder-decoder, without the skeleton. `read` gives log-probabilities as its features.

    `more_inputs` is the width of what a subclass joins to each of the decoder's input words.
    """

    def __init__(self, more_inputs: int, **sizes: Any) -> None:
        super().__init__(**sizes)
        del self.skeleton_encoder, self.gate
        self.memory_size, old = 2 * sizes["encoder_size"], self.decoder
        self.keys = nn.Linear(old.hidden_size, self.memory_size, bias=False)
        self.decoder = nn.LSTM(old.input_size + more_inputs, old.hidden_size, old.num_layers, True, True, old.dropout)

    def logits(self, features: Tensor) -> Tensor:
        return features

    def _tempered(self, features: Tensor, temperature: float) -> Tensor:
        return features / temperature

    def _known(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids >= self.sizes["words"], UNK)

    def _words(self, ids: Tensor) -> Tensor:
        return self.dropout(self.embedding(self._known(ids)))

    def _attended(self, state: DecoderState, decoded: Tensor) -> Tensor:
        """The features that the common words are predicted from: [B, T, memory]."""
        context = attend(self.keys(decoded), state.query, state.query_mask)
        return self.fuse(self.dropout(torch.cat([decoded, context], -1)))


def mixture(common: Tensor, pointed: Tensor, ids: Tensor) -> Tensor:
    """Log-probabilities [B, T, words + `EXTRA_WORDS`].

    `common` [B, T, words] and `pointed` [B, T, P] are probabilities that sum to 1 together. `ids` [B, P] has the
    word at each place that can be pointed at.
    """
    chances = nn.functional.pad(common.float(), (0, EXTRA_WORDS))
    return chances.scatter_add(2, ids[:, None].expand_as(pointed), pointed.float()).clamp(min=1e-30).log()


def matches(tokens: Tensor, ids: Tensor) -> Tensor:
    """For each token [B, T], equal weights on the places of `ids` [B, P] that hold it: [B, T, P]."""
    same = ((tokens[..., None] == ids[:, None]) & (ids != PAD)[:, None]).float()
    return same / same.sum(-1, keepdim=True).clamp(min=1)


class PointingSystem(GenerativeSystem):
    def __init__(self, workshop: Workshop) -> None:
        vocabulary = workshop.corpus.vocabulary
        self.vocabulary_of = lru_cache(KEPT_QUERIES)(lambda query: ExtendedVocabulary(vocabulary, self.offered(query)))
        super().__init__(workshop)

    def offered(self, query: str) -> Sequence[str]:
        """What it can point at, as it is to be written."""
        return split_cased(query)[-self.workshop.corpus.max_length :]

    def query_ids(self, batch: Batch) -> Tensor:
        rows = [[*map(self.vocabulary_of(query).id, self.workshop.words(query))] for query in batch.queries]
        return pad(rows, self.workshop.device)

    def targets(self, batch: Batch) -> Tensor:
        rows = zip(batch.queries, map(self.workshop.words, batch.responses), strict=True)
        return pad([self.vocabulary_of(query).encode(words) for query, words in rows], self.workshop.device)

    def texts(self, batch: Batch, ids: list[list[int]]) -> list[str]:
        return [self.vocabulary_of(query).decode(row) for query, row in zip(batch.queries, ids, strict=True)]


class CopyGenerator(PointingGenerator):
    """CopyNet (Gu et al., 2016): one softmax over generating a word and copying one, and the selective read."""

    kind = "copy-generator"

    def __init__(self, **sizes: Any) -> None:
        super().__init__(2 * sizes["encoder_size"], **sizes)
        self.copy = nn.Linear(self.memory_size, self.decoder.hidden_size)

    def start_from(self, query: Tensor) -> PointingState:
        memory = self._remember(self.query_encoder, self._known(query))
        state = self._first_state(memory, [torch.zeros_like(part) for part in memory])
        return PointingState(**vars(state), query_words=query[:, : memory[1].shape[1]])

    def _decoder_inputs(self, state: Any, tokens: Tensor) -> Tensor:
        return torch.cat([self._words(tokens), matches(tokens, state.query_words) @ state.query], -1)

    def _mix(self, state: Any, decoded: Tensor) -> Tensor:
        copying = (decoded @ torch.tanh(self.copy(state.query)).mT).masked_fill(~state.query_mask[:, None], BANNED)
        chances = torch.cat([self.output(self._attended(state, decoded)), copying], -1).softmax(-1)
        common, pointed = chances.split([self.sizes["words"], copying.shape[-1]], -1)
        return mixture(common, pointed, state.query_words)


class Copy(PointingSystem):
    name, network_type = "copy", CopyGenerator

    def start(self, batch: Batch) -> State:
        return self.network.start_from(self.query_ids(batch))
