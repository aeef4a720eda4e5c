"""One suite for the environments that are played in text, in each of their forms."""

import json
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.test import api_test, render_test, seed_test

import dialogym
from dialogym.corpus.tool_calls import call_text
from dialogym.envs import chat_v0, negotiation_v0
from dialogym.errors import DialogymError

TEXTS = ["I want the hats", "ok", "ça va 🐕", "<selection>", "books=1", "bye <end>", ""]
CALLS = [call_text("search", {"area": "north"}), "One moment. <tool_call>{"]
NAMES = [
    spec.name for spec in gymnasium.registry.values() if spec.namespace == "dialogym" and "scenario" in spec.kwargs
]
SLOTS = 4
pytestmark = pytest.mark.filterwarnings("ignore:The partner failed")
every_env = pytest.mark.parametrize("name", NAMES)


class Moody:
    """Says anything, by its seed, and sometimes fails."""

    def respond(self, dialogues, seeds=None):
        if any(seed % 11 == 0 for seed in seeds):
            raise RuntimeError("not today")
        return [TEXTS[seed % len(TEXTS)] for seed in seeds]


def letters(episodes):
    return [len(text) for text in episodes.responses]


def arguments(name, **more):
    own = {"prompts": ["Hi", "Ho", "Hé"], "reward": letters} if name == "Chat" else {}
    return own | {"turn_reward": letters, "turns": 3} | more


def play(env, seed):
    trace = [env.reset(seed=seed)]
    for text in (TEXTS + CALLS) * 3:
        trace.append(env.step(text))
        if any(trace[-1][2:4]):
            trace.append(env.reset())
    return trace


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "Chat")) for name in NAMES])
def test_gymnasiums_checker_passes_with_no_arguments(name):
    check_env(gymnasium.make(f"dialogym/{name}-v0").unwrapped)


@every_env
def test_a_seed_repeats_the_episodes_in_a_pickled_copy_too(name):
    env = gymnasium.make(f"dialogym/{name}-v0", **arguments(name, partner=Moody()))
    assert play(env, 1) == play(pickle.loads(pickle.dumps(env)), 1) != play(env, 2)


@every_env
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_twin_equals_sync_vector_env(name, mode):
    shared = arguments(name, partner=Moody(), render_mode="ansi")
    twin = gymnasium.make_vec(f"dialogym/{name}-v0", SLOTS, autoreset_mode=mode, **shared)
    sync = gymnasium.make_vec(f"dialogym/{name}-v0", SLOTS, "sync", {"autoreset_mode": mode}, **shared)
    assert (twin.observation_space, twin.action_space) == (sync.observation_space, sync.action_space)
    assert data_equivalence(twin.reset(seed=7), sync.reset(seed=7), exact=True)
    endings = np.zeros(2)
    for actions in np.random.default_rng(0).choice(TEXTS + CALLS, (40, SLOTS)):
        step = twin.step(actions)
        assert data_equivalence(step, sync.step(actions), exact=True)
        assert twin.render() == sync.render()
        endings += step[2].sum(), step[3].sum()
        if mode == AutoresetMode.DISABLED and (ended := step[2] | step[3]).any():
            assert data_equivalence(*(envs.reset(options={"reset_mask": ended}) for envs in (twin, sync)), exact=True)
    assert endings.min() >= 3


@every_env
def test_misuse_says_what_is_wrong(name):
    env_id, shared = f"dialogym/{name}-v0", arguments(name, partner=Moody())
    env, envs = gymnasium.make(env_id, **shared).unwrapped, gymnasium.make_vec(env_id, 2, **shared)
    env.reset(seed=0)
    envs.reset(seed=0)
    with pytest.raises(DialogymError, match="an action is a text"):
        env.step(3)
    with pytest.raises(DialogymError, match="list of 2 texts"):
        envs.step("ab")
    with pytest.raises(DialogymError, match="no example -1"):
        env.reset(options={"example": -1})
    with pytest.raises(ValueError, match="shared_memory=False"):
        gymnasium.make_vec(env_id, 2, "async", **shared)


@every_env
@pytest.mark.filterwarnings("ignore::UserWarning")  # its advice to observe arrays
def test_pettingzoos_checkers(name):
    make = partial(dialogym.two_player_env, f"{name}-v0")
    api_test(make(**arguments(name)), num_cycles=20)
    seed_test(lambda: make(**arguments(name)), num_cycles=10)
    render_test(lambda render_mode: make(**arguments(name, render_mode=render_mode)))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "food", "people", ""]), inner),
    max_leaves=5,
)
CALL = st.fixed_dictionaries({"name": st.sampled_from(["search", "book", "score"]) | JSON, "arguments": JSON}) | JSON
PIECES = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<end>",
    "<selection>",
    "\ud83d",
    "{food}",
    "red cup",
    "?",
]
PIECE = (
    st.text(max_size=9) | st.sampled_from(PIECES) | CALL.map(lambda call: f"<tool_call>{json.dumps(call)}</tool_call>")
)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Chat"])  # which reads no text
def test_no_text_raises(name):
    env = gymnasium.make(f"dialogym/{name}-v0")

    @settings(max_examples=60 if name == "Booking" else 10)
    @given(st.lists(st.lists(PIECE, max_size=3).map("".join), min_size=1, max_size=6))
    def step(texts):
        env.reset(seed=len(texts))
        for text in texts:
            told, reward, terminated, truncated, info = env.step(text)
            assert told in env.observation_space and np.isfinite(reward) and json.dumps(info["messages"])
            if terminated or truncated:
                break

    step()


def heard_and_paid(env, texts):
    env.reset(seed=0)
    trace, texts = [], iter(texts)
    for player in env.agent_iter():
        text, reward, terminated, _, _ = env.last()
        trace.append((player, text, reward))
        env.step(None if terminated else next(texts))
    return trace


def test_two_players_share_a_chats_rewards():
    env = chat_v0.env(prompts=["Hi"], reward=(letters, 10), turn_reward=letters, turns=2)
    assert heard_and_paid(env, ["a", "b", "ccc"]) == [
        ("agent_0", "Hi", 0),
        ("partner_0", "a", 1),
        ("agent_0", "b", 1),
        ("agent_0", "", 33),
        ("partner_0", "ccc", 33),
    ]


def test_two_players_each_get_their_own_points():
    env = negotiation_v0.env(scenarios=[((1, 2, 3), (4, 0, 2), (0, 2, 2))], first="partner")
    trace = heard_and_paid(env, ["Hats and a ball?", "Yes <selection>", "books=1 balls=2", "hats=2 balls=1"])
    assert [(player[0], reward) for player, _, reward in trace] == [*zip("paapap", [0, 0, 0, 0, 8, 6], strict=True)]
    assert "book is worth 0" in trace[0][1] and "book is worth 4" in trace[1][1]
    assert trace[3][1].startswith("Yes <selection>") and "Your points: 6" in trace[5][1]
