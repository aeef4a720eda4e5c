"""One input file, plain, gzipped or inside a zip, read as a stream of lines within the limits."""

import gzip
import hashlib
import io
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError

MOST_CHARACTERS = 10_000_000
"""In a line, a cell or a turn."""
_FIRST_LINES = 10_000  # how far down lines that are not empty are looked for
_FENCE = re.compile(r"```\w*\s*")
_UNREADABLE = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Source:
    file: Path
    member: str = ""
    """Its name within `file`, where that is a zip."""
    encoding: str = "utf-8"
    has_flags: bool = True
    """Whether the command has `--encoding` for this file."""
    facts: dict[str, str] = field(default_factory=dict, compare=False)
    """How it was read, which `data` shows."""
    passed_over: Counter[str] = field(default_factory=Counter, compare=False)
    """What it holds that is no turn, by kind."""
    merged: Counter[str] = field(default_factory=Counter, compare=False)
    """What it holds that became part of another turn."""
    notes: set[str] = field(default_factory=set, compare=False)
    """Each choice of the reader that the user should know of."""

    def __str__(self) -> str:
        return str(self.file / self.member)

    @property
    def name(self) -> Path:
        """Its path without `.gz`."""
        path = self.file / self.member
        return path.with_suffix("") if path.suffix.lower() == ".gz" else path

    @contextmanager
    def binary(self) -> Iterator[Any]:
        try:
            with ExitStack() as held:
                stream: Any = held.enter_context(self.file.open("rb"))
                for name in filter(None, re.split(r"(?<=\.zip)/", self.member)):  # it may be in a zip in the zip
                    stream = held.enter_context(zipfile.ZipFile(stream).open(name))
                yield gzip.open(stream) if str(self).lower().endswith(".gz") else stream  # noqa: SIM115
        except (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError) as error:
            raise DialogymError(f"Cannot read {self}: {getattr(error, 'strerror', None) or error}.") from error

    def lines(self, most: int = MOST_CHARACTERS, checked: bool = True) -> Iterator[tuple[int, str]]:
        """Each line, with its end, after its number. Unless `checked`, a stray byte comes as a surrogate.

        A Markdown fence around the whole file, as a chat model writes one, comes as empty lines.
        """
        lines = self._lines(most, checked)
        for number, line in lines:
            yield number, "\n" if _FENCE.fullmatch(line) else line
            if line.strip():
                yield from self._fenced(lines, number) if _FENCE.fullmatch(line) else lines

    def _fenced(self, lines: Iterator[tuple[int, str]], start: int) -> Iterator[tuple[int, str]]:
        held: list[tuple[int, str]] = []  # a fence within a quoted cell does not end the file
        for item in lines:
            if item[1].strip():
                yield from held
                held.clear()
            if held or item[1].strip() == "```":
                held.append(item)
            else:
                yield item
        if not held:
            raise DialogymError(f"{self}, line {start}: this Markdown fence does not end with the file. Remove it.")

    def _lines(self, most: int, checked: bool) -> Iterator[tuple[int, str]]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with self.binary() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            try:
                for number, line in enumerate(iter(lambda: text.readline(most + 1), ""), 1):
                    if len(line) > most and not line.endswith("\n"):
                        raise DialogymError(f"{self}, line {number}: it is past the limit of {most:,} characters.")
                    if checked and _UNREADABLE.search(line):
                        raise self._unreadable(f"line {number}", line)
                    yield number, line.removeprefix("\ufeff")  # where files were joined
            except UnicodeError as error:
                raise self._unreadable(str(error), "") from None

    def first_lines(self, count: int = 10) -> list[str]:
        """Those that are not empty."""
        lines = islice(self.lines(checked=False), _FIRST_LINES)
        return list(islice((line for _, line in lines if line.strip()), count))

    def is_larger(self, size: int) -> bool:
        """Than so many bytes, once it is unpacked. No more than that is unpacked, and none of it is kept."""
        if not self.member and self.name == self.file:
            return self.file.stat().st_size > size
        with self.binary() as stream:
            while size >= 0 and (block := stream.read(2**20)):
                size -= len(block)
        return size < 0

    def digest(self) -> str:
        with self.binary() as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def _unreadable(self, place: str, line: str) -> DialogymError:
        cause = "it holds NUL bytes, as UTF-16 and binary files do" if "\0" in line else None
        return DialogymError(
            f"{self}, {place}: {cause or f'this is not {self.encoding.upper()} text'}. "
            f"Save it as UTF-8{'; for a corpus, --encoding names another' * self.has_flags}."
        )


class StandardInput(Source):
    def __str__(self) -> str:
        return "standard input"

    @contextmanager
    def binary(self) -> Iterator[Any]:
        yield sys.stdin.buffer
