"""People's choices between replies, and their ratings of replies, as pairs of a better and a worse one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from dialogym.corpus.conversation import DELETED, Utterance
from dialogym.corpus.messages import CHOSEN, CONVERSATION_IDS, REJECTED, TURN_LISTS, first_of, is_empty, listed
from dialogym.corpus.messages import SCORES as SCORES
from dialogym.corpus.records import Record
from dialogym.corpus.rows import Flags, Row, number_in
from dialogym.corpus.splits import text_key
from dialogym.errors import DialogymError
from dialogym.settings import CorpusSettings

_FEWEST_DIALOGUES, _MOST_HELD_OUT = 8, 1000
_RIVALS = 10  # so that the pairs grow only in step with the ratings


class Reply(NamedTuple):
    turns: tuple[str, ...]
    """The dialogue that it answers."""
    text: str
    dialogue: str
    """The file's name for that dialogue, if it gives one."""
    scale: str
    """Scores can be compared only within one scale. The two replies of a preference have one of their own."""
    score: float


class Choices(NamedTuple):
    replies: list[Reply]
    dialogues: np.ndarray
    """A number for each reply's dialogue."""
    train: np.ndarray
    """[pairs, 2]: the places of the better and of the worse reply."""
    held_out: np.ndarray


def preferred(records: Iterable[Record], settings: CorpusSettings, left_out: Counter[str]) -> list[Reply]:
    """The chosen and the rejected reply of each record."""
    replies: list[Reply] = []
    for place, value in records:
        row = _read(place, value, (CHOSEN, REJECTED), settings)
        ends = [*row.thread()[-1:], *row.thread(rejected=True)[-1:]]
        is_gone = any(end.text in DELETED for end in ends)
        if len(ends) < 2 or is_gone or is_empty(row.values[first_of(CHOSEN, row.values) or ""]) or not ends[0].text:
            left_out["rows that lack the chosen or the rejected reply"] += 1
            continue
        chosen, rejected = (_reply(end, row, f"pair {len(replies)} {place}", 1 - n) for n, end in enumerate(ends))
        if (chosen.turns, chosen.text) == (rejected.turns, rejected.text):
            left_out["rows whose two replies are the same"] += 1
        else:
            replies += [chosen, rejected]
    if len(replies) > 4 and len(texts := {reply.text for reply in replies}) == 2 and max(map(len, texts)) < 3:
        raise DialogymError(f'"chosen" and "rejected" must hold the replies themselves, and hold {sorted(texts)}.')
    return replies


def rated(records: Iterable[Record], source: str, settings: CorpusSettings, left_out: Counter[str]) -> list[Reply]:
    """Each distinct reply, with the mean of its scores. Each `source`, and each `corpus` in it, has its own scale."""
    scores = defaultdict[Reply, list[float]](list)
    for place, value in records:
        row = _read(place, value, (SCORES,), settings)
        thread, cell = row.thread(), listed(row.values[first_of(SCORES, row.values) or ""])
        given = [score for score in (cell if isinstance(cell, list) else [cell]) if not is_empty(score)]
        if not (given and thread and thread[-1].text not in ("", *DELETED)):
            left_out["rows with no response" if given else "rows with no score"] += 1
            continue
        reply = _reply(thread[-1], row, f"{source} {row.values.get('corpus') or ''}", 0)
        scores[reply] += [number_in(score, place, "a score") for score in given]
    return [reply._replace(score=fmean(given)) for reply, given in scores.items()]


def _read(place: str, value: Any, needs: Sequence[Sequence[str]], settings: CorpusSettings) -> Row:
    row = Row(place, value if isinstance(value, Mapping) else {}, Flags.of(settings))
    has_reply = row.ending or row.field in TURN_LISTS or len(row.thread()) > len(row.messages) or CHOSEN in needs
    if row.field and has_reply and all(first_of(names, row.values) for names in needs):
        return row
    wanted = '"response" and "score"' if SCORES in needs else '"chosen" and "rejected"'
    found = ", ".join(map(repr, value)) if row.values else repr(value)
    raise DialogymError(
        f'{place}: expected "prompt", {wanted}, and found {found:.200}. '
        "Choices between two replies go to --preferences, and scores of single replies to --ratings."
    )


def _dialogue_name(row: Mapping[str, Any]) -> str:
    name = row.get(first_of((*CONVERSATION_IDS, "dialogue"), row) or "")
    return "" if is_empty(name) or isinstance(listed(name), list) else f"{row.get('corpus') or ''} {name}"


def _reply(message: Utterance, row: Row, scale: str, score: float) -> Reply:
    turns = [said.text for said in message.earlier() if said.text and said.role not in ("system", "aside")]
    if not turns:
        raise DialogymError(f"{row.place}: the reply has no prompt. Mend or remove the row.")
    return Reply(tuple(turns[::-1]), message.text, _dialogue_name(row.values), scale, score)


def make_choices(replies: list[Reply]) -> Choices:
    """A quarter of the dialogues are held out, by a hash. No pair has a reply from each side."""
    keys = [*map(text_key, _dialogue_names(replies))]
    dialogues = np.unique(np.array(keys, dtype=np.uint64), return_inverse=True)[1]
    count = len(set(keys))
    is_held_out = dialogues < min(count // 4, _MOST_HELD_OUT)
    train, held_out = (_pairs(replies, np.flatnonzero(side)) for side in (~is_held_out, is_held_out))
    if count < _FEWEST_DIALOGUES or not (len(train) and len(held_out)):
        raise DialogymError(
            f"There is too little to learn from and to test on: {len(train) + len(held_out)} pairs of a better and a "
            f"worse reply, in {count} dialogues. Give at least {_FEWEST_DIALOGUES} dialogues, with scores that differ."
        )
    return Choices(replies, dialogues, train, held_out)


def _dialogue_names(replies: Sequence[Reply]) -> list[str]:
    """A dialogue goes by its name or its first turn. One reply to the same turns under two names is of the first."""
    openings = Counter(reply.turns[0] for reply in replies)
    greetings = {turn for turn, count in openings.items() if 4 * count > len(replies)}
    first: dict[tuple[tuple[str, ...], str], str] = {}
    return [
        first.setdefault((turns, text), name or (" ".join(turns) if turns[0] in greetings else turns[0]))
        for turns, text, name, *_ in replies
    ]


def _pairs(replies: Sequence[Reply], places: np.ndarray) -> np.ndarray:
    """A reply meets others to the same turns. One that has no such rival meets others of its scale that have none."""
    rivals, lone = defaultdict(list), defaultdict[str, list[int]](list)
    for place in np.random.default_rng(0).permutation(places).tolist():
        rivals[replies[place].scale, replies[place].turns].append(place)
    for (scale, _), group in rivals.items():
        lone[scale] += group if len(group) == 1 else []
    pairs = [
        sorted((first, second), key=lambda place: -replies[place].score)
        for group in (*rivals.values(), *lone.values())
        for start, first in enumerate(group, 1)
        for second in group[start : start + _RIVALS]
        if replies[first].score != replies[second].score
    ]
    return np.array(pairs, dtype=np.int64).reshape(-1, 2)
