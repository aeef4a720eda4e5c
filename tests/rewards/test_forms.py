"""The forms that a reward may take: arguments in its name, `async`, None, dialogues and extras."""

import asyncio
import functools
import json
import math

import gymnasium
import pytest

from dialogym import DialogymError, Episodes
from dialogym.corpus.prompts import read_prompts
from dialogym.plugins import split_names
from dialogym.rewards.mix import Mix, parse_terms, try_reward

EPISODES = {"queries": ["a", "b"], "responses": ["great, x=1", "poor"]}
MINE = """
def has(episodes, word, worth=1):
    return [worth * (word in response) for response in episodes.responses]
class Has:
    def __init__(self, words):
        self.words = words
    def __call__(self, episodes):
        return [sum(word in response for word in self.words) for response in episodes.responses]
"""


def has(episodes, word):
    return [word in response for response in episodes.responses]


@pytest.fixture(autouse=True)
def _mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("spec", "wanted"),
    [
        ('mine.py:has(word="great")=0.5', [0.5, 0]),
        ("mine.py:has( word = ', x=1', worth=-2 )", [-2, 0]),
        ('mine.py:Has(words=["o", "r", "):"])', [1, 2]),
        ("length(target=4)=2", [2, 0.5]),
    ],
)
def test_a_name_carries_arguments_and_is_stored_with_them(spec, wanted):
    for name in (spec, parse_terms(spec)[0].spec):
        assert Mix(name)(Episodes(**EPISODES)).tolist() == wanted


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mine.py:has(word=great)", "put texts in quotes"),
        ('mine.py:has(word=open("made", "w"))', "plain value"),
        ('mine.py:has("great")', "as a keyword"),
        ('mine.py:has(word="great"', "Cannot read the arguments"),
        ('mine.py:has(wrod="great")', "Its arguments are word, worth"),
        ('mine.py:has(word="a", api_key="placeholder-123")', "looks like a secret"),
        ("length(goal=3)", "It takes target"),
        ("judge", "Its arguments are model, rubric"),
    ],
)
def test_bad_arguments_are_refused_and_never_run(tmp_path, spec, message):
    with pytest.raises(DialogymError, match=message) as raised:
        parse_terms(spec)
    assert "placeholder" not in str(raised.value)
    assert not (tmp_path / "made").exists()


def test_a_list_of_names_is_not_split_within_arguments():
    assert split_names('a(x=",)", y=[1, 2]),b=2', ",") == ['a(x=",)", y=[1, 2])', "b=2"]


def test_partials_go_by_their_functions_names_and_cannot_be_loaded_again():
    terms = parse_terms([functools.partial(has, word="great"), "length", functools.partial(math.dist, [])])
    assert [term.name for term in terms] == ["has", "length", "dist"]
    assert "great" not in terms[0].spec
    with pytest.raises(DialogymError, match="Pass it from Python again"):
        parse_terms(terms[0].spec)


def test_an_async_reward_keeps_one_loop():
    loops = set()

    async def slow(episodes):
        loops.add(asyncio.get_running_loop())
        return await asyncio.gather(*(asyncio.sleep(0, len(text)) for text in episodes.responses))

    assert [Mix(slow)(Episodes(**EPISODES)).tolist() for _ in range(2)] == [[10, 4]] * 2
    assert len(loops) == 1


@pytest.mark.parametrize(("weight", "wanted"), [(2, [math.nan, 7]), (0, [1, 1])])
def test_none_leaves_an_episode_unscored_unless_its_term_only_watches(weight, wanted):
    mix = Mix([lambda episodes: [1, 1], (lambda episodes: [None, 3], weight)])
    assert mix(Episodes(**EPISODES)).tolist() == pytest.approx(wanted, nan_ok=True)


def test_dialogues_and_fields_stand_for_each_other():
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    episodes = Episodes(dialogues=[messages], extras={"topic": ["tea"]})
    assert (episodes.contexts, episodes.queries, episodes.extras) == (
        [["user", "assistant"]],
        ["user"],
        {"topic": ["tea"]},
    )
    assert episodes.dialogues == [messages]
    plain = Episodes(contexts=episodes.contexts, queries=episodes.queries, responses=episodes.responses)
    assert plain.dialogues == [messages[1:]]


def test_a_missing_reference_or_column_is_found_before_training():
    prompts = read_prompts([*({"prompt": f"Say {n}", "reference": "ok"} for n in range(9)), {"prompt": "Hi", "age": 3}])
    with pytest.raises(DialogymError, match=r"bleu cannot be computed.* 1 of the 10 prompts have none, such as 'Hi'"):
        try_reward(Mix("bleu"), prompts)
    with pytest.raises(DialogymError, match="1 of the 10 prompts have none"):
        gymnasium.make("dialogym/Chat-v0", prompts=prompts, reward="bleu")
    with pytest.raises(DialogymError, match="The columns are reference, age"):
        try_reward(Mix(lambda episodes: episodes.extras["Age"]), prompts)
    try_reward(mix := Mix(lambda episodes: episodes.extras["age"]), prompts)
    assert mix(Episodes(**EPISODES)).isnan().all()  # a batch in which no prompt has the column


def test_the_cascade_trains_on_the_scored_episodes_and_counts_the_others(retrain, tmp_path):
    def halves(episodes):
        episodes.training.log("step", episodes.training.step)
        return [None if n % 2 else 5 + len(text) / 1000 for n, text in enumerate(episodes.responses)]

    report = retrain(reward=halves, samples=4)
    assert (report["after"]["unscored"], round(report["after"]["reward"])) == (15, 5)
    rows = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    logged = [(row["unscored"], round(row["reward"]), row["logged/step"]) for row in rows if "tied_groups" in row]
    assert logged == [(0.5, 5, step) for step in range(3)]
