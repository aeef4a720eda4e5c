"""A made-up corpus and one tiny finished run on it, which most tests share."""

import io
import json
import os
import platform
import random
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

if platform.machine() == "x86_64":  # so that --precision auto is fp32 on every CPU, as exact gradients need
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

import hypothesis
import pytest
import tomli_w
import torch
from filelock import FileLock

import dialogym
from dialogym.corpus.text import tokenize
from dialogym.progress import Progress
from dialogym.runs.resources import Resources

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # the test networks are too small to gain from more

TOPICS = "pizza soccer music snow books coffee dogs chess movies hiking tea cats jazz rain poems maps".split()
TIMES = "today tonight now often lately again still always".split()
FRIENDS = "Ann Bob Cy Dee Eli Flo Gus Hal Ivy Jo".split()
TINY = {
    "size": "smoke",
    "device": "cpu",
    "max_length": 12,
    "masker_steps": 30,
    "generator_steps": 120,
    "inverse_steps": 40,
    "critic_steps": 150,
    "critic_batch": 32,
    "critic_samples": 200,
    "steps": 4,
    "test_queries": 60,
    "check_queries": 30,
}


def toy_conversations(count=500):
    rng = random.Random(0)
    for _ in range(count):
        topic, time, friend = rng.choice(TOPICS), rng.choice(TIMES), rng.choice(FRIENDS)
        yield [
            f"Do you like {topic} {time}, {friend}?",
            rng.choice([f"Yes, I love {topic} {rng.choice(TIMES)}!", f"No, {topic} is not for {rng.choice(FRIENDS)}."]),
            rng.choice([f"So {topic} it is, {friend}.", f"Tell {rng.choice(FRIENDS)} about {topic} {time}."]),
        ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that needs a trained or a Hugging Face model is slow."""
    for item in items:
        if {"run", "comparison", "tiny"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["DIALOGYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # the record of whose runs are whose


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, make)` gives a folder that `make(path)` has made, once for all workers. Tests only read it.

    The variable `DIALOGYM_FIXTURES` can name a place in which these folders last from one run of pytest to the next.
    """
    own = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("DIALOGYM_FIXTURES") or (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own))

    def once(name, make):
        path, done = root / "made" / name, root / "made" / f"{name}.done"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                make(path)
                done.touch()
        return path

    return once


@pytest.fixture(scope="session")
def toy(made_once):
    """The settings of a run on the made-up corpus."""

    def write(folder):
        folder.mkdir()
        (folder / "chat.jsonl").write_text("\n".join(map(json.dumps, toy_conversations())))
        (folder / "stop.txt").write_text("do you i is for so it , . ? !")

    folder = made_once("corpus", write)
    return TINY | {"data": [str(folder / "chat.jsonl")], "stop_words": str(folder / "stop.txt")}


@pytest.fixture(scope="session")
def toy_config(toy, tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "toy.toml"
    path.write_text(tomli_w.dumps(toy))
    return path


@pytest.fixture(scope="session")
def run(toy, made_once):
    return made_once("toy", lambda path: dialogym.train(out=path, progress=Progress(), **toy))


@pytest.fixture(scope="session")
def resources(run):
    return Resources.open(run, device="cpu")


@pytest.fixture(scope="session")
def compared(toy):
    """The settings of the shared comparison. No test needs its critic or its masker to be good."""
    return toy | {"generator_steps": 50, "pretraining_batch": 32, "masker_steps": 10, "critic_steps": 5}


@pytest.fixture(scope="session")
def comparison(compared, made_once):
    return made_once("brief-comparison", lambda path: dialogym.compare(out=path, progress=Progress(), **compared))


@pytest.fixture
def retrain(run, tmp_path):
    """A short run on the shared run's pretrained models."""

    def train(out="out", **options):
        quick = {"steps": 3, "test_queries": 30, "check_queries": 20, "device": "cpu", "progress": Progress()}
        return dialogym.train(run=run, out=tmp_path / out, **quick | options)

    return train


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs a command in an empty folder. Gives its `status`, its output `out`, and `error`, the last line of stderr."""
    monkeypatch.chdir(tmp_path)

    def call(name, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        out, err, status = io.StringIO(), io.StringIO(), 0
        with redirect_stdout(out), redirect_stderr(err):
            try:
                import_module(f"dialogym.experiments.{name}").main([str(argument) for argument in arguments])
            except SystemExit as stop:
                status = stop.code
        lines = err.getvalue().splitlines() or [""]
        return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue(), error=lines[-1])

    return call


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Folders of tiny random Hugging Face models: a BERT, and three causal families with two kinds of tokenizer."""
    import tokenizers
    import transformers as hf

    root, texts = tmp_path_factory.mktemp("tiny"), [turn for turns in toy_conversations(200) for turn in turns]
    words = sorted({word for text in texts for word in tokenize(text)})
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *words]
    wordpiece = hf.BertTokenizer(vocab={word: index for index, word in enumerate(names)})
    byte_level = tokenizers.ByteLevelBPETokenizer()
    byte_level.train_from_iterator(texts, 420, special_tokens=["<|endoftext|>"], show_progress=False)
    byte_level = hf.PreTrainedTokenizerFast(tokenizer_object=byte_level._tokenizer, eos_token="<|endoftext|>")
    pieces = tokenizers.SentencePieceBPETokenizer()
    pieces.train_from_iterator([*texts, "A: _\nHint B"], 200, 1, ["<unk>", "<s>", "</s>"], show_progress=False)
    pieces.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    pieces = hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, **special)

    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    wide = sizes | {"intermediate_size": 32, "max_position_embeddings": 96}
    models = {
        "bert": (hf.BertForMaskedLM, hf.BertConfig(**wide), wordpiece),
        "gpt2": (
            hf.GPT2LMHeadModel,
            hf.GPT2Config(**sizes, n_positions=96, bos_token_id=0, eos_token_id=0),
            byte_level,
        ),
        "llama": (hf.LlamaForCausalLM, hf.LlamaConfig(**wide, num_key_value_heads=1), pieces),
        "bloom": (hf.BloomForCausalLM, hf.BloomConfig(**sizes), byte_level),
    }
    torch.manual_seed(0)
    for name, (kind, config, tokenizer) in models.items():
        config.vocab_size, config.initializer_range = len(tokenizer) + 3 * (name == "llama"), 0.1
        kind(config).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return SimpleNamespace(**{name: str(root / name) for name in models})


@pytest.fixture(scope="session")
def negotiations(tmp_path_factory):
    """A folder of made-up talks: one side asks for all of one kind, and the other agrees."""
    folder, lines = tmp_path_factory.mktemp("negotiations"), []
    for counts in ((1, 2, 3), (3, 1, 2), (2, 3, 1), (2, 2, 2), (1, 1, 4), (4, 1, 1), (1, 4, 1)):
        for place, item in enumerate(("books", "hats", "balls")):
            for answer in ("deal", "ok", "fine", "yes"):
                taken = [count * (kind == place) for kind, count in enumerate(counts)]
                rest = [count - own for count, own in zip(counts, taken, strict=True)]
                side = " ".join(f"{count} {len(answer)}" for count in counts)
                for first, second, share in (("YOU", "THEM", taken), ("THEM", "YOU", rest)):
                    talk = f"{first}: i want the {item} <eos> {second}: {answer} <eos> {first}: <selection>"
                    choice = " ".join(f"item{kind}={count}" for kind, count in enumerate(share))
                    lines.append(f"{side} {talk} {choice} <eos> reward=4 agree {side}\n")
    (folder / "data.txt").write_text("".join(lines))
    return folder
