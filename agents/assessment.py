"""Judging a run's agents against their pretrained selves: live on validation queries, and at last on test."""

from typing import Any

from dialogym.agents.cascade import Run, load_trained, starting_agents
from dialogym.agents.evaluation import Evaluation, SkeletonTest
from dialogym.critics.training import measure_critic
from dialogym.envs.cascade_batch import Examples
from dialogym.errors import DialogymError
from dialogym.files import read_json, write_json
from dialogym.models.cascade import Masker
from dialogym.models.devices import seed_stage
from dialogym.reports.pages import Report
from dialogym.rewards.mix import Mix, Watch, trains_on
from dialogym.runs.resources import AnyGenerator
from dialogym.verdict.contrast import Sign
from dialogym.verdict.opinion import add_opinion
from dialogym.verdict.outcome import Outcome
from dialogym.verdict.reader import Reader
from dialogym.verdict.replies import stored
from dialogym.verdict.verdict import LIVE_ERRORS, judge, reward_name
from dialogym.verdict.warnings import cascade_signs

_OTHER_SKELETONS = ("blank", "intact", "random")
_MOST_UNKNOWN = 0.5


def signs_of_outcomes(before: Outcome, after: Outcome, reward: Mix, errors: float = 2) -> list[Sign]:
    trained = [term for term in reward.terms if term.weight]
    query_terms = [term.name for term in trained if term.weight > 0 and "queries" in reward.fields_read[term.name]]
    only_critics = all(trains_on([term], "critic", "match") for term in trained)
    return cascade_signs(before, after, query_terms, only_critics, errors)


def judge_outcomes(before: Outcome, after: Outcome, reward: Mix, reader: Reader, errors: float = 2) -> dict[str, Any]:
    """The verdict that any replies get, with the signs that only a cascade can show."""
    report = judge(before.replies(), after.replies(), errors, reader, signs_of_outcomes(before, after, reward, errors))
    report["change_errors"]["judge"] = after.change(before.judge, after.judge).error
    return report


class _Assessment:
    def __init__(self, run: Run, split: str, queries: int) -> None:
        resources = run.resources
        self._run, self._reward, self._reader = run, Mix(run.terms, resources), Reader(resources)
        self._watch = self._reward.watch = Watch()
        examples = Examples.of(resources.corpus, resources.neighbours, split).sample(queries)
        self._evaluation = Evaluation(examples, self._reward, resources.judge, resources.settings, resources.subwords)


class LiveCheck(_Assessment):
    def __init__(self, run: Run, trained_on: Mix | None = None) -> None:
        """With `trained_on`, the training stops too when that no longer scores what the checks have scored."""
        super().__init__(run, "validation", run.resources.settings.check_queries)
        if trained_on:
            trained_on.watch = self._watch
        self._before: Outcome | None = None
        self.warnings: list[str] = []
        """Those of the last check."""

    def at(self, step: int, masker: Masker, generator: AnyGenerator) -> dict[str, float]:
        """If a check is due after this step, raise its warnings and give its figures. Step 0 comes first."""
        settings = self._run.resources.settings
        if step % settings.check_every and step != settings.steps:
            return {}
        outcome = self._evaluation.outcome(masker, generator, decode=False)
        if not self._watch.has_scored:
            raise DialogymError(
                "The reward gave None for every validation query, so nothing can be measured or learned."
            )
        if self._before:
            self.warnings = judge_outcomes(self._before, outcome, self._reward, self._reader, LIVE_ERRORS)["warnings"]
        self._before = self._before or outcome
        self._run.progress.warn(self.warnings)
        return {f"check/{name}": value for name, value in outcome.figures.items()}


def finish(run: Run) -> Report:
    """The run's report, written now if it has none, with its folder under `"run"`."""
    folder = run.resources.folder
    report = read_json(folder.part("report.json")) if folder.has("report.json") else _FinalReport(run).write()
    return Report(report, run=str(folder.path))


class _FinalReport(_Assessment):
    def __init__(self, run: Run) -> None:
        super().__init__(run, "test", run.resources.settings.test_queries)

    def write(self) -> dict[str, Any]:
        """Judge the agents in the run's `trained` folder, and write `samples.jsonl` and `report.json`."""
        resources, progress, evaluation = self._run.resources, self._run.progress, self._evaluation
        masker, generator = load_trained(resources.folder.part("trained"), resources.device)
        seed_stage(resources.settings.seed, "report")
        evaluation.begin_stage(progress, "Evaluate on test queries", 3 + 3 + len(_OTHER_SKELETONS))
        before = evaluation.outcome(*starting_agents(resources))
        after = evaluation.outcome(masker, generator)
        skeleton_use = self._skeleton_use(generator, after)
        report = judge_outcomes(before, after, self._reward, self._reader) | {
            "reward": reward_name(self._reward.terms),
            "queries": len(evaluation.examples),
            "corpus": resources.corpus.counts,
            "skeleton": self._skeleton(masker),
            "critic": measure_critic(
                resources.critic, resources.corpus, evaluation.examples.rows[:, 0].tolist(), before.sampled
            ),
            "skeleton_use": skeleton_use,
        }
        progress.advance()
        add_opinion(report, resources.named_judge, before.replies(), after.replies(), progress)
        queries = map(resources.corpus.query, evaluation.examples.rows[:, 0].tolist())
        if (unknown := resources.corpus.vocabulary.unknown_share(queries)) > _MOST_UNKNOWN:
            reason = f"The models cannot read these queries: {unknown:.0%} of their words are unknown to them."
            report |= {"verdict": "unknown", "reason": f"{reason} Pretrain on this corpus, by --from-scratch."}
        resources.folder.write_samples(self._samples(before, after))
        write_json(resources.folder.path / "report.json", report)
        return report

    def _skeleton(self, trained: Masker) -> dict[str, Any]:
        resources = self._run.resources
        if not (test := SkeletonTest.of_run(resources)):
            return dict.fromkeys(("precision", "recall", "f1", "accuracy", "f1_after", "rule_f1")) | {"quadruples": 0}
        others = {"f1_after": test.of(trained)["f1"], "rule_f1": test.of_rule()["f1"], "quadruples": test.quadruples}
        return test.of(resources.masker) | others

    def _skeleton_use(self, generator: AnyGenerator, own: Outcome) -> dict[str, dict[str, float]]:
        """`gap` is the reward with the masker's own skeletons less the reward with the others."""
        use = {"own": {"reward": own.figures["reward"], "error": own.figures["reward_error"]}}
        for skeletons in _OTHER_SKELETONS:
            rewards = self._evaluation.rewards_with(skeletons, generator, own.figures["keep_share"])
            level, gap = map(self._evaluation.estimate, (rewards, own.rewards - rewards))
            use[skeletons] = {"reward": level.mean, "error": level.error, "gap": gap.mean, "gap_error": gap.error}
        return use

    def _samples(self, before: Outcome, after: Outcome) -> list[dict[str, Any]]:
        examples = self._evaluation.examples
        columns = examples.rows[:, 0].tolist(), before.decoded, after.decoded
        return [
            {
                "context": examples.corpus.context(pair),
                **{field: text for field, text in late.items() if field != "response"},
                "skeleton_before": early["skeleton"],
                "before": early["response"],
                "after": late["response"],
                "reward_before": stored(before.decoded_rewards[place]),
                "reward_after": stored(after.decoded_rewards[place]),
                "sampled_reward_after": stored(after.rewards[place]),
                **after.prompts[place].extras,
            }
            for place, (pair, early, late) in enumerate(zip(*columns, strict=True))
        ]
