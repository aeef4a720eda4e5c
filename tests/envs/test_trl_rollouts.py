"""The text environments in a real `GRPOTrainer`, with a tiny model that reads bytes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dialogym.corpus.tool_calls import call_text
from dialogym.envs.trl import TrlEnvironment
from dialogym.errors import DialogymError
from dialogym.models.trl import TrlModel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>|{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
NATIVE = "{{ tools | tojson }}" + TEMPLATE.replace(
    "</s>", "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>"
)


def letters(episodes):
    return [sum(map(ord, text)) % 7 for text in episodes.responses]


def secret(dialogues):
    return [dialogue[0]["content"] for dialogue in dialogues]


def trainer_for(env, path, context=1024, reward=None):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    words = ["<pad>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(words), max_position_embeddings=context, eos_token_id=1, **sizes)
    )
    model.lm_head.bias = torch.nn.Parameter(
        torch.zeros(len(words)).index_fill(0, torch.tensor(1), 2.5)
    )  # some turns end
    batch = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5, "temperature": 0.7}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    played = []
    trainer = GRPOTrainer(
        model,
        reward_funcs=[env.episode_reward, *[reward] * bool(reward)],
        args=GRPOConfig(str(path), max_steps=1, learning_rate=0.01, logging_steps=1, **batch, **quiet),
        train_dataset=env.dataset(),
        processing_class=tokenizer,
        rollout_func=lambda prompts, trainer: played.append(env.rollout_func(prompts, trainer)) or played[-1],
    )
    return trainer, played


@pytest.fixture
def chat():
    prompts = [{"prompt": "Guess.", "partner_system": word} for word in ("cat", "émú")]
    return TrlEnvironment("dialogym/Chat-v0", prompts=prompts, reward=letters, turns=3, partner=secret)


@pytest.mark.parametrize("name", ["chat", "negotiation"])
def test_a_step_trains_on_the_agents_tokens(name, chat, tmp_path):
    scenarios = [((1, 2, 3), (4, 0, 2), (0, 2, 2))] * 2
    game = TrlEnvironment("dialogym/Negotiation-v0", scenarios=scenarios, turns=2, turn_reward=letters)
    trainer, played = trainer_for(chat if name == "chat" else game, tmp_path)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    (batch,), log = played, trainer.state.log_history[0]
    assert not torch.equal(before, trainer.model.lm_head.weight)
    assert log["reward"] == pytest.approx(sum(batch["episode_reward"]) / 4)
    assert log["completions/mean_length"] == sum(map(sum, batch["env_mask"])) / 4
    assert all(0 in mask and mask[0] == mask[-1] == 1 for mask in batch["env_mask"])


def test_the_ids_are_those_that_were_sampled_and_the_rest_is_the_template(chat, tmp_path):
    trainer, _ = trainer_for(chat, tmp_path)
    batch = chat.rollout_func(chat.dataset()[:]["prompt"] * 4, trainer)
    closings = set()
    for row, (prompt, ids) in enumerate(zip(batch["prompt_ids"], batch["completion_ids"], strict=True)):
        own, ids = torch.tensor(batch["env_mask"][row]).bool(), torch.tensor(ids)
        logits = trainer.model(torch.cat([torch.tensor(prompt), ids])[None]).logits[0, len(prompt) - 1 : -1]
        again = (logits / 0.7).log_softmax(-1).gather(1, ids[:, None])[:, 0]
        assert again[own].tolist() == pytest.approx(torch.tensor(batch["logprobs"][row])[own].tolist(), abs=1e-4)
        others = trainer.processing_class.decode(ids[~own])
        assert others.replace("</s>|[user]", "|[user]") == f"|[user]{('cat', 'émú')[row % 2]}</s>|[assistant]" * 2
        whole = trainer.processing_class.decode(ids)
        assert whole.count("</s>|[user]") == 2 and "</s></s>" not in whole
        closings.add(others.startswith("</s>"))
    assert closings == {True, False}  # turns that were cut, and turns that ended by themselves


def test_a_talk_ends_where_the_context_does(chat, tmp_path):
    prompts = chat.dataset()[:]["prompt"]
    batch = chat.rollout_func(prompts, trainer_for(chat, tmp_path, context=40)[0])
    assert batch["agent_stopped"] == [1, 1] and None not in batch["episode_reward"]
    assert all(map(all, batch["env_mask"]))
    with pytest.raises(DialogymError, match="A prompt has 25 tokens"):
        chat.rollout_func(prompts, trainer_for(chat, tmp_path, context=20)[0])


def test_a_partner_whose_opening_fills_the_context_ends_only_that_episode(tmp_path):
    def wordy(dialogues):
        return ["blah " * (1 + 200 * each.extras["values"][0]) for each in dialogues]

    scenarios = [((1, 2, 3), (4, 0, 2), (0, 2, 2)), ((1, 2, 3), (0, 2, 2), (4, 0, 2))]
    game = TrlEnvironment("dialogym/Negotiation-v0", scenarios=scenarios, turns=1, first="partner", partner=wordy)
    trainer, played = trainer_for(game, tmp_path)
    trainer.train()
    assert {*zip(played[0]["agent_stopped"], played[0]["episode_reward"], strict=True)} == {(1, None), (0, 0)}
    assert trainer.model.lm_head.weight.isfinite().all()


def in_each_process(folder):
    """Of `accelerate launch`. The reward depends on the process, as one that samples or asks a server may."""
    from dialogym.jobs import trl_callback
    from dialogym.rewards.trl import to_trl

    def rank(episodes):
        return [len(text) + 100 * int(os.environ["RANK"]) for text in episodes.responses]

    def noted(path, value, write=trl_callback.write_json):
        written.append(path.name)
        write(path, value)

    prompts = [{"prompt": f"Guess {number}.", "partner_system": "cat"} for number in range(8)]
    env = TrlEnvironment("dialogym/Chat-v0", prompts=prompts, reward=letters, turns=2, partner=secret)
    (trainer, played), written, trl_callback.write_json = trainer_for(env, folder, reward=to_trl(rank)), [], noted
    callback = trl_callback.VerdictCallback(trainer, [f"Say {number}." for number in range(33)], rank)
    trainer.add_callback(callback)
    trainer.train()
    found = {"report": callback.report, "written": written, "played": played[0], "log": trainer.state.log_history[0]}
    found["weights"] = trainer.model.lm_head.weight.sum().item()
    (folder / f"{trainer.args.process_index}.json").write_text(json.dumps(found))


def test_two_processes_under_accelerate_train_together_and_write_one_verdict_on_all_the_prompts(tmp_path):
    # On a CPU, Accelerate starts its processes by torchrun only if it is told that there are several devices.
    launch = "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"
    command = [sys.executable, "-m", *launch, __file__, tmp_path]
    alone = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=os.environ | alone, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second, verdict = (json.loads((tmp_path / f"{name}.json").read_text()) for name in (0, 1, "verdict"))
    assert (first["written"], second["written"]) == (["verdict-before.json", "verdict.json"], [])
    assert first["report"] == second["report"] == verdict
    assert verdict["queries"] == 33
    assert first["weights"] == second["weights"]
    assert first["played"]["prompt_ids"] != second["played"]["prompt_ids"]
    rewards = first["played"]["episode_reward"] + second["played"]["episode_reward"]
    assert first["log"]["rewards/episode_reward/mean"] == pytest.approx(sum(rewards) / 8)
    assert 50 <= first["log"]["rewards/rank/mean"] < 100


if __name__ == "__main__":
    in_each_process(Path(sys.argv[1]))


@pytest.mark.parametrize(
    ("template", "answer"), [(TEMPLATE, "[user]Result: "), (NATIVE, "[tool]")], ids=["told", "native"]
)
def test_a_tools_result_is_in_the_sequence_and_has_no_gradient(template, answer, tmp_path, monkeypatch):
    env, call = TrlEnvironment("Booking-v0", turns=2), call_text("book", {"name": "Inn", "day": "Friday", "people": 2})
    trainer, _ = trainer_for(env, tmp_path, context=4096)
    tokenizer = trainer.processing_class
    trainer.chat_template = tokenizer.chat_template = template
    written = tokenizer.encode(f"{call}</s>")
    monkeypatch.setattr(TrlModel, "write", lambda self, model, prompts, **_: [written] * len(prompts))
    monkeypatch.setattr("dialogym.envs.trl._Chances.of", lambda self, rows: [[0.0] * len(written)] * len(rows))
    batch = env.rollout_func([[{"example": 0}]], trainer)
    ids, own = torch.tensor(batch["completion_ids"][0]), torch.tensor(batch["env_mask"][0]).bool()
    assert "Book a table." in tokenizer.decode(batch["prompt_ids"][0]) and ids[own].tolist() == written * 2
    assert tokenizer.decode(ids[~own]) == f"|{answer}{batch['messages'][0][3]['content']}</s>|[assistant]"
