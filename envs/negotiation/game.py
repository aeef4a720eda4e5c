"""The rules of a negotiation, for a batch of them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue, Message
from dialogym.envs.negotiation.bargainer import Bargainer
from dialogym.envs.negotiation.messages import SELECTION, TURNS, read_choice, view
from dialogym.envs.negotiation.scenarios import Scenario, Share, checked_scenario, is_pareto, rest_of, worth
from dialogym.envs.talks import AGENT, PARTNER, Talk, Talks, copied
from dialogym.errors import DialogymError
from dialogym.policies.policy import Policy
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Mix
from dialogym.runs.resources import Resources


@dataclass(kw_only=True)
class Game(Talk):
    """Its `ending` is `deal`, `no_deal`, `turns`, `partner_failed` or `agent_stopped`."""

    scenario: Scenario
    system: list[Message]
    """The prompt's system messages, which are the agent's alone."""
    columns: dict[str, Any]
    """The prompt's other columns."""
    said: list[tuple[str, str]] = field(default_factory=list)
    """Each turn's speaker and text."""
    choices: dict[str, Share | None] = field(default_factory=dict)
    """What each side took, once it has chosen; None for a malformed choice."""

    @property
    def is_selected(self) -> bool:
        return bool(self.said) and self.said[-1][1].endswith(SELECTION)

    @property
    def outcome(self) -> dict[str, Any]:
        own, other = self.choices.get(AGENT), self.choices.get(PARTNER)
        if own is None or other != rest_of(own, self.scenario.counts):
            return {"score": 0, "partner_score": 0, "agreed": False, "pareto": False}
        scores = {
            "score": worth(own, self.scenario.values),
            "partner_score": worth(other, self.scenario.partner_values),
        }
        return scores | {"agreed": True, "pareto": is_pareto(self.scenario, own)}


def points(episodes: Episodes) -> list[int]:
    """The game's own reward."""
    return episodes.extras["score"]


class Negotiations(Talks):
    """The sides take turns until one writes `<selection>`. Then the agent chooses in private, and then the partner.

    Prompts come from `opening`. The slot's seed decides who speaks first, unless `extras["first"]` names a side.
    """

    def __init__(
        self,
        reward: Mix | None = None,
        turn_reward: Mix | None = None,
        partner: Policy | None = None,
        turns: int = TURNS,
        resources: Resources | None = None,
    ) -> None:
        """By default the reward is the agent's points, and the partner is the `Bargainer`."""
        super().__init__(reward or Mix(points), turn_reward, partner or Bargainer(), turns, resources)

    def open(self, prompt: Dialogue, seed: int) -> Game:
        columns = dict(getattr(prompt, "extras", {}))
        scenario = checked_scenario([columns.pop(name, None) for name in Scenario._fields], "A negotiation's prompt")
        first = columns.pop("first", None) or (AGENT, PARTNER)[np.random.default_rng([seed, 0, 3]).integers(2)]
        if first not in (AGENT, PARTNER):
            raise DialogymError(f'first must be "{AGENT}" or "{PARTNER}", not {first!r}.')
        system = [dict(message) for message in prompt if message["role"] == "system"]
        game = Game(Dialogue(), seed, first, scenario=scenario, system=system, columns=columns)
        game.dialogue = self._view(game, AGENT)
        return game

    def add_turn(self, talk: Game, text: str) -> None:
        speaker = str(talk.speaker)
        talk.turns += speaker == AGENT
        if talk.is_selected:
            talk.choices[speaker] = read_choice(text, talk.scenario.counts)
            if speaker == AGENT:
                talk.dialogue.append({"role": "assistant", "content": text})
                talk.dialogue.extras["choosing"], talk.speaker = False, PARTNER
            else:
                _close(talk, "deal" if talk.outcome["agreed"] else "no_deal")
            return
        # What follows the word is dropped, since a model may run on into its private choice.
        words, selection, _ = text.partition(SELECTION)
        talk.said.append((speaker, words + selection))
        talk.dialogue = self._view(talk, AGENT)
        talk.speaker = AGENT if selection or speaker == PARTNER else PARTNER
        if not selection and len(talk.said) == 2 * self.turns:
            _close(talk, "turns")

    def partner_view(self, talk: Game) -> Dialogue:
        return self._view(talk, PARTNER)

    def scored_view(self, talk: Game) -> Dialogue:
        """A reward also finds `partner_values`, `score`, `partner_score`, `agreed` and `pareto` in the extras."""
        dialogue = copied(talk.dialogue)
        if dialogue[-1]["role"] == "user":  # the request to choose, which follows the agent's own <selection> at once
            dialogue.pop()
        dialogue.extras |= talk.outcome | {"partner_values": talk.scenario.partner_values}
        return dialogue

    def as_scored(self, prompt: Dialogue) -> Dialogue:
        return Dialogue(prompt, prompt.extras | self.open(prompt, 0).outcome)

    def figures_of(self, talk: Game) -> dict[str, float]:
        """As in the paper, `pareto` is a share of the games that were agreed. A failed partner leaves no outcome."""
        outcome = talk.outcome
        return (dict.fromkeys(outcome, np.nan) if talk.error else outcome) | {
            "pareto": outcome["pareto"] if outcome["agreed"] and not talk.error else np.nan,
            "malformed": AGENT in talk.choices and talk.choices[AGENT] is None,
            "turns": talk.turns - (AGENT in talk.choices),
            **talk.mishaps,
        }

    def partner_outcome(self, talk: Game, reward: float) -> tuple[float, str]:
        return float(talk.outcome["partner_score"]), _result(talk, PARTNER)

    def _view(self, game: Game, side: str) -> Dialogue:
        values = game.scenario.values if side == AGENT else game.scenario.partner_values
        said = [(speaker == side, text) for speaker, text in game.said]
        seen = view(game.scenario.counts, values, said, game.is_selected, self.turns)
        if side == AGENT:
            return Dialogue([*game.system, *seen], game.columns | seen.extras)
        system = game.columns.get("partner_system")
        return Dialogue([{"role": "system", "content": str(system)}] * bool(system) + seen, seen.extras)


def _close(game: Game, ending: str) -> None:
    game.close(ending)
    game.last_words = _result(game, AGENT)


def _result(game: Game, side: str) -> str:
    """How the game ended, in words for one side."""
    own, other = ("score", "partner_score") if side == AGENT else ("partner_score", "score")
    if game.ending == "deal":
        return f"It is a deal. Your points: {game.outcome[own]}. The other person's: {game.outcome[other]}."
    if game.ending == "turns":
        return f"No deal: nobody wrote {SELECTION} in time. Both get 0."
    if game.choices.get(side, ()) is None:
        return "No deal: your choice could not be read, or took more than there is. Both get 0."
    return "No deal: the two choices do not fit together. Both get 0."
