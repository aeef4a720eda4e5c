"""Printing tables, and finished runs' reports."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.padding import Padding
from rich.table import Column, Table

from dialogym.reports import summary
from dialogym.reports.finished import Sample
from dialogym.reports.terminal import console, episode_table, plain

_LONGEST_EXAMPLE = 400
_WORD_STYLES = dict.fromkeys(("gain", "sound"), "bold green") | dict.fromkeys(
    ("suspect", "blind", "fooled"), "bold red"
)


def number_table(title: str, *heads: str) -> Table:
    """A column of names, and then columns of figures."""
    columns = [Column(head, justify="right" if place else "left") for place, head in enumerate(heads)]
    return Table(*columns, title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)


def print_table(table: summary.Table) -> None:
    """One without rows prints nothing. Where room is short, a name is folded: names often differ only at the end."""
    if not table.rows:
        return
    screen, shown = console(), number_table(table.title, *table.heads)
    for name, *cells in table.rows:
        shown.add_row(plain(name), *(plain(cell, _WORD_STYLES.get(cell, "")) for cell in cells))
    shown.collapse_padding, shown.columns[0].overflow = True, "fold"
    for column in shown.columns[1:]:
        column.no_wrap = max(map(len, column.cells)) < screen.width / 4  # type: ignore[arg-type]
    screen.print(shown)
    for line in table.caption.splitlines():
        heading, colon, figures = line.partition(": ")
        parts = [f"{heading}:", f"  {figures}"] if colon and len(line) > screen.width else [line]
        screen.print(*map(plain, parts), sep="\n")
    if table.caption:
        screen.print()


def print_texts(texts: Mapping[str, str]) -> None:
    """An example: each text beside its label, and cut short if it is long."""
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for label, text in texts.items():
        shown = plain(text or "(nothing)")
        shown.truncate(_LONGEST_EXAMPLE, overflow="ellipsis")
        table.add_row(label, shown)
    console().print(Padding(table, (0, 0, 1, 2), expand=False))


def print_report(report: Mapping[str, Any]) -> None:
    """Any kind of report. The verdict comes last, where a terminal leaves it in view."""
    screen = console()
    print_table(summary.figures(report))
    for heading, sentences, examples in summary.findings(report):
        screen.print(f"{heading}:", style="bold")
        screen.print(*(Padding.indent(plain(sentence), 2) for sentence in sentences), "")
        for example in examples:
            print_texts({field: example[field] for field in ("query", "before", "after")})
    for warning in summary.warnings(report):
        # A command must stay on one line, to be copied.
        screen.print(plain(f"Warning: {warning}", "bold red"), soft_wrap="dialogym " in warning)
    verdict, reason = summary.headline(report)
    screen.print(plain(f"Verdict: {verdict}.", _WORD_STYLES.get(verdict, "bold yellow")), plain(reason))
    if "run" in report:
        screen.print(plain(f"Talk to it: dialogym chat {shlex.quote(report['run'])}"), soft_wrap=True)


def print_conversations(samples: Sequence[Sample]) -> None:
    """Of a run with several turns, the whole conversations of the query that gained most."""
    if not (talks := [sample for sample in samples if sample.conversation_after]):
        return
    screen, best = console(), max(talks, key=lambda sample: -math.inf if sample.gain is None else sample.gain)
    screen.print("The conversation that gained most", style="bold")
    screen.print(plain(best.query), "", sep="\n")
    for moment in ("before", "after"):
        screen.print(f"{moment.capitalize()} training, with reward {summary.number(best.reward(moment))}")
        screen.print(Padding(episode_table({"conversation": best.said(moment)}, wrap=True), (0, 0, 1, 2)))


def print_differences(reports: Sequence[Mapping[str, Any]], differences: Sequence[Mapping[str, Any]]) -> None:
    screen = console()
    print_table(summary.rewards(reports))
    print_table(summary.differences(differences))
    for report in reports:
        for warning in summary.warnings(report):
            screen.print(plain(f"Warning on {report['run']}: {warning}", "bold red"))
    for note in summary.difference_notes(differences):
        screen.print(plain(note, "yellow"))
