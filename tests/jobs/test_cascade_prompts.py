"""Training and judging the cascade on a user's own queries."""

import json

import pytest

import dialogym
from dialogym.errors import DialogymError
from dialogym.progress import Progress

QUERIES = [f"Do you like {topic} at {hour}?" for topic in ("tea", "jazz", "rain", "maps") for hour in range(16)]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_prompts_are_trained_on_judged_and_kept(retrain, tmp_path):
    rows = [{"prompt": query, "place": place} for place, query in enumerate(QUERIES)]
    rows += [{"messages": ["Hi.", "Hello.", "word " * 40 + "and chess?"], "reference": "Never.", "place": -1}]
    seen = {}

    def placed(episodes):
        seen.update(zip(episodes.queries, episodes.extras["place"], strict=True))
        return [*map(len, episodes.responses)]

    file = tmp_path / "prompts.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    report = retrain(reward=["critic", placed], prompts=file, test_prompts=rows[-12:])
    samples = {each["place"]: each for each in lines(tmp_path / "out/samples.jsonl")}
    assert (report["queries"], sorted(samples)) == (12, [-1, *range(53, 64)])
    assert (samples[-1]["context"], samples[-1]["reference"]) == (["Hi.", "Hello."], "Never.")
    assert all(query == QUERIES[place] for query, place in seen.items() if place >= 0)
    stored = lines(tmp_path / "out/prompts.jsonl")
    assert [row["extras"]["place"] for row in stored if row["split"] == "train"] == [*range(53)]

    file.unlink()
    (tmp_path / "out/report.json").unlink()
    again = dialogym.train(["critic", placed], out=tmp_path / "out", resume=True, progress=Progress())
    assert again["after"] == report["after"]
    dialogym.train("critic", continue_from=tmp_path / "out", out=tmp_path / "more", steps=1, progress=Progress())
    assert lines(tmp_path / "more/prompts.jsonl") == stored


def test_no_figure_takes_a_retrieved_reply_for_a_persons(retrain, tmp_path):
    (tmp_path / "mine.csv").write_text("id,message\n" + "".join(f"{n},{query}\n" for n, query in enumerate(QUERIES)))
    bare = retrain(prompts=tmp_path / "mine.csv", steps=1)
    assert not {"perplexity", "bleu2"} & bare["after"].keys() and not {"critic", "corpus"} & bare.keys()
    rows = [{"prompt": query, "reference": "Yes, I do."} for query in QUERIES]
    assert {"perplexity", "bleu2"} < retrain(prompts=rows, steps=1, out=tmp_path / "other")["after"].keys()


@pytest.mark.parametrize("reads_column", [False, True])
def test_a_rare_reward_meets_the_corpuss_queries_unless_it_needs_a_column(retrain, reads_column):
    paid = set()

    def maps_after_tea(episodes):
        cues = episodes.extras["cue"] if reads_column else episodes.queries
        found = ["tea" in cue and "maps" in reply for cue, reply in zip(cues, episodes.responses, strict=True)]
        paid.update(query for query, is_paid in zip(episodes.queries, found, strict=True) if is_paid)
        return found

    rows = [{"prompt": query, "cue": query} for query in QUERIES]
    report = retrain(reward=["critic", (maps_after_tea, 5)], prompts=rows, survey=8, steps=4, edits=0)
    assert report["rare"]["maps_after_tea"]["queries"] > 0
    assert any(" at " not in query and not query[-2].isdigit() for query in paid) != reads_column


def test_the_critic_that_a_run_takes_over_cannot_judge_it(retrain, run):
    with pytest.raises(DialogymError, match="not trained against"):
        retrain(judge=run)
    assert "judge is the critic" in retrain(reward="length", judge=run, steps=1, test_queries=8)["judge_note"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": QUERIES[:3]}, "Give more prompts"),
        ({"test_prompts": QUERIES}, "Give --prompts too"),
        ({"prompts": QUERIES, "reward": "bleu"}, '"reference" column'),
        ({"prompts": QUERIES, "refresh_every": 1}, "not --prompts"),
    ],
)
def test_prompts_that_cannot_serve_are_refused(retrain, tmp_path, options, message):
    with pytest.raises(DialogymError, match=message):
        retrain(**options)
    assert not (tmp_path / "out").exists()
