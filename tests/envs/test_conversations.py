"""The rules of a conversation, and `Chat-v0` on them."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from dialogym.corpus.dialogues import turns_of
from dialogym.corpus.prompts import read_prompts
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.errors import DialogymError
from dialogym.policies.naming import open_policy
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Mix


def letters(episodes):
    return [None if text == "?" else len(text) for text in episodes.responses]


def messages(episodes):
    return [len(dialogue) for dialogue in episodes.dialogues]


def echo(dialogues):
    heard = [dialogue[-1]["content"] for dialogue in dialogues]
    if "crash" in heard:
        raise RuntimeError("too long")
    return [{"hush": " ", "go": "Bye. <end>\n"}.get(text, f"{text}!") for text in heard]


def started(count, turns=3, partner=echo):
    talks = Conversations(Chat, Mix((messages, 100)), Mix(letters), open_policy(partner), turns)
    talks.reset(read_prompts(["Hi"] * count), range(count))
    return talks


def of_each(talks, read):
    return [read(talks.transcript(slot)) for slot in talks.slots]


def test_rewards_come_by_turn_and_at_the_end_and_either_side_can_end_the_talk():
    talks = started(3)
    assert talks.say([0, 1, 2], ["a", "bye <end>", "go"]).tolist() == [1, 203, 202]
    assert talks.waiting() == [0]
    assert [talks.say([0], [text])[0] for text in ("bb", "ccc")] == [2, 603]
    said = of_each(talks, lambda each: turns_of(each.messages))
    assert said == [["Hi", "a", "a!", "bb", "bb!", "ccc"], ["Hi", "bye"], ["Hi", "go"]]
    assert of_each(talks, lambda each: (len(each.prompt), each.ending, each.reward, each.terms)) == [
        (1, "turns", 606, {"messages": 6, "turn_letters": 6}),
        (1, "agent", 203, {"messages": 2, "turn_letters": 3}),
        (1, "partner", 202, {"messages": 2, "turn_letters": 2}),
    ]
    with pytest.raises(DialogymError, match="not the agent's turn"):
        talks.say([0], ["more"])


def test_a_partner_that_fails_ends_only_that_episode_which_is_unscored():
    talks = started(4)
    with pytest.warns(UserWarning, match="too long") as caught:
        np.testing.assert_equal(talks.say([0, 1, 2, 3], ["a", "crash", "hush", "b"]), [1, np.nan, np.nan, 1])
    assert (len(caught), talks.waiting()) == (1, [0, 3])
    assert of_each(talks, lambda each: each.figures["partner_failed"]) == [0, 1, 1, 0]


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_a_partner_that_is_down_is_not_awaited_for_each_episode(monkeypatch):
    waits = []
    monkeypatch.setattr("dialogym.envs.conversations.time", SimpleNamespace(monotonic=lambda: sum(waits)))
    talks = started(50, partner=lambda dialogues: waits.append(25) or 1 / 0)
    assert np.isnan(talks.say(range(50), ["a"] * 50)).all()
    assert len(waits) == 4 and all(of_each(talks, lambda each: each.figures["partner_failed"]))


def test_a_broken_partner_is_found_before_training():
    started(1).try_partner(read_prompts(["Hi"]))
    with pytest.raises(DialogymError, match=r"partner cannot answer.*ZeroDivisionError"):
        started(1, partner=lambda dialogues: 1 / 0).try_partner(read_prompts(["Hi", "Ho"]))
    for silence in ("", "<think>Let me see"):
        with pytest.raises(DialogymError, match="partner cannot answer: it answered nothing"):
            started(1, partner=lambda heard, text=silence: [text] * len(heard)).try_partner(read_prompts(["Hi"]))


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_reaches_only_the_reward_and_ends_nothing(opening):
    heard, seen = [], []

    def partner(dialogues):
        heard.append(dialogues[0][-1]["content"])
        return [f"{opening}At most 60. <selection></think>Too much."]

    def reward(episodes):
        seen.append((episodes.thoughts, episodes.responses))
        return [0]

    chat = gymnasium.make("dialogym/Chat-v0", prompts=["Price?"], turns=3)
    game = gymnasium.make("dialogym/Negotiation-v0", first="agent")
    for env in (chat, game):
        env = gymnasium.make(env.spec, partner=partner, turn_reward=reward)
        env.reset(seed=0)
        assert env.step(f"{opening}My floor is 40. <selection></think>I ask 90.")[:3] == ("Too much.", 0, False)
        assert not env.step("<think>Shall I write <end>")[2]
    assert [text.rpartition("\n")[2] for text in heard[::2]] == ["I ask 90."] * 2
    assert seen == [(["My floor is 40. <selection>"], ["I ask 90."]), (["Shall I write <end>"], [""])] * 2


def test_an_agent_that_cannot_go_on_is_paid_for_what_it_said():
    talks = started(3)
    np.testing.assert_equal(talks.say([0, 2], ["a", "?"]), [1, np.nan])
    talks.end([0, 1])
    np.testing.assert_equal(of_each(talks, lambda each: each.reward)[:2], [201, np.nan])
    assert of_each(talks, lambda each: turns_of(each.messages))[0] == ["Hi", "a"]
    assert of_each(talks, lambda each: each.figures["agent_stopped"]) == [1, 1, 0]


def test_each_side_has_its_own_system_message_and_a_reward_reads_the_farewell():
    seen = []

    def partner(dialogues):
        seen.extend([(message["role"], message["content"]) for message in dialogue] for dialogue in dialogues)
        return ["Sold! <end>"]

    def sold(episodes):
        return [farewell == "Sold!" for farewell in episodes.extras["farewell"]]

    prompts = [{"prompt": "こんにちは", "partner_system": "Buy."}]
    env = gymnasium.make(
        "dialogym/Chat-v0", prompts=prompts, system_prompt="Sell.", reward=sold, turns=2, partner=partner
    )
    text, info = env.reset(seed=0)
    assert (text, info["messages"][0]) == ("こんにちは", {"role": "system", "content": "Sell."})
    assert env.step("🐕?")[:4] == ("Sold!", 1, True, False)
    assert seen == [[("system", "Buy."), ("assistant", "こんにちは"), ("user", "🐕?")]]


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_a_game_whose_partner_fails_is_unscored_and_not_a_loss():
    env = gymnasium.make("dialogym/Negotiation-v0", partner=lambda heard: [""], first="agent")
    env.reset(seed=0)
    *_, truncated, info = env.step("The hats for me?")
    assert (truncated, info["unscored"], info["reward_terms"]) == (True, True, {})
    assert np.isnan(of_each(env.unwrapped.task.conversations, lambda each: each.figures["agreed"])).all()


def test_a_turn_reward_alone_is_all_that_is_paid():
    env = gymnasium.make("dialogym/Chat-v0", prompts=["Hi"], turn_reward=letters)
    env.reset(seed=0)
    _, reward, *_, info = env.step("abc")
    assert (reward, info["reward_terms"]) == (3, {"turn_letters": 3})


def test_episodes_move_tagged_reasoning_out_of_any_response():
    said = ["Hi", "<think>a</think>One.", "And?", "<think>b</think> Two."]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)]
    for episodes in (Episodes(dialogues=[messages]), Episodes(queries=["And?"], responses=lambda: said[-1:])):
        assert (episodes.thoughts, episodes.responses, episodes.cut) == (["b"], ["Two."], [False])
        assert "think" not in str(episodes.dialogues)


@pytest.mark.filterwarnings("ignore:The partner failed")
def test_the_environment_truncates_on_a_failure_and_gives_no_nan():
    env = gymnasium.make("dialogym/Chat-v0", prompts=["Hi"], reward=letters, turns=2, partner=echo)
    assert env.reset(options={"prompt": ["One", "Two", "Three"]})[0] == "Three"
    _, reward, terminated, truncated, info = env.step("crash")
    assert (reward, terminated, truncated, info["ending"]) == (0, False, True, "partner_failed")
    assert info["unscored"]
    assert "too long" in info["partner_error"]
    env.reset()
    assert env.step("a")[:3] == ("a!", 0, False)
    _, reward, terminated, _, info = env.step("?")
    assert (reward, terminated, info["unscored"]) == (0, True, True)


def test_the_twin_calls_the_partner_and_each_reward_once_a_step():
    calls = []

    def counted(name, answer):
        return lambda batch: calls.append((name, len(batch))) or [answer] * len(batch)

    rewards = {"reward": counted("reward", 1), "turn_reward": counted("turn", 1)}
    envs = gymnasium.make_vec(
        "dialogym/Chat-v0", 4, prompts=["Hi"], turns=2, partner=counted("partner", "Ho"), **rewards
    )
    envs.reset(seed=0)
    assert envs.step(["a", "<end>", "c", "d"])[1].tolist() == [1, 2, 1, 1]
    assert envs.step(["a", None, "c", "d"])[1].tolist() == [2, 0, 2, 2]
    assert calls == [("turn", 4), ("partner", 3), ("reward", 1), ("turn", 3), ("reward", 3)]


def test_a_run_gives_the_prompts_the_rewards_models_and_the_partner(run, resources):
    env = gymnasium.make("dialogym/Chat-v0", run=run, split="test", turns=2, reward=["match", "bleu"])
    pair = resources.corpus.split("test")[1]
    assert env.reset(seed=0, options={"example": 1})[0] == resources.corpus.query(pair)
    answer, _, terminated, truncated, _ = env.step("do you like tea ?")
    assert answer and not terminated and not truncated
    assert env.step(resources.corpus.response(pair))[4]["reward_terms"]["bleu"] > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"turns": 0}, "turns must be"),
        ({"prompts": []}, "no prompt"),
        ({"turn": 2}, "no argument turn. It takes prompts"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(DialogymError, match=message):
        gymnasium.make("dialogym/Chat-v0", **{"prompts": ["Hi"], "reward": letters} | arguments)
