"""A comparison's judges. Each scores a reply to a query only once, whichever systems and seeds gave it."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.special import expit

from dialogym.agents.preparation import ensure, train_judge
from dialogym.critics.base import Critic
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import SenseCritic
from dialogym.files import digest, read_json
from dialogym.jobs.compare.recording import Queries
from dialogym.runs.records import file_stem
from dialogym.runs.resources import critic_folder, critic_part, open_critic
from dialogym.systems.settings import OWN
from dialogym.systems.workshop import Workshop

_RIVALS = 4
_CHUNK = 100


def critic_digest(name: str | Path) -> str:
    return digest(*sorted(critic_folder(str(name)).rglob("*.safetensors")))


class Judge:
    def __init__(self, name: str, workshop: Workshop, queries: Queries) -> None:
        """`name` is `strong`, a folder, or empty for the critic that the comparison trains to be its judge."""
        self.name, self.digest, self._shop = name, name and critic_digest(name), workshop
        references, judged = [row["reference"] for row in queries], workshop.settings.judged_queries or None
        self._asked = [row["query"] for row in queries][:judged]
        steps = 1 + np.arange(_RIVALS) % (len(queries) - 1)
        self._rivals = [[*np.roll(np.array(references, dtype=object), -step)] for step in steps]

    def learn(self, responses: Iterable[Sequence[str]]) -> None:
        """Score those of the systems' responses, and of the random human ones, that have no score yet."""
        wanted = {pair for texts in (*responses, *self._rivals) for pair in zip(self._asked, texts, strict=False)}
        chunks: list[list[tuple[str, str]]] = []
        for _, pairs in groupby(sorted(wanted - self._scores.keys()), lambda pair: pair[0]):
            if not chunks or len(chunks[-1]) >= _CHUNK:  # a query's replies stay together, and share its reading
                chunks.append([])
            chunks[-1] += pairs
        if not chunks:
            return
        critic, progress = self._critic, self._shop.progress
        progress.start(f"Judge new replies{f' by {Path(self.name).name}' if self.name else ''}", sum(map(len, chunks)))
        self._file.parent.mkdir(exist_ok=True)
        for chunk in chunks:
            # The query alone, since that is all that the systems read.
            scores = critic.score([[query] for query, _ in chunk], [[text] for _, text in chunk])[:, 0].tolist()
            self._scores.update(zip(chunk, scores, strict=True))
            with self._file.open("a", encoding="utf-8") as stream:  # the break comes first, after a line cut short
                stream.writelines("\n" + json.dumps([*pair, self._scores[pair]]) for pair in chunk)
            progress.advance(len(chunk))

    def chances(self, responses: Sequence[str]) -> list[float]:
        """For each judged query, the probability that the response, and not another query's human one, is real."""
        self.learn([responses])
        own, *rivals = (
            [self._scores[pair] for pair in zip(self._asked, texts, strict=False)]
            for texts in (responses, *self._rivals)
        )
        return expit(np.subtract(own, rivals)).mean(0).tolist()

    def kinship(self) -> str:
        """How it is related to the critic that `cas` trained against, as the end of a sentence; or nothing."""
        settings, folder = self._shop.settings, self._shop.resources.folder
        theirs = critic_folder(settings.critic) if settings.critic else folder.path / critic_part(settings.recipe)
        if not (folder.has("trained") and (theirs / "model.json").is_file()):
            return ""
        ours, trained = (read_json(path / "model.json") for path in (self._folder, theirs))
        kinds = {each["format"].removeprefix("dialogym-") for each in (ours, trained)}
        if len(kinds) == 1 or kinds == {LstmCritic.kind, SenseCritic.kind}:  # the second adds terms to the first
            return "is the same kind of network as the critic that cas trained against"
        # A critic's sizes name the pretrained models that it borrows, as in owner/model.
        borrowed = [{str(size) for size in each["sizes"].values() if "/" in str(size)} for each in (ours, trained)]
        shared = " and ".join(sorted(borrowed[0] & borrowed[1]))
        return f"is built on {shared}, as is the critic that cas trained against" if shared else ""

    @cached_property
    def _folder(self) -> Path:
        if self.name:
            return critic_folder(self.name)
        shop = self._shop
        _ = shop.vectors  # they start the judge's embeddings
        return ensure(shop.resources.folder, "pretrained/judge", lambda: train_judge(shop.resources, shop.progress))

    @cached_property
    def _critic(self) -> Critic:
        return open_critic(str(self._folder)).to(self._shop.device)

    @cached_property
    def _file(self) -> Path:
        stem = file_stem(self.digest or f"{OWN}-{critic_digest(self._folder)}")
        return self._shop.resources.folder.path / f"scores/{stem}.jsonl"

    @cached_property
    def _scores(self) -> dict[tuple[str, str], float]:
        scores = {}
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            with suppress(ValueError, TypeError):  # a damaged line's reply is scored again
                query, response, score = json.loads(line)
                scores[query, response] = float(score)
        return scores
