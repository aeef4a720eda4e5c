"""The corpus and the frozen models of a run, or of the starter weights, each opened when first needed."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dialogym.corpus.cache import cached_corpus, cached_neighbours, cached_retrieval
from dialogym.corpus.corpus import Corpus
from dialogym.corpus.retrieval import Neighbours, QueryRetriever, every_pair
from dialogym.corpus.splits import without_pairs_of
from dialogym.corpus.text import Vocabulary
from dialogym.critics.base import Critic
from dialogym.critics.store import load_critic
from dialogym.errors import DialogymError
from dialogym.files import digest, format_of
from dialogym.models.cascade import Generator, Masker
from dialogym.models.causal import LEAD, CausalLm
from dialogym.models.devices import pick_device
from dialogym.models.hub import fetch_tokenizer
from dialogym.models.language import Subwords, TextResponder
from dialogym.models.meaning import Matcher, MeaningRetriever, Retriever
from dialogym.models.network import Network
from dialogym.models.response_weight import ResponseWeight
from dialogym.models.rgrw import Rgrw
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import SILENT, Progress
from dialogym.runs.critics import critic_part, open_critic
from dialogym.runs.folder import RunFolder
from dialogym.settings import CorpusSettings, RewardSettings, Settings

AnyGenerator = Generator | TextResponder


def load_generator(folder: Path) -> AnyGenerator:
    kinds: dict[str | None, type[AnyGenerator]] = {f"dialogym-{kind.kind}": kind for kind in (CausalLm, Rgrw)}
    return kinds.get(format_of(folder / "model.json"), Generator).load(folder)


def subwords_of(generator: AnyGenerator) -> Subwords | None:
    """None for one that writes the corpus's words."""
    return generator.subwords if isinstance(generator, TextResponder) else None


N = TypeVar("N", bound=Network)
LANGUAGE_MODEL, RESPONSE_WEIGHT = "pretrained/language-model", "pretrained/response-weight"
MATCHER, MATCHES = "pretrained/matcher", "matches"


class Resources:
    """What rewards and environments are built from."""

    def __init__(
        self, folder: RunFolder, settings: Settings, progress: Progress = SILENT, own_corpus: bool = True
    ) -> None:
        """Without `own_corpus`, the corpus is the one that `settings` describe, read in the run's vocabulary."""
        self.folder, self.settings, self._progress, self._own_corpus = folder, settings, progress, own_corpus
        self.device = pick_device(settings.device)

    @classmethod
    def open(cls, run: str | Path | None = None, progress: Progress = SILENT, **settings: Any) -> "Resources":
        """Of a run, or of the starter weights. `settings` replace the run's own."""
        folder = cascade_run(run)
        stored = folder.settings()
        chosen = Settings.resolve(
            stored.model_dump(exclude={"device", "judge", *RewardSettings.model_fields}), settings
        )
        return cls(folder, chosen, progress, is_same_corpus(stored, chosen, settings))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.folder.path if self.folder.is_starter else self.folder.part("corpus"))

    @cached_property
    def corpus(self) -> Corpus:
        if self.folder.is_starter:
            own = cached_corpus(self.folder.settings(), self.vocabulary, self._progress, self.folder.part("retrieval"))
        else:
            own = Corpus.load(self.folder.part("corpus"))
        if self._own_corpus:
            return own
        return without_pairs_of(cached_corpus(self.settings, self.vocabulary, self._progress), own)

    @cached_property
    def neighbours(self) -> Neighbours:
        """What episodes start from, as the `search` setting has it."""
        if self.settings.search == "words":
            return self.word_neighbours
        return Neighbours(self.matches.by_query, self.word_neighbours.by_response)

    @cached_property
    def matches(self) -> Neighbours:
        """What each query retrieves by meaning. It has no quadruples."""
        if self._own_corpus and self.folder.has(MATCHES):
            return Neighbours.load(self.folder.part(MATCHES), self.corpus.digest)

        def find(_: Path) -> Neighbours:
            pairs = every_pair(self.corpus)
            hits = self.by_meaning(self.corpus).for_pairs(pairs, self._progress)
            return Neighbours(rows := np.column_stack([pairs, hits]).astype(np.int32), rows[:0])

        parts = self._matcher_part, self.folder.part("pretrained/vectors")
        weights = digest(*(part / "weights.safetensors" for part in parts))
        return cached_retrieval(self.corpus, [weights, self.settings.query_candidates], find, self._progress)

    @cached_property
    def retriever(self) -> Retriever:
        """For queries that are not the corpus's."""
        if self.settings.search == "words":
            return QueryRetriever(self.corpus, self.settings.query_candidates)
        return self.by_meaning(self.corpus)

    def by_meaning(self, corpus: Corpus) -> MeaningRetriever:
        """A search of the training responses of `corpus`, which must be in the run's vocabulary."""
        matcher = self._freeze(Matcher.load(self._matcher_part, vectors=self.vectors))
        return MeaningRetriever(corpus, self.settings.query_candidates, matcher, self.vectors)

    @property
    def _matcher_part(self) -> Path:
        if not self.folder.has(MATCHER) and self.folder.settings().search == "words":
            raise DialogymError(
                f"The run in {self.folder.path} searches by words, and has no matcher to search by meaning. "
                f"This trains one: dialogym cascade --run {self.folder.path} --search meaning"
            )
        return self.folder.part(MATCHER)

    @cached_property
    def word_neighbours(self) -> Neighbours:
        """Both retrievals by BM25. All pretraining uses these, so its models serve either `search`."""
        if self._own_corpus:
            return Neighbours.load(self.folder.part("retrieval"), self.corpus.digest)
        return cached_neighbours(self.corpus, self.settings, self._progress)

    @cached_property
    def vectors(self) -> WordVectors:
        return self._freeze(WordVectors.load(self.folder.part("pretrained/vectors")))

    @cached_property
    def masker(self) -> Masker:
        return self._freeze(Masker.load(self.folder.part("pretrained/masker")))

    @cached_property
    def lstm(self) -> Generator:
        """Cai et al.'s generator. Every run has one, for the critic's samples and the inverse model."""
        generator = Generator.load(self.folder.part("pretrained/generator"))
        return self._freeze(generator.as_printed() if self.settings.recipe == "paper" else generator)

    @cached_property
    def generator(self) -> AnyGenerator:
        """The responding agent, as pretrained or tuned."""
        if self.settings.generator == "lstm":
            return self.lstm
        if not self._has_language_model:
            raise DialogymError(
                f"{self.settings.generator} must be tuned on the corpus before it can complete skeletons. "
                f"Use the run of: dialogym cascade --generator {self.settings.generator}"
            )
        return self._freeze(load_generator(self.folder.part(LANGUAGE_MODEL)))

    @cached_property
    def subwords(self) -> Subwords | None:
        """What the responding agent writes, if not the corpus's words. This opens no weights."""
        settings = self.settings
        if settings.generator == "lstm":
            return None
        source: str | Path = settings.rgrw_decoder if settings.generator == "rgrw" else settings.generator
        if self._has_language_model:
            source = self.folder.part(LANGUAGE_MODEL) / ("decoder" if settings.generator == "rgrw" else "")
        lead = "" if settings.generator == "rgrw" else LEAD
        return Subwords(*fetch_tokenizer(source, "causal"), settings.max_length, lead)

    @property
    def _has_language_model(self) -> bool:
        return self.folder.has(LANGUAGE_MODEL) and self.folder.settings().generator == self.settings.generator

    @cached_property
    def response_weight(self) -> ResponseWeight:
        """The one that the `response_weight` setting names, or else the run's own."""
        if not (self.settings.response_weight or self.folder.has(RESPONSE_WEIGHT)):
            raise DialogymError(
                "The reward keyword needs a response weight. Train one by `dialogym keywords --out DIR`, "
                "and add --response-weight DIR."
            )
        path = Path(self.settings.response_weight or self.folder.part(RESPONSE_WEIGHT)).expanduser()
        return self._freeze(ResponseWeight.load(path))

    @cached_property
    def inverse(self) -> Generator:
        """p(query | response), and p(response) when its source is empty."""
        return self._freeze(Generator.load(self.folder.part("pretrained/inverse")))

    @cached_property
    def critic(self) -> Critic:
        """The one that the `critic` setting names, or else the run's own."""
        return self._freeze(open_critic(self.settings.critic)) if self.settings.critic else self.own_critic

    @cached_property
    def own_critic(self) -> Critic:
        """A comparison that is given a critic trains none, and then that one is its own."""
        if self.settings.critic and not self.folder.has(critic_part(self.settings.recipe)):
            return self.critic
        return self._freeze(load_critic(self.folder.part(critic_part(self.settings.recipe))))

    @cached_property
    def second_critic(self) -> Critic:
        """The one that no agent is trained against."""
        return self._freeze(load_critic(self.folder.part("pretrained/judge")))

    @cached_property
    def named_judge(self) -> Critic | None:
        """The critic that the `judge` setting names, for a verdict's second opinion."""
        return self._freeze(open_critic(self.settings.judge)) if self.settings.judge else None

    def _freeze(self, network: N) -> N:
        return network.to(self.device).requires_grad_(False)


def cascade_run(path: str | Path | None) -> RunFolder:
    """A run that has a corpus and a cascade's models, or else the starter weights."""
    folder = RunFolder.open(path)
    if folder.has("learn.json"):
        raise DialogymError(
            f"{path} is a run of learn, which has no corpus, cascade or critic. Name a run of cascade, or none. "
            f"To train this one further: dialogym learn --continue-from {path}"
        )
    return folder


def is_same_corpus(stored: Settings, chosen: Settings, given: Collection[str]) -> bool:
    """Whether a run's stored corpus is the chosen one. Files that are `given` again may have changed since."""
    files = [*(chosen.data if "data" in given else []), *([chosen.stop_words] if "stop_words" in given else [])]
    readable = any(file and Path(file).expanduser().exists() for file in files)
    return stored.of(CorpusSettings) == chosen.of(CorpusSettings) and not readable
