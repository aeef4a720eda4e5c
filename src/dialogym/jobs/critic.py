"""Training a critic alone, from a corpus or from people's choices, into a folder that `--critic` takes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.agents.pretraining import cascade_samples
from dialogym.agents.rounds import harden
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.messages import CHOSEN
from dialogym.corpus.records import Record, read_rows
from dialogym.corpus.splits import without_dialogues
from dialogym.critics.base import Critic
from dialogym.critics.choices import SCORES, Reply, TasteCritic, learn_choices, make_choices, preferred, rated
from dialogym.critics.encoders import CrossCritic, FrozenTraining, TowersCritic
from dialogym.critics.sense import new_critic, training_of
from dialogym.critics.settings import CriticCommandSettings
from dialogym.critics.training import measure_critic
from dialogym.errors import DialogymError
from dialogym.files import new_folder, read_json, write_json
from dialogym.jobs.cascade import make_plan
from dialogym.jobs.launch import launch
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.hub import fetch
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.reports.display import display
from dialogym.rewards.files import read_responses
from dialogym.runs.critics import open_critic
from dialogym.runs.folder import fresh_path, require_unused, write_config
from dialogym.runs.resources import Resources
from dialogym.settings import CriticSettings
from dialogym.systems.ratings import Ratings
from dialogym.systems.records import ComparisonFolder
from dialogym.trust import trusting

_TUNED = {"towers": TowersCritic, "cross": CrossCritic}
_REPLIES = "replies.json"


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
        return _train_from_choices(chosen | {"out": out, "resume": resume, "trust_code": trust_code}, progress)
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
    if own.critic_teacher and (settings.encoder != "lstm" or not (plan.models and settings.has_sense_critic)):
        raise DialogymError(
            "--critic-teacher teaches a sense critic, in rounds against a cascade's agents. Give --run."
        )
    if own.critic_teacher:
        open_critic(own.critic_teacher)
    excluded = [row for file in settings.exclude for row in read_responses(file)]
    encoder = None if settings.encoder == "lstm" else fetch(settings.encoder, "encoder")
    path.mkdir(parents=True, exist_ok=True)  # before the training, which a bad path would otherwise waste

    with display(progress) as shown:
        if own.critic:
            shown.note("--critic is not used: only --preferences and --ratings build on another critic.")
        cascade = Resources(plan.source, settings, shown, plan.same_corpus) if plan.source and plan.models else None
        corpus = cascade.corpus if cascade else cached_corpus(settings, progress=shown)
        if excluded:
            corpus = without_dialogues(corpus, ([*row.turns, str(row.values.get("reference", ""))] for row in excluded))
            shown.note(f"Left out {corpus.counts['excluded']:,} training pairs, of conversations in --exclude.")
            if corpus.counts["train"] < 2:
                raise DialogymError("--exclude leaves nothing to train on.")
        rng = seed_stage(settings.seed, "critic")
        critic: Critic
        if encoder and frozen:
            critic = FrozenTraining(corpus, settings, rng, shown).fit(*encoder, device)
        else:
            varied = not encoder and settings.has_sense_critic
            generated = cascade_samples(cascade, shown, varied) if cascade else {}
            generated = {pair: generated[pair] for pair in corpus.split("train").tolist() if pair in generated}
            if encoder:
                critic = _TUNED[settings.architecture](*encoder, settings.critic_turns, settings.critic_tokens)
            else:
                with shown.single("Fit word vectors"):
                    vectors = WordVectors.fit(corpus, settings.embedding_size)
                critic = new_critic(corpus, vectors, settings, shown)
            training_of(critic.to(device), corpus, settings, rng).fit(generated, progress=shown)
            critic = harden(critic, cascade, corpus, shown) if cascade else critic

        pairs = np.random.default_rng(0).permutation(corpus.split("validation"))[: settings.test_queries].tolist()
        with shown.single("Measure on validation pairs"):
            report = {"pairs": len(pairs), **measure_critic(critic, corpus, pairs), "corpus": corpus.counts}
    with new_folder(path) as partial:
        critic.save(partial)
        write_config(partial, settings)
        write_json(partial / "report.json", report)
    return report | {"critic": str(path)}


def _train_from_choices(options: Mapping[str, Any], progress: Progress | None = None) -> dict[str, Any]:
    """The folder keeps the replies, so a resumed training needs no file again."""
    with launch("critic", options, progress) as start:
        settings, folder = start.settings(CriticCommandSettings), start.folder
        if not (settings.preferences or settings.ratings):
            raise DialogymError("Only a critic that learns from --preferences or --ratings can be resumed.")
        if unused := [name for name in ("exclude", "data") if options.get(name)]:
            raise DialogymError(
                f"--{unused[0]} is for a critic that learns from a corpus. With --preferences or --ratings, only "
                "the rows of those files are learned from, so leave out of them what is to be kept for testing."
            )
        if folder.has("report.json"):
            start.display.note(f"The critic in {folder.path} is finished already.")
            return read_json(folder.path / "report.json") | {"critic": str(folder.path)}
        if start.is_resumed:
            replies = [Reply(tuple(turns), *rest) for turns, *rest in read_json(folder.path / _REPLIES)]
        else:
            replies = _read_replies(settings, start.display)
        choices, rng = make_choices(replies), seed_stage(settings.seed, "critic")
        critic = _untrained(settings).to(pick_device(settings.device))
        log = start.begin(settings, lambda path: write_json(path / _REPLIES, replies))
        report = {"pairs": len(choices.held_out), "training_pairs": len(choices.train)}
        report |= learn_choices(critic, choices, settings, rng, log)
        critic.save(folder.path)
        write_json(folder.path / "report.json", report)  # last, since it marks the critic as finished
        folder.drop_checkpoints()
    return report | {"critic": str(folder.path)}


def _untrained(settings: CriticCommandSettings) -> Critic:
    if settings.encoder == "lstm":
        return TasteCritic().added_to(open_critic(settings.critic)) if settings.critic else TasteCritic()
    if settings.critic or settings.architecture == "frozen":
        raise DialogymError(
            "With people's choices, --encoder tunes a new critic as --architecture cross or towers. To build on a "
            "critic that stays frozen, give it as --critic, and leave --encoder out."
        )
    encoder, tokenizer = fetch(settings.encoder, "encoder")
    return _TUNED[settings.architecture](encoder, tokenizer, settings.critic_turns, settings.critic_tokens)


def _read_replies(settings: CriticCommandSettings, progress: Progress) -> list[Reply]:
    left_out = Counter[str]()
    records = (record for file in settings.preferences for record in read_rows(file, [*CHOSEN, *SCORES]))
    replies = preferred(records, settings, left_out)
    for file in settings.ratings:
        replies += rated(_rated_rows(Path(file).expanduser()), file, settings, left_out)
    for reason, count in left_out.items():
        progress.note(f"Left out {count:,} {reason}.")
    return replies


def _rated_rows(path: Path) -> Iterator[Record]:
    """`rate` saves a query's number, so its files are read beside their comparison."""
    homes = [path, *(above.parent for above in (path.absolute(), path.absolute().parent) if above.name == "ratings")]
    if not (path.exists() and (home := next(filter(ComparisonFolder.is_at, homes), None))):
        for place, row in read_rows(path, [*SCORES, *CHOSEN]):
            if isinstance(row, dict) and row.keys() >= {"comparison", "rater"}:
                raise DialogymError(
                    f"{place}: the rate command's files do not hold the queries. Merge this one into its comparison "
                    "by `dialogym rate DIR --merge FILE`, and give that folder as --ratings."
                )
            yield place, row
        return
    comparison = ComparisonFolder.open(home)
    queries = comparison.queries()
    for rating in Ratings(comparison).latest(path if path.is_file() else None):
        asked = queries[rating.query]
        turns = [*asked["context"], asked["query"]]
        yield str(path), {"context": turns, "response": rating.response, "score": rating.score}
