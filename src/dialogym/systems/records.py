"""A comparison's folder: a run's folder that also has the test queries and a record of each finished system."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dialogym.files import read_manifest, write_manifest
from dialogym.runs.folder import RunFolder, file_stem
from dialogym.settings import CommonSettings, Settings
from dialogym.systems.settings import OWN, CompareSettings

FORMAT_VERSION = 1
Queries = Sequence[Mapping[str, Any]]


def dialogues_in(queries: Queries) -> list[tuple[str, ...]]:
    return [(*row["context"], row["query"]) for row in queries]


@dataclass
class SystemRecord:
    """What one system did. Each list has an entry for each test query."""

    name: str
    source: str
    replies: list[dict[str, str]]
    log_likelihoods: list[float] | None = None
    """Of the human responses."""
    updates: int | None = None
    helper_updates: int | None = None
    seconds_a_reply: float | None = None
    skeletons: dict[str, list[list[int]]] = field(default_factory=dict)
    """For each masker, the words of each outcome in each held-out pair's quadruples."""
    findings: dict[str, Any] = field(default_factory=dict)
    measures: dict[str, list[float]] = field(default_factory=dict)
    """A judge's may cover only the first queries."""
    instruments: dict[str, Any] = field(default_factory=dict)
    """The judges and the word vectors behind `measures`."""
    timings: list[float] = field(default_factory=list)
    """The seconds for each of the first queries alone, of which `seconds_a_reply` is the median."""
    place: int = 0
    """Its row in the tables."""

    def __post_init__(self) -> None:
        if self.instruments and "judges" not in self.instruments:  # from when a comparison had only one judge
            name, digest = self.instruments["judge"] or OWN, self.instruments.get("judge_digest")
            self.instruments["judges"] = {"critic": {"name": name, "digest": digest, "kinship": ""}}

    @property
    def responses(self) -> list[str]:
        return [reply["response"] for reply in self.replies]

    @property
    def has_seed(self) -> bool:
        """Whether another seed might give other replies. Retrieval alone has none, and a file's is not ours to set."""
        return self.updates is not None and self.source != "ir"


class ComparisonFolder(RunFolder):
    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / "comparison.json").is_file()

    @cached_property
    def identity(self) -> str:
        """Ties ratings to this comparison, and to copies of its folder."""
        return read_manifest(self.path / "comparison.json", "comparison", FORMAT_VERSION)["identity"]

    @classmethod
    def open(cls, path: str | Path | None) -> "ComparisonFolder":
        folder = cls(Path(path or "").expanduser())
        _ = folder.identity  # any other folder is refused
        return folder

    def begin(self, settings: Settings) -> None:
        mark = partial(write_manifest, kind="comparison", version=FORMAT_VERSION, identity=uuid.uuid4().hex)
        self.create(self.path, settings, lambda folder: mark(folder / "comparison.json"))

    def settings(self, schema: type[CommonSettings] = CompareSettings) -> Any:
        return super().settings(schema)

    def queries(self) -> list[dict[str, Any]]:
        return self.read_lines("queries.jsonl")

    def records(self) -> list[SystemRecord]:
        """In the order in which the systems finished, and then the human responses."""
        stored = (read_manifest(file, "system", FORMAT_VERSION) for file in self.path.glob("systems/*.json"))
        records = [SystemRecord(**{part.name: values[part.name] for part in fields(SystemRecord)}) for values in stored]
        return sorted(records, key=lambda record: (record.name == "human", record.place))

    def finished(self) -> set[str]:
        return {record.name for record in self.records()}

    def repeats(self) -> list["ComparisonFolder"]:
        """The comparisons in `seeds/`, each of which has some of these systems with another seed."""
        paths = (path for path in self.path.glob("seeds/*") if path.name.isdecimal() and self.is_at(path))
        return [*map(self.open, sorted(paths, key=lambda path: int(path.name)))]

    def save(self, record: SystemRecord) -> None:
        (self.path / "systems").mkdir(exist_ok=True)
        record.place = record.place or 1 + len(list(self.path.glob("systems/*.json")))
        write_manifest(self.path / f"systems/{file_stem(record.name)}.json", "system", FORMAT_VERSION, **asdict(record))
