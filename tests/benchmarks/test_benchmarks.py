import json
import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dialogym.benchmarks import gpu
from dialogym.benchmarks.arithmetic import counting, operations
from dialogym.errors import DialogymError


def test_the_benchmark_measures_every_part(cli, run):
    result = json.loads(cli("benchmark", "--size", "smoke", "--run", run, "--json").out)
    assert result.keys() >= {"startup", "environments", "trainers", "profile"}
    assert list(result["environments"]) == [
        "Response-v0", "SkeletonMask-v0", "SkeletonMaskOneShot-v0", "Response-v0, staggered"
    ]  # fmt: skip
    assert min(result["trainers"][side]["curve"][-1]["episodes"] for side in ("ours", "alone", "doubled", "ppo")) >= 500
    after_300 = [result["trainers"][side]["curve"][2]["episodes"] for side in ("ours", "doubled")]
    assert after_300 == [5 * 64, 3 * 128]
    assert result["arithmetic"]["step_gflop"] > 0
    parts = {"mask", "sample responses", "reward", "log-probabilities and KL", "backward", "update"}
    assert result["profile"].keys() == parts


def test_the_benchmark_of_scale(cli, run):
    costs = json.loads(cli("benchmark", "--run", run, "--only", "scale", "--pairs", 2000, "--json").out)["scale"]
    assert (costs["tenth"]["pairs"], costs["whole"]["pairs"], costs["whole"]["same_as_exact"]) == (200, 2000, 1)


def test_both_sides_of_the_race_with_grpo_play_as_many_episodes_to_the_same_cap(cli, run, tiny, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(shutil.copytree(tiny.gpt2, tmp_path / "chat"))
    arguments = "--only", "grpo", "--model", "chat", "--size", "smoke", "--reward", "length", "--json"
    race = json.loads(cli("benchmark", "--run", run, *arguments).out)["grpo"]
    # One timed step of 8 episodes, of which a random model ends few before the cap of 16 tokens.
    assert all(100 < race[side]["tokens"] <= 8 * 16 for side in ("ours", "trl"))


@pytest.mark.slow
def test_the_count_of_operations_is_that_of_torch():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 7).requires_grad_(False))
    with counting(model) as counts, FlopCounterMode(display=False) as counter:
        model(torch.ones(2, 4, 3)).sum().backward()
    assert sum(counts) == counter.get_total_flops() == 2 * 8 * (2 * 15 + 2 * 35)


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
