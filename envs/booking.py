"""`dialogym/Booking-v0`."""

import json
import random
import re
from functools import lru_cache
from itertools import product
from typing import Any, Literal, get_args

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.tool_calls import call_text
from dialogym.envs.rule_based import DAYS, RuleBased, quick, some, wordings_of
from dialogym.envs.tools import tool

Area = Literal["north", "south", "east", "west", "centre", "any"]
Price = Literal["cheap", "moderate", "expensive", "any"]
ANY, NO_MATCH = "any", "No match."
FOODS = """italian chinese indian thai french spanish turkish korean japanese british mexican greek lebanese portuguese
vietnamese seafood african swedish irish caribbean""".split()
WISHES = {"food": FOODS, "area": [*get_args(Area)[:-1]], "price": [*get_args(Price)[:-1]]}
DETAILS = (*WISHES, "day", "people")
NUMBERS = dict(zip("23456789", "two three four five six seven eight nine".split(), strict=True))
NAMES = [
    f"{first} {second}"
    for first in "Golden Silver Blue Red Green Old Little Royal Happy Lucky Wild Quiet Grand Copper White Black".split()
    for second in """Fork Spoon Lion Garden Moon Star Anchor Lantern Oak Swan Bridge Dragon Olive Rose Mill Crown Bell
    Fox Gate Horse""".split()
][:317]  # a prime, so that any stride gives each kind of restaurant a name of its own
_KINDS = {kind: number for number, kind in enumerate(product(*WISHES.values()))}

# How the user understands the agent.
_ASKING = re.compile(
    r"\?|^\W*(?:and |for |in |on )?(?:what|which|where|when|how)\b"
    r"|\b(?:please|tell me|let me know|need|specify|provide|like to know)\b"
)
_TOPICS = {
    "food": r"food|cuisine|culinary|dish|cooking|kitchen|flavou?r|menu|fare|meal you|serve|crav|hungry|mood for"
    r"|(?:like|fancy) eating"
    rf"|what\b[^.?]{{0,40}}\bto (?:eat|have)|(?:kind|type|sort|style) of (?:restaurant|dining|place)"
    rf"|(?:{'|'.join(FOODS)})(?:,| or)|or (?:{'|'.join(FOODS)})",
    "area": r"area|(?:some|any)?where (?:in|near)|where|locat|localit|vicinity|quarter|neighbou?rhood|district"
    r"|region|zone|near|direction|downtown|elsewhere"
    r"|(?:part|side|end|section) of|(?:north|south|east|west|centre|center)(?:,| or| side)",
    "price": r"pric|budget|cost|how much|spend|pay|afford|money|cheap|(?:in)?expensive|upscale|high-end|mid-range"
    r"|splurge|economical|bill\b|bargain|\$",
    "day": r"(?:week)?day|date|when|evening|(?:to)?night|today|tomorrow|week|how soon|what time|"
    + "|".join(DAYS).lower(),
    "people": r"how many|people|persons|guest|party|group|diners|seats|headcount|number|size|joining|alone"
    r"|anyone else|how (?:large|big)|table for \w+\?",
}
_TOPIC = re.compile(r"(?<!\w)(?:" + "|".join(f"(?P<{name}>{words})" for name, words in _TOPICS.items()) + ")")
_NOTHING_FOUND = re.compile(
    r"\b(?:nothing|none|nobody|zero|unavailable|empty|out of luck|no (?!problem|worries|rush|hurry)\w)"
    r"|there (?:is|are)(?: not|n[’']t)"
    r"|(?:n[’']t|not|unable)\b[^.?!]{0,25}\b(?:find|found|locate|show|see|have(?! your)|any|available|exist|match"
    r"|be one|a place|serve|offer|option)|(?:another|different|other) (?:\w+ of )?(?:food|cuisine)"
)
_OFFERING = re.compile(r"\b(?:(?:shall|should|may|can) i|like me to|want me to)\b.*\b(?:book|reserv|ahead|proceed)")
# How the scripted agents understand the user.
_SAID = {value.lower(): (name, value) for name, values in (WISHES | {"day": DAYS}).items() for value in values}
_SAID |= {said: ("people", int(digit)) for digit, word in NUMBERS.items() for said in (digit, word)}
_NO_MATTER = re.compile(r"(?:any|whichever|whatever|about(?: the)?) (area|part|price)")
_QUESTIONS = {"food": "what food", "area": "which area", "price": "what price range"}
_QUESTIONS |= {"day": "which day", "people": "how many people"}


class Booking(RuleBased):
    """Book the table that the user wants, with the tools `search` and `book`.

    ## Description
    The user wants a food, an area and a price range, on a day, for some people, and opens with one or two of the first
    three. The agent must ask for the rest. The user answers up to two things at once, and may not mind about the area
    or the price. Two twists can happen: no restaurant has the first food, and once told so the user names another; or
    the user changes the area or the price while giving the last of the day and the people. The restaurants' names are
    drawn anew for each episode.

    ## Action Space
    Any text: words for the user, or calls of `search(food, area, price)` and `book(name, day, people)`.

    ## Observation Space
    Any text: the user's turn, or the results of the calls. `info` has `messages` and `tools`.

    ## Rewards
    At the end, 1 if there is exactly one booking and it has all that the user last wanted. Otherwise 0.

    ## Episode End
    It terminates when the agent speaks after a booking, or after 8, 10 or 12 turns, by difficulty. Calls count.

    ## Arguments
    `difficulty`: 1 has no twist, 2 (the default) has one in two episodes of three, and 3 has both.
    `user`: "train" or "test". The test user has other wording, adds asides, and more often answers only one thing.
    """

    system = "You book restaurant tables. Ask for the food, area, price, day and people. Search, then book once."
    wordings = wordings_of("booking")

    def __init__(self, difficulty: int = 2) -> None:
        super().__init__(difficulty)
        self.turns = 6 + 2 * self.difficulty

    def start(self, rng: np.random.Generator) -> str:
        chance = quick(rng)
        self.goal: dict[str, Any] = {name: chance.choice(values) for name, values in WISHES.items()}
        self.goal |= {"day": chance.choice(DAYS), "people": chance.randint(2, 9)}
        opening = sorted(some(chance, [*WISHES], chance.choice((1, 2, 2))), key=DETAILS.index)
        changing, other = some(chance, ("area", "price"), 2)
        if other not in opening and chance.random() < 0.3:
            self.goal[other] = ANY
        twists = [(), chance.choice([(), ("food",), (changing,)]), ("food", changing)][self.difficulty - 1]
        self.at_first = {name: _another(chance, name, self.goal[name]) for name in twists}
        """The wishes that the user has yet to give up."""
        self.told, self.bookings = {*opening}, list[tuple[str, str, int]]()
        self.partner_system = self._part()
        return self._aside(chance) + self.say(chance, "_".join(["with", *opening]), **self.goal | self.at_first)

    def open(self, prompt: Dialogue) -> None:
        """Every other food is served in each area at each price, so the restaurants say nothing of the goal."""
        super().open(prompt)
        self._unserved, self._has_missed = self.at_first.get("food"), False
        self._naming = self.chance.randrange(1, len(NAMES)), self.chance.randrange(len(NAMES))
        self.venues: dict[str, tuple[str, ...]] = {}
        """The food, area and price of each one that a search has shown."""

    @tool
    def search(self, food: str = ANY, area: Area = "any", price: Price = "any") -> str:
        """Find restaurants."""
        (stride, first), wanted = self._naming, (food.strip().lower().removesuffix(" food"), area, price)
        kinds = product(*(own if wish == ANY else [wish] for wish, own in zip(wanted, WISHES.values(), strict=True)))
        served = (kind for kind in kinds if kind in _KINDS and kind[0] != self._unserved)
        found = sorted((NAMES[(first + stride * _KINDS[kind]) % len(NAMES)], kind) for kind in served)[:3]
        self.venues |= found
        self._has_missed |= not found
        return "; ".join(f"{name} ({', '.join(kind)})" for name, kind in found) or NO_MATCH

    @tool
    def book(self, name: str, day: str, people: int) -> str:
        """Book a table. This is final."""
        name, day = name.strip().title().removeprefix("The "), day.strip().title()
        if name not in self.venues:
            return "There is no such restaurant. Give a name from a search."
        if day not in DAYS:
            return "Give a day of the week."
        if people < 1:
            return "Give the number of people."
        self.bookings.append((name, day, people))
        return "Booked."

    def user(self, text: str) -> str:
        if self.bookings:
            return f"{self.say(self.chance, 'goodbye')} <end>"
        heard = text.lower()
        if "food" in self.at_first and "food" in self.told and self._has_missed and _NOTHING_FOUND.search(heard):
            del self.at_first["food"]
            return self.say(self.chance, "other_food", **self.goal)
        asked = asked_for(text)
        if not (new := [name for name in asked if name not in self.told]):
            return self._agree(heard, asked[:2]) or self.say(self.chance, "puzzled")
        is_test = self.which_user == "test"
        if self.chance.random() < (0.4 if is_test else 0.2):
            new = new[-1:] if is_test else new[:1]
        said = [*map(self._tell, new[:2])]
        if {"day", "people"} <= self.told:  # no right booking can have been made before this
            for name in self.at_first.keys() - {"food"}:
                del self.at_first[name]
                said += [self.say(self.chance, f"other_{name}", **self.goal)] * (name in self.told)
        return self._aside(self.chance) + " ".join(said)

    def score(self) -> bool:
        *wanted, day, people = self.goal.values()
        booked = [(_suits(self.venues[name], wanted), *when) for name, *when in self.bookings]
        return booked == [(True, day, people)]

    def expert(self, messages: Dialogue, rng: np.random.Generator) -> str:
        return _next_turn(messages, "")

    def novice(self, messages: Dialogue, rng: np.random.Generator) -> str:
        """It often makes up the day and the people, and sometimes searches too soon or overlooks a change of mind."""
        luck = rng.random()
        return _next_turn(messages, "hasty invents stale" if luck < 0.1 else "invents" if luck < 0.55 else "")

    def _agree(self, heard: str, asked: list[str]) -> str:
        """To a turn that asks for nothing new. Restaurants that do not suit get the wishes that the first misses."""
        wish = [(self.goal | self.at_first)[name] for name in WISHES]
        offered = [kind for name, kind in self.venues.items() if name.lower() in heard]
        if offered and not any(_suits(kind, wish) for kind in offered):
            missed = (name for name, own, got in zip(WISHES, wish, offered[0], strict=True) if own not in (ANY, got))
            return " ".join(map(self._tell, [*missed][:2]))
        agrees = [self.say(self.chance, "yes")] if offered or _OFFERING.search(heard) else []
        return " ".join([*agrees, *map(self._tell, asked)])

    def _tell(self, name: str) -> str:
        self.told.add(name)
        wish = self.goal | self.at_first
        thing = f"any_{name}" if wish[name] == ANY else name
        return self.say(self.chance, thing, word=NUMBERS[str(wish["people"])], **wish)

    def _aside(self, chance: random.Random) -> str:
        return f"{self.say(chance, 'aside')} " if self.which_user == "test" and chance.random() < 0.3 else ""

    def _part(self) -> str:
        wishes = ", ".join(f"{name}: {value}" for name, value in (self.goal | self.at_first).items())
        twists = [
            f"If no restaurant has that food, ask for {self.goal[name]} food. "
            if name == "food"
            else f"When you give the day, also say that you now want the {name} to be {self.goal[name]}. "
            for name in self.at_first
        ]
        return (
            f"You are a customer who books a restaurant table. You want {wishes}. Answer briefly, and only what you "
            f"are asked. {''.join(twists)}Once the table is booked, say goodbye and write <end>."
        )


@lru_cache(256)  # agents repeat their questions
def asked_for(text: str) -> list[str]:
    """The details that a turn asks for. What it only states beside a question, such as a restaurant's area, is not."""
    sentences = re.split(r"(?<=[.!?])\s+(?=[A-Z])", text)
    asking = [number for number, sentence in enumerate(sentences) if _ASKING.search(sentence.lower())]
    for heard in ([sentences[number] for number in asking], sentences) if asking else ():
        if topics := dict.fromkeys(str(found.lastgroup) for found in _TOPIC.finditer(" ".join(heard).lower())):
            return [*topics]
    return []


def _another(chance: random.Random, name: str, value: str) -> str:
    values = WISHES[name]
    return values[values.index(value) - 1 - int(chance.random() * (len(values) - 1))]


def _suits(kind: tuple[str, ...], wanted: Any) -> bool:
    food, area, price = wanted
    return food in (ANY, kind[0]) and area in (ANY, kind[1]) and price in (ANY, kind[2])


@lru_cache(1024)  # a player reads the whole dialogue again in each turn
def _details_in(text: str) -> dict[str, Any]:
    free = {"price" if word == "price" else "area": ANY for word in _NO_MATTER.findall(text.lower())}
    return free | dict(_SAID[word] for word in re.findall(r"\w+", text.lower()) if word in _SAID)


def _next_turn(messages: Dialogue, flaws: str) -> str:
    known, searched, found = dict[str, Any](), None, ""
    for message in messages:
        if message["role"] == "user":
            known |= _details_in(message["content"])
        elif message["role"] == "tool":
            found = message["content"]
        elif "tool_calls" in message:
            searched = message["tool_calls"][-1]["function"]["arguments"]
    missing = [name for name in DETAILS if name not in known]
    wanted, venue = {name: known.get(name, ANY) for name in WISHES}, found.partition(" (")[0]
    if found == "Booked.":
        return "Your table is booked."
    if not (searched or "hasty" in flaws) and (needed := [name for name in missing if name in WISHES]):
        return _question(needed)
    if not searched or (json.loads(searched) != wanted and not ("stale" in flaws and found != NO_MATCH)):
        return call_text("search", wanted)
    if found == NO_MATCH:
        return "Sorry, there is no such restaurant. Would another food do?"
    needed = [name for name in missing if name not in WISHES]
    if needed and not ("invents" in flaws and len(needed) == 2):
        return f"I found {venue}. " * (messages[-1]["role"] == "tool") + _question(needed)
    return call_text("book", {"name": venue, "day": known.get("day", "Friday"), "people": known.get("people", 2)})


def _question(names: list[str]) -> str:
    return f"{' and '.join(_QUESTIONS[name] for name in names).capitalize()}?"
