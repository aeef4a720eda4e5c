"""The one meaning of a row, whether its file is read as a corpus, prompts, preferences or replies."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from dialogym.corpus import messages as known
from dialogym.corpus.conversation import Utterance
from dialogym.corpus.dialogues import split_thought
from dialogym.corpus.messages import CHATS, CHOSEN, EARLIER, TEXTS, TURN_LISTS, first_of, is_empty, listed, row_of
from dialogym.corpus.sources import CONVERT
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

PROMPT_COLUMNS = ("prompt", *CHATS, *known.PROMPTS[1:], "text", "message", *EARLIER, "prompts")
"""Those that hold a prompt even with no reply beside them."""
NO_COLUMN = "none"
"""As the value of `--conversation-column` or `--label-column`, it says that the file has no such column."""
_OTHER_SIDE = {"user": "assistant", "assistant": "user"}
_CONTINUATIONS = ("response", "completion")  # beside a list of turns, any other may be a key or a copy
_UNSURE = frozenset([*CHOSEN, *TURN_LISTS, "prompt", "query"])  # what these are depends on their cells


class Flags(NamedTuple):
    """The columns that the user has named."""

    query: str = ""
    response: str = ""
    turns: str = ""
    speaker: str = ""
    conversation: str = ""
    label: str = ""

    @classmethod
    def of(cls, settings: CorpusSettings) -> "Flags":
        return cls(*(getattr(settings, f"{name}_column") for name in cls._fields))

    def names(self) -> list[str]:
        names = [*self[:4], *self.conversation.split(","), self.label]
        return [name for name in names if name not in ("", NO_COLUMN)]


class Layout(NamedTuple):
    """Which columns are what."""

    query: str | None = None
    reply: str | None = None
    turns: str | None = None
    """A whole conversation."""
    message: tuple[str, ...] = ()
    """Where a corpus has one message in each row: any columns that name its conversation, and then its text."""

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that a corpus is read from. There are none if the row can make no pair."""
        pair = (self.query, self.reply) if self.query and self.reply else ()
        return self.message or ((self.turns,) if self.turns else pair)


@lru_cache(1024)
def layout_of(names: tuple[str, ...], flags: Flags) -> Layout:
    query, reply = known.pair_in(names, flags.query, flags.response)
    if flags.query or flags.response:
        return Layout() if flags.turns else Layout(query, reply)
    turns, by_message = first_of(TURN_LISTS, names, flags.turns), bool(flags.conversation or flags.speaker)
    is_pair = bool(query and reply) and turns not in TURN_LISTS[:2] and not flags.turns
    text, message = first_of(TEXTS, names, flags.turns), tuple[str, ...]()
    if text and (by_message or (turns in (None, text) and (reply == "utterance" or not is_pair))):
        message = _message_columns(names, text, flags)
    if (by_message and not message) or (flags.turns and not turns):
        return Layout()
    if is_pair or not (turns or reply in CHOSEN):
        return Layout(query, reply, None, message)
    if not message and (flags.turns or query not in (("prompt", "query") if turns in CHATS else known.PROMPTS)):
        query = None
    return Layout(query, reply if turns and reply != turns else None, turns or reply, message)


def _message_columns(names: tuple[str, ...], text: str, flags: Flags) -> tuple[str, ...]:
    speaker = first_of([*known.SPEAKERS, *known.NAMES], names, flags.speaker)
    if flags.conversation:
        ids = [] if flags.conversation == NO_COLUMN else [*map(known.field_name, flags.conversation.split(","))]
    else:  # ids may start again in each folder or split
        found = first_of(known.CONVERSATION_IDS, names)
        ids = [name for name in ("folder", *known.SPLITS, found) if name in names] if found else []
    if not {*ids} <= {*names} or (flags.speaker and not speaker):
        return ()
    return (*ids, text) if ids or speaker or flags.conversation or first_of(known.PARENT_IDS, names) else ()


class Row:
    """A record that holds a prompt or a conversation.

    `values` has every cell, under the name that `field_name` gives. `messages` are those so far, and `field` is the
    column that they end in, or None if the row has none. Columns of replies are read only on request, since beside a
    prompt they may hold anything for a reward. `flags` is None where the command has none that name columns.
    """

    def __init__(self, place: str, record: Mapping[Any, Any], flags: Flags | None = None) -> None:
        self.place, self.record, self.values, self._flags = place, record, row_of(record), flags
        if len(self.values) < len(record):
            known.require_distinct(place, record)
        self.layout = self._layout(flags or Flags())
        self.field = self.layout.query or self.layout.turns

    def _layout(self, flags: Flags) -> Layout:
        """By the columns' names, less those whose cell is not what the name says, unless the row has no others."""
        cells = self.values
        filled = tuple(name for name in cells if name not in _UNSURE or any(flags[:3]) or self._is_filled(name))
        layout = layout_of(filled, flags)
        if len(filled) < len(cells) and not (layout.query or layout.turns or layout.message):
            return layout_of(tuple(cells), flags)
        if layout.message and layout.message[-1] == layout.turns and not first_of(known.SPEAKERS, cells, flags.speaker):
            turns = listed(cells[layout.turns])  # what could be one message's text may be a whole conversation
            if isinstance(turns, list) and all(isinstance(turn, str | dict | list) for turn in turns):
                return layout._replace(message=())
        if layout.query not in known.PROMPTS or flags.query or flags.response:
            return layout
        asked = listed(cells[layout.query])
        if layout.query == "prompt" and not (isinstance(asked, str) or is_empty(cells.get("query"))):
            return layout._replace(query="query", turns="prompt")
        is_alone = layout.query == "instruction" or layout.turns or not isinstance(asked, str)
        for other in () if is_alone else ("query", "instruction", "input"):
            if isinstance(cells.get(other), str) and cells[other].strip() not in asked:
                advice = "Give --query-column" if self._flags else "Rename the one that is not"
                raise DialogymError(
                    f'{self.place}: either "{layout.query}" or "{other}" could be the prompt. {advice}. If it is both, '
                    'call them "instruction" and "input".'
                )
        return layout

    def _is_filled(self, name: str) -> bool:
        cell = self.values[name]
        if name in CHOSEN:  # it may be a mark instead
            return _is_reply(cell) or not first_of(known.RESPONSES, self.values)
        if name in TURN_LISTS:  # it may be a count, an id, or one message's text
            is_text = name in layout_of(tuple(self.values), self._flags or Flags()).message
            return is_text or known.messages_in(listed(cell)) is not None
        # A table gives every row each column of a prompt, if some rows have one and some another.
        return not is_empty(cell) or all(is_empty(self.values.get(n)) for n in ("prompt", "query", "context", *CHATS))

    @cached_property
    def _said(self) -> list[Utterance]:
        """The query or the conversation, after the turns that lead to it. Those may end with the query already."""
        name = self.layout.query
        asked = self._query(name) if name else self._conversation()
        items = [turn for other in EARLIER if other != name for turn in _turns_among(self.values.get(other))]
        is_led_to = items and asked and (name or self.field == "messages")  # beside a `dialogue`, it is a setting
        earlier = known.thread_of_list(items, self.place) if is_led_to else []
        for message in (*earlier, *(asked if name else asked[: bool(earlier)])):
            message.is_context = True
        if self._is_joined and (conversation := self._conversation()):
            if any(message.text == asked[-1].text for message in conversation):
                return conversation
            earlier += conversation
        before, own = ([message.text for message in part] for part in (earlier, asked))
        if before[-len(own) :] == own or before == own[: len(before)]:
            del earlier[-len(own) :]
        start = int(bool(earlier) and asked[0].role == "system")
        return known.chained([*asked[:start], *earlier, *asked[start : start + 1]]) + asked[start + 1 :]

    def _query(self, name: str) -> list[Utterance]:
        cell = known.query_text(self.values, name, self.place)
        if name in ("prompt", *EARLIER) and isinstance(turns := listed(cell), list):
            cell = turns if name in EARLIER or (turns and all(isinstance(turn, str) for turn in turns)) else cell
        if (items := known.messages_in(cell)) is None:
            return [Utterance(known.text_of(cell, self.place), role="user")]
        *asked, last = known.thread_of_list(items or [""], self.place)
        is_cue = asked and last.role == "assistant" and not (last.text or last.tools)  # a closing "Assistant:"
        return asked if is_cue else [*asked, last]

    @property
    def _is_joined(self) -> bool:
        """Whether the query continues the conversation. A `prompt` beside one only says where an episode starts."""
        return self.layout.query == "query" and self.layout.turns in ("prompt", *CHATS)

    def _conversation(self) -> list[Utterance]:
        if (name := self.layout.turns) is None:
            return []
        cell = self.values[name]
        turns = _by_rows(cell) if isinstance(cell, dict) else known.messages_in(listed(cell))
        if turns and all(isinstance(turn, str) for turn in turns):
            turns = _by_rows({"text": turns, "speaker": listed(self.values.get("speakers"))}) or turns
        if turns is None and (self._flags or not isinstance(cell, str) or name in CHOSEN):
            naming = "Name its prompt by --query-column." if self._flags else 'Call its prompt "prompt".'
            advice = naming if name in CHOSEN else CONVERT * isinstance(cell, str)
            raise DialogymError(f"{self.place}: expected a list of turns, and found {cell!r:.60}. {advice}".strip())
        return known.thread_of_list([cell] if turns is None else turns, self.place)

    @cached_property
    def messages(self) -> list[Utterance]:
        thread = self._said[:]
        if thread and thread[-1].role == "assistant" and self.field not in EARLIER:
            while thread and thread[-1].role in ("assistant", "aside"):
                thread.pop()
        return thread

    @property
    def ending(self) -> list[Utterance]:
        """The assistant's reply, where it closes the same column as `messages`."""
        return self._said[len(self.messages) :]

    @property
    def has_prompt(self) -> bool:
        """A list under another name, such as `turns`, may hold the user's texts alone, unless it names the roles."""
        is_listed = self.field in (*TURN_LISTS, *CHOSEN) and all(message.speaker for message in self.messages)
        return is_listed or (self.field in PROMPT_COLUMNS and (self.field != "prompts" or len(self.messages) == 1))

    def chat(self, thread: list[Utterance] | None = None) -> list[dict[str, Any]]:
        """Its system message, and `messages` or a `thread`. Texts with no speaker alternate, ending with the user's."""
        chat, role = [], "assistant"
        for message in reversed(thread or self.messages):
            if message.speaker and not message.role:
                raise DialogymError(
                    f'{self.place}: expected a message whose "role" is system, user, assistant or tool, and found '
                    f"{message.speaker!r:.60}."
                )
            role = message.role or _OTHER_SIDE.get(role, "user")
            text = split_thought(message.text)[1] if role == "assistant" else message.text
            chat.append({"role": "tool" if role == "aside" else role, "content": text, **(message.tools or {})})
        system = self.values.get(first_of(known.SYSTEMS, self.values) or "")
        system = known.content_of({"content": system}, self.place) if known.is_text(system) else ""
        if system.strip() and all(message["role"] != "system" for message in chat):
            chat.append({"role": "system", "content": system})
        return chat[::-1]

    def thread(self, rejected: bool = False) -> list[Utterance]:
        """All its messages, ending with its reply if it has one. With `rejected`, ending with that reply, or none."""
        query, name, turns, _ = self.layout
        name = first_of(known.REJECTED, self.values) if rejected else name
        cell, is_choice = self.values.get(name or ""), rejected or name in CHOSEN
        if rejected and not _is_reply(cell):
            return []
        thread = self._conversation() if query and turns and not (self._is_joined or is_choice) else self._said[:]
        is_open = not thread or thread[-1].role != "assistant"
        if not name or (turns and not (_is_reply(cell) and (is_choice or (is_open and name in _CONTINUATIONS)))):
            return thread
        if name == "candidates" and isinstance(candidates := listed(cell), list) and candidates:
            cell = candidates[-1]  # the real one
        if (items := known.messages_in(cell)) and all(isinstance(item, dict) for item in items):
            reply = known.thread_of_list(items, self.place)
        else:
            reply = [Utterance(known.text_of("" if items == [] else cell, self.place), "assistant")]
        # A pair's response is one, whoever gives it.
        reply[-1].role = (len(reply) > 1 and reply[-1].role) or "assistant"
        if (turns or is_choice) and next((m.role for m in reply if m.role != "system"), None) == "user":
            return reply  # it starts with its own prompt
        thread = self.messages if is_choice and not query else thread
        reply[0].parent = thread[-1] if thread else None
        return thread + reply

    def columns(self, *without: str) -> dict[str, Any]:
        """The other cells, under the file's own spellings."""
        used = ("", self.field, *without)
        return {str(name): cell for name, cell in self.record.items() if known.field_name(str(name)) not in used}


def number_in(cell: Any, place: str, what: str) -> float:
    """A vote of true or false is 1 or 0."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float({"true": 1, "false": 0}.get(str(cell).strip().lower(), cell))):
            return number
    raise DialogymError(f"{place}: {what} must be a number, such as 4.5, and this is {cell!r:.60}.")


def _is_reply(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lower() not in ("", "true", "false")
    return isinstance(cell, list | dict) and cell != []


def _by_rows(columns: Mapping[str, Any]) -> list[Any] | None:
    """The messages, where a list of texts lies beside one of their speakers, as `datasets` stores a sequence."""
    lengths = {len(cells) if isinstance(cells, list) else None for cells in columns.values()}
    if len(lengths) != 1 or None in lengths or not first_of(TEXTS, row_of(columns)):
        return None
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _turns_among(cell: Any) -> list[Any]:
    """Texts, messages, and exchanges of two texts. One text is one turn. A `context` may hold other things too."""
    items = listed(cell)
    if isinstance(items, str):
        return known.messages_in(items) or [items] * bool(items.strip())
    turns: list[Any] = []
    for item in items if isinstance(items, list) else ():
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            turns += item
        elif isinstance(item, str) or (isinstance(item, dict) and first_of((*TEXTS, "role"), row_of(item))):
            turns.append(item)
    return turns
