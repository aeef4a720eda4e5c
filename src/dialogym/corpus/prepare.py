"""From a stream of conversations to a `Corpus`, and an account of what was read and what was left out."""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from dialogym.corpus.conversation import Conversation
from dialogym.corpus.corpus import NOTHING, SPLITS, Corpus, RaggedWriter
from dialogym.corpus.readers import BUILT_IN, built_in_conversations, conversations_in, find_inputs, notes_of
from dialogym.corpus.sources import name_of
from dialogym.corpus.splits import UNSPLIT, are_near_copies, assign_splits, split_key, text_key
from dialogym.corpus.text import Vocabulary, count_words, split_cased, tokenize
from dialogym.errors import DialogymError
from dialogym.files import read_text
from dialogym.progress import SILENT, Progress
from dialogym.settings import CorpusSettings

_STOP_WORDS = 30
_FEWEST_PAIRS = {"train": 50, "validation": 2, "test": 2}
_BLOCK = 2**20
_MOST_UNFIT = {"given": 0.1, "built-in": 0.6}  # the shares of pairs that are left out with no note
_LONGEST = 512  # the limit of --max-length
_SAMPLED_TURNS = 3000
_MOST_NEAR_COPIES = 0.9  # of a split


class SplitCorpus:
    """The conversations, read once and split. Texts and tokens lie on disk; a few numbers a turn stay in memory."""

    def __init__(
        self,
        conversations: Iterable[Conversation],
        settings: CorpusSettings,
        progress: Progress,
        scratch: Path | None,
        kept: np.ndarray | None = None,
    ) -> None:
        """`kept` has the pairs that an earlier reading kept, and saves the search for near copies."""
        self._settings = settings
        self._conversations = 0
        self._read(progress.track("Read the corpus", conversations, 0), scratch)
        fits = self._fits[self._starts] & self._fits[self._starts + 1]
        sizes = np.bincount(self._owners[fits], minlength=len(self._given))
        splits = assign_splits(self._given, self._split_keys, sizes, settings.held_out_share)[self._owners]
        self.pairs = {name: self._starts[fits & (splits == place)] for place, name in enumerate(SPLITS)}
        self.pairs["filtered"] = self._starts[~fits & (splits == 0)]
        self.counts = {
            "conversations": self._conversations,
            "pairs": len(fits),
            "too_long_or_short": int((~fits).sum()),
        }
        self.trained = self._starts[splits == 0]
        for split in SPLITS[1:]:
            seen = self._are_among(self.pairs[split], self.trained)
            self.counts[f"{split}_seen_in_training"], self.pairs[split] = int(seen.sum()), self.pairs[split][~seen]
        self._leave_out_near_copies(progress, kept)
        self.counts |= {split: len(self.pairs[split]) for split in SPLITS}
        if len(self.quadruples):
            self._sift_quadruples()

    def _read(self, conversations: Iterable[Conversation], scratch: Path | None) -> None:
        settings, numbers = self._settings, defaultdict[str, int](count().__next__)
        texts, tokens = RaggedWriter("B", scratch), RaggedWriter("i", scratch)
        first_turn, starts, owners, quadruples = (array("q") for _ in range(4))
        fits, given, keys, split_keys = array("b"), array("b"), array("Q"), array("Q")
        for number, conversation in enumerate(self._stretches(conversations)):
            first, own = len(texts), conversation.pair_starts(settings.pairing)
            starts.extend(first + start for start in own)
            owners.extend([number] * len(own))
            given.append(SPLITS.index(conversation.split) if conversation.split else UNSPLIT)
            split_keys.append(split_key(conversation))
            for turns in (conversation.turns, *conversation.retrieved):  # retrieved pairs belong to no split
                if len(texts) > first and own:
                    quadruples.extend((first, len(texts)))
                first_turn.extend([len(texts)] * len(turns))
                words, encoded = [*map(split_cased, turns)], [*map(str.encode, turns)]
                texts.add(b"".join(encoded), map(len, encoded))
                tokens.add([*map(numbers.__getitem__, chain.from_iterable(words))], map(len, words))
                keys.extend(map(text_key, turns))
                fits.extend(map(self._is_fit, turns, words))
        self.texts, self.tokens, self.spellings = texts.finish(), tokens.finish(), list(numbers)
        self.first_turn, self.quadruples = np.asarray(first_turn), np.asarray(quadruples).reshape(-1, 2)
        self._starts, self._owners, self._fits = np.asarray(starts), np.asarray(owners), np.asarray(fits, bool)
        self._given, self._keys, self._split_keys = np.asarray(given), np.asarray(keys), np.asarray(split_keys)

    def _stretches(self, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        for conversation in conversations:
            self._conversations += 1
            yield from conversation.stretches()

    def _is_fit(self, text: str, words: list[str]) -> bool:
        settings = self._settings
        return settings.min_length <= len(words) <= settings.max_length and (
            not (settings.min_words or settings.max_words)
            or settings.min_words <= count_words(text) <= (settings.max_words or len(text))
        )

    def _leave_out_near_copies(self, progress: Progress, kept: np.ndarray | None) -> None:
        """Where nearly all of a split are such, as in a corpus made from templates, they stay, or none would."""
        settings, held_out = self._settings, [self.pairs[split] for split in SPLITS[1:]]
        if settings.near_copy == 1:
            return
        pairs, width = np.concatenate(held_out), 2 * settings.max_length
        if kept is None:
            with progress.single("Find near copies"):
                found = are_near_copies(self.tokens, self.spellings, pairs, self.trained, settings.near_copy, width)
        else:
            found = ~np.isin(pairs, kept)
        for split, near in zip(SPLITS[1:], np.split(found, [len(held_out[0])]), strict=True):
            copies = int(near.sum())
            if copies and copies > min(_MOST_NEAR_COPIES * len(near), len(near) - _FEWEST_PAIRS[split]):
                self.counts |= {f"{split}_near_copies": 0, f"{split}_near_copies_kept": copies}
            else:
                self.counts[f"{split}_near_copies"], self.pairs[split] = copies, self.pairs[split][~near]

    def kept_copies(self) -> str | None:
        """A warning, if near copies had to stay."""
        if not (kept := sum(self.counts.get(f"{split}_near_copies_kept", 0) for split in SPLITS[1:])):
            return None
        return (
            f"{kept:,} held-out pairs are near copies of training pairs. They stay, since too few others would be "
            "left, so held-out figures will flatter the models."
        )

    def commonest_tokens(self, turns: np.ndarray, most: int) -> frozenset[str]:
        """In lower case. Of two that are as common, the one that comes first is taken."""
        chosen, by_word = np.zeros(len(self.tokens), dtype=bool), Counter[str]()
        chosen[turns] = True
        times, first = np.zeros(len(self.spellings), np.int64), np.full(len(self.spellings), len(self.tokens.values))
        for start in range(0, len(chosen), _SAMPLED_TURNS):
            offsets = self.tokens.offsets[start : start + _SAMPLED_TURNS + 1]
            places = offsets[0] + np.flatnonzero(chosen[start : start + _SAMPLED_TURNS].repeat(np.diff(offsets)))
            np.add.at(times, self.tokens.values[places], 1)
            np.minimum.at(first, self.tokens.values[places], places)
        for number in first.argsort()[: np.count_nonzero(times)].tolist():
            by_word[self.spellings[number].lower()] += int(times[number])
        return frozenset(word for word, _ in by_word.most_common(most))

    def _are_among(self, pairs: np.ndarray, others: np.ndarray) -> np.ndarray:
        """By their text, ignoring case and punctuation."""
        return np.isin(self._pair_keys(pairs), self._pair_keys(others))

    def _pair_keys(self, pairs: np.ndarray) -> np.ndarray:
        return self._keys[pairs] * np.uint64(0x9E3779B97F4A7C15) + self._keys[pairs + 1]

    def unfit_lengths(self) -> str | None:
        """A warning, if many pairs are too long or too short, with the setting that would keep most."""
        settings, total = self._settings, max(self.counts["pairs"], 1)
        if self.counts["too_long_or_short"] / total <= _MOST_UNFIT["given" if settings.data else "built-in"]:
            return None
        lengths = np.diff(self.tokens.offsets)[[self._starts, self._starts + 1]]
        longest, is_short = lengths.max(0), lengths.min(0) < settings.min_length
        long = int((~is_short & (longest > settings.max_length)).sum())
        short = int(is_short.sum())
        causes = {
            f"are too long (a turn has over {settings.max_length} tokens)": long,
            f"are too short (a turn has under {settings.min_length} tokens)": short,
            "are outside --min-words and --max-words": self.counts["too_long_or_short"] - long - short,
        }
        note = f"{self.counts['too_long_or_short'] / total:.0%} of the {total:,} pairs are left out: "
        note += " and ".join(f"{n / total:.0%} {cause}" for cause, n in causes.items() if n >= total / 200) + "."
        if long >= max(short, 1):
            enough = min(int(np.quantile(longest[~is_short], 0.9, method="higher")), _LONGEST)
            enough = enough if enough > settings.max_length else min(int(longest.max()), _LONGEST)
            note += f" --max-length {enough} would keep {(~is_short & (longest <= enough)).mean():.0%} of them all."
        elif short:
            note += f" --min-length 1 would keep {(longest <= settings.max_length).mean():.0%} of them all."
        return note

    def repetition(self) -> str | None:
        """A warning, if the files seem to hold one corpus more than once."""
        train = self.pairs["train"]
        share = 1 - len(np.unique(self._pair_keys(train))) / len(train) if len(train) else 0
        advice = "If the files are versions of one corpus, name only one of them."
        return f"{share:.0%} of the training pairs repeat an earlier one. {advice}" if share > 0.4 else None

    def _sift_quadruples(self) -> None:
        pairs, hits = self.quadruples.T
        lengths = np.diff(self.tokens.offsets)[hits + 1]
        held_out = self._are_among(hits, np.concatenate([self.pairs[split] for split in SPLITS[1:]]))
        usable = (lengths > 0) & (lengths <= self._settings.max_length) & ~held_out
        self.trained = np.concatenate([self.trained, hits[usable & np.isin(pairs, self.trained)]])
        hits[~usable] = NOTHING
        self.counts |= {"ready_quadruples": int(usable.sum()), "quadruples_left_out": int((~usable).sum())}

    def shortfall(self) -> str | None:
        """Why it is too small to train on, if it is."""
        counts, settings = self.counts, self._settings
        if all(counts[split] >= fewest for split, fewest in _FEWEST_PAIRS.items()):
            return None
        repeats = counts["validation_seen_in_training"] + counts["test_seen_in_training"]
        return (
            f"The corpus is too small to train on. Of {counts['pairs']} pairs in {counts['conversations']} "
            f"conversations, {counts['too_long_or_short']} are not {settings.min_length} to "
            f"{settings.max_length} tokens a turn and {repeats} held-out ones repeat a training pair. That leaves "
            f"{counts['train']} for training, {counts['validation']} for validation and {counts['test']} for test; "
            f"the least is {', '.join(map(str, _FEWEST_PAIRS.values()))}. Add conversations, or widen "
            f"--min-length and --max-length. {self.unfit_lengths() or ''}"
        ).rstrip()


def build_corpus(
    conversations: Iterable[Conversation],
    settings: CorpusSettings,
    vocabulary: Vocabulary | None = None,
    progress: Progress = SILENT,
    scratch: Path | None = None,
    kept: np.ndarray | None = None,
    note: Callable[[str], None] = SILENT.note,
) -> Corpus:
    """Split, filter and encode. The vocabulary and the stop words come from the training split alone."""
    stop_words = frozenset(tokenize(read_text(settings.stop_words))) if settings.stop_words else None
    read = SplitCorpus(conversations, settings, progress, scratch, kept)
    if problem := read.shortfall():
        raise DialogymError(problem)
    sampled = (
        read.texts[turn].tobytes().decode() for turn in range(0, len(read.texts), len(read.texts) // _SAMPLED_TURNS + 1)
    )
    unknown = vocabulary.unknown_note(sampled, "the corpus") if vocabulary else None
    for warning in filter(None, (read.unfit_lengths(), read.repetition(), read.kept_copies(), unknown)):
        note(warning)
    if len(read.quadruples):
        unfit = read.counts["quadruples_left_out"]
        note(f"Read {len(read.quadruples):,} ready quadruples. {unfit:,} retrieve a held-out, empty or long response.")
    turns: np.ndarray = np.flatnonzero(np.bincount(np.concatenate([read.trained, read.trained + 1])))
    stop_words = read.commonest_tokens(turns, _STOP_WORDS) if stop_words is None else stop_words
    if not vocabulary:
        counted = (read.tokens[turn].tolist() for turn in progress.track("Count the words", turns, len(turns)))
        vocabulary = Vocabulary.build(([read.spellings[n] for n in row] for row in counted), settings.vocabulary_size)
    ids, values = np.array(vocabulary.ids(map(str.lower, read.spellings)), np.int32), read.tokens.values
    for start in range(0, len(values), _BLOCK):
        values[start : start + _BLOCK] = ids[values[start : start + _BLOCK]]

    digest = hashlib.sha256()
    for part in (read.texts.values, read.texts.offsets, read.first_turn, *read.pairs.values(), read.quadruples):
        digest.update(b"%d:" % part.size)
        digest.update(part.ravel().data)
    return Corpus(
        read.texts,
        read.tokens,
        read.first_turn,
        read.pairs,
        vocabulary,
        stop_words,
        settings.max_length,
        read.counts,
        digest.hexdigest(),
        read.quadruples,
    )


def survey(settings: CorpusSettings, progress: Progress) -> dict[str, Any]:
    files: list[dict[str, Any]] = []
    left_out: Counter[str] = Counter()
    merged: Counter[str] = Counter()
    passed_over: dict[str, str] = {}
    inputs = find_inputs(settings, passed_over)

    def counted(name: str, conversations: Iterable[Conversation]) -> Iterator[Conversation]:
        row: dict[str, Any] = {"name": name, "conversations": 0, "pairs": 0, "splits": {}, "first_pair": None}
        for conversation in conversations:
            starts, openings = conversation.pair_starts(settings.pairing), conversation.openings(settings.pairing)
            row["conversations"] += 1
            row["pairs"] += len(starts)
            if conversation.split:
                row["splits"][conversation.split] = row["splits"].get(conversation.split, 0) + len(starts)
            if starts and not row["first_pair"]:
                row["first_pair"] = conversation.turns[starts[0] : starts[0] + 2]
            left_out["pairs with an empty turn"] += len(openings) - len(starts)
            left_out["conversations with no query and response"] += not openings
            yield conversation
        files.extend([row] if row["conversations"] else [])

    def everything() -> Iterator[Conversation]:
        yield from counted(BUILT_IN, built_in_conversations(settings))
        for item in inputs:
            yield from counted(name_of(item), conversations_in(item, settings))
            files[-1]["read_as"] = item[0].facts
            left_out.update(item[0].passed_over)
            merged.update(item[0].merged)

    corpus = SplitCorpus(everything(), settings, progress, None)
    counts, lengths = corpus.counts, f"{settings.min_length} to {settings.max_length} tokens"
    if settings.min_words or settings.max_words:
        lengths += f" and {settings.min_words} to {settings.max_words or 'any number of'} words"
    left_out[f"pairs with a turn outside {lengths}"] = counts["too_long_or_short"]
    for split in SPLITS[1:]:
        left_out[f"{split} pairs that also occur in training"] = counts[f"{split}_seen_in_training"]
        left_out[f"{split} pairs that are near copies of a training pair"] = counts.get(f"{split}_near_copies", 0)
    left_out["quadruples that retrieve a held-out, empty or long response"] = counts.get("quadruples_left_out", 0)
    shortfall = corpus.shortfall()
    return {
        "files": files,
        "files_passed_over": passed_over,
        "counts": counts,
        "left_out": dict(+left_out),
        "merged": dict(merged),
        "notes": notes_of(inputs)
        + ([] if shortfall else [*filter(None, (corpus.unfit_lengths(), corpus.kept_copies()))]),
        "problem": shortfall or corpus.repetition(),
    }
