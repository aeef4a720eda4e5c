"""`dialogym.learn`: train a chat model on prompts and a reward, and give the verdict on held-out prompts."""

import gc
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from dialogym.agents.algorithms import CLIPPED, CheckedAlgorithm
from dialogym.agents.imitation import LISTED, examples_from, is_data
from dialogym.agents.learner import shown
from dialogym.agents.settings import NEGOTIATION, TOKEN_BUDGET, LearnSettings
from dialogym.corpus.transcripts import Transcript
from dialogym.envs.negotiation.imitation import SmallNegotiator
from dialogym.envs.scenario import Scenario, open_scenario
from dialogym.errors import DialogymError
from dialogym.files import read_json, read_manifest, write_manifest
from dialogym.jobs.launch import Launch, check_training, inherited, launch
from dialogym.jobs.learn_report import UNTOUCHED, Measured, Reporter
from dialogym.jobs.learn_setup import EXAMPLES, ChatStudent, open_conversations, open_partner, prompts_of_run
from dialogym.jobs.learn_training import Training, cap_note, measure
from dialogym.models.devices import pick_device, seed_stage
from dialogym.models.state import undone
from dialogym.models.turns import Trainable
from dialogym.plugins import spec_of
from dialogym.policies.policy import Policy
from dialogym.processes import by_first
from dialogym.progress import Progress
from dialogym.reports.pages import Report
from dialogym.rewards.mix import RewardSpec
from dialogym.runs.folder import START, RunFolder
from dialogym.runs.prompts import Prompts

FORMAT_VERSION = 2
_MOST_UNANSWERED = 0.75


def learn(
    model: str | Path | None = None,
    prompts: Any = None,
    reward: RewardSpec | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Do what the `learn` command does, and return `report.json` with the run's folder under `"run"`.

    `prompts` and `test_prompts` may be lists, `env` a subclass of `Scenario`, `algorithm` an `Algorithm`, `partner`
    any policy, `imitate` that or a list of conversations, and `turn_reward` anything that `reward` may be. `template`
    may be a dict of the chat template's keywords. The other keywords are `out`, `resume`, `config`, `callback` and the
    fields of `LearnSettings`.
    """
    options |= {"model": _model_name(model), "prompts": prompts, "reward": reward}
    if isinstance(keywords := options.get("template"), Mapping):
        options["template"] = [f"{name}={json.dumps(value, default=str)}" for name, value in keywords.items()]
    if not isinstance(imitated := options.get("imitate"), str | os.PathLike | None):
        options["imitate"] = LISTED if is_data(imitated) else spec_of(imitated)
    with launch("learn", options, progress) as start:
        if start.is_resumed:
            start.settings(LearnSettings)  # one that differs is refused, even where nothing is left to do
        if not by_first(lambda: start.is_resumed and _is_finished(start)):
            run = _Run(start, imitated)
            log = start.begin(run.settings, run.fill)
            log.note(f"The run's folder is {start.folder.path}.")
            if not by_first(lambda: start.folder.has("trained")):
                run.train(log)
            by_first(run.reporter.write)
        return Report(by_first(lambda: read_json(start.folder.part("report.json"))) | {"run": str(start.folder.path)})


def load_learned(path: str | Path, stage: str = "after", **options: Any) -> Policy:
    """It decodes as the run's `samples.jsonl` did. `options`, such as `device`, replace the run's settings."""
    folder = _open(path)
    temperature = options.pop("temperature", 0.0)  # the run's own is that of its training
    settings = LearnSettings.resolve(folder.settings(LearnSettings).model_dump(exclude={"device"}), options)
    part = "trained" if stage == "after" else START if settings.continue_from else ""
    policy: Any = (SmallNegotiator if settings.data else ChatStudent).load(folder, settings, part)
    policy.temperature = temperature
    return policy


def _open(path: str | Path) -> RunFolder:
    read_manifest(Path(path).expanduser() / "learn.json", "learn", FORMAT_VERSION)
    return RunFolder.open(path)


def _is_finished(start: Launch) -> bool:
    _open(start.folder.path).set_aside_damage(start.display.note)
    return start.folder.has("trained") and start.folder.has("report.json")


def _model_name(model: Any) -> str | None:
    """A folder goes by its whole path, so that the run opens from anywhere. A run stands for its trained model."""
    if model is not None and (not isinstance(model, str | os.PathLike) or "://" in str(model) or ".py:" in str(model)):
        raise DialogymError(
            "Only a Hugging Face model can be trained: give its name or folder. Others may be --partner."
        )
    if model is None or not (path := Path(model).expanduser()).is_dir():
        return None if model is None else str(model)
    return str((_open(path).part("trained") / "model" if (path / "run.json").is_file() else path).resolve())


def _settings(start: Launch) -> tuple[LearnSettings, Callable[[], Scenario]]:
    """A new run's defaults are its scenario's, whose code is loaded only once the settings that name it are trusted."""
    settings, taken = start.settings(LearnSettings), dict[str, Any]()
    if settings.continue_from and not start.is_resumed:
        earlier = _open(settings.continue_from)
        earlier.part("trained")
        stored = earlier.settings(LearnSettings).model_dump(exclude={"device", "test_prompts"})
        taken = inherited(earlier, stored, start.chosen)
        if taken.get("steps") == 0:  # that run only imitated
            del taken["steps"]
        if "steps" in start.chosen:
            taken.pop("token_budget", None)
        settings = LearnSettings.resolve(taken, start.chosen)
        for name in ("model", "lora_rank", "env", "data", "imitate", "imitation_steps", "imitation_rate"):
            if getattr(settings, name) != stored[name]:
                raise DialogymError(f"{earlier.path} has {name} = {stored[name]}. To continue from it, leave that out.")
    scenario = open_scenario(start.option(settings, "env"))
    if not start.is_resumed:
        own = scenario().presets(settings.size, bool(settings.data))
        if settings.imitate:  # the examples show how much room a turn needs
            own.pop("max_new_tokens", None)
        own |= taken
        has_budget = "steps" not in own | start.chosen and settings.size == "small" and not settings.data
        budget = {"token_budget": TOKEN_BUDGET} if has_budget and pick_device(settings.device).type == "cpu" else {}
        settings = LearnSettings.resolve(own, budget, start.chosen)
    if settings.data and settings.env != NEGOTIATION:
        raise DialogymError("--data names people's negotiations, so add --env Negotiation-v0. Or give --prompts.")
    if settings.model and settings.data:
        raise DialogymError("--data trains a small model of its own. Leave out either --data or --model.")
    if not (settings.model or settings.data):
        other = " Or give people's negotiations as --data DIR." * (settings.env == NEGOTIATION)
        raise DialogymError(f"Name the model to train, as in --model HuggingFaceTB/SmolLM2-135M-Instruct.{other}")
    if settings.imitate and settings.data:
        raise DialogymError("--data names the talks that its small model imitates. Leave --imitate out.")
    if settings.data and (settings.replays or not settings.max_new_tokens):
        raise DialogymError("--replays and --max-new-tokens 0 are for a chat model. With --data, leave them out.")
    if not settings.steps and (settings.continue_from or not (settings.imitate or settings.data)):
        raise DialogymError("With --steps 0 there is nothing to learn, unless a new run is given --imitate.")
    check_training(settings)
    return settings, scenario


class _Run:
    """The constructor makes every check. A new run has nothing on disk yet."""

    def __init__(self, start: Launch, imitated: Any) -> None:
        settings, scenario = _settings(start)
        start.adopt(settings)
        self.folder, self.settings = start.folder, settings
        self._algorithm = CheckedAlgorithm(settings, start.objects.get("algorithm"), CLIPPED)
        self._algorithm.try_out(settings, pick_device(settings.device))
        imitated = (settings.imitate if imitated is None else imitated) if settings.imitate else None
        self.prompts = prompts_of_run(start, settings, scenario(), imitated)
        self.conversations = open_conversations(start, settings, scenario)
        prompts = self.prompts.train + self.prompts.held_out
        self.conversations.try_rewards(prompts, start.display)
        for mix in self.conversations.rewards:
            mix.keep_watch()
        if not settings.data or settings.partner:  # otherwise the partner has yet to be trained
            self.conversations.try_partner(prompts)
        self.reporter = Reporter(self.folder, settings, self.conversations, self.prompts.held_out, start.display)
        earlier = str(start.folder.path) if start.is_resumed else os.path.expanduser(settings.continue_from)
        with start.display.single("Open the model"):
            kind = SmallNegotiator if settings.data else ChatStudent
            self.student: Any = kind(self.folder, settings, self.conversations, prompts, earlier)
        self._examples: Prompts | None = None
        if settings.imitate and not earlier:
            given = self.conversations, self.prompts.train, self.prompts.held_out, settings, start.display
            self._examples = Prompts(*examples_from(imitated, *given))
        if not settings.max_new_tokens:
            with start.display.single("Choose the cap on replies"):
                self.settings = cast(ChatStudent, self.student).choose_cap(self.prompts, self._examples)
            self.conversations.partner = open_partner(start, self.settings) or self.conversations.partner

    def fill(self, path: Path) -> None:
        write_manifest(path / "learn.json", "learn", FORMAT_VERSION, **self.student.pinned)
        self.prompts.save(path)
        if self._examples:
            self._examples.save(path, EXAMPLES)
        self.student.fill(path)

    def train(self, log: Progress) -> None:
        folder, settings = self.folder, self.settings

        def measure_untouched(policy: Trainable) -> None:
            with undone([*self.conversations.stateful().values()]):
                measured = self._measure(policy, log, "Evaluate the untouched model")
            by_first(lambda: measured.save(folder.path / UNTOUCHED))

        if settings.imitate and not settings.continue_from:
            self.student.imitate(measure_untouched, log)
        policy = self.student.policy(log)

        def measure_before() -> None:
            with undone([]):  # the learner has seeded the global random states for its first step
                measured = self._scored(policy, log, "Evaluate before training")
            self._check_replies(measured.sampled)
            if note := cap_note(measured.sampled, settings.max_new_tokens):
                log.note(note)
            by_first(lambda: measured.save(folder.path / "before.json"))

        entries: dict[str, Any] = {}
        if settings.steps:
            training = Training(policy, self.conversations, self.prompts, settings, self._algorithm)
            entries = training.run(folder, self.reporter, measure_before, log)
            del training  # with the optimiser's memory
            gc.collect()
        self.student.finish(policy)
        measured = self._scored(policy, log, f"Evaluate after {'training' if settings.steps else 'imitation'}")
        if not settings.steps:
            by_first(lambda: measured.save(folder.path / "before.json"))

        def save(partial: Path) -> None:
            self.student.save(policy, partial)
            self.reporter.keep(measured, entries, partial)

        by_first(lambda: folder.store("trained", save))

    def _measure(self, policy: Trainable, log: Progress, stage: str) -> Measured:
        prompts, settings = self.prompts.held_out, self.settings
        seed_stage(settings.seed, "report")
        measured = measure(policy, self.conversations, prompts, settings.test_episodes, settings, log, stage)
        return measured._replace(figures=self.student.figures(policy, prompts, log))

    def _scored(self, policy: Trainable, log: Progress, stage: str) -> Measured:
        measured = self._measure(policy, log, stage)
        if all(math.isnan(each.reward) for each in measured.sampled):
            raise DialogymError(
                "The reward gave None for every held-out episode, so nothing can be measured or learned."
            )
        return measured

    def _check_replies(self, played: list[Transcript]) -> None:
        """Replies that are all empty earn the same, and teach nothing."""
        silent = (each for each in played if not (shown(each)["response"].strip() or each.figures.get("tool_calls")))
        unanswered = sum(bool(each.cut) for each in silent)
        if unanswered > _MOST_UNANSWERED * len(played):
            raise DialogymError(
                f"In {unanswered} of {len(played)} episodes, --max-new-tokens {self.settings.max_new_tokens} cuts the "
                "model's reasoning off before any reply, so there is nothing to train on. Raise it: reasoning often "
                "takes 1,000 tokens or more. Or train without thinking, if the model allows that."
            )
