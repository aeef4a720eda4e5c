"""Compare baselines, rewards or algorithms over several seeds, and draw the learning curves.

It runs cascade, or with --model it runs learn, and takes that command's options and defaults.

Example: dialogym sweep --baselines none leave-one-out --seeds 3"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dialogym.agents.settings import ChatGroup, LearnerGroup, LearnSettings, Sb3Group, Sb3Settings
from dialogym.errors import DialogymError
from dialogym.experiments._command import RUN_GROUPS, Parser, command
from dialogym.plugins import split_names
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import number_table, print_table
from dialogym.reports.terminal import console, plain
from dialogym.runs.folder import fresh_path
from dialogym.settings import PromptSettings

_AXES = {
    "baseline": "the baselines to compare",
    "reward": "the rewards to compare; join the terms of a mix by +, as in critic+length=0.2",
    "algorithm": "reinforce, rloo, grpo, cascade-ppo, your own as file.py:name, or Stable-Baselines3's ppo and a2c",
}


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("sweep", __doc__, "reward size run seed device data steps model prompts")
    for name, text in _AXES.items():
        parser.add_argument(f"--{name}s", nargs="+", action="extend", metavar="NAME", help=text)
    parser.add_argument("--vary", action="append", metavar="SETTING=A,B", help="any other setting to compare")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="how many, from --seed up (default: 3)")
    parser.add_run_options(*RUN_GROUPS, PromptSettings, Sb3Group)
    parser.add_settings(ChatGroup, LearnerGroup, only=LearnSettings.model_fields.keys() - Sb3Settings.model_fields)
    options = parser.options(argv)
    listed = {name: ",".join(options.pop(f"{name}s")) for name in _AXES if f"{name}s" in options}
    for item in options.pop("vary", []):
        name, _, values = item.partition("=")
        listed[name.replace("-", "_")] = values
    axes = {name: [*filter(None, map(str.strip, split_names(values, ",")))] for name, values in listed.items()}
    if not axes or not all(axes.values()):
        raise DialogymError("Say what to compare, as in --baselines none leave-one-out, or --vary samples=2,8.")
    out = Path(options.pop("out", None) or fresh_path("sweep"))
    seeds, resume = options.pop("seeds"), options.pop("resume", False)

    from dialogym.jobs.sweep import sweep

    with display() as progress:
        result = sweep(axes, seeds, out, options, progress, resume)
    title = f"Change on test queries, ± its 95% interval over {seeds} seeds" if seeds > 1 else "Change on test queries"
    names = [name.replace("judge", "second critic") for name in next(iter(result["variants"].values()))["change"]]
    table = number_table(title, ", ".join(axes), "episodes", *names, "warned")
    for label, variant in result["variants"].items():
        episodes, warned = f"{max(variant['episodes'], default=0):,.0f}", f"{variant['runs_with_warnings']}/{seeds}"
        table.add_row(plain(label), episodes, *map(_change, variant["change"].values()), warned)
    console().print(table)
    _print_differences(result["differences"], ", ".join(axes))
    if "reward" in axes:
        advice = "" if "second critic" in names else ", which --judge strong adds"
        console().print(f"Each reward has its own scale: compare the rows by the second critic{advice}.")
    console().print(plain(f"Curves: {out / 'curves.png'}"), soft_wrap=True)
    if "anchors" in result:
        console().print(plain(f"Gains against the KL: {out / 'anchors.png'}"), soft_wrap=True)


def _print_differences(differences: Mapping[str, Any], varied: str) -> None:
    known = {label: each for label, each in differences.items() if each["reward"]}
    rows = [(label, _change(each["reward"]), f"{each['reward']['error']:.2f}") for label, each in known.items()]
    title = f"Paired differences from {next(iter(known.values()))['against']}" if known else ""
    print_table(Table(title, (varied, "reward after training", "standard error over queries"), rows))
    for note in dict.fromkeys(note for each in differences.values() for note in each["notes"]):
        console().print(plain(note, "yellow"))


def _change(figure: Mapping[str, Any]) -> str:
    return f"{figure['mean']:+.2f}" + ("" if figure["margin"] is None else f" ± {figure['margin']:.2f}")


if __name__ == "__main__":
    main()
