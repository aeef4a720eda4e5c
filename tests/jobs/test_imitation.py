"""`learn --imitate`, and the sweep of `learn`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dialogym
from dialogym.agents import imitation
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.prompts import read_prompts, split_prompts
from dialogym.errors import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.models.fitting import Best, fit
from dialogym.progress import Progress
from dialogym.reports import summary

TOPICS = "pizza soccer music snow books coffee dogs chess".split()
PROMPTS = [f"Do you like {topic} {time}?" for topic in TOPICS for time in "today now often".split()]
REPLY = "Yes, I love tea!"
ROWS = [{"prompt": prompt, "response": REPLY} for prompt in PROMPTS]
TURNS = "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<stop>{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
QUICK = {"steps": 0, "batch": 2, "samples": 4, "max_new_tokens": 10, "test_episodes": 1, "device": "cpu", "edits": 0}
BRIEF = {"imitation_steps": 12, "imitation_rate": 0.03}


def tea(episodes):
    return [("tea" in text) - len(text) / 100 for text in episodes.responses]


class Notes(Progress):
    def __init__(self, stop_at=None):
        self.notes, self.stop_at = [], stop_at

    def note(self, text):
        self.notes.append(text)

    def log(self, step, figures):
        if "loss" in figures and step == self.stop_at:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(tiny.gpt2), tmp_path_factory.mktemp("chat")
    tokenizer.add_special_tokens({"eos_token": "<stop>", "additional_special_tokens": ["<start>"]})
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def learn(model, tmp_path_factory):
    def call(**options):
        given = {"model": model, "reward": tea, "progress": Progress(), "out": tmp_path_factory.mktemp("run")}
        return dialogym.learn(**given | QUICK | BRIEF | options)

    return call


@pytest.fixture(scope="module")
def imitated(learn):
    return learn(imitate=ROWS)


def lines(report, name):
    return [json.loads(line) for line in Path(report["run"], name).read_text().splitlines()]


def weights(report, part="trained"):
    stored = load_file(Path(report["run"], part, "model/model.safetensors"))
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


def test_with_no_steps_it_ends_with_the_imitating_model_beside_the_untouched(imitated, model):
    samples = lines(imitated, "samples.jsonl")
    queries = [row["query"] for row in samples]
    assert {row["before"] for row in samples} == {row["after"] for row in samples} == {REPLY}
    assert [row["untouched"] for row in samples] == dialogym.load(model, max_new_tokens=10).respond(queries)
    for stage in ("before", "after"):
        assert {*dialogym.load(imitated["run"], stage).respond(queries)} == {REPLY}
    assert (imitated["verdict"], imitated["before"]) == ("unknown", imitated["after"])
    gain = imitated["before"]["reward"] - imitated["untouched"]["reward"]
    assert imitated["imitation"]["change"] == pytest.approx(gain) and gain > 0.5
    table = summary.figures(imitated)
    assert dict(zip(table.heads, table.rows[0], strict=True))["untouched"] == f"{imitated['untouched']['reward']:.3f}"


def test_validation_is_of_the_training_side_and_no_held_out_prompt_is_learned(imitated):
    prompts, examples = (
        {
            split: {row["messages"][0]["content"] for row in rows if row["split"] == split}
            for split in ("train", "held_out")
        }
        for rows in (lines(imitated, "prompts.jsonl"), lines(imitated, "examples.jsonl"))
    )
    assert examples["held_out"] and examples["held_out"].isdisjoint(examples["train"])
    assert examples["train"] | examples["held_out"] == prompts["train"] == {*PROMPTS} - prompts["held_out"]


def test_a_conversation_that_begins_as_a_held_out_prompt_does_is_left_out():
    def kept(talks, train, held_out):
        return [
            *map(len, imitation._without_held_out(*([*map(as_dialogue, each)] for each in (talks, train, held_out))))
        ]

    assert kept([["WHY  not", "a", "b"], ["Why so?"]], ["Why so?"], ["Why not?"]) == [1]
    assert kept([["Why?"], ["How?", "a", "b"]], ["How?"], [["Why?", "So.", "And?"]]) == [3]
    greeted = [["Hi", "Hello", "Why?"], ["Hi", "Hello", "How?", "So.", "Ah"]]
    assert kept(greeted, [["Hi", "Hello", "How?"]], [["Hi", "Hello", "Why?"]]) == [5]


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_the_imitating_model_is_the_anchor_of_its_run_and_of_one_that_continues_it(learn, lora_rank, tmp_path):
    first = learn(imitate=ROWS, lora_rank=lora_rank, steps=1, rate=0.01, temperature=3.0, patience=0)
    assert [row["kl"] for row in lines(first, "metrics.jsonl") if "kl" in row] == [0]
    second = dialogym.learn(continue_from=first["run"], reward=tea, rate=1e-12, out=tmp_path, progress=Progress())
    assert torch.equal(weights(second, "pretrained/imitator"), weights(first, "pretrained/imitator"))
    assert torch.allclose(weights(second), weights(first), atol=1e-6)
    assert not torch.allclose(weights(first), weights(first, "pretrained/imitator"), atol=1e-4)
    assert second["before"] == pytest.approx(first["after"], abs=1e-4) and "untouched" not in second
    assert [row["kl"] for row in lines(second, "metrics.jsonl") if "kl" in row] != [0]


def test_a_run_that_only_imitated_is_continued_for_the_usual_steps(imitated, tmp_path):
    options = {"continue_from": imitated["run"], "reward": tea, "progress": Progress(), "out": tmp_path / "run"}
    with pytest.raises(DialogymError, match="has imitate = <list>"):
        dialogym.learn(**options, imitate="reference")
    assert lines(dialogym.learn(**options, size="smoke"), "metrics.jsonl")[-1]["step"] == 2


def test_a_stopped_imitation_resumes_without_its_source(learn, imitated, tmp_path):
    (source := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    with pytest.raises(KeyboardInterrupt):
        learn(imitate=source, out=tmp_path / "run", checkpoint_seconds=0, progress=Notes(stop_at=4))
    source.unlink()
    resumed = dialogym.learn(out=tmp_path / "run", resume=True, reward=tea, progress=(shown := Notes()))
    assert "Imitate: going on after step 3." in shown.notes
    assert torch.equal(weights(resumed), weights(imitated))
    assert resumed | {"run": ""} == imitated | {"run": ""}
    assert not (tmp_path / "run/checkpoints").exists()


def test_someone_elses_run_does_not_name_the_teacher(imitated, cli, tmp_path):
    config = Path(shutil.copytree(imitated["run"], tmp_path / "theirs"), "config.toml")
    config.write_text(config.read_text().replace('"<list>"', '"teacher.py:reply"'))
    for arguments in (("--resume", "--out", config.parent), ("--config", config), ("--continue-from", config.parent)):
        assert "teacher.py:reply. There is no record" in cli("learn", *arguments).error


def test_references_get_a_hint_and_teach_what_a_policy_or_smaller_passes_do(learn, imitated):
    prompts = [{"prompt": prompt, "reference": REPLY} for prompt in PROMPTS]
    learn(prompts=prompts, steps=1, progress=(shown := Notes()))
    assert sum("--imitate reference" in note for note in shown.notes) == 1
    by_column = learn(prompts=prompts, imitate="reference", micro_batch=3, progress=(shown := Notes()))
    assert not any("--imitate reference" in note for note in shown.notes)
    assert by_column["imitation"] == pytest.approx(imitated["imitation"], abs=0.01)
    asked = []
    by_policy = learn(prompts=PROMPTS, imitate=lambda talks: asked.extend(talks) or [REPLY] * len(talks))
    assert sorted(asked, key=repr) == sorted(split_prompts(read_prompts(PROMPTS))[0], key=repr)
    assert {row["before"] for row in lines(by_policy, "samples.jsonl")} == {REPLY}


def test_a_scripted_player_is_imitated_with_its_tools(learn, monkeypatch):
    monkeypatch.setattr("dialogym.envs.scenario._DRAWS", 20)
    options = {"imitation_steps": 1, "test_queries": 2, "check_queries": 2, "max_new_tokens": 2}
    report = learn(env="Booking-v0", imitate="expert", reward=None, progress=(shown := Notes()), **options)
    examples = lines(report, "examples.jsonl")
    assert len(examples) == 10 and all(row["extras"]["tools"] for row in examples)
    assert all(any("tool_calls" in message for message in row["messages"]) for row in examples)
    assert any("longer than --max-new-tokens 2" in note for note in shown.notes)


def test_only_the_agents_own_good_turns_are_learned(model):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"day": 2}'}}
    messages = [
        {"role": "user", "content": "Tea?"},
        {"role": "assistant", "content": "No.", "weight": 0},
        {"role": "user", "content": "Please."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "none", "tool_call_id": "1"},
        {"role": "assistant", "content": "<think>Hm.</think>None <stop> left."},
    ]
    rows = [{"messages": messages}, ["a", "b", "c", "d"], {"context": ["a", "b"], "query": "c", "response": "e"}]
    policy, found = ChatModel.open(model), []
    for example in imitation._read(rows, "Be kind."):
        turns = [policy.as_turn(as_dialogue(example[: place + 1])) for place in imitation._lessons(example)]
        assert all(
            policy.template.tokenizer.decode(turn.prompt).startswith("<start>system\nBe kind.") for turn in turns
        )
        found.append([policy.template.tokenizer.decode(turn.ids) for turn in turns])
    written = '<tool_call>{"name": "find", "arguments": {"day": 2}}</tool_call><stop>'
    assert found == [[written, "None <\u200bstop> left.<stop>"], ["b<stop>", "d<stop>"], ["e<stop>"]]


def test_a_turn_closes_the_thought_that_a_template_opens_and_ends_a_base_models_line(model, tiny):
    thinker, talk = ChatModel.open(model), as_dialogue(["Tea?", "Yes.", "x"])[:2]
    thinker.template.tokenizer.chat_template = TEMPLATE.replace("assistant\n", "assistant\n<think>")
    for policy, wanted in ((thinker, "\n</think>\n\nYes.<stop>"), (ChatModel.open(tiny.gpt2), " Yes.\n")):
        assert policy.template.tokenizer.decode(policy.as_turn(as_dialogue(talk)).ids) == wanted


def test_fit_stops_once_validation_worsens_and_ends_with_the_best_weights():
    network, best, seen = torch.nn.Linear(1, 1, bias=False), Best(every=2), []
    torch.nn.init.zeros_(network.weight)

    def held_out_loss():
        seen.append(network.weight.item())
        return (network.weight.sum() - 1).abs()

    given = {"stage": "", "steps": 100, "rate": 0.2, "clip_norm": 1, "progress": Progress(), "best": best}
    fit(network, lambda: -network.weight.sum(), None, held_out_loss=held_out_loss, **given)
    nearest = int(np.abs(np.array(seen) - 1).argmin())
    assert (network.weight.item(), best.step, len(seen)) == (seen[nearest], 2 * nearest, nearest + 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": PROMPTS}, "--steps 0 there is nothing to learn"),
        ({"prompts": PROMPTS, "imitate": "reference"}, "gives 0 that are not held out"),
        ({"prompts": PROMPTS, "imitate": "chats.jsonl"}, "There is no file chats.jsonl"),
        ({"prompts": PROMPTS, "imitate": "expert"}, "has no expert"),
        ({"prompts": PROMPTS, "imitate": [[{"role": "assistant", "tool_calls": [1]}]]}, "tool_calls in OpenAI's form"),
        ({"model": None, "env": "Negotiation-v0", "data": "x", "imitate": "expert"}, "Leave --imitate out"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(learn, tmp_path, options, message):
    with pytest.raises(DialogymError, match=message):
        learn(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_sweep_of_learn_pairs_its_runs(cli, model, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    (tmp_path / "mine.py").write_text("short = lambda episodes: [-len(text) for text in episodes.responses]")
    given = ["--model", model, "--prompts", "prompts.txt", "--reward", "mine.py:short", "--size", "smoke", "--out", "s"]
    assert "no algorithm called 'a2c'" in cli("sweep", *given, "--algorithms", "ppo", "a2c").error
    given += ["--patience", 0]  # or both rates might keep the starting model
    result = cli("sweep", *given, "--max-new-tokens", 4, "--edits", 0, "--vary", "rate=1e-12,0.03", "--seeds", 2)
    assert "Paired differences from 1e-12" in result.out
    swept = json.loads((tmp_path / "s/sweep.json").read_text())
    slow, fast = (
        np.array([json.loads(Path(run, "report.json").read_text())["after"]["reward"] for run in variant["runs"]])
        for variant in swept["variants"].values()
    )
    found = swept["differences"]["0.03"]["reward"]
    assert found["seeds"] == pytest.approx(fast - slow) and found["mean"] != 0 and found["error"] > 0
    assert swept["variants"]["0.03"]["episodes"] == [0, 16]
    assert (tmp_path / "s/curves.png").read_bytes().startswith(b"\x89PNG")
