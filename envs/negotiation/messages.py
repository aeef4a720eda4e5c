"""What each side is told, and how its offers and its choice are read from plain English."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dialogym.corpus.dialogues import Dialogue, Message
from dialogym.envs.negotiation.tables import ITEMS, Share
from dialogym.errors import DialogymError

NUMBERS = {word: number for number, word in enumerate("zero one two three four five six seven eight nine".split())}
_KINDS = {word: place for place, item in enumerate(ITEMS) for word in (item, f"{item}s")}
_AMOUNTS = NUMBERS | {"a": 1, "an": 1, "another": 1, "couple": 2, "pair": 2, "no": 0, "none": 0}
_ITEM = r"(?:book|hat|ball)s?"
_NEGATION = r"not|cannot|(?:ca|wo|do|does|is|are|would|could|ai)nt|never"
_REFUSAL = re.compile(rf"\b(?:{_NEGATION}|nope|nah|bad|terrible|unfair|better|no(?! problem| worries| {_ITEM}))\b")
_ASSENT = re.compile(
    r"\b(?:deal|ok|okay|yes|yeah|yep|sure|agreed?|accept\w*|fine|good(?! morning| afternoon| evening| day)|great|works"
    r"|will work|perfect|alright|fair|done|lets do|can do that)\b"
)

# Each wording is rewritten, in this order, to a few words in capitals. After I or YOU come that side's items, and
# after OTHER those of the opposite side. MINE and YOURS follow their items.
_WORDINGS = [
    (r"basket ?ball", "ball"),
    (rf"({_ITEM})[\"* ]*[=:][\"* ]*(\d+)\b(?! p)", r"\2 \1"),
    (r"\b(?:thank you|(?:or )?no (?:deal|way|thanks)|(?:for )?\d+ (?:points?|pts))\b", ","),
    (r"\b(?:everything|all|anything) (?:else )?(?:but|except(?: for)?)\b", "REST OTHER"),
    (r"(REST OTHER[^,.!?]{0,40}) (?:for|to) (me|you)\b", r"\2 \1"),
    (
        r"\b(?:rest|everything|else|remainder|others|leftovers|it all|remaining items)\b(?! of the (?:book|hat|ball))",
        "REST",
    ),
    (r"\b(\w+) of each\b", r"\1 book \1 hat \1 ball"),
    (rf"\b({_ITEM}|REST)(?: is| are| goe?s?| can be| will be)? (?:(?:for|to) me|mine)\b", r"\1 MINE"),
    (rf"\b({_ITEM}|REST)(?: is| are| goe?s?| can be| will be)? (?:(?:for|to) you|yours)\b", r"\1 YOURS"),
    (rf"\b({_ITEM}|REST) (?:in (?:exchange|return) )?for\b(?= (?:\w+ ){{0,3}}(?:{_ITEM}|REST))", r"\1 OTHER"),
    (rf"\b(give\b[^,.!?]{{0,60}}{_ITEM} and) (?:take|keep)\b", r"\1 OTHER"),
    (r"\b(?:give|offer|trade|exchange|cede|leave|ill throw)\b(?! me| i\b| is|[^,.!?]{0,60}MINE)", "YOU"),
    (r"(?:^|(?<=[,.!?;\n])|\b(?:and|then|ok|okay|fine))(?: just)? ?(?:take|keep)\b", " YOU"),
    (r"\b(?:i|id|ill|im|me|gimme)\b", "I"),
    (r"\b(?:you|u|youll|youd)\b", "YOU"),
]
# What is denied, or said of an item's worth, offers nothing. It runs to the next mark or the next subject.
_ASIDE = re.compile(
    rf"\b(?:{_NEGATION}|no (?:use|need|interest))\b.*?(?=[,.!?;\n]|\bbut\b|\bI\b|\bYOU (?:can|take|get|have|keep)|$)"
)
_WORTH = re.compile(r"\b(?:worth|worthless|value|useless|no good)\b")


class _Claim(NamedTuple):
    is_own: bool
    """Whether it is for the speaker."""
    place: int | None
    """Which item; None for all that is not named."""
    amount: int


def read_offer(text: str, counts: Sequence[int], standing: Share | None = None) -> Share | None:
    """What the speaker would take; None if the text offers no division of `counts`.

    Items that are not named go to the listener if the speaker claims some, and otherwise to the speaker. `standing` is
    what the listener has last offered the speaker. "OK, the hats are yours" and "I take the rest" refer to that.
    """
    claims = list(_claims(text, counts))
    own, other = (
        {c.place: c.amount for c in claims if c.is_own == side and c.place is not None} for side in (True, False)
    )
    if not claims or any(amount > counts[place] for place, amount in [*own.items(), *other.items()]):
        return None
    rests = [claim for claim in claims if claim.place is None]
    if standing and (is_assent(text) or (not own and not other and re.search(r"(?i)\b(rest|else)\b", text))):
        keeps_to_it = all(standing[place] == amount for place, amount in own.items())
        keeps_to_it &= all(counts[place] - standing[place] == amount for place, amount in other.items())
        if keeps_to_it and not (rests and (own or other)):
            return standing
    takes_rest = rests[-1].is_own == bool(rests[-1].amount) if rests else not own
    share = [own.get(place, count * takes_rest) for place, count in enumerate(counts)]
    for place, amount in other.items():  # as in "one hat for you, and the other hats for me"
        if place not in own or amount < own[place] == counts[place]:
            share[place] = counts[place] - amount
    return tuple(share)


def is_assent(text: str) -> bool:
    return bool(_ASSENT.search(plain := _plain(text))) and not _REFUSAL.search(plain)


def _plain(text: str) -> str:
    return re.sub(" +", " ", re.sub("['’`]", "", text.casefold()))


def _claims(text: str, counts: Sequence[int]) -> Iterator[_Claim]:
    text = _plain(text)
    for wording, meaning in _WORDINGS:
        text = re.sub(wording, meaning, text)
    is_own = True
    for sentence in re.split(r"[.!?;\n]|\bbut\b", _ASIDE.sub("", text)):
        pending: list[_Claim] = []
        start: int | None = 0  # the first of `pending` that a MINE or YOURS is about; None for the last one alone
        for clause in (clause for clause in sentence.split(",") if not _WORTH.search(clause)):
            amount, is_split = None, False
            start = len(pending) if start != 0 else 0
            for word in re.findall(r"\w+", clause):
                if word in ("MINE", "YOURS"):
                    first = -1 if start is None else start
                    pending[first:] = [claim._replace(is_own=word == "MINE") for claim in pending[first:]]
                if word in ("I", "YOU", "OTHER", "MINE", "YOURS"):
                    yield from pending
                    is_own = not is_own if word == "OTHER" else word in ("I", "MINE")
                    pending, start, amount, is_split = [], 0 if word in ("MINE", "YOURS") else None, None, False
                elif word in _KINDS:
                    whole = counts[_KINDS[word]]
                    implied = whole // 2 if is_split else whole if word.endswith("s") else 1
                    pending.append(_Claim(is_own or is_split, _KINDS[word], implied if amount is None else amount))
                    amount = None
                elif word in ("REST", "nothing"):
                    pending.append(_Claim(is_own, None, word == "REST"))
                elif word in _AMOUNTS or word.isdecimal():
                    amount = _AMOUNTS[word] if word in _AMOUNTS else int(word[:9])
                elif word not in ("of", "the", "more", "other"):
                    amount, is_split = None, is_split or word in ("split", "share", "half")
        yield from pending


SELECTION = "<selection>"
TURNS = 10
"""The default limit for each side."""

Said = Sequence[tuple[bool, str]]
"""The turns so far: whether each is this side's own, and its text."""

_STATEMENT = """\
You and another person are dividing {table}. To you, each book is worth {0} {points}, each hat {1} and each ball {2}. \
The other person has other values, and neither of you can see the other's.
Agree in short messages on who takes what, and get as many points as you can. Once you have agreed, end your message \
with {selection}. Each of you then says in private what you take. If the two answers fit together, each gets the \
points for their own items. If they do not, or nobody has written {selection} after {turns} messages each, \
both get 0."""
_REQUEST = """\
The talk is over. Say in private how many of each item you take for yourself. Answer only in this form, with a number \
for each N: books=N hats=N balls=N"""

_STATED = re.compile(r"You and another person are dividing (.*?)\. \D*(\d+)\D+(\d+)\D+(\d+).*\n.*\n.*")
_KIND = "|".join([*ITEMS, "item[012]"])
_VALUE = rf"(-?\d+(?:\.\d+)?|{'|'.join(NUMBERS)}|none)"
_NAMED_VALUE = re.compile(rf"({_KIND})s?[\"'* ]*[=:][\"'* ]*{_VALUE}\b")
_THREE_NUMBERS = re.compile(r"(\d+)[, ]+(\d+)[, ]+(\d+)")


def listed(share: Sequence[int]) -> str:
    """Such as "1 book and 2 balls"."""
    parts = [f"{count} {item}{'s' * (count != 1)}" for item, count in zip(ITEMS, share, strict=True) if count]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]])) or "nothing"


def view(counts: Share, values: Share, said: Said = (), choosing: bool = False, turns: int = TURNS) -> Dialogue:
    """The game as one side sees it.

    Some chat templates want roles to alternate, so the game's own words share a message with the other side's.
    """
    points = "point" if values[0] == 1 else "points"
    statement = _STATEMENT.format(*values, points=points, table=listed(counts), selection=SELECTION, turns=turns)
    first = "The other person speaks first:" if said and not said[0][0] else "You speak first."
    dialogue = Dialogue(extras={"counts": counts, "values": values, "talk": tuple(said), "choosing": choosing})
    for is_own, text in [(False, f"{statement}\n{first}"), *said, *[(False, _REQUEST)] * choosing]:
        if dialogue and not is_own and dialogue[-1]["role"] == "user":
            dialogue[-1]["content"] += f"\n\n{text}"
        else:
            dialogue.append({"role": "assistant" if is_own else "user", "content": text})
    return dialogue


def talk_of(dialogue: Dialogue) -> list[tuple[bool, str]]:
    """What the two sides said, without the game's own words and the choice. The last may end with `<selection>`."""
    return [(is_own, text) for is_own, text in dialogue.extras["talk"]]


def game_of(dialogue: Dialogue) -> tuple[Share, Share, Said]:
    """The counts, this side's values and the talk. Where a `view` has lost its extras, its text is read."""
    if "talk" in dialogue.extras:
        return dialogue.extras["counts"], dialogue.extras["values"], talk_of(dialogue)
    turns = [(one["role"] == "assistant", one["content"]) for one in dialogue if one["role"] != "system"]
    if not (found := turns and _STATED.match(turns[0][1])):
        raise DialogymError(
            "This policy plays only Negotiation-v0, and the dialogue does not begin with that game's statement. "
            'Give it the environment\'s info["messages"], or play it by: dialogym chat RUN'
        )
    turns[0] = (False, turns[0][1][found.end() :])
    said = [(is_own, text.partition(_REQUEST)[0].strip()) for is_own, text in turns]
    counts = tuple(sum(map(int, re.findall(rf"(\d+) {item}", found[1]))) for item in ITEMS)
    return counts, tuple(map(int, found.groups()[1:])), [(is_own, text) for is_own, text in said if is_own or text]


def without_moves(messages: Sequence[Message]) -> list[Message]:
    """A finished game less this side's choice and `<selection>`, which are not speech. Other talks stay as they are."""
    if len(messages) < 2 or not messages[-2]["content"].endswith(_REQUEST):
        return [*messages]
    *talk, request, _ = messages
    if request["content"] == _REQUEST and (words := talk.pop()["content"].removesuffix(SELECTION).rstrip()):
        talk.append({"role": "assistant", "content": words})
    return talk


def write_choice(share: Sequence[int]) -> str:
    return " ".join(f"{item}s={count}" for item, count in zip(ITEMS, share, strict=True))


def read_choice(text: str, counts: Sequence[int]) -> Share | None:
    """Of `books=1 hats=0 balls=2`, `1 0 2`, or "I take a book and two balls". An item that is not named counts as 0.

    None if it names no item, gives one two numbers, or takes what is not there.
    """
    bare = _THREE_NUMBERS.fullmatch(text.strip(" \n.()[]"))
    if not (pairs := list(zip(ITEMS, bare.groups(), strict=True)) if bare else _NAMED_VALUE.findall(text.casefold())):
        return None if "=" in text else read_offer(text, counts)
    taken: dict[int, float] = {}
    for kind, word in pairs:
        place = ITEMS.index(kind) if kind in ITEMS else int(kind[-1])
        number = NUMBERS.get(word, 0) if word.isalpha() else float(word)
        if taken.setdefault(place, number) != number or number not in range(counts[place] + 1):
            return None
    return tuple(int(taken.get(place, 0)) for place in range(len(ITEMS)))
