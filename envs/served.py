"""A text environment behind OpenEnv's protocol. Importing this needs the `openenv` extra."""

import socket
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI
from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from gymnasium.error import ResetNeeded
from openenv.core.env_server import Action, ConcurrencyConfig, Environment, HTTPEnvServer, Observation, State
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field

import dialogym
from dialogym.envs.settings import ServeSettings
from dialogym.envs.single import chosen_examples
from dialogym.envs.text import TextEnv
from dialogym.errors import DialogymError
from dialogym.plugins import describe_failure
from dialogym.policies.server import ServerPolicy
from dialogym.reports.terminal import one_line

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_IDLE_SECONDS = 600  # after which a session with no connection is closed


class TextAction(Action):
    """A turn of the agent."""

    text: str = Field(
        description='Words for the user, or a call: <tool_call>{"name": ..., "arguments": {...}}</tool_call>',
        coerce_numbers_to_str=True,  # verifiers reads a reply as JSON if it can
    )


class TextObservation(Observation):
    """All that the agent may know."""

    text: str = Field(description="The user's turn, or the results of the agent's calls")
    messages: list[dict[str, Any]] = Field(description="The dialogue so far, in OpenAI's form")
    tools: list[dict[str, Any]] = Field(description="The JSON schemas of the agent's tools")
    ending: str | None = Field(None, description="Why the episode ended")
    success: bool | None = Field(None, description="Whether it ended in success, if the task can tell")


class Session(Environment):
    """One client's episodes. All sessions share the prompts, the rewards and the partner of one environment."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, shared: TextEnv, lock: AbstractContextManager[Any]) -> None:
        super().__init__()
        self._env, self._lock, self._state = copy(shared), lock, State()
        self._env.task = task = copy(shared.task)
        task.conversations = copy(task.conversations)
        task.conversations.slots = [None]

    def reset(self, seed: Any = None, episode_id: Any = None, **options: Any) -> TextObservation:
        if not (seed is None or (type(seed) is int and seed >= 0)):
            raise DialogymError(f"The seed must be a whole number, 0 or more, not {seed!r:.60}.")
        if unknown := options.keys() - {"example"}:
            raise DialogymError(f"reset takes seed, episode_id and example, and not {min(unknown):.60}.")
        chosen_examples(options.get("example", 0), 1, len(self._env.task.prompts))
        state = State(episode_id=episode_id or uuid.uuid4().hex)
        with self._playing():
            text, info = self._env.reset(seed=seed, options=options)
        self._state = state
        return self._observation(text, info)

    def step(self, action: TextAction, timeout_s: float | None = None, **_: Any) -> TextObservation:
        with self._playing():
            text, reward, terminated, truncated, info = self._env.step(action.text.encode(errors="replace").decode())
        self._state.step_count += 1
        ended: dict[str, Any] = {}
        if terminated or truncated:
            conversations = self._env.task.conversations
            success = conversations.transcript(conversations.slots[0]).row(0)["figures"].get("success")
            ended = {"done": True, "ending": info["ending"], "success": None if success is None else success >= 1}
        return self._observation(text, info, reward=None if info["unscored"] else reward, **ended)

    @property
    def state(self) -> State:
        """The episode's id and its count of steps. The scenario's own state never leaves this process."""
        return self._state

    def get_metadata(self) -> EnvironmentMetadata:
        name = type(self._env.task.conversations.rules).__name__
        return EnvironmentMetadata(name=name, description="A task that is played in text", version=dialogym.__version__)

    def _observation(self, text: str, info: Mapping[str, Any], **more: Any) -> TextObservation:
        """Only these keys of `info` are sent: a scenario's `outcome` and a prompt's columns may hold the answer."""
        return TextObservation(text=text, messages=list(info["messages"]), tools=info["tools"], **more)

    @contextmanager
    def _playing(self) -> Iterator[None]:
        """The error of a user's code may quote the hidden state, so only the server's own terminal gets it."""
        try:
            with self._lock:
                yield
        except ResetNeeded as error:
            raise DialogymError(f"{error} An episode lasts as long as its WebSocket, at /ws.") from None
        except Exception as error:
            cause = str(error) if isinstance(error, DialogymError) else describe_failure(error)
            print(one_line(f"An episode failed: {cause}"), file=sys.stderr)
            self._env._playing = False  # its state may be half changed
            raise DialogymError("The environment failed, and the server's log has the cause. Call reset().") from None


def application(settings: ServeSettings) -> Any:
    """OpenEnv's routes, behind a check of each request's size and origin."""
    shared = TextEnv(scenario=settings.env, device=settings.device, **settings.environment_arguments())
    conversations = shared.task.conversations
    conversations.try_rewards(shared.task.prompts[:4])
    conversations.try_partner(shared.task.prompts)  # which opens it, once for all
    # A local model, or a user's own reward or partner, may not bear being called from two threads at once.
    is_safe = isinstance(conversations.partner, ServerPolicy | None)
    is_safe &= all(term.source == "score" for term in conversations.named_terms)
    sessions = partial(Session, shared, nullcontext() if is_safe else threading.Lock())
    limits = ConcurrencyConfig(max_concurrent_envs=settings.max_sessions, session_timeout=_IDLE_SECONDS)
    app, name = FastAPI(version="1.0.0", docs_url=None, redoc_url=None), type(conversations.rules).__name__
    HTTPEnvServer(sessions, TextAction, TextObservation, concurrency_config=limits, env_name=name).register_routes(app)
    app.add_exception_handler(DialogymError, lambda _, error: JSONResponse({"detail": str(error)}, 400))

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        refusal = scope["type"] != "lifespan" and _refusal(Headers(scope=scope), settings)
        await (refusal or app)(scope, receive, send)

    return guarded


def _refusal(headers: Headers, settings: ServeSettings) -> JSONResponse | None:
    """A browser lets any web page open a WebSocket to this machine, and names that page as the origin."""
    if "origin" in headers and urlsplit(headers["origin"]).hostname not in (*_LOOPBACK, settings.host):
        return JSONResponse({"detail": "Web pages of other sites may not call this server."}, 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > settings.max_message_bytes:
        limit = f"A request must state its length, which is at most {settings.max_message_bytes:,} bytes."
        return JSONResponse({"detail": limit}, 413)
    return None


def serve(settings: ServeSettings) -> None:
    """Until Ctrl-C. Its URL goes to standard output once clients can connect."""
    app, host, is_v6 = application(settings), settings.host, ":" in settings.host
    try:
        listener = socket.create_server((host, settings.port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        advice = "Choose another --port or --host."
        raise DialogymError(f"Cannot listen on {host}, port {settings.port}: {error.strerror}. {advice}") from None
    if host not in _LOOPBACK:
        print(
            "Warning: this server has no password. Anyone who can reach it can play, and call its tools.",
            file=sys.stderr,
        )
    with listener:
        print(f"Serving at http://{f'[{host}]' if is_v6 else host}:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(app, log_level="warning", ws_max_size=settings.max_message_bytes)
        uvicorn.Server(config).run([listener])
