"""`learn`'s trainer against TRL's GRPOTrainer, with the same model, precision, LoRA, prompts, reward and budgets."""

import re
from typing import Any

import numpy as np

from dialogym.agents.learner import Learner
from dialogym.agents.settings import LearnSettings
from dialogym.benchmarks.arithmetic import counting, now, peak
from dialogym.benchmarks.trl_race import WARM_UP, time_trl
from dialogym.corpus.dialogues import Dialogue, as_dialogue
from dialogym.corpus.transcripts import rewards_of
from dialogym.envs.chat import Chat
from dialogym.envs.conversations import Conversations
from dialogym.envs.rollout import play_held_out
from dialogym.metrics.significance import Estimate
from dialogym.models.chat import ChatModel
from dialogym.models.devices import seed_stage
from dialogym.models.language import add_lora
from dialogym.progress import Progress
from dialogym.rewards.episodes import Episodes
from dialogym.rewards.mix import Mix, RewardSpec
from dialogym.rewards.trl import to_trl
from dialogym.runs.resources import Resources


def one_question(episodes: Episodes) -> list[bool]:
    return [bool(re.fullmatch(r"[^.!?\n]+\?", text)) for text in episodes.responses]


def race(resources: Resources, settings: LearnSettings, reward: RewardSpec, progress: Progress) -> dict[str, Any]:
    """Each side trains for `settings.steps` on the corpus's queries. Its first steps and the checks are not timed."""
    train, held_out = (_prompts(resources, split, n) for split, n in (("train", 150), ("test", settings.test_episodes)))
    talks = Conversations(Chat, Mix(reward, resources))

    def opened(lora_rank: int | None = None) -> ChatModel:
        seed_stage(settings.seed, "lora")
        given = settings.precision, settings.max_new_tokens, settings.temperature, lora_rank
        return ChatModel.open(settings.model, resources.device, *given)

    def rewards(policy: ChatModel, stage: str) -> np.ndarray:
        progress.start(stage, len(held_out))
        return rewards_of(play_held_out(policy, talks, held_out, 1, 0, progress))

    before, results = rewards(opened(), "Evaluate before training"), {}
    for name, run, lora_rank in (("ours", _ours, settings.lora_rank), ("trl", _theirs, None)):
        policy = opened(lora_rank)
        ends, tokens, more = run(policy, talks, train, settings, progress)
        gains = rewards(policy, "Evaluate after training") - before
        gain, seconds = Estimate.of(gains[~np.isnan(gains)]), ends[-1] - ends[WARM_UP - 1]
        speed = (settings.steps - WARM_UP) * settings.batch * settings.samples / seconds
        results[name] = {"episodes_a_second": speed, "tokens": tokens, "gain": gain.mean, "error": gain.error} | more
        del policy
    ratio = results["ours"]["episodes_a_second"] / results["trl"]["episodes_a_second"]
    return results | {"ratio": ratio, "model": settings.model, "steps": settings.steps}


def _prompts(resources: Resources, split: str, count: int) -> list[Dialogue]:
    corpus = resources.corpus
    pairs = np.random.default_rng(0).permutation(corpus.split(split))[:count]
    return [as_dialogue(corpus.query(int(pair))) for pair in pairs]


def _ours(
    policy: ChatModel, talks: Conversations, prompts: list[Dialogue], settings: LearnSettings, progress: Progress
) -> tuple[list[float], int, dict[str, float]]:
    """When each step ended, the tokens that the timed ones generated, and more figures."""
    learner, device, steps = Learner(policy, talks, prompts, settings), policy.model.device, []
    with counting(policy.model) as counts:
        for _ in progress.track("Time our trainer", range(settings.steps), settings.steps):
            tied = learner.step()["tied_groups"]
            steps.append((now(device), sum(len(each.turns[0].ids) for each in learner.played), sum(counts), tied))
            counts.clear()
    ends, tokens, operations, ties = map(list, zip(*steps, strict=True))
    most, rate = peak(device, settings.precision), sum(operations[WARM_UP:]) / (ends[-1] - ends[WARM_UP - 1])
    figures = {"peak_gflops": most / 1e9, "share_of_peak": rate / most, "tied_groups": float(np.mean(ties[WARM_UP:]))}
    return ends, sum(tokens[WARM_UP:]), figures


def _theirs(
    policy: ChatModel, talks: Conversations, prompts: list[Dialogue], settings: LearnSettings, progress: Progress
) -> tuple[list[float], int, dict[str, float]]:
    """TRL trains LoRA weights as peft makes them, inside the policy's model."""
    tokens, score = [], to_trl(talks.reward)

    def reward(completion_ids: list[list[int]], **given: Any) -> Any:
        tokens.append(sum(map(len, completion_ids)))
        return score(completion_ids=completion_ids, **given)

    own = {"max_completion_length": settings.max_new_tokens, "beta": settings.anchor, "learning_rate": settings.rate}
    data, model = {"prompt": [*map(list, prompts)]}, add_lora(policy.model, settings.lora_rank)
    ends = time_trl("GRPO", model, policy.template.tokenizer, reward, data, settings, progress, **own)
    return ends, sum(tokens[WARM_UP:]), {}
