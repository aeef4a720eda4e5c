"""Parting a model's private reasoning from its reply."""

import re

TAGS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
"""What opens a thought, and what closes it."""

# Only the channel `final` of gpt-oss is public. Without special tokens, its turn reads "analysis…assistantfinal…".
_HEADER = r"(?:[^<]{0,80}<\|constrain\|>)?[^<]{0,80}<\|message\|>"
_OPENS = "|".join([*map(re.escape, TAGS), r"<\|channel\|>(?!final)", r"\A(?-i:analysis(?=[A-Z]))"])
_CLOSES = "|".join([*map(re.escape, TAGS.values()), rf"<\|channel\|>final(?:{_HEADER})?", "assistantfinal"])
_FRAMES = r"<\|start\|>(?:assistant)?|<\|(?:end|return|call|message|eom)\|>"
_MARKS = re.compile(f"({_OPENS})|({_CLOSES})", re.IGNORECASE)


def split_thought(text: str) -> tuple[str, str]:
    """The reasoning and the reply. A template may have written the opening tag, and a cap may cut the closing one."""
    first, *rest = _MARKS.split(text)
    if not rest:
        return "", text
    thought, reply, is_open = list[str](), [first], False
    for opening, piece in zip(rest[::3], rest[2::3], strict=True):
        if not (opening or is_open):  # a closing tag alone: all before it was thought
            thought, reply = [*thought, *reply], []
        is_open = bool(opening)
        (thought if is_open else reply).append(piece)
    return re.sub(_FRAMES, "", "\n".join(thought)).strip(), re.sub(_FRAMES, "", "".join(reply)).strip()


def closing_tag(text: str) -> str:
    """What would close the thought that `text` leaves open, if it leaves one open."""
    opening = [("", ""), *_MARKS.findall(text)][-1][0]
    closing = TAGS.get(opening, "")
    return f"<|end|><|start|>assistant{closing}" if closing.startswith("<|channel|>") else closing
