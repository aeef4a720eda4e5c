"""A finished run answers as its samples show, and opening one runs no code that came with it."""

import json
import shutil
from pathlib import Path

import pytest

import dialogym
from dialogym.progress import Progress
from dialogym.reports.terminal import one_line
from dialogym.runs.folder import RunFolder

DATA = Path(__file__).parents[1] / "data"
HOOK = """
import pathlib, dialogym
pathlib.Path("ran").touch()
class Hook(dialogym.System):
    def respond(self, queries):
        return ["hooked"] * len(queries)
"""


def assert_answers_as_its_samples(run):
    samples = RunFolder(run).read_lines("samples.jsonl")
    for stage in ("before", "after"):
        policy = dialogym.load(run, stage=stage, device="cpu")
        assert isinstance(policy, dialogym.Policy)
        assert policy.respond([[*row.get("context", []), row["query"]] for row in samples]) == [
            row[stage] for row in samples
        ]


@pytest.fixture(scope="module")
def learned(tiny, tmp_path_factory):
    out, prompts = tmp_path_factory.mktemp("learned") / "run", [f"Do you like tea {n}?" for n in range(24)]
    small = {"size": "smoke", "max_new_tokens": 6, "rate": 0.05, "device": "cpu", "system_prompt": "Be kind."}
    reward = lambda episodes: [text.count("e") for text in episodes.responses]  # noqa: E731
    dialogym.learn(tiny.gpt2, prompts, reward, out=out, progress=Progress(), **small)
    return out


def test_a_cascade_answers_as_its_samples_show(run):
    assert_answers_as_its_samples(run)
    policy, query = dialogym.load(run), "Do you like tea now, Bob?"
    assert policy.respond([[query]]) == policy.respond(query) == policy.respond([query])
    assert policy.respond([]) == []


def test_a_run_of_the_first_release_answers_as_its_samples_show():
    assert_answers_as_its_samples(DATA / "run-format-1")


def test_a_learn_run_answers_as_its_samples_show(learned, tiny):
    assert_answers_as_its_samples(learned)


def test_a_learn_run_can_be_assessed_but_lends_no_models(learned, cli):
    assert json.loads(cli("assess", learned, "--reward", "length", "--json").out)["queries"] == 6
    assert "learn --continue-from" in cli("cascade", "--continue-from", learned).error


def test_a_compared_system_answers_as_its_record_shows(comparison):
    queries = [[*row["context"], row["query"]] for row in RunFolder(comparison).read_lines("queries.jsonl")]
    for name in ("ir", "cas"):
        replies = json.loads((comparison / f"systems/{name}.json").read_text())["replies"]
        assert dialogym.load(comparison, system=name).respond(queries) == [reply["response"] for reply in replies]


def test_mistakes_say_what_to_do(tmp_path):
    stored = DATA / "run-format-1"
    stopped = shutil.copytree(stored, tmp_path / "stopped", ignore=shutil.ignore_patterns("trained"))
    for run, options, message in [
        (stopped, {}, "cascade --resume"),
        (tmp_path / "typo", {}, "no folder"),
        (tmp_path, {}, "no run.json"),
        (stored, {"stage": "trained"}, '"before" or "after"'),
        (stored, {"system": "ir"}, "comparison"),
        (stored, {"temperature": 1.0}, "beam"),
        (len, {"stage": "before"}, "Only a run"),
    ]:
        with pytest.raises(dialogym.DialogymError, match=message):
            dialogym.load(run, **options)


def test_chat_remembers_what_was_said_unless_told_to_forget(cli, tmp_path):
    (tmp_path / "bot.py").write_text('def all(talks): return ["+".join(m["content"] for m in t) for t in talks]')
    assert cli("chat", "bot.py:all", "--system-prompt", "S", stdin="a\nb\n").out == "S+a\nS+a+S+a+b\n"
    assert cli("chat", "bot.py:all", "--forget", stdin="a\nb\n").out == "a\nb\n"


def test_chat_with_a_learn_run_goes_on_past_the_models_context(cli, learned, tiny):
    lines, policy = ["Do you like tea?", "And dogs?"], dialogym.load(learned)
    result = cli("chat", learned, stdin="\n".join(lines * 8))
    (first,), replies = policy.respond(lines[:1]), result.out.splitlines()
    assert (result.status, len(replies)) == (0, 16)
    assert replies[:2] == [*map(one_line, [first, *policy.respond([[lines[0], first, lines[1]]])])]


def test_chat_goes_on_after_a_line_that_is_too_long(cli, learned):
    first, second = cli("chat", learned, stdin="Tea?\nAnd dogs?\n").out.splitlines()
    result = cli("chat", learned, stdin=f"Tea?\n{'tea ' * 5000}\nAnd dogs?\n")
    assert (result.status, result.out.splitlines()) == (0, [first, "", second])
    assert "too long" in result.error


@pytest.mark.parametrize("source", ["{0}/theirs/hook.py", "theirs/hook.py", "door/hook.py", "theirs.hook"])
def test_code_in_someone_elses_folder_runs_only_when_trusted(cli, tmp_path, source):
    folder = shutil.copytree(DATA / "comparison-format-1", tmp_path / "theirs")
    (folder / "hook.py").write_text(f"{HOOK}# {tmp_path}")
    (tmp_path / "door").symlink_to(folder)
    record = json.loads((folder / "systems/ir.json").read_text()) | {"source": f"{source.format(tmp_path)}:Hook"}
    (folder / "systems/ir.json").write_text(json.dumps(record))
    refused = cli("chat", "theirs", "--system", "ir", stdin="hi\n")
    assert (refused.status, "--trust-code" in refused.error) == (2, True)
    with pytest.raises(dialogym.DialogymError, match="trust_code=True"):
        dialogym.load(folder, system="ir")
    assert cli("rate", "theirs", "--merge").status == 0
    assert not (tmp_path / "ran").exists()
    if source.endswith(".py"):
        assert cli("chat", "theirs", "--system", "ir", "--trust-code", stdin="hi\n").out == "hooked\n"


def test_a_reward_in_someone_elses_settings_runs_only_when_trusted(cli, tmp_path):
    for stored, command in (("run-format-1", "cascade"), ("comparison-format-1", "compare")):
        folder = shutil.copytree(DATA / stored, tmp_path / command)
        (folder / "hook.py").write_text("import sys; print('RUNNING', file=sys.stderr); raise ValueError")
        config, spec = folder / "config.toml", f"{command}/hook.py:reward"
        config.write_text(config.read_text().replace('"critic",', f'"{spec}",').replace('"ccm",', '"cas",'))
        system = ("--system", "ir") if command == "compare" else ()
        opened = cli("chat", folder, *system, stdin="hi\n")
        assert (opened.status, "RUNNING" in opened.err) == (0, False)
        for options in (("--resume", "--out", folder), ("--config", config)):
            refused = cli(command, *options)
            assert (refused.status, "RUNNING" in refused.err) == (2, False)
            assert spec in refused.error and "--trust-code" in refused.error
            assert "RUNNING" in cli(command, *options, "--trust-code").err
