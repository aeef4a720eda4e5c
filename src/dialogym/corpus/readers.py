"""Finding a user's files, telling their formats, and streaming their rows or their conversations."""

import gc
import json
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chitchat_dataset

from dialogym.corpus.conversation import Conversation, split_of
from dialogym.corpus.formats import structured, tables, texts
from dialogym.corpus.formats.fields import CONVERT, SCORES, Layout
from dialogym.corpus.formats.records import Record, conversations
from dialogym.corpus.formats.source import Source, StandardInput
from dialogym.errors import DialogymError
from dialogym.progress import SILENT, Progress
from dialogym.settings import CorpusSettings

BUILT_IN = "chitchat-dataset"
"""The name by which `--data` adds the built-in corpus to others."""

_ENDINGS = {
    ".tsv": "tsv", ".txt": "tsv", ".csv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".parquet": "parquet", ".arrow": "arrow", ".zip": "zip",
}  # fmt: skip
_CONVERSIONS = {
    **dict.fromkeys((".xlsx", ".xls", ".xlsm", ".ods", ".numbers"), "Save the sheet as CSV, in UTF-8."),
    **dict.fromkeys((".yaml", ".yml", ".toml", ".xml", ".pkl", ".pickle"), "Convert it to JSON or JSON Lines."),
    **dict.fromkeys((".html", ".htm", ".docx", ".doc", ".pdf", ".db", ".sqlite", ".mbox"), CONVERT),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst"), "Unpack it."),
}
# Files that describe the corpus where the first lies beside them: those of ConvoKit, and of `datasets`.
_COMPANIONS = {
    "utterances.jsonl": re.compile(r"(speakers|users|conversations|corpus|index)\.json|info\..*"),
    "state.json": re.compile(r"cache-.*\.arrow"),
    "dataset_info.json": re.compile(r"state\.json"),
}
# Words in the names of two files that are read together: the first's, and the second's.
_COUPLES = [
    couple.split("/")
    for couple in "lines/conversations src/tgt src/trg source/target sources/targets query/response queries/responses "
    "post/response posts/responses question/answer questions/answers input/output enc/dec from/to".split()
]
# Files that lie beside a corpus and are no part of it, DailyDialog's labels and Cornell's metadata among them.
_NOT_CORPUS = re.compile(
    r"\.|(readme|source|licen[cs]e)(\.|$)|dialogues_(act|emotion|topic)|.*_metadata\.|raw_script_urls|dataset_(info|dict)",
    re.IGNORECASE,
)
_NUMBERS = (*SCORES, "reward_before", "reward_after")
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*("[^"]*"\s*:|$)|(?<=\[)\s*$)')


@dataclass(frozen=True)
class Input:
    """One file, or two that are read together."""

    sources: tuple[Source, ...]

    def __str__(self) -> str:
        return " and ".join(map(str, self.sources))

    def conversations(self, settings: CorpusSettings) -> Iterator[Conversation]:
        first, found = self.sources[0], False
        split = split_of(first.name) or split_of(first.file)
        for conversation in (whole.without_deleted(first.passed_over) for whole in self._read(settings)):
            found = found or bool(conversation.pair_starts("consecutive"))
            yield conversation if conversation.split or not split else conversation._replace(split=split)
        if not found:
            counts = ", ".join(f"{n:,} {kind}" for kind, n in (first.passed_over + first.merged).items())
            raise DialogymError(f"{self} is empty: it holds no query with a response{counts and ', only '}{counts}.")

    def _read(self, settings: CorpusSettings) -> Iterator[Conversation]:
        first = self.sources[0]
        kind = first.facts["format"] = self._format() if settings.format == "auto" else settings.format
        if (kind in ("cornell", "parallel")) != (len(self.sources) == 2):
            need = "movie_lines.txt and movie_conversations.txt in one folder" if kind == "cornell" else "two files"
            raise DialogymError(f"{self}: the format {kind} takes {need if len(self.sources) == 1 else 'one file'}.")
        match kind:
            case "json":
                return structured.read_json(first, settings)
            case "jsonl":
                return conversations(first, structured.json_lines_records(first), settings)
            case "parquet" | "arrow":
                return conversations(first, structured.arrow_records(first, kind), settings)
            case "dailydialog":
                return texts.read_dailydialog(first)
            case "parlai":
                return texts.read_parlai(first)
            case "cornell":
                return texts.read_cornell(*self.sources)
            case "parallel":
                return texts.read_parallel(*self.sources)
        return tables.read_table(first, settings, kind)

    def _format(self) -> str:
        first = self.sources[0]
        kind = _format_by_name(first)
        if len(self.sources) == 1 and kind is None:
            raise DialogymError(
                f"Cannot tell the format of {first}. The known endings are {', '.join(_ENDINGS)}; or give --format."
            )
        lines = first.first_lines() if kind in ("tsv", None) else []
        if lines and texts.CORNELL_SEPARATOR in lines[0]:
            return "cornell"
        if len(self.sources) == 2:
            return "parallel"
        if lines and texts.END_OF_TURN in lines[0]:
            return "dailydialog"
        return "parlai" if lines and texts.is_parlai(lines) else str(kind)


def _format_by_name(source: Source) -> str | None:
    """None for an ending that says nothing. One of a format that is not read gets an error that says what to do."""
    ending = source.name.suffix.lower()
    if ending in _CONVERSIONS:
        raise DialogymError(f"Cannot tell the format of {source}: {ending} files are not read. {_CONVERSIONS[ending]}")
    if ending == ".jsonl" and [line.strip() for line in source.first_lines(1)] == ["["]:
        return "json"
    return "jsonl" if ending == ".json" and _is_json_lines(source) else _ENDINGS.get(ending)


def _is_json_lines(source: Source) -> bool:
    """Many a file of JSON Lines is named `.json`: its first line is a whole value, and more follows."""
    try:
        lines = source.first_lines()
        return len(lines) > 1 and isinstance(json.loads(lines[0]), list | dict)
    except (ValueError, RecursionError):
        return False


def find_inputs(settings: CorpusSettings, passed_over: dict[str, str] | None = None) -> list[Input]:
    """What `--data` names, with each folder and zip replaced by the corpus files in it.

    `passed_over` gets the other files there, each with the reason.
    """
    inputs: list[Input] = []
    passed_over = {} if passed_over is None else passed_over
    for path in (Path(name).expanduser() for name in settings.data if name != BUILT_IN):
        if not path.exists():
            raise DialogymError(f"There is no corpus at {path}. Check the path given to --data.")
        files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
        sources = [Source(file, "", settings.encoding) for file in files if not _is_hidden(file.relative_to(path))]
        found = _once(list(_inputs_among(sources, settings, path.is_file(), passed_over)), passed_over)
        if not found:
            raise DialogymError(f"{path} holds no corpus file ({', '.join(_ENDINGS)}). {CONVERT}")
        inputs += found
    inputs = list(dict.fromkeys(inputs))
    alone = [item.sources[0] for item in inputs if len(item.sources) == 1]
    if settings.format == "parallel" and alone and len(alone) % 2 == 0:
        couples = map(Input, zip(alone[::2], alone[1::2], strict=True))
        return [item for item in inputs if len(item.sources) == 2] + list(couples)
    return inputs


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _inputs_among(
    sources: list[Source], settings: CorpusSettings, is_named: bool, passed_over: dict[str, str]
) -> Iterator[Input]:
    members = [source.member for source in sources]
    paths = {source.name for source in sources}
    for source in sources:
        name = source.name.name
        is_companion = any(
            pattern.fullmatch(name) and source.name.with_name(main) in paths for main, pattern in _COMPANIONS.items()
        )
        is_corpus = source.name.suffix.lower() in _ENDINGS and not _NOT_CORPUS.match(name) and not is_companion
        if (is_named or is_corpus) and source.name.suffix.lower() == ".zip":
            yield from _inputs_among(_unzipped(source), settings, False, passed_over)
        elif settings.format in ("auto", "cornell", "parallel") and (couple := _couple(source, members, settings)):
            yield Input(couple)
        elif is_named or is_corpus:
            yield Input((source,))
        else:
            passed_over[str(source)] = "by its name, no corpus file"


def _unzipped(source: Source) -> list[Source]:
    if source.member.count(".zip/"):
        raise DialogymError(f"{source} is past the limit of one zip within another. Unpack it.")
    with source.binary() as stream:
        try:
            names = sorted(zipfile.ZipFile(stream).namelist())
        except zipfile.BadZipFile as error:
            raise DialogymError(f"{source} is not a readable zip file: {error}.") from error
    files = (name for name in names if not name.endswith("/") and not _is_hidden(Path(name)))
    return [
        Source(source.file, f"{source.member}/{name}" if source.member else name, source.encoding) for name in files
    ]


def _once(inputs: list[Input], passed_over: dict[str, str]) -> list[Input]:
    """Without a zip's unpacked copy, or the file in which DailyDialog has all its splits again."""
    names = Counter(item.sources[0].name.name for item in dict.fromkeys(inputs))
    kept: dict[object, Input] = {}
    for item in dict.fromkeys(inputs):
        name = item.sources[0].name
        key = (name.name, split_of(name), *map(Source.digest, item.sources)) if names[name.name] > 1 else item
        if name.name == "dialogues_text.txt" and "dialogues_train.txt" in names:
            passed_over[str(item)] = "its splits lie beside it"
        elif kept.setdefault(key, item) is not item:
            passed_over[str(item)] = f"a copy of {kept[key]}"
    return list(kept.values())


def _couple(source: Source, members: Sequence[str], settings: CorpusSettings) -> tuple[Source, Source] | None:
    """Where a text file beside it has the same name but for one word, such as `tgt` for `src`."""
    path = Path(source.member) if source.member else source.file
    if (_ENDINGS.get(source.name.suffix.lower()) and source.name.suffix.lower() != ".txt") or path.name[0] == ".":
        return None
    for couple in _COUPLES:
        for own, other in (couple, couple[::-1]):
            beside = path.with_name(re.sub(f"(?<![a-z]){own}(?![a-z])", other, path.name, count=1))
            if beside != path and (beside.as_posix() in members if source.member else beside.is_file()):
                place = (source.file, beside.as_posix()) if source.member else (beside, "")
                partner = Source(*place, source.encoding)
                if settings.format == "auto" and any(map(_has_tabs, (source, partner))):
                    return None
                return (source, partner) if own == couple[0] else (partner, source)
    return None


def _has_tabs(source: Source) -> bool:
    return all("\t" in line.strip() for line in source.first_lines() or [""])


def built_in_conversations(settings: CorpusSettings) -> Iterator[Conversation]:
    """None, if `--data` is given and does not name it."""
    if not settings.data or BUILT_IN in settings.data:
        yield from map(Conversation, _built_in())


def _built_in() -> list[list[str]]:
    """Its file has many small objects, which the garbage collector would search again and again as they are made."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        return [[turn.strip() for turn in turns] for turns in chitchat_dataset.ConversationDataset()]
    finally:
        if was_on:
            gc.enable()


def read_conversations(settings: CorpusSettings, progress: Progress = SILENT) -> Iterator[Conversation]:
    """`progress` gets the readers' notes, once all is read."""
    yield from built_in_conversations(settings)
    inputs = find_inputs(settings)
    for item in inputs:
        yield from item.conversations(settings)
    for note in notes_of(inputs):
        progress.note(note)


def notes_of(inputs: Sequence[Input]) -> list[str]:
    """Each once, however many files it holds for."""
    return sorted({note for item in inputs for note in item.sources[0].notes})


def read_rows(
    source: str | os.PathLike[str] | Iterable[Any], columns: Sequence[str], as_texts: bool = False
) -> Iterator[Record]:
    """Each row after its place, from a file, a folder, a list, or `-` for standard input.

    A table's header is the line that has one of `columns`. A file whose name says nothing is JSON Lines, and a score
    loses its decimal comma. With `as_texts`, such a file has a text on each line, and cells stay as they are written.
    """
    if not isinstance(source, str | os.PathLike):
        yield from ((f"The list, {place}", row) for place, row in structured.rows_in_memory(source, columns))
        return
    path = Path(source).expanduser()
    if source != "-" and not os.path.exists(path):
        raise DialogymError(f"There is no file {source!s:.200}. Give a file's path, or from Python a list.")
    files = [StandardInput(path) if source == "-" else Source(path)]  # it may be a pipe
    if path.is_dir() or path.suffix.lower() == ".zip":  # with a format, no two files pair up
        files = [item.sources[0] for item in find_inputs(CorpusSettings(data=[str(path)], format="jsonl"))]
    for file in (replace(file, has_flags=False) for file in files):
        yield from ((f"{file}, {place}", row) for place, row in _rows_of_file(file, columns, as_texts))


def _rows_of_file(file: Source, columns: Sequence[str], as_texts: bool) -> Iterator[Record]:
    def lay_out(names: list[str]) -> Layout | None:
        return Layout("turns", found) if (found := tuple(name for name in columns if name in names)) else None

    kind = None if file.name.suffix.lower() == ".txt" else _format_by_name(file)
    if kind == "json":
        return structured.rows_in_memory(structured.json_value(file), columns, file)
    if kind in ("parquet", "arrow"):
        return structured.arrow_records(file, kind)
    if kind is None:
        return _rows_by_line(file, columns, as_texts)
    if kind == "jsonl" or not (first := file.first_lines(1)):
        return structured.json_lines_records(file)
    advice = f'Start the file with a header that has "{columns[0]}"'
    advice += ", or save one text on each line of a .txt file." if as_texts else "."
    if not (header := tables.find_header(file, lay_out, kind, "", f"If not: {advice}")):
        raise DialogymError(f"{file}, line 1: expected a header, and found {first[0].strip()!r:.100}. {advice}")
    return tables.table_records(file, header, kind, () if as_texts else _NUMBERS)


def _rows_by_line(file: Source, columns: Sequence[str], as_texts: bool) -> Iterator[Record]:
    """The file is opened once, since it may be a pipe."""
    rest = (item for item in file.lines() if item[1].strip())
    first = list(islice(rest, 10))
    is_json = bool(first and _JSON_START.match(first[0][1].strip()))
    if is_json and as_texts:
        raise DialogymError(f"{file} holds JSON or JSON Lines, not a text on each line. End its name in .json.")
    if not is_json and tables.looks_like_table([line for _, line in first], columns):
        raise DialogymError(
            f'{file} seems to be a CSV or TSV table. Save it as .csv or .tsv, with a header that has "{columns[0]}".'
        )
    lines = chain(first, rest)
    return ((f"line {n}", line) for n, line in lines) if as_texts else structured.json_lines_records(file, lines)
