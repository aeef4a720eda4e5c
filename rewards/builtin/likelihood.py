"""The rewards that ask the inverse model."""

import math

import torch
from torch import Tensor

from dialogym.corpus.vocabulary import UNK, Vocabulary
from dialogym.rewards.builtin.critic import unread_shares
from dialogym.rewards.episodes import Episodes
from dialogym.runs.resources import Resources


class MmiReward:
    """The inverse term of maximum mutual information (Li et al., 2016): a response should tell what was asked.

    log p(query | response), over the query's tokens and its end token.
    """

    def __init__(self, resources: Resources) -> None:
        self._inverse, self.vocabulary = resources.inverse, resources.vocabulary

    def __call__(self, episodes: Episodes) -> Tensor:
        query, response = (episodes.tokens(f, self.vocabulary, self._inverse.device) for f in ("queries", "responses"))
        no_skeleton = torch.zeros_like(response.ids[:, :1])
        scores = self._inverse.log_likelihood(response.ids, no_skeleton, query.ids) / (query.lengths + 1)
        return _less_unread(scores, episodes, self.vocabulary)


class FluencyReward:
    """How likely the response is as a sentence of the corpus, whatever the query.

    log p(response), over its tokens and its end token. Alone, it favours generic replies.
    """

    def __init__(self, resources: Resources) -> None:
        self._model, self.vocabulary = resources.inverse, resources.vocabulary

    def __call__(self, episodes: Episodes) -> Tensor:
        response = episodes.tokens("responses", self.vocabulary, self._model.device)
        nothing = torch.zeros_like(response.ids[:, :1])
        # <unk> stands for all the unknown words together, so one of them is far less likely than it.
        unknown = (response.ids == UNK).sum(1) * math.log(len(self.vocabulary))
        scores = (self._model.log_likelihood(nothing, nothing, response.ids) - unknown) / (response.lengths + 1)
        return _less_unread(scores, episodes, self.vocabulary)


def _less_unread(scores: Tensor, episodes: Episodes, vocabulary: Vocabulary) -> Tensor:
    """The share of a response that is past the model's limit costs what a blind guess at a word does."""
    return scores - math.log(len(vocabulary)) * unread_shares(episodes, vocabulary, scores.device)
