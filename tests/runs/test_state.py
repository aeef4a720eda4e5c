"""What a checkpoint keeps of a user's reward, and what it must never keep."""

import functools
import json
import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import dialogym
from dialogym.models.state import TrainingState, load_state, passed_over, state_of
from dialogym.progress import Progress
from dialogym.runs.checkpoints import copied

KEY = "placeholder-123"


class Notes(Progress):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


class Counting:
    """It pays by how often it has been called, and raises at the call that `failing` names."""

    failing = None

    def __init__(self):
        self.calls, self.api_key, self.rng = 0, KEY, random.Random(0)

    def __call__(self, episodes):
        self.calls += 1
        if self.calls == self.failing:
            raise ConnectionError("down")
        return [len(text) % (self.calls + 1) + random.random() for text in episodes.responses]


@pytest.mark.parametrize(
    "value",
    [KEY, KEY.encode(), [1, (KEY,)], {"headers": {"auth": KEY}}, {KEY}, deque([KEY]), {f"Bearer {KEY}": 1}, Counting()],
)
def test_no_text_is_stored_at_any_depth_and_the_attribute_is_named(value):
    reward = SimpleNamespace(held=value, calls=3, seen=Counter({"I have 2 dogs.": 2, ("a", "b"): 1}))
    assert state_of(reward) == {"calls": 3, "seen": {"I have 2 dogs.": 2, ("a", "b"): 1}}
    assert passed_over(reward) == ["held"]


def test_state_dict_may_give_texts_also_behind_a_method_or_a_partial():
    class Own(Counting):
        def state_dict(self):
            return {"last": "a text"}

    for reward in (Own(), Own().__call__, functools.partial(Own())):
        assert (state_of(reward), passed_over(reward)) == ({"last": "a text"}, [])
    with pytest.raises(dialogym.DialogymError, match="type set"):
        copied({"seen": {1}})


def test_the_state_of_a_closure_and_of_a_networks_attributes_is_named():
    seen, network = [], nn.Sequential(nn.Linear(1, 1))
    network.calls = 0
    assert (passed_over(lambda episodes: seen), passed_over(network), passed_over(len)) == (["seen"], ["calls"], [])


def test_an_old_checkpoint_puts_no_key_back():
    reward = SimpleNamespace(api_key="new", set_since="new", removed_since=None, calls=0)
    load_state(reward, {"api_key": KEY, "set_since": None, "removed_since": KEY, "calls": 7})
    assert vars(reward) == {"api_key": "new", "set_since": "new", "removed_since": None, "calls": 7}


def test_only_frozen_weights_may_be_missing_from_a_checkpoint():
    network = nn.Linear(2, 2)
    network.bias.requires_grad_(False)
    state = TrainingState({"network": network}, {})
    stored = state.capture()
    state.restore(stored)
    weight = torch.zeros(2, 2)
    for weights, message in [
        ({}, "1 are missing, such as weight"),
        ({"weight": weight, "other": weight}, "1 are unknown, such as other"),
        ({"weight": weight[:1]}, "size mismatch"),
    ]:
        with pytest.raises(dialogym.DialogymError, match=message):
            state.restore(stored | {"network": weights})


@pytest.fixture(params=["cascade", "learn"])
def train(request, tmp_path):
    """Four steps of either command, on `Counting`."""
    if request.param == "cascade":
        return functools.partial(request.getfixturevalue("retrain"), reward=Counting, steps=4)
    prompts = [f"Do you like tea {n}?" for n in range(12)]
    small = {"size": "smoke", "steps": 4, "max_new_tokens": 4, "test_episodes": 4, "device": "cpu"}
    learn = functools.partial(dialogym.learn, request.getfixturevalue("tiny").gpt2, prompts, Counting, **small)
    return lambda out, **options: learn(out=tmp_path / out, **{"progress": Progress()} | options)


@pytest.mark.slow
def test_a_reward_that_raises_loses_no_step_and_leaks_no_key(train, tmp_path, monkeypatch):
    rows, calls, call = [], [], Counting.__call__
    monkeypatch.setattr(Counting, "__call__", lambda *given: calls.append(len(rows)) or call(*given))
    whole = train("whole", callback=rows.append, progress=(shown := Notes()))
    assert rows == [json.loads(line) for line in (tmp_path / "whole/metrics.jsonl").read_text().splitlines()]
    assert sum("leave out api_key, rng of the reward Counting" in note for note in shown.notes) == 1

    monkeypatch.setattr(Counting, "failing", calls.index(3) + 1)  # once steps 0, 1 and 2 are logged
    with pytest.raises(dialogym.DialogymError, match=r"down.* at step 3, .* up to step 2\. .* --resume --out"):
        train("broken", checkpoint_seconds=600)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    stored = [file.parent for file in files if file.match("broken/checkpoints/*/*/checkpoint.json")]
    assert [step.name for step in stored if not step.parent.name.startswith("rewards-before")] == ["2"]
    assert not any(KEY.encode() in file.read_bytes() for file in files)
    monkeypatch.setattr(Counting, "failing", None)
    assert train("broken", resume=True) | {"run": ""} == whole | {"run": ""}

    (tmp_path / "broken/report.json").write_text('{"before": {"rew')
    assert train("broken", resume=True) | {"run": ""} == whole | {"run": ""}


def test_a_reward_that_raises_in_a_live_check_keeps_that_step(retrain):
    sizes = []

    def reward(episodes):
        sizes.append(len(episodes))
        if sizes[-3:] == [64, 64, 20]:  # two steps, and then the check's queries
            raise ConnectionError
        return [1.0] * len(episodes)

    with pytest.raises(dialogym.DialogymError, match=r"at step 2, .* up to step 2\."):
        retrain(reward=reward, check_every=2, checkpoint_seconds=600)
