"""The way to a pretrained agent, and what Stable-Baselines3's helpers do to single slots."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from dialogym import DialogymError
from dialogym.agents.pretrained import pretrained_agent
from dialogym.agents.sb3_policies import MaskerPolicy, from_pretrained
from dialogym.envs.sb3 import DialogueVecEnv

RESPONSE, MASK = "dialogym/Response-v0", "dialogym/SkeletonMask-v0"


@pytest.mark.parametrize(("env_id", "name"), [(RESPONSE, "generator"), (MASK, "masker")])
def test_it_is_a_trainable_copy_of_the_agent_that_acts(env_id, name, run, resources):
    batched = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec(env_id, 2, run=run))
    for env in (gymnasium.make(env_id, run=run), batched, DialogueVecEnv(env_id, 2, run=run)):
        agent = pretrained_agent(env)
        weights = getattr(resources, name).state_dict().items()
        torch.testing.assert_close(agent.state_dict(), {key: own for key, own in weights if "earlier" not in key})
        for weight in agent.parameters():
            assert weight.requires_grad
            weight.data.zero_()  # which the next copy must not see


def test_what_has_no_pretrained_start_says_why(run, tiny):
    with pytest.raises(DialogymError, match="PPO or A2C, and not 'DQN'"):
        from_pretrained(DQN, gymnasium.make(MASK, run=run))
    with pytest.raises(DialogymError, match="has no pretrained agent"):
        from_pretrained(PPO, gymnasium.make("CartPole-v1"))
    with pytest.raises(DialogymError, match=r'a language model.*generator="lstm"'):
        from_pretrained(PPO, gymnasium.make(RESPONSE, run=run, generator=tiny.gpt2))


def test_a_language_models_run_serves_its_masker_and_its_lstm(retrain, tiny):
    run = retrain(generator=tiny.gpt2, tuning_steps=1, steps=1, test_queries=4, check_queries=4, batch=2, beam=1)["run"]
    with pytest.raises(DialogymError, match="a language model"):
        from_pretrained(PPO, DialogueVecEnv(RESPONSE, 2, run=run))
    short = {"n_steps": 2, "batch_size": 4, "n_epochs": 1}
    from_pretrained(PPO, DialogueVecEnv(RESPONSE, 2, run=run, generator="lstm"), **short).learn(4)
    model = from_pretrained(PPO, DialogueVecEnv("dialogym/SkeletonMaskOneShot-v0", 2, run=run), **short).learn(4)
    assert isinstance(model.policy, MaskerPolicy)


def test_env_method_resets_only_the_slots_that_it_names(run):
    ours = DialogueVecEnv(RESPONSE, 3, run=run, render_mode="ansi")
    theirs = DummyVecEnv([partial(gymnasium.make, RESPONSE, run=run, render_mode="ansi")] * 3)
    ours.env_method("reset", indices=0)
    with pytest.raises(ResetNeeded):
        ours.step([9] * 3)
    results = []
    for envs in (ours, theirs):
        envs.seed(3)
        envs.reset()
        envs.step([9] * 3)
        first = envs.env_method("reset", indices=[0])
        positions = envs.step([9] * 3)[0]["position"].ravel().tolist()
        last = envs.env_method("reset", seed=5, options={"example": 7}, indices=-1)
        results.append([first, positions, last, envs.env_method("render", indices=[1, 2]), envs.step([9] * 3)[0]])
    np.testing.assert_equal(results[0][:4], results[1][:4])
    np.testing.assert_equal(dict(results[0][4]), dict(results[1][4]))
    assert results[0][1] == [1, 2, 2]
    with pytest.raises(DialogymError, match="step together"):
        ours.env_method("step", 9, indices=[0])
