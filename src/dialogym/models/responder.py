"""What every network that writes a response shares: the policy, teacher forcing and the likelihood."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from dialogym.corpus.vocabulary import END, PAD
from dialogym.models.store import Network
from dialogym.models.tokens import actions_of, trim

BANNED = -1e4
"""A logit bias that leaves no probability, yet is finite, so that KL terms stay numbers."""


@dataclass(frozen=True)
class State:
    """What a decoder has read so far. Subclasses add tensors, or tuples of them, each with the batch first."""

    def select(self, rows: Tensor) -> Self:
        def pick(value: Any) -> Any:
            return tuple(map(pick, value)) if isinstance(value, tuple) else value.index_select(0, rows)

        return replace(self, **{field.name: pick(getattr(self, field.name)) for field in fields(self)})


class Responder(Network):
    """A subclass makes a `State` from its own inputs, and gives `read` and `output`."""

    output: nn.Linear
    common_words: int | None = 50
    """A decoded response may repeat this many of the first words, which are the commonest; None for all."""

    def read(self, state: Any, inputs: Tensor) -> tuple[Tensor, Any]:
        """Feed tokens [B, T] to the decoder. Gives the features [B, T, width] of the next ones, and the new state."""
        raise NotImplementedError

    def logits(self, features: Tensor) -> Tensor:
        """[N, width] to [N, words]."""
        return self.output(features).float()

    def policy_logits(self, features: Tensor, first: Tensor | bool, temperature: float) -> Tensor:
        """The policy for features [N, width], in sampling and scoring alike: [N, words].

        It never writes padding, <unk> or <blank>, and does not end a response at its `first` token.
        """
        logits = self._tempered(features, temperature)
        # Out of autograd's sight, which would copy all the logits. The banned entries have no gradient.
        logits.detach()[:, :END] = BANNED
        if first is not False:
            logits.detach()[:, END] += BANNED * first
        return logits

    def _tempered(self, features: Tensor, temperature: float) -> Tensor:
        return self.logits(features) / temperature

    def step(self, state: Any, token: Tensor, first: bool, temperature: float) -> tuple[Tensor, Any]:
        """The policy's logits [B, words] after `token` [B], which is `END` at the first step."""
        features, state = self.read(state, token[:, None])
        return self.policy_logits(features[:, 0], first, temperature), state

    def follow(self, state: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Teacher forcing. Gives features [N, width] for the N real actions of [B, T], and their rows and columns."""
        actions = trim(actions)
        features, _ = self.read(state, nn.functional.pad(actions[:, :-1], (1, 0), value=END))
        rows, columns = (actions != PAD).nonzero(as_tuple=True)
        return features.flatten(0, 1).index_select(0, rows * actions.shape[1] + columns), rows, columns

    def likelihood(self, state: Any, response: Tensor) -> Tensor:
        """The log-likelihood of each row, with the end token: [B]. No word is banned and the temperature is 1."""
        actions = actions_of(response)
        features, rows, columns = self.follow(state, actions)
        losses = nn.functional.cross_entropy(self.logits(features), actions[rows, columns], reduction="none")
        return torch.zeros(len(response), device=losses.device).index_add(0, rows, -losses)
