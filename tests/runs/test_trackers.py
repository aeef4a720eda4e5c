import json

import pytest

import dialogym


def test_wandb_gets_the_figures_and_the_verdict_and_the_folder_gets_no_key(retrain, tmp_path, monkeypatch):
    wandb, key = pytest.importorskip("wandb"), "placeholder" + "0" * 29
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": key}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    try:
        report = retrain(wandb=True)
    finally:
        wandb.teardown()
    (stored,) = tmp_path.glob("out/wandb/offline-run-*/run-*.wandb")
    last = json.loads((tmp_path / "out/metrics.jsonl").read_text().splitlines()[-1])
    for text in ("generator/kl", repr(last["reward"]), "verdict", report["verdict"], "masker_anchor"):
        assert text.encode() in stored.read_bytes()
    assert not any(key.encode() in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_a_wandb_that_does_not_start_says_what_to_do_and_leaves_no_folder(retrain, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")

    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", refuse)
    with pytest.raises(dialogym.DialogymError, match="wandb login"):
        retrain(wandb=True)
    assert not (tmp_path / "out").exists()


def test_a_callback_that_raises_is_named_once_and_costs_no_training(run, tmp_path, capsys):
    from dialogym.jobs.sb3 import train_sb3

    steps = []
    options = {"steps": 2, "slots": 8, "test_queries": 8, "check_queries": 8, "device": "cpu"}
    train_sb3(run=run, out=tmp_path / "out", callback=lambda row: steps.append(row["step"]) + 1, **options)
    assert (steps, capsys.readouterr().err.count("The callback raised TypeError")) == ([0, 1, 2], 1)
    samples = [json.loads(line) for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()]
    talks = [[*row["context"], row["query"]] for row in samples]
    assert dialogym.load(tmp_path / "out").respond(talks) == [row["after"] for row in samples]
