"""`dialogym.train`: pretrain what is missing, train both agents by policy gradient, and evaluate."""

from pathlib import Path
from typing import Any

from dialogym import processes
from dialogym.agents.baselines import Baseline
from dialogym.agents.reinforcement import final_report, reinforce
from dialogym.jobs.start import start_run
from dialogym.progress import Progress
from dialogym.rewards.mix import RewardSpec
from dialogym.runs.log import Tracker


def train(
    reward: RewardSpec | None = None,
    baseline: str | Baseline | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    progress: Progress | None = None,
    callback: Tracker | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what the `cascade` command does, and return `report.json` with the run's folder under `"run"`.

    Any field of `dialogym.settings.Settings` may be a keyword. `progress=Progress()` shows nothing.
    `callback` is given each line of `metrics.jsonl` as a dict, for a tracker of your own.
    """
    options = settings | {"reward": reward, "baseline": baseline, "out": out, "resume": resume, "config": config}
    with start_run("cascade", options | {"callback": callback}, progress) as run:
        if not processes.by_first(lambda: run.resources.folder.has("trained")):
            reinforce(run)
        return processes.by_first(lambda: final_report(run))
