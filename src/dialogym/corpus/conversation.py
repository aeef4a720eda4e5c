"""The one notion of a message that every format is read into, and the conversations and pairs that follow."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

CONTEXT_TURNS = 8
_LONG_LOG, _STRETCH = 100, 20
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
DELETED = frozenset(("[deleted]", "[removed]"))
"""What a forum shows in place of a message that is gone."""
_GONE = "turns that were deleted or removed"
_MERGED = "messages that continue their speaker's turn"
_ASIDES = "system messages, tool calls and tool output"
_BAD = "replies marked as bad or rejected"
_SELF = "replies to the speaker's own message"


class Conversation(NamedTuple):
    turns: list[str]
    split: str | None = None
    """The split that the corpus gives it, if any."""
    retrieved: tuple[tuple[str, str], ...] = ()
    """For a pair from a file of quadruples: each query and response that was retrieved for it."""
    queries: tuple[int, ...] | None = None
    """The positions of the queries, where the format tells them from the responses."""
    is_log: bool = False
    """Whether it is a whole file that marks no conversations, such as a channel's history."""

    def stretches(self) -> list["Conversation"]:
        """Itself, or a long log in pieces with the same pairs, so that some of it can be held out."""
        if not self.is_log or len(self.turns) <= _LONG_LOG:
            return [self]
        queries, pieces = set(self.queries or ()), []
        for start in range(0, len(self.turns) - 1, _STRETCH):
            own = None if self.queries is None else tuple(i for i in range(_STRETCH) if start + i in queries)
            pieces.append(Conversation(self.turns[start : start + _STRETCH + 1], self.split, queries=own))
        return pieces

    def without_deleted(self, left_out: Counter[str]) -> "Conversation":
        if DELETED.isdisjoint(self.turns):
            return self
        left_out[_GONE] += sum(turn in DELETED for turn in self.turns)
        return self._replace(turns=["" if turn in DELETED else turn for turn in self.turns])

    def openings(self, pairing: str) -> range | tuple[int, ...]:
        """The position of each turn that could be a query."""
        if self.queries is not None:
            return self.queries
        return range(0, len(self.turns) - 1, 2 if pairing == "alternate" else 1)

    def pair_starts(self, pairing: str) -> list[int]:
        """The position of each pair's query. Neither turn of a pair is empty."""
        return [i for i in self.openings(pairing) if self.turns[i] and self.turns[i + 1]]


def split_named(name: str) -> str | None:
    """By a word of the name, as in `test_sft` or `testset`."""
    words = (word.removesuffix("set") for word in re.findall("[a-z]+", name.lower()))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def split_of(file: Path) -> str | None:
    """The split that a word of the file's name gives it, or else the whole name of its folder."""
    if file.suffix == ".arrow" and (file.parent.parent / "dataset_dict.json").exists():
        return split_named(file.parent.name)
    return split_named(file.name) or SPLIT_NAMES.get(file.parent.name.lower())


@dataclass(slots=True, eq=False)
class Utterance:
    """One message. A thread is a list of them, whose parents form a chain or a tree."""

    text: str
    speaker: str = ""
    """Equal for the messages of one speaker, and empty where the file does not say."""
    role: str | None = None
    """`user`, `assistant`, `system`, or `aside` for a tool. None for a person who has only a name."""
    parent: "Utterance | None" = field(default=None, repr=False)
    """The message that it answers."""
    is_good: bool = True
    """False for a reply that the file rejects or marks as bad."""
    is_context: bool = False
    """True where the file gives it only as the history of a later reply."""
    tools: dict[str, Any] | None = None
    """Its `tool_calls` or its `tool_call_id`, which a chat template needs."""


@dataclass(slots=True, eq=False)
class _Turn:
    """What a speaker says before another answers."""

    messages: list[Utterance]
    parent: "_Turn | None"
    is_answered: bool = False

    @property
    def last(self) -> Utterance:
        return self.messages[-1]

    @property
    def text(self) -> str:
        return " ".join(message.text for message in self.messages if message.text)


def conversations_of(thread: Sequence[Utterance], left_out: Counter[str], merged: Counter[str]) -> list[Conversation]:
    """One for each message that answers no other. The counters get what makes no pair or no turn, by its reason."""
    _find_assistant_called_system(thread)
    replies: dict[Utterance | None, list[Utterance]] = defaultdict(list)
    for message in thread:
        replies[message.parent].append(message)
        if message.text in DELETED:  # before it can become part of a longer turn
            left_out[_GONE] += 1
            message.text = ""
    return [_conversation(list(_turns(root, replies, left_out, merged)), left_out) for root in replies[None]]


def _find_assistant_called_system(thread: Sequence[Utterance]) -> None:
    """Task dialogues, such as MultiWOZ, have a user and a "system" that answers."""
    roles = [message.role for message in thread]
    if "assistant" not in roles and any(m.role == "system" and m.parent and m.parent.role == "user" for m in thread):
        for message in thread[roles.index("user") :]:
            message.role = "assistant" if message.role == "system" else message.role


def _turns(
    root: Utterance, replies: Mapping[Utterance | None, list[Utterance]], left_out: Counter[str], merged: Counter[str]
) -> Iterator[_Turn]:
    """Depth first. A turn may grow after it is given."""
    waiting: list[tuple[Utterance, _Turn | None, bool]] = [(root, None, True)]
    while waiting:
        message, turn, is_only_reply = waiting.pop()
        answers = replies.get(message, [])
        if _is_aside(message, answers):
            left_out[_ASIDES] += 1
        elif turn and is_only_reply and _continues(message, turn.last):
            merged[_MERGED] += 1
            turn.messages.append(message)
        else:
            if turn:
                turn.is_answered = True
            turn, is_only_reply = _Turn([message], turn), True
            yield turn
        is_only_reply &= len(answers) == 1 or sum(answer.is_good for answer in answers) == 1
        waiting += [(answer, turn, is_only_reply) for answer in reversed(answers)]


def _is_aside(message: Utterance, answers: Sequence[Utterance]) -> bool:
    """What an assistant says on its way to a tool, such as "Let me check.", is not its answer."""
    if message.role == "assistant":
        return any(answer.role == "aside" or (message.tools and answer.role != "user") for answer in answers)
    return message.role in ("aside", "system")


def _continues(message: Utterance, before: Utterance) -> bool:
    is_next = message.parent is before or message.role == "assistant"
    return is_next and _has_same_speaker(message, before) and message.is_good == before.is_good


def _has_same_speaker(message: Utterance, other: Utterance) -> bool:
    return bool(message.speaker) and message.speaker == other.speaker


def _conversation(turns: Sequence[_Turn], left_out: Counter[str]) -> Conversation:
    """A tree is laid out branch by branch, each after an empty turn and the turns that lead to it."""
    roles = {turn.last.role for turn in turns}
    people = {turn.last.speaker for turn in turns if not turn.last.role}
    # Among several people, one who is called Agent or Bing is one more person.
    is_chat = roles == {"user"} or ("assistant" in roles and ("user" in roles or len(people) < 2))
    texts: list[str] = []
    queries: list[int] = []
    before = None
    for turn in turns:
        is_response = _is_response(turn, is_chat, left_out)
        if turn.last.is_good or turn.is_answered:
            texts += [] if turn.parent is before else ["", *_history(turn)]
            queries += [len(texts) - 1] if is_response else []
            texts.append(turn.text)
            before = turn
    is_plain = not is_chat and len(queries) == len(texts) - 1  # so that --pairing applies
    return Conversation(texts, queries=None if is_plain else tuple(queries))


def _is_response(turn: _Turn, is_chat: bool, left_out: Counter[str]) -> bool:
    reply = turn.last
    if not turn.parent or reply.is_context or (is_chat and reply.role != "assistant"):
        return False
    query = turn.parent.last
    if not reply.is_good:
        left_out[_BAD] += 1
    elif _has_same_speaker(reply, query) or (is_chat and query.role == "assistant"):
        left_out[_SELF] += 1
    else:
        return True
    return False


def _history(turn: _Turn) -> list[str]:
    """Its query, after that query's context."""
    texts: list[str] = []
    while turn.parent and len(texts) <= CONTEXT_TURNS:
        turn = turn.parent
        texts.append(turn.text)
    return texts[::-1]
