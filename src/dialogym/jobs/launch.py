"""How every training command starts, resumes or continues a run: its options, its folder, the lock and the log."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.models.devices import frozen_in, pick_device
from dialogym.plugins import spec_of
from dialogym.processes import by_first
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import display
from dialogym.rewards.mix import Term, parse_terms
from dialogym.runs.critics import check_judge
from dialogym.runs.folder import (
    START,
    RunFolder,
    fresh_path,
    is_out_of_space,
    is_resumed,
    keeping_work,
    require_unused,
    resumed_settings,
)
from dialogym.runs.log import RunLog, check_trackers
from dialogym.settings import CommonSettings, read_config, with_config
from dialogym.trust import remember, trusting, vet

_CODE, _DATA = ("baseline", "algorithm", "partner", "env"), ("prompts", "test_prompts")


@contextmanager
def launch(command: str, options: Mapping[str, Any], progress: Progress | None = None) -> Iterator["Launch"]:
    """`options` has settings, and may have `out`, `resume`, `config`, `trust_code`, `callback` and a user's objects.

    with launch("learn", options, progress) as start:
        settings = start.settings(LearnSettings)
        start.adopt(settings)
        ...  # every check: a new run has nothing on disk yet
        log = start.begin(settings)

    Under `torchrun`, every process makes the same calls, and the first alone shows and writes.
    """
    with (
        nullcontext() if command == "sb3" else processes.joined(),
        display(SILENT if processes.rank() else progress) as shown,
        trusting(options.get("trust_code", False)),
        ExitStack() as held,
    ):
        yield Launch(command, options, shown, held)


def check_training(settings: Any) -> None:
    """What can be wrong with the settings of any command of reinforcement learning."""
    pick_device(settings.device)
    if settings.batch % processes.count():
        raise DialogymError(f"--batch {settings.batch} cannot be shared evenly among {processes.count()} processes.")
    check_judge(settings.judge, settings.critic)


def require_weight(terms: Iterable[Term]) -> None:
    if not any(term.weight for term in terms):
        raise DialogymError("Every reward has weight 0, so there is nothing to train on. Add one with a weight.")


def inherited(source: RunFolder, stored: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `stored` settings of `source` that a run which starts from it takes, since it chose no others."""
    taken = {name: value for name, value in stored.items() if name not in chosen}
    vet(taken, source.path / "config.toml")
    return taken


class Launch:
    def __init__(self, command: str, options: Mapping[str, Any], shown: Progress, held: ExitStack) -> None:
        given = {name: value for name, value in options.items() if value is not None and name != "trust_code"}
        out, resume, config = given.pop("out", None), given.pop("resume", False), given.pop("config", None)
        self._callback = given.pop("callback", None)
        if not (self._callback is None or callable(self._callback)):
            raise DialogymError("callback must be a function, which is given each line of metrics.jsonl as a dict.")
        self._command, self._held, self.display = command, held, shown
        self.objects = {n: given[n] for n in _CODE + _DATA if not isinstance(given.get(n, ""), str | os.PathLike)}
        """The user's own code and data that were passed from Python, and not by name."""
        names = {name: spec_of(own) if name in _CODE else "" for name, own in self.objects.items()}
        self.chosen = with_config(config, given | names)
        """The settings that were given, over those of `config`. Rewards and code stand in it by their names."""
        self._earlier = ""
        path = by_first(lambda: Path(out).expanduser() if out else fresh_path(command))
        self.folder = RunFolder(path)
        self.is_resumed = by_first(lambda: is_resumed(path, resume, bool(out), bool(self.chosen), shown))
        by_first(self._reopen if self.is_resumed else lambda: require_unused(path))
        self.given_terms = {n: parse_terms(self.chosen[n]) for n in ("reward", "turn_reward") if self.chosen.get(n)}
        self.chosen |= {name: [term.spec for term in terms] for name, terms in self.given_terms.items()}

    def settings(self, schema: type[CommonSettings]) -> Any:
        """A new run's are the chosen ones. A resumed run's are its own, and no chosen one may differ from them."""
        return resumed_settings(self.folder, self.chosen, schema) if self.is_resumed else schema.resolve(self.chosen)

    def adopt(self, settings: CommonSettings) -> None:
        """Call this before any reward, partner or judge is opened. `begin` then copies in what the run continues."""
        self._held.enter_context(frozen_in(settings.frozen_precision))
        self._earlier = settings.continue_from

    def option(self, settings: CommonSettings, name: str) -> Any:
        """The object that was given, or else the setting. None if there is neither."""
        return self.objects.get(name, getattr(settings, name) or None)

    def terms(self, settings: CommonSettings, name: str = "reward") -> list[Term]:
        """The rewards that were given, or else those that `settings` name. Each is loaded once."""
        if name not in self.given_terms:
            self.given_terms[name] = parse_terms(getattr(settings, name))
        return self.given_terms[name]

    def begin(self, settings: CommonSettings, fill: Callable[[Path], object] | None = None) -> RunLog:
        """Make a new run's folder, which appears with what `fill` writes, or clear a resumed one of damage."""

        def enter() -> None:
            check_trackers(settings)
            was_there = self.folder.path.exists()
            if self.is_resumed:
                self.folder.set_aside_damage(self.display.note)
            else:
                RunFolder.create(self.folder.path, settings, fill)
                remember(settings.model_dump(), self.folder.path)
                self._hold()
            self._held.enter_context(self._ending_a_failure(was_there))
            if self._earlier and not self.folder.has(START):
                self.folder.copy_from(RunFolder.open(self._earlier), "trained", START)

        by_first(enter)
        return self._held.enter_context(RunLog(self.folder, self.display, settings, self._callback).running())

    @contextmanager
    def _ending_a_failure(self, was_there: bool) -> Iterator[None]:
        """A new run that has trained nothing yet is removed, so that its `--out` can be tried again."""
        try:
            yield
        except Exception as error:
            if not (self.is_resumed or self.folder.has_work or is_out_of_space(error)):
                self.folder.discard(keep_empty=was_there)
            elif isinstance(error, DialogymError) and "--resume" not in str(error):
                error.args = (f"{error} {self.folder.how_to_resume}",)
            raise

    def _reopen(self) -> None:
        path = self.folder.path
        if (command := RunFolder.open(path).command) != self._command:
            raise DialogymError(f"The run in {path} was made by {command}. {self.folder.how_to_resume}")
        self._hold()
        inherited(self.folder, read_config(path / "config.toml"), self.chosen)

    def _hold(self) -> None:
        self._held.enter_context(self.folder.locked())
        self._held.enter_context(keeping_work(self._command, self.folder.path))
