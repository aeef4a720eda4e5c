"""The rules of a conversation, for a batch of them. The learner and every text environment step this one class."""

import time
import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought, swapped
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy, ask
from dialogym.rewards.mix import Mix, Term
from dialogym.rewards.texts import dialogue_episodes
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources

AGENT, PARTNER = "agent", "partner"
END = "<end>"
"""A turn of either side that ends with this ends the talk."""
PARTNER_FAILED, AGENT_STOPPED = "partner_failed", "agent_stopped"
"""The endings that are no part of the rules, and so truncate an episode."""
_PATIENCE = 60  # seconds of nothing but failures, after which a partner counts as down for this step


@dataclass
class Talk:
    """One episode."""

    dialogue: Dialogue
    """As the agent sees it. Once the talk is over, it ends with the agent's last turn."""
    seed: int
    speaker: str | None = AGENT
    """Whose turn it is; None once the talk is over."""
    ending: str = ""
    """Why it is over: `turns`, `agent`, `partner`, `partner_failed` or `agent_stopped`."""
    turns: int = 0
    """How often the agent has spoken."""
    ids: Sequence[int] | None = None
    """Its last turn as a model wrote it, where that is known."""
    thought: str = ""
    """The reasoning before that turn, which only a reward reads."""
    is_cut: bool = False
    """Whether the cap on tokens cut that turn off."""
    last_words: str = ""
    """What the agent is told as the talk ends, and does not answer."""
    error: str = ""
    """How the partner failed. Such an episode is not scored."""
    terms: dict[str, float] = field(default_factory=dict)

    @property
    def mishaps(self) -> dict[str, float]:
        return {PARTNER_FAILED: bool(self.error), AGENT_STOPPED: self.ending == AGENT_STOPPED}

    def close(self, ending: str) -> None:
        self.speaker, self.ending = None, ending
        while self.turns and self.dialogue[-1]["role"] != "assistant":
            self.dialogue.pop()


class Talks:
    """Each slot holds a talk, in which the agent speaks up to `turns` times and a partner answers all but the last.

    `turn_reward` is paid after each of the agent's turns, and `reward` at the end. A game with other rules
    overrides `open`, `add_turn`, `partner_view` and `scored_view`.
    """

    def __init__(
        self,
        reward: Mix,
        turn_reward: Mix | None = None,
        partner: Policy | None = None,
        turns: int = 1,
        resources: Resources | None = None,
    ) -> None:
        """With no `partner`, the starter cascade is opened when one is first needed."""
        if isinstance(turns, bool) or not isinstance(turns, int | np.integer) or turns < 1:
            raise DialogymError(f"turns must be a whole number, 1 or more, not {turns!r}.")
        self.reward, self.turn_reward, self.partner = reward, turn_reward, partner
        if turn_reward:
            turn_reward.training = reward.training
        self.turns, self.resources = int(turns), resources
        self.slots: list[Any] = []
        """The `Talk` in each slot."""
        self._has_warned = False

    def reset(self, prompts: Sequence[Dialogue], seeds: Sequence[int]) -> None:
        """Start a new batch, with one slot for each prompt. The partner takes all its chance from the slot's seed."""
        self.resize(len(prompts))
        self.restart(range(len(prompts)), prompts, seeds)

    def resize(self, count: int) -> None:
        """Make `count` empty slots, each of which counts as over."""
        self.slots = [Talk(Dialogue(), 0, speaker=None) for _ in range(count)]

    def restart(self, slots: Sequence[int], prompts: Sequence[Dialogue], seeds: Sequence[int]) -> None:
        """Start new talks in some slots, and leave the others as they are. The agent must then speak in each."""
        for slot, prompt, seed in zip(slots, prompts, seeds, strict=True):
            self.slots[slot] = self.open(prompt, int(seed))
        self._hear_partner([self.slots[slot] for slot in slots])

    def stateful(self) -> dict[str, Any]:
        """A user's own rewards, by their names in a checkpoint."""
        return self.reward.stateful() | (self.turn_reward.stateful("turn reward") if self.turn_reward else {})

    def waiting(self) -> list[int]:
        """The slots where the agent must speak."""
        return [slot for slot, talk in enumerate(self.slots) if talk.speaker == AGENT]

    @property
    def dialogues(self) -> list[Dialogue]:
        """As the agent sees them. Each is a copy, which later turns do not change."""
        return [copied(talk.dialogue) for talk in self.slots]

    def say(
        self,
        slots: Sequence[int],
        texts: Sequence[str],
        ids: Sequence[Sequence[int]] = (),
        thoughts: Sequence[str] = (),
        cut: Sequence[bool] = (),
    ) -> np.ndarray:
        """Add the agent's turns and the partner's answers. Gives this step's rewards, with NaN where unscored: [slots].

        `thoughts` has any reasoning that is parted from the texts. The partner and each reward are called once.
        """
        talks = self._waiting_in(slots)
        for talk, written, is_cut in zip_longest(talks, ids, cut):
            talk.ids, talk.is_cut = written, bool(is_cut)
        rewards = self.speak(talks, texts, thoughts)
        self._hear_partner(talks)
        return rewards + self.settle(talks)

    def end(self, slots: Sequence[int]) -> np.ndarray:
        """End talks in which the agent cannot go on, and pay for what was said. NaN where it has said nothing."""
        talks = self._waiting_in(slots)
        for talk in talks:
            talk.close(AGENT_STOPPED)
        return self.settle(talks)

    @property
    def named_terms(self) -> list[Term]:
        by_turn = self.turn_reward.terms if self.turn_reward else []
        return self.reward.terms + [replace(term, name=f"turn_{term.name}") for term in by_turn]

    @property
    def terms(self) -> dict[str, np.ndarray]:
        """Each term before its weight, summed over the episode: [all slots]. Those of `turn_reward` begin `turn_`."""
        names = [term.name for term in self.named_terms]
        return {name: np.array([talk.terms.get(name, np.nan) for talk in self.slots]) for name in names}

    def figures(self) -> dict[str, np.ndarray]:
        """More about each episode: [all slots]. NaN marks an episode that a figure's mean leaves out."""
        rows = [self.figures_of(talk) for talk in self.slots]
        return {name: np.array([row[name] for row in rows], dtype=float) for name in (rows[0] if rows else ())}

    def figures_of(self, talk: Any) -> dict[str, float]:
        if self.turns == 1:
            return {}
        return {"turns": talk.turns} | talk.mishaps

    def try_partner(self, prompts: Sequence[Dialogue]) -> None:
        """Raise if the partner fails on each of a few prompts, so that a broken one is found before training."""
        talks = [self.open(prompt, seed) for seed, prompt in enumerate(prompts[:3])]
        for talk in talks:
            if talk.speaker == AGENT:
                self.take(talk, "Hello.")
        talks = [talk for talk in talks if talk.speaker == PARTNER]
        if talks and all(failures := [*map(_failure, self._answers(talks))]):
            raise DialogymError(f"The partner cannot answer: {failures[0]}")

    def take(self, talk: Talk, text: str, thought: str = "") -> None:
        """Add the turn of whichever side must speak. Its reasoning is private, so the rules see only the reply."""
        tagged, reply = split_thought(text)
        if talk.speaker == AGENT:
            talk.thought = thought or tagged
        self.add_turn(talk, reply)

    # The rules.

    def open(self, prompt: Dialogue, seed: int) -> Talk:
        return Talk(deepcopy(as_dialogue(prompt)), seed)

    def add_turn(self, talk: Any, text: str) -> None:
        """Add the reply of whichever side must speak, and decide who speaks next."""
        is_last = text.rstrip().endswith(END)
        text = text.rstrip().removesuffix(END).rstrip() if is_last else text
        if talk.speaker == AGENT:
            talk.dialogue.append({"role": "assistant", "content": text})
            talk.speaker, talk.turns = PARTNER, talk.turns + 1
            if is_last or talk.turns == self.turns:
                talk.close(AGENT if is_last else "turns")
        elif is_last:
            talk.last_words = text
            talk.close(PARTNER)
        else:
            talk.dialogue.append({"role": "user", "content": text})
            talk.speaker = AGENT

    def partner_view(self, talk: Any) -> Dialogue:
        view = swapped(talk.dialogue)
        if system := view.extras.get("partner_system"):
            view.insert(0, {"role": "system", "content": str(system)})
        return view

    def scored_view(self, talk: Any) -> Dialogue:
        """What a reward is given. `extras["farewell"]` has the words with which the partner ended the talk."""
        view = copied(talk.dialogue)
        view.extras["farewell"] = talk.last_words if talk.ending == PARTNER else None
        return view

    def as_scored(self, prompt: Dialogue) -> Dialogue:
        """A prompt with all the columns that a reward will find, for `try_reward`."""
        return Dialogue(prompt, prompt.extras | {"farewell": None})

    def partner_outcome(self, talk: Any, reward: float) -> tuple[float, str]:
        """Where the partner is a player too: its reward for a step that paid the agent `reward`, and its last words."""
        return reward, talk.dialogue[-1]["content"] if talk.ending in (AGENT, "turns") else ""

    # The parts of a step, for an adapter that plays both sides.

    def speak(self, talks: Sequence[Talk], texts: Sequence[str], thoughts: Sequence[str] = ()) -> np.ndarray:
        """Add the agent's turns, and pay `turn_reward` for them."""
        if len(texts) != len(talks) or not all(isinstance(text, str) for text in texts):
            raise DialogymError(f"The agent must give one text for each of {len(talks)} talks, not {texts!r:.80}.")
        for talk, text, thought in zip(talks, texts, thoughts or [""] * len(talks), strict=True):
            self.take(talk, text, thought)
        return self._pay(self.turn_reward, talks, "turn_") if self.turn_reward and talks else np.zeros(len(talks))

    def settle(self, talks: Sequence[Talk]) -> np.ndarray:
        """Pay `reward` for those of `talks` that have just ended, unless their partner failed."""
        rewards = np.array([np.nan if talk.speaker is None else 0.0 for talk in talks])
        for talk in talks:
            if talk.speaker is None and talk.error:
                talk.terms.clear()
        if over := [n for n, talk in enumerate(talks) if talk.speaker is None and talk.turns and not talk.error]:
            rewards[over] = self._pay(self.reward, [talks[place] for place in over])
        return rewards

    def _pay(self, reward: Mix, talks: Sequence[Talk], prefix: str = "") -> np.ndarray:
        views, ids = [*map(self.scored_view, talks)], [talk.ids for talk in talks if talk.ids is not None]
        known = {"thoughts": [talk.thought for talk in talks], "cut": [talk.is_cut for talk in talks]}
        scores = reward.score(
            dialogue_episodes(views, self.resources, ids if len(ids) == len(talks) else None, **known)
        )
        for name, values in scores.terms.items():
            for talk, value in zip(talks, values.tolist(), strict=True):
                talk.terms[prefix + name] = talk.terms.get(prefix + name, 0.0) + value
        return scores.total.cpu().numpy()

    def _hear_partner(self, talks: Sequence[Talk]) -> None:
        talks = [talk for talk in talks if talk.speaker == PARTNER]
        for talk, answer in zip(talks, self._answers(talks) if talks else (), strict=True):
            if failure := _failure(answer):
                self._fail(talk, failure)
            else:
                self.take(talk, str(answer))

    def _answers(self, talks: Sequence[Talk]) -> Sequence[str | BaseException]:
        """One call for all. If that fails, each is asked alone, so that one bad dialogue ends no other."""
        if self.partner is None:
            self.partner = open_policy(str(RunFolder.open(None).path))
        views = [self.partner_view(talk) for talk in talks]
        seeds = [int(np.random.default_rng([talk.seed, talk.turns, 2]).integers(2**31)) for talk in talks]
        try:
            return ask(self.partner, views, seeds)
        except (Exception, SystemExit) as error:
            if len(talks) == 1:
                return [error]
        answers: list[str | BaseException] = []
        last_heard = time.monotonic()
        for talk in talks:  # a server that is down would be tried again and again for each
            answers += self._answers([talk]) if time.monotonic() - last_heard < _PATIENCE else answers[-1:]
            last_heard = time.monotonic() if isinstance(answers[-1], str) else last_heard
        return answers

    def _fail(self, talk: Talk, error: str) -> None:
        talk.error = error
        if talk.turns:
            talk.close(PARTNER_FAILED)
        else:  # an episode cannot end before the agent has acted
            talk.speaker = AGENT
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The partner failed in an episode, which is unscored. Later failures are counted: {error}",
                stacklevel=1,
            )

    def _waiting_in(self, slots: Sequence[int]) -> list[Talk]:
        if wrong := sorted({*map(int, slots)} - {*self.waiting()}):
            raise DialogymError(f"It is not the agent's turn in slots {wrong}. Take the slots from waiting().")
        if len({*slots}) < len(slots):
            raise DialogymError("A slot is named twice. The agent speaks once a step in each.")
        return [self.slots[slot] for slot in slots]


def copied(dialogue: Dialogue) -> Dialogue:
    return Dialogue(map(dict, dialogue), dialogue.extras)


def _failure(answer: str | BaseException) -> str:
    """What is wrong with a partner's answer, if anything."""
    if isinstance(answer, str):
        thought, reply = split_thought(answer)
        return "" if reply.strip() else f"it answered nothing{' after its reasoning' * bool(thought)}."
    return str(answer) if isinstance(answer, DialogymError) else describe_failure(answer)
