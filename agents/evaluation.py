"""Measuring agents on held-out queries. Every measurement has the same random responses and sampling noise."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dialogym.agents.cascade import Decoder
from dialogym.corpus.dialogues import CONVERSATION, Dialogue, as_dialogue, turns_of
from dialogym.corpus.retrieval import proxy_labels
from dialogym.corpus.text import PAD, tokenize
from dialogym.corpus.transcripts import Transcript
from dialogym.critics.base import Critic, log_share
from dialogym.envs.cascade_batch import (
    CascadeBatch,
    Examples,
    play_generator,
    play_masker,
    play_responses,
    start_generator,
)
from dialogym.metrics.significance import Estimate
from dialogym.metrics.wording import outcomes, skeleton_figures
from dialogym.models.cascade import Masker
from dialogym.models.devices import autocast
from dialogym.models.language import Subwords
from dialogym.models.tokens import lengths
from dialogym.progress import SILENT, Progress
from dialogym.rewards.built_in import critic_scores
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import AnyGenerator, Resources
from dialogym.settings import EvaluationSettings

SECOND_CRITIC, SURPRISE, MISMATCHED = "_second_critic", "_surprise", "_mismatched/"
"""Figures of a sampled transcript. The last, with a term's name, is its score as the answer to another query."""
_CHUNK = 128


@dataclass(frozen=True)
class _Chunk:
    examples: np.ndarray
    random_pairs: np.ndarray
    noise: Tensor
    """[3, examples, noise_width]: for the masker, the generator and a random mask."""


class Evaluation:
    def __init__(
        self,
        examples: Examples,
        reward: Mix,
        judge: Critic,
        settings: EvaluationSettings,
        subwords: Subwords | None = None,
    ) -> None:
        self.examples, self._judge, self._settings = examples, judge, settings
        self._progress, self._precision = SILENT, autocast(judge.device, settings.precision)
        self._batch = CascadeBatch(examples, reward, judge.device, subwords)
        corpus, pairs = examples.corpus, examples.rows[:, 0].tolist()
        self.conversations = corpus.first_turn[pairs]
        """The one that each query is from. Errors go by these."""
        self._prompts = [
            Dialogue(
                as_dialogue([*corpus.context(pair), corpus.query(pair)]),
                {CONVERSATION: int(conversation), **examples.extras.get(pair, {})},
            )
            for pair, conversation in zip(pairs, self.conversations, strict=True)
        ]
        rng = np.random.default_rng(settings.seed)
        self._chunks = [
            _Chunk(
                part,
                examples.random_pairs(part, rng.random(len(part))),
                torch.from_numpy(rng.random((3, len(part), self._batch.noise_width), np.float32)).to(judge.device),
            )
            for part in np.array_split(np.arange(len(examples)), math.ceil(len(examples) / _CHUNK))
        ]

    def begin_stage(self, progress: Progress, stage: str, passes: int) -> None:
        """Count each batch as a step, with one more left for the caller. The perplexity takes a pass of its own."""
        self._progress = progress
        progress.start(stage, passes * len(self._chunks) + 1)

    @torch.no_grad()
    def sampled(self, masker: Masker, generator: AnyGenerator) -> list[Transcript]:
        """A transcript for each query, with the figures that the cascade's signs read."""
        batch, transcripts, measured = self._batch, list[Transcript](), []
        for chunk in self._each():
            play_masker(batch, masker, chunk.noise[0])
            self._respond(chunk, generator)
            episodes, keep, response = batch.episodes(), batch.keep, batch.response
            transcripts += self._transcripts(chunk, episodes)
            judged = critic_scores(self._judge, episodes, ["responses", "references", "random_responses"])
            own = {SECOND_CRITIC: log_share(judged), "keep_share": keep.sum(1), "words": batch.words.clone()}
            batch.reset(chunk.examples, chunk.random_pairs)
            batch.mask(keep)
            play_responses(batch, response.roll(1, 0))
            total, terms = batch.score()  # rolled back below, so that a response's two scores have the same place
            own |= {MISMATCHED + name: values.roll(-1) for name, values in terms.items()}
            measured.append(own | {"mismatched_reward": total.roll(-1)})
        figures = {name: _joined([each[name] for each in measured]) for name in measured[0]}
        # Over the mean count and not each one's own, so that the mean of these is the share of all the words.
        figures["keep_share"] /= max(figures.pop("words").mean(), 1e-9)
        if self.examples.has_references:
            figures[SURPRISE] = self._surprise(masker, generator)
        for place, transcript in enumerate(transcripts):
            transcript.figures = {name: float(values[place]) for name, values in figures.items()}
        return transcripts

    @torch.no_grad()
    def decoded(self, decoder: Decoder, masker: Masker, generator: AnyGenerator) -> list[Transcript]:
        """The responses that users see."""
        transcripts = []
        for chunk in self._each():
            pairs = self.examples.rows[chunk.examples, 1:]
            if decoder.settings.drafts > 1:
                pairs = decoder.pairs([turns_of(self._prompts[example]) for example in chunk.examples])
            with self._precision:
                decoder.play(self._batch, pairs, masker, generator)
            transcripts += self._transcripts(chunk, self._batch.episodes())
        return transcripts

    def _transcripts(self, chunk: _Chunk, episodes: Episodes) -> list[Transcript]:
        """The extras of their messages have an episode's other texts, such as its skeleton."""
        total, terms = self._batch.score(episodes)
        transcripts = []
        for place, texts in enumerate(episodes.describe()):
            scores = {name: float(values[place]) for name, values in terms.items()}
            prompt, reply = self._prompts[chunk.examples[place]], texts.pop("response")
            transcripts.append(Transcript.of_reply(prompt, reply, reward=float(total[place]), terms=scores))
            transcripts[-1].messages.extras |= texts
        return transcripts

    def estimate(self, values: np.ndarray) -> Estimate:
        """Of a value for each query. NaN, for an episode that the reward could not score, is left out."""
        return Estimate.of_groups(values, self.conversations)

    def rewards(self, masker: Masker, generator: AnyGenerator) -> np.ndarray:
        """Only the rewards of the sampled responses."""
        return self._rewards(lambda chunk: play_masker(self._batch, masker, chunk.noise[0]), generator)

    def rewards_with(self, skeletons: str, generator: AnyGenerator, keep_share: float) -> np.ndarray:
        """The rewards with `blank`, `intact` or `random` skeletons in place of the masker's."""
        batch, share = self._batch, {"blank": 0, "intact": 1, "random": keep_share}[skeletons]
        return self._rewards(lambda chunk: batch.mask(chunk.noise[2, :, : batch.max_length] < share), generator)

    def _rewards(self, mask: Callable[[_Chunk], None], generator: AnyGenerator) -> np.ndarray:
        rewards = []
        for chunk in self._each():
            mask(chunk)
            self._respond(chunk, generator)
            rewards.append(self._batch.score().total)
        return _joined(rewards)

    def _each(self) -> Iterator[_Chunk]:
        for chunk in self._chunks:
            self._batch.reset(chunk.examples, chunk.random_pairs)
            yield chunk
            self._progress.advance()

    def _respond(self, chunk: _Chunk, generator: AnyGenerator) -> None:
        with self._precision:
            play_generator(self._batch, generator, chunk.noise[1], self._settings.temperature)

    def _surprise(self, masker: Masker, generator: AnyGenerator) -> np.ndarray:
        """At each human response, in nats, over their mean length. The mean of these is the log of the perplexity."""
        batch, likelihoods, tokens = self._batch, [], []
        for _ in self._each():
            play_masker(batch, masker, None)
            written = (
                batch.subwords.encode(batch.episodes().references, batch.device) if batch.subwords else batch.reference
            )
            with self._precision:
                likelihoods.append(generator.likelihood(start_generator(batch, generator), written))
            tokens.append(lengths(batch.reference) + 1)
        return -_joined(likelihoods) / _joined(tokens).mean()


class SkeletonTest:
    """Compares masks with the proxy skeletons of held-out quadruples (Cai et al., Table 2)."""

    def __init__(self, quadruples: Examples) -> None:
        corpus, rows = quadruples.corpus, quadruples.rows
        arrays = (corpus.query_ids(rows[:, 0]), corpus.query_ids(rows[:, 1]), corpus.response_ids(rows[:, 1]))
        self.quadruples, self._inputs = len(rows), [torch.from_numpy(array) for array in arrays]
        self._real = arrays[2] != PAD
        self._owners = np.unique(rows[:, 0], return_inverse=True)[1].repeat(self._real.sum(1))
        self._wanted = proxy_labels(corpus, rows)[self._real]
        words = (word for pair in rows[:, 1].tolist() for word in tokenize(corpus.response(pair)))
        self._content = np.array([word not in corpus.stop_words for word in words], dtype=bool)

    @classmethod
    def of_run(cls, resources: Resources) -> "SkeletonTest | None":
        """On at most five quadruples for each test query. None if the test split has none."""
        if not len(resources.neighbours.rows(resources.corpus, "test", "response")):
            return None
        quadruples = Examples.of(resources.corpus, resources.neighbours, "test", "response")
        return cls(quadruples.sample(5 * resources.settings.test_queries))

    def of(self, masker: Masker) -> dict[str, float]:
        return skeleton_figures(self._kept(masker), self._wanted)

    def of_rule(self) -> dict[str, float]:
        """For keeping every word but the stop words."""
        return skeleton_figures(self._content, self._wanted)

    def counts(self, masker: Masker | None) -> np.ndarray:
        """How many words of each held-out pair's quadruples have each outcome: [pairs, 4]. None is the rule."""
        counts = np.zeros((self._owners.max() + 1, 4), dtype=np.int64)
        np.add.at(counts, (self._owners, outcomes(self._kept(masker) if masker else self._content, self._wanted)), 1)
        return counts

    @torch.no_grad()
    def _kept(self, masker: Masker) -> np.ndarray:
        chunks = zip(*(ids.to(masker.device).split(_CHUNK) for ids in self._inputs), strict=True)
        return torch.cat([masker(*chunk) > 0 for chunk in chunks]).cpu().numpy()[self._real]


def _joined(batches: list[Tensor]) -> np.ndarray:
    return torch.cat(batches).double().cpu().numpy()
