"""What the cascade reads of the earlier turns, and how it chooses among its drafts."""

import numpy as np
import pytest
import torch

import dialogym
from dialogym.agents.cascade import Cascade
from dialogym.corpus.conversation import Conversation
from dialogym.corpus.corpus import EARLIER_WORDS, NOTHING
from dialogym.corpus.prepare import build_corpus
from dialogym.corpus.text import END
from dialogym.critics.training import dialogues_of
from dialogym.models.cascade import Generator
from dialogym.models.lstm_steps import Stepper
from dialogym.models.meaning import MeaningRetriever, train_matcher
from dialogym.models.tokens import pad
from dialogym.models.word_vectors import WordVectors
from dialogym.runs.resources import Resources
from dialogym.settings import Settings

DIALOGUES = [["Do you like tea now, Bob?"], ["Do you like rain now, Jo?", "Yes, I love rain today!"], [""]]


@pytest.fixture(scope="module")
def corpus():
    """Only the turn before the query tells the right response."""
    chats = [
        Conversation([f"{need} {need} a{n}", f"what now b{n}", f"then {answer} c{n}"], split)
        for split, numbers in (("train", range(30)), ("validation", [30]), ("test", [31]))
        for n in numbers
        for need, answer in (("hungry", "eat"), ("tired", "sleep"))
    ]
    return build_corpus(chats, Settings(near_copy=1))


def test_the_earlier_words_are_the_rarest_of_two_turns(corpus):
    many = " ".join(f"a{n}" for n in range(12))
    talks = [["sleep", "hungry hungry zebra", "eat", "what"], ["eat", "", "what"], [many, "what"], ["what"]]
    found, ids = corpus.earlier_ids_of(talks), corpus.vocabulary.encode
    assert found[0].tolist() == [*sorted(ids("hungry eat"), reverse=True), *[0] * (EARLIER_WORDS - 2)]
    assert found[2].tolist() == sorted(ids(many), reverse=True)[:EARLIER_WORDS]
    assert not found[[1, 3]].any() and not corpus.earlier_ids(np.array([NOTHING])).any()
    pairs = corpus.split("train")
    assert (corpus.earlier_ids(pairs) == corpus.earlier_ids_of(dialogues_of(corpus, pairs, 9))).all()


def test_retrieval_goes_by_the_earlier_turns(corpus):
    torch.manual_seed(0)
    vectors = WordVectors(len(corpus.vocabulary), 16)
    retriever = MeaningRetriever(corpus, 1, train_matcher(corpus, vectors, Settings(matcher_steps=80)), vectors)
    found = retriever.for_dialogues([["hungry", "what now"], ["tired", "what now"]])
    assert [corpus.response(hits[0]).split()[1] for hits in found] == ["eat", "sleep"]


def test_the_generator_reads_them_in_both_of_its_steps_and_not_as_printed():
    torch.manual_seed(0)
    generator, first = Generator(20, 8, 4, 6, reads_earlier=True).eval(), torch.full((2,), END)
    inputs, earlier = (pad([[4, 5, 6], [7]]), pad([[8], [9, 10]])), pad([[12, 11], []])
    state = generator.start(*inputs, earlier=earlier)
    read, plain = (generator.step(each, first, True, 1)[0] for each in (state, generator.start(*inputs)))
    assert [torch.allclose(*rows, atol=1e-6) for rows in zip(read, plain, strict=True)] == [False, True]
    torch.testing.assert_close(Stepper(generator, 1).step(state, first, True, 1)[0].softmax(1), read.softmax(1))
    assert generator.step(generator.as_printed().start(*inputs, earlier=earlier), first, True, 1)[0].equal(plain)


def test_the_papers_recipe_has_the_query_alone_and_one_pair(retrain, tmp_path):
    retrain(recipe="paper", critic_steps=2)
    resources = Resources.open(tmp_path / "out")
    assert (Cascade(resources).generator.earlier, resources.settings.drafts) == (None, 1)


def test_the_critics_weight_moves_the_choice_to_its_favourite_draft(resources):
    asked = dialogues_of(resources.corpus, resources.corpus.split("test")[:30].tolist(), 3)

    def scores(**settings):
        replies = [[each["response"]] for each in Cascade(resources, **settings).answers(asked)]
        return resources.critic.score(asked, replies)[:, 0]

    first, likeliest, favourite = scores(drafts=1), *(scores(drafts=6, draft_critic=weight) for weight in (0, 1e6))
    assert (favourite >= torch.maximum(first, likeliest) - 1e-4).all()
    assert favourite.mean() > max(first.mean(), likeliest.mean())


def test_a_reply_comes_with_its_own_pair_whatever_the_batch(run):
    policy = dialogym.load(run, drafts=4)
    together = policy.explain(DIALOGUES)
    assert together == [policy.explain([each])[0] for each in DIALOGUES]
    assert all(len(each["skeleton"].split()) >= len(each["retrieved_response"].split()) for each in together)
