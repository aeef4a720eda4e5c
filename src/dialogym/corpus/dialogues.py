"""A dialogue as a policy sees it, which is a list of messages with roles, and a reply apart from its reasoning."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from dialogym.corpus.messages import content_of, row_of, speaker_of
from dialogym.errors import DialogymError

TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
"""What opens a thought, and what closes it."""

# Only the channel `final` of gpt-oss is public. Without special tokens, its turn reads "analysis…assistantfinal…".
_HEADER = r"(?:[^<]{0,80}<\|constrain\|>)?[^<]{0,80}<\|message\|>"
_OPENS = "|".join([*map(re.escape, TAGS), r"<\|channel\|>(?!final)", r"\A(?-i:analysis(?=[A-Z]))"])
_CLOSES = "|".join([*map(re.escape, TAGS.values()), rf"<\|channel\|>final(?:{_HEADER})?", "assistantfinal"])
_FRAMES = r"<\|start\|>(?:assistant)?|<\|(?:end|return|call|message|eom)\|>"
_FIRST = re.escape(
    "".join({mark[0] for mark in (*TAGS, *TAGS.values(), "analysis")})
)  # which spares most of the search
_MARKS = re.compile(f"(?=[{_FIRST}])(?:({_OPENS})|({_CLOSES}))", re.IGNORECASE)


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the reply. A template may have written the opening tag, and a cap may cut the closing one."""
    first, *rest = _MARKS.split(text)
    if not rest:
        return "", text
    thought, reply, is_open = list[str](), [first], False
    for opening, piece in zip(rest[::3], rest[2::3], strict=True):
        if not (opening or is_open):  # a closing tag alone: all before it was thought
            thought, reply = [*thought, *reply], []
        is_open = bool(opening)
        (thought if is_open else reply).append(piece)
    return re.sub(_FRAMES, "", "\n".join(thought)).strip(), re.sub(_FRAMES, "", "".join(reply)).strip()


def closing_tag(text: str) -> str:
    """What would close the thought that `text` leaves open, if it leaves one open."""
    opening = [("", ""), *_MARKS.findall(text)][-1][0]
    closing = TAGS.get(opening, "")
    return f"<|end|><|start|>assistant{closing}" if closing.startswith("<|channel|>") else closing


Message = dict[str, Any]
"""`role` is `system`, `user`, `assistant` or `tool`, and `content` is the text."""

CONVERSATION = "conversation_id"
"""The column that says which conversation a prompt is from."""
_OTHER_SIDE = {"user": "assistant", "assistant": "user"}
_TOOL_KEYS = ("tool_calls", "tool_call_id")  # a chat template needs them


class Dialogue(list[Message]):
    """The messages so far. `extras` has the other columns of the prompt that it began with."""

    def __init__(self, messages: Iterable[Message] = (), extras: Mapping[str, Any] | None = None) -> None:
        super().__init__(messages)
        self.extras: dict[str, Any] = dict(extras or {})


def as_dialogue(value: Any, place: str = "A dialogue") -> Dialogue:
    """Of a text, which is one turn of the user; of messages; or of texts that alternate and end with the user's.

    Roles such as `human` and `gpt` get their usual names, and content in parts becomes text. An error names `place`.
    """
    if isinstance(value, Dialogue):
        return value
    turns = [value] if isinstance(value, str | Mapping) else value
    if not isinstance(turns, list | tuple) or not turns:
        raise DialogymError(f"{place}: expected a text or a list of messages, and found {value!r:.60}.")
    if all(isinstance(turn, str) for turn in turns):
        roles = ("user", "assistant") if len(turns) % 2 else ("assistant", "user")
        return Dialogue({"role": roles[number % 2], "content": text} for number, text in enumerate(turns))
    return Dialogue(_message(turn, place) for turn in turns)


def _message(turn: Any, place: str) -> Message:
    row = row_of(turn) if isinstance(turn, Mapping) else {}
    _, role = speaker_of(row)
    if role is None:
        raise DialogymError(
            f'{place}: expected a message whose "role" is system, user, assistant or tool, and found {turn!r:.60}.'
        )
    message = {"role": "tool" if role == "aside" else role, "content": content_of(row, place)}
    return message | {key: row[key] for key in _TOOL_KEYS if row.get(key)}


def turns_of(dialogue: Iterable[Message]) -> list[str]:
    """What the user and the assistant said, without system and tool messages."""
    return [message["content"] for message in dialogue if _is_turn(message)]


def swapped(dialogue: Iterable[Message]) -> Dialogue:
    """As the partner sees it: the user is the assistant, and the other side's system and tool messages are gone."""
    messages = ({"role": _OTHER_SIDE[m["role"]], "content": m["content"]} for m in dialogue if _is_turn(m))
    return Dialogue(messages, getattr(dialogue, "extras", None))


def _is_turn(message: Message) -> bool:
    return message["role"] in _OTHER_SIDE and bool(message["content"] or not message.get("tool_calls"))
