"""`dialogym.evaluate`, and the `verdict` and `assess` commands: the verdict on replies from anywhere."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import split_thought, turns_of
from dialogym.corpus.prompts import read_prompts
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import play_held_out
from dialogym.errors import DialogymError
from dialogym.jobs.scoring import MOMENTS, Side, read_sides, scored, side_of, with_stored_scores
from dialogym.policies.naming import open_policy
from dialogym.policies.policy import Policy, ask
from dialogym.policies.server import ServerPolicy
from dialogym.progress import Progress
from dialogym.reports.display import display
from dialogym.reports.pages import Report
from dialogym.rewards.mix import Mix, RewardSpec, open_reward
from dialogym.runs.folder import RunFolder
from dialogym.runs.resources import Resources, check_judge
from dialogym.settings import Settings
from dialogym.verdict.opinion import add_opinion
from dialogym.verdict.reader import Reader
from dialogym.verdict.replies import Replies
from dialogym.verdict.verdict import judge, reward_name

DEFAULT_REWARD = "match"
_STORED = "stored in reward_before and reward_after"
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
    `settings` are those of the `verdict` command, such as `run`, `critic`, `judge` and `device`.
    """
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise DialogymError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    asked, given = read_prompts(prompts, system_prompt), dict(zip(MOMENTS, (before, after), strict=True))
    texts = {moment: side_of(asked, [*each], moment) for moment, each in given.items() if _is_text(each)}
    scores = dict(zip(MOMENTS, (reward_before, reward_after), strict=True))
    settings |= {} if reward is None else {"reward": reward}
    with display(progress) as shown:
        if len(texts) == len(MOMENTS):
            return _judge_texts(texts, scores, shown, settings)
        if reward is None and any(each is not None for each in scores.values()):
            raise DialogymError("Stored scores belong to stored replies. Give before and after as lists of replies.")
        mix, resources = open_reward(shown, **{"reward": DEFAULT_REWARD} | settings)
        check_judge(resources.settings.judge)
        opening = partial(open_policy, device=resources.device, max_new_tokens=max_new_tokens, temperature=temperature)
        conversations = Conversations(Chat, mix, None, None if partner is None else opening(partner), turns)
        # Real replies are the better trial of a user's reward, which may look them up.
        conversations.try_rewards(asked, shown, own=not texts)
        conversations.try_partner(asked)
        sides = {moment: _scored(side, moment, mix, shown) for moment, side in texts.items()}
        for moment, each in given.items():
            if isinstance(each, ServerPolicy) or (isinstance(each, str) and "://" in each):
                given[moment] = opening(each)
                _refuse_silence(ask(given[moment], asked[:_TRIED], [0] * len(asked[:_TRIED])), moment)
        for moment in (moment for moment in MOMENTS if moment not in texts):  # with one model in memory at a time
            shown.start(f"Ask the policy from {moment} training", len(asked))
            played = play_held_out(opening(given[moment]), conversations, asked, 1, seed, shown)
            if moment == "before":
                _refuse_silence([text for each in played for text in each.replies[:1]], moment)
            sides[moment] = Replies.of(played)
        return _report([sides[moment] for moment in MOMENTS], reward_name(mix.terms), resources, shown)


def judge_file(path: str, progress: Progress, **settings: Any) -> Report:
    """What the `verdict` command prints."""
    return _judge_texts(read_sides(path), {}, progress, settings)


def _judge_texts(
    sides: Mapping[str, Side], scores: Mapping[str, Any], progress: Progress, settings: dict[str, Any]
) -> Report:
    """To name a critic is to ask for its reward, and not for the stored scores."""
    if not ("reward" in settings or settings.get("critic")) and (stored := with_stored_scores(sides, scores)):
        return _report(stored, _STORED, Resources.open(progress=progress, **settings), progress)
    mix, resources = open_reward(progress, **{"reward": DEFAULT_REWARD} | settings)
    check_judge(resources.settings.judge)
    mix.note_unknown_words(
        [turn for each in sides["after"].prompts for turn in turns_of(each)], "the prompts", progress
    )
    replies = [_scored(sides[moment], moment, mix, progress) for moment in MOMENTS]
    return _report(replies, reward_name(mix.terms), resources, progress)


def assess(run: str, progress: Progress, **settings: Any) -> tuple[dict[str, Report], bool]:
    """A report on a run's samples for each term, as `reward/NAME`, and one for their sum, as `reward`.

    The second result says whether the run was trained on this very reward.
    """
    folder = RunFolder.open(run)
    samples, is_chat = read_sides(str(folder.part("samples.jsonl"))), folder.command == "learn"
    mix, resources = open_reward(progress, **({"reward": DEFAULT_REWARD} if is_chat else {"run": run}) | settings)
    sides = [_scored(side, moment, mix, progress) for moment, side in samples.items()]
    reports = {"reward": _report(sides, reward_name(mix.terms), resources, progress)}
    for term in progress.track("Judge each reward", mix.terms, len(mix.terms)):
        own = [replace(side, rewards=(-1 if term.weight < 0 else 1) * side.terms[term.name]) for side in sides]
        reports[f"reward/{term.name}"] = _report(own, term.name, resources, progress, with_opinion=False)
    trained = folder.settings(LearnSettings if is_chat else Settings)
    return reports, (trained.reward, trained.critic) == ([term.spec for term in mix.terms], resources.settings.critic)


def _is_text(given: Any) -> bool:
    is_policy = isinstance(given, str | os.PathLike | Policy) or callable(given)
    return isinstance(given, Iterable) and not is_policy and not isinstance(given, Mapping)


def _scored(side: Side, moment: str, mix: Mix, progress: Progress) -> Replies:
    return scored(side, mix, progress, f"Score the replies from {moment} training")


def _refuse_silence(texts: Sequence[str], moment: str) -> None:
    """Anything would be a gain over silence. A local model that training made silent is the verdict's to report."""
    if not any(split_thought(text)[1].strip() for text in texts):
        raise DialogymError(
            f"The policy from {moment} training answered nothing to any of the first {len(texts)} prompts. Check that "
            "it is the right one. If it reasons before it replies, raise max_new_tokens."
        )


def _report(
    sides: Sequence[Replies], reward: str, resources: Resources, progress: Progress, with_opinion: bool = True
) -> Report:
    """A run on a corpus of its own can read that corpus's language."""
    before, after = sides
    if np.isnan(before.rewards + after.rewards).all():
        has_failed = any(side.partner_failed is not None and side.partner_failed.any() for side in sides)
        cause = "The partner failed or the reward gave None" if has_failed else "The reward gave None"
        raise DialogymError(f"{cause} for every prompt, before or after, so nothing can be compared.")
    has_own = not resources.folder.is_starter and resources.folder.has("pretrained/judge")
    report = judge(before, after, reader=Reader(resources) if has_own else None)
    add_opinion(report, resources.named_judge if with_opinion else None, before, after, progress)
    return Report(report, reward=reward)
