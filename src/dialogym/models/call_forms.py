"""The form in which a chat template tells a model of its tools, and in which the model writes a call."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dialogym.corpus.dialogues import Message
from dialogym.corpus.tool_calls import FORM, UNREADABLE, as_text, call_text, split_calls
from dialogym.models.tokens import shared_length

Tools = Sequence[Mapping[str, Any]]
SHORT = 'name(argument="text", ...) on its own line.'
_NAMED = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\w+) *= *')  # a string is passed over, whatever it holds
_LINE = re.compile(r"^ *([\w-]+)\((.*\)|.*)", re.MULTILINE)
_ARGUMENTS = {"city": "12", "days": 3}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "~tool~", "parameters": _PARAMETERS}}]
_CALLS = split_calls(call_text("probe", _ARGUMENTS))[1]
_PROBE: list[Message] = [
    {"role": "system", "content": "~system~"},
    {"role": "user", "content": "~user~"},
    {"role": "assistant", "content": "", "tool_calls": _CALLS},
    {"role": "tool", "content": "~result~", "tool_call_id": _CALLS[0]["id"]},
]


class CallForm:
    """A template's own form is used if a trial call, as the template writes it, is read back unchanged.

    Qwen's form is the environments' own. Any other is read by the tokenizer's `response_template`, or else by the one
    that TRL knows for this template, if TRL is installed.

    A model with no form of its own is told the `SHORT` one, which takes less than half the tokens of the JSON.
    """

    def __init__(self, tokenizer: Any, keywords: Mapping[str, Any]) -> None:
        self._tokenizer, self._keywords, self._reader = tokenizer, keywords, None
        self._names = set[str]()
        self.is_native, self.ids = False, self._encode(FORM)
        """Those of a call. The model must be free to write any special tokens among them."""
        texts = [self._applied(_PROBE[:end], _TOOLS, end != 3) for end in (2, 3, 4)]
        if not all(mark in texts[2] for mark in ("~system~", "~tool~", "~result~")):
            return
        prompt, whole = (self._encode(text) for text in texts[:2])
        shared = shared_length(prompt, whole)
        written = tokenizer.decode(whole[shared:])
        if split_calls(written)[1] != _CALLS:
            self._reader = getattr(tokenizer, "response_template", None) or _reader_in_trl(tokenizer)
            written = self.read(whole[:shared], whole[shared:], _TOOLS)
        if split_calls(written)[1] == _CALLS:
            self.is_native, self.ids = True, self.ids + whole[shared:]
        else:
            self._reader = None

    def rendered(self, messages: Sequence[Message], tools: Tools) -> str:
        """Empty if the model must be told in plain words instead: Llama 3's template refuses two calls in a turn."""
        self._names |= {tool["function"]["name"] for tool in tools}
        return self._applied(messages, tools, True) if self.is_native else ""

    def expanded(self, reply: str) -> str:
        """Each line that calls a tool in the short form becomes a call as an environment takes it, if a broken one."""

        def call(line: re.Match[str]) -> str:
            arguments = _NAMED.sub(lambda found: f'"{found[1]}": ' if found[1] else found[0], line[2])
            closed = re.sub(r"\)$", "}", arguments)  # one that was cut off stays open, and so is not made
            return call_text(line[1], "{" + closed) if line[1] in self._names else line[0]

        return reply if self.is_native else _LINE.sub(call, reply)

    def read(self, prompt_ids: Sequence[int], ids: Sequence[int], tools: Tools) -> str:
        """A turn with calls in the model's own form, as an environment takes it. Empty if it has none such."""
        with suppress(Exception):  # a model may write anything, and the parser has no one error for that
            if self._reader:
                turn = self._tokenizer.parse_response([*ids], self._reader, prefix=[*prompt_ids], tools=tools)
                return as_text(turn).strip() if turn.get("tool_calls") else ""
        return ""

    def _applied(self, messages: Sequence[Message], tools: Tools, to_continue: bool) -> str:
        options = {**self._keywords, "tools": tools, "tokenize": False, "add_generation_prompt": to_continue}
        with suppress(Exception):  # a template is a program, which may fail in any way on what it does not expect
            return self._tokenizer.apply_chat_template(_for_templates(messages), **options)
        return ""

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]


def shortened(message: Message) -> Message:
    """With its calls as lines of its text, in the short form. It stays as it is if one would not be read back so."""
    lines = [message["content"]]
    for function in (call["function"] for call in message.get("tool_calls") or ()):
        given = function.get("arguments") or {}
        with suppress(ValueError):
            given = json.loads(given) if isinstance(given, str) else given
        if function["name"] == UNREADABLE or not (isinstance(given, dict) and all(map(str.isidentifier, given))):
            return message
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())
        lines.append(f"{function['name']}({', '.join(pairs)})")
    return {"role": message["role"], "content": "\n".join(filter(None, lines))}


def _for_templates(messages: Sequence[Message]) -> list[Message]:
    """They take a call's arguments as a dict, and some want a result to name its tool."""
    changed, names = copy.deepcopy([*messages]), {}
    for message in changed:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            names[call.get("id")], arguments = function["name"], function["arguments"]
            function["arguments"] = json.loads(arguments) if isinstance(arguments, str) else arguments
        if message["role"] == "tool":
            message["name"] = names.get(message.get("tool_call_id"), "")
    return changed


def _reader_in_trl(tokenizer: Any) -> Any:
    with suppress(ImportError, ValueError):
        from trl.chat_template_utils import add_response_schema

        return add_response_schema(copy.copy(tokenizer)).response_template
    return None
