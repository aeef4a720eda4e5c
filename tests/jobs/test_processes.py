"""Two CPU processes under torchrun. Run as a script, this file stores one step's gradient."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dialogym import processes
from dialogym.agents import estimators
from dialogym.agents.reinforce import Reinforce
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.rewards.mix import Mix
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources


def gradients(run):
    """Summed exactly over the words, and with draws for all but a few."""
    with mock.patch.object(estimators, "COMMON_WORDS", 8):
        _, drawn = gradient(run)
    episodes, exact = gradient(run)
    assert not drawn.equal(exact)
    return episodes, torch.cat([drawn, exact])


def gradient(run):
    resources = Resources.open(run, device="cpu")
    core = CascadeBatch(
        Examples.of(resources.corpus, resources.neighbours, "train"), Mix("critic", resources), resources.device
    )
    settings = resources.settings.model_copy(update={"clip_norm": 1e9})
    trainer = Reinforce(core, resources.masker, resources.generator, settings)
    trainer.step()
    weights = [*trainer.masker.parameters(), *trainer.generator.parameters()]
    return len(core), torch.cat([weight.grad.flatten() for weight in weights])


def torchrun(*arguments, fails=False):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [*command, "--nproc-per-node=2", *arguments], capture_output=True, env=environment, text=True
    )
    assert bool(result.returncode) == fails, result.stderr
    return result.stderr if fails else result.stdout


def test_two_processes_give_the_gradient_of_one(run, tmp_path):
    torchrun(__file__, run, tmp_path)
    episodes, whole = gradients(run)
    assert whole.norm() > 0.1
    for rank in range(2):
        played, shared = torch.load(tmp_path / f"{rank}.pt")
        assert played == episodes / 2
        assert (shared - whole).norm() < 1e-5 * whole.norm()


@pytest.mark.slow
def test_two_processes_make_one_whole_run(toy_config, tmp_path):
    printed = torchrun("-m", "--", "dialogym", "cascade", "--config", toy_config, "--out", tmp_path / "run")
    assert printed.count("perplexity") == 1
    assert json.loads((tmp_path / "run/report.json").read_text())["critic"]["beats_random"] > 0.7


def test_two_processes_learn_as_one_does(tiny, cli, tmp_path):
    """By PPO, whose advantages depend on the whole batch."""
    (tmp_path / "prompts.txt").write_text("\n".join(f"Do you like {'tea ' * count}?" for count in range(12)))
    (tmp_path / "mine.py").write_text(
        "def long(episodes):\n    return [len(text) for text in episodes.responses]\n"
        "def asks(dialogues, seeds):\n    return [('So?', 'Tea?')[seed % 2] for seed in seeds]\n"
    )
    given = f"--model {tiny.gpt2} --prompts prompts.txt --reward mine.py:long --turns 2 --partner mine.py:asks"
    given = f"{given} --algorithm ppo --epochs 2 --size smoke --max-new-tokens 4 --device cpu --out".split()
    assert cli("learn", *given, "one").status == 0
    torchrun("-m", "--", "dialogym", "learn", *given, "two")
    one, two = (RunFolder.open(name) for name in ("one", "two"))
    for alone, shared in zip(*(list(run.read_lines("metrics.jsonl"))[1:] for run in (one, two)), strict=True):
        for name in ("reward", "kl", "gradient_norm"):
            assert shared[name] == pytest.approx(alone[name], rel=1e-3, abs=1e-4)
    assert list(one.read_lines("samples.jsonl")) == list(two.read_lines("samples.jsonl"))


def test_a_process_that_outlives_another_says_so_without_a_traceback(tmp_path):
    (tmp_path / "learn.py").write_text(
        "import signal\n"
        "from dialogym import DialogymError, processes\n"
        "from dialogym.experiments._command import command\n"
        "@command\n"
        "def main(argv):\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "    with processes.joined():\n"
        "        if processes.gathered(0) and processes.rank():\n"
        "            raise DialogymError('The reward failed.')\n"
        "        processes.gathered(0)\n"
        "main()\n"
    )
    said = torchrun(tmp_path / "learn.py", fails=True)
    assert "Error: The reward failed." in said
    assert "Error: Another process of this run has stopped." in said
    assert "RuntimeError" not in said


if __name__ == "__main__":
    with processes.joined():
        torch.save(gradients(sys.argv[1]), f"{sys.argv[2]}/{processes.rank()}.pt")
