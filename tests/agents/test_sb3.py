import json
import shutil

import gymnasium
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

from dialogym.agents.cascade import load_trained
from dialogym.agents.sb3_policies import TokenFeatures, from_pretrained
from dialogym.agents.settings import ENVIRONMENTS
from dialogym.corpus.text import END
from dialogym.envs.sb3 import DialogueVecEnv
from dialogym.jobs.sb3 import train_sb3
from dialogym.progress import Progress


@pytest.mark.parametrize("env_id", ENVIRONMENTS)
@pytest.mark.parametrize("policy_kwargs", [None, {"features_extractor_class": TokenFeatures}])
def test_plain_ppo_runs(env_id, policy_kwargs, run):
    env = gymnasium.make(env_id, run=run)
    model = PPO("MultiInputPolicy", env, n_steps=32, batch_size=32, n_epochs=1, policy_kwargs=policy_kwargs).learn(32)
    assert all(episode["r"] < 0 for episode in model.ep_info_buffer) and model.ep_info_buffer


def test_the_policies_start_as_the_pretrained_agents(run, resources):
    env = DialogueVecEnv("dialogym/Response-v0", 4, run=run)
    policy = from_pretrained(PPO, env).policy
    policy.set_training_mode(True)
    env.reset()
    seen = policy.obs_to_tensor(env.step([8, 9, 10, END])[0])[0]
    first, state = resources.generator.step(
        resources.generator.start(seen["query"], seen["skeleton"]), torch.full((4,), END), True, policy.temperature
    )
    second, _ = resources.generator.step(state, seen["response"][:, 0], False, policy.temperature)
    wanted = torch.cat([second[:3], first[3:]]).softmax(-1)
    torch.testing.assert_close(policy.get_distribution(seen).distribution.probs, wanted)
    assert policy.evaluate_actions(seen, torch.full((4,), 8))[2].abs().max() < 1e-5  # the KL

    env = DialogueVecEnv("dialogym/SkeletonMask-v0", 4, run=run)
    policy = from_pretrained(PPO, env).policy
    env.reset()
    seen = policy.obs_to_tensor(env.step([1] * 4)[0])[0]
    wanted = resources.masker(seen["query"], seen["retrieved_query"], seen["retrieved_response"])[:, 1].sigmoid()
    torch.testing.assert_close(policy.get_distribution(seen).distribution.probs[:, 1], wanted)


@pytest.mark.filterwarnings("ignore:.*rgb_array")
def test_make_vec_env_serves_the_pretrained_policies(run):
    envs = make_vec_env("dialogym/SkeletonMaskOneShot-v0", 2, env_kwargs={"run": run})
    assert len(from_pretrained(A2C, envs, n_steps=2).learn(4).ep_info_buffer) == 4


def agrees(episodes):
    return [response.startswith("Yes") for response in episodes.responses]


def blanks(episodes):
    return [skeleton.count("<blank>") / len(skeleton.split()) for skeleton in episodes.skeletons]


@pytest.mark.parametrize(
    ("env_id", "algorithm"), [*((env_id, "ppo") for env_id in ENVIRONMENTS), (ENVIRONMENTS[0], "a2c")]
)
def test_each_agent_learns_and_its_model_loads_without_the_run(env_id, algorithm, run, tmp_path):
    report = train_sb3(
        run=run, out=tmp_path / "out", env=env_id, algorithm=algorithm, progress=Progress(), device="cpu",
        reward=agrees if "Response" in env_id else blanks, rollout=4 if "OneShot" in env_id else 24,
        steps=8 if "Mask" in env_id else {"ppo": 12, "a2c": 18}[algorithm],
        minibatch=64 if "OneShot" in env_id else 192, masker_rate=0.01, generator_rate=0.01, check_every=18,
        temperature=1.5, test_queries=60, check_queries=20,
    )  # fmt: skip
    assert report["after"]["reward"] - report["before"]["reward"] > 3 * report["change_errors"]["reward"]
    masker, generator = load_trained(tmp_path / "out/trained")
    shutil.move(tmp_path / "out/model.zip", tmp_path)
    shutil.rmtree(tmp_path / "out")
    model = {"ppo": PPO, "a2c": A2C}[algorithm].load(tmp_path / "model.zip", device="cpu")
    trained = generator if "Response" in env_id else masker
    torch.testing.assert_close(model.policy.network.state_dict(), trained.state_dict())
    env = gymnasium.make(env_id, run=run)
    assert env.step(model.predict(env.reset(seed=0)[0])[0])[0] in env.observation_space


def test_the_command_makes_a_run_like_any_other(cli, run, tmp_path):
    result = cli("sb3", "--run", run, "--env", "SkeletonMask-v0", "--steps", 2, "--test-queries", 20, "--out", "ppo")
    assert result.status == 0
    assert "before" in result.out
    assert {"reward", "masker/kl", "keep_share"} < set(
        json.loads((tmp_path / "ppo/metrics.jsonl").read_text().splitlines()[-1])
    )
    assert cli("chat", "ppo", stdin="hello\n").out.strip()
    assert "The environments are" in cli("sb3", "--env", "CartPole-v1").error
