"""A critic that tunes a Hugging Face encoder to read the dialogue and the response together."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dialogym.critics.base import Dialogues, with_neighbours
from dialogym.critics.encoders import EncoderCritic, mean_state, plain_style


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
