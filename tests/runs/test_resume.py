"""Whatever stops a run, going on ends with the weights and the report of an unbroken one."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import dialogym
from dialogym.corpus.cache import cached_corpus
from dialogym.progress import Progress
from dialogym.runs import checkpoints
from dialogym.runs.folder import RunFolder
from dialogym.settings import Settings

STAGES = ["Pretrain the masker", "Pretrain the generator", "Train a second critic", "Train the critic"]
REINFORCE = "Reinforce both agents"
BRIEF = {f"{network}_steps": 5 for network in ("masker", "generator", "inverse", "critic", "judge", "matcher")}
BRIEF |= {"critic_samples": 32, "batch": 4, "test_queries": 8, "check_queries": 4}


@pytest.fixture(scope="module")
def run(toy, tmp_path_factory):
    """In place of the shared one. These tests repeat its stages, and need no model that has learned anything."""
    out = tmp_path_factory.mktemp("brief") / "run"
    dialogym.train(out=out, progress=Progress(), **toy | BRIEF)
    return out


class Stopper(Progress):
    """Presses Ctrl-C after three steps of the stage named `stop`."""

    def __init__(self, stop=None):
        self.stop, self.begun_at, self.notes = stop, {}, []

    def start(self, stage, total, done=0):
        self.stage, self.done, self.begun_at[stage] = stage, done, done

    def advance(self, steps=1):
        self.done += steps
        if (self.stage, self.done) == (self.stop, 3):
            raise KeyboardInterrupt

    def note(self, text):
        self.notes.append(text)


def outcome(run):
    weights = {path.relative_to(run): path.read_bytes() for path in run.glob("*trained/*/weights.safetensors")}
    return json.loads((run / "report.json").read_text()), (run / "samples.jsonl").read_text(), weights


def resume(path, **options):
    dialogym.train(out=path, resume=True, progress=(progress := Stopper()), **options)
    return progress


@pytest.fixture(scope="module")
def stopped_once(run):
    results = shutil.ignore_patterns("trained", "report.json", "samples.jsonl")
    out = shutil.copytree(run, run.with_name("stopped"), ignore=results)
    with pytest.raises(KeyboardInterrupt):
        dialogym.train(out=out, resume=True, checkpoint_seconds=0, progress=Stopper(REINFORCE))
    return out


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """That run, stopped after three steps of reinforcement learning."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def test_ctrl_c_in_every_stage_loses_no_step(run, tmp_path, monkeypatch):
    save = checkpoints.Checkpoints.save  # no later step is gone back to, and each would be written to the disk
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda own, step, *more: step > 3 or save(own, step, *more))
    options, begun_at = {"config": run / "config.toml", "out": tmp_path / "run", "resume": True}, {}
    for stage in [*STAGES, REINFORCE]:
        with pytest.raises(KeyboardInterrupt, match="--resume"):
            dialogym.train(**options, checkpoint_seconds=0, progress=(progress := Stopper(stage)))
        begun_at |= progress.begun_at
    with pytest.raises(dialogym.DialogymError, match="started with steps = 4"):
        resume(tmp_path / "run", steps=9)
    begun_at |= resume(tmp_path / "run").begun_at
    assert {begun_at[stage] for stage in [*STAGES, REINFORCE]} == {3}
    assert outcome(tmp_path / "run") == outcome(run)
    assert len({(path / "metrics.jsonl").read_text().count("\n") for path in (run, tmp_path / "run")}) == 1


class Drifting:
    """A reward with a state, and with chance of its own."""

    def __init__(self):
        self.calls, self.seen = 0, Counter()

    def __call__(self, episodes):
        self.calls += 1
        self.seen.update(episodes.responses)
        return [self.calls / self.seen[text] + random.random() for text in episodes.responses]


@pytest.mark.parametrize(
    "options",
    [
        {"baseline": "learned", "normalize": True, "refresh_every": 1},
        {"baseline": "moving-average", "reward": Drifting},
    ],
)
def test_baselines_critics_and_a_users_reward_keep_their_state(retrain, tmp_path, options):
    options |= {"steps": 5, "checkpoint_seconds": 0, "batch": 4, "test_queries": 8, "check_queries": 4}
    retrain("whole", **options)
    with pytest.raises(KeyboardInterrupt):
        retrain("broken", progress=Stopper(REINFORCE), **options)
    with pytest.raises(KeyboardInterrupt):
        retrain("broken", resume=True, progress=Stopper("Evaluate on test queries"), **options)
    retrain("broken", resume=True, **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_checkpoint_has_the_names_that_those_of_earlier_releases_have(stopped):
    state = checkpoints.Checkpoints(stopped, REINFORCE, print).read(3)
    assert state.keys() - {"choice"} == {"masker", "generator", "optimizer", "own"}
    assert state["own"][0].keys() - {"guards"} == {"draws", "baseline", "normalizer", "refresh", "random"}
    earlier = RunFolder.open(Path(__file__).parents[1] / "data/run-format-1").settings()
    assert (earlier.patience, earlier.guard) == (0, False)  # so its checkpoints need neither


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped, run):
    (last,) = stopped.glob("checkpoints/*/3/state.safetensors")
    last.write_bytes(last.read_bytes()[:-4] + b"oops")
    progress = resume(stopped)
    assert (progress.begun_at[REINFORCE], any(str(last) in note for note in progress.notes)) == (2, True)
    assert outcome(stopped) == outcome(run)


def test_a_damaged_model_is_named_and_trained_again_at_no_cost_to_the_stage_in_progress(stopped, run, cli):
    weights = stopped / "pretrained/masker/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert f"{weights} is damaged" in cli("chat", stopped, stdin="hello\n").error
    progress = resume(stopped)
    assert (progress.begun_at[REINFORCE], any(f"{weights} is damaged" in note for note in progress.notes)) == (3, True)
    assert outcome(stopped) == outcome(run)


def test_a_damaged_copy_is_copied_again_once_its_source_is_back(run, tmp_path):
    shutil.copytree(run, tmp_path / "base")
    with pytest.raises(KeyboardInterrupt):
        dialogym.train(
            run=tmp_path / "base", out=tmp_path / "run", seed=5, progress=Stopper(REINFORCE), steps=4, test_queries=8
        )
    (tmp_path / "run/pretrained/generator/weights.safetensors").write_bytes(b"")
    (tmp_path / "base").rename(tmp_path / "away")
    with pytest.raises(dialogym.DialogymError, match="no folder"):
        resume(tmp_path / "run")
    (tmp_path / "away").rename(tmp_path / "base")
    assert STAGES[1] not in resume(tmp_path / "run", device="cpu").begun_at


def test_a_damaged_corpus_is_not_replaced_by_a_changed_one(toy, tmp_path):
    corpus = Path(shutil.copy(toy["data"][0], tmp_path))
    with pytest.raises(KeyboardInterrupt):
        dialogym.train(out=tmp_path / "run", progress=Stopper(STAGES[0]), **toy | BRIEF | {"data": [corpus]})
    (tmp_path / "run/corpus/tokens.npy").write_bytes(b"")
    corpus.write_text(corpus.read_text().replace("tea", "chai"))
    with pytest.raises(dialogym.DialogymError, match="corpus has changed"):
        resume(tmp_path / "run")
    assert not (tmp_path / "run/corpus").exists()


def test_a_full_disk_says_so_and_keeps_the_last_checkpoint(stopped, run, monkeypatch):
    def fill(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(dialogym.DialogymError, match=r"disk is full.*--resume"):
        patch.setattr(checkpoints, "save_file", fill)
        resume(stopped, checkpoint_seconds=0)
    assert resume(stopped).begun_at[REINFORCE] == 3
    assert outcome(stopped) == outcome(run)


def test_a_second_writer_is_refused(stopped):
    with RunFolder(stopped).locked(), pytest.raises(dialogym.DialogymError, match="Another process is writing"):
        resume(stopped)


def test_a_killed_run_goes_on_after_it_is_moved_and_its_corpus_is_gone(toy, run, tmp_path):
    corpus = shutil.copy(toy["data"][0], tmp_path)
    options = ["--config", run / "config.toml", "--data", corpus, "--out", tmp_path / "run", "--checkpoint-seconds=1"]
    command = [sys.executable, "-m", "dialogym", "cascade", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) as job:
        next(line for line in job.stderr if "Train a second critic" in line)
        job.kill()
    assert not (tmp_path / "run/report.json").exists()
    os.remove(corpus)
    assert STAGES[1] not in resume((tmp_path / "run").rename(tmp_path / "moved"), checkpoint_seconds=60).begun_at
    assert outcome(tmp_path / "moved") == outcome(run)


def test_a_damaged_cache_is_named_and_made_again(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("DIALOGYM_CACHE", str(tmp_path))
    whole = cached_corpus(Settings.resolve(toy)).tokens.values.tolist()
    (tokens,) = tmp_path.glob("corpus-*/tokens.npy")
    tokens.write_bytes(tokens.read_bytes()[:-4] + b"oops")
    assert cached_corpus(Settings.resolve(toy), progress=(progress := Stopper())).tokens.values.tolist() == whole
    assert str(tokens) in progress.notes[0]
