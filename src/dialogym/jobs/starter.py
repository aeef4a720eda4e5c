"""Making the weights that ship in the package: the starter's, and the strong critic's."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from dialogym.agents.pretraining import prepare
from dialogym.corpus.records import read_rows
from dialogym.critics.choices import SCORES, rated
from dialogym.critics.strong import NEWS, StrongCritic, fit_strong_critic, wrong_replies
from dialogym.errors import DialogymError
from dialogym.files import new_folder
from dialogym.jobs.cascade import start_run
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import MATCHES, Resources
from dialogym.settings import RECIPES

MODEL = "google/flan-t5-large"
_PAIRS = 500
BUDGETS = {
    "dropout": 0.15,
    "masker_steps": 3000,
    "generator_steps": 8000,
    "inverse_steps": 1000,
    "judge_steps": 700,
    "critic_steps": 2000,
    "critic_samples": 70000,
    "critic_words": "sentence-transformers/all-MiniLM-L6-v2",
    "critic_rounds": 3,
    "critic_teacher": "strong",
}


def make_strong(
    target: Path, ratings: str, progress: Progress, model: str = MODEL, pairs: int = _PAIRS, **chosen: Any
) -> None:
    """From the starter's corpus, and the rows of `ratings` that are ConTurE's, as its licence allows."""
    if chosen.keys() & {"out", "resume"}:
        raise DialogymError("--strong makes no run, so it takes no --out or --resume.")
    resources = Resources.open(progress=progress, **chosen)
    rows = [row for row in read_rows(ratings, SCORES) if isinstance(row[1], dict) and row[1].get("corpus") == "conture"]
    if not (replies := rated(rows, ratings, resources.settings, Counter())):
        raise DialogymError(f'{ratings} has no rated row whose "corpus" is "conture". Only those may be shipped.')
    critic = StrongCritic(model, NEWS).to(resources.device)
    fit_strong_critic(critic, *wrong_replies(resources.corpus, pairs, resources.settings.seed), replies, progress)
    shutil.rmtree(target, ignore_errors=True)
    with new_folder(target, checked=False) as partial:
        critic.save(partial)


def make_starter(target: Path, options: dict[str, Any], progress: Progress) -> None:
    """Pretrain in a run's folder, with both recipes' critics, and put the result in place of `target`."""
    budgets = BUDGETS if options.get("size", "small") == "small" else {}
    with start_run("starter", budgets | options | {"from_scratch": True}, progress) as run:
        folder, settings = run.resources.folder, run.resources.settings
        for recipe in RECIPES:
            prepare(Resources(folder, settings.model_copy(update={"recipe": recipe})), run.progress)
    pack(folder, target)


def pack(run: RunFolder, target: Path) -> None:
    """A run's folder without its corpus, which the chitchat-dataset package has, and in half precision."""
    if target.exists():
        shutil.rmtree(target)
    with new_folder(target, checked=False) as partial:
        for part in ("pretrained", "retrieval", MATCHES):
            shutil.copytree(run.part(part), partial / part, ignore=shutil.ignore_patterns("checksums.json"))
        for part in ("run.json", "config.toml", "corpus/vocabulary.json"):
            shutil.copy(run.part(part), partial)
        for path in partial.rglob("*.safetensors"):
            weights = load_file(path).items()
            save_file({name: each.half() if each.is_floating_point() else each for name, each in weights}, path)
