"""What a finished report says, as tables and sentences of plain text that the terminal and the page both show."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_LABELS = {
    "reward": "reward",
    "mismatched_reward": "reward against other queries",
    "decoded_reward": "reward of decoded replies",
    "score": "points",
    "partner_score": "the partner's points",
    "success": "share of tasks done",
    "agreed": "share agreed",
    "pareto": "share of deals Pareto-optimal",
    "malformed": "share of choices malformed",
    "second_partner/score": "with a second partner: points",
    "second_partner/partner_score": "  that partner's points",
    "second_partner/agreed": "  share agreed",
    "judge": "second critic, not trained against",
    "perplexity": "perplexity of human responses",
    "choice_accuracy": "people's choices predicted",
    "bleu2": "BLEU-2",
    "dist1": "dist-1",
    "dist2": "dist-2",
    "unique_share": "share of unique replies",
    "repeated_share": "word pairs repeated",
    "repeated_turns": "turns that repeat an earlier one",
    "echo_share": "word pairs taken from the query",
    "length": "length",
    "tokens": "length in the model's tokens",
    "turns": "turns",
    "keep_share": "share of words kept",
    "cut_share": "share cut off",
    "kl": "KL from the starting model",
    "generator/kl": "generator's KL from its start",
    "masker/kl": "masker's KL from its start",
    "partner_failed": "share ended by a failed partner",
    "agent_stopped": "share ended by a full context",
    "unscored": "episodes unscored",
    "gradient_norm": "gradient norm",
}
_SKELETONS = {"blank": "all blank", "intact": "intact", "random": "random"}
_MISSING = "–"
MISHAPS = ("partner_failed", "agent_stopped", "unscored")
"""Figures that are shown only once they are above zero."""
_FIGURE_HEADS = ("before", "after", "change", "error")


class Table(NamedTuple):
    """The first cell of each row names it, and the others are figures."""

    title: str
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""


class Finding(NamedTuple):
    heading: str
    sentences: Sequence[str]
    examples: Sequence[Mapping[str, str]] = ()


def label_of(name: str) -> str:
    return name.removeprefix("reward/") if name.startswith("reward/") else _LABELS.get(name, name.replace("_", " "))


def speaker_of(message: Mapping[str, str]) -> str:
    return {"assistant": "agent", "user": "partner"}.get(message["role"], message["role"])


def number(value: float | None, form: str = ".3f") -> str:
    return _MISSING if value is None else format(value, form)


def with_error(value: float | None, error: float | None, form: str = ".3f", sign: str = "+") -> str:
    margin = "" if value is None or error is None else f" ± {error:{form}}"
    return (number(value, sign + form) + margin).replace(" ", "\N{NO-BREAK SPACE}")


def headline(report: Mapping[str, Any]) -> tuple[str, str]:
    """The verdict and its reason."""
    if "verdict" in report:
        return report["verdict"], _with_path(report.get("reason", ""), report)
    found = "It has warnings." if report["warnings"] else "It has no warnings."
    return "not recorded", f"This report was written before reports had a verdict. {found}"


def warnings(report: Mapping[str, Any]) -> list[str]:
    """Where several give the same advice on training again, only the last of them does."""
    parts = [warning.partition(" Train again with ") for warning in report["warnings"]]
    last = {advice: place for place, (_, _, advice) in enumerate(parts)}
    return [_with_path("".join(each) if last[each[2]] == n else each[0], report) for n, each in enumerate(parts)]


def _with_path(advice: str, report: Mapping[str, Any]) -> str:
    """A run or a file may move, so a command in its report has RUN or FILE in place of the path."""
    advice = advice.replace("dialogym verdict FILE", f"dialogym verdict {shlex.quote(report.get('file', 'FILE'))}")
    return advice.replace("RUN/config.toml", shlex.quote(f"{report.get('run', 'RUN')}/config.toml"))


def findings(report: Mapping[str, Any]) -> list[Finding]:
    """What was learned, what the reward paid for, and how each term of a mix fared. An older report has fewer."""
    learned, rest, terms = (report.get(key) or {} for key in ("learned", "unexplained", "terms"))
    habits = [f"{habit['sentence']} (by {habit['method']})" for habit in report.get("explained") or ()]
    each = [f"{term['sentence']} ({term['verdict']})" for term in terms.values()]
    found = (
        Finding("What changed most", learned.get("phrases", ()), learned.get("examples", ())),
        Finding("Where the gain came from", habits + ([rest["sentence"]] if rest else [])),
        Finding("Each reward", each if len(each) > 1 else ()),
        Finding("Where a rare reward applies", [own["sentence"] for own in (report.get("rare") or {}).values()]),
        Finding("The model that was kept", [*_kept(report)]),
    )
    return [finding for finding in found if finding.sentences]


def _kept(report: Mapping[str, Any]) -> Iterator[str]:
    if kept := report.get("kept"):
        step = f"that of step {kept['step']:,} of {kept['steps']:,}" if kept["step"] else "the starting model"
        prompts = kept["validation_prompts"]
        yield f"It is {step}" + (f", as chosen on {prompts:,} validation prompts." if prompts else ".")
        if kept["ending"]:
            yield f"Training stopped early, because {kept['ending']}."
    if guards := report.get("guards"):
        yield f"These signs were guarded against, so their absence is no independent evidence: {', '.join(guards)}."


def figures(report: Mapping[str, Any]) -> Table:
    """Only a run is known to have kept its queries out of training."""
    queries, reward = report["queries"], report.get("reward")
    title = f"On {queries:,} {'held-out ' if 'run' in report else ''}{'query' if queries == 1 else 'queries'}"
    title += f", by the reward {reward}" if reward else ""
    heads = "", *["untouched"] * ("untouched" in report), *_FIGURE_HEADS
    return Table(title, heads, [*_figure_rows(report)], "\n".join(_notes(report)))


def _figure_rows(report: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """The reward, its terms if there are several, the figures that have a label, and then any others."""
    before, after, errors = report["before"], report["after"], report.get("change_errors", {})
    names = [name for name, value in {**before, **after}.items() if isinstance(value, int | float | None)]
    terms = [name for name in names if name.startswith("reward/")]
    others = [name for name in names if name not in terms and not name.endswith("_error")]
    for name in dict.fromkeys(["reward", *(terms if len(terms) > 1 else ()), *_LABELS, *others]):
        early, late, error = before.get(name), after.get(name), errors.get(name)
        if name not in names or (early is None and late is None) or (name in MISHAPS and not (early or late)):
            continue
        change = number(None if early is None or late is None else late - early, "+.3f")
        label = f"  {label_of(name)}" if name in terms else label_of(name)
        untouched = [number(report["untouched"].get(name))] if "untouched" in report else []
        yield label, *untouched, number(early), number(late), change, "" if error is None else f"± {error:.3f}"


def _notes(report: Mapping[str, Any]) -> Iterator[str]:
    if "judge_note" in report:
        yield report["judge_note"]
    if own := report.get("imitation"):
        yield (
            f"Before is the model after step {own['step']:,} of imitating {own['conversations']:,} conversations. "
            f"That took its validation loss from {own['loss_before']:.2f} to {own['loss']:.2f}, and changed its reward "
            f"by {with_error(own['change'], own['error'])}."
        )
    if (skeleton := report.get("skeleton")) and skeleton["quadruples"]:
        yield (
            f"Skeleton F1: {skeleton['f1']:.3f} pretrained, {skeleton['f1_after']:.3f} after, "
            f"{skeleton['rule_f1']:.3f} by the stop-word rule."
        )
    if use := report.get("skeleton_use"):
        gaps = (f"{label} {with_error(use[name]['gap'], use[name]['gap_error'])}" for name, label in _SKELETONS.items())
        yield f"How much more its own skeletons earn than others: {', '.join(gaps)}."
    if copies := copies_left_out(report.get("corpus") or {}):
        yield f"Test pairs left out: {copies}."
    if critic := report.get("critic"):
        yield (
            f"The critic prefers the human response to: a random one {critic['beats_random']:.0%}, "
            f"a generated one {critic['beats_generated']:.0%}, the query echoed {critic['beats_echo']:.0%}."
        )


def copies_left_out(counts: Mapping[str, int]) -> str:
    """From a corpus's counts. Empty for a run that did not look for near copies."""
    if "test_near_copies" not in counts:
        return ""
    kept = counts.get("test_near_copies_kept")
    return (
        f"{counts['test_seen_in_training']:,} copies and {counts['test_near_copies']:,} near copies of training pairs"
        + (f" ({kept:,} near copies had to stay)" if kept else "")
    )


def rewards(reports: Sequence[Mapping[str, Any]]) -> Table:
    rows = [(report["run"], *next(_figure_rows(report))[-4:], headline(report)[0]) for report in reports]
    return Table("Each run's reward", ("", *_FIGURE_HEADS, "verdict"), rows)


def differences(found: Sequence[Mapping[str, Any]]) -> Table:
    """Of what `finished.difference` gave for each run but the first."""
    rows = []
    for each in found:
        reward = with_error(each["reward"], each["reward_error"])
        length = with_error(each["length"], each["length_error"], ".1f")
        rows.append((each["run"], reward, each["reading"], length, number(each["same_share"], ".0%")))
    caption = (
        "The reward is that of sampled replies. The length, and the share that are the same in both runs, are of "
        "decoded ones. The errors cover the choice of queries, and not the luck of a seed."
    )
    heads = "", "reward", "which is", "length", "same"
    return Table(f"Paired differences from {found[0]['against']}", heads, rows, caption)


def difference_notes(found: Sequence[Mapping[str, Any]]) -> list[str]:
    return [f"{each['run']}: {note}" for each in found for note in each["notes"]]
