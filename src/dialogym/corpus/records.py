"""The formats that hold records: CSV and TSV, JSON and JSON Lines, Parquet and Arrow."""

import csv
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any, NamedTuple

import regex

from dialogym.corpus import messages as known
from dialogym.corpus.messages import field_name
from dialogym.corpus.sources import CONVERT, ENDINGS, MOST_CHARACTERS, STDIN, Lines, Source, inputs_at
from dialogym.errors import DialogymError

MOST_NESTING = 100
MOST_JSON_SIZE = 2_000_000_000
"""A JSON file is read whole. The other formats are streamed, and have no such limit."""
SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
TITLE_LINES = 20
"""How far down a header is looked for."""
_QUOTED_LINES = 200  # how far on the end of a TSV's quoted cell is looked for
_CONVERSIONS = {
    **dict.fromkeys((".xlsx", ".xls", ".xlsm", ".ods", ".numbers"), "Save the sheet as CSV, in UTF-8."),
    **dict.fromkeys((".yaml", ".yml", ".toml", ".xml", ".pkl", ".pickle"), "Convert it to JSON or JSON Lines."),
    **dict.fromkeys((".html", ".htm", ".docx", ".doc", ".pdf", ".db", ".sqlite", ".mbox"), CONVERT),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst"), "Unpack it."),
}
_JSON_START = regex.compile(r"""\s*(\[\s*)?(\{\s*(("[^"]*"|'\w+')\s*:|$)|(?<=\[)\s*("[^"]*"\s*[],]|$))""")
_RULE = regex.compile(r"\|?( *:?-{3,}:? *\|)+( *:?-{3,}:?)?\s*")  # under the header of a Markdown table
# A spreadsheet splits cells by semicolons where it writes decimal commas. Among tabs, 1,234 could be a thousand.
_DECIMAL = r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*"
_DECIMALS = {";": regex.compile(_DECIMAL), "\t": regex.compile(rf"(?!\s*-?[1-9]\d{{0,2}},\d{{3}}\s*$){_DECIMAL}")}
# Cells that are no turn.
_NUMBER, _ID = regex.compile(r"-?\d+([.,]\d+)?"), regex.compile(r"[A-Za-z]?\d+")
_TIME = regex.compile(r"\d:\d\d|\d[-/.]\d\d?[-/.]\d|\b(19|20)\d\d\b")
_NAME = regex.compile(
    r"(?!(?i:hi|hello|hey|bye|goodbye|thanks|yes|no|ok|okay|why|what|help|你好|谢谢|再见)$)"
    r"(\p{Han}{1,3}|[<@]?(?:[^\W\p{Han}]|[-|^#]){1,24}[>:]?|\p{Lu}[\w.']*( [\p{Lu}\d][\w']*){1,2}:?)"
)
_LABEL = regex.compile(r"(?i)yes|no|[\p{L}_-]{1,24} [\p{L}_-]{1,24}")
_KNOWN_NAMES = frozenset([*known.QUERIES, *known.RESPONSES, "source", "id", "label"])

csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))

Record = tuple[str, Any]
"""A place, such as "line 3", and the value there."""
Rows = Iterator[tuple[int, list[str]]]
"""The cells of each row that is not empty, after the number of its first line."""


def read_rows(
    source: str | os.PathLike[str] | Iterable[Any], columns: Sequence[str], as_texts: bool = False
) -> Iterator[Record]:
    """Each row after its place, from a file, a folder, a list, or `-` for standard input.

    A table's header is the line that has one of `columns`. A file whose name says nothing is JSON Lines, and a score
    loses its decimal comma. With `as_texts`, such a file has a text on each line, and cells stay as they are written.
    """
    if not isinstance(source, str | os.PathLike):
        yield from ((f"The list, {place}", row) for place, row in _rows_in(source, columns, "The list"))
        return
    if (path := Path(source).expanduser()) != STDIN and not os.path.exists(path):
        raise DialogymError(f"There is no file {source!s:.200}. Give a file's path, or from Python a list.")
    has_files = path.is_dir() or path.suffix.lower() == ".zip"
    for (file,) in inputs_at(path, None, "jsonl", {}) if has_files else [(Source(path),)]:  # no two files pair up
        for place, row in _rows_of_file(file, columns, as_texts):
            known.require_whole_characters(json.dumps(row, ensure_ascii=False, default=str), f"{file}, {place}")
            yield f"{file}, {place}", row


def _rows_of_file(file: Source, columns: Sequence[str], as_texts: bool) -> Iterator[Record]:
    def used(names: Sequence[str]) -> list[str]:
        return [name for name in names if name in (*columns, *_KNOWN_NAMES)] if {*names} & {*columns} else []

    advice = f'Save it as .csv or .tsv, with a header that has "{columns[0]}"'
    advice += ", or as .txt with one text on each line." if as_texts else "."
    kind = None if file.ending == ".txt" else format_of(file)
    if kind == "json":
        return _rows_in(json_value(file), columns, file)
    if kind in ("parquet", "arrow"):
        return arrow_records(file, kind)
    if kind in ("csv", "tsv") and (top := file.first_lines(1)):
        if not (header := find_header(file, used, kind, "", f"If not: {advice}")):
            raise DialogymError(f"{file}, line 1: expected a header, and found {top[0].strip()!r:.100}. {advice}")
        return table_records(file, header, kind, () if as_texts else (*known.SCORES, "reward_before", "reward_after"))
    rest = (item for item in file.lines() if item[1].strip())  # opened once, since it may be a pipe
    lines = chain(first := list(islice(rest, 10)), rest)
    is_json = kind or not first or _JSON_START.match(first[0][1].strip())
    if is_json and as_texts and first and not kind:
        raise DialogymError(f"{file} holds JSON or JSON Lines, not a text on each line. End its name in .json.")
    if not is_json and _looks_like_table([line for _, line in first], columns):
        raise DialogymError(f"{file} seems to be a CSV or TSV table. {advice}")
    return ((f"line {n}", line) for n, line in lines) if as_texts and not is_json else json_lines_records(file, lines)


def _looks_like_table(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether every line has tabs, or one is a header with one of `columns` that fits the line below it."""
    for rows in ([cells_of(line, separator) for line in lines] for separator in SEPARATORS):
        headers = [rows[0], *(cells for cells, below in pairwise(rows) if len(cells) == len(below) > 1)]
        if any({*map(field_name, cells)} & {*columns, "id"} and not {*"?!"} & {*"".join(cells)} for cells in headers):
            return True
    return len(lines) > 1 and (all("\t" in line.strip() for line in lines) or bool(_RULE.fullmatch(lines[1])))


def _rows_in(rows: Any, columns: Sequence[str], name: object) -> Iterator[Record]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # a DataFrame gives its columns' names, not its rows
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping):
        rows = rows_of_table(dict(rows), is_row := not known.row_of(rows).keys().isdisjoint(columns))
        if isinstance(rows, dict) and (is_row or len(rows) == 1):
            rows = [rows] if is_row else next(iter(rows.values()))
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        found = f"the keys {', '.join(map(repr, rows))}" if isinstance(rows, Mapping) else repr(rows)
        raise DialogymError(f"{name}: expected a list of rows, and found {found:.100}. Give one list, or one split.")
    return numbered(rows)


def format_of(source: Source) -> str | None:
    """None for an ending that says nothing. One of a format that is not read gets an error that says what to do."""
    if (ending := source.ending) in _CONVERSIONS:
        raise DialogymError(f"Cannot tell the format of {source}: {ending} files are not read. {_CONVERSIONS[ending]}")
    if ending == ".jsonl" and [line.strip() for line in source.first_lines(1)] == ["["]:
        return "json"
    with suppress(ValueError, RecursionError):  # many a file of JSON Lines is named .json
        if ending == ".json" and len(lines := source.first_lines(2)) > 1 and json.loads(lines[0]) is not None:
            return "jsonl"
    return ENDINGS.get(ending)


class Header(NamedTuple):
    line: int
    """0 where the file has none, and the names are given."""
    separator: str
    names: Sequence[str]


def cells_of(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def find_header(
    source: Source, used_of: Callable[[tuple[str, ...]], Sequence[str]], kind: str, delimiter: str, advice: str
) -> Header | None:
    """The first line with names that `used_of` finds a use for. `advice` says what to do with a file that has none."""
    separators = [delimiter] if delimiter else list(SEPARATORS)
    lines, found = [line for _, line in islice(source.lines(), TITLE_LINES)], []
    for number, line in enumerate(lines, 1):
        for separator in separators if kind == "csv" or "\t" not in line else separators[:1]:
            if used := used_of(tuple(map(field_name, names := cells_of(line, separator)))):
                # A title such as "Dialogue", "Name, Value" or "Questions, answers" gives way to a header below it.
                doubt = len([*filter(None, names)]) < 2, len(used) < 2 or "value" in used, used[0].endswith("s")
                found.append((doubt, len(used), Header(number, separator, names)))
    if not found:
        return None
    _, words, header = min(found, key=lambda item: item[0])
    above = [len([*filter(None, cells_of(line, header.separator))]) for line in lines[: header.line - 1]]
    width = len([*filter(None, header.names)])
    # One known word may well be a text, so any row above it leaves a doubt.
    if sum(cells == width or cells > width == 1 for cells in above) > 2 * (words > 1):
        raise DialogymError(
            f"{source}, line {header.line}: this looks like a header, and the lines above it like rows. "
            f"If they are a title, remove them. {advice}"
        )
    known.require_distinct(f"{source}, line {header.line}", header.names)
    source.passed_over["lines above the header"] = header.line - 1
    return header


def table_records(source: Source, header: Header, kind: str, numbers: Sequence[str] = ()) -> Iterator[Record]:
    """In the columns `numbers`, a decimal comma becomes a point."""
    lines, names, separator = islice(source.lines(), header.line, None), [*map(field_name, header.names)], header[1]
    # EmpatheticDialogues quotes nothing, and its held-out files have a column that their header lacks.
    is_empathetic = {"conv_id", "utterance_idx", "utterance"} <= set(names) and separator == ","
    is_raw = is_empathetic or (separator == "\t" and kind != "csv")
    needed = names.index("utterance") + 1 if is_empathetic else max(n for n, name in enumerate(names, 1) if name)
    decimals = [n for n, name in enumerate(names) if name in numbers and separator in _DECIMALS]
    for number, cells in raw_rows(lines, separator, len(names)) if is_raw else _quoted_rows(source, lines, separator):
        if len(cells) < needed or ("".join(cells[len(names) :]).strip() and header.line and not is_empathetic):
            raise DialogymError(
                f"{source}, line {number}: it has {len(cells)} cells, and the header has {len(names)}. Write each "
                f"cell, even an empty one, and put a text that holds {SEPARATORS.get(separator, separator)} in quotes."
            )
        cells += [""] * (len(names) - len(cells))
        for n in decimals:
            cells[n] = cells[n].replace(",", ".") if _DECIMALS[separator].fullmatch(cells[n]) else cells[n]
        if header.line and field_name(cells[0]) == names[0] and [*map(field_name, cells)] == names:
            source.passed_over["repeated headers"] += 1
        elif not (number == header.line + 1 and _RULE.fullmatch(separator.join(cells))):
            yield f"line {number}", dict(zip(header.names, cells, strict=False))


def _quoted_rows(source: Source, lines: Lines, separator: str) -> Rows:
    first, first_line = next(lines, (0, ""))
    texts = chain([first_line], (line for _, line in lines))
    reader, number = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=separator != " "), first
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise DialogymError(f'{source}, line {number}: {error}. Within quotes, write a quote as "".') from None


def raw_rows(lines: Lines, separator: str, width: int = 0) -> Rows:
    """For files that may or may not be quoted.

    Quotes in raw chat are seldom balanced, and one would swallow the lines after it. So a row counts as a
    spreadsheet's only if it parses strictly, keeps the header's `width`, and hides no separator in a cell of
    several lines.
    """
    while item := next(lines, None):
        number, line = item
        cells = line.removesuffix("\n").split(separator)
        if '"' in line and any(cell.startswith('"') for cell in cells):
            lines, ahead = tee(lines)
            texts = chain([line], (text for _, text in islice(ahead, _QUOTED_LINES)))
            reader = csv.reader(texts, delimiter=separator, strict=True)
            with suppress(csv.Error):
                is_whole = len(parsed := next(reader)) >= min(width, len(cells))
                if is_whole and (separator not in "".join(parsed) or (reader.line_num == 1 and len(parsed) > 1)):
                    cells, _ = parsed, list(islice(lines, reader.line_num - 1))
            del ahead, texts, reader  # they would keep every later line
        if "".join(cells).strip():
            yield number, cells


def require_only_turns(source: Source, rows: list[list[str]]) -> None:
    """Of a table with no known header: refuses a column, or a first line, that has no sentence in it."""
    columns = dict(enumerate(zip(*rows, strict=False), 1))
    if len(columns) < 2:
        return
    has_sentences = not all(map(_NAME.fullmatch, chain(*rows)))
    is_table = len(columns) > 2 and len({*map(len, rows)}) == 1 and has_sentences
    odd = {}
    for n, cells in columns.items() if len(columns) > 2 else [(1, columns[1])]:  # a response may well be one word
        values, number = set(cells) - {""}, _ID if len(columns) > 4 else _NUMBER
        keeps_returning = 1 < len(values) < len(cells) and len(values) <= max(4, len(cells) / 2)
        is_label = (_NAME.fullmatch(v) or (is_table and keeps_returning and _LABEL.fullmatch(v)) for v in values)
        if len(rows) > 1 and all(map(_TIME.search, cells)):
            odd[n] = "times"
        elif (len(rows) > 1 or n > 2) and all(map(number.fullmatch, cells[len(rows) > 1 :])):
            odd[n] = "only numbers or ids"
        elif values and (is_table or keeps_returning) and all(is_label):
            odd[n] = "what look like names or labels"
    is_title = (_NAME.fullmatch(c) or (_LABEL.fullmatch(c) and _KNOWN_NAMES & {*c.lower().split()}) for c in rows[0])
    if odd or _KNOWN_NAMES & {*map(field_name, rows[0])} or (has_sentences and all(is_title)):
        cause = " and ".join(f"column {n} has {kind}" for n, kind in odd.items()) or f"{rows[0]!r:.100} could be one"
        text = max(columns.keys() - odd.keys(), default=len(columns))
        speaker = next((n for n, kind in odd.items() if "names" in kind and n != text), "N")
        raise DialogymError(
            f"{source} has no known header, and {cause}. If each row is a pair, give --query-column and "
            "--response-column, as names or as numbers from 1. If each is one message, give "
            f"--speaker-column {speaker} --turns-column {text}. If every cell is a turn, give --format tsv."
        )


def json_lines_records(source: Source, lines: Iterable[tuple[int, str]] | None = None) -> Iterator[Record]:
    """`lines` are those of a stream that has been begun."""
    return ((f"line {n}", _parsed(line, source, n)) for n, line in lines or source.lines() if line.strip())


def json_value(source: Source) -> Any:
    """An empty file is an empty list."""
    with source.binary() as stream:
        stream.seek(MOST_JSON_SIZE)  # what is packed is unpacked that far, and none of it is kept
        if stream.read(1):
            raise DialogymError(f"{source} is past the limit of {MOST_JSON_SIZE / 1e9:g} GB for JSON. Use JSON Lines.")
    text = "".join(line for _, line in source.lines(MOST_JSON_SIZE))
    return [] if not text or text.isspace() else _parsed(text, source, 1)


def numbered(items: Iterable[Any], of: str = "") -> Iterator[Record]:
    return ((f"item {number}{of}", item) for number, item in enumerate(items, 1))


def rows_of_table(table: Mapping[str, Any], has_known_columns: bool) -> Any:
    """Where it is a table by columns, as pandas and Hugging Face write them. Anything else stays as it is."""
    names, rows = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if not has_known_columns or not all(isinstance(cells, list | dict) for cells in table.values()):
        return table
    if any(known.is_message(cells[0]) for cells in table.values() if isinstance(cells, list) and cells):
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
            containers = (part.values() if isinstance(part, dict) else part for part in level)
            level = [item for item in chain.from_iterable(containers) if isinstance(item, list | dict)]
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
    from pyarrow import ArrowException, ipc, parquet  # slow to import

    with source.binary() as stream:
        try:
            batches = parquet.ParquetFile(stream).iter_batches(4096) if kind == "parquet" else ipc.open_stream(stream)
            for number, row in enumerate(chain.from_iterable(map(_rows_of_batch, batches)), 1):
                yield f"row {number}", row
        except (ArrowException, json.JSONDecodeError, RecursionError) as error:
            raise DialogymError(f"{source} is not a readable {kind.title()} file: {error}") from error


def _rows_of_batch(batch: Any) -> Iterator[dict[str, Any]]:
    """`datasets` stores values of uneven shape as JSON text, which has a type of its own."""
    encoded = [column for column in batch.schema if "arrow.json" in str(column.type)]
    return (row | {c.name: _decoded(row[c.name], c.type) for c in encoded} for row in batch.to_pylist())


def _decoded(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _decoded(item, kind.field(name).type) for name, item in value.items()}
    return [_decoded(item, kind.field(0).type) for item in value] if isinstance(value, list) else value
