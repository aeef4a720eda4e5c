"""Whole runs: what they leave, what they take over, and how they fail."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dialogym
from dialogym.progress import Progress

UNMEASURED = {"steps": 1, "test_queries": 4, "check_queries": 4}  # where the report does not matter
FIGURES = (
    "reward reward_error mismatched_reward dist1 dist2 length keep_share decoded_reward bleu2 unique_share perplexity"
)


class Recorder(Progress):
    def __init__(self):
        self.stages, self.warnings = [], []

    def start(self, stage, total, done=0):
        self.stages.append(stage)

    def warn(self, warnings):
        self.warnings += warnings


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def report_of(run):
    return json.loads((run / "report.json").read_text())


def test_a_runs_folder(run):
    report = report_of(run)
    assert set(FIGURES.split()) <= report["before"].keys() == report["after"].keys()
    assert {"precision", "recall", "f1", "accuracy", "f1_after", "rule_f1"} <= report["skeleton"].keys()
    assert report["critic"].keys() == {"beats_random", "beats_generated", "beats_echo"}
    samples = lines(run / "samples.jsonl")
    assert len(samples) == report["queries"] == 60
    assert {"query", "retrieved_query", "retrieved_response", "skeleton", "reference", "before", "after"} < samples[
        0
    ].keys()
    assert {"reward", "masker/kl", "generator/entropy", "tied_groups"} < lines(run / "metrics.jsonl")[-1].keys()
    assert tomllib.loads((run / "config.toml").read_text())["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("agent", ["masker", "generator"])
def test_both_agents_move(run, agent):
    before, after = (load_file(run / part / agent / "weights.safetensors") for part in ("pretrained", "trained"))
    assert all(not torch.equal(before[name], after[name]) for name in before)


def test_skeleton_use_plays_each_kind_of_skeleton(retrain):
    def kept(episodes):
        return [1 - skeleton.count("<blank>") / len(skeleton.split()) for skeleton in episodes.skeletons]

    report = retrain(reward=kept)
    use, share = report["skeleton_use"], report["after"]["keep_share"]
    assert (use["blank"]["reward"], use["intact"]["reward"]) == (0, 1)
    assert use["random"]["reward"] == pytest.approx(share, abs=0.1)
    assert use["intact"]["gap"] == pytest.approx(report["after"]["reward"] - 1)


def test_mismatching_costs_only_a_reward_that_reads_the_query(retrain):
    blind, critic = (retrain(name, reward=name, steps=1)["before"] for name in ("length", "match"))
    assert blind["mismatched_reward"] == pytest.approx(blind["reward"])
    assert critic["mismatched_reward"] < critic["reward"] - 0.3


def test_pairs_that_the_models_were_pretrained_on_are_never_evaluated(retrain, resources, toy, tmp_path):
    with pytest.raises(dialogym.DialogymError, match="pretrained on this corpus's validation pairs"):
        retrain(held_out_share=0.3)
    (tmp_path / "train.jsonl").write_text(
        Path(toy["data"][0]).read_text().replace("like", "enjoy").replace("love", "adore")
    )
    shutil.copy(toy["data"][0], tmp_path / "test.jsonl")
    report = retrain(data=[tmp_path / "train.jsonl", tmp_path / "test.jsonl"], test_queries=999, steps=1, beam=1)
    assert report["corpus"]["test_seen_in_training"] > 500
    corpus = resources.corpus
    trained = {(corpus.query(pair), corpus.response(pair)) for pair in corpus.critic_pairs}
    assert not trained & {(row["query"], row["reference"]) for row in lines(tmp_path / "out/samples.jsonl")}


def test_a_recipe_overrules_what_a_runs_config_spells_out(retrain, run, tmp_path):
    retrain(config=run / "config.toml", recipe="paper", critic_steps=5, **UNMEASURED)
    config = tomllib.loads((tmp_path / "out/config.toml").read_text())
    assert (config["baseline"], config["generator_anchor"], config["from_scratch"]) == ("none", 0, False)


def test_an_overflowing_reward_stops_the_run(retrain):
    with pytest.raises(dialogym.DialogymError, match="Scale the reward down"):
        retrain(reward="length=1e45")


def test_agents_that_do_not_move_show_no_change(retrain):
    report = retrain(masker_rate=0, generator_rate=0)
    assert (report["before"], report["warnings"]) == (report["after"], [])


def test_another_reward_costs_no_pretraining_and_is_learnt(retrain, tmp_path):
    def exclaims(episodes):
        return [text.endswith("!") for text in episodes.responses]

    stages = Recorder()
    report = retrain(
        reward=[exclaims, "bleu=0"], steps=30, generator_rate=0.01, temperature=1.2, normalize=True, progress=stages
    )
    others = [stage for stage in stages.stages if stage != "Score edited replies"]
    assert others == ["Check the pretrained agents", "Reinforce both agents", "Evaluate on test queries"]
    assert report["after"]["reward"] == report["after"]["reward/exclaims"] > report["before"]["reward"] + 0.3
    assert {"reward/exclaims", "reward/bleu"} < lines(tmp_path / "out/metrics.jsonl")[-1].keys()


def test_a_hacked_run_says_so_live_and_in_its_report(retrain):
    live = Recorder()
    hacked = {"reward": "length", "steps": 12, "generator_rate": 0.02, "check_queries": 30}  # a sign needs 30
    report = retrain(recipe="paper", critic_steps=5, progress=live, **hacked)
    assert "Train the critic" in live.stages  # the paper recipe has a critic of its own
    for warnings in (live.warnings, report["warnings"]):
        assert any("perplexity" in warning for warning in warnings)


def test_a_gain_that_holds_for_any_query_is_called_out(retrain):
    def exclaims(episodes):
        texts = zip(episodes.queries, episodes.responses, strict=True)
        return [response.endswith("!") + 0.01 * (len(query) * len(response) % 2) for query, response in texts]

    report = retrain(reward=exclaims, steps=30, generator_rate=0.01, temperature=1.2)
    assert "exclaims rose" in report["warnings"][0]


def test_equal_rewards_are_shown_and_do_no_harm(retrain, tmp_path):
    retrain(reward=lambda episodes: [0.1] * len(episodes), masker_anchor=0, generator_anchor=0, **UNMEASURED)
    last = lines(tmp_path / "out/metrics.jsonl")[-1]
    assert (last["tied_groups"], last["masker/gradient_norm"], last["generator/gradient_norm"]) == (1, 0, 0)


def test_each_term_of_a_mix_logs_the_share_of_groups_in_which_it_differed(retrain, tmp_path):
    def first(episodes):
        return [place == 0 for place in range(len(episodes))]

    def by_query(episodes):
        return [*map(len, episodes.queries)]

    retrain(reward=[first, by_query], batch=4, **UNMEASURED)
    last = lines(tmp_path / "out/metrics.jsonl")[-1]
    assert (last["coverage/first"], last["coverage/by_query"], last["tied_groups"]) == (0.25, 0, 0.75)


def test_an_anchored_masker_goes_on_learning_proxy_skeletons(retrain, tmp_path):
    for name, weight in (("with", 1), ("without", 0)):
        retrain(name, reward=lambda episodes: [0.1] * len(episodes), proxy_weight=weight, **UNMEASURED)
    norms = [lines(tmp_path / name / "metrics.jsonl")[-1]["masker/gradient_norm"] for name in ("with", "without")]
    assert norms[0] > 1e-3 > norms[1]


def test_a_users_baseline_from_a_file_or_as_a_callable(retrain, tmp_path):
    (tmp_path / "mine.py").write_text("def half(groups):\n    return 0.5")
    from_file, called = retrain("a", baseline=f"{tmp_path}/mine.py:half"), retrain("b", baseline=lambda groups: 0.5)
    assert from_file["after"] == called["after"] != retrain("c", baseline="none")["after"]


def test_skeleton_f1_trains_under_response_retrieval(retrain, tmp_path):
    retrain(reward="skeleton_f1", **UNMEASURED)
    assert tomllib.loads((tmp_path / "out/config.toml").read_text())["retrieval"] == "response"


def test_a_runs_models_train_on_another_corpus(retrain, toy, run, tmp_path):
    (tmp_path / "less.jsonl").write_text(
        "\n".join(Path(toy["data"][0]).read_text().splitlines()[:200]).replace("tea", "cocoa")
    )
    assert retrain(data=tmp_path / "less.jsonl", **UNMEASURED)["corpus"]["conversations"] == 200
    assert (tmp_path / "out/corpus/vocabulary.json").read_text() == (run / "corpus/vocabulary.json").read_text()


def test_tensorboard_gets_the_figures(retrain, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    retrain(tensorboard=True, **UNMEASURED | {"steps": 3})
    events = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("reward")
    assert [event.step for event in events] == [1, 2, 3]


def test_chat_answers_anything_one_line_each_from_a_moved_run(cli, run, tmp_path):
    shutil.copytree(run, tmp_path / "moved")
    queries = ["Do you like tea now, Bob?", "", "zzz qqq", "[bold]\x1b[31m AND (", "tea " * 5000]
    result = cli("chat", "moved", stdin="\n".join(queries) + "\n")
    replies = result.out.splitlines()
    assert (result.status, len(replies), all(replies)) == (0, len(queries), True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent.tsv"], "no corpus at absent.tsv"),
        (["--data", "small.tsv"], "too small to train on"),
        (["--data", "mine.py"], "Cannot tell the format"),
        (["--reward", "blue"], "no reward called 'blue'"),
        (["--reward", "bleu=0"], "nothing to train on"),
        (["--reward", "mine.py:raises"], "mine.py, line 2, in raises"),
        (["--reward", "mine.py:nan"], "mine.py:nan returned NaN"),
        (["--reward", "mine.py:short"], "returned 1 numbers"),
        (["--reward", "skeleton_f1", "--retrieval", "query"], "needs --retrieval response"),
        (["--baseline", "mean"], "no baseline called 'mean'"),
        (["--baseline", "mine.py:raises"], "baseline mine.py:raises raised"),
        (["--samples", "1"], "needs --samples 2"),
        (["--steps", "-3"], "steps cannot be '-3'"),
        (["--device", "cuda:99"], "CUDA GPU"),
        (["--run", "absent"], "no folder absent"),
        (["--critic", "absent"], "not a Dialogym critic"),
        (["--out", "small.tsv"], "never overwritten"),
        (["--resume"], "needs the stopped run's folder"),
        (["--config", "mine.py"], "Cannot read the settings"),
        (["--nonsense"], "unrecognized arguments"),
    ],
)
def test_a_mistake_ends_in_one_message_before_anything_slow(arguments, message, cli, toy_config, tmp_path):
    (tmp_path / "small.tsv").write_text("hello there\thi you\n" * 5)
    (tmp_path / "mine.py").write_text(
        "def raises(e):\n    raise KeyError('oops')\nnan = lambda e: [float('nan')] * len(e)\nshort = lambda e: [1.0]\n"
    )
    result = cli("cascade", "--config", toy_config, *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.error
    assert not (tmp_path / "runs").exists()


def test_an_existing_run_is_untouched_and_its_models_are_not_misdescribed(cli, run):
    stamps = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "never overwritten" in cli("cascade", "--out", run).error
    assert "no run in typo" in cli("cascade", "--resume", "--out", "typo").error
    assert "add --from-scratch" in cli("cascade", "--run", run, "--decoder-size", 7).error
    assert stamps == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
