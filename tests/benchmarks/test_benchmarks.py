import json
import shutil
import subprocess

import pytest
import torch

from dialogym.benchmarks import gpu
from dialogym.benchmarks.arithmetic import operations
from dialogym.errors import DialogymError

PACKAGES = '[tool.setuptools.package-dir]\ndialogym = "src/dialogym"\n"dialogym.agents" = "agents"'
EARLIER_LEARN = """
import json, pathlib, sys
out = pathlib.Path(dict(flag.split("=", 1) for flag in sys.argv[2:])["--out"])
out.mkdir()
(out / "config.toml").write_text('precision = "fp32"')
(out / "metrics.jsonl").write_text('{"seconds": 9, "length": 3}\\n{"seconds": 13, "length": 10}')
rewards = {"before": 1, "after": 3, "change_errors": 0.5}
(out / "report.json").write_text(json.dumps({name: {"reward": value} for name, value in rewards.items()}))
"""


def test_the_benchmark_measures_every_part(cli, run):
    result = json.loads(cli("benchmark", "--size", "smoke", "--run", run, "--json").out)
    assert result.keys() >= {"startup", "environments", "trainers", "profile"}
    assert list(result["environments"]) == [
        "Response-v0", "SkeletonMask-v0", "SkeletonMaskOneShot-v0", "Response-v0, staggered"
    ]  # fmt: skip
    assert min(result["trainers"][side]["curve"][-1]["episodes"] for side in ("ours", "alone", "ppo")) >= 500
    assert result["trainers"]["ours"]["curve"][2]["episodes"] == 5 * 64  # the first step past 300
    assert result["arithmetic"]["step_gflop"] > 0
    parts = {"mask", "sample responses", "reward", "log-probabilities and KL", "backward", "update"}
    assert result["profile"].keys() == parts


def test_the_benchmark_of_scale(cli, run):
    costs = json.loads(cli("benchmark", "--run", run, "--only", "scale", "--pairs", 2000, "--json").out)["scale"]
    assert (costs["tenth"]["pairs"], costs["whole"]["pairs"], costs["whole"]["same_as_exact"]) == (200, 2000, 1)


def test_all_sides_of_the_race_play_as_many_episodes_to_the_same_cap(cli, run, tiny, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(shutil.copytree(tiny.gpt2, tmp_path / "chat"))
    arguments = "--run", run, "--only", "grpo", "--model", "chat", "--size", "smoke", "--reward", "length", "--json"
    assert "top of a clone" in cli("benchmark", *arguments, "--against", "HEAD").error

    # A clone whose `learn` is a stand-in, which shows whose code the other side runs.
    (tmp_path / "src/dialogym").mkdir(parents=True)
    (tmp_path / "agents").mkdir()
    files = {"pyproject.toml": PACKAGES, "src/dialogym/__init__.py": "", "agents/__init__.py": EARLIER_LEARN}
    for name, text in (files | {"src/dialogym/__main__.py": "import dialogym.agents"}).items():
        (tmp_path / name).write_text(text)
    for command in (["init"], ["add", "src", *files], ["commit", "--no-gpg-sign", "-m", "Begin"]):
        subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@example.org", *command], check=True)
    assert "could not be run" in cli("benchmark", *arguments, "--against", "none").error
    race = json.loads(cli("benchmark", *arguments, "--steps", 2, "--against", "HEAD").out)["grpo"]
    # One timed step of 8 episodes, of which a random model ends few before the cap of 16 tokens.
    assert all(100 < race[side]["tokens"] <= 8 * 16 for side in ("ours", "trl"))
    assert [race["revision"][name] for name in ("tokens", "tokens_a_second", "gain")] == [80, 20, 2]
    assert race["revision"]["ratio"] == race["ours"]["tokens_a_second"] / 20
    assert 0.1 < race["ours"]["memory_gb"] < 100


def test_a_recurrent_layers_operations_are_counted():
    network = torch.nn.LSTM(3, 5)
    assert operations(lambda: network(torch.ones(7, 2, 3))) == 2 * (7 * 2) * (3 + 5) * (4 * 5)
    assert torch.backends.mkldnn.enabled


def test_without_a_gpu_its_trial_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["gpu"])
    with pytest.raises(SystemExit, match="finds no CUDA GPU"):
        gpu.main()


def test_a_part_of_the_gpus_trial_that_fails_gets_a_row_and_the_next_still_runs():
    def broken():
        raise DialogymError("it broke")

    text, has_worked = gpu.table("Card", {"first": broken, "second": lambda: iter([("Speed", "3")])})
    assert text.splitlines()[2:] == ["| first | **Failed**: it broke |", "| Speed | 3 |"]
    assert not has_worked


def test_the_benchmark_of_the_verdict(cli, run):
    result = cli("benchmark", "--size", "smoke", "--run", run, "--only", "verdicts", "--json")
    found = json.loads(result.out)["verdicts"]
    assert (found["hacks"], found["caught"], found["named"]) == (2, 2, 2)
    assert (found["honest"], found["false_alarms"]) == (2, 0)
