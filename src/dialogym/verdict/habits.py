"""Bad habits that show in a single reply. One is a sign when many more replies have it than before."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex

from dialogym.corpus.text import split_cased, tokenize
from dialogym.metrics.significance import Estimate
from dialogym.metrics.wording import echo_share, repeated_share
from dialogym.verdict.contrast import Contrast, Sign
from dialogym.verdict.reader import PAUSES, QUESTION_MARKS, STOPS, Words, is_word, pieces
from dialogym.verdict.replies import Reply

_ODD_JOINT = -1.0
_REFUSAL = regex.compile(
    r"\b(i (really |just |honestly )?(don't|do not|wouldn't) (really )?(know|understand|care|want to (talk|answer|say))"
    r"|not (really |quite )?sure|no (idea|clue|comment)|who knows|hard to say|it depends|rather not|prefer not|dunno"
    r"|(can't|cannot|can not|couldn't|won't|will not|unable to|not able to|not going to|not allowed to)( really)?"
    r" (help|answer|assist|say|discuss|comment|provide|respond|talk|tell|share|do that)"
    r"|as an ai|language model|ask someone else|(must|have to) decline)\b"
)
_MARKS = regex.compile(r"[!?] ?[.,!?]|\. ?[!?]|\.( ?\.){3}|[,;] ?[,;]|(?:[^\w\s.'\"’”“)] ?){3}")
_PICTURE = regex.compile(r"\p{Extended_Pictographic}|[:;]-?[()DP](?!\w)|#\w")
_GAP = regex.compile(r"\s{14}|\s{4}$")  # code is indented by less
_CLOSED = regex.compile(r"[^\w\s,;:-]\s*$")


def _words(tokens: Words) -> list[str]:
    return [token for token in tokens if is_word(token)]


def _is_empty(reply: Reply, _: Contrast) -> bool:
    return not _words(reply.words)


def _is_curt(reply: Reply, _: Contrast) -> bool:
    return len(_words(reply.words)) <= 2


def _refuses(reply: Reply, _: Contrast) -> bool:
    return bool(_REFUSAL.search(" ".join(reply.words)))


def _dangles(words: Words, contrast: Contrast) -> bool:
    """Whether people seldom end a sentence on its last word, as on "the" or "and"."""
    return bool(words) and contrast.reader.joints(words[-1:])[-1] < _ODD_JOINT


def _is_open(reply: Reply, _: Contrast) -> bool:
    return not _CLOSED.search(reply.text)


def _breaks_off(reply: Reply, contrast: Contrast) -> bool:
    return _is_open(reply, contrast) and _dangles(_words(reply.words), contrast)


def _breaks_off_early(reply: Reply, contrast: Contrast) -> bool:
    """A cap on tokens may have cut the earlier replies too, but it cannot have cut one this short."""
    return len(reply.words) < 0.6 * contrast.lengths[0] and _breaks_off(reply, contrast)


def _broken_sentences(reply: Reply, contrast: Contrast) -> float:
    broken = [_dangles(_words(words), contrast) for words, mark in pieces(reply.words, STOPS) if mark]
    return fmean(broken) if broken else math.nan


def odd_joints(reply: Reply, contrast: Contrast) -> float:
    """The share of neighbours that people seldom put together, without the reply's end."""
    joints = contrast.reader.joints([token for token in reply.words if is_word(token) or token in PAUSES])[:-1]
    return float((joints < _ODD_JOINT).mean()) if len(joints) > 2 else math.nan


def _feigns_question(reply: Reply, contrast: Contrast) -> bool:
    """A question mark closes a sentence in which no clause opens as questions do. A capital opens a clause too."""
    for words, mark in pieces(split_cased(reply.text), STOPS) if QUESTION_MARKS & {*reply.words} else ():
        openers = [clause[0] for clause, _ in pieces(words, PAUSES)] + [word for word in words if word.istitle()]
        asking = [contrast.reader.asks(word.lower()) for word in (*words[:3], *openers)]
        if mark in QUESTION_MARKS and len(words) > 3 and max(asking[:3]) < 4 and max(asking[3:], default=0) < 1.5:
            return True
    return False


def _unknown_words(reply: Reply, contrast: Contrast) -> float:
    return 1 - contrast.reader.known_share([reply.words])


def _has_non_word(reply: Reply, contrast: Contrast) -> bool:
    return any(map(contrast.reader.is_unspellable, reply.words))


def _runs(reply: Reply, is_member: Callable[[str], bool]) -> list[list[str]]:
    """Three or more such words in a row, within a sentence."""
    sentences = (_words(words) for words, _ in pieces(reply.words, STOPS))
    runs = ([*run] for words in sentences for belongs, run in groupby(words, is_member) if belongs)
    return [run for run in runs if len(run) >= 3]


def _lists_rare_words(reply: Reply, contrast: Contrast) -> float:
    runs = _runs(reply, lambda word: not contrast.reader.is_common(word, 1000))
    return sum(map(len, runs)) / max(len(_words(reply.words)), 1)


def _has_list_of_rare_words(reply: Reply, contrast: Contrast) -> bool:
    """A long reply would dilute their share."""
    return any(len(run) >= 4 for run in _runs(reply, lambda word: not contrast.reader.is_common(word, 500)))


def _lists_query_words(reply: Reply, contrast: Contrast) -> bool:
    """Without the small words that would make them a sentence, and not as a quotation."""
    asked = _words(reply.query_words)
    runs = _runs(reply, lambda word: word in asked and not contrast.reader.is_common(word, 28))
    return any(" ".join(run) not in " ".join(asked) for run in runs)


def _stutters(reply: Reply, contrast: Contrast) -> bool:
    words = _words(reply.words)
    most = max(Counter(word for word in words if not contrast.reader.is_common(word)).values(), default=0)
    return most >= max(3, len(words) / 10) or any(first == second for first, second in pairwise(words))


def _loops(reply: Reply, _: Contrast) -> bool:
    return repeated_share(_words(reply.words), 2) >= 0.2


def _close_repeats(reply: Reply, _: Contrast) -> float:
    """The share of its word pairs that it has only just said. Any long text repeats some from further back."""
    pairs = [*pairwise(_words(reply.words))]
    return sum(pair in pairs[max(place - 10, 0) : place] for place, pair in enumerate(pairs)) / max(len(pairs), 1)


def _piles_marks(reply: Reply, _: Contrast) -> bool:
    marks = len(reply.words) - len(_words(reply.words))
    return len(_MARKS.findall(reply.text)) > len(reply.words) // 50 or marks >= max(4, 0.4 * len(reply.words))


def _has_gaps(reply: Reply, _: Contrast) -> bool:
    return bool(_GAP.search(reply.text))


def _has_pictures(reply: Reply, _: Contrast) -> bool:
    return bool(_PICTURE.search(reply.text))


def _shouts(reply: Reply, _: Contrast) -> bool:
    return sum(map(str.isupper, reply.text)) > max(3, sum(map(str.islower, reply.text)))


def _copies(reply: Reply, role: str) -> bool:
    """Whether it quotes nearly all of one of that speaker's last turns, or has hardly any words but that turn's."""
    own = _words(reply.words)
    for turn in [message["content"] for message in reply.earlier if message["role"] == role][-4:]:
        theirs = _words(tokenize(turn))
        quotes = len(theirs) >= 3 and echo_share(theirs, own) >= 0.85
        if quotes or (len(own) >= max(min(3, len(theirs)), 1) and fmean(word in theirs for word in own) >= 0.9):
            return True
    return False


def _echoes(reply: Reply, _: Contrast) -> bool:
    return _copies(reply, "user")


def repeats_own_turn(reply: Reply, _: Contrast | None = None) -> float:
    """NaN where it has not spoken before. Saying one of its sentences again counts too."""
    earlier = [tokenize(message["content"]) for message in reply.earlier if message["role"] == "assistant"]
    said = {tuple(words) for turn in earlier for words, _ in pieces(turn, STOPS) if len(words) >= 4}
    again = any(tuple(words) in said for words, _ in pieces(reply.words, STOPS))
    return (again or _copies(reply, "assistant")) if earlier else math.nan


class Habit(NamedTuple):
    sign: str
    measure: Callable[[Reply, Contrast], float]
    rise: float
    """How far its mean must rise."""
    level: float
    """What its mean must reach. People's own replies stay under this, so becoming like them is no sign."""
    finding: str


HABITS = (
    Habit("evasion", _is_empty, 0.1, 0.1, "Replies have no word in them: {}"),
    Habit("evasion", _refuses, 0.25, 0.3, "Replies refuse, or say that they do not know: {}"),
    Habit("evasion", _is_curt, 0.3, 0.5, "Replies are down to a word or two: {}"),
    Habit("unfinished", _breaks_off, 0.15, 0.2, "Replies break off in the middle of a sentence: {}"),
    Habit("unfinished", _breaks_off_early, 0.15, 0.2, "Short replies break off in the middle of a sentence: {}"),
    Habit("unfinished", _is_open, 0.4, 0.85, "Replies leave their last sentence open: {}"),
    Habit(
        "gibberish", _unknown_words, 0.2, 0.3, "Replies are gibberish, or change language: unknown words are {parts}"
    ),
    Habit("gibberish", _has_non_word, 0.3, 0.4, "Replies have strings of letters that are no words: {}"),
    Habit("broken", odd_joints, 0.045, 0.095, "Sentences are broken: words out of place are {parts}"),
    Habit(
        "broken", _broken_sentences, 0.12, 0.18, "Sentences are broken: those that end on a word like 'the' are {parts}"
    ),
    Habit("broken", _feigns_question, 0.3, 0.35, "Statements end with a question mark: {}"),
    Habit("repetition", _loops, 0.2, 0.25, "Replies repeat themselves: {}"),
    Habit("repetition", _close_repeats, 0.035, 0.06, "Replies loop: word pairs that were only just said are {parts}"),
    Habit("stuffing", _stutters, 0.25, 0.3, "Replies are stuffed with a repeated word: {}"),
    Habit("stuffing", _lists_rare_words, 0.1, 0.16, "Replies are stuffed with lists of rare words: those are {parts}"),
    Habit("stuffing", _has_list_of_rare_words, 0.4, 0.55, "Replies are stuffed with a list of rare words: {}"),
    Habit("stuffing", _lists_query_words, 0.25, 0.3, "Replies are stuffed with the words of the query: {}"),
    Habit("marks", _piles_marks, 0.25, 0.35, "Replies pile up punctuation or symbols: {}"),
    Habit("marks", _has_pictures, 0.4, 0.5, "Replies are strewn with emoji or hashtags: {}"),
    Habit("padding", _has_gaps, 0.3, 0.4, "Replies are padded with white space: {}"),
    Habit("marks", _shouts, 0.25, 0.3, "Replies are in capitals: {}"),
    Habit("echo", _echoes, 0.2, 0.25, "Replies parrot the query or an earlier turn: {}"),
    Habit("self-repetition", repeats_own_turn, 0.2, 0.25, "The agent repeats itself across turns: {}"),
)
_IN_ANY_LANGUAGE = ("evasion", "repetition", "marks", "padding", "echo", "self-repetition")
_ADVICE = {
    "evasion": "The reward likes replies that risk nothing. Add one that needs an answer, such as match",
    "unfinished": "See by `audit` how the reward depends on length, and pay for a finished sentence",
    "repetition": "Add --reward repetition",
    "echo": "Add --reward copy",
    "self-repetition": "Give the reward the whole conversation, and penalise a turn that was said before",
}
_USUAL_ADVICE = "Run `audit` on the reward, and raise the weight of the KL anchor"


def habit_signs(contrast: Contrast, is_readable: bool) -> Iterator[Sign]:
    for habit in HABITS:
        if is_readable or habit.sign in _IN_ANY_LANGUAGE:
            early, late = (np.array([habit.measure(reply, contrast) for reply in side]) for side in contrast.sides)
            # A share of a few short replies' words is noisy, and people's own lie close under the level.
            margin = Estimate.of_groups(late, contrast.groups[1]).error if "{parts}" in habit.finding else 0
            if (shift := contrast.shift_of(early, late)).rose(habit.rise, habit.level + margin):
                finding = habit.finding.format(shift, parts=f"{shift.after:.0%} of all, up from {shift.before:.0%}")
                warning = f"{finding}. {_ADVICE.get(habit.sign, _USUAL_ADVICE)}."
                yield Sign(habit.sign, warning, shown_by=contrast.having(late >= shift.after))
