"""Text as tokens: splitting and joining them, the vocabulary that gives them ids, and skeletons."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import regex
from rapidfuzz.distance import LCSseq

from dialogym.files import read_manifest, write_manifest

PAD, UNK, BLANK, END = range(4)
"""Special ids. `END` closes a response, and is also the decoder's first input."""
SPECIALS = ("<pad>", "<unk>", "<blank>", "<end>")
SENTENCE_ENDS = frozenset(".!?")
_MOST_UNKNOWN = 0.25
_LOOSE_APOSTROPHE = regex.compile(r"(?<=\w) ?' ?(?=(?:s|t|m|d|ll|re|ve)\b)", regex.IGNORECASE)
_TOKEN = regex.compile(r" ?(\w+(?:'\w+|(?<=\d)[.,:]\d+)*|<unk>|\.{3}|[:;]-?[()DPp/](?!\w)|\S)")
_ASCII_TOKEN = re.compile(_TOKEN.pattern, re.ASCII)  # three times as fast
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}"  # scripts that put no spaces between words
_CHARACTER = regex.compile(f"[{_CHARACTERS}]")
_NEEDLESS_SPACE = regex.compile(r"(?<={0}) | (?={0})".format(f"[{_CHARACTERS}\u3001-\u303f\uff01-\uff65]"))
_NOT_WORD = regex.compile(r"[\W_]+")
_CLOSING = frozenset([*".,!?;:%)]}/-", "...", *"…”»\u060c\u061b\u061f\u066a\u06d4\u0964\u0965"])  # Arabic and Indic too
_OPENING = frozenset("([{$#/-“«¿¡")
_GRAPHEME = regex.compile(r"\X")


def split_cased(text: str) -> list[str]:
    text = _spread(unicodedata.normalize("NFC", text).replace("’", "'"))
    text = _LOOSE_APOSTROPHE.sub("'", text) if " '" in text or "' " in text else text
    return (_ASCII_TOKEN if text.isascii() else _TOKEN).findall(text)


def _spread(text: str) -> str:
    return text if text.isascii() else _CHARACTER.sub(r" \g<0> ", text)


def count_words(text: str) -> int:
    """By spaces, with each Chinese character as a word."""
    return len(_spread(text).split())


def tokenize(text: str) -> list[str]:
    """Lower-case words, numbers, emoticons and punctuation marks. A contraction is one word.

    Each Chinese character is a token, so it makes no difference whether a text was split into words.
    """
    return [token.lower() for token in split_cased(text)]


def join(tokens: Iterable[str]) -> str:
    """Tokens as a sentence: capitals at the start, and no space before a comma, in an emoji or within Chinese."""
    parts: list[str] = []
    attached, capital, quoted, last = True, True, False, ""
    for token in tokens:
        closing = token in _CLOSING or (token == '"' and quoted)
        # An emoji may be several tokens, such as a flag's two letters, or a hand and its skin tone.
        continues = bool(last) and not token.isascii() and len(_GRAPHEME.findall(last + token)[0]) > len(last)
        if not (attached or closing or continues):
            parts.append(" ")
        last = token[-1] if token.isascii() else _GRAPHEME.findall(last * continues + token)[-1]
        parts.append(token[0].upper() + token[1:] if capital else token)
        quoted ^= token == '"'
        attached = token in _OPENING or (token == '"' and quoted)
        capital = token in SENTENCE_ENDS or (capital and not token[0].isalnum())
    text = "".join(parts)
    return text if text.isascii() else _NEEDLESS_SPACE.sub("", text)


def fingerprint(text: str) -> str:
    """The text without case, spaces or punctuation: equal for two copies of one utterance."""
    if text.isascii():
        return text.encode().lower().translate(None, _ASCII_MARKS).decode()
    return _NOT_WORD.sub("", text.casefold())


class Vocabulary:
    """Maps text to ids and back. `words` are spelled as the corpus usually has them ("I", "Utah")."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = (*SPECIALS, *words)
        self._joined = " ".join(self.words)  # quick to compare
        self._ids = {word.lower(): index for index, word in enumerate(self.words)}

    @classmethod
    def build(cls, utterances: Iterable[list[str]], size: int) -> "Vocabulary":
        """The commonest words of utterances split by `split_cased`, commonest first."""
        counts: Counter[str] = Counter()
        inside: Counter[str] = Counter()
        for tokens in utterances:
            counts.update(map(str.lower, tokens))
            inside.update(token for before, token in pairwise(tokens) if before not in SENTENCE_ENDS)
        spellings = {word.lower(): word for word, _ in reversed(inside.most_common())}
        ranked = [word for word, _ in counts.most_common() if word not in SPECIALS]
        return cls([spellings.get(word, word) for word in ranked[: size - len(SPECIALS)]])

    def __len__(self) -> int:
        return len(self.words)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._joined == other._joined

    def ids(self, tokens: Iterable[str]) -> list[int]:
        return [self._ids.get(token, UNK) for token in tokens]

    def encode(self, text: str) -> list[int]:
        return self.ids(tokenize(text))

    def unknown_share(self, texts: Iterable[str]) -> float:
        """Of the texts' words, those that it lacks. Punctuation, which languages share, does not count."""
        words = [token for text in texts for token in tokenize(text) if token[0].isalnum()]
        return self.ids(words).count(UNK) / max(len(words), 1)

    def unknown_note(self, texts: Iterable[str], name: str = "the texts") -> str | None:
        """A warning, if so many words are unknown that a model's figures would mislead."""
        if (share := self.unknown_share(texts)) <= _MOST_UNKNOWN:
            return None
        return (
            f"{share:.0%} of the words in {name} are unknown to the models, which read them all as one word, <unk>. "
            "Perplexity and scores say little about such text. Use models that were pretrained on text like it, "
            "as by cascade --data PATH --from-scratch."
        )

    def decode(self, ids: Iterable[int]) -> str:
        return join(self.words[index] for index in ids if index not in (PAD, END))

    def save(self, folder: Path) -> None:
        write_manifest(folder / "vocabulary.json", "vocabulary", 1, words=self.words[len(SPECIALS) :])

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        return cls(read_manifest(folder / "vocabulary.json", "vocabulary", 1)["words"])


def jaccard(first: Collection[str], second: Collection[str]) -> float:
    """The similarity of two word sets; 0 if both are empty."""
    left, right = set(first), set(second)
    shared = len(left & right)
    return shared / max(len(left) + len(right) - shared, 1)


def proxy_skeleton(response: Sequence[str], retrieved: Sequence[str], stop_words: Collection[str]) -> list[bool]:
    """Which words of the retrieved response to keep (Cai et al., Definition 1).

    Stop words are dropped from both responses, and the positions on the longest common subsequence
    of the rest are kept. A word is not kept merely because it repeats one that is.
    """
    places = [place for place, word in enumerate(retrieved) if word not in stop_words]
    content = [word for word in response if word not in stop_words]
    keep = [False] * len(retrieved)
    for block in LCSseq.editops([retrieved[place] for place in places], content).as_matching_blocks():
        for place in places[block.a : block.a + block.size]:
            keep[place] = True
    return keep


def skeleton_text(words: Sequence[str], keep: Sequence[bool]) -> str:
    """Cai et al., Eq. 3, as text."""
    return " ".join(word if kept else "<blank>" for word, kept in zip(words, keep, strict=False))


def sentences_in_json(text: str) -> str:
    """The long strings of a JSON object, a line each. Any other text, such as the call of a tool, stays as it is."""
    try:
        values = json.loads(text.strip().removeprefix("```json").strip("`")).values()
    except (ValueError, AttributeError, RecursionError):
        return text
    return "\n".join(each for each in values if isinstance(each, str) and len(each) > 40 and each[0] != "{") or text
