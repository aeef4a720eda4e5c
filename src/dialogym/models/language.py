"""What the cascade's language model and a chat model share: their tokens as actions, and the export."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dialogym.corpus.text import END, PAD, SPECIALS, join, split_cased
from dialogym.errors import DialogymError
from dialogym.models.hub import context_length, library
from dialogym.models.network import BANNED, Responder, State
from dialogym.models.tokens import pad

_SHIFT = len(SPECIALS)


def token_count(config: Any, tokenizer: Any) -> int:
    """The ids that both know. A model may have spare rows, and a tokenizer added tokens that have none."""
    return min(len(tokenizer), config.get_text_config().vocab_size)


def end_tokens(config: Any, tokenizer: Any) -> list[int]:
    """The tokenizer's end token, and then any others that `generate` stops at, which `fetch` puts into `config`."""
    declared = getattr(config, "eos_token_id", None)
    if not isinstance(declared, list):  # one that is an ordinary word is a default that nobody set
        declared = [declared] if declared in special_tokens(config, tokenizer) else []
    every = [tokenizer.eos_token_id, *declared]
    ends = [end for end in dict.fromkeys(every) if end is not None and end < token_count(config, tokenizer)]
    if not ends:
        raise DialogymError(f"The model {config.name_or_path} has no row for its end token, so it could never stop.")
    return ends


def special_tokens(config: Any, tokenizer: Any) -> list[int]:
    """Those that decoding drops. If an agent could write one, no reward would see it."""
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return sorted(index for index in added.union(tokenizer.all_special_ids) if index < token_count(config, tokenizer))


def export(model: Any, tokenizer: Any, ends: Collection[int], folder: Path, banned: list[int] | None = None) -> None:
    """A Hugging Face folder, whose `generate` stops where the agent stopped and bans what it could not write.

    The original's other settings for `generate` go: the agent was not judged with them, and many cannot be saved.
    """
    if banned is None:
        banned = [index for index in special_tokens(model.config, tokenizer) if index not in ends]
    model.generation_config = library().GenerationConfig(
        bos_token_id=model.generation_config.bos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=list(ends),
        suppress_tokens=banned or None,
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tidy(text: str) -> str:
    """As people write, whatever the corpus's spacing."""
    return join(split_cased(text))


def gaps(skeleton: str, mark: str) -> str:
    """With one `mark` for each run of blanks."""
    return re.sub(r"<blank>( <blank>)*", lambda _: mark, skeleton)


class Subwords:
    """The batch and the decoders keep their special ids, so a tokenizer's ids follow those, and `END` is any end token.

    A prompt keeps its last tokens and a response its first, each up to half of the model's context.
    """

    def __init__(self, config: Any, tokenizer: Any, words: int, lead: str = "") -> None:
        """`words` is the corpus's longest turn. `lead` is the text that a response follows, which shapes its tokens."""
        self.tokenizer, self.room = tokenizer, context_length(config) // 2
        self.max_length = min(words + words // 3, self.room)
        self.size, self.ends = token_count(config, tokenizer), end_tokens(config, tokenizer)
        self.end = self.ends[0]
        self._lead, self._skipped = lead and f"{lead} ", len(self.own_ids([lead])[0])
        self._special = [index + _SHIFT for index in {*special_tokens(config, tokenizer), *self.ends}]

    def own_ids(self, texts: Sequence[str], start: bool = False) -> list[list[int]]:
        """The tokenizer's ids, with its `start` token if it has one. A special token's name in a text stays text."""
        rows = self.tokenizer(list(texts), add_special_tokens=start, split_special_tokens=True)["input_ids"]
        return [[i for i in (row[:-1] if row[-1:] == [self.end] else row) if i < self.size] for row in rows]

    def encode(self, responses: Sequence[str], device: torch.device | str = "cpu") -> Tensor:
        rows = self.own_ids([(self._lead + tidy(text)).rstrip() for text in responses])
        return pad([[index + _SHIFT for index in row[self._skipped :][: self.room - 1]] for row in rows], device)

    def decode(self, ids: Iterable[int]) -> str:
        own = [index - _SHIFT for index in ids if index > END]
        return " ".join(self.tokenizer.decode(own, skip_special_tokens=True).split())

    def to_own(self, ids: Tensor) -> Tensor:
        """Padding becomes the end token."""
        return torch.where(ids > END, ids - _SHIFT, self.end)

    def from_own(self, ids: Tensor) -> Tensor:
        return torch.where(torch.isin(ids, ids.new_tensor(self.ends)), END, ids + _SHIFT)

    def shifted(self, logits: Tensor) -> Tensor:
        """A model's logits [N, tokens] in our order. No special token but the end can be written."""
        end = logits[:, self.ends].logsumexp(1, keepdim=True)
        moved = torch.cat([end.expand(-1, _SHIFT), logits[:, : self.size]], 1).float()
        moved.detach()[:, [*range(PAD, END), *self._special]] = BANNED  # see `Responder.policy_logits`
        return moved


class TextResponder(Responder):
    """A pretrained language model. It reads the query and the skeleton as text, and writes `subwords`."""

    subwords: Subwords
    common_words = None

    def start_from(self, queries: Sequence[str], skeletons: Sequence[str] | None, repeats: int = 1) -> State:
        """Each has an entry for each row. `repeats` rows in a row have one query."""
        raise NotImplementedError

    def _tempered(self, features: Tensor, temperature: float) -> Tensor:
        return self.logits(features).div_(temperature)
