"""Replies that come as text, from any trainer: reading them, and giving them their rewards for the verdict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dialogym.corpus.dialogues import Dialogue, as_dialogue, split_thought
from dialogym.corpus.messages import CHATS, EARLIER, PROMPTS, field_name, is_empty, listed, messages_in, spelled_reply
from dialogym.corpus.readers import read_rows
from dialogym.corpus.rows import Row, number_in
from dialogym.errors import DialogymError
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import SINGULAR, MissingField
from dialogym.rewards.mix import Mix
from dialogym.rewards.texts import dialogue_episodes
from dialogym.verdict.replies import Replies

MOMENTS = ("before", "after")


class Side(NamedTuple):
    """What one policy said, not yet scored."""

    prompts: list[Dialogue]
    conversations: list[Dialogue]


def read_sides(path: str) -> dict[str, Side]:
    """Of a file with a prompt, `before` and `after`. `-` is standard input."""
    sides = {moment: Side([], []) for moment in MOMENTS}
    for place, record in read_rows(path, MOMENTS):
        if not isinstance(record, Mapping):
            raise DialogymError(f'{place}: expected an object with "query" or "context", "before" and "after".')
        row = _row(place, record)
        stored = row.values["extras"] if isinstance(row.values.get("extras"), Mapping) else {}  # as `learn` has them
        sided = {moment: _columns_at(row, moment) for moment in MOMENTS}
        cells = row.values | stored | {f"reward_{at}": own["reward"] for at, own in sided.items() if "reward" in own}
        prompt = Dialogue(row.chat(), {name: cell for name, cell in cells.items() if not is_empty(cell)})
        columns = row.columns("extras", "query", *EARLIER, *MOMENTS)
        for moment, side in sides.items():
            if moment not in row.values:
                raise DialogymError(f'{place}: "{moment}" is missing. Give the reply from {moment} training.')
            own = sided[moment]
            said = listed(own.get("conversation")) or spelled_reply(row.values[moment]) or row.values[moment]
            extras = columns | own | stored | ({"reward": own["reward"]} if "reward" in own else {})
            side.prompts.append(prompt)
            side.conversations.append(continued(Dialogue(prompt, extras), said, f'{place}, "{moment}"'))
    if not sides["after"].prompts:
        raise DialogymError(f"{'standard input' if path == '-' else path} is empty: it has no line to judge.")
    return sides


def _row(place: str, record: Mapping[str, Any]) -> Row:
    """Here a `context` of one text is one turn, and an empty cell of a prompt counts as no cell."""
    cells = {}
    for name, cell in record.items():
        if field_name(name) == "context" and cell and isinstance(listed(cell), str) and not messages_in(cell):
            cells[name] = [cell]
        elif not (is_empty(cell) and field_name(name) in ("prompt", "query", "context")):
            cells[name] = cell
    row = Row(place, cells)
    if row.field not in (*PROMPTS, *CHATS, *EARLIER) or not any(message.text for message in row.messages):
        raise DialogymError(f'{place}: there is neither a "query" nor a "context" with a turn in it.')
    return row


def _columns_at(row: Row, moment: str) -> dict[str, Any]:
    """A column such as `skeleton_before` is that side's `skeleton`. A stored `reward` is a number, or None."""
    own = {name.removesuffix(f"_{moment}"): cell for name, cell in row.values.items() if name.endswith(f"_{moment}")}
    if "reward" in own:
        is_unscored = str(own["reward"]).strip().lower() in ("", "none", "null", "nan")
        own["reward"] = None if is_unscored else number_in(own["reward"], row.place, f'"reward_{moment}"')
    return own


def continued(prompt: Dialogue, said: Any, place: str) -> Dialogue:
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
    return Dialogue([*prompt, *(turns or [{"role": "assistant", "content": ""}])], prompt.extras)


def side_of(prompts: Sequence[Dialogue], replies: Sequence[Any], name: str) -> Side:
    if len(replies) != len(prompts):
        raise DialogymError(f"{name} has {len(replies):,} replies for {len(prompts):,} prompts. Give one for each.")
    numbered = enumerate(zip(prompts, replies, strict=True), 1)
    return Side([*prompts], [continued(prompt, reply, f"{name}, reply {n}") for n, (prompt, reply) in numbered])


_CASCADE_FIELDS = ("random_responses", "skeletons", "retrieved_queries", "retrieved_responses")
_BATCH = 128


def scored(side: Side, mix: Mix, progress: Progress = SILENT, stage: str = "", **known: Sequence[Any]) -> Replies:
    """`known` has whichever of `response_ids`, `thoughts` and `cut` the caller knows, for each conversation."""
    conversations, thoughts = _without_thoughts(side)
    mix.columns = list(dict.fromkeys(name for talk in conversations for name in talk.extras))
    scores = []
    progress.start(stage, len(conversations))
    for start in range(0, len(conversations), _BATCH):
        batch = conversations[start : start + _BATCH]
        columns = {field: [talk.extras.get(SINGULAR[field]) for talk in batch] for field in _CASCADE_FIELDS}
        fields: dict[str, Any] = {f: texts for f, texts in columns.items() if all(isinstance(t, str) for t in texts)}
        fields |= {name: values[start : start + _BATCH] for name, values in {"thoughts": thoughts, **known}.items()}
        try:
            scores.append(mix.score(dialogue_episodes(batch, mix.resources, **fields)))
        except MissingField as error:
            advice = f'Give every row a "{SINGULAR.get(error.field, error.field)}"'
            hint = ", or use a reward that needs none, such as match" if error.field == "references" else ""
            raise DialogymError(f"{error} {advice}{hint}.") from error
        progress.advance(len(batch))
    terms = {name: np.concatenate([batch.terms[name] for batch in scores]) for name in scores[0].terms}
    return Replies(side.prompts, conversations, np.concatenate([batch.total for batch in scores]), terms)


def with_stored_scores(sides: Mapping[str, Side], given: Mapping[str, Any]) -> list[Replies]:
    """By a moment's `given` scores, or else its column of the prompts, such as `reward_before`. Empty with neither."""
    prompts = sides["after"].prompts
    rows = [{str(name).lower(): cell for name, cell in prompt.extras.items()} for prompt in prompts]
    rewards = {}
    for moment in MOMENTS:
        name = f"reward_{moment}"
        cells = [row.get(name) for row in rows] if given.get(moment) is None else given[moment]
        if isinstance(cells, str | Mapping) or not hasattr(cells, "__len__") or len(cells) != len(prompts):
            raise DialogymError(f"{name} must be a list with a score for each of the {len(prompts):,} prompts.")
        rewards[moment] = np.array([_score(cell, f"{name}, row {number}") for number, cell in enumerate(cells, 1)])
    lacking = [moment for moment in MOMENTS if np.isnan(rewards[moment]).all()]
    if len(lacking) == len(MOMENTS) and all(cells is None for cells in given.values()):
        return []
    if lacking:
        raise DialogymError(f"There is no score in reward_{lacking[0]}. Give both sides' scores, or name a reward.")
    return [Replies(prompts, _without_thoughts(sides[moment])[0], rewards[moment]) for moment in MOMENTS]


def _score(cell: Any, place: str) -> float:
    """NaN for an empty cell: that reply is unscored."""
    try:
        score = math.nan if cell is None or not str(cell).strip() else float(cell)
    except (TypeError, ValueError, OverflowError):
        score = math.inf
    if math.isinf(score):
        raise DialogymError(f"{place}: {cell!r:.40} is no score. Write a number, such as 0.5, or leave it empty.")
    return score


def _without_thoughts(side: Side) -> tuple[list[Dialogue], list[str]]:
    """The conversations as they were heard, and the reasoning before the last reply of each."""
    conversations, thoughts = [], []
    for prompt, talk in zip(side.prompts, side.conversations, strict=True):
        turns = talk[len(prompt) :]
        parts = [split_thought(turn["content"]) for turn in turns]
        heard = [turn | {"content": reply} for turn, (_, reply) in zip(turns, parts, strict=True)]
        conversations.append(Dialogue([*talk[: len(prompt)], *heard], talk.extras))
        thoughts.append(parts[-1][0])
    return conversations, thoughts
