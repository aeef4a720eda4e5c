"""The reinforcement learning of a `learn` run: its checks on validation prompts, and the model that it keeps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dialogym.agents import loop
from dialogym.agents.algorithms import CheckedAlgorithm
from dialogym.agents.guards import Guards
from dialogym.agents.imitation import REFERENCE
from dialogym.agents.learner import Learner
from dialogym.agents.rare import MOST_FRUITLESS
from dialogym.agents.settings import LearnSettings
from dialogym.corpus.dialogues import Dialogue
from dialogym.corpus.transcripts import Transcript, mean_reward, rewards_of
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import check_partner, play_held_out
from dialogym.jobs.learn_report import Measured, Reporter
from dialogym.metrics.significance import Estimate
from dialogym.models.turns import Trainable
from dialogym.progress import SILENT, Progress
from dialogym.runs.folder import RunFolder
from dialogym.runs.prompts import Prompts

_MOST_SAMPLES = 8
_MOST_REFERENCES = 64


def measure(
    policy: Trainable,
    conversations: Conversations,
    prompts: Sequence[Dialogue],
    episodes: int,
    settings: LearnSettings,
    progress: Progress = SILENT,
    stage: str = "",
) -> Measured:
    """Each prompt is sampled up to 8 times, to give so many `episodes`, and decoded once."""
    samples = min(math.ceil(episodes / len(prompts)), _MOST_SAMPLES)
    progress.start(stage, len(prompts) * (samples + 1))
    check_partner(sampled := play_held_out(policy, conversations, prompts, samples, settings.seed, progress))
    policy.temperature = 0.0
    check_partner(decoded := play_held_out(policy, conversations, prompts, 1, settings.seed, progress))
    policy.temperature = settings.temperature
    return Measured(sampled, decoded, {})


class Training:
    """Trains `policy` in place, and leaves it with the weights that are kept."""

    def __init__(
        self,
        policy: Trainable,
        conversations: Conversations,
        prompts: Prompts,
        settings: LearnSettings,
        algorithm: CheckedAlgorithm,
    ) -> None:
        self._policy, self._conversations, self._settings = policy, conversations, settings
        if settings.guard or settings.patience:
            train, self._checked = prompts.with_validation(settings.check_queries, conversations.rules.has_own_prompts)
        else:  # the checks choose nothing, so no prompt need be kept from training
            train, self._checked = prompts.train, prompts.held_out[: settings.check_queries]
        self._unseen = len(self._checked) * (len(train) < len(prompts.train))  # too few cannot be divided
        answered = (each for each in train if isinstance(each.extras.get(REFERENCE), str))
        references = [Transcript.of_reply(each, each.extras[REFERENCE]) for each in answered][:_MOST_REFERENCES]
        self._guards = Guards(settings.expect, references) if settings.guard else None
        self._learner = Learner(policy, conversations, train, settings, algorithm, self._guards)
        self._stage = f"Learn by {type(algorithm.algorithm).__name__}"
        weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._choice = loop.Choice(weights, settings.patience, self._spent)
        self._before: list[Transcript] = []

    def run(self, folder: RunFolder, reporter: Reporter, begin: Callable[[], None], log: Progress) -> dict[str, Any]:
        """`begin` is called with the rewards as they were before the first step. Gives the report's entries."""
        settings, choice = self._settings, self._choice

        def check(step: int) -> dict[str, float]:
            if not step:
                begin()
            found = reporter.check(self._before, self._check(step))
            guarded, told = (
                self._guards.prices if self._guards else (),
                zip(found["signs"], found["warnings"], strict=True),
            )
            log.warn([text.partition(" Train again")[0] if name in guarded else text for name, text in told])
            return {f"check/{name}": value for name, value in found["after"].items() if value is not None}

        can_end = settings.patience or settings.token_budget or settings.replays
        loop.train(self._stage, self._learner, check, folder, settings, log, choice if can_end else None)
        if not can_end:  # the checkpoints do not hold the choice
            choice.kept = choice.checked = settings.steps
        kept = choice.summary(settings.steps, self._unseen, self._ending())
        return {"kept": kept, "guards": self._guards.prices if self._guards else {}}

    def _check(self, step: int) -> list[Transcript]:
        given = self._checked, self._settings.check_queries, self._settings
        sampled, decoded, _ = measure(self._policy, self._conversations, *given)
        if not step:
            self._before[:] = sampled + decoded
            if self._guards:
                self._guards.begin(sampled, decoded)
        value = self._guards.value(sampled, decoded) if self._guards else mean_reward(sampled + decoded)
        groups = [*np.repeat(range(len(decoded)), len(sampled) // len(decoded)), *range(len(decoded))]
        self._choice.offer(step, value, Estimate.of_groups(rewards_of(sampled + decoded), np.array(groups)).error)
        return sampled + decoded

    def _spent(self) -> float:
        successes, budget = self._learner.successes, self._settings.token_budget
        if successes and successes.is_searching:
            return successes.fruitless / MOST_FRUITLESS
        return self._learner.spent.tokens / budget if budget else 0

    def _ending(self) -> str:
        """Why it stopped before its last step, unless that was for want of a better model."""
        successes, settings = self._learner.successes, self._settings
        if successes and successes.is_searching:
            return (
                f"all {successes.fruitless:,} episodes got the reward {successes.usual:g}, so there was nothing to "
                "learn from. Try the reward on a reply that should earn it, with `dialogym score`. Then give partial "
                "credit, ask for the behaviour in --system-prompt, or show examples with --imitate"
            )
        if self._choice.is_stale:
            return ""
        return f"it had sampled {settings.token_budget:,} tokens. To train for longer, give --token-budget 0"


def cap_note(played: Sequence[Transcript], cap: int) -> str:
    """What to say at the start, if the cap cuts off more than a tenth of these episodes."""
    is_cut, rewards = np.array([bool(each.cut) for each in played]), rewards_of(played)
    if is_cut.mean() <= 0.1:
        return ""
    cut, whole = (rewards[part & ~np.isnan(rewards)] for part in (is_cut, ~is_cut))
    told = f"The cap of {cap:,} tokens cuts off {is_cut.mean():.0%} of the starting model's replies"
    groups = np.arange(len(cut)), len(cut) + np.arange(len(whole))
    is_blind = len({*cut}) == 1 and len(whole) > 1 and Estimate.of_change(cut, whole, *groups).above_zero(3)
    if is_cut.mean() > 0.75 or is_blind:
        return f"{told}, which hides from the reward how they end. Raise --max-new-tokens, or ask for short replies."
    return f"{told}. Training does not pay those as it pays whole ones."
