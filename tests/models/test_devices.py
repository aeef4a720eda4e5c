import json
import os
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import dialogym
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_masker
from dialogym.models.decoding import sample
from dialogym.models.devices import pick_device
from dialogym.models.state import TrainingState
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.rewards.registry import BUILT_IN
from dialogym.runs.resources import Resources

GPU = os.environ.get("DIALOGYM_TEST_DEVICE", "cuda")  # a rehearsal of `make gpu` names the CPU


def needs_gpu(test):
    is_absent = GPU == "cuda" and not torch.cuda.is_available()
    return pytest.mark.gpu(pytest.mark.skipif(is_absent, reason="there is no CUDA GPU")(test))


def test_a_token_step_reads_nothing_back_to_the_host(run):
    """Meta tensors have no values, so any read of one raises, as does mixing them with the CPU's."""
    resources = Resources.open(run, device="cpu")
    resources.critic = resources.second_critic  # an LSTM, which reads ids; the sense critic reads text, on the host
    masker, generator, critic = (
        network.to("meta") for network in (resources.masker, resources.generator, resources.critic)
    )
    batch = CascadeBatch(Examples.of(resources.corpus, resources.neighbours, "train"), Mix("critic", resources), "meta")
    batch.reset(np.arange(3), np.arange(3), repeats=2)
    noise = torch.empty(6, 12, device="meta")
    play_masker(batch, masker, noise)
    logits, _ = generator.step(generator.start(batch.query[::2], batch.skeleton, 2), batch.written, True, 0.7)
    batch.respond(sample(logits, noise[:, 0]))
    reward = batch.reward.terms[0].reward
    assert reward.keywords["critic"] is critic
    assert reward(batch.episodes()).is_meta


def test_bf16_trains_with_a_kl_that_starts_at_zero(retrain, tmp_path):
    report = retrain(precision="bf16", steps=1)
    assert report["after"] != report["before"]
    assert json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])["generator/kl"] < 1e-2


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_whole_run_on_the_gpu(toy, tmp_path, precision):
    options = toy | {"device": GPU, "precision": precision, "baseline": "learned", "refresh_every": 2}
    report = dialogym.train(
        ["critic", *(f"{name}=0" for name in BUILT_IN)], out=tmp_path / "gpu", progress=Progress(), **options
    )
    assert report["critic"]["beats_random"] > 0.8


@needs_gpu
def test_the_gpu_gives_the_cpus_rewards(run):
    rewards = []
    for device in ("cpu", GPU):
        envs = gymnasium.make_vec("dialogym/Response-v0", 8, run=run, device=device)
        envs.reset(seed=0)
        rewards.append([envs.step([token] * 8)[1] for token in (9, 12, 3)][-1])
    assert rewards[1] == pytest.approx(rewards[0], abs=1e-2)


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [("auto", 1, "--nproc-per-node 1"), ("cuda:0", 2, "share one GPU"), ("mps", 2, "NVIDIA"), ("cuda", 2, "")],
)
def test_two_processes_need_a_gpu_each(monkeypatch, device, gpus, message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(dialogym.DialogymError, match=message) if message else nullcontext():
        assert pick_device(device) == torch.device("cuda")
    assert pick_device("cpu") == torch.device("cpu")


def test_a_checkpoint_has_the_random_state_of_the_gpu_that_trains(monkeypatch):
    network, second, restored = torch.nn.Module(), torch.device("cuda:1"), {}
    network.parameters = lambda: [SimpleNamespace(device=second)]
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"state of {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.update({device: state}))
    state = TrainingState({"network": network}, {})
    state.restore(state.capture())
    assert restored == {second: "state of cuda:1"}
