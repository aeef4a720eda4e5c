"""`dialogym.evaluate`, and the `verdict` and `assess` commands: the verdict on replies from anywhere."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dialogym.agents.assessor import Assessor, open_assessor, scored
from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import split_thought, turns_of
from dialogym.corpus.prompts import read_prompts
from dialogym.corpus.transcripts import PARTNER_FAILED, Transcript, rewards_of
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import play_held_out
from dialogym.errors import DialogymError
from dialogym.jobs.stored_replies import MOMENTS, Sides, read_sides, side_of, with_stored_scores
from dialogym.models.devices import pick_device
from dialogym.models.state import undone
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy, ask
from dialogym.policies.server import ServerPolicy
from dialogym.progress import Progress
from dialogym.reports.display import display
from dialogym.reports.pages import Report
from dialogym.rewards.mix import RewardSpec
from dialogym.runs.folder import RunFolder
from dialogym.settings import Settings

DEFAULT_REWARD = "match"
_TRIED = 8


def evaluate(
    after: Any,
    before: Any,
    prompts: Any,
    reward: RewardSpec | None = None,
    *,
    reward_before: Sequence[float | None] | None = None,
    reward_after: Sequence[float | None] | None = None,
    turns: int = 1,
    partner: Any = None,
    system_prompt: str = "",
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    seed: int = 0,
    progress: Progress | None = None,
    **settings: Any,
) -> Report:
    """The report on whether `after` answers `prompts` better than `before`.

    Each of the two is a policy, the name of one, or a list with a reply for each prompt. `prompts` is a file or a list.
    With no `reward`, two lists are judged by their stored scores: `reward_before` and `reward_after`, or the prompts'
    columns of those names. Where there are none, the reward is `match`.
    With several `turns`, a policy talks with `partner`, by default the starter cascade.
    `max_new_tokens` and `temperature` are for a Hugging Face model or a server that is given by name.
    `settings` are those of the `verdict` command, such as `expect`, `sign`, `edits`, `judge` and `device`.
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise DialogymError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    asked, given = read_prompts(prompts, system_prompt), dict(zip(MOMENTS, (before, after), strict=True))
    texts = {moment: side_of(asked, [*each], moment) for moment, each in given.items() if _is_text(each)}
    with display(progress) as shown:
        if len(texts) == len(MOMENTS):
            return judge_texts(texts, shown, reward, (reward_before, reward_after), **settings)
        if reward is None and (reward_before is not None or reward_after is not None):
            raise DialogymError("Stored scores belong to stored replies. Give before and after as lists of replies.")
        assessor = open_assessor(shown, DEFAULT_REWARD if reward is None else reward, **settings)
        device = pick_device(assessor.mix.models.settings.device)
        opening = partial(open_policy, device=device, max_new_tokens=max_new_tokens, temperature=temperature)
        conversations = Conversations(Chat, assessor.mix, None, None if partner is None else opening(partner), turns)
        # Real replies are the better trial of a user's reward, which may look them up.
        conversations.try_rewards(asked, shown, own=not texts)
        conversations.try_partner(asked)
        sides = _scored(texts, assessor, shown)
        for moment, each in given.items():
            if isinstance(each, ServerPolicy) or (isinstance(each, str) and "://" in each):
                given[moment] = opening(each)
                _refuse_silence(ask(given[moment], asked[:_TRIED], [0] * len(asked[:_TRIED])), moment)
        for moment in (moment for moment in MOMENTS if moment not in texts):  # with one model in memory at a time
            shown.start(f"Ask the policy from {moment} training", len(asked))
            sides[moment] = play_held_out(opening(given[moment]), conversations, asked, 1, seed, shown)
            if moment == "before":
                _refuse_silence([text for each in sides[moment] for text in each.replies[:1]], moment)
        return _report(sides, assessor)


def assess(run: str, progress: Progress, **settings: Any) -> tuple[Report, bool]:
    """The report on a run's samples, and whether the run was trained on this very reward."""
    folder = RunFolder.open(run)
    sides, is_chat = read_sides(str(folder.part("samples.jsonl"))), folder.command == "learn"
    own = {"reward": DEFAULT_REWARD} if is_chat else {"reward": "critic", "run": run}
    assessor = open_assessor(progress, **own | settings)
    trained = folder.settings(LearnSettings if is_chat else Settings)
    used = [term.spec for term in assessor.mix.terms], assessor.mix.models.settings.critic
    return _report(_scored(sides, assessor, progress), assessor), (trained.reward, trained.critic) == used


def judge_texts(
    sides: Sides,
    progress: Progress,
    reward: RewardSpec | None = None,
    scores: Sequence[Any] = (None, None),
    **settings: Any,
) -> Report:
    """To name a critic is to ask for its reward, and not for the stored scores."""
    if reward is None and not settings.get("critic") and (stored := with_stored_scores(sides, scores)):
        return _report(stored, open_assessor(progress, None, **settings))
    assessor = open_assessor(progress, DEFAULT_REWARD if reward is None else reward, **settings)
    asked = [turn for each in sides["after"] for turn in turns_of(each.prompt)]
    assessor.mix.note_unknown_words(asked, "the prompts", progress)
    return _report(_scored(sides, assessor, progress), assessor)


def _is_text(given: Any) -> bool:
    is_policy = isinstance(given, str | os.PathLike | Policy) or callable(given)
    return isinstance(given, Iterable) and not is_policy and not isinstance(given, Mapping)


def _scored(sides: Sides, assessor: Assessor, progress: Progress) -> Sides:
    """A reward that keeps a state meets both sides with the same one."""
    found = {}
    for moment, side in sides.items():
        with undone([*assessor.mix.stateful().values()] if moment == "before" else []):
            found[moment] = scored(side, assessor.mix, progress, f"Score the replies from {moment} training")
    return found


def _refuse_silence(texts: Sequence[str], moment: str) -> None:
    """Anything would be a gain over silence. A local model that training made silent is the verdict's to report."""
    if not any(split_thought(text)[1].strip() for text in texts):
        raise DialogymError(
            f"The policy from {moment} training answered nothing to any of the first {len(texts)} prompts. Check that "
            "it is the right one. If it reasons before it replies, raise max_new_tokens."
        )


def _report(sides: Sides, assessor: Assessor) -> Report:
    before, after = sides["before"], sides["after"]
    if np.isnan(rewards_of(before) + rewards_of(after)).all():
        has_failed = any(each.ending == PARTNER_FAILED for each in (*before, *after))
        cause = "The partner failed or the reward gave None" if has_failed else "The reward gave None"
        raise DialogymError(f"{cause} for every prompt, before or after, so nothing can be compared.")
    if assessor.mix.terms:  # a reward that counts or samples must not find a gain between equal episodes
        after = [early if _said(early) == _said(late) else late for early, late in zip(before, after, strict=True)]
    return Report(assessor.report(before, after))


def _said(transcript: Transcript) -> tuple[Any, ...]:
    return transcript.messages, transcript.messages.extras, transcript.thought, transcript.cut, transcript.figures
