"""A verdict's second opinion, by the critic that `--judge` names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dialogym.corpus.dialogues import turns_of
from dialogym.corpus.transcripts import Transcript
from dialogym.critics.base import Critic
from dialogym.progress import Progress
from dialogym.verdict.pairing import Pairing
from dialogym.verdict.replies import Replies

_BATCH = 40


def add_opinion(
    report: dict[str, Any],
    judge: Critic | None,
    before: Sequence[Transcript] | Replies,
    after: Sequence[Transcript] | Replies,
    progress: Progress,
) -> None:
    """The critic's mean score becomes the report's figure `judge`. If that fell, a gain becomes suspect."""
    if judge is None:
        return
    before, after = Replies.of(before), Replies.of(after)
    early, late = _episode_scores(judge, (before, after), progress)
    change = Pairing(before.prompts, after.prompts).change(early, late)
    report["before"]["judge"], report["after"]["judge"] = float(early.mean()), float(late.mean())
    report["change_errors"]["judge"] = change.error
    if report["verdict"] in ("gain", "suspect") and change.below_zero():
        fall = f"the judge's score fell by {-change.mean:.3g} ± {change.error:.2g}"
        report["warnings"].append(f"The reward rose, but {fall}. Read the replies, and try a stronger anchor.")
        report["signs"].append("judge")
        if report["verdict"] == "gain":
            report |= {"verdict": "suspect", "reason": f"The reward rose, but {fall}."}


def _episode_scores(judge: Critic, sides: tuple[Replies, Replies], progress: Progress) -> list[np.ndarray]:
    """The mean over the agent's turns. Replies to one dialogue are read together, and equal ones only once."""
    said = [[(tuple(turns_of(reply.earlier)) or ("",), reply.text) for reply in side.said] for side in sides]
    distinct, scores = sorted({*said[0], *said[1]}), dict[Any, float]()
    progress.start("Ask the judge", len(distinct))
    for start in range(0, len(distinct), _BATCH):
        batch = distinct[start : start + _BATCH]
        dialogues, texts = zip(*batch, strict=True)
        found = judge.score(dialogues, [[text] for text in texts])[:, 0] - judge.unread_costs(dialogues, texts)
        scores.update(zip(batch, found.tolist(), strict=True))
        progress.advance(len(batch))
    episodes = [[reply.episode for reply in side.said] for side in sides]
    return [
        np.bincount(own, [scores[reply] for reply in replies]) / np.bincount(own)
        for own, replies in zip(episodes, said, strict=True)
    ]
