"""A reward that applies to few queries."""

import json
import zlib

import numpy as np
import pytest

from dialogym.agents.cascade import Run
from dialogym.agents.lessons import TAUGHT, teach
from dialogym.agents.survey import Survey
from dialogym.agents.uptake import count_uptake
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.text import tokenize
from dialogym.corpus.transcripts import Transcript
from dialogym.envs.cascade_batch import CascadeBatch, Examples
from dialogym.progress import Progress
from dialogym.rewards.mix import Mix, parse_terms
from dialogym.runs.resources import Resources
from dialogym.settings import Settings, read_config


def maps_after_tea(episodes):
    return [
        "tea" in query and "maps" in reply for query, reply in zip(episodes.queries, episodes.responses, strict=True)
    ]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def surveyed(run, reward, progress=None, **settings):
    resources = Resources.open(run, device="cpu", **{"survey": 8} | settings)
    batch = CascadeBatch(Examples.of(resources.corpus, resources.neighbours, "train"), Mix(reward, resources))
    found = Survey(Run(resources, parse_terms(reward), None, progress or Progress()), batch).findings()
    examples = found.examples(batch.examples)
    queries = [*map(examples.corpus.query, examples.rows[:, 0])]
    taught = [(queries[example], examples.corpus.response(pair)) for example, pair in found.lessons]
    own = len(batch.examples)
    return [queries[example] for example in found.focus], taught, queries[:own], queries[own:]


def test_a_survey_finds_each_kind_of_query_and_its_replies(run):
    wanted = {"tea": "maps", "jazz": "dogs"}

    def pays(query, reply):
        return any(cue in query and word in reply for cue, word in wanted.items())

    focus, taught, every, varied = surveyed(run, lambda episodes: [*map(pays, episodes.queries, episodes.responses)])
    assert focus == [query for query in every if "tea" in query or "jazz" in query]
    assert len({*focus} & {query for query, _ in taught}) > 0.8 * len({*focus})
    assert all(pays(*lesson) for lesson in taught)
    # Some changes of a word take the cue away, and those queries have no lesson.
    assert 0 < len({*varied} - {query for query, _ in taught}) < len(varied) / 2


@pytest.mark.parametrize("lookup", ["__getitem__", "get"])
def test_a_reward_that_looks_its_queries_up_gets_lessons_for_those_alone(run, lookup):
    every = surveyed(run, "length")[2]
    find = getattr({query: "tea" in query for query in every}, lookup)

    def listed(episodes):
        return [
            bool(find(query)) and "maps" in reply
            for query, reply in zip(episodes.queries, episodes.responses, strict=True)
        ]

    focus, taught, _, varied = surveyed(run, listed)
    assert taught and {query for query, _ in taught} <= {*focus} and not varied


@pytest.mark.parametrize(
    ("elsewhere", "word", "note"), [(0, "refund", "will hardly be learned"), (None, "maps", "return 0")]
)
def test_a_survey_says_what_will_not_be_learned(run, elsewhere, word, note):
    def mine(episodes):
        pairs = zip(episodes.queries, episodes.responses, strict=True)
        return [word in reply if "tea" in query else elsewhere for query, reply in pairs]

    progress, notes = Progress(), []
    progress.note = notes.append
    surveyed(run, ["critic", mine], progress)
    assert note in " ".join(notes)


def test_uptake_by_hand():
    queries = ["tea?", "green tea?", "tea now?", "jazz?", "rain?", "snow?"]
    before, after = (
        [
            Transcript.of_reply(as_dialogue([query]), reply)
            for query, reply in zip(queries, replies.split(), strict=True)
        ]
        for replies in ("maps no no no no no", "maps maps no maps no yes")
    )
    assert count_uptake(Mix(maps_after_tea), ["old maps"], before, after) == {
        "queries": 3,
        "paid": [1, 2],
        "elsewhere": [0, 1],
        "commonest": ["maps", 2],
    }


def test_a_rare_penalty_gets_episodes_and_no_lessons(run):
    focus, taught, every, _ = surveyed(run, [(maps_after_tea, -1)])
    assert (focus, taught) == ([query for query in every if "tea" in query], [])


def test_a_penalty_elsewhere_makes_no_ordinary_reply_a_lesson(run):
    def is_rare(reply):
        return zlib.crc32(reply.encode()) % 27 == 0

    def only_after_tea(episodes):
        pairs = zip(episodes.queries, episodes.responses, strict=True)
        return [is_rare(reply) * (1 if "tea" in query else -1) for query, reply in pairs]

    focus, taught, *_ = surveyed(run, only_after_tea, survey=1, steps=10)
    assert focus and all("tea" in query for query in focus)
    assert taught and all(is_rare(reply) for _, reply in taught)


def test_no_lesson_is_one_that_the_whole_mix_dislikes(run):
    def against(episodes):
        return [-2 * ("maps" in reply) - len(reply) / 1e3 for reply in episodes.responses]

    focus, taught, *_ = surveyed(run, [maps_after_tea, against])
    assert focus
    assert not taught


@pytest.mark.parametrize(("settings", "most"), [({}, 384), ({"survey": 0}, 0)])
def test_a_reward_that_often_differs_meets_only_the_pilot(run, settings, most):
    asked = []

    def longer(episodes):
        asked.extend(episodes.responses)
        return [*map(len, episodes.responses)]

    assert surveyed(run, longer, **settings)[:2] == ([], [])
    assert len(asked) == most


def test_the_paper_and_older_runs_have_no_survey(tmp_path):
    (tmp_path / "old.toml").write_text('baseline = "none"\n[versions]')
    for chosen, survey in (
        ({}, 4),
        ({"recipe": "paper"}, 0),
        (read_config(tmp_path / "old.toml"), 0),
    ):
        assert Settings.resolve(chosen).survey == survey


def test_a_rare_reward_is_learned_where_it_applies(retrain, tmp_path):
    report = retrain(reward=["critic", (maps_after_tea, 5)], survey=1, steps=40, test_queries=200, edits=0)
    samples = lines(tmp_path / "out/samples.jsonl")

    tea = [each for each in samples if "tea" in each["query"]]
    others = [each for each in samples if not {"tea", "maps"} & {*tokenize(each["query"])}]

    def share(some, moment):
        return np.mean(["maps" in each[moment] for each in some])

    assert share(tea, "before") < 0.5 < share(tea, "after")
    assert share(others, "after") < 0.1
    rare = report["rare"]["maps_after_tea"]
    assert (rare["queries"], rare["paid"][1]) == (len(tea), round(len(tea) * share(tea, "after")))

    # A resumed run has the stored lessons, and does not ask the reward again.
    resources = Resources.open(tmp_path / "out", device="cpu")
    batch = CascadeBatch(Examples.of(resources.corpus, resources.neighbours, "train"), Mix(lambda episodes: 1 / 0))
    assert resources.folder.has(TAUGHT)
    assert teach(Run(resources, batch.reward.terms, None, Progress()), batch) is not None
    drawn = [*map(batch.examples.corpus.query, batch.examples.rows[:, 0])]
    assert np.mean(["tea" in query for query in drawn]) == pytest.approx(0.25, abs=0.01)


def test_a_language_model_takes_lessons(retrain, tiny, tmp_path):
    quick = {"steps": 2, "batch": 2, "test_queries": 4, "check_queries": 4, "edits": 0}
    retrain(reward=maps_after_tea, survey=100, generator=tiny.gpt2, lora_rank=2, **quick)
    losses = [row["loss"] for row in lines(tmp_path / "out/metrics.jsonl") if row["stage"].startswith("Imitate")]
    assert len(losses) == 1
    assert (tmp_path / "out" / TAUGHT / "model.json").is_file()
