"""Replies that come as text, from any trainer, read into transcripts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought
from dialogym.corpus.messages import EARLIER, is_empty, listed, spelled_reply
from dialogym.corpus.records import read_rows
from dialogym.corpus.rows import Row, number_in
from dialogym.corpus.transcripts import Transcript, stored
from dialogym.errors import DialogymError

MOMENTS = ("before", "after")
Sides = dict[str, list[Transcript]]
"""By those moments."""


def read_sides(path: str) -> Sides:
    """Of a file with a prompt, `before` and `after`. `-` is standard input."""
    sides: Sides = {moment: [] for moment in MOMENTS}
    for place, record in read_rows(path, MOMENTS):
        if not isinstance(record, Mapping):
            raise DialogymError(f'{place}: expected an object with "query" or "context", "before" and "after".')
        row = Row(place, record)
        if not (row.has_prompt and any(message.text for message in row.messages)):
            raise DialogymError(f'{place}: there is neither a "query" nor a "context" with a turn in it.')
        extras = row.values["extras"] if isinstance(row.values.get("extras"), Mapping) else {}  # as `learn` has them
        sided = {moment: _columns_at(row, moment) for moment in MOMENTS}
        cells = row.values | extras | {f"reward_{at}": own["reward"] for at, own in sided.items() if "reward" in own}
        prompt = Dialogue(row.chat(), {name: cell for name, cell in cells.items() if not is_empty(cell)})
        columns = row.columns("extras", "query", *EARLIER, *MOMENTS)
        for side, (moment, own) in zip(sides.values(), sided.items(), strict=True):
            if moment not in row.values:
                raise DialogymError(f'{place}: "{moment}" is missing. Give the reply from {moment} training.')
            said = listed(own.get("conversation")) or spelled_reply(row.values[moment]) or row.values[moment]
            side.append(_transcript(prompt, said, moment, f'{place}, "{moment}"'))
            side[-1].messages.extras = columns | own | extras | ({"reward": own["reward"]} if "reward" in own else {})
    if not sides["after"]:
        raise DialogymError(f"{'standard input' if path == '-' else path} is empty: it has no line to judge.")
    return sides


def side_of(prompts: Sequence[Dialogue], replies: Sequence[Any], moment: str) -> list[Transcript]:
    if len(replies) != len(prompts):
        raise DialogymError(f"{moment} has {len(replies):,} replies for {len(prompts):,} prompts. Give one for each.")
    numbered = enumerate(zip(prompts, replies, strict=True), 1)
    return [_transcript(prompt, reply, moment, f"{moment}, reply {n}") for n, (prompt, reply) in numbered]


def with_stored_scores(sides: Sides, given: Sequence[Any]) -> Sides:
    """By each side's `given` scores, or else its column of the prompts, such as `reward_before`. Empty with neither."""
    found, lacking = {}, []
    for (moment, side), cells in zip(sides.items(), given, strict=True):
        name = f"reward_{moment}"
        cells = [_cell(each.prompt, name) for each in side] if cells is None else cells
        if isinstance(cells, str | Mapping) or not hasattr(cells, "__len__") or len(cells) != len(side):
            raise DialogymError(f"{name} must be a list with a score for each of the {len(side):,} prompts.")
        scores = [_score(cell, f"Row {number}", name) for number, cell in enumerate(cells, 1)]
        found[moment] = [replace(each, reward=score) for each, score in zip(side, scores, strict=True)]
        lacking += [name] if all(map(math.isnan, scores)) else []
    if len(lacking) == len(MOMENTS) and all(cells is None for cells in given):
        return {}
    if lacking:
        raise DialogymError(f"There is no score in {lacking[0]}. Give both sides' scores, or name a reward.")
    return found


def _columns_at(row: Row, moment: str) -> dict[str, Any]:
    """A column such as `skeleton_before` is that side's `skeleton`. A stored `reward` is a number, or None."""
    own = {name.removesuffix(f"_{moment}"): cell for name, cell in row.values.items() if name.endswith(f"_{moment}")}
    return own | ({"reward": stored(_score(own["reward"], row.place, f"reward_{moment}"))} if "reward" in own else {})


def _transcript(prompt: Dialogue, said: Any, moment: str, place: str) -> Transcript:
    """`said` is a reply, or the turns that followed the prompt, the agent's first. They may repeat the prompt."""
    if isinstance(said, str | Mapping):
        said = [said]
    if not isinstance(said, list | tuple) or not said:
        raise DialogymError(f"{place}: expected a text or a list of turns, and found {said!r:.60}.")
    if all(isinstance(turn, str) for turn in said):
        turns = [{"role": ("assistant", "user")[number % 2], "content": text} for number, text in enumerate(said)]
    else:
        turns = list(as_dialogue(said, place))
        own, asked = ([m for m in messages if m["role"] != "system"] for messages in (turns, prompt))
        turns = own[len(asked) :] if [m["content"] for m in own[: len(asked)]] == [m["content"] for m in asked] else own
    while turns and turns[-1]["role"] != "assistant":
        turns.pop()
    turns = turns or [{"role": "assistant", "content": ""}]
    parts = [split_thought(turn["content"]) for turn in turns]
    heard = (turn | {"content": reply} for turn, (_, reply) in zip(turns, parts, strict=True))
    success = _score(_cell(prompt, f"success_{moment}"), place, f"success_{moment}")
    figures = {} if math.isnan(success) else {"success": success}
    return Transcript(prompt, Dialogue([*prompt, *heard], prompt.extras), thought=parts[-1][0], figures=figures)


def _cell(prompt: Dialogue, column: str) -> Any:
    return next((cell for name, cell in prompt.extras.items() if str(name).lower() == column), None)


def _score(cell: Any, place: str, column: str) -> float:
    """NaN for an empty cell: that reply is unscored."""
    is_blank = str(cell).strip().lower() in ("", "none", "null", "nan")
    return math.nan if is_blank else number_in(cell, place, f'"{column}"')
