"""How often a Booking agent's search is right after people's own turns, from the test split of CamRest676."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.tool_calls import TOOLS, split_calls
from dialogym.envs.booking import ANY, WISHES, Booking, asked_for
from dialogym.errors import DialogymError
from dialogym.policies.policy import Policy, ask
from dialogym.progress import Progress

_TURNS, _PUZZLED = 4, "I just want to book a table."
_ANSWERS = {"area": "Any area.", "price": "Any price.", "day": "On Friday.", "people": "For 2 people."}


def measure(agent: Policy, path: str, progress: Progress) -> dict[str, Any]:
    """The agent may ask before its first search. It is told nothing more of a wish that the person has stated."""
    waiting, found = [], []
    with suppress(OSError, zipfile.BadZipFile, LookupError, TypeError, ValueError), zipfile.ZipFile(path) as archive:
        waiting = [*_cases(json.loads(archive.read("data/dialogues.json")))]
    if not (count := len(waiting)):
        raise DialogymError(f"{path} is not CamRest676. Give ConvLab-3's data.zip, with its test dialogues.")
    for turn in progress.track("Search after people's turns", range(_TURNS), _TURNS):
        cases, waiting = waiting, []
        replies = (
            ask(agent, [talk for talk, _ in cases], [turn * count + n for n in range(len(cases))]) if cases else []
        )
        for (talk, wanted), (words, calls) in zip(cases, map(split_calls, replies), strict=True):
            if calls:
                given = json.loads(calls[0]["function"]["arguments"])
                searched = dict.fromkeys(WISHES, ANY) | {name: str(value).lower() for name, value in given.items()}
                found.append(calls[0]["function"]["name"] == "search" and searched == wanted)
            else:
                told = [_ANSWERS[name] for name in asked_for(words) if wanted.get(name, ANY) == ANY]
                said = as_dialogue([words, " ".join(told) or _PUZZLED])
                waiting.append((Dialogue(talk + said, talk.extras), wanted))
    right = sum(found) / count
    return {"dialogues": count, "calls": len(found), "right": right, "error": (right * (1 - right) / count) ** 0.5}


def _cases(dialogues: Any) -> Iterator[tuple[Dialogue, dict[str, str]]]:
    """Each test dialogue up to the user's last change of wishes, if those name a food, as Booking's user does."""
    for turns in (each["turns"] for each in dialogues if each["data_split"] == "test"):
        states = [turn.get("state") for turn in turns]
        last = [*filter(None, states)][-1]
        wishes = {slot.split()[0]: value.replace("dontcare", "") or ANY for slot, value in last["restaurant"].items()}
        talk = Dialogue([{"role": "system", "content": Booking.system}], {TOOLS: Booking().toolbox.schemas()})
        for turn in turns[: states.index(last) + 1]:
            talk.append({"role": "user" if turn["speaker"] == "user" else "assistant", "content": turn["utterance"]})
        if wishes["food"] != ANY:
            yield talk, wishes
