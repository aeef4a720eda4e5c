"""The `learn` job, from a user's files to the export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dialogym
from dialogym.agents.settings import LearnSettings
from dialogym.corpus.tool_calls import call_text
from dialogym.envs.booking import Booking
from dialogym.models.templates import Template
from dialogym.progress import Progress
from dialogym.runs.folder import RunFolder

TOPICS = "pizza soccer music snow books coffee dogs chess movies hiking tea cats jazz rain poems maps".split()
PROMPTS = [f"Do you like {topic} {time}?" for topic in TOPICS for time in "today tonight now often again".split()]
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }} {{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant{% endif %}"
)
QUICK = {"steps": 3, "batch": 2, "samples": 4, "max_new_tokens": 6, "test_episodes": 1, "device": "cpu"}


def short(episodes):
    return [-len(text) / 10 for text in episodes.responses]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """Its turns end with a token that its configuration does not know as an end."""
    tokenizer, folder = transformers.AutoTokenizer.from_pretrained(tiny.gpt2), tmp_path_factory.mktemp("chat")
    tokenizer.add_special_tokens({"eos_token": "<stop>", "additional_special_tokens": ["<start>"]})
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=64, initializer_range=0.2, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight.data[tokenizer.eos_token_id] *= 2.5  # so that it sometimes stops
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # As on the hub: transformers reads these, and refuses to write them.
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "top_p": 0.9, "repetition_penalty": 9.0}')
    return folder


@pytest.fixture
def learn(model, tmp_path):
    def call(out="out", **options):
        given = {"model": model, "prompts": PROMPTS, "reward": short, "progress": Progress()} | QUICK | options
        return dialogym.learn(out=tmp_path / out, **given)

    return call


def weights(report):
    return load_file(Path(report["run"], "trained/model/model.safetensors"))


def lines(report, name="samples.jsonl"):
    return [json.loads(line) for line in Path(report["run"], name).read_text().splitlines()]


def are_equal(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("options", [{"lora_rank": 4}, {"lora_rank": 0, "precision": "bf16", "algorithm": "rloo"}])
def test_it_learns_and_its_export_answers_and_stops_as_it_did(learn, options):
    report = learn(steps=15, samples=16, rate=0.01, anchor=0.01, system_prompt="Tell Ann.", test_episodes=80, **options)
    assert report["after"]["reward"] - report["before"]["reward"] > 5 * report["change_errors"]["reward"]
    assert report["verdict"] == "unknown"  # under 30 prompts are held out
    samples, folder = lines(report), Path(report["run"], "trained/model")
    for stage in ("before", "after"):
        answers = dialogym.load(report["run"], stage=stage).respond([row["query"] for row in samples])
        differing = sum(answer != row[stage] for answer, row in zip(answers, samples, strict=True))
        assert differing <= (3 if "precision" in options else 0)  # bf16 rounds by the batch, and near ties are many
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "Tell Ann."}, {"role": "user", "content": samples[0]["query"]}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**given, max_new_tokens=20)
    written = written[0, given["input_ids"].shape[1] :]
    assert written[-1] == tokenizer.convert_tokens_to_ids("<stop>")
    assert tokenizer.decode(written, skip_special_tokens=True).strip() == samples[0]["after"]


class Tiring:
    """Its scores depend on how often it was called."""

    def __init__(self, fail_at=None):
        self.calls, self.fails = 0, lambda: self.calls == fail_at

    def __call__(self, episodes):
        self.calls += 1
        if self.fails():
            raise KeyboardInterrupt
        return [len(text) % (self.calls + 1) for text in episodes.responses]


@pytest.mark.parametrize("options", [{"algorithm": "ppo", "epochs": 2}, {"lora_rank": 0}])
def test_a_resumed_run_ends_as_an_unbroken_one(learn, options):
    options |= {"steps": 6, "checkpoint_seconds": 0}
    whole = learn("whole", reward=Tiring(), **options)
    with pytest.raises(KeyboardInterrupt):
        learn(reward=Tiring(fail_at=7), **options)
    resumed = learn(reward=Tiring(), resume=True, **options)
    assert are_equal(weights(whole), weights(resumed))
    assert resumed | {"run": ""} == whole | {"run": ""}
    assert [row["step"] for row in lines(resumed, "metrics.jsonl")] == [*range(7)]


@pytest.mark.parametrize("lora_rank", [4, 0])
def test_a_continued_run_starts_where_the_other_ended_with_its_anchor(learn, tmp_path, lora_rank):
    first = learn("first", rate=0.02, lora_rank=lora_rank)
    second = dialogym.learn(continue_from=first["run"], reward=short, out=tmp_path / "second", progress=Progress())
    assert second["before"]["reward"] == pytest.approx(first["after"]["reward"], abs=0.01)
    assert lines(first, "metrics.jsonl")[1]["kl"] == pytest.approx(0, abs=1e-4)
    assert lines(second, "metrics.jsonl")[1]["kl"] > 0.1
    for ignored in ({"system_prompt": "Be kind."}, {"test_prompts": ["Tea?"]}):
        with pytest.raises(dialogym.DialogymError, match="give --prompts too"):
            learn("third", continue_from=first["run"], prompts=None, lora_rank=lora_rank, **ignored)


def test_rewards_get_the_messages_and_columns_and_may_leave_an_episode_unscored(learn):
    seen = []

    async def picky(episodes):
        seen.extend(zip(episodes.dialogues, episodes.extras["topic"], strict=True))
        return [
            None if topic == "tea" else len(text)
            for text, topic in zip(episodes.responses, episodes.extras["topic"], strict=True)
        ]

    rows = [{"prompt": text, "topic": text.split()[3]} for text in PROMPTS]
    report = learn(prompts=rows, test_prompts=rows[48:56], reward=picky, system_prompt="Be kind.")
    assert report["before"]["unscored"] == report["after"]["unscored"] == 5
    assert all(topic in messages[1]["content"] for messages, topic in seen)
    assert {tuple(m["role"] for m in messages) for messages, _ in seen} == {("system", "user", "assistant")}


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_a_failing_partner_and_a_full_context_end_episodes_and_are_counted(learn):
    def partner(dialogues):
        if any("dogs" in each[0]["content"] for each in dialogues):
            raise RuntimeError("no dogs")
        return ["Tell Bob\ud83d " * (30 if "tea" in each[0]["content"] else 1) for each in dialogues]

    held_out = [f"Do you like {topic}?" for topic in ("dogs", "tea", "jazz", "rain")]
    report = learn(turns=2, partner=partner, test_prompts=held_out)
    assert (report["after"]["partner_failed"], report["after"]["agent_stopped"]) == (0.25, 0.25)
    assert [len(row["conversation_after"]) for row in lines(report)] == [2, 2, 4, 4]


@pytest.mark.parametrize(
    ("prompts", "more", "words"),
    [
        ("", [], "holds no prompt"),
        ("Tea?\n" + "Do you like jazz? " * 30, [], "context of 64 tokens"),
        ("Tea?", [], "Give more prompts"),
        (None, ["--model", "./missing"], "missing"),
        (None, ["--reward", "bleu"], "reference"),
        (None, ["--samples", 1], "--samples 2"),
        (None, ["--partner", "mine.py:short"], "--turns"),
        (None, ["--reward", "mine.py:short=0"], "weight 0"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, model, prompts, more, words):
    Path("prompts.txt").write_text("\n".join(PROMPTS) if prompts is None else prompts)
    Path("mine.py").write_text("def short(episodes):\n    return [-len(text) for text in episodes.responses]\n")
    reward = [] if "--reward" in more else ["--reward", "mine.py:short"]
    result = cli("learn", "--model", model, "--prompts", "prompts.txt", "--out", "run", *reward, *more)
    assert (result.status, words in result.error, Path("run").exists()) == (2, True, False), result.error


def test_a_stored_run_of_format_1_opens_and_resumes(cli):
    shutil.copytree(Path(__file__).parents[1] / "data/learn-v1", ".", dirs_exist_ok=True)
    assert cli("learn", "--out", "stopped", "--resume").status == 0
    wanted = lines({"run": "finished"})
    torch.testing.assert_close(weights({"run": "stopped"}), weights({"run": "finished"}), rtol=0, atol=1e-3)
    assert dialogym.load("finished").respond([wanted[0]["query"]]) == [wanted[0]["after"]]


def test_a_task_with_tools_trains_on_one_user_and_shows_its_calls_to_the_other(model, tmp_path, cli, monkeypatch):
    """The tiny model's first turn is read as a call."""
    roomy, call, split = tmp_path / "roomy", call_text("search", {"food": "<b>"}), Template.split
    shutil.copytree(model, roomy)
    config = json.loads((roomy / "config.json").read_text())
    (roomy / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))

    def calling(template, prompt, ids):
        seen = template.tokenizer.decode(prompt)
        assert "book(name: string" in seen
        return split(template, prompt, ids) if "Result: No match." in seen else ("", call)

    monkeypatch.setattr(Template, "split", calling)
    options = "--env Booking-v0 --turns 2 --steps 1 --batch 1 --samples 2 --max-new-tokens 3 --test-queries 2"
    result = cli("learn", "--model", roomy, *options.split(), "--test-episodes", 2, "--out", "run")
    assert result.status == 0 and f"agent: {call}" in result.err and "tool: No match." in result.err
    after = json.loads(Path("run/report.json").read_text())["after"]
    assert (after["success"], after["tool_calls"]) == (0, 1)
    rows = [*map(json.loads, Path("run/prompts.jsonl").read_text().splitlines())]
    for user, own in (("train", rows[0]), ("test", rows[-2])):
        assert own["messages"] == Booking().prompts_of(user)[0]
    assert '"name": "search"' in cli("show", "run").out
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;" in page and "No match." in page


def test_a_run_of_format_1_with_lora_on_its_experts_resumes_and_is_continued(cli):
    shutil.copytree(Path(__file__).parents[1] / "data/learn-v1-experts", ".", dirs_exist_ok=True)
    assert cli("learn", "--out", "stopped", "--resume").status == 0
    torch.testing.assert_close(weights({"run": "stopped"}), load_file("finished.safetensors"), rtol=0, atol=1e-3)
    for earlier, out in (("stopped", "second"), ("second", "third")):
        assert cli("learn", "--continue-from", earlier, "--out", out, "--steps", "1").status == 0


def turning(episodes):
    """It pays for brevity in the first six steps and in every check, and then against it."""
    is_late = episodes.training.step >= 6
    return [reward * (-1 if is_late else 1) for reward in short(episodes)]


def test_it_keeps_the_best_model_on_validation_prompts_and_stops_when_none_is_better(learn):
    seen = {True: set(), False: set()}

    def reward(episodes):
        seen[len(episodes) == 32].update(episodes.queries)  # only a step has so many
        return turning(episodes)

    options = {"samples": 16, "rate": 0.02, "check_every": 3, "patience": 2, "guard": False, "reward": reward}
    report = learn(steps=60, **options)
    checks = {row["step"]: row["check/reward"] for row in lines(report, "metrics.jsonl") if "check/reward" in row}
    kept, held_out = report["kept"], {row["query"] for row in lines(report)}
    assert 0 < max(checks, key=checks.get) == kept["steps"] - 6 <= kept["step"] < kept["steps"]
    assert (kept["validation_prompts"], report["guards"]) == (15, {})
    assert not seen[True] & held_out
    assert len(seen[False] - seen[True] - held_out) >= 15
    assert are_equal(weights(report), weights(learn("short", steps=kept["step"], **options)))


def test_a_run_that_stopped_within_its_last_check_still_chooses_by_it(learn):
    def failing(episodes):
        steps.append(episodes.training.step)
        if fails and steps[-2:] == [3, 0]:
            raise KeyboardInterrupt
        return short(episodes)

    steps, fails, options = [], False, {"reward": failing, "steps": 4, "samples": 16, "rate": 0.02}
    whole, fails = learn("whole", **options), True
    with pytest.raises(KeyboardInterrupt):
        learn(**options)
    fails = False
    assert learn(resume=True, **options)["kept"]["step"] == whole["kept"]["step"] == 4


def test_a_reward_that_never_pays_ends_early_with_advice(learn, cli):
    report = learn(reward=lambda episodes: [0] * len(episodes), steps=40, batch=4, samples=8)
    assert (report["kept"]["step"], report["kept"]["steps"]) == (0, 3)
    assert "all 384 episodes got the reward 0" in report["kept"]["ending"]


def test_the_cap_follows_the_starting_replies_and_one_that_hides_the_reward_is_named(learn):
    class Notes(Progress):
        def note(self, text):
            notes.append(text)

    notes, examples = [], [{"prompt": prompt, "response": "I like tea."} for prompt in PROMPTS]
    caps = [
        RunFolder.open(learn(name, max_new_tokens=None, steps=1, **more)["run"]).settings(LearnSettings).max_new_tokens
        for name, more in {"rambling": {}, "taught": {"imitate": examples, "imitation_steps": 1}}.items()
    ]
    assert 32 == caps[1] < caps[0] < 64  # the second is all the room that this model's context leaves
    learn(max_new_tokens=1, steps=1, progress=Notes())
    assert sum("hides from the reward" in note for note in notes) == 1


def test_a_budget_of_tokens_ends_the_run_with_a_check(learn):
    report = learn(steps=40, token_budget=100)
    rows = lines(report, "metrics.jsonl")[1:]
    sampled = np.cumsum([8 * row["length"] for row in rows])
    assert sampled[-2] < 100 <= sampled[-1]
    assert "check/reward" in rows[-1]
    assert [*report["guards"]] == [name.removeprefix("price/") for name in rows[0] if name.startswith("price/")] != []


def test_a_reward_that_leaves_the_validation_prompts_unscored_keeps_the_last_step(learn):
    def reward(episodes):
        return [None if len(episodes) == 15 else each for each in short(episodes)]

    assert learn(reward=reward, steps=4, check_every=1, check_queries=15)["kept"]["step"] == 4
