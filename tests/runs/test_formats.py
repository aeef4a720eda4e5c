"""Runs stored by earlier releases must open whole. Never regenerate these: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import dialogym
from dialogym.files import write_text
from dialogym.progress import Progress

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("stored", sorted(DATA.glob("run-format-*")), ids=lambda p: p.name)
def test_a_stored_run_gives_its_report_again(stored, tmp_path):
    shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("report.json", "samples.jsonl"))
    report = dialogym.train(out=tmp_path / "run", resume=True, progress=Progress())
    wanted = json.loads((stored / "report.json").read_text())
    del wanted["before"]["reward_error"], wanted["after"]["reward_error"]  # those went by query, not by conversation
    for part in ("before", "after", "skeleton", "critic"):
        assert {name: report[part][name] for name in wanted[part]} == pytest.approx(wanted[part], abs=1e-3)


@pytest.mark.parametrize("stored", sorted(DATA.glob("comparison-format-*")), ids=lambda p: p.name)
@pytest.mark.slow
def test_a_stored_comparison_goes_on_from_its_checkpoint_with_its_records_and_ratings(stored, cli, tmp_path):
    """It has ir and gends, one rater's file, and ccm stopped after three steps."""
    shutil.copytree(stored, tmp_path / "out")
    result = cli("compare", "--resume", "--out", "out")
    assert (result.status, "Train ccm: going on after step 3" in result.err) == (0, True)
    systems, wanted = (
        json.loads((path / "results.json").read_text())["systems"] for path in (tmp_path / "out", stored)
    )
    assert list(systems) == ["ir", "gends", "ccm"]
    for key in ("human_score", "critic", "dist2", "bleu2", "perplexity"):
        assert systems["gends"][key] == pytest.approx(wanted["gends"][key])


def test_writing_a_part_follows_no_link_that_was_left_in_the_folder(tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    (tmp_path / ".report.json.partial").symlink_to(mine)
    write_text(tmp_path / "report.json", "{}")
    assert (mine.read_text(), (tmp_path / "report.json").read_text()) == ("mine", "{}")
