import json
import shutil
from dataclasses import replace

import pytest

from dialogym.systems.figures import results_of
from dialogym.systems.ratings import Ratings
from dialogym.systems.records import ComparisonFolder


@pytest.fixture
def folder(comparison_of):
    return comparison_of("ir", "ir-rerank", "editvec", "cas-single")


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_rating_is_blind_saved_at_once_and_resumed(folder, undrawn, cli):
    command = ("rate", folder, "--rater", "one", "--queries", 2, "--systems", "ir", "editvec", "human")
    first = cli(*command, stdin="9\n1\nb\n2\n")
    assert "Stopped" in first.out and "editvec" not in first.out
    started = lines_of(folder / "ratings/one.jsonl")
    assert [(line["query"], line["score"]) for line in started] == [(0, 1), (0, 2)]
    assert started[0]["response"] == started[1]["response"]

    assert "Every response is rated" in cli(*command, stdin="2\n" * 6).out
    rest = lines_of(folder / "ratings/one.jsonl")[1:]
    rated = sorted((line["query"], name) for line in rest for name in line["systems"])
    assert rated == [(query, name) for query in (0, 1) for name in ("editvec", "human", "ir")]
    systems = json.loads((folder / "results.json").read_text())["systems"]
    assert [systems[name]["human_score"] for name in ("ir", "editvec", "ir-rerank")] == [2, 2, None]


def test_the_order_is_shuffled_for_each_query(folder):
    ratings = Ratings(ComparisonFolder.open(folder))
    firsts = {next(iter(ratings.questions("one", query, ["ir", "human"]).values()))[0] for query in range(20)}
    assert firsts == {"ir", "human"}


def test_raters_files_merge_into_means_agreement_and_the_sign_test(folder, cli, tmp_path):
    elsewhere = ComparisonFolder.open(shutil.copytree(folder, tmp_path / "elsewhere"))
    ratings = Ratings(elsewhere)
    differing = [q for q in range(60) if ratings.responses["cas-single"][q] != ratings.responses["human"][q]][:10]
    for query in differing:
        for rater, scores in (("one", (5, 2)), ("two", (4, 2))):
            ratings.add(rater, query, ["human"], scores[0])
            ratings.add(rater, query, ["cas-single"], scores[1])
    files = sorted(elsewhere.path.glob("ratings/*"))
    assert "New ratings: 40" in cli("rate", folder, "--merge", *files).err
    again = cli("rate", folder, "--merge", *files)
    assert "New ratings: 0" in again.err and "4.50" in again.out

    results = json.loads((folder / "results.json").read_text())
    assert (results["human"]["human_score"], results["several_pairs"]["cas-single"]["human_score"]) == (4.5, 2)
    # Half of the items have a variance of 1/2 and half none; all 40 scores have a sum of squares of 67.5.
    assert results["ratings"]["agreement"] == pytest.approx(1 - 0.25 / (67.5 / 39))
    (test,) = results["ratings"]["sign_tests"]
    assert (test["first"], test["wins"], test["losses"], test["p"]) == ("human", 10, 0, pytest.approx(2 / 2**10))


def test_ratings_decide_a_claim_that_the_critic_only_stood_in_for(comparison_of):
    opened = ComparisonFolder.open(comparison_of("skp", "cas"))
    ratings = Ratings(opened)
    for query in range(25):
        ratings.add("one", query, ["cas-single"], 1 + query % 2)
        ratings.add("one", query, ["cas-multiple"], 4)
    claims = {claim["claim"]: claim for claim in results_of(opened, opened.records())["claims"]}
    assert (claims["Single beats Multiple"]["basis"], claims["Single beats Multiple"]["verdict"]) == (
        "ratings",
        "did not hold",
    )
    assert claims["Skeletons beat SKP"]["verdict"] == "untested"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"comparison": "f00"}, "another comparison"), ({"score": 6}, "must be 1 to 5"), ({"query": "x"}, "not a rating")],
)
def test_a_wrong_file_is_refused_whole(change, message, folder, cli, tmp_path):
    identity = ComparisonFolder.open(folder).identity
    good = {"comparison": identity, "rater": "one", "query": 0, "response": "", "systems": ["ir"], "score": 3}
    (tmp_path / "theirs.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(good | change)}\n")
    result = cli("rate", folder, "--merge", "theirs.jsonl")
    assert result.status == 2 and "line 2" in result.error and message in result.error
    assert not (folder / "ratings").exists()


def test_a_corpuss_spacing_and_capitals_give_no_system_away(folder):
    opened = ComparisonFolder.open(folder)
    for record, text in zip(opened.records(), ["Yes , I do .", "Yes, i do."], strict=False):
        opened.save(replace(record, replies=[{"response": text}] * 60))
    assert Ratings(opened).questions("one", 0, ["ir", "ir-rerank"]) == {"Yes, i do.": ["ir", "ir-rerank"]}


def test_a_merge_keeps_a_rating_that_was_changed_back_and_refuses_a_namesake(folder, undrawn, cli, tmp_path):
    first, second = (Ratings(ComparisonFolder.open(shutil.copytree(folder, tmp_path / name))) for name in "ab")
    for score in (3, 5, 3):
        first.add("root", 0, ["ir"], score)
    second.add("root", 0, ["ir"], 1)
    assert cli("rate", folder, "--merge", first.file_of("root")).status == 0
    assert "another rater called root" in cli("rate", folder, "--merge", second.file_of("root")).error
    assert Ratings(ComparisonFolder.open(folder)).means("ir")[0] == 3
