"""Files of responses: scoring them in batches, and how far the scores agree with people."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from dialogym.corpus import readers
from dialogym.corpus.dialogues import turns_of
from dialogym.corpus.formats import rows as formats
from dialogym.corpus.formats.fields import CHATS, CHOSEN, PROMPTS, first_of
from dialogym.corpus.formats.messages import listed, spelled_reply
from dialogym.errors import DialogymError
from dialogym.metrics.significance import bootstrap_interval, spearman
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import SINGULAR, MissingField, columns_of
from dialogym.rewards.mix import Mix

_BATCH = 128
_PROMPTS = ("query", "context", "prompt", *PROMPTS[2:], *CHATS)
_WRITTEN = {"random": "random_negative_responses", "adversarial": "adversarial_negative_responses"}
_OPTIONAL = ("references", "random_responses", "skeletons", "retrieved_queries", "retrieved_responses")


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the line, for messages."""
    turns: list[str]
    """The dialogue so far, which ends with the query."""
    values: Mapping[str, Any]
    """Under keys in lower case."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What is neither a turn nor the response, under the file's own keys."""

    @classmethod
    def parse(cls, place: str, value: Any) -> "Row":
        if not isinstance(value, dict):
            raise DialogymError(f'{place}: expected an object with "query" or "context", and "response".')
        row = formats.Row(place, {name: cell for name, cell in value.items() if cell is not None})
        values = {name: cell for name, cell in row.values.items() if cell != "" or name == "response"}
        if isinstance(listed(values.get("context")), str):
            raise DialogymError(f'{place}: "context" must be a list of texts. Call one text "query".')
        turns = turns_of(row.chat()) if row.field in _PROMPTS else []
        if not turns or (row.field == "context" and not any(turns)):
            raise DialogymError(f'{place}: there is neither a "query" nor a "context" with a turn in it.')
        if spelled_reply(values.get("response")) or ("response" not in values and _has_reply(row)):
            values["response"] = row.thread()[-1].text
        unset = {name: cell for name, cell in value.items() if cell is None and name.lower() not in _PROMPTS}
        return cls(place, turns, values, row.columns("response", "context") | unset)

    def text(self, key: str) -> str:
        if not isinstance(self.values.get(key), str):
            raise DialogymError(f'{self.place}: "{key}" {"must be text" if key in self.values else "is missing"}.')
        return self.values[key]

    def texts(self, key: str) -> list[str]:
        found = listed(self.values.get(key))
        if not isinstance(found, list) or not all(isinstance(text, str) for text in found):
            raise DialogymError(f'{self.place}: "{key}" must be a list of texts.')
        return found

    def fields(self) -> dict[str, str]:
        """Its texts, under their names in `Episodes`."""
        present = [name for name in _OPTIONAL if SINGULAR[name] in self.values]
        return {name: self.text(SINGULAR[name]) for name in ("responses", *present)}

    def replacing(self, **values: Any) -> "Row":
        return replace(self, values={**self.values, **values})

    @property
    def dialogue_key(self) -> int:
        return int(hashlib.sha256("\n".join(self.turns).encode()).hexdigest(), 16)


def _has_reply(row: formats.Row) -> bool:
    """An `answer` or the like is not taken for the reply to score: beside a prompt, it may be the key."""
    return bool(row.ending or first_of((*CHOSEN, "completion", "output", "reply"), row.values))


def read_responses(path: str, part: str = "all") -> list[Row]:
    """`-` is standard input. `part` may be `design`, a fixed third of the dialogues, or `report`, the others."""
    source = "standard input" if path == "-" else path
    rows = [Row.parse(place, value) for place, value in readers.read_rows(path, (*_PROMPTS, "response"))]
    rows = [row for row in rows if part == "all" or (row.dialogue_key % 3 == 0) == (part == "design")]
    if not rows:
        raise DialogymError(f"{source} is empty: it has no line to score{'' if part == 'all' else ' in that part'}.")
    return rows


def score_rows(
    rows: Sequence[Row], mix: Mix, progress: Progress = SILENT, stage: str = "Score"
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The reward of each row's `response`, and each term of it. NaN stands for a reward's None."""
    # This also finds a bad line before anything slow.
    mix.note_unknown_words([f"{row.fields()['responses']} {row.turns[-1]}" for row in rows], "these texts", progress)
    mix.columns = list(dict.fromkeys(name for row in rows for name in row.extras))
    scores = []
    progress.start(stage, len(rows))
    for batch in _batches(rows):
        fields = columns_of([row.fields() for row in batch])
        queries, contexts = [row.turns[-1] for row in batch], [row.turns[:-1] for row in batch]
        extras = columns_of([row.extras for row in batch])
        try:
            scores.append(mix.score(mix.episodes(queries=queries, contexts=contexts, extras=extras, **fields)))
        except MissingField as error:
            key = error.field if isinstance(error, KeyError) else SINGULAR[error.field]
            hint = ", or use a reward that needs none, such as match" if key == "reference" else ""
            raise DialogymError(f'{batch[0].place}: {error} Add "{key}" to the line{hint}.') from error
        progress.advance(len(batch))
    terms = {name: np.concatenate([batch.terms[name] for batch in scores]) for name in scores[0].terms}
    totals = np.concatenate([batch.total for batch in scores])
    if unscored := np.isnan(totals).sum():
        progress.note(f"The reward gave None for {unscored:,} of the {len(rows):,} responses, which have no score.")
    return totals, terms


def _batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Of neighbours that have the same fields, so that no line changes what a reward sees of another."""
    for _, alike in groupby(rows, lambda row: row.fields().keys()):
        while batch := list(islice(alike, _BATCH)):
            yield batch


def correlate(rows: Sequence[Row], mix: Mix, progress: Progress = SILENT) -> dict[str, Any]:
    """Spearman's correlation with each row's `score`, within each `corpus`, and the mean of those.

    The intervals resample whole dialogues, since several responses share one.
    """
    ratings = np.array([formats.number_in(row.values.get("score"), row.place, '"score"') for row in rows])
    corpora = np.array([str(row.values.get("corpus", "all")) for row in rows])
    dialogues = np.array([str(row.dialogue_key) for row in rows])
    rewards = score_rows(rows, mix, progress, "Score the rated responses")[0]
    if not (scored := ~np.isnan(rewards)).any():
        raise DialogymError("The reward gave None for every rated response, so there is nothing to correlate.")
    ratings, corpora, dialogues, rewards = (column[scored] for column in (ratings, corpora, dialogues, rewards))

    def figures(names: Sequence[str]) -> dict[str, Any]:
        among = np.flatnonzero(np.isin(corpora, names))

        def mean_correlation(drawn: np.ndarray) -> float:
            parts = (among[drawn][corpora[among[drawn]] == name] for name in names)
            return float(np.mean([spearman(ratings[part], rewards[part]) for part in parts]))

        interval = bootstrap_interval(mean_correlation, dialogues[among])
        return {"spearman": mean_correlation(np.arange(len(among))), "interval": interval, "rows": len(among)}

    names = list(dict.fromkeys(corpora.tolist()))
    return figures(names) | {"corpora": {name: figures([name]) for name in names}}


def rank_written(rows: Sequence[Row], mix: Mix, progress: Progress = SILENT) -> dict[str, Any]:
    """How often a good response beats a random one, an adversarial one and the echo, as in DailyDialog++.

    Within a dialogue, every good response meets every rival. A tie is no win, and an unscored response meets none.
    """
    groups = [
        {"good": row.texts("positive_responses"), "echo": row.turns[-1:]}
        | {kind: row.texts(key) for kind, key in _WRITTEN.items()}
        for row in rows
    ]
    every = [
        row.replacing(response=text)
        for row, group in zip(rows, groups, strict=True)
        for texts in group.values()
        for text in texts
    ]
    rewards = iter(score_rows(every, mix, progress, "Score the written responses")[0])
    scored = [{kind: np.array([next(rewards) for _ in texts]) for kind, texts in group.items()} for group in groups]
    scored = [{kind: values[~np.isnan(values)] for kind, values in group.items()} for group in scored]

    def figures(kind: str) -> dict[str, Any]:
        contests = [group["good"][:, None] > group[kind] for group in scored]
        wins, counts = np.array([[contest.sum(), contest.size] for contest in contests]).T

        def share(drawn: np.ndarray) -> float:
            return float(wins[drawn].sum() / max(counts[drawn].sum(), 1))

        return {"wins": share(np.arange(len(rows))), "interval": bootstrap_interval(share, np.arange(len(rows)))}

    return {"dialogues": len(rows), "rivals": {kind: figures(kind) for kind in (*_WRITTEN, "echo")}}
