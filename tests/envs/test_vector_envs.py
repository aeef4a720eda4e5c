"""The batched twins against Gymnasium's and Stable-Baselines3's loops over single environments."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv

from dialogym.corpus.text import END
from dialogym.envs.sb3 import DialogueVecEnv
from dialogym.envs.vector import DialogueVectorEnv

IDS = [name for name in gymnasium.registry if name.startswith(("dialogym/Skeleton", "dialogym/Response"))]
every_env = pytest.mark.parametrize("env_id", IDS)
SLOTS = 5


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = ([each[key] for key in ours] for each in (ours, theirs))
    if isinstance(ours, list | tuple) or getattr(ours, "dtype", None) == np.dtype(object):
        for left, right in zip(ours, theirs, strict=True):
            assert_same(left, right)
    elif ours is None or isinstance(ours, str):
        assert ours == theirs
    else:
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def random_actions(space, steps=30):
    space.seed(0)
    steps = 6 if isinstance(space, gymnasium.spaces.MultiBinary) else steps  # there, each step is a whole episode
    actions = np.array([[space.sample() for _ in range(SLOTS)] for _ in range(steps)])
    if actions.max() > 1:  # end responses at different steps
        actions[np.random.default_rng(0).random(actions.shape) < 0.2] = END
    return actions


@every_env
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_twin_equals_sync_vector_env(env_id, mode, run):
    shared = {"run": run, "reward": ["critic", "chrf"], "render_mode": "ansi"}
    twin = gymnasium.make_vec(env_id, SLOTS, autoreset_mode=mode, **shared)
    sync = gymnasium.make_vec(env_id, SLOTS, "sync", {"autoreset_mode": mode}, **shared)
    assert isinstance(twin, DialogueVectorEnv)
    assert (twin.observation_space, twin.action_space) == (sync.observation_space, sync.action_space)
    assert_same(twin.reset(seed=7), sync.reset(seed=7))
    episodes = 0
    for actions in random_actions(twin.single_action_space):
        step = twin.step(actions)
        assert_same(step, sync.step(actions))
        assert twin.render() == sync.render()
        episodes += step[2].sum()
        if mode == AutoresetMode.DISABLED and step[2].any():
            with pytest.raises(ResetNeeded, match="has ended"):
                twin.step(actions)
            assert_same(*(envs.reset(options={"reset_mask": step[2]}) for envs in (twin, sync)))
    assert episodes > 2 * SLOTS


@every_env
def test_async_vector_env_works_after_the_parent_has_used_its_threads(env_id, run):
    torch.set_num_threads(2)
    try:
        torch.ones(500, 500).matmul(torch.ones(500, 500))
        workers = gymnasium.make_vec(env_id, SLOTS, "async", run=run)
    finally:
        torch.set_num_threads(1)
    twin = gymnasium.make_vec(env_id, SLOTS, run=run)
    try:
        workers.reset_async(seed=1)
        assert_same(twin.reset(seed=1), workers.reset_wait(timeout=60))
        for actions in random_actions(twin.single_action_space, 14):
            workers.step_async(actions)
            assert_same(twin.step(actions), workers.step_wait(timeout=60))
    finally:
        workers.close(terminate=True)


@every_env
def test_the_vec_env_equals_dummy_vec_env(env_id, run):
    ours, theirs = (
        DialogueVecEnv(env_id, SLOTS, run=run),
        DummyVecEnv([partial(gymnasium.make, env_id, run=run)] * SLOTS),
    )
    for envs in (ours, theirs):
        envs.seed(3)
    assert_same(ours.reset(), theirs.reset())
    for actions in random_actions(ours.action_space):
        assert_same(ours.step(actions), theirs.step(actions))
        assert ours.reset_infos == theirs.reset_infos


def test_a_steps_finished_episodes_are_scored_in_one_call(run):
    sizes = []

    def counting(episodes):
        sizes.append(len(episodes))
        return [1.0] * len(episodes)

    envs = gymnasium.make_vec("dialogym/Response-v0", 4, run=run, reward=counting)
    with pytest.raises(ResetNeeded):
        envs.step([9] * 4)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    assert envs.reset(options={"example": [3, 1, 4, 1]})[1]["example"].tolist() == [3, 1, 4, 1]
    envs.step([9] * 4)
    _, rewards, _, _, infos = envs.step([END, 9, END, END])
    assert (sizes, rewards.tolist(), infos["episode"]["l"].tolist()) == ([3], [1, 0, 1, 1], [2, 0, 2, 2])
