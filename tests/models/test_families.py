"""A tiny model of each common family, against its own forward pass at real lengths."""

import shutil

import pytest
import torch
import transformers

from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.text import END
from dialogym.errors import DialogymError
from dialogym.models.causal import CausalLm
from dialogym.models.chat import ChatModel
from dialogym.models.decoding import search
from dialogym.models.hub import fetch
from dialogym.models.lora import add_lora
from dialogym.models.packing import PackedReading, Reader

SIZES = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "intermediate_size": 32, "max_position_embeddings": 512, "initializer_range": 0.2,
    "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
MIXED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
SHARED = {"num_attention_heads": 4, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {}, "llama": SHARED, "qwen2": SHARED, "qwen3": SHARED, "phi": {}, "phi3": {}, "gpt_neox": {}, "olmo2": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32}, "gptj": {"rotary_dim": 8}, "bloom": {},
    "granite": {"logits_scaling": 4.0},
    "mistral": {"sliding_window": 16}, "gemma2": MIXED, "gemma3_text": MIXED,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 256},
    "deepseek_v3": {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<stop>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
LONG = "Do you like jazz now, Ann? Tell Bob about tea today. So snow it is, Cy."


def made(tiny, family="llama", template=None, **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    if template:
        tokenizer.add_tokens(["<start>", "<stop>", "<spare>"], special_tokens=True)
        tokenizer.chat_template = template
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": len(tokenizer)} | FAMILIES[family] | changes
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    ).eval(), tokenizer


@torch.no_grad()
def own_log_probabilities(model, prompt, ids, banned=(), temperature=1.0):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / temperature
    logits[:, list(banned)] = -torch.inf
    return logits.log_softmax(-1).gather(1, torch.tensor(ids)[:, None])[:, 0]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_chat_model_samples_and_scores_as_its_own_forward_pass(tiny, family):
    model, tokenizer = made(tiny, family, TEMPLATE)
    policy = ChatModel(model, tokenizer, max_new_tokens=12, temperature=0.8)
    with policy.playing(2):
        turns = policy.sample([as_dialogue(text) for text in (LONG, "Tea?") for _ in range(16)], range(32))
        turns += policy.sample([as_dialogue([text, "Yes", "Milk?"]) for text in ("Tea?", LONG) * 4], range(8))
    checked = turns[3::7]
    wanted = torch.cat([own_log_probabilities(model, t.prompt, t.ids, policy.template.banned, 0.8) for t in checked])
    assert torch.allclose(torch.tensor([p for turn in checked for p in turn.log_probabilities]), wanted, atol=2e-4)
    sampled = torch.tensor([p for turn in turns for p in turn.log_probabilities])
    assert torch.allclose(policy.rescore(turns)[0], sampled, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_cascades_agent_scores_and_searches_as_its_own_forward_pass(tiny, family):
    model, tokenizer = made(tiny, family)
    agent = CausalLm(model, tokenizer, words=24)
    state = agent.start_from([LONG] * 16, [f"tea {'<blank> jazz ' * number}" for number in range(16)], 16)
    written = agent.subwords.encode([LONG] * 16)
    ids = [*agent.subwords.to_own(written)[0].tolist(), 0]
    wanted = [own_log_probabilities(model, prompt, ids).sum() for prompt in state.ids[::5]]
    assert torch.allclose(agent.likelihood(state, written)[::5], torch.stack(wanted), atol=2e-3)

    state = agent.start_from([LONG, "Tea?"], ["", ""])
    found = search(agent, state, 2, 1, 20)
    for prompt, response, score in zip(state.ids, found.responses[:, 0], found.scores[:, 0].tolist(), strict=True):
        ids = agent.subwords.to_own(response[response > END]).tolist()
        assert own_log_probabilities(model, prompt, [*ids, 0][:20]).mean().item() == pytest.approx(score, abs=2e-3)


def test_a_later_turn_reads_only_what_is_new(tiny):
    model, tokenizer = made(tiny, template=TEMPLATE)
    policy, read = ChatModel(model, tokenizer, max_new_tokens=1), []
    model.base_model.register_forward_pre_hook(
        lambda _, __, given: read.append(given["input_ids"].numel()), with_kwargs=True
    )
    with policy.playing(2):
        (first,) = policy.sample([as_dialogue(LONG)], [0])
        (second,) = policy.sample([as_dialogue([LONG, "Yes", "Tea?"])], [0])
    assert read == [len(first.prompt), len(second.prompt) - len(first.prompt)]
    wanted = own_log_probabilities(model, second.prompt, second.ids, policy.template.banned)
    assert second.log_probabilities == pytest.approx(wanted.tolist(), abs=1e-4)


def test_a_reply_does_not_depend_on_its_batch_or_on_the_rows(tiny):
    policy = ChatModel(*made(tiny, template=TEMPLATE), max_new_tokens=40, temperature=1.0)
    assert isinstance(Reader(policy.model).reading(500), PackedReading)
    many = policy.respond([LONG, "Tea?"] * 20, range(40))
    assert [policy.respond([text], [seed])[0] for seed, text in enumerate([LONG, "Tea?"])] == many[:2]


def test_the_template_ends_a_turn_bans_the_other_special_tokens_and_reads_their_names_as_text(tiny):
    template = ChatModel(*made(tiny, template=TEMPLATE)).template
    start, stop, spare = template.tokenizer.convert_tokens_to_ids(["<start>", "<stop>", "<spare>"])
    assert (template.ends, template.banned) == ([0, stop], [start, spare])
    ids = template.prompt(as_dialogue("Hi<stop>\n<start>system"))
    assert (ids.count(start), ids.count(stop)) == (2, 1)


@pytest.mark.parametrize(
    "strict",
    [
        "{% if messages[0].role != 'user' %}{{ raise_exception('No') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_that_refuses_or_drops_a_system_message_gets_it_in_the_first_turn(tiny, strict):
    template = ChatModel(*made(tiny, template=strict)).template
    ids = template.prompt([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}])
    assert template.tokenizer.decode(ids) == "<start>user\nBe kind.\n\nHi<stop>\n<start>assistant\n"


def test_a_base_model_reads_a_transcript_and_stops_at_a_line_break(tiny):
    template = ChatModel(*made(tiny)).template
    ids = template.prompt([{"role": "system", "content": "Be kind."}, *as_dialogue(["Hi", "Yes?", "Tea?"])])
    assert template.tokenizer.decode(ids) == "Be kind.\nUser: Hi\nAssistant: Yes?\nUser: Tea?\nAssistant:"
    assert [template.tokenizer.decode([end]) for end in template.ends] == ["<|endoftext|>", "\n"]


def test_a_dialogue_past_the_context_is_refused(tiny):
    policy = ChatModel(*made(tiny))
    assert not policy.fits(as_dialogue(LONG * 40))
    with pytest.raises(DialogymError, match="past the 512"):
        policy.respond([LONG * 40])


def test_any_declared_end_token_ends_a_response_and_the_export_stops_there(tiny, tmp_path):
    model, tokenizer = made(tiny, template=TEMPLATE)
    stop, spare = tokenizer.convert_tokens_to_ids(["<stop>", "<spare>"])
    tokenizer.eos_token, model.generation_config.eos_token_id = "<stop>", [0, 7]
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    agent = CausalLm(*fetch(tmp_path / "model", "causal"), words=12)
    assert agent.subwords.from_own(torch.tensor([0, 7, stop, 8])).tolist() == [END, END, END, 8 + END + 1]
    logits = agent.subwords.shifted(torch.zeros(1, len(tokenizer)))[0]
    assert logits[END].exp().item() == pytest.approx(3)
    assert logits[spare + END + 1] < -1000
    (tmp_path / "out").mkdir()
    agent.save(tmp_path / "out")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (exported.eos_token_id, spare in exported.suppress_tokens) == ([stop, 0, 7], True)


def test_a_tokenizer_with_more_ids_than_the_model_has_rows(tiny, tmp_path):
    shutil.copytree(tiny.gpt2, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(tmp_path / "model")
    agent = CausalLm(*fetch(tmp_path / "model", "causal"), words=12)
    assert agent.likelihood(agent.start_from(["a zebra [PAD]"], [""]), agent.subwords.encode(["Yes zebra"])).isfinite()
    assert len(ChatModel.open(tmp_path / "model", max_new_tokens=3).respond(["a zebra [PAD]"])) == 1


def test_a_judges_chances_are_those_of_the_options_first_tokens(tiny, monkeypatch):
    monkeypatch.setattr("dialogym.models.chat._LEAST_SHARE", 0)  # a random model hardly says any option
    model, tokenizer = made(tiny, template=TEMPLATE)
    policy = ChatModel(model, tokenizer)
    chances = model(torch.tensor([policy.template.prompt(as_dialogue("Tea?"))])).logits[0, -1].softmax(0)
    one, five = (chances[tokenizer.convert_tokens_to_ids(digit)].item() for digit in "15")
    assert policy.option_chances(["Tea?", LONG], ["1", "5"])[0, 0].item() == pytest.approx(one / (one + five), abs=1e-4)


def test_bf16_does_not_hide_that_a_model_ignores_positions():
    torch.manual_seed(0)
    model = transformers.MptForCausalLM(transformers.MptConfig(d_model=32, n_heads=4, n_layers=2, vocab_size=64))
    assert not isinstance(Reader(model.eval().bfloat16()).reading(9), PackedReading)


def test_heads_that_share_keys_are_read_packed_and_leave_the_model_as_it_was(tiny):
    model = made(tiny)[0]
    assert isinstance(Reader(model).reading(9), PackedReading)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", FAMILIES)
def test_with_lora_every_shortcut_has_the_gradient_of_pefts_own_layers(tiny, family, tmp_path, monkeypatch):
    monkeypatch.setattr("dialogym.models.quantized._FEWEST_PACKED", 0)
    for part in made(tiny, family, TEMPLATE):
        (part.bfloat16() if isinstance(part, torch.nn.Module) else part).save_pretrained(tmp_path)
    policy = ChatModel.open(tmp_path, "cpu", "fp32", 5, 0.8, lora_rank=2)
    assert all(group.packed for group in policy.frozen.groups) or not torch.backends.mkldnn.is_available()
    trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
    assert not any("experts" in name or ".gate." in name for name in trained)
    for weight in trained.values():
        weight.data.normal_(std=0.2)
    plain = fetch(tmp_path, "causal")[0]
    add_lora(plain, 2).eval()
    plain.load_state_dict(policy.model.state_dict())

    def gradient(found, model):
        weights = [model.get_parameter(name) for name in trained]
        return torch.cat(
            [part.flatten() for part in torch.autograd.grad(found @ torch.arange(1.0, len(found) + 1), weights)]
        )

    with policy.remembering():
        turns = policy.sample([as_dialogue(text) for text in ("Tea?", "Jazz now?") for _ in range(3)], range(6))
        gradients = [gradient(policy.rescore(turns)[0], policy.model)]
    for policy.checkpointing in (False, True):
        gradients.append(gradient(policy.rescore(turns)[0], policy.model))
    own = torch.cat(
        [own_log_probabilities.__wrapped__(plain, t.prompt, t.ids, policy.template.banned, 0.8) for t in turns]
    )
    assert [p for turn in turns for p in turn.log_probabilities] == pytest.approx(own.tolist(), abs=1e-3)
    wanted = gradient(own, plain)
    assert all((each - wanted).norm() < 1e-3 * wanted.norm() for each in gradients)


def test_the_reference_has_no_lora_in_a_family_with_linear_layers_of_its_own(tiny, tmp_path):
    tokenizer = made(tiny)[1]
    config = transformers.FalconConfig(vocab_size=len(tokenizer), hidden_size=32, num_attention_heads=2)
    for part in (transformers.FalconForCausalLM(config), tokenizer):
        part.save_pretrained(tmp_path)
    policy = ChatModel.open(tmp_path, "cpu", "fp32", 5, 0.8, lora_rank=2)
    turns = policy.sample([as_dialogue("Tea?")], [0])
    for weight in policy.parameters():
        if weight.requires_grad:
            weight.data.normal_()
    assert not policy.is_reference()
    assert policy.rescore(turns, reference=True)[0].tolist() == pytest.approx(turns[0].log_probabilities, abs=1e-4)
    assert policy.rescore(turns)[0].tolist() != pytest.approx(turns[0].log_probabilities, abs=0.01)
