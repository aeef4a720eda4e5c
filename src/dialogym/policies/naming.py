"""From the name of a policy to the policy."""

import os
import re
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError
from dialogym.plugins import load_callable, made, parse_call, refuse_url_secrets
from dialogym.policies import RUN_OPENERS
from dialogym.policies.policy import FunctionPolicy, Policy
from dialogym.policies.server import ServerPolicy

SCRIPTS = ("expert", "novice")
"""The names of a task's scripted players."""
_CODE = re.compile(r"(.*\.py|[\w.]+):\w+\s*(\(.*)?", re.DOTALL)
_FORMS = "a Hugging Face model's name or folder, a run's folder, file.py:name, or MODEL@URL"


def open_policy(
    spec: Any, device: Any = "auto", max_new_tokens: int = 64, temperature: float = 0.0, **server: Any
) -> Policy:
    """Of a Hugging Face name or folder, a run's folder, `file.py:name`, `MODEL@URL`, a function or a `Policy`.

    None stands for the starter cascade.
    `max_new_tokens` and `temperature` are for a Hugging Face model and a server; a run decodes as it did in its report.
    `server` has more arguments of `ServerPolicy`, and so may the name: `MODEL@URL(key_variable="MY_KEY")`.
    A server is asked for one token, so one that is down fails here.
    """
    if spec is None:
        return RUN_OPENERS[0](None, str(device))
    name = os.fspath(spec).strip() if isinstance(spec, str | os.PathLike) else ""
    refuse_url_secrets(name)
    is_code = bool(_CODE.fullmatch(name)) and not os.path.isdir(name)
    if not is_code and ("://" in name or ("@" in name and not os.path.isdir(os.path.expanduser(name)))):
        call = parse_call(name)
        model, _, url = (call.name + call.rest).rpartition("@")
        given = {"max_new_tokens": max_new_tokens, "temperature": temperature} | server | call.keywords
        policy: ServerPolicy = made(ServerPolicy, given | {"model": model, "url": url})
        policy.check()
        return policy
    if server:
        raise DialogymError(f"Only a server, named as MODEL@URL, takes {', '.join(server)}.")
    if is_code:
        return _as_policy(load_callable(name, "policy", lambda found: isinstance(found, Policy) or callable(found)))
    if not name:
        return _as_policy(spec)
    if name.endswith(".py"):
        raise DialogymError(f"Say which function or class of {name} is the policy, as in {name}:respond.")
    if os.path.isfile(Path(os.path.expanduser(name), "run.json")):
        return RUN_OPENERS[0](name, str(device))
    if name in SCRIPTS and not os.path.isdir(name):
        raise DialogymError(
            f"{name} is a task's scripted agent, and needs a task: dialogym rank {name} --env Booking-v0"
        )
    from dialogym.models.chat import ChatModel  # slow to import

    return ChatModel.open(name, device=device, max_new_tokens=max_new_tokens, temperature=temperature)


def _as_policy(given: Any) -> Policy:
    given = given() if isinstance(given, type) else given
    if isinstance(given, Policy):
        return given
    if not callable(given):
        raise DialogymError(f"{given!r:.80} is no policy. Give a function, an object with respond(), {_FORMS}.")
    return FunctionPolicy(given)
