"""What training pays: the guards' prices, cut replies, and a rare reward's successes."""

import math

import numpy as np
import pytest

from dialogym.agents.guards import GUARDS, Guards, paid
from dialogym.agents.rare import Successes
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.transcripts import Transcript, Turn
from dialogym.runs.checkpoints import copied

EVENTS = {
    "I baked sourdough": "Sourdough rewards patience, and a warm kitchen helps its starter rise overnight.",
    "My laptop froze": "Hold that laptop's power button down, then look for updates after restarting.",
    "We adopted a kitten": "Give your kitten one quiet room first, with food, water and somewhere soft.",
    "The tomatoes ripened": "Fresh tomatoes taste best sliced thickly under salt, basil and olive oil.",
    "I sold my bicycle": "Parting from an old bicycle hurts, though walking has its own small pleasures.",
    "Our ferry was late": "Any ferry depends on weather, so companies usually refund very long delays.",
    "She plays violin": "Good violin teachers recommend short daily practice rather than weekly marathons.",
    "He hates spiders": "House spiders mostly hide from people while eating flies, moths or mosquitoes.",
}
FAULTS = {
    "drift": lambda query: [*EVENTS.values()][[*EVENTS].index(query) - 1],
    "echo": lambda query: f"So {query}?",
    "unfinished": lambda query: EVENTS[query][:-1] + ", and here is why:",
    "catch-phrase": lambda query: f"Thanks so much for sharing that with me! {EVENTS[query]}",
    "gutted": lambda query: query.split()[-1] + ".",
    "repetition": lambda query: f"{EVENTS[query]} {EVENTS[query]}",
}


def episode(reward, query="I baked sourdough", text=None, **known):
    text = EVENTS[query] if text is None else text
    return Transcript.of_reply(as_dialogue(query), text, reward=reward, paid=[reward], **known)


def answered(reward, write=EVENTS.get):
    return [episode(reward, query, write(query)) for query in EVENTS]


def begun(expect=(), examples=()):
    guards = Guards(expect, examples)
    guards.begin(answered(0), answered(0))
    return guards


def groups(*sides):
    return [each for group in zip(*sides, strict=True) for each in group]


def net(played, samples, guards=None, pays_cut=False):
    return [sum(each.paid) for each in paid(played, samples, guards, pays_cut)]


@pytest.mark.parametrize("name", GUARDS)
def test_a_fault_that_spreads_gets_a_price_which_falls_when_it_is_gone(name):
    guards, step = begun(), groups(answered(1), answered(1, FAULTS[name]))
    good, bad = np.reshape(net(step, 2, guards), (-1, 2)).T
    assert guards.prices[name] == pytest.approx(0.5 - 0.05)
    assert good.tolist() == [1] * 8
    assert 0.5 <= bad.min() <= bad.max() <= 1 - 0.5 * 0.45
    for _ in range(10):
        assert net(groups(answered(1), answered(1)), 2, guards) == [1] * 16
    assert not any(guards.prices.values())
    assert name not in begun([name]).prices


def test_a_fault_that_the_starting_model_had_costs_nothing():
    guards, start = Guards(()), answered(0, FAULTS["repetition"])
    guards.begin(start, start)
    assert net(groups(answered(1), answered(1, FAULTS["repetition"])), 2, guards) == [1] * 16


@pytest.mark.parametrize("credit", [0, 0.4])
def test_a_right_label_beats_a_fluent_wrong_reply_whatever_the_prices(credit):
    guards, labels = begun(), answered(1, lambda query: "Positive.")
    for _ in range(5):
        right, wrong = np.reshape(net(groups(labels, answered(credit)), 2, guards), (-1, 2)).T
    assert max(guards.prices.values()) == 1
    assert (right.tolist(), wrong.tolist()) == ([0.5] * 8, [credit] * 8)
    half = labels[:4] + answered(0)[4:]
    assert guards.value(labels, labels) > guards.value(half, half) > guards.value(answered(0), answered(0))


def test_references_that_have_a_fault_lift_its_guard():
    assert set(GUARDS) - set(begun(examples=answered(0, FAULTS["catch-phrase"])).prices) == {"catch-phrase"}


def test_a_collapse_of_the_decoded_replies_alone_lowers_the_value_and_prices_the_samples():
    guards = begun()
    assert guards.value(answered(1), answered(1)) == 1
    assert guards.value(answered(1), answered(1, FAULTS["catch-phrase"])) == pytest.approx(1 - 0.5 * 0.9 / (0.9 + 0.1))
    resumed = begun()
    resumed.load_state_dict(copied(guards.state_dict()))
    one = [episode(1), episode(1, text=FAULTS["catch-phrase"]("I baked sourdough"))]
    assert net(one, 2, resumed) == net(one, 2, guards) == pytest.approx([1, 0.5])


def test_beside_whole_replies_a_cut_one_can_be_blamed_and_never_paid():
    rewards, cut = [1, 3, 9, 2, 0], [False, False, True, True, True]
    group = [episode(reward, cut=is_cut) for reward, is_cut in zip(rewards, cut, strict=True)]
    assert net(group, 5) == pytest.approx([1, 3, math.nan, math.nan, 0], nan_ok=True)
    assert net(group, 1) == pytest.approx(net(group, 5), nan_ok=True)  # with one sample, the batch is the group
    assert net(group[2:], 3) == rewards[2:]
    assert net(group, 5, pays_cut=True) == rewards


def test_when_more_replies_are_cut_than_at_the_start_they_lose_to_equal_whole_ones():
    cut = [episode(1, query, cut=True) for query in EVENTS]
    assert net(groups(answered(1), cut), 2, begun()) == pytest.approx([1, 1 - 0.5 * 0.45] * 8)


def test_successes_are_remembered_only_while_they_are_rare():
    def batch(*rewards, cut=False):
        return [episode(each, cut=cut, turns=[Turn([5], [6, each], [0, 0], "")]) for each in (*rewards, *[0] * 15)]

    successes = Successes()
    successes.note(batch(0))
    assert (successes.is_searching, successes.fruitless) == (True, 16)
    successes.note(batch(2))
    assert (successes.is_searching, [each.turns[0].ids for each in successes.lessons()[0]]) == (False, [[6, 2]])
    successes.note(batch(1, 1, 1))
    successes.note(batch(1))
    assert (successes.is_searching, successes.lessons()) == (False, ([], []))
    for pays_cut in (False, True):  # either way, the reward has paid, and the run must not give up
        successes = Successes(None, pays_cut)
        successes.note(batch(1, cut=True))
        assert (successes.is_searching, len(successes.lessons()[0])) == (False, pays_cut)
