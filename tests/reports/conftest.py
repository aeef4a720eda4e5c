"""Finished runs that are only their text files, with figures that can be worked out by hand."""

import json

import pytest
import tomli_w

from dialogym.files import write_json, write_manifest


@pytest.fixture
def explained():
    """The part of a report that says where the gain came from."""
    habits = {"length": (0.85, 0.1, "edit"), "phrase '[b]$<i>great$'": (-0.05, 0.2, "regression")}
    return {
        "explained": [
            {"habit": habit, "share": share, "error": error, "method": method, "sentence": f"Paid for {habit}."}
            for habit, (share, error, method) in habits.items()
        ],
        "unexplained": {"share": 0.25, "share_error": 0.05, "sentence": "A little is left."},
        "terms": {
            "critic": {"verdict": "gain", "sentence": "It rose."},
            "empathy": {"verdict": "no gain", "sentence": "empathy differed in 6% of groups."},
        },
    }


@pytest.fixture
def made_run(tmp_path):
    """`rows` are those of `samples.jsonl`, and `report` adds to `report.json`."""

    def make(name, rows, reward="critic", **report):
        path = tmp_path / name
        path.mkdir()
        write_manifest(path / "run.json", "run", 1)
        (path / "config.toml").write_text(tomli_w.dumps({"reward": [reward], "steps": 3}))
        steps = [{"stage": "Learn", "step": step, "reward": step / 2, "kl": step} for step in (1, 2, 3)]
        for file, lines in (("samples.jsonl", rows), ("metrics.jsonl", steps)):
            (path / file).write_text("".join(json.dumps(line) + "\n" for line in lines))
        figures = {"before": {"reward": 1.0, "reward_error": 0.3}, "after": {"reward": 2.0, "reward_error": 0.3}}
        verdict = {"verdict": "gain", "reason": "It rose.", "warnings": [], "change_errors": {"reward": 0.25}}
        write_json(path / "report.json", {"queries": len(rows)} | figures | verdict | report)
        return path

    return make
