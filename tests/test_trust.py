"""Someone else's folder runs nothing, and no secret is stored or shown."""

import shutil
import traceback
from pathlib import Path

import pytest

from dialogym import DialogymError, Episodes
from dialogym.agents.settings import LearnSettings
from dialogym.files import write_manifest
from dialogym.jobs.compare import vet_stored
from dialogym.jobs.launch import launch
from dialogym.jobs.learn import FORMAT_VERSION
from dialogym.progress import Progress
from dialogym.reports.finished import FinishedRun
from dialogym.rewards.mix import Mix, parse_terms
from dialogym.runs.folder import RunFolder, write_config
from dialogym.settings import Settings, with_config
from dialogym.systems.records import ComparisonFolder
from dialogym.systems.settings import CompareSettings
from dialogym.trust import remember, vet

KEY = "placeholder-0123456789"
SERVER = "m@http://127.0.0.1:1/v1"  # only named, and never called
HOOK = "def f(episodes, **_): return [0] * len(episodes)"


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_state_dir", lambda _: tmp_path / "state")
    monkeypatch.setenv("SOME_SERVICE_TOKEN", KEY)
    monkeypatch.chdir(tmp_path)
    Path("hook.py").write_text(HOOK)


def start(**options):
    """The reward of a run, which is begun and not trained."""
    with launch("cascade", options, Progress()) as started:
        started.begin(settings := started.settings(Settings))
        return settings.reward


def test_ones_own_run_needs_no_flag_even_when_moved():
    start(out="mine", reward="hook.py:f=0.5")
    Path("mine").rename("moved")
    assert start(out="moved", resume=True) == start(out="next", config="moved/config.toml") == ["hook.py:f=0.5"]


def test_a_strangers_run_that_names_the_same_code_is_refused_until_it_is_trusted_or_named():
    start(out="mine", reward="hook.py:f")
    RunFolder.create(Path("theirs"), Settings.resolve({"reward": "hook.py:f"}))
    for options in ({"out": "theirs", "resume": True}, {"config": "theirs/config.toml"}):
        assert start(**options, trust_code=True) == start(**options, reward="hook.py:f") == ["hook.py:f"]
        with pytest.raises(DialogymError, match=r"hook\.py:f.*--trust-code"):
            start(**options)


@pytest.mark.parametrize("name", ["hook.py:f", "hook:f"])
def test_a_copy_of_ones_run_that_brings_its_own_code_is_refused(monkeypatch, name):
    RunFolder.create(Path("mine"), settings := Settings.resolve({"reward": name}))
    remember(settings.model_dump(), Path("mine"))
    with_config("mine/config.toml", {})
    shutil.copy("hook.py", shutil.copytree("mine", "returned"))
    monkeypatch.chdir("returned")
    with pytest.raises(DialogymError, match="--trust-code"):
        start(out=".", resume=True)


def test_the_systems_of_a_strangers_further_seeds_are_vetted_too():
    settings = CompareSettings.resolve({"systems": ["ir"]})
    folder = ComparisonFolder(Path("all"))
    folder.begin(settings)
    ComparisonFolder(Path("all/seeds/1")).begin(settings.model_copy(update={"systems": ["mine=hook.py:S"]}))
    with pytest.raises(DialogymError, match="--trust-code"):
        vet_stored(folder, {"systems": ["ir"]})
    vet_stored(folder, {"systems": ["mine=hook.py:S"]})


def test_continuing_a_strangers_run_is_refused(cli):
    folder = RunFolder.create(Path("theirs"), Settings.resolve({"baseline": "hook.py:f"}))
    folder.store("trained", lambda path: (path / "weights").touch())
    assert "--trust-code" in cli("cascade", "--continue-from", "theirs").error


def test_a_strangers_partner_is_not_called_by_learn(cli):
    folder = RunFolder.create(Path("theirs"), LearnSettings.resolve({"model": "m", "partner": "hook.py:f", "turns": 2}))
    write_manifest(folder.path / "learn.json", "learn", FORMAT_VERSION)
    folder.store("trained", lambda path: (path / "weights").touch())
    for options in ("--continue-from theirs", "--resume --out theirs", "--config theirs/config.toml"):
        assert "--trust-code" in cli("learn", *options.split()).error


@pytest.mark.parametrize(
    "stored",
    [
        {"partner": SERVER},
        {"turn_reward": ["length", "hook:f=2"]},
        {"reward": [f'judge(model="{SERVER}", rubric="Kind?")']},
        {"reward": [r'judge(model="hook.py\x3af", rubric="Kind?")']},
        {"systems": ["mine=hook.py:S"]},
        {"a_later_setting": "hook.py:f"},
    ],
)
def test_any_setting_may_name_code(stored):
    with pytest.raises(DialogymError, match="--trust-code"):
        vet(stored, Path("config.toml"))


def test_settings_that_name_no_code_need_no_flag():
    plain = {"env": "Negotiation-v0", "device": "cuda:0", "system_prompt": "Note: see https://example.org"}
    plain |= {"turn_reward": 'judge(model="org/name", rubric="Say: is it kind?")'}
    write_config(Path(), LearnSettings.resolve(plain))
    assert with_config("config.toml", {})["device"] == "cuda:0"


def test_a_file_written_by_hand_may_name_code_unless_it_lies_in_a_run():
    Path("mine.toml").write_text('reward = ["hook.py:f"]')
    assert start(config="mine.toml") == ["hook.py:f"]
    RunFolder.create(Path("theirs"), Settings())
    with pytest.raises(DialogymError, match="--trust-code"):
        start(config=shutil.copy("mine.toml", "theirs/config.toml"))


@pytest.mark.parametrize("line", ["trust-code = true", f"""partner = '{SERVER}(key_variable="HOME")'"""])
def test_no_file_trusts_itself_or_sends_a_variable(line):
    Path("mine.toml").write_text(line)
    with pytest.raises(DialogymError, match="--trust-code"):
        with_config("mine.toml", {})


@pytest.mark.parametrize(
    "arguments",
    ['header="Authorization: Bearer KEY"', 'openai="KEY"', 'pwd="KEY"', 'url="x?code=KEY"', 'a=["KE" "Y"]'],
)
def test_a_secret_of_the_environment_is_refused_in_any_argument(arguments):
    spelt = arguments.replace("KEY", KEY).replace('KE" "Y', f'{KEY[:4]}" "{KEY[4:]}')
    with pytest.raises(DialogymError, match="SOME_SERVICE_TOKEN") as raised:
        parse_terms(f"hook.py:f({spelt})")
    assert KEY not in repr(raised.value)


def test_a_secret_is_refused_in_any_setting(cli):
    assert "SOME_SERVICE_TOKEN" in cli("learn", "--system-prompt", f"Use {KEY}").error


@pytest.mark.parametrize("quoted", [KEY, KEY[:18]])
def test_an_exception_that_quotes_a_secret_is_masked(quoted):
    def reward(episodes):
        raise RuntimeError(f"\x1b[31mbad key {quoted}")

    with pytest.raises(DialogymError, match=r"Error: bad key \[SOME_SERVICE_TOKEN\]") as raised:
        Mix(reward)(Episodes(queries=["a"], responses=["b"]))
    assert quoted not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("variable", "value", "quoted"),
    [
        ("MY_API_KEY", "made+up/12==", "made%2Bup%2F12%3D%3D"),
        ("MY_SECRET", "made\\up 1234", "made\\\\up 1234"),
        ("DATABASE_URL", "postgres://me:made-up-1234@localhost/db", "made-up-1234"),
        ("CHAT_WEBHOOK_URL", "http://localhost/made/up/1234", "http://localhost/made/up/1234"),
    ],
)
def test_a_secret_is_known_as_a_library_would_quote_it(monkeypatch, variable, value, quoted):
    monkeypatch.setenv(variable, value)
    assert str(DialogymError(f"No answer to {quoted}.")) == f"No answer to [{variable}]."
    with pytest.raises(DialogymError, match=variable):
        parse_terms(f"hook.py:f(a='{quoted}')")


def test_the_page_names_a_reward_without_its_arguments():
    settings = {"reward": ['r.py:f(word=")hidden")=0.5', "length"], "turn_reward": ["r.py:g(n=1)"]}
    assert FinishedRun(Path(), {}, [], settings).reward == "r.py:f(…)=0.5 + length + r.py:g(…) each turn"
