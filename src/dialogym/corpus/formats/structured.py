"""JSON, JSON Lines, Parquet and Arrow."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dialogym.corpus.conversation import Conversation, split_named
from dialogym.corpus.formats.fields import SPEAKERS, Layout, first_of, layout_of
from dialogym.corpus.formats.messages import is_message, row_of, tree_in
from dialogym.corpus.formats.records import Record, conversations
from dialogym.corpus.formats.source import Source
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

MOST_NESTING = 100
MOST_JSON_SIZE = 2_000_000_000
"""A JSON file is read whole. The other formats are streamed, and have no such limit."""
_FIRST_ITEMS = 20  # a messenger's export may start with notices that have no speaker


def json_lines_records(source: Source, lines: Iterable[tuple[int, str]] | None = None) -> Iterator[Record]:
    """`lines` are those of a stream that has been begun."""
    return ((f"line {n}", _parsed(line, source, n)) for n, line in lines or source.lines() if line.strip())


def json_value(source: Source) -> Any:
    """An empty file is an empty list."""
    if source.is_larger(MOST_JSON_SIZE):
        raise DialogymError(f"{source} is past the limit of {MOST_JSON_SIZE / 1e9:g} GB for JSON. Use JSON Lines.")
    text = "".join(line for _, line in source.lines(MOST_JSON_SIZE))
    return [] if not text or text.isspace() else _parsed(text, source, 1)


def _numbered(items: Any, of: str = "") -> Iterator[Record]:
    return ((f"item {number}{of}", item) for number, item in enumerate(items, 1))


def read_json(source: Source, settings: CorpusSettings) -> Iterator[Conversation]:
    value = json_value(source)
    if isinstance(value, dict):
        layout = _layout(value, settings)
        value = _rows_of_table(value, bool(layout and layout.kind != "turns"))
    groups = _groups(value, settings)
    for key, records in groups or [("", _numbered([value]))]:
        for conversation in conversations(source, records, settings):
            split, is_log = conversation.split or split_named(key), conversation.is_log or not groups
            yield conversation._replace(split=split, is_log=is_log)


def _layout(item: Any, settings: CorpusSettings) -> Layout | None:
    return layout_of(row_of(item), settings) if isinstance(item, dict) else None


def _groups(value: Any, settings: CorpusSettings) -> list[tuple[str, Iterator[Record]]]:
    """Of a list of records, an object of them, or an object of lists, such as one for each split.

    There are none if the file is one record.
    """

    def is_bare_message(item: Any) -> bool:
        """One that names no conversation, so that the list which holds it is one."""
        layout = _layout(item, settings)
        if not layout or layout.kind != "utterance" or len(layout.fields) > 1:
            return False
        row = row_of(item)
        return not tree_in(row) and bool(first_of(SPEAKERS, row) or not isinstance(row[layout.fields[0]], list))

    def holds_records(items: Any) -> bool:
        if not isinstance(items, list) or not items or not isinstance(items[0], list | dict):
            return False
        is_turn = (
            isinstance(items[0], dict) and first_of(SPEAKERS, row_of(items[0])) and not _layout(items[0], settings)
        )
        return not is_turn and not any(map(is_bare_message, items[:_FIRST_ITEMS]))

    if isinstance(value, list):
        is_table = not value or holds_records(value) or all(map(is_bare_message, value))
        return [("", _numbered(value))] if is_table else []
    if not isinstance(value, dict) or tree_in(row := row_of(value)):
        return []
    layout = _layout(value, settings)
    if layout and isinstance(turns := row[layout.fields[0]], list) and any(map(is_bare_message, turns[:_FIRST_ITEMS])):
        return []
    if lists := [(key, _numbered(items, f" of {key!r}")) for key, items in value.items() if holds_records(items)]:
        return lists
    if value and not layout and all(isinstance(item, list | dict) for item in value.values()):
        return [("", ((f"item {key!r}", item) for key, item in value.items()))]
    return []


def rows_in_memory(rows: Any, columns: Sequence[str], name: object = "The list") -> Iterator[Record]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame gives its columns' names, not its rows
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping):
        is_row = bool(first_of(columns, row_of(rows)))
        rows = _rows_of_table(dict(rows), is_row)
        if isinstance(rows, dict) and (is_row or len(rows) == 1):
            rows = [rows] if is_row else next(iter(rows.values()))
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        found = f"the keys {', '.join(map(repr, rows))}" if isinstance(rows, Mapping) else repr(rows)
        raise DialogymError(f"{name}: expected a list of rows, and found {found:.100}. Give one list, or one split.")
    return _numbered(rows)


def _rows_of_table(table: dict[str, Any], has_known_columns: bool) -> Any:
    """Where it is a table by columns, as pandas and Hugging Face write them. Anything else stays as it is."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if not has_known_columns or not all(isinstance(cells, list | dict) for cells in table.values()):
        return table
    if any(is_message(cells[0]) for cells in table.values() if isinstance(cells, list) and cells):
        return table  # one record, whose fields are lists of messages
    columns = [cells if isinstance(cells, dict) else dict(enumerate(cells)) for cells in table.values()]
    return [dict(zip(table, (cells.get(row) for cells in columns), strict=True)) for row in max(columns, key=len)]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise KeyError(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parsed(text: str, source: Source, first_line: int) -> Any:
    try:
        level = [value := _DECODER.decode(text)]
        for _ in range(MOST_NESTING if text.count("[") + text.count("{") > MOST_NESTING else 0):
            inner = (item for part in level for item in (part.values() if isinstance(part, dict) else part))
            level = [item for item in inner if isinstance(item, list | dict)]
        if level and level[0] is not value:
            raise RecursionError
    except KeyError as error:
        raise DialogymError(f"{source}, line {first_line}: two keys are called {error}. Rename one.") from None
    except RecursionError:
        raise DialogymError(f"{source}, line {first_line}: it nests past the limit of {MOST_NESTING} levels.") from None
    except ValueError as error:
        line = first_line + min(getattr(error, "lineno", 1) - 1, text.rstrip().count("\n"))
        raise DialogymError(f"{source}, line {line}: not valid JSON ({getattr(error, 'msg', error)}).") from None
    return value


def arrow_records(source: Source, kind: str) -> Iterator[Record]:
    """`kind` is `parquet`, or `arrow` for the files that `datasets` writes by `save_to_disk`."""
    import pyarrow.parquet  # slow to import

    with source.binary() as stream:
        try:
            is_parquet = kind == "parquet"
            batches = (
                pyarrow.parquet.ParquetFile(stream).iter_batches(4096)
                if is_parquet
                else pyarrow.ipc.open_stream(stream)
            )
            number = 0
            for batch in batches:
                encoded = [column for column in batch.schema if _has_json(column)]
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", row | {column.name: _decoded(row[column.name], column) for column in encoded}
        except (pyarrow.ArrowException, json.JSONDecodeError, RecursionError) as error:
            raise DialogymError(f"{source} is not a readable {kind.title()} file: {error}") from error


def _is_json(field: Any) -> bool:
    """`datasets` stores values of uneven shape as JSON text. PyArrow before 19 has that type's name in the metadata."""
    name = (
        getattr(field.type, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    return name == "arrow.json"


def _has_json(field: Any) -> bool:
    return _is_json(field) or any(_has_json(field.type.field(n)) for n in range(field.type.num_fields))


def _decoded(value: Any, field: Any) -> Any:
    if isinstance(value, str) and _is_json(field):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _decoded(item, field.type.field(name)) for name, item in value.items()}
    return [_decoded(item, field.type.field(0)) for item in value] if isinstance(value, list) else value
