"""The learner on a real chat model that is small enough for every episode to be listed."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from dialogym.agents.algorithms import generalised_advantages
from dialogym.agents.learner import Learner
from dialogym.agents.loop import Choice
from dialogym.agents.rare import ended_sooner
from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.transcripts import Transcript, Turn
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.envs.negotiation.game import Negotiation, points
from dialogym.envs.rollout import rollout
from dialogym.errors import DialogymError
from dialogym.models.chat import ChatModel
from dialogym.policies.naming import open_policy
from dialogym.rewards.mix import Mix


def two_words(tiny, lora_rank=0, precision="fp32"):
    """A policy whose every turn is the one token `tea` or `jazz`."""
    torch.manual_seed(0)
    policy = ChatModel.open(tiny.gpt2, "cpu", precision, max_new_tokens=1, temperature=1.0, lora_rank=lora_rank)
    allowed = [policy.template.tokenizer.encode(word)[0] for word in (" tea", " jazz")]
    policy.template.banned = [index for index in range(policy.template.size) if index not in allowed]
    policy.keep_reference()
    return policy, allowed


def said(dialogue, role="assistant"):
    return [message["content"] for message in dialogue if message["role"] == role]


@pytest.mark.parametrize(("algorithm", "micro_batch"), [("rloo", 1), ("rloo", 8), ("ppo", 8)])
def test_two_turns_have_the_exact_gradient_of_their_expected_reward(tiny, algorithm, micro_batch):
    policy, allowed = two_words(tiny)
    ends = {("tea", "tea"): 1.0, ("tea", "jazz"): -2.0, ("jazz", "tea"): 0.5, ("jazz", "jazz"): 3.0}
    at_end = Mix(lambda episodes: [ends[tuple(said(each))] for each in episodes.dialogues], None)
    by_turn = Mix(lambda episodes: [0.7 * (text == "tea") for text in episodes.responses], None)
    partner = open_policy(lambda dialogues: [f"So {each[-1]['content']} it is." for each in dialogues])
    talks, prompt = Conversations(Chat, at_end, by_turn, partner, 2), as_dialogue("Do you like it?")
    played = rollout(policy, talks, [prompt] * 64, range(64))
    episodes = {tuple(each.replies): place for place, each in enumerate(played)}
    assert episodes.keys() == ends.keys()

    def chance(place):  # by the model's own forward pass, in which the partner's tokens are only read
        logits = [policy.model(torch.tensor([turn.prompt])).logits[0, -1, allowed] for turn in played[place].turns]
        chosen = [allowed.index(turn.ids[0]) for turn in played[place].turns]
        return torch.stack(logits).softmax(-1)[[0, 1], chosen].prod()

    weights = [*policy.parameters()]
    objective = sum(chance(place) * (ends[words] + 0.7 * words.count("tea")) for words, place in episodes.items())
    wanted = torch.cat([part.flatten() for part in torch.autograd.grad(objective, weights)])
    settings = LearnSettings(algorithm=algorithm, samples=2, anchor=0, micro_batch=micro_batch)
    learner, found = Learner(policy, talks, [prompt], settings), 0
    for group in itertools.product(episodes.values(), repeat=2):
        pair = [played[place] for place in group]
        rollouts = learner.rollouts(pair)
        estimator = generalised_advantages if algorithm == "ppo" else learner.checked.advantages  # PPO's is whitened
        learner.backward(pair, rollouts, estimator(rollouts), None)
        gradient = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
        found = found - (chance(group[0]) * chance(group[1])).item() * gradient
    assert wanted.norm() > 0.1
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("algorithm", ["rloo", "grpo", "ppo"])
def test_a_tiny_model_learns_to_recall_an_earlier_turn(tiny, algorithm):
    """The partner's turn is always the same, so an agent with no memory is right half of the time."""
    policy, _ = two_words(tiny)
    recalls = Mix(lambda episodes: [said(each)[1] in each[0]["content"] for each in episodes.dialogues], None)
    talks = Conversations(Chat, recalls, None, open_policy(lambda dialogues: ["So?"] * len(dialogues)), 2)
    prompts = [as_dialogue(f"I like {word}") for word in ("tea", "jazz")]
    settings = LearnSettings(
        algorithm=algorithm, batch=2, samples=16, micro_batch=32, rate=2e-3, anchor=0.01, momentum=0.9
    )
    learner = Learner(policy, talks, prompts, settings)
    rewards = [learner.step()["reward"] for _ in range(55)]
    assert rewards[0] < 0.75
    assert np.mean(rewards[-5:]) > 0.9


def test_a_prompts_samples_meet_the_same_user_and_differ_only_by_the_agent(tiny):
    def dice(dialogues, seeds):
        return [f"I threw {seed % 1000}." for seed in seeds]

    talks = Conversations(Chat, Mix(lambda episodes: [0] * len(episodes.responses), None), None, open_policy(dice), 2)
    prompts = [as_dialogue(f"I like {word}") for word in ("tea", "jazz")]
    learner = Learner(two_words(tiny)[0], talks, prompts, LearnSettings(batch=2, samples=8, replays=0))
    throws = set()
    for _ in range(2):
        learner.step()
        for group in (learner.played[:8], learner.played[8:]):
            (throw,) = {said(each.messages, "user")[1] for each in group}
            throws.add(throw)
            assert len({tuple(each.replies) for each in group}) > 1
    assert len(throws) == 4


def test_the_value_head_follows_the_gradient_of_half_its_squared_error(tiny):
    (policy, _), prompt = two_words(tiny), as_dialogue("Tea?")
    talks = Conversations(Chat, Mix(lambda episodes: [0] * len(episodes)))
    learner = Learner(policy, talks, [prompt], LearnSettings(algorithm="ppo", samples=1))
    played = rollout(policy, talks, [prompt] * 3, range(3))
    played[2].paid = [float("nan")]
    learner.backward(played, learner.rollouts(played), torch.zeros(3, 1), torch.tensor([[1.0], [5], [9]]))
    assert learner.value_head[1].bias.grad.item() == pytest.approx(-(1 + 5) / 3)


def test_a_later_turn_reads_only_what_is_new(tiny):
    policy, read = two_words(tiny)[0], []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    talks = Conversations(
        Chat, Mix(lambda episodes: [0] * len(episodes), None), None, open_policy(lambda d: ["So?"] * len(d)), 3
    )
    turns = rollout(policy, talks, [as_dialogue("Do you like tea today, Ann?")], [0])[0].turns
    assert sum(read) == len(turns[2].prompt)


def test_the_reference_of_lora_is_the_base_with_no_second_copy(tiny):
    policy, _ = two_words(tiny, lora_rank=2)
    talks = Conversations(Chat, Mix(lambda episodes: [text == "tea" for text in episodes.responses], None))
    learner = Learner(policy, talks, [as_dialogue("Tea?")], LearnSettings(batch=1, samples=16, rate=0.01))
    turns = [each.turns for each in rollout(policy, talks, [as_dialogue("Tea?")] * 4, range(4))]
    first = torch.tensor([own[0].log_probabilities[0] for own in turns])
    for _ in range(3):
        learner.step()
    assert torch.allclose(policy.rescore([own[0] for own in turns], reference=True)[0], first, atol=1e-5)
    assert not torch.allclose(policy.rescore([own[0] for own in turns])[0], first, atol=0.01)
    assert policy._reference.model is policy.model


@pytest.mark.parametrize("algorithm", ["rloo", "grpo"])
def test_two_episodes_of_a_tied_group_give_the_exact_gradient_of_the_anchor(tiny, algorithm):
    (policy, allowed), prompt = two_words(tiny), as_dialogue("Tea?")
    talks = Conversations(Chat, Mix(lambda episodes: [1] * len(episodes), None))
    ids = torch.tensor([policy.template.prompt(prompt)])
    reference = policy.model(ids).logits[0, -1, allowed].log_softmax(-1).detach()
    bias = policy.model.transformer.ln_f.bias
    bias.data += torch.randn_like(bias)
    own = policy.model(ids).logits[0, -1, allowed].log_softmax(-1)
    wanted = torch.autograd.grad(0.3 * (own.exp() * (own - reference)).sum(), bias)[0]
    episodes = {each.turns[0].ids[0]: each for each in rollout(policy, talks, [prompt] * 64, range(64))}
    learner, found = Learner(policy, talks, [prompt], LearnSettings(algorithm=algorithm, samples=3, anchor=0.3)), 0
    for group in map(list, itertools.product(range(2), repeat=3)):
        played = [episodes[allowed[word]] for word in group]
        rollouts = learner.rollouts(played)
        learner.backward(played, rollouts, learner.checked.advantages(rollouts), None)
        found = found + own[group].sum().exp().item() * bias.grad
    assert rollouts.scored.tolist() == [True, True, False]
    assert (found - wanted).norm() < 1e-3 * wanted.norm()


def test_in_bf16_the_rounding_of_the_sampler_clips_nothing(tiny):
    (policy, _), prompt = two_words(tiny), as_dialogue("Tea?")
    talks = Conversations(Chat, Mix(lambda episodes: [text == "tea" for text in episodes.responses], None))
    learner = Learner(policy, talks, [prompt], LearnSettings(algorithm="rloo", samples=32, precision="bf16"))
    played, gradients = rollout(policy, talks, [prompt] * 32, range(32)), []
    for rounding in (0.0, 0.5):
        rollouts = learner.rollouts(played)
        rollouts.old_log_probabilities.add_(rounding)
        learner.backward(played, rollouts, learner.checked.advantages(rollouts), None)
        gradients.append(policy.model.transformer.ln_f.bias.grad)
    assert gradients[0].norm() > 0.01
    assert torch.equal(*gradients)


def test_a_partner_that_speaks_first_and_fills_the_context_ends_only_that_episode(tiny):
    policy, _ = two_words(tiny)
    policy.fits, policy.sample = (
        lambda talk: "blah" not in str(talk),
        lambda talks, _: [Turn([1], [1], [0], "Hi")] * len(talks),
    )
    talks = Conversations(Negotiation, Mix(points), None, open_policy(lambda heard: ["blah"] * len(heard)), 1)
    played = rollout(policy, talks, talks.rules.prompts(None, "")[:8], range(8))
    assert {(*each.paid, each.ending) for each in played} == {("agent_stopped",), (0.0, "turns")}


def jazz_learner(tiny, lora_rank=2, precision="fp32", **settings):
    """Its replies are free, and of several tokens."""
    torch.manual_seed(0)
    policy = ChatModel.open(tiny.gpt2, "cpu", precision, 6, 1.0, lora_rank)
    policy.keep_reference()
    talks = Conversations(Chat, Mix(lambda episodes: [len(text) for text in episodes.responses]))
    prompts = [as_dialogue("Do you like jazz?"), as_dialogue("Tea?")]
    return Learner(policy, talks, prompts, LearnSettings(batch=2, samples=4, precision=precision, **settings))


@pytest.mark.parametrize(("lora_rank", "algorithm"), [(2, "grpo"), (2, "rloo"), (0, "ppo")])
def test_in_bf16_the_kl_starts_at_exactly_zero_and_the_gradient_is_that_of_fp32(tiny, lora_rank, algorithm):
    exact, rounded = (jazz_learner(tiny, lora_rank, each, algorithm=algorithm) for each in ("fp32", "bf16"))
    exact.step()
    exact, played, gradients = jazz_learner(tiny, lora_rank, algorithm=algorithm), exact.played, []
    for learner in (exact, rounded):
        rollouts = learner.rollouts(played)
        learner.backward(played, rollouts, learner.checked.advantages(rollouts), None)
        gradients.append(torch.cat([w.grad.flatten() for w in learner.policy.parameters() if w.requires_grad]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()
    assert rounded.step()["kl"] == 0
    assert rounded.step()["kl"] != 0


def running_out(learner, has_room):
    """Memory runs out in the backward pass. Gives the list to which each micro-batch's size is added."""
    rescore, sizes = learner.policy.rescore, []

    def fail(_):
        raise torch.OutOfMemoryError

    def limited(turns, reference):
        found, features = rescore(turns, reference)
        if found.requires_grad:
            sizes.append(len(turns))
            found.register_hook((lambda _: None) if has_room(turns) else fail)
        return found, features

    learner.policy.rescore = limited
    return sizes


def test_micro_batches_are_sized_by_tokens_that_are_not_shared(tiny):
    learner = jazz_learner(tiny)
    learner.step()
    prompts = [[1] * 10] * 3 + [[2] * 40] + [[3] * 5] * 4
    turns = [Turn(prompt, [10 + n] * 5, [0.0] * 5, "") for n, prompt in enumerate(prompts)]
    played = [replace(each, turns=[turn]) for each, turn in zip(learner.played, turns, strict=True)]
    learner = jazz_learner(tiny, micro_tokens=20)
    sizes, rollouts = running_out(learner, lambda _: True), learner.rollouts(played)
    learner.backward(played, rollouts, learner.checked.advantages(rollouts), None)
    assert sizes == [2, 1, 1, 3, 1]


def test_running_out_of_memory_halves_the_micro_batches_then_checkpoints_and_keeps_the_gradient(tiny):
    roomy, tight, hopeless = (jazz_learner(tiny) for _ in range(3))
    # The first prompt's episodes fit singly, and so leave a part of the gradient behind each time that it fails.
    sizes = running_out(
        tight, lambda turns: len(turns) == 1 and (turns[0] in tight.played[0].turns or tight.policy.checkpointing)
    )
    with pytest.warns(UserWarning, match="Memory ran out"):
        norms = [tight.step()["gradient_norm"] for _ in range(2)]
    assert norms == pytest.approx([roomy.step()["gradient_norm"] for _ in range(2)], rel=1e-3)
    assert (sizes[0], sizes[-8:], tight.policy.checkpointing) == (8, [1] * 8, True)
    running_out(hopeless, lambda _: False)
    with pytest.warns(UserWarning, match="Memory ran out"), pytest.raises(DialogymError, match="a single episode"):
        hopeless.step()


def test_a_reply_is_scored_as_if_it_had_ended_after_each_of_its_first_sentences(tiny):
    policy = ChatModel.open(tiny.gpt2, "cpu", max_new_tokens=30)
    talks = Conversations(Chat, Mix(lambda episodes: [text.endswith("?") for text in episodes.responses]))
    played = [Transcript.of_reply(as_dialogue("Hi"), "Hi. Tea? No. So. And", cut=True)]
    found = ended_sooner(played, policy, talks)
    assert [(*each.replies, each.reward) for each in found] == [("Hi.", 0), ("Hi. Tea?", 1), ("Hi. Tea? No.", 0)]
    assert all(each.turns[0].ids[-1] in policy.template.ends and not each.cut for each in found)


def test_a_rare_reward_is_learned_far_sooner_with_the_search_and_replays(tiny):
    def chance_after(replays):
        torch.manual_seed(0)
        policy = ChatModel.open(tiny.gpt2, "cpu", max_new_tokens=1, temperature=1.0, lora_rank=0)
        policy.template.banned = [*range(150, policy.template.size)]
        talks, prompt = Conversations(Chat, Mix(lambda e: [ids == [70] for ids in e.response_ids])), as_dialogue("Hi")
        settings = LearnSettings(batch=1, samples=16, rate=3e-3, anchor=0, pay_cut=True, replays=replays)
        learner = Learner(policy, talks, [prompt], settings)
        for _ in range(10):
            learner.step()
        return policy.rescore([Turn(policy.template.prompt(prompt), [70], [], "")])[0].exp().item()

    assert chance_after(1) > 2 * chance_after(0)


@pytest.mark.parametrize(("start", "kept"), [(10.0, 4), (0.1, 8)])
def test_a_resumed_choice_forgets_the_checks_of_a_reward_that_was_mended(start, kept):
    stopped, resumed = (Choice([torch.zeros(1)], 3, lambda: 0) for _ in range(2))
    stopped.offer(0, 10.0, 0)
    stopped.offer(4, 20.0, 0)
    resumed.offer(0, start, 0)
    resumed.load_state_dict(stopped.state_dict())
    resumed.offer(8, 0.9, 0)
    assert resumed.kept == kept


def test_a_later_step_that_ties_with_no_error_is_kept():
    choice = Choice([torch.zeros(1)], 3, lambda: 0)
    for step, value in enumerate([0.5, 1.0, 1.0, 0.9]):
        choice.offer(step, value, 0)
    assert (choice.kept, choice.waited) == (2, 2)
