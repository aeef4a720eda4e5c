import io

import gymnasium
import numpy as np
import pytest

from dialogym.corpus.transcripts import by_name, rewards_of
from dialogym.envs.conversations import Conversations
from dialogym.envs.negotiation.bargainer import Bargainer
from dialogym.envs.negotiation.game import Negotiation, points
from dialogym.envs.negotiation.messages import is_assent, listed, read_choice, read_offer, talk_of
from dialogym.envs.negotiation.tables import Table, all_tables, is_pareto, read_tables, rest_of, shares_of
from dialogym.envs.rollout import rollout
from dialogym.errors import DialogymError
from dialogym.experiments import chat
from dialogym.rewards.mix import Mix

SCENARIO = Table(counts=(1, 2, 3), values=(4, 0, 2), partner_values=(0, 2, 2))


def scripted(*texts, seen=None):
    left = list(texts)
    return lambda dialogues: (seen if seen is not None else []).extend(dialogues) or [left.pop(0)]


def started(partner=None, first="agent", **arguments):
    env = gymnasium.make("dialogym/Negotiation-v0", scenarios=[SCENARIO], partner=partner, first=first, **arguments)
    return env, *env.reset(seed=0)


def test_scenarios_follow_the_papers_rules():
    scenarios = all_tables()
    assert len(set(scenarios)) == len(scenarios) > 4000
    for counts, own, other in np.array(scenarios):
        assert 5 <= counts.sum() <= 7 and counts @ own == counts @ other == 10
        assert (own + other).all() and (own * other).any()


def test_the_papers_files_are_read(tmp_path):
    texts = {
        "selfplay.txt": "\ufeff1 4 2 0 3 2\r\n1 0 2 2 3 2\r\n\r\n",
        "data.txt": "1 4 2 0 3 2 YOU: 2 hats <eos> THEM: <selection> <eos> reward=no agreement agree 1 0 2 2 3 2",
        "val.txt": "<input> 1 4 2 0 3 2 </input> <dialogue> </dialogue> <partner_input> 1 0 2 2 3 2 </partner_input>",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8")
        assert read_tables(tmp_path / name) == [SCENARIO]
    assert read_tables(tmp_path) == [SCENARIO]
    for text, message in [
        ("1 4 2 0 3 2", "two lines"),
        ("1 4 2", "line 1"),
        ("1 4 2 0 3 2\n2 0 2 2 3 2", "counts differ"),
    ]:
        (tmp_path / "bad.txt").write_text(text)
        with pytest.raises(DialogymError, match=message):
            read_tables(tmp_path / "bad.txt")
    with pytest.raises(DialogymError, match="Cannot read"):
        read_tables(tmp_path / "absent.txt")


def test_a_division_is_pareto_optimal_if_the_agent_has_the_book_and_no_hat():
    best = [share for share in shares_of(SCENARIO.counts) if is_pareto(SCENARIO, share)]
    assert best == [(1, 0, balls) for balls in range(4)]


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("books=1 hats=0 balls=2", (1, 0, 2)),
        ("**Balls**: 2, **Book** = 1.", (1, 0, 2)),
        ('{"books": 1, "hats": 0, "balls": 2}', (1, 0, 2)),
        ("1, 0, 2", (1, 0, 2)),
        ("item0=1 item1=0 item2=2", (1, 0, 2)),
        ("I take a book, no hats and two balls", (1, 0, 2)),
        ("I take the book and the balls.", (1, 0, 3)),
        ("Nothing.", (0, 0, 0)),
        *[(text, None) for text in ("", "books=N", "books=2", "hats=-1", "balls=1.5", "hats=1 hats=2", "9" * 5000)],
        ("books=1 hats=12345678", None),
    ],
)
def test_a_choice_is_read_leniently(text, share):
    assert read_choice(text, SCENARIO.counts) == share


@pytest.mark.parametrize(
    ("text", "share"),
    [
        ("I'd like the book and two balls.", (1, 0, 2)),
        ("You can have the hats", (1, 0, 3)),
        ("i’ll give you one hat if i get the rest", (1, 1, 3)),
        ("Give me a ball, and you take everything else", (0, 0, 1)),
        ("2 balls for me, the book and the hats for you", (0, 0, 2)),
        ("I don't need the hats. The balls are mine.", (0, 0, 3)),
        ("I want everything", (1, 2, 3)),
        ("i just want the book the rest is yours", (1, 0, 0)),
        ("I need the book, hats and balls to you", (1, 0, 0)),
        ("Give the balls and a hat to me", (0, 1, 3)),
        ("I'll give you the hats in exchange for the balls and the book", (1, 0, 3)),
        ("I'll give you the hats and keep two balls", (0, 0, 2)),
        ("I get everything but the hats", (1, 0, 3)),
        ("Everything but the hats for me.", (1, 0, 3)),
        ("Take the hats and I will take the rest", (1, 0, 3)),
        ("How about one of each?", (1, 1, 1)),
        ("I take the book and we split the hats", (1, 1, 0)),
        ("No deal I need the book or no deal", (1, 0, 0)),
        ("I can't take the hats I need 2 basketballs", (0, 0, 2)),
        ("Hats are worthless to me. The balls, if that works for you? Thank you", (0, 0, 3)),
        ("books=1 hats=0 balls=2", (1, 0, 2)),
        ("I want 7 balls", None),
        ("Hello!", None),
    ],
)
def test_plain_offers_are_read(text, share):
    assert read_offer(text, SCENARIO.counts) == share


def test_an_answer_refers_to_the_offer_that_stands():
    answers = ["OK, the hats are yours", "Then I take the rest", "OK, but I get 2 balls", "I want the book", "Deal"]
    shares = [read_offer(text, SCENARIO.counts, standing=(1, 0, 1)) for text in answers]
    assert shares == [(1, 0, 1), (1, 0, 1), (0, 0, 2), (1, 0, 0), None]
    assert all(map(is_assent, ["Deal!", "sounds good", "No problem, that works", "ok"]))
    assert not any(map(is_assent, ["No deal", "Good morning", "That isn't fair", "What a bad deal", "Hm"]))


def test_the_bargainers_own_wording_is_read_for_every_division():
    for share in shares_of(counts := SCENARIO.counts):
        text = f"I take {listed(share)}, and you take {listed(rest_of(share, counts))}."
        assert read_offer(text, counts) == read_choice(text, counts) == share


def test_a_game_and_what_each_side_sees_of_it():
    seen = []
    env, text, info = started(
        scripted("The hats for me?", "Fine. <selection> secret", "hats=2 balls=1", seen=seen), "partner"
    )
    assert "1 book, 2 hats and 3 balls" in text and "book is worth 4" in text and text.endswith("The hats for me?")
    assert info["messages"].extras["values"] == (4, 0, 2) and "partner_values" not in info["messages"].extras
    text, reward, terminated, _, info = env.step("And a ball.")
    assert (reward, terminated, info["messages"].extras["choosing"]) == (0, False, True)
    assert text.startswith("Fine. <selection>\n\n") and "secret" not in text
    text, reward, terminated, _, info = env.step("books=1 hats=0 balls=2")
    assert (reward, terminated, info["partner_score"], info["agreed"], info["pareto"]) == (8, True, 6, True, True)
    assert [message["role"] for message in info["messages"]] == ["user", "assistant"] * 2
    assert talk_of(seen[-1]) == [(True, "The hats for me?"), (False, "And a ball."), (True, "Fine. <selection>")]
    assert [dialogue.extras["choosing"] for dialogue in seen] == [False, False, True]
    for dialogue in seen:
        assert dialogue.extras.keys() == {"counts", "values", "talk", "choosing"}
        assert dialogue.extras["values"] == (0, 2, 2) and "books=1" not in str(dialogue)


def test_nothing_is_scored_for_choices_that_clash_or_past_the_limit():
    env, *_ = started(scripted("books=1 hats=2 balls=1"))
    env.step("<selection>")
    assert env.step("books=1 hats=0 balls=2")[1:3] == (0, True)
    env, *_ = started(scripted("No.", "No."), turns=2)
    assert [env.step("Please?")[1:3] for _ in range(2)] == [(0, False), (0, True)]


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_the_agent_opens_if_the_partner_cannot():
    env, text, _ = started(scripted("", ""), "partner")
    assert text.endswith("You speak first.")
    assert env.step("Hello?")[1:4] == (0, False, True)


def test_no_text_raises():
    env, *_ = started(turns=3)
    pieces = [
        *"<selection> ² ٣ 7 -1 1.5 \u017fix 🐕 \0 {0} = : , I you for not rest no hats book item2".split(),
        " ",
        "\n",
        "9" * 5000,
    ]
    rng, games = np.random.default_rng(0), 0
    for _ in range(500):
        if env.step(str(rng.choice(["", " "])).join(pieces[n] for n in rng.integers(len(pieces), size=6)))[2]:
            games += 1
            env.reset()
    assert games >= 500 // 4


def test_the_bargainer_gives_way_slowly_and_keeps_its_word():
    env, *_ = started()
    greedy = [env.step("I want the book and all the balls.")[0] for _ in range(3)]
    assert greedy[0] == "That is too little for me. I take 2 hats and 2 balls, and you take 1 book and 1 ball."
    assert greedy[2] == "That is too little for me. I take 2 hats and 1 ball, and you take 1 book and 2 balls."
    assert env.step("OK")[0].startswith("Deal. I take 2 hats and 1 ball")
    assert env.step("books=1 balls=2")[1] == 8
    env.reset()
    env.step("I take everything. <selection>")
    assert env.step("books=1 hats=2 balls=3")[1] == 0


def test_two_bargainers_mostly_agree_and_the_seed_says_who_opens():
    games = Conversations(Negotiation, Mix(points))
    played = rollout(Bargainer(), games, games.rules.prompts(None, "")[::60][:60], range(60))
    assert 15 < sum("You speak first" in each.messages[0]["content"] for each in played) < 45
    rewards, figures = rewards_of(played), by_name(each.figures for each in played)
    agreed = figures["agreed"] == 1
    assert agreed.mean() > 0.7 and (rewards == figures["score"]).all()
    assert min(figures["score"][agreed].min(), figures["partner_score"][agreed].min()) >= 5
    assert (np.isnan(figures["pareto"]) == ~agreed).all()


def test_a_person_plays_through_chat(monkeypatch, capsys):
    env = gymnasium.make("dialogym/Negotiation-v0")
    opening, info = env.reset(seed=1)
    typed = "I take nothing.\n\nNothing\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    chat.main(["--env", "Negotiation-v0", "--seed", "1"])
    game, _ = capsys.readouterr().out.split("A new game begins.")
    assert game.startswith(opening) and f"Deal. I take {listed(info['messages'].extras['counts'])}" in game
    assert "Your points: 0. The other person's: 10." in game


@pytest.mark.parametrize(
    ("turns", "answer", "spoken"),
    [
        (["The book?", "<selection>", "1 0 0"], "Fine.", ["The book?"]),
        (["The book?", "Good. <selection>", "1 0 0"], "Fine.", ["The book?", "Good."]),
        (["The book?", "1 0 0"], "Fine. <selection>", ["The book?"]),
        (["The book?", "Please?"], "No.", ["The book?", "Please?"]),
    ],
)
def test_the_choice_and_the_selection_are_not_speech(turns, answer, spoken):
    game = Negotiation("agent")
    game.begin(game.prompts([SCENARIO], "")[0], 0, 2)
    for text in [turns[0], answer, *turns[1:], "0 2 3"]:
        game.add_turn(text)
    assert game.ending
    assert [one["content"] for one in game.speech(game.messages) if one["role"] == "assistant"] == spoken
