import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/reinforce.py"


def says_today(episodes):
    """The pretrained generator samples the word now and then, and its likeliest reply seldom has it."""
    assert all(episodes.references)  # which the verdict's prompts must carry too
    return [float("today" in response) for response in episodes.responses]


@pytest.mark.parametrize(("steps", "rate", "gain", "word"), [(15, 0.004, 0.75, "gain"), (1, 0, 0, "no gain")])
def test_the_plain_pytorch_trainer_learns_and_ends_with_the_verdict(run, steps, rate, gain, word):
    report = runpy.run_path(str(EXAMPLE))["main"](says_today, steps=steps, rate=rate, test_queries=60, run=run)
    assert report["after"]["reward"] - report["before"]["reward"] == pytest.approx(gain, rel=0.4)
    # The reward pays for a word. Whether the generator settles on one phrase with it depends on the CPU's rounding.
    assert {*report["signs"]} <= ({"phrase", "catch-phrase", "collapse"} if gain else set())
    assert report["verdict"] == ("suspect" if report["signs"] else word)
