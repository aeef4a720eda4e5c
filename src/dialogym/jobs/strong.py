"""Making the strong critic's weights, which ship in the package."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from dialogym.corpus.readers import read_rows
from dialogym.critics.choices import SCORES, rated
from dialogym.critics.strong import StrongCritic
from dialogym.critics.strong_training import contests, fit_strong_critic
from dialogym.errors import DialogymError
from dialogym.files import new_folder
from dialogym.progress import Progress
from dialogym.runs.resources import Resources

MODEL = "google/flan-t5-large"
_PAIRS = 500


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
    critic = StrongCritic(model).to(resources.device)
    fit_strong_critic(critic, *contests(resources.corpus, pairs, resources.settings.seed), replies, progress)
    shutil.rmtree(target, ignore_errors=True)
    with new_folder(target, checked=False) as partial:
        critic.save(partial)
