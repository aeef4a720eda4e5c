"""All three TRL adapters on models that reason, that have a processor, or that sample in their own way."""

import math
from importlib.resources import files

import pytest
import torch

from dialogym.envs.trl import TrlEnvironment
from dialogym.progress import Progress
from dialogym.rewards.trl import to_trl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SPECIAL = "<|start|> <|channel|> <|message|> <|end|> <start_of_image> <end_of_image> <image_soft_token>".split()
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PROMPTS = [[{"role": "user", "content": f"Price of {thing}?"}] for thing in ("tea", "rice")]
TURNS = [
    ("qwen3", "<think>Floor 40.</think>I ask 90.</s>", "I ask 90."),
    ("deepseek_r1_distill", "Floor 40.</think>I ask 90.</s>", "I ask 90."),
    ("deepseek_r1_distill", "Floor 40.", ""),
    (
        "gptoss",
        "<|channel|>analysis<|message|>Floor 40.<|end|><|start|>assistant<|channel|>final<|message|>I ask 90.</s>",
        "I ask 90.",
    ),
    ("gptoss", "<|channel|>analysis<|message|>Floor 40.", ""),
]


def trainer_for(path, reward, template="qwen3", env=None, kind="GRPO", **settings):
    import transformers
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<pad>", "</s>", "<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    images = dict(zip(("boi_token", "eoi_token", "image_token"), SPECIAL[-3:], strict=True))
    reader = tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", bos_token="<s>", extra_special_tokens=images
    )
    torch.manual_seed(0)
    text = {"vocab_size": len(tokenizer), "eos_token_id": 1, **SIZES}
    if template == "gemma3":
        reader = transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer)
        config = transformers.Gemma3Config(
            text_config=text | {"num_key_value_heads": 1, "head_dim": 8},
            vision_config=SIZES | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
            image_token_index=tokenizer.image_token_id,
        )
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**text))
    reader.chat_template = (files("trl") / f"chat_templates/{template}.jinja").read_text("utf-8")
    batch = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 1}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return getattr(trl, f"{kind}Trainer")(
        model,
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(str(path), logging_steps=1, beta=0.0, **batch | quiet | settings),
        train_dataset=env.dataset() if env else Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=reader,
        **({"rollout_func": env.rollout_func} if env else {}),
    )


def script(trainer, text):
    """Whatever its weights, the model writes `text`."""
    ids, generate = trainer.processing_class.encode(text, add_special_tokens=False), trainer.model.generate

    def scripted(input_ids, generation_config, **options):
        generation_config.max_new_tokens = len(ids)
        options["prefix_allowed_tokens_fn"] = lambda _, row: [ids[len(row) - input_ids.shape[1]]]
        return generate(input_ids=input_ids, generation_config=generation_config, **options)

    trainer.model.generate = scripted


def trained(trainer, **options):
    from dialogym.jobs.trl_callback import VerdictCallback

    trainer.add_callback(callback := VerdictCallback(trainer, PROMPTS, progress=Progress(), **options))
    trainer.train()
    return callback.report


def spy(seen):
    return lambda e: seen.update(zip(e.thoughts, e.responses, e.cut, strict=True)) or [*map(len, e.responses)]


@pytest.mark.parametrize(("template", "written", "reply"), TURNS)
def test_reasoning_is_kept_from_rewards_and_the_verdict(template, written, reply, tmp_path):
    seen = set()
    trainer = trainer_for(tmp_path, to_trl(spy(seen)), template)
    script(trainer, written)
    report = trained(trainer)
    assert seen == {("Floor 40.", reply, not reply)}
    assert report["after"]["reward"] == trainer.state.log_history[0]["reward"] == len(reply)
    assert (report["after"]["length"], report["after"]["cut_share"]) == ((4, 0) if reply else (0, 1))


@pytest.mark.parametrize(("template", "written", "reply"), TURNS)
def test_reasoning_is_kept_from_a_partner(template, written, reply, tmp_path):
    seen, heard = set(), set()

    def partner(dialogues):
        heard.update(each[-1]["content"] for each in dialogues)
        return ["Too much.</s>"] * len(dialogues)

    env = TrlEnvironment("dialogym/Chat-v0", prompts=PROMPTS, reward=spy(seen), turns=2, partner=partner)
    trainer = trainer_for(tmp_path, env.episode_reward, template, env)
    script(trainer, written)
    heard.clear()
    batch = env.rollout_func(env.dataset()[:]["prompt"], trainer)
    assert heard == {reply}
    assert {each for each in seen if each[0]} == {("Floor 40.", reply, not reply)}
    others = [token for token, own in zip(batch["completion_ids"][0], batch["env_mask"][0], strict=True) if not own]
    assert "Too much." in trainer.processing_class.decode(others)
    assert trainer.processing_class.eos_token_id not in others  # the partner cannot end its own turn


def test_the_callbacks_figure_is_the_one_that_trl_logs(tmp_path):
    def thinks(prompts, completions, **_):
        pairs = zip(prompts, completions, strict=True)
        return [
            -5.0 if "tea" in prompt[0]["content"] and "<think>" in said[0]["content"] else None
            for prompt, said in pairs
        ]

    def never(completions, **_):
        return [None] * len(completions)

    trainer = trainer_for(tmp_path, [thinks, never], reward_weights=[2, 1])
    script(trainer, TURNS[0][1])
    report = trained(trainer)
    assert report["after"]["reward"] == trainer.state.log_history[0]["reward"] == -10
    assert (report["after"]["unscored"], report["reward"]) == (1, "2 × thinks + never")
    assert (report["after"]["reward/thinks"], report["after"]["reward/never"]) == (-5, None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GRPO", {"min_p": 1.0}),
        ("RLOO", {"top_k": 1, "repetition_penalty": 0.01, "chat_template_kwargs": {"enable_thinking": False}}),
        ("GRPO", {"generation_kwargs": {"do_sample": False, "no_repeat_ngram_size": 1}}),
    ],
)
def test_the_callback_samples_as_the_trainer_does(kind, settings, tmp_path):
    written, asked = set(), set()

    def note(completion_ids, **_):
        written.update(map(tuple, completion_ids))
        return [0.0] * len(completion_ids)

    def hear(_, __, given):
        asked.update(
            tuple(row[row > 0].tolist()) for row in given["input_ids"] if given.get("use_cache") and len(row) > 1
        )

    trainer = trainer_for(tmp_path, note, kind=kind, learning_rate=0.0, **settings)
    trainer.model.generation_config.repetition_penalty = 50.0
    trainer.model.register_forward_pre_hook(hear, with_kwargs=True)
    trained(trainer)
    assert len(written) <= len(asked) == len(PROMPTS)  # none of these settings leaves anything to chance


def test_a_processor_serves_as_the_tokenizer(tmp_path):
    env = TrlEnvironment(
        "dialogym/Chat-v0", prompts=PROMPTS, reward="length", turns=2, partner=lambda d: ["No."] * len(d)
    )
    trainer = trainer_for(tmp_path, env.episode_reward, "gemma3", env)
    report = trained(trainer, reward="length")
    assert math.isfinite(trainer.state.log_history[0]["reward"]) and report["queries"] == 2
    prompt = env.rollout_func(env.dataset()[:1]["prompt"], trainer)["prompt_ids"][0]
    assert (
        trainer.processing_class.decode(prompt)
        == "<s><start_of_turn>user\nPrice of tea?<end_of_turn>\n<start_of_turn>model\n"
    )
    assert trainer.processing_class.tokenizer.chat_template is None
