import shutil

import numpy as np
import pytest

import dialogym
from dialogym.critics.base import Critic
from dialogym.progress import Progress
from dialogym.systems.figures import results_of
from dialogym.systems.records import ComparisonFolder
from dialogym.systems.report import write_report

pytestmark = pytest.mark.usefixtures("undrawn")


class Watching(Progress):
    def __init__(self, stop_at=None):
        self.stages, self.stop_at = [], stop_at

    def start(self, stage, total, done=0):
        self.stages.append(stage)
        if self.stages.count(stage) == self.stop_at and stage.startswith("Train"):
            raise KeyboardInterrupt


@pytest.fixture
def folder(comparison_of):
    return comparison_of("cas", "skp")


@pytest.fixture
def scored(monkeypatch):
    """Each dialogue and reply that a critic is asked to score."""
    pairs, score = [], Critic.score

    def watched(self, dialogues, candidates):
        pairs.extend((tuple(turns), text) for turns, row in zip(dialogues, candidates, strict=True) for text in row)
        return score(self, dialogues, candidates)

    monkeypatch.setattr(Critic, "score", watched)
    return pairs


@pytest.mark.slow
def test_seeds_are_added_for_some_systems_and_go_on_after_a_stop(toy, tmp_path, scored):
    folder, brief = tmp_path / "out", toy | {"generator_steps": 6, "judge_steps": 2, "test_queries": 10}
    before = dialogym.compare(out=folder, systems=["ir", "skp", "jnt"], progress=Progress(), **brief)["systems"]
    scored.clear()
    with pytest.raises(KeyboardInterrupt):
        dialogym.compare(out=folder, systems=["ir", "skp"], seeds=3, progress=Watching(stop_at=2))
    results = dialogym.compare(out=folder, resume=True, progress=(shown := Watching()))
    assert [stage for stage in shown.stages if stage.startswith(("Train", "Fit"))] == ["Train skp"]
    assert len(scored) == len(set(scored)) <= 2 * 10

    systems, each = results["systems"], results["systems"]["skp"]["by_seed"]["perplexity"]
    assert [systems[name]["seeds"] for name in ("ir", "skp", "jnt")] == [None, 3, 1]
    assert len(set(each)) == 3 and each[0] == before["skp"]["perplexity"]
    assert systems["skp"]["perplexity"] == pytest.approx(np.mean(each))
    assert np.ptp(systems["skp"]["intervals"]["perplexity"]) > 2 * 4.3 * np.std(each, ddof=1) / np.sqrt(3)
    assert systems["jnt"]["intervals"]["critic"] == before["jnt"]["intervals"]["critic"]
    assert "spread between training seeds" in (folder / "report.html").read_text()
    assert len(dialogym.load(folder / "seeds/2", system="skp").respond(["Tea?"])) == 1


def test_a_lead_that_another_seed_reverses_is_unclear(comparison_of):
    folder = comparison_of("cas-single", "cas-multiple")
    opened = ComparisonFolder.open(folder)
    again = ComparisonFolder(folder / "seeds/1")
    again.begin(opened.settings())
    records = {record.name: record for record in opened.records()}
    for place, single, wanted in ((opened, 0.9, ("held", 1)), (again, 0.4, ("unclear", 2))):
        for name, score in (("cas-single", single), ("cas-multiple", 0.5)):
            records[name].measures["critic"] = [score] * 60
            place.save(records[name])
        (claim,) = results_of(opened, opened.records())["claims"]
        assert (claim["claim"], claim["by_critic"], claim["seeds"]) == ("Single beats Multiple", *wanted)


def test_two_judges_stand_side_by_side_and_none_scores_a_reply_twice(folder, run, scored, cli):
    before, other = write_report(ComparisonFolder.open(folder)), run / "pretrained/critic-guarded"
    other = shutil.copytree(other, folder.parent / "other")
    result = cli("compare", "--out", folder, "--judge", other, "--also-judge", "own", "--judged-queries", 30)
    assert (result.status, "Train" in result.err, "Answer" in result.err) == (0, False, False)
    assert len({query for query, _ in scored}) <= 30 and "the first 30 queries" in " ".join(result.out.split())
    (file,) = set((folder / "scores").iterdir()) - set(folder.glob("scores/own-*"))
    file.write_text(file.read_text() + '\n["cut sh')

    results = dialogym.compare(out=folder, judged_queries=0, progress=Progress())
    assert len(scored) == len(set(scored)) == len(file.read_text().split("\n")) - 2
    for name, row in results["systems"].items():
        assert row["critic"] != row["critic_2"] == before["systems"][name]["critic"]
    assert results["claims"][0]["other_judges"]["critic_2"]["evidence"] == before["claims"][0]["evidence"]
    assert "The judge own is the same kind of network" in (folder / "report.html").read_text().partition("<table")[0]

    scored.clear()
    results = dialogym.compare(out=folder, judge="own", also_judge="none", progress=Progress())
    assert (results["systems"], scored) == (before["systems"], [])


def test_one_systems_failure_leaves_anothers_checkpoints(comparison_of, cli, tmp_path):
    folder = comparison_of("ir")
    (kept := folder / "checkpoints/train-rgrw/100").mkdir(parents=True)
    (tmp_path / "mine.py").write_text("import dialogym\nclass Mute(dialogym.System): pass")
    assert cli("compare", "--out", folder, "--systems", "mine.py:Mute").status == 2
    assert kept.is_dir()
