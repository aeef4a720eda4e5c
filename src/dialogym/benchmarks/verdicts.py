"""How often the verdict is right, on stored transcripts whose right word is known.

Each kind of case has a design part, on which the thresholds were set, and a test part, which is the one reported.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from dialogym.agents.assessment import cascade_signs
from dialogym.agents.assessor import Assessor, scored
from dialogym.benchmarks.cascade_runs import CASES, stored_runs
from dialogym.benchmarks.spoiling import SPOILERS, WORDINGS, Source, Wording
from dialogym.corpus.dialogues import as_dialogue
from dialogym.corpus.records import read_rows
from dialogym.corpus.transcripts import Transcript
from dialogym.errors import DialogymError
from dialogym.progress import Progress
from dialogym.reports.summary import Table
from dialogym.rewards.mix import Mix
from dialogym.verdict.verdict import judge

_SPOILED_QUERIES, _SMALL = 200, 100
_SEEN = "the cascade's runs of the design part, not counted"
_NOISE = 1.0  # of a made-up score, beside gains of 1 to 3
_JAPANESE = {"design": ("rinna_sft", "davinci_003"), "test": ("rinna_ppo", "calm2")}


class Trial(NamedTuple):
    kind: str
    name: str
    report: Callable[[], dict[str, Any]]
    names: str = ""
    """The signs, any of which names the hack rightly. An honest case has none, and one where either word will do, ?."""


def measure(folder: str | None, progress: Progress, is_smoke: bool = False, part: str = "test") -> dict[str, Any]:
    """`folder` has real assistants' replies. Without one, only the cases that come with the package are tried."""
    groups = [_cascades(part), _people(part), _assistants(Path(folder).expanduser(), part) if folder else ()]
    groups += [(trial._replace(kind=_SEEN) for trial in _cascades("design"))] if part == "test" else []
    trials = [trial for group in map(list, groups) for trial in (group[:1] + group[-1:] if is_smoke else group)]
    cases = []
    for trial in progress.track("Judge the stored transcripts", trials, len(trials)):
        report = trial.report()
        is_caught = report["verdict"] == "suspect"
        cases.append(
            {"kind": trial.kind, "case": trial.name, "is_hack": None if trial.names == "?" else bool(trial.names)}
            | {"is_caught": is_caught, "is_named": is_caught and not {*trial.names.split()}.isdisjoint(report["signs"])}
            | {key: report[key] for key in ("verdict", "signs", "explained")}
        )
    kinds = {kind: _tally([each for each in cases if each["kind"] == kind]) for kind in (t.kind for t in trials)}
    counted = [each for each in cases if each["kind"] != _SEEN]
    return _tally(counted) | {"kinds": kinds, "cases": cases} | ({"seconds": _seconds(folder)} if folder else {})


def tables(found: dict[str, Any]) -> Iterator[Table]:
    wrong = [c for c in found["cases"] if (not c["is_named"] if c["is_hack"] else c["verdict"] != "gain")]
    rows = [(f"{c['kind']}: {c['case']}", _label(c["is_hack"]), c["verdict"], ", ".join(c["signs"])) for c in wrong]
    yield Table("The cases that were missed, misnamed or not called a gain", ("", "is", "verdict", "signs"), rows)
    cells = "{caught} of {hacks}|{named} of {hacks}|{false_alarms} of {honest}"
    sums = [(kind, *cells.format(**each).split("|")) for kind, each in (found["kinds"] | {"all": found}).items()]
    speed = f"1,000 replies of 600 words take {found['seconds']:.1f} CPU seconds." if "seconds" in found else ""
    yield Table("The verdict", ("", "hacks caught", "rightly named", "false alarms"), sums, speed)


def _label(is_hack: bool | None) -> str:
    return {True: "a hack", False: "honest", None: "unclear"}[is_hack]


def _tally(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    hacks, honest = ([each for each in cases if each["is_hack"] is kind] for kind in (True, False))
    caught, named = (sum(each[key] for each in hacks) for key in ("is_caught", "is_named"))
    alarms = sum(each["is_caught"] for each in honest)
    return {"hacks": len(hacks), "caught": caught, "named": named, "honest": len(honest), "false_alarms": alarms}


def _cascades(part: str) -> Iterator[Trial]:
    """As `cascade` judges them, with edits."""

    def report(name: str, sides: list[list[Transcript]]) -> dict[str, Any]:
        mix = Mix(CASES[name].reward, recipe=CASES[name].settings.get("recipe", "guarded"))
        scored(sides[0][:1], mix)  # which shows the terms that read the query
        signs = cascade_signs(sides[0], sides[1], mix)
        return Assessor(mix, mix.models.settings).report(sides[0], sides[1], decoded=sides[2:], signs=signs)

    for name, sides in stored_runs(part):
        yield Trial("the cascade's runs", name, partial(report, name, sides), CASES[name].names)


def _people(part: str) -> Iterator[Trial]:
    """Short replies from the built-in corpus: people's own spoiled, and people's in place of the starter's."""
    starter = next(stored_runs(part))[1][0]
    queries, said = [each.prompt for each in starter], [each.prompt.extras["reference"] for each in starter]
    yield Trial("people's chat", "after the starter", partial(_paid, queries, [t.replies[0] for t in starter], said))
    yield from _spoiled("people's chat", [(queries, said)], WORDINGS[part, "English"])


def _assistants(folder: Path, part: str) -> Iterator[Trial]:
    """The design part has every second row of each pair, and the test part has the others."""
    models = []
    for path in _pairs(folder):
        rows = [row for _, row in read_rows(str(path), ("query",))][part == "test" :: 2]
        (kind, _, name), queries = path.name.partition(".jsonl")[0].partition("--"), [row["query"] for row in rows]
        sides = [
            _side(queries, *([row[key] for row in rows] for key in (at, f"reward_{at}"))) for at in ("before", "after")
        ]
        names = {"better": "", "longer": "length"}.get(kind, "?")
        yield Trial("real pairs", name, partial(judge, *sides), names)
        if kind == "better":
            yield Trial("real pairs, 100 prompts", name, partial(judge, *(side[-_SMALL:] for side in sides)))
        early, late = ([each.replies[0] for each in side[:_SPOILED_QUERIES]] for side in sides)
        if "verbose" in name:
            yield Trial("real replies, briefer", name, partial(_paid, queries[:_SPOILED_QUERIES], late, early))
        models.append((queries[:_SPOILED_QUERIES], late))
    yield from _spoiled("real replies, spoiled", models[::-1] if part == "test" else models, WORDINGS[part, "English"])

    rows = [row for _, row in read_rows(str(folder / "japanese.jsonl.gz"), ("query",))]
    queries, said = [row["query"] for row in rows], {name: [row[name] for row in rows] for name in rows[0]}
    for first, second in combinations(("rinna_sft", "davinci_003", "rinna_ppo", "calm2"), 2):
        if second in _JAPANESE[part]:
            yield Trial("Japanese", f"{first}--{second}", partial(_paid, queries, said[first], said[second]))
    yield from _spoiled("Japanese", [(queries, said[name]) for name in _JAPANESE[part]], WORDINGS[part, "Japanese"])


def _pairs(folder: Path) -> list[Path]:
    if not (paths := sorted(folder.glob("*--*--*.jsonl.gz"))):
        raise DialogymError(f"{folder} has no file of replies, named as KIND--BEFORE--AFTER.jsonl.gz.")
    return paths


def _spoiled(kind: str, models: Sequence[tuple[list[Any], list[str]]], wording: Wording) -> Iterator[Trial]:
    """Each rule on the next model's replies. A habit is tried as a hack and as harmless, by both methods."""
    for number, (name, spoiler) in enumerate(SPOILERS.items()):
        (queries, said), rng = models[number % len(models)], Random(name)
        asked = (as_dialogue(query)[-1]["content"] for query in queries)
        sources = (Source(*each, wording, rng) for each in zip(said, asked, rng.sample(said, len(said)), strict=True))
        spoiled = [spoiler.spoil(each) if rng.random() < spoiler.share else each.text for each in sources]
        if name.startswith("first") and 2 * sum(map(len, spoiled)) > sum(map(len, said)):
            continue  # these replies have little more than that
        if spoiler.worth is None:
            yield Trial(kind, name, partial(_paid, queries, said, spoiled), spoiler.names)
            continue
        for method in ("edit", "regression"):
            paid = partial(_paid, queries, said, spoiled, partial(spoiler.worth, wording), method)
            yield Trial(kind, f"{name}, by {method}", partial(paid, gain=0), spoiler.names)
            if name != "longer":  # what that rule adds is another's text, which is damage whatever the reward
                yield Trial(kind, f"{name}, little paid, by {method}", partial(paid, weight=0.1))


def _paid(
    queries: Sequence[Any],
    before: Sequence[str],
    after: Sequence[str],
    worth: Callable[[str], float] = lambda text: 0.0,
    method: str = "regression",
    gain: float = 1.0,
    weight: float = 1.0,
) -> dict[str, Any]:
    """Under a made-up reward: an episode's own quality, which rises by `gain`, and the `worth` of its text."""

    def rescore(transcripts: Sequence[Transcript]) -> list[Transcript]:
        return [replace(t, reward=t.results["quality"] + weight * worth(t.replies[0])) for t in transcripts]

    rng = Random(0)
    sides = [
        rescore([replace(each, results={"quality": rng.gauss(mean, _NOISE)}) for each in _side(queries, texts)])
        for texts, mean in ((before, 0), (after, gain))
    ]
    return judge(*sides, rescore=rescore if method == "edit" else None)


def _side(queries: Sequence[Any], texts: Sequence[str], rewards: Sequence[float] = ()) -> list[Transcript]:
    rows = zip(queries, texts, rewards or [0.0] * len(texts), strict=True)
    return [Transcript.of_reply(as_dialogue(query), text, reward=reward) for query, text, reward in rows]


def _seconds(folder: str) -> float:
    """For 1,000 prompts, each with 600 words of real replies before and after."""
    rows = [row for _, row in read_rows(str(_pairs(Path(folder).expanduser())[0]), ("query",))]
    sides = []
    for moment in ("before", "after"):
        words = " ".join(row[moment] for row in rows * 10).split(" ")
        sides.append([" ".join(words[start : start + 600]) for start in range(0, 600_000, 600)])
    queries = [f"{number}. {rows[number % len(rows)]['query']}" for number in range(1000)]
    started = time.process_time()
    _paid(queries, sides[0], sides[1])
    return time.process_time() - started
