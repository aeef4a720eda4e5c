"""The one notion of a message that every format is read into, and the conversations and pairs that follow."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

CONTEXT_TURNS = 8
_LONG_LOG, _STRETCH = 100, 20
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
DELETED = frozenset(("[deleted]", "[removed]", "[ Removed by Reddit ]"))
"""What a forum shows in place of a message that is gone."""
_GONE = "turns that were deleted or removed"
BAD = "replies marked as bad or rejected"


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

    def earlier(self) -> Iterator["Utterance"]:
        """The messages that lead to it, the newest first."""
        message = self
        while message.parent:
            yield (message := message.parent)


def conversations_of(thread: Sequence[Utterance], left_out: Counter[str], merged: Counter[str]) -> list[Conversation]:
    """One for each message that answers no other. The counters get what makes no pair or no turn, by its reason."""
    roles = [message.role for message in thread]
    if "assistant" not in roles and any(m.role == "system" and m.parent and m.parent.role == "user" for m in thread):
        for message in thread[roles.index("user") :]:  # task dialogues, such as MultiWOZ, have a "system" that answers
            message.role = "assistant" if message.role == "system" else message.role
    replies: dict[Utterance | None, list[Utterance]] = defaultdict(list)
    for message in thread:
        replies[message.parent].append(message)
        if message.text in DELETED:  # before it can become part of a longer turn
            left_out[_GONE] += 1
            message.text = ""
    return [_conversation(_turns(root, replies, left_out, merged), left_out) for root in replies[None]]


def _turns(
    root: Utterance, replies: Mapping[Utterance | None, list[Utterance]], left_out: Counter[str], merged: Counter[str]
) -> list[Utterance]:
    """What each speaker says before another answers, as one message whose parent is a turn too. Depth first."""
    parts: dict[Utterance, list[Utterance]] = {}
    waiting: list[tuple[Utterance, Utterance | None, bool]] = [(root, None, True)]
    while waiting:
        message, turn, is_only_reply = waiting.pop()
        answers = replies.get(message, [])
        # What an assistant says on its way to a tool, such as "Let me check.", is not its answer.
        is_call = any(answer.role == "aside" or (message.tools and answer.role != "user") for answer in answers)
        if message.role in ("aside", "system") or (message.role == "assistant" and is_call):
            left_out["system messages, tool calls and tool output"] += 1
        elif turn and is_only_reply and _continues(message, parts[turn][-1]):
            merged["messages that continue their speaker's turn"] += 1
            parts[turn].append(message)
        else:
            message.parent, turn, is_only_reply, parts[message] = turn, message, True, [message]
        is_only_reply &= len(answers) == 1 or sum(answer.is_good for answer in answers) == 1
        waiting += [(answer, turn, is_only_reply) for answer in reversed(answers)]
    for turn, messages in parts.items():
        turn.text = " ".join(message.text for message in messages if message.text)
        turn.role, turn.is_context = messages[-1].role, messages[-1].is_context
    return list(parts)


def _continues(message: Utterance, before: Utterance) -> bool:
    is_next = message.parent is before or message.role == "assistant"
    return is_next and "" != message.speaker == before.speaker and message.is_good == before.is_good


def _conversation(turns: Sequence[Utterance], left_out: Counter[str]) -> Conversation:
    """A tree is laid out branch by branch, each after an empty turn and the turns that lead to it."""
    roles, answered = {turn.role for turn in turns}, {turn.parent for turn in turns}
    people = {turn.speaker for turn in turns if not turn.role}
    # Among several people, one who is called Agent or Bing is one more person.
    is_chat = roles == {"user"} or ("assistant" in roles and ("user" in roles or len(people) < 2))
    texts, queries, before = list[str](), list[int](), None
    for turn in turns:
        is_response = _is_response(turn, is_chat, left_out)
        if turn.is_good or turn in answered:
            texts += (
                []
                if turn.parent is before
                else ["", *[t.text for t in islice(turn.earlier(), CONTEXT_TURNS + 1)][::-1]]
            )
            queries += [len(texts) - 1] if is_response else []
            texts.append(turn.text)
            before = turn
    is_plain = not is_chat and len(queries) == len(texts) - 1  # so that --pairing applies
    return Conversation(texts, queries=None if is_plain else tuple(queries))


def _is_response(turn: Utterance, is_chat: bool, left_out: Counter[str]) -> bool:
    if not (query := turn.parent) or turn.is_context or (is_chat and turn.role != "assistant"):
        return False
    is_own = "" != turn.speaker == query.speaker or (is_chat and query.role == "assistant")
    if is_own or not turn.is_good:
        left_out["replies to the speaker's own message" if turn.is_good else BAD] += 1
    return turn.is_good and not is_own
