"""`dialogym.compare`: check what is asked, train what is missing, ask each system, and write the report."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.text import jaccard, tokenize
from dialogym.errors import DialogymError
from dialogym.files import damaged_file
from dialogym.jobs.cascade import check_rewards, check_trainer
from dialogym.plugins import describe_failure
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import display
from dialogym.rewards.mix import parse_terms
from dialogym.runs.critics import critic_part, open_critic
from dialogym.runs.folder import (
    file_stem,
    fresh_path,
    is_out_of_space,
    is_resumed,
    keeping_work,
    require_unused,
    write_config,
)
from dialogym.runs.log import RunLog, check_trackers
from dialogym.runs.resources import RESPONSE_WEIGHT
from dialogym.settings import LanguageModelSettings, WeightSettings, with_config
from dialogym.systems.knowledge import Graph, read_graph
from dialogym.systems.measuring import critic_digest, measure, read_vectors
from dialogym.systems.records import ComparisonFolder, SystemRecord
from dialogym.systems.report import write_report
from dialogym.systems.settings import BUILT_IN, KNOWING, CompareSettings, Entry, parse_system, parse_systems
from dialogym.systems.system import System, make_system, record_file, record_system, system_class
from dialogym.systems.workshop import Workshop
from dialogym.trust import remember, trusting, vet

_SEEDLESS = ("corpus", "retrieval", "knowledge", "pretrained/vectors", "pretrained/matcher", "matches")
"""The parts that further seeds copy from the first."""
_OF_MEASURING = {"judge", "also_judge", "judged_queries", "word_vectors"}
_ALWAYS_FREE = {"systems", "seeds", "device", "checkpoint_seconds", "wandb", *_OF_MEASURING}
_OF_KNOWLEDGE = {"knowledge", "knowledge_language", "facts", "entity_size", "transe_steps"}
_OF_RGRW = {
    *LanguageModelSettings.model_fields, *WeightSettings.model_fields, "response_weight", "equal_pairs", "exact_tuning"
}  # fmt: skip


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
        chosen, folder = with_config(config, chosen), ComparisonFolder(path)
        going_on = is_resumed(path, resume, bool(out), bool(chosen), shown) or ComparisonFolder.is_at(path)
        if going_on:
            settings, entries = _continued(ComparisonFolder.open(path), chosen)
            vet_stored(folder, chosen)
        else:
            settings = CompareSettings.resolve(chosen)
            entries = parse_systems(settings.systems)
            require_unused(path)
        _check(settings, entries, folder)
        graph, corpus = _new_graph(settings, folder, "knowledge" in chosen, shown), None
        if not going_on:
            corpus = cached_corpus(settings, progress=shown)
            folder.begin(settings)
        # What was given is the user's own. What a stranger stored does not become so by being trusted once.
        named = entries if "systems" in chosen or not going_on else []
        remember(dict(chosen if going_on else settings) | {"sources": [entry.source for entry in named]}, path)
        with folder.locked(), keeping_work("compare", path), RunLog(folder, shown, settings).running() as log:
            shown.note(f"The comparison's folder is {path}.")
            folder.set_aside_damage(shown.note)
            if not folder.has("corpus"):
                folder.store_corpus(corpus or cached_corpus(settings, progress=shown))
            if graph:
                write_config(path, settings)
                folder.store("knowledge", graph.save)
            workshop = Workshop(folder, settings, log)
            _store_inputs(workshop, entries)
            repeats = _further_seeds(folder, settings, chosen)
            failed = _record(workshop, entries)
            for repeat in repeats:
                failed |= _record_again(workshop, shown, *repeat)
            measure(workshop)
            with log.single("Write the report"):
                return write_report(folder, failed) | {"run": str(path)}


def _store_inputs(workshop: Workshop, entries: list[Entry]) -> None:
    """The test queries, the settings, and the responses that need no system."""
    if not (folder := workshop.folder).has("queries.jsonl"):
        folder.write_lines("queries.jsonl", list(_test_queries(workshop)))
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


def _record(workshop: Workshop, entries: Iterable[Entry]) -> dict[str, str]:
    """Train and ask the systems that have no record. Gives those that failed, each with the cause."""
    folder = workshop.folder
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
                    folder.drop_checkpoints()
            failed[entry.name] = str(error) if isinstance(error, DialogymError) else describe_failure(error)
            workshop.progress.note(f"The system {entry.name} failed: {failed[entry.name]}")
    return failed


def _record_again(
    first: Workshop, shown: Progress, repeat: ComparisonFolder, settings: CompareSettings, entries: list[Entry]
) -> Mapping[str, str]:
    """Under another seed, the systems that the first seed has finished."""
    due = first.folder.finished() - repeat.finished()
    if not (entries := [entry for entry in entries if entry.name in due]):
        return {}
    shown.note(f"Seed {settings.seed}, in {repeat.path}: {', '.join(entry.name for entry in entries)}.")
    with repeat.locked(), RunLog(repeat, shown, settings).running() as log:
        repeat.set_aside_damage(shown.note)
        for part in _SEEDLESS:
            if first.folder.has(part) and not repeat.has(part):
                repeat.copy_from(first.folder, part)
        repeat.write_lines("queries.jsonl", first.folder.queries())
        workshop = Workshop(repeat, settings, log)
        workshop.query_states = first.query_states
        return {f"{name} (seed {settings.seed})": cause for name, cause in _record(workshop, entries).items()}


def open_system(path: str | Path, name: str | None = None, progress: Progress = SILENT, **chosen: Any) -> System:
    """A finished system of a comparison, ready to `respond`. By default `cas`, or else the only one."""
    folder = ComparisonFolder.open(path)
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
        folder.part("trained")  # or it would be trained now, on whatever reward the folder's settings name
    return make_system(entries[name], Workshop(folder, settings, progress))


def _continued(folder: ComparisonFolder, chosen: Mapping[str, Any]) -> tuple[CompareSettings, list[Entry]]:
    """The settings list every system so far. The entries are those that are named, or else the unfinished ones.

    Seeds that are asked for beside some systems are theirs alone, so the settings keep the number that all get.
    """
    stored = folder.settings()
    settings = CompareSettings.resolve(stored.model_dump(), chosen)
    # A setting may change if it shapes no system, or none that has begun.
    has_rgrw = folder.has(RESPONSE_WEIGHT) or any(folder.path.glob("*/*rgrw*")) or folder.has("checkpoints")
    free = _ALWAYS_FREE.union(() if folder.has("knowledge") else _OF_KNOWLEDGE, () if has_rgrw else _OF_RGRW)
    for name in chosen.keys() - free:
        if getattr(settings, name) != getattr(stored, name):
            raise DialogymError(
                f"The comparison in {folder.path} has {name} = {getattr(stored, name)}, and cannot go on with "
                f"{getattr(settings, name)}: its systems would no longer be equal. Leave that out, or use a new --out."
            )
    if "systems" in chosen:
        kept = {"systems": _distinct([*stored.systems, *settings.systems]), "seeds": stored.seeds}
        return settings.model_copy(update=kept), parse_systems(settings.systems)
    brought = KNOWING if settings.study == "rgrw" and settings.knowledge and not stored.knowledge else []
    specs, finished = _distinct([*stored.systems, *brought]), folder.finished()
    return settings.model_copy(update={"systems": specs}), [e for e in parse_systems(specs) if e.name not in finished]


def vet_stored(folder: ComparisonFolder, chosen: Mapping[str, Any]) -> None:
    """Systems that are `chosen` are added to the stored ones, and each further seed has a list of its own."""
    given = (
        parse_systems(CompareSettings.resolve({"systems": chosen["systems"]}).systems) if "systems" in chosen else []
    )
    entries = (parse_system(spec) for place in (folder, *folder.repeats()) for spec in place.settings().systems)
    sources = [entry.source for entry in entries if entry not in given and not entry.is_file]
    # A finished system's file is not looked for, so the comparison goes on from any working folder.
    sources = [source for source in sources if not _is_missing(source.rpartition(":")[0])]
    vet(folder.settings().model_dump(exclude=set(chosen)) | {"systems": sources}, folder.path / "config.toml")


def _is_missing(file: str) -> bool:
    return file.endswith(".py") and not Path(file).exists()


def _check(settings: CompareSettings, entries: list[Entry], folder: ComparisonFolder) -> None:
    if settings.run or settings.continue_from:
        raise DialogymError("A comparison trains every system from scratch, so it takes no --run or --continue-from.")
    check_trackers(settings)
    if settings.generator != "lstm":
        raise DialogymError("--generator is for cascade. To compare RGRW, give --systems rgrw.")
    if any(entry.source.startswith("cas") for entry in entries):
        check_rewards(settings, parse_terms(settings.reward))
        check_trainer(settings, {})
        if settings.critic_teacher:
            open_critic(settings.critic_teacher)
        if settings.steps >= settings.generator_steps:
            raise DialogymError("cas takes its --steps out of --generator-steps, which must thus be the larger.")
    own_critics = [str(path / critic_part(settings.recipe)) for path in (folder.path, *folder.path.glob("seeds/*"))]
    for judge in filter(None, settings.judges):
        open_critic(judge)
        if critic_digest(judge) in map(critic_digest, [settings.critic] if settings.critic else own_critics):
            raise DialogymError("--judge must be a critic that no system trains against, and cas trains against this.")
    if settings.judged_queries == 1:
        raise DialogymError("--judged-queries must be 2 or more, or 0 for all of them.")
    for file in (settings.word_vectors, *(entry.source for entry in entries if entry.is_file)):
        if file and not Path(file).expanduser().is_file():
            raise DialogymError(f"There is no file {file}.")
    if settings.word_vectors:
        read_vectors(Path(settings.word_vectors).expanduser())
    for entry in entries:
        if not (entry.is_file or folder.has(f"pretrained/{entry.name}")):
            system_class(entry).check(settings)


def _new_graph(settings: CompareSettings, folder: ComparisonFolder, is_given: bool, progress: Progress) -> Graph | None:
    """The folder keeps its own copy, so the file is needed only once."""
    stored = folder.path / "knowledge"
    is_stored = stored.is_dir() and not damaged_file(stored)
    if not settings.knowledge or (is_stored and not is_given):
        return None
    graph = read_graph(settings.knowledge, settings.knowledge_language, progress)
    if is_stored and not graph.is_same(Graph.load(stored)):
        raise DialogymError(f"{settings.knowledge} has changed since the comparison read it. Use a new --out.")
    return None if is_stored else graph


def _further_seeds(
    folder: ComparisonFolder, settings: CompareSettings, chosen: Mapping[str, Any]
) -> list[tuple[ComparisonFolder, CompareSettings, list[Entry]]]:
    """Each is a comparison of its own in `seeds/`, and comes with the systems that this call is to train there.

    Its settings list its systems, and are stored now, so that a stopped call goes on by `--resume` alone.
    A `seeds` that is `chosen` beside `systems` is for those systems only, and that of the `settings` is for all.
    """
    asked, repeats = CompareSettings.resolve(settings.model_dump(), chosen), []
    wanted = {entry.name for entry in parse_systems(asked.systems)}
    seeded = [spec for spec in asked.systems if not (parse_system(spec).is_file or spec.lower() == "ir")]
    for number in range(1, asked.seeds if "seeds" in chosen else max(asked.seeds, 1 + len(folder.repeats()))):
        seed = (settings.seed + number) % 2**32
        repeat = ComparisonFolder(path := folder.path / f"seeds/{seed}")
        stored = ComparisonFolder.open(path).settings().systems if path.exists() else []
        if specs := _distinct([*stored, *(seeded if number < asked.seeds else ())]):
            own = settings.model_copy(update={"seed": seed, "seeds": 1, "systems": specs})
            write_config(path, own) if path.exists() else repeat.begin(own)
            repeats.append((repeat, own, [entry for entry in parse_systems(specs) if entry.name in wanted]))
    return repeats


def _distinct(specs: Sequence[str]) -> list[str]:
    return list({parse_system(spec).name: spec for spec in specs}.values())
