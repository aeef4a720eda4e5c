"""Models that think, with the real templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

from dialogym.corpus.dialogues import as_dialogue, split_thought
from dialogym.models.chat import ChatModel

QWEN = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
DEEPSEEK = ["<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>", "<think>", "</think>"]  # noqa: RUF001
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>"]
SPECIAL = {
    "qwen3": QWEN,
    "deepseek_r1_distill": DEEPSEEK,
    "gptoss": HARMONY,
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
}
CHANNELS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
TURNS = {
    "qwen3": "<think>\n{}\n</think>\n\n{}<|im_end|>",
    "deepseek_r1_distill": "{}\n</think>\n\n{}" + DEEPSEEK[2],
    "gptoss": CHANNELS + "<|return|>",
}
ON = {"enable_thinking": True}


def made(tiny, family, **options):
    if (
        not (trl := find_spec("trl"))
        or not (path := Path(trl.origin).parent / f"chat_templates/{family}.jinja").exists()
    ):
        pytest.skip("It needs TRL's templates.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2, bos_token="<|endoftext|>")
    tokenizer.add_tokens([*SPECIAL.get(family, []), "<spare>"], special_tokens=True)
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    return ChatModel(model, tokenizer, **options)


def taught(policy, turns):
    """Until it writes each turn after its question."""
    optimizer = torch.optim.Adam(policy.model.requires_grad_().parameters(), 0.01)
    rows = [(policy.template.prompt(as_dialogue(q)), policy.template.tokenizer.encode(a)) for q, a in turns.items()]
    for _ in range(400):
        losses = [policy.model(torch.tensor([p + a]), labels=torch.tensor([[-100] * len(p) + a])).loss for p, a in rows]
        if max(losses) < 0.01:
            break
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    return policy.requires_grad_(False)


@pytest.mark.parametrize(
    ("text", "thought", "reply"),
    [
        ("<think>My floor is 40.</think>I ask 90.", "My floor is 40.", "I ask 90."),
        ("My floor is 40.\n</think>\n\nI ask 90.", "My floor is 40.", "I ask 90."),
        ("<think>My floor is", "My floor is", ""),
        ("I ask 90.<think>My floor is", "My floor is", "I ask 90."),
        ("<think>a</think>I ask<think>b</think> 90.", "a\nb", "I ask 90."),
        ("a</think>b</think>c", "a\nb", "c"),
        ("<Thinking>a</Thinking>b", "a", "b"),
        ("[THINK]a[/THINK]b", "a", "b"),
        ("<|channel>thought\na\n<channel|>b", "a", "b"),
        (CHANNELS.format("a", "b<|return|>"), "a", "b"),
        ("<|start|>assistant<|channel|>final<|message|>b<|end|>", "", "b"),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant", "a", ""),
        ("analysisWe ask high.assistantfinalI ask 90.", "We ask high.", "I ask 90."),
        ("AnalysisError: I think 1 < 2. ", "", "AnalysisError: I think 1 < 2. "),
    ],
)
def test_reasoning_is_parted_from_the_reply(text, thought, reply):
    assert split_thought(text) == (thought, reply)


def test_thinking_is_off_until_the_keywords_turn_it_on(tiny):
    for keywords, ending in ((None, "assistant\n<think>\n\n</think>\n\n"), (ON, "assistant\n")):
        template = made(tiny, "qwen3", template_keywords=keywords).template
        assert template.tokenizer.decode(template.prompt(as_dialogue("Tea?"))).endswith(ending)


@pytest.mark.parametrize("family", TURNS)
def test_a_model_that_thinks_replies_judges_and_exports(tiny, tmp_path, family):
    turns = {
        "Tea?": TURNS[family].format("tea", "Yes"),
        "Bob, tell Ann about jazz today": TURNS[family].format("snow", "No"),
    }
    policy = taught(made(tiny, family, template_keywords=ON, today="2026-01-02"), turns)
    tokenizer, asked = policy.template.tokenizer, [as_dialogue("Tea?")]
    (turn,) = policy.sample(asked, [0])
    assert (tokenizer.decode(turn.ids), turn.thought, turn.text, turn.is_cut) == (turns["Tea?"], "tea", "Yes", False)
    assert policy.option_chances([*turns], ["Yes", "No"])[:, 0].tolist() == pytest.approx([1, 0], abs=0.05)
    assert policy.option_chances(["Tea?"], ["7", "8"]).isnan().all()

    policy.max_new_tokens = turn.ids.index(tokenizer.encode("tea")[-1]) + 1
    (cut,) = policy.sample(asked, [0])
    assert (cut.text, cut.is_cut) == ("", True)
    policy.save(tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert exported.generate(torch.tensor([turn.prompt]), max_new_tokens=64)[0].tolist() == turn.prompt + turn.ids
    assert tokenizer.convert_tokens_to_ids("<spare>") in exported.generation_config.suppress_tokens


@pytest.mark.parametrize("family", TURNS)
def test_a_judges_endless_thought_is_closed_as_the_template_would(tiny, family):
    template = made(tiny, family, template_keywords=ON).template
    start, middle, _ = TURNS[family].split("{}")
    prompt = template.prompt(as_dialogue("Tea?"))
    ids = template.up_to_reply(prompt, template.tokenizer.encode(f"{start}Yes"))
    assert template.tokenizer.decode(ids[len(prompt) :]) == f"{start}Yes{middle}"


@pytest.mark.parametrize(
    ("family", "banned"), [("qwen3", QWEN[:1]), ("gemma3", ["<start_of_turn>"]), ("deepseek_r1_distill", DEEPSEEK[:2])]
)
def test_the_tokens_of_other_turns_stay_banned(tiny, family, banned):
    template = made(tiny, family).template
    assert template.tokenizer.convert_ids_to_tokens(template.banned) == [*banned, "<spare>"]


@pytest.mark.parametrize(("family", "shown"), [("gptoss", "2020-02-03"), ("llama3_2", "03 Feb 2020")])
def test_a_template_sees_the_date_that_it_is_given(tiny, family, shown):
    template = made(tiny, family, today="2020-02-03").template
    assert shown in template.tokenizer.decode(template.prompt(as_dialogue("Tea?")))


def test_an_empty_turn_is_shown_as_a_pause_where_the_template_refuses_it(tiny):
    template = made(tiny, "mistral_medium_3_5").template
    talk = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", ""), ("user", "Tea?"))]
    assert template.tokenizer.decode(template.prompt(talk)).endswith("Hi[/INST]...<|endoftext|>[INST]Tea?[/INST]")
