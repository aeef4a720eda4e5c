import html
import json
import shutil
from pathlib import Path

import pytest

from dialogym.reports.pages import Report
from dialogym.reports.plots import habit_shares, training_curves

OLD = Path(__file__).parents[1] / "data/run-format-1"


def rows(rewards, reply="a reply"):
    return [
        {"query": f"query {number}", "before": "", "after": reply, "sampled_reward_after": reward}
        for number, reward in enumerate(rewards)
    ]


def difference(cli, *runs):
    return json.loads(cli("show", *runs, "--json").out)["differences"][0]


def test_a_trained_run_prints_what_its_training_printed(cli, run):
    trained = cli("cascade", "--run", run, "--steps", 2, "--test-queries", 40, "--check-queries", 10, "--out", "mine")
    shown = cli("show", "mine")
    assert (shown.out, shown.error) == (trained.out, "The page is mine/report.html")
    assert Path("mine/report.html").read_text().count("<tr data-place") == 40
    assert cli("show", "mine").status == 0  # its own page is written again


def test_the_paired_difference_of_trained_runs_is_that_of_their_reports(cli, retrain):
    first, second = retrain("first"), retrain("second", seed=1)
    found = difference(cli, first["run"], second["run"])
    assert found["paired"]
    assert found["reward"] == pytest.approx(second["after"]["reward"] - first["after"]["reward"], abs=1e-5)


def test_differences_are_paired_by_query_in_any_order(cli, made_run):
    first = made_run("first", rows([100.0 * number for number in range(40)]))
    second = made_run("second", rows([100.0 * n + 1 + 2 * (n % 2) for n in range(41)], "a longer reply")[::-1])
    found = difference(cli, first, second)
    assert (found["queries"], found["reading"], found["length"], found["same_share"]) == (40, "higher", 1, 0)
    assert (found["reward"], found["reward_error"]) == pytest.approx((2, 39**-0.5))
    assert "Only the 40 that they share" in found["notes"][0]
    assert "+2.000 ± 0.160" in " ".join(cli("show", first, second).out.split())
    assert Path("report.html").read_text().count("<tr data-place") == 40


@pytest.mark.slow
def test_what_cannot_be_paired_says_so(cli, made_run):
    first = made_run("first", rows([0.0] * 5))
    assert difference(cli, first, made_run("few", rows([1.0] * 5)))["reading"] == "too few queries"
    other = difference(cli, first, made_run("other", rows([1.0] * 5), "bleu"))
    assert (other["reward"], other["same_share"], "bleu against critic" in other["notes"][0]) == (None, 1, True)
    named = made_run("named", [row | {"conversation_id": 7} for row in rows([0.0] * 5)])
    old = difference(cli, named, made_run("old", rows([None] * 5, "no"), after={"reward": 3.0, "reward_error": 0.4}))
    assert (old["paired"], old["reward"], old["reward_error"], old["length"]) == (False, 1, 0.5, -1)
    assert "share none" in difference(cli, first, OLD)["notes"][0]


def test_the_whole_conversation_that_gained_most_is_printed(cli, made_run):
    def row(query, gain):
        said = {"system": "Be kind.", "user": query, "assistant": f"[b]{query}\x1b?"}
        talk = [{"role": role, "content": said[role]} for role in ("system", "user", "assistant", "user", "assistant")]
        talks = {"conversation_before": talk[:3], "conversation_after": talk, "reward_before": 0, "reward_after": gain}
        return {"query": query, "before": "", "after": ""} | talks

    lines = cli("show", made_run("run", [row("tea", 1), row("jazz", 2), row("rain", None)])).out.splitlines()
    assert [" ".join(line.split()) for line in lines if line.strip()][1:8] == [
        "jazz",
        "Before training, with reward 0.000",
        "agent [b]jazz ?",
        "After training, with reward 2.000",
        *("agent [b]jazz ?", "partner jazz", "agent [b]jazz ?"),
    ]


def test_a_released_run_is_shown_and_none_of_its_code_runs(cli, tmp_path):
    folder = shutil.copytree(OLD, tmp_path / "old")
    (folder / "hook.py").write_text("open('ran', 'w')\nreward = len")
    config = (folder / "config.toml").read_text()
    (folder / "config.toml").write_text(config.replace('"mmi=0.0"', json.dumps(f"{folder}/hook.py:reward")))
    result, page = cli("show", folder), (folder / "report.html").read_text()
    assert "Verdict: not recorded" in result.out
    assert all(wanted in page for wanted in ("hook.py:reward", "Do you like cats still, Eli?", "data:image/png"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("report.json", None, "has not finished"),
        ("report.json", "[1]", "report.json is damaged"),
        ("samples.jsonl", '{"query": "no replies"}', "samples.jsonl is damaged"),
        ("report.html", "my notes", "is never overwritten"),
        ("comparison.json", "{}", "is a comparison"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(file, content, message, cli, made_run):
    path = made_run("run", rows([1.0])) / file
    path.write_text(content) if content else path.unlink()
    result = cli("show", "run")
    assert (result.status, message in result.error) == (2, True)
    assert not content or path.read_text() == content


def test_the_terminal_the_page_and_the_notebook_say_where_the_gain_came_from(cli, made_run, explained):
    advice = "Try: dialogym learn --config RUN/config.toml"
    folder = made_run("my run", rows([1.0]), **explained, warnings=[advice])
    printed = " ".join(cli("show", "my run").out.split())
    cell = Report(json.loads(cli("show", "my run", "--json").out))._repr_html_()
    pages = [(folder / "report.html").read_text(), cell]
    assert [(page.count("<img"), "<i>" in page) for page in pages] == [(2, False)] * 2
    for shown in (printed, *map(html.unescape, pages)):
        assert "Paid for length. (by edit)" in shown
        assert "Paid for phrase '[b]$<i>great$'. (by regression)" in shown
        assert "A little is left." in shown
        assert "empathy differed in 6% of groups. (no gain)" in shown
        assert "dialogym learn --config 'my run/config.toml'" in shown


def test_each_habit_has_a_bar_with_its_error_and_the_rest_comes_last(explained):
    (axes,) = habit_shares(explained).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["length", "phrase '[b]$<i>great$'", "the rest"]
    assert [bar.get_width() for bar in axes.patches] == [0.85, -0.05, 0.25]
    whiskers = [end for line in axes.collections[0].get_segments() for end in line[:, 0]]
    assert whiskers == pytest.approx([0.75, 0.95, -0.25, 0.15, 0.2, 0.3])
    assert habit_shares({"explained": [], "unexplained": None}) is None


def test_a_single_term_has_no_line_and_a_damaged_share_is_named(cli, made_run, explained):
    single = made_run("single", rows([1.0]), terms={"critic": explained["terms"]["critic"]})
    assert "Each reward" not in cli("show", single).out
    damaged = made_run("damaged", rows([1.0]), explained=[explained["explained"][0] | {"share": "most"}])
    assert "report.json is damaged (explained.0.share" in cli("show", damaged).error


def test_the_curves_have_a_panel_for_each_figure_that_moved():
    logged = [
        {"step": 0, "check/reward": 0.5},
        {"step": 1, "reward": 1.0, "reward/a": 1.0, "reward/$b": 2.0, "agreed": 0.5, "cut_share": 0.0},
        {"step": 2, "reward": None},
        {"step": 3, "reward": 4.0},
    ]
    panels = training_curves({"run": logged}).axes
    assert [axes.get_title("left") for axes in panels] == ["reward", "a", "$b", "share agreed"]
    assert [line.get_xydata().tolist() for line in panels[0].lines] == [[[1, 1], [3, 4]], [[0, 0.5]]]
