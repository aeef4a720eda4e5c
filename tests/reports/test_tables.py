import json
from pathlib import Path

from dialogym.reports.tables import print_report

DATA = Path(__file__).parents[1] / "data"
NEGOTIATION = {
    "queries": 1000,
    "before": {"reward": 5.0, "reward_error": 0.1, "agreed": 0.8, "own_figure": 1, "judge": None, "dist2": None},
    "after": {"reward": 7.25, "reward_error": 0.1, "agreed": 0.9, "own_figure": 3, "judge": None, "dist2": 0.5},
    "change_errors": {"reward": 0.125},
    "warnings": ["[/bold] repeats itself."],
    "verdict": "suspect",
    "reason": "The reward rose, but so did a warning.",
    "learned": {
        "phrases": ["'deal' is in 96% of replies, up from 4%."],
        "examples": [{"query": "[red]Hi\x1b[2J", "before": "", "after": "deal " * 500}],
    },
}


def printed(capsys, report):
    print_report(report)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_report_with_other_figures_and_a_verdict(capsys):
    lines = printed(capsys, NEGOTIATION)
    assert lines[0] == "On 1,000 queries"
    assert lines[4:9] == [
        "reward 5.000 7.250 +2.250 ± 0.125",
        "share agreed 0.800 0.900 +0.100",
        "dist-2 – 0.500 –",
        "own figure 1.000 3.000 +2.000",
        "",
    ]
    assert {"'deal' is in 96% of replies, up from 4%.", "query [red]Hi [2J", "before (nothing)"} <= set(lines)
    assert lines[-2:] == [
        "Warning: [/bold] repeats itself.",
        "Verdict: suspect. The reward rose, but so did a warning.",
    ]
    assert len(lines) < 30


def test_a_report_from_before_verdicts_keeps_its_cascade_lines_and_claims_no_verdict(capsys):
    text = " ".join(printed(capsys, json.loads((DATA / "run-format-1/report.json").read_text()) | {"run": "old"}))
    for wanted in ("held-out queries", "BLEU-2", "Skeleton F1", "all blank", "Verdict: not recorded.", "chat old"):
        assert wanted in text


def test_advice_is_given_once_and_names_the_run(capsys):
    advice = "Train again with `dialogym cascade --config RUN/config.toml`."
    lines = printed(capsys, NEGOTIATION | {"run": "my run", "warnings": [f"One. {advice}", f"Two. {advice}"]})
    assert lines[-4:-2] == [
        "Warning: One.",
        "Warning: Two. Train again with `dialogym cascade --config 'my run/config.toml'`.",
    ]
