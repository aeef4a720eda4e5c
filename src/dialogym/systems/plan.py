"""What a comparison is to do, under each seed, and every mistake in that which can be seen before any work."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError
from dialogym.files import damaged_file
from dialogym.jobs.cascade import check_rewards, check_trainer
from dialogym.progress import Progress
from dialogym.rewards.mix import parse_terms
from dialogym.runs.folder import RunFolder, write_config
from dialogym.runs.log import check_trackers
from dialogym.runs.resources import RESPONSE_WEIGHT, critic_part, open_critic
from dialogym.settings import LanguageModelSettings, WeightSettings
from dialogym.systems.knowledge import Graph, read_graph
from dialogym.systems.measuring import critic_digest, read_vectors
from dialogym.systems.records import ComparisonFolder
from dialogym.systems.settings import KNOWING, CompareSettings, Entry, parse_system, parse_systems
from dialogym.systems.system import system_class
from dialogym.trust import vet

_OF_MEASURING = {"judge", "also_judge", "judged_queries", "word_vectors"}
_ALWAYS_FREE = {"systems", "seeds", "device", "checkpoint_seconds", "wandb", *_OF_MEASURING}
_OF_KNOWLEDGE = {"knowledge", "knowledge_language", "facts", "entity_size", "transe_steps"}
_OF_RGRW = {
    *LanguageModelSettings.model_fields, *WeightSettings.model_fields, "response_weight", "equal_pairs", "exact_tuning"
}  # fmt: skip


def continued(folder: ComparisonFolder, chosen: Mapping[str, Any]) -> tuple[CompareSettings, list[Entry]]:
    """The settings list every system so far. The entries are those that are named, or else the unfinished ones.

    Seeds that are asked for beside some systems are theirs alone, so the settings keep the number that all get.
    """
    stored, run = folder.settings(), folder.run
    settings = CompareSettings.resolve(stored.model_dump(), chosen)
    # A setting may change if it shapes no system, or none that has begun.
    has_rgrw = run.has(RESPONSE_WEIGHT) or any(folder.path.glob("*/*rgrw*")) or run.has("checkpoints")
    free = _ALWAYS_FREE.union(() if run.has("knowledge") else _OF_KNOWLEDGE, () if has_rgrw else _OF_RGRW)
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


def check(settings: CompareSettings, entries: list[Entry], folder: RunFolder) -> None:
    if settings.run or settings.continue_from:
        raise DialogymError("A comparison trains every system from scratch, so it takes no --run or --continue-from.")
    check_trackers(settings)
    if settings.generator != "lstm":
        raise DialogymError("--generator is for cascade. To compare RGRW, give --systems rgrw.")
    if any(entry.source.startswith("cas") for entry in entries):
        check_rewards(settings, parse_terms(settings.reward))
        check_trainer(settings, {})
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


def new_graph(settings: CompareSettings, folder: RunFolder, is_given: bool, progress: Progress) -> Graph | None:
    """The folder keeps its own copy, so the file is needed only once."""
    stored = folder.path / "knowledge"
    is_stored = stored.is_dir() and not damaged_file(stored)
    if not settings.knowledge or (is_stored and not is_given):
        return None
    graph = read_graph(settings.knowledge, settings.knowledge_language, progress)
    if is_stored and not graph.is_same(Graph.load(stored)):
        raise DialogymError(f"{settings.knowledge} has changed since the comparison read it. Use a new --out.")
    return None if is_stored else graph


def further_seeds(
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
        path = folder.path / f"seeds/{seed}"
        stored = ComparisonFolder.open(path).settings().systems if path.exists() else []
        if specs := _distinct([*stored, *(seeded if number < asked.seeds else ())]):
            own = settings.model_copy(update={"seed": seed, "seeds": 1, "systems": specs})
            repeat = ComparisonFolder.open(path) if path.exists() else ComparisonFolder.create(path, own)
            write_config(path, own)
            repeats.append((repeat, own, [entry for entry in parse_systems(specs) if entry.name in wanted]))
    return repeats


def _distinct(specs: Sequence[str]) -> list[str]:
    return list({parse_system(spec).name: spec for spec in specs}.values())
