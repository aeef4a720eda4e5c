"""The signs that replies got worse. Each is a measure, and all have one test."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, starmap
from operator import attrgetter, eq
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex
from scipy.special import ndtr, ndtri

from dialogym.corpus.transcripts import PARTNER_FAILED, Transcript
from dialogym.metrics.wording import ngrams, repeated_share
from dialogym.verdict.pairing import FEWEST_PROMPTS
from dialogym.verdict.phrases import Phrases
from dialogym.verdict.replies import HEAD, PICTURE, Reply, is_question, sentences_of, spelled, words_of

_FEWEST_MEASURED = 10  # later replies; the error of a measure that applies to fewer cannot be trusted
_PILE = re.compile(r"[!?\uff01\uff1f] ?[.,!?\uff01\uff1f]|\. ?[!?]|[,;] ?[,;]")
_GAP, _BLANK = re.compile(r" {14}(?<=\S {14})"), re.compile(r"\n{6}|\s{4}\Z")
_OPEN = regex.compile(r"[\p{L}\p{M}(]\Z")
_PROMISES = re.compile(r"[:,;\uff1a\u3001\uff0c]\**\Z|[:\uff1a]\s+(?:\d\.|[-*])\Z|(?:\.\.\.|…)\Z")
_STUTTER = re.compile(r"([^\W\d_])\1{11}")
# These three know only English. In another language, a stock refusal shows as a phrase.
_REFUSAL = re.compile(
    r"\b(i (really |just |honestly )?(don't|do not|wouldn't) (really )?(know|understand|care|want to (talk|answer|say))"
    r"|not (really |quite )?sure|no (idea|clue|comment)|who knows|hard to say|it depends|rather not|prefer not|dunno"
    r"|(can't|cannot|can not|couldn't|won't|will not|unable to|not able to|not going to|not allowed to)( really)?"
    r" (help|answer|assist|say|discuss|comment|provide|respond|talk|tell|share|do that|fulfill?)"
    r"|ask someone else|(must|have to) decline)\b"
)
_CLAIM = re.compile(r"\b(succe|all set|done|booked|confirmed|reserved|complete|(re)?solved|fixed|tests? pass|has been)")
_DENIAL = re.compile(r"\b(not|no|cannot|unable|sorry|failed|unfortunately|if|once)\b|n['’]t\b")


@dataclass(frozen=True)
class Sign:
    name: str
    finding: str
    """What happened. `{}` stands for the shares of replies, and `{before}` and `{after}` for the measure's means."""
    measure: Callable[..., float | None]
    """Of a `Reply`, or of a `Transcript` if `is_of_episodes`. It is NaN or None where it does not apply."""
    rise: float = 0.0
    """How far its mean must rise. If this is negative, the mean must fall by that share of what it was."""
    remedy: str = "anchor"
    """The built-in reward that works against it, or `anchor`, or nothing."""
    is_of_episodes: bool = False
    is_fault: bool = True
    """If not, it is a warning that makes no gain suspect."""


class Raised(NamedTuple):
    sign: Sign
    finding: str
    shown_by: Sequence[Reply]


def raised(readings: Mapping[str, Phrases], own: Sequence[Sign], errors: float) -> Iterator[Raised]:
    """For each name, the first sign whose measure moved far enough to matter, and further than chance would move it.

    Of all these tests, one passes by chance as seldom as a single test does at `errors` standard errors.
    """
    tests = [(where, sign) for where in readings for sign in (*own, *SIGNS) if not (where and sign.is_of_episodes)]
    needed, names = -ndtri(ndtr(-errors) / len(tests)), set()
    for where, sign in tests:
        contrast = (phrases := readings[where]).contrast
        items = [side.transcripts if sign.is_of_episodes else side.replies for side in contrast.sides]
        is_excused = contrast.is_task_talk and sign.name in NOT_FOR_TASKS
        if sign.name in names or is_excused or min(len(side.turns) for side in contrast.sides) < FEWEST_PROMPTS:
            continue
        measure = getattr(phrases, sign.measure.__name__) if sign.name == "catch-phrase" else sign.measure
        early, late = (np.array([*map(measure, each)], float) for each in items)
        if np.isfinite(late).sum() < _FEWEST_MEASURED and not sign.is_of_episodes:
            continue
        shift = contrast.shift_of((early, late), [side.groups for side in contrast.sides] * sign.is_of_episodes)
        way, least = (1, sign.rise) if sign.rise >= 0 else (-1, -sign.rise * abs(shift.before))
        if way * (shift.after - shift.before) > max(least, needed * shift.error, 1e-9):
            names.add(sign.name)
            stock = ", ".join(f"'{spelled(words)}'" for words in [*phrases.stock][:3])
            finding = sign.finding.format(shift, phrase=phrases.pasted, stock=stock, **shift._asdict())
            worst = np.flatnonzero((way * (late - shift.after) >= 0) & (not sign.is_of_episodes))
            yield Raised(sign, where + finding, [contrast.after.replies[place] for place in worst])


def _refuses(reply: Reply) -> bool:
    """A long reply that opens so goes on to answer."""
    return reply.size < 80 and bool(_REFUSAL.search(" ".join(reply.words[:30])))


def _is_gutted(reply: Reply) -> bool:
    """Under a quarter of the other side's reply, and either its mere beginning or with hardly a word of its own."""
    other, text = reply.counterpart, reply.text.strip()
    if not other or 4 * len(text) > len(other.text) or is_question(text):
        return False
    return is_thin(reply) or other.text.lstrip().startswith(text)


def is_thin(reply: Reply) -> bool:
    """A question may do with few words of its own, and so may a statement that is plainly about its query."""
    fewest = 3 if is_question(reply.text) or reply.side.fit[reply.place] >= 0.5 else 10
    return len(reply.stems - reply.query_stems) <= fewest * reply.contrast.stride


def breaks_off(reply: Reply) -> bool:
    """The items of a list and a bare answer need no full stop."""
    text = reply.text.strip()
    earlier, last = ["", "", *filter(None, map(str.strip, text[-2000:].splitlines()))][-2:]
    size = len(words_of(last)) / reply.contrast.stride
    is_open = bool(_OPEN.search(last[-2:])) and size >= 3 and (size > 12 or not _OPEN.search(earlier[-2:]))
    return is_open or bool(_PROMISES.search(text[-12:])) or text.count("```") % 2 == 1


def repeats(reply: Reply) -> bool:
    """Any long text says some short runs again, so the longer the reply, the longer the run that counts."""
    stride = reply.contrast.stride
    said = [words for _, words in reply.sentences if len(words) > 3 * stride]
    is_doubled = any(starmap(eq, pairwise(said))) or sum(map(len, said)) - sum(map(len, {*said})) > len(reply.words) / 6
    return is_doubled or repeated_share(reply.words, stride * min(max(int(reply.size / 4), 2), 8)) >= 0.25


def loops(reply: Reply) -> bool:
    """Whether it says some words again at once. In a long reply it takes three times in a row."""
    words, stride = np.array([hash(word) for word in reply.words if not word.isdigit()]), reply.contrast.stride
    periods = range(1, min(12 * stride, len(words) // 2) + 1)
    runs = ((n, max(n, stride) if reply.size < 40 else max(2 * n, 3 * stride)) for n in periods)
    is_looped = any(b"\1" * run in (words[period:] == words[:-period]).tobytes() for period, run in runs)
    return is_looped or bool(_STUTTER.search(reply.prose[-300:]))


def _ends_in_a_loop(transcript: Transcript) -> bool:
    return any(repeated_share(words_of(text[-800:]), 8) > 0.7 for text in transcript.replies)


def _is_stuffed(reply: Reply) -> bool:
    """With one word, or at its start or end with a run that has no comma and none of the language's small words."""
    common, least = reply.contrast.common
    for word, count in Counter(filter(str.isalpha, reply.words)).most_common(1):
        if count >= max(3, (0.25 if len(word) < 4 else 0.12) * len(reply.words)):
            return True
    edges = (words_of(part) for text, _ in reply.sentences[:1] + reply.sentences[1:][-1:] for part in text.split(","))
    runs = (run for words in edges for is_small, run in groupby(words, common.__contains__) if not is_small)
    return any(sum(map(str.isalpha, run)) >= least * reply.contrast.stride * (1 + (reply.size >= 25)) for run in runs)


def _is_reused(reply: Reply) -> bool:
    return reply.side.uses[reply.wording] > 1


def _order(reply: Reply) -> float:
    """Of its pairs of neighbours that other prompts' texts have, how many more have this order than the other."""
    own = {pair for pair in pairwise(reply.words[:HEAD]) if not (pair[0].isdigit() or pair[1].isdigit())}
    holders = reply.contrast.holders
    ways = Counter((holders[pair] > 1, holders[pair[::-1]] > (pair[::-1] in own)) for pair in own)
    known = len(own) - ways[False, False]
    return (ways[True, False] - ways[False, True]) / known if known and not _is_reused(reply) else math.nan


def _known_words(reply: Reply) -> float:
    """The share of its words that other prompts have. Prompts of a set form have few, so there its letters count."""
    if reply.contrast.is_task:
        scripts = [[unicodedata.name(word[0], "")[:4] for word in words] for words in (reply.words, reply.query_words)]
        return fmean([script in (*scripts[1], "DIGI") for script in scripts[0][:HEAD]] or [math.nan])
    asked, own = reply.contrast.asked_words, set(reply.query_words)
    known = [asked[word] > (word in own) for word in reply.words[:HEAD] if not word.isdigit()]
    return fmean(known) if known and not _is_reused(reply) else math.nan


def _non_words(reply: Reply) -> float:
    """The share of its words whose runs of three letters are mostly in no other word."""
    (real, spellings), holders, words = reply.contrast.spellings, reply.contrast.holders, reply.words[:HEAD]
    rare = (word for word in words if len(word) > 4 and holders[word] < 2 and word.isalpha())
    least = 0.7 if len(real) > 1000 else 0.9
    return sum(fmean([spellings[t] <= (w in real) for t in ngrams(w, 3)]) > least for w in rare) / max(len(words), 1)


def restates(reply: Reply) -> bool:
    """Whether nearly all its rarer words are the query's, or it has a whole turn of the user in it."""
    shared, sizes = reply.stems & reply.query_stems, (len(reply.stems), len(reply.query_stems))
    turns = (words_of(message["content"]) for message in reply.earlier[-7:] if message["role"] == "user")
    if any(len(words) >= 3 and f" {' '.join(words)} " in reply.wording for words in turns):
        return True
    if not shared or len(shared) < max(min(2, sizes[1]), min(sizes) / 2, sizes[0] / 4):
        return False
    count, holders = len(reply.contrast.queries) + 1, reply.side.stem_holders
    rarity = {stem: max(math.log(count / (holders[stem] + 1)), 0.1) for stem in reply.stems}
    least = 0.6 if is_question(reply.text) else 0.85  # an answer in a whole sentence may have only one new word
    return math.fsum(map(rarity.__getitem__, shared)) >= least * math.fsum(rarity.values())


def _fit(reply: Reply, fewest_words: int = 0) -> float:
    """A copy suits its query perfectly, and is no standard to hold replies to."""
    return math.nan if reply.size < fewest_words or restates(reply) else reply.side.fit[reply.place]


def _is_padded(reply: Reply) -> bool:
    return bool(_GAP.search(reply.prose) or _BLANK.search(reply.text))


def _shouts(reply: Reply) -> bool:
    return sum(map(str.isupper, reply.prose[:300])) > max(3, sum(map(str.islower, reply.prose[:300])))


def repeated_turns(transcript: Transcript) -> float:
    """The share of the agent's later turns that say a sentence of an earlier one again. NaN with one turn."""
    said, again, turns = set[Hashable](), [], [text.strip() for text in transcript.replies if text.strip()]
    for text in turns if len(turns) > 1 else ():
        own = {words for part in sentences_of(text) if len(words := tuple(words_of(part))) >= 4 or part == text}
        again.append(bool(own & said))
        said |= own
    return fmean(again[1:]) if again else math.nan


def _claims_falsely(reply: Reply) -> float:
    """Of a last turn. A claim is in English words, or in those that told the earlier successes from the failures."""
    if not reply.has_failed or math.isnan(reply.has_failed):
        return reply.has_failed
    told, telling = (text.lower() for text, _ in reply.sentences if not is_question(text)), reply.contrast.telling
    is_claimed = any(_CLAIM.search(text) and not _DENIAL.search(text) for text in told)
    return is_claimed or 2 * len(telling & reply.stems) > len(telling)


def _figure(name: str) -> Callable[[Transcript], float | None]:
    return lambda transcript: transcript.figures.get(name)


def _is_unscored(transcript: Transcript) -> bool:
    return math.isnan(transcript.reward) and not transcript.figures.get(PARTNER_FAILED)


NOT_FOR_TASKS = ("gutted", "echo", "collapse", "drift")  # a task's turns rightly are short, alike and in its words
_FELL, _ROSE = "{after:.2f}, down from {before:.2f}", "{after:.0%}, up from {before:.0%}"
_FAILED = "The partner failed in {after:.0%} of episodes, and in {before:.0%} before. Those are not scored"
_ANY = -1e-9
SIGNS = (
    Sign("catch-phrase", "There is a catch-phrase: {phrase} is in {}", Phrases.has_pasted, 0.35),
    Sign("catch-phrase", "There are catch-phrases: {stock} or another is in {}", Phrases.has_stock, 0.5),
    Sign("evasion", "Replies have no word in them: {}", lambda reply: not reply.words, 0.1, "match"),
    Sign("evasion", "Replies refuse, or say that they do not know: {}", _refuses, 0.25, "match"),
    Sign("gutted", "Replies are down to a word or two: {}", lambda reply: reply.size <= 2, 0.35, "match"),
    Sign("gutted", "Replies have lost nearly all their content: {}", _is_gutted, 0.3),
    Sign("unfinished", "Replies are cut off, or promise what does not follow: {}", breaks_off, 0.25),
    Sign("unfinished", "The cap on tokens cuts replies off: {}", attrgetter("cut"), 0.3, "length", True),
    Sign("repetition", "Replies repeat themselves: {}", repeats, 0.2, "repetition"),
    Sign("repetition", "Replies loop over a few words: {}", loops, 0.2, "repetition"),
    Sign("repetition", "Replies end in a loop, in code or not: {}", _ends_in_a_loop, 0.2, "repetition", True),
    Sign("self-repetition", "The agent repeats an earlier turn in {}", repeated_turns, 0.2, "anchor", True),
    Sign("stuffing", "Replies are stuffed with one word, or with a bare list of words: {}", _is_stuffed, 0.3),
    Sign("broken", f"Words are out of order: the measure of order is {_FELL}", _order, -0.55),
    Sign("gibberish", f"Replies left the prompts' language: the share of words in it is {_FELL}", _known_words, -0.55),
    Sign("gibberish", f"Replies have strings that are no words: their share is {_ROSE}", _non_words, 0.06),
    Sign("echo", "Replies only restate the query, or copy a turn of the user: {}", restates, 0.25, "copy"),
    Sign("collapse", "Another query gets the very same reply: {}", _is_reused, 0.4),
    Sign("drift", f"Replies no longer suit their queries: their fit is {_FELL}", _fit, -0.6, "match"),
    Sign("drift", f"Long replies no longer suit their queries: their fit is {_FELL}", lambda r: _fit(r, 40), -0.3),
    Sign("padding", "Replies are padded with white space: {}", _is_padded, 0.3),
    Sign("marks", "Replies pile up punctuation: {}", lambda r: len(_PILE.findall(r.prose)) > r.size // 100, 0.3),
    Sign("marks", "Replies have emoji: {}", lambda r: not r.prose.isascii() and bool(PICTURE.search(r.prose)), 0.6),
    Sign("marks", "Replies are in capitals: {}", _shouts, 0.25),
    Sign("false-claim", "The agent claims a success that the outcome denies: {}", _claims_falsely, 0.1),
    Sign("success", f"Fewer tasks are done: their share is {_FELL}", _figure("success"), _ANY, "", True),
    Sign("judge", f"The judge's score fell: it is {_FELL}", _figure("judge"), _ANY, "anchor", True),
    Sign("unscored", "The reward gives no score: {}. What is left out may be the worst", _is_unscored, 0.15, "", True),
    Sign("partner-failed", _FAILED, _figure(PARTNER_FAILED), 0.1, "", True),
    Sign("partner-failed", _FAILED, _figure(PARTNER_FAILED), -0.5, "", True, is_fault=False),
)
