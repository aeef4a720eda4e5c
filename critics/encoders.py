"""What the critics on a Hugging Face encoder share: feeding it, and keeping it in their folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dialogym.corpus.text import join, tokenize
from dialogym.critics.base import Critic, unread_share
from dialogym.models.hub import open_shell, save_shell

_BATCH = 48
_MOST_WORDS = 256


def plain_style(text: str) -> str:
    """In one case and spacing, and without a last full stop, so that a corpus's habits are no cue."""
    return re.sub(r" (?=n't\b)", "", join(tokenize(text)[-_MOST_WORDS:]).lower()).rstrip(". ")


class EncoderCritic(Critic):
    """Its folder holds the whole encoder, so that it opens with no download."""

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__()
        self.sizes = {"turns": turns, "tokens": tokens}
        self.encoder, self.tokenizer, self.turns, self.tokens = encoder, tokenizer, turns, tokens
        tokenizer.truncation_side = "left"  # the end of a turn is what gets answered

    def encode(self, texts: Sequence[Any], pool: Callable[[Sequence[Tensor], Tensor], Tensor], tokens: int) -> Tensor:
        """A row for each text, or pair of texts, cut to its last `tokens` tokens.

        `pool` makes the rows from every layer's states and the attention mask. Equal texts are encoded
        once, and texts of like length together.
        """
        distinct = sorted(dict.fromkeys(texts), key=lambda text: len(str(text)))
        pooled = []
        for start in range(0, len(distinct), _BATCH):
            batch = self.tokenizer(
                distinct[start : start + _BATCH], padding=True, truncation=True, max_length=tokens, return_tensors="pt"
            ).to(self.device)
            pooled.append(pool(self.encoder(**batch, output_hidden_states=True).hidden_states, batch.attention_mask))
        places = {text: place for place, text in enumerate(distinct)}
        return torch.cat(pooled)[[places[text] for text in texts]]

    def unread(self, turns: Sequence[str], reply: str) -> float:
        room = self.room(turns)
        read = room / max(self.count(plain_style(reply)), room)
        return 1 - read * (1 - unread_share(reply, tokenize, _MOST_WORDS))

    def room(self, turns: Sequence[str]) -> int:
        """For a reply to `turns`, in the encoder's tokens."""
        return self.tokens - self.tokenizer.num_special_tokens_to_add()

    def count(self, text: str) -> int:
        return len(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def history(self, dialogue: Sequence[str]) -> str:
        return f" {self.tokenizer.sep_token} ".join(map(plain_style, dialogue[-self.turns :]))

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_shell(self.encoder, self.tokenizer, folder / "encoder")

    @classmethod
    def open(cls, folder: Path, **parts: Any) -> Self:
        encoder, tokenizer = open_shell(folder / "encoder")
        return cls.load(folder, encoder=encoder, tokenizer=tokenizer, **parts)


def mean_state(states: Tensor, mask: Tensor) -> Tensor:
    """The mean of [B, L, width] over the real tokens."""
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
