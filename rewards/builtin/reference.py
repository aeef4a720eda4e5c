"""The rewards that compare a response with the human one."""

from sacrebleu import BLEU, CHRF
from torch import Tensor

from dialogym.corpus.skeletons import proxy_skeleton
from dialogym.corpus.text import tokenize
from dialogym.errors import DialogymError
from dialogym.metrics.wording import spaced
from dialogym.rewards.builtin.critic import unread_shares
from dialogym.rewards.episodes import Episodes
from dialogym.runs.resources import Resources


class BleuReward:
    """Sentence BLEU against the reference."""

    def __init__(self, resources: Resources) -> None:
        order = resources.settings.bleu_order
        self._bleu = BLEU(tokenize="none", force=True, max_ngram_order=order, effective_order=True)

    def __call__(self, episodes: Episodes) -> list[float]:
        return [
            min(self._bleu.sentence_score(spaced(response), [spaced(reference)]).score / 100, 1.0)
            for response, reference in zip(episodes.responses, episodes.references, strict=True)
        ]


class ChrfReward:
    """chrF against the reference. It gives part credit for near words, so it is seldom zero where BLEU is."""

    def __init__(self, resources: Resources) -> None:
        self._chrf = CHRF(char_order=resources.settings.chrf_order, lowercase=True)

    def __call__(self, episodes: Episodes) -> list[float]:
        return [
            self._chrf.sentence_score(response, [reference]).score / 100
            for response, reference in zip(episodes.responses, episodes.references, strict=True)
        ]


class EmbeddingReward:
    """How near the response is to the reference in meaning, by the corpus's word vectors.

    A cosine, from −1 to 1; 0 where either text has no known word. What is too long to be read counts as −1.
    """

    def __init__(self, resources: Resources) -> None:
        self._vectors, self.vocabulary = resources.vectors, resources.vocabulary

    def __call__(self, episodes: Episodes) -> Tensor:
        response, reference = (
            self._vectors.embed(episodes.tokens(field, self.vocabulary, self._vectors.device).ids)
            for field in ("responses", "references")
        )
        cosines = (response * reference).sum(-1)
        return cosines - (cosines + 1) * unread_shares(episodes, self.vocabulary, cosines.device)


class SkeletonF1Reward:
    """A reward for the masker alone: agreement with the proxy skeleton.

    F1 of the kept words, and 1 where neither skeleton keeps any.

    It is meant for response retrieval: under query retrieval, the proxy skeleton is nearly always blank.
    """

    def __init__(self, resources: Resources) -> None:
        self._stop_words = resources.corpus.stop_words

    def __call__(self, episodes: Episodes) -> list[float]:
        return list(map(self._f1, episodes.skeletons, episodes.retrieved_responses, episodes.references))

    def _f1(self, skeleton: str, retrieved: str, reference: str) -> float:
        wanted = proxy_skeleton(tokenize(reference), tokenize(retrieved), self._stop_words)
        kept = [word != "<blank>" for word in skeleton.split()]
        if len(kept) != len(wanted):
            raise DialogymError(f"the skeleton {skeleton!r:.80} does not have one token for each of {retrieved!r:.80}.")
        hits = sum(keeps and wants for keeps, wants in zip(kept, wanted, strict=True))
        return 2 * hits / total if (total := sum(kept) + sum(wanted)) else 1.0
