"""The small negotiator, with random weights."""

import numpy as np
import pytest
import torch

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.conversations import Conversations
from dialogym.envs.negotiation.game import Negotiation, points
from dialogym.envs.negotiation.imitation import Record, imitation_figures
from dialogym.envs.negotiation.messages import game_of, read_choice, view
from dialogym.envs.negotiation.negotiator import FIXED_WORDS, Negotiator, NegotiatorNetwork
from dialogym.envs.rollout import rollout
from dialogym.errors import DialogymError
from dialogym.rewards.mix import Mix

SAID = [(False, "Two hats?\nPlease."), (True, "fine"), (False, "Good. <selection>")]


@pytest.fixture
def network():
    torch.manual_seed(0)
    return NegotiatorNetwork([*FIXED_WORDS, "fine", "two"], embedding=8, width=8, dropout=0.5)


@pytest.mark.parametrize("is_bargainer", [True, False])
def test_turns_are_scored_as_they_were_sampled(network, is_bargainer):
    policy = Negotiator(network, temperature=0.7, most_words=6)
    games = Conversations(Negotiation, Mix(points), None, None if is_bargainer else Negotiator(network, 1.0), 6)
    prompts = games.rules.prompts(None, "")[::400][:24]
    turns = [turn for each in rollout(policy, games, prompts, range(len(prompts))) for turn in each.turns]
    assert any(turn.is_cut for turn in turns)
    assert any("books=" in turn.text for turn in turns)
    sampled = torch.tensor([score for turn in turns for score in turn.log_probabilities])
    torch.testing.assert_close(policy.rescore(turns)[0], sampled, atol=1e-4, rtol=0)
    with torch.no_grad():
        network.pooling.weight.mul_(2)
    assert not torch.allclose(policy.rescore(turns)[0], sampled, atol=1e-2)
    torch.testing.assert_close(policy.rescore(turns, reference=True)[0], sampled, atol=1e-4, rtol=0)


def test_choices_are_possible_and_drawn_as_often_as_it_says(network):
    turns = Negotiator(network, 1.0).sample([view((1, 2, 1), (2, 4, 0), SAID, True)] * 2000, range(2000))
    chances = {turn.text: np.exp(turn.log_probabilities[0]) for turn in turns}
    assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
    assert len({read_choice(text, (1, 2, 1)) for text in chances}) == len(chances) == 2 * 3 * 2 + 1
    for text, chance in chances.items():
        assert np.mean([turn.text == text for turn in turns]) == pytest.approx(chance, abs=0.03)


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(network):
    policy, dialogues = Negotiator(network, 1.0), [view((1, 2, 3), (4, 0, 2), SAID[:n], n == 3) for n in (0, 1, 3)]
    together = policy.respond(dialogues, [5, 6, 7])
    assert together == [policy.respond([one], [seed])[0] for one, seed in zip(dialogues, [5, 6, 7], strict=True)]
    assert together != policy.respond(dialogues, [8, 9, 10])


@pytest.mark.parametrize("said", [[], SAID[:1], SAID, SAID[1:], [(True, "<selection>")]])
def test_a_game_is_read_from_bare_messages(said):
    seen = view((1, 4, 2), (10, 0, 0), said, bool(said) and "<selection>" in said[-1][1])
    assert game_of(Dialogue([{"role": "system", "content": "Be kind."}, *seen])) == ((1, 4, 2), (10, 0, 0), said)


@pytest.mark.parametrize(
    ("dialogue", "message"), [("Hi.", "only Negotiation-v0"), (view((5, 1, 1), (2, 0, 0)), "to 4")]
)
def test_it_refuses_what_it_cannot_play(network, dialogue, message):
    with pytest.raises(DialogymError, match=message):
        Negotiator(network).respond([dialogue])


def test_an_even_guess_has_the_perplexity_of_its_vocabulary(network):
    for weight in network.parameters():
        torch.nn.init.zeros_(weight)
    talks = [((True, "two hats"), (False, "<selection>")), ((False, "<selection>"),)]
    people = [Record((1, 2, 3), (4, 0, 2), (0, 5, 0), talk, None, True) for talk in talks]
    assert imitation_figures(network, people) == pytest.approx({"perplexity": 11, "choice_accuracy": 1})
