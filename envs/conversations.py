"""A batch of episodes of one scenario, with their partner and their rewards. Every text environment steps this."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought
from dialogym.corpus.tool_calls import TOOLS
from dialogym.corpus.transcripts import AGENT_FAILED, AGENT_STOPPED, PARTNER_FAILED, Transcript, Turn
from dialogym.envs.scenario import AGENT, PARTNER, Scenario
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy, ask
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Mix, Term, try_reward

_PATIENCE = 60  # seconds of nothing but failures, after which a partner counts as down for this step


@dataclass
class Slot:
    """One episode: its scenario, and what the runner knows beside that."""

    scenario: Scenario
    prompt: Dialogue
    seed: int
    turns: list[Turn] = field(default_factory=list)
    paid: list[float] = field(default_factory=list)
    terms: dict[str, float] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    """How the partner or the agent failed. Such an episode is not scored."""


class Conversations:
    """`turn_reward` is paid after each of the agent's turns, and `reward` at the end.

    The `partner` is by default the scenario's rule-based user, or else its default partner.
    """

    def __init__(
        self,
        scenario: Callable[[], Scenario],
        reward: Mix,
        turn_reward: Mix | None = None,
        partner: Policy | None = None,
        turns: int | None = None,
    ) -> None:
        self.make, self.rules = scenario, scenario()
        turns = self.rules.turns if turns is None else turns
        if isinstance(turns, bool) or not isinstance(turns, int | np.integer) or turns < 1:
            raise DialogymError(f"turns must be a whole number, 1 or more, not {turns!r}.")
        self.reward, self.turn_reward, self.partner, self.turns = reward, turn_reward, partner, int(turns)
        if turn_reward:
            turn_reward.training = reward.training
        self.slots: list[Any] = []
        self._has_warned = False

    @property
    def rewards(self) -> list[Mix]:
        return [mix for mix in (self.reward, self.turn_reward) if mix]

    @property
    def named_terms(self) -> list[Term]:
        """The names of those of `turn_reward` begin `turn_`."""
        by_turn = self.turn_reward.terms if self.turn_reward else []
        return self.reward.terms + [replace(term, name=f"turn_{term.name}") for term in by_turn]

    def stateful(self) -> dict[str, Any]:
        """A user's own rewards, by their names in a checkpoint."""
        return self.reward.stateful() | (self.turn_reward.stateful("turn reward") if self.turn_reward else {})

    def try_rewards(self, prompts: Sequence[Dialogue], progress: Progress = SILENT, own: bool = True) -> None:
        """Raise if a reward fails on stand-in replies. Without `own`, only the built-in ones are tried."""
        scenario = self.open(prompts[0], 0).scenario
        results = scenario.results() | ({TOOLS: tools} if (tools := scenario.toolbox.schemas()) else {})
        for mix in self.rewards:
            try_reward(mix, [Dialogue(prompt, prompt.extras | results) for prompt in prompts], progress, own)

    def try_partner(self, prompts: Sequence[Dialogue]) -> None:
        """Raise if the partner fails on each of a few prompts, so that a broken one is found before training."""
        slots = [self.open(prompt, seed) for seed, prompt in enumerate(prompts[:3])]
        for slot in slots:
            if slot.scenario.speaker == AGENT:
                slot.scenario.add_turn("Hello.")
        slots = self._for_the_partner(slots)
        if slots and all(failures := [*map(_failure, self._answers(slots))]):
            raise DialogymError(f"The partner cannot answer: {failures[0]}")

    def reset(self, prompts: Sequence[Dialogue], seeds: Sequence[int]) -> None:
        """Start a new batch, with one slot for each prompt. An episode takes all its chance from its seed."""
        self.slots = [None] * len(prompts)
        self.restart(range(len(prompts)), prompts, seeds)

    def restart(self, places: Sequence[int], prompts: Sequence[Dialogue], seeds: Sequence[int]) -> None:
        """Start new episodes in some slots, and leave the others as they are. The agent must then speak in each."""
        for place, prompt, seed in zip(places, prompts, seeds, strict=True):
            self.slots[place] = self.open(prompt, int(seed))
        self._hear_others([self.slots[place] for place in places])

    def open(self, prompt: Dialogue, seed: int) -> Slot:
        slot = Slot(self.make(), as_dialogue(prompt), seed)
        slot.scenario.begin(slot.prompt, seed, self.turns)
        return slot

    def waiting(self) -> list[int]:
        """The slots where the agent must speak."""
        return [place for place, slot in enumerate(self.slots) if slot and slot.scenario.speaker == AGENT]

    def say(self, places: Sequence[int], turns: Sequence[Turn | str]) -> np.ndarray:
        """Add the agent's turns and the others' answers. Gives this step's rewards, with NaN where unscored: [places].

        The partner and each reward are called once.
        """
        slots = self._waiting_in(places)
        by_turn = self.speak(slots, turns).tolist()
        self._hear_others(slots)
        for slot, first, second in zip(slots, by_turn, self.settle(slots).tolist(), strict=True):
            slot.paid.append(first + second)
        return np.array([slot.paid[-1] for slot in slots])

    def end(self, places: Sequence[int]) -> None:
        """End episodes in which the agent cannot go on, and pay for what it has said."""
        slots = self._waiting_in(places)
        for slot in slots:
            slot.scenario.close(AGENT_STOPPED)
        for slot, reward in zip(slots, self.settle(slots).tolist(), strict=True):
            if slot.paid:  # a partner that speaks first may leave no room for any turn
                slot.paid[-1] += reward

    def abandon(self, place: int, error: str) -> None:
        """End an episode for which the agent gave no answer. It is unscored."""
        (slot,) = self._waiting_in([place])
        slot.error = error
        slot.scenario.close(AGENT_FAILED)
        slot.paid += self.settle([slot]).tolist()

    def transcript(self, slot: Slot) -> Transcript:
        """Of an episode that is over."""
        scenario, turns, figures = slot.scenario, slot.turns, dict[str, float]()
        if is_sampled := all(turn.ids for turn in turns):
            sums = {"tokens": sum(len(turn.ids) for turn in turns), "cut_share": sum(turn.is_cut for turn in turns)}
            figures = {name: total / max(len(turns), 1) for name, total in sums.items()}
        own, agent_error = scenario.figures(slot.results), slot.error if scenario.ending == AGENT_FAILED else ""
        partner_error = "" if agent_error else slot.error
        if slot.error:  # it has no outcome
            own = dict.fromkeys(own, np.nan) | {"turns": own["turns"]}
        if self.turns > 1 or len(own) > 1:
            figures |= own | {PARTNER_FAILED: bool(partner_error), AGENT_STOPPED: scenario.ending == AGENT_STOPPED}
        view = scenario.agent_view()
        tools = {TOOLS: view.extras[TOOLS]} if TOOLS in view.extras else {}
        return Transcript(
            slot.prompt,
            Dialogue(view, slot.prompt.extras | tools | slot.results),
            reward=sum(slot.paid) if slot.paid else np.nan,
            terms={term.name: slot.terms.get(term.name, np.nan) for term in self.named_terms},
            ending=scenario.ending,
            cut=any(turn.is_cut for turn in turns) if is_sampled else None,
            thought=turns[-1].thought if turns else "",
            figures={name: float(value) for name, value in figures.items()},
            results=slot.results,
            partner_error=partner_error,
            agent_error=agent_error,
            turns=turns,
            paid=slot.paid,
        )

    # The parts of a step, for an adapter that plays both sides.

    def speak(self, slots: Sequence[Slot], turns: Sequence[Turn | str]) -> np.ndarray:
        """Add the agent's turns, and pay `turn_reward` for them. Reasoning is private: the rules see only the reply."""
        for slot, given in zip(slots, turns, strict=True):
            turn = Turn([], [], [], given) if isinstance(given, str) else given
            tagged, reply = split_thought(turn.text)
            slot.turns.append(turn if reply == turn.text else replace(turn, text=reply, thought=turn.thought or tagged))
            slot.scenario.add_turn(reply)
        if not (self.turn_reward and slots):
            return np.zeros(len(slots))
        return self._pay(self.turn_reward, slots, [slot.scenario.results() for slot in slots], "turn_")

    def settle(self, slots: Sequence[Slot]) -> np.ndarray:
        """Pay `reward` for those of `slots` that have just ended, unless their partner failed."""
        rewards, scored = np.zeros(len(slots)), []
        for place, slot in enumerate(slots):
            if slot.scenario.speaker is None:
                rewards[place], slot.results = np.nan, slot.scenario.results()
                if slot.error:
                    slot.terms.clear()
                elif slot.turns:
                    scored.append(place)
        if over := [slots[place] for place in scored]:
            rewards[scored] = self._pay(self.reward, over, [slot.results for slot in over])
        return rewards

    def _pay(self, reward: Mix, slots: Sequence[Slot], results: Sequence[dict[str, Any]], name: str = "") -> np.ndarray:
        if [term.spec for term in reward.terms] == ["score"] and "score" in results[0] and not reward.watch:
            # The scenario has checked this number. Passing it through torch would take longer than a whole episode.
            total = np.array([columns["score"] for columns in results], dtype=float)
            terms: Mapping[str, Any] = {reward.terms[0].name: total}
        else:
            scores = reward.score(self._episodes(reward, slots, results))
            total, terms = scores.total.cpu().numpy(), scores.terms
        for term, values in terms.items():
            for slot, value in zip(slots, values.tolist(), strict=True):
                slot.terms[name + term] = slot.terms.get(name + term, 0.0) + value
        return total

    def _episodes(self, reward: Mix, slots: Sequence[Slot], results: Sequence[dict[str, Any]]) -> Episodes:
        dialogues, last = [], [slot.turns[-1] for slot in slots]
        for slot, columns in zip(slots, results, strict=True):
            said = slot.scenario.agent_view()
            while said[-1]["role"] != "assistant":  # a game or a tool may answer at once
                said.pop()
            dialogues.append(Dialogue(said, said.extras | columns))
        ids = [turn.ids for turn in last] if all(turn.ids for turn in last) else None
        known: dict[str, Any] = {"thoughts": [turn.thought for turn in last], "cut": [turn.is_cut for turn in last]}
        return reward.episodes(dialogues, ids, **known)

    def _hear_others(self, slots: Sequence[Slot]) -> None:
        """First the speakers that the scenario plays itself, and then the partner, for all its slots at once."""
        if not (slots := self._for_the_partner(slots)):
            return
        for slot, answer in zip(slots, self._answers(slots), strict=True):
            if failure := _failure(answer):
                self._fail(slot, failure)
            else:
                slot.scenario.add_turn(str(answer))

    def _for_the_partner(self, slots: Sequence[Slot]) -> list[Slot]:
        if self.partner is None and self.rules.defines("user"):
            for slot in slots:
                if slot.scenario.turns_taken:
                    slot.scenario.take_own_turns()
        return [slot for slot in slots if slot.scenario.speaker == PARTNER]

    def _answers(self, slots: Sequence[Slot]) -> Sequence[str | BaseException]:
        """One call for all. If that fails, each is asked alone, so that one bad dialogue ends no other."""
        if self.partner is None:
            self.partner = open_policy(self.rules.default_partner(), self.reward.models.device)
        views = [slot.scenario.partner_view() for slot in slots]
        rngs = (np.random.default_rng([slot.seed, slot.scenario.turns_taken, 2]) for slot in slots)
        try:
            return ask(self.partner, views, [int(rng.integers(2**31)) for rng in rngs])
        except (Exception, SystemExit) as error:
            if len(slots) == 1:
                return [error]
        answers: list[str | BaseException] = []
        last_heard = time.monotonic()
        for slot in slots:  # a server that is down would be tried again and again for each
            answers += self._answers([slot]) if time.monotonic() - last_heard < _PATIENCE else answers[-1:]
            last_heard = time.monotonic() if isinstance(answers[-1], str) else last_heard
        return answers

    def _fail(self, slot: Slot, error: str) -> None:
        slot.error = error
        if slot.turns:
            slot.scenario.close(PARTNER_FAILED)
        else:  # an episode cannot end before the agent has acted
            slot.scenario.speaker = AGENT
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The partner failed in an episode, which is unscored. Later failures are counted: {error}",
                stacklevel=1,
            )

    def _waiting_in(self, places: Sequence[int]) -> list[Slot]:
        if wrong := {*places}.difference(self.waiting()):
            raise DialogymError(
                f"It is not the agent's turn in slots {sorted(map(int, wrong))}. Take the slots from waiting()."
            )
        return [self.slots[place] for place in places]


def _failure(answer: str | BaseException) -> str:
    """What is wrong with a partner's answer, if anything."""
    if isinstance(answer, str):
        return "" if answer.strip() else "it answered nothing."
    return str(answer) if isinstance(answer, DialogymError) else describe_failure(answer)
