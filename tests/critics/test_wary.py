"""The critic that has met agents who tried to fool it, and a teacher."""

import numpy as np
import pytest
import torch

import dialogym
from dialogym.corpus.text import UNK, tokenize
from dialogym.critics.base import Critic
from dialogym.critics.sense import SenseCritic
from dialogym.critics.store import load_critic
from dialogym.critics.training import Negatives, dialogues_of
from dialogym.critics.wary import Schooling
from dialogym.jobs.critic import train_critic
from dialogym.progress import Progress
from dialogym.runs.resources import Resources

TEMPLATES = ["Haha {} is great", "Oh I love {}", "{}? That is so cool", "What about {}?"]


class Exclaiming(Critic):
    kind = "exclaiming"

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def of_candidates(self, dialogues, candidates):
        return torch.tensor([[4.0 * text.endswith("!") for text in row] for row in candidates])


@pytest.fixture
def sense(resources):
    sizes = {name: size for name, size in resources.critic.sizes.items() if name != "teacher"}
    critic = SenseCritic(resources.critic.vocabulary, **sizes).eval()
    critic.load_state_dict(resources.critic.state_dict(), strict=False)
    return critic


def schooled(sense, corpus, teacher=None, trick=None):
    """Its change of the sense critic's scores, as a function of the replies to some test queries."""
    torch.manual_seed(0)
    school, pairs = Schooling(sense, teacher, corpus, Progress()), corpus.split("train")[:200].tolist()
    school.read_corpus(600, 0)
    if trick:
        school.read_agents(pairs, [[trick]] * len(pairs))
    school.learn("Learn", 100)
    asked = dialogues_of(corpus, corpus.split("test")[:40].tolist(), 3)
    return lambda *replies: (school.critic.score(asked, [replies] * 40) - sense.score(asked, [replies] * 40)).mean(0)


def test_a_graft_has_the_querys_rarest_word(resources):
    corpus, negatives = resources.corpus, Negatives(resources.corpus, np.random.default_rng(0))
    pairs = corpus.split("train")[:200]
    rarest = corpus.query_ids(pairs).max(1)
    hits = [word in corpus.vocabulary.encode(negatives.graft(pair)) for pair, word in zip(pairs, rarest, strict=True)]
    assert np.mean(hits) > 0.7


def test_it_comes_to_suspect_what_the_agents_say(sense, resources):
    trick = "No, cats is dull still."  # no person in the corpus says so, or honest replies would speak for it
    before, after = (schooled(sense, resources.corpus, trick=each)(trick).item() for each in (None, trick))
    assert after < before - 0.5 and before <= 0


def test_it_takes_on_its_teachers_taste(sense, resources):
    replies = "Yes, I love tea today!", "No, tea is not for Ann."
    alone, taught = (schooled(sense, resources.corpus, teacher)(*replies) for teacher in (None, Exclaiming()))
    assert taught[0] - taught[1] > alone[0] - alone[1] + 0.5


def test_a_report_says_when_its_judge_taught_its_critic(run, retrain, tmp_path, cli):
    teacher = str(run / "pretrained/judge")
    brief = {"critic_steps": 4, "critic_samples": 30, "device": "cpu"}
    train_critic(run=run, out=tmp_path / "pupil", critic_teacher=teacher, progress=Progress(), **brief)
    assert load_critic(tmp_path / "pupil").taste.any()
    assert "not independent" in retrain("taught", critic=tmp_path / "pupil", judge=teacher)["judge_note"]
    assert "judge_note" not in retrain("untaught", judge=teacher)
    assert "judge_note" in retrain("choosing", reward="length", judge=teacher, critic_teacher=teacher, critic_steps=4)


def test_a_teacher_that_is_no_critic_is_refused_before_any_training(toy, tmp_path):
    with pytest.raises(dialogym.DialogymError, match="not a Dialogym critic"):
        dialogym.train(out=tmp_path / "out", critic_teacher="nowhere", progress=Progress(), **toy)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_starters_critic_prefers_people_to_templates_that_it_never_saw():
    starter = Resources.open(device="cpu")
    corpus, rows = starter.corpus, []
    pairs = corpus.split("test")[::20].tolist()
    for pair in pairs:
        words = [word for word in tokenize(corpus.query(pair)) if word[0].isalnum()] or ["it"]
        ids = starter.critic.vocabulary.ids(words)
        rarest = words[ids.index(UNK if UNK in ids else max(ids))]
        rows.append([corpus.response(pair), *(template.format(rarest) for template in TEMPLATES)])
    scores = starter.critic.score(dialogues_of(corpus, pairs, 3), rows)
    assert (scores[:, :1] > scores[:, 1:]).float().mean() > 0.8
