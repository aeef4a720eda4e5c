"""The weights that ship."""

import pytest

import dialogym
from dialogym.jobs.cascade import make_plan
from dialogym.jobs.starter import make_starter
from dialogym.progress import Progress
from dialogym.rewards.registry import BUILT_IN
from dialogym.runs.folder import STARTER
from dialogym.runs.resources import Resources


def test_they_fit_20_megabytes():
    assert sum(path.stat().st_size for path in STARTER.rglob("*") if path.is_file()) <= 20e6


@pytest.mark.parametrize("recipe", ["guarded", "paper"])
@pytest.mark.slow
def test_the_default_cascade_goes_straight_to_learning_with_every_reward(recipe, cli):
    watched = [f"--reward={name}=0" for name in BUILT_IN if name not in ("critic", "keyword")]
    brief = "--steps", 1, "--batch", 4, "--test-queries", 8, "--check-queries", 4, "--beam", 1
    result = cli("cascade", "--recipe", recipe, "--reward", "critic", *watched, *brief)
    stages = [line.removesuffix(" ...") for line in result.err.splitlines() if line.endswith(" ...") and line[0] != " "]
    assert stages[-3:] == ["Check the pretrained agents", "Reinforce both agents", "Evaluate on test queries"]
    assert stages[:-3] in ([], ["Read the corpus"])
    assert result.status == 0


@pytest.mark.slow
def test_they_are_well_trained(tmp_path):
    brief = {"steps": 1, "batch": 4, "test_queries": 200, "check_queries": 4, "beam": 1}
    report = dialogym.train(out=tmp_path / "run", progress=Progress(), **brief)
    assert report["skeleton"]["f1"] > max(0.63, report["skeleton"]["rule_f1"])
    assert report["before"]["perplexity"] < 100
    assert report["critic"]["beats_random"] > 0.68 and report["critic"]["beats_echo"] > 0.9


@pytest.mark.parametrize(
    "chosen", [{"from_scratch": True}, {"data": "a.tsv"}, {"size": "smoke"}, {"max_length": 30}, {"generator_steps": 5}]
)
def test_they_are_not_used_where_they_would_not_match_the_settings(chosen):
    assert make_plan({"steps": 5}).source.is_starter
    assert make_plan(chosen).source is None


@pytest.mark.slow
def test_making_them_keeps_the_models_and_leaves_the_corpus_out(toy, tmp_path):
    brief = {f"{network}_steps": 10 for network in ("masker", "generator", "inverse", "critic", "judge", "matcher")}
    make_starter(tmp_path / "starter", toy | brief | {"out": tmp_path / "run"}, Progress())
    assert not (tmp_path / "starter/corpus").exists()
    for recipe in ("guarded", "paper"):
        packed, whole = (Resources.open(tmp_path / name, recipe=recipe, device="cpu") for name in ("starter", "run"))
        scores = [each.critic.score([["Do you like tea?"]], [["I love tea!"]]).item() for each in (packed, whole)]
        assert scores[0] == pytest.approx(scores[1], abs=0.02)
