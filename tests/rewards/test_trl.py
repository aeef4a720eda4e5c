import functools
import pickle
from types import SimpleNamespace

import pytest

import dialogym
from dialogym import Episodes
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix
from dialogym.rewards.trl import from_trl, to_trl

USER = {"role": "user", "content": [{"type": "text", "text": "Is it raining?"}]}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "weather"}}]}
TOOL = {"role": "tool", "content": "rain"}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": "It is."}]}


@pytest.mark.parametrize(
    ("prompt", "completion", "response"),
    [
        ([USER], [ANSWER], "It is."),
        ([USER], [CALL, TOOL, ANSWER], "It is."),
        ([USER], [ANSWER, CALL, TOOL], "It is."),
        ([USER, CALL, TOOL], [ANSWER], "It is."),
        ([USER], [CALL, TOOL], ""),
    ],
)
def test_the_assistants_text_is_what_is_scored(prompt, completion, response):
    seen = []
    reward = to_trl(lambda episodes: seen.extend(episodes.queries + episodes.responses) or episodes.extras["worth"])
    assert reward(prompts=[prompt], completions=[completion], worth=[2], log_extra=print) == [2]
    assert seen == ["Is it raining?", response]


def test_it_pickles_without_its_models_and_passes_none_on(tmp_path):
    (tmp_path / "mine.py").write_text("def odd(episodes, worth):\n    return [worth, None]")
    reward = to_trl(["match", f"{tmp_path}/mine.py:odd(worth=100)"])
    batch, logged = {"prompts": ["Hi", "Hi"], "completions": ["Hello.", "No."]}, {}
    pickled = pickle.dumps(reward)
    assert len(pickled) < 2000
    first, second = pickle.loads(pickled)(**batch, log_metric=logged.__setitem__)
    assert (first, second) == (reward(**batch)[0], None)
    assert logged["reward/odd"] == 100


def test_a_trl_function_may_be_async_and_take_what_trl_gives():
    async def scheduled(completions, trainer_state, log_metric, answer, scale):
        log_metric("hits", 0.5)
        return [scale * trainer_state.global_step if a == b else None for a, b in zip(completions, answer, strict=True)]

    mix = Mix(from_trl(functools.partial(scheduled, scale=2)))
    mix.training.begin(3, 10)
    scores = mix.score(Episodes(queries=["?", "?"], responses=["4", "5"], extras={"answer": ["4", "4"]}))
    assert (scores.total.nan_to_num(-1).tolist(), mix.training.figures()) == ([6, -1], {"logged/hits": 0.5})


def test_none_is_unscored_only_where_every_function_gives_it():
    episodes = Episodes(queries=["?"] * 3, responses=["a", "b", "c"])
    first, second = from_trl(lambda completions: [None, -2, None]), from_trl(lambda completions: [None, None, 3])
    assert Mix(first)(episodes).nan_to_num(99).tolist() == [99, -2, 99]
    assert Mix([first, (second, 2)])(episodes).nan_to_num(99).tolist() == [99, -2, 6]


@pytest.mark.parametrize(
    "completion",
    [
        "<think>Floor 40.</think>I ask 90.",
        [{"role": "assistant", "content": "Floor 40.</think>I ask 90."}],
        [{"role": "assistant", "reasoning_content": "Floor 40.", "content": "I ask 90."}],
        [CALL | {"thinking": "Floor 40."}, TOOL, {"role": "assistant", "content": "I ask 90."}],
    ],
)
def test_reasoning_passes_through_both_adapters_apart_from_the_reply(completion):
    seen = []
    to_trl(from_trl(lambda completions: seen.extend(completions) or [0], conversational=True))([[USER]], [completion])
    assert seen == [[{"role": "assistant", "content": "I ask 90.", "reasoning_content": "Floor 40."}]]


def test_the_trainers_state_passes_through_both_adapters():
    def schedule(trainer_state, completion_ids):
        return [trainer_state.global_step / trainer_state.max_steps + completion_ids[0][0]]

    state = SimpleNamespace(global_step=1, max_steps=4)
    assert to_trl(from_trl(schedule))(["a"], ["b"], completion_ids=[[7]], trainer_state=state) == [7.25]


@pytest.mark.parametrize("job", ["cascade", "learn"])
def test_completion_ids_are_the_language_models_own(job, tiny, retrain, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, seen = AutoTokenizer.from_pretrained(tiny.gpt2), []

    def spy(completions, completion_ids, trainer_state):
        if trainer_state.max_steps == 2:
            texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
            seen.extend(a.split() == b.split() for a, b in zip(texts, completions, strict=True))
        return [len(ids) for ids in completion_ids]

    options = {"reward": from_trl(spy), "steps": 2, "batch": 2, "test_queries": 10}
    if job == "cascade":
        retrain(generator=tiny.gpt2, tuning_steps=2, **options)
    else:
        options |= {"out": tmp_path / "out", "progress": Progress(), "max_new_tokens": 4}
        dialogym.learn(model=tiny.gpt2, prompts=[f"Tea {n}?" for n in range(12)], **options)
    assert seen
    assert all(seen)


def test_grpo_trainer_trains_on_a_mix_and_logs_its_terms(tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def bonus(episodes):
        return episodes.extras["bonus"]

    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", **sizes)
    prompts = Dataset.from_list([{"prompt": "Do you like tea?", "bonus": 3}])
    trainer = GRPOTrainer(tiny.gpt2, to_trl([(bonus, 2), "length=0"]), config, prompts)
    trainer.train()
    logged = trainer.state.log_history[0]
    assert (logged["rewards/bonus+length/mean"], logged["reward/bonus"]) == (6, 3)
