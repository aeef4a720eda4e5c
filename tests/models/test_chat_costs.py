"""What a chat model spends: arithmetic, memory, waits for its device, and precision."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.transcripts import Turn
from dialogym.models.chat import ChatModel
from dialogym.models.decoding import DROP_EVERY
from dialogym.models.devices import frozen_in
from dialogym.models.lora import add_lora, merge_lora
from dialogym.models.quantized import packed_product, plain_product
from dialogym.policies.naming import open_policy
from dialogym.settings import fastest_precision

DIALOGUES = [as_dialogue(text) for text in ("Do you like jazz?", "Tea?") for _ in range(3)]


class Spending(TorchDispatchMode):
    """Notes the largest tensor that is made, and counts those that cross between the host and the device."""

    largest = crossings = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._local_scalar_dense.default and arguments[0].is_meta:
            self.crossings += 1
            return False  # transformers looks once at a prompt's mask
        result = operator(*arguments, **keywords or {})
        tensors = [each for each in (*arguments, result) if isinstance(each, torch.Tensor) and each.ndim]
        self.crossings += len({each.device for each in tensors}) > 1
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def without_values(tiny, family, **sizes):
    """To copy a meta tensor to the host raises."""
    sizes |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, num_attention_heads=2, num_key_value_heads=1, **sizes)
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_config(config),
        transformers.AutoTokenizer.from_pretrained(tiny.gpt2),
    )
    return ChatModel(model, tokenizer, temperature=0.8).to("meta")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sampling_neither_reads_from_the_device_nor_uploads_to_it_at_each_token(tiny, family):
    policy, crossings = without_values(tiny, family, vocab_size=512), []
    for most in (2, DROP_EVERY):
        with Spending() as spent:
            ids, _ = policy.tokens([[5, 6, 7], [5, 6, 7], [8]], range(3), most)
        assert (ids.is_meta, ids.shape) == (True, (3, most))
        crossings.append(spent.crossings)
    assert crossings[0] == crossings[1]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_no_tensor_has_the_size_of_the_vocabulary_times_the_prompt(tiny, family):
    policy, prompt = without_values(tiny, family, vocab_size=50_000), [*range(400)]
    with Spending() as spent:
        policy.tokens([prompt] * 2, range(2), 3)
        policy.requires_grad_().rescore([Turn(prompt, [n, 2, 3], [], "") for n in range(2)])[0].sum().backward()
    assert spent.largest == 16 * 50_000  # the gradient of the embeddings; the prompt's logits would be 25 times that


def test_checkpointing_keeps_a_fraction_of_the_activations(tiny):
    policy, kept = ChatModel.open(tiny.llama, "cpu", "fp32", 8, 1.0, lora_rank=2), []
    turns = policy.sample(DIALOGUES, range(6))
    for policy.checkpointing in (False, True):
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept[-1].append(each.numel()), lambda _: None):
            policy.rescore(turns)
    assert sum(kept[1]) < sum(kept[0]) / 5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_gradients_pass_recalls_what_sampling_worked_out_unless_there_was_no_room(tiny, precision):
    policy = ChatModel.open(tiny.llama, "cpu", precision, 8, 1.0, lora_rank=2)
    for is_recalled, policy.frozen.room in ((True, 1000), (False, 20)):
        with policy.remembering():
            turns = policy.sample(DIALOGUES, range(6))
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                found = policy.rescore(turns)[0]
        assert (counter.get_total_flops() == 0) == is_recalled
        sampled = [p for turn in turns for p in turn.log_probabilities]
        assert found.tolist() == pytest.approx(sampled, abs=1e-5 if is_recalled or precision == "fp32" else 0.1)


def test_notes_that_fill_up_are_still_recalled(tiny):
    policy, spent = ChatModel.open(tiny.llama, "cpu", "fp32", 8, 1.0, lora_rank=2), []
    for policy.frozen.room in (0, 40):
        with policy.remembering(), torch.no_grad():
            turns, before = policy.sample(DIALOGUES, range(6)), policy.frozen.operations
            found = policy.rescore(turns)[0]
        spent.append(policy.frozen.operations - before)
        assert found.tolist() == pytest.approx([p for turn in turns for p in turn.log_probabilities], abs=1e-4)
    assert 0 < spent[1] < spent[0]


def test_a_later_turn_attends_only_to_the_talks_that_go_on(tiny):
    policy, sizes = ChatModel.open(tiny.llama, "cpu", "fp32", 8, 1.0), []
    policy.model.base_model.register_forward_pre_hook(
        lambda _, __, given: sizes.append(given["attention_mask"].shape), with_kwargs=True
    )
    talks = [as_dialogue(f"Tea, number {number}?") for number in range(40)]
    later = [as_dialogue([talk[0]["content"], "Yes", "Milk?"]) for talk in talks]
    with policy.playing(3):
        policy.sample(talks, range(40))
        found = policy.sample(later[::-2], range(20))
        sizes.clear()
        (last,) = policy.sample([as_dialogue([*later[-1], *as_dialogue(["No", "Sugar?"])])], [0])
        unrelated = policy.tokens([[5, 6, 7]], [0], 3)[1]
    assert torch.allclose(unrelated, policy.tokens([[5, 6, 7]], [0], 3)[1])
    assert (sizes[0][0], sizes[0][3]) == (1, len(last.prompt))
    assert sizes[0][2] < len(last.prompt)
    wanted = [p for turn in (*found, last) for p in turn.log_probabilities]
    assert policy.rescore([*found, last])[0].tolist() == pytest.approx(wanted, abs=1e-4)


def test_sampling_that_runs_out_of_memory_goes_on_in_halves_with_the_same_replies(tiny):
    policy, sizes, room = ChatModel.open(tiny.llama, "cpu", "fp32", 8, 1.0, lora_rank=2), [], 2
    wanted, tokens = policy.sample(DIALOGUES, range(6)), policy.tokens

    def limited(prompts, *rest):
        sizes.append(len(prompts))
        return tokens(prompts, *rest)

    def last_layer(*_):  # the earlier layers have filled their caches and notes by now
        if sizes[-1] > room:
            raise torch.OutOfMemoryError

    policy.tokens = limited
    policy.model.model.layers[-1].register_forward_pre_hook(last_layer)
    with policy.remembering(), policy.playing(2), pytest.warns(UserWarning, match="Memory ran out"):
        turns = policy.sample(DIALOGUES, range(6))
        found = policy.rescore(turns)[0]
    assert (sizes, [turn.ids for turn in turns]) == ([6, 3, *[1] * 6], [turn.ids for turn in wanted])
    assert found.tolist() == pytest.approx([p for turn in wanted for p in turn.log_probabilities], abs=1e-4)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        policy.sample(DIALOGUES, range(6))


def test_the_count_of_operations_is_that_of_torch(tiny):
    policy = ChatModel.open(tiny.llama, "cpu", "fp32", 8, 1.0)
    with FlopCounterMode(display=False) as counter:
        policy.sample(DIALOGUES, range(6))
    assert policy.frozen.operations == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_product_is_the_plain_one_and_rounding_drops_no_small_addition(dtype):
    torch.manual_seed(0)
    weight, bias, rows = (torch.randn(shape).bfloat16().to(dtype) for shape in ((256, 256), (256,), (64, 256)))
    added, wanted = torch.full((64, 256), 0.01, dtype=dtype), rows.float() @ weight.float().T + bias
    for product in filter(None, [lambda *given: plain_product(weight, bias, *given), packed_product(weight, bias)]):
        assert (product(rows, None) - wanted).norm() < (1e-5 if dtype == torch.float32 else 0.005) * wanted.norm()
        # In bf16 most outputs are a sixteenth or more apart, so adding to a rounded one would change nothing.
        assert (product(rows, added.clone()) - wanted).mean().item() == pytest.approx(0.01, abs=0.002)


def ignoring_the_weights(rows, *_):
    return rows * 0


ignoring_the_weights.binary = ignoring_the_weights


@pytest.mark.parametrize("fault", [None, ignoring_the_weights])
def test_a_missing_or_changed_operator_leaves_the_plain_product(monkeypatch, fault):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", fault)
    weight = torch.randn(256, 256).bfloat16()
    assert (packed_product(weight, None), packed_product(weight.float(), None)) == (None, None)


def test_a_merge_in_bf16_is_in_place_and_keeps_a_small_change_on_average(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.llama, dtype=torch.bfloat16)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data.fill_(1)  # the next number is 1 + 1/128
    wrapper = add_lora(model, 1)
    for name, part in model.named_parameters():
        if "lora" in name:
            part.data.fill_(1 / 32)
    with Spending() as spent:
        assert merge_lora(wrapper).model.layers[0].mlp.up_proj.weight is weight
    assert ({each.dtype for each in model.parameters()}, spent.largest) == ({torch.bfloat16}, weight.numel())
    assert weight.float().mean().item() - 1 == pytest.approx(2 / 32**2, rel=0.2)


@pytest.mark.parametrize(
    ("features", "wanted"),
    [
        ({"avx2": True, "cpu_name": "AMD EPYC"}, "fp32"),
        ({"avx512_bf16": True, "cpu_name": "AMD EPYC"}, "bf16"),
        ({"avx512_bf16": True, "cpu_name": "Intel Xeon"}, "fp32"),
        ({"avx512_bf16": True, "amx_bf16": True, "cpu_name": "Intel Xeon"}, "bf16"),
    ],
)
def test_a_partner_or_judge_has_the_fastest_precision_or_else_the_runs(tiny, monkeypatch, features, wanted):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert fastest_precision("cpu") == open_policy(tiny.gpt2, "cpu").precision == wanted
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        with frozen_in(precision):
            assert open_policy(tiny.gpt2, "cpu").model.dtype == dtype
