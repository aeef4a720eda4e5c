"""What is sent to a server: its key, and the form of request that it takes."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any
from urllib.parse import urlsplit

from dialogym.corpus.dialogues import Message

Request = dict[str, Any]

# A server does not tell its tokenizer, so these are the control tokens of the common chat templates.
_CONTROL_START = re.compile(
    r"<(?=[|\uff5c][^<>\s]{1,60}>|\w{1,30}[|\uff5c]>"
    r"|/?(?:s|think|bos|eos|pad|unk|SYS)>|(?:start|end)_of_\w+>|(?:extra_id|SPECIAL)_\d)"
    r"|\[(?=/?(?:INST|THINK|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+|gMASK)\])"
)


def base_url(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/chat/completions")


def gets_openai_key(url: str) -> bool:
    """Whether `OPENAI_API_KEY` is meant for this server."""

    def address(text: str) -> tuple[Any, ...]:
        parts = urlsplit(base_url(text))
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme), parts.path

    try:
        scheme, host, port, _ = ours = address(url)
        is_openai = (scheme, port) == ("https", 443) and re.fullmatch(r"(\w+\.)?api\.openai\.com", host or "")
        return bool(is_openai) or ours == address(os.environ.get("OPENAI_BASE_URL", ""))
    except ValueError:
        return False


def as_text(message: Message) -> Message:
    """A space within each control token keeps a turn from ending itself, or from speaking for the system."""
    if message["role"] == "system" or not isinstance(message.get("content"), str):
        return message
    return message | {"content": _CONTROL_START.sub(r"\g<0> ", message["content"])}


def _without(name: str) -> Callable[[Request], Request]:
    return lambda request: {key: value for key, value in request.items() if key != name}


def _with_new_cap(request: Request) -> Request:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in request.items()}


def _taking_turns(request: Request) -> Request:
    """The user begins, the two sides alternate, and no turn is empty, as Gemma's and Mistral's templates want."""
    joined: list[Message] = []
    for message in request["messages"]:
        last = joined[-1]["role"] if joined else "system"
        if message["role"] == "tool" or message.get("tool_calls"):
            joined.append(message)
            continue
        if (last, message["role"]) == ("system", "assistant"):
            joined.append({"role": "user", "content": "Hello."})
        earlier = f"{joined.pop()['content']}\n\n" if joined and last == message["role"] else ""
        joined.append(message | {"content": earlier + (message["content"] or "...")})
    return request | {"messages": joined}


def _without_system(request: Request) -> Request:
    messages: Sequence[Message] = request["messages"]
    if not any(message["role"] == "system" for message in messages):
        return request
    return _taking_turns(
        request | {"messages": [m | {"role": "user"} if m["role"] == "system" else m for m in messages]}
    )


_CHANGES: dict[str, Callable[[Request], Request]] = {
    "max_(completion_)?tokens": _with_new_cap,
    "temperature": _without("temperature"),
    r"\bseed\b": _without("seed"),
    "response_format|json_schema": _without("response_format"),
    "alternate": _taking_turns,
    "system (role|message|prompt|instruction)|developer instruction": _without_system,
}
"""What a server may complain of, and the change that meets it."""
_OFTEN_UNNAMED = list(_CHANGES)[3:]


def changed(request: Request, changes: Collection[str]) -> Request:
    for complaint, change in _CHANGES.items():
        request = change(request) if complaint in changes else request
    return request


def next_change(request: Request, status: int, said: str) -> str | None:
    """What to change in a request that was answered so. Some servers answer a template's complaint with 500."""
    named = [complaint for complaint in _CHANGES if re.search(complaint, said, re.IGNORECASE)]
    likely = named + _OFTEN_UNNAMED if status in (400, 422) else named if status in (500, 501) else []
    return next((complaint for complaint in likely if _CHANGES[complaint](request) != request), None)
