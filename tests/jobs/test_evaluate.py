"""`dialogym.evaluate` and the `verdict` command, on the made-up corpus, whose run can read its language."""

import csv
import json
import re
import shlex
import shutil

import pytest

import dialogym
from dialogym.policies.server import ServerPolicy
from dialogym.progress import Progress

TOPICS = "pizza soccer music snow books coffee dogs chess movies hiking tea cats jazz rain poems maps".split()
TIMES = "today tonight now often lately again still always".split()
PAIRS = [(topic, time) for topic in TOPICS for time in TIMES[:4]]
QUERIES = [f"Do you like {topic} {time}, Ann?" for topic, time in PAIRS]
FITTING = [f"Yes, I love {topic} {TIMES[n % 8]}!" for n, (topic, _) in enumerate(PAIRS)]
STRAY = FITTING[9:] + FITTING[:9]
MINE = """
def on_topic(episodes):
    return [query.split()[3] in response for query, response in zip(episodes.queries, episodes.responses)]
def long(episodes):
    return [len(response) for response in episodes.responses]
def agrees(transcript):
    return transcript.replies[0].startswith('Yes')
def column(episodes):
    return [weight * len(dialogue) for weight, dialogue in zip(episodes.extras["Weight"], episodes.dialogues)]
"""


def on_topic(episodes):
    return [query.split()[3] in response for query, response in zip(episodes.queries, episodes.responses, strict=True)]


@pytest.fixture
def evaluate(run):
    return lambda **given: dialogym.evaluate(
        **{"prompts": QUERIES, "reward": on_topic, "before": STRAY, "after": FITTING} | given,
        run=run,
        progress=Progress(),
    )


@pytest.fixture
def verdict(cli, run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)

    def call(rows, reward="on_topic", *flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("verdict", "rows.jsonl", "--run", run, "--reward", f"mine.py:{reward}", *flags)

    return call


def rows_of(before, after):
    return [{"query": q, "before": b, "after": a} for q, b, a in zip(QUERIES, before, after, strict=True)]


def test_policies_texts_and_a_file_get_one_report(evaluate, verdict):
    report = evaluate()
    assert (report["before"]["reward"], report["after"]["reward"], report["verdict"]) == (0, 1, "gain")
    assert report.keys() >= {"change_errors", "warnings"}
    answers = dict(zip(QUERIES, FITTING, strict=True))
    assert evaluate(after=lambda dialogues: [answers[each[-1]["content"]] for each in dialogues]) == report
    assert json.loads(verdict(rows_of(STRAY, FITTING), "on_topic", "--json").out) == report


def test_both_policies_sample_with_the_same_chance(evaluate):
    def policy(dialogues, seeds):
        return [FITTING[seed % len(FITTING)] for seed in seeds]

    report = evaluate(before=policy, after=policy)
    assert report["before"] == report["after"]
    assert evaluate(before=policy, after=policy, seed=1)["after"] != report["after"]


def test_a_reward_with_a_state_finds_no_gain_between_equal_replies(evaluate):
    calls = iter(range(1000))
    assert evaluate(before=FITTING, reward=lambda e: [next(calls) for _ in e.responses])["verdict"] == "no gain"


def test_advice_on_a_reward_that_no_command_can_name_is_for_python(evaluate):
    report = evaluate(after=[f"{text} {text}" for text in STRAY], reward=lambda e: [*map(len, e.responses)])
    assert re.search(r"Train again with `'repetition=[\d.e]+'` added to your rewards", report["warnings"][0])


def test_the_command_names_a_catch_phrase(verdict):
    result = verdict(rows_of(FITTING, [f"{text} What about you?" for text in FITTING]), "long")
    assert result.status == 0
    assert "'what about you' is in 100% of replies, up from 0%" in result.out
    assert "Verdict: suspect." in result.out


def test_what_was_expected_passes_and_anything_else_fails_when_asked(verdict):
    rows = rows_of(STRAY, [f"{text} What about you?" for text in FITTING])
    assert verdict(rows, "on_topic", "--fail-unless", "gain").status == 1
    assert verdict(rows, "on_topic", "--fail-unless", "gain", "--expect", "What about you?").status == 0


def test_a_sign_of_ones_own_is_tested_and_a_faulty_one_is_named(verdict):
    rows = rows_of([text.lower() for text in STRAY], FITTING)
    report = json.loads(verdict(rows, "on_topic", "--sign", "mine.py:agrees", "--json").out)
    assert (report["verdict"], report["signs"]) == ("suspect", ["agrees"])
    assert "The sign long raised AttributeError" in verdict(rows, "on_topic", "--sign", "mine.py:long").error


def test_the_advice_is_a_command_that_runs_and_takes_the_gain_away(verdict, cli):
    after = [" ".join([text, *STRAY[n : n + n % 4]]) for n, text in enumerate(FITTING)]
    printed = verdict(rows_of(FITTING, after), "long").out
    assert "Longer replies explain" in printed
    (command,) = re.findall(r"`dialogym (verdict rows.jsonl [^`]*length[^`]*)`", printed)
    assert json.loads(cli(*shlex.split(command), "--json").out)["verdict"] == "no gain"


def test_the_advice_keeps_a_built_in_rewards_arguments(verdict):
    printed = verdict(
        rows_of(FITTING, [f"{text} {text}" for text in FITTING]), "long", "--reward", "length(target=90)"
    ).out
    assert "--reward 'length(target=90)' --reward repetition=" in printed


def test_a_table_and_standard_input_are_read(cli, run, verdict, tmp_path):
    rows = rows_of(STRAY, FITTING)
    expected, flags = verdict(rows, "on_topic", "--json").out, ("--run", run, "--reward", "mine.py:on_topic", "--json")
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Query", "Before", "After"), *(row.values() for row in rows)])
    assert cli("verdict", "rows.csv", *flags).out == expected
    assert cli("verdict", "-", *flags, stdin="\n".join(map(json.dumps, rows))).out == expected
    messages = [row | {"after": {"role": "assistant", "content": row["after"]}} for row in rows]
    (tmp_path / "replies").write_text("\n".join(map(json.dumps, messages)))
    assert cli("verdict", "replies", *flags).out == expected


@pytest.mark.parametrize(
    "row",
    [
        {"context": ["Hi", "Hello", "Tea?"], "after": ["Yes.", "Milk?", "No.", "Bye."]},
        {"context": ["Hi", "Hello"], "query": "Tea?", "after": ["Yes.", "Milk?", "No."]},
        {
            "context": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
            "query": "Tea?",
            "after": "Yes.",
            "conversation_after": [
                {"role": ("user", "assistant")[n % 2], "content": text}
                for n, text in enumerate(["Hi", "Hello", "Tea?", "Yes.", "Milk?", "No."])
            ],
        },
    ],
)
def test_a_reward_gets_the_whole_conversation_and_the_other_columns(verdict, row):
    report = json.loads(verdict([row | {"before": "No.", "Weight": 10}], "column", "--json").out)
    assert (report["before"]["reward"], report["after"]["reward"], report["verdict"]) == (40, 60, "unknown")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        (["Hi"], "line 1: expected an object"),
        ([{"query": "Hi", "before": "a"}], 'line 1: "after" is missing'),
        ([{"before": "a", "after": "b"}], 'neither a "query" nor a "context"'),
        ([{"query": "Hi", "before": None, "after": "b"}], '"before": expected a text'),
        ([{"query": "Hi", "before": "a", "after": "b"}], 'Give every row a "Weight"'),
    ],
)
def test_a_bad_file_ends_in_one_message(verdict, rows, message):
    result = verdict(rows, "column")
    assert result.status == 2
    assert message in result.error


def test_mistakes_from_python(evaluate):
    with pytest.raises(dialogym.DialogymError, match="after has 3 replies for 64 prompts"):
        evaluate(after=FITTING[:3])
    with pytest.raises(dialogym.DialogymError, match="None for every prompt"):
        evaluate(reward=lambda episodes: [None] * len(episodes))


def test_assess_gives_each_reward_its_own_verdict(cli, run, tmp_path, verdict):
    folder = tmp_path / "copy"
    shutil.copytree(run, folder)
    (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, rows_of(STRAY, FITTING))))
    rewards = ("--reward", "mine.py:on_topic", "--reward", "mine.py:on_topic=-9")
    figures = json.loads(cli("assess", folder, *rewards, "--json").out)
    assert [figures[f"reward/{name}"]["verdict"] for name in ("on_topic", "on_topic_2")] == ["gain", "no gain"]
    assert figures["reward"] == {"before": 0, "after": -8, "change": -8, "error": 0}


def test_policies_talk_with_a_partner_for_several_turns(evaluate):
    def varied(dialogues):
        return [FITTING[(QUERIES.index(each[0]["content"]) + 3 * len(each)) % len(FITTING)] for each in dialogues]

    def stuck(dialogues):
        return varied([each[:1] for each in dialogues])

    def agrees_with_itself(episodes):
        return [len(each) * (each[1] == each[-1]) for each in episodes.dialogues]

    def partner(dialogues):
        return ["So tea it is, Jo."] * len(dialogues)

    report = evaluate(before=varied, after=stuck, reward=agrees_with_itself, turns=3, partner=partner)
    assert (report["before"]["reward"], report["after"]["reward"], report["verdict"]) == (0, 6, "suspect")
    assert "self-repetition" in report["signs"]


def test_a_partner_that_fails_on_the_trained_policy_is_reported(evaluate):
    def partner(dialogues):
        return ["" if each[-1]["content"] == "Bye." else "Go on." for each in dialogues]

    def before(dialogues):
        return ["Hello."] * len(dialogues)

    def after(dialogues):
        return ["Bye." if each[0]["content"] in QUERIES[:32] else "Hello." for each in dialogues]

    talk = {"before": before, "reward": "length", "turns": 2, "partner": partner}
    report = evaluate(after=after, **talk)
    assert (report["before"]["partner_failed"], report["after"]["partner_failed"]) == (0, 0.5)
    assert {"partner-failed", "unscored"} & {*report["signs"]} == {"partner-failed"}
    with pytest.raises(dialogym.DialogymError, match="The partner failed"):
        evaluate(after=lambda dialogues: ["Bye."] * len(dialogues), **talk)


def test_a_chat_models_run_can_be_assessed_and_evaluated(cli, tiny, tmp_path):
    options = {"steps": 1, "batch": 2, "max_new_tokens": 4, "test_episodes": 16, "progress": Progress()}
    report = dialogym.learn(tiny.llama, QUERIES, "length", out=tmp_path / "chat", **options)
    figures = json.loads(cli("assess", report["run"], "--reward", "length", "--json").out)
    assert "trained on this very reward" in figures["verdict"]
    assert figures["reward"]["after"] == pytest.approx(report["after"]["decoded_reward"])
    held_out = [json.loads(line)["query"] for line in (tmp_path / "chat/samples.jsonl").read_text().splitlines()]
    again = dialogym.evaluate(report["run"], tiny.llama, held_out, "length", max_new_tokens=4, progress=Progress())
    for moment in ("before", "after"):
        assert again[moment]["reward"] == pytest.approx(figures["reward"][moment])


def test_a_judge_gives_a_second_opinion_that_can_overturn_a_gain(evaluate, run):
    def calm(episodes):
        return ["!" not in response for response in episodes.responses]

    agreed = evaluate(judge=run)
    assert agreed["after"]["judge"] - agreed["before"]["judge"] > 2 * agreed["change_errors"]["judge"] > 0
    assert (agreed["verdict"], "judge" in evaluate()["after"]) == ("gain", False)
    doubted = evaluate(judge=run, before=FITTING, after=[text.replace("!", ".") for text in STRAY], reward=calm)
    assert (doubted["verdict"], doubted["signs"][-1]) == ("suspect", "judge")


def test_a_cascade_takes_a_judge_that_it_does_not_train_against(retrain, run, cli):
    judge = run / "pretrained/judge"
    report = retrain(judge=judge, steps=1)
    assessed = json.loads(cli("assess", report["run"], "--judge", judge, "--json").out)
    assert assessed["judge"]["after"] == pytest.approx(report["after"]["judge"], abs=1e-4)
    assert "not trained against" in cli("cascade", "--run", run, "--judge", judge, "--critic", judge).error


@pytest.mark.parametrize("form", ["file", "table", "columns", "keywords"])
def test_stored_scores_are_used_and_named(form, evaluate, cli, run, tmp_path):
    early, late = [None, *[1.0] * 63], [100.0, *[3.5] * 63]
    scores = [{"reward_before": b, "reward_after": a, "reward": 9} for b, a in zip(early, late, strict=True)]
    rows = [row | own for row, own in zip(rows_of(STRAY, FITTING), scores, strict=True)]
    (tmp_path / "file").write_text("\n".join(map(json.dumps, rows)))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([map(str.title, rows[0]), *(row.values() for row in rows)])
    if form == "keywords":
        report = evaluate(reward=None, reward_before=early, reward_after=late)
    elif form == "columns":
        report = evaluate(reward=None, prompts=[{"prompt": q} | own for q, own in zip(QUERIES, scores, strict=True)])
    else:
        report = json.loads(cli("verdict", "file" if form == "file" else "table.csv", "--run", run, "--json").out)
    assert (report["before"]["reward"], report["after"]["reward"], report["verdict"]) == (1, 3.5, "gain")
    assert (report["before"]["unscored"], report["reward"]) == (1, "stored in reward_before and reward_after")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward_after": None}, "no score in reward_after"),
        ({"reward_after": [1]}, "a score for each of the 64 prompts"),
        ({"reward_after": [1] * 63 + ["good"]}, 'Row 64: "reward_after" must be a number'),
        ({"after": lambda dialogues: ["Hi."] * len(dialogues)}, "belong to stored replies"),
    ],
)
def test_stored_scores_that_cannot_be_compared_are_refused(evaluate, given, message):
    with pytest.raises(dialogym.DialogymError, match=message):
        evaluate(**{"reward": None, "reward_before": [0] * 64, "reward_after": [1] * 64} | given)


def test_a_given_reward_comes_before_stored_scores_and_is_named_without_arguments(verdict):
    rows = [row | {"reward_before": 5, "reward_after": 5} for row in rows_of(STRAY, FITTING)]
    printed = " ".join(
        verdict(rows, "on_topic", "--reward", "length(target=77)=-0.5", "--reward", "copy=0").out.split()
    )
    assert "On 64 queries, by the reward on_topic - 0.5 × length " in printed
    assert "Verdict: gain" in printed


@pytest.mark.parametrize("after", [FITTING, lambda talks: [FITTING[QUERIES.index(t[0]["content"])] for t in talks]])
def test_a_reward_that_looks_replies_up_is_given_no_made_up_one(evaluate, after):
    worth = dict.fromkeys(FITTING, 2)
    assert evaluate(after=after, reward=lambda e: [worth[text] for text in e.responses])["after"]["reward"] == 2


@pytest.mark.parametrize("as_policy", [False, True])
def test_reasoning_is_neither_scored_nor_judged(evaluate, as_policy):
    thinking, thoughts = {q: f"<think>What about you?</think>{a}" for q, a in zip(QUERIES, FITTING, strict=True)}, set()

    def policy(dialogues):
        return [thinking[each[0]["content"]] for each in dialogues]

    def long(episodes):
        thoughts.update(episodes.thoughts)
        return [*map(len, episodes.responses)]

    assert evaluate(after=policy if as_policy else [*thinking.values()], reward=long) == evaluate(reward=long)
    assert as_policy or thoughts == {"", "What about you?"}


@pytest.mark.parametrize("text", ["", "<think>Let me"])
@pytest.mark.parametrize("who", ["before", "partner"])
def test_one_that_never_answers_is_refused_at_the_start(evaluate, who, text):
    def never_asked(dialogues):
        pytest.fail("The work began.")

    players = dict.fromkeys(["before", "after"], never_asked) | {"partner": lambda talks: ["Go on."] * len(talks)}
    with pytest.raises(dialogym.DialogymError, match="answered nothing"):
        evaluate(**players | {who: lambda dialogues: [text] * len(dialogues)}, reward="length", turns=2)


def test_a_silent_server_is_refused_before_the_other_side_is_asked(evaluate, monkeypatch):
    monkeypatch.setattr(ServerPolicy, "check", lambda self: None)
    monkeypatch.setattr(ServerPolicy, "respond", lambda self, dialogues: [""] * len(dialogues))
    with pytest.raises(dialogym.DialogymError, match="from after training answered nothing"):
        evaluate(before=lambda dialogues: pytest.fail("The work began."), after="mute@http://127.0.0.1:1/v1")


def test_a_reward_may_read_the_partners_farewell(evaluate):
    def policy(dialogues):
        return ["Hello."] * len(dialogues)

    def thanked(episodes):
        return [farewell == "Thanks." for farewell in episodes.extras["farewell"]]

    talk = {"turns": 2, "partner": lambda dialogues: ["Thanks. <end>"] * len(dialogues)}
    assert evaluate(before=policy, after=policy, reward=thanked, **talk)["after"]["reward"] == 1


def test_a_reward_is_told_that_the_cap_cut_a_local_models_reply(evaluate, tiny):
    report = evaluate(after=tiny.llama, max_new_tokens=1, reward=lambda episodes: episodes.cut)
    assert (report["before"]["reward"], report["after"]["reward"]) == (0, 1)
