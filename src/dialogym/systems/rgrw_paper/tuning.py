"""What makes RGRW's training cheaper: the queries are encoded once, and most logits are never worked out."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from dialogym.corpus.vocabulary import PAD
from dialogym.models.rgrw import Rgrw, RgrwState
from dialogym.models.tokens import with_end
from dialogym.progress import Progress


class SampledSoftmax:
    """The softmax's denominator is summed over the targets and a fresh sample, each token divided by its chance.

    That sum is unbiased. It also varies little, if the tokens that have nearly all the probability are always in.
    """

    def __init__(self, table: Tensor, chances: Tensor) -> None:
        """`table` [tokens, width] is the frozen output layer. A chance above 1 counts as 1."""
        self._table, self._chances = table, chances.clamp(max=1).to(table.device)

    def __call__(self, features: Tensor, targets: Tensor, also: Tensor) -> Tensor:
        """The summed loss of `targets` [N], given `features` [N, width]. The tokens in `also` are always in."""
        chances = self._chances.index_fill(0, torch.cat([targets, also]), 1)
        drawn = (torch.rand_like(chances) < chances).nonzero().squeeze(1)
        logits = nn.functional.linear(features, self._table.index_select(0, drawn), -chances[drawn].log())
        return nn.functional.cross_entropy(logits.float(), torch.searchsorted(drawn, targets), reduction="sum")


_CHUNK = 64
_MOST_BYTES = 2**31
_COUNTED, _PREDICTED = 50_000, 192
_SURE_SHARE, _LEAST_SHARE = 6e-5, 4e-7


class EncodedQueries:
    """The frozen encoder's states and the response weights of the training queries."""

    def __init__(self, network: Rgrw, queries: Sequence[str], states: dict[str, Tensor], progress: Progress) -> None:
        """`states` is filled if it is empty, and then serves every system. It is left so if they would pass 2 GB."""
        self._network, self._states, self._weights = network, states, dict[str, Tensor]()
        distinct, size = list(dict.fromkeys(queries)), 2 * network.encoder.config.hidden_size
        if size * sum(len(query.split()) + 2 for query in distinct) > _MOST_BYTES:
            return
        by_length = sorted(zip(distinct, network.query_ids(distinct), strict=True), key=lambda row: len(row[1]))
        starts = range(0, len(distinct), _CHUNK)
        for start in progress.track("Encode the queries", starts, len(starts)):
            texts, asked = zip(*by_length[start : start + _CHUNK], strict=True)
            if texts[0] not in states:
                states |= zip(texts, (own.to("cpu", torch.float16) for own in network.encode(asked)), strict=True)
            self._weights |= zip(texts, (own.cpu() for own in network.weigh(asked)), strict=False)

    def start(self, queries: Sequence[str]) -> RgrwState:
        if not all(query in self._states for query in queries):
            return self._network.start_from(queries, None)
        weights = [self._weights[query] for query in queries] if self._weights else []
        return self._network.start_with([self._states[query] for query in queries], weights)


class SampledLoss:
    PAYS_FROM = 2 * _PREDICTED
    """The pairs of training from which it saves more than it costs to set up."""

    def __init__(self, network: Rgrw, responses: Iterable[str]) -> None:
        """`network` is untrained, and `responses` are those of training, in random order.

        A token is likely to be sampled if they have it, or if GPT-2 expects it in them: a line break, say, must be
        unlearned.
        """
        self._network, subwords = network, network.subwords
        actions = _actions(subwords.encode([*islice(responses, _COUNTED)]))
        counts = torch.bincount(subwords.to_own(actions[actions != PAD]), minlength=subwords.size)
        expected = [self._expected(rows.to(network.device)) for rows in actions[:_PREDICTED].split(_CHUNK // 2)]
        shares = torch.maximum(counts / counts.sum(), torch.stack(expected).mean(0).cpu()) + _LEAST_SHARE
        self._softmax = SampledSoftmax(network.decoder.lm_head.weight, shares / _SURE_SHARE)

    @torch.no_grad()
    def _expected(self, actions: Tensor) -> Tensor:
        network = self._network
        features = network.follow(network.start_from([""] * len(actions), None), actions)[0]
        return network.decoder.lm_head(features)[:, : network.subwords.size].softmax(1).mean(0)

    def __call__(self, state: RgrwState, queries: Sequence[str], responses: Tensor) -> Tensor:
        """Minus the summed log-likelihood. A response may copy its query's tokens, so those are always sampled."""
        subwords, actions = self._network.subwords, _actions(responses)
        features, rows, columns = self._network.follow(state, actions)
        asked = subwords.to_own(subwords.encode(queries, responses.device)).flatten()
        return self._softmax(features, subwords.to_own(actions[rows, columns]), asked)


def _actions(responses: Tensor) -> Tensor:
    return with_end(nn.functional.pad(responses, (0, 1)))
