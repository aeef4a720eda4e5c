"""What the policy gradient needs from each agent's logits, and a way to learn from those that sampling made.

The exact gradient needs four more passes over the whole output layer than sampling did: the policy's again, the
anchor's, and two backward. But the commonest words hold nearly all of the probability, so a `Recording` sums over those
exactly, and lets a few draws stand for the rest. The anchor reads only the first of a query's samples, which is as good
a draw as any. Neither shortcut biases the gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from dialogym.corpus.text import END
from dialogym.envs.cascade_batch import CascadeBatch, play_choices, start_generator
from dialogym.models.cascade import Generator
from dialogym.models.decoding import draw
from dialogym.models.lstm_steps import Stepper
from dialogym.models.network import BANNED
from dialogym.models.tokens import with_end

COMMON_WORDS = 512
DRAWS = 4


class PolicyTerms(NamedTuple):
    """Summed over the actions of each episode."""

    log_probability: Tensor
    kl: Tensor
    """From the pretrained policy, summed exactly over the alternatives at each visited state."""
    entropy: Tensor
    """For display: it has no gradient."""


def mask_terms(logits: Tensor, anchor_logits: Tensor, keep: Tensor, real: Tensor) -> PolicyTerms:
    """For one Bernoulli choice a word. Every argument is [episodes, words]; `real` is False on padding."""
    chance, kept, blanked = logits.sigmoid(), logsigmoid(logits), logsigmoid(-logits)
    kl = chance * (kept - logsigmoid(anchor_logits)) + (1 - chance) * (blanked - logsigmoid(-anchor_logits))
    entropy = -(chance * kept + (1 - chance) * blanked).detach()
    return PolicyTerms(*((term * real).sum(-1) for term in (torch.where(keep, kept, blanked), kl, entropy)))


def token_terms(logits: Tensor, anchor_logits: Tensor, tokens: Tensor) -> PolicyTerms:
    """For one categorical choice a row: logits [N, words] and the chosen tokens [N]."""
    return PolicyTerms(*_TokenTerms.apply(logits, anchor_logits, tokens))


class _TokenTerms(torch.autograd.Function):
    """Passes over the [N, words] logits rule a step's cost, and autograd would make a dozen. This makes few."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, anchor_logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_chances = logits.log_softmax(-1)
        chances = log_chances.exp()
        gaps = anchor_logits.log_softmax(-1).sub_(log_chances).mul_(chances)  # −p log(p/q)
        kl = gaps.sum(-1).neg_().clamp_(min=0)  # rounding can leave it just under zero
        chosen = log_chances.gather(1, tokens[:, None]).squeeze(1)
        entropy = -log_chances.mul_(chances).sum(-1)
        ctx.save_for_backward(chances, gaps, kl, tokens)
        ctx.mark_non_differentiable(entropy)
        return chosen, kl, entropy

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor, of_kl: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        # ∂ log p(token) = one-hot − p, and ∂ KL = p (log(p/q) − KL).
        chances, gaps, kl, tokens = ctx.saved_tensors
        gradient = (chances * -(of_chosen + of_kl * kl)[:, None]).addcmul_(gaps, -of_kl[:, None])
        return gradient.scatter_add_(1, tokens[:, None], of_chosen[:, None]), None, None


class Drawn(NamedTuple):
    """A policy's choice of N tokens, known for the common words and for a few draws that stand for the rest.

    On average over the draws, the gradients of its terms are those of `token_terms`.
    """

    common: Tensor
    """Logits [N, C]."""
    rare: Tensor
    """Logits [N, K] of K > 1 words, drawn independently by the policy from all but the common ones."""
    token: Tensor
    """The logit [N] of the chosen token."""
    rare_chance: Tensor
    """The probability [N] of all but the common words."""
    token_chance: Tensor

    def log_probability(self) -> tuple[Tensor, Tensor]:
        """The token's, whose value is exact, and an estimate of the entropy."""
        common, _, weight = self._log_chances()
        lead = self.token - (common.exp_() * self.common).sum(1) - (weight * self.rare).sum(1)  # over the mean logit
        return _valued(lead, self.token_chance.log()), lead.detach() - self.token_chance.log()

    def kl(self, anchor_common: Tensor, anchor_rare: Tensor) -> Tensor:
        """From the anchor's logits of the same words. Its value is an estimate, which is 0 where the two agree."""
        common, rare, weight = self._log_chances()
        chances, draws = common.exp(), rare.shape[1]
        # A gap is log(p/q) less a constant, and ∂ KL = p (gap − mean gap).
        gaps, rare_gaps = common - anchor_common, rare - anchor_rare
        mean = (chances * gaps).sum(1, keepdim=True) + weight * rare_gaps.sum(1, keepdim=True)
        # A draw is left out of the mean that it meets, or their product would be biased.
        others_mean = mean + weight * draws * (rare_gaps.mean(1, keepdim=True) - rare_gaps) / (draws - 1)
        slopes = chances * (gaps - mean), weight * (rare_gaps - others_mean)
        constant = torch.cat([anchor_common, weight.log() - rare_gaps], 1).logsumexp(1)
        gradient = (slopes[0] * self.common).sum(1) + (slopes[1] * self.rare).sum(1)
        return _valued(gradient, (mean[:, 0] + constant).clamp(min=0))

    @torch.no_grad()
    def _log_chances(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the common and of the drawn words, and the probability [N, 1] that each draw stands for."""
        log_total = (self.token - self.token_chance.log())[:, None]
        return self.common - log_total, self.rare - log_total, self.rare_chance[:, None] / self.rare.shape[1]


def _valued(gradient: Tensor, value: Tensor) -> Tensor:
    """The value of the one, with the gradient of the other."""
    return value + (gradient - gradient.detach())


def is_worthwhile(generator: Generator, precision: str) -> bool:
    """On a GPU, or with few words, the exact gradient costs little more. In bf16 two passes give other logits."""
    return generator.device.type == "cpu" and precision == "fp32" and generator.sizes["words"] > 2 * COMMON_WORDS


class Recording:
    """Plays the response phase as `play_generator` does, and keeps a few numbers for each token."""

    def __init__(
        self,
        batch: CascadeBatch,
        generator: Generator,
        noise: Tensor,
        rare_noise: Tensor,
        temperature: float,
        samples: int,
    ) -> None:
        """`noise` [slots, tokens] chooses the tokens, and `rare_noise` [slots, tokens, draws] the rare words."""
        self._batch, self._policy, self._temperature, self._samples = batch, generator, temperature, samples
        noises = torch.cat([rare_noise, noise[..., None]], 2).double()
        self._words = torch.zeros(noises.shape, dtype=torch.long)  # the rare ones, and then the chosen one
        self._chances = torch.zeros(*noise.shape, 2)  # of all the rare words, and of the chosen one

        def choose(logits: Tensor, live: Tensor, position: int) -> Tensor:
            chances, shares = logits.softmax(-1), noises[live, position]
            rare = chances[:, COMMON_WORDS:].sum(1, keepdim=True)
            shares[:, :-1].sub_(1).mul_(rare).add_(1)  # into the last stretch of the distribution
            self._words[live, position] = words = draw(chances, shares)
            self._chances[live, position] = torch.cat([rare, chances.gather(1, words[:, -1:])], 1)
            return words[:, -1]

        with torch.enable_grad():
            self._state = start_generator(batch, generator, repeats=samples)
            self._decoder = Stepper(generator, temperature) if Stepper.suits(generator) else generator
        play_choices(batch, self._decoder, self._state, choose, temperature)

    def terms(self, anchor: Any) -> PolicyTerms:
        """[episodes, tokens]. The KL of a query's first sample counts for all of them."""
        batch, samples, actions = self._batch, self._samples, with_end(self._batch.response)
        features, rows, columns = self._decoder.follow(self._state, actions)
        words, first = self._words[rows, columns], columns == 0
        common, others = self._logits(self._policy.output, features, words, first)
        drawn = Drawn(common, others[:, :-1], others[:, -1], *self._chances[rows, columns].unbind(1))
        log_probability, entropy = drawn.log_probability()

        some = (rows % samples == 0).nonzero()[:, 0]
        with torch.no_grad():
            firsts = torch.arange(0, len(batch), samples)
            anchored = anchor.follow(start_generator(batch, anchor, firsts), actions[::samples])
            theirs = self._logits(anchor.output, anchored[0], words[some, :-1], first[some])
        kl = Drawn(*(part.index_select(0, some) for part in drawn)).kl(*theirs)
        terms = log_probability, torch.zeros(len(rows)).index_copy(0, some, samples * kl), entropy
        return PolicyTerms(*(torch.zeros(actions.shape).index_put((rows, columns), term) for term in terms))

    def _logits(self, layer: nn.Linear, features: Tensor, words: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's logits of the common words, and of `words` [N, K]."""
        features, bias = features / self._temperature, layer.bias / self._temperature
        common = nn.functional.linear(features, layer.weight[:COMMON_WORDS], bias[:COMMON_WORDS])
        common.detach()[:, :END] = BANNED  # as in `Responder.policy_logits`
        common.detach()[:, END] += BANNED * first
        vectors = layer.weight.index_select(0, words.flatten()).unflatten(0, words.shape)
        return common, features[:, None].bmm(vectors.mT)[:, 0] + bias.gather(0, words.flatten()).view_as(words)
