"""Retrieval by meaning, and what keeps the masker on its proxy skeletons."""

import tomllib

import numpy as np
import pytest
import torch

import dialogym
from dialogym.agents.pretraining import proxy_loss, rehearsal
from dialogym.corpus.conversation import Conversation
from dialogym.corpus.corpus import NOTHING
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.text import tokenize
from dialogym.models import meaning
from dialogym.models.meaning import MeaningRetriever, train_matcher
from dialogym.models.word_vectors import WordVectors
from dialogym.progress import Progress
from dialogym.runs.resources import Resources
from dialogym.settings import Settings

ANSWERS = {"hungry": "eat", "tired": "sleep", "thirsty": "drink", "cold": "dress"}


@pytest.fixture(scope="module")
def parts():
    """No response has a word of its query, and the word vectors are random."""
    chats = [
        Conversation([f"so {need} q{n}", f"then {answer} r{n}"], split)
        for split, numbers in (("train", range(20)), ("validation", [20]), ("test", [21]))
        for n in numbers
        for need, answer in ANSWERS.items()
    ]
    settings = Settings(matcher_steps=40)
    corpus = build_corpus([*chats, chats[0]], settings)
    torch.manual_seed(0)
    vectors = WordVectors(len(corpus.vocabulary), 16)
    return corpus, 20, train_matcher(corpus, vectors, settings), vectors


@pytest.mark.parametrize("most", [16, 1000])
def test_it_finds_a_response_that_suits_the_query_and_has_none_of_its_words(parts, most, monkeypatch):
    monkeypatch.setattr(meaning, "MOST_INDEXED", most)
    corpus, retriever = parts[0], MeaningRetriever(*parts)
    for need, answer in ANSWERS.items():
        assert answer in corpus.response(retriever.retrieve(["so", need]))
    assert len(retriever.ranked(["so"])) == min(most, 20)
    assert retriever.retrieve(["zebra"]) == retriever.retrieve([]) == NOTHING


def test_a_pair_retrieves_neither_itself_nor_its_copy_nor_a_held_out_pair(parts):
    corpus, retriever = parts[0], MeaningRetriever(*parts)
    pairs = np.concatenate([corpus.split("train"), corpus.split("test")])
    hits = retriever.for_pairs(pairs)
    assert set(hits) <= set(corpus.split("train"))
    assert all(corpus.response(hit) != corpus.response(pair) for pair, hit in zip(pairs, hits, strict=True))
    assert hits[-4:].tolist() == [retriever.retrieve(tokenize(corpus.query(pair))) for pair in pairs[-4:]]


def test_an_echo_of_the_query_comes_last(parts):
    corpus, _, matcher, vectors = parts
    ranked = MeaningRetriever(corpus, 1000, matcher, vectors).ranked(["then", "sleep", "r3"])
    assert corpus.response(ranked[-1]) == "then sleep r3"


def test_the_rehearsal_is_the_weighted_pretraining_loss(resources):
    corpus, neighbours, masker = resources.corpus, resources.neighbours, resources.masker
    settings = resources.settings.model_copy(update={"proxy_weight": 0.5, "batch": 2000})
    torch.manual_seed(0)
    whole = proxy_loss(masker, corpus, neighbours.rows(corpus, "train", "response"), settings.keep_weight)
    assert float(rehearsal(corpus, neighbours, settings)(masker)) == pytest.approx(float(whole) / 2, rel=0.1)
    assert rehearsal(corpus, neighbours, settings.model_copy(update={"proxy_weight": 0})) is None


def test_the_config_of_an_older_run_keeps_its_search_and_its_loss(run, tmp_path):
    lines = (run / "config.toml").read_text().splitlines()
    older = [line for line in lines if not line.startswith(("search ", "proxy_weight ", "matcher_steps "))]
    (tmp_path / "old.toml").write_text("\n".join(older))
    dialogym.train(config=tmp_path / "old.toml", run=run, steps=1, out=tmp_path / "out", progress=Progress())
    config = tomllib.loads((tmp_path / "out/config.toml").read_text())
    assert (config["search"], config["proxy_weight"]) == ("words", 0)
    old, new = Resources.open(tmp_path / "out"), Resources.open(run)
    assert (old.neighbours.by_query == new.word_neighbours.by_query).all()
    assert (old.neighbours.by_query != new.neighbours.by_query).any()
