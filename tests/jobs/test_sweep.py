import json

import pytest

QUICK = ("--steps", 2, "--check-every", 1, "--test-queries", 20, "--check-queries", 10)
BRIEF = [f"--{network}-steps=5" for network in ("masker", "generator", "inverse", "critic", "judge", "matcher")]


@pytest.mark.slow
def test_a_sweep_pretrains_once_and_summarises_its_runs(cli, toy_config, tmp_path):
    arguments = ("sweep", "--config", toy_config, "--baselines", "none,learned", "--seeds", 2, "--out", "s", *QUICK)
    result = cli(*arguments, *BRIEF)
    assert (result.status, result.err.count("Pretrain the masker ...")) == (0, 1)
    summary = (tmp_path / "s/sweep.json").read_text()
    variant = json.loads(summary)["variants"]["learned"]
    reports = [json.loads((tmp_path / run / "report.json").read_text()) for run in variant["runs"]]
    first, second = (report["after"]["reward"] - report["before"]["reward"] for report in reports)
    assert variant["change"]["reward"]["mean"] == pytest.approx((first + second) / 2)
    assert first != second
    assert variant["episodes"] == [0, 64, 128]
    assert (tmp_path / "s/curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Reinforce" not in cli(*arguments, *BRIEF, "--resume").err
    assert (tmp_path / "s/sweep.json").read_text() == summary


def test_algorithms_and_rewards_with_markup_in_their_names(cli, run, tmp_path):
    (tmp_path / "$_{a$.py").write_text("one = lambda episodes: [1] * len(episodes)")
    rewards = "length+$_{a$.py:one=0.5"
    axes = "--algorithms", "reinforce", "a2c", "--rewards", rewards
    result = cli("sweep", "--run", run, *axes, "--seeds", 1, "--out", "s", *QUICK)
    assert result.status == 0
    assert list(json.loads((tmp_path / "s/sweep.json").read_text())["variants"]) == [
        f"{rewards}, reinforce",
        f"{rewards}, a2c",
    ]
    assert len(list(tmp_path.glob("s/*/seed-0/model.zip"))) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to compare"),
        (["--baselines", "none", "mean"], "no baseline called 'mean'"),
        (["--rewards", "bleu", "blue"], "no reward called 'blue'"),
        (["--algorithms", "ppo", "dqn"], "no algorithm called 'dqn'"),
        (["--vary", "clip-range=0.1,0.2"], "clip_range has no effect"),
        (["--algorithm", "ppo", "--baselines", "none", "learned"], "baseline has no effect"),
        (["--vary", "layers=1,2"], "cannot vary layers"),
    ],
)
def test_a_mistake_in_any_variant_stops_the_sweep_at_once(cli, run, tmp_path, arguments, message):
    assert message in cli("sweep", "--run", run, *arguments).error
    assert not (tmp_path / "runs").exists()


def test_a_sweep_of_anchors_sets_gains_against_the_kl(cli, run, resources, tmp_path):
    arguments = ("--vary", "generator-anchor=0,5", "--seeds", 1, "--generator-rate", 0.01, "--masker-rate", 0)
    assert cli("sweep", "--run", run, *arguments, "--out", "s", *QUICK, "--steps", 12).status == 0
    points = json.loads((tmp_path / "s/sweep.json").read_text())["anchors"]
    assert points["0"]["kl"] > points["5"]["kl"] > 0
    rows = json.loads((tmp_path / "s/anchors.json").read_text())["queries"]
    assert {row["context"][-1] for row in rows} <= {*map(resources.corpus.query, resources.corpus.split("validation"))}
    scores = resources.second_critic.score(
        [row["context"] for row in rows], [[*row["replies"].values()] for row in rows]
    )
    assert points["5"]["judge"]["gain"] == pytest.approx((scores[:, 2] - scores[:, 0]).mean().item(), abs=1e-4)
    assert (tmp_path / "s/anchors.png").read_bytes().startswith(b"\x89PNG")
