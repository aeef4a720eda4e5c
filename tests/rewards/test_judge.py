"""A judge gives the right mark or none."""

import math
from types import SimpleNamespace

import pytest
import torch

from dialogym import Episodes
from dialogym.rewards.judge import MOST_CHARACTERS, JudgeReward, read_mark


@pytest.mark.parametrize(
    ("answer", "mark"),
    [
        ('{"mark": 7}', 0.7),
        ('```json\n{\n  "mark": 7.5\n}\n```', 0.75),
        ("7", 0.7),
        ("**Score:** 8/10", 0.8),
        ("4 out of 5.", 0.8),
        ("<think>Score: 1?</think>\n9", 0.9),
        ("Yes.", 1),
        ("No", 0),
    ],
)
def test_an_answer_that_is_one_mark_is_read(answer, mark):
    assert read_mark(answer) == mark


@pytest.mark.parametrize(
    "answer",
    [
        "Yes, it answers, but it is rude, so my verdict is No.",
        "No, not fully, but close: 8.",
        "7,5/10",
        "4 on a scale of 1 to 5",
        "A kind reply would get 10/10. Let me",
        "<think>10",
        "Score: 2. Score: 10",
        "1**0",
        "11",
        "-1",
        "0/0",
        "",
    ],
)
def test_any_other_answer_has_no_mark(answer):
    assert read_mark(answer) is None


def test_a_local_judge_that_would_say_neither_word_gives_none():
    model = SimpleNamespace(respond=list, option_chances=lambda *_: torch.tensor([[0.75, 0.25], [math.nan] * 2]))
    with pytest.warns(UserWarning, match="neither Yes nor No"):
        assert JudgeReward(model, "Kind?")(Episodes(queries=["Hi"] * 2, responses=["a", "b"])) == [0.75, None]


def test_what_the_judge_does_not_read_counts_against_the_reply():
    judge, reply = JudgeReward(lambda asked: ["8"] * len(asked), "Kind?"), "a" * MOST_CHARACTERS
    assert judge(Episodes(queries=["Hi"] * 2, responses=[reply, reply * 2])) == [0.8, 0.4]
