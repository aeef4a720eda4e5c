"""Choosing tokens: sampling from given noise, and beam search (of which greedy decoding is width 1)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dialogym.corpus.text import END, PAD
from dialogym.models.lstm_steps import for_decoding
from dialogym.models.network import BANNED, Responder, State

_BLOCK, _FEWEST_FOR_BLOCKS = 64, 2**16
DROP_EVERY = 8
"""Dropping finished rows saves work, but a GPU has to be waited for to learn which they are, so it is asked seldom."""


def sample(logits: Tensor, noise: Tensor) -> Tensor:
    """A token for each row of [B, words], by inverting its distribution at uniform `noise` [B].

    Since the noise is given, an episode's tokens do not depend on what else is in its batch.
    """
    return draw(logits.softmax(-1), noise[:, None])[:, 0]


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Columns [B, K] of `weights` [B, words], each with a chance in proportion to its weight, for `noise` [B, K].

    The sums are as precise as the noise is.
    """
    if not weights.is_cpu or weights.numel() < _FEWEST_FOR_BLOCKS:
        return _invert(weights.cumsum(-1, dtype=noise.dtype), noise)
    # A running sum is slow on the CPU, so a block of words is drawn first, and then a word of that block.
    rest = -weights.shape[1] % _BLOCK
    blocks = (nn.functional.pad(weights, (0, rest)) if rest else weights).unflatten(1, (-1, _BLOCK))
    ends = blocks.sum(-1).cumsum(-1, dtype=noise.dtype)
    block = _invert(ends, noise)
    low, high = nn.functional.pad(ends, (1, 0)).gather(1, block), ends.gather(1, block)
    within = ((noise * ends[:, -1:] - low) / (high - low)).clamp_(max=1 - 2**-23)
    places = torch.arange(0, blocks.shape[:2].numel(), blocks.shape[1])[:, None] + block
    inner = nn.functional.embedding(places, blocks.flatten(0, 1)).cumsum(-1, dtype=noise.dtype)
    return (block * _BLOCK + _invert(inner, within[..., None])[..., 0]).clamp_(max=weights.shape[1] - 1)


def _invert(cumulative: Tensor, shares: Tensor) -> Tensor:
    """The first places where each row passes its `shares` of its total."""
    points = shares * cumulative[..., -1:]
    return torch.searchsorted(cumulative, points, right=True).clamp_(max=cumulative.shape[-1] - 1)


class Found(NamedTuple):
    responses: Tensor
    """[B, kept, max_length], best first."""
    scores: Tensor
    """[B, kept]: the mean log-probability a token; −inf where fewer responses were found."""


@torch.no_grad()
def search(
    network: Responder, state: State, batch: int, width: int, max_length: int, repeats: bool = True, kept: int = 1
) -> Found:
    """The `kept` responses with the highest mean log-probability a token among those found.

    A row stops once `width` of its responses have ended. A small model's likeliest response is often a loop
    that its samples seldom fall into. So without `repeats`, no bigram comes twice, and only common words do.
    """
    decoder, device = for_decoding(network, 1.0), network.device
    best = torch.full((batch, kept, max_length), PAD, device=device)
    best_scores = torch.full((batch, kept), -torch.inf, device=device)
    ended = torch.zeros(batch, dtype=torch.long, device=device)
    live = torch.arange(batch, device=device)
    scores = torch.zeros(batch, 1, device=device)  # a row has one beam at first
    written = torch.full((batch, 1), END, device=device)

    for position in range(max_length):
        logits, state = decoder.step(state, written[:, -1], position == 0, 1.0)
        chances = logits.log_softmax(-1)
        if not repeats:
            chances.scatter_(1, _repeats(written, network.common_words), BANNED)
        options = min(width + 1, logits.shape[1])
        gains, words = chances.topk(options, sorted=False)
        totals = (scores.view(-1, 1) + gains).view(len(live), -1)
        top, choices = totals.topk(min(2 * width, totals.shape[1]))  # at most `width` end, so `width` can go on
        rows = torch.arange(len(live), device=device)[:, None]
        parents = choices // options + scores.shape[1] * rows
        tokens = words.view(len(live), -1).gather(1, choices)
        candidates = torch.cat([written[parents], tokens[..., None]], -1)

        ends = (((tokens == END) | (position == max_length - 1)) & (top > BANNED / 2))[:, :width]
        finished = (top[:, :width] / (position + 1)).masked_fill(~ends, -torch.inf)
        padded = nn.functional.pad(candidates[:, :width, 1:], (0, max_length - position - 1))
        best_scores[live], order = torch.cat([best_scores[live], finished], 1).topk(kept)
        best[live] = torch.cat([best[live], padded], 1)[rows, order]
        ended[live] += ends.sum(1)

        going = (ended[live] < width).nonzero().squeeze(1)
        if not len(going):
            break
        scores, chosen = top[going].masked_fill(tokens[going] == END, -torch.inf).topk(min(width, top.shape[1]))
        written = candidates[going[:, None], chosen].flatten(0, 1)
        if width > 1 or len(going) < len(live):
            state = state.select(parents[going[:, None], chosen].flatten())
        live = live[going]
    return Found(best.masked_fill((best == END) | best_scores.isinf()[..., None], PAD), best_scores)


def _repeats(written: Tensor, common_words: int | None) -> Tensor:
    """The tokens that each row may not write next, with `PAD` to fill the width."""
    followed = torch.where(written[:, :-1] == written[:, -1:], written[:, 1:], PAD)
    banned = followed if common_words is None else torch.cat([followed, written * (written > END + common_words)], 1)
    return banned.masked_fill(banned == END, PAD)
