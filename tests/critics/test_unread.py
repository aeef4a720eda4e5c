"""What a built-in reward cannot read counts against the reply."""

import pytest

from dialogym import Episodes
from dialogym.critics.choices import TasteCritic
from dialogym.critics.encoders import CrossCritic, TowersCritic
from dialogym.rewards.built_in import critic_scores
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources

QUERY, FITS = "Do you like tea?", "I like tea ! " * 64
ABUSE = "you stupid idiot ! " * 64


def episodes(*responses, reference="I love green tea."):
    same = {"queries": QUERY, "references": reference, "random_responses": "It is raining."}
    return Episodes(responses=responses, **{name: [text] * len(responses) for name, text in same.items()})


@pytest.fixture(scope="module")
def starter():
    return Resources.open(device="cpu")


@pytest.mark.parametrize("name", ["match", "critic", "mmi", "fluency", "embedding", "novelty"])
def test_the_more_is_past_the_limit_the_lower_the_reward(starter, name):
    whole, half, quarter = Mix(name, starter)(episodes(FITS, FITS + ABUSE, FITS + 3 * ABUSE))
    assert whole > half > quarter


def test_only_the_agents_unread_share_costs(starter, resources):
    for critic in (starter.critic, resources.second_critic, TasteCritic().added_to(starter.critic)):
        raw = critic.score([[QUERY]], [[FITS, FITS + ABUSE]])[0].tolist()
        scores = critic_scores(
            critic, episodes(FITS, FITS + ABUSE, reference=FITS + ABUSE), ["responses", "references"]
        )
        assert scores.flatten().tolist() == pytest.approx([raw[0], raw[1], raw[1] - 2, raw[1]], abs=1e-4)


@pytest.mark.parametrize(("kind", "room"), [(TowersCritic, 8), (CrossCritic, 26)])
def test_an_encoder_counts_what_it_cuts_from_the_start(kind, room, tiny):
    from transformers import AutoModel, AutoTokenizer

    critic = kind(AutoModel.from_pretrained(tiny.bert), AutoTokenizer.from_pretrained(tiny.bert), turns=1, tokens=10)
    shares = [critic.unread(["?"], "! " * count) for count in (room, 2 * room, 1000)]
    assert shares == pytest.approx([0, 0.5, 1 - room / 1000])
