import gymnasium
import pytest
from gymnasium.error import ResetNeeded
from pettingzoo.test import api_test, render_test, seed_test

from dialogym.corpus.text import END
from dialogym.envs import cascade_v0
from dialogym.errors import DialogymError


@pytest.mark.filterwarnings("ignore::UserWarning")  # its advice to use Box observations and equal spaces
def test_pettingzoos_checkers(run):
    api_test(cascade_v0.env(run=run), num_cycles=100)
    seed_test(lambda: cascade_v0.env(run=run), num_cycles=30)
    render_test(lambda render_mode: cascade_v0.env(run=run, render_mode=render_mode))


def test_both_agents_get_the_reward_that_the_single_environment_gives(run):
    env, single = cascade_v0.env(run=run), gymnasium.make("dialogym/Response-v0", run=run)
    tokens = [*env.tokenizer.encode("I love tea"), END]
    single.reset(seed=5, options={"example": 2})
    wanted = sum(single.step(token)[1] for token in tokens)

    env.reset(seed=5, options={"example": 2})
    with pytest.raises(DialogymError, match="outside the action space"):
        env.step(7)
    turns, rewards = [], {}
    for agent in env.agent_iter():
        _, rewards[agent], terminated, _, info = env.last()
        turns += [] if terminated else [agent]
        env.step(None if terminated else 1 if agent == "masker_0" else tokens.pop(0))
    assert turns == ["masker_0"] * len(info["skeleton"].split()) + ["responder_0"] * 4
    assert rewards == {"masker_0": wanted, "responder_0": wanted}
    assert "<blank>" not in info["skeleton"]
    with pytest.raises(ResetNeeded):
        env.unwrapped.step(1)
