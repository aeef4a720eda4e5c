"""Any Hugging Face causal language model as a policy that answers dialogues, and that can be trained."""

import copy
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.transcripts import Turn
from dialogym.errors import DialogymError
from dialogym.models.decoding import sample
from dialogym.models.devices import autocast, pick_device
from dialogym.models.hub import context_length, fetch
from dialogym.models.language import add_lora, export, fuse_lora, packable_length
from dialogym.models.network import BANNED
from dialogym.models.packing import PackedReading, PaddedReading, Reading, alike_groups, is_faithful
from dialogym.models.templates import Template
from dialogym.models.turns import Trainable

_BATCH = 64
_PIECE = 256  # tokens whose logits are computed together
_LONGEST_TOKEN = 100  # in characters; it spares tokenising a text that cannot fit
_LONGEST_THOUGHT = 256  # tokens that a judge may think for, before its thought is closed for it
_TAG = 12  # tokens that a tag around a thought may take
_LEAST_SHARE = 0.05  # of the probability: options that hold less are not what the model was about to say


class ChatModel(Trainable):
    """It reads a dialogue through its own chat template, or as a plain transcript if it has none."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        precision: str = "fp32",
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        template_keywords: Mapping[str, Any] | None = None,
        today: str = "",
    ) -> None:
        """At a `temperature` of 0, it always writes the likeliest token. The last two are those of `Template`."""
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.template = Template(model.config, tokenizer, template_keywords, today)
        self.system_prompt = ""
        """What `respond` adds to a dialogue that has no system message."""
        self.name, self.precision = model.name_or_path, precision
        self.max_new_tokens, self.temperature = max_new_tokens, temperature
        self.width, self.context = model.get_output_embeddings().weight.shape[1], context_length(model.config) + 2
        self._hidden: dict[str, Any] = {}  # from torch: peft's wrapper, which changes `model` in place, or a reference
        self._kept: PackedReading | None = None
        self._packable = packable_length(model.config) if is_faithful(model, PackedReading) else 0
        if not (self._packable or is_faithful(model, PaddedReading)):
            raise DialogymError(
                f"The model {self.name} ({model.config.model_type}) gives other results in a batch with a key/value "
                "cache than alone. Choose a transformer, such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )

    @classmethod
    def open(
        cls,
        name: str | Path,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        lora_rank: int | None = None,
        template_keywords: Mapping[str, Any] | None = None,
        today: str = "",
        revision: str = "",
    ) -> Self:
        """With a `lora_rank` it can be trained: only LoRA weights of that rank, or at 0 all its weights.

        A `revision` is what `hub.identify` gave for the model earlier.
        """
        # Weights that are trained stay in fp32, since bf16 would round their small steps away.
        dtype = torch.bfloat16 if precision == "bf16" and lora_rank != 0 else torch.float32
        place = pick_device(device)
        model, tokenizer = fetch(name, "causal", dtype=dtype, revision=revision)
        policy = cls(model.to(place), tokenizer, precision, max_new_tokens, temperature, template_keywords, today)
        if lora_rank:
            policy._hidden["lora"] = add_lora(policy.model, lora_rank)
            fuse_lora(policy.model)
        elif lora_rank == 0:
            policy.requires_grad_()
        return policy.eval()

    def keep_reference(self) -> None:
        """Remember the weights as they are now. With LoRA there is no need: the reference is the model without it."""
        if "lora" not in self._hidden:
            self._hidden["reference"] = copy.deepcopy(self.model).requires_grad_(False)

    def merge(self) -> None:
        """Make any LoRA weights part of the model, for good."""
        if "lora" in self._hidden:
            self.model = self._hidden["lora"].float().merge_and_unload()
        self._hidden.clear()

    def save(self, folder: Path) -> None:
        """As a Hugging Face folder, which ends the training."""
        self.merge()
        export(self.model, self.template.tokenizer, self.template.ends, folder, self.template.banned)

    def fits(self, dialogue: Dialogue) -> bool:
        characters = sum(len(message["content"]) for message in dialogue)
        room = self.context - self.max_new_tokens
        return characters <= room * _LONGEST_TOKEN and len(self.template.prompt(dialogue)) <= room

    def respond(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
        return [turn.text for turn in self.turns(dialogues, seeds)]

    def turns(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[Turn]:
        """With no `seeds`, a sampled reply takes its chance from the text that it answers."""
        whole = [*map(as_dialogue, [dialogues] if isinstance(dialogues, str) else dialogues)]
        system = [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        whole = [each if each[0]["role"] == "system" else Dialogue([*system, *each]) for each in whole]
        seeds = [zlib.crc32(repr(dialogue).encode()) for dialogue in whole] if seeds is None else seeds
        parts = (slice(start, start + _BATCH) for start in range(0, len(whole), _BATCH))
        return [turn for part in parts for turn in self.sample(whole[part], seeds[part])]

    @contextmanager
    def playing(self, turns: int) -> Iterator[None]:
        # Between two of its turns, the partner says about as much.
        self._kept = PackedReading(self.model, (2 * turns - 1) * self.max_new_tokens)
        try:
            yield
        finally:
            self._kept = None

    def sample(self, dialogues: Sequence[Dialogue], seeds: Sequence[int]) -> list[Turn]:
        return self._write(self._prompts(dialogues), seeds, self.max_new_tokens)

    @torch.inference_mode()
    def _write(self, prompts: list[list[int]], seeds: Sequence[int], most: int) -> list[Turn]:
        ends = set(self.template.ends)
        noise = np.stack([np.random.default_rng(seed).random(most, np.float32) for seed in seeds])
        reading = self._reading(self.model, max(map(len, prompts)) + most, most, self._kept)
        written: list[list[tuple[int, float]]] = [[] for _ in prompts]
        live = list(range(len(prompts)))
        with autocast(self.model.device, self.precision):
            features = reading.start(prompts)
            for position in range(most):
                logits, points = self._logits(reading, features), torch.from_numpy(noise[live, position])
                chosen = sample(logits, points.to(logits.device)) if self.temperature else logits.argmax(-1)
                tokens, losses = chosen.tolist(), nn.functional.cross_entropy(logits, chosen, reduction="none").tolist()
                for slot, token, loss in zip(live, tokens, losses, strict=True):
                    written[slot].append((token, -loss))
                kept = [place for place, token in enumerate(tokens) if token not in ends]
                if not kept or position == most - 1:
                    break
                features = reading.extend(kept, [tokens[place] for place in kept])
                live = [live[place] for place in kept]
        turns = []
        for prompt, row in zip(prompts, written, strict=True):
            ids = [token for token, _ in row]
            thought, reply = self.template.split(prompt, ids)
            turns.append(Turn(prompt, ids, [chance for _, chance in row], reply, ids[-1] not in ends, thought))
        return turns

    def rescore(self, turns: Sequence[Turn], reference: bool = False) -> tuple[Tensor, Tensor]:
        model = self._hidden.get("reference", self.model) if reference else self.model
        sequences = [turn.prompt + turn.ids[:-1] for turn in turns]
        reading = self._reading(model, max(map(len, sequences)))
        tokens = torch.tensor([token for turn in turns for token in turn.ids], device=model.device)
        without_lora = self._hidden["lora"].disable_adapter() if reference and "lora" in self._hidden else nullcontext()
        with without_lora, autocast(model.device, self.precision):
            features = reading.follow(sequences, [len(turn.ids) for turn in turns])
            pieces = zip(features.split(_PIECE), tokens.split(_PIECE), strict=True)
            losses = [nn.functional.cross_entropy(self._logits(reading, f), ids, reduction="none") for f, ids in pieces]
        return -torch.cat(losses), reading.states(features).float()

    @torch.no_grad()
    def option_chances(self, dialogues: Sequence[Any], options: Sequence[str]) -> Tensor:
        """[dialogues, options]: the chance that a reply begins as each option does, if it begins as any does.

        A model that thinks first is let think. A row is NaN if the reply would hardly begin with any option.
        """
        prompts = self._prompts([*map(as_dialogue, dialogues)], 1)
        chances = self._next_chances(prompts, options)
        unsure = [n for n, ids in enumerate(prompts) if chances[n].sum() < 0.5 or self.template.opening_tag(ids)]
        for start in range(0, len(unsure), _BATCH):
            numbers = unsure[start : start + _BATCH]
            chances[numbers] = self._next_chances(self._after_thinking([prompts[n] for n in numbers]), options)
        shares = chances.sum(1, keepdim=True)
        return (chances / shares).masked_fill(shares < _LEAST_SHARE, torch.nan)

    def _after_thinking(self, prompts: list[list[int]]) -> list[list[int]]:
        """Each prompt with all that the model writes before its reply. A few tokens show whether it thinks at all."""
        room = self.context - max(map(len, prompts)) - _TAG
        if room < 1:
            return prompts
        turns = self._write(prompts, [0] * len(prompts), min(_TAG, room))
        if any(turn.thought or not turn.text for turn in turns):
            turns = self._write(prompts, [0] * len(prompts), min(_LONGEST_THOUGHT, room))
        return [self.template.up_to_reply(turn.prompt, turn.ids) for turn in turns]

    def _next_chances(self, prompts: list[list[int]], options: Sequence[str]) -> Tensor:
        firsts = [sorted(set(spellings)) for spellings in zip(*self.template.first_tokens(options), strict=True)]
        chances = torch.zeros(len(prompts), len(options), device=self.model.device)
        for numbers in alike_groups(prompts):
            part = [prompts[number] for number in numbers]
            reading = self._reading(self.model, max(map(len, part)))
            with autocast(self.model.device, self.precision):
                is_packed = isinstance(reading, PackedReading)  # then the whole group is one row, with no cache
                logits = reading.logits(reading.follow(part, [1] * len(part)) if is_packed else reading.start(part))
            every = logits.float().softmax(-1)
            chances[numbers] = torch.stack([every[:, ids].sum(1) for ids in firsts], 1)
        return chances

    def _prompts(self, dialogues: Sequence[Dialogue], room: int | None = None) -> list[list[int]]:
        room, distinct = room or self.max_new_tokens, {repr(dialogue): dialogue for dialogue in dialogues}
        prompts = {key: self.template.prompt(dialogue) for key, dialogue in distinct.items()}
        for key, ids in prompts.items():
            if len(ids) + room > self.context:
                raise DialogymError(
                    f"The dialogue that ends {distinct[key][-1]['content'][-40:]!r} has {len(ids):,} tokens. With "
                    f"{room:,} for the reply, that is past the {self.context:,} that {self.name} can read."
                )
        return [prompts[repr(dialogue)] for dialogue in dialogues]

    def _reading(self, model: Any, longest: int, growth: int = 0, kept: PackedReading | None = None) -> Reading:
        return (kept or PackedReading(model, growth)) if longest <= self._packable else PaddedReading(model)

    def _logits(self, reading: Reading, features: Tensor) -> Tensor:
        """The policy, in sampling and scoring alike."""
        logits = reading.logits(features).float().div_(self.temperature or 1.0)
        # Out of autograd's sight, which would copy all the logits. The banned entries have no gradient.
        logits.detach()[:, self.template.banned] = logits.detach()[:, self.template.size :] = BANNED
        return logits
