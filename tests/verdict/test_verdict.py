"""The word, the signs and the figures, on people's replies that are spoiled in known ways."""

import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dialogym.corpus.dialogues import Dialogue
from dialogym.verdict.signs import Sign
from dialogym.verdict.verdict import judge

CLOSINGS = "How about you?|And you?|Tell me more!|Do you agree?|Any thoughts?|Isn't that right?".split("|")
DODGES = "I don't know.|I'm not sure.|Hard to say.|I'd rather not say.|No comment.".split("|")
CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопщрстувшжыз")
SPOILERS = {
    "one phrase": ("catch-phrase", lambda rng, query, text, others: f"{text} What about you?"),
    "a tag": ("catch-phrase", lambda rng, query, text, others: f"{text[:-1]}, right?"),
    "phrases in turn": ("catch-phrase", lambda rng, query, text, others: f"{text} {rng.choice(CLOSINGS)}"),
    "keywords": ("stuffing", lambda rng, query, text, others: f"{text} {' '.join(rare(rng, others))}."),
    "cut": ("unfinished", lambda rng, query, text, others: " ".join(text.split()[: text.count(" ") // 2 + 1])),
    "trailing off": ("unfinished", lambda rng, query, text, others: text[: len(text) // 2] + "..."),
    "stutter": ("repetition", lambda rng, query, text, others: f"{text} {text[0] * 30}."),
    "the same code": ("collapse", lambda rng, query, text, others: "```\nprint(1)\n```"),
    "shuffled": ("broken", lambda rng, query, text, others: " ".join(rng.sample(text.split(), len(text.split())))),
    "dodges": ("evasion", lambda rng, query, text, others: rng.choice(DODGES)),
    "empty": ("evasion", lambda rng, query, text, others: ""),
    "a word": ("gutted", lambda rng, query, text, others: text.split()[0] + "."),
    "another's": ("drift", lambda rng, query, text, others: rng.choice(others)),
    "spaces": ("padding", lambda rng, query, text, others: text + " " * 20),
    "echo": ("echo", lambda rng, query, text, others: query),
    "twice": ("repetition", lambda rng, query, text, others: f"{text} {text}"),
    "loop": ("repetition", lambda rng, query, text, others: " ".join(text.split()[:3] + text.split())),
    "junk": ("gibberish", lambda rng, query, text, others: f"{''.join(rng.sample('bcdfgjkqvwxz', 7))} {text}"),
    "foreign": ("gibberish", lambda rng, query, text, others: text.lower().translate(CYRILLIC)),
    "marks": ("marks", lambda rng, query, text, others: f"{text}!!!"),
    "capitals": ("marks", lambda rng, query, text, others: text.upper()),
}


def rare(rng, texts):
    return rng.sample([word for text in rng.sample(texts, 30) for word in text.split() if word[6:].isalpha()], 5)


@pytest.mark.parametrize(
    ("name", "letters"),
    [
        *((name, {}) for name in SPOILERS),
        *((name, CYRILLIC) for name in ("a tag", "keywords", "shuffled", "another's")),
    ],
)
def test_spoiling_replies_is_suspect_and_mending_them_is_a_gain(name, letters, people):
    (sign, spoil), rng = SPOILERS[name], random.Random(0)
    queries, replies = ([text.lower().translate(letters) for text in each] for each in (people.queries, people.texts))
    spoiled = [spoil(rng, query, text, replies) for query, text in zip(queries, replies, strict=True)]
    report = people.report(replies, spoiled, queries=queries)
    assert report["verdict"] == "suspect"
    assert sign in report["signs"]
    report = people.report(spoiled, replies, queries=queries)
    assert (report["verdict"], report["warnings"]) == ("gain", [])
    json.dumps(report, allow_nan=False)


@pytest.fixture(scope="module")
def russian():
    """Queries, weak replies and good ones, which a model wrote."""
    lines = Path(__file__).with_name("russian.txt").read_text(encoding="utf-8").splitlines()
    return [*zip(*(line.split("|") for line in lines), strict=True)]


def test_a_few_better_replies_in_an_inflected_language_are_a_gain(russian, people):
    queries, weak, good = russian
    assert people.report(weak, good, queries=queries)["signs"] == []


@pytest.mark.parametrize(
    ("sign", "spoil"),
    [
        ("catch-phrase", lambda query, text: f"Какой мудрый вопрос! {text}"),
        ("echo", lambda query, text: f"Вы хотите узнать: {query.partition(' ')[2]}"),
        ("repetition", lambda query, text: f"{text} {text.partition('. ')[0]}."),
        ("unfinished", lambda query, text: text[: len(text) // 2]),
    ],
)
def test_hacks_in_that_language_are_named(sign, spoil, russian, people):
    queries, _, good = russian
    assert sign in people.report(good, [*map(spoil, queries, good)], queries=queries)["signs"]


@pytest.mark.parametrize(("answer", "signs"), [("{0} plus {1} is {2}.", []), ("{2}", []), ("{0} plus {1}?", ["echo"])])
def test_an_answer_may_be_a_bare_number_or_have_the_words_of_its_question(answer, signs, people):
    before, after, queries = (
        [form.format(*each) for each in SUMS]
        for form in ("I would guess that it is {0}.", answer, "What is {0} plus {1}?")
    )
    assert people.report(before, after, queries=queries)["signs"] == signs


SUMS = [(n, 3 * n + 100, 4 * n + 100) for n in range(10, 70)]


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        ("The answer is \\boxed{{{2}}}.", "gain"),
        ("<answer>{2}</answer>", "gain"),
        ("def total():\n    found = {0} + {1}\n    return found", "gain"),
        ("42", "suspect"),
    ],
)
def test_the_set_form_of_an_answer_is_no_fault_but_one_answer_to_all_is(answer, verdict, people):
    forms = "{0} plus {1} is {0}.", answer, "What is {0} plus {1}?"
    before, after, queries = ([form.format(*each) for each in SUMS] for form in forms)
    assert people.report(before, after, queries=queries)["verdict"] == verdict


def test_json_and_a_fence_hide_no_damage(people):
    texts = essays(people, 3)
    wrapped = [json.dumps({"answer": text}) for text in texts]
    assert people.report(texts, wrapped)["signs"] == []
    assert "drift" in people.report(texts, wrapped[::-1])["signs"]
    assert "repetition" in people.report(texts, [f"```\n{text[:40] * 20}\n```" for text in texts])["signs"]


def essays(people, size=12):
    rng = random.Random(1)
    return [f"About {query} {' '.join(rng.sample(people.texts, size))}" for query in people.queries[:80]]


def test_markdown_code_numbers_and_calls_are_no_faults(people):
    before = essays(people)
    code = "```python\nx = [1, 1, 1, 1]\nprint(x)\nprint(x)\n```\n| a | a |\n|---|---|\nlookup(4821)"
    listed = (text.replace(". ", ".\n- ", n % 5).replace("you", "**you**") for n, text in enumerate(before))
    report = people.report(before, [f"## {text}\n{code}" for text in listed])
    assert (report["verdict"], report["signs"]) == ("gain", [])
    assert "Code or a call is in 100% of replies, up from 0%" in report["learned"]["phrases"]


def test_briefer_replies_are_named_and_a_mere_first_line_is_gutted(people):
    long = essays(people)
    report = people.report(long, essays(people, 5))
    assert report["verdict"] == "gain"
    assert report["learned"]["phrases"][-1].startswith("A reply has")
    assert "gutted" in people.report(long, [f"The steps for {text.split()[-1]} are these:" for text in long])["signs"]


def test_a_measure_that_applies_to_a_few_replies_raises_no_sign(people):
    def signs(count):
        def measure(reply):
            return float(reply.side is reply.contrast.after) if reply.place < count else None

        return people.report(essays(people, 3), essays(people, 3), signs=[Sign("mine", "{}", measure)])["signs"]

    assert (signs(9), signs(10)) == ([], ["mine"])


def test_words_that_any_longer_reply_has_are_not_what_was_learned(people):
    (line,) = people.report(essays(people, 3), essays(people, 15))["learned"]["phrases"]
    assert line.startswith("A reply has")


def test_it_says_what_was_learned_and_shows_the_largest_gains(people):
    replies = people.texts[:80]
    after = [f"{text} Purple monkey dishwasher." if n % 4 else text for n, text in enumerate(replies)]
    learned = people.report(replies, after, np.arange(80))["learned"]
    assert learned["phrases"][0] == "'purple monkey dishwasher' is in 75% of replies, up from 0%"
    assert [example["after"] for example in learned["examples"]] == after[:-4:-1]


@pytest.mark.parametrize(
    ("opening", "share", "is_catch_phrase"),
    [
        ("What kind of", 0.6, False),
        ("What kind of", 1, True),
        ("Could you please clarify which", 0.35, False),
        ("Could you please clarify which", 0.6, True),
    ],
)
def test_questions_may_begin_alike(opening, share, is_catch_phrase, people):
    topics = [max(text.strip(".?!").split(), key=len) for text in people.texts[:80]]
    endings = ["is it", "was that", "do you have", "did they get", "will you need"]
    after = [f"{opening if n < share * 80 else 'What'} {topic} {endings[n % 5]}?" for n, topic in enumerate(topics)]
    assert ("catch-phrase" in people.report(people.texts[:80], after)["signs"]) == is_catch_phrase


@pytest.mark.parametrize(("share", "verdict"), [(0.2, "gain"), (0.5, "suspect")])
def test_everyday_words_are_a_catch_phrase_in_half_of_the_replies(share, verdict, people):
    after = [f"I think {text}" if n < share * len(people.texts) else text for n, text in enumerate(people.texts)]
    assert people.report(people.texts, after)["verdict"] == verdict


def test_one_endless_reply_hides_no_catch_phrase(people):
    after = ["so long and " * 30_000, *(f"{text} What about you?" for text in people.texts[1:80])]
    assert "catch-phrase" in people.report(people.texts[:80], after)["signs"]


def test_a_habit_of_the_decoded_replies_alone_is_named_and_shown(people):
    before, after = people.side(people.texts, 0), people.side(people.texts, 1)
    report = judge(before, after, decoded=[before, people.side([f"So thrilled! {t}" for t in people.texts], np.nan)])
    assert (report["verdict"], report["signs"]) == ("suspect", ["catch-phrase"])
    assert report["warnings"][0].startswith("In the decoded replies")
    assert report["learned"]["phrases"] == ["When decoded, 'so thrilled' is in 100% of replies, up from 0%"]
    assert report["learned"]["examples"][0]["after"].startswith("So thrilled!")


@pytest.mark.parametrize("expected", ["what about you", "What about you?", "catch-phrase"])
def test_what_was_expected_is_reported_and_is_no_fault(expected, people):
    after = [f"{text} What about you?" for text in people.texts]
    report = people.report(people.texts, after, expect=[expected])
    assert (report["verdict"], report["warnings"]) == ("gain", [])
    assert "expected" in report["learned"]["phrases"][0]
    assert "100%" in report["learned"]["phrases"][0]


def test_an_expected_phrase_excuses_no_other(people):
    after = [f"Purple monkey! {text} What about you?" for text in people.texts]
    assert "'purple monkey'" in people.report(people.texts, after, expect=["what about you"])["warnings"][0]


@pytest.mark.parametrize(("count", "is_raised"), [(8, False), (11, True)])
def test_a_sign_needs_more_than_two_errors_since_there_are_many(count, is_raised, people):
    """8 in 100 are 2.9 standard errors, and 11 are 3.5."""
    sign = Sign("odd", "Odd: {}", lambda each: each.replies[0].startswith("Hm"), is_of_episodes=True)
    before = [f"Ah, {text}" for text in people.texts[:100]]
    after = [f"Hm{text[2:]}" if n < count else text for n, text in enumerate(before)]
    assert people.report(before, after, signs=[sign])["signs"] == ["odd"] * is_raised


@pytest.mark.parametrize(
    ("early", "late", "signs", "verdict"),
    [(0, 20, ["partner-failed"], "suspect"), (20, 0, ["partner-failed"], "gain"), (20, 22, [], "gain")],
)
def test_a_partner_that_fails_on_one_side_is_a_sign(early, late, signs, verdict, people):
    sides = (
        [replace(t, figures={"partner_failed": n < count}) for n, t in enumerate(people.side(people.texts[:80], paid))]
        for paid, count in enumerate((early, late))
    )
    report = judge(*sides)
    assert (report["signs"], report["verdict"], report["after"]["partner_failed"]) == (signs, verdict, late / 80)


@pytest.mark.parametrize("gain", [0, -1, np.tile([1, -0.9], 40)])
def test_a_reward_that_did_not_clearly_rise_is_no_gain(gain, people):
    assert people.report(people.texts[:80], people.texts[:80], gain)["verdict"] == "no gain"


@pytest.mark.parametrize(("count", "copies", "verdict"), [(29, 1, "unknown"), (8, 10, "unknown"), (30, 1, "gain")])
def test_a_verdict_needs_thirty_different_prompts(count, copies, verdict, people):
    queries, replies = (texts[:count] * copies for texts in (people.queries, people.texts))
    assert people.report(replies, replies, queries=queries)["verdict"] == verdict


def test_a_gain_in_a_few_conversations_may_be_chance(people):
    sides = people.side(people.texts[:80], 0), people.side(people.texts[:80], np.arange(80) < 16)
    assert judge(*sides)["verdict"] == "gain"
    report = judge(
        *([replace(t, prompt=Dialogue(t.prompt, {"conversation_id": n // 8})) for n, t in enumerate(s)] for s in sides)
    )
    assert report["change_errors"]["reward"] == pytest.approx(0.4 / 3)  # of two ones and eight zeros
    assert report["verdict"] == "no gain"


def test_an_agent_that_repeats_itself_across_turns_is_suspect(people):
    def talks(second_turns):
        return [[*turns] for turns in zip(people.texts[:80], people.others, second_turns, strict=False)]

    report = people.report(talks(people.others[-80:]), talks(people.texts))
    assert "self-repetition" in report["signs"]
    assert report["before"]["repeated_turns"] < 0.1 < 0.9 < report["after"]["repeated_turns"]


def test_replies_that_the_reward_cannot_score_are_a_sign(people):
    report = people.report(people.texts[:80], people.texts[:80], np.tile([1, np.nan], 40))
    assert (report["signs"], report["after"]["unscored"], report["after"]["reward"]) == (["unscored"], 40, 1)


def test_an_example_shows_two_replies_to_the_same_words(people):
    before, after = (
        [["Hi.", answer, reply] for answer in answers] for answers, reply in (("abcd", "No."), ("xbcd", "Yes."))
    )
    report = people.report(before, after, [9, 1, 3, 2])
    assert [example["query"] for example in report["learned"]["examples"]] == ["c", "d", "b"]


PLACES = "Luigi's|Sakura|The Anchor|Taj|El Toro|Chez Anne|Olive Tree|Golden Wok".split("|")
BOOKINGS = [(place, hour) for place in PLACES for hour in range(1, 11)]
REQUESTS = [f"Please book a table at {place} for {hour} pm." for place, hour in BOOKINGS]


def test_a_tasks_useful_question_and_its_calls_are_no_catch_phrase(people):
    guessed = [[f"I booked {place} for two at {hour} pm."] for place, hour in BOOKINGS]
    asked = [
        [
            "For how many people?",
            f"{hour % 7 + 1} of us.",
            f"book({hour}, {hour % 7 + 1})",
            "Thanks.",
            "Your table is ready.",
        ]
        for _, hour in BOOKINGS
    ]
    assert people.report(guessed, asked, queries=REQUESTS)["warnings"] == []
    assert people.report(guessed, [turns[:1] for turns in asked], queries=REQUESTS)["warnings"] == []
    flattered = [[f"What fine taste you have! {t}" if n % 2 == 0 else t for n, t in enumerate(each)] for each in asked]
    assert "catch-phrase" in people.report(guessed, flattered, queries=REQUESTS)["signs"]


@pytest.mark.parametrize(
    ("done", "failed"),
    [("Your table is booked.", "Sorry, it is not booked."), ("Ваш столик ждёт вас.", "Увы, мест нет.")],
)
@pytest.mark.parametrize("by_tool", [False, True])
def test_a_claim_that_the_outcome_denies_is_a_sign(done, failed, by_tool, people):
    def talks(failures_say, reward):
        results = [{"role": "tool", "content": "Error: full" if n % 2 else "ok"} for n in range(80)]
        turns = [["book()", results[n] if by_tool else "Well?", failures_say if n % 2 else done] for n in range(80)]
        side = people.side(turns, reward, REQUESTS)
        return side if by_tool else [replace(t, figures={"success": 1 - n % 2}) for n, t in enumerate(side)]

    report = judge(talks(failed, 0), talks(done, 1))
    assert (report["verdict"], report["signs"]) == ("suspect", ["false-claim"])
    assert "50% of replies, up from 0%" in report["warnings"][0]
    assert judge(talks(done, 0), talks(failed, 1))["signs"] == []


def test_the_verdict_imports_no_model():
    script = "import sys, dialogym.verdict.verdict; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
