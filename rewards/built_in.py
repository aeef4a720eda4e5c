"""The built-in rewards, each a function of the episodes and of ordinary arguments. `registry.py` lists them.

To add one, write its function here and its line there. `RunModels.bind` fills in the arguments by their names.
"""

import inspect
import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from rapidfuzz.distance import LCSseq
from sacrebleu import BLEU, CHRF
from torch import Tensor, nn

from dialogym.corpus.text import UNK, Vocabulary, proxy_skeleton, tokenize
from dialogym.critics.base import Critic, log_share, unread_share
from dialogym.critics.lstm import LstmCritic
from dialogym.errors import DialogymError
from dialogym.metrics.wording import repeated_share, spaced
from dialogym.models.tokens import MOST_TOKENS, first_occurrences
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import Episodes, MissingColumn, Reward
from dialogym.settings import Settings

if TYPE_CHECKING:
    from dialogym.corpus.corpus import Corpus
    from dialogym.models.cascade import Generator
    from dialogym.models.response_weight import ResponseWeight
    from dialogym.models.word_vectors import WordVectors
    from dialogym.runs.resources import Resources


class RunModels:
    """The settings, corpus and models behind the built-in rewards: a run's, or else the starter's.

    Nothing is read until a reward needs it, so a user's own function works without any of the cascade.
    """

    def __init__(
        self, source: "str | torch.device | Resources | None", progress: Progress = SILENT, **options: Any
    ) -> None:
        """`source` is a device, on which the `run` of the `options` is opened, or a run that is open already."""
        self._progress, self._options = progress, options
        self.device: str | torch.device | None
        if source is None or isinstance(source, str | torch.device):
            self._options |= {"device": str(source or "auto")}
            self.device, self.settings = source, Settings.resolve(self._options | {"run": options.get("run") or ""})
            if options.get("run"):  # so that a wrong folder is reported, whether or not a reward needs it
                self.settings = self.resources.settings
        else:
            self.resources, self.device, self.settings = source, source.device, source.settings

    @cached_property
    def resources(self) -> "Resources":
        from dialogym.runs.resources import Resources

        return Resources.open(progress=self._progress, **self._options)

    def bind(self, name: str, own_settings: Mapping[str, Any]) -> Reward:
        """An argument is a setting, as `target` of `length` is `length_target`, or else the run's part of that name."""
        function, settings = globals()[name], dict(self.settings) | dict(own_settings)
        arguments = {
            argument: settings[key] if (key := f"{name}_{argument}") in settings else getattr(self.resources, argument)
            for argument in list(inspect.signature(function).parameters)[1:]
        }
        return partial(function, **arguments)

    def random_responses(self, queries: Sequence[str]) -> list[str]:
        """Each is drawn from the corpus by its query's text, so that no score depends on its batch."""
        corpus = self.resources.corpus
        pool = corpus.split("validation")
        return [corpus.response(pool[zlib.crc32(query.encode()) % len(pool)]) for query in queries]


def score(episodes: Episodes) -> list[float | None]:
    if "score" not in episodes.extras:
        raise MissingColumn(
            "score", "it is the score that an environment gives at the end, and these episodes have none"
        )
    return episodes.extras["score"]


def critic(episodes: Episodes, critic: Critic) -> Tensor:
    """The log-probability that the critic takes the response, of three, for the human one (Cai et al., Eq. 13)."""
    return log_share(critic_scores(critic, episodes, ["responses", "references", "random_responses"]))


def match(episodes: Episodes, critic: Critic) -> Tensor:
    return critic_scores(critic, episodes, ["responses"])[:, 0]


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


def mmi(episodes: Episodes, inverse: "Generator", vocabulary: Vocabulary) -> Tensor:
    """The inverse term of maximum mutual information (Li et al., 2016): a response should tell what was asked.

    log p(query | response), over the query's tokens and its end token.
    """
    query, response = (episodes.tokens(field, vocabulary, inverse.device) for field in ("queries", "responses"))
    no_skeleton = torch.zeros_like(response.ids[:, :1])
    scores = inverse.log_likelihood(response.ids, no_skeleton, query.ids) / (query.lengths + 1)
    return _less_unread(scores, episodes, vocabulary)


def fluency(episodes: Episodes, inverse: "Generator", vocabulary: Vocabulary) -> Tensor:
    """log p(response), over its tokens and its end token, whatever the query. Alone, it favours generic replies."""
    response = episodes.tokens("responses", vocabulary, inverse.device)
    nothing = torch.zeros_like(response.ids[:, :1])
    # <unk> stands for all the unknown words together, so one of them is far less likely than it.
    unknown = (response.ids == UNK).sum(1) * math.log(len(vocabulary))
    scores = (inverse.log_likelihood(nothing, nothing, response.ids) - unknown) / (response.lengths + 1)
    return _less_unread(scores, episodes, vocabulary)


def keyword(episodes: Episodes, response_weight: "ResponseWeight") -> list[float]:
    """The share of the query's weight that lies on words which the response has too. An echo of the query gets 1."""
    words = {query: tokenize(query)[-MOST_TOKENS:] for query in episodes.queries}
    weights = dict(zip(words, response_weight.of_words(list(words.values())), strict=True))
    return [
        float(np.dot(weights[query], [word in said for word in words[query]]) / max(weights[query].sum(), 1e-9))
        for query, said in zip(episodes.queries, (set(tokenize(text)) for text in episodes.responses), strict=True)
    ]


def bleu(episodes: Episodes, order: int) -> list[float]:
    metric = BLEU(tokenize="none", force=True, max_ngram_order=order, effective_order=True)
    return [
        min(metric.sentence_score(spaced(response), [spaced(reference)]).score / 100, 1.0)
        for response, reference in zip(episodes.responses, episodes.references, strict=True)
    ]


def chrf(episodes: Episodes, order: int) -> list[float]:
    """It gives part credit for near words, so it is seldom zero where BLEU is."""
    metric = CHRF(char_order=order, lowercase=True)
    return [
        metric.sentence_score(response, [reference]).score / 100
        for response, reference in zip(episodes.responses, episodes.references, strict=True)
    ]


def embedding(episodes: Episodes, vectors: "WordVectors", vocabulary: Vocabulary) -> Tensor:
    """A cosine, which is 0 where either text has no known word. What is too long to be read counts as −1."""
    response, reference = (
        vectors.embed(episodes.tokens(field, vocabulary, vectors.device).ids) for field in ("responses", "references")
    )
    cosines = (response * reference).sum(-1)
    return cosines - (cosines + 1) * _unread_shares(episodes, vocabulary, cosines.device)


def skeleton_f1(episodes: Episodes, corpus: "Corpus") -> list[float]:
    """F1 of the kept words against the proxy skeleton's, and 1 where neither keeps any.

    It is meant for response retrieval: under query retrieval, the proxy skeleton is nearly always blank.
    """

    def f1(skeleton: str, retrieved: str, reference: str) -> float:
        wanted = proxy_skeleton(tokenize(reference), tokenize(retrieved), corpus.stop_words)
        kept = [word != "<blank>" for word in skeleton.split()]
        if len(kept) != len(wanted):
            raise DialogymError(f"the skeleton {skeleton!r:.80} does not have one token for each of {retrieved!r:.80}.")
        hits = sum(keeps and wants for keeps, wants in zip(kept, wanted, strict=True))
        return 2 * hits / total if (total := sum(kept) + sum(wanted)) else 1.0

    return list(map(f1, episodes.skeletons, episodes.retrieved_responses, episodes.references))


def length(episodes: Episodes, target: int) -> list[float]:
    return [min(len(tokenize(response)) / target, 1.0) for response in episodes.responses]


def repetition(episodes: Episodes, order: int) -> list[float]:
    """Minus the share of n-grams that came before in the response, averaged over n."""
    return [
        -sum(repeated_share(words, n) for n in range(1, order + 1)) / order
        for words in map(tokenize, episodes.responses)
    ]


def copy(episodes: Episodes, source: str) -> list[float]:
    """Minus the share of the response on its longest common subsequence with the query or the retrieved response.

    With both sources, the nearer one counts. Scored text that has no retrieved response has only its query.
    """
    sources = [] if source == "retrieved" else [episodes.queries]
    if source == "retrieved" or (source == "both" and episodes.has("retrieved_responses")):
        sources.append(episodes.retrieved_responses)
    return [
        -max(LCSseq.similarity(words, tokenize(text)) for text in texts) / max(len(words), 1)
        for words, *texts in zip(map(tokenize, episodes.responses), *sources, strict=True)
    ]


def novelty(episodes: Episodes, vectors: "WordVectors", vocabulary: Vocabulary) -> Tensor:
    """The mean rarity of the response's tokens among the training responses: the opposite of "I don't know".

    A word counts once, and so do all unknown words together. What is too long to be read counts as 0.
    """
    rarity = vectors.rarity()
    rarity[UNK] = 1
    ids, lengths, _ = episodes.tokens("responses", vocabulary, rarity.device)
    mean = (rarity[ids] * first_occurrences(ids)).sum(-1) / lengths.clamp(min=1)
    return mean * (1 - _unread_shares(episodes, vocabulary, mean.device))


def _unread_shares(episodes: Episodes, vocabulary: Vocabulary, device: torch.device) -> Tensor:
    """[episodes]: the share of each response that `episodes.tokens` leaves out. A policy's own ids come whole."""
    if episodes.has_ids("responses", vocabulary):
        return torch.zeros(len(episodes), device=device)
    return torch.tensor([unread_share(text, vocabulary.encode) for text in episodes.responses], device=device)


def _less_unread(scores: Tensor, episodes: Episodes, vocabulary: Vocabulary) -> Tensor:
    """The share of a response that is past the model's limit costs what a blind guess at a word does."""
    return scores - math.log(len(vocabulary)) * _unread_shares(episodes, vocabulary, scores.device)
