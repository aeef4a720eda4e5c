"""Speed beside the peers. Every ratio comes from one process, with the same models and reward on both sides."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from typing import Any

import gymnasium
import numpy as np

from dialogym.agents.evaluation import Evaluation
from dialogym.agents.pretraining import rehearsal
from dialogym.agents.reinforce import Reinforce
from dialogym.agents.settings import ENVIRONMENTS, Sb3Settings
from dialogym.benchmarks.arithmetic import now, operations, peak
from dialogym.corpus.text import END
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.metrics.significance import Estimate
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources

_FIRST_STEP = """
import gymnasium, dialogym
env = gymnasium.make("dialogym/Response-v0", run={run!r})
env.reset()
env.step(3)
"""
_CHECKS = 5
RACERS = {
    "ours": "ours, both agents",
    "alone": "ours, the generator alone",
    "ppo": "Stable-Baselines3 PPO",
}


def startup(resources: Resources, progress: Progress) -> dict[str, float]:
    """Seconds from starting Python to a rewarded first step: with an empty cache, and then again."""
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in progress.track("Time the first step", ("first", "later"), 2):
            started = time.perf_counter()
            script = _FIRST_STEP.format(run=str(resources.folder.path))
            subprocess.run([sys.executable, "-c", script], env=os.environ | {"DIALOGYM_CACHE": cache}, check=True)
            seconds[name] = time.perf_counter() - started
    return seconds


def environments(resources: Resources, slots: int, steps: int, progress: Progress) -> dict[str, dict[str, float]]:
    """Steps a second of each batched twin and of `SyncVectorEnv`, on the same episodes and random actions.

    Random responses run to the length cap, so they all finish at one step. In the `staggered` row they end
    after twelve tokens on average, as a policy's do, and the reward is called on few of them at a time.
    """
    cases = {env_id.removeprefix("dialogym/"): (env_id, 0.0) for env_id in ENVIRONMENTS}
    cases["Response-v0, staggered"] = ("dialogym/Response-v0", 1 / 12)
    results = {}
    for label, (env_id, end_chance) in progress.track("Time the environments", cases.items(), len(cases)):
        count = max(steps // 12, 1) if "OneShot" in env_id else steps
        speeds = {
            name: _steps_a_second(resources, env_id, mode, slots, count, end_chance)
            for name, mode in (("twin", "vector_entry_point"), ("sync", "sync"))
        }
        results[label] = speeds | {"ratio": speeds["twin"] / speeds["sync"]}
    return results


def _steps_a_second(resources: Resources, env_id: str, mode: str, slots: int, steps: int, end_chance: float) -> float:
    same_step: dict[str, Any] = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    arguments = {"vector_kwargs": same_step} if mode == "sync" else same_step
    settings = resources.settings
    envs = gymnasium.make_vec(
        env_id, slots, mode, reward=settings.reward, run=resources.folder.path, device=resources.device, **arguments
    )
    envs.action_space.seed(0)
    actions = np.array([envs.action_space.sample() for _ in range(steps + 1)])
    actions[np.random.default_rng(0).random(actions.shape) < end_chance] = END
    envs.reset(seed=0)
    envs.step(actions[0])
    started = time.perf_counter()
    for action in actions[1:]:
        envs.step(action)
    return slots * steps / (time.perf_counter() - started)


def trainers(resources: Resources, episodes: int, progress: Progress) -> dict[str, Any]:
    """Our trainer and PPO on `Response-v0`, each with its default settings, for the same number of episodes.

    `ours` trains the masker as well, and `alone` leaves it frozen as PPO does. The checks are not timed.
    """
    from dialogym.jobs.sb3 import Sb3Trainer

    settings, corpus = resources.settings, resources.corpus
    mix = Mix(settings.reward, resources)
    validation = Examples.of(corpus, resources.neighbours, "validation").sample(settings.test_queries)
    evaluation = Evaluation(validation, mix, resources.second_critic, settings)
    start = evaluation.rewards(resources.masker, resources.lstm)

    def race(name: str, trainer: Reinforce | Sb3Trainer) -> dict[str, Any]:
        progress.start(f"Time {name}", _CHECKS)
        seconds, curve = 0.0, []
        for check in range(1, _CHECKS + 1):
            started = time.perf_counter()
            while trainer.episodes < episodes * check / _CHECKS:
                trainer.step()
            seconds += time.perf_counter() - started
            gain = Estimate.of(evaluation.rewards(*trainer.agents) - start)
            curve.append({"seconds": seconds, "episodes": trainer.episodes, "gain": gain.mean, "error": gain.error})
            progress.advance()
        return {"episodes_a_second": trainer.episodes / seconds, "curve": curve}

    variants = {"ours": {}, "alone": {"masker_rate": 0.0}}
    results = {name: race(RACERS[name], our_trainer(resources, mix, **changes)) for name, changes in variants.items()}
    chosen = settings.model_dump(include={"size", "seed", "recipe", "temperature"})
    results["ppo"] = race(RACERS["ppo"], Sb3Trainer(resources, Sb3Settings.resolve(chosen), settings.reward))
    target, error = min((result["curve"][-1]["gain"], result["curve"][-1]["error"]) for result in results.values())
    for result in results.values():
        result["seconds_to_gain"] = _seconds_to(target, result["curve"]) if target > 2 * error else None
    return results | {
        "gain": target,
        "ratio": results["ours"]["episodes_a_second"] / results["ppo"]["episodes_a_second"],
    }


def _seconds_to(gain: float, curve: list[dict[str, float]]) -> float:
    """When a curve first reaches `gain`, on a straight line between two checks."""
    points = [(0.0, 0.0), *((point["gain"], point["seconds"]) for point in curve)]
    gains, seconds = zip(*next(couple for couple in pairwise(points) if couple[1][0] >= gain), strict=True)
    return float(np.interp(gain, gains, seconds))


def our_trainer(resources: Resources, mix: Mix, **changes: Any) -> Reinforce:
    batch = CascadeBatch(Examples.of(resources.corpus, resources.neighbours, "train"), mix, resources.device)
    settings = resources.settings.model_copy(update=changes)
    proxy = rehearsal(resources.corpus, resources.neighbours, settings)
    return Reinforce(batch, resources.masker, resources.lstm, settings, masker_loss=proxy)


def step_arithmetic(resources: Resources, steps: int, progress: Progress) -> dict[str, float]:
    """The matrix products of a training step, and how near their rate is to the device's peak.

    Counting is slow, so the same steps are taken twice from the same seed: once counted, and once timed.
    """
    device, mix = resources.device, Mix(resources.settings.reward, resources)
    trainer = our_trainer(resources, mix)
    trainer.step()
    total = sum(operations(trainer.step) for _ in progress.track("Count a step's arithmetic", range(steps), steps))
    trainer = our_trainer(resources, mix)
    trainer.step()
    started = now(device)
    for _ in range(steps):
        trainer.step()
    rate, most = total / (now(device) - started), peak(device, resources.settings.precision)
    return {"step_gflop": total / steps / 1e9, "gflops": rate / 1e9, "peak_gflops": most / 1e9, "share": rate / most}


def step_profile(resources: Resources, steps: int, progress: Progress) -> dict[str, float]:
    """Each part's share of a training step's time, by the host's clock: on a GPU, parts overlap."""
    from torch.profiler import ProfilerActivity, profile

    trainer = our_trainer(resources, Mix(resources.settings.reward, resources))
    trainer.step()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in progress.track("Profile our trainer", range(steps), steps):
            trainer.step()
    times = {
        e.key.removeprefix("step/"): e.cpu_time_total for e in profiler.key_averages() if e.key.startswith("step/")
    }
    return {name: spent / sum(times.values()) for name, spent in Counter(times).most_common()}
