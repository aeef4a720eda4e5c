"""Learning from what sampling has worked out, so that a token passes the whole output layer only once.

The exact gradient needs four more passes: the policy's again, the anchor's, and two backward. But the commonest words
hold nearly all of the probability, so those are summed over exactly and a few draws stand for the rest. The anchor
reads only the first of a query's samples, which is as good a draw as any. Neither shortcut biases the gradient.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dialogym.agents.estimators import Drawn, PolicyTerms
from dialogym.corpus.vocabulary import END
from dialogym.envs.core import Core
from dialogym.envs.play import play_choices, start_generator
from dialogym.models.decoding import draw
from dialogym.models.generator import Generator
from dialogym.models.responder import BANNED
from dialogym.models.stepping import Stepper
from dialogym.models.tokens import with_end

COMMON_WORDS = 512
DRAWS = 4


def is_worthwhile(generator: Generator, precision: str) -> bool:
    """On a GPU, or with few words, the exact gradient costs little more. In bf16 two passes give other logits."""
    return generator.device.type == "cpu" and precision == "fp32" and generator.sizes["words"] > 2 * COMMON_WORDS


class Recording:
    """Plays the response phase as `play_generator` does, and keeps a few numbers for each token."""

    def __init__(
        self, core: Core, generator: Generator, noise: Tensor, rare_noise: Tensor, temperature: float, samples: int
    ) -> None:
        """`noise` [slots, tokens] chooses the tokens, and `rare_noise` [slots, tokens, draws] the rare words."""
        self._core, self._policy, self._temperature, self._samples = core, generator, temperature, samples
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
            self._state = start_generator(core, generator, repeats=samples)
            self._decoder = Stepper(generator, temperature) if Stepper.suits(generator) else generator
        play_choices(core, self._decoder, self._state, choose, temperature)

    def terms(self, anchor: Any) -> PolicyTerms:
        """[episodes, tokens]. The KL of a query's first sample counts for all of them."""
        core, samples, actions = self._core, self._samples, with_end(self._core.response)
        features, rows, columns = self._decoder.follow(self._state, actions)
        words, first = self._words[rows, columns], columns == 0
        common, others = self._logits(self._policy.output, features, words, first)
        drawn = Drawn(common, others[:, :-1], others[:, -1], *self._chances[rows, columns].unbind(1))
        log_probability, entropy = drawn.log_probability()

        some = (rows % samples == 0).nonzero()[:, 0]
        with torch.no_grad():
            anchored = anchor.follow(anchor.start(core.query[::samples], core.skeleton[::samples]), actions[::samples])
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
