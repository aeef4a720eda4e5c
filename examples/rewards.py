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


def names_topic(episodes: Episodes) -> list[bool]:
    """The reply's first sentence has the word in its row's column `topic`."""
    firsts = (re.split(r"[.!?\n]", text.lower())[0] for text in episodes.responses)
    return [topic in first for topic, first in zip(episodes.extras["topic"], firsts, strict=True)]


def brief(episodes: Episodes) -> list[float]:
    """The fewer words, the better: 1 for none, and 0 for a hundred."""
    return [1 - len(text.split()) / 100 for text in episodes.responses]
