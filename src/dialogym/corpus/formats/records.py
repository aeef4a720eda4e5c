"""From the rows of a table, or the values of a JSON file, to conversations, by the names of their fields."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from dialogym.corpus.conversation import Conversation, Utterance, conversations_of, split_named
from dialogym.corpus.formats import fields
from dialogym.corpus.formats.fields import NAMES, NO_COLUMN, SPEAKERS, TIMES, TURN_NUMBERS, Layout, field_name, first_of
from dialogym.corpus.formats.messages import (
    Cells,
    is_empty,
    is_no,
    link_columns,
    listed,
    messages_in,
    row_of,
    text_of,
    thread_of_rows,
    thread_of_tree,
    tree_in,
)
from dialogym.corpus.formats.rows import Row, last_reply
from dialogym.corpus.formats.source import Source
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

Record = tuple[str, Any]
"""A place, such as "line 3", and the value there."""

_ONE_CONVERSATION = (
    "A file that has a message in each row and no column of conversations is read as one conversation. "
    "If it has such a column, name it by --conversation-column."
)
_NO_SPEAKER = (
    "A file that has a message in each row and no column of speakers is read with each row as a turn. "
    "If it has such a column, name it by --speaker-column."
)
_NAME_THEM = "Name the column that tells them apart by --conversation-column."
_KEPT_ZEROS = (
    "Some rows have the label 0, and are kept, since a number may be a class. If 0 marks a bad reply, "
    "give --label-column label."
)
_DROPPED_ZEROS = "Replies with the label 0 are left out as bad. If 0 means something else, give --label-column none."
_NAME_OF_A_GROUP = re.compile(
    r"(id|_no|_number)$|^(call|case)$|scene|episode|session|thread|channel|chat|conv|dialog|room|meeting|ticket|interview"
)
_OF_A_MESSAGE = {*SPEAKERS, *NAMES, *fields.MESSAGE_IDS, *fields.PARENT_IDS, *TURN_NUMBERS, *TIMES}


class _Item(NamedTuple):
    place: str
    layout: Layout
    row: Cells


def conversations(source: Source, records: Iterable[Record], settings: CorpusSettings) -> Iterator[Conversation]:
    quadruples: dict[tuple[str, str, str | None], list[tuple[str, str]]] = {}
    for items in _oldest_first(_grouped(source, records, settings)):
        (place, layout, row), is_log = items[0], False
        if layout.kind == "utterance":
            has_id = len(layout.fields) > 1
            if is_log := not has_id and not link_columns([item.row for item in items]):
                _require_one_conversation(items, settings, source)
            thread = _thread_of_messages(items, has_id or bool(settings.conversation_column))
        elif layout.kind == "pair" and "retrieved_query" in row and "retrieved_response" in row:
            names = (*layout.fields, "retrieved_query", "retrieved_response")
            query, response, *retrieved = (text_of(row[name], place) for name in names)
            quadruples.setdefault((query, response, _split(row)), []).append((retrieved[0], retrieved[1]))
            continue
        elif plain := _plain(row, layout, place, settings):
            yield plain
            continue
        else:
            thread = _thread_of_record(items[0], settings, source)
        for found in conversations_of(thread, source.passed_over, source.merged) or [Conversation([])]:
            yield found._replace(split=_split(row), is_log=is_log)
    for (query, response, split), pairs in quadruples.items():
        yield Conversation([query, response], split, tuple(pairs))


def _grouped(source: Source, records: Iterable[Record], settings: CorpusSettings) -> Iterator[list[_Item]]:
    """Each record alone or, where a record is one message, those of each conversation."""
    linked: dict[tuple[str, ...], list[_Item]] = {}  # a reply may stand anywhere in its file
    ended: set[tuple[str, ...]] = set()
    for name, items in groupby(_laid_out(source, records, settings), _conversation_id):
        if name is None:
            yield from ([item] for item in items)
            continue
        messages = [_as_message(item, settings, source) for item in items]
        place, layout, row = messages[0]
        if not first_of((*SPEAKERS, *NAMES), row):
            source.notes.add(_NO_SPEAKER)
        if name in linked or any(first_of(fields.PARENT_IDS, message.row) for message in messages):
            linked.setdefault(name, []).extend(messages)
        elif not all(name) or (name in ended and name and "utterance_idx" not in row):
            cause = f"{name[-1]!r} comes back after another conversation" if all(name) else "is empty"
            raise DialogymError(
                f"{place}: {layout.fields[-2]} {cause}. Give it in each row, and sort by it. If several columns "
                "name a conversation, give them all, as in --conversation-column episode,scene."
            )
        else:
            ended.add(name)
            yield messages
    yield from linked.values()


def _oldest_first(groups: Iterable[list[_Item]]) -> Iterator[list[_Item]]:
    """Some messengers export each chat from newest to oldest. One such chat among others is a clock that was set back.

    So conversations wait while more have run backwards than forwards, and are turned round if the file ends so.
    """
    waiting: list[tuple[list[_Item], list[Any]]] = []
    balance = 0
    for group in groups:
        _, layout, row = group[0]
        messages = group if layout.kind == "utterance" else row[layout.fields[0]] if layout.kind == "turns" else None
        direction = _direction([item.row for item in group] if messages is group else messages)
        balance += direction
        waiting.append((group, messages if messages and direction < 0 else []))
        if balance >= 0:
            yield from (group for group, _ in waiting)
            waiting.clear()
    for group, messages in waiting:
        messages.reverse()
        yield group


def _direction(messages: Any) -> int:
    """1 if their times rise, and -1 if they only fall. Only numbers and ISO dates count: no other date is clear."""
    is_timed = isinstance(messages, list) and len(messages) > 1 and isinstance(messages[0], dict)
    if is_timed and (name := first_of(TIMES, row_of(messages[0]))):
        for parse in (float, datetime.fromisoformat):
            with suppress(ValueError, TypeError, AttributeError):
                times: list[Any] = [parse(str(row_of(message).get(name)).strip()) for message in messages]
                return (times[0] < times[-1]) - (times[0] > times[-1] and times == sorted(times, reverse=True))
    return 0


def _laid_out(source: Source, records: Iterable[Record], settings: CorpusSettings) -> Iterator[_Item]:
    layouts: dict[tuple[str, ...], Layout | None] = {}
    for at, value in records:
        place = f"{source}, {at}"
        if not isinstance(value, dict):
            yield _Item(place, Layout("turns", ("messages",)), {"messages": value})
            continue
        if len(row := row_of(value)) < len(value):
            fields.require_distinct(place, map(field_name, value))
        if (names := tuple(row)) not in layouts:
            layouts[names] = fields.layout_of(names, settings)
        layout = layouts[names]
        if (not layout or layout.kind != "pair") and tree_in(row):
            layout = Layout("tree", ("replies",))
        elif layout and layout.kind == "utterance" and _has_list_of_turns(row, layout.fields[-1], settings):
            layout = Layout("turns", layout.fields[-1:])
        if not layout or (
            settings.label_column not in ("", NO_COLUMN) and field_name(settings.label_column) not in row
        ):
            raise fields.unknown_fields(place, value, settings)
        source.facts.setdefault("fields", " and ".join(layout.fields))
        yield _Item(place, layout, row)


def _has_list_of_turns(row: Cells, field: str, settings: CorpusSettings) -> bool:
    """Whether a field that could be one message's text is a whole conversation."""
    if not (field == "content" or settings.turns_column) or first_of(SPEAKERS, row, settings.speaker_column):
        return False
    return isinstance(turns := listed(row[field]), list) and all(isinstance(t, str | dict | list) for t in turns)


def _conversation_id(item: _Item) -> tuple[str, ...] | None:
    """None, unless the record is one message."""
    if item.layout.kind != "utterance":
        return None
    return tuple(text_of(item.row[field], item.place) for field in item.layout.fields[:-1])


def _split(row: Cells) -> str | None:
    return split_named(str(row[name])) if (name := first_of(fields.SPLITS, row)) else None


def _plain(row: Cells, layout: Layout, place: str, settings: CorpusSettings) -> Conversation | None:
    """Bare texts need no thread. Most large corpora are such, and it would double the time to read them."""
    if layout.kind == "tree" or len(row) > len(layout.fields) + ("split" in row) or settings.label_column:
        return None
    if layout.kind == "pair":
        texts, queries = [row[field] for field in layout.fields], (0,)
        if not {*fields.EARLIER, "candidates"}.isdisjoint(layout.fields) or any(map(messages_in, map(listed, texts))):
            return None
    else:
        texts, queries = row[layout.fields[0]], None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return None
    return Conversation([text_of(text, place) for text in texts], _split(row), queries=queries)


def _thread_of_record(item: _Item, settings: CorpusSettings, source: Source) -> list[Utterance]:
    """Of a pair, a list of turns or a tree. A rejected reply is in it too, as one that is not good."""
    place, layout, cells = item
    if layout.kind == "tree":
        return thread_of_tree(tree_in(cells) or cells, place)
    row = Row(place, cells, settings)
    thread = row.thread()
    rejected = row.rejected(thread)
    if thread and _is_labelled_bad(cells, layout, settings, source):
        ends = [end for end, message in enumerate(thread, 1) if message.role == "assistant"] or [len(thread)]
        for message in last_reply(thread[: ends[-1]]):
            message.is_good = False
    return thread + rejected


def _is_labelled_bad(row: Cells, layout: Layout, settings: CorpusSettings, source: Source) -> bool:
    """False always says so. 0 may be a class, but for the fields of KTO and of response selection."""
    name = first_of(fields.LABELS, row, settings.label_column)
    if not name or settings.label_column == NO_COLUMN or not is_no(row[name]):
        return False
    if settings.label_column or name != "label" or str(row[name]).strip().isalpha():
        return True
    is_verdict = layout.fields[0] == "context" or layout.fields[-1] == "completion"
    source.notes.add(_DROPPED_ZEROS if is_verdict else _KEPT_ZEROS)
    return is_verdict


def _as_message(item: _Item, settings: CorpusSettings, source: Source) -> _Item:
    """With its text, its speaker and its label under the usual names, whichever columns the flags chose."""
    place, layout, row = item
    text = row[layout.fields[-1]]
    message = {name: value for name, value in row.items() if name not in fields.TEXTS and name != "meta"}
    if settings.speaker_column:
        message = {name: value for name, value in message.items() if name not in (*SPEAKERS, *NAMES)}
        message["speaker"] = row[field_name(settings.speaker_column)]
    if settings.label_column:
        message |= {"label": None, "deleted": _is_labelled_bad(row, layout, settings, source)}
    message["content"] = text.replace("_comma_", ",") if isinstance(text, str) else text
    return _Item(place, layout, message)


def _thread_of_messages(messages: Sequence[_Item], is_one_conversation: bool = True) -> list[Utterance]:
    """In the order of their numbers, if they have some. Where EmpatheticDialogues skips one, there is no pair."""
    rows = [(place, row) for place, _, row in messages]
    order = next((key for key in TURN_NUMBERS if all(str(row.get(key)).strip().isdecimal() for _, row in rows)), None)
    if not order or len(messages[0].layout.fields) == 1:  # with no id, numbers that start again would be shuffled
        return thread_of_rows(rows, is_one_conversation)
    rows.sort(key=lambda item: int(item[1][order]))
    ordered = rows[:1]
    for (_, before), (place, row) in pairwise(rows):
        is_gap = order == "utterance_idx" and int(row[order]) != int(before[order]) + 1
        ordered += [(place, {}), (place, row)] if is_gap else [(place, row)]
    return thread_of_rows(ordered)


def _require_one_conversation(messages: Sequence[_Item], settings: CorpusSettings, source: Source) -> None:
    """Refuses a table in which another column, such as `Scene_ID`, seems to tell conversations apart."""
    if settings.conversation_column:
        return
    for name in messages[0].row:
        if name not in TURN_NUMBERS and (name in _OF_A_MESSAGE or not _NAME_OF_A_GROUP.search(name)):
            continue
        if any(is_empty(message.row.get(name)) for message in messages):
            continue
        runs = [value for value, _ in groupby(str(message.row[name]) for message in messages)]
        if name in TURN_NUMBERS:
            if len(set(runs)) < len(runs) and all(map(str.isdecimal, runs)):
                raise DialogymError(f"{source}: its {name} starts again, so it has several conversations. {_NAME_THEM}")
        elif 1 < len(runs) < len(messages) and (2 * len(set(runs)) > len(runs) or "scene" in name):
            raise DialogymError(
                f"{source} has no known column of conversations, and {name} looks like one. Give "
                f"--conversation-column {name}, or --conversation-column {NO_COLUMN} if it is all one conversation."
            )
    source.notes.add(_ONE_CONVERSATION)
