"""Reading the prompts that chat episodes start from, and holding some of them out."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought, turns_of
from dialogym.corpus.messages import TEXTS, field_name, is_empty, is_message, speaker_of, spelled_reply
from dialogym.corpus.records import read_rows
from dialogym.corpus.rows import PROMPT_COLUMNS, Row
from dialogym.errors import DialogymError

MOST_HELD_OUT = 1000
_MEANT = ("reference", "partner_system")
_TEMPLATE = re.compile(
    r"(<\|(im_start|start_header_id|start|start_of_role|header_start)\|>|<start_of_turn>|<\|turn>)"
    r"\s*(system|user|assistant|model)|<[|\uff5c](?i:(im_)?(user|assistant)(_token)?)[|\uff5c]>|\[/?INST\]"
)


def read_prompts(source: str | os.PathLike[str] | Iterable[Any], system_prompt: str = "") -> list[Dialogue]:
    """The prompts of a file or a folder, or of rows such as a list or a `datasets.Dataset`.

    Each ends with the user's message or a tool's. Its `extras` have the row's other columns, and as `reference` any
    last message of the assistant. `system_prompt` is given to those that have none.
    """
    prompts = [_prompt(value, place, system_prompt) for place, value in read_rows(source, PROMPT_COLUMNS, True)]
    if not prompts:
        raise DialogymError(f"{source if isinstance(source, str | os.PathLike) else 'The list'} holds no prompt.")
    return prompts


def _prompt(value: Any, place: str, system_prompt: str) -> Dialogue:
    if not isinstance(value, Mapping):
        own = getattr(value, "extras", {})
        asked = as_dialogue(value if isinstance(value, str) else _as_json(value, place), place)
        row = Row(place, {"prompt": asked, "system": own.get("system")})
    else:
        row = Row(place, _as_json(dict(value), place))
        own = row.columns(*(name for name in PROMPT_COLUMNS[:2] if is_empty(row.values.get(name))))
    if not row.has_prompt or (row.field in TEXTS and speaker_of(row.values)[1] in ("system", "assistant")):
        advice = 'the text to answer in a column "prompt", or the turns of both sides in a column "messages"'
        advice = "the messages of one prompt in a list of their own" if is_message(row.record) else advice
        found = ", ".join(map(repr, row.record)) or "nothing"
        raise DialogymError(f'{place}: expected "prompt" or "messages", and found {found:.200}. Put {advice}.')
    # These columns have a meaning, however they are spelled.
    extras = {field_name(name) if field_name(name) in _MEANT else name: cell for name, cell in own.items()}
    messages = row.chat()
    if not any(last["role"] == "tool" or (last["role"] == "user" and last["content"]) for last in messages[-1:]):
        raise DialogymError(f"{place}: the prompt is empty, or does not end with a text of the user.")
    if re.fullmatch(r"```\w*", messages[-1]["content"]):
        raise DialogymError(f"{place}: this is a Markdown fence. Remove it, and all that is outside.")
    if marker := _TEMPLATE.search("\n".join(message["content"] for message in messages)):
        raise DialogymError(
            f"{place}: the prompt has {marker[0]!r} from a chat template, and the model's own template would be put "
            'around that. Give the bare text as "prompt", or a list of "messages".'
        )
    if not is_empty(reference := extras.pop("reference", None)):
        reply = spelled_reply([reference] if isinstance(reference, dict) else reference)
        extras["reference"] = as_dialogue(reply, place)[-1]["content"] if reply else reference
    elif row.ending and row.ending[-1].text:
        extras["reference"] = row.ending[-1].text
    if isinstance(extras.get("reference"), str):
        extras["reference"] = split_thought(extras["reference"])[1]
    if system_prompt and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system_prompt})
    return Dialogue(messages, _as_json(extras, place))


def _as_json(value: Any, place: str) -> Any:
    """Arrays become lists, NaN becomes None, and dates and the like become text."""
    try:
        text = json.dumps(value, default=lambda item: getattr(item, "tolist", item.__str__)(), ensure_ascii=False)
        return json.loads(text.encode(), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError) as error:
        raise DialogymError(f"{place}: a value cannot be stored as JSON ({error}).") from None


def split_prompts(prompts: Sequence[Dialogue], most: int = MOST_HELD_OUT) -> tuple[list[Dialogue], list[Dialogue]]:
    """Those to train on, and those held out: a quarter of the conversations, and at `most` so many prompts.

    Prompts with the same first turn count as one conversation. Conversations are ranked by a hash of that turn, so the
    split depends on neither the order nor a seed.
    """
    keys = _keys(prompts, lambda prompt: turns_of(prompt)[:1])
    if len(set(keys)) < 4:  # all begin with one greeting, or differ only in their system messages
        keys = _keys(prompts, _opening)
    sizes, held_out, room = Counter(keys), set(), most
    for key in sorted(sizes)[: max(len(sizes) // 4, len(sizes) > 1)]:
        if sizes[key] <= room:
            held_out.add(key)
            room -= sizes[key]
    return (
        [prompt for prompt, key in zip(prompts, keys, strict=True) if key not in held_out],
        [prompt for prompt, key in zip(prompts, keys, strict=True) if key in held_out],
    )


def _opening(prompt: Dialogue) -> list[str]:
    """The texts up to the user's first, and what the partner is told."""
    roles = [*(message["role"] for message in prompt), "user"]
    texts = [message["content"] for message in prompt[: roles.index("user") + 1]]
    return [*texts, str(prompt.extras.get("partner_system") or "")]


def _keys(prompts: Sequence[Dialogue], texts: Callable[[Dialogue], list[str]]) -> list[bytes]:
    return [hashlib.sha256(folded(" ".join(texts(as_dialogue(prompt)))).encode()).digest() for prompt in prompts]


def folded(text: str) -> str:
    """Case, spacing and a last full stop or question mark make no difference. Other marks do: 1+12 is not 11+2."""
    return " ".join(text.casefold().split()).rstrip(" .?!")
