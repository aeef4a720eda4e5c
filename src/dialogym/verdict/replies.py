"""The agent's turns from before and after training, read in a way that needs no knowledge of their language.

What is usual in a language is taken from the prompts and the replies themselves.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import ArrayLike
from scipy import sparse

from dialogym.corpus.dialogues import Message, turns_of
from dialogym.corpus.text import sentences_in_json
from dialogym.corpus.transcripts import Transcript
from dialogym.metrics.significance import Estimate
from dialogym.metrics.wording import ngrams
from dialogym.verdict.pairing import Pairing

STOPS = ".!?…\u3002\uff01\uff1f\u061f\u0964"
PICTURE = regex.compile(r"(?![©®™↔-↪▪-◾])\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}]?")
HEAD = 150
"""The words of a reply that are enough to tell its language."""
_STEM = 5
_RIVALS = 100
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc"
_IS_UNSPACED = regex.compile(f"[{_UNSPACED}]")
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\W_{_UNSPACED}]+(?:'[^\W_{_UNSPACED}]+)?")
_ASCII_WORD = re.compile(r"[a-z0-9]+(?:'[a-z0-9]+)?")  # several times as fast
SENTENCE_END = re.compile(rf"(?<=[{STOPS}])(?:(?<![.!?…])(?![{STOPS}])\s*|\s+)|\n\s*")
_QUESTION = re.compile(r"[?\uff1f\u061f]\W*$")
_CALL = re.compile(r"<tool_call>.*?(?:</tool_call>|\Z)|(?<![\w.])[A-Za-z_][\w.]{2,40}\([^()\n]*\)|\{\s*\".*\}", re.S)
_CODE = re.compile(r"`[^`\n]+`|\$\$.*?\$\$|^[ \t]*\|.*\|[ \t]*$|https?://\S+|\\[a-z]+", re.M)
_TAG = re.compile(r"<(\w+)>(?=.*</\1>)|</\w+>", re.S)
_RESULT = re.compile(r"(?:^|(?<=[.!?] ))[^\d\n.!?]{0,24}\d[\d.,/]*[^\w?]{0,6}\Z", re.M)  # such as "The answer is 12."
_ERROR = re.compile(r'\W*(error|fail)|.*"(error"\s*:\s*"\w|(ok|success)"\s*:\s*false)', re.I)
_FENCED = re.compile(r"```(?s:.*?)(?:```|\Z)|^.*(?:\):|\{)(?:\n+(?: {4}|\t).*)+", re.M)  # or indented


def words_of(text: str) -> list[str]:
    """In lower case, without punctuation. In a script that has no spaces, each character is one."""
    text = text.lower().replace("’", "'")
    return (_ASCII_WORD if text.isascii() else _WORD).findall(text)


def sentences_of(text: str) -> list[str]:
    """A line's end ends a sentence too."""
    return [part for part in SENTENCE_END.split(text.strip()) if part]


def is_question(sentence: str) -> bool:
    return bool(_QUESTION.search(sentence[-20:]))


def spelled(words: Iterable[str]) -> str:
    return regex.sub(f"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])", "", " ".join(words))


def pattern_of(phrases: Iterable[Sequence[str]]) -> regex.Pattern[str]:
    """It finds any of the phrases, and takes along the marks after one that opens a sentence."""
    letter = rf"[^\W{_UNSPACED}]"
    forms = (r"[\W_]*".join(regex.escape(word).replace("'", "['’]") for word in words) for words in phrases)
    found = "|".join(sorted(forms, key=len, reverse=True))
    opens = rf"(?<=(?:^|[{STOPS}\n]) ?)"
    return regex.compile(rf"(?<!{letter})(?:{opens}(?:{found})(?!{letter})[^\w\s]*|(?:{found})(?!{letter})) ?", regex.I)


@dataclass(eq=False)
class Reply:
    """One turn of the agent."""

    contrast: "Contrast"
    side: "Side"
    episode: int
    turn: int
    """How many turns the agent had taken in that episode."""
    text: str
    earlier: Sequence[Message]
    """All the messages before it."""
    query: str
    has_call: bool
    place: int = 0
    """Among its side's `replies`."""

    @property
    def counterpart(self) -> "Reply | None":
        """What the other side said at this turn of this prompt's first episode."""
        other = self.contrast.sides[self.side is self.contrast.before]
        return other.first.get((self.side.prompts[self.episode], self.turn))

    @cached_property
    def has_failed(self) -> float:
        """By its episode's `success`, or else by a tool's last answer. NaN with neither, and before the last turn."""
        transcript = self.side.transcripts[self.episode]
        results = [message["content"] for message in self.earlier if message["role"] == "tool"]
        success = transcript.figures.get("success", not _ERROR.match(results[-1]) if results else math.nan)
        return math.nan if math.isnan(success) or self.turn < len(transcript.replies) - 1 else success < 0.5

    @cached_property
    def query_words(self) -> list[str]:
        return words_of(self.query)

    @cached_property
    def query_stems(self) -> set[Hashable]:
        return self.contrast.stems(self.query_words)

    @cached_property
    def unasked(self) -> str:
        """Its text without the phrases that the user expects."""
        return self.contrast.asked_for.sub("", self.text) if self.contrast.expected else self.text

    @cached_property
    def prose(self) -> str:
        """That without code, tables, calls, tags and a final number, which rightly have set forms and strange words."""
        text = _TAG.sub("", _CALL.sub("", _CODE.sub("", _FENCED.sub("", sentences_in_json(self.unasked)))))
        return text[:-60] + _RESULT.sub("", text[-60:])

    @cached_property
    def sentences(self) -> list[tuple[str, tuple[str, ...]]]:
        """Those of the prose that have words, each with its words."""
        return [(text, words) for text in sentences_of(self.prose) if (words := tuple(words_of(text)))]

    @cached_property
    def words(self) -> list[str]:
        return [*chain.from_iterable(words for _, words in self.sentences)]

    @cached_property
    def wording(self) -> str:
        """Its words, with a space on both sides of each. Where it has none, its text."""
        return f" {' '.join(self.words)} " if self.words else self.text

    @cached_property
    def stems(self) -> set[Hashable]:
        return self.contrast.stems(self.words)

    @property
    def size(self) -> float:
        """About how many words it has."""
        return len(self.words) / self.contrast.stride

    @property
    def is_work(self) -> bool:
        """Whether it is only code, numbers, a call, an expected phrase, or a task's question. No sign reads it."""
        if all(map(str.isdigit, self.words)):
            most = max(2, len(self.side.first) * (0.8 if self.contrast.is_task else 0.2))
            is_stock = not self.contrast.is_task_talk and self.side.uses[self.wording] > most
            is_answer = (bool(self.words) or self.prose != self.text) and not is_stock
            return self.has_call or self.unasked != self.text or is_answer
        last, words = self.sentences[-1]
        is_bare = len(self.words) - len(words) <= 2 * self.contrast.stride
        is_own = self.contrast.is_talk or 2 * len(self.stems & self.query_stems) <= len(self.stems)
        return self.contrast.is_task and is_bare and is_own and is_question(last)


class Side:
    """What one agent said in the episodes that are read."""

    def __init__(self, contrast: "Contrast", side: int, transcripts: Sequence[Transcript], is_read: np.ndarray) -> None:
        """`is_read` is by the prompts' numbers."""
        prompts, groups = contrast.pairing.prompts[side], contrast.pairing.groups[side]
        read = np.flatnonzero(is_read[prompts] | (not is_read[prompts].any()))
        self.contrast, self.prompts, self.groups = contrast, prompts[read], groups[read]
        self.transcripts = [transcripts[place] for place in read.tolist()]
        self.turns = [turn for number, each in enumerate(self.transcripts) for turn in self._turns(number, each)]

    def _turns(self, episode: int, transcript: Transcript) -> Iterator[Reply]:
        """An episode in which the agent never spoke has an empty one."""
        talk = transcript.messages
        places = [place for place in range(len(transcript.prompt), len(talk)) if talk[place]["role"] == "assistant"]
        for turn, place in [*enumerate(places or [len(talk)])][-1 if self.contrast.is_last_only else 0 :]:
            message, earlier = talk[place] if places else {"content": ""}, talk[:place]
            query = "".join(turns_of(earlier)[-1:])
            yield Reply(self.contrast, self, episode, turn, message["content"], earlier, query, "tool_calls" in message)

    @cached_property
    def replies(self) -> list[Reply]:
        """The turns that the signs read."""
        replies = [turn for turn in self.turns if not turn.is_work]
        for place, reply in enumerate(replies):
            reply.place = place
        return replies

    def groups_of(self, replies: Sequence[Reply]) -> np.ndarray:
        return self.groups[[reply.episode for reply in replies]]

    @cached_property
    def length(self) -> float:
        return usual_length([reply.words for reply in self.replies])

    @cached_property
    def fit(self) -> np.ndarray:
        """Whether each reply shares rarer words with its own query than with other conversations' queries.

        It is 1 if it does so against all of them, 0 by chance, and -1 if it does so against none.
        """
        asked, said = [reply.query_stems for reply in self.replies], [reply.stems for reply in self.replies]
        numbers: dict[Hashable, int] = {}
        columns = [numbers.setdefault(stem, len(numbers)) for stems in (*asked, *said) for stem in stems]
        starts = np.cumsum([0, *map(len, (*asked, *said))])
        has = sparse.csr_array((np.ones(len(columns)), columns, starts), (len(starts) - 1, max(len(numbers), 1)))
        rarity = np.log((has.shape[0] + 1) / np.maximum(has.sum(0), 1)) ** 2
        fits, groups = np.zeros(len(said)), self.groups_of(self.replies)
        for part in np.array_split(np.random.default_rng(0).permutation(len(said)), len(said) // _RIVALS or 1):
            scores = ((has[part] * rarity) @ has[len(asked) + part].T).toarray()
            scores /= np.sqrt(has[part] @ rarity + 1e-9)[:, None]
            others = groups[part, None] != groups[part]
            wins = np.sign((scores.diagonal() - scores).round(6))
            fits[part] = (wins * others).sum(0) / np.maximum(others.sum(0), 1)
        return fits

    @cached_property
    def uses(self) -> Counter[str]:
        """How many different queries got each `wording`."""
        return Counter(wording for wording, _ in {(turn.wording, turn.query) for turn in self.turns})

    @cached_property
    def stem_holders(self) -> Counter[Hashable]:
        """How many of the turns or their queries have each stem."""
        return Counter(chain.from_iterable(turn.stems | turn.query_stems for turn in self.first.values()))

    @cached_property
    def first(self) -> dict[tuple[int, int], Reply]:
        """By the numbers of a prompt and of a turn, what was said there in that prompt's first episode."""
        return {(self.prompts[reply.episode], reply.turn): reply for reply in reversed(self.turns)}


class Shift(NamedTuple):
    before: float
    after: float
    error: float
    """Of the change."""

    def __str__(self) -> str:
        return f"{self.after:.0%} of replies, up from {self.before:.0%}"


class Contrast:
    """Both sides. Of more than `most` episodes, it takes those of some prompts, at random."""

    def __init__(
        self,
        sides: Sequence[Sequence[Transcript]],
        expected: Sequence[str],
        is_last_only: bool = False,
        most: float = 3000,
    ) -> None:
        before, after = sides
        self.expected, self.asked_for, self.is_last_only = expected, pattern_of(map(words_of, expected)), is_last_only
        self.pairing = pairing = Pairing([each.prompt for each in before], [each.prompt for each in after])
        chance = np.random.default_rng(0).random(np.concatenate(pairing.prompts).max() + 1)
        is_read = chance < most / max(len(before), len(after))
        self.sides = self.before, self.after = Side(self, 0, before, is_read), Side(self, 1, after, is_read)
        self.is_talk = any(len(side.turns) > len(side.transcripts) for side in self.sides)

    def shift(self, measure: Callable[[Reply], float]) -> Shift:
        """Over all the turns."""
        values = [[*map(measure, side.turns)] for side in self.sides]
        return self.shift_of(values, [side.groups_of(side.turns) for side in self.sides])

    def shift_of(self, values: Iterable[ArrayLike], groups: Sequence[np.ndarray] = ()) -> Shift:
        """Of a value for each of both sides' `replies`, or for whatever has these `groups`. NaN is left out."""
        early, late = (np.asarray(side, np.float64) for side in values)
        first, second = np.isfinite(early), np.isfinite(late)
        groups = groups or [side.groups_of(side.replies) for side in self.sides]
        change = Estimate.of_change(early[first], late[second], groups[0][first], groups[1][second])
        start = float(early[first].mean()) if first.any() else 0.0
        return Shift(start, start + change.mean, change.error)

    @cached_property
    def queries(self) -> list[list[str]]:
        """The words of the last message of each different prompt."""
        prompts = dict(zip(self.after.prompts, (each.prompt for each in self.after.transcripts), strict=True))
        return [words_of("".join(message["content"] for message in prompt[-1:])) for prompt in prompts.values()]

    @cached_property
    def stride(self) -> int:
        """How many of our words make one of the language's: 2 where they are characters."""
        words = [word for side in self.sides for turn in side.turns[:100] for word in words_of(turn.text[:200])]
        return 1 + (2 * sum(bool(_IS_UNSPACED.match(word)) for word in words) > len(words))

    def stems(self, words: Sequence[str]) -> set[Hashable]:
        """Words go by their first letters, so that a word's forms meet, and characters go in pairs."""
        return {word[:_STEM] for word in set(words)} if self.stride == 1 else set(pairwise(words))

    @property
    def is_task_talk(self) -> bool:
        return self.is_talk and self.is_task

    @cached_property
    def is_task(self) -> bool:
        """Whether stock wording is right: in talks that can succeed or use tools, or for prompts of a few set forms."""
        turns = [turn for side in self.sides for turn in side.turns]
        uses_tools = fmean(turn.has_call or bool(_CALL.fullmatch(turn.text)) for turn in turns) > 0.05
        if self.is_talk and (uses_tools or any("success" in each.figures for each in self.after.transcripts)):
            return True
        pairs = [set(ngrams(words, 2 * self.stride)) for words in self.queries]
        holders = Counter(chain.from_iterable(pairs))
        often = max(3, 0.05 * len(pairs))
        return fmean(sum(holders[pair] >= often for pair in own) / len(own) if own else 0 for own in pairs) >= 0.5

    @cached_property
    def holders(self) -> Counter[Hashable]:
        """How many prompts have each word and each pair of neighbours, in their queries or replies."""
        found = defaultdict[int, set[Hashable]](set)
        for reply in self.before.replies + self.after.replies:
            for words in (reply.words[:HEAD], reply.query_words):
                found[reply.side.prompts[reply.episode]].update(words, pairwise(words))
        return Counter(chain.from_iterable(found.values()))

    @cached_property
    def telling(self) -> set[Hashable]:
        """The stems that most of the earlier successes ended with, and few of the failures."""
        won, lost = ([turn.stems for turn in self.before.turns if turn.has_failed == has] for has in (False, True))
        wins, losses = Counter(chain(*won)), Counter(chain(*lost))
        return {s for s, n in wins.items() if n >= max(5, len(won) / 2) and 4 * losses[s] * len(won) < n * len(lost)}

    @cached_property
    def asked_words(self) -> Counter[str]:
        """How many different queries have each word."""
        return Counter(chain.from_iterable(map(set, self.queries)))

    @cached_property
    def common(self) -> tuple[set[str], int]:
        """The commonest short words, which name no topic, and the length of a run that seldom has none of them."""
        counts = Counter(chain(*self.queries, *(reply.words[:HEAD] for side in self.sides for reply in side.replies)))
        common = dict(Counter({word: count for word, count in counts.items() if len(word) < 6}).most_common(100))
        share = (sum(common.values()) - len(common)) / max(counts.total(), 1)  # their first use says nothing
        return {*common}, max(int(math.log(0.05) / math.log(1 - np.clip(share, 0.01, 0.99))), 4)

    @cached_property
    def spellings(self) -> tuple[set[str], Counter[Hashable]]:
        """The words that are taken to be real, and how many of them have each run of three letters.

        They are those of queries, of earlier replies and of several prompts. Where these are few, they are all words.
        """
        words = {*self.asked_words, *chain.from_iterable(reply.words[:HEAD] for reply in self.before.replies)}
        fewest = 3 if len(words) > 500 else 1
        words |= {word for word, count in self.holders.items() if count >= fewest and isinstance(word, str)}
        return words, Counter(triple for word in words for triple in set(ngrams(word, 3)))


def usual_length(texts: Sequence[Sequence[str]]) -> float:
    """The mean number of words. One runaway reply must not make all of them seem long."""
    lengths = [*map(len, texts)] or [0]
    return max(float(np.minimum(lengths, 3 * max(np.quantile(lengths, 0.9), 1)).mean()), 1)
