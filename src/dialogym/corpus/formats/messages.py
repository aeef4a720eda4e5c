"""From the values of a file, however they spell a message, to threads of `Utterance`s."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from dialogym.corpus.conversation import DELETED, Utterance
from dialogym.corpus.formats.fields import (
    CONVERSATION_IDS,
    MESSAGE_IDS,
    NAMES,
    NO_FLAGS,
    PARENT_IDS,
    REPLIES,
    ROLES,
    SPEAKERS,
    TEXTS,
    TIMES,
    field_name,
    first_of,
    layout_of,
)
from dialogym.corpus.formats.source import MOST_CHARACTERS
from dialogym.errors import DialogymError

Cells = dict[str, Any]
"""A record or a message, under the names that `field_name` gives."""

_UNJOINED = re.compile(r"""['"]\s+['"]""")  # NumPy prints a list without commas
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_TRANSCRIPT_START, _TRANSCRIPT_TURN = re.compile(r"\s*Human:"), re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_TOOL_OUTPUT = {"tool_result", "tool_response", "toolresult", "function_response", "functionresponse"}
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training", "label")
_ID_NOISE = re.compile(r"^t\d_|(?<=\d)\.0$")  # Reddit's prefix, and the fraction that pandas gives a column with gaps
_NO_IDS = {*PARENT_IDS, *CONVERSATION_IDS, *SPEAKERS, *NAMES, *TEXTS, *TIMES}


def row_of(value: Mapping[Any, Any]) -> Cells:
    return {field_name(str(name)): item for name, item in value.items()}


def is_empty(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes an empty cell as NaN


def is_no(value: Any) -> bool:
    """False or 0, as JSON or a table's cell has them."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def listed(cell: Any) -> Any:
    """The list or the message that a table's cell spells out, as JSON or as Python prints it; else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, *(() if _UNJOINED.search(cell) else (_printed_list,))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := parse(cell.strip()), list) or _is_reply([found]):
                    return found if isinstance(found, list) else [found]
    return cell


def _printed_list(cell: str) -> Any:
    return ast.literal_eval(cell.replace("}\n {", "}, {"))  # NumPy puts each message on a line, with no comma


def is_message(value: Any) -> bool:
    names = row_of(value) if isinstance(value, dict) else {}
    return bool(first_of((*TEXTS, "tool_calls"), names) and first_of(SPEAKERS, names))


def _is_reply(items: Any) -> bool:
    is_chat = isinstance(items, list) and bool(items) and all(map(is_message, items))
    return is_chat and any(speaker_of(row_of(item))[1] == "assistant" for item in items)


def spelled_reply(cell: Any) -> list[Any] | None:
    """The messages that a reply's cell spells out. Any other JSON, such as a model may write, is the reply's text."""
    return found if _is_reply(found := listed(cell)) else None


def messages_in(value: Any) -> list[Any] | None:
    """The messages of a field that may hold one text or several messages. None if it is one text."""
    if isinstance(value, dict):
        return value["messages"] if isinstance(value.get("messages"), list) else [value]
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if _TRANSCRIPT_START.match(value) and "\n\nAssistant:" in (transcript := value.replace("\r\n", "\n")):
        _, *parts = _TRANSCRIPT_TURN.split(transcript)
        return [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    if "__eot__" in value:
        return [*map(without_end_marks, value.strip().removesuffix("__eot__").split("__eot__"))]
    found = listed(value)
    return found if isinstance(found, list) and found and all(map(is_message, found)) else None


def without_end_marks(text: str) -> str:
    """The Ubuntu corpus ends each message of a turn with `__eou__`."""
    return " ".join(filter(None, map(str.strip, text.split("__eou__"))))


def content_of(row: Cells, place: str) -> str:
    """A message's text as it is written. Of a list of parts, images, reasoning and tools' parts are no text."""
    value = next((row[name] for name in TEXTS if row.get(name) is not None), None)
    if isinstance(value, dict) and first_of(TEXTS, value):
        value = value.get("parts", [value])
    if isinstance(value, list):
        return "\n".join(text for text in map(_text_of_part, value) if isinstance(text, str))
    return _written(value, place)


def _text_of_part(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if part.get("type") in ("reasoning", "thinking") or part.get("thought"):
        return None
    names = ("text", "value", "content") if part.get("type") in ("text", None) else ("text",)
    return next((part[name] for name in names if part.get(name) is not None), None)


def _written(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise DialogymError(f"{place}: expected a turn as text, and found {value!r:.60}.")
    return "" if is_empty(value) else str(value)


def text_of(value: Any, place: str) -> str:
    """Of a text or a number, within the limits and without the spaces around it."""
    text = value if isinstance(value, str) else _written(value, place)
    if len(text) > MOST_CHARACTERS:
        raise DialogymError(f"{place}: a turn is past the limit of {MOST_CHARACTERS:,} characters.")
    if _HALF_A_CHARACTER.search(text):
        raise DialogymError(f"{place}: a text has half of an emoji or other character, as a lone \\ud… escape.")
    return text.replace("\r\n", "\n").strip()


def speaker_of(row: Cells, keys: Iterable[str] = SPEAKERS) -> tuple[str, str | None]:
    """Who speaks, and in which role."""
    values = (row.get(key) for key in keys)
    values = (v.get("role") or v.get("id") or v.get("name") if isinstance(v, dict) else v for v in values)
    names = [
        unicodedata.normalize("NFKC", str(value)).lower().strip().rstrip(".:")
        for value in values
        if not is_empty(value) and str(value) not in DELETED
    ]
    role = next((ROLES[name] for name in names if name in ROLES), None)
    if role == "user" and _is_tool_output(row):
        return "", "aside"
    return "|".join(ROLES.get(name, name) for name in names), role


def _is_tool_output(row: Cells) -> bool:
    """Some protocols send it in the user's name."""
    parts = row.get("content") or row.get("parts")
    if not isinstance(parts, list) or any(map(_text_of_part, parts)):
        return False
    kinds = (str(kind).lower() for part in parts if isinstance(part, dict) for kind in (part.get("type"), *part))
    return not _TOOL_OUTPUT.isdisjoint(kinds)


def _is_good(row: Cells, role: str | None) -> bool:
    if str(row.get("deleted")).lower() == "true" or is_no(row.get("review_result")):
        return False
    if role != "assistant":
        return True
    return not any(is_no(row[key]) and (key != "label" or str(row[key]).isalpha()) for key in _WEIGHTS if key in row)


def thread_of_list(items: Iterable[Any], place: str) -> list[Utterance]:
    """An item is a text, a message, a speaker's number with a text, or a whole exchange."""
    rows = [row for item in items for row in _rows_of_item(item, place)]
    has_text = any(first_of(TEXTS, row) for row in rows)
    for row in rows:
        if not (first_of(TEXTS, row) or "role" in row or (has_text and first_of(SPEAKERS, row))):
            raise DialogymError(f'{place}: expected a turn with "content" or "text", and found {row!r:.60}.')
    return thread_of_rows([(place, row) for row in rows])


def _rows_of_item(item: Any, place: str) -> list[Cells]:
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], int):
        return [{"speaker": item[0]} | row for row in _rows_of_item(item[1], place)]
    if not isinstance(item, dict):
        return [{"text": _written(item, place)}]
    row = row_of(item)
    if not first_of(SPEAKERS, row) and str(row.get("type")) in ROLES:  # as LangChain and OpenAI's Responses have it
        return [row | {"role": row["type"]}]
    if not first_of(SPEAKERS, row) and (layout := layout_of(row, NO_FLAGS)) and layout.kind == "pair":
        query, response = query_text(row, layout.fields[0], place), row[layout.fields[1]]
        query, response = (
            (cell or [""])[-1] if isinstance(cell, list) and name in ("context", "history", "candidates") else cell
            for name, cell in zip(layout.fields, (query, response), strict=True)
        )
        return [{"role": "user", "text": query}, {"role": "assistant", "text": response}]
    return [row]


def query_text(row: Cells, name: str, place: str) -> Any:
    """Its cell, with Alpaca's input after an instruction."""
    if name != "instruction" or not isinstance(row[name], str):
        return row[name]
    if isinstance(listed(row.get("instances")), list | dict):
        raise DialogymError(
            f'{place}: the instruction\'s inputs are nested under "instances". Give each instance a row of its own, '
            'with "instruction", "input" and "output".'
        )
    return row[name] if is_empty(row.get("input")) else f"{row[name].strip()}\n{str(row['input']).strip()}"


def thread_of_rows(rows: Sequence[tuple[str, Cells]], is_one_conversation: bool = True) -> list[Utterance]:
    """Each message, after its place, answers the one that it names as its parent, or else the one before it.

    Where most messages name a parent, or they may be of many conversations, one that names none starts a tree.
    """
    names = set().union(*(row for _, row in rows))
    keys = [key for key in SPEAKERS if key in names]
    keys += [key for key in NAMES if key in names and _varies(rows, key) and (not keys or key == "name")]
    thread = [_utterance(row, keys, place) for place, row in rows]
    own, parent = link_columns([row for _, row in rows]) or ("", "")
    linked = sum(not is_empty(row.get(parent)) for _, row in rows) if own else 0
    if not linked or (is_one_conversation and 2 * linked < len(rows)):
        chained(thread)
    if linked:
        _link(thread, rows, own, parent)
    return thread


def link_columns(rows: Sequence[Cells]) -> tuple[str, str] | None:
    """The columns of the messages' ids and of their parents. The ids are the column that the parents point into."""
    names = dict.fromkeys(name for row in rows for name in row)
    parent = first_of(PARENT_IDS, names)
    if not parent or not (parents := {_identity(row.get(parent)) for row in rows} - {""}):
        return None
    usual = first_of(MESSAGE_IDS, names)
    hits = {usual: 0} if usual else {}  # it wins a tie
    for name in (name for name in names if name not in _NO_IDS):
        ids = [found for row in rows if (found := _identity(row.get(name)))]
        is_eligible = name == usual or len(set(ids)) == len(ids) or (not usual and name.endswith(("id", "key")))
        if is_eligible and (count := len(parents.intersection(ids))):
            hits[name] = count
    return (max(hits, key=hits.__getitem__), parent) if hits else None


def _identity(value: Any) -> str:
    return "" if is_empty(value) or isinstance(value, list | dict) else _ID_NOISE.sub("", str(value).strip())


def chained(thread: list[Utterance]) -> list[Utterance]:
    for before, message in pairwise(thread):
        message.parent = before
    return thread


def _varies(rows: Sequence[tuple[str, Cells]], key: str) -> bool:
    return len({str(row.get(key)) for _, row in rows}) > 1


def _utterance(row: Cells, speaker_keys: Sequence[str], place: str) -> Utterance:
    speaker, role = speaker_of(row, speaker_keys)
    content = row.get("content")
    if role == "aside" and (isinstance(content, dict) or (content and not content_of(row, place))):
        row = row | {"content": json.dumps(content, ensure_ascii=False, default=str)}
    tools = {key: row[key] for key in ("tool_calls", "function_call", "tool_call_id") if row.get(key)}
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") == "tool_use":  # as Anthropic's protocol has a call
            call = {"name": part.get("name"), "arguments": part.get("input")}
            tools["tool_calls"] = [*tools.get("tool_calls", ()), {"type": "function", "function": call}]
    return Utterance(text_of(content_of(row, place), place), speaker, role, is_good=_is_good(row, role), tools=tools)


def _link(thread: Sequence[Utterance], rows: Sequence[tuple[str, Cells]], own: str, parent: str) -> None:
    known: dict[str, Utterance] = {}
    for message, (place, row) in zip(thread, rows, strict=True):
        if (name := _identity(row.get(own))) and known.setdefault(name, message) is not message:
            raise DialogymError(
                f"{place}: two messages have the {own} {name!r:.60}. If ids start again in each conversation, "
                "give --conversation-column."
            )
    for message, (_, row) in zip(thread, rows, strict=True):
        answered = known.get(_identity(row.get(parent)))
        message.parent = answered if answered and answered is not message else message.parent
    reached_from: dict[Utterance, Utterance] = {}
    for start, (place, _) in zip(thread, rows, strict=True):
        ancestor: Utterance | None = start
        while ancestor and ancestor not in reached_from:
            reached_from[ancestor], ancestor = start, ancestor.parent
        if ancestor and reached_from[ancestor] is start:
            raise DialogymError(f"{place}: by their {parent}, some messages answer each other in a circle.")


def tree_in(row: Cells) -> Cells | None:
    """The first message, if the record nests each message's answers under `replies`."""
    root = row_of(row["prompt"]) if isinstance(row.get("prompt"), dict) else row
    replies = root.get(first_of(REPLIES, root) or "", None if root is row else [])
    if not isinstance(replies, list) or not first_of(TEXTS, root):
        return None
    if not replies:
        return root if all(is_empty(root.get(key)) for key in PARENT_IDS) else None
    return root if all(isinstance(reply, dict) and first_of(TEXTS, row_of(reply)) for reply in replies) else None


def thread_of_tree(root: Cells, place: str) -> list[Utterance]:
    def rows(row: Cells, path: str) -> Iterator[tuple[str, Cells]]:
        yield place, row | {MESSAGE_IDS[0]: path, PARENT_IDS[0]: path.rpartition("/")[0]}
        replies = row.get(first_of(REPLIES, row) or "")
        for number, reply in enumerate(replies if isinstance(replies, list) else ()):
            yield from rows(_rows_of_item(reply, place)[0], f"{path}/{number}")

    return thread_of_rows(list(rows(root, "root")), is_one_conversation=False)
