"""TSV and CSV, with EmpatheticDialogues and quadruples among them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import NamedTuple

import regex

from dialogym.corpus.conversation import Conversation
from dialogym.corpus.formats.fields import (
    CONVERT,
    KNOWN_NAMES,
    Layout,
    field_name,
    given_columns,
    layout_of,
    require_distinct,
    unknown_fields,
)
from dialogym.corpus.formats.records import Record, conversations
from dialogym.corpus.formats.source import MOST_CHARACTERS, Source
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

Rows = Iterator[tuple[int, list[str]]]
"""The cells of each row that is not empty, after the number of its first line."""

_TITLE_LINES = 20  # how far down a header is looked for
_QUOTED_LINES = 200  # how far on the end of a TSV's quoted cell is looked for
_SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_BY_NUMBER = "Without a header, give the columns' numbers: --query-column 1 --response-column 2."
_SAMPLE_ROWS = 200  # how many rows tell whether a column has names
_NUMBER, _ID = regex.compile(r"-?\d+([.,]\d+)?"), regex.compile(r"[A-Za-z]?\d+")
# A spreadsheet splits cells by semicolons where it writes decimal commas. Among tabs, 1,234 could be a thousand.
_DECIMAL = r"\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*"
_DECIMALS = {";": regex.compile(_DECIMAL), "\t": regex.compile(rf"(?!\s*-?[1-9]\d{{0,2}},\d{{3}}\s*$){_DECIMAL}")}
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TIME = regex.compile(
    rf"(?=.*(\d[-/.]\d\d?[-/.]\d|\d:\d\d|({_MONTH})\D{{0,9}}\d))"
    rf"([-+/\d\s:.,[\]()]|({_MONTH}|mon|tue|wed|thu|fri|sat|sun)[a-z]*+|[ap]m|at|utc|gmt|[a-z]{{1,2}}[sd]t|[tz]){{1,60}}+",
    regex.IGNORECASE,
)
_NAME = regex.compile(r"\p{Han}{1,3}|[<@]?(?:[^\W\p{Han}]|[-|^#]){1,24}[>:]?|\p{Lu}[\w.']*( [\p{Lu}\d][\w']*){1,2}:?")
_LABEL = regex.compile(r"[\p{L}_-]{1,24}( [\p{L}_-]{1,24})?")
_ONE_WORD_QUERIES = frozenset("hi hello hey bye goodbye thanks yes no ok okay why what help 你好 谢谢 再见".split())
_QUADRUPLE = ("query", "response", "retrieved_query", "retrieved_response")

csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    spellings: Sequence[str] = ()
    """The names as the file has them."""


def read_table(source: Source, settings: CorpusSettings, kind: str) -> Iterator[Conversation]:
    """`kind` is `tsv`, `csv` or `quadruples`."""

    def lay_out(names: list[str]) -> Layout | None:
        layout = layout_of(names, settings)
        # In a TSV with no header, a turn such as "Dialogue" could pass for one.
        is_doubtful = layout and layout.kind == "turns" and kind != "csv" and not settings.turns_column
        return None if is_doubtful and not {"chosen", "rejected"} <= set(names) else layout

    given, columns = settings.delimiter.replace("\\t", "\t"), given_columns(settings)
    if len(columns) > 1 and all(column.isdecimal() and len(column) < 5 for column in columns):
        names = [str(n + 1) for n in range(max(map(int, columns)))]
        header = Header(0, given or (_separator(source) if kind == "csv" else "\t"), names)
    elif found := find_header(source, lay_out, kind, given, _BY_NUMBER):
        header = found
    elif kind == "csv" or columns:
        if not (first := source.first_lines(1)):
            return iter(())
        problem = unknown_fields(f"{source}, its header", [first[0].strip()], settings)
        raise DialogymError(f"{problem} {_BY_NUMBER}")
    else:
        return _without_header(source, settings, given or "\t", kind)
    source.facts["cells split by"] = _SEPARATORS.get(header.separator, header.separator)
    return conversations(source, table_records(source, header, kind), settings)


def _separator(source: Source) -> str:
    """Of a CSV without a header."""
    lines = source.first_lines(_TITLE_LINES)
    found = [mark for mark in _SEPARATORS if all(len(_cells(line, mark)) > 1 for line in lines)]
    if lines and len(found) > 1:
        raise DialogymError(
            f"{source}: each line has {' and '.join(map(_SEPARATORS.__getitem__, found))}. Give --delimiter."
        )
    return found[0] if found else ","


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(
    source: Source, lay_out: Callable[[list[str]], Layout | None], kind: str, delimiter: str, advice: str
) -> Header | None:
    """The first line whose names have a layout. `advice` says what to do with a file that has no header."""
    separators = [delimiter] if delimiter else list(_SEPARATORS)
    lines, found = [line for _, line in islice(source.lines(), _TITLE_LINES)], []
    for number, line in enumerate(lines, 1):
        for separator in separators if kind == "csv" or "\t" not in line else separators[:1]:
            spellings = [cell.strip() for cell in _cells(line, separator)]
            if layout := lay_out(names := [*map(field_name, spellings)]):
                # A title such as "Dialogue", "Name, Value" or "Questions, answers" gives way to a header below it.
                is_vague = layout.kind == "turns" or layout.fields == ("value",)
                doubt = len(names) < 2, is_vague, layout.fields[0].endswith("s")
                found.append((doubt, Header(number, separator, names, spellings), layout))
    if not found:
        return None
    _, header, layout = min(found, key=lambda item: item[0])
    above = [[cell for cell in _cells(line, header.separator) if cell.strip()] for line in lines[: header.line - 1]]
    width = len([*filter(None, header.names)])
    # One known word may well be a text, so any row above it leaves a doubt.
    if sum(len(cells) == width or len(cells) > width == 1 for cells in above) > 2 * (len(layout.fields) > 1):
        raise DialogymError(
            f"{source}, line {header.line}: this looks like a header, and the lines above it like rows. "
            f"If they are a title, remove them. {advice}"
        )
    require_distinct(f"{source}, line {header.line}", header.names)
    source.passed_over["lines above the header"] = header.line - 1
    return header


def table_records(source: Source, header: Header, kind: str, numbers: Sequence[str] = ()) -> Iterator[Record]:
    """In the columns `numbers`, a decimal comma becomes a point."""
    lines, names = islice(source.lines(), header.line, None), header.names
    # EmpatheticDialogues quotes nothing, and its held-out files have a column that their header lacks.
    is_empathetic = {"conv_id", "utterance_idx", "utterance"} <= set(names) and header.separator == ","
    is_raw = is_empathetic or (header.separator == "\t" and kind != "csv")
    rows = raw_rows(lines, header.separator, len(names)) if is_raw else _quoted_rows(source, lines, header.separator)
    needed = max(place for place, name in enumerate(names, 1) if name)
    needed = names.index("utterance") + 1 if is_empathetic else needed
    for number, cells in rows:
        if "".join(cells[len(names) :]).strip() and header.line and not is_empathetic:
            raise DialogymError(
                f"{source}, line {number}: it has more cells than the header. Put a text that holds "
                f"{_SEPARATORS.get(header.separator, header.separator)} in quotes."
            )
        if len(cells) < needed:
            raise DialogymError(
                f"{source}, line {number}: it has {len(cells)} of the header's {len(names)} cells, and any could be "
                "the one that is missing. Write each cell, even an empty one."
            )
        if numbers and (decimal := _DECIMALS.get(header.separator)):
            for place, (name, cell) in enumerate(zip(names, cells, strict=False)):
                cells[place] = cell.replace(",", ".") if name in numbers and decimal.fullmatch(cell) else cell
        if header.line and field_name(cells[0]) == names[0] and [*map(field_name, cells)] == names:
            source.passed_over["repeated headers"] += 1
        else:
            yield f"line {number}", dict(zip(header.spellings or names, cells + [""] * len(names), strict=False))


def _without_header(source: Source, settings: CorpusSettings, separator: str, kind: str) -> Iterator[Conversation]:
    def rows() -> Rows:
        return raw_rows(source.lines(), separator)

    if settings.format == "auto":
        _require_only_turns(source, [[cell.strip() for cell in cells] for _, cells in islice(rows(), _SAMPLE_ROWS)])
    odd = next((number for number, cells in rows() if len(cells) != 4), None)
    if kind == "quadruples" and odd:
        raise DialogymError(f"{source}, line {odd}: a quadruple has four cells.")
    if not odd and settings.format != "tsv":
        source.facts["format"] = "quadruples"
        records = ((f"line {number}", dict(zip(_QUADRUPLE, cells, strict=True))) for number, cells in rows())
        yield from conversations(source, records, settings)
        return
    source.facts["fields"] = "no header, so each cell is a turn"
    for number, cells in rows():
        if len(cells) < 2:
            raise DialogymError(
                f"{source}, line {number}: expected a query and a response with a tab between them. "
                f"Is it of another kind, such as a messenger's export? {CONVERT}"
            )
        yield Conversation([cell.strip() for cell in cells])


def _require_only_turns(source: Source, rows: list[list[str]]) -> None:
    """Refuses a header that is not known, and a column of times, speakers, ids or labels."""
    columns = dict(enumerate(zip(*rows, strict=False), 1))
    if len(columns) < 2:
        return
    suspects = {n: cells[len(cells) > 1 :] for n, cells in columns.items() if n == 1 or len(columns) > 2}
    number = _ID if len(columns) > len(_QUADRUPLE) else _NUMBER
    has_sentences = not all(_is_name(cell) for cells in rows for cell in cells)
    is_table = len(columns) > 2 and len({*map(len, rows)}) == 1 and has_sentences
    last = columns[len(columns)]
    labels = [len(columns)] * (is_table and 4 * len(set(last)) <= len(last) and all(map(_LABEL.fullmatch, last)))
    flags = "--speaker-column and --turns-column"
    if times := [n for n, cells in suspects.items() if all(map(_TIME.fullmatch, cells))]:
        cause, speaker, text = f"column {times[0]} has times", 1 + (times[0] == 1), len(columns)
        flags = f"--speaker-column {speaker} --turns-column {text - (times[-1] == text)}"
    elif numbers := [n for n, cells in suspects.items() if len(rows) > 1 and all(map(number.fullmatch, cells))]:
        cause = f"column {numbers[0]} has only numbers or ids"
    elif names := [n for n in suspects if _are_names(columns[n], is_table)] + labels:
        cause = f"column {names[0]} seems to have names or labels"
        flags = f"--speaker-column {names[0]} --turns-column {len(columns)}" if names[0] < len(columns) else flags
    elif any(field_name(cell) in KNOWN_NAMES for cell in rows[0]) or (all(map(_is_title, rows[0])) and has_sentences):
        cause = f"its first line could be one: {', '.join(rows[0]):.100}"
    else:
        return
    raise DialogymError(
        f"{source} has no known header, and {cause}. If each row is a pair, give --query-column and "
        f"--response-column, as names or as numbers from 1. If each is one message, give {flags}. If every cell is a "
        "turn, give --format tsv."
    )


def _is_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and cell.lower() not in _ONE_WORD_QUERIES


def _is_title(cell: str) -> bool:
    """Such as `Frage`, `Agent Says` or `user input`."""
    return _is_name(cell) or bool(cell.replace(" ", "", 1).isalpha() and KNOWN_NAMES & {*cell.lower().split()})


def _are_names(cells: Sequence[str], is_table: bool) -> bool:
    """Whether a few name-like words keep coming back. In a table of sentences, it is enough that none is a sentence."""
    names = set(cells)
    is_few = len(names) < len(cells) and len(names) <= max(4, len(cells) / 2)
    return (is_table or (is_few and len(names) > 1)) and all(map(_is_name, names))


def looks_like_table(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether every line has tabs, or one is a header with one of `columns` that fits the lines below it."""
    for separator in _SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        for number, cells in enumerate(rows):
            fits = len(cells) > 1 and number + 1 < len(rows) and len(rows[number + 1]) == len(cells)
            if (fits or number == 0) and {*map(field_name, cells)} & {*columns} and not {*"?!"} & {*"".join(cells)}:
                return True
    return len(lines) > 1 and all("\t" in line.strip() for line in lines)


def _quoted_rows(source: Source, lines: Iterator[tuple[int, str]], separator: str) -> Rows:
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


def raw_rows(lines: Iterator[tuple[int, str]], separator: str, width: int = 0) -> Rows:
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
            try:
                parsed = next(reader)
            except csv.Error:
                parsed = None
            is_whole = parsed and len(parsed) >= min(width, len(cells))
            if parsed and is_whole and (separator not in "".join(parsed) or (reader.line_num == 1 and len(parsed) > 1)):
                cells, _ = parsed, list(islice(lines, reader.line_num - 1))
            del ahead, texts, reader  # they would keep every later line
        if "".join(cells).strip():
            yield number, cells
