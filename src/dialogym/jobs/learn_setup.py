"""What a `learn` run starts from: its prompts, its environment and its chat model, each with its checks."""

import gc
import math
import re
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file

from dialogym.agents.imitation import REFERENCE, imitate, is_data
from dialogym.agents.settings import CHAT, HIGHEST_CAPS, LEAST_CAP, LearnSettings
from dialogym.corpus.dialogues import CONVERSATION, Dialogue
from dialogym.corpus.prompts import MOST_HELD_OUT, split_prompts
from dialogym.corpus.tool_calls import as_text, tools_of
from dialogym.envs.conversations import Conversations
from dialogym.envs.scenario import Scenario
from dialogym.errors import DialogymError
from dialogym.files import read_json, write_json
from dialogym.jobs.launch import Launch, require_weight
from dialogym.jobs.learn_report import IMITATOR
from dialogym.models.chat import ChatModel
from dialogym.models.devices import seed_stage
from dialogym.models.hub import fetch, identify
from dialogym.models.state import load_state, state_of
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.rewards.mix import NO_TERMS, Mix
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.prompts import Prompts
from dialogym.settings import RewardSettings

EXAMPLES, _ADAPTER = "examples.jsonl", "lora.safetensors"
_MEASURED = 16  # replies, to choose the cap by


def open_conversations(start: Launch, settings: LearnSettings, scenario: Callable[[], Scenario]) -> Conversations:
    options = {"device": settings.device, "progress": start.display} | settings.of(RewardSettings)
    del options["reward"]
    at_end = Mix(NO_TERMS if settings.turn_reward and not settings.reward else start.terms(settings), **options)
    by_turn = Mix(start.terms(settings, "turn_reward"), at_end.models) if settings.turn_reward else None
    conversations = Conversations(scenario, at_end, by_turn, None, settings.turns)
    require_weight(conversations.named_terms)
    conversations.partner = open_partner(start, settings)
    return conversations


def open_partner(start: Launch, settings: LearnSettings) -> Policy | None:
    if not (partner := start.option(settings, "partner")):
        return None
    if settings.turns == 1 and settings.env == CHAT:
        raise DialogymError("A partner speaks between the agent's turns, and there is only one. Add --turns N.")
    return open_policy(partner, settings.device, settings.max_new_tokens or HIGHEST_CAPS["cpu"], settings.temperature)


def prompts_of_run(start: Launch, settings: LearnSettings, rules: Scenario, imitated: Any) -> Prompts:
    """A resumed run has its own. One that continues another takes that one's, unless it is given some."""
    source, test = start.option(settings, "prompts"), start.option(settings, "test_prompts")
    if start.is_resumed:
        train, held_out = Prompts.stored(start.folder)
    elif settings.continue_from and "prompts" not in start.chosen:
        earlier = RunFolder.open(settings.continue_from)
        if test is not None or settings.system_prompt != earlier.settings(LearnSettings).system_prompt:
            raise DialogymError(
                f"This run would take its prompts from {earlier.path}, as they are. To change the system prompt "
                "or the test prompts, give --prompts too."
            )
        train, held_out = Prompts.stored(earlier)
    else:
        source = imitated if source is None and not rules.has_own_prompts and is_data(imitated) else source
        train, held_out = _new_prompts(rules, source, test, settings.system_prompt, start.display)
        if imitated is None and any(isinstance(each.extras.get(REFERENCE), str) for each in train):
            start.display.note("The prompts have reference replies. To learn from those first: --imitate reference")
    return Prompts(train, held_out[: settings.test_queries])


def _new_prompts(rules: Scenario, source: Any, test: Any, system_prompt: str, progress: Progress) -> Prompts:
    def key(prompt: Dialogue) -> str:
        """The same for prompts that count as one. A scenario's own may differ only in their hidden state."""
        own = prompt.extras[CONVERSATION] if rules.has_own_prompts else None
        return own or repr((prompt, prompt.extras.get("partner_system")))

    def read(source: Any) -> list[Dialogue]:
        prompts = rules.prompts(source, system_prompt)
        return [*({key(each): each for each in prompts}.values() if rules.has_own_prompts else prompts)]

    if source is None and not rules.has_own_prompts:
        raise DialogymError("Give the prompts to train on, as in --prompts FILE, with a prompt on each line.")
    prompts = read(source)
    if test is not None:
        train, held_out = Prompts.apart(prompts, read(test), key, progress)
    elif rules.defines("start"):
        train, held_out = prompts, [*rules.prompts_of("test", None, system_prompt)[:MOST_HELD_OUT]]
    elif rules.has_own_prompts:
        ranked, count = sorted(prompts, key=key), min(max(len(prompts) // 4, 1), MOST_HELD_OUT)
        train, held_out = ranked[count:], ranked[:count]
    else:
        train, held_out = split_prompts(prompts)
    if not (train and held_out):
        raise DialogymError(
            f"Of {len(prompts)} prompts, none is left to {'hold out' if train else 'train on'}. "
            "Give more prompts, or other ones as --test-prompts."
        )
    return Prompts(train, held_out)


class ChatStudent:
    """The chat model that a run trains. The constructor makes every check, before the run has anything on disk.

    `earlier` is the run's own folder if it is resumed, or else that of any run which it continues.
    """

    def __init__(
        self, folder: RunFolder, settings: LearnSettings, _: Conversations, prompts: Sequence[Dialogue], earlier: str
    ) -> None:
        self.folder, self.settings = folder, settings
        self.pinned: dict[str, Any] = {"today": date.today().isoformat()} | (_pinned(Path(earlier)) if earlier else {})
        """What `learn.json` keeps so that the policy opens again as it was: the model's `revision`, and `today`."""
        self._policy = self._open(settings.model, self.pinned)
        self.pinned["revision"] = self.pinned.get("revision") or identify(settings.model)
        for name in settings.template_keywords:
            if not re.search(rf"\b{name}\b", str(self._policy.template.tokenizer.chat_template)):
                raise DialogymError(
                    f"The chat template of {settings.model} has no keyword {name}. Leave it out of --template."
                )
        for prompt in prompts:
            if not self._policy.fits(prompt):
                raise DialogymError(
                    f"The prompt that begins {prompt[-1]['content'][:40]!r} is too long: with --max-new-tokens "
                    f"{self._policy.max_new_tokens}, it is past the context of {self._policy.context:,} tokens of "
                    f"{settings.model}. Shorten it, leave it out, or lower --max-new-tokens."
                )
        self._adapter: dict[str, Any] = {}

    def choose_cap(self, prompts: Prompts, examples: Prompts | None) -> LearnSettings:
        """Gives its settings with room for half as much again as its longest reply, or as the longest example."""
        policy, rng = self._policy, seed_stage(self.settings.seed, "cap", same_in_all=True)
        longest_prompt = max(len(policy.template.prompt(each)) for each in prompts.train + prompts.held_out)
        room = (policy.context - longest_prompt) // (2 * self.settings.turns - 1)
        policy.max_new_tokens = limit = max(min(HIGHEST_CAPS[policy.model.device.type], room), LEAST_CAP)
        if examples:
            said = (policy.template.spelled(turn, tools_of(each)) for each in examples.train for turn in each)
            texts = [as_text(turn) for turn in said if turn["role"] == "assistant"]
            longest = max(map(len, policy.template.tokenizer(texts)["input_ids"]))
        else:
            asked = [prompts.train[number] for number in np.resize(rng.permutation(len(prompts.train)), _MEASURED)]
            longest = by_first(lambda: max(len(turn.ids) for turn in policy.sample(asked, range(_MEASURED))))
        policy.max_new_tokens = min(max(16 * math.ceil(1.5 * longest / 16), LEAST_CAP), limit)
        self.settings = self.settings.model_copy(update={"max_new_tokens": policy.max_new_tokens})
        return self.settings

    def _open(self, source: str | Path, pinned: dict[str, Any]) -> ChatModel:
        settings = self.settings
        seed_stage(settings.seed, "lora", same_in_all=True)
        given = settings.device, settings.precision, settings.max_new_tokens or LEAST_CAP, settings.temperature
        return ChatModel.open(source, *given, settings.lora_rank, settings.template_keywords, **pinned)

    def fill(self, path: Path) -> None:
        """Write its inputs into a new run's folder. A chat model stays where it is, unless a run has made it."""
        if self.settings.continue_from and self.settings.imitate:
            RunFolder(path).copy_from(RunFolder.open(self.settings.continue_from), IMITATOR)

    def imitate(self, measure: Callable[[ChatModel], None], progress: Progress) -> None:
        """Let `measure` see the untouched model. Then store the imitating one, unless a stopped run has done that."""
        measure(self._policy)
        if by_first(lambda: self.folder.has(IMITATOR)):
            return
        figures = imitate(self._policy, *Prompts.stored(self.folder, EXAMPLES), self.settings, progress)

        def save(partial: Path) -> None:
            self._policy.save(partial / "model")
            write_json(partial / "imitation.json", figures)

        by_first(lambda: self.folder.store(IMITATOR, save))
        by_first(self.folder.drop_checkpoints)  # a stage that stops early leaves them

    def figures(self, policy: ChatModel, prompts: Sequence[Dialogue], progress: Progress) -> dict[str, float]:
        """More for the report's `before` and `after`."""
        return {}

    def policy(self, progress: Progress) -> ChatModel:
        """As the training starts. An imitating model gets LoRA weights anew, so that without them it is the anchor."""
        if self.settings.imitate:
            del self._policy
            gc.collect()
            self._policy = self._open(self.folder.part(IMITATOR) / "model", self.pinned | {"revision": ""})
        if self.settings.anchor:
            self._policy.keep_reference()
        if self.settings.continue_from and self.settings.lora_rank:
            load_state(self._policy, load_file(self.folder.part(START) / _ADAPTER))
        elif self.settings.continue_from:
            self._policy.model.load_state_dict(fetch(self.folder.part(START) / "model", "causal")[0].state_dict())
        return self._policy

    def finish(self, policy: ChatModel) -> None:
        """The training is over, and the policy is about to be measured and saved."""
        self._adapter = state_of(policy) if self.settings.lora_rank else {}
        policy.merge()

    def save(self, policy: ChatModel, folder: Path) -> None:
        policy.save(folder / "model")
        if self._adapter:  # so that a later run can go on with the same anchor
            save_file(
                {name: weight.detach().cpu().clone() for name, weight in self._adapter.items()}, folder / _ADAPTER
            )

    @staticmethod
    def load(folder: RunFolder, settings: LearnSettings, part: str) -> Policy:
        """The policy in a `part` of the run's folder, or with none the one that the run started from."""
        part = part or (IMITATOR if settings.imitate else "")
        source = folder.part(part) / "model" if part else settings.model
        pinned: dict[str, Any] = _pinned(folder.path) | ({"revision": ""} if part else {})
        given = settings.device, settings.precision, settings.max_new_tokens
        policy = ChatModel.open(source, *given, template_keywords=settings.template_keywords, **pinned)
        policy.system_prompt = settings.system_prompt
        return policy


def _pinned(run: Path) -> dict[str, Any]:
    """A folder of version 1 pins nothing, and has LoRA on a mixture's experts, as do the runs that continue it."""
    if (stored := read_json(run / "learn.json"))["version"] == 1:
        return {"lora_everywhere": True}
    return {name: value for name, value in stored.items() if name in ("revision", "today", "lora_everywhere")}
