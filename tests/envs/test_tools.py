"""A scenario's tools, in each form of its environment."""

import json
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

import dialogym
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.tool_calls import as_plain, as_text, call_text, split_calls
from dialogym.envs.rollout import play_held_out, rollout
from dialogym.envs.text import TextEnv, TextTask, play_lines
from dialogym.errors import DialogymError
from dialogym.policies.policy import FunctionPolicy

RETURNS = f"{Path(__file__).parents[2] / 'examples' / 'returns.py'}:Returns"
ADD = call_text("add", {"amount": 2})


class Till(dialogym.Scenario):
    system, turns = "Sell.", 4

    def start(self, rng):
        self.total, self.heard = 0, []
        return f"Hi. {call_text('add', {'amount': 100})}"

    def user(self, text):
        self.heard.append(text)
        return ADD

    @dialogym.tool
    def add(self, amount: Annotated[int, Field(description="in pence")], json: Literal["a", "b"] = "a"):
        """Add to the total."""
        self.total += amount
        return {"total": np.int64(self.total)}

    @dialogym.tool
    async def share(self, ways: int):
        """Split it."""
        return self.total // ways

    def score(self):
        return self.total

    def _x(self):
        raise SystemExit("This is no tool.")


def played(texts, scenario=Till, **arguments):
    conversations, turns = TextTask(1, scenario, **arguments).conversations, iter(texts)
    policy = FunctionPolicy(lambda dialogues: [next(turns, "<end>")])
    (transcript,) = rollout(policy, conversations, conversations.rules.prompts(None, "")[:1], [0])
    return transcript, conversations.slots[0].scenario


def test_a_call_is_a_turn_and_its_results_are_the_observation():
    env = TextEnv(scenario=Till, render_mode="ansi")
    _, info = env.reset(seed=0)
    amount, kind = (
        {"type": "integer", "description": "in pence"},
        {"type": "string", "enum": ["a", "b"], "default": "a"},
    )
    schema = {"type": "object", "properties": {"amount": amount, "json": kind}, "required": ["amount"]}
    function = {
        "name": "add",
        "description": "Add to the total.",
        "parameters": schema | {"additionalProperties": False},
    }
    assert info["tools"][0] == {"type": "function", "function": function}
    assert info["messages"].extras == {"tools": info["tools"]}

    told, _, _, _, info = env.step(f"Wait. {ADD}{call_text('share', {'ways': 2})}")
    assert told == '{"total":2}\n1'
    message, *results = info["messages"][2:]
    call = {"id": "call00000", "type": "function", "function": {"name": "add", "arguments": '{"amount": 2}'}}
    assert (message["content"], message["tool_calls"][0]) == ("Wait.", call)
    assert results[1] == {"role": "tool", "content": "1", "tool_call_id": "call00001"}
    message["tool_calls"][0]["function"].clear()  # an agent may change what it is given
    info["tools"].clear()
    assert f"agent:    Wait. {ADD}" in env.render() and "tool:     1\n" in env.render()

    assert env.step("Done.")[0] == ADD
    assert env.task.conversations.slots[0].scenario.heard == ["Wait.\nDone."]
    assert len(env.step(f"<think>{ADD}</think>Well.")[4]["tools"]) == 2
    assert env.step(ADD)[:3] == ('{"total":4}', 4, True)  # neither the user's calls nor the thought's were made


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("<tool_call>{oops}</tool_call>", "write a call as"),
        ("<tool_call></tool_call>", "write a call as"),
        ("<tool_call>[1]</tool_call>", "write a call as"),
        ('<tool_call>{"name": ["add"]}</tool_call>', "write a call as"),
        ('<tool_call>{"name": "add", "arguments": [2]}</tool_call>', "write a call as"),
        (ADD.removesuffix("</tool_call>"), "write a call as"),
        (call_text("add", '{"amount": NaN}'), "write a call as"),
        (call_text("add", '{"json": "\\ud83d"}'), "write a call as"),
        (call_text("add", f'{{"amount": {"9" * 5000}}}'), "write a call as"),
        (call_text("add", {"json": "a" * 10**6}), "write a call as"),
        (call_text("add", f'{{"amount": {"[" * 20_000}{"]" * 20_000}}}'), "write a call as"),
        (call_text("add", f'{{"amount": {"[" * 300}{"]" * 300}}}'), "recursion limit"),
        (call_text("add", {"amount": "2"}), "amount: Input should be a valid integer"),
        (call_text("add", {"amount": True}), "amount: Input should be a valid integer"),
        (call_text("add", {"amount": 2, "json": "c"}), "json: Input should be 'a' or 'b'"),
        (call_text("add", {"amount": 2, "self": 1}), "self: Extra inputs"),
        (call_text("add", {"amount": 2, "x" * 9000: 1}), "xxx"),
        (call_text("add", {}), "amount: Field required"),
        *[(call_text(name, {}), f"no tool {name}. The tools are add, share") for name in ("score", "_x", "__init__")],
    ],
    ids=lambda value: value[:50],
)
def test_a_malformed_call_gets_a_short_error(text, error):
    transcript, _ = played([text])
    message, result = transcript.messages[2:4]
    assert result["content"].startswith("Error: ") and error in result["content"] and len(result["content"]) < 320
    assert [transcript.figures[name] for name in ("score", "tool_calls", "malformed_calls")] == [0, 1, 1]
    assert as_text(message) == text
    assert isinstance(json.loads(message["tool_calls"][0]["function"]["arguments"]), dict)  # or a server refuses it


def test_an_exception_in_a_tool_goes_back_and_is_counted():
    transcript, _ = played([call_text("share", {"ways": 0}), ADD])
    assert transcript.messages[3]["content"].startswith("Error: ZeroDivisionError")
    assert [transcript.figures[name] for name in ("tool_errors", "malformed_calls", "success")] == [1, 0, 1]


def test_rewards_see_calls_and_the_partner_and_the_verdict_do_not():
    views, last = [], []

    def calls(episodes):
        last.append(episodes.dialogues[0][-1]["role"])
        return [len(each[-1].get("tool_calls", ())) for each in episodes.dialogues]

    partner = FunctionPolicy(lambda dialogues: views.extend(dialogues) or ["Fine."])
    texts = [f"Wait. {ADD}{ADD}", "Done.", ADD, ADD]
    transcript, scenario = played(texts, partner=partner, turn_reward=calls, reward=[("score", 10)])
    assert (transcript.paid, last) == ([2, 0, 1, 81], ["assistant"] * 4)
    assert [(view[1:], view.extras) for view in views] == [([{"role": "user", "content": "Wait.\nDone."}], {})]
    assert scenario.speech(transcript.messages)[2:] == as_dialogue(["Wait.\nDone.", "Fine.", "", ""])[:3]
    assert len(transcript.messages.extras["tools"]) == 2


def test_in_pettingzoo_the_agent_goes_again_after_a_call():
    env, trace = dialogym.two_player_env(Till), []
    env.reset(seed=0)
    for text in (f"Wait. {ADD}", "Done.", "Fine.", f"Bye. {ADD} <end>"):
        env.step(text)
        told, reward, _, _, info = env.last()
        trace.append((env.agent_selection[0], told, reward, len(info["tools"])))
    assert trace == [
        ("a", '{"total":2}', 0, 2),
        ("p", "Wait.\nDone.", 0, 0),
        ("a", "Fine.", 0, 2),
        ("a", '{"total":4}', 4, 2),
    ]
    assert env.observe("partner_0") == "Bye."


def test_a_dialogue_for_a_model_with_no_native_calls():
    plain = as_plain(played([f"Wait. {ADD}{ADD}", "Done. <end>"])[0].messages)
    assert plain[0]["content"].splitlines() == [
        "Sell.",
        'Call a tool as <tool_call>{"name": ..., "arguments": {...}}</tool_call>',
        "add(amount: integer (in pence), json?: a|b): Add to the total.",
        "share(ways: integer): Split it.",
    ]
    assert plain[2:] == [
        {"role": "assistant", "content": f"Wait.\n{ADD}\n{ADD}"},
        {"role": "user", "content": 'Result: {"total":2}\nResult: {"total":4}'},
        {"role": "assistant", "content": "Done."},
    ]
    assert "tools" not in plain.extras and as_plain(plain) == plain
    assert split_calls(" No call. ") == (" No call. ", [])


def test_a_prompts_column_of_tools_is_shown_only_if_it_holds_schemas():
    def told(column):
        prompts = [{"prompt": "Hi.", "tools": column}]
        env = TextEnv(scenario="Chat-v0", prompts=prompts, reward=lambda episodes: [0.0] * len(episodes))
        info = env.reset(seed=0)[1]
        return info["tools"], as_plain(info["messages"])[0]["content"].splitlines()[-1]

    def schemas(parameters):
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    whole = schemas({"properties": {"a": {"type": "string"}}})
    from_parquet = schemas({"properties": {"a": {"type": "string", "enum": None}, "b": None}, "required": None})
    assert told(from_parquet) == told(json.dumps(whole)) == (whole, "f(a?: string): ")
    for other in ("the answer", [{"answer": 7}], schemas("none")):
        assert told(other) == ([], "Hi.")


class Place(BaseModel):
    city: str


def test_an_argument_may_be_a_model():
    @dialogym.tool
    def send(self, to: list[Place]):
        """Send it."""
        return to[0].city

    transcript, _ = played([call_text("send", {"to": [{"city": "Oslo"}]})], type("Post", (Till,), {"send": send}))
    assert transcript.messages[3]["content"] == "Oslo"
    assert '"city"' in as_plain(Dialogue([], transcript.messages.extras))[0]["content"]


@pytest.mark.parametrize(
    ("name", "arguments", "doc", "message"),
    [
        ("close", {"a": int}, "Close it.", "Scenario uses that name"),
        ("pay", {}, "Pay.", "one named argument with a type"),
        ("pay", {"a": int}, None, "give it a docstring"),
        ("pay", {"a": np.ndarray}, "Pay.", "Unable to generate"),
    ],
)
def test_a_faulty_tool_is_named(name, arguments, doc, message):
    method = dialogym.tool(lambda self, a: a)
    method.__annotations__, method.__doc__ = arguments, doc
    with pytest.raises(DialogymError, match=f"Faulty.{name} cannot be a tool: .*{message}"):
        TextEnv(scenario=type("Faulty", (Till,), {name: method}))


def test_a_static_method_is_no_tool():
    with pytest.raises(DialogymError, match="must be a plain method"):
        TextEnv(scenario=type("Faulty", (Till,), {"add": staticmethod(dialogym.tool(lambda a: a))}))


def test_a_person_is_told_the_tools_and_can_win_the_example():
    order = TextEnv(scenario=RETURNS)
    order.reset(seed=1)
    state = order.task.conversations.slots[0].scenario
    calls = [call_text(name, {"order": state.order}) for name in ("look_up", "refund")[: 1 + (state.days <= 30)]]
    shown = [*play_lines(RETURNS, ["Which order?", *calls, "That is all."], seed=1)]
    assert "look_up(order: integer): Tell how old" in shown[0] and shown[2] == f'{{"days_old":{state.days}}}'
    assert "Your reward: 1." in shown[-1]


def test_scripted_players_are_named_as_policies_and_repeat_with_their_seeds():
    task = TextTask(1, "Booking-v0", user="test")
    conversations = task.conversations

    def run(name, seed=0):
        return play_held_out(dialogym.open_agent(name, "Booking-v0"), conversations, task.prompts[:12], seed=seed)

    assert {each.figures["success"] for each in run("expert")} == {1}
    assert run("novice") == run("novice") != run("novice", 1)
    assert dialogym.open_agent(lambda dialogues: ["Hi"], Till).respond(["Ho"]) == ["Hi"]
    with pytest.raises(DialogymError, match="Till has no expert"):
        dialogym.open_agent("expert", Till)
    with pytest.raises(DialogymError, match="Negotiation has no test user"):
        TextEnv(scenario="Negotiation-v0", user="test")
