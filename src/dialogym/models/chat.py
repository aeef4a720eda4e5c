"""Any Hugging Face causal language model as a policy that answers dialogues, and that can be trained."""

import copy
import gc
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.tool_calls import as_text, tools_of
from dialogym.corpus.transcripts import Turn
from dialogym.errors import DialogymError
from dialogym.models.decoding import DROP_EVERY, draw
from dialogym.models.devices import is_out_of_memory, pick_device, pick_dtype
from dialogym.models.hub import context_length, fetch, library
from dialogym.models.language import export
from dialogym.models.lora import FrozenLayers, add_lora, merge_lora
from dialogym.models.network import BANNED
from dialogym.models.packing import PackedReading, Reader, Watcher, alike_groups
from dialogym.models.quantized import replacing
from dialogym.models.templates import Template
from dialogym.models.tokens import shared_length
from dialogym.models.turns import Trainable

_BATCH = 64
_PIECE = 256  # tokens whose logits are computed together
_LEAST_LOGIT = -50.0  # below the highest; less would give subnormal numbers, on which a CPU is very slow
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
        self._reader = self._reference = Reader(model)
        self.width, self.context = self._reader.width, context_length(model.config) + 2
        self._adapters: list[Any] = []  # peft's wrapper, out of torch's sight: it changes `model` in place
        self.frozen: FrozenLayers | None = None
        self._kept: PackedReading | None = None
        self._turns = 0
        self._most_rows: int | None = None  # that are sampled together, once memory has run out

    @classmethod
    def open(
        cls,
        name: str | Path,
        device: str | torch.device = "auto",
        precision: str | None = None,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        lora_rank: int | None = None,
        template_keywords: Mapping[str, Any] | None = None,
        today: str = "",
        revision: str = "",
        lora_everywhere: bool = False,
    ) -> Self:
        """With a `lora_rank` it can be trained: only LoRA weights of that rank, or at 0 all its weights.

        With no `precision`, it has that of `devices.frozen_in`. A `revision` is what `hub.identify` gave earlier.
        """
        place = pick_device(device)
        dtype = pick_dtype(place, precision)
        # Weights that are trained stay in fp32, since bf16 would round their small steps away.
        model, tokenizer = fetch(name, "causal", dtype=torch.float32 if lora_rank == 0 else dtype, revision=revision)
        precision = "bf16" if dtype == torch.bfloat16 else "fp32"
        policy = cls(model.to(place), tokenizer, precision, max_new_tokens, temperature, template_keywords, today)
        if lora_rank == 0:
            return policy.requires_grad_().eval()
        policy._adapters = [add_lora(model, lora_rank, lora_everywhere)] if lora_rank else []
        policy.frozen = FrozenLayers(model)
        return policy.eval()

    def keep_reference(self) -> None:
        """Remember the weights as they are now. With LoRA there is no need: the reference is the model without it."""
        if self.frozen is None:
            self._reference = copy.deepcopy(self._reader)
            self._reference.model.requires_grad_(False)

    def is_reference(self) -> bool:
        if self.frozen:
            return self.frozen.adds_nothing()
        return all(map(torch.equal, self.model.parameters(), self._reference.model.parameters()))

    def merge(self) -> None:
        """Make any LoRA weights part of the model, for good."""
        if self._adapters and self.frozen:
            merge_lora(self._adapters.pop())
            self.frozen.groups.clear()
            gc.collect()  # the packed copies of the old weights go before those of the new ones come
            self.frozen = FrozenLayers(self.model)
        self._reference = self._reader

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
        whole = [each if each[0]["role"] == "system" else Dialogue([*system, *each], each.extras) for each in whole]
        seeds = [zlib.crc32(repr(dialogue).encode()) for dialogue in whole] if seeds is None else seeds
        parts = (slice(start, start + _BATCH) for start in range(0, len(whole), _BATCH))
        return [turn for part in parts for turn in self.sample(whole[part], seeds[part])]

    @contextmanager
    def playing(self, turns: int) -> Iterator[None]:
        self._turns = turns
        try:
            yield
        finally:
            self._turns, self._kept = 0, None

    def remembering(self) -> AbstractContextManager[None]:
        return self.frozen.remembering() if self.frozen else nullcontext()

    def sample(self, dialogues: Sequence[Dialogue], seeds: Sequence[int]) -> list[Turn]:
        return self._write(self._prompts(dialogues), seeds, self.max_new_tokens)

    def as_turn(self, dialogue: Dialogue) -> Turn:
        """Its last message as this model would have to write it, up to the token that ends a turn."""
        template, text = self.template, as_text(dialogue[-1])
        prompt, whole = template.prompt(Dialogue(dialogue[:-1], dialogue.extras)), template.prompt(dialogue)
        shared = shared_length(prompt, whole)
        ids, ends = whole[shared:], template.ends
        end = next((index for index in ids if index in ends), ends[0])
        if shared < len(prompt):  # the template writes a past turn otherwise, as one that opens a thought does
            ids = template.up_to_reply(prompt, [])[len(prompt) :]
            own = as_text(template.spelled(dialogue[-1], tools_of(dialogue)))
            ids += template.tokenizer(own, add_special_tokens=False)["input_ids"]
        ids = [index for index in takewhile(lambda index: index not in ends, ids) if index not in template.banned]
        return Turn(prompt, [*ids, end], [], text)

    def _write(self, prompts: list[list[int]], seeds: Sequence[int], most: int) -> list[Turn]:
        ends, turns = set(self.template.ends), []
        written, chances = self._tokens_in_parts(prompts, seeds, most)
        for prompt, row, own in zip(prompts, written.tolist(), chances.log().tolist(), strict=True):
            ids = row[: next((place + 1 for place, token in enumerate(row) if token in ends), most)]
            thought, reply = self.template.split(prompt, ids)
            turns.append(Turn(prompt, ids, own[: len(ids)], reply, ids[-1] not in ends, thought))
        return turns

    def _tokens_in_parts(self, prompts: list[list[int]], seeds: Sequence[int], most: int) -> Iterator[Tensor]:
        """If memory runs out, it begins again with half as many prompts at a time. Each keeps its seed."""
        while True:
            rows = min(self._most_rows or len(prompts), len(prompts))
            parts = [slice(start, start + rows) for start in range(0, len(prompts), rows)]
            try:
                return map(torch.cat, zip(*[self.tokens(prompts[p], seeds[p], most) for p in parts], strict=True))
            except RuntimeError as error:
                if rows == 1 or not is_out_of_memory(error):
                    raise
                self._most_rows, self._kept = rows // 2, None
                warnings.warn(f"Memory ran out. Sampling goes on with {rows // 2} at a time.", stacklevel=1)

    @torch.no_grad()
    def tokens(self, prompts: list[list[int]], seeds: Sequence[int], most: int) -> tuple[Tensor, Tensor]:
        """The next ids [prompts, most] and their probabilities, on the device. Those after an end mean nothing."""
        device, policy = self.model.device, self._policy()
        noise = np.stack([np.random.default_rng(seed).random(most, np.float32) for seed in seeds])
        points, live = torch.from_numpy(noise).to(device), torch.arange(len(prompts), device=device)
        is_end = torch.zeros(self.template.size, dtype=torch.bool, device=device)
        is_end[self.template.ends] = True
        ids, chances, ended = torch.zeros_like(points, dtype=torch.long), torch.ones_like(points), live < 0
        reading = self._reader.reading(max(map(len, prompts)) + most, most, self._watcher("body"))
        if self._turns and not self._most_rows and isinstance(reading, PackedReading):
            reading = self._kept = self._kept or reading
        with self._computing():
            features = reading.start(prompts)
            for position in range(most):
                with self._watcher("head")(reading.keys):
                    every = policy(self._reader.logits(features)).softmax(-1)
                chosen = draw(every, points[live, position, None]) if self.temperature else every.argmax(-1, True)
                chosen = chosen.clamp_(max=self.template.size - 1)[:, 0]
                ids[live, position], chances[live, position] = chosen, every.gather(1, chosen[:, None])[:, 0]
                if position == most - 1:
                    break
                ended |= is_end[chosen]
                if (device.type == "cpu" or (position + 1) % DROP_EVERY == 0) and ended.any():
                    if not len(going := (~ended).nonzero()[:, 0]):
                        break
                    live, chosen, ended = live[going], chosen[going], ended[going]
                    reading.select(going)
                    if self._turns <= 1 and isinstance(reading, PackedReading):  # no later turn will need them
                        reading.forget_others()
                features = reading.extend(chosen)
        return ids, chances

    def rescore(self, turns: Sequence[Turn], reference: bool = False) -> tuple[Tensor, Tensor]:
        def chosen(features: Tensor, ids: Tensor, keys: list[int]) -> Tensor:
            with self._watcher("head")(keys):
                return _LogProbability.apply(reader.logits(features), ids[:, None], policy, self.temperature or 1.0)

        reader = self._reference if reference else self._reader
        policy, sequences = self._policy(), [turn.prompt + turn.ids[:-1] for turn in turns]
        reading = reader.reading(max(map(len, sequences)), 0, self._watcher("body"))
        tokens = torch.tensor([token for turn in turns for token in turn.ids], device=self.model.device)
        saves, kind = self.checkpointing and torch.is_grad_enabled(), library().GradientCheckpointingLayer
        blocks = [part for part in reader.model.modules() if saves and isinstance(part, kind)]
        with self._computing(reference), replacing({block: _checkpointed(block.forward) for block in blocks}):
            features = reading.follow(sequences, [len(turn.ids) for turn in turns])
            pieces = enumerate(zip(features.split(_PIECE), tokens.split(_PIECE), strict=True))
            score = _checkpointed(chosen) if saves else chosen
            found = [score(*piece, reading.keys[n * _PIECE : (n + 1) * _PIECE]) for n, piece in pieces]
        return torch.cat(found), features[:, : self.width].float()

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
            reading = self._reader.reading(max(map(len, part)))
            with self._computing():
                is_packed = isinstance(reading, PackedReading)  # then the whole group is one row, with no cache
                logits = self._reader.logits(
                    reading.follow(part, [1] * len(part)) if is_packed else reading.start(part)
                )
            every = logits.float().softmax(-1)
            chances[numbers] = torch.stack([every[:, ids].sum(1) for ids in firsts], 1)
        return chances

    def _prompts(self, dialogues: Sequence[Dialogue], room: int | None = None) -> list[list[int]]:
        keys = [repr((dialogue, tools_of(dialogue))) for dialogue in dialogues]
        room, distinct = room or self.max_new_tokens, dict(zip(keys, dialogues, strict=True))
        prompts = {key: self.template.prompt(dialogue) for key, dialogue in distinct.items()}
        for key, ids in prompts.items():
            if len(ids) + room > self.context:
                raise DialogymError(
                    f"The dialogue that ends {distinct[key][-1]['content'][-40:]!r} has {len(ids):,} tokens. With "
                    f"{room:,} for the reply, that is past the {self.context:,} that {self.name} can read."
                )
        return [prompts[key] for key in keys]

    def _policy(self) -> Callable[[Tensor], Tensor]:
        """From the model's logits, which it overwrites, to the policy's: in sampling and scoring alike."""
        banned = torch.tensor(self.template.banned, dtype=torch.long, device=self.model.device)

        def policy(logits: Tensor) -> Tensor:
            logits = logits.float().div_(self.temperature or 1.0).index_fill_(1, banned, BANNED)
            logits[:, self.template.size :].fill_(BANNED)
            return logits

        return policy

    def _watcher(self, part: str) -> Watcher:
        """Noting outputs spends memory to save arithmetic, which is a poor trade on a GPU."""
        if self.frozen and self.model.device.type == "cpu" and not self.checkpointing:
            return partial(self.frozen.watching, part)
        return nullcontext

    @contextmanager
    def _computing(self, reference: bool = False) -> Iterator[None]:
        """Weights that are trained are in fp32. Autocast's cache spares rounding them again at each token."""
        rounding = partial(torch.autocast, dtype=torch.bfloat16, cache_enabled=not torch.is_grad_enabled())
        with (
            rounding(self.model.device.type) if self.precision == "bf16" else nullcontext(),
            self.frozen.using(not reference) if self.frozen else nullcontext(),
        ):
            yield


class _LogProbability(torch.autograd.Function):
    """Of `ids` [N, 1] under a policy. It works within the logits, of which autograd would make five copies."""

    @staticmethod
    def forward(context: Any, logits: Tensor, ids: Tensor, policy: Callable[..., Tensor], temperature: float) -> Tensor:
        logits = policy(logits.detach())
        chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, ids)
        totals = logits.clamp_(min=_LEAST_LOGIT).exp_().sum(1, keepdim=True)
        context.save_for_backward(logits, totals, ids)
        context.temperature = temperature
        return (chosen - totals.log())[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (weights, totals, ids), gradient = context.saved_tensors, gradient[:, None] / context.temperature
        return weights.mul_(-gradient / totals).scatter_add_(1, ids, gradient), None, None, None


def _checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
