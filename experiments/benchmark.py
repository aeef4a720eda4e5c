"""Measure speed beside the peers, as ratios from one run. Run it on an idle machine.

With a --run whose generator is a causal language model, it races TRL's RLOO trainer.

Example: dialogym benchmark --only trainers profile"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dialogym.errors import DialogymError, import_extra
from dialogym.experiments._command import Parser, command
from dialogym.reports.display import display
from dialogym.reports.summary import Table
from dialogym.reports.tables import print_table
from dialogym.reports.terminal import console
from dialogym.settings import RewardSettings, RunSettings

_PARTS = ("startup", "environments", "trainers", "arithmetic", "profile")
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GAIN = "{gain:+.2f} ± {error:.2f}"
_AHEAD = "With {model}, ours is {ratio:.1f} times as fast"


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("benchmark", __doc__, "size run seed device reward")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=(*_PARTS, "trl", "grpo", "scale", "verdicts", "skeletons", "camrest"),
        help="the parts to measure",
    )
    parser.add_argument(
        "--pairs", type=int, metavar="N", help="for the part scale, which runs only when named (default: 1,000,000)"
    )
    parser.add_argument("--model", help=f"for grpo and camrest, which run only when named (default: {_MODEL})")
    parser.add_argument("--camrest", metavar="FILE", help="CamRest676's data.zip; --model is then any Booking agent")
    parser.add_argument("--steps", type=int, metavar="N", help="of each side in the part grpo (default: 20)")
    parser.add_argument("--replies", metavar="DIR", help="for the part verdicts: real assistants' replies to judge too")
    parser.add_argument("--against", metavar="REVISION", help="of this git clone, whose learn joins the part grpo")
    parser.add_argument("--plot", metavar="FILE", help="a PNG file to draw the part skeletons in")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_settings(
        RunSettings, RewardSettings, only=("size", "run", "seed", "device", "precision", "reward", "critic")
    )
    options = parser.options(argv)
    parts, as_json, replies = options.pop("only", None), options.pop("json", False), options.pop("replies", None)
    plot = Path(options.pop("plot")).expanduser() if "plot" in options else None
    if plot and ("skeletons" not in (parts or ()) or plot.suffix != ".png" or not plot.parent.is_dir()):
        raise DialogymError("--plot goes with --only skeletons, and names a .png file in a folder that exists.")
    pairs = options.pop("pairs", 10_000 if options.get("size") == "smoke" else 1_000_000)
    raced = {"model": options.pop("model", _MODEL)}
    raced["steps"] = options.pop("steps", 3 if options.get("size") == "smoke" else 20)
    raced |= {name: options[name] for name in ("device", "precision", "reward", "critic") if name in options}
    if raced["steps"] < 2:
        raise DialogymError("--steps must be 2 or more, since the first is not timed.")
    if (revision := options.pop("against", "")) and "grpo" not in (parts or ()):
        raise DialogymError("--against goes with --only grpo.")
    if bool(people := options.pop("camrest", "")) != ("camrest" in (parts or ())):
        raise DialogymError("--only camrest and --camrest FILE go together.")
    if pairs < 2000:
        raise DialogymError("--pairs must be 2,000 or more.")

    from dialogym.agents.settings import LEAST_CAP, LearnSettings
    from dialogym.benchmarks import arithmetic, camrest, race, scale, skeletons, speed, verdicts
    from dialogym.envs.rollout import open_agent
    from dialogym.runs.resources import Resources

    with display() as progress:
        smoke = options.get("size") == "smoke"
        options |= {"test_queries": 100} if smoke else {}
        resources = Resources.open(progress=progress, **options)
        parts = parts or (_PARTS if resources.settings.generator == "lstm" else ["trl"])
        if "trainers" in parts:
            import_extra("stable_baselines3", "sb3")
        if "grpo" in parts:
            import_extra("trl", "trl")
        if "trl" in parts:
            race.check_rloo(resources)
        if resources.settings.generator != "lstm" and set(parts) & {*_PARTS}:
            raise DialogymError(f"The parts {', '.join(_PARTS)} are for a run with the LSTM generator.")
        slots, steps, episodes = (16, 12, 500) if smoke else (256, 48, 6400)
        chat = LearnSettings.resolve(resources.settings.model_dump(include={"size", "seed"}), raced)
        chat = chat.model_copy(update={"max_new_tokens": chat.max_new_tokens or LEAST_CAP})
        measures = {
            "grpo": lambda: race.ChatRace(resources, chat, progress).run(revision),
            "startup": lambda: speed.startup(resources, progress),
            "environments": lambda: speed.environments(resources, slots, steps, progress),
            "trainers": lambda: speed.trainers(resources, episodes, progress),
            "arithmetic": lambda: (
                speed.step_arithmetic(resources, steps // 6, progress)
                | {"memory_gb": arithmetic.peak_memory(resources.device)}
            ),
            "profile": lambda: speed.step_profile(resources, steps // 6, progress),
            "scale": lambda: scale.measure(pairs, progress),
            "verdicts": lambda: verdicts.measure(replies, progress, smoke),
            "skeletons": lambda: skeletons.measure(resources, progress),
            "camrest": lambda: camrest.measure(open_agent(chat.model, "Booking-v0", chat.device), people, progress),
            "trl": lambda: race.against_rloo(resources, steps // 4, progress),
        }
        results: dict[str, Any] = {"device": str(resources.device), "slots": slots}
        results |= {part: measures[part]() for part in parts}
    if plot:
        skeletons.draw(results["skeletons"]["rows"], plot)
    if as_json:
        print(json.dumps(results, indent=1))
    else:
        _print(results)


def _print(results: Mapping[str, Any]) -> None:
    if seconds := results.get("startup"):
        _say("To the first step: {first:.1f} s the first time, then {later:.1f} s", seconds)
    if speeds := results.get("environments"):
        columns = {"batched twin": "{twin:,.0f}", "SyncVectorEnv": "{sync:,.0f}", "ratio": "{ratio:.1f}"}
        _table(f"Steps a second, {results['slots']} slots on {results['device']}", columns, speeds)
    if race := results.get("trainers"):
        from dialogym.benchmarks.speed import RACERS

        columns = {"episodes a second": "{episodes_a_second:,.0f}", "gain in reward": _GAIN}
        if race["ours"]["seconds_to_gain"] is not None:
            columns[f"seconds to {race['gain']:+.2f}"] = "{seconds_to_gain:.0f}"
        racers = {label: race[name] | race[name]["curve"][-1] for name, label in RACERS.items()}
        _table(f"Ours trains {race['ratio']:.1f} times the episodes a second", columns, racers)
    if work := results.get("arithmetic"):
        rate = "done at {gflops:,.0f} GFLOP/s: {share:.0%} of the measured peak of {peak_gflops:,.0f}"
        _say("A step of ours is {step_gflop:.1f} GFLOP, " + rate + ". Peak memory: {memory_gb:.1f} GB", work)
    if race := results.get("trl"):
        racers = {"ours": {"speed": race["ours"]}, "TRL's RLOO": {"speed": race["trl"]}}
        _table(_AHEAD.format(**race), {"episodes a second": "{speed:.1f}"}, racers)
    if race := results.get("grpo"):
        columns = {"precision": "{precision}", "episodes/s": "{episodes_a_second:.2f}", "tokens": "{tokens:,}"}
        columns |= {"tokens/s": "{tokens_a_second:.1f}", "ratio": "{ratio:.2f}"}
        labels = {"ours": "ours", "trl": "TRL's GRPO", "revision": "--against"}
        racers = {label: race[name] for name, label in labels.items() if name in race}
        _table(_AHEAD.format(**race), columns | {"gain": _GAIN}, racers)
        line = "Our steps reach {share_of_peak:.0%} of the peak of {peak_gflops:,.0f} GFLOP/s. The peak memory is "
        _say(line + "{memory_gb:.1f} GB. In {tied_groups:.0%} of our groups, all rewards were equal.", race["ours"])
    if costs := results.get("scale"):
        columns = {"pairs": "{pairs:,}", "seconds": "{seconds:.0f}", "RAM, GB": "{memory_gb:.2f}"}
        columns |= {"disk, GB": "{disk_gb:.2f}", "quadruples": "{quadruples:,}"}
        columns |= {"of exact": "{share_of_exact:.0%}", "the same": "{same_as_exact:.0%}"}
        _table(
            f"Ten times the pairs take {costs['ratio']:.1f} times as long", columns, [costs["tenth"], costs["whole"]]
        )
    if study := results.get("skeletons"):
        title = f"{'Trained' if study['is_trained'] else 'Pretrained'} agents, on {study['queries']:,} queries"
        columns = {"search by": "{search}", "pairs": "{pairs:,}", "reward": "{reward:.3f}"}
        columns |= {"lead over blank": "{lead:+.3f} ± {error:.3f}", "human words found": "{found:.1%}"}
        _table(title, columns, study["rows"])
    if found := results.get("verdicts"):
        from dialogym.benchmarks.verdicts import tables

        for table in tables(found):
            print_table(table)
    if searches := results.get("camrest"):
        _say("In {dialogues} of people's dialogues, the search is right in {right:.1%} ± {error:.1%}.", searches)
    if shares := results.get("profile"):
        rows = [(name, f"{share:.0%}") for name, share in shares.items()]
        print_table(Table("Where our trainer's time goes", ("", "share"), rows))


def _say(sentence: str, figures: Mapping[str, Any]) -> None:
    console().print(sentence.format(**figures) + "\n")


def _table(title: str, columns: Mapping[str, str], rows: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> None:
    """`columns` has each head with the format of its cells. Rows that are given by name get a first column of names."""
    if isinstance(rows, Mapping):
        columns, rows = {"": "{name}", **columns}, [row | {"name": name} for name, row in rows.items()]
    print_table(Table(title, [*columns], [[cell.format(**row) for cell in columns.values()] for row in rows]))


if __name__ == "__main__":
    main()
