"""TS2S: a standard transformer encoder-decoder, trained from scratch."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD
from dialogym.errors import DialogymError
from dialogym.models.network import Responder, State, sinusoids
from dialogym.models.tokens import trim
from dialogym.models.word_vectors import VECTOR_NORM, WordVectors
from dialogym.settings import PretrainingSettings
from dialogym.systems.generative import GenerativeSystem
from dialogym.systems.settings import CompareSettings
from dialogym.systems.workshop import Batch


@dataclass(frozen=True)
class _TransformerState(State):
    memory: Tensor
    padding: Tensor
    written: Tensor


class TransformerGenerator(Responder):
    """Each layer has its norm first, which needs no long warm-up. The output layer shares the word vectors."""

    kind = "transformer-generator"

    def __init__(self, words: int, size: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.sizes = {"words": words, "size": size, "layers": layers, "heads": heads, "dropout": dropout}
        shape: dict[str, Any] = {"dim_feedforward": 4 * size, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.embedding, self.dropout = nn.Embedding(words, size), nn.Dropout(dropout)
        encoder = nn.TransformerEncoderLayer(size, heads, **shape)
        decoder = nn.TransformerDecoderLayer(size, heads, **shape)
        self.encoder = nn.TransformerEncoder(encoder, layers, nn.LayerNorm(size), enable_nested_tensor=False)
        self.decoder = nn.TransformerDecoder(decoder, layers, nn.LayerNorm(size))
        for weight in (*self.encoder.parameters(), *self.decoder.parameters()):
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight, gain=0.5)  # the layers are copies of one
        self.output = nn.Linear(size, words)
        self.output.weight = self.embedding.weight

    @classmethod
    def of(cls, settings: PretrainingSettings, vectors: WordVectors) -> Self:
        """A new one that starts from the corpus's word vectors and word frequencies, on their device."""
        shape = settings.transformer_size, settings.transformer_layers, settings.transformer_heads
        network = cls(len(vectors.weight), *shape, settings.dropout).to(vectors.device)
        width = min(vectors.weight.shape[1], settings.transformer_size)
        network.embedding.weight.data.normal_(std=0.01)[:, :width] = vectors.weight[:, :width] * VECTOR_NORM
        network.output.bias.data.copy_(vectors.frequencies.log())
        return network

    def start(self, query: Tensor) -> _TransformerState:
        """The query comes after `END`, so that an empty one leaves something to attend to."""
        ids = nn.functional.pad(trim(query), (1, 0), value=END)
        memory = self.encoder(self._embed(ids), src_key_padding_mask=ids == PAD)
        return _TransformerState(memory, ids == PAD, ids[:, :0])

    def read(self, state: _TransformerState, inputs: Tensor) -> tuple[Tensor, _TransformerState]:
        written = torch.cat([state.written, inputs], 1)
        later = nn.Transformer.generate_square_subsequent_mask(written.shape[1], written.device)
        states = self.decoder(
            self._embed(written), state.memory, later, memory_key_padding_mask=state.padding, tgt_is_causal=True
        )
        features = self.dropout(states[:, -inputs.shape[1] :]) / VECTOR_NORM
        return features, replace(state, written=written)

    @torch.no_grad()
    def attention(self, query: Tensor, response: Tensor) -> Tensor:
        """The encoder-decoder attention on one query's tokens, averaged over the heads, the layers and the response."""
        calls: list[Any] = []
        attentions = [layer.multihead_attn for layer in self.decoder.layers]
        hooks = [part.register_forward_pre_hook(lambda part, inputs: calls.append(inputs)) for part in attentions]
        self.likelihood(self.start(query), response)
        for hook in hooks:
            hook.remove()
        weights = torch.cat([part(*inputs)[1] for part, inputs in zip(attentions, calls, strict=True)]).mean((0, 1))[1:]
        return weights / weights.sum()

    def _embed(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        return self.dropout(self.embedding(ids) + 0.2 * sinusoids(places, self.sizes["size"]))


class Ts2S(GenerativeSystem):
    name, network_type = "ts2s", TransformerGenerator

    @classmethod
    def check(cls, settings: CompareSettings) -> None:
        if settings.transformer_size % settings.transformer_heads:
            raise DialogymError("--transformer-size must be a multiple of --transformer-heads.")

    def build(self) -> TransformerGenerator:
        return TransformerGenerator.of(self.workshop.settings, self.workshop.vectors)

    def start(self, batch: Batch) -> State:
        return self.network.start(self.workshop.ids(batch.queries))
