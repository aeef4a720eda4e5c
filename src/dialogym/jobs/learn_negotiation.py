"""`learn --env Negotiation-v0`: for a chat model, or for a small one that first imitates people."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from dialogym.agents.held_out import play_held_out
from dialogym.agents.imitation import imitate, imitation_figures
from dialogym.agents.negotiator import Negotiator
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.prompts import MOST_HELD_OUT
from dialogym.envs.negotiation.game import Negotiations
from dialogym.envs.negotiation.messages import opening
from dialogym.envs.negotiation.people import copy_negotiations, read_negotiations
from dialogym.envs.negotiation.scenarios import Scenario, scenarios_from
from dialogym.errors import DialogymError
from dialogym.jobs.launch import Launch
from dialogym.jobs.learn_settings import NEGOTIATION, LearnSettings
from dialogym.jobs.learn_setup import ChatSetup, Setup
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.negotiator import NegotiatorNetwork, check_range, choose_words
from dialogym.policies.policy import Policy
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.runs.folder import START, RunFolder
from dialogym.verdict.pairing import CONVERSATION

_PEOPLE, _FIRST, _SECOND = "negotiations", "pretrained/negotiator", "pretrained/second_partner"
_PARTNER_TEMPERATURE = 0.5
"""As in the paper. It is part of the game, so --temperature does not change it."""


class GameSetup(Setup):
    """Its prompts are scenarios: those of `--prompts`, or else all that the paper's rules allow."""

    rules = Negotiations
    talks: Negotiations

    def _read_prompts(self, source: Any) -> list[Dialogue]:
        system = [{"role": "system", "content": text} for text in [self.settings.system_prompt] if text]
        scenarios = dict.fromkeys(scenarios_from(None if isinstance(source, str) and not source else source))
        return [
            Dialogue(system + prompt, prompt.extras | {CONVERSATION: _name(scenario)})
            for scenario, prompt in zip(scenarios, map(opening, scenarios), strict=True)
        ]

    def _key(self, prompt: Dialogue) -> str:
        return prompt.extras[CONVERSATION]

    def _split(self, prompts: list[Dialogue]) -> tuple[list[Dialogue], list[Dialogue]]:
        ranked = sorted(prompts, key=self._key)
        count = min(max(len(ranked) // 4, 1), MOST_HELD_OUT)
        return ranked[count:], ranked[:count]


class ChatGameSetup(GameSetup, ChatSetup):
    """A chat model plays against the bargainer, or against `--partner`."""

    def __init__(self, start: Launch, settings: LearnSettings, given: Mapping[str, Any]) -> None:
        if not settings.model:
            raise DialogymError("Name a chat model to train as --model M, or people's negotiations as --data DIR.")
        super().__init__(start, settings, given)


class NegotiatorSetup(GameSetup):
    """One network imitates people, and a copy of it is trained against it. A second, of another seed, only tests."""

    def __init__(self, start: Launch, settings: LearnSettings, given: Mapping[str, Any]) -> None:
        if settings.env != NEGOTIATION:
            raise DialogymError("--data names people's negotiations, so add --env Negotiation-v0. Or give --prompts.")
        if settings.model:
            raise DialogymError("--data trains a small model of its own. Leave out either --data or --model.")
        super().__init__(start, settings, given)
        home = self.folder.path if start.is_resumed else Path(settings.continue_from).expanduser()
        self._source = home / _PEOPLE if start.is_resumed or settings.continue_from else Path(settings.data)
        self._people = read_negotiations(self._source)
        for negotiation in (one for part in self._people for one in part):
            check_range(negotiation.counts, negotiation.values)
        for prompt in self.train + self.held_out:
            check_range(prompt.extras["counts"], [*prompt.extras["values"], *prompt.extras["partner_values"]])

    def fill(self, path: Path) -> None:
        super().fill(path)
        copy_negotiations(self._source, path / _PEOPLE)
        if self.settings.continue_from:
            for part in (_FIRST, _SECOND):
                RunFolder(path).copy_from(RunFolder.open(self.settings.continue_from), part)

    def policy(self, progress: Progress) -> Negotiator:
        settings = self.settings
        first = self._imitator(_FIRST, "Imitate people", progress)
        second = self._imitator(_SECOND, "Imitate people again, for a second partner", progress)
        if not settings.partner:
            self.talks.partner = Negotiator(first, _PARTNER_TEMPERATURE)
        self._second_talks = Negotiations(partner=Negotiator(second, _PARTNER_TEMPERATURE), turns=settings.turns)
        policy = Negotiator(_open(self.folder.part(_FIRST), settings), settings.temperature, settings.max_new_tokens)
        if settings.continue_from:
            policy.network.load_state_dict(_open(self.folder.part(START) / "model", settings).state_dict())
        return policy

    def _imitator(self, part: str, stage: str, progress: Progress) -> NegotiatorNetwork:
        settings, people = self.settings, self._people
        if not by_first(lambda: self.folder.has(part)):
            rng = seed_stage(settings.seed, part)
            network = NegotiatorNetwork(choose_words(text for one in people.train for _, text in one.talk))
            network.to(pick_device(settings.device))
            imitate(network, people.train, people.validation, settings.imitation_steps, rng, stage, progress)
            by_first(lambda: self.folder.store(part, network.save))
        return _open(self.folder.part(part), settings)

    def save(self, policy: Negotiator, folder: Path) -> None:
        (folder / "model").mkdir()
        policy.network.save(folder / "model")

    def figures(self, policy: Negotiator, progress: Progress) -> dict[str, float]:
        progress.start("Play the second partner", len(self.held_out))
        rows = play_held_out(policy, self._second_talks, self.held_out, 1, self.settings.seed, progress)
        games = [row["figures"] for row in rows if row["figures"]["score"] is not None]
        return imitation_figures(policy.network, self._people.test) | {
            f"second_partner/{name}": fmean(game[name] for game in games)
            for name in ("score", "partner_score", "agreed")
            if games
        }

    @classmethod
    def load(cls, folder: RunFolder, settings: LearnSettings, stage: str) -> Policy:
        part = "trained" if stage == "after" else START if settings.continue_from else ""
        source = folder.part(part) / "model" if part else folder.part(_FIRST)
        return Negotiator(_open(source, settings), 0.0, settings.max_new_tokens)


def _name(scenario: Scenario) -> str:
    """It parts scenarios that open with the same text. The agent gets it, so it must not show the partner's values."""
    return hashlib.sha256(str(tuple(scenario)).encode()).hexdigest()[:16]


def _open(folder: Path, settings: LearnSettings) -> NegotiatorNetwork:
    return NegotiatorNetwork.load(folder).to(pick_device(settings.device))
