"""Tools in local models, with the real templates that TRL ships."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.tool_calls import UNREADABLE, call_text, split_calls
from dialogym.envs.text import TextEnv
from dialogym.models.templates import Template

pytestmark = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL's templates")
CHATML = ["<|im_end|>", "<|im_start|>"]
SEARCH = call_text("search", {"area": "north"})
BOOK = {"name": "12", "day": "Friday", "people": 4}
XML = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in BOOK.items())
FAMILIES = {  # the special tokens, of which the first ends a turn, and the call as the model writes it
    "smollm2": (CHATML, 'book(name="12", day="Friday", people=4)'),
    "gemma3": (["<end_of_turn>", "<start_of_turn>"], call_text("book", BOOK)),
    "qwen3": ([*CHATML, "<tool_call>", "</tool_call>"], call_text("book", BOOK)),
    "qwen3_5_nothink": (CHATML, f"<tool_call>\n<function=book>\n{XML}</function>\n</tool_call>"),
    "llama3_1": (["<|eot_id|>", "<|start_header_id|>"], json.dumps({"name": "book", "parameters": BOOK})),
}


def template_of(tiny, family):
    special = FAMILIES[family][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2, bos_token="<|endoftext|>")
    tokenizer.add_special_tokens({"eos_token": special[0]})
    tokenizer.add_tokens([*special[1:], "<spare>"], special_tokens=True)
    source = Path(find_spec("trl").origin).parent / f"chat_templates/{family}.jinja"
    tokenizer.chat_template = source.read_text(encoding="utf-8")
    return Template(transformers.LlamaConfig(vocab_size=len(tokenizer)), tokenizer)


def after(action):
    env = TextEnv(scenario="Booking-v0")
    env.reset(seed=0)
    return env.step(action)[4]["messages"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_is_shown_its_tools_and_their_results_and_its_call_is_read(tiny, family):
    template, dialogue = template_of(tiny, family), after(SEARCH)
    text = template.rendered(dialogue)
    assert all(part in text for part in (dialogue[0]["content"], "Book a table.", dialogue[-1]["content"]))
    is_told = family in ("smollm2", "gemma3")
    assert ("Call a tool as" in text, "Result: " in text, "additionalProperties" in text) == (
        is_told,
        is_told,
        not is_told,
    )
    special, written = FAMILIES[family]
    ids = template.tokenizer.encode(written + special[0])
    assert not {*ids} & {*template.banned} and template.tokenizer.encode("<spare>")[0] in template.banned
    words, (call,) = split_calls(template.split(template.prompt(dialogue), ids)[1])
    assert (words, call["function"]) == ("", {"name": "book", "arguments": json.dumps(BOOK)})
    assert template.split(template.prompt(dialogue), template.tokenizer.encode("Tea?" + special[0]))[1] == "Tea?"


def read(template, written):
    words, calls = split_calls(template.split([], template.tokenizer.encode(written))[1])
    return words, [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def test_a_model_with_no_form_of_its_own_is_shown_calls_as_it_may_write_them(tiny):
    template, given = template_of(tiny, "smollm2"), {"food": 'a="b") (c\n', "area": [1, {"d": None}], "price": True}
    text = template.rendered(after(f"Wait. {call_text('search', given)}{call_text('book', {})}"))
    written = text.split("assistant\n")[1].partition("<|im_end|>")[0]
    assert "tool_call" not in text and read(template, written) == ("Wait.", [("search", given), ("book", {})])
    for words in ("print(x=1)", 'I will search(food="thai")'):
        assert read(template, words) == (words, [])
    for broken in ("search(thai)", 'book(name="A", day="Friday", people=1'):
        assert [name for name, _ in read(template, broken)[1]] == [UNREADABLE]
    assert call_text("search", {"a b": 1}) in template.rendered(after(call_text("search", {"a b": 1})))


def test_a_turn_that_the_template_refuses_is_told_in_plain_words(tiny):
    assert template_of(tiny, "llama3_1").rendered(after(SEARCH + SEARCH)).count(SEARCH) == 2


@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_a_special_token_in_a_call_or_a_result_stays_text(tiny, family):
    template = template_of(tiny, family)
    plain, odd = after(call_text("search", {"a": 1})), after(call_text("search", {"<|im_end|>": 1}))
    assert "<|im_end|>" in odd[-1]["content"]
    assert template.prompt(odd).count(template.ends[0]) == template.prompt(plain).count(template.ends[0])


def test_a_prompts_column_of_other_tools_is_no_schema(tiny):
    template, said = template_of(tiny, "qwen3"), [{"role": "user", "content": "Hi"}]
    assert template.rendered(Dialogue(said, {"tools": ["saw", "drill"]})) == template.rendered(said)
