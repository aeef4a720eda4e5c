"""The critics that tune a Hugging Face encoder: as two towers, or to read dialogue and response together."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from dialogym.corpus.text import join, tokenize
from dialogym.critics.base import Critic, Dialogues, unread_share, with_neighbours, with_other_rows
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


class CrossCritic(EncoderCritic):
    kind = "cross-critic"
    usual_rate = 1e-4

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__(encoder, tokenizer, turns, tokens)
        self.head = nn.Linear(encoder.config.hidden_size, 1)

    def room(self, turns: Sequence[str]) -> int:
        """The longer text of a pair is cut first."""
        both = 3 * self.tokens - self.tokenizer.num_special_tokens_to_add(pair=True)
        return max(both - self.count(self.history(turns)), both // 2)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        candidates = with_neighbours(candidates) if in_batch else candidates
        pairs = [
            (self.history(turns), plain_style(text))
            for turns, row in zip(dialogues, candidates, strict=True)
            for text in row
        ]
        vectors = self.encode(pairs, lambda layers, mask: mean_state(layers[-1], mask), 3 * self.tokens)
        return self.head(vectors).view(len(dialogues), -1)


_SCALE = 15.0


class TowersCritic(EncoderCritic):
    """A scaled cosine of the dialogue's and the response's vectors. Each has a projection of its own."""

    kind = "towers-critic"
    usual_rate = 1e-4

    def __init__(self, encoder: Any, tokenizer: Any, turns: int, tokens: int) -> None:
        super().__init__(encoder, tokenizer, turns, tokens)
        width = encoder.config.hidden_size
        self.of_dialogue, self.of_response = nn.Linear(width, width), nn.Linear(width, width)
        for projection in (self.of_dialogue, self.of_response):  # start as the encoder's own similarity
            nn.init.eye_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(self, dialogues: Dialogues, candidates: Dialogues, in_batch: bool = False) -> Tensor:
        asked = self._vectors([self.history(turns) for turns in dialogues], self.of_dialogue, 2 * self.tokens)
        said = self._vectors([plain_style(text) for row in candidates for text in row], self.of_response, self.tokens)
        said = _SCALE * said.view(len(asked), -1, said.shape[1])
        own = torch.einsum("bd,bkd->bk", asked, said)
        return with_other_rows(own, asked @ said[:, 0].T) if in_batch else own

    def _vectors(self, texts: list[str], projection: nn.Linear, tokens: int) -> Tensor:
        vectors = self.encode(texts, lambda layers, mask: mean_state(layers[-1], mask), tokens)
        return nn.functional.normalize(projection(vectors))
