"""What `learn` needs to know of an environment: its policy, its prompts and its rules."""

import json
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.prompts import read_prompts, split_prompts
from dialogym.envs.talks import Talks
from dialogym.errors import DialogymError
from dialogym.files import read_json, write_text
from dialogym.jobs.launch import Launch
from dialogym.jobs.learn_settings import LearnSettings
from dialogym.models.chat import ChatModel
from dialogym.models.devices import seed_stage
from dialogym.models.hub import fetch, identify
from dialogym.models.state import load_state, state_of
from dialogym.models.turns import Trainable
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy
from dialogym.progress import Progress
from dialogym.rewards.mix import NO_TERMS, Mix, parse_terms, try_reward
from dialogym.rewards.watch import Watch
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.resources import Resources
from dialogym.settings import RewardSettings

_PROMPTS, _ADAPTER = "prompts.jsonl", "lora.safetensors"


class Setup:
    """Its constructor makes every check. A new run has nothing on disk yet, and a resumed one has what `fill` wrote.

    `given` has the options that came from Python as objects, and not by name.
    """

    rules = Talks

    def __init__(self, start: Launch, settings: LearnSettings, given: Mapping[str, Any]) -> None:
        self.folder, self.settings, shown = start.folder, settings, start.display
        self.pinned: dict[str, Any] = {}
        """What `learn.json` keeps so that the policy opens again as it was: the model's `revision`, and `today`."""
        is_given = "prompts" in given or "prompts" in start.chosen
        if start.is_resumed:
            self.train, self.held_out = _stored_prompts(start.folder)
        elif settings.continue_from and not is_given:
            earlier = RunFolder.open(settings.continue_from)
            is_same = settings.system_prompt == earlier.settings(LearnSettings).system_prompt
            if not is_same or settings.test_prompts or "test_prompts" in given:
                raise DialogymError(
                    f"This run would take its prompts from {earlier.path}, as they are. To change the system prompt "
                    "or the test prompts, give --prompts too."
                )
            self.train, self.held_out = _stored_prompts(earlier)
        else:
            self.train, self.held_out = self._new_prompts(given, shown)
        self.held_out = self.held_out[: settings.test_queries]

        resources = Resources.open(progress=shown, device=settings.device, **settings.of(RewardSettings))
        turn_terms = given.get("turn_reward") or (settings.turn_reward and parse_terms(settings.turn_reward))
        by_turn = Mix(turn_terms, resources) if turn_terms else None
        at_end = Mix(NO_TERMS if by_turn and not settings.reward else start.terms(settings), resources)
        self.talks = self.rules(at_end, by_turn, None, settings.turns, resources)
        rewards = [mix for mix in (self.talks.reward, self.talks.turn_reward) if mix]
        if not any(term.weight for mix in rewards for term in mix.terms):
            raise DialogymError("Every reward has weight 0, so there is nothing to train on. Add one with a weight.")
        for mix in rewards:
            try_reward(mix, [*map(self.talks.as_scored, self.train + self.held_out)], shown)
            mix.watch = Watch()
        if partner := given.get("partner") or settings.partner:
            self.talks.partner = open_policy(partner, settings.device, settings.max_new_tokens, settings.temperature)
        if settings.turns > 1 or partner:
            self.talks.try_partner(self.train)

    def fill(self, path: Path) -> None:
        """Write the inputs into a new run's folder."""
        sets = {"train": self.train, "held_out": self.held_out}
        rows = ({"split": split, "messages": each, "extras": each.extras} for split in sets for each in sets[split])
        write_text(path / _PROMPTS, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    def policy(self, progress: Progress) -> Trainable:
        """The policy as the training starts."""
        raise NotImplementedError

    def finish(self, policy: Any) -> None:
        """The training is over, and the policy is about to be measured and saved."""

    def save(self, policy: Any, folder: Path) -> None:
        """Fill the run's `trained` folder."""
        raise NotImplementedError

    def figures(self, policy: Any, progress: Progress) -> dict[str, float]:
        """More for the report's `before` and `after`."""
        return {}

    @classmethod
    def load(cls, folder: RunFolder, settings: LearnSettings, stage: str) -> Policy:
        """A run's policy, `before` or `after` its training."""
        raise NotImplementedError

    def _read_prompts(self, source: Any) -> list[Dialogue]:
        if isinstance(source, str) and not source:
            raise DialogymError("Give the prompts to train on, as in --prompts FILE, with a prompt on each line.")
        return read_prompts(source, self.settings.system_prompt)

    def _split(self, prompts: list[Dialogue]) -> tuple[list[Dialogue], list[Dialogue]]:
        return split_prompts(prompts)

    def _key(self, prompt: Dialogue) -> str:
        """The same for prompts that count as one."""
        return repr((prompt, prompt.extras.get("partner_system")))

    def _new_prompts(self, given: Mapping[str, Any], progress: Progress) -> tuple[list[Dialogue], list[Dialogue]]:
        source, test = (given.get(name, getattr(self.settings, name)) for name in ("prompts", "test_prompts"))
        prompts = self._read_prompts(source)
        if isinstance(test, str) and not test:
            train, held_out = self._split(prompts)
        else:
            held_out = self._read_prompts(test)
            known = {*map(self._key, held_out)}
            train = [prompt for prompt in prompts if self._key(prompt) not in known]
            if len(train) < len(prompts):
                progress.note(f"Left {len(prompts) - len(train):,} prompts out of training: they are test prompts too.")
        if not (train and held_out):
            raise DialogymError(
                f"Of {len(prompts)} prompts, none is left to {'hold out' if train else 'train on'}. "
                "Give more prompts, or other ones as --test-prompts."
            )
        return train, held_out


class ChatSetup(Setup):
    def __init__(self, start: Launch, settings: LearnSettings, given: Mapping[str, Any]) -> None:
        if not settings.model:
            raise DialogymError("Name the model to train, as in --model HuggingFaceTB/SmolLM2-135M-Instruct.")
        if settings.turns == 1 and settings.partner:
            raise DialogymError("A partner speaks between the agent's turns, and there is only one. Add --turns N.")
        super().__init__(start, settings, given)
        earlier = start.folder.path if start.is_resumed else settings.continue_from
        self.pinned = {"today": date.today().isoformat()} | (_pinned(Path(earlier).expanduser()) if earlier else {})
        with start.display.single("Open the model"):
            self._policy = self._open()
            self.pinned["revision"] = self.pinned.get("revision") or identify(settings.model)
        for name in settings.template_keywords:
            if not re.search(rf"\b{name}\b", str(self._policy.template.tokenizer.chat_template)):
                raise DialogymError(
                    f"The chat template of {settings.model} has no keyword {name}. Leave it out of --template."
                )
        for prompt in self.train + self.held_out:
            if not self._policy.fits(prompt):
                raise DialogymError(
                    f"The prompt that begins {prompt[-1]['content'][:40]!r} is too long: with --max-new-tokens "
                    f"{settings.max_new_tokens}, it is past the context of {self._policy.context:,} tokens of "
                    f"{settings.model}. Shorten it, leave it out, or lower --max-new-tokens."
                )
        self._adapter: dict[str, Any] = {}

    def _open(self) -> ChatModel:
        settings = self.settings
        seed_stage(settings.seed, "lora", same_in_all=True)
        given = settings.device, settings.precision, settings.max_new_tokens, settings.temperature
        return ChatModel.open(settings.model, *given, settings.lora_rank, settings.template_keywords, **self.pinned)

    def policy(self, progress: Progress) -> ChatModel:
        if self.settings.anchor:
            self._policy.keep_reference()
        if self.settings.continue_from and self.settings.lora_rank:
            load_state(self._policy, load_file(self.folder.part(START) / _ADAPTER))
        elif self.settings.continue_from:
            self._policy.model.load_state_dict(fetch(self.folder.part(START) / "model", "causal")[0].state_dict())
        return self._policy

    def finish(self, policy: ChatModel) -> None:
        self._adapter = state_of(policy) if self.settings.lora_rank else {}
        policy.merge()

    def save(self, policy: ChatModel, folder: Path) -> None:
        policy.save(folder / "model")
        if self._adapter:  # so that a later run can go on with the same anchor
            save_file(
                {name: weight.detach().cpu().clone() for name, weight in self._adapter.items()}, folder / _ADAPTER
            )

    @classmethod
    def load(cls, folder: RunFolder, settings: LearnSettings, stage: str) -> Policy:
        part = "trained" if stage == "after" else START if settings.continue_from else ""
        source = folder.part(part) / "model" if part else settings.model
        pinned: dict[str, Any] = _pinned(folder.path) | ({"revision": ""} if part else {})
        given = settings.device, settings.precision, settings.max_new_tokens
        policy = ChatModel.open(source, *given, template_keywords=settings.template_keywords, **pinned)
        policy.system_prompt = settings.system_prompt
        return policy


def _pinned(run: Path) -> dict[str, str]:
    """A folder of version 1 has neither."""
    return {name: value for name, value in read_json(run / "learn.json").items() if name in ("revision", "today")}


def _stored_prompts(folder: RunFolder) -> tuple[list[Dialogue], list[Dialogue]]:
    sets: dict[str, list[Dialogue]] = {"train": [], "held_out": []}
    for row in folder.read_lines(_PROMPTS):
        sets[row["split"]].append(Dialogue(row["messages"], row["extras"]))
    return sets["train"], sets["held_out"]
