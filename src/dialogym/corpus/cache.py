"""Prepared corpora and their retrievals, kept between runs under a digest of all that shapes them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from dialogym.corpus.conversation import split_of
from dialogym.corpus.corpus import FORMAT_VERSION, Corpus
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.readers import BUILT_IN, find_inputs, read_conversations
from dialogym.corpus.retrieval import Neighbours, find_neighbours
from dialogym.corpus.sources import Source
from dialogym.corpus.text import Vocabulary
from dialogym.errors import DialogymError
from dialogym.files import SCRATCH, damaged_file, new_folder, read_json, read_text, write_json
from dialogym.progress import SILENT, Progress
from dialogym.settings import CorpusSettings, RunSettings

_SMOKE_CONVERSATIONS = 600
_RULES = 6
"""Raise it when reading, tokens, splits or retrieval give another result, so that no old entry is served."""


def _cache_folder() -> Path:
    return Path(os.environ.get("DIALOGYM_CACHE") or platformdirs.user_cache_dir("dialogym"))


def cached_corpus(
    settings: CorpusSettings,
    vocabulary: Vocabulary | None = None,
    progress: Progress = SILENT,
    retrieval: Path | None = None,
) -> Corpus:
    """The corpus that `settings` describe. A run of size `smoke` takes only a part of the built-in one.

    A stored `retrieval` of this very corpus shows which pairs are kept, which saves the search for near copies.
    """
    is_smoke = isinstance(settings, RunSettings) and settings.size == "smoke"
    most = _SMOKE_CONVERSATIONS if is_smoke and not settings.data else None

    def shape() -> dict[str, object]:
        digest = cache(_packed_digest)  # a zip has many sources
        return settings.model_dump(include=set(CorpusSettings.model_fields)) | {
            "data": [[[*_describe(source), digest(source.file)] for source in item] for item in find_inputs(settings)],
            "built_in": (not settings.data or BUILT_IN in settings.data) and version(BUILT_IN),
            "stop_words": settings.stop_words and read_text(settings.stop_words),
            "vocabulary": vocabulary and vocabulary.words,
            "conversations": most,
            "kept_as_in": retrieval and read_json(retrieval / "neighbours.json"),
            "format": [FORMAT_VERSION, _RULES],
        }

    def build(folder: Path) -> None:
        notes: list[str] = []  # the entry gives them each time that it is served
        conversations = islice(read_conversations(settings, notes.append), most)
        kept = Neighbours.pairs_in(retrieval) if retrieval else None
        build_corpus(conversations, settings, vocabulary, progress, folder, kept, notes.append).save(folder)
        write_json(folder / "notes.json", notes)
        if shape() != before:
            raise DialogymError("A file of the corpus changed while it was being read. Run the command again.")

    before = shape()
    entry = _entry("corpus", before, build, progress)
    for note in read_json(entry / "notes.json"):
        progress.note(note)
    return Corpus.load(entry)


def cached_neighbours(corpus: Corpus, settings: CorpusSettings, progress: Progress = SILENT) -> Neighbours:
    search = [settings.query_candidates, settings.response_candidates, settings.min_jaccard, settings.max_jaccard]
    find = partial(find_neighbours, corpus, settings, progress)
    return cached_retrieval(corpus, [search, sorted(corpus.stop_words)], find, progress)


def cached_retrieval(
    corpus: Corpus, shape: list[Any], find: Callable[[Path], Neighbours], shown: Progress
) -> Neighbours:
    """`shape` has all that it depends on besides the corpus. `find` is given a folder for its scratch files."""
    key = [corpus.digest, *shape, _RULES]
    entry = _entry("retrieval", key, lambda folder: find(folder).save(folder, corpus.digest), shown)
    return Neighbours.load(entry, corpus.digest)


def _entry(kind: str, shape: object, build: Callable[[Path], None], progress: Progress) -> Path:
    """Its folder, which is made now if it is missing or damaged."""
    folder = _cache_folder() / f"{kind}-{hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()[:20]}"
    if folder.is_dir() and (damaged := damaged_file(folder, must_be_listed=True)):
        progress.note(f"The cache's {damaged} is damaged, and is made again.")
        shutil.rmtree(folder, ignore_errors=True)
    try:
        if not folder.is_dir():
            _make(folder, build)
    except BrokenPipeError:  # the display's, not the cache's
        raise
    except OSError as error:
        reason = error.strerror or f"its disk may be full ({error})"
        raise DialogymError(
            f"Cannot write to the cache folder {folder.parent}: {reason}. Make room there, or set DIALOGYM_CACHE to "
            "a folder that you can write to."
        ) from error
    return folder


def _make(folder: Path, build: Callable[[Path], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    for scratch in folder.parent.glob(f".*{SCRATCH}"):  # a killed process leaves its own, and its lock free
        with suppress(Timeout), _lock(scratch.name.split(".")[1]).acquire(blocking=False):
            shutil.rmtree(scratch, ignore_errors=True)
    with _lock(folder.name):
        if not folder.is_dir():
            with new_folder(folder) as unfinished:
                build(unfinished)


def _lock(entry: str) -> FileLock:
    return FileLock(_cache_folder() / f".{entry}.lock")


def _describe(source: Source) -> list[str | None]:
    """All that its name says about how it is read."""
    return [source.name.suffix, source.member, split_of(source.name), split_of(source.file)]


def _packed_digest(file: Path) -> str:
    """Unpacking could take long, for a file that is then refused as too large."""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise DialogymError(f"Cannot read {file}: {error.strerror}.") from error
