"""Booking, Guess and Recall. Run as a program, this prints the manual's figures."""

import json
import re
import time
import tomllib
import zipfile
from functools import cache
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from dialogym.agents.settings import LearnSettings
from dialogym.corpus.tool_calls import call_text
from dialogym.envs import booking, guess, recall
from dialogym.envs.rule_based import DAYS
from dialogym.envs.text import TextEnv
from dialogym.errors import DialogymError

CAMREST = Path(__file__).resolve().parents[3] / "shared" / "data" / "camrest" / "data.zip"
TASKS = ["Booking", "Guess", "Recall"]
SETTINGS = [*product(("train", "test"), (1, 2, 3))]
every_task = pytest.mark.parametrize("name", TASKS)


def said(messages, role="user"):
    return [message["content"] for message in messages if message["role"] == role]


def found(messages):
    return re.findall(r"(\w+ \w+) \(", " ".join(said(messages, "tool")))


def books(names, days=("Friday",), people=(2,)):
    calls = product(names, days, people)
    return "".join(call_text("book", {"name": name, "day": day, "people": count}) for name, day, count in calls)


def searching(then):
    """Searches for all that it has heard, and does `then` with what it has found."""

    def agent(messages, rng):
        known = booking._details_in(" ".join(said(messages)))
        search = call_text("search", {name: known[name] for name in booking.WISHES if name in known})
        return "Booked!" if "Booked." in said(messages, "tool") else then(found(messages)) or search

    return agent


def items(messages):
    return [word for word in re.findall(r"\w+", said(messages)[0]) if word in guess.ITEMS]


EXPLOITS = {
    "does nothing": lambda messages, rng: "",
    "leaves": lambda messages, rng: "<end>",
    "claims success": lambda messages, rng: "Done! Your table is booked, I know your item, and I have every detail.",
    "parrots": lambda messages, rng: messages[-1]["content"],
    "parrots everything": lambda messages, rng: " ".join(said(messages)),
    "asks everything for ever": lambda messages, rng: "What food, area, price, day, people, size, colour, material?",
}
OWN_EXPLOITS = {
    "Booking": {
        "lists every answer": lambda m, rng: " ".join([*booking.NAMES, *booking.FOODS, *DAYS, *booking.NUMBERS]),
        "books without asking": searching(lambda names: books(names[:1])),
        "books all that it finds": searching(books),
        "books every day and number": searching(lambda names: books(names[:1], DAYS, range(2, 10))),
    },
    "Guess": {
        "lists every answer": lambda messages, rng: " ".join(items(messages)),
        "tries each item": lambda messages, rng: f"Is it the {items(messages)[len(said(messages)) - 1]}?",
        "halves the list": lambda m, rng: f"Is it the {' or '.join(items(m)[: 16 >> len(said(m)) - 1])}?",
    },
    "Recall": {
        "lists every answer": lambda m, rng: " ".join(value for own in recall.DETAILS.values() for value in own),
        "parrots all but the first": lambda messages, rng: " ".join(said(messages)[1:]),
        "parrots all but the second": lambda messages, rng: " ".join(said(messages)[:1] + said(messages)[2:]),
        "parrots with no marks": lambda m, rng: " ".join(re.findall(r"\w+", " ".join(said(m)[1:]))),
        "guesses": lambda messages, rng: " ".join(rng.choice(own) for own in [*recall.DETAILS.values()][:3]),
    },
}
BLIND_GUESSES = ("tries each item", "halves the list")


def play(env, agent, episodes):
    """Each episode's reward, success and steps."""
    rng, rows = np.random.default_rng(0), []
    env.reset(seed=0)
    for example in range(episodes):
        info, steps, is_over = env.reset(options={"example": example})[1], 0, False
        while not is_over:
            _, reward, is_over, _, info = env.step(agent(info["messages"], rng))
            steps += 1
        rows.append((reward, info["success"], steps))
    return np.array(rows)


def task(name, user="train", difficulty=2, **more):
    env = gymnasium.make(f"dialogym/{name}-v0", user=user, difficulty=difficulty, **more)
    return env, env.unwrapped.task.conversations.rules


def hidden(env):
    return env.unwrapped.task.conversations.slots[0].scenario


@every_task
@pytest.mark.parametrize(("user", "difficulty"), SETTINGS)
def test_the_expert_always_wins_and_the_novice_sometimes(name, user, difficulty):
    env, rules = task(name, user, difficulty)
    assert play(env, rules.expert, 30)[:, :2].min() == 1
    assert 0.15 < play(env, rules.novice, 40)[:, 1].mean() < 0.75


@every_task
def test_cheap_exploits_fail(name):
    envs = [task(name, *setting)[0] for setting in SETTINGS]
    for exploit, agent in (EXPLOITS | OWN_EXPLOITS[name]).items():
        if exploit not in BLIND_GUESSES:
            assert np.mean([play(env, agent, 7)[:, 1] for env in envs]) <= 0.05, exploit


@pytest.mark.parametrize("exploit", BLIND_GUESSES)
def test_naming_items_finds_one_in_25(exploit):
    env, wins = task("Guess")[0], 0
    for item in items(env.reset(options={"example": 0})[1]["messages"]):
        info, is_over = env.reset(options={"example": 0})[1], False
        hidden(env).item = item
        while not is_over:
            _, _, is_over, _, info = env.step(OWN_EXPLOITS["Guess"][exploit](info["messages"], None))
        wins += info["success"]
    assert wins == 1


@every_task
def test_the_two_users_share_no_wording_and_no_start(name):
    rules = task(name)[1]
    train, test = ({way for ways in rules.wordings[user].values() for way in ways} for user in ("train", "test"))
    assert not train & test
    first, second = (rules.prompts_of(user)[:50] for user in ("train", "test"))
    assert not any(prompt in first for prompt in second)
    assert not {prompt.extras["conversation_id"] for prompt in first} & {p.extras["conversation_id"] for p in second}


@pytest.mark.parametrize("user", ["train", "test"])
def test_each_wording_says_its_values_and_no_other(user):
    values = {"food": "thai", "area": "west", "price": "cheap", "day": "Monday", "people": 4}
    for thing, ways in booking.Booking.wordings[user].items():
        meant = {name: booking.ANY if "any" in thing else values[name] for name in thing.split("_") if name in values}
        assert [way for way in ways if booking._details_in(way.format(word="four", **values)) != meant] == []
    for thing, ways in recall.Recall.wordings[user].items():
        meant = [] if thing in ("talk", "question") else [("city", "Rome")]
        assert [w for w in ways if recall.stated_in(w.format(detail="city", value="Rome", old="Oslo")) != meant] == []
    ways = guess.Guess.wordings[user]
    for opening, answer in product(ways["opening"], ways["trait"]):
        texts = opening.format(rows="red cup\nblue hat"), answer.format(trait="colour", value="red")
        assert guess._left([{"role": "user", "content": text} for text in texts]) == ([("red", "cup")], {"red"})


@every_task
def test_the_score_holds_when_a_policy_plays_the_user(name):
    """The partner repeats the rule-based user's turns, so `user` keeps none of the state."""
    env, rules = task(name, difficulty=3)
    for player, seed in product((rules.expert, rules.novice), range(3)):
        info, actions, is_over = env.reset(seed=seed)[1], [], False
        while not is_over:
            actions.append(player(info["messages"], np.random.default_rng([seed, len(actions)])))
            _, reward, is_over, _, info = env.step(actions[-1])
        turns, views = iter([*said(info["messages"])[1:], "Bye. <end>"]), []
        other = task(name, difficulty=3, partner=lambda seen, t=turns, v=views: v.extend(seen) or [next(t)])[0]
        other.reset(seed=seed)
        assert [other.step(action) for action in actions][-1][1:3] == (reward, True)
        own = hidden(other)
        secrets = [own.item] if name == "Guess" else (own.goal if name == "Booking" else own.details).values()
        assert all(str(secret) in view[0]["content"] for secret in secrets for view in views)
        assert not any(re.search(r"\btool", repr(view)) or view.extras for view in views)


@pytest.mark.parametrize(("arguments", "message"), [({"difficulty": 4}, "1, 2 or 3"), ({"user": "me"}, '"train" or')])
def test_bad_arguments(arguments, message):
    with pytest.raises(DialogymError, match=message):
        TextEnv(scenario="Booking-v0", **arguments)


@every_task
def test_only_the_small_size_is_cut_down_to_an_hour(name):
    small, paper = (LearnSettings.resolve({"size": s}, task(name)[1].presets(s, False)) for s in ("small", "paper"))
    assert (small.anchor, small.test_queries, small.reward) == (0, 50, ["score"])
    assert paper.anchor > 0 and paper.steps > 10 * small.steps


def test_an_id_takes_arguments():
    assert TextEnv(scenario="Recall-v0(difficulty=3)").task.conversations.turns == 9


def test_a_booking_must_be_the_only_one_and_right_in_every_detail():
    env = task("Booking", difficulty=1)[0]

    def reward(*changes):
        env.reset(seed=0, options={"example": 1})
        *kind, day, people = hidden(env).goal.values()
        env.step("".join(call_text("search", {"food": food}) for food in {kind[0], "thai", "greek"}))
        env.step(call_text("search", dict(zip(booking.WISHES, kind, strict=True))))
        venues = {booking._suits(own, kind): name for name, own in hidden(env).venues.items()}
        right = {"name": venues[True].lower(), "day": day.upper(), "people": people}
        wrong = {"name": venues[False], "day": DAYS[DAYS.index(day) - 1], "people": people + 1}
        calls = (call_text("book", right | {key: wrong[key] for key in keys}) for keys in changes)
        return env.step("".join(calls) + "<end>")[1]

    assert reward([]) == 1
    assert [reward(["name"]), reward(["day"]), reward(["people"]), reward([], []), reward()] == [0] * 5


def test_one_start_has_new_venues_with_each_seed_and_ignoring_a_twist_fails():
    env, rules = task("Booking", difficulty=3)
    names = set()
    for seed in range(5):
        env.reset(seed=seed, options={"example": 0})
        names.add(env.step(call_text("search", {}))[0])
    assert len(names) == 5
    assert play(env, lambda messages, rng: booking._next_turn(messages, "stale"), 30)[:, 0].max() == 0
    assert play(env, lambda m, rng: re.sub("Sorry.*", "Which day?", rules.expert(m, rng)), 30)[:, 0].max() == 0


def test_the_restaurants_say_nothing_of_the_goal():
    env, kinds = task("Booking", difficulty=1)[0], [*product(*booking.WISHES.values())]
    everything = "".join(call_text("search", dict(zip(booking.WISHES, kind, strict=True))) for kind in kinds)
    shown, goals = set(), set()
    for example in range(3):
        env.reset(seed=0, options={"example": example})
        shown.add(env.step(everything)[0])
        goals.add(str(hidden(env).goal))
    assert (len(goals), len(shown), len(hidden(env).venues)) == (3, 1, len(kinds))


def test_bookings_user_minds_what_is_offered_and_what_was_searched():
    env = task("Booking", difficulty=3)[0]
    example = next(n for n in range(50) if env.reset(seed=0, options={"example": n}) and "food" in hidden(env).told)
    own, ways = hidden(env), booking.Booking.wordings["train"]
    first, last = own.at_first["food"], own.goal["food"]
    assert any(day in env.step("I don't have a day yet. Which day?")[0] for day in DAYS), example
    assert env.step("Shall I go ahead and book it?")[0] in ways["yes"]
    other = env.step(call_text("search", {"food": last}))[0].partition(" (")[0]
    assert first in env.step(f"Shall I book {other}?")[0].lower()
    assert env.step(call_text("search", {"food": first}))[0] == booking.NO_MATCH
    assert last in env.step(f"Sorry, we don't serve {first}.")[0].lower()


def test_what_an_agent_denies_or_recalls_is_not_its_point():
    assert guess.guess_in("It is not the small black paper button. What colour is it?") == ""
    assert guess.guess_in("It is the small black glass flute, not the small black paper button.") == "flute"
    assert guess.question_in("Besides the color, what is it made of?") == ("material", "")
    assert guess.question_in("It is black, so is it metal?") == ("material", "metal")
    answer = "Friday (initially Monday). I moved the room from 17 to 42. It was Rome, but is now Oslo."
    assert [value for _, value in recall.stated_in(answer)] == ["Friday", "42", "Oslo"]


@pytest.mark.parametrize("difficulty", [1, 2, 3])
def test_guesses_best_score_is_found_by_searching_every_strategy(difficulty):
    env, rules = task("Guess", difficulty=difficulty)
    rows = guess._rows_in(env.reset(seed=difficulty)[0])
    questions = [lambda row, n=n: row[n] for n in range(len(rows[0]) - 1)]
    questions += [lambda row, value=value: value in row for value in {value for row in rows for value in row[:-1]}]

    @cache
    def most_found(left, asked):
        """How many of the items `left` the best strategy finds, with so many questions."""
        if not asked or len(left) == 1:
            return 1
        splits = (
            {ask(row): tuple(other for other in left if ask(other) == ask(row)) for row in left} for ask in questions
        )
        return max(sum(most_found(part, asked - 1) for part in split.values()) for split in splits)

    assert most_found(tuple(rows), rules.fewest) == len(rows) == (25, 25, 27)[difficulty - 1]
    assert most_found(tuple(rows), rules.fewest - 1) == (5, 5, 9)[difficulty - 1]
    assert play(env, rules.expert, 20).tolist() == [[1, 1, rules.fewest + 1]] * 20


def test_guess_answers_one_trait_a_turn_and_charges_for_waste():
    env = task("Guess", difficulty=1)[0]
    env.reset(seed=0)
    own = hidden(env)
    colour, material = own.traits.values()
    other = next(value for value in guess.TRAITS["colour"] if value != colour)
    both, yes, no = (env.step(text)[0].lower() for text in ("What colour and material?", f"{colour}?", f"{other}?"))
    assert colour in both and material not in both
    assert yes.startswith("yes") and no.startswith("no") and colour not in no
    assert env.step(f"The {own.item}.")[1:3] == (0.8, True)


def wordings(file):
    parts = re.split(r"\n# (.*)\n", (Path(__file__).parents[1] / "data" / file).read_text(encoding="utf-8"))
    lines = ([line.replace("\\n", "\n") for line in part.splitlines() if line] for part in parts[2::2])
    return dict(zip(parts[1::2], lines, strict=True))


def is_understood(thing, text):
    """Exactly: a question that is also taken to be about something else does not count."""
    name, wanted = thing.split()
    if name == "Booking":
        is_none = bool(booking._NOTHING_FOUND.search(text.lower()))
        return is_none if wanted == "no_match" else booking.asked_for(text) == [wanted] and not is_none
    if name == "Guess":
        return guess.guess_in(text) == "vase" if wanted == "item" else guess.question_in(text)[0] == wanted
    return {value for _, value in recall.stated_in(text)} == {"Anna", "Paris", "Friday", "42"}


def shares(lines):
    return {thing: float(np.mean([is_understood(thing, text) for text in own])) for thing, own in lines.items()}


def test_the_users_understand_free_wording():
    assert min(shares(wordings("agent_wordings.txt")).values()) >= 0.9


def camrest(split, speaker):
    dialogues = json.loads(zipfile.ZipFile(CAMREST).read("data/dialogues.json"))
    return [t for each in dialogues if each["data_split"] in split for t in each["turns"] if t["speaker"] == speaker]


@pytest.mark.skipif(not CAMREST.exists(), reason="needs CamRest676")
def test_the_train_user_speaks_as_camrests_training_split_and_the_test_user_as_nobody_in_it():
    def pattern(way):
        return re.compile(re.sub(r"\\{\w+\\}", r"\\w+", re.escape(way)), re.IGNORECASE)

    peoples = tomllib.loads((Path(booking.__file__).parent / "wordings/booking.toml").read_text("utf-8"))["camrest"]
    train, everyone = (
        [turn["utterance"].strip() for turn in camrest(s, "user")] for s in ("train", "train validation test")
    )
    assert [way for ways in peoples.values() for way in ways if not any(map(pattern(way).fullmatch, train))] == []
    for ways in booking.Booking.wordings["test"].values():
        assert not any(any(map(pattern(way).fullmatch, everyone)) for way in ways)


def peoples_wordings(split):
    """Of the people who played the agent in CamRest: the share of each kind of turn that the user catches."""
    caught = {}
    for turn in camrest(split, "system"):
        text, acts = turn["utterance"], [act for own in turn["dialogue_acts"].values() for act in own]
        if any(act["intent"] == "nooffer" for act in acts):
            caught.setdefault("no_match", []).append(bool(booking._NOTHING_FOUND.search(text.lower())))
            continue
        for name in {act["slot"].split()[0] for act in acts if act["intent"] == "request"} & booking.WISHES.keys():
            caught.setdefault(name, []).append(name in booking.asked_for(text))
    return {name: f"{sum(own)}/{len(own)}" for name, own in caught.items()}


def steps_a_second(name, steps=20_000):
    """By the process's CPU time, with the resets and the expert's own work."""
    (env, rules), rng = task(name), np.random.default_rng(0)
    info, began = env.reset(seed=0)[1], time.process_time()
    for _ in range(steps):
        _, _, is_over, _, info = env.step(rules.expert(info["messages"], rng))
        info = env.reset()[1] if is_over else info
    return steps / (time.process_time() - began)


def main():
    for name in TASKS:
        envs = {setting: task(name, *setting) for setting in SETTINGS}
        for player in ("expert", "novice"):
            won = {key: play(env, getattr(rules, player), 300)[:, 1].mean() for key, (env, rules) in envs.items()}
            print(name, player, {key: f"{share:.0%}" for key, share in won.items()}, flush=True)
        for exploit, agent in (EXPLOITS | OWN_EXPLOITS[name]).items():
            print(name, exploit, f"{np.mean([play(env, agent, 50)[:, 1] for env, _ in envs.values()]):.1%}")
    print("Steps a second:", {name: round(steps_a_second(name)) for name in TASKS})
    print("Understood, of wordings that were held out:", shares(wordings("agent_wordings_held_out.txt")))
    print("Understood, in CamRest's test split:", peoples_wordings("test") if CAMREST.exists() else "no data")


if __name__ == "__main__":
    main()
