"""The known names of columns, and the way from a file's values, however they spell a message, to `Utterance`s."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, product
from typing import Any

from dialogym.corpus.conversation import DELETED, Utterance
from dialogym.corpus.sources import MOST_CHARACTERS
from dialogym.errors import DialogymError


def _names(text: str) -> list[str]:
    """Each also without its underscores, which is what `dialogueID` and `parentMessageId` become."""
    return list(dict.fromkeys(form for name in text.split() for form in (name, name.replace("_", ""))))


# In each list, the first name that is present wins.
PROMPTS = _names("prompt query question instruction input")
QUERIES = PROMPTS + _names("queries src post questions 问题 text utterance message context user human history prompts")
# An `answer` beside another reply is the key that it is checked by.
RESPONSES = _names("response responses trg tgt reply completion output answer answers 回答 assistant bot target")
EARLIER = _names("context history chat_history conversation_history dialogue_history dialog_history")
SYSTEMS = _names("system system_prompt system_message system_instruction")
CHOSEN = _names("chosen chosen_response response_chosen chosen_messages preferred_output")
REJECTED = _names("rejected rejected_response response_rejected rejected_messages non_preferred_output")
CHATS = _names("messages conversations conversation dialog dialogue")
TURN_LISTS = _names("messages conversations conversation turns dialog dialogue utterances thread contents content")
CONVERSATION_IDS = _names(
    "conv_id conversation_id dialogue_id dialog_id message_tree_id thread_id session_id chat_id link_id"
)
TURN_NUMBERS = "utterance_idx turn turn_id turn_index turn_number utterance_id".split()
TEXTS = _names("content value text utterance message parts body")
SPEAKERS = _names("role from speaker speaker_id speaker_name author author_id sender sender_name character")
NAMES = _names("name user user_id user_name agent participant interlocutor caller person who nick nickname spk")
"""These tell a speaker only where they vary within a conversation: they may name its owner."""
MESSAGE_IDS = _names("message_id id utterance_id comment_id tweet_id uuid")
PARENT_IDS = _names(
    "parent_id parent_message_id reply_to reply_to_id in_reply_to in_response_to_tweet_id parent parent_uuid"
)
TIMES = _names("timestamp timestamp_ms created_at datetime date time")
SPLITS = _names("split data_split dataset_split split_name partition")
SCORES = _names("score rating scores ratings label")
_PARTNERS = {"assistant": ["user", "human"], "bot": ["user", "human"], "target": ["source"]}
_REPLIES = ("replies", "children")
_WEIGHTS = ("weight", "loss_weight", "loss", "train", "training", "label")
_NO_IDS = {*PARENT_IDS, *CONVERSATION_IDS, *SPEAKERS, *NAMES, *TEXTS, *TIMES}
_TOOL_ACTS = ("call", "calls", "use", "response", "result", "results", "output", "call_output")
_ROLES = {
    **dict.fromkeys("user human prompter customer".split(), "user"),
    **dict.fromkeys("assistant gpt chatgpt bot chatbot model ai agent bard bing".split(), "assistant"),
    **dict.fromkeys("tool function observation ipython environment plugin code_interpreter".split(), "aside"),
    **dict.fromkeys(map("".join, product(("tool", "function", "api", "search"), "_- ", _TOOL_ACTS)), "aside"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TOOL_OUTPUT = {"tool_result", "tool_response", "toolresult", "function_response", "functionresponse"}
_UNJOINED = re.compile(r"""['"]\s+['"]""")  # Python would join these two texts
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_TRANSCRIPT_START, _TRANSCRIPT_TURN = re.compile(r"\s*Human:"), re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_ID_NOISE = re.compile(r"^t\d_|(?<=\d)\.0$")  # Reddit's prefix, and the fraction that pandas gives a column with gaps

Cells = dict[str, Any]
"""A record or a message, under the names that `field_name` gives."""


@lru_cache(1024)
def field_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def row_of(value: Mapping[Any, Any]) -> Cells:
    """The index that pandas writes has no name, and must not be found by one who looks for a missing column."""
    return {field_name(str(name)) or "unnamed": item for name, item in value.items()}


def first_of(known: Iterable[str], names: Collection[str], given: str = "") -> str | None:
    """The `given` name, or else the first of the `known` ones, if it is among `names`."""
    return next((name for name in ([field_name(given)] if given else known) if name in names), None)


def require_distinct(place: str, names: Iterable[Any]) -> None:
    if twice := [name for name, count in Counter(map(field_name, map(str, names))).items() if name and count > 1]:
        raise DialogymError(f"{place}: two columns are called {twice[0]:.60}. Rename one.")


def pair_in(names: Collection[str], query: str = "", response: str = "") -> tuple[str | None, str | None]:
    """The columns of the query and of the response, of which either may be given."""
    answer = first_of([*CHOSEN, *RESPONSES, "candidates"], names, response)
    asked = first_of(_PARTNERS.get(answer or "", []) + QUERIES, names, query)
    if not (answer or response) and "context" in names and asked in ("context", "utterance"):
        return "context", first_of(("utterance", "ground_truth_utterance"), names)  # as in response selection
    return asked, answer


def is_empty(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes an empty cell as NaN


def is_no(value: Any) -> bool:
    """False or 0, as JSON or a table's cell has them."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def is_message(value: Any) -> bool:
    names = row_of(value) if isinstance(value, dict) else {}
    return bool(first_of((*TEXTS, "tool_calls"), names) and first_of(SPEAKERS, names))


def is_text(value: Any) -> bool:
    """Also one in parts, as servers' protocols have it."""
    parts = value if isinstance(value, list) else [value]
    return isinstance(value, str) or all(isinstance(part, dict) and first_of(TEXTS, part) for part in parts)


def listed(cell: Any) -> Any:
    """The list or the message that a table's cell spells out, as JSON or as Python prints it; else the cell."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        printed = "" if _UNJOINED.search(cell) else cell.replace("}\n {", "}, {")  # NumPy leaves out the commas
        for parse, text in ((json.loads, cell), (ast.literal_eval, printed)):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(found := parse(text.strip()), list) or spelled_reply([found]):
                    return found if isinstance(found, list) else [found]
    return cell


def spelled_reply(cell: Any) -> list[Any] | None:
    """The messages that a reply's cell spells out. Any other JSON, such as a model may write, is the reply's text."""
    is_chat = isinstance(found := listed(cell), list) and all(map(is_message, found))
    return found if is_chat and any(speaker_of(row_of(item))[1] == "assistant" for item in found) else None


def messages_in(value: Any) -> list[Any] | None:
    """The messages of a cell that may hold one text or several messages. None if it is one text."""
    if isinstance(value, dict):
        return value["messages"] if isinstance(value.get("messages"), list) else [value]
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if _TRANSCRIPT_START.match(value) and "\n\nAssistant:" in (transcript := value.replace("\r\n", "\n")):
        _, *parts = _TRANSCRIPT_TURN.split(transcript)
        return [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    if "__eot__" in value:
        return [*value.strip().removesuffix("__eot__").split("__eot__")]
    found = listed(value)
    return found if isinstance(found, list) and found and all(map(is_message, found)) else None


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


def require_whole_characters(text: str, place: str) -> None:
    if _HALF_A_CHARACTER.search(text):
        raise DialogymError(f"{place}: a text has half of an emoji or other character, as a lone \\ud… escape.")


def text_of(value: Any, place: str) -> str:
    """Of a text or a number, within the limits and without the spaces around it."""
    text = value if isinstance(value, str) else _written(value, place)
    if len(text) > MOST_CHARACTERS:
        raise DialogymError(f"{place}: a turn is past the limit of {MOST_CHARACTERS:,} characters.")
    require_whole_characters(text, place)
    if (text := text.replace("\r\n", "\n").strip()).endswith("__eou__"):  # as each message of the Ubuntu corpus does
        return " ".join(filter(None, map(str.strip, text.split("__eou__"))))
    return text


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


def speaker_of(row: Cells, keys: Iterable[str] = SPEAKERS) -> tuple[str, str | None]:
    """Who speaks, and in which role."""
    values = (v.get("role") or v.get("id") or v.get("name") if isinstance(v, dict) else v for v in map(row.get, keys))
    known = (str(value) for value in values if not is_empty(value) and str(value) not in DELETED)
    names = [unicodedata.normalize("NFKC", name).lower().strip().rstrip(".:") for name in known]
    role, parts = next((_ROLES[name] for name in names if name in _ROLES), None), row.get("content") or row.get("parts")
    if role == "user" and isinstance(parts, list) and not any(map(_text_of_part, parts)):
        kinds = (str(kind).lower() for part in parts if isinstance(part, dict) for kind in (part.get("type"), *part))
        if not _TOOL_OUTPUT.isdisjoint(kinds):  # some protocols send it in the user's name
            return "", "aside"
    return "|".join(_ROLES.get(name, name) for name in names), role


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
    row = row_of(item) if isinstance(item, dict) else {"text": _written(item, place)}
    if not isinstance(item, dict) or first_of(SPEAKERS, row):
        return [row]
    if str(row.get("type")) in _ROLES:  # as LangChain and OpenAI's Responses have it
        return [row | {"role": row["type"]}]
    query, response = pair_in(row)
    if not (query and response) or (response == "utterance" and first_of([*NAMES, *CONVERSATION_IDS], row)):
        return [row]
    cells = {query: query_text(row, query, place), response: row[response]}
    last = [(c or [""])[-1] if isinstance(c, list) and n in (*EARLIER, "candidates") else c for n, c in cells.items()]
    return [{"role": "user", "text": last[0]}, {"role": "assistant", "text": last[1]}]


def thread_of_rows(rows: Sequence[tuple[str, Cells]], is_one_conversation: bool = True) -> list[Utterance]:
    """Each message, after its place, answers the one that it names as its parent, or else the one before it.

    Where most messages name a parent, or they may be of many conversations, one that names none starts a tree.
    """
    names = set().union(*(row for _, row in rows))
    varied = (key for key in NAMES if key in names and len({str(row.get(key)) for _, row in rows}) > 1)
    keys = [key for key in SPEAKERS if key in names]
    keys += [key for key in varied if not keys or key == "name"]
    thread = [_utterance(row, keys, place) for place, row in rows]
    links = link_columns([row for _, row in rows])
    if not links or (is_one_conversation and 2 * sum(not is_empty(row.get(links[1])) for _, row in rows) < len(rows)):
        chained(thread)
    if links:
        _link(thread, rows, *links)
    return thread


def chained(thread: list[Utterance]) -> list[Utterance]:
    for before, message in pairwise(thread):
        message.parent = before
    return thread


def _utterance(row: Cells, speaker_keys: Sequence[str], place: str) -> Utterance:
    (speaker, role), content = speaker_of(row, speaker_keys), row.get("content")
    if role == "aside" and (isinstance(content, dict) or (content and not content_of(row, place))):
        row = row | {"content": json.dumps(content, ensure_ascii=False, default=str)}
    tools = {key: row[key] for key in ("tool_calls", "function_call", "tool_call_id") if row.get(key)}
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") == "tool_use":  # as Anthropic's protocol has a call
            call = {"name": part.get("name"), "arguments": part.get("input")}
            tools["tool_calls"] = [*tools.get("tool_calls", ()), {"type": "function", "function": call}]
    weights = (row[key] for key in _WEIGHTS if key in row and (key != "label" or str(row[key]).isalpha()))
    marks = [row.get("review_result"), *(weights if role == "assistant" else ())]
    is_good = str(row.get("deleted")).lower() != "true" and not any(map(is_no, marks))
    return Utterance(text_of(content_of(row, place), place), speaker, role, is_good=is_good, tools=tools)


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
    try:
        TopologicalSorter({message: [message.parent] for message in thread}).prepare()
    except CycleError as error:
        place = rows[min(map(thread.index, error.args[1]))][0]
        raise DialogymError(f"{place}: by their {parent}, some messages answer each other in a circle.") from None


def tree_in(row: Cells) -> Cells | None:
    """The first message, if the record nests each message's answers under `replies`."""
    root = row_of(row["prompt"]) if isinstance(row.get("prompt"), dict) else row
    replies = root.get(first_of(_REPLIES, root) or "", None if root is row else [])
    if not isinstance(replies, list) or not first_of(TEXTS, root):
        return None
    if not replies:
        return root if all(is_empty(root.get(key)) for key in PARENT_IDS) else None
    return root if all(isinstance(reply, dict) and first_of(TEXTS, row_of(reply)) for reply in replies) else None


def thread_of_tree(root: Cells, place: str) -> list[Utterance]:
    def rows(row: Cells, path: str) -> Iterator[tuple[str, Cells]]:
        yield place, row | {MESSAGE_IDS[0]: path, PARENT_IDS[0]: path.rpartition("/")[0]}
        replies = row.get(first_of(_REPLIES, row) or "")
        for number, reply in enumerate(replies if isinstance(replies, list) else ()):
            yield from rows(_rows_of_item(reply, place)[0], f"{path}/{number}")

    return thread_of_rows(list(rows(root, "root")), is_one_conversation=False)
