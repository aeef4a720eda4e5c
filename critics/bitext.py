"""Training the response weight, through a classifier of whether a response belongs to a query (RGRW, Section 3)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.corpus import Corpus
from dialogym.models.devices import autocast, seed_stage
from dialogym.models.fitting import Batches, fit
from dialogym.models.hub import context_length, fetch
from dialogym.models.language import tidy
from dialogym.models.response_weight import ResponseWeight
from dialogym.progress import Progress
from dialogym.settings import WeightTrainingSettings

_RESPONSE_TOKENS = 32
_MASKED_SHARE = 0.15
_CHUNK, _HELD_OUT = 128, 512


def bitext_loss(scores: Tensor, smoothing: float) -> Tensor:
    """Each row of Eq. 1's scores [B, 1 + K] has the real response first. It counts as much as its K negatives."""
    real = torch.zeros_like(scores)
    real[:, 0] = 1
    labels = real * (1 - smoothing) + smoothing / 2
    losses = nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
    return (losses[:, 0].mean() + losses[:, 1:].mean()) / 2


def train_response_weight(
    corpus: Corpus,
    settings: WeightTrainingSettings,
    device: torch.device,
    progress: Progress,
    after_step: Callable[[ResponseWeight, int], None] | None = None,
) -> ResponseWeight:
    """On the training pairs of any length, as far as the steps reach."""
    rng = seed_stage(settings.seed, "response weight")
    train = rng.permutation(corpus.critic_pairs)[: settings.weight_steps * settings.weight_batch]
    pairs = np.concatenate([train, corpus.split("validation")[:_HELD_OUT]]).tolist()
    bert, tokenizer = fetch(settings.rgrw_encoder, "encoder", "ForMaskedLM")
    table = bert.get_input_embeddings().weight.detach()
    shape = settings.weight_size, settings.weight_layers, settings.weight_heads, settings.weight_dropout
    weight = ResponseWeight(tokenizer, len(table), table.shape[1], *shape).to(device)
    weight.vectors.weight.copy_((table - table.mean(0)) / table.std())

    encoder = _ResponseEncoder(bert.to(device), tokenizer, settings)
    responses = [tidy(corpus.response(pair)) for pair in pairs]
    encoder.tune(responses[: len(train)], rng, progress)
    vectors = encoder.vectors(responses, progress)
    vectors = (vectors - vectors[: len(train)].mean(0)) / vectors[: len(train)].std(0).clamp(min=1e-6)
    queries = weight.ids([tidy(corpus.query(pair)) for pair in pairs])

    def loss(rows: np.ndarray, rng: np.random.Generator) -> Tensor:
        candidates = np.column_stack([rows, rng.integers(len(train), size=(len(rows), settings.weight_negatives))])
        scores = weight.entailment(weight([queries[row] for row in rows])[1], vectors[torch.from_numpy(candidates)])
        return bitext_loss(scores.float(), settings.label_smoothing)

    draws = Batches(np.array([*map(len, queries[: len(train)])]), settings.weight_batch, rng)
    fit(
        weight,
        autocast(device, settings.precision)(lambda: loss(next(draws), rng)),
        draws,
        stage="Train the response weight",
        steps=settings.weight_steps,
        rate=settings.weight_rate,
        clip_norm=settings.clip_norm,
        progress=progress,
        held_out_loss=lambda: loss(np.arange(len(train), len(pairs)), np.random.default_rng(0)),
        after_step=(lambda step: after_step(weight, step)) if after_step else None,
    )
    return weight


class _ResponseEncoder:
    """BERT, tuned on responses alone by masked language modelling. A response's vector is the mean of its states."""

    def __init__(self, bert: Any, tokenizer: Any, settings: WeightTrainingSettings) -> None:
        self._bert, self._tokenizer, self._settings = bert, tokenizer, settings

    def tune(self, responses: Sequence[str], rng: np.random.Generator, progress: Progress) -> None:
        settings, draws = self._settings, Batches(np.array([*map(len, responses)]), 32, rng)

        def loss() -> Tensor:
            batch = self._tokens([responses[row] for row in next(draws)])
            ids, real = batch["input_ids"], batch.pop("special_tokens_mask") == 0
            noise = torch.rand(ids.shape, device=ids.device) + ~real
            masked = noise <= noise.min().clamp(min=_MASKED_SHARE)
            batch["input_ids"] = ids.masked_fill(masked, self._tokenizer.mask_token_id)
            return self._bert(**batch, labels=ids.masked_fill(~masked, -100)).loss

        if settings.response_steps:
            fit(
                self._bert,
                autocast(self._bert.device, settings.precision)(loss),
                draws,
                stage="Tune BERT on responses",
                steps=settings.response_steps,
                rate=1e-3,  # for the output layer, which a sentence encoder comes without
                pretrained=list(self._bert.base_model.parameters()),
                clip_norm=settings.clip_norm,
                progress=progress,
            )

    @torch.no_grad()
    def vectors(self, responses: Sequence[str], progress: Progress) -> Tensor:
        distinct = sorted(dict.fromkeys(responses), key=len)
        starts, means = range(0, len(distinct), _CHUNK), []
        for start in progress.track("Encode the responses", starts, len(starts)):
            batch = self._tokens(distinct[start : start + _CHUNK])
            del batch["special_tokens_mask"]
            with autocast(self._bert.device, self._settings.precision):
                states, real = self._bert.base_model(**batch).last_hidden_state.float(), batch["attention_mask"]
            means.append((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        places = {text: place for place, text in enumerate(distinct)}
        return torch.cat(means)[[places[text] for text in responses]]

    def _tokens(self, texts: Sequence[str]) -> Any:
        most = min(_RESPONSE_TOKENS, context_length(self._bert.config))
        options = {"padding": True, "truncation": True, "max_length": most, "return_special_tokens_mask": True}
        return self._tokenizer(list(texts), return_tensors="pt", **options).to(self._bert.device)
