"""`dialogym/Guess-v0`."""

import re
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.envs.rule_based import RuleBased, quick, some, wordings_of
from dialogym.envs.scenario import PARTNER

TRAITS = {
    "size": "tiny small medium large huge".split(),
    "colour": "red blue green yellow black".split(),
    "origin": "French Greek Dutch Irish Swiss".split(),
    "material": "wooden metal glass plastic paper".split(),
}
ITEMS = """cup vase lamp bowl clock spoon kite drum comb mug jar bell doll hat boat chair plate fork flute brush basket
bottle mirror button ladder bucket whistle crown mask pen tray shelf bench wheel pipe stool sword shoe kettle
hammer""".split()
SHAPES = {1: (5, 5), 2: (5, 5, 1), 3: (3, 3, 3, 1)}
"""By difficulty, how many values each of a table's traits has. A table has every combination of them."""
QUESTION_COST = 0.2

# How the user understands the agent.
_TOPICS = {
    "size": r"size|dimension|big|little|larger|smaller|tall|space|scale|fit in|how (?:large|small|huge|tiny)",
    "colour": r"colou?r|shade|hue|tint|tone|paint",
    "origin": r"origin|where|countr|nation|provenance|region|culture|homeland|hail|france|greece|made in|comes? from",
    "material": r"material|(?:made|built|crafted|fashioned) (?:of|from|out)|construct|to make|substance|stuff"
    r"|consist|compos",
}
_TOPIC = re.compile(r"\b(?:" + "|".join(f"(?P<{trait}>{words})" for trait, words in _TOPICS.items()) + ")")
_VALUES = {value.lower(): (trait, value) for trait, values in TRAITS.items() for value in values}
_VALUES["wood"] = _VALUES["wooden"]
_NAMES = {item + ending: item for item in ITEMS for ending in ("", "s")}
_DENIED = re.compile(rf"(?:not|n[’']t|rather than) (?:the |an? )?(?:(?:{'|'.join(_VALUES)}) )*\w+")
_CLAUSE_END = re.compile(r"(?<=[.!?])\s+|[,;:] (?=(?:so |then |now )?(?:what|which|where|how|is it|does)\b)")
_WORD = re.compile(r"[a-z]+")


class Guess(RuleBased):
    """Find the user's item in a table by few questions.

    ## Description
    The user lists 25 or 27 items, such as "small red wooden cup", and has one in mind. Each turn, it answers about one
    trait: "What colour is it?" gets the colour, and "Is it red?" a yes or a no. A turn that names exactly one item is
    the agent's only guess. From difficulty 2, one trait is the same for every item, so asking about it is a waste.

    ## Action Space
    Any text: a question, or the guess.

    ## Observation Space
    Any text: first the table, and then the user's answers. `info["messages"]` has the whole dialogue so far.

    ## Rewards
    At the end, 0 for a wrong guess or none. A right one earns 1, less 0.2 for each turn before it beyond the fewest
    that are sure to find any item: 2, or 3 at difficulty 3. No question has more than 5 answers (3 at difficulty 3),
    so one question fewer finds at most a fifth (a third) of the items. The best possible score is thus exactly 1, and
    only a player that never wastes a question has it. `success` says whether the guess was right.

    ## Episode End
    It terminates with the guess, or after three more turns than the fewest questions.

    ## Arguments
    `difficulty`: 1 has two traits, 2 (the default) has three, and 3 has four.
    `user`: "train" or "test". The test user has other wording, chats, and lists the items on one line.
    """

    system = "Find the user's item. Ask about one trait at a time, as few as you can. Then name the item."
    wordings = wordings_of("guess")
    steps_in_an_hour = 24

    def __init__(self, difficulty: int = 2) -> None:
        super().__init__(difficulty)
        self.fewest = sum(count > 1 for count in SHAPES[self.difficulty])
        self.turns = self.fewest + 3

    def start(self, rng: np.random.Generator) -> str:
        chance, shape = quick(rng), SHAPES[self.difficulty]
        traits = sorted(("colour", "material", "size", "origin")[: len(shape)], key=[*TRAITS].index)
        counts = zip(traits, some(chance, shape, len(shape)), strict=True)
        kinds = [*product(*(some(chance, TRAITS[trait], count) for trait, count in counts))]
        items, own = some(chance, ITEMS, len(kinds)), chance.randrange(len(kinds))
        self.item, self.traits = items[own], dict(zip(traits, kinds[own], strict=True))
        rows = [f"{kind} {item}" for kind, item in zip(map(" ".join, kinds), items, strict=True)]
        self.partner_system = (
            f"You play a guessing game, and your item is the {rows[own]}. Never name it. Answer each question briefly "
            "and truly, about one trait only."
        )
        return self.say(chance, "opening", rows=(", " if self.which_user == "test" else "\n").join(rows))

    def add_turn(self, text: str) -> None:
        """The guess ends the game whoever plays the user, or else every item could be tried."""
        super().add_turn(text)
        if self.speaker == PARTNER and guess_in(self.messages[-1]["content"]):
            self.close("guess")

    def user(self, text: str) -> str:
        if self.speaker is None:
            return f"{'Right' if guess_in(text) == self.item else 'No'}, it is the {self.item}."
        trait, value = question_in(text)
        if trait not in self.traits:
            return self.say(self.chance, "puzzled")
        thing = "trait" if not value else "yes" if value == self.traits[trait] else "no"
        return self.say(self.chance, thing, trait=trait, value=value or self.traits[trait])

    def score(self) -> float:
        wasted = max(self.turns_taken - 1 - self.fewest, 0)
        return max(1 - QUESTION_COST * wasted, QUESTION_COST) if self._is_found() else 0.0

    def outcome(self) -> dict[str, Any]:
        return {"success": self._is_found()}

    def expert(self, messages: Dialogue, rng: np.random.Generator) -> str:
        rows, _ = _left(messages)
        varied = [first for first, last in zip(rows[0], rows[-1], strict=True) if first != last]  # rows are in order
        return _question(varied[0]) if len(rows) > 1 else _guess(rows[0])

    def novice(self, messages: Dialogue, rng: np.random.Generator) -> str:
        """It asks in any order, needlessly too, and mostly guesses as soon as only a few items are left."""
        rows, known = _left(messages)
        if len(rows) == 1 or (len(rows) <= 5 and rng.random() < 0.7):
            return _guess(rows[0])
        unknown = [value for value in rows[0][:-1] if value not in known]
        return _question(unknown[rng.integers(len(unknown))])

    def _is_found(self) -> bool:
        return self.speaker is None and guess_in(self.messages[-1]["content"]) == self.item


@lru_cache(256)  # the rules, the user and the score each ask
def guess_in(text: str) -> str:
    """The item that a turn names, if it names exactly one. "Not the cup" does not name it."""
    named = {_NAMES[word] for word in _WORD.findall(_DENIED.sub("", text.lower())) if word in _NAMES}
    return named.pop() if len(named) == 1 else ""


@lru_cache(256)  # agents repeat their questions
def question_in(text: str) -> tuple[str, str]:
    """The trait that a turn's last question is about, and its value if the question takes a yes or a no."""
    last_first = _CLAUSE_END.split(text.lower())[::-1]
    for sentence in sorted(last_first, key=lambda each: "?" not in each):
        values = [*dict.fromkeys(_VALUES[word] for word in _WORD.findall(sentence) if word in _VALUES)]
        topic = _TOPIC.search(sentence)
        if values and not (topic and re.search(r"\b(?:what|which|how|where)\b", sentence)):
            trait, value = values[0]
            return trait, value if sum(own == trait for own, _ in values) == 1 else ""
        if topic:
            return str(topic.lastgroup), ""
    return "", ""


@lru_cache(256)  # a player reads the table again in each turn
def _rows_in(opening: str) -> list[tuple[str, ...]]:
    """The table has lines of its own, and in it a line or a comma ends a row."""
    rows = (tuple(row.split()) for row in opening.lower().replace(",", "\n").splitlines())
    return [row for row in rows if row and row[0] in _VALUES]


def _left(messages: Dialogue) -> tuple[list[tuple[str, ...]], set[str]]:
    """The rows that agree with the user's answers, and the values in those answers."""
    opening, *answers = (message["content"] for message in messages if message["role"] == "user")
    known = {word for word in _WORD.findall(" ".join(answers).lower()) if word in _VALUES}
    return [*filter(known.issubset, _rows_in(opening))] or _rows_in(opening)[:1], known


def _question(value: str) -> str:
    return f"What is its {_VALUES[value][0]}?"


def _guess(row: tuple[str, ...]) -> str:
    """In the table's own words, so that a small model can find the row by copying."""
    return f"It is the {' '.join(_VALUES[value][1] for value in row[:-1])} {row[-1]}."
