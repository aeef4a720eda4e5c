"""What the commands share: flags made from the settings, and the ending of a user's mistake."""

import argparse
import ctypes
import functools
import io
import os
import platform
import re
import sys
import textwrap
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from dialogym import settings
from dialogym.errors import DialogymError, fit_to_show
from dialogym.reports.tables import print_report
from dialogym.reports.terminal import one_line
from dialogym.rewards.registry import known_rewards
from dialogym.trust import TRUSTING, trusting

Main = Callable[[Sequence[str] | None], None]
RUN_GROUPS = (
    settings.RewardSettings, settings.RunSettings, settings.CorpusSettings, settings.ReinforceSettings,
    settings.EpisodeSettings, settings.VerdictSettings, settings.PretrainingSettings, settings.LanguageModelSettings,
    settings.WeightSettings, settings.CriticSettings,
)  # fmt: skip


def command(main: Main) -> Callable[..., None]:
    """Ends a mistake with one message and status 2, and Ctrl-C with status 130."""

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a result is worth more than a character that cannot be shown
            sys.stdout.reconfigure(errors="replace")
        _keep_freed_memory()
        try:
            name = Path(main.__code__.co_filename).stem
            if int(os.environ.get("WORLD_SIZE", 1)) > 1 and name not in ("cascade", "learn"):
                raise DialogymError("Only cascade and learn run in several processes. Start this one without torchrun.")
            with trusting(False):  # so that --trust-code ends with its command
                main(argv)
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (DialogymError, OSError) as error:
            _stop(f"Error: {error}", 2)
        except (MemoryError, RuntimeError) as error:
            if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
                raise
            _stop("Error: There is not enough memory. Choose a smaller batch, fewer samples or a smaller model.", 2)
        except KeyboardInterrupt as stop:
            _stop(" ".join(["Stopped.", *getattr(stop, "__notes__", [])]), 130)

    return run


def train_and_report(train: Callable[..., Mapping[str, Any]], options: dict[str, Any]) -> None:
    wanted = options.pop("fail_unless", None)
    report = train(**options)
    if not int(os.environ.get("RANK", 0)):  # under torchrun, the first process speaks for all
        print_report(report)
    fail_unless(wanted, report)


def fail_unless(wanted: str | None, report: Mapping[str, Any]) -> None:
    if wanted and report["verdict"] != wanted:
        sys.exit(1)


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again is a fifth of a training step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**30)


def _stop(message: str, status: int) -> NoReturn:
    print(one_line(fit_to_show(message)), file=sys.stderr)
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    """An option that was not given is absent from the result, so that it overrides nothing."""

    def __init__(
        self, name: str, description: str | None, common: str = "", defaults: Mapping[str, Any] | None = None
    ) -> None:
        """`common` names the settings that `--help` shows. `defaults` has those that differ from the fields' own."""
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(f"dialogym {name}", None, description, None, [], formatter, argument_default=argparse.SUPPRESS)
        self.conflict_handler = "resolve"  # of two groups that have one setting, the later counts
        self._common, self._shown_defaults, self._rare = common.split(), defaults or {}, list[argparse.Action]()
        self.add_argument("--help-all", action="help", help="show every option")

    def error(self, message: str) -> NoReturn:
        raise DialogymError(f"{message}. See {self.prog} --help.")

    def add_settings(self, *groups: type[BaseModel], only: Iterable[str] = ()) -> None:
        """A flag for each field that the groups declare, or for those of them named in `only`."""
        for group in groups:
            names = [name for name in group.model_fields if not only or name in only]
            section = self.add_argument_group((group.__doc__ or "").partition("\n")[0])
            for name in names:
                field = group.model_fields[name]
                flag = _flag(name, field, self._shown_defaults.get(name, field.default))
                action = section.add_argument(f"--{name.replace('_', '-')}", **flag)
                self._rare += [] if name in self._common else [action]
            if "reward" in names and "reward" in self._common:
                lines = (
                    textwrap.fill(f"  {n:<12} {text}", 100, subsequent_indent=" " * 15)
                    for n, text in known_rewards().items()
                )
                self.epilog = "\n".join(["rewards:", *lines])

    def add_run_options(self, *groups: type[BaseModel]) -> None:
        """Those of a command that trains into a folder of its own."""
        self.add_argument("--out", metavar="DIR", help="the folder to make (default: a new one under runs/)")
        self.add_argument("--resume", action="store_true", help="go on with what was stopped in --out")
        self.add_config()
        self.add_settings(*groups)

    def add_reward_options(self, *more: str) -> None:
        """Those of a command that only applies a reward, and `more` of the run's and the corpus's."""
        self.add_config()
        self.add_settings(settings.RewardSettings)
        self.add_settings(settings.RunSettings, settings.CorpusSettings, only=("device", "recipe", *more))

    def add_fail_unless(self) -> None:
        self.add_argument("--fail-unless", choices=["gain"], help="end with status 1 if the verdict is any other word")

    def add_config(self) -> None:
        self.add_argument("--config", metavar="FILE.toml", help="settings from a file; flags override them")
        self.add_trust()

    def add_trust(self) -> None:
        about = "run the code, and call the servers, that someone else's folder names"
        self.add_argument("--trust-code", action="store_true", help=about)

    def options(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """The flags that were given, over the settings of `--config`."""
        shapes: dict[Any, str] = {"?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
        places = (shapes.get(a.nargs, "{}").format(a.metavar) for a in self._actions if not a.option_strings)
        self.usage = " ".join(["%(prog)s [options]", *places])
        for action in [] if "--help-all" in (sys.argv if argv is None else argv) else self._rare:
            action.help = argparse.SUPPRESS
        given = vars(self.parse_args(argv))
        TRUSTING.set(given.pop("trust_code", False))
        return settings.with_config(given.pop("config", None), given)


def _flag(name: str, field: Any, default: Any) -> dict[str, Any]:
    shown = " ".join(default) if isinstance(default, list) else default
    facts = [f"default: {shown}"] if shown not in ("", None) and shown is not False else []
    facts += [f"at most {bound.le:,}" for bound in field.metadata if field.annotation is int and hasattr(bound, "le")]
    text = (field.description + (f" ({'; '.join(facts)})" if facts else "")).replace("%", "%%")
    if name in ("systems", "unfreeze"):
        return {"action": "extend", "nargs": "+", "metavar": "NAME" if name == "systems" else "N", "help": text}
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if typing.get_origin(field.annotation) is typing.Literal:
        return {"choices": typing.get_args(field.annotation), "help": text}
    names = {"data": "PATH", "delimiter": "MARK"}
    names |= dict.fromkeys(("run", "continue_from", "critic", "judge", "response_weight"), "DIR")
    names |= dict.fromkeys(("stop_words", "exclude", "word_vectors", "knowledge", "preferences", "ratings"), "FILE")
    names |= dict.fromkeys(("prompts", "test_prompts"), "FILE") | dict.fromkeys(("system_prompt", "expect"), "TEXT")
    metavar = names.get(name, {int: "N", float: "X"}.get(field.annotation, "NAME"))
    return {"action": "append" if field.annotation == list[str] else "store", "metavar": metavar, "help": text}
