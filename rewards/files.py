"""Files of responses, a line for each, and scoring them in batches."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import turns_of
from dialogym.corpus.messages import CHOSEN, first_of, listed, spelled_reply
from dialogym.corpus.records import read_rows
from dialogym.corpus.rows import PROMPT_COLUMNS, Row
from dialogym.errors import DialogymError
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import SINGULAR, MissingField, columns_of
from dialogym.rewards.mix import Mix

_BATCH = 128
_OPTIONAL = ("references", "random_responses", "skeletons", "retrieved_queries", "retrieved_responses")


@dataclass(frozen=True)
class Line:
    place: str
    """The file and the line, for messages."""
    turns: list[str]
    """The dialogue so far, which ends with the query."""
    values: Mapping[str, Any]
    """Under keys in lower case."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What is neither a turn nor the response, under the file's own keys."""

    @classmethod
    def parse(cls, place: str, value: Any) -> "Line":
        if not isinstance(value, dict):
            raise DialogymError(f'{place}: expected an object with "query" or "context", and "response".')
        row = Row(place, {name: cell for name, cell in value.items() if cell is not None})
        values = {name: cell for name, cell in row.values.items() if cell != "" or name == "response"}
        turns = turns_of(row.chat()) if row.has_prompt else []
        if not turns or (row.field == "context" and not any(turns)):
            raise DialogymError(f'{place}: there is neither a "query" nor a "context" with a turn in it.')
        if spelled_reply(values.get("response")) or ("response" not in values and _has_reply(row)):
            values["response"] = row.thread()[-1].text
        unset = {name: cell for name, cell in value.items() if cell is None and name.lower() not in PROMPT_COLUMNS}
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

    def replacing(self, **values: Any) -> "Line":
        return replace(self, values={**self.values, **values})

    @property
    def dialogue_key(self) -> int:
        return int(hashlib.sha256("\n".join(self.turns).encode()).hexdigest(), 16)


def _has_reply(row: Row) -> bool:
    """An `answer` or the like is not taken for the reply to score: beside a prompt, it may be the key."""
    return bool(row.ending or first_of((*CHOSEN, "completion", "output", "reply"), row.values))


def read_responses(path: str, part: str = "all") -> list[Line]:
    """`-` is standard input. `part` may be `design`, a fixed third of the dialogues, or `report`, the others."""
    source = "standard input" if path == "-" else path
    lines = [Line.parse(place, value) for place, value in read_rows(path, (*PROMPT_COLUMNS, "response"))]
    lines = [line for line in lines if part == "all" or (line.dialogue_key % 3 == 0) == (part == "design")]
    if not lines:
        raise DialogymError(f"{source} is empty: it has no line to score{'' if part == 'all' else ' in that part'}.")
    return lines


def score_lines(lines: Sequence[Line], mix: Mix, progress: Progress = SILENT, stage: str = "Score") -> np.ndarray:
    """The reward of each line's `response`. NaN stands for a reward's None."""
    # This also finds a bad line before anything slow.
    texts = [f"{line.fields()['responses']} {line.turns[-1]}" for line in lines]
    mix.note_unknown_words(texts, "these texts", progress)
    mix.columns = list(dict.fromkeys(name for line in lines for name in line.extras))
    scores = []
    progress.start(stage, len(lines))
    for batch in _batches(lines):
        fields = columns_of([line.fields() for line in batch])
        queries, contexts = [line.turns[-1] for line in batch], [line.turns[:-1] for line in batch]
        extras = columns_of([line.extras for line in batch])
        try:
            scores.append(mix(mix.episodes(queries=queries, contexts=contexts, extras=extras, **fields)))
        except MissingField as error:
            key = error.field if isinstance(error, KeyError) else SINGULAR[error.field]
            hint = ", or use a reward that needs none, such as match" if key == "reference" else ""
            raise DialogymError(f'{batch[0].place}: {error} Add "{key}" to the line{hint}.') from error
        progress.advance(len(batch))
    totals = np.concatenate(scores)
    if unscored := np.isnan(totals).sum():
        progress.note(f"The reward gave None for {unscored:,} of the {len(lines):,} responses, which have no score.")
    return totals


def _batches(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Of neighbours that have the same fields, so that no line changes what a reward sees of another."""
    for _, alike in groupby(lines, lambda line: line.fields().keys()):
        while batch := list(islice(alike, _BATCH)):
            yield batch
