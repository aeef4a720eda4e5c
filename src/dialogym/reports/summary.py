"""What a stage in progress and a finished report say, as plain values that every display shows."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

_RECENT = 10


@dataclass
class Stage:
    name: str
    total: int
    done: int = 0
    resumed_at: int = 0
    curves: dict[str, list[float]] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_finished(self) -> bool:
        return self.done >= self.total > 0

    @property
    def count(self) -> str:
        return f"{self.done}/{self.total or '?'}"

    @property
    def left(self) -> float | None:
        timed = self.done - self.resumed_at
        return self.elapsed * (self.total - self.done) / timed if timed and self.total else None

    def record(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            if not (math.isnan(value) and "reward" in name):  # a step in which no episode was scored
                self.curves.setdefault(name, []).append(value)

    def recent(self, name: str) -> float:
        """The mean of the last values. A loss is logged as a mean already."""
        return fmean(self.curves[name][-1 if name == "loss" or name.startswith("check/") else -_RECENT :])


def clock(seconds: float | None) -> str:
    return "-:--" if seconds is None else f"{round(seconds) // 60}:{round(seconds) % 60:02}"


_LABELS = {
    "reward": "reward",
    "mismatched_reward": "reward against other queries",
    "decoded_reward": "reward of decoded replies",
    "score": "points",
    "partner_score": "the partner's points",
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
MISSING = "–"
MISHAPS = ("partner_failed", "agent_stopped", "unscored")
"""Figures that are shown only once they are above zero."""
FIGURE_HEADS = ("before", "after", "change", "error")
DIFFERENCE_HEADS = ("", "reward", "which is", "length", "same")
DIFFERENCE_CAPTION = (
    "The reward is that of sampled replies. The length, and the share that are the same in both runs, are of decoded "
    "ones. The errors cover the choice of queries, and not the luck of a seed."
)


class Row(NamedTuple):
    label: str
    before: str
    after: str
    change: str
    error: str
    """Such as "± 0.024", or empty."""


def label_of(name: str) -> str:
    return name.removeprefix("reward/") if name.startswith("reward/") else _LABELS.get(name, name.replace("_", " "))


def speaker_of(message: Mapping[str, str]) -> str:
    return {"assistant": "agent", "user": "partner"}.get(message["role"], message["role"])


def number(value: float | None, sign: str = "") -> str:
    return MISSING if value is None else f"{value:{sign}.3f}"


def figure_names(figures: Mapping[str, Any]) -> list[str]:
    """The reward, its terms if there are several, the figures that have a label, and then any others."""
    names = [name for name, value in figures.items() if isinstance(value, int | float | None)]
    terms = [name for name in names if name.startswith("reward/")]
    others = [name for name in names if name not in terms and not name.endswith("_error")]
    order = dict.fromkeys(["reward", *(terms if len(terms) > 1 else ()), *_LABELS, *others])
    return [name for name in order if name in names]


def figure_rows(report: Mapping[str, Any]) -> Iterator[Row]:
    before, after, errors = report["before"], report["after"], report.get("change_errors", {})
    for name in figure_names({**before, **after}):
        early, late, error = before.get(name), after.get(name), errors.get(name)
        if (early is None and late is None) or (name in MISHAPS and not (early or late)):
            continue
        change = None if early is None or late is None else late - early
        label = f"  {label_of(name)}" if name.startswith("reward/") else label_of(name)
        yield Row(label, number(early), number(late), number(change, "+"), "" if error is None else f"± {error:.3f}")


def figures_title(report: Mapping[str, Any]) -> str:
    """Only a run is known to have kept its queries out of training."""
    queries, reward = report["queries"], report.get("reward")
    title = f"On {queries:,} {'held-out ' if 'run' in report else ''}{'query' if queries == 1 else 'queries'}"
    return f"{title}, by the reward {reward}" if reward else title


def cascade_notes(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What only a cascade's report has, each as a heading and its figures."""
    if (skeleton := report.get("skeleton")) and skeleton["quadruples"]:
        yield (
            "Skeleton F1",
            f"{skeleton['f1']:.3f} pretrained, {skeleton['f1_after']:.3f} after, "
            f"{skeleton['rule_f1']:.3f} by the stop-word rule",
        )
    if use := report.get("skeleton_use"):
        gaps = (f"{label} {use[name]['gap']:+.3f} ± {use[name]['gap_error']:.3f}" for name, label in _SKELETONS.items())
        yield "Its own skeletons' lead over others", ", ".join(gaps)
    if copies := copies_left_out(report.get("corpus") or {}):
        yield "Test pairs left out", copies
    if critic := report.get("critic"):
        yield (
            "The critic prefers the human response to",
            f"a random one {critic['beats_random']:.0%}, a generated one {critic['beats_generated']:.0%}, "
            f"the query echoed {critic['beats_echo']:.0%}",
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


def headline(report: Mapping[str, Any]) -> tuple[str, str]:
    """The verdict and its reason."""
    if "verdict" in report:
        return report["verdict"], report.get("reason", "")
    found = "It has warnings." if report["warnings"] else "It has no warnings."
    return "not recorded", f"This report was written before reports had a verdict. {found}"


def with_error(value: float | None, error: float | None, digits: int = 3) -> str:
    if value is None or error is None:
        return number(value, "+")
    return f"{value:+.{digits}f} ± {error:.{digits}f}".replace(" ", "\N{NO-BREAK SPACE}")


def differences_title(differences: Sequence[Mapping[str, Any]]) -> str:
    return f"Paired differences from {differences[0]['against']}"


def difference_rows(differences: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Under `DIFFERENCE_HEADS`."""
    for found in differences:
        reward, length = with_error(found["reward"], found["reward_error"]), (found["length"], found["length_error"])
        same = MISSING if found["same_share"] is None else f"{found['same_share']:.0%}"
        yield found["run"], reward, found["reading"], with_error(*length, 1), same


def difference_notes(differences: Sequence[Mapping[str, Any]]) -> list[str]:
    return [f"{found['run']}: {note}" for found in differences for note in found["notes"]]
