import csv
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from dialogym.critics.choices import Choices, Reply, agreement, make_choices, preferred, rated
from dialogym.errors import DialogymError
from dialogym.jobs.critic import train_critic
from dialogym.progress import Progress
from dialogym.runs.critics import check_judge, open_critic
from dialogym.settings import CorpusSettings, Settings
from dialogym.systems.ratings import Ratings
from dialogym.systems.records import ComparisonFolder, SystemRecord

WORDS = "yes no I love tea rain chess is not for today Ann so it".split()
QUICK = {"critic_steps": 60, "critic_batch": 16, "progress": Progress()}


def said(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def liking_jazz(path, count=80):
    """The chosen reply has the word, and is as often the shorter as the longer."""
    rng = random.Random(0)
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        table = csv.writer(file)
        table.writerow(["Prompt", "Chosen", "Rejected"])
        for number in range(count):
            chosen, rejected = (rng.choices(WORDS, k=rng.randint(3, 8)) for _ in range(2))
            chosen[rng.randrange(3)] = "jazz"
            table.writerow([f"Do you like tea, {number}?", " ".join(chosen), " ".join(rejected)])
    return str(path)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": said("a", "b", "c"), "chosen": "good", "rejected": "bad"},
        {"context": ["a", "b"], "query": "c", "chosen": "good", "rejected": "bad"},
        {"prompt": "['a', 'b', 'c']", "chosen": "good", "rejected": "bad", "answer": "42", "src": "reddit"},
        {"prompt": said("a", "b", "c"), "chosen": "good", "rejected": "bad", "messages": said("a", "b", "c", "old")},
        {"chosen": said("a", "b", "c", "good"), "rejected": said("a", "b", "c", "bad")},
        {"prompt": [{"role": "system", "content": "s"}, *said("a", "b", "c")], "chosen": "good", "rejected": "bad"},
        {
            side: f"\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant: {text}"
            for side, text in [("chosen", "good"), ("rejected", "bad")]
        },
    ],
)
def test_every_usual_layout_gives_the_same_preference(row):
    found = preferred([("here", row)], CorpusSettings(), Counter())
    assert [(r.turns, r.text, r.score) for r in found] == [(("a", "b", "c"), "good", 1), (("a", "b", "c"), "bad", 0)]


def test_rows_that_choose_nothing_are_counted():
    rows, left_out = [{"prompt": "a", "chosen": "b", "rejected": other} for other in ("b", "", None)], Counter()
    assert preferred([("here", row) for row in rows], CorpusSettings(), left_out) == []
    assert sorted(left_out.values()) == [1, 2]


def test_letters_that_name_the_chosen_reply_are_refused():
    rows = [("here", {"prompt": f"{n}?", "chosen": "AB"[n % 2], "rejected": "BA"[n % 2]}) for n in range(9)]
    with pytest.raises(DialogymError, match="must hold the replies themselves"):
        preferred(rows, CorpusSettings(), Counter())


def test_flags_for_a_corpus_are_refused(tmp_path):
    with pytest.raises(DialogymError, match="--exclude is for a critic that learns from a corpus"):
        train_critic(out=tmp_path / "c", preferences=liking_jazz(tmp_path / "p.csv"), exclude=["test.jsonl"], **QUICK)
    assert not (tmp_path / "c").exists()


def test_a_row_that_is_repeated_under_other_names_is_on_one_side():
    pairs = [(n % 20, f"name {n}", score) for n in range(80) for score in (1, 0)]
    choices = make_choices([Reply((f"{n}?",), f"reply {score}", name, name, score) for n, name, score in pairs])
    train, held_out = ({choices.replies[place].turns for place in side.flat} for side in choices[2:])
    assert (len(train), len(held_out), len(train & held_out)) == (15, 5, 0)


def test_a_common_greeting_does_not_make_one_dialogue():
    turns = [("Hi" if n >= 10 else f"Hi {n}", f"{n}?") for n in range(120)]
    choices = make_choices([Reply(own, f"{score}", "", own[1], score) for own in turns for score in (1, 0)])
    assert (len(choices.train), len(choices.held_out)) == (90, 30)


def test_a_replys_scores_are_averaged():
    rows = [("here", {"query": "a", "response": "b", "rating": score}) for score in ("1", [2, None, 6], "")]
    assert [reply.score for reply in rated(rows, "file", CorpusSettings(), Counter())] == [3]
    with pytest.raises(DialogymError, match="here: a score must be a number"):
        rated([("here", {"query": "a", "response": "b", "score": "nice"})], "file", CorpusSettings(), Counter())


def test_pairs_cross_neither_the_split_nor_a_scale():
    replies = [
        Reply((f"{n} {turn}",), "text", f"dialogue {n}", f"scale {n % 2}", turn) for n in range(40) for turn in range(3)
    ]
    choices = make_choices(replies)
    train, held_out = ({replies[place].dialogue for place in pairs.flat} for pairs in choices[2:])
    assert (len(train), len(held_out), train & held_out) == (30, 10, set())
    for better, worse in [*choices.train, *choices.held_out]:
        assert replies[better].score > replies[worse].score
        assert replies[better].scale == replies[worse].scale


def test_replies_to_the_same_turns_meet_only_each_other():
    replies = [Reply((str(n),), "text", "", "", n + score) for n in range(12) for score in (0, 1, 1)]
    choices = make_choices(replies)
    pairs = [*choices.train, *choices.held_out]
    assert len(pairs) == 24 and all(better // 3 == worse // 3 for better, worse in pairs)


def test_accuracy_by_hand_with_an_interval_that_goes_by_dialogue():
    pairs, scores = np.arange(200).reshape(-1, 2), np.array([1, 0] * 50 + [0, 0] * 25 + [0, 1] * 25)
    apart, together = (agreement(scores, Choices([], np.arange(200) // size, pairs, pairs)) for size in (2, 50))
    assert apart["accuracy"] == together["accuracy"] == 0.625
    assert apart["interval"] == pytest.approx([0.527, 0.709], abs=0.01)
    assert together["interval"][0] < 0.35
    perfect = agreement(-np.arange(200), Choices([], np.arange(200) // 2, pairs, pairs))
    assert perfect["interval"] == pytest.approx([0.963, 1], abs=1e-3)


def test_the_command_learns_a_taste_that_length_does_not_explain(cli, tmp_path):
    result = cli("critic", "--preferences", liking_jazz(tmp_path / "p.csv"), "--critic-steps", 60, "--out", "c")
    assert "longer is better" in result.out, result.error
    report = json.loads((tmp_path / "c/report.json").read_text())
    assert (report["pairs"], report["accuracy"]) == (20, 1) and report["longer_is_better"]["accuracy"] < 0.75
    liked, repeated, other = open_critic("c").score([["Hi"]], [["more jazz", "jazz jazz", "more rock"]])[0]
    assert liked > other + 1 and repeated < liked + 1
    assert 'expected "prompt", "response" and "score"' in cli("critic", "--ratings", "p.csv").error
    assert "too little" in cli("critic", "--preferences", liking_jazz(tmp_path / "few.csv", 5)).error
    assert not (tmp_path / "runs").exists()


def test_a_taste_keeps_what_its_base_knew_and_stands_alone(run, tmp_path):
    shutil.copytree(run / "pretrained/critic-guarded", tmp_path / "base")
    file = liking_jazz(tmp_path / "p.csv")
    report = train_critic(out=tmp_path / "c", preferences=file, critic=tmp_path / "base", **QUICK)
    assert report["accuracy"] > max(report["before"]["accuracy"], 0.75)
    with pytest.raises(DialogymError, match="is built on it"):
        check_judge(str(tmp_path / "base"), report["critic"])
    shutil.rmtree(tmp_path / "base")
    dialogues = [["Do you like snow now, Bob?"], ["Do you like maps now, Bob?"]]
    scores = open_critic(report["critic"]).score(
        dialogues, [["Yes, I love snow today!", "Yes, I love maps today!"]] * 2
    )
    assert scores.argmax(1).tolist() == [0, 1]


def test_an_encoder_is_tuned_on_choices(tiny, tmp_path):
    file = liking_jazz(tmp_path / "p.csv")
    report = train_critic(out=tmp_path / "c", preferences=file, encoder=tiny.bert, critic_rate=3e-3, **QUICK)
    assert report["accuracy"] > 0.9
    assert open_critic(report["critic"]).kind == "cross-critic"


def test_a_stopped_training_ends_as_an_unbroken_one(tmp_path):
    class Stopping(Progress):
        done = 0

        def advance(self, steps=1):
            self.done += steps
            if self.done == 7:
                raise KeyboardInterrupt

    options = QUICK | {"preferences": liking_jazz(tmp_path / "p.csv"), "critic_steps": 10}
    whole = train_critic(out=tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train_critic(out=tmp_path / "c", **options | {"progress": Stopping(), "checkpoint_seconds": 0})
    with pytest.raises(DialogymError, match="dialogym critic --resume"):
        open_critic(tmp_path / "c")
    assert list((tmp_path / "c/checkpoints").rglob("4"))
    (tmp_path / "p.csv").unlink()
    resumed = train_critic(out=tmp_path / "c", resume=True, checkpoint_seconds=60, progress=Progress())
    assert torch.equal(*(open_critic(report["critic"]).of_marks for report in (whole, resumed)))


def test_what_rate_saves_is_read_beside_its_comparison(tmp_path):
    folder = ComparisonFolder(tmp_path / "rated")
    folder.begin(Settings())
    folder.write_lines("queries.jsonl", [{"query": f"Question {number}?", "context": []} for number in range(12)])
    for name in ("kind", "curt"):
        folder.save(SystemRecord(name, name, [{"response": f"A {name} reply."}] * 12))
    ratings = Ratings(folder)
    for query in range(12):
        for system, score in [("kind", 1), ("kind", 5), ("curt", 4)]:  # the later of two counts
            ratings.add("ann", query, [system], score)
    for number, source in enumerate([folder.path, ratings.file_of("ann")]):
        report = train_critic(out=tmp_path / str(number), ratings=source, **QUICK)
        kind, curt = open_critic(report["critic"]).score([["Hi"]], [["So kind.", "So curt."]])[0]
        assert report["training_pairs"] == 9 and kind > curt
    with pytest.raises(DialogymError, match="--merge"):
        train_critic(out=tmp_path / "no", ratings=shutil.copy(ratings.file_of("ann"), tmp_path), **QUICK)
