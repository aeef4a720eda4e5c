"""The guards and the choice of a checkpoint, as the cascade uses them."""

import json

import torch

from dialogym.agents.cascade import load_trained
from dialogym.agents.guards import Guards
from dialogym.benchmarks.speed import our_trainer
from dialogym.rewards.mix import Mix


def test_agents_that_only_get_worse_are_not_kept(retrain, resources, tmp_path):
    def turncoat(episodes):
        """A check sees 20 or 30 episodes, and training sees 64, for which it pays the opposite."""
        sign = -1 if len(episodes) == 64 else 1
        return [sign * text.endswith("!") for text in episodes.responses]

    report = retrain(reward=turncoat, steps=40, check_every=8, patience=2, generator_rate=0.02)
    assert (report["kept"]["step"], report["kept"]["steps"], report["kept"]["validation_prompts"]) == (0, 16, 20)
    kept = load_trained(tmp_path / "out/trained")[1]
    assert all(map(torch.equal, kept.parameters(), resources.generator.parameters()))


def test_a_price_takes_only_from_the_replies_with_its_fault(resources, monkeypatch):
    trainer = our_trainer(resources, Mix("length", resources), guard=True)
    guards = trainer.guards = Guards([])
    guards._start, guards.prices["echo"] = ([], []), 1.0
    is_faulty = (torch.arange(64) % 2).numpy()
    monkeypatch.setattr(guards, "faults", lambda played: {"echo": (0.0, is_faulty)})
    groups, scores = trainer.roll_out(torch.arange(16).numpy())
    raw = scores.total.view(16, 4)
    gains = raw - raw.amin(1, keepdim=True)
    assert gains[:, 1::2].any()
    torch.testing.assert_close(groups.rewards, raw - gains / 2 * torch.tensor([0, 1, 0, 1]))


def test_a_few_prompts_choose_no_checkpoint(retrain):
    report = retrain(prompts=["Do you like tea?"], test_prompts=["Do you like jazz?", "Do you like rain?"])
    assert "kept" not in report and report["guards"]


def test_the_held_out_prompts_choose_nothing(retrain, tmp_path):
    queries, seen = [f"Do you like {topic} at {hour}?" for topic in ("tea", "jazz") for hour in range(30)], []

    def watched(episodes):
        seen.extend(episodes.queries if not (tmp_path / "out/trained").exists() else [])
        return [*map(len, episodes.responses)]

    report = retrain(reward=watched, prompts=queries[:50], test_prompts=queries[50:])
    assert seen and not {*seen} & {*queries[50:]}
    assert report["kept"]["validation_prompts"] > 1
    assert len([*map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines())]) == 10
