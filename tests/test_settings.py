"""A setting is declared once, and each command keeps its own defaults."""

import re

import pytest

from dialogym.agents.settings import LearnSettings, Sb3Settings
from dialogym.runs.folder import RunFolder, resumed_settings
from dialogym.settings import Settings

SHARED = "algorithm steps batch samples epochs temperature lora_rank test_queries check_every check_queries".split()


@pytest.mark.parametrize(
    ("command", "schema", "defaults"),
    [
        ("cascade", Settings, ["reinforce", 75, 64, 4, 1, 0.7, 0, 600, 25, 256]),
        ("sb3", Sb3Settings, ["ppo", 30, 64, 4, 1, 0.7, 0, 600, 5, 256]),
        ("learn", LearnSettings, ["grpo", 40, 4, 8, 1, 0.8, 16, 1000, 4, 20]),
    ],
)
def test_a_command_runs_with_the_defaults_that_its_flags_show(cli, command, schema, defaults):
    settings = schema.resolve({"device": "cpu"})
    assert [getattr(settings, name) for name in SHARED] == defaults
    text = " ".join(cli(command, "--help-all").out.partition("options:")[2].split())
    shown = dict(re.findall(r"(--algorithm|--steps) [A-Z].*?\(default: (\w+)", text))
    assert (shown["--algorithm"], shown["--steps"]) == (defaults[0], str(defaults[1]))


def test_the_papers_recipe_takes_smaller_steps_unless_a_size_says_otherwise():
    small, smoke = (Settings.resolve({"recipe": "paper", "size": size}) for size in ("small", "smoke"))
    assert (small.steps, small.batch, small.generator_rate, small.beam) == (150, 32, 5e-4, 5)
    assert (smoke.steps, smoke.batch, smoke.generator_rate, smoke.beam) == (20, 16, 5e-4, 2)


def test_no_command_declares_a_shared_setting_again():
    for schema in (Sb3Settings, LearnSettings):
        names = [name for base in schema.__mro__ for name in vars(base).get("__annotations__", {})]
        assert {name for name in schema.model_fields if names.count(name) > 1} == set()


def test_auto_is_the_fastest_precision_for_transformers_and_a_stored_run_keeps_its_own(monkeypatch, tmp_path):
    def precisions(settings):
        return settings.precision, settings.frozen_precision

    monkeypatch.setattr("dialogym.settings.fastest_precision", lambda _: "bf16")
    assert precisions(Settings.resolve()) == precisions(LearnSettings.resolve({"data": "d"})) == ("fp32", "bf16")
    assert precisions(Settings.resolve({"generator": "m"})) == precisions(LearnSettings.resolve()) == ("bf16", "bf16")
    assert precisions(LearnSettings.resolve({"precision": "fp32"})) == ("fp32", "fp32")
    (tmp_path / "config.toml").write_text('precision = "fp32"\n[versions]')  # as the first release wrote it
    assert precisions(resumed_settings(RunFolder(tmp_path), {"precision": "auto"}, LearnSettings)) == ("fp32", "fp32")
