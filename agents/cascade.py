"""A run's two agents, and the cascade as a system that answers: retrieve, mask, rewrite."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from dialogym.agents.baselines import Baseline
from dialogym.corpus.corpus import NOTHING
from dialogym.corpus.text import tokenize
from dialogym.critics.base import Dialogues
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_masker, play_responses, start_generator
from dialogym.files import write_json
from dialogym.models.cascade import Generator, Masker
from dialogym.models.decoding import search
from dialogym.models.tokens import encode, pad
from dialogym.progress import Progress
from dialogym.rewards.built_in import match
from dialogym.rewards.mix import Mix, Term
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.resources import AnyGenerator, Resources, load_generator, subwords_of

Agents = tuple[Masker, AnyGenerator]
KEPT = "kept.json"
DRAFT = ("retrieved_query", "retrieved_response", "skeleton")
"""The texts behind a response."""


@dataclass(frozen=True)
class Run:
    """A run whose folder has the corpus and every pretrained model."""

    resources: Resources
    terms: list[Term]
    baseline: Baseline | None
    """Set where the user passed a callable, and not a name."""
    progress: Progress
    algorithm: Any = None
    """Likewise."""


class Decoder:
    """Writes a draft from each of a query's retrieved pairs, and keeps the one with the most merit.

    The merit is the draft's mean log-probability a token, as in the paper's best system, plus its score by the run's
    own critic times `draft_critic`.
    """

    def __init__(self, resources: Resources, **settings: Any) -> None:
        """`settings` replace the run's own."""
        self._resources, self.settings = resources, resources.settings.model_copy(update=settings)
        self.asks_critic = self.settings.drafts > 1 and self.settings.draft_critic > 0

    def pairs(self, dialogues: Dialogues) -> np.ndarray:
        """[dialogues, drafts]: the best candidates, then the next most similar queries, and then those again."""
        retriever, count, rows = self._resources.retriever, self.settings.drafts, []
        for turns, found in zip(dialogues, retriever.for_dialogues(dialogues), strict=True):
            if len(found) < count:
                found += retriever.similar(tokenize(turns[-1])[-self.settings.max_length :], count)
            rows.append(np.resize([*dict.fromkeys(found)] or [NOTHING], count))
        return np.array(rows)

    @torch.no_grad()
    def play(self, batch: CascadeBatch, pairs: np.ndarray, masker: Masker, generator: AnyGenerator) -> None:
        """Play each of the batch's episodes with the best of its `pairs`."""
        settings, count = self.settings, pairs.shape[1]
        batch.take(np.arange(len(pairs)).repeat(count), pairs.ravel())
        play_masker(batch, masker, None)
        state = start_generator(batch, generator, repeats=count)
        found = search(generator, state, len(batch), settings.beam, batch.response_length, settings.beam_repeats)
        play_responses(batch, found.responses[:, 0])
        merits = found.scores[:, 0]
        if self.asks_critic:
            merits = merits + settings.draft_critic * match(batch.episodes(), self._resources.own_critic)
        batch.take(merits.view(-1, count).argmax(1).cpu().numpy() + count * np.arange(len(pairs)))


class Cascade:
    """With the given `agents`, or else a run's trained ones, or else those that its training starts from.

    A dialogue is its turns, of which the last is the query. Of a long query, the last `max_length` tokens are read; by
    a language model, the last half of its context.
    """

    def __init__(self, resources: Resources, agents: Agents | None = None, **settings: Any) -> None:
        """`settings` replace the run's own in decoding."""
        corpus, self.decoder = resources.corpus, Decoder(resources, **settings)
        if not agents and resources.folder.has("trained"):
            agents = load_trained(resources.folder.part("trained"), resources.device)
        self.masker, self.generator = agents or starting_agents(resources)
        no_examples = Examples(corpus, np.zeros((0, 2), dtype=np.int64), corpus.split("test"))
        self._batch = CascadeBatch(no_examples, Mix("length", resources), resources.device, subwords_of(self.generator))

    def answers(self, dialogues: Dialogues) -> list[dict[str, str]]:
        """Each reply, and the texts behind it."""
        self._batch.ask(dialogues, (pairs := self.decoder.pairs(dialogues))[:, 0])
        self.decoder.play(self._batch, pairs, self.masker, self.generator)
        return [{name: texts[name] for name in (*DRAFT, "response")} for texts in self._batch.episodes().describe()]

    @torch.no_grad()
    def from_all_skeletons(self, dialogues: Dialogues) -> list[dict[str, str]]:
        """Each reply is written from the skeletons of all its pairs, one after another. It is for the LSTM."""
        batch, settings, pairs = self._batch, self.decoder.settings, self.decoder.pairs(dialogues)
        batch.ask([turns for turns in dialogues for _ in pairs.T], pairs.ravel())
        play_masker(batch, self.masker, None)
        drafts = np.reshape(np.array(batch.episodes().skeletons, dtype=object), pairs.shape)
        skeletons = [" ".join(texts[: len({*row})]) for texts, row in zip(drafts, pairs, strict=True)]
        vocabulary, firsts = batch.examples.corpus.vocabulary, slice(None, None, settings.drafts)
        ids = pad([vocabulary.ids(skeleton.split()) for skeleton in skeletons], batch.device)
        state = cast(Generator, self.generator).start(batch.query[firsts], ids, earlier=batch.earlier[firsts])
        found = search(self.generator, state, len(ids), settings.beam, batch.max_length, settings.beam_repeats)
        responses = map(vocabulary.decode, found.responses[:, 0].tolist())
        return [{"skeleton": skeleton, "response": text} for skeleton, text in zip(skeletons, responses, strict=True)]

    @torch.no_grad()
    def log_likelihood(self, dialogues: Dialogues, responses: Sequence[str]) -> list[float]:
        """From the first retrieved pair. It is for the LSTM."""
        (batch := self._batch).ask(dialogues, self.decoder.pairs(dialogues)[:, 0])
        play_masker(batch, self.masker, None)
        ids = encode(batch.examples.corpus.vocabulary, responses, batch.max_length, batch.device)
        return self.generator.likelihood(start_generator(batch, self.generator), ids).tolist()


def save_trained(run: RunFolder, masker: Masker, generator: AnyGenerator, **kept: Any) -> None:
    """The keywords are the report's entries on how these agents were chosen."""

    def save(folder: Path) -> None:
        write_json(folder / KEPT, kept)
        for name, network in (("masker", masker), ("generator", generator)):
            (folder / name).mkdir()
            network.save(folder / name)

    run.store("trained", save)


def load_trained(folder: Path, device: torch.device | str = "cpu") -> Agents:
    return Masker.load(folder / "masker").to(device), load_generator(folder / "generator").to(device)


def starting_agents(resources: Resources) -> Agents:
    """As a run's training finds them: pretrained, or as the run that it continues left them."""
    if resources.settings.continue_from:
        masker, generator = load_trained(resources.folder.part(START), resources.device)
        is_printed = resources.settings.recipe == "paper" and isinstance(generator, Generator)
        return masker, cast(Generator, generator).as_printed() if is_printed else generator
    return resources.masker, resources.generator
