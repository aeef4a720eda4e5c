"""A user's own algorithm in `cascade`, `learn` and `sweep`, with results that no built-in one could give."""

import json
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest

import dialogym
from dialogym.agents.algorithms import GRPO
from dialogym.progress import Progress

MINE = """
from dialogym import Algorithm

def long(episodes):
    return [len(text) / 10 for text in episodes.responses]

class Contrary(Algorithm):
    def advantages(self, rollouts):
        returns = rollouts.returns()
        return rollouts.by_action(returns.nanmean(1, keepdim=True) - returns)

class Flat(Algorithm):
    def advantages(self, rollouts):
        return rollouts.rewards.sum(1)

class Endless(Algorithm):
    def advantages(self, rollouts):
        return rollouts.values / 0

class Raises(Algorithm):
    def advantages(self, rollouts):
        return rollouts.reward

class Detached(Contrary):
    def loss(self, rollouts, advantages, log_probabilities):
        return advantages.mean()
"""
PROMPTS = [f"Do you like tea {number}?" for number in range(64)]
LEARN = {"batch": 2, "max_new_tokens": 4, "test_episodes": 64, "check_queries": 4, "rate": 0.01, "device": "cpu"}
CASCADE = {"steps": 12, "generator_rate": 0.02, "temperature": 1.2, "test_queries": 60, "check_queries": 10}
CASCADE |= {"patience": 0}  # or the starting agents would be kept in place of worse ones


@pytest.fixture(autouse=True)
def _mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)
    Path("prompts.txt").write_text("\n".join(PROMPTS))


def flags(options):
    return [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", value)]


def gain(run):
    """In standard errors."""
    report = json.loads(Path(run, "report.json").read_text())
    return (report["after"]["reward"] - report["before"]["reward"]) / report["change_errors"]["reward"]


@pytest.fixture(params=["cascade", "learn"])
def train(request):
    if request.param == "cascade":
        return partial(request.getfixturevalue("retrain"), test_queries=10, check_queries=10)
    learn = partial(dialogym.learn, request.getfixturevalue("tiny").gpt2, PROMPTS[:16], **LEARN | {"test_episodes": 4})
    return lambda out, **options: learn(out=out, progress=Progress(), **options)


def test_in_a_sweep_it_lowers_the_reward_that_grpo_raises(cli, run):
    options = ["--run", run, "--reward", "mine.py:long", "--seeds", 1, "--out", "s", *flags(CASCADE)]
    assert cli("sweep", "--algorithms", "grpo", "mine.py:Contrary", *options).status == 0
    grpo, own = (gain(each["runs"][0]) for each in json.loads(Path("s/sweep.json").read_text())["variants"].values())
    assert own < -3 < 3 < grpo


def test_in_cascade_it_lowers_the_reward_and_the_verdict_sets_the_status(cli, run):
    options = ["--run", run, "--reward", "mine.py:long", "--out", "out", "--fail-unless", "gain", *flags(CASCADE)]
    assert cli("cascade", "--algorithm", "mine.py:Contrary", *options).status == 1
    assert gain("out") < -3
    assert tomllib.loads(Path("out/config.toml").read_text())["algorithm"] == "mine.py:Contrary"


def test_in_learn_it_lowers_the_reward(cli, tiny):
    options = ["--model", tiny.gpt2, "--prompts", "prompts.txt", "--reward", "mine.py:long", "--steps", 12]
    options += flags(LEARN | {"batch": 8, "anchor": 0, "patience": 0})
    assert cli("learn", "--algorithm", "mine.py:Contrary", *options, "--out", "out").status == 0
    assert gain("out") < -3


class Fading(dialogym.Algorithm):
    """It ignores the rewards and the advantages, and makes whatever was sampled likelier, ever less so."""

    stop_at = None

    def __init__(self):
        self.steps = 0

    def advantages(self, rollouts):
        self.steps += 1
        if self.steps == Fading.stop_at:
            raise KeyboardInterrupt
        return 0 * rollouts.values

    def loss(self, rollouts, advantages, log_probabilities):
        return -log_probabilities.sum(1).mean() / self.steps**2


@pytest.mark.slow
def test_an_object_learns_from_equal_rewards_and_resumes_with_its_state(train, monkeypatch):
    def weights(run):
        return [file.read_bytes() for file in sorted(Path(run, "trained").rglob("*.safetensors"))]

    train = partial(train, reward=lambda episodes: [1] * len(episodes), steps=4)
    train("whole", algorithm=(whole := Fading()))
    last = json.loads(Path("whole/metrics.jsonl").read_text().splitlines()[-1])
    assert (whole.steps, last["tied_groups"]) == (4, 1)
    assert last.get("kl", last.get("generator/kl")) > 1e-4

    monkeypatch.setattr(Fading, "stop_at", 3)
    with pytest.raises(KeyboardInterrupt):
        train("broken", algorithm=Fading)
    monkeypatch.setattr(Fading, "stop_at", None)
    train("broken", resume=True, algorithm=(fresh := Fading()))
    assert (fresh.steps, weights("broken")) == (4, weights("whole"))


def test_a_run_resumes_by_the_stored_name_and_a_strangers_needs_trust(cli, retrain, monkeypatch):
    report = retrain("mine", algorithm="mine.py:Contrary", steps=1, test_queries=10)
    shutil.rmtree("mine/trained")
    Path("mine/report.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("platformdirs.user_state_dir", lambda _: "another-user")
        for options in (["--resume", "--out", "mine"], ["--config", "mine/config.toml"]):
            assert "mine.py:Contrary. There is no record" in cli("cascade", *options).error
    assert dialogym.train(out="mine", resume=True, progress=Progress())["after"] == report["after"]


@pytest.mark.parametrize("command", ["cascade", "learn"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpro", "rloo, grpo, ppo, or give your own as file.py:name"),
        ("mine.py:long", "It has: Contrary, Flat, Endless, Raises, Detached."),
        ("mine.py:Flat", "must give an advantage for each action"),
        ("mine.py:Endless", "not finite"),
        ("mine.py:Raises", "mine.py, line 22, in advantages"),
        ("mine.py:Detached", "computed from log_probabilities"),
    ],
)
def test_a_faulty_one_is_refused_before_anything_is_opened(cli, command, name, message):
    result = cli(command, "--algorithm", name, *(["--model", "never-opened"] if command == "learn" else []))
    assert (result.status, Path("runs").exists()) == (2, False)
    assert message in result.error


def test_a_subclass_keeps_its_parents_promises_only_with_its_advantages():
    own, same = type("Own", (GRPO,), {"advantages": Fading.advantages}), type("Same", (GRPO,), {"loss": Fading.loss})
    assert (own.compares_samples, same.compares_samples) == (False, True)


def test_what_is_no_algorithm_is_refused_from_python_and_by_sb3(cli):
    with pytest.raises(dialogym.DialogymError, match=r"subclass of dialogym\.Algorithm"):
        dialogym.train(algorithm=len, progress=Progress())
    assert "ppo and a2c" in cli("sb3", "--algorithm", "mine.py:Contrary").error
