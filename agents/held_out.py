"""A policy's episodes on held-out prompts, as rows of JSON, and the verdict on two sets of them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dialogym import processes
from dialogym.agents.conversing import check_partner, play
from dialogym.corpus.dialogues import Dialogue, turns_of
from dialogym.envs.negotiation.messages import without_moves
from dialogym.envs.talks import PARTNER_FAILED, Talks
from dialogym.models.turns import Trainable
from dialogym.progress import SILENT, Progress
from dialogym.verdict.replies import Replies
from dialogym.verdict.verdict import judge

Row = dict[str, Any]
"""An episode's `prompt` by its number, its `conversation`, `reward`, `terms` and `figures`. None is no value."""

_BATCH = 64


def play_held_out(
    policy: Trainable, talks: Talks, prompts: Sequence[Dialogue], samples: int, seed: int, progress: Progress = SILENT
) -> list[Row]:
    """`samples` episodes of each prompt. An episode's chance is the same for every policy and every batch."""
    episodes = [(prompt, sample) for prompt in range(len(prompts)) for sample in range(samples)]
    rows: list[Row] = []
    errors: list[str] = []
    for start in range(0, len(episodes), _BATCH):
        batch, own = episodes[start : start + _BATCH], []
        if mine := processes.share(batch):
            seeds = [int(np.random.default_rng([seed, *episode]).integers(2**31)) for episode in mine]
            played = play(policy, talks, [prompts[prompt] for prompt, _ in mine], seeds)
            errors += [talk.error for talk in talks.slots]
            own = [
                {
                    "prompt": prompt,
                    "conversation": list(played.conversations[place]),
                    "reward": _plain(total),
                    "terms": {name: _plain(values[place]) for name, values in played.terms.items()},
                    "figures": {name: _plain(values[place]) for name, values in played.figures.items()},
                }
                for place, ((prompt, _), total) in enumerate(zip(mine, played.totals, strict=True))
            ]
        rows += [row for part in processes.gathered(own) for row in part]
        progress.advance(len(batch))
    check_partner(errors)
    return rows


def replies_of(rows: Sequence[Row], prompts: Sequence[Dialogue], more: Mapping[str, float] | None = None) -> Replies:
    def columns(key: str) -> dict[str, np.ndarray]:
        return {name: np.array([row[key][name] for row in rows], dtype=float) for name in rows[0][key]}

    asked, figures = [prompts[row["prompt"]] for row in rows], columns("figures")
    figures["tokens"] = figures.pop("length")  # a report's length is in words
    means = {name: float(np.nanmean(values)) for name, values in figures.items() if not np.isnan(values).all()}
    conversations = [Dialogue(without_moves(row["conversation"]), prompts[row["prompt"]].extras) for row in rows]
    rewards = np.array([row["reward"] for row in rows], dtype=float)
    cut, failed = figures["cut_share"] > 0, figures.get(PARTNER_FAILED)
    return Replies(asked, conversations, rewards, columns("terms"), cut, means | dict(more or {}), failed)


def judge_measured(before: Mapping[str, Any], after: Mapping[str, Any], prompts: Sequence[Dialogue]) -> dict[str, Any]:
    """The verdict on the `sampled` episodes. A habit that only the `decoded` ones show counts too: users see those."""

    def sampled(measured: Mapping[str, Any]) -> Replies:
        rewards = [row["reward"] for row in measured["decoded"] if row["reward"] is not None]
        more = {"decoded_reward": fmean(rewards)} if rewards else {}
        return replies_of(measured["sampled"], prompts, measured["figures"] | more)

    return judge(
        sampled(before), sampled(after), decoded=[replies_of(each["decoded"], prompts) for each in (before, after)]
    )


def shown(prompt: Dialogue, conversation: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """An episode as a display takes it. Its `response` is the agent's first turn, which answers the query."""
    said = [message["content"] for message in conversation[len(prompt) :] if message["role"] == "assistant"]
    whole = {"conversation": list(conversation)} if len(conversation) > len(prompt) + 1 else {}
    return {"query": turns_of(prompt)[-1], "response": "".join(said[:1])} | whole


def sample_of(prompt: Dialogue, before: Row, after: Row, sampled: Sequence[Row]) -> dict[str, Any]:
    """A line of `samples.jsonl`, from a prompt's two decoded episodes and those that were sampled after training."""
    *context, query = turns_of(prompt)
    sample = {"query": query, "context": context} | ({"extras": prompt.extras} if prompt.extras else {})
    sample |= {"reference": prompt.extras["reference"]} if prompt.extras.get("reference") else {}
    is_long = "turns" in after["figures"] or len(after["conversation"]) > len(prompt) + 1
    for moment, row in (("before", before), ("after", after)):
        sample |= {moment: shown(prompt, row["conversation"])["response"], f"reward_{moment}": row["reward"]}
        sample |= {f"conversation_{moment}": row["conversation"]} if is_long else {}
    rewards = [row["reward"] for row in sampled if row["reward"] is not None]
    return sample | {"sampled_reward_after": sum(rewards) / len(rewards) if rewards else None}


def _plain(value: float) -> float | None:
    return None if math.isnan(value) else float(value)
