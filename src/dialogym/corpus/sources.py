"""Finding a user's files, streaming their lines within the limits, and the formats that are only lines of text."""

import gzip
import hashlib
import io
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

from dialogym.corpus.conversation import Conversation, split_of
from dialogym.errors import DialogymError

MOST_CHARACTERS = 10_000_000
"""In a line, a cell or a turn."""
STDIN = Path("-")
ENDINGS = {
    ".tsv": "tsv", ".txt": "tsv", ".csv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".parquet": "parquet", ".arrow": "arrow", ".zip": "zip",
}  # fmt: skip
CONVERT = "Convert it to a CSV file with the columns conversation_id, speaker and text, or to JSON Lines."
_FENCE = re.compile(r"```\w*\s*")
_FIRST_LINES = 10_000  # how far down lines that are not empty are looked for
_UNREADABLE = re.compile("[\0\udc80-\udcff]")
# Files that describe the corpus where the first lies beside them: those of ConvoKit, and of `datasets`.
_COMPANIONS = {
    "utterances.jsonl": r"(speakers|users|conversations|corpus|index)\.json|info\..*",
    "state.json": r"cache-.*\.arrow",
    "dataset_info.json": r"state\.json",
}
# Words in the names of two files that are read together: the first's, and the second's.
_COUPLES = (
    "lines/conversations src/tgt src/trg source/target sources/targets query/response queries/responses "
    "post/response posts/responses question/answer questions/answers input/output enc/dec from/to"
).split()
# Files that lie beside a corpus and are no part of it, DailyDialog's labels and Cornell's metadata among them.
_NOT_CORPUS = re.compile(
    r"(readme|source|licen[cs]e)(\.|$)|dialogues_(act|emotion|topic)|.*_metadata\.|raw_script_urls|dataset_(info|dict)",
    re.IGNORECASE,
)
_END_OF_TURN, _CORNELL_SEPARATOR = "__eou__", "+++$+++"
_NUMBERED = re.compile(r"\s*(\d{1,9}) (.*)", re.DOTALL)
# Cornell's makers publish it in Windows-1252.
_CORNELL_BYTES = {0xDC00 + byte: bytes([byte]).decode("cp1252", "ignore") for byte in range(128, 256)}

Lines = Iterator[tuple[int, str]]
"""Each line, with its end, after its number."""


@dataclass(frozen=True)
class Source:
    file: Path
    member: str = ""
    """Its name within `file`, where that is a zip."""
    encoding: str | None = None
    """What `--encoding` says. None, which reads UTF-8, where the command has no such flag."""
    facts: dict[str, str] = field(default_factory=dict, compare=False)
    """How it was read, which `data` shows."""
    passed_over: Counter[str] = field(default_factory=Counter, compare=False)
    """What it holds that is no turn, by kind."""
    merged: Counter[str] = field(default_factory=Counter, compare=False)
    """What it holds that became part of another turn."""
    notes: set[str] = field(default_factory=set, compare=False)
    """Each choice of the reader that the user should know of."""

    def __str__(self) -> str:
        return "standard input" if self.file == STDIN else str(self.file / self.member)

    @property
    def name(self) -> Path:
        """Its path without `.gz`."""
        path = self.file / self.member
        return path.with_suffix("") if path.suffix.lower() == ".gz" else path

    @property
    def ending(self) -> str:
        return self.name.suffix.lower()

    @contextmanager
    def binary(self) -> Iterator[Any]:
        try:
            with ExitStack() as held:
                stream: Any = sys.stdin.buffer if self.file == STDIN else held.enter_context(self.file.open("rb"))
                for name in filter(None, re.split(r"(?<=\.zip)/", self.member)):  # it may be in a zip in the zip
                    stream = held.enter_context(zipfile.ZipFile(stream).open(name))
                yield gzip.open(stream) if str(self).lower().endswith(".gz") else stream  # noqa: SIM115
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError) as error:
            raise DialogymError(f"Cannot read {self}: {getattr(error, 'strerror', None) or error}.") from error

    def raw_lines(self, most: int = MOST_CHARACTERS, checked: bool = True) -> Lines:
        """No more of a line than `most` characters is ever held. Unless `checked`, a stray byte is a surrogate."""
        encoding, advice = self.encoding or "utf-8", "; for a corpus, --encoding names another" * bool(self.encoding)
        unreadable = f"this is not {encoding.upper()} text"
        with self.binary() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(most + 1), ""), 1):
                    if len(line) > most and not line.endswith("\n"):
                        raise DialogymError(f"{self}, line {number}: it is past the limit of {most:,} characters.")
                    if checked and _UNREADABLE.search(line):
                        cause = "it holds NUL bytes, as UTF-16 and binary files do" if "\0" in line else unreadable
                        raise DialogymError(f"{self}, line {number}: {cause}. Save it as UTF-8{advice}.")
                    yield number, line.removeprefix("\ufeff")  # at the start, or where files were joined
            except UnicodeError as error:
                raise DialogymError(f"{self}, {error}: {unreadable}. Save it as UTF-8{advice}.") from None

    def lines(self, most: int = MOST_CHARACTERS, checked: bool = True) -> Lines:
        """Without a Markdown fence around the whole file, as a chat model writes one."""
        lines = self.raw_lines(most, checked)
        for number, line in lines:
            if _FENCE.fullmatch(line):
                rest = list(lines)  # a fence within a quoted cell does not end the file
                end, last = next((item for item in reversed(rest) if item[1].strip()), (0, ""))
                if last.strip() != "```":
                    raise DialogymError(f"{self}, line {number}: remove this Markdown fence, and all that is outside.")
                yield from [(number, "\n"), *rest[: end - number - 1]]
            else:
                yield from chain([(number, line)], lines if line.strip() else ())

    def first_lines(self, count: int = 10) -> list[str]:
        """Those that are not empty."""
        lines = islice(self.lines(checked=False), _FIRST_LINES)
        return list(islice((line for _, line in lines if line.strip()), count))

    def digest(self) -> str:
        with self.binary() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


Input = tuple[Source, ...]
"""One file, or two that are read together."""


def name_of(item: Input) -> str:
    return " and ".join(map(str, item))


def inputs_at(path: Path, encoding: str | None, kind: str, passed_over: dict[str, str]) -> list[Input]:
    """A file, or the corpus files in a folder or a zip. `passed_over` gets the other files, each with the reason."""
    files = [path] if path.is_file() else sorted(filter(Path.is_file, path.rglob("*")))
    sources = [Source(file, "", encoding) for file in files if not _is_hidden(file.relative_to(path))]
    inputs = list(dict.fromkeys(_inputs_among(sources, kind, path.is_file(), passed_over)))
    names, kept = Counter(item[0].name.name for item in inputs), dict[object, Input]()
    for item in inputs:
        name = item[0].name
        key = (name.name, split_of(name), *map(Source.digest, item)) if names[name.name] > 1 else item
        if name.name == "dialogues_text.txt" and "dialogues_train.txt" in names:  # as DailyDialog is published
            passed_over[name_of(item)] = "its splits lie beside it"
        elif kept.setdefault(key, item) is not item:  # such as a zip's, unpacked
            passed_over[name_of(item)] = f"a copy of {name_of(kept[key])}"
    if not kept:
        raise DialogymError(f"{path} holds no corpus file ({', '.join(ENDINGS)}). {CONVERT}")
    return list(kept.values())


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _inputs_among(sources: list[Source], kind: str, is_named: bool, passed_over: dict[str, str]) -> Iterator[Input]:
    members, paths = [source.member for source in sources], {source.name for source in sources}
    for source in sources:
        name = source.name
        described = (name.with_name(main) for main, others in _COMPANIONS.items() if re.fullmatch(others, name.name))
        is_other = source.ending not in ENDINGS or _NOT_CORPUS.match(name.name) or not paths.isdisjoint(described)
        is_corpus = is_named or not is_other
        if is_corpus and source.ending == ".zip":
            yield from _inputs_among(_unzipped(source), kind, False, passed_over)
        elif kind in ("auto", "cornell", "parallel") and (couple := _couple(source, members, kind)):
            yield couple
        elif is_corpus:
            yield (source,)
        else:
            passed_over[str(source)] = "by its name, no corpus file"


def _unzipped(source: Source) -> list[Source]:
    if source.member.count(".zip/"):
        raise DialogymError(f"{source} is past the limit of one zip within another. Unpack it.")
    with source.binary() as stream:
        names = sorted(zipfile.ZipFile(stream).namelist())
    folder = source.member and f"{source.member}/"
    files = (name for name in names if not name.endswith("/") and not _is_hidden(Path(name)))
    return [Source(source.file, folder + name, source.encoding) for name in files]


def _couple(source: Source, members: Sequence[str], kind: str) -> Input | None:
    """Where a text file beside it has the same name but for one word, such as `tgt` for `src`."""
    path = Path(source.member) if source.member else source.file
    if source.ending in ENDINGS and source.ending != ".txt":
        return None
    for first, second in (couple.split("/") for couple in _COUPLES):
        for own, other in ((first, second), (second, first)):
            beside = path.with_name(re.sub(f"(?<![a-z]){own}(?![a-z])", other, path.name, count=1))
            if beside != path and (beside.as_posix() in members if source.member else beside.is_file()):
                place = (source.file, beside.as_posix()) if source.member else (beside, "")
                couple = (source, Source(*place, source.encoding))[:: 1 if own == first else -1]
                has_tabs = (all("\t" in line.strip() for line in file.first_lines() or [""]) for file in couple)
                return None if kind == "auto" and any(has_tabs) else couple
    return None


def plain_format(item: Input) -> str:
    """Of text files, by their first lines."""
    lines = item[0].first_lines() or [""]
    if _CORNELL_SEPARATOR in lines[0] or len(item) == 2:
        return "cornell" if _CORNELL_SEPARATOR in lines[0] else "parallel"
    numbers = [int(found[1]) if (found := _NUMBERED.match(line)) else -1 for line in lines]
    counts_up = numbers[0] == 1 and all(after in (1, before + 1) for before, after in pairwise(numbers))
    is_parlai = counts_up or {"text", "labels"} <= _parlai_fields(lines[0]).keys()
    return "dailydialog" if _END_OF_TURN in lines[0] else "parlai" if is_parlai else "tsv"


def read_dailydialog(source: Source) -> Iterator[Conversation]:
    for number, line in source.lines():
        if _END_OF_TURN in line:
            yield Conversation([turn.strip() for turn in line.strip().removesuffix(_END_OF_TURN).split(_END_OF_TURN)])
        elif line.strip():
            raise DialogymError(f"{source}, line {number}: DailyDialog ends each turn with {_END_OF_TURN}.")


def _parlai_fields(line: str) -> dict[str, str]:
    return {name.removeprefix("eval_"): text for name, _, text in (cell.partition(":") for cell in line.split("\t"))}


def read_parlai(source: Source) -> Iterator[Conversation]:
    turns, ended = list[str](), False
    for number, line in ((number, line.rstrip("\n")) for number, line in source.lines() if line.strip()):
        if found := _NUMBERED.match(line):
            cells, starts = found[2].split("\t")[:2], found[1] == "1"
        elif "text" in (fields := _parlai_fields(line)):  # any persona comes before the query
            cells, starts = [fields["text"].rpartition("\\n")[2], fields.get("labels", "")], ended
            cells = [cell.replace("\\n", "\n").replace("\\t", "\t") for cell in cells]
            ended = fields.get("episode_done", "").strip().lower() == "true"
        else:
            raise DialogymError(f"{source}, line {number}: a line of ParlAI text starts with its number and a space.")
        if starts and turns:
            yield Conversation(turns, queries=tuple(range(0, len(turns), 2)))
            turns = []
        if len(cells) < 2:
            source.passed_over["lines with no response, such as personas"] += 1
        else:
            response, *others = cells[1].split("|")
            source.passed_over["labels after a line's first"] += len(others)
            turns += [text.replace("__PIPE__", "|").replace("__SILENCE__", "").strip() for text in (cells[0], response)]
    if turns:
        yield Conversation(turns, queries=tuple(range(0, len(turns), 2)))


def read_cornell(lines: Source, conversations: Source) -> Iterator[Conversation]:
    def rows(source: Source, width: int) -> Iterator[list[str]]:
        for number, line in source.lines(checked=False):
            cells = [cell.strip() for cell in line.translate(_CORNELL_BYTES).split(_CORNELL_SEPARATOR, width - 1)]
            if len(cells) == width:
                yield cells
            elif line.strip():
                raise DialogymError(f"{source}, line {number}: expected {width} fields, split by {_CORNELL_SEPARATOR}.")

    texts = {cells[0]: cells[4] for cells in rows(lines, 5)}
    for ids in (re.findall(r"L\d+", cells[3]) for cells in rows(conversations, 4)):
        lines.passed_over["line ids that have no line"] += sum(name not in texts for name in ids)
        yield Conversation([texts.get(name, "") for name in ids])


def read_parallel(queries: Source, responses: Source) -> Iterator[Conversation]:
    for query, response in zip_longest(queries.lines(), responses.lines()):
        if query and response:
            if query[1].strip() or response[1].strip():
                yield Conversation([query[1].strip(), response[1].strip()])
        elif (extra := query or response) and extra[1].strip():
            longer, shorter = (queries, responses) if query else (responses, queries)
            raise DialogymError(f"{longer} has a line {extra[0]}, and {shorter} has ended. They must match by line.")
