"""What a model's folder may hold, and what is refused."""

import shutil

import pytest
import torch
import transformers as hf

from dialogym.corpus.dialogues import as_dialogue
from dialogym.errors import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.models.hub import fetch, identify

SIZES = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16,
    "num_key_value_heads": 2, "vocab_size": 420,
}  # fmt: skip


def saved(model, tokenizer_folder, folder):
    model.save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return folder


def test_a_folder_opens_at_its_digest_until_the_model_changes(tiny, tmp_path):
    folder, revision = shutil.copytree(tiny.gpt2, tmp_path / "model"), identify(tiny.gpt2)
    (folder / "README.md").write_text("Notes")
    model = fetch(folder, "causal", revision=revision)[0]
    model.lm_head.weight.data[0, 0] += 1
    model.save_pretrained(folder)
    with pytest.raises(DialogymError, match="has changed"):
        ChatModel.open(folder, revision=revision)
    other_weights = identify(folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert identify(folder) != other_weights


def test_a_hub_model_opens_at_its_commit(tiny, tmp_path, monkeypatch):
    repository, old, new = tmp_path / "models--ann--chat", "a" * 40, "b" * 40
    shutil.copytree(tiny.gpt2, repository / "snapshots" / old)
    shutil.copytree(tiny.bloom, repository / "snapshots" / new)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert identify("ann/chat") == new
    assert fetch("ann/chat", "causal", revision=old)[0].config.model_type == "gpt2"


@pytest.mark.parametrize(
    ("family", "head", "message"),
    [
        ("llama", "ForSequenceClassification", "is a classifier"),
        ("gpt2", "ForSequenceClassification", "is a classifier"),  # its output layer is tied, so none is missing
        ("llama", "", "lm_head.weight, which would be random"),
    ],
)
def test_a_checkpoint_that_cannot_write_is_refused(tiny, tmp_path, family, head, message):
    source = getattr(tiny, family)
    with pytest.raises(DialogymError, match=message):
        ChatModel.open(saved(getattr(hf, f"AutoModel{head}").from_pretrained(source), source, tmp_path))


def test_an_adapter_alone_opens_merged_into_its_base(tiny, tmp_path):
    import peft

    base, ids = shutil.copytree(tiny.llama, tmp_path / "base"), torch.tensor([[5, 6, 7]])
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    revision = identify(tmp_path / "adapter")
    policy = ChatModel.open(tmp_path / "adapter", "cpu", lora_rank=2, revision=revision)
    with policy.frozen.using(has_lora=False):
        assert torch.allclose(policy.model(ids).logits, adapted(ids).logits, atol=1e-4)
    (base / "chat_template.jinja").write_text("{{ messages }}")
    assert identify(tmp_path / "adapter") != revision


@pytest.mark.parametrize("family", ["falcon_h1", "mistral3"])
def test_a_hybrid_or_a_model_that_also_reads_images_is_trained_and_exported(tiny, tmp_path, family):
    if family == "mistral3":
        vision = {"model_type": "pixtral", **SIZES, "image_size": 16, "patch_size": 8}
        config = hf.Mistral3Config(text_config={"model_type": "mistral", **SIZES}, vision_config=vision)
        model = hf.Mistral3ForConditionalGeneration(config)
    else:
        mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
        model = hf.FalconH1ForCausalLM(hf.FalconH1Config(**SIZES, **mamba))
    policy = ChatModel.open(saved(model, tiny.gpt2, tmp_path / "in"), "cpu", "fp32", 4, 1.0, lora_rank=2)
    turns = policy.sample([as_dialogue("Tea?"), as_dialogue("Do you like jazz now, Ann?")], [0, 1])
    scores = policy.rescore(turns)[0]
    assert scores.tolist() == pytest.approx([p for turn in turns for p in turn.log_probabilities], abs=1e-4)
    scores.sum().backward()
    trained = [weight for name, weight in policy.model.get_decoder().named_parameters() if "lora_B" in name]
    assert min(weight.grad.abs().max() for weight in trained) > 0
    policy.save(tmp_path / "out")
    reopened = ChatModel.open(tmp_path / "out", "cpu", "fp32", 4, 1.0)
    assert reopened.sample([as_dialogue("Tea?")], [0])[0].ids == turns[0].ids
