import io

import numpy as np
from rich.cells import cell_len
from rich.console import Console

from dialogym.reports.display import Dashboard, PlainLines
from dialogym.reports.terminal import binned, chart

AGENTS = [f"{agent}/{name}" for agent in ("masker", "generator") for name in ("kl", "entropy", "gradient_norm")]


def test_charts_by_hand():
    assert binned([1, 3, 5, 7], 2).tolist() == [2, 6]
    assert chart(np.array([0, 7, 15]), height=2) == ["  █", "▁██"]
    assert chart(np.ones(3)) == ["▁▁▁"]


def test_the_dashboard_fits_80_by_24_and_shows_text_as_text():
    screen = Console(file=io.StringIO(), width=80)
    dashboard = Dashboard(screen)
    dashboard.start("Reinforce both agents", 300)
    for step in range(200):
        names = ["reward", "reward/[red]mine", "check/reward", "length", "keep_share", "tied_groups", *AGENTS]
        dashboard.log(step, dict.fromkeys(names, -step / 7) | {"price/echo": 0.5, "price/drift": 0})
        dashboard.advance()
    texts = {
        "query": "[/bold] \x1b[2J :smile:\nnext",
        "retrieved_query": "你好" * 90,
        "retrieved_response": "long " * 90,
    }
    dashboard.show([texts | {"skeleton": "<blank> kept", "response": "A reply."}])
    screen.print(dashboard.render())
    shown = screen.file.getvalue()
    assert len(shown.splitlines()) <= 24
    assert max(map(cell_len, shown.splitlines())) <= 80
    assert "\x1b" not in shown
    assert "echo=0.50" in shown and "drift" not in shown
    for wanted in (
        "200/300",
        "left",
        "[red]mine",
        "KL",
        "entropy",
        "grad norm",
        "words kept",
        "[/bold]",
        ":smile:",
        "__ kept",
    ):
        assert wanted in shown
    dashboard.warn(["Perplexity rose."])
    screen.print(dashboard.render())
    assert "Perplexity rose." in screen.file.getvalue()


LEARN = dict.fromkeys("reward kl length cut_share gradient_norm tied_groups unscored partner_failed".split(), 0.25)


def talk(turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[turn % 2], "content": f"[b]turn {turn}\x1b[2J"} for turn in range(turns)]
    return {"query": "[b]turn 0", "response": "last", "conversation": messages}


def dashboard_of_a_chat_model(example, warnings=(), **more):
    screen = Console(file=io.StringIO(), width=80, height=24)
    dashboard = Dashboard(screen)
    dashboard.start("Learn", 10)
    dashboard.log(1, LEARN | more)
    dashboard.warn(warnings)
    dashboard.log(2, LEARN | {"reward": float("nan")})
    dashboard.show([example])
    screen.print(dashboard.render())
    return screen.file.getvalue()


def test_the_dashboard_of_a_chat_model_has_its_figures_and_the_whole_conversation():
    shown = dashboard_of_a_chat_model(talk(6))
    labels = ["reward 0.250", "KL", "length", "cut off", "grad norm", "tied groups 25%", "unscored", "no partner"]
    assert all(wanted in shown for wanted in [*labels, *(f"[b]turn {turn}" for turn in range(6))])
    assert not any(unwanted in shown for unwanted in ("masker", "words kept", "\x1b", "nan"))
    long = dashboard_of_a_chat_model(talk(20))
    assert len(long.splitlines()) <= 24
    assert all(wanted in long for wanted in ("turn 0", "more turns)", "turn 15", "turn 19"))
    assert "Fine." in dashboard_of_a_chat_model({"query": "Hi", "response": "Fine."})


def test_a_negotiations_figures_and_a_warning_leave_room_for_the_last_turn():
    figures = {"score": 7, "partner_score": 4, "agreed": 0.9, "pareto": 0.6, "turns": 3, "agent_stopped": 0}
    shown = dashboard_of_a_chat_model(talk(20), ["It repeats itself."], **figures)
    assert len(shown.splitlines()) <= 24
    assert all(wanted in shown for wanted in ("points", "partner's", "agreed", "pareto", "turn 19", "It repeats"))
    assert "context full" not in shown


def test_plain_lines_of_a_chat_model(capsys):
    lines = PlainLines()
    for example in ({"query": "Hi", "response": "Fine."}, talk(2)):
        lines.start("Learn", 1)
        lines.log(1, LEARN)
        lines.show([example])
        lines.advance()
    printed = capsys.readouterr().err.splitlines()
    assert "kl 0.25" in printed[1]
    assert printed[2] == "  Hi | Fine."
    assert printed[-2:] == ["  partner: [b]turn 0 [2J", "  agent: [b]turn 1 [2J"]


def test_off_a_terminal_progress_is_plain_lines_and_the_result_is_apart(cli, run):
    result = cli(
        "cascade", "--run", run, "--steps", 2, "--test-queries", 20, "--reward", "critic", "--reward", "copy=0"
    )
    assert "Reinforce both agents: 2/2" in result.err
    assert "reward/copy" in result.err
    assert all(word in result.out for word in ("before", "after", "copy"))
    assert "Reinforce" not in result.out
    assert "\x1b" not in result.out + result.err
    assert max(map(len, result.out.splitlines())) <= 80


def test_help_lists_every_reward_with_a_line(cli):
    from dialogym.rewards.registry import BUILT_IN

    shown = " ".join(cli("cascade", "--help").out.split())
    assert all(f"{name} {line}" in shown for name, line in BUILT_IN.items())
