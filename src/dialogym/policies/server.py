"""A model behind a server that speaks OpenAI's chat protocol, as vLLM, Ollama and `transformers serve` do."""

import asyncio
import hashlib
import json
import os
import random
import re
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from dialogym.corpus.dialogues import Dialogue, Message, split_thought
from dialogym.corpus.tool_calls import TOOLS, as_plain, as_text, tools_of
from dialogym.errors import KEY_VARIABLES, DialogymError, fit_to_show, import_extra
from dialogym.plugins import HOW_TO_GIVE_A_KEY, refuse_url_secrets
from dialogym.policies.policy import awaited, copied_dialogues, taking_turns

Request = dict[str, Any]
Failures = dict[bytes, DialogymError]
_REMEMBERED = 50_000
_CHECK_RETRIES = 2
_LONG_WAIT, _LONGEST_WAIT = 30, 600  # seconds

# A server does not tell its tokenizer, so these are the control tokens of the common chat templates.
_CONTROL_START = re.compile(
    r"<(?=[|\uff5c][^<>\s]{1,60}>|\w{1,30}[|\uff5c]>"
    r"|/?(?:s|think|bos|eos|pad|unk|SYS)>|(?:start|end)_of_\w+>|(?:extra_id|SPECIAL)_\d)"
    r"|\[(?=/?(?:INST|THINK|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_[A-Z]+|gMASK)\])"
)


class ServerReply(NamedTuple):
    text: str
    """Without any reasoning, and with any tool calls as an environment takes them. A refusal has none."""
    is_cut: bool
    """Whether `max_new_tokens` ended it."""


class RefusedDialogue(DialogymError):
    """The server will not answer one of the dialogues, which may be past its context or caught by its filter."""


class _Busy(DialogymError):
    """The server is up, and limits the rate of calls."""


class ServerPolicy:
    """Asks for `concurrency` replies at a time, and waits `timeout` seconds for each.

    It tries again `retries` times after a time-out, a lost connection, 429 or 5xx. Where the server refuses the form of
    a request, such as its temperature or the order of its roles, it finds the form that the server takes. One that
    refuses or ignores a request's tools is told them in the system message.

    The key is read from the environment variable `key_variable` for each batch, and this object never holds it.
    With none named, only OpenAI and the server at `OPENAI_BASE_URL` get a key, which is `OPENAI_API_KEY`.

    A greedy reply is remembered by its dialogue, and a sampled one by its dialogue and its seed. That memory ends with
    this object: another model may stand behind the same URL tomorrow, and no report may get the old one's replies.
    """

    def __init__(
        self,
        model: str,
        url: str,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        *,
        concurrency: int = 8,
        timeout: float = 120,
        retries: int = 5,
        key_variable: str | None = None,
    ) -> None:
        refuse_url_secrets(url)
        if not (model and _is_base_url(url)):  # what was given is not repeated, as it may hold a key
            raise DialogymError(
                "Name a server as MODEL@URL, such as my-model@http://127.0.0.1:8000/v1. The URL starts with http:// or "
                f"https://, and has no ? or # part. {HOW_TO_GIVE_A_KEY}"
            )
        is_numeric = all(isinstance(value, int | float) for value in (concurrency, timeout, retries))
        if not is_numeric or concurrency < 1 or timeout <= 0 or retries < 0:
            raise DialogymError("A server needs a concurrency of 1 or more, a timeout above 0 and 0 or more retries.")
        if key_variable is not None:
            if not (isinstance(key_variable, str) and os.environ.get(key_variable, "").strip()):
                # It is not repeated, as it may be the key itself.
                raise DialogymError("key_variable must be the name of an environment variable that is set to the key.")
            KEY_VARIABLES.add(key_variable)
        self.model, self.url = model, _base_url(url)
        self.max_new_tokens, self.temperature = max_new_tokens, temperature
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._key_variable = key_variable
        self._remembered: dict[bytes, ServerReply] = {}
        self._changes: set[str] = set()
        self._read_with_tools: set[bool] = set()
        """Whether each request that the server has taken with its tools had any of their results."""

    def check(self) -> None:
        """Raise unless the server is up, takes the key and has the model."""
        with suppress(_Busy):
            awaited(self._complete({b"": self._greeting()}, {}, min(self._retries, _CHECK_RETRIES), _LONG_WAIT))

    def respond(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
        answers = self.answers(dialogues, seeds)
        if any(answer.is_cut and not answer.text for answer in answers):
            raise self._no_room()
        return [answer.text for answer in answers]

    def attempts(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str | DialogymError]:
        """As `respond`, but a dialogue that fails has its error in place of a reply, and stops no other.

        Nothing is remembered: servers vary even at a temperature of 0, and a trial must show that.
        """
        return [
            each if isinstance(each, DialogymError) else each.text or (self._no_room() if each.is_cut else "")
            for each in self._answers(dialogues, seeds, None, {})
        ]

    def _no_room(self) -> DialogymError:
        return DialogymError(
            f"The model {self.model} used up its cap of {self.max_new_tokens} tokens before it began its reply, as "
            f"a model that reasons does. Raise max_new_tokens, as in '{self.model}@URL(max_new_tokens=2048)'."
        )

    def answers(
        self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None, schema: Mapping[str, Any] | None = None
    ) -> list[ServerReply]:
        """A server that has structured output keeps to the JSON `schema`."""
        return self._answers(dialogues, seeds, schema, None)

    def _answers(
        self, dialogues: Sequence[Any], seeds: Sequence[int] | None, schema: Any, failures: Failures | None
    ) -> list[Any]:
        dialogues = copied_dialogues(dialogues)
        chances: Sequence[int | None] = [None] * len(dialogues) if seeds is None else seeds
        form = {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}
        requests = [
            self._request(dialogue, seed) | ({"response_format": form} if schema else {})
            for dialogue, seed in zip(dialogues, chances, strict=True)
        ]
        repeats = failures is None and (not self.temperature or seeds is not None)
        known = self._remembered if repeats else {}
        keys = [
            hashlib.sha256(json.dumps([request, 0 if repeats else number]).encode()).digest()
            for number, request in enumerate(requests)
        ]
        try:
            if new := {key: request for key, request in zip(keys, requests, strict=True) if key not in known}:
                awaited(self._complete(new, known, self._retries, _LONGEST_WAIT, failures))
            return [known.get(key) or (failures or {})[key] for key in keys]
        except DialogymError as error:
            if not failures:
                raise
            return [known.get(key) or failures.get(key, error) for key in keys]
        finally:  # an empty answer may be an accident, so it is asked for again
            empty = (key for key in keys if key in known and not known[key].text)
            for key in {*empty, *list(known)[:-_REMEMBERED]}:
                del known[key]

    def _request(self, messages: Sequence[dict[str, Any]], seed: int | None) -> Request:
        request = {"model": self.model, "messages": [*map(_as_text, messages)], "max_tokens": self.max_new_tokens}
        chance = {"seed": int(seed) % 2**31} if self.temperature and seed is not None else {}
        offered = {TOOLS: tools} if (tools := tools_of(messages)) else {}
        return request | {"temperature": self.temperature} | chance | offered

    def _greeting(self) -> Request:
        return self._request([{"role": "user", "content": "Hello"}], None) | {"max_tokens": 1}

    def _key(self) -> tuple[str, str]:
        """The variable and its value. Either may be empty."""
        variable = self._key_variable or ("OPENAI_API_KEY" if gets_openai_key(self.url) else "")
        secret = os.environ.get(variable, "").strip()
        if not (secret.isascii() and secret.isprintable()):
            raise DialogymError(f"{variable} holds a character that no key has. Copy the key again.")
        return variable, secret

    async def _complete(
        self,
        requests: Mapping[bytes, Request],
        answers: dict[bytes, ServerReply],
        retries: int,
        longest_wait: float,
        failures: Failures | None = None,
    ) -> None:
        """Fill in `answers`. A failure cancels the calls left, unless `failures` takes it and the server is up."""
        openai, room = import_extra("openai", "openai"), asyncio.Semaphore(int(self._concurrency))
        options = {"base_url": self.url, "timeout": self._timeout, "max_retries": 0}
        if not gets_openai_key(self.url):  # the client would fill these from the environment
            options["default_headers"] = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())

        async def complete(key: bytes) -> None:
            async with room:
                try:
                    answers[key] = await self._answer(client, requests[key], retries, longest_wait)
                except DialogymError as error:
                    if failures is None:
                        raise
                    failures[key] = error
                    await self._answer(client, self._greeting(), _CHECK_RETRIES, _LONG_WAIT)

        try:
            client = openai.AsyncOpenAI(api_key=self._key()[1] or "none", **options)
            async with client, asyncio.TaskGroup() as calls:
                for key in requests:
                    calls.create_task(complete(key))
            return
        except ExceptionGroup as errors:
            failure = errors.exceptions[0]
        raise failure

    async def _answer(self, client: Any, request: Request, retries: int, longest_wait: float) -> ServerReply:
        """The client's own retries are not used: it gives up on a long `Retry-After`, and does not count its tries."""
        openai, changes, tries = import_extra("openai", "openai"), set(self._changes), 0
        while True:
            sent = _changed(request, changes)
            has_results = any(message["role"] == "tool" for message in sent["messages"])
            try:
                answer = _answer_of(completion := await client.chat.completions.create(**sent))
                if TOOLS in sent and not self._read_with_tools and await self._ignores_tools(client, sent, completion):
                    changes.add(_NO_TOOLS)
                    continue
                self._read_with_tools |= {has_results} if TOOLS in sent else set()
                if _NO_TOOLS in changes - self._changes:
                    told = f"The server {self.url} takes no tools, so {self.model} is told them in its system message."
                    warnings.warn(told, stacklevel=1)
                self._changes |= changes
                return answer
            except Exception as caught:
                error = caught  # raised outside the handler, a failure does not lead back to the request's headers
            status = getattr(error, "status_code", 0)
            if status == 400 and "output limit was reached" in str(error):  # OpenAI's word for no room to answer
                return ServerReply("", True)
            change = _next_change(sent, status, str(error))
            is_passing = change == _NO_TOOLS and has_results in self._read_with_tools  # such as a call that it misread
            if change and change not in changes and not is_passing:
                changes.add(change)
                continue
            tries += 1
            wait = _asked_wait(error) or min(2 ** (tries - 2), 8) * random.SystemRandom().uniform(0.75, 1)
            may_pass = isinstance(error, openai.APIConnectionError) or status in (408, 409, 429) or status >= 500
            if not may_pass or tries > retries or wait > longest_wait:
                raise self._failure(error, tries)
            if wait > _LONG_WAIT:
                warnings.warn(f"Waiting {wait:.0f} seconds, as the server {self.url} asks.", stacklevel=1)
            await asyncio.sleep(wait)

    async def _ignores_tools(self, client: Any, sent: Request, completion: Any) -> bool:
        """A template may drop them. The prompt is then as long without them, and longer with them told."""

        async def length(request: Request) -> int:
            caps = dict.fromkeys(request.keys() & {"max_tokens", "max_completion_tokens"}, 1)
            return (await client.chat.completions.create(**request | caps)).usage.prompt_tokens

        with suppress(AttributeError, TypeError, import_extra("openai", "openai").BadRequestError):
            if not completion.choices[0].message.tool_calls:
                own = completion.usage.prompt_tokens
                if own == await length(_without(TOOLS)(sent)) and own < await length(_with_tools_told(sent)):
                    return True
        return False

    def _failure(self, error: Any, tries: int) -> DialogymError:
        openai, server = import_extra("openai", "openai"), f"The server {self.url}"
        count = "in 1 try" if tries == 1 else f"in {tries} tries"
        if isinstance(error, openai.APITimeoutError):
            return DialogymError(
                f"{server} gave no answer within {self._timeout:g} seconds, {count}. "
                "Check its load, or give a longer timeout or a lower concurrency."
            )
        if isinstance(error, openai.APIConnectionError):
            return DialogymError(f"{server} cannot be reached. Start it, or check the URL.")
        if not isinstance(error, openai.APIStatusError):
            return DialogymError(f"{server} did not answer in OpenAI's chat protocol. Its URL usually ends with /v1.")
        status, (variable, secret) = error.status_code, self._key()
        if status in (401, 403):  # what it said often quotes a part of the key
            problem = f"refused the key in {variable}" if secret else "wants a key"
            return DialogymError(f"{server} {problem} ({status}). {HOW_TO_GIVE_A_KEY}")
        body = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
        said = " ".join(fit_to_show(body.replace(secret, "[key]") if secret else body).split())[:300].rstrip(".")
        if status == 429 or status >= 500:
            asked = f" It asks for a wait of {wait:.0f} seconds." if (wait := _asked_wait(error)) > _LONG_WAIT else ""
            return (_Busy if status == 429 else DialogymError)(
                f"{server} answered {status} {count}: {said}.{asked} Try later, or with a lower concurrency."
            )
        advice = " Check the model's name, and the URL, which usually ends with /v1." if status == 404 else ""
        kind = RefusedDialogue if status in (400, 413, 422) else DialogymError
        return kind(f"{server} answered {status} for the model {self.model}: {said}.{advice}")


def _base_url(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/chat/completions")


def gets_openai_key(url: str) -> bool:
    """Whether `OPENAI_API_KEY` is meant for this server."""

    def address(text: str) -> tuple[Any, ...]:
        parts = urlsplit(_base_url(text))
        return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme), parts.path

    try:
        scheme, host, port, _ = ours = address(url)
        is_openai = (scheme, port) == ("https", 443) and re.fullmatch(r"(\w+\.)?api\.openai\.com", host or "")
        return bool(is_openai) or ours == address(os.environ.get("OPENAI_BASE_URL", ""))
    except ValueError:
        return False


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_address and url.isprintable() and not set(url) & set("?#@ \\")


def _answer_of(completion: Any) -> ServerReply:
    """A server that parts the reasoning off has it in `reasoning_content`, which is never read."""
    choice = completion.choices[0]
    if not isinstance(content := choice.message.content or "", str):
        raise TypeError("The content is no text.")
    calls = [{"function": dict(call.function)} for call in choice.message.tool_calls or ()]
    text = as_text({"content": split_thought(content)[1].strip(), "tool_calls": calls})
    return ServerReply(text, choice.finish_reason == "length")


def _asked_wait(error: Exception) -> float:
    """The seconds in a server's `Retry-After`, or 0."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) / unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


def _as_text(message: Message) -> Message:
    """A space within each control token keeps a turn from ending itself, or from speaking for the system."""
    if message["role"] == "system" or not isinstance(message.get("content"), str):
        return message
    return message | {"content": _CONTROL_START.sub(r"\g<0> ", message["content"])}


def _without(name: str) -> Callable[[Request], Request]:
    return lambda request: {key: value for key, value in request.items() if key != name}


def _with_new_cap(request: Request) -> Request:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in request.items()}


def _with_turns(request: Request) -> Request:
    return request | {"messages": taking_turns(request["messages"], empty="...")}


def _without_system(request: Request) -> Request:
    messages = [m | {"role": "user"} if m["role"] == "system" else m for m in request["messages"]]
    return request if messages == request["messages"] else _with_turns(request | {"messages": messages})


def _with_tools_told(request: Request) -> Request:
    if TOOLS not in request:
        return request
    return _without(TOOLS)(request) | {"messages": [*as_plain(Dialogue(request["messages"], {TOOLS: request[TOOLS]}))]}


_NO_TOOLS = r"\btool|function.call"
_CHANGES: dict[str, Callable[[Request], Request]] = {
    _NO_TOOLS: _with_tools_told,
    "max_(completion_)?tokens": _with_new_cap,
    "temperature": _without("temperature"),
    r"\bseed\b": _without("seed"),
    "response_format|json_schema": _without("response_format"),
    "alternate": _with_turns,
    "system (role|message|prompt|instruction)|developer instruction": _without_system,
}
"""What a server may complain of, and the change that meets it."""
_OFTEN_UNNAMED = list(_CHANGES)[4:]


def _changed(request: Request, changes: Collection[str]) -> Request:
    for complaint, change in _CHANGES.items():
        request = change(request) if complaint in changes else request
    return request


def _next_change(request: Request, status: int, said: str) -> str | None:
    """What to change in a request that was answered so. Some servers answer a template's complaint with 500."""
    named = [complaint for complaint in _CHANGES if re.search(complaint, said, re.IGNORECASE)]
    likely = named + _OFTEN_UNNAMED if status in (400, 422) else named if status in (500, 501) else []
    return next((complaint for complaint in likely if _CHANGES[complaint](request) != request), None)
