"""One suite for every registered environment that is played in tokens."""

import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import stable_baselines3.common.env_checker
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env, data_equivalence

from dialogym.agents.reinforce import Reinforce
from dialogym.corpus.text import BLANK, END, PAD, UNK
from dialogym.envs.cascade_batch import CascadeBatch, Examples, play_generator
from dialogym.errors import DialogymError
from dialogym.rewards.mix import Mix

IDS = [name for name in gymnasium.registry if name.startswith(("dialogym/Skeleton", "dialogym/Response"))]
every_env = pytest.mark.parametrize("env_id", IDS)


def play(env, seed):
    """What random actions give, over several episodes."""
    steps = 4 if isinstance(env.action_space, gymnasium.spaces.MultiBinary) else 26
    env.action_space.seed(seed)
    trace = [env.reset(seed=seed)]
    for _ in range(steps):
        trace.append(env.step(env.action_space.sample()))
        if trace[-1][2]:
            trace.append(env.reset())
    return trace


def test_importing_the_package_registers_the_ids_without_torch():
    code = "import sys, gymnasium, dialogym; gymnasium.spec('dialogym/Response-v0'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert len(IDS) == 3


@every_env
@pytest.mark.filterwarnings("error")
def test_the_libraries_checkers(env_id, run):
    check_env(gymnasium.make(env_id, run=run).unwrapped)
    stable_baselines3.common.env_checker.check_env(gymnasium.make(env_id, run=run))


@every_env
def test_a_seed_gives_the_same_episodes(env_id, run):
    env = gymnasium.make(env_id, run=run)
    assert data_equivalence(play(env, 1), play(gymnasium.make(env_id, run=run), 1), exact=True)
    assert not data_equivalence(play(env, 1), play(env, 2))


@every_env
def test_the_reward_comes_at_the_end_with_its_texts_and_terms(env_id, run):
    steps = [
        step for step in play(gymnasium.make(env_id, run=run, reward=["critic=2", "length=0"]), 0) if len(step) == 5
    ]
    assert any(terminated for _, _, terminated, _, _ in steps)
    for observation, reward, terminated, truncated, info in steps:
        assert not truncated
        assert "reference" not in observation
        if terminated:
            assert reward == 2 * info["reward_terms"]["critic"] < 0 <= info["reward_terms"]["length"]
            assert {"query", "retrieved_response", "skeleton", "response", "reference"} < set(info)
        else:
            assert (reward, info) == (0, {})


@every_env
def test_a_pickled_environment_goes_on_where_it_was(env_id, run):
    env = gymnasium.make(env_id, run=run, reward=["critic", "bleu", "mmi"])
    env.reset(seed=3)
    copy, action = pickle.loads(pickle.dumps(env)), env.action_space.sample()
    assert data_equivalence([env.step(action), env.reset()], [copy.step(action), copy.reset()], exact=True)


@every_env
def test_the_usual_wrappers_and_rendering(env_id, run):
    env = gymnasium.make(env_id, run=run, render_mode="ansi")
    for wrapper in ("RecordEpisodeStatistics", "NormalizeReward", "FlattenObservation"):
        env = getattr(gymnasium.wrappers, wrapper)(env)
    env.reset(seed=0)
    terminated = False
    while not terminated:
        _, _, terminated, _, info = env.step(env.action_space.sample())
    assert info["episode"]["r"] == info["reward_terms"]["critic"]
    assert all(info[field] in env.render() for field in ("query", "skeleton", "response"))


@every_env
def test_misuse_says_what_is_wrong(env_id, run, tmp_path):
    env = gymnasium.make(env_id, run=run).unwrapped
    with pytest.raises(ResetNeeded, match="No episode has begun"):
        env.step(env.action_space.sample())
    env.reset(seed=0)
    for action in (-1, 10**6, 0.5, "keep", None):
        with pytest.raises(DialogymError, match="outside the action space"):
            env.step(np.full(env.action_space.shape, action))
    with pytest.raises(DialogymError, match="shape"):
        env.step([1, 0])
    while not env.step(env.action_space.sample())[2]:
        pass
    with pytest.raises(ResetNeeded, match="has ended"):
        env.step(env.action_space.sample())
    with pytest.raises(DialogymError, match="no example 1000000"):
        env.reset(options={"example": 10**6})
    for arguments, message in [
        ({"split": "dev"}, "no split called 'dev'"),
        ({"retrieval": "both"}, "retrieval must be"),
        ({"run": run / "pretrained/masker"}, "not a Dialogym run folder"),
        ({"run": tmp_path / "absent"}, "no folder"),
        ({"reward": "skeleton_f1"}, 'retrieval="response"'),
        ({"rewards": "bleu"}, "no argument rewards"),
    ]:
        with pytest.raises(DialogymError, match=message):
            gymnasium.make(env_id, **{"run": run} | arguments)


def test_an_environment_with_a_users_file_unpickles_in_another_process(run, tmp_path):
    (tmp_path / "mine.py").write_text("seven = lambda episodes: [7] * len(episodes)")
    env = gymnasium.make("dialogym/Response-v0", run=run, reward=f"{tmp_path}/mine.py:seven")
    code = "import pickle, sys; env = pickle.load(sys.stdin.buffer); env.reset(); sys.exit(int(env.step(3)[1]))"
    assert subprocess.run([sys.executable, "-c", code], input=pickle.dumps(env)).returncode == 7


def test_the_masker_decides_word_by_word(run):
    env = gymnasium.make("dialogym/SkeletonMask-v0", run=run)
    words = env.reset(options={"example": 0})[0]["retrieved_response"]
    env.step(1)
    observation = env.step(0)[0]
    assert observation["skeleton"][:3].tolist() == [words[0], BLANK, PAD]
    assert observation["position"].tolist() == [2]
    assert [env.step(1)[2] for _ in words[words != PAD][2:]][-2:] == [False, True]


def test_a_response_ends_at_the_end_token_or_the_cap(run):
    env = gymnasium.make("dialogym/Response-v0", run=run)
    env.reset(seed=0)
    ids = env.unwrapped.tokenizer.encode("yes , pizza !")
    *_, (observation, _, terminated, _, info) = (env.step(action) for action in [*ids, PAD, BLANK, END])
    assert (terminated, info["response"]) == (True, "Yes, pizza! <unk> <unk>")
    assert observation["response"][:7].tolist() == [*ids, UNK, UNK, PAD]
    env.reset()
    assert [env.step(ids[0])[2] for _ in range(12)] == [False] * 11 + [True]


def test_the_trainers_actions_earn_the_same_rewards_in_the_environments(resources, run):
    spec = ["match", "bleu=3", "repetition"]
    examples = Examples.of(resources.corpus, resources.neighbours, "train").with_words()
    batch = CascadeBatch(examples, Mix(spec, resources))
    settings = resources.settings.model_copy(update={"samples": 1, "baseline": "none"})
    _, figures = Reinforce(batch, resources.masker, resources.generator, settings).loss(np.arange(8))

    env, rewards = gymnasium.make("dialogym/Response-v0", run=run, reward=spec), []
    for example, (response, length) in enumerate(zip(batch.response.tolist(), batch.written.tolist(), strict=True)):
        env.reset(options={"example": example})
        rewards.append(sum(env.step(token)[1] for token in [*response[:length], END][:12]))
    assert rewards == pytest.approx(batch.score().total.tolist(), abs=1e-4)
    assert np.mean(rewards) == pytest.approx(float(figures["reward"]), abs=1e-4)

    keep = batch.keep.clone()
    batch.reset(np.arange(8), examples.rows[:8, 0])
    batch.mask(keep)
    play_generator(batch, resources.generator, None)
    by_word, at_once = (
        gymnasium.make(f"dialogym/{name}-v0", run=run, reward=spec, partner="greedy")
        for name in ("SkeletonMask", "SkeletonMaskOneShot")
    )
    for example, wanted in enumerate(batch.score().total.tolist()):
        by_word.reset(options={"example": example})
        at_once.reset(options={"example": example})
        mask = keep[example].to(torch.int8).numpy()
        assert sum(by_word.step(bit)[1] for bit in mask[: batch.words[example]]) == pytest.approx(wanted, abs=1e-4)
        assert at_once.step(mask)[1] == pytest.approx(wanted, abs=1e-4)


def test_writing_whole_responses_equals_responding_token_by_token(run):
    task = gymnasium.make_vec("dialogym/SkeletonMask-v0", 1, run=run).task
    batches = [CascadeBatch(task.batch.examples, task.batch.reward) for _ in range(2)]
    actions = torch.randint(16, (64, batches[0].response_length), generator=torch.Generator().manual_seed(0))
    for batch in batches:
        batch.reset(np.arange(64), np.arange(64))
        batch.decided[8:] = batch.words[8:]  # the first are still masking, and the last have ended
        batch.done[-8:] = True
    batches[0].write(actions)
    for tokens in actions.T:
        batches[1].respond(tokens)
    assert all(getattr(batches[0], name).equal(getattr(batches[1], name)) for name in ("response", "written", "done"))
    assert {0, batches[0].response_length} < set(batches[0].written[8:-8].tolist())
