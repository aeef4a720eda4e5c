import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from dialogym.corpus import retrieval
from dialogym.corpus.cache import cached_corpus
from dialogym.corpus.conversation import Conversation
from dialogym.corpus.corpus import NOTHING, SPLITS
from dialogym.corpus.prepare import SplitCorpus, build_corpus
from dialogym.corpus.readers import read_conversations
from dialogym.corpus.retrieval import Index, QueryRetriever, SimilarTurns, Words, find_neighbours
from dialogym.corpus.splits import without_dialogues
from dialogym.corpus.text import Vocabulary, fingerprint, jaccard, tokenize
from dialogym.errors import DialogymError
from dialogym.progress import Progress
from dialogym.settings import Settings


def numbered(count, split=None):
    return [Conversation([f"query {split} {n}", f"response {n}"], split) for n in range(count)]


def test_no_conversation_is_in_two_splits(resources):
    corpus = resources.corpus
    conversations = [set(corpus.first_turn[corpus.split(name)]) for name in ("train", "validation", "test")]
    assert all(conversations)
    assert len(set.union(*conversations)) == sum(map(len, conversations))


def test_held_out_pairs_that_repeat_training_text_are_left_out_and_counted():
    copy = Conversation(["QUERY, train 3!", "Response 3."], "test")
    corpus = build_corpus([*numbered(100, "train"), *numbered(5, "validation"), *numbered(5, "test"), copy], Settings())
    assert (corpus.counts["test"], corpus.counts["test_seen_in_training"], corpus.counts["train"]) == (5, 1, 100)
    assert "test" not in corpus.vocabulary.words


def test_the_split_depends_on_neither_the_order_nor_another_corpus():
    def splits(conversations):
        corpus = build_corpus(conversations, Settings())
        return [{corpus.query(pair) for pair in corpus.split(split)} for split in SPLITS]

    alone, others = splits(numbered(100)), [numbered(20, split) for split in SPLITS]
    assert [*map(len, alone)] == [70, 15, 15]
    assert splits(numbered(100)[::-1]) == alone
    joined = splits(numbered(100) + [other for group in others for other in group])
    assert joined == [own | {other.turns[0] for other in group} for own, group in zip(alone, others, strict=True)]


def test_only_other_training_pairs_are_retrieved(resources):
    corpus, neighbours = resources.corpus, resources.neighbours
    for rows in (neighbours.by_query, neighbours.by_response):
        assert set(rows[:, 1]) <= {*corpus.split("train"), NOTHING}
        assert (rows[:, 0] != rows[:, 1]).all()


def test_a_query_does_not_retrieve_its_own_conversation(resources):
    own, retrieved = resources.corpus.first_turn[resources.neighbours.by_query].T
    assert (own != retrieved).all()


def test_quadruples_are_within_the_jaccard_bounds(resources):
    corpus, rows = resources.corpus, resources.neighbours.by_response
    similarities = [jaccard(*(tokenize(corpus.response(pair)) for pair in row)) for row in rows]
    assert 0.3 <= min(similarities) < max(similarities) <= 0.7
    assert np.bincount(rows[:, 0]).max() <= 30


def test_search_ranks_by_bm25_and_parses_nothing():
    index = Index([["a", "cat"], ["a", "dog"], ["a", "text:", "(", "AND"]], np.array([10, 20, 30]))
    assert index.search(["a", "dog"], 3)[0] == 20
    assert index.search(["text:", "(", '"', "*"], 3) == [30]
    assert index.search(["zebra"], 3) == index.search([], 3) == []


def test_query_retrieval_prefers_a_response_about_the_query_and_never_a_copy_of_the_pair():
    chats = [
        ["you like green tea", "not at all"],
        ["you like tea then", "tea is fine"],
        ["you like green tea", "not at all"],
    ]
    own = [Conversation(turns, "train") for turns in chats] + numbered(60, "train")
    corpus = build_corpus(own + numbered(3, "validation") + numbered(3, "test"), Settings())
    corpus, query = replace(corpus, stop_words=frozenset()), tokenize("you like green tea")
    assert [QueryRetriever(corpus, candidates).retrieve(query) for candidates in (1, 3)] == [0, 2]
    assert QueryRetriever(corpus, 3).retrieve(["zebra"]) == NOTHING
    assert find_neighbours(corpus, Settings(query_candidates=1)).by_query[0].tolist() == [0, 2]


@pytest.mark.parametrize("postings", [1, 10**6])
def test_the_search_of_a_large_corpus_finds_an_equal_text_however_few_words_it_searches(
    resources, postings, monkeypatch
):
    monkeypatch.setattr(retrieval, "_POSTINGS", postings)
    corpus = resources.corpus
    words, pairs = Words(corpus), corpus.split("train")[:50]
    found = SimilarTurns(corpus, words, 1, exact=False).search(words.of_turns(pairs + 1), 1)[:, 0]
    assert [*map(corpus.response, found)] == [*map(corpus.response, pairs)]


def test_text_is_kept_as_written_with_its_context(resources, toy):
    corpus, first = resources.corpus, next(read_conversations(Settings(data=toy["data"]))).turns
    assert [corpus.query(1), corpus.response(1), corpus.context(1)] == [first[1], first[2], first[:1]]
    assert corpus.context(3) == []


def test_the_cache_serves_the_same_corpus_and_never_a_changed_one(toy, tmp_path):
    class Stages(Progress):
        count = 0

        def start(self, stage, total, done=0):
            self.count += stage == "Read the corpus"

    path, stages = tmp_path / "changing.jsonl", Stages()
    path.write_text(Path(toy["data"][0]).read_text().replace("tea", "mate"))
    settings = Settings.resolve(toy, {"data": [path]})
    first, second = (cached_corpus(settings, progress=stages) for _ in range(2))
    assert (stages.count, first.digest) == (1, second.digest)
    path.write_text(path.read_text() + "\n" + json.dumps(["one more", "and its answer"]))
    assert cached_corpus(settings).counts["pairs"] == first.counts["pairs"] + 1


@pytest.mark.parametrize("turns", [slice(0, 2), slice(1, 3)])
def test_an_excluded_dialogue_takes_its_whole_conversation_out(resources, turns):
    corpus = resources.corpus
    start = corpus.first_turn[corpus.split("train")[0]]
    dialogue = [fingerprint(corpus.text(start + turn)).upper() for turn in range(3)][turns]
    kept = without_dialogues(corpus, [dialogue])
    assert start not in kept.first_turn[kept.critic_pairs]
    assert 2 <= kept.counts["excluded"] == len(corpus.critic_pairs) - len(kept.critic_pairs) < 20


def test_a_response_retrieves_nothing_of_its_own_conversation():
    chats = [["so then", "green tea is fine", "green tea is hot"], ["and you", "green tea is cold"]]
    own = [Conversation(turns, "train") for turns in chats] + numbered(60, "train")
    corpus = build_corpus(own + numbered(3, "validation") + numbered(3, "test"), Settings())
    rows = find_neighbours(corpus, Settings()).by_response
    assert sorted(rows[rows[:, 0] < 5].tolist()) == [[0, 3], [1, 3], [3, 0], [3, 1]]


class Notes(Progress):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)


def test_dropped_pairs_and_unknown_words_are_named_on_a_cache_hit_too(tmp_path):
    lengths = [3] * 100 + [1] * 20 + [40] * 850 + [90] * 30
    (tmp_path / "a.tsv").write_text("\n".join(f"да w{n}\t{'нет ' * size}" for n, size in enumerate(lengths)), "utf-8")
    first, second = Notes(), Notes()
    for notes in (first, second):
        cached_corpus(Settings(data=[str(tmp_path)]), Vocabulary(["yes", "no"]), notes)
    assert first.said == second.said
    dropped, unknown = first.said
    assert dropped == (
        "90% of the 1,000 pairs are left out: 88% are too long (a turn has over 24 tokens) and 2% are too short "
        "(a turn has under 2 tokens). --max-length 40 would keep 95% of them all."
    )
    assert unknown.startswith("100% of the words in the corpus are unknown")


@pytest.mark.parametrize("failure", [OSError(30, "Read-only file system"), OSError("9 requested and 4 written")])
def test_a_cache_that_cannot_be_written_is_named_with_its_variable(toy, tmp_path, monkeypatch, failure):
    monkeypatch.setenv("DIALOGYM_CACHE", str(tmp_path / "full"))
    monkeypatch.setattr(np, "save", Mock(side_effect=failure))
    with pytest.raises(DialogymError, match=r"cache folder .*full: .* DIALOGYM_CACHE"):
        cached_corpus(Settings.resolve(toy))
    assert not [path for path in (tmp_path / "full").iterdir() if path.is_dir()]


def test_the_commonest_tokens_ignore_case_and_other_turns_and_a_tie_goes_to_the_first():
    talk = Conversation(["late late late late", "tea Milk late", "milk jam tea MILK"])
    read = SplitCorpus([talk], Settings(near_copy=1), Progress(), None)
    found = [read.commonest_tokens(np.array([1, 2]), most) for most in (1, 2, 3, 9)]
    assert found == [{"milk"}, {"milk", "tea"}, {"milk", "tea", "late"}, {"milk", "tea", "late", "jam"}]
    assert read.commonest_tokens(np.array([2]), 2) == {"milk", "jam"}
