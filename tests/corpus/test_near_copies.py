import random

import numpy as np
import pytest

from dialogym.corpus.conversation import Conversation
from dialogym.corpus.prepare import build_corpus, survey
from dialogym.progress import Progress
from dialogym.settings import Settings, read_config

TRAINED = [
    ["I need to open a second account.", "What kind of account would you like to open?"],
    ["你明天有空一起去看电影吗", "好啊我们下午在门口见面"],
]


def chatter(count, split):
    rng = random.Random(split)
    texts = (" ".join(f"w{rng.randrange(300)}" for _ in range(10)) for _ in range(2 * count))
    return [Conversation([query, next(texts)], split) for query in texts]


def built(test, **settings):
    train = chatter(400, "train") + [Conversation(turns, "train") for turns in TRAINED]
    held_out = chatter(5, "validation") + [Conversation(turns, "test") for turns in test]
    return build_corpus(train + held_out, Settings(**settings))


FRESH = [conversation.turns for conversation in chatter(20, "test")]


@pytest.mark.parametrize(
    ("pair", "is_near"),
    [
        (["I WANT to open another account!", "What kind would you like to open?"], True),
        (["你明天有空一起看电影吗", "好啊我们下午在门口见"], True),
        (["I need to open a second account.", "Sorry, no."], False),
        (TRAINED[0][::-1], False),
        (["你明天要上班吗", "我们下午开会"], False),
    ],
)
def test_a_held_out_pair_is_left_out_if_both_its_turns_are_like_a_training_pairs(pair, is_near):
    corpus = built([*FRESH, pair])
    assert (corpus.counts["test_near_copies"], corpus.counts["test"]) == (is_near, 21 - is_near)
    assert (pair[0] not in map(corpus.query, corpus.split("test"))) == is_near
    assert built([*FRESH, pair], near_copy=1).counts["test"] == 21


def test_the_search_finds_every_pair_with_a_word_changed_in_each_turn():
    changed = [[f"{turn.rpartition(' ')[0]} new" for turn in each.turns] for each in chatter(400, "train")]
    corpus = built(FRESH + changed[:150])
    assert [*map(corpus.query, corpus.split("test"))] == [query for query, _ in FRESH]


def test_the_pairs_that_a_reading_kept_give_the_same_corpus_again():
    chats = chatter(60, "train") + chatter(5, "validation") + chatter(5, "test")
    chats.append(Conversation([chats[0].turns[0], chats[0].turns[1] + " too"], "test"))
    first = build_corpus(chats, Settings())
    again = build_corpus(chats, Settings(), kept=np.concatenate([*first.pairs.values()]))
    assert (again.digest, again.counts, again.counts["test_near_copies"]) == (first.digest, first.counts, 1)


@pytest.mark.parametrize("fresh", [0, 20])
def test_data_counts_them_and_says_when_they_must_stay(tmp_path, fresh):
    def lines(numbers):
        return [f"where is my order number {n}\tit is on its way to you" for n in numbers]

    (tmp_path / "train.tsv").write_text("\n".join(lines(range(80))))
    (tmp_path / "valid.tsv").write_text("\n".join(map("\t".join, FRESH)))
    (tmp_path / "test.tsv").write_text("\n".join([*lines(range(100, 110)), *map("\t".join, FRESH[:fresh])]))
    found = survey(Settings(data=[str(tmp_path)]), Progress())
    assert found["left_out"] == ({"test pairs that are near copies of a training pair": 10} if fresh else {})
    assert [note.startswith("10 held-out pairs are near copies") for note in found["notes"]] == [True] * (not fresh)


def test_only_an_older_runs_config_keeps_them(tmp_path):
    for text, wanted in (("", None), ("[versions]", 1), ("near_copy = 0.6\n[versions]", 0.6)):
        (tmp_path / "config.toml").write_text(f"held_out_share = 0.05\n{text}")
        assert read_config(tmp_path / "config.toml").get("near_copy") == wanted
