"""From a user's files to conversations, and the built-in corpus."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby, islice, pairwise, takewhile
from pathlib import Path
from typing import Any

import chitchat_dataset

from dialogym.corpus import messages as known
from dialogym.corpus import records, sources
from dialogym.corpus.conversation import BAD, Conversation, Utterance, conversations_of, split_named, split_of
from dialogym.corpus.dialogues import split_thought
from dialogym.corpus.messages import NAMES, SPEAKERS, TURN_NUMBERS, field_name, first_of, row_of, text_of, tree_in
from dialogym.corpus.records import SEPARATORS, Header, Record
from dialogym.corpus.rows import NO_COLUMN, Flags, Layout, Row, layout_of
from dialogym.corpus.sources import CONVERT, ENDINGS, Input, Source, inputs_at, name_of
from dialogym.errors import DialogymError
from dialogym.progress import SILENT
from dialogym.settings import CorpusSettings

BUILT_IN = "chitchat-dataset"
"""The name by which `--data` adds the built-in corpus to others."""
_SAMPLE_ROWS = 200  # how many rows tell whether a column has names
_FIRST_ITEMS = 20  # a messenger's export may start with notices that have no speaker
_QUADRUPLE = ("query", "response", "retrieved_query", "retrieved_response")
_BY_NUMBER = "Without a header, give the columns' numbers: --query-column 1 --response-column 2."
_NO_SUCH_COLUMN = (
    "A file that has a message in each row and no column of {0}s is read {1}. If it has such a column, name it by "
    "--{0}-column."
)
_ZEROS = {
    False: "Some rows have the label 0, and are kept, since a number may be a class. If 0 marks a bad reply, "
    "give --label-column label.",
    True: "Replies with the label 0 are left out as bad. If 0 means something else, give --label-column none.",
}
_NAME_OF_A_GROUP = re.compile(
    r"(id|_no|_number)$|^(call|case)$|scene|episode|session|thread|channel|chat|conv|dialog|room|meeting|ticket|interview"
)
_OF_A_MESSAGE = {*SPEAKERS, *NAMES, *known.MESSAGE_IDS, *known.PARENT_IDS, *known.TIMES}


def read_conversations(settings: CorpusSettings, note: Callable[[str], None] = SILENT.note) -> Iterator[Conversation]:
    """`note` gets the readers' notes, once all is read."""
    yield from built_in_conversations(settings)
    for item in (inputs := find_inputs(settings)):
        yield from conversations_in(item, settings)
    for text in notes_of(inputs):
        note(text)


def notes_of(inputs: Sequence[Input]) -> list[str]:
    """Each once, however many files it holds for."""
    return sorted({note for item in inputs for note in item[0].notes})


def built_in_conversations(settings: CorpusSettings) -> Iterator[Conversation]:
    """None, if `--data` is given and does not name it."""
    if settings.data and BUILT_IN not in settings.data:
        return
    was_on = gc.isenabled()
    gc.disable()  # the file has many small objects, which it would search again and again as they are made
    try:
        chats = [[turn.strip() for turn in turns] for turns in chitchat_dataset.ConversationDataset()]
    finally:
        if was_on:
            gc.enable()
    yield from map(Conversation, chats)


def find_inputs(settings: CorpusSettings, passed_over: dict[str, str] | None = None) -> list[Input]:
    """What `--data` names, with each folder and zip replaced by the corpus files in it."""
    found: dict[Input, None] = {}
    for path in (Path(name).expanduser() for name in settings.data if name != BUILT_IN):
        if not path.exists():
            raise DialogymError(f"There is no corpus at {path}. Check the path given to --data.")
        skipped = {} if passed_over is None else passed_over
        found |= dict.fromkeys(inputs_at(path, settings.encoding, settings.format, skipped))
    alone = [item[0] for item in found if len(item) == 1]
    if settings.format == "parallel" and len(alone) % 2 == 0:
        return [*(item for item in found if len(item) == 2), *zip(alone[::2], alone[1::2], strict=True)]
    return list(found)


def conversations_in(item: Input, settings: CorpusSettings) -> Iterator[Conversation]:
    first, found = item[0], False
    split = split_of(first.name) or split_of(first.file)
    for conversation in (whole.without_deleted(first.passed_over) for whole in _read(item, settings)):
        if "<" in "".join(conversation.turns):  # a model's reasoning is no part of its turn
            conversation = conversation._replace(turns=[split_thought(turn)[1] for turn in conversation.turns])
        found = found or bool(conversation.pair_starts("consecutive"))
        yield conversation if conversation.split or not split else conversation._replace(split=split)
    if not found:
        counts = ", ".join(f"{n:,} {kind}" for kind, n in (first.passed_over + first.merged).items())
        raise DialogymError(f"{name_of(item)} is empty: it holds no pair{counts and ', only '}{counts}.")


def _read(item: Input, settings: CorpusSettings) -> Iterator[Conversation]:
    first, flags = item[0], Flags.of(settings)
    kind: str | None = settings.format
    if kind == "auto" and (kind := records.format_of(first)) in ("tsv", None):
        kind = sources.plain_format(item) if kind or len(item) == 2 else None
    if not kind:
        raise DialogymError(f"Cannot tell the format of {first}. Give --format, or an ending: {', '.join(ENDINGS)}.")
    first.facts["format"] = kind
    if (kind in ("cornell", "parallel")) != (len(item) == 2):
        need = "movie_lines.txt and movie_conversations.txt in one folder" if kind == "cornell" else "two files"
        raise DialogymError(f"{name_of(item)}: the format {kind} takes {need if len(item) == 1 else 'one file'}.")
    if kind in ("dailydialog", "parlai"):
        return sources.read_parlai(first) if kind == "parlai" else sources.read_dailydialog(first)
    if kind in ("cornell", "parallel"):
        return sources.read_cornell(*item) if kind == "cornell" else sources.read_parallel(*item)
    if kind in ("jsonl", "parquet", "arrow"):
        found = records.json_lines_records(first) if kind == "jsonl" else records.arrow_records(first, kind)
        return _conversations(first, found, flags)
    return _read_json(first, flags) if kind == "json" else _read_table(first, settings, kind)


def _read_table(source: Source, settings: CorpusSettings, kind: str) -> Iterator[Conversation]:
    """`kind` is `tsv`, `csv` or `quadruples`."""
    flags, given = Flags.of(settings), settings.delimiter.replace("\\t", "\t")

    def used(names: tuple[str, ...]) -> tuple[str, ...]:
        layout = layout_of(names, flags)
        # In a TSV with no header, a turn such as "Dialogue" could pass for one.
        if layout.turns and not (layout.message or kind == "csv" or flags.turns or {"chosen", "rejected"} <= {*names}):
            return ()
        return (*layout.fields, *(name for name in SPEAKERS if layout.message and name in names))

    header: Header | None
    if len(columns := flags.names()) > 1 and all(column.isdecimal() and len(column) < 5 for column in columns):
        separator = given or (_separator(source) if kind == "csv" else "\t")
        header = Header(0, separator, [str(n + 1) for n in range(max(map(int, columns)))])
    elif not (header := records.find_header(source, used, kind, given, _BY_NUMBER)):
        if (kind == "csv" or columns) and (first := source.first_lines(1)):
            raise DialogymError(f"{_unknown_fields(f'{source}, its header', [first[0].strip()], flags)} {_BY_NUMBER}")
        return _without_header(source, given or "\t", settings.format)
    source.facts["cells split by"] = SEPARATORS.get(header.separator, header.separator)
    return _conversations(source, records.table_records(source, header, kind), flags)


def _separator(source: Source) -> str:
    """Of a CSV without a header."""
    lines = source.first_lines(records.TITLE_LINES)
    found = [mark for mark in SEPARATORS if all(len(records.cells_of(line, mark)) > 1 for line in lines)]
    if lines and len(found) > 1:
        raise DialogymError(f"{source}: each line has {' and '.join(SEPARATORS[m] for m in found)}. Give --delimiter.")
    return found[0] if found else ","


def _without_header(source: Source, separator: str, asked_for: str) -> Iterator[Conversation]:
    def rows() -> records.Rows:
        return ((n, [cell.strip() for cell in cells]) for n, cells in records.raw_rows(source.lines(), separator))

    if asked_for == "auto":
        records.require_only_turns(source, [cells for _, cells in islice(rows(), _SAMPLE_ROWS)])
    odd = next((number for number, cells in rows() if len(cells) != 4), None)
    if asked_for == "quadruples" and odd:
        raise DialogymError(f"{source}, line {odd}: a quadruple has four cells.")
    if not odd and asked_for != "tsv":
        source.facts["format"] = "quadruples"
        found = ((f"line {number}", dict(zip(_QUADRUPLE, cells, strict=True))) for number, cells in rows())
        yield from _conversations(source, found, Flags())
        return
    source.facts["fields"] = "no header, so each cell is a turn"
    for number, cells in rows():
        if len(cells) < 2:
            raise DialogymError(
                f"{source}, line {number}: expected a query and a response with a tab between them. "
                f"Is it of another kind, such as a messenger's export? {CONVERT}"
            )
        yield Conversation(cells)


def _read_json(source: Source, flags: Flags) -> Iterator[Conversation]:
    """A list of records, an object of them, an object of lists such as one for each split, or else one record."""

    def layout(item: Any) -> Layout:
        return layout_of(tuple(row_of(item)), flags) if isinstance(item, dict) else Layout()

    def is_bare_message(item: Any) -> bool:
        """One that names no conversation, so that the list which holds it is one."""
        if len(columns := layout(item).message) != 1 or tree_in(row := row_of(item)):
            return False
        return bool(first_of(SPEAKERS, row)) or not isinstance(row[columns[0]], list)

    def has_records(items: Any) -> bool:
        first = items[0] if isinstance(items, list) and items else None
        is_record = isinstance(first, dict) and (bool(layout(first).fields) or not first_of(SPEAKERS, row_of(first)))
        return (is_record or isinstance(first, list)) and not any(map(is_bare_message, items[:_FIRST_ITEMS]))

    groups: dict[str, Iterable[Record]] = {}
    fields = layout(value := records.json_value(source)).fields
    if isinstance(value, dict):
        value = records.rows_of_table(value, bool(fields) and fields != (layout(value).turns,))
    if isinstance(value, list) and (has_records(value) or all(map(is_bare_message, value))):
        groups = {"": records.numbered(value)}
    elif isinstance(value, dict) and not tree_in(row := row_of(value)):
        is_chat = fields and isinstance(turns := row[fields[0]], list) and not has_records(turns) and turns
        lists = {} if is_chat else {key: items for key, items in value.items() if has_records(items)}
        groups = {key: records.numbered(items, f" of {key!r}") for key, items in lists.items()}
        if value and not (groups or fields) and all(isinstance(item, list | dict) for item in value.values()):
            groups = {"": ((f"item {key!r}", item) for key, item in value.items())}
    for key, items in (groups or {"": records.numbered([value])}).items():
        for found in _conversations(source, items, flags):
            yield found._replace(split=found.split or split_named(key), is_log=found.is_log or not groups)


def _conversations(source: Source, items: Iterable[Record], flags: Flags) -> Iterator[Conversation]:
    quadruples: dict[tuple[str, str, str | None], list[tuple[str, str]]] = {}
    for rows in _oldest_first(_grouped(source, _rows(source, items, flags), flags)):
        row, is_log = rows[0], False
        cells, layout = row.values, row.layout
        split = split_named(str(cells[name])) if (name := first_of(known.SPLITS, cells)) else None
        if layout.message:
            if is_log := len(layout.message) == 1 and not known.link_columns([row.values for row in rows]):
                _require_one_conversation(source, rows, flags)
            thread = _thread_of_messages(rows, bool(flags.conversation))
        elif not layout.fields:
            thread = known.thread_of_tree(tree_in(cells) or cells, row.place)
        elif not layout.turns and "retrieved_query" in cells and "retrieved_response" in cells:
            query, response, *found = (text_of(cells[name], row.place) for name in (*layout.fields, *_QUADRUPLE[2:]))
            quadruples.setdefault((query, response, split), []).append((found[0], found[1]))
            continue
        elif not flags.label and (texts := _bare_texts(row)):
            yield Conversation(texts, split, queries=None if layout.turns else (0,))
            continue
        else:
            thread = _thread_of_record(source, row, flags)
        for conversation in conversations_of(thread, source.passed_over, source.merged) or [Conversation([])]:
            yield conversation._replace(split=split, is_log=is_log)
    for (query, response, split), pairs in quadruples.items():
        yield Conversation([query, response], split, tuple(pairs))


def _rows(source: Source, items: Iterable[Record], flags: Flags) -> Iterator[Row]:
    """One that nests a whole tree has no layout."""
    name = str(source)
    for place, value in items:
        row = Row(f"{name}, {place}", value if isinstance(value, dict) else {"messages": value}, flags)
        if not isinstance(value, dict):
            row.layout = Layout(turns="messages")
        elif row.layout.fields != row.layout[:2] and tree_in(row.values):
            row.layout = Layout()
        elif not row.layout.fields or not (flags.label in ("", NO_COLUMN) or field_name(flags.label) in row.values):
            raise DialogymError(_unknown_fields(row.place, value, flags))
        if isinstance(value, dict) and "fields" not in source.facts:
            source.facts["fields"] = " and ".join(row.layout.fields) or "replies"
        yield row


def _unknown_fields(place: str, names: Iterable[str], flags: Flags) -> str:
    wanted = " and ".join(f'"{name}"' for name in flags.names())
    wanted = wanted or '"query" and "response", a list of turns, or "speaker" and "text"'
    return (
        f"{place}: expected {wanted}, and found {', '.join(map(repr, names)) or 'nothing':.200}. "
        "Name the right ones by --query-column and --response-column, or by --turns-column. Where each row is one "
        "message, --turns-column names its text, beside --speaker-column and --conversation-column."
    )


def _grouped(source: Source, rows: Iterable[Row], flags: Flags) -> Iterator[list[Row]]:
    """Each row alone or, where a row is one message, those of each conversation."""

    def conversation(row: Row) -> tuple[str, ...] | None:
        columns = row.layout.message
        return tuple(text_of(row.values[name], row.place) for name in columns[:-1]) if columns else None

    linked: dict[tuple[str, ...], list[Row]] = {}  # a reply may stand anywhere in its file
    ended: set[tuple[str, ...]] = set()
    for name, group in groupby(rows, conversation):
        if name is None:
            yield from ([row] for row in group)
            continue
        first, *_ = messages = [_as_message(source, row, flags) for row in group]
        if not first_of((*SPEAKERS, *NAMES), first.values):
            source.notes.add(_NO_SUCH_COLUMN.format("speaker", "with each row as a turn"))
        if name in linked or any(first_of(known.PARENT_IDS, row.values) for row in messages):
            linked.setdefault(name, []).extend(messages)
        elif not all(name) or (name in ended and name and "utterance_idx" not in first.values):
            cause = f"{name[-1]!r} comes back after another conversation" if all(name) else "is empty"
            raise DialogymError(
                f"{first.place}: {first.layout.message[-2]} {cause}. Give it in each row, and sort by it. If several "
                "columns name a conversation, give them all, as in --conversation-column episode,scene."
            )
        else:
            ended.add(name)
            yield messages
    yield from linked.values()


def _as_message(source: Source, row: Row, flags: Flags) -> Row:
    """With its text, its speaker and its label under the usual names, whichever columns the flags chose."""
    text, unused = row.values[row.layout.message[-1]], {*known.TEXTS, *((*SPEAKERS, *NAMES) if flags.speaker else ())}
    cells = {name: cell for name, cell in row.values.items() if name not in unused and name != "meta"}
    cells |= {"speaker": row.values[field_name(flags.speaker)]} if flags.speaker else {}
    cells |= {"label": None, "deleted": _is_labelled_bad(source, row, flags)} if flags.label else {}
    row.values = cells | {"content": text.replace("_comma_", ",") if isinstance(text, str) else text}
    return row


def _oldest_first(groups: Iterable[list[Row]]) -> Iterator[list[Row]]:
    """Some messengers export each chat from newest to oldest. One such chat among others is a clock that was set back.

    So conversations wait while more have run backwards than forwards, and are turned round if the file ends so.
    """
    waiting: list[tuple[list[Row], list[Any]]] = []
    balance = 0
    for group in groups:
        layout = group[0].layout
        messages: Any = group if layout.message else group[0].values.get(layout.turns or "")
        balance += (direction := _direction([row.values for row in group] if layout.message else messages))
        waiting.append((group, messages if direction < 0 else []))
        if balance >= 0:
            yield from (group for group, _ in waiting)
            waiting.clear()
    for group, messages in waiting:
        messages.reverse()
        yield group


def _direction(messages: Any) -> int:
    """1 if their times rise, and -1 if they only fall. Only numbers and ISO dates count: no other date is clear."""
    is_timed = isinstance(messages, list) and len(messages) > 1 and isinstance(messages[0], dict)
    if is_timed and (name := first_of(known.TIMES, row_of(messages[0]))):
        for parse in (float, datetime.fromisoformat):
            with suppress(ValueError, TypeError, AttributeError):
                times: list[Any] = [parse(str(row_of(message).get(name)).strip()) for message in messages]
                return (times[0] < times[-1]) - (times[0] > times[-1] and times == sorted(times, reverse=True))
    return 0


def _bare_texts(row: Row) -> list[str] | None:
    """Those of a row that has no more. Most large corpora are such, and a thread would double the time to read them."""
    cells, names = row.values, row.layout.fields
    texts = cells[names[0]] if row.layout.turns else [cells[name] for name in names]
    if len(cells) > len(names) + ("split" in cells) or not {*known.EARLIER, "candidates"}.isdisjoint(names):
        return None
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        return None
    is_spelled = not row.layout.turns and any(known.messages_in(known.listed(text)) for text in texts)
    return None if is_spelled else [text_of(text, row.place) for text in texts]


def _thread_of_record(source: Source, row: Row, flags: Flags) -> list[Utterance]:
    """Of a pair or a list of turns. A label is about the last reply, which may be several messages."""
    source.passed_over[BAD] += bool(row.thread(rejected=True))
    if (thread := row.thread()) and _is_labelled_bad(source, row, flags):
        last = next((message for message in reversed(thread) if message.role == "assistant"), thread[-1])
        own = takewhile(lambda m: not m.is_context and m.role in ("assistant", "aside"), last.earlier())
        for message in (last, *own):
            message.is_good = False
    return thread


def _is_labelled_bad(source: Source, row: Row, flags: Flags) -> bool:
    """False always says so. 0 may be a class, but for the fields of KTO and of response selection."""
    name = first_of(("label", "kto_tag"), row.values, flags.label)
    if not name or flags.label == NO_COLUMN or not known.is_no(row.values[name]):
        return False
    if flags.label or name != "label" or str(row.values[name]).strip().isalpha():
        return True
    is_verdict = row.layout.fields[0] == "context" or row.layout.fields[-1] == "completion"
    source.notes.add(_ZEROS[is_verdict])
    return is_verdict


def _thread_of_messages(messages: Sequence[Row], is_named: bool) -> list[Utterance]:
    """In the order of their numbers, if they have some. Where EmpatheticDialogues skips one, there is no pair."""
    rows, has_id = [(row.place, row.values) for row in messages], len(messages[0].layout.message) > 1
    order = next((key for key in TURN_NUMBERS if all(str(row.get(key)).strip().isdecimal() for _, row in rows)), None)
    if not (order and has_id):  # with no id, numbers that start again would be shuffled
        return known.thread_of_rows(rows, has_id or is_named)
    rows.sort(key=lambda item: int(item[1][order]))
    ordered = rows[:1]
    for (_, before), (place, row) in pairwise(rows):
        is_gap = order == "utterance_idx" and int(row[order]) != int(before[order]) + 1
        ordered += [(place, {}), (place, row)] if is_gap else [(place, row)]
    return known.thread_of_rows(ordered)


def _require_one_conversation(source: Source, rows: Sequence[Row], flags: Flags) -> None:
    """Refuses a table in which another column, such as `Scene_ID`, seems to tell conversations apart."""
    if flags.conversation:
        return
    for name in rows[0].values:
        is_suspect = name in TURN_NUMBERS or (name not in _OF_A_MESSAGE and _NAME_OF_A_GROUP.search(name))
        if not is_suspect or any(known.is_empty(row.values.get(name)) for row in rows):
            continue
        runs = [value for value, _ in groupby(str(row.values[name]) for row in rows)]
        if name in TURN_NUMBERS and len(set(runs)) < len(runs) and all(map(str.isdecimal, runs)):
            raise DialogymError(f"{source}: {name} starts again. Name the conversations by --conversation-column.")
        if name not in TURN_NUMBERS and 1 < len(runs) < len(rows) and (2 * len({*runs}) > len(runs) or "scene" in name):
            raise DialogymError(
                f"{source} has no known column of conversations, and {name} looks like one. Give "
                f"--conversation-column {name}, or --conversation-column {NO_COLUMN} if it is all one conversation."
            )
    source.notes.add(_NO_SUCH_COLUMN.format("conversation", "as one conversation"))
