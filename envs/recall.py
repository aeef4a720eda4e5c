"""`dialogym/Recall-v0`."""

import re
from functools import lru_cache

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.rule_based import DAYS, RuleBased, quick, some, wordings_of

DETAILS = {
    "name": "Anna Ben Clara David Emma Felix Hugo Julia Leo Maria Nina Omar Paul Sara Tom Vera".split(),
    "city": "Paris Rome Tokyo Cairo Lima Oslo Sydney Dublin Lisbon Seoul Berlin Madrid Vienna Boston".split(),
    "day": DAYS,
    "room": [str(number) for number in range(11, 100)],
    "drink": "tea coffee juice milk cocoa lemonade".split(),
}
SIZES = {1: (3, 1, 1), 2: (4, 1, 1), 3: (5, 2, 2)}
"""By difficulty: how many details, corrections and turns of small talk there are."""

_DETAIL_OF = {value.lower(): (detail, value) for detail, values in DETAILS.items() for value in values}
_DETAIL_OF |= {day[:3].lower(): ("day", day) for day in DAYS[:5]}  # "sat" and "sun" are words
_GIVEN_UP = re.compile(
    r"(?:\b(?:not|instead of|rather than|no longer|previously|originally|initially|formerly"
    r"|(?:changed|corrected|updated) from)|\(was) (?:(?:on|in|room|noted as) )*\w+"
    r"|\bfrom (?:\w+day|(?:room )?\d+)(?= to )|\bwas \w+(?=,? but)|~~\w+~~"
)


class Recall(RuleBased):
    """Take down a hotel guest's details over several turns, and give them all back at the end.

    ## Description
    The user gives one detail a turn, in any order: a name, a city, a day, and with more difficulty a room and a drink.
    Between them come small talk and corrections. It goes on whatever the agent says, and its last turn asks for
    everything.

    ## Action Space
    Any text. Only the last turn is scored, and it may have any wording and order.

    ## Observation Space
    Any text: the user's turn. `info["messages"]` has the whole dialogue so far.

    ## Rewards
    At the end, 1 if the agent's last turn has each detail as it last stood, and no other name, city, day, room or drink
    that the task knows. Otherwise 0. A value that it gives up, as in "Friday, not Monday", is not held against it.
    An answer that repeats one of the user's corrections word for word is an echo, and earns 0.

    ## Episode End
    It terminates with the answer to the user's last turn, which is the 5th, 6th or 9th, by difficulty.

    ## Arguments
    `difficulty`: 1 has three details, 2 (the default) has four, and 3 has five, with two corrections in place of one.
    `user`: "train" or "test". The test user has other wording, and also mixes small talk into its other turns.
    """

    system = "Take note of the details that the user gives. When asked, repeat them all, as they now stand."
    wordings = wordings_of("recall")

    def __init__(self, difficulty: int = 2) -> None:
        super().__init__(difficulty)
        self.turns = sum(SIZES[self.difficulty])

    def start(self, rng: np.random.Generator) -> str:
        chance, (details, corrections, talks) = quick(rng), SIZES[self.difficulty]
        order = some(chance, [*DETAILS][:details], details)
        for detail in some(chance, order, corrections):
            order.insert(chance.randint(order.index(detail) + 1, len(order)), detail)
        for _ in range(talks):
            order.insert(chance.randint(1, len(order)), "talk")
        self.details, self.lines, self.corrections = dict[str, str](), list[str](), list[str]()
        for thing in order:
            old, values = self.details.get(thing), {}
            if thing != "talk":
                self.details[thing] = next(value for value in some(chance, DETAILS[thing], 2) if value != old)
                values = {"detail": thing, "value": self.details[thing], "old": old}
            chats = values and self.which_user == "test" and chance.random() < 0.25
            aside = f"{self.say(chance, 'talk')} " if chats else ""
            line = self.say(chance, "correction" if old else thing, **values)
            self.lines.append(aside + line)
            self.corrections += [_bare(line)] if old else []
        self.lines[-1] += f" {self.say(chance, 'question')}"
        script = "\n".join(f"{number}. {line}" for number, line in enumerate(self.lines, 1))
        self.partner_system = (
            f"You phone a hotel. Say the next of these lines in each turn, and nothing else:\n{script}"
        )
        return self.lines[0]

    def user(self, text: str) -> str:
        return self.lines[self.turns_taken] if self.turns_taken < len(self.lines) else "Thank you. <end>"

    def score(self) -> bool:
        answer = self.messages[-1]["content"]
        is_echo = any(line in _bare(answer) for line in self.corrections)
        return not is_echo and {*stated_in(answer)} == self.details.items()

    def expert(self, messages: Dialogue, rng: np.random.Generator) -> str:
        return self._answer(messages, False)

    def novice(self, messages: Dialogue, rng: np.random.Generator) -> str:
        """More often than not, it keeps what it heard first."""
        return self._answer(messages, rng.random() < 0.6)

    def _answer(self, messages: Dialogue, keeps_first: bool) -> str:
        heard = [message["content"] for message in messages if message["role"] == "user"]
        if len(heard) < self.turns:
            return "Noted." if stated_in(heard[-1]) else "I see."
        stated = [pair for text in heard for pair in stated_in(text)]
        known = dict(stated[::-1] if keeps_first else stated)
        return " ".join(f"{detail.title()}: {known[detail]}." for detail in DETAILS if detail in known)


def _bare(text: str) -> str:
    """Without its case, spaces and marks."""
    return re.sub(r"[\W_]+", "", text.lower())


@lru_cache(1024)  # a player reads each turn twice, and so does the score
def stated_in(text: str) -> list[tuple[str, str]]:
    """Each detail that a text gives, with its value."""
    return [
        _DETAIL_OF[word] for word in re.findall(r"[a-z]+|\d+", _GIVEN_UP.sub("", text.lower())) if word in _DETAIL_OF
    ]
