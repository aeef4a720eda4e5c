"""A run that starts from another's trained agents, and a start that fails."""

import json
import shutil
from pathlib import Path

import pytest

import dialogym
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder

OLD = Path(__file__).parents[1] / "data/run-format-1"


def go_on(earlier, out, **options):
    return dialogym.train(continue_from=earlier, out=out, progress=Progress(), device="cpu", **options)


def test_a_continued_run_starts_where_the_first_ended_with_its_reward_and_its_anchor(retrain, tmp_path):
    first = retrain("first", reward="length", generator_rate=0.01, masker_rate=0.02, patience=0)
    with pytest.raises(KeyboardInterrupt):
        go_on(tmp_path / "first", tmp_path / "second", steps=2, checkpoint_seconds=0, callback=stop_at_step_two)
    samples = RunFolder(tmp_path / "first").read_lines("samples.jsonl")
    anchor = (tmp_path / "first/pretrained/generator/weights.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "first")
    second = dialogym.train(out=tmp_path / "second", resume=True, progress=Progress())

    assert first["before"]["perplexity"] != first["after"]["perplexity"] == second["before"]["perplexity"]
    assert first["after"]["reward"] == second["before"]["reward"]
    folder = RunFolder(tmp_path / "second")
    assert (folder.settings().reward, folder.settings().generator_rate) == (["length"], 0.01)
    assert (folder.path / "pretrained/generator/weights.safetensors").read_bytes() == anchor
    step = folder.read_lines("metrics.jsonl")[1]
    assert min(step["generator/kl"], step["masker/kl"]) > 1e-3  # at the first step of any other run, they are 0
    before = dialogym.load(folder.path, "before").respond([[*row["context"], row["query"]] for row in samples])
    assert before == [row["after"] for row in samples]


def stop_at_step_two(row):
    if row["step"] == 2:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_a_run_of_the_first_release_can_be_continued(tmp_path):
    report, old = go_on(OLD, tmp_path / "out", steps=1), json.loads((OLD / "report.json").read_text())
    assert report["before"]["reward"] == pytest.approx(old["after"]["reward"], abs=1e-3)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("cascade", ["--from-scratch"], "Leave out"),
        ("cascade", ["--decoder-size", 7], "start a new run"),
        ("cascade", ["--generator", "rgrw"], "start a new run"),
        ("sb3", [], "only the cascade command"),
        ("compare", [], "takes no --run or --continue-from"),
    ],
)
def test_what_cannot_be_continued_is_refused(cli, command, options, message):
    result = cli(command, "--continue-from", OLD, *options)
    assert (result.status, message.lower() in result.error.lower()) == (2, True)


def test_run_says_that_it_starts_from_before_the_training_and_how_much_it_cannot_read(cli, run, tmp_path):
    words = "да нет чай снег книга кошка поезд окно река утро".split()
    lines = [f"{a} {b} {c}\t{c} {a} {b}" for a in words for b in words for c in words[:2]]
    long = [f"{n} {' '.join(words * 3)}\t{n} да" for n in range(1800)]
    (tmp_path / "russian.tsv").write_text("\n".join(["query\tresponse", *lines, *long]))
    result = cli("cascade", "--run", run, "--data", "russian.tsv", "--steps", 1, "--test-queries", 8, "--out", "out")
    for text in ("--continue-from", "90% are too long", "--max-length 31 would keep 100%", "unknown"):
        assert text in result.err
    assert json.loads((tmp_path / "out/report.json").read_text())["verdict"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("was_there", [False, True])
def test_a_start_that_fails_can_be_tried_again_with_the_same_out(toy, tmp_path, was_there):
    out = tmp_path / "out"
    if was_there:
        out.mkdir()
    for _ in range(2):
        with pytest.raises(dialogym.DialogymError, match="quadruples"):
            dialogym.train(out=out, progress=Progress(), **toy, min_jaccard=0.99, max_jaccard=0.991)
    assert list(tmp_path.rglob("*")) == [out] * was_there
