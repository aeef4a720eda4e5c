"""A judge that has learned from no corpus, rating or critic of ours: a plain language model's chance of the reply."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dialogym.critics.base import Critic, Dialogues, paired, unread_share
from dialogym.critics.strong import TURNS, copies, script, styled
from dialogym.models.devices import pick_dtype
from dialogym.models.hub import fetch, fetch_tokenizer
from dialogym.models.network import in_chunks, once_each
from dialogym.models.tokens import pad

LANGUAGE_WEIGHTS = Path(__file__).parent / "language-weights"
_MOST_TOKENS, _CHUNK = 160, 16


class LanguageCritic(Critic):
    """The weighted sum of `measures`. Its folder names the model, and does not hold it."""

    kind = "language-critic"
    usual_rate = 1e-4
    turns = TURNS

    def __init__(self, model: str) -> None:
        super().__init__()
        self.keep_sizes(locals(), "model")
        self._tokenizer = fetch_tokenizer(model, "causal")[1]
        self.weights = nn.Parameter(torch.zeros(4))

    def of_candidates(self, dialogues: Dialogues, candidates: Dialogues) -> Tensor:
        return self.measures(styled(paired(dialogues, candidates))) @ self.weights

    def measures(self, pairs: Sequence[tuple[Sequence[str], str]]) -> Tensor:
        """[pairs, 4]: a reply's mean log-probability a token after its dialogue and after none, and its `copies`.

        A stock reply is likely in both places. A copy is likely after its dialogue, though it says nothing.
        """
        texts = [(opening, reply) for turns, reply in pairs for opening in (f"{script(turns)} B:", "B:")]
        chances = once_each(
            lambda distinct: in_chunks(self._chances, distinct, _CHUNK), texts, lambda x: len("".join(x))
        )
        return torch.cat([chances.view(-1, 2), chances.new_tensor([copies(*pair) for pair in pairs])], 1)

    def unread(self, turns: Sequence[str], reply: str) -> float:
        return unread_share(reply, self._encode, _MOST_TOKENS)

    @torch.no_grad()
    def _chances(self, texts: Sequence[tuple[str, str]]) -> Tensor:
        model = _open(self.sizes["model"], self.device, pick_dtype(self.device))
        rows = [
            (self._encode(opening)[-_MOST_TOKENS:], self._encode(f" {reply}")[:_MOST_TOKENS])
            for opening, reply in texts
        ]
        # The padding comes last, where a causal model does not see it.
        ids = pad([before + own for before, own in rows], self.device)
        is_said = pad([[0] * len(before) + [1] * len(own) for before, own in rows], self.device)[:, 1:].bool()
        logits = model.get_output_embeddings()(model.base_model(ids)[0][:, :-1][is_said]).float()
        losses = cross_entropy(logits, ids[:, 1:][is_said], reduction="none")
        return -losses.new_zeros(is_said.shape).masked_scatter(is_said, losses).sum(1) / is_said.sum(1)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


@lru_cache(maxsize=1)
def _open(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng([]):
        return fetch(name, "causal", dtype=dtype)[0].to(device).eval()
