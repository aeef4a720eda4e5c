"""The one meaning of a row, whether its file is read as a corpus, prompts, preferences or replies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from dialogym.corpus.conversation import Utterance
from dialogym.corpus.formats import fields
from dialogym.corpus.formats.fields import CHOSEN, EARLIER, REJECTED, TEXTS, TURN_LISTS, field_name, first_of
from dialogym.corpus.formats.messages import (
    chained,
    is_empty,
    listed,
    messages_in,
    query_text,
    row_of,
    text_of,
    thread_of_list,
    without_end_marks,
)
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

_OTHER_SIDE = {"user": "assistant", "assistant": "user"}


class Row:
    """A record that holds a prompt or a conversation.

    `messages` are those so far, and `field` is the column that they end in, or None if the row has none. `ending` is
    the assistant's reply where it closes that same column. `values` has every cell, under the name that `field_name`
    gives. Columns of replies are read only on request, since beside a prompt they may hold anything for a reward.
    `settings` has the flags that name columns, if the command has any.
    """

    def __init__(self, place: str, record: Mapping[Any, Any], settings: CorpusSettings | None = None) -> None:
        self.place, self.record, self.values = place, record, row_of(record)
        if len(self.values) < len(record):
            fields.require_distinct(place, [field_name(str(name)) for name in record])
        self._settings = settings
        self._answer, query, self._turns = self._columns(settings or fields.NO_FLAGS)
        self.field = query or self._turns
        self._is_joined = query == "query" and self._turns in ("prompt", *fields.CHATS)
        thread = self._asked(query) if query else self._conversation()
        start = len(thread)
        if thread and thread[-1].role == "assistant" and self.field not in EARLIER:
            while start and thread[start - 1].role in ("assistant", "aside"):
                start -= 1
        self.messages, self.ending = thread[:start], thread[start:]

    def _columns(self, flags: CorpusSettings) -> tuple[str | None, str | None, str | None]:
        """Those of the reply, of the query and of a whole conversation."""
        cells = self.values
        names = [name for name in cells if name not in CHOSEN or _is_reply(cells[name])]
        query, answer = fields.pair_in(names, flags)
        answer = answer or first_of(CHOSEN, cells)
        if turns := flags.turns_column and first_of((), cells, flags.turns_column):
            return None if answer == turns else answer, None, turns
        lists = [name for name in TURN_LISTS if name in cells and isinstance(listed(cells[name]), list | dict)]
        lists = [name for name in lists if name in TURN_LISTS[:2] or not (query and answer)]
        if flags.query_column or flags.response_column:
            return answer, query, None
        if query == "prompt" and is_empty(cells["prompt"]) and (lists or "query" in cells):
            query = first_of(["query"], cells)  # a table gives every row both columns, if some rows have each
        elif query == "prompt" and not is_empty(other := cells.get("query")):
            if not isinstance(listed(cells["prompt"]), str):
                return answer, "query", "prompt"
            if str(other).strip() not in cells["prompt"]:
                advice = "Give --query-column." if self._settings else "Rename the one that is not."
                raise DialogymError(f'{self.place}: either "prompt" or "query" could be the prompt. {advice}')
        if lists and (query not in ("prompt", "query") or is_empty(cells[query])):
            query = query if lists[0] not in fields.CHATS and query in fields.PROMPTS else None
        turns = lists[0] if lists else None if query else first_of((*TURN_LISTS, *CHOSEN), cells)
        return None if answer == turns else answer, query, turns

    def _conversation(self) -> list[Utterance]:
        if self._turns is None:
            return []
        cell = self.values[self._turns]
        turns = _by_rows(cell) if isinstance(cell, dict) else messages_in(listed(cell))
        if turns and all(isinstance(turn, str) for turn in turns):
            turns = _by_rows({"text": turns, "speaker": listed(self.values.get("speakers"))}) or turns
        if turns is None and (self._settings or not isinstance(cell, str) or self._turns in CHOSEN):
            naming = "Name its prompt by --query-column." if self._settings else 'Call its prompt "prompt".'
            advice = naming if self._turns in CHOSEN else fields.CONVERT * isinstance(cell, str)
            raise DialogymError(f"{self.place}: expected a list of turns, and found {cell!r:.60}. {advice}".strip())
        return thread_of_list([cell] if turns is None else turns, self.place)

    def _asked(self, name: str) -> list[Utterance]:
        """The query, after the turns that lead to it. Those may end with the query already."""
        cell = query_text(self.values, name, self.place)
        if name in ("prompt", *EARLIER) and isinstance(turns := listed(cell), list):
            cell = turns if name in EARLIER or (turns and all(isinstance(turn, str) for turn in turns)) else cell
        if (items := messages_in(cell)) is None:
            asked = [Utterance(text_of(cell, self.place), role="user")]
        else:
            asked = thread_of_list(items or [""], self.place)
            if len(asked) > 1 and asked[-1].role == "assistant" and not (asked[-1].text or asked[-1].tools):
                asked.pop()  # a transcript ends with "Assistant:"
        items = [turn for other in EARLIER if other != name for turn in _turns_among(listed(self.values.get(other)))]
        earlier = thread_of_list(items, self.place) if items else []
        for message in (*earlier, *asked):
            message.is_context = True
        if self._is_joined and (conversation := self._conversation()):
            if any(message.text == asked[-1].text for message in conversation):
                return conversation
            earlier += conversation
        texts = [message.text for message in earlier]
        if texts[-len(asked) :] == [message.text for message in asked]:
            del earlier[-len(asked) :]
        elif texts == [message.text for message in asked[: len(texts)]]:
            earlier = []
        return chained(earlier + asked)

    def thread(self) -> list[Utterance]:
        """All its messages, which end with its reply if it has one."""
        thread = self.messages + self.ending
        if self._turns and self.field != self._turns and not self._is_joined and self._answer not in CHOSEN:
            thread = self._conversation()  # the prompt only says where an episode would start
        is_open = not thread or thread[-1].role != "assistant"
        if self._answer is None or (self._turns and self._answer not in CHOSEN and not is_open):
            return thread
        cell = self.values[self._answer]
        if self._turns and not (self._answer in (*CHOSEN, "response", "completion") and _is_reply(cell)):
            return thread
        if self._answer == "candidates" and isinstance(candidates := listed(cell), list) and candidates:
            cell = candidates[-1]  # the real one
        reply = _reply(cell, self.place)
        if _is_whole(reply) and (self._turns or self._answer in CHOSEN):
            return reply
        if self._answer in CHOSEN and self.field == self._turns:
            thread = self.messages
        if len(reply) == 1:  # a pair's response is one, whoever gives it
            reply[0].role = "assistant"
        reply[0].parent = thread[-1] if thread else None
        return thread + reply

    def rejected(self, thread: Sequence[Utterance]) -> list[Utterance]:
        """The messages of the rejected reply, from where it parts from `thread`."""
        cell = self.values.get(first_of(REJECTED, self.values) or "")
        if not (thread and cell and isinstance(cell, str | list | dict)):
            return []
        if _is_whole(reply := _reply(cell, self.place)):
            same = [own.text == other.text for own, other in zip(thread, reply[:-1], strict=False)]
            shared = [*same, False].index(False)
            reply, parent = reply[shared:], thread[shared - 1] if shared else None
        else:
            parent = last_reply(thread)[-1].parent
        reply[0].parent = parent
        for message in reply:
            message.is_good = False
        return reply

    def chat(self) -> list[dict[str, Any]]:
        """`messages`, as a policy gets them. Texts that name no speaker alternate, and end with the user's."""
        chat, role = [], "assistant"
        for message in reversed(self.messages):
            if message.speaker and not message.role:
                raise DialogymError(
                    f'{self.place}: expected a message whose "role" is system, user, assistant or tool, and found '
                    f"{message.speaker!r:.60}."
                )
            role = message.role or _OTHER_SIDE.get(role, "user")
            chat.append({"role": "tool" if role == "aside" else role, "content": message.text, **(message.tools or {})})
        return chat[::-1]

    def columns(self, *without: str) -> dict[str, Any]:
        """The other cells, under the file's own spellings."""
        used = ("", self.field, *without)
        return {str(name): cell for name, cell in self.record.items() if field_name(str(name)) not in used}


def number_in(cell: Any, place: str, what: str) -> float:
    """A vote of true or false is 1 or 0."""
    try:
        number = float({"true": 1, "false": 0}.get(str(cell).strip().lower(), cell))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise DialogymError(f"{place}: {what} must be a number, such as 4.5, and this is {cell!r:.60}.")
    return number


def last_reply(thread: Sequence[Utterance]) -> list[Utterance]:
    """Its messages, the newest first: an assistant's may be several, with tools among them."""
    reply = [thread[-1]]
    while (before := reply[-1].parent) and not before.is_context and before.role in ("assistant", "aside"):
        reply.append(before)
    return reply


def _is_reply(cell: Any) -> bool:
    """A column called `chosen` may instead be a mark."""
    return isinstance(cell, str | list | dict) and cell != [] and str(cell).lower() not in ("", "true", "false")


def _by_rows(columns: Mapping[str, Any]) -> list[Any] | None:
    """The messages, where a list of texts lies beside one of their speakers, as `datasets` stores a sequence."""
    lengths = {len(cells) if isinstance(cells, list) else None for cells in columns.values()}
    if len(lengths) != 1 or None in lengths or not first_of(TEXTS, row_of(columns)):
        return None
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _turns_among(items: Any) -> list[Any]:
    """Texts, messages, and exchanges of two texts. A column called `context` may hold other things."""
    turns: list[Any] = []
    for item in items if isinstance(items, list) else ():
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            turns += item
        elif isinstance(item, str) or (isinstance(item, dict) and first_of((*TEXTS, "role"), row_of(item))):
            turns.append(item)
    return turns


def _reply(cell: Any, place: str) -> list[Utterance]:
    """A text, the assistant's messages, or the whole conversation that ends with them."""
    messages = messages_in(cell)
    if not messages or not all(isinstance(message, dict) for message in messages):
        text = text_of("" if messages == [] else cell, place)
        return [Utterance(without_end_marks(text) if text.endswith("__eou__") else text, "assistant", "assistant")]
    thread = thread_of_list(messages, place)
    thread[-1].role = thread[-1].role or "assistant"
    return thread


def _is_whole(reply: Sequence[Utterance]) -> bool:
    """Whether it starts with its own prompt."""
    return next((message.role for message in reply if message.role != "system"), None) == "user" and len(reply) > 1
