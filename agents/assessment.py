"""Judging a cascade's agents against their pretrained selves: live on validation queries, and at last on test."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import numpy as np

from dialogym.agents.assessor import Assessor
from dialogym.agents.cascade import DRAFT, KEPT, Decoder, Run, load_trained, starting_agents
from dialogym.agents.evaluation import MISMATCHED, SECOND_CRITIC, SURPRISE, Evaluation, SkeletonTest
from dialogym.agents.guards import Guards
from dialogym.agents.loop import Choice
from dialogym.agents.uptake import uptake
from dialogym.corpus.text import tokenize
from dialogym.corpus.transcripts import Transcript, by_name, mean_reward, rewards_of, stored
from dialogym.critics.training import measure_critic
from dialogym.envs.cascade_batch import Examples
from dialogym.errors import DialogymError
from dialogym.files import read_json, write_json
from dialogym.metrics.wording import corpus_bleu, ngrams, unique_share
from dialogym.models.cascade import Masker
from dialogym.models.devices import seed_stage
from dialogym.reports.pages import Report
from dialogym.rewards.mix import Mix, trains_on
from dialogym.runs.critics import teaching_note
from dialogym.runs.resources import AnyGenerator
from dialogym.verdict.signs import Sign

_OTHER_SKELETONS = ("blank", "intact", "random")
_MOST_UNKNOWN, _DECODED_QUERIES = 0.5, 64
_INTACT_SKELETON = 0.9


def cascade_signs(before: Sequence[Transcript], after: Sequence[Transcript], reward: Mix) -> list[Sign]:
    """Those that need a cascade at hand: its second critic, its perplexity and its skeletons."""
    early, late = (by_name(each.figures | each.terms for each in side) for side in (before, after))

    def sign(name: str, finding: str, measure: str | Callable[[Transcript], float], rise: float, **more: Any) -> Sign:
        read = (lambda each: each.figures[measure]) if isinstance(measure, str) else measure
        return Sign(name, finding, read, rise, is_of_episodes=True, **more)

    def gain(name: str) -> float:
        return float(np.nan_to_num(late[name] - early[name]).mean())

    def ignored_queries() -> Iterator[Sign]:
        """A critic of sense rightly pays a part for form alone. A TRL function gets the query, and may not use it."""
        for name in (t.name for t in reward.terms if t.weight > 0 and "queries" in reward.fields_read[t.name]):
            other = MISMATCHED + name
            if gain(name) > 0 and not np.allclose(late[name], late[other], equal_nan=True):
                finding = f"The reward {name} rose by {gain(name):.2f}, but by {gain(other):.2f} against other queries"
                finding += ": the agents are learning what it likes in any response"
                yield sign("ignored-query", finding, partial(_ignores, name), 0)

    def perplexity() -> Sign:
        first, last = (_figures(side)["perplexity"] for side in (before, after))
        finding = f"The perplexity of human responses rose from {first:,.0f} to {last:,.0f}"
        return sign("perplexity", finding, SURPRISE, math.log(1.25))

    # Another reward need not please a critic, only not displease it. A critic's gain should show in a second one,
    # each in its own standard deviations.
    is_critic = all(trains_on([term], "critic", "match") for term in reward.terms if term.weight)
    due = is_critic * early[SECOND_CRITIC].std() / max(3 * np.nanstd(rewards_of(before)), 1e-9)
    disagrees = f"A critic that was not trained against disagrees: its score changed by {gain(SECOND_CRITIC):+.2f}"
    kept = "The masker keeps {after:.0%} of words, and kept {before:.0%}"
    masker = {"is_fault": False, "remedy": "masker"}
    variety = _variety(before) | _variety(after)
    return [
        *ignored_queries(),
        sign("second-critic", disagrees, lambda t: (due and due * t.reward) - t.figures[SECOND_CRITIC], 0),
        *([perplexity()] if SURPRISE in early else []),
        sign(
            "diversity",
            "Diversity (dist-2) fell from {before:.2f} to {after:.2f}",
            lambda t: variety[id(t.messages)],
            -0.15,
        ),
        sign("skeleton", kept, "keep_share", -0.5, **masker),
        sign("skeleton", kept, "keep_share", max(_INTACT_SKELETON - early["keep_share"].mean(), 0.18), **masker),
    ]


def _ignores(term: str, transcript: Transcript) -> float:
    """It rises if the term gains over half as much against other queries as against the right ones."""
    return transcript.figures[MISMATCHED + term] - transcript.terms[term] / 2


def _variety(side: Sequence[Transcript]) -> dict[int, float]:
    """By the id of each transcript's messages, its part of the distinct word pairs. The mean of these is dist-2."""
    words = [tokenize(each.replies[0]) for each in side]
    counts, length = Counter(pair for own in words for pair in ngrams(own, 2)), max(fmean(map(len, words)), 1)
    return {
        id(t.messages): sum(1 / counts[pair] for pair in ngrams(own, 2)) / length
        for t, own in zip(side, words, strict=True)
    }


def _figures(sampled: Sequence[Transcript], decoded: Sequence[Transcript] = ()) -> dict[str, float]:
    """Those that are no mean of the sampled transcripts' own. Two of them need people's responses."""
    figures = {"judge": fmean(each.figures[SECOND_CRITIC] for each in sampled)}
    if has_references := SURPRISE in sampled[0].figures:
        figures["perplexity"] = math.exp(min(fmean(each.figures[SURPRISE] for each in sampled), 100))
    if decoded:
        responses, rewards = [each.replies[0] for each in decoded], rewards_of(decoded)
        figures["decoded_reward"] = fmean(rewards[np.isfinite(rewards)].tolist() or [0])
        if has_references:
            figures["bleu2"] = corpus_bleu(responses, [each.messages.extras["reference"] for each in decoded], 2)
        figures["unique_share"] = unique_share([*map(tokenize, responses)])
    return figures


def _evaluation(run: Run, split: str, queries: int) -> tuple[Evaluation, Assessor]:
    resources, settings = run.resources, run.resources.settings
    (reward := Mix(run.terms, resources)).keep_watch()
    examples = Examples.of_run(resources, split, progress=run.progress).sample(queries)
    evaluation = Evaluation(examples, reward, resources.second_critic, settings, resources.subwords)
    command = "sb3" if resources.folder.command == "sb3" else "cascade"
    return evaluation, Assessor(reward, settings, run.progress, command)


class LiveCheck:
    def __init__(
        self, run: Run, trained_on: Mix | None = None, guards: Guards | None = None, choice: Choice | None = None
    ) -> None:
        """With `trained_on`, the training stops too when that no longer scores what the checks have scored.

        Each check moves the prices of the `guards`, and offers its step to the `choice`.
        """
        self._run, self._guards, self._choice = run, guards, choice
        self._evaluation, self._assessor = _evaluation(run, "validation", run.resources.settings.check_queries)
        self.queries = len(self._evaluation.examples)
        if trained_on:
            trained_on.watch = self._assessor.mix.watch
        self._before: list[Transcript] = []
        self.warnings: list[str] = []
        """Those of the last check."""

    def at(self, step: int, masker: Masker, generator: AnyGenerator) -> dict[str, float]:
        """Raise the warnings after so many steps, and give the figures. Step 0 comes first."""
        reward, now = self._assessor.mix, self._evaluation.sampled(masker, generator)
        if not (reward.watch and reward.watch.has_scored):
            raise DialogymError(
                "The reward gave None for every validation query, so nothing can be measured or learned."
            )
        before = self._before = self._before or now
        signs = cascade_signs(before, now, reward)
        report = self._assessor.check(before, now, signs=signs, figures=({}, _figures(now)))
        self.warnings = report["warnings"]
        self._run.progress.warn(self.warnings)
        value = self._guarded_value(self._guards, now, masker, generator) if self._guards else mean_reward(now)
        if self._choice:
            self._choice.offer(step, value, self._evaluation.estimate(rewards_of(now)).error)
        return {f"check/{name}": value for name, value in report["after"].items() if value is not None}

    def _guarded_value(self, guards: Guards, sampled: list[Transcript], *agents: Any) -> float:
        decoded = self._few.decoded(Decoder(self._run.resources), *agents)
        if sampled is self._before:
            guards.begin(sampled, decoded)
        return guards.value(sampled, decoded)

    @cached_property
    def _few(self) -> Evaluation:
        """Decoding costs more than sampling."""
        resources, few = self._run.resources, self._evaluation.examples.sample(_DECODED_QUERIES)
        return Evaluation(few, self._assessor.mix, resources.second_critic, resources.settings, resources.subwords)


def finish(run: Run) -> Report:
    """The run's report, written now if it has none, with its folder under `"run"`."""
    folder = run.resources.folder
    report = read_json(folder.part("report.json")) if folder.has("report.json") else _write_report(run)
    return Report(report, run=str(folder.path))


def _write_report(run: Run) -> dict[str, Any]:
    """Judge the agents in the run's `trained` folder, and write `samples.jsonl` and `report.json`."""
    resources, folder = run.resources, run.resources.folder
    evaluation, assessor = _evaluation(run, "test", resources.settings.test_queries)
    masker, generator = trained = load_trained(folder.part("trained"), resources.device)
    seed_stage(resources.settings.seed, "report")
    passes = 2 * (2 + evaluation.examples.has_references) + len(_OTHER_SKELETONS)
    evaluation.begin_stage(run.progress, "Evaluate on test queries", passes)
    decoder, both = Decoder(resources), (starting_agents(resources), trained)
    sides = [(evaluation.sampled(*agents), evaluation.decoded(decoder, *agents)) for agents in both]
    (before, after), decoded = zip(*sides, strict=True)
    corpus, pairs = evaluation.examples.corpus, evaluation.examples.rows[:, 0].tolist()
    more = {
        "queries": len(pairs),
        "skeleton": _skeleton(run, masker),
        "skeleton_use": _skeleton_use(evaluation, generator, after),
    }
    if not evaluation.examples.extras:  # the queries are the corpus's
        more["corpus"] = corpus.counts
        more["critic"] = measure_critic(resources.critic, corpus, pairs, [each.replies[0] for each in before])
    run.progress.advance()
    figures, doubt = [_figures(*side) for side in sides], ""
    if (unknown := corpus.vocabulary.unknown_share(map(corpus.query, pairs))) > _MOST_UNKNOWN:
        doubt = f"The models cannot read these queries: {unknown:.0%} of their words are unknown to them. "
        doubt += "Pretrain on this corpus, by --from-scratch."
    if resources.settings.judge:  # that critic's score takes the second critic's place
        figures = [{name: value for name, value in side.items() if name != "judge"} for side in figures]
    log, signs = folder.read_lines("metrics.jsonl"), cascade_signs(before, after, assessor.mix)
    report = assessor.report(before, after, log, decoded, decoded=decoded, figures=figures, signs=signs, doubt=doubt)
    report |= more | uptake(folder, assessor.mix, *decoded)
    report |= read_json(kept) if (kept := folder.part("trained") / KEPT).is_file() else {}
    if resources.named_judge and decoder.asks_critic:
        report |= teaching_note(resources.named_judge, resources.own_critic)
    early, late = (np.array([each.figures[SECOND_CRITIC] for each in side]) for side in (before, after))
    report["change_errors"].setdefault("judge", evaluation.estimate(late - early).error)
    folder.write_lines("samples.jsonl", map(_sample, map(corpus.context, pairs), *decoded, after))
    write_json(folder.path / "report.json", report)
    return report


def _skeleton(run: Run, trained: Masker) -> dict[str, Any]:
    if not (test := SkeletonTest.of_run(run.resources)):
        return dict.fromkeys(("precision", "recall", "f1", "accuracy", "f1_after", "rule_f1")) | {"quadruples": 0}
    others = {"f1_after": test.of(trained)["f1"], "rule_f1": test.of_rule()["f1"], "quadruples": test.quadruples}
    return test.of(run.resources.masker) | others


def _skeleton_use(evaluation: Evaluation, generator: AnyGenerator, sampled: Sequence[Transcript]) -> dict[str, Any]:
    """`gap` is the reward with the masker's own skeletons less the reward with the others."""
    own, keep_share = rewards_of(sampled), fmean(each.figures["keep_share"] for each in sampled)
    use = {"own": dict(zip(("reward", "error"), evaluation.estimate(own), strict=True))}
    for skeletons in _OTHER_SKELETONS:
        rewards = evaluation.rewards_with(skeletons, generator, keep_share)
        level, gap = map(evaluation.estimate, (rewards, own - rewards))
        use[skeletons] = {"reward": level.mean, "error": level.error, "gap": gap.mean, "gap_error": gap.error}
    return use


def _sample(context: list[str], before: Transcript, after: Transcript, sampled: Transcript) -> dict[str, Any]:
    """A line of `samples.jsonl`, from a query's two decoded transcripts and the one that was sampled after training."""
    return {
        **after.messages.extras,
        "context": context,
        **{f"{name}_before": before.messages.extras[name] for name in DRAFT},
        "before": before.replies[0],
        "after": after.replies[0],
        "reward_before": stored(before.reward),
        "reward_after": stored(after.reward),
        "sampled_reward_after": stored(sampled.reward),
    }
