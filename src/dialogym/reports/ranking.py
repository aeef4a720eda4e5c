"""The tables and the plot of `rank`."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dialogym.plugins import without_arguments
from dialogym.reports.summary import Table, number, with_error
from dialogym.reports.terminal import one_line


def ranking_tables(ranking: Mapping[str, Any]) -> list[Table]:
    """The rewards, and with several trials pass^k for the first few k and the last."""
    policies = ranking["policies"]
    best, most = next(iter(policies)), max(len(each["pass"]) for each in policies.values())
    leads = (each for each in ranking["differences"] if each["first"] == best)
    behind = {each["second"]: with_error(each["lead"], each["error"], sign="") for each in leads}
    columns = {"reward": [with_error(each["reward"], each["error"], sign="") for each in policies.values()]}
    columns |= {"behind": [behind.get(name, "") for name in policies]} if behind else {}
    columns |= {"success": [number(each["success"]) for each in policies.values()]} if most else {}
    for count in ("episodes", "unscored", "failed"):
        if any(each[count] for each in policies.values()):
            columns[count] = [f"{each[count]:,}" for each in policies.values()]
    note = "± is a standard error over scenarios." + " Behind is the first's lead, paired." * bool(behind)
    rewards = Table("Ranking", ["", *columns], [*zip(policies, *columns.values(), strict=True)], note)
    ks = sorted({min(k, most) for k in (1, 2, 3, 4, most)})
    rows = [[name, *map(number, map(dict(enumerate(each["pass"], 1)).get, ks))] for name, each in policies.items()]
    passes = Table("The chance that k trials of a scenario all succeed", ["", *(f"pass^{k}" for k in ks)], rows)
    return [rewards, passes] if most > 1 else [rewards]


def ranking_plot(ranking: Mapping[str, Any]) -> Figure:
    """Each policy's reward, and beside that its pass^k if there are several trials."""
    policies = ranking["policies"]
    has_trials = any(len(each["pass"]) > 1 for each in policies.values())
    figure = Figure(figsize=(10 if has_trials else 7, max(1.2 + 0.35 * len(policies), 2.8)), layout="constrained")
    bars, *curves = figure.subplots(1, 1 + has_trials, squeeze=False)[0]
    for place, each in enumerate(policies.values()):
        if each["reward"] is not None:
            bars.barh(place, each["reward"], 0.6, xerr=each["error"], color=f"C{place}", capsize=3)
        for axes in curves:
            axes.plot(range(1, len(each["pass"]) + 1), each["pass"], marker="o", color=f"C{place}")
    names = [one_line(without_arguments(name)) for name in policies]
    shortened = [name if len(name) <= 40 else f"{name[:20]}…{name[-19:]}" for name in names]
    bars.set_yticks(range(len(names)), shortened, parse_math=False)
    bars.set(xlabel="reward, with its standard error", ylim=(len(names) - 0.5, -0.5))
    for axes in curves:
        axes.set(xlabel="k", ylabel="pass^k: all of k trials succeed", ylim=(-0.03, 1.03))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure
