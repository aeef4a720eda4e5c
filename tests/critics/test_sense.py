import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dialogym
from dialogym.corpus.text import UNK, tokenize
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.sense import RULES, SenseCritic
from dialogym.critics.store import load_critic
from dialogym.critics.training import Negatives, dialogues_of
from dialogym.critics.wary import WaryCritic
from dialogym.jobs.cascade import make_plan
from dialogym.jobs.critic import train_critic
from dialogym.progress import Progress
from dialogym.runs.resources import Resources

OLD_RUN = Path(__file__).parents[1] / "data/run-format-1"


@pytest.fixture(scope="module")
def starter():
    return Resources.open(device="cpu")


def rules(critic, turns, response):
    return dict(zip(RULES, critic.rules(critic.read([turns], [[response]]))[0, 0].tolist(), strict=True))


def test_the_rules_by_hand(starter):
    found = rules(starter.critic, ["we like green tea", "so what"], "they like green tea like green tea too")
    assert found["echo"] == pytest.approx((2 / 8) ** 2)
    assert rules(starter.critic, ["green tea"], "tea green")["cosine"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("response", "echo"), [("Tea?", 0.5), ("zxqv tea blorp", 0.5), ("你好", 0.5), ("Tea, please", 0)]
)
def test_a_response_with_no_known_word_of_its_own_is_half_an_echo(starter, response, echo):
    assert rules(starter.critic, ["Do you want some tea or coffee"], response)["echo"] == echo


def test_sense_is_paid_only_as_far_as_the_response_fits(starter):
    critic, asked = (
        starter.critic,
        [["What kind of music do you listen to?"], ["The bus was late and I missed my exam."]],
    )
    replies = [["Mostly jazz, but some rock too"]] * 2
    contest = critic.read(asked, replies)
    fit = torch.cat([critic.learned(contest), critic.rules(contest)], -1) @ critic.blend
    bonus = SenseCritic._scores(critic, contest) - fit
    assert bonus[0] > 4 * bonus[1] > 0


def test_a_score_depends_on_three_turns_and_not_on_spelling_or_the_batch(starter):
    turns = ["Hello.", "I was in Paris.", "Did you like it?", "I don't know."]
    alone = starter.critic([turns], [["It isn't far."]]).item()
    others = [turns[1:], ["I was ill.", *turns[2:]], [""]]
    scores = starter.critic(others, [["it is n't far", "tea " * 3000], ["It isn't far.", ""], ["你好", "."]])
    assert scores.isfinite().all()
    assert scores[0, 0].item() == pytest.approx(alone, abs=1e-4)
    assert scores[1, 0].item() != pytest.approx(alone, abs=1e-3)


@pytest.mark.slow
def test_the_starters_critic_pays_for_sense_and_not_for_rare_words(starter):
    corpus = starter.corpus
    pairs, negatives = corpus.split("validation")[::12].tolist(), Negatives(corpus, np.random.default_rng(0))
    kinds = (negatives.response, negatives.shuffle, negatives.stutter, negatives.stuffing)
    scores = starter.critic.score(dialogues_of(corpus, pairs, 3), [[kind(pair) for kind in kinds] for pair in pairs])
    assert (scores[:, :1] > scores[:, 1:]).float().mean(0).min() > 0.65


@pytest.mark.slow
def test_samples_get_unknown_words_as_often_as_people_use_them(starter):
    corpus, negatives = starter.corpus, Negatives(starter.corpus, np.random.default_rng(0))
    people = (corpus.response_ids(corpus.split("train")) == UNK).any(1).mean()
    samples = [corpus.vocabulary.encode(negatives.with_unknown_word("I like tea")) for _ in range(2000)]
    assert np.mean([UNK in ids for ids in samples]) == pytest.approx(people, abs=0.04)
    assert {tuple(ids[:2]) for ids in samples} == {tuple(corpus.vocabulary.encode("I like"))}


def test_a_long_response_is_shortened_to_whole_sentences():
    negatives = Negatives(None, np.random.default_rng(0), longest=6)
    assert negatives.shortened("We like tea. Do you like it?") == ("We like tea .", True)
    assert negatives.shortened("我很喜欢。你喜欢吗") == ("我 很 喜 欢 。", True)
    assert negatives.shortened("a b c d e f g") == ("a b c d e f", False)


def test_trained_on_a_corpus_it_knows_word_order(resources):
    corpus, negatives = resources.corpus, Negatives(resources.corpus, np.random.default_rng(0))
    pairs = corpus.split("test").tolist()
    rows = [[corpus.response(pair), negatives.shuffle(pair)] for pair in pairs]
    whole = resources.critic.soundness(resources.critic.read(dialogues_of(corpus, pairs, 3), rows).states)[..., 1]
    assert (whole[:, 0] > whole[:, 1]).float().mean() > 0.8


def test_an_encoder_adds_words_that_the_agents_lack(tiny, toy, tmp_path):
    options = toy | {"vocabulary_size": 20, "critic_steps": 2, "critic_words": tiny.bert}
    train_critic(out=tmp_path / "critic", progress=Progress(), **options)
    critic = load_critic(tmp_path / "critic")
    assert critic.embedding.num_embeddings == 20
    assert UNK not in critic.vocabulary.ids(tokenize("Ann Jo pizza maps lately"))
    assert rules(critic, ["maps"], "maps")["cosine"] > 0.99 > rules(critic, ["maps"], "pizza")["cosine"]


@pytest.mark.slow
def test_a_run_from_before_this_critic_keeps_its_own_kind(tmp_path):
    assert make_plan({"run": OLD_RUN}).settings.critic_network == "lstm"
    shutil.copytree(OLD_RUN, tmp_path / "old")
    for name, chosen, kind in (("a", {}, LstmCritic), ("b", {"critic_network": "sense"}, WaryCritic)):
        quick = {"steps": 1, "test_queries": 4, "check_queries": 4, "device": "cpu"}
        quick |= {"critic_steps": 2, "critic_samples": 8} if chosen else {}
        dialogym.train(run=tmp_path / "old", out=tmp_path / name, progress=Progress(), **quick | chosen)
        assert type(Resources.open(tmp_path / name).critic) is kind
