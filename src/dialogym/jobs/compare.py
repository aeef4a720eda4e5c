"""`dialogym.compare`: train what is missing, answer the test queries with each system, and write the report."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.text import jaccard, tokenize
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import display
from dialogym.runs.folder import (
    RunFolder,
    file_stem,
    fresh_path,
    is_out_of_space,
    is_resumed,
    keeping_work,
    require_unused,
    write_config,
)
from dialogym.runs.log import RunLog
from dialogym.runs.resources import Resources
from dialogym.settings import with_config
from dialogym.systems.measuring import measure
from dialogym.systems.page import write_report
from dialogym.systems.plan import check, continued, further_seeds, new_graph, vet_stored
from dialogym.systems.records import ComparisonFolder, SystemRecord
from dialogym.systems.settings import BUILT_IN, CompareSettings, Entry, parse_systems
from dialogym.systems.system import System, make_system, record_file, record_system
from dialogym.systems.workshop import Workshop
from dialogym.trust import remember, trusting, vet

_SEEDLESS = ("corpus", "retrieval", "knowledge", "pretrained/vectors", "pretrained/matcher", "matches")
"""The parts that further seeds copy from the first."""


def compare(
    *,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
    **chosen: Any,
) -> dict[str, Any]:
    """Do what the `compare` command does, and return `results.json` with the folder under `"run"`.

    If `out` is a comparison already, it goes on: its finished systems are kept, and the new ones are added.
    Any field of `CompareSettings` may be a keyword.
    """
    path = Path(out).expanduser() if out else fresh_path("compare")
    with display(progress) as shown, trusting(trust_code):
        chosen = with_config(config, chosen)
        going_on = is_resumed(path, resume, bool(out), bool(chosen), shown) or ComparisonFolder.is_at(path)
        if going_on:
            settings, entries = continued(ComparisonFolder.open(path), chosen)
            vet_stored(ComparisonFolder.open(path), chosen)
        else:
            settings = CompareSettings.resolve(chosen)
            entries = parse_systems(settings.systems)
        check(settings, entries, RunFolder(path))
        if not going_on:
            require_unused(path)
        graph = new_graph(settings, RunFolder(path), "knowledge" in chosen, shown)
        corpus = None if going_on else cached_corpus(settings, progress=shown)
        folder = ComparisonFolder.open(path) if going_on else ComparisonFolder.create(path, settings)
        # What was given is the user's own. What a stranger stored does not become so by being trusted once.
        named = entries if "systems" in chosen or not going_on else []
        remember(dict(chosen if going_on else settings) | {"sources": [entry.source for entry in named]}, path)
        with folder.run.locked(), keeping_work("compare", path), RunLog(folder.run, shown, settings).running() as log:
            shown.note(f"The comparison's folder is {path}.")
            folder.run.set_aside_damage(shown.note)
            if not folder.run.has("corpus"):
                folder.run.store_corpus(corpus or cached_corpus(settings, progress=shown))
            if graph:
                write_config(folder.path, settings)
                folder.run.store("knowledge", graph.save)
            workshop = Workshop(Resources(folder.run, settings, log), settings, log)
            _store_inputs(folder, workshop, entries)
            repeats = further_seeds(folder, settings, chosen)
            failed = _record(folder, workshop, entries)
            for repeat in repeats:
                failed |= _record_again(workshop, shown, *repeat)
            measure(folder, workshop)
            with log.single("Write the report"):
                return write_report(folder, failed) | {"run": str(path)}


def _store_inputs(folder: ComparisonFolder, workshop: Workshop, entries: list[Entry]) -> None:
    """The test queries, the settings, and the responses that need no system."""
    if not folder.run.has("queries.jsonl"):
        folder.run.write_lines("queries.jsonl", list(_test_queries(workshop)))
    queries, records = folder.queries(), {record.name: record for record in folder.records()}
    for entry in entries:
        if entry.name in records and not entry.is_file and records[entry.name].source != entry.source:
            raise DialogymError(
                f"The comparison has another system called {entry.name}. Name yours: NAME={entry.source}."
            )
    files = [record_file(entry, queries, folder.path / "queries.jsonl") for entry in entries if entry.is_file]
    write_config(folder.path, workshop.settings)
    for record in files:
        if record.name not in records or records[record.name].replies != record.replies:
            folder.save(record)
    if "human" not in records:
        folder.save(SystemRecord("human", "human", [{"response": row["reference"]} for row in queries]))


def _test_queries(workshop: Workshop) -> Iterator[dict[str, Any]]:
    corpus = workshop.corpus
    for pair in np.random.default_rng(0).permutation(corpus.split("test"))[: workshop.settings.test_queries].tolist():
        query = corpus.query(pair)
        retrieved = workshop.retriever.retrieve(words := workshop.words(query))
        # Search by meaning never reads the old query, so that one does not tell how near the corpus comes.
        nearest = [retrieved] if workshop.settings.search == "words" else workshop.retriever.similar(words, 1)
        yield {
            "query": query,
            "context": corpus.context(pair),
            "reference": corpus.response(pair),
            "retrieved_query": corpus.query(retrieved),
            "retrieved_response": corpus.response(retrieved),
            "similarity": jaccard(tokenize(query), tokenize("".join(map(corpus.query, nearest)))),
        }


def _record(folder: ComparisonFolder, workshop: Workshop, entries: Iterable[Entry]) -> dict[str, str]:
    """Train and ask the systems that have no record. Gives those that failed, each with the cause."""
    queries, finished, failed = folder.queries(), folder.finished(), {}
    for entry in (entry for entry in entries if entry.name not in finished and not entry.is_file):
        others = {path for path in folder.path.glob("checkpoints/*") if path.name != file_stem(f"Train {entry.name}")}
        try:
            folder.save(record_system(entry, make_system(entry, workshop), queries))
        except Exception as error:  # the other systems' results are worth having
            if is_out_of_space(error):
                raise
            # The user is to change its code or its settings. After a mere accident, a long training goes on.
            if isinstance(error, DialogymError) or entry.source not in BUILT_IN:
                for path in set(folder.path.glob("checkpoints/*")) - others:
                    shutil.rmtree(path, ignore_errors=True)
                if not others:
                    folder.run.drop_checkpoints()
            failed[entry.name] = str(error) if isinstance(error, DialogymError) else describe_failure(error)
            workshop.progress.note(f"The system {entry.name} failed: {failed[entry.name]}")
    return failed


def _record_again(
    first: Workshop, shown: Progress, repeat: ComparisonFolder, settings: CompareSettings, entries: list[Entry]
) -> Mapping[str, str]:
    """Under another seed, the systems that the first seed has finished."""
    folder, run = ComparisonFolder.open(first.resources.folder.path), repeat.run
    due = folder.finished() - repeat.finished()
    if not (entries := [entry for entry in entries if entry.name in due]):
        return {}
    shown.note(f"Seed {settings.seed}, in {run.path}: {', '.join(entry.name for entry in entries)}.")
    with run.locked(), RunLog(run, shown, settings).running() as log:
        run.set_aside_damage(shown.note)
        for part in _SEEDLESS:
            if folder.run.has(part) and not run.has(part):
                run.copy_from(folder.run, part)
        run.write_lines("queries.jsonl", folder.queries())
        workshop = Workshop(Resources(run, settings, log), settings, log)
        workshop.query_states = first.query_states
        failed = _record(repeat, workshop, entries)
    return {f"{name} (seed {settings.seed})": cause for name, cause in failed.items()}


def open_system(path: str | Path, name: str | None = None, progress: Progress = SILENT, **chosen: Any) -> System:
    """A finished system of a comparison, ready to `respond`. By default `cas`, or else the only one."""
    folder = ComparisonFolder.open(Path(path).expanduser())
    entries = {r.name: Entry(r.name, r.source) for r in folder.records() if r.name != "human"}
    name = name or ("cas" if "cas" in entries else next(iter(entries)) if len(entries) == 1 else None)
    if name not in entries:
        problem = f"has no finished system called {name!r}" if name else "needs --system"
        raise DialogymError(f"The comparison in {path} {problem}. It has: {', '.join(entries) or 'none'}.")
    if entries[name].is_file:
        raise DialogymError(f"{name} is a file of responses, and cannot answer new queries.")
    settings = CompareSettings.resolve(folder.settings().model_dump(exclude={"device"}), chosen)
    if (source := entries[name].source) not in BUILT_IN:
        vet({"source": source}, folder.path / "config.toml")
        vet(settings.model_dump(exclude={"systems", *chosen}), folder.path / "config.toml")
        progress.note(f"The system {name} runs the code {source}.")
    elif source.startswith("cas"):
        folder.run.part("trained")  # or it would be trained now, on whatever reward the folder's settings name
    return make_system(entries[name], Workshop(Resources(folder.run, settings, progress), settings, progress))
