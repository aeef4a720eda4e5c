"""An environment's view of `Talks`: where prompts come from, and texts and infos at the edge."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import logger, spaces
from gymnasium.error import CustomSpaceError
from gymnasium.vector.utils import create_shared_memory

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.single import ActionError, Infos, Outcome, chosen_examples, use_one_thread_in_a_worker
from dialogym.envs.talks import AGENT, PARTNER_FAILED, Talk, Talks, copied
from dialogym.errors import DialogymError
from dialogym.reports.terminal import one_line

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
    """A batch of slots, as the single environments, their twins and the library adapters drive it."""

    option: str
    """The key of `reset`'s options that gives an episode's start outright."""

    def __init__(self, slots: int, talks: Talks, prompts: Sequence[Dialogue]) -> None:
        use_one_thread_in_a_worker()
        self.talks, self.prompts = talks, prompts
        self.observation_space, self.action_space = AnyText(), AnyText()
        talks.resize(slots)

    def refuse(self, unknown: Mapping[str, Any]) -> None:
        known = list(inspect.signature(type(self)).parameters)[1:-1]
        for name in unknown:
            raise DialogymError(f"This environment has no argument {name}. It takes {', '.join(known)}, render_mode.")

    def prompt_of(self, value: Any) -> Dialogue:
        """What the option gave, as a prompt."""
        raise NotImplementedError

    def draw(
        self, slot: int, rng: np.random.Generator, options: Mapping[str, Any] | None
    ) -> tuple[Dialogue, int, dict[str, Any]]:
        """A slot's prompt, its seed, and the part of its info that says which prompt it is."""
        options = options or {}
        for name in options.keys() - {self.option, "example", "reset_mask"}:
            logger.warn("reset() ignores the option %r. It takes %r or 'example'.", name, self.option)
        seed = int(rng.integers(2**63))
        if self.option in options:
            return self.prompt_of(options[self.option]), seed, {}
        if "example" in options:
            example = int(chosen_examples(options["example"], len(self.talks.slots), len(self.prompts))[slot])
        else:
            example = int(rng.integers(len(self.prompts)))
        return self.prompts[example], seed, {"example": example}

    def start(
        self, slots: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any] | None = None
    ) -> Infos:
        numbers = slots.tolist()
        prompts, seeds, infos = zip(*(self.draw(slot, rngs[slot], options) for slot in numbers), strict=True)
        self.talks.restart(numbers, prompts, seeds)
        return {slot: info | self.info(self.talks.slots[slot]) for slot, info in zip(numbers, infos, strict=True)}

    def advance(self, actions: Any) -> Outcome:
        talks, slots = self.talks.slots, self.talks.waiting()
        if isinstance(actions, str) or not hasattr(actions, "__len__") or len(actions) != len(talks):
            raise ActionError(f"Give a list of {len(talks)} texts, one for each slot, and not {actions!r:.60}.")
        rewards, (terminated, truncated) = np.zeros(len(talks)), np.zeros((2, len(talks)), dtype=bool)
        rewards[slots] = self.talks.say(slots, [checked_text(actions[slot]) for slot in slots])
        for slot in slots:
            truncated[slot] = talks[slot].ending == PARTNER_FAILED
            terminated[slot] = talks[slot].speaker is None and not truncated[slot]
        infos = {slot: self.info(talks[slot], rewards[slot]) for slot in slots}
        # A NaN would spread through every wrapper that keeps a mean.
        return Outcome(np.nan_to_num(rewards), terminated, truncated, infos)

    def info(self, talk: Talk, reward: float = 0.0) -> dict[str, Any]:
        info: dict[str, Any] = {"messages": copied(talk.dialogue), "unscored": bool(np.isnan(reward))}
        if talk.speaker is None:
            info |= {"ending": talk.ending, "reward_terms": dict(talk.terms)}
        return info | ({"partner_error": talk.error} if talk.error else {})

    def observe(self) -> tuple[str, ...]:
        return tuple(
            talk.dialogue[-1]["content"] if talk.speaker == AGENT else talk.last_words for talk in self.talks.slots
        )

    def render(self) -> list[str]:
        texts = []
        for talk in self.talks.slots:
            lines = [(_SPEAKERS.get(message["role"], message["role"]), message["content"]) for message in talk.dialogue]
            lines += [("end", talk.last_words)] * bool(talk.last_words)
            texts.append("".join(f"{speaker + ':':<10}{one_line(text)}\n" for speaker, text in lines))
        return texts


def checked_text(action: Any) -> str:
    if not isinstance(action, str):
        raise ActionError(f"The action {action!r:.60} is outside the action space: an action is a text.")
    return str(action)
