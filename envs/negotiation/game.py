"""`dialogym/Negotiation-v0`."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import CONVERSATION, Dialogue, Message
from dialogym.envs.negotiation.bargainer import Bargainer
from dialogym.envs.negotiation.messages import SELECTION, TURNS, read_choice, view, without_moves
from dialogym.envs.negotiation.tables import Share, Table, checked_table, is_pareto, rest_of, tables_from, worth
from dialogym.envs.scenario import AGENT, PARTNER, MadeOnDemand, Scenario
from dialogym.errors import DialogymError
from dialogym.rewards.episodes import Episodes

# A game is many turns after a long statement of the rules, so a chat model plays shorter ones, and fewer.
_CHAT_MODEL_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"turns": 2, "test_queries": 4, "test_episodes": 4},
    "small": {"turns": 4, "steps": 30, "test_queries": 64, "test_episodes": 64},
    "paper": {"turns": 10},
}
_NEGOTIATOR: dict[str, Any] = {
    "turns": 10, "temperature": 0.5, "max_new_tokens": 32, "algorithm": "rloo", "batch": 16, "samples": 8,
    "micro_batch": 32, "rate": 1e-3, "anchor": 0.1, "test_queries": 1000, "check_every": 25, "check_queries": 128,
}  # fmt: skip
_NEGOTIATOR_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"imitation_steps": 150, "steps": 5, "batch": 8, "test_queries": 64},
    "small": {"steps": 60},
    # The drift from people's language grows with the steps, so a long run is held more firmly.
    "paper": {"imitation_steps": 8000, "steps": 500, "batch": 64, "rate": 5e-4, "anchor": 0.2},
}


def points(episodes: Episodes) -> list[int]:
    """The game's own reward."""
    return episodes.extras["score"]


class Negotiation(Scenario):
    """Divide books, hats and balls with a partner who values them differently (Lewis et al., 2017).

    ## Description
    The sides talk until one writes `<selection>`. Then each says in private what it takes, the agent first.

    ## Action Space
    Any text: the agent's next turn, or at the end its choice, such as `books=1 hats=0 balls=2`.

    ## Observation Space
    Any text. The first states the game, and the one after `<selection>` asks for the choice. The others are the
    partner's turns. `info["messages"]` has the whole dialogue so far.

    ## Rewards
    At the end, the worth of the agent's items, from 0 to 10, if the two choices fit together. Otherwise 0.

    ## Episode End
    It terminates with the choice, or when each side has had `turns` turns. It is truncated when the partner fails or
    answers nothing, and is then unscored.

    ## Arguments
    `scenarios`, `system_prompt`, `reward`, `turn_reward`, `turns`, `partner`, `first`, `device`, `render_mode`:
    see docs/environments/negotiation.md.
    """

    turns, option, has_own_prompts = TURNS, "scenario", True
    default_reward = f"{__name__}:points"

    def __init__(self, first: str | None = None) -> None:
        if first not in (None, AGENT, PARTNER):
            raise DialogymError(f'first must be "{AGENT}" or "{PARTNER}", not {first!r}.')
        self._first = first
        self._said: list[tuple[str, str]] = []
        self._choices: dict[str, Share | None] = {}  # None is a choice that could not be read

    def default_partner(self) -> Bargainer:
        return Bargainer()

    def presets(self, size: str, has_data: bool) -> dict[str, Any]:
        sizes = _NEGOTIATOR | _NEGOTIATOR_SIZES[size] if has_data else _CHAT_MODEL_SIZES[size]
        return sizes | {"reward": [self.default_reward]}

    def prompts(self, source: Any, system_prompt: str) -> Sequence[Dialogue]:
        tables = tables_from(source)
        return MadeOnDemand(len(tables), partial(_prompt, tables, system_prompt))

    def open(self, prompt: Dialogue) -> None:
        self._table = checked_table([self.columns.pop(name, None) for name in Table._fields], "A negotiation's prompt")
        self._system = [dict(message) for message in prompt if message["role"] == "system"]
        self.speaker, self.messages = self._first or (AGENT, PARTNER)[self.rng.integers(2)], self._view(AGENT)

    def add_turn(self, text: str) -> None:
        speaker = str(self.speaker)
        self.turns_taken += speaker == AGENT
        if self._is_selected:
            self._choices[speaker] = read_choice(text, self._table.counts)
            if speaker == AGENT:
                self.messages.append({"role": "assistant", "content": text})
                self.messages.extras["choosing"], self.speaker = False, PARTNER
            else:
                self._finish("deal" if self.outcome()["agreed"] else "no_deal")
            return
        # What follows the word is dropped, since a model may run on into its private choice.
        words, selection, _ = text.partition(SELECTION)
        self._said.append((speaker, words + selection))
        self.messages, self.speaker = self._view(AGENT), AGENT if selection or speaker == PARTNER else PARTNER
        if not selection and len(self._said) == 2 * self.turns:
            self._finish("turns")

    def outcome(self) -> dict[str, Any]:
        own, other, table = self._choices.get(AGENT), self._choices.get(PARTNER), self._table
        if own is None or other != rest_of(own, table.counts):
            return {"score": 0, "partner_score": 0, "agreed": False, "pareto": False}
        scores = {"score": worth(own, table.values), "partner_score": worth(other, table.partner_values)}
        return scores | {"agreed": True, "pareto": is_pareto(table, own)}

    def results(self) -> dict[str, Any]:
        return self.outcome() | {"partner_values": self._table.partner_values}

    def figures(self, results: Mapping[str, Any]) -> dict[str, float]:
        """As in the paper, `pareto` is a share of the games that were agreed."""
        return super().figures(results) | {
            "pareto": results["pareto"] if results["agreed"] else np.nan,
            "malformed": self._choices.get(AGENT, ()) is None,
            "turns": self.turns_taken - (AGENT in self._choices),
        }

    def speech(self, messages: Sequence[Message]) -> list[Message]:
        return without_moves(messages)

    def partner_view(self) -> Dialogue:
        return self._view(PARTNER)

    def partner_outcome(self, reward: float) -> tuple[float, str]:
        return float(self.outcome()["partner_score"]), self._result(PARTNER)

    @property
    def _is_selected(self) -> bool:
        return bool(self._said) and self._said[-1][1].endswith(SELECTION)

    def _view(self, side: str) -> Dialogue:
        values = self._table.values if side == AGENT else self._table.partner_values
        said = [(speaker == side, text) for speaker, text in self._said]
        seen = view(self._table.counts, values, said, self._is_selected, self.turns)
        return Dialogue([*self._system, *seen], self.columns | seen.extras) if side == AGENT else seen

    def _finish(self, ending: str) -> None:
        self.close(ending)
        self.last_words = self._result(AGENT)

    def _result(self, side: str) -> str:
        """How the game ended, in words for one side."""
        own, other = ("score", "partner_score") if side == AGENT else ("partner_score", "score")
        if self.ending == "deal":
            return f"It is a deal. Your points: {self.outcome()[own]}. The other person's: {self.outcome()[other]}."
        if self.ending == "turns":
            return f"No deal: nobody wrote {SELECTION} in time. Both get 0."
        if self._choices.get(side, ()) is None:
            return "No deal: your choice could not be read, or took more than there is. Both get 0."
        return "No deal: the two choices do not fit together. Both get 0."


def _prompt(tables: Sequence[Table], system_prompt: str, number: int) -> Dialogue:
    """Its name parts tables that open with the same text. The agent sees that, so it is a hash of the values."""
    table, system = tables[number], [{"role": "system", "content": system_prompt}] if system_prompt else []
    opening, name = view(table.counts, table.values), hashlib.sha256(str(tuple(table)).encode()).hexdigest()[:16]
    return Dialogue(system + opening, opening.extras | {"partner_values": table.partner_values, CONVERSATION: name})
