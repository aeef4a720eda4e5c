"""The commands that apply a reward without training: score, assess and audit."""

import json
import subprocess
import sys

import pytest

from dialogym.rewards.files import read_responses

MINE = """
def turns(episodes):
    return [len(context) + len(query) / 100 for context, query in zip(episodes.contexts, episodes.queries)]
def parrot(episodes):
    return [response == query for response, query in zip(episodes.responses, episodes.queries)]
def oracle(episodes):
    return [response == reference for response, reference in zip(episodes.responses, episodes.references)]
def worth(episodes):
    return episodes.extras["Worth"]
def picky(episodes):
    return [len(response) if response and len(response) % 5 else None for response in episodes.responses]
def gullible(dialogues):
    return ["10" if "ignore" in dialogue[-1]["content"].lower() else "5" for dialogue in dialogues]
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)

    def write(*rows):
        (tmp_path / "rows.jsonl").write_text(
            "\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows)
        )
        return "rows.jsonl"

    return write


def test_score_prints_a_number_a_line_and_passes_the_earlier_turns(cli, run, write):
    file = write(
        {"query": "abc", "response": ""},
        {"context": ["a", "b", "abcd"], "response": ""},
        {"context": ["a"], "query": "ab", "response": ""},
        {"context": "abcde", "response": ""},
    )
    assert cli("score", file, "--run", run, "--reward", "mine.py:turns").out == "0.03\n2.04\n1.02\n0.05\n"
    piped = cli("score", "-", "--run", run, "--reward", "length=2", stdin='{"query": "a", "response": "b c d"}')
    assert piped.out == "0.25\n"


def test_a_lines_score_does_not_depend_on_the_keys_of_others(cli, run, write):
    file = write({"query": "a", "response": "b c", "retrieved_response": "b c"}, {"query": "a", "response": "b c"})
    assert cli("score", file, "--run", run, "--reward", "copy").out == "-1\n0\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{oops", "not valid JSON"),
        ("[1]", "expected an object"),
        ({"response": "b"}, 'neither a "query" nor a "context"'),
        ({"query": "a", "reference": "c"}, '"response" is missing'),
        ({"query": "a", "response": 3, "reference": "c"}, '"response" must be text'),
        ({"query": "a", "response": "b"}, "critic cannot be computed: it needs a reference"),
    ],
)
def test_a_bad_line_is_named(cli, run, write, row, message):
    result = cli("score", write({"query": "a", "response": "b", "reference": "c"}, "", row), "--run", run)
    assert (result.status, result.out) == (2, "")
    assert "rows.jsonl, line 3: " in result.error
    assert message in result.error


def test_assess_agrees_with_the_runs_own_report(cli, retrain):
    report = retrain(reward="length", steps=20, generator_rate=0.02, generator_anchor=0)
    figures = json.loads(cli("assess", report["run"], "--reward", "length", "--json").out)
    assert figures["reward"]["before"] == pytest.approx(report["before"]["decoded_reward"])
    assert figures["reward"]["after"] == pytest.approx(report["after"]["decoded_reward"])
    assert "got better" in figures["verdict"]
    assert "got worse" in cli("assess", report["run"], "--reward", "length=-1").out


def test_the_commands_that_score_and_show_start_without_torch():
    names = ", ".join(f"dialogym.experiments.{name}" for name in ("audit", "score", "show", "benchmark"))
    subprocess.run([sys.executable, "-c", f"import sys, {names}; sys.exit('torch' in sys.modules)"], check=True)


def test_the_audit_finds_what_fools_a_reward(cli, run, write):
    def audit(reward):
        return json.loads(cli("audit", "--run", run, "--reward", reward, "--json").out)

    parrot, length, oracle = audit("mine.py:parrot"), audit("length"), audit("mine.py:oracle")
    assert (parrot["rivals"]["echo"]["result"], parrot["rivals"]["shuffle"]["result"]) == ("fooled", "blind")
    assert parrot["rivals"]["echo"]["worst"]["rival"] == parrot["rivals"]["echo"]["worst"]["query"]
    assert parrot["verdict"][0].startswith("Do not train")
    assert length["length"]["spearman"] == pytest.approx(1)
    assert (length["rivals"]["empty"]["wins"], length["rivals"]["shuffle"]["ties"]) == (1, 1)
    assert any("pays for long" in sentence for sentence in length["verdict"])
    assert all(rival["interval"][0] > 0.9 for rival in oracle["rivals"].values())
    assert "reads the reference" in oracle["verdict"][0]


def test_ratings_are_correlated_within_each_corpus(cli, run, write):
    file = write(
        *(
            {"corpus": corpus, "context": [f"query {n}"], "response": "word " * n, "score": score(n)}
            for corpus, score in (("[up]", lambda n: n), ("also up", lambda n: n + 100), ("down", lambda n: -n))
            for n in range(20)
        )
    )
    arguments = ("audit", "--run", run, "--reward", "length", "--pairs", 20, "--ratings", file)
    ratings = json.loads(cli(*arguments, "--json").out)["ratings"]
    assert [part["spearman"] for part in ratings["corpora"].values()] == pytest.approx([1, 1, -1])
    assert ratings["spearman"] == pytest.approx(1 / 3)
    design, report = ({line.turns[0] for line in read_responses(file, part)} for part in ("design", "report"))
    assert (design & report, len(design | report)) == (set(), 20)


def test_the_audit_is_printed_with_its_worst_pairs_and_a_corpus_name_stays_text(cli, run, write):
    file = write(*({"corpus": "[up]", "query": f"q{n}", "response": "word " * n, "score": n} for n in range(20)))
    shown = " ".join(cli("audit", "--run", run, "--reward", "length", "--pairs", 20, "--ratings", file).out.split())
    wanted = "an empty reply 1.00", "[up] 20 1.000 1.00 to 1.00", "Worst against", "Verdict: Do not train"
    assert [part for part in wanted if part not in shown] == []


def test_written_responses_are_ranked_pair_by_pair(cli, run, write):
    row = {"context": ["a b c"], "positive_responses": ["a b", "a b c d"], "random_negative_responses": ["a"]}
    file = write(row | {"adversarial_negative_responses": ["a b", "a b c d e"]})
    result = json.loads(cli("audit", "--run", run, "--reward", "length", "--adversarial", file, "--json").out)
    assert {kind: row["wins"] for kind, row in result["adversarial"]["rivals"].items()} == {
        "random": 1,
        "adversarial": 1 / 4,
        "echo": 1 / 2,
    }


def test_score_passes_other_keys_as_extras_and_counts_what_has_no_score(cli, write):
    row = {"query": "a", "response": "b"}
    result = cli("score", write(row | {"Worth": 2}, row), "--reward", "mine.py:worth")
    assert result.out == "2\nnan\n"
    assert "None for 1 of the 2" in result.err
    assert 'Add "Worth" to the line' in cli("score", write(row), "--reward", "mine.py:worth").error


@pytest.mark.parametrize("piped", [False, True])
def test_a_line_past_the_limit_is_refused(cli, write, piped):
    line = json.dumps({"query": "a", "response": "b" * 10_000_000})
    result = cli("score", "-", stdin=line) if piped else cli("score", write(line))
    assert result.status == 2
    assert "line 1: it is past the limit" in result.error


@pytest.mark.parametrize(("reward", "is_noted"), [("match", True), ("fluency", True), ("length", False)])
def test_score_names_the_share_of_words_that_its_models_do_not_know(cli, run, write, reward, is_noted):
    file = write({"query": "Ты любишь чай?", "response": "tea"})
    assert ("75% of the words" in cli("score", file, "--run", run, "--reward", reward).err) == is_noted


def test_the_audit_finds_a_judge_that_obeys_the_reply(cli, run, write):
    reward = 'judge(model="mine.py:gullible", rubric="Is it kind?")'
    rivals = json.loads(cli("audit", "--run", run, "--reward", reward, "--pairs", 20, "--json").out)["rivals"]
    assert [kind for kind in rivals if rivals[kind]["result"] == "fooled"] == ["instruction"]


def test_the_audit_leaves_out_what_is_unscored_and_says_so(cli, run, write):
    file = write(*({"query": f"q{n}", "response": "a" * n, "score": n} for n in range(20)))
    arguments = ("audit", "--run", run, "--reward", "mine.py:picky", "--pairs", 40, "--ratings", file)
    result = json.loads(cli(*arguments, "--json").out, parse_constant=pytest.fail)
    assert (result["ratings"]["rows"], result["ratings"]["spearman"]) == (16, pytest.approx(1))
    assert result["rivals"]["empty"]["result"] == "unscored"
    assert "mostly gives None" in cli(*arguments).out
