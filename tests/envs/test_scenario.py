"""A user's own scenario, in each form that follows from it."""

import json
import random
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import api_test

import dialogym
from dialogym.envs.text import TextEnv
from dialogym.errors import DialogymError
from dialogym.progress import Progress

TRIP = f"{Path(__file__).parents[2] / 'examples' / 'trip.py'}:Trip"


class Count(dialogym.Scenario):
    """Its list would grow across episodes, if they shared anything."""

    turns = 3

    def __init__(self, most=9):
        self.most, self.heard = most, []

    def start(self, rng):
        self.secret = int(rng.integers(self.most)) + 1
        self.partner_system = f"Think of {self.secret}."
        return "Guess."

    def user(self, text):
        self.heard.append(text)
        return "Yes. <end>" if text == str(self.secret) else "No."

    def score(self):
        return (str(self.secret) in self.heard) / len(self.heard) if self.heard else None

    def outcome(self):
        return {"secret": self.secret}


def played(env, texts, **reset):
    env.reset(**reset)
    return [env.step(text) for text in texts]


def test_the_user_hears_every_turn_and_the_end_state_is_scored():
    env = TextEnv(scenario=Count, most=1)
    for _ in range(2):
        assert [step[:3] for step in played(env, "231")] == [("No.", 0, False)] * 2 + [("Yes.", 1 / 3, True)]
    _, reward, terminated, _, info = played(env, "1")[0]
    assert (reward, terminated, info["ending"], info["secret"]) == (1, True, "partner", 1)


def test_an_example_has_one_hidden_state_which_only_the_reward_and_the_partner_see():
    seen = []
    env = TextEnv(scenario=Count, reward=lambda episodes: episodes.extras["secret"])
    secrets = [played(env, "abc", seed=seed, options={"example": seed % 6})[-1][1] for seed in range(12)]
    assert secrets[:6] == secrets[6:] and len(set(secrets)) > 2
    assert env.reset(seed=0)[1]["messages"].extras == {}
    env = TextEnv(scenario=Count, most=1, partner=lambda heard: seen.extend(heard) or ["Hm."])
    assert played(env, "1")[0][0] == "Hm."
    assert [message["content"] for message in seen[0]] == ["Think of 1.", "Guess.", "1"]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PettingZoo's advice to observe arrays
def test_a_registered_scenario_passes_the_libraries_checkers(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Trip-v0", None)  # so that it is removed afterwards
    del gymnasium.registry["Trip-v0"]
    dialogym.register("Trip-v0", TRIP)
    check_env(gymnasium.make("Trip-v0").unwrapped)
    api_test(dialogym.two_player_env("Trip-v0"), num_cycles=10)
    envs = gymnasium.make_vec("Trip-v0", 2)
    envs.reset(seed=0)
    told = envs.step(["Where to?", "Fine."])[0]
    assert envs.step(told)[1].tolist() == [1, 0]


def test_a_scenario_with_no_start_reads_its_prompts_columns():
    class Echo(dialogym.Scenario):
        def score(self):
            return self.replies == [self.columns["word"]]

    env = TextEnv(scenario=Echo, prompts=[{"prompt": ["Hi", "Hello", "Say it."], "word": "tea"}])
    assert [played(env, [text])[0][1] for text in ("tea", "jazz")] == [1, 0]
    with pytest.raises(DialogymError, match="Echo has no start method, so it needs prompts"):
        TextEnv(scenario=Echo)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"start": lambda self, rng: str(random.random())}, "two openings for one seed"),
        ({"start": lambda self, rng: None}, "Faulty.start: expected a text"),
        ({"start": lambda self, rng: vars(self).setdefault("results", "Hi")}, "Faulty sets self.results"),
        ({"start": lambda self, rng: vars(self).setdefault("speaker", "Bob")}, "Faulty sets self.speaker"),
        ({"user": lambda self, text: None}, "Faulty.user returned None"),
        ({"user": lambda self, text: 1 / 0}, r"Faulty.user raised ZeroDivisionError.*test_scenario.py, line"),
        ({"score": lambda self: "high"}, "Faulty.score returned 'high'"),
        ({"score": lambda self: float("nan")}, "Faulty.score returned nan"),
    ],
)
def test_a_fault_in_a_scenario_is_named(method, message):
    with pytest.raises(DialogymError, match=message):
        played(TextEnv(scenario=type("Faulty", (Count,), method)), "abc")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scenario": "Response-v0"}, "no environment that is played in text. Choose from dialogym/Chat-v0"),
        ({"scenario": dict}, "subclass of dialogym.Scenario"),
        ({"scenario": Count, "least": 1}, "no argument least. It takes .* most"),
        ({"scenario": Count, "prompts": ["Hi"]}, "draws its own prompts"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(DialogymError, match=message):
        TextEnv(**arguments)


def test_learn_trains_on_a_scenario_in_a_file_and_a_strangers_run_does_not_load_it(tiny, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import dialogym\n\n"
        "class Brief(dialogym.Scenario):\n"
        "    turns = 2\n"
        "    def __init__(self, letter): self.letter = letter\n"
        "    def start(self, rng): return 'Hi'\n"
        "    def user(self, text): return 'So?'\n"
        "    def score(self): return ''.join(self.replies).count(self.letter)\n"
    )
    options = {"steps": 8, "max_new_tokens": 3, "rate": 0.01, "temperature": 0.2, "size": "smoke", "samples": 8}
    env, out = f"{tmp_path / 'mine.py'}:Brief(letter='o')", tmp_path / "run"
    report = dialogym.learn(tiny.gpt2, env=env, out=out, device="cpu", progress=Progress(), **options)
    before, after = report["before"], report["after"]
    assert (report["reward"], report["queries"], after["turns"]) == ("score", 32, 2)
    assert after["score"] == after["reward"] > before["reward"] + 0.5
    assert len(json.loads((out / "samples.jsonl").read_text().splitlines()[0])["conversation_after"]) == 4

    (out / "report.json").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(DialogymError, match="--trust-code"):
        dialogym.learn(out=out, resume=True, progress=Progress())
    (tmp_path / "mine.py").unlink()
    assert len(dialogym.load(out, device="cpu").respond(["Hi"])) == 1
