"""The rewards that look at a response's own words."""

from rapidfuzz.distance import LCSseq
from torch import Tensor

from dialogym.corpus.text import tokenize
from dialogym.corpus.vocabulary import UNK
from dialogym.metrics.wording import repeated_share
from dialogym.models.tokens import first_occurrences
from dialogym.rewards.builtin.critic import unread_shares
from dialogym.rewards.episodes import Episodes
from dialogym.runs.resources import Resources


class LengthReward:
    """A reward for longer responses. Rises from 0 to 1 at `length_target` tokens, and stays there."""

    def __init__(self, resources: Resources) -> None:
        self._target = resources.settings.length_target

    def __call__(self, episodes: Episodes) -> list[float]:
        return [min(len(tokenize(response)) / self._target, 1.0) for response in episodes.responses]


class RepetitionReward:
    """Minus the share of n-grams that came before in the response, averaged over n: from 0 towards −1."""

    def __init__(self, resources: Resources) -> None:
        self._orders = range(1, resources.settings.repetition_order + 1)

    def __call__(self, episodes: Episodes) -> list[float]:
        return [
            -sum(repeated_share(words, order) for order in self._orders) / len(self._orders)
            for words in map(tokenize, episodes.responses)
        ]


class CopyReward:
    """A penalty for parroting: minus the share of the response on its longest common subsequence with a source.

    With both sources, the nearer one counts. Scored text that has no retrieved response has only its query.
    """

    def __init__(self, resources: Resources) -> None:
        self._source = resources.settings.copy_source

    def __call__(self, episodes: Episodes) -> list[float]:
        sources = [] if self._source == "retrieved" else [episodes.queries]
        if self._source == "retrieved" or (self._source == "both" and episodes.has("retrieved_responses")):
            sources.append(episodes.retrieved_responses)
        return [
            -max(LCSseq.similarity(words, tokenize(text)) for text in texts) / max(len(words), 1)
            for words, *texts in zip(map(tokenize, episodes.responses), *sources, strict=True)
        ]


class NoveltyReward:
    """A reward for words that the training responses seldom use: the opposite of "I don't know".

    The mean rarity of the response's tokens. A word counts once, and so do all unknown words together.
    What is too long to be read counts as 0.
    """

    def __init__(self, resources: Resources) -> None:
        self.vocabulary, self._rarity = resources.vocabulary, resources.vectors.rarity()
        self._rarity[UNK] = 1

    def __call__(self, episodes: Episodes) -> Tensor:
        ids, lengths, _ = episodes.tokens("responses", self.vocabulary, self._rarity.device)
        rarity = (self._rarity[ids] * first_occurrences(ids)).sum(-1) / lengths.clamp(min=1)
        return rarity * (1 - unread_shares(episodes, self.vocabulary, rarity.device))
