"""What a policy is, and asking one for its replies, also where it is `async` and an event loop already runs."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, Protocol, runtime_checkable

from dialogym.corpus.dialogues import Dialogue, Message, as_dialogue, split_thought
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure, name_of


@runtime_checkable
class Policy(Protocol):
    """Anything with `respond`. One that samples also takes `seeds`, so that a reply does not depend on its batch."""

    def respond(self, dialogues: Sequence[Any], /) -> list[str]:
        """The next turn of each dialogue, which is a list of messages, or a text that counts as one user turn."""


class FunctionPolicy:
    """A function from a list of dialogues to a list of texts. It may be `async`, and may take `seeds`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def respond(self, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
        return _replies(self.function, name_of(self.function), dialogues, seeds)


def ask(policy: Policy, dialogues: Sequence[Any], seeds: Sequence[int] | None = None) -> list[str]:
    """One checked reply for each dialogue, without reasoning. `seeds` go only to a policy that takes them."""
    if isinstance(policy, FunctionPolicy):
        return policy.respond(dialogues, seeds)
    return _replies(policy.respond, type(policy).__name__, dialogues, seeds)


def copied_dialogues(dialogues: Sequence[Any]) -> list[Dialogue]:
    """Copies that a user's code is free to change. A lone text is one dialogue."""
    given = map(as_dialogue, [dialogues] if isinstance(dialogues, str) else dialogues)
    return [Dialogue(map(dict, dialogue), dialogue.extras) for dialogue in given]


def taking_turns(messages: Sequence[Message], empty: str = "") -> list[Message]:
    """The user begins and the two sides alternate, as Gemma's and Mistral's templates want. `empty` fills a blank."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1]["role"] if joined else "system"
        if message["role"] == "tool" or message.get("tool_calls"):
            joined.append(message)
            continue
        if (last, message["role"]) == ("system", "assistant"):
            joined.append({"role": "user", "content": "Hello."})
        earlier = f"{joined.pop()['content']}\n\n" if joined and last == message["role"] else ""
        joined.append(message | {"content": earlier + (message["content"] or empty)})
    return joined


def _replies(respond: Callable[..., Any], name: str, given: Sequence[Any], seeds: Sequence[int] | None) -> list[str]:
    if not (dialogues := copied_dialogues(given)):
        return []
    count, takes_seeds = len(dialogues), "seeds" in inspect.signature(respond).parameters
    chance = {"seeds": None if seeds is None else [int(seed) for seed in seeds]} if takes_seeds else {}
    try:
        answer = awaited(respond(dialogues, **chance))
    except DialogymError:
        raise
    except (Exception, SystemExit) as error:
        raise DialogymError(f"The policy {name} raised {describe_failure(error)}.") from error
    texts = answer.tolist() if hasattr(answer, "tolist") else answer
    if not (isinstance(texts, list | tuple) and len(texts) == count and all(isinstance(t, str) for t in texts)):
        raise DialogymError(
            f"The policy {name} returned {answer!r:.80}. It is given a list of dialogues, here {count}, "
            "and must return a list with one text for each."
        )
    # No tokenizer or file takes half an emoji.
    return [split_thought(text)[1].encode(errors="replace").decode() for text in texts]


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="dialogym-async", daemon=True)
        self.loop = asyncio.new_event_loop()

    def run(self) -> None:
        self.loop.run_forever()


@cache
def _loop(process: int, caller: _LoopThread | None) -> asyncio.AbstractEventLoop:
    """One lasting loop, since a user's client or semaphore belongs to the loop that first used it.

    A forked process needs its own, and so does code that is itself being awaited here: it would wait for itself.
    """
    thread = _LoopThread()
    thread.start()
    return thread.loop


def awaited(value: Any) -> Any:
    """The result of something awaitable. Any other value comes back as it is."""
    if not inspect.isawaitable(value):
        return value
    caller = threading.current_thread()
    loop = _loop(os.getpid(), caller if isinstance(caller, _LoopThread) else None)
    future = asyncio.run_coroutine_threadsafe(_result_or_stop(value), loop)
    try:
        result, stop = future.result()
    finally:
        future.cancel()  # after Ctrl-C
    if stop:
        raise stop
    return result


async def _result_or_stop(value: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    try:
        return await value, None
    except (SystemExit, KeyboardInterrupt) as stop:  # these would end the loop, and leave the caller waiting
        return None, stop
