"""What every training command does with its folder: `--out`, `--resume`, `--config`, the lock and the log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from dialogym import processes
from dialogym.errors import DialogymError
from dialogym.processes import by_first
from dialogym.progress import SILENT, Progress
from dialogym.reports.display import display
from dialogym.rewards.mix import Term, parse_terms
from dialogym.runs.folder import (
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


@contextmanager
def launch(command: str, options: Mapping[str, Any], progress: Progress | None = None) -> Iterator["Launch"]:
    """`options` has settings, and may have `out`, `resume`, `config`, `trust_code`, `callback` and reward callables.

    with launch("learn", options, progress) as start:
        settings = start.settings(LearnSettings)
        ...  # every check: a new run has nothing on disk yet
        log = start.begin(settings)
        for step in log.steps("Learn", settings.steps, state):
            ...

    Under `torchrun`, every process makes the same calls, and the first alone shows and writes.
    """
    with (
        nullcontext() if command == "sb3" else processes.joined(),
        display(SILENT if processes.rank() else progress) as shown,
        trusting(options.get("trust_code", False)),
        ExitStack() as held,
    ):
        yield Launch(command, options, shown, held)


class Launch:
    def __init__(self, command: str, options: Mapping[str, Any], shown: Progress, held: ExitStack) -> None:
        given = {name: value for name, value in options.items() if value is not None and name != "trust_code"}
        out, resume, config = given.pop("out", None), given.pop("resume", False), given.pop("config", None)
        self._callback = given.pop("callback", None)
        if not (self._callback is None or callable(self._callback)):
            raise DialogymError("callback must be a function, which is given each line of metrics.jsonl as a dict.")
        self._command, self._held, self.display = command, held, shown
        self.chosen = with_config(config, given)
        """The settings that were given, over those of `config`. Rewards stand in it by their names."""
        path = by_first(lambda: Path(out).expanduser() if out else fresh_path(command))
        self.folder = RunFolder(path)
        self.is_resumed = by_first(lambda: is_resumed(path, resume, bool(out), bool(self.chosen), shown))
        by_first(self._reopen if self.is_resumed else lambda: require_unused(path))
        self.given_terms = parse_terms(self.chosen["reward"]) if self.chosen.get("reward") else []
        if self.given_terms:
            self.chosen["reward"] = [term.spec for term in self.given_terms]

    def settings(self, schema: type[CommonSettings]) -> Any:
        """A new run's are the chosen ones. A resumed run's are its own, and no chosen one may differ from them."""
        return resumed_settings(self.folder, self.chosen, schema) if self.is_resumed else schema.resolve(self.chosen)

    def vet(self, stored: Mapping[str, Any], source: Path) -> None:
        """Call this before anything that a file's settings name is run or asked."""
        vet({name: value for name, value in stored.items() if name not in self.chosen}, source)

    def terms(self, settings: Any) -> list[Term]:
        """The rewards that were given, or else those that `settings` name. Each is loaded once."""
        self.given_terms = self.given_terms or parse_terms(settings.reward)
        return self.given_terms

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
        self.vet(read_config(path / "config.toml"), path / "config.toml")

    def _hold(self) -> None:
        self._held.enter_context(self.folder.locked())
        self._held.enter_context(keeping_work(self._command, self.folder.path))
