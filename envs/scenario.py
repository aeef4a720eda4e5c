"""The base of every text environment: the rules and the hidden state of one episode."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import cached_property, partial
from typing import Any, ClassVar

import gymnasium
import numpy as np

from dialogym.corpus.dialogues import CONVERSATION, Dialogue, Message, as_dialogue, swapped
from dialogym.corpus.prompts import read_prompts
from dialogym.corpus.tool_calls import TOOLS, last_results, split_calls, without_calls
from dialogym.envs import full_id
from dialogym.envs.tools import MALFORMED, RAISED, Toolbox, toolbox_of
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure, load_class, made, parse_call

AGENT, PARTNER = "agent", "partner"
END = "<end>"
"""A turn of either side that ends with this ends the episode."""
USERS = ("train", "test")
_DRAWS = 4000  # starts for each user. The test user's are numbered after the others, so a number says whose it is.
_ROOM_FOR_A_CALL = 64  # tokens


class Scenario:
    """A task that is played in text. One instance is made for each episode, so its attributes are the hidden state.

        class Trip(dialogym.Scenario):
            system, turns = "You are a travel agent.", 3

            def start(self, rng):
                self.city = rng.choice(["Rome", "Oslo"])
                return "I would like to book a trip."

            def user(self, text):
                return f"To {self.city}, please." if "?" in text else "Go on."

            def score(self):
                return self.city in self.replies[-1]

    Each of the three methods may be left out. With no `start`, episodes begin from a file of prompts, whose other
    columns are in `self.columns`. With no `user`, any policy can be the partner. With no `score`, any reward is paid.
    The constructor's arguments are the environment's own options.

    The agent may call the methods that are marked `@dialogym.tool`. A turn with calls counts as a turn, and is answered
    by their results. The user hears any words beside them later, with the agent's next turn that has no call.
    """

    system = ""
    """The agent's system message."""
    turns = 1
    """The most turns that the agent gets."""
    partner_system = ""
    """What a language model is told, if it takes the user's part. `start` may set it."""
    which_user = "train"
    """Or "test", for which `start` and `user` may have other wording and habits. Its starts are other ones too."""
    option: ClassVar[str] = "prompt"
    """The key of `reset`'s options that gives one episode's start. Its plural is the argument that gives them all."""

    messages: Dialogue
    """As the agent sees them. Once the episode is over, they end with the agent's last turn."""
    columns: dict[str, Any]
    speaker: str | None
    """Whose turn it is, or None once the episode is over."""
    ending: str
    turns_taken: int
    last_words: str
    """What the agent is told as the episode ends, and does not answer."""

    # What a task defines.

    def start(self, rng: np.random.Generator) -> Any:
        """Draw the hidden state, with no chance but `rng`'s. Gives the user's first turn, or the first messages."""
        raise NotImplementedError

    def user(self, text: str) -> str:
        """The user's answer to a turn of the agent. It hears the last turn too. One that ends with `<end>` stops."""
        raise NotImplementedError

    def score(self) -> float | None:
        """What the finished episode earned. None leaves it unscored."""
        raise NotImplementedError

    def outcome(self) -> dict[str, Any]:
        """More plain values for rewards, which find them in `episodes.extras`. Reports give the mean of each number.

        Unless it has its own `success`, that figure says whether the score reached 1.
        """
        return {}

    def expert(self, messages: Dialogue, rng: np.random.Generator) -> str:
        """A scripted agent's next turn. Its `self` plays no episode, so it cannot see the hidden state."""
        raise NotImplementedError

    def novice(self, messages: Dialogue, rng: np.random.Generator) -> str:
        """As `expert`, with flaws: a start for imitation that leaves something to learn."""
        raise NotImplementedError

    @cached_property
    def rng(self) -> np.random.Generator:
        """All the chance that the episode has after its start."""
        return np.random.default_rng([self._rng_seed, 0, 3])

    @property
    def replies(self) -> list[str]:
        """The words of the agent's turns so far, without its calls."""
        said = [message["content"] for message in self.messages if message["role"] == "assistant"]
        return said[len(said) - self.turns_taken :]

    # What a game with other rules overrides.

    @property
    def default_reward(self) -> Any:
        return "score" if self.defines("score") else "match"

    @property
    def has_own_prompts(self) -> bool:
        return self.defines("start")

    def reward_options(self) -> dict[str, Any]:
        """For the built-in rewards."""
        return {}

    def default_partner(self) -> Any:
        """The policy that answers where there is no `user`. None is the starter cascade."""
        return None

    def presets(self, size: str, has_data: bool) -> dict[str, Any]:
        """The defaults that `learn` has for this task."""
        held_out = {"smoke": 32, "small": 100}.get(size) if self.has_own_prompts else None
        sizes = dict.fromkeys(("test_queries", "test_episodes"), held_out) if held_out else {}
        sizes |= {"max_new_tokens": _ROOM_FOR_A_CALL} if self.toolbox.methods else {}
        return {"turns": self.turns} | sizes | ({"reward": ["score"]} if self.defines("score") else {})

    def prompts(self, source: Any, system_prompt: str) -> Sequence[Dialogue]:
        """Those that episodes start from. `source` is what the user gave for them, if anything."""
        name = type(self).__name__
        if not self.has_own_prompts:
            if source is None:
                raise DialogymError(f"{name} has no start method, so it needs prompts, as in --prompts FILE.")
            return read_prompts(source, system_prompt or self.system)
        if source is not None:
            raise DialogymError(f"{name} draws its own prompts in its start method. Leave the prompts out.")
        return MadeOnDemand(_DRAWS, partial(self._drawn, system_prompt, {}))

    def open(self, prompt: Dialogue) -> None:
        """Set `messages`, and `speaker` if the agent does not begin."""
        self.messages = Dialogue(
            map(_copied, prompt), prompt.extras if self.has_own_prompts else deepcopy(prompt.extras)
        )
        if self.has_own_prompts:
            opening = self._opening(int(self.messages.extras.pop(CONVERSATION)))  # which would give the state away
            if opening != prompt[-len(opening) :]:
                raise DialogymError(
                    f"{type(self).__name__}.start gave two openings for one seed. Take all its chance from its "
                    "argument rng. If you have changed its wording, start a new run."
                )

    def add_turn(self, text: str) -> None:
        """Add the turn of whoever must speak, and decide who speaks next."""
        text, is_last = _without_end(text)
        if self.speaker == AGENT:
            words, calls = split_calls(text, self._calls["tool_calls"]) if self._calls else (text, [])
            self.messages.append({"role": "assistant", "content": words} | ({"tool_calls": calls} if calls else {}))
            self.messages += [*map(self._result_of, calls)]
            self.speaker, self.turns_taken = AGENT if calls else PARTNER, self.turns_taken + 1
            if is_last or self.turns_taken == self.turns:
                self.last_words = unanswered(self.messages)
                self.close(AGENT if is_last else "turns")
        elif is_last:
            self.last_words = text
            self.close(PARTNER)
        else:
            self.messages.append({"role": "user", "content": text})
            self.speaker = AGENT

    def partner_view(self) -> Dialogue:
        view = swapped(without_calls(self.messages) if self._calls else self.messages)
        view.extras = {name: column for name, column in self.messages.extras.items() if name != TOOLS}
        if system := self.columns.get("partner_system") or self.partner_system:
            view.insert(0, {"role": "system", "content": str(system)})
        return view

    def partner_outcome(self, reward: float) -> tuple[float, str]:
        """Where the partner is a player too: its reward for a step that paid the agent `reward`, and its last words."""
        return reward, self._unheard() if self.ending in (AGENT, "turns") else ""

    def results(self) -> dict[str, Any]:
        """The columns that a reward finds beside the prompt's. Until the episode is over, its score is 0."""
        results = {"farewell": self.last_words if self.ending == PARTNER else None} | self.call("outcome")
        if not self.defines("score"):
            return results
        score = self.call("score") if self.speaker is None and self.turns_taken else 0.0
        if not (score is None or (isinstance(score, numbers.Real | np.bool_) and math.isfinite(score))):
            raise DialogymError(f"{type(self).__name__}.score returned {score!r:.60}. It must be a number, or None.")
        return results | {"score": None if score is None else float(score)}

    def figures(self, results: Mapping[str, Any]) -> dict[str, float]:
        """Of a finished episode. NaN is left out of a mean."""
        own: dict[str, Any] = {
            name: value for name, value in results.items() if isinstance(value, numbers.Real | np.bool_)
        }
        if self.defines("score"):
            own.setdefault("success", own["score"] >= 1 if "score" in own else math.nan)
        return {name: float(value) for name, value in own.items()} | self._calls | {"turns": self.turns_taken}

    def speech(self, messages: Sequence[Message]) -> list[Message]:
        """A finished episode as the verdict should read it, without moves that are not speech."""
        return without_calls(messages) if self.toolbox.methods else [*messages]

    # What the runner calls.

    @property
    def toolbox(self) -> Toolbox:
        return toolbox_of(type(self))

    def prompts_of(self, user: str, source: Any = None, system_prompt: str = "") -> Sequence[Dialogue]:
        """`prompts`, for the train or the test user. A scenario with no `start` has the same for both."""
        if user not in USERS:
            raise DialogymError(f'user must be "train" or "test", not {user!r:.60}.')
        rules = copy(self)
        rules.which_user = user
        return rules.prompts(source, system_prompt)

    def agent_view(self) -> Dialogue:
        """A copy of the messages, which a policy is free to change. Its `extras` have the schemas of any tools."""
        tools = {TOOLS: self.toolbox.schemas()} if self._calls else {}
        return Dialogue(map(_copied, self.messages), self.messages.extras | tools)

    def begin(self, prompt: Dialogue, seed: int, turns: int) -> None:
        self.columns, self._rng_seed = dict(prompt.extras), seed
        self.turns, self.turns_taken, self.speaker, self.ending, self.last_words = turns, 0, AGENT, "", ""
        self._calls = dict.fromkeys(("tool_calls", MALFORMED, RAISED) if self.toolbox.methods else (), 0)
        self.open(prompt)

    def take_own_turns(self) -> None:
        """Take the turns that the scenario plays itself after one of the agent's."""
        if self.speaker == AGENT:  # it has made a call, and goes again
            return
        heard, has_called = self._unheard(), "tool_calls" in self.messages[-1]
        if has_called and not heard:
            return
        text = self.call("user", heard)
        if not isinstance(text, str) or not (text.strip() or self.speaker is None):
            raise DialogymError(f"{type(self).__name__}.user returned {text!r:.60}. It must return the user's words.")
        if self.speaker == PARTNER:
            self.add_turn(text)
        elif not has_called:
            self.last_words = _without_end(text)[0]

    def close(self, ending: str) -> None:
        self.speaker, self.ending = None, ending
        while self.turns_taken and self.messages[-1]["role"] != "assistant":
            self.messages.pop()

    def defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Scenario, method)

    def call(self, method: str, *arguments: Any) -> Any:
        """A method that may be a user's code."""
        try:
            return getattr(type(self), method)(self, *arguments)
        except DialogymError:
            raise
        except (Exception, SystemExit) as error:
            raise DialogymError(f"{type(self).__name__}.{method} raised {describe_failure(error)}.") from error

    def _result_of(self, call: Mapping[str, Any]) -> Message:
        result, failure = self.toolbox.run(self, call["function"])
        for figure in filter(None, ("tool_calls", failure)):
            self._calls[figure] += 1
        return {"role": "tool", "content": result, "tool_call_id": call["id"]}

    def _unheard(self) -> str:
        """The agent's words since the user last spoke."""
        words = []
        for message in reversed(self.messages):
            if message["role"] == "user":
                break
            if message["role"] == "assistant" and message["content"]:
                words.append(message["content"])
        return "\n".join(reversed(words))

    def _drawn(self, system_prompt: str, known: dict[int, Dialogue], place: int) -> Dialogue:
        if place in known:
            return known[place]
        episode, number = deepcopy(self), place + _DRAWS * USERS.index(self.which_user)
        opening, system = episode._opening(number), system_prompt or episode.system
        for taken in vars(episode).keys() & _RESERVED:
            raise DialogymError(
                f"{type(self).__name__} sets self.{taken}, and Scenario uses that name. Choose another."
            )
        told = [{"role": "system", "content": system}] if system and opening[0]["role"] != "system" else []
        return known.setdefault(place, Dialogue([*told, *opening], {CONVERSATION: f"{number:04}"}))

    def _opening(self, number: int) -> Dialogue:
        place, self.which_user = f"{type(self).__name__}.start", USERS[number >= _DRAWS]
        given = self.call("start", np.random.default_rng(number))
        opening = Dialogue([{"role": "user", "content": given}]) if type(given) is str else as_dialogue(given, place)
        if opening[-1]["role"] != "user":
            raise DialogymError(f"{place} must give messages that end with a turn of the user.")
        return opening


_RESERVED = {name for name, own in vars(Scenario).items() if callable(own)} | {*Scenario.__annotations__}
_RESERVED -= {"start", "user", "score", "outcome", "expert", "novice", "option"}  # these are looked up on the class
"""The names that a hidden state may not have."""


class MadeOnDemand(Sequence[Dialogue]):
    """Prompts that are too many to make at once."""

    def __init__(self, count: int, make: Callable[[int], Dialogue]) -> None:
        self._numbers, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, place: Any) -> Any:
        chosen = self._numbers[place]
        return [*map(self._make, chosen)] if isinstance(chosen, range) else self._make(chosen)


def open_scenario(name: Any, /, check: bool = True, **options: Any) -> partial[Scenario]:
    """What makes each episode of a subclass, of `file.py:Name` or of a registered id. A name may have arguments."""
    if isinstance(name, partial):
        name, options = name.func, name.keywords | options
    elif isinstance(name, str) and ":" in (call := parse_call(name)).name:
        name, options = load_class(call.name, Scenario), call.keywords | options
    elif isinstance(name, str):
        known = {key: spec.kwargs["scenario"] for key, spec in gymnasium.registry.items() if "scenario" in spec.kwargs}
        if full_id(call.name) not in known:
            raise DialogymError(
                f"{name} is no environment that is played in text. Choose from {', '.join(known)}, or give your own "
                "as file.py:Name. The environments of tokens are trained by the cascade command."
            )
        return open_scenario(known[full_id(call.name)], check, **call.keywords | options)
    if not (isinstance(name, type) and issubclass(name, Scenario)):
        raise DialogymError(f"An environment is a subclass of dialogym.Scenario or the name of one, not {name!r:.60}.")
    for taken in toolbox_of(name).methods.keys() & {*dir(Scenario), *Scenario.__annotations__}:
        raise DialogymError(f"{name.__name__}.{taken} cannot be a tool: Scenario uses that name. Choose another.")
    if check:
        made(name, options)
    return partial(name, **options)


def unanswered(messages: Sequence[Message]) -> str:
    """What a player must answer: the other side's last turn, or the results of its own calls, a line for each."""
    if messages[-1]["role"] == "user":
        return messages[-1]["content"]
    return "\n".join(message["content"] for message in last_results(messages))


def _copied(message: Message) -> Message:
    if "tool_calls" not in message:
        return dict(message)
    calls = [{key: {**part} if type(part) is dict else part for key, part in c.items()} for c in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _without_end(text: str) -> tuple[str, bool]:
    is_last = text.rstrip().endswith(END)
    return text.rstrip().removesuffix(END).rstrip() if is_last else text, is_last
