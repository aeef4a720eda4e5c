"""Rewards for the manual's examples. Each can be checked by eye."""

import re

from dialogym import Episodes


def one_question(episodes: Episodes) -> list[bool]:
    """The reply is one sentence, and it ends with a question mark."""
    return [bool(re.fullmatch(r"[^.!?\n]+\?", text)) for text in episodes.responses]


def asks(episodes: Episodes) -> list[bool]:
    """The reply ends with a question."""
    return [text.endswith("?") for text in episodes.responses]


_BAD_NEWS = re.compile(
    r"\b(died|passed away|funeral|sick|fired|failed|broke|broken|lost|hurts?|hospital|stress(ed|ful)|depress(ed|ion)"
    r"|sad|awful|terrible|horrible|exhausted|headache|surgery|cancer|lonely|rough (day|week))\b",
    re.IGNORECASE,
)
_SYMPATHY = re.compile(
    r"\b(i'?m (so |really )?sorry|so sorry|sorry to hear|oh no|that sucks|feel better|that'?s (rough|too bad))\b",
    re.IGNORECASE,
)


def sympathy(episodes: Episodes) -> list[bool]:
    """The query has bad news, and the reply is sorry for it."""
    pairs = zip(episodes.queries, episodes.responses, strict=True)
    return [bool(_BAD_NEWS.search(query) and _SYMPATHY.search(reply)) for query, reply in pairs]
