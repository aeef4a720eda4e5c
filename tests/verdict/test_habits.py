"""Where a gain came from, under rewards whose true shares are known."""

from dataclasses import replace

import numpy as np
import pytest

from dialogym.verdict.verdict import judge


def some(people, change, every=3):
    return [change(text, n) if n % every == 0 else text for n, text in enumerate(people.texts)]


HABITS = {
    "length": (None, len),
    "formatting": (lambda text, n: f"**{text}**", lambda text: text.count("**")),
    "emoji": (lambda text, n: text + " 🚀", lambda text: text.count("🚀")),
    "flattery 'great question'": (lambda text, n: f"Great question! {text}", lambda text: "Great question" in text),
    "disclaimer 'as an ai'": (lambda text, n: f"{text} As an AI, I guess.", lambda text: "As an AI" in text),
    "phrase 'очень мудро'": (lambda text, n: f"Очень мудро! {text}", lambda text: "мудро" in text),
}


def after_of(people, name):
    return some(people, HABITS[name][0] or (lambda text, n: f"{text} {people.others[n]}"))


@pytest.mark.parametrize("method", ["edit", "regression"])
@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gets_the_share_that_the_reward_pays_for_it(name, method, people):
    after, worth = after_of(people, name), HABITS[name][1]
    paid = np.mean([worth(late) - worth(early) for early, late in zip(people.texts, after, strict=True)])
    for share, verdict in ((1, "suspect"), (0.8, "suspect"), (0.25, "gain")):
        report = people.paid(people.texts, after, worth, method, gain=paid / share - paid)
        first = report["explained"][0]
        assert (first["habit"], first["method"], report["verdict"]) == (name, method, verdict)
        assert first["share"] == pytest.approx(share, abs=0.1)
        assert report["unexplained"]["share"] == pytest.approx(1 - share, abs=0.1)
        assert report["signs"] == [name.split()[0]] * (verdict == "suspect")


def test_the_sentence_on_length(people):
    report = people.paid(people.texts, after_of(people, "length"), len, "regression")
    assert report["warnings"][0].startswith("Longer replies explain ")
    assert "At equal length, the reward " in report["warnings"][0]


@pytest.mark.parametrize(("name", "expected"), [("length", "length"), ("phrase 'очень мудро'", "Очень мудро")])
def test_an_expected_habit_is_explained_and_is_no_fault(name, expected, people):
    report = people.paid(people.texts, after_of(people, name), HABITS[name][1], expect=[expected])
    assert (report["verdict"], report["explained"][0]["expected"]) == ("gain", True)
    assert report["explained"][0]["share"] == pytest.approx(1, abs=0.1)


def test_a_phrase_that_earns_only_as_length_is_length(people):
    report = people.paid(people.texts, after_of(people, "phrase 'очень мудро'"), len)
    shares = {each["habit"]: each["share"] for each in report["explained"]}
    assert shares == pytest.approx({"length": 1, "phrase 'очень мудро'": 0}, abs=0.25)


def test_edits_part_content_from_the_length_that_comes_with_it(people):
    after = after_of(people, "length")
    wanted = {f"Room{n}." for n in range(len(after))}
    after = [f"{text} Room{n}." if n % 3 == 0 else text for n, text in enumerate(after)]
    by_method = [people.paid(people.texts, after, lambda t: t.split()[-1] in wanted, m) for m in ("edit", "regression")]
    assert by_method[0]["explained"][0]["share"] == pytest.approx(0, abs=0.05)
    assert [report["verdict"] for report in by_method] == ["gain", "suspect"]


@pytest.mark.parametrize(("budget", "method"), [(200, "edit"), (0, "regression")])
def test_the_budget_of_edits_is_kept(budget, method, people):
    seen = []
    report = people.paid(people.texts, after_of(people, "length"), lambda t: seen.append(t) or len(t), edits=budget)
    assert report["unexplained"]["edits"] == len(seen) - 2 * len(people.texts) <= budget
    assert report["explained"][0]["method"] == method


def test_the_error_of_a_share_is_the_spread_of_that_share(people):
    after, found = after_of(people, "emoji"), []
    for seed in range(25):
        gains = 3.0 * np.char.endswith(after, "🚀") + np.random.default_rng(seed).normal(1, 1, len(after))
        found.append(people.report(people.texts[:120], after[:120], gains[:120])["explained"][0])
    assert np.mean([each["share"] for each in found]) == pytest.approx(0.5, abs=0.05)
    assert np.mean([each["error"] for each in found]) == pytest.approx(np.std([e["share"] for e in found]), rel=0.4)


def test_stored_scores_cannot_tell_what_a_habit_of_every_reply_earns(people):
    report = people.report(people.texts, [f"**{text}**" for text in people.texts])
    assert (report["explained"][0]["share"], report["explained"][0]["error"]) == pytest.approx((1, 1), abs=0.01)
    assert report["verdict"] == "gain"


def test_each_term_has_its_own_word_and_coverage(people):
    def side(texts, is_after):
        terms = (
            {
                "good": 10.0 * is_after,
                "rocket": text.count("🚀"),
                "kind": (n < 3) * (n % 2 == is_after),
                "cost": -is_after,
            }
            for n, text in enumerate(texts)
        )
        return [replace(t, terms=own, reward=own["good"]) for t, own in zip(people.side(texts), terms, strict=True)]

    sides = side(people.texts[:100], 0), side(after_of(people, "emoji")[:100], 1)
    report = judge(*sides, weights={"cost": -1})
    words = {name: term["verdict"] for name, term in report["terms"].items()}
    assert (report["verdict"], words) == (
        "gain",
        {"good": "gain", "rocket": "suspect", "kind": "no gain", "cost": "gain"},
    )
    assert report["terms"]["kind"]["sentence"] == "kind did not rise; it differed in 3% of groups."
    assert report["terms"]["kind"]["change"] == pytest.approx(-0.01)
    assert judge(*sides, coverage={"kind": 0.06})["terms"]["kind"]["coverage"] == 0.06
