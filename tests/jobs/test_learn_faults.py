"""A run whose reward, partner or model changes or fails under it gives true figures, or stops and says why."""

import json
import shutil
import sys
from datetime import date
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dialogym
from dialogym.progress import Progress

PROMPTS = [
    f"Do you like {topic} {time}?" for topic in "tea jazz rain maps".split() for time in "now often today".split()
]
QUICK = {"steps": 4, "batch": 2, "samples": 4, "max_new_tokens": 4, "test_episodes": 1, "device": "cpu", "rate": 0.01}
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ strftime_now('%d') }}{{ '<think>' if enable_thinking }}{{ mood }}{% endif %}"
)


class Notes(Progress):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def short(episodes):
    return [-len(text) / 10 for text in episodes.responses]


def stopping(stop, at=3, reward=short):
    """A reward that calls `stop` from step `at` of the training on."""

    def short(episodes):
        return stop(episodes) if episodes.training.step >= at - 1 else reward(episodes)

    return short


def named(reward):
    """So that a run takes it for the one that it began with."""
    reward.__name__ = "short"
    return reward


def fail(episodes):
    raise RuntimeError("no answer")


@pytest.fixture
def model(tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.gpt2)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(shutil.copytree(tiny.gpt2, tmp_path / "model"))
    return tmp_path / "model"


@pytest.fixture
def learn(model, tmp_path):
    def call(out="out", **options):
        given = {"model": model, "prompts": PROMPTS, "reward": short, "progress": Progress()} | QUICK | options
        return dialogym.learn(out=tmp_path / out, **given)

    return call


@pytest.fixture(params=["learn", "retrain"])
def train(request):
    """Each of the two commands that checkpoint their reinforcement learning."""
    call = request.getfixturevalue(request.param)
    brief = {"steps": 4, "check_every": 1, "batch": 2, "test_queries": 4, "check_queries": 4, "patience": 4}
    return lambda out="out", **options: call(out, **brief | options)


def weights(report):
    files = sorted(Path(report["run"], "trained").glob("*/*.safetensors"))
    assert files
    return [file.read_bytes() for file in files]


def logged(report, name):
    rows = map(json.loads, Path(report["run"], "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[name] for row in rows if name in row}


@pytest.mark.slow
def test_a_mended_reward_scores_both_sides_and_every_check(train):
    with pytest.raises(dialogym.DialogymError, match="up to step 2"):
        train(reward=stopping(fail, reward=lambda episodes: [0] * len(episodes)))
    report = train(reward=named(lambda episodes: [5] * len(episodes)), resume=True)
    assert (report["before"]["reward"], report["after"]["reward"]) == (5, 5)
    assert logged(report, "check/reward") == {0: 5, 3: 5, 4: 5}


@pytest.mark.slow
def test_an_attribute_that_a_checkpoint_puts_back_is_the_same_for_both_sides(train):
    class Bonus:
        def __init__(self, bonus):
            self.bonus = bonus

        def __call__(self, episodes):
            return fail(episodes) if is_broken and episodes.training.step == 2 else [self.bonus] * len(episodes)

    is_broken = True
    with pytest.raises(dialogym.DialogymError, match="up to step 2"):
        train(reward=Bonus(1))
    is_broken = False
    report = train(reward=Bonus(5), resume=True)
    assert len({report["before"]["reward"], report["after"]["reward"], *logged(report, "check/reward").values()}) == 1


def interrupt(episodes):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_a_silent_judge_an_exit_and_ctrl_c_each_keep_the_last_whole_step(train):
    with pytest.raises(dialogym.DialogymError, match=r"short gave None .* up to step 1\."):
        train(reward=stopping(lambda episodes: [None] * len(episodes), at=2))
    with pytest.raises(dialogym.DialogymError, match=r"SystemExit.* up to step 2\."):
        train(reward=stopping(lambda episodes: sys.exit(0), at=3), resume=True)
    with pytest.raises(KeyboardInterrupt, match=r"up to step 3\."):
        train(reward=stopping(interrupt, at=4), resume=True)
    assert weights(train(reward=short, resume=True)) == weights(train("whole", reward=short))


def test_a_reward_for_some_prompts_may_leave_whole_steps_unscored(learn):
    class OfTea:
        def __init__(self):
            self.steps = ()

        def __call__(self, episodes):
            self.steps += (episodes.training.step,)
            return [1 if "tea" in query else None for query in episodes.queries]

    reward = OfTea()
    report = learn(reward=reward, test_prompts=["Some tea?"], batch=1, steps=6, replays=0)
    assert set(logged(report, "unscored").values()) == {0, 1}
    assert [step for step in reward.steps if step] == [1, 2, 3, 4, 5]  # asking again left no trace


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_a_partner_that_goes_down_stops_the_run_which_resumes_to_the_same_weights(learn):
    rows, last_step = [], 2

    def partner(dialogues):
        return ["" if len(rows) > last_step else "Tell Bob."] * len(dialogues)

    options = {"turns": 2, "partner": partner, "callback": rows.append, "test_queries": 2}
    with pytest.raises(dialogym.DialogymError, match=r"partner failed in (\d) of \1 episodes.* up to step 2\."):
        learn(**options)
    with pytest.raises(dialogym.DialogymError, match="partner cannot answer"):
        learn(**options, resume=True)
    last_step = 100
    assert weights(learn(**options, resume=True)) == weights(learn("whole", **options))


def test_a_replaced_base_model_is_refused(learn, model):
    done = learn("done", steps=1)["run"]
    with pytest.raises(dialogym.DialogymError, match="no answer"):
        learn(reward=stopping(fail))
    other = {name: weight * 2 for name, weight in load_file(model / "model.safetensors").items()}
    save_file(other, model / "model.safetensors", {"format": "pt"})
    for use in (
        lambda: learn(resume=True),
        lambda: learn("next", continue_from=done),
        lambda: dialogym.load(done, "before"),
    ):
        with pytest.raises(dialogym.DialogymError, match="has changed since this run began"):
            use()
    assert len(dialogym.load(done).respond(["Tea?"])) == 1


def test_a_run_keeps_its_date_and_its_template_keywords(learn, monkeypatch):
    def on(day):
        today = type("Today", (date,), {"today": classmethod(lambda cls: date(2030, 1, day))})
        monkeypatch.setattr("dialogym.jobs.learn_setup.date", today)

    on(11)
    whole = learn("whole", template={"mood": "jazz"})
    with pytest.raises(dialogym.DialogymError, match="no answer"):
        learn(reward=stopping(fail), template=["mood=jazz", "enable_thinking=False"])
    on(22)
    assert weights(learn(resume=True)) == weights(whole)
    for stage in ("before", "after"):
        template = dialogym.load(whole["run"], stage).template
        assert template.tokenizer.decode(template.prompt([{"role": "user", "content": "Hi"}])).endswith("11jazz")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "enable_thinking=true"}, "--max-new-tokens 4 cuts the model's reasoning off"),
        ({"template": "enable_thinkin=true"}, "has no keyword enable_thinkin"),
        ({"template": "thinking"}, "as in enable_thinking=true"),
        ({"reward": lambda episodes: [1e160] * len(episodes)}, r"near 1e\+160.*Scale the reward down"),
        ({"reward": lambda episodes: [{}[text] for text in episodes.responses]}, "KeyError"),
    ],
)
def test_what_cannot_be_trained_on_is_refused_and_leaves_no_folder(learn, tmp_path, options, words):
    with pytest.raises(dialogym.DialogymError, match=words):
        learn(**options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("algorithm", "paid"), [("rloo", 0), ("ppo", 0), ("ppo", 1), ("grpo", 0)])
def test_a_constant_reward_changes_no_weight(learn, algorithm, paid):
    report = learn(reward=lambda episodes: [paid] * len(episodes), algorithm=algorithm, steps=2)
    adapter = load_file(Path(report["run"], "trained/lora.safetensors"))
    assert {float(weight.abs().max()) for name, weight in adapter.items() if "lora_B" in name} == {0}


def test_a_constant_reward_leaves_the_cascades_generator_as_it_was(retrain, run):
    report = retrain(reward=lambda episodes: [0] * len(episodes), algorithm="rloo")
    after, before = (
        load_file(next(folder.glob("generator/*.safetensors")))
        for folder in (Path(report["run"], "trained"), run / "pretrained")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_turn_reward_alone_is_all_that_is_paid_and_reads_the_farewell_and_the_cut(learn):
    seen = set()

    def by_turn(episodes):
        seen.update(zip(episodes.extras["farewell"], episodes.cut, strict=True))
        return [1] * len(episodes)

    report = learn(reward=None, turn_reward=by_turn, turns=3, partner=lambda heard: ["Go on."] * len(heard), steps=1)
    assert (report["reward"], report["before"]["reward"], (None, True) in seen) == ("turn_by_turn", 3, True)


def test_a_reward_that_knows_only_real_replies_passes_its_trial(learn):
    def stored(episodes):
        return [{True: 1}[len(text) < 39] for text in episodes.responses]

    assert learn(reward=stored, steps=1)["after"]["reward"] == 1


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("calls = 0\ndef f(e):\n    global calls\n    calls += 1", "calls"),
        ("import random\nrng = random.Random(0)\ndef draw():\n    rng.random()\ndef f(e):\n    draw()", "rng"),
        ("import neighbour_with_state\ndef f(e):\n    neighbour_with_state.seen.append(1)", "seen"),
        ("class Tally:\n    counts = {'a': 0}\ndef f(e):\n    Tally.counts['a'] += 1", "counts"),
        ("import re\nWORDS = ['tea']\ndef f(e):\n    re.findall(WORDS[0], '')", None),
    ],
)
def test_a_run_says_that_global_state_may_make_a_resumed_one_differ(learn, tmp_path, code, name):
    (tmp_path / "neighbour_with_state.py").write_text("seen = []\n")
    (tmp_path / "mine.py").write_text(f"{code}\n    return [0] * len(e)\n")
    learn(reward=f"{tmp_path}/mine.py:f", steps=2, progress=(shown := Notes()))
    notes = [note for note in shown.notes if "may differ" in note]
    assert [f"the global {name} of the reward f" in note for note in notes] == [True] * bool(name)
