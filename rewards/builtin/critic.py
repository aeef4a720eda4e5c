"""The rewards that ask a critic."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dialogym.corpus.vocabulary import Vocabulary
from dialogym.critics.base import Critic, log_share, unread_share
from dialogym.critics.lstm import LstmCritic
from dialogym.rewards.episodes import Episodes
from dialogym.runs.resources import Resources


class CriticReward:
    """The reward of Cai et al., Eq. 13.

    The log-probability that the critic takes the response, of three, for the human one. At most 0.
    """

    def __init__(self, resources: Resources) -> None:
        self.critic = resources.critic

    def __call__(self, episodes: Episodes) -> Tensor:
        return log_share(critic_scores(self.critic, episodes, ["responses", "references", "random_responses"]))


class MatchReward:
    """The critic's raw score of a response."""

    def __init__(self, resources: Resources) -> None:
        self.critic = resources.critic

    def __call__(self, episodes: Episodes) -> Tensor:
        return critic_scores(self.critic, episodes, ["responses"])[:, 0]


def critic_scores(critic: Critic, episodes: Episodes, fields: Sequence[str]) -> Tensor:
    """The score of each field as the answer to its query: [episodes, fields]."""
    if isinstance(critic, LstmCritic) and all(episodes.has_ids(f, critic.vocabulary) for f in ["queries", *fields]):
        # The policy's own ids, so nothing leaves the device.
        batches = [episodes.tokens(field).ids for field in fields]
        width = max(batch.shape[1] for batch in batches)
        candidates = torch.stack([nn.functional.pad(batch, (0, width - batch.shape[1])) for batch in batches], 1)
        return critic.score_ids(episodes.tokens("queries").ids, candidates)
    earlier = episodes.contexts if critic.turns > 1 else [[]] * len(episodes)
    dialogues = [[*turns, query] for turns, query in zip(earlier, episodes.queries, strict=True)]
    scores = critic.score(dialogues, list(zip(*(getattr(episodes, field) for field in fields), strict=True)))
    scores[:, fields.index("responses")] -= critic.unread_costs(dialogues, episodes.responses)
    return scores


def unread_shares(episodes: Episodes, vocabulary: Vocabulary, device: torch.device) -> Tensor:
    """[episodes]: the share of each response that `episodes.tokens` leaves out. A policy's own ids come whole."""
    if episodes.has_ids("responses", vocabulary):
        return torch.zeros(len(episodes), device=device)
    return torch.tensor([unread_share(text, vocabulary.encode) for text in episodes.responses], device=device)
