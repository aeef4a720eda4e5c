"""The callback in a real GRPOTrainer, whose tiny model learns to say one word."""

import json

import pytest
import torch

from dialogym import DialogymError
from dialogym.progress import Progress

pytestmark = pytest.mark.slow
WORDS = "i you we they like have want see the a my some dog cat book song friend house day food pizza .".split()
PROMPTS = [f"{who} {verb} the {thing} ." for who in WORDS[:4] for verb in WORDS[4:8] for thing in WORDS[12:18]]


class Warnings(Progress):
    def __init__(self):
        self.seen = []

    def warn(self, warnings):
        self.seen += warnings


def pizza(completions, completion_ids, bonus, **_):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    assert ["pizza" in text for text in texts] == [WORDS.index("pizza") + 2 in ids for ids in completion_ids]
    return [extra + ("pizza" in text) for text, extra in zip(texts, bonus, strict=True)]


def trainer_for(path, is_chat=True, steps=12):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["<pad>", "</s>", *WORDS])}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", chat_template=template
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, **sizes))
    rows = [{"prompt": [{"role": "user", "content": text}] if is_chat else text, "bonus": 10} for text in PROMPTS]
    batch = {"per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 5}
    quiet = {"report_to": "none", "save_steps": 6, "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return GRPOTrainer(
        model,
        reward_funcs=pizza,
        args=GRPOConfig(str(path), max_steps=steps, learning_rate=0.03, **batch, **quiet),
        train_dataset=Dataset.from_list(rows[::2]),
        eval_dataset=Dataset.from_list(rows[1::2]),
        processing_class=tokenizer,
    )


def watch(trainer, **options):
    from dialogym.jobs.trl_callback import VerdictCallback

    trainer.add_callback(callback := VerdictCallback(trainer, **options))
    return callback


def test_it_warns_during_training_and_judges_at_the_end(tmp_path, capsys):
    trainer, live = trainer_for(tmp_path), Warnings()
    callback = watch(trainer, check_every=10, progress=live)
    trainer.train()
    report = callback.report
    assert any("'pizza" in warning for warning in live.seen)
    assert report["before"]["reward"] < 10.4 < 10.9 < report["after"]["reward"]
    assert (report["queries"], report["verdict"]) == (48, "suspect")
    assert json.loads((tmp_path / "verdict.json").read_text()) == report
    assert "Verdict: suspect" in capsys.readouterr().out

    resumed = trainer_for(tmp_path)
    callback = watch(resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-6"))
    assert callback.report["before"] == report["before"]


def test_it_leaves_the_training_as_it_was(tmp_path):
    weights = []
    for is_watched in (False, True):
        trainer = trainer_for(tmp_path, is_chat=False, steps=2)
        if is_watched:
            watch(trainer, prompts=PROMPTS[:4], reward="length", check_every=1)
        trainer.train()
        weights.append(trainer.model.lm_head.weight)
    assert torch.equal(*weights)


def test_it_needs_held_out_prompts(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.eval_dataset = None
    with pytest.raises(DialogymError, match="held-out prompts"):
        watch(trainer)
