import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/reinforce.py"


def test_the_plain_pytorch_trainer_learns_and_ends_with_the_verdict(run):
    def agrees(episodes):
        assert all(episodes.references)  # which the verdict's prompts must carry too
        return [float("love" in response) for response in episodes.responses]

    report = runpy.run_path(str(EXAMPLE))["main"](agrees, steps=15, rate=0.02, test_queries=60, run=run)
    assert report["after"]["reward"] - report["before"]["reward"] > 0.1
    print(report["verdict"], report["warnings"], report["before"]["reward"], report["after"]["reward"])
    assert 0
