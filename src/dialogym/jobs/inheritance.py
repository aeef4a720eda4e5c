"""Deciding a new run's settings, and what it takes from an earlier run or the starter weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dialogym.errors import DialogymError
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import LANGUAGE_MODEL, RESPONSE_WEIGHT, Resources, cascade_run, critic_part, is_same_corpus
from dialogym.runs.resuming import resumed_settings
from dialogym.settings import (
    CorpusSettings,
    CriticSettings,
    EpisodeSettings,
    LanguageModelSettings,
    PretrainingSettings,
    ReinforceSettings,
    RewardSettings,
    Settings,
    WeightSettings,
    stored_under,
)
from dialogym.trust import vet

PRETRAINED = tuple(f"pretrained/{name}" for name in ("vectors", "masker", "generator", "inverse", "judge", "matcher"))
_NOT_IN_PRETRAINING = {"near_copy"}


@dataclass(frozen=True)
class Plan:
    settings: Settings
    source: RunFolder | None = None
    models: tuple[str, ...] = ()
    """The parts to copy from `source`."""
    same_corpus: bool = False

    def inherited(self, progress: Progress) -> Resources | None:
        """The source's models with the new run's corpus, if the plan takes either from it."""
        if self.source is None or not (self.models or self.same_corpus):
            return None
        return Resources(self.source, self.settings, progress, self.same_corpus)


def make_plan(chosen: Mapping[str, Any], schema: type[Settings] = Settings) -> Plan:
    """What is taken over brings its settings along, so that `config.toml` describes the models that ran."""
    own = schema.resolve(chosen)
    if own.continue_from:
        own = schema.resolve(chosen := {**_continued_training(own, chosen), **chosen})
    scratch, earlier = Plan(schema.resolve(chosen, {"from_scratch": True})), own.run or own.continue_from
    if not earlier and (own.from_scratch or own.data or own.size != "small"):
        return scratch
    source = cascade_run(earlier)
    stored = source.settings()

    def changed(group: Any) -> list[str]:
        return [name for name, value in stored.of(group).items() if name in chosen and getattr(own, name) != value]

    if not earlier and (set(changed(CorpusSettings)) - _NOT_IN_PRETRAINING or changed(PretrainingSettings)):
        return scratch
    inherited = {"size": stored.size} | stored.of(CorpusSettings)
    models: list[str] = []
    if not own.from_scratch:
        fixed = [name for name in changed(CorpusSettings) if name in ("vocabulary_size", "max_length")]
        if own.continue_from:
            fixed += changed(LanguageModelSettings) + (changed(WeightSettings) if stored.generator == "rgrw" else [])
        for name in changed(PretrainingSettings) + fixed:
            raise DialogymError(
                f"The models in {source.path} were pretrained with {name} = {getattr(stored, name)}. "
                f"To have {getattr(own, name)}, {'start a new run' if own.continue_from else 'add --from-scratch'}."
            )
        inherited |= stored.of(PretrainingSettings)
        models += [part for part in PRETRAINED if source.has(part)]
        if source.has(critic_part(own.recipe)) and not changed(CriticSettings):
            inherited |= stored.of(CriticSettings)
            models.append(critic_part(own.recipe))
        if source.has(RESPONSE_WEIGHT) and not changed(WeightSettings):
            inherited |= stored.of(WeightSettings)
            models.append(RESPONSE_WEIGHT)
        if "generator" not in changed(LanguageModelSettings) and stored.generator != "lstm":
            inherited |= stored.of(LanguageModelSettings)
            other_weight = changed(WeightSettings) or own.response_weight not in ("", stored.response_weight)
            if own.continue_from or not (
                changed(LanguageModelSettings) or (stored.generator == "rgrw" and other_weight)
            ):
                models += [LANGUAGE_MODEL] if source.has(LANGUAGE_MODEL) else []
    vet({name: value for name, value in inherited.items() if name not in chosen}, source.path / "config.toml")
    settings = schema.resolve(inherited, chosen)
    return Plan(settings, source, tuple(models), is_same_corpus(stored, settings, chosen))


def _continued_training(own: Settings, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The reward and the other settings of the training that is continued, unless others are chosen."""
    if own.run or own.from_scratch:
        raise DialogymError("--continue-from takes all the models from its run. Leave out --run and --from-scratch.")
    source = cascade_run(own.continue_from)
    source.part("trained")
    # The steps and rates of Stable-Baselines3 mean something else here.
    groups: list[Any] = [RewardSettings, EpisodeSettings, *([] if source.command == "sb3" else [ReinforceSettings])]
    names = {"seed", "recipe", "precision", *(name for group in groups for name in group.model_fields)}
    stored = stored_under(source.path / "config.toml", chosen)
    inherited = {name: stored[name] for name in names & stored.keys() - chosen.keys()}
    vet(inherited, source.path / "config.toml")
    return inherited


def resumed_plan(folder: RunFolder, chosen: Mapping[str, Any], schema: type[Settings], progress: Progress) -> Plan:
    settings = resumed_settings(folder, chosen, schema)
    # The corpus is stored after all that is copied.
    if not folder.set_aside_damage(progress.note) and folder.has("corpus"):
        return Plan(settings, folder, (), True)
    # With the files given again, a run that has its corpus from another run would read them anew.
    return make_plan(settings.model_dump(exclude=_same_files(settings)), schema)


def _same_files(settings: Settings) -> set[str]:
    earlier = settings.run or settings.continue_from
    source = RunFolder.open(earlier).settings() if earlier else None
    return {name for name in ("data", "stop_words") if source and getattr(source, name) == getattr(settings, name)}
