"""Tool calls in their two forms: in an agent's text, and in OpenAI's messages."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from dialogym.corpus.dialogues import Dialogue, Message
from dialogym.corpus.messages import listed

TOOLS = "tools"
"""The key of a dialogue's `extras` that has the JSON schemas of the agent's tools."""
UNREADABLE = "unreadable-call"
"""The name of a call that could not be read. No method has such a name, and its arguments keep what was written."""
FORM = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'

_CALL = re.compile(r"<tool_call>(.*?)(</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_NAME = re.compile(r"\w{1,64}", re.ASCII)
_LONGEST = 100_000  # characters of a call
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def split_calls(text: str, first: int = 0) -> tuple[str, list[dict[str, Any]]]:
    """A turn's words, and its `tool_calls`, whose ids count from `first`. Take any reasoning out beforehand.

    Servers refuse a dialogue with an odd name or broken JSON in it, so a malformed call becomes an `UNREADABLE` one.
    """
    if "<tool_call>" not in text:
        return text, []
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": _function(found)}  # Mistral wants nine characters
        for number, found in enumerate(_CALL.finditer(text), first)
    ]
    return _CALL.sub(" ", text).strip(), calls


def _function(found: re.Match[str]) -> dict[str, str]:
    try:
        call = json.loads(found[1]) if found[2] and len(found[1]) <= _LONGEST else None
        name, arguments = call["name"], call.get("arguments", {})  # type: ignore[index, union-attr]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if _NAME.fullmatch(name) and isinstance(arguments, dict):
            return {"name": name, "arguments": _dumps(arguments).encode().decode()}  # which refuses half an emoji
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return {"name": UNREADABLE, "arguments": json.dumps({"text": found[0]})}


def call_text(name: str, arguments: Mapping[str, Any] | str) -> str:
    """A call as an agent writes it. `arguments` may be JSON already."""
    if name == UNREADABLE:
        return (json.loads(arguments) if isinstance(arguments, str) else arguments)["text"]
    written = (arguments or "{}") if isinstance(arguments, str) else _dumps(arguments)
    return f'<tool_call>{{"name": {_dumps(name)}, "arguments": {written}}}</tool_call>'


def as_text(message: Message) -> str:
    """A message's words, and then its calls: the action that would give this message."""
    functions = (call["function"] for call in message.get("tool_calls") or ())
    calls = (call_text(function["name"], function.get("arguments") or {}) for function in functions)
    return "\n".join(filter(None, [message.get("content"), *calls]))


def tools_of(dialogue: Sequence[Message]) -> list[dict[str, Any]]:
    """The schemas of the agent's tools. A prompt's column of that name may hold anything else."""
    if isinstance(tools := listed(getattr(dialogue, "extras", {}).get(TOOLS)), list):
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            tools = json.loads(json.dumps(tools), object_hook=_without_nulls)
            return tools if describe_tools(tools) and all(tool["function"]["name"] for tool in tools) else []
    return []


def _without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each schema the keys of all the others, as nulls."""
    return {key: value for key, value in schema.items() if value is not None or key == "default"}


def as_plain(dialogue: Dialogue, form: str = FORM) -> Dialogue:
    """For a model with no native tool calls: the system message tells the tools, and results are the user's turns."""
    plain = Dialogue(extras=dialogue.extras)
    for is_result, messages in groupby(dialogue, lambda message: message["role"] == "tool"):
        if is_result:
            plain.append({"role": "user", "content": "\n".join(f"Result: {each['content']}" for each in messages)})
        else:
            plain += [{"role": each["role"], "content": as_text(each)} for each in messages]
    if tools := tools_of(plain):
        del plain.extras[TOOLS]
        system = f"{plain.pop(0)['content']}\n" if plain and plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": system + describe_tools(tools, form)})
    return plain


def describe_tools(tools: Sequence[Mapping[str, Any]], form: str = FORM) -> str:
    """A line for each tool, which is far shorter than its schema."""
    lines = [f"Call a tool as {form}"]
    for function in (tool["function"] for tool in tools):
        schema = function.get("parameters") or {}
        named = f"; where {_dumps(schema['$defs'])}" if "$defs" in schema else ""
        arguments = ", ".join(
            f"{name}{'' if name in schema.get('required', ()) else '?'}: {_kind(own)}"
            for name, own in schema.get("properties", {}).items()
        )
        about = " ".join((function.get("description") or "").split())
        lines.append(f"{function['name']}({arguments}{named}): {about}")
    return "\n".join(lines)


def _kind(schema: Any) -> str:
    if not (isinstance(schema, dict) and schema.keys() <= {"type", "enum", "default", "description", "title"}):
        return _dumps(schema)
    kind = "|".join(map(str, schema.get("enum", ()))) or str(schema.get("type", "any"))
    return f"{kind} ({schema['description']})" if "description" in schema else kind


def last_results(messages: Sequence[Message]) -> list[Message]:
    """The tools' messages that a dialogue ends with, in order."""
    return [*takewhile(lambda message: message["role"] == "tool", reversed(messages))][::-1]


def without_calls(messages: Iterable[Message]) -> list[Message]:
    """What was said aloud. The agent's words around a call are one turn, which is empty if it only made calls."""
    said: list[Message] = []
    for role, own in groupby((each for each in messages if each["role"] != "tool"), lambda each: each["role"]):
        said.append({"role": role, "content": "\n".join(each["content"] for each in own if each["content"])})
    return said
