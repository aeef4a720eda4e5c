"""Training a critic alone, into a folder that `--critic` takes."""

from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.exclusion import without_dialogues
from dialogym.critics.base import Critic
from dialogym.critics.frozen_training import train_frozen_critic
from dialogym.critics.sense_training import new_critic, training_of
from dialogym.critics.settings import CriticCommandSettings
from dialogym.critics.training import measure_critic
from dialogym.errors import DialogymError
from dialogym.files import new_folder, write_json
from dialogym.jobs.choices import TUNED, train_from_choices
from dialogym.jobs.inheritance import make_plan
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.hub import fetch
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.reports.display import display
from dialogym.rewards.files import read_rows
from dialogym.runs.folder import fresh_path, require_unused, write_config
from dialogym.settings import CriticSettings
from dialogym.stages.preparation import cascade_samples
from dialogym.trust import trusting


def train_critic(
    *,
    out: str | Path | None = None,
    resume: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
    **chosen: Any,
) -> dict[str, Any]:
    """Do what the `critic` command does, and return its `report.json` with the folder under `"critic"`.

    On the corpus of `run` or of the starter weights, that cascade's samples are among the negatives.
    """
    if resume or chosen.get("preferences") or chosen.get("ratings"):
        return train_from_choices(chosen | {"out": out, "resume": resume, "trust_code": trust_code}, progress)
    path = Path(out).expanduser() if out else fresh_path("critic")
    require_unused(path)
    own = CriticCommandSettings.resolve(chosen)
    with trusting(trust_code):
        plan = make_plan(chosen | (own.of(CriticSettings) if own.encoder != "lstm" else {}), CriticCommandSettings)
    settings = plan.settings
    assert isinstance(settings, CriticCommandSettings)
    device, frozen = pick_device(settings.device), settings.encoder != "lstm" and settings.architecture == "frozen"
    if settings.recipe == "paper" and (frozen or not plan.models):
        raise DialogymError(
            "Eq. 12 needs a cascade's samples, and an LSTM or a tuned encoder. Give --run, with --encoder lstm or "
            "--architecture towers or cross, or use --recipe guarded."
        )
    excluded = [row for file in settings.exclude for row in read_rows(file)]
    encoder = None if settings.encoder == "lstm" else fetch(settings.encoder, "encoder")
    path.mkdir(parents=True, exist_ok=True)  # before the training, which a bad path would otherwise waste

    with display(progress) as shown:
        if own.critic:
            shown.note("--critic is not used: only --preferences and --ratings build on another critic.")
        cascade = plan.inherited(shown) if plan.models else None
        corpus = cascade.corpus if cascade else cached_corpus(settings, progress=shown)
        if excluded:
            corpus = without_dialogues(corpus, ([*row.turns, str(row.values.get("reference", ""))] for row in excluded))
            shown.note(f"Left out {corpus.counts['excluded']:,} training pairs, of conversations in --exclude.")
            if corpus.counts["train"] < 2:
                raise DialogymError("--exclude leaves nothing to train on.")
        rng = seed_stage(settings.seed, "critic")
        critic: Critic
        if encoder and frozen:
            critic = train_frozen_critic(*encoder, corpus, settings, device, rng, shown)
        else:
            generated = (
                cascade_samples(cascade, shown, varied=not encoder and settings.has_sense_critic) if cascade else {}
            )
            generated = {pair: generated[pair] for pair in corpus.split("train").tolist() if pair in generated}
            if encoder:
                critic = TUNED[settings.architecture](*encoder, settings.critic_turns, settings.critic_tokens)
            else:
                with shown.single("Fit word vectors"):
                    vectors = WordVectors.fit(corpus, settings.embedding_size)
                critic = new_critic(corpus, vectors, settings, shown)
            training_of(critic.to(device), corpus, settings, rng).fit(generated, progress=shown)

        pairs = np.random.default_rng(0).permutation(corpus.split("validation"))[: settings.test_queries].tolist()
        with shown.single("Measure on validation pairs"):
            report = {"pairs": len(pairs), **measure_critic(critic, corpus, pairs), "corpus": corpus.counts}
    with new_folder(path) as partial:
        critic.save(partial)
        write_config(partial, settings)
        write_json(partial / "report.json", report)
    return report | {"critic": str(path)}
