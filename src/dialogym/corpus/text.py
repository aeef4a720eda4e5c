"""Splitting text into tokens, and joining tokens as people write them."""

import re
import unicodedata
from collections.abc import Iterable

import regex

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
SENTENCE_ENDS = frozenset(".!?")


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
