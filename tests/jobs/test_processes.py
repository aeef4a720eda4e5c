"""Two CPU processes under torchrun. Each start costs three imports of torch, so one serves several tests."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dialogym.agents import estimators
from dialogym.agents.reinforce import Reinforce
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.rewards.mix import Mix
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources

# It stores one step's gradient, runs `learn`, and then fails in the second process alone.
SCRIPT = """
import runpy, signal, sys, torch
from dialogym import DialogymError, processes
from dialogym.experiments import learn
from dialogym.experiments._command import command

@command
def main(argv):
    tests, run, folder, *options = argv
    with processes.joined():
        torch.save(runpy.run_path(tests)["gradients"](run), f"{folder}/{processes.rank()}.pt")
        learn.main([*options, "--out", f"{folder}/two"])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if processes.gathered(0) and processes.rank():
            raise DialogymError("The reward failed.")
        processes.gathered(0)

main(sys.argv[1:])
"""


def gradients(run):
    """Summed exactly over the words, and with draws for all but a few."""
    with mock.patch.object(estimators, "COMMON_WORDS", 8):
        _, drawn = gradient(run)
    episodes, exact = gradient(run)
    assert not drawn.equal(exact)
    return episodes, drawn, exact


def gradient(run):
    resources = Resources.open(run, device="cpu")
    batch = CascadeBatch(
        Examples.of(resources.corpus, resources.neighbours, "train"), Mix("critic", resources), resources.device
    )
    settings = resources.settings.model_copy(update={"clip_norm": 1e9})
    trainer = Reinforce(batch, resources.masker, resources.generator, settings)
    trainer.step()
    weights = [*trainer.masker.parameters(), *trainer.generator.parameters()]
    return len(batch), torch.cat([weight.grad.flatten() for weight in weights])


def torchrun(*arguments, fails=False):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*command, "--nproc-per-node=2", *arguments], capture_output=True, env=environment, text=True
    )
    assert bool(result.returncode) == fails, result.stderr
    return result.stderr if fails else result.stdout


@pytest.fixture(scope="module")
def pair(run, tiny, tmp_path_factory):
    """The folder that two processes of `SCRIPT` wrote, the options of their `learn`, and their standard error."""
    folder = tmp_path_factory.mktemp("pair")
    (folder / "prompts.txt").write_text("\n".join(f"Do you like {'tea ' * count}?" for count in range(12)))
    (folder / "mine.py").write_text(
        "def long(episodes):\n    return [len(text) for text in episodes.responses]\n"
        "def asks(dialogues, seeds):\n    return [('So?', 'Tea?')[seed % 2] for seed in seeds]\n"
    )
    options = ["--model", tiny.gpt2, "--prompts", folder / "prompts.txt", "--reward", folder / "mine.py:long"]
    options += ["--turns", "2", "--partner", folder / "mine.py:asks"]
    options += "--algorithm ppo --epochs 2 --size smoke --max-new-tokens 4 --device cpu".split()
    (folder / "learn.py").write_text(SCRIPT)  # only a command of that name may run in several processes
    said = torchrun("--", folder / "learn.py", __file__, run, folder, *options, fails=True)
    return SimpleNamespace(folder=folder, options=options, said=said)


def test_two_processes_give_the_gradient_of_one(run, pair):
    episodes, drawn, exact = gradients(run)
    assert min(drawn.norm(), exact.norm()) > 0.1
    for rank in range(2):
        played, shared_drawn, shared_exact = torch.load(pair.folder / f"{rank}.pt")
        assert played == episodes / 2
        assert (shared_exact - exact).norm() < 1e-5 * exact.norm()
        # Rounding may move a draw to the next rare word. With other noise for the draws, the two differ by 0.4.
        assert (shared_drawn - drawn).norm() < 1e-2 * drawn.norm()


@pytest.mark.slow
def test_two_processes_make_one_whole_run(toy_config, tmp_path):
    brief = [f"--{network}-steps=10" for network in ("masker", "generator", "inverse", "judge", "matcher")]
    printed = torchrun("-m", "--", "dialogym", "cascade", "--config", toy_config, *brief, "--out", tmp_path / "run")
    assert printed.count("perplexity") == 1
    assert json.loads((tmp_path / "run/report.json").read_text())["critic"]["beats_random"] > 0.7


def test_two_processes_learn_as_one_does(pair, cli):
    """By PPO, whose advantages depend on the whole batch."""
    assert cli("learn", *pair.options, "--out", "one").status == 0
    one, two = RunFolder.open("one"), RunFolder.open(pair.folder / "two")
    for alone, shared in zip(*(list(run.read_lines("metrics.jsonl"))[1:] for run in (one, two)), strict=True):
        for name in ("reward", "kl", "gradient_norm"):
            assert shared[name] == pytest.approx(alone[name], rel=1e-3, abs=1e-4)
    assert list(one.read_lines("samples.jsonl")) == list(two.read_lines("samples.jsonl"))


def test_a_process_that_outlives_another_says_so_without_a_traceback(pair):
    assert "Error: The reward failed." in pair.said
    assert "Error: Another process of this run has stopped." in pair.said
    assert "RuntimeError" not in pair.said
