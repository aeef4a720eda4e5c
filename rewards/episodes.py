"""What a reward is given, and what it must give back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought, turns_of
from dialogym.corpus.text import Vocabulary
from dialogym.errors import DialogymError
from dialogym.models.devices import pick_device
from dialogym.models.tokens import MOST_TOKENS, lengths, pad

SINGULAR = {
    "queries": "query",
    "contexts": "context",
    "responses": "response",
    "references": "reference",
    "random_responses": "random_response",
    "skeletons": "skeleton",
    "retrieved_queries": "retrieved_query",
    "retrieved_responses": "retrieved_response",
}
_DESCRIBED = ("queries", "retrieved_queries", "retrieved_responses", "skeletons", "responses", "references")


class Tokens(NamedTuple):
    ids: Tensor
    """int64 [episodes, width], padded with 0. There is no end token."""
    lengths: Tensor
    tokenizer: Vocabulary


class MissingField(DialogymError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class MissingColumn(MissingField, KeyError):
    __str__ = MissingField.__str__  # a KeyError would put the message in quotes


class _Extras(dict[str, list[Any]]):
    def __missing__(self, name: str) -> list[Any]:
        known = f"The columns are {', '.join(self)}" if self else "These episodes have no other columns"
        raise MissingColumn(name, f"it reads extras[{name!r}], and there is no such column. {known}")


class Training:
    """Where training stands, for a reward with a schedule. Outside training it stands at step 0 of 1."""

    def __init__(self) -> None:
        self.step, self.steps = 0, 1
        """The steps that are finished, and the steps in all."""
        self._logged: dict[str, list[float]] | None = None

    def log(self, name: str, value: float) -> None:
        """Add a figure to this step's row of the run's log, as `logged/NAME`. Several values give their mean."""
        if self._logged is not None and math.isfinite(value):
            self._logged.setdefault(f"logged/{name}", []).append(float(value))

    def begin(self, step: int, steps: int) -> None:
        self.step, self.steps, self._logged = step, steps, {}

    def figures(self) -> dict[str, float]:
        return {name: sum(values) / len(values) for name, values in (self._logged or {}).items()}

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self._logged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._logged = state["logged"]

    def during(self, step: int, steps: int, work: Callable[[], dict[str, float]]) -> dict[str, float]:
        """A step's figures, with those that rewards logged. Every check sees step 0, so that they compare."""
        self.begin(step, steps)
        figures = work() | self.figures()
        self.step, self.steps, self._logged = 0, 1, None
        return figures


def _field(name: str, about: str) -> Any:
    return property(lambda episodes: episodes._read(name), doc=about)


class Episodes:
    """A batch of finished episodes. Each field is a list, made only when it is asked for.

    To try a reward by hand: `Episodes(queries=["Hi!"], responses=["Hello."])`. A field may also be given
    as a function of no arguments, and so may `tokenizer`. `ids` has fields that already are ids of `tokenizer`.

    `dialogues`, each of which ends with its response, can stand for the queries, contexts, responses, references and
    extras. `response_ids` are the ids that a language model wrote, in its own tokenizer. Reasoning that a response
    has in `<think>` tags is moved to `thoughts`.
    """

    queries = _field("queries", "The turn that each response answers.")
    responses = _field("responses", "What the agent said.")
    references = _field("references", "The human responses.")
    random_responses = _field("random_responses", "Human responses to other queries. A query's samples share one.")
    skeletons = _field("skeletons", "The retrieved response's tokens, with `<blank>` for each that is not kept.")
    retrieved_queries = _field("retrieved_queries", "The training query that was found for each query.")
    retrieved_responses = _field("retrieved_responses", "The response to that one.")

    def __init__(
        self,
        *,
        tokenizer: Vocabulary | Callable[[], Vocabulary] | None = None,
        ids: Mapping[str, Tensor] | None = None,
        dialogues: Sequence[Any] | None = None,
        extras: Mapping[str, Sequence[Any]] | None = None,
        response_ids: Sequence[Sequence[int]] | Callable[[], Sequence[Sequence[int]]] | None = None,
        thoughts: Sequence[str] | None = None,
        cut: Sequence[bool] | None = None,
        **fields: Sequence[Any] | Callable[[], Sequence[Any]],
    ) -> None:
        for field in fields:
            _check_name(field)
        written = [_answered(dialogue) for dialogue in (() if dialogues is None else dialogues)]
        self._dialogues = None if dialogues is None else [*map(_without_thoughts, written)]
        self._extras = columns_of([dialogue.extras for dialogue in written]) | dict(extras or {})
        if self._dialogues is not None:
            fields = _fields_of(self._dialogues) | {"responses": [each[-1]["content"] for each in written]} | fields
        references = self._extras.get("reference", [None])
        if "references" not in fields and all(isinstance(reference, str) for reference in references):
            fields["references"] = references
        self._fields, self._ids, self._tokenizer, self._response_ids = fields, ids or {}, tokenizer, response_ids
        self._tagged: list[str] | None = None  # the reasoning in the responses' text, once that has been read
        self._size = len(self._ids["responses"]) if "responses" in self._ids else len(self._text("responses"))
        self._thoughts = [""] * len(self) if thoughts is None else list(thoughts)
        self.cut = [False] * len(self) if cut is None else list(cut)
        """Whether the cap on tokens cut each response off."""
        self.fields_read: set[str] = set()
        """The fields asked for so far, which tell whether a reward reads the query."""
        self.training = Training()
        for name, column in self._extras.items():
            if isinstance(column, str) or len(column) != self._size:
                raise DialogymError(f"extras[{name!r}] must be a list with one value for each of {len(self)} episodes.")

    def __len__(self) -> int:
        return self._size

    def has(self, field: str) -> bool:
        return field in self._fields

    @property
    def tokenizer(self) -> Vocabulary | None:
        return self._tokenizer() if callable(self._tokenizer) else self._tokenizer

    @property
    def thoughts(self) -> list[str]:
        """The reasoning before each response, which is empty where there was none."""
        self._text("responses")
        return [given or tagged for given, tagged in zip(self._thoughts, self._tagged or (), strict=True)]

    @property
    def contexts(self) -> list[list[str]]:
        """The turns before each query, oldest first; empty where there are none."""
        return self._read("contexts") if self.has("contexts") else [[] for _ in range(len(self))]

    @property
    def dialogues(self) -> list[Dialogue]:
        """Each episode's messages, with its response as the last."""
        self.fields_read |= {"dialogues", "contexts", "queries", "responses"}
        if self._dialogues is None:
            turns = zip(self.contexts, self.queries, self.responses, strict=True)
            self._dialogues = [
                Dialogue([*as_dialogue([*earlier, query]), {"role": "assistant", "content": response}])
                for earlier, query, response in turns
            ]
        return [
            Dialogue(map(dict, dialogue), {name: column[number] for name, column in self._extras.items()})
            for number, dialogue in enumerate(self._dialogues)
        ]

    @property
    def extras(self) -> dict[str, list[Any]]:
        """The prompts' other columns by name, with None where a prompt lacks one."""
        self.fields_read.add("extras")
        return _Extras({name: list(column) for name, column in self._extras.items()})

    def expect_columns(self, names: Iterable[str]) -> None:
        """Fill with None those that other prompts have, and none of this batch."""
        self._extras = {name: [None] * len(self) for name in names} | self._extras

    @property
    def response_ids(self) -> list[list[int]] | None:
        """Each response in the ids of the policy that wrote it, or else of `tokenizer`. None if there is neither."""
        if self._response_ids is not None:
            self.fields_read.add("responses")
            return [list(row) for row in (self._response_ids() if callable(self._response_ids) else self._response_ids)]
        if self.tokenizer is None:
            return None
        ids, counts, _ = self.tokens("responses")
        return [row[:count] for row, count in zip(ids.tolist(), counts.tolist(), strict=True)]

    def tokens(self, field: str, tokenizer: Vocabulary | None = None, device: torch.device | None = None) -> Tokens:
        """A field as ids, by default in the policy's vocabulary and on its device, without going through text."""
        _check_name(field)
        tokenizer = tokenizer or self.tokenizer
        if tokenizer is None or field == "contexts":
            raise DialogymError(f"These episodes' {field} have no ids. Read them as text.")
        if self.has_ids(field, tokenizer):
            self.fields_read.add(field)
            ids = self._ids[field].clone()
        else:
            encode = tokenizer.encode if field != "skeletons" else lambda text: tokenizer.ids(text.split())
            ids = pad([encode(text)[:MOST_TOKENS] for text in self._read(field)])
        ids = ids.to(device or ids.device)
        return Tokens(ids, lengths(ids), tokenizer)

    def has_ids(self, field: str, tokenizer: Vocabulary) -> bool:
        return field in self._ids and tokenizer == self.tokenizer

    def describe(self) -> list[dict[str, str]]:
        """Each episode's texts, under the fields' singular names."""
        columns = {SINGULAR[field]: self._text(field) for field in _DESCRIBED if self.has(field)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _read(self, field: str) -> list[Any]:
        self.fields_read.add(field)
        return list(self._text(field))  # a copy, so that one reward cannot change what the next one reads

    def _text(self, field: str) -> Sequence[Any]:
        if not self.has(field):
            raise MissingField(field, f"it needs a {SINGULAR[field]} for each response, and there is none")
        value = self._fields[field]
        if callable(value):
            value = self._fields[field] = value()
        if field == "responses" and self._tagged is None:
            parted = [*map(split_thought, value)]
            self._tagged = [thought for thought, _ in parted]
            value = self._fields[field] = [reply for _, reply in parted]
        return value


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, Sequence[Any]]:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _answered(given: Any) -> Dialogue:
    dialogue = as_dialogue(given)
    if not dialogue or dialogue[-1]["role"] != "assistant":
        raise DialogymError('Each of the dialogues must end with the response to score, whose "role" is "assistant".')
    return dialogue


def _without_thoughts(dialogue: Dialogue) -> Dialogue:
    """A copy, which later turns do not change."""
    copy = Dialogue(map(dict, dialogue), dialogue.extras)
    for message in copy:
        if message["role"] == "assistant":
            message["content"] = split_thought(message["content"])[1]
    return copy


def _fields_of(dialogues: Sequence[Dialogue]) -> dict[str, Any]:
    """The query is the user's last turn, whatever the assistant and its tools did after that."""
    asked = [
        turns_of(dialogue[: max((n + 1 for n, message in enumerate(dialogue) if message["role"] == "user"), default=0)])
        for dialogue in dialogues
    ]
    return {
        "contexts": [turns[:-1] for turns in asked],
        "queries": [turns[-1] if turns else "" for turns in asked],
    }


def _check_name(field: str) -> None:
    if field not in SINGULAR:
        raise DialogymError(f"Episodes have no field {field!r}. The fields are {', '.join(SINGULAR)}.")


Answer = Sequence[float | None] | np.ndarray | Tensor


class Reward(Protocol):
    """One finite number for each episode, or None for one that it cannot score. Higher is better. It may be `async`."""

    def __call__(self, episodes: Episodes, /) -> Answer | Awaitable[Answer]: ...


class ModelReward(ABC):
    """A reward with a model of its own, which a `Mix` opens on its device, or else the first call does."""

    def __init__(self, device: str | None) -> None:
        self._own_device = device
        self._opened: tuple[torch.device, Any] | None = None

    def open(self, device: str | torch.device | None = None) -> Any:
        chosen = pick_device(self._own_device or device or (self._opened[0] if self._opened else "auto"))
        if self._opened is None or self._opened[0] != chosen:
            self._opened = chosen, self.open_model(chosen)
        return self._opened[1]

    @torch.no_grad()
    def __call__(self, episodes: Episodes) -> Sequence[float | None]:
        return self.score(self.open(), episodes)

    @abstractmethod
    def open_model(self, device: torch.device) -> Any: ...

    @abstractmethod
    def score(self, model: Any, episodes: Episodes) -> Sequence[float | None]: ...

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}  # another process opens the model for itself

    def state_dict(self) -> dict[str, Any]:
        """The model is frozen, so a checkpoint needs nothing of it."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        pass
