import json
import math
import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

from dialogym import Episodes
from dialogym.corpus.text import tokenize
from dialogym.critics.base import Critic
from dialogym.critics.lstm import LstmCritic
from dialogym.critics.store import load_critic
from dialogym.critics.training import CriticTraining, Negatives, measure_critic
from dialogym.jobs.critic import train_critic
from dialogym.progress import Progress
from dialogym.rewards import built_in

BRIEF = {"steps": 2, "batch": 4, "test_queries": 6, "check_queries": 4}
DIALOGUES = [["Do you like tea now, Bob?"], ["Do you like rain now, Jo?", "Yes, I love rain today!"], [""]]
CANDIDATES = [["Yes, I love tea!", ""], ["So rain it is, Jo.", "tea " * 3000], ["No.", "你好"]]


class Scripted(Critic):
    """Gives each text the score that `of` says."""

    device = torch.device("cpu")

    def __init__(self, of):
        super().__init__()
        self.of, self.seen = of, []

    def forward(self, dialogues, candidates, in_batch=False):
        self.seen.append((candidates, in_batch))
        return torch.tensor([[self.of(text) for text in row] for row in candidates])


def test_equation_13_by_hand():
    critic = Scripted({"generated": math.log(2), "human": math.log(5), "random": 0.0}.get)
    episodes = Episodes(queries=["q"], responses=["generated"], references=["human"], random_responses=["random"])
    assert built_in.critic(episodes, critic).item() == pytest.approx(math.log(2 / 8))


def test_equation_12_by_hand_and_alone_under_the_paper_recipe(resources):
    corpus, pair = resources.corpus, int(resources.corpus.split("test")[0])
    critic = Scripted(lambda text: {"generated": math.log(2), corpus.response(pair): math.log(5)}.get(text, 0.0))
    training = CriticTraining(critic, corpus, resources.settings, "paper", np.random.default_rng(0))
    assert training.loss([pair], ["generated"]).item() == pytest.approx(-math.log(5 / 8))
    assert critic.seen[0][1] is False


def test_the_papers_critic_is_bilinear_in_the_last_states(resources):
    vocabulary = resources.vocabulary
    critic = LstmCritic(vocabulary, 4, 3, 12, lexical=False)
    h_q, h_r = (
        critic.encoder(critic.embedding(torch.tensor([vocabulary.encode(text)])), torch.tensor([3]))[1][0]
        for text in ("you like tea", "I love rain")
    )
    torch.testing.assert_close(critic([["you like tea"]], [["I love rain"]])[0, 0], h_r @ critic.bilinear.weight @ h_q)


def test_in_batch_scores_are_the_other_rows_responses(resources):
    scores = resources.critic(DIALOGUES, CANDIDATES, in_batch=True)
    wanted = resources.critic(DIALOGUES, [[row[0] for row in CANDIDATES]] * 3).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(scores[:, 2:], wanted, atol=1e-4, rtol=0)


def test_a_tie_is_no_win(resources):
    pairs = resources.corpus.split("test").tolist()
    assert measure_critic(Scripted(lambda _: 0.0), resources.corpus, pairs) == {"beats_random": 0, "beats_echo": 0}


def test_the_guarded_critic_learns_topic_and_rejects_echoes(run):
    figures = json.loads((run / "report.json").read_text())["critic"]
    assert min(figures["beats_random"], figures["beats_echo"]) > 0.85


def test_each_negative_is_what_its_name_says(resources):
    corpus, negatives = resources.corpus, Negatives(resources.corpus, np.random.default_rng(0))
    for pair in corpus.split("train")[:20].tolist():
        query, response = tokenize(corpus.query(pair)), tokenize(corpus.response(pair))
        assert sorted(tokenize(negatives.shuffle(pair))) == sorted(response)
        assert " ".join(tokenize(negatives.part_echo(pair))) in " ".join(query)
        assert set(tokenize(negatives.near_miss(pair))) & set(query) - corpus.stop_words
        stutter, own = ("".join(words) for words in (tokenize(negatives.stutter(pair)), response))
        assert len(stutter) > len(own) and set(stutter) == set(own)
        assert tokenize(negatives.draw(pair, {"shuffle": 1, "generic": 1})) != response


@pytest.fixture(scope="module")
def encoder(resources, tmp_path_factory):
    """A tiny random BERT, whose vocabulary is not the policy's."""
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({w.lower() for w in resources.vocabulary.words})]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("architecture", ["frozen", "towers", "cross"])
def test_an_encoder_critic_learns_stands_alone_and_trains_agents(
    architecture, encoder, toy, retrain, tmp_path, monkeypatch
):
    monkeypatch.setattr("dialogym.critics.encoders._FORM_STEPS", 100)
    shutil.copytree(encoder, tmp_path / "bert")
    report = train_critic(
        out=tmp_path / "critic", progress=Progress(), encoder=tmp_path / "bert", architecture=architecture,
        **toy | {"critic_steps": 100, "critic_batch": 16, "critic_rate": 3e-3},
    )  # fmt: skip
    assert report["beats_echo"] > 0.8
    shutil.rmtree(tmp_path / "bert")
    critic = load_critic(tmp_path / "critic")
    together = critic.score(DIALOGUES, CANDIDATES)
    assert together.isfinite().all()
    torch.testing.assert_close(together, critic.score(DIALOGUES, CANDIDATES, chunk=1), atol=1e-3, rtol=0)
    assert not torch.allclose(together[1], critic.score([DIALOGUES[1][1:]], CANDIDATES[1:2])[0])  # it reads the context

    trained = retrain(reward=["critic", "match=0"], critic=tmp_path / "critic", refresh_every=1, **BRIEF)
    assert trained["before"]["reward"] < 0
    assert not torch.allclose(load_critic(tmp_path / "out/refreshed-critic").score(DIALOGUES, CANDIDATES), together)


@pytest.mark.slow
def test_a_real_encoder_trains(toy, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("dialogym.critics.encoders._FORM_STEPS", 100)
    try:
        huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:  # only where the hub cannot be reached
        pytest.skip("the Hugging Face hub cannot be reached")
    options = "--size", "smoke", "--data", *toy["data"]
    result = cli("critic", "--encoder", "sentence-transformers/all-MiniLM-L6-v2", *options, "--out", "c")
    assert result.status == 0, result.error
    assert json.loads((tmp_path / "c/report.json").read_text())["beats_random"] > 0.8


def test_the_command_trains_an_lstm_against_a_runs_samples(cli, run, tmp_path):
    assert (
        "Sample for the critic"
        in cli("critic", "--run", run, "--recipe", "paper", "--critic-steps", 5, "--out", "c").err
    )
    assert load_critic(tmp_path / "c").lexical is None
    assert "never overwritten" in cli("critic", "--run", run, "--out", "c").error


def test_a_refreshed_critic_does_not_judge_the_run(retrain):
    assert retrain("a", refresh_every=1, **BRIEF)["before"] == retrain("b", **BRIEF)["before"]


def test_mistakes_about_critics(cli, run, encoder, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text('{"query": "a", "response": "b"}')
    for folder, cause in [
        (encoder, "no model.json"),
        (run / "pretrained/masker", "dialogym-masker"),
        ("gone", "no folder"),
    ]:
        result = cli("score", "rows.jsonl", "--run", run, "--reward", "match", "--critic", folder)
        assert (result.status, "not a Dialogym critic" in result.error, cause in result.error) == (2, True, True)
    assert "Cannot download or open the model ./absent" in cli("critic", "--encoder", "./absent").error
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[transformers]"' in cli("critic", "--encoder", encoder).error
    assert not (tmp_path / "runs").exists()
