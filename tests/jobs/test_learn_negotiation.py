"""`learn --env Negotiation-v0`, on made-up talks."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import dialogym
from dialogym.errors import DialogymError
from dialogym.progress import Progress

pytestmark = pytest.mark.slow
QUICK = {"env": "Negotiation-v0", "size": "smoke", "turns": 3, "max_new_tokens": 6, "device": "cpu"}


def learn(out, **options):
    return dialogym.learn(out=out, **{"progress": Progress()} | QUICK | options)


def lines(run, name):
    return [json.loads(line) for line in Path(run, name).read_text().splitlines()]


@pytest.fixture(scope="module")
def report(negotiations, tmp_path_factory):
    return learn(tmp_path_factory.mktemp("deal") / "run", data=negotiations, imitation_steps=80, steps=15, rate=0.003)


def test_it_imitates_and_then_earns_more_against_both_partners(report):
    before, after = report["before"], report["after"]
    assert report["queries"] == 64
    assert before["agreed"] > 0.8
    assert before["perplexity"] < 2
    assert after["score"] == after["reward"] > before["score"] + 0.5
    assert after["second_partner/score"] > before["second_partner/score"] + 0.5
    assert {"partner_score", "pareto", "perplexity"} <= after.keys()


def test_a_thousand_scenarios_are_kept_out_of_training(report):
    rows = lines(report["run"], "prompts.jsonl")
    assert len({row["extras"]["conversation_id"] for row in rows}) == len(rows) == 5295 - 1000 + 64


def test_a_scenarios_name_is_opaque_and_the_held_out_ones_stay_the_same(report):
    first = next(row["extras"] for row in lines(report["run"], "prompts.jsonl") if row["split"] == "held_out")
    assert first["conversation_id"].isalnum()  # the agent gets it among its extras
    assert [first[name] for name in ("counts", "values", "partner_values")] == [[2, 1, 2], [2, 0, 3], [1, 2, 3]]


def test_the_report_reads_only_the_talk(report):
    assert report["learned"]["examples"]
    said = [example[moment] for example in report["learned"]["examples"] for moment in ("before", "after")]
    assert not any("books=" in text or "<selection>" in text for text in said)
    assert report["before"]["length"] < 6  # a choice has nine tokens


def test_a_continued_run_refuses_other_talks(report, tmp_path):
    with pytest.raises(DialogymError, match=r"has data = .* leave that out"):
        learn(tmp_path / "more", continue_from=report["run"], data=tmp_path)


@pytest.mark.parametrize("stage", ["before", "after"])
def test_a_loaded_run_says_what_its_samples_do(report, stage):
    talks = [row[f"conversation_{stage}"] for row in lines(report["run"], "samples.jsonl")]
    turns = [(talk[:n], talk[n]["content"]) for talk in talks for n in range(1, len(talk), 2)]
    assert dialogym.load(report["run"], stage=stage).respond([seen for seen, _ in turns]) == [text for _, text in turns]


def test_a_person_plays_the_run_through_chat(report, cli):
    shown = cli("chat", report["run"], "--seed", 1, stdin="I want the hats.\n<selection>\nbooks=0\n" * 3)
    assert shown.status == 0
    assert all(words in shown.out for words in ("You and another person", "i want the", "A new game begins"))


def test_a_stopped_run_resumes_exactly_without_its_data_and_can_be_continued(negotiations, tmp_path):
    class Stop(Progress):
        def log(self, step, figures):
            if step == 2 and "reward" in figures:
                raise KeyboardInterrupt

    data = shutil.copytree(negotiations, tmp_path / "data")
    options = {"data": data, "imitation_steps": 20, "steps": 3, "test_queries": 4, "checkpoint_seconds": 0}
    whole = learn(tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        learn(tmp_path / "cut", progress=Stop(), **options)
    shutil.rmtree(data)
    assert dialogym.learn(out=tmp_path / "cut", resume=True, progress=Progress())["after"] == whole["after"]
    more = dialogym.learn(out=tmp_path / "more", continue_from=whole["run"], steps=1, progress=Progress())
    assert more["before"] == whole["after"] != whole["before"]
    assert learn(tmp_path / "imitated", **options | {"data": negotiations, "steps": 0})["after"] == whole["before"]


def test_a_chat_model_plays_a_partner_on_the_users_scenarios(tiny, report, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "games.txt").write_text("".join(f"1 {n} 1 {10 - n} 3 0\n1 1 1 0 3 3\n" for n in range(8)))
    options = {"model": tmp_path / "model", "prompts": tmp_path / "games.txt", "steps": 1, "turns": 2}
    for name, partner, words in (("script", None, "I take"), ("small", report["run"], "i want the")):
        played = learn(tmp_path / name, partner=partner, **options)
        assert played["queries"] == 2
        assert {"score", "partner_score", "agreed"} <= played["after"].keys()
        assert words in (tmp_path / name / "before.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Chat-v0"}, "add --env Negotiation-v0"),
        ({"model": "any"}, "either --data or --model"),
        ({"data": None}, "--data DIR"),
        ({"data": "nowhere"}, "not a folder with data.txt"),
        ({"prompts": [[(9, 1, 1), (1, n, 0), (1, 1, 0)] for n in range(4)]}, "up to 4 items"),
    ],
)
def test_a_mistake_leaves_no_run(negotiations, tmp_path, options, message):
    with pytest.raises(DialogymError, match=message):
        learn(tmp_path / "out", **{"data": negotiations} | options)
    assert not (tmp_path / "out").exists()
