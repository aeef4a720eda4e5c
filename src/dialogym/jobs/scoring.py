"""Giving replies that come as text their rewards, for the verdict: by a mix, or from scores stored beside them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.thoughts import split_thought
from dialogym.errors import DialogymError
from dialogym.progress import SILENT, Progress
from dialogym.rewards.episodes import SINGULAR, MissingField
from dialogym.rewards.mix import Mix
from dialogym.rewards.texts import dialogue_episodes
from dialogym.stages.text_replies import MOMENTS, Side
from dialogym.verdict.replies import Replies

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
