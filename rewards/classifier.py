"""A reward by any Hugging Face classifier or reward model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dialogym.corpus.dialogues import Message, turns_of
from dialogym.errors import DialogymError
from dialogym.models.devices import pick_dtype
from dialogym.models.hub import context_length, fetch, fetch_tokenizer
from dialogym.models.templates import render
from dialogym.rewards.episodes import Episodes, ModelReward

_READINGS = ("auto", "reply", "pair", "chat")
_BATCH_TOKENS = 4096
_MOST_TOKENS = 8192
_AROUND_REPLY = 8  # tokens that a template or a pair puts around the reply
Encoded = dict[str, list[int]]


class ClassifierReward(ModelReward):
    """The probability of `label`, or the raw output of a model that has only one, as a reward model does.

    `read` says what the model sees: the `reply` alone; a `pair` of texts, the dialogue and the reply; or the `chat` in
    the model's own template. With `auto`, a model with several labels reads the reply, and one with a single output
    reads the chat if it has a template and else the pair. A reply that is too long for the model is read in parts, and
    gets their mean.
    """

    def __init__(
        self, model: str, label: str | int | None = None, read: str = "auto", device: str | None = None
    ) -> None:
        if read not in _READINGS:
            raise DialogymError(f"read cannot be {read!r}. Choose from {', '.join(_READINGS)}.")
        super().__init__(device)
        self._arguments = str(model), label, read

    def open_model(self, device: torch.device) -> "_Classifier":
        return _Classifier(*self._arguments, device)

    def score(self, model: "_Classifier", episodes: Episodes) -> list[float]:
        talks: Sequence[Sequence[Message]] = (
            [[{"content": reply}] for reply in episodes.responses] if model.read == "reply" else episodes.dialogues
        )
        parts = [model.parts(talk[-1]["content"]) for talk in talks]
        paired = zip(talks, parts, strict=True)
        rows = [model.encode([*talk[:-1], talk[-1] | {"content": part}]) for talk, own in paired for part in own]
        scores = torch.zeros(len(rows))
        for batch in _batches([len(row["input_ids"]) for row in rows]):
            scores[batch] = model.score([rows[number] for number in batch]).cpu()
        pairs = zip(scores.split([*map(len, parts)]), parts, strict=True)
        return [float(np.average(found.tolist(), weights=[len(part) or 1 for part in own])) for found, own in pairs]


class _Classifier:
    def __init__(self, name: str, label: str | int | None, read: str, device: torch.device) -> None:
        config = fetch_tokenizer(name, "classifier")[0]
        self._label = _label_index(name, config.id2label, label)  # before a large download
        model, tokenizer = fetch(name, "classifier", "ForSequenceClassification", pick_dtype(device))
        self._tokenizer = tokenizer
        if read == "chat" and not tokenizer.chat_template:
            raise DialogymError(f'{name} has no chat template. Give read="pair" or read="reply".')
        if read == "auto":
            read = "reply" if config.num_labels > 1 else "chat" if tokenizer.chat_template else "pair"
        self.read, self._model, self._config = read, model.to(device).eval(), model.config.get_text_config()
        self._padding = self._config.pad_token_id
        room = context_length(self._config)
        self._room = min(tokenizer.model_max_length if tokenizer.model_max_length <= room + 2 else room, _MOST_TOKENS)
        tokenizer.truncation_side = "left"  # the reply must not be what is lost
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = [token for token in dict.fromkeys([*tokenizer.all_special_tokens, *added]) if len(token) > 1]

    def parts(self, reply: str) -> list[str]:
        """Halves it until each part fits, so that no text goes unread."""
        around = 0 if self.read == "reply" else _AROUND_REPLY
        if len(reply) < 2 or len(self._tokenizer(self._as_text(reply))["input_ids"]) + around <= self._room:
            return [reply]
        middle = reply.rfind(" ", len(reply) // 4 + 1, len(reply) // 2 + 1)
        middle = middle if middle > 0 else len(reply) // 2
        return self.parts(reply[:middle]) + self.parts(reply[middle:])

    def encode(self, given: Sequence[Message]) -> Encoded:
        tokenizer = self._tokenizer
        if self.read == "reply":
            texts = [self._as_text(given[-1]["content"])]
        elif self.read == "pair":
            texts = [self._as_text("\n".join(turns_of(given[:-1]))), self._as_text(given[-1]["content"])]
            texts = texts if tokenizer.sep_token else ["\n".join(texts)]
        else:
            messages = [message | {"content": self._as_text(message["content"])} for message in given]
            texts = [render(tokenizer, messages, False)]
        options = {"truncation": True, "max_length": self._room, "add_special_tokens": self.read != "chat"}
        found = tokenizer(*([text] for text in texts), return_attention_mask=True, **options)
        if not found["input_ids"][0]:  # a model needs one token
            return {name: [0] for name in found} | {"input_ids": [tokenizer.eos_token_id or 0], "attention_mask": [1]}
        return {name: rows[0] for name, rows in found.items()}

    def _as_text(self, text: str) -> str:
        """Break up the names of special tokens, or a reply could end its own turn and write the next."""
        for token in self._special:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def score(self, rows: Sequence[Encoded]) -> Tensor:
        padding = self._padding
        if padding is None or not 0 <= padding < self._config.vocab_size:
            # A decoder is scored at its last token that is not padding, so borrow an id that ends none of the rows.
            padding = self._config.pad_token_id = min({*range(len(rows) + 1)} - {row["input_ids"][-1] for row in rows})
        side = "left" if getattr(self._config, "summary_type", "") == "last" else "right"  # XLNet reads the last place
        tensors = {
            name: pad_sequence(
                [torch.tensor(row[name]) for row in rows],
                batch_first=True,
                padding_value=padding if name == "input_ids" else 0,
                padding_side=side,
            ).to(self._model.device)
            for name in rows[0]
        }
        logits, kind = self._model(**tensors).logits.float(), getattr(self._model.config, "problem_type", None)
        if logits.shape[1] > 1 and kind != "regression":
            logits = logits.sigmoid() if kind == "multi_label_classification" else logits.softmax(1)
        return logits[:, self._label]


def _label_index(name: str, labels: dict[int, str], label: str | int | None) -> int:
    if label is None and len(labels) == 1:
        return 0
    exact = [index for index, text in labels.items() if label in (index, text)]
    if found := exact or [index for index, text in labels.items() if str(text).casefold() == str(label).casefold()]:
        return found[0]
    problem = "needs a label to pay for" if label is None else f"has no label {label!r}"
    known = ", ".join(map(str, labels.values()))
    raise DialogymError(f'The classifier {name} {problem}. Give label="NAME", with one of its labels: {known}.')


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Of rows of like length, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    while order:
        size = max(_BATCH_TOKENS // lengths[order[0]], 1)
        yield order[:size]
        order = order[size:]
