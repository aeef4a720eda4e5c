"""A scenario as a Gymnasium environment and its batched twin, with texts and infos at the edge."""

import inspect
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import logger, spaces
from gymnasium.error import CustomSpaceError
from gymnasium.vector.utils import create_shared_memory

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.tool_calls import TOOLS, as_plain, as_text, tools_of
from dialogym.corpus.transcripts import PARTNER_FAILED
from dialogym.envs.conversations import Conversations, Slot
from dialogym.envs.scenario import AGENT, Scenario, open_scenario, unanswered
from dialogym.envs.single import ActionError, DialogueEnv, Infos, Stepped, chosen_examples, use_one_thread_in_a_worker
from dialogym.envs.vector import DialogueVectorEnv
from dialogym.errors import DialogymError
from dialogym.policies.naming import open_policy
from dialogym.reports.terminal import one_line
from dialogym.rewards.mix import NO_TERMS, Mix, RewardSpec

_SAMPLED_LETTERS = " abcdefghijklmnopqrstuvwxyz"
_LONGEST_SAMPLE = 40
_SPEAKERS = {"user": "partner", "assistant": "agent"}


class AnyText(spaces.Text):
    """Any string. Gymnasium's own `Text` holds only those of a fixed set of characters."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, min_length=0, charset=_SAMPLED_LETTERS)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        """A few random letters."""
        length, letters = mask or probability or (None, None)
        given = (int(self.np_random.integers(1, _LONGEST_SAMPLE + 1)) if length is None else length, letters)
        return super().sample(probability=given) if probability else super().sample(mask=given)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "AnyText()"


@create_shared_memory.register(AnyText)
def _refuse_shared_memory(space: AnyText, n: int = 1, ctx: Any = None) -> None:
    """On this error, `AsyncVectorEnv` tells the user to pass `shared_memory=False`."""
    raise CustomSpaceError("A text of any length does not fit in shared memory.")


class TextTask:
    """A batch of slots, as the single environment, its twin and the libraries' adapters drive it."""

    def __init__(
        self,
        slots: int,
        scenario: Any,
        system_prompt: str = "",
        reward: RewardSpec | None = None,
        turn_reward: RewardSpec | None = None,
        turns: int | None = None,
        partner: Any = None,
        device: str = "cpu",
        user: str = "train",
        **options: Any,
    ) -> None:
        """`options` are the scenario's own, and its prompts."""
        use_one_thread_in_a_worker()
        kind: Any = open_scenario(scenario, check=False).func
        source, own = options.pop(f"{kind.option}s", None), inspect.signature(kind).parameters
        if not any(argument.kind == argument.VAR_KEYWORD for argument in own.values()):
            for name in options.keys() - own.keys():
                known = [f"{kind.option}s", *list(inspect.signature(TextTask).parameters)[2:-1], *own, "render_mode"]
                raise DialogymError(f"This environment has no argument {name}. It takes {', '.join(known)}.")
        make = open_scenario(scenario, **options)
        rules: Scenario = make()
        if user == "test" and not rules.defines("start"):
            raise DialogymError(f"{kind.__name__} has no test user, since it has no start method. Leave user out.")
        self.system_prompt, self.prompts = system_prompt, rules.prompts_of(user, source, system_prompt)
        if reward is None:
            reward = NO_TERMS if turn_reward is not None and rules.default_reward == "match" else rules.default_reward
        at_end = Mix(reward, str(device), **rules.reward_options())
        self.conversations = Conversations(
            make,
            at_end,
            None if turn_reward is None else Mix(turn_reward, at_end.models),
            None if partner is None else open_policy(partner, str(device)),
            turns,
        )
        if isinstance(self.prompts, list):  # a user's own, which may lack what a built-in reward needs
            self.conversations.try_rewards(self.prompts, own=False)
        self.conversations.slots = [None] * slots
        self.observation_space, self.action_space = AnyText(), AnyText()

    def draw(
        self, place: int, rng: np.random.Generator, options: Mapping[str, Any] | None
    ) -> tuple[Dialogue, int, dict[str, Any]]:
        """A slot's prompt, its seed, and the part of its info that says which prompt it is."""
        options, rules = options or {}, self.conversations.rules
        for name in options.keys() - {rules.option, "example", "reset_mask"}:
            logger.warn("reset() ignores the option %r. It takes %r or 'example'.", name, rules.option)
        seed = int(rng.integers(2**63))
        if rules.option in options:
            return rules.prompts([options[rules.option]], self.system_prompt)[0], seed, {}
        if "example" in options:
            example = int(chosen_examples(options["example"], len(self.conversations.slots), len(self.prompts))[place])
        else:
            example = int(rng.integers(len(self.prompts)))
        return self.prompts[example], seed, {"example": example}

    def start(
        self, slots: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None = None
    ) -> Infos:
        places = slots.tolist()
        prompts, seeds, infos = zip(*(self.draw(place, rngs[place], options) for place in places), strict=True)
        self.conversations.restart(places, prompts, seeds)
        return {n: info | self.info(self.conversations.slots[n]) for n, info in zip(places, infos, strict=True)}

    def advance(self, actions: Any) -> Stepped:
        slots, places = self.conversations.slots, self.conversations.waiting()
        if isinstance(actions, str) or not hasattr(actions, "__len__") or len(actions) != len(slots):
            raise ActionError(f"Give a list of {len(slots)} texts, one for each slot, and not {actions!r:.60}.")
        paid = self.conversations.say(places, [checked_text(actions[place]) for place in places])
        step = Stepped(np.zeros(len(slots)), np.zeros(len(slots), bool), np.zeros(len(slots), bool), {})
        for place, reward in zip(places, paid.tolist(), strict=True):
            step.infos[place] = self.info(slots[place], reward)
            if not math.isnan(reward):  # it would spread through every wrapper that keeps a mean
                step.rewards[place] = reward
            if (scenario := slots[place].scenario).speaker is None:
                (step.truncated if scenario.ending == PARTNER_FAILED else step.terminated)[place] = True
        return step

    def info(self, slot: Slot, reward: float = 0.0) -> dict[str, Any]:
        scenario, view = slot.scenario, slot.scenario.agent_view()
        tools = view.extras[TOOLS] if scenario.toolbox.methods else tools_of(view)
        info = {"messages": view, "tools": tools, "unscored": math.isnan(reward)}
        if scenario.speaker is None:
            info = scenario.call("outcome") | info | {"ending": scenario.ending, "reward_terms": dict(slot.terms)}
        return info | ({"partner_error": slot.error} if slot.error else {})

    def observe(self) -> tuple[str, ...]:
        return tuple(_told(slot.scenario) if slot else "" for slot in self.conversations.slots)

    def render(self) -> list[str]:
        texts = []
        for slot in self.conversations.slots:
            messages, last_words = (slot.scenario.messages, slot.scenario.last_words) if slot else ([], "")
            lines = [(_SPEAKERS.get(message["role"], message["role"]), as_text(message)) for message in messages]
            lines += [("end", last_words)] * bool(last_words)
            texts.append("".join(f"{speaker + ':':<10}{one_line(text)}\n" for speaker, text in lines))
        return texts


class TextEnv(DialogueEnv):
    """Any `Scenario`, whose docstring describes it. Actions and observations are whole turns of any text."""

    task_type = TextTask


class TextVectorEnv(DialogueVectorEnv):
    task_type = TextTask


def register(name: str, scenario: Any) -> None:
    """Give a `Scenario`, or one that is named as `file.py:Name`, an id for `gymnasium.make` and `make_vec`."""
    open_scenario(scenario, check=False)
    points = {"entry_point": f"{__name__}:TextEnv", "vector_entry_point": f"{__name__}:TextVectorEnv"}
    gymnasium.register(name, **points, kwargs={"scenario": scenario})  # type: ignore[arg-type]


def play_lines(scenario: Any, lines: Iterable[str], seed: int | None = None, **arguments: Any) -> Iterator[str]:
    """Gives what to show before each line that a person types. One episode follows another until the lines run out."""
    if seed is not None and seed < 0:
        raise DialogymError(f"The seed must be 0 or more, not {seed}.")
    env = TextEnv(scenario=scenario, **arguments)
    text, info = env.reset(seed=seed)
    text = "\n\n".join([*(each["content"] for each in as_plain(info["messages"]) if each["role"] == "system"), text])
    yield "\n".join(map(one_line, text.splitlines()))
    for line in filter(str.strip, lines):
        text, reward, terminated, truncated, info = env.step(line)
        if terminated or truncated:
            end = f"The other side failed: {info['partner_error']}" if truncated else f"Your reward: {reward:g}."
            text = f"{text}\n{end}\n\nA new game begins.\n{env.reset()[0]}".lstrip()
        yield "\n".join(map(one_line, text.splitlines()))


def checked_text(action: Any) -> str:
    if not isinstance(action, str):
        raise ActionError(f"The action {action!r:.60} is outside the action space: an action is a text.")
    return str(action)


def _told(scenario: Scenario) -> str:
    return unanswered(scenario.messages) if scenario.speaker == AGENT else scenario.last_words
