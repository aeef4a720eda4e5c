"""The interface of a compared system, and the recording of what a system, or a file of its responses, answers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from timeit import timeit
from typing import Any

import torch

from dialogym.agents.evaluation import SkeletonTest
from dialogym.corpus.records import read_rows
from dialogym.corpus.sources import Source
from dialogym.corpus.text import fingerprint
from dialogym.critics.base import Dialogues
from dialogym.errors import DialogymError
from dialogym.models.cascade import Masker
from dialogym.plugins import load_class
from dialogym.rewards.files import Line
from dialogym.systems.records import Queries, SystemRecord, dialogues_in
from dialogym.systems.settings import BUILT_IN, CompareSettings, Entry
from dialogym.systems.workshop import Workshop

SystemReply = str | Mapping[str, str]
"""A response; or a dict with `response`, and any of `retrieved_query`, `retrieved_response` and `skeleton`."""
_TIMED = 20


class System:
    """One way to answer a query. Only `respond` is required.

    A system that learns does so in its constructor, through `workshop.network`, which trains only once.
    """

    updates = 0
    """Of the network that writes the response, reinforcement learning included."""
    helper_updates = 0
    """Of its other networks: a masker, a critic, an inverse model."""
    pairs = 0
    """The training pairs that the writing network saw, repeats included."""
    chunk = 64
    """The most queries in one call."""
    reads_earlier = False
    """If set, it gets each query as the last of a list of turns."""

    def __init__(self, workshop: Workshop) -> None:
        self.workshop = workshop

    @classmethod
    def check(cls, settings: CompareSettings) -> None:
        """Raise a `DialogymError` if it cannot run with these settings. This is called before any training."""

    def respond(self, queries: Sequence[Any]) -> Sequence[SystemReply]:
        raise NotImplementedError(f"{type(self).__name__} needs a method respond(self, queries)")

    def log_likelihood(self, queries: Sequence[Any], responses: Sequence[str]) -> Sequence[float] | None:
        """Of each response with its end token, for perplexity. None if the system gives no probabilities."""
        return None

    def maskers(self) -> Mapping[str, Masker]:
        """Those to compare with the proxy skeletons, each under the label of its row."""
        return {}

    def findings(self) -> Mapping[str, Any]:
        """What else to keep of it, as JSON. The report shows `warnings` and `notes`, which are lists of sentences."""
        return {}


def system_class(entry: Entry) -> type[System]:
    if entry.source in BUILT_IN:
        return resolve_name(f"dialogym.systems.{BUILT_IN[entry.source][0]}")
    return load_class(entry.source, System)


def make_system(entry: Entry, workshop: Workshop) -> System:
    """It is trained now, if the comparison lacks its networks."""
    return system_class(entry)(workshop if entry.source in BUILT_IN else workshop.apart(entry.name))


@torch.no_grad()
def replies_of(system: System, dialogues: Dialogues) -> list[dict[str, str]]:
    answer = system.respond(queries := _as_read(system, dialogues))
    replies = [{"response": reply} if isinstance(reply, str) else reply for reply in answer or ()]
    if isinstance(answer, str) or len(replies) != len(queries) or not all(map(_is_reply, replies)):
        raise DialogymError(f"respond() must give a text for each of the {len(queries)} queries, not {answer!r:.80}.")
    return [dict(reply) for reply in replies]


def _as_read(system: System, dialogues: Dialogues) -> list[Any]:
    return [[*turns] if system.reads_earlier else turns[-1] for turns in dialogues]


def _is_reply(reply: Any) -> bool:
    return isinstance(reply, Mapping) and "response" in reply and all(isinstance(text, str) for text in reply.values())


def record_system(entry: Entry, system: System, queries: Queries) -> SystemRecord:
    """Its replies to the test queries, with all else that only the system itself can tell."""
    texts, references = dialogues_in(queries), [row["reference"] for row in queries]
    record = SystemRecord(entry.name, entry.source, [], None, int(system.updates), int(system.helper_updates))
    starts, likelihoods = range(0, len(texts), system.chunk), list[float]()
    for start in system.workshop.progress.track(f"Answer with {entry.name}", starts, len(starts)):
        part = slice(start, start + system.chunk)
        record.replies += replies_of(system, texts[part])
        with torch.no_grad():
            found = system.log_likelihood(_as_read(system, texts[part]), references[part])
        likelihoods += [] if found is None else map(float, found)
    if likelihoods and (len(likelihoods) != len(texts) or not all(map(math.isfinite, likelihoods))):
        raise DialogymError("log_likelihood() must give one finite number for each response, or None.")
    record.log_likelihoods = likelihoods or None

    replies_of(system, texts[-1:])  # what a system prepares at its first single query is no part of a reply's time
    record.timings = [timeit(partial(replies_of, system, [text]), number=1) for text in texts[:_TIMED]]
    record.seconds_a_reply = median(record.timings)
    if (maskers := system.maskers()) and (test := SkeletonTest.of_run(system.workshop.resources)):
        record.skeletons = {label: test.counts(masker).tolist() for label, masker in {**maskers, "rule": None}.items()}
    record.findings = dict(system.findings()) | ({"pairs": int(system.pairs)} if system.pairs else {})
    for sentences in (record.findings.get("warnings", []), record.findings.get("notes", [])):
        if not isinstance(sentences, list) or not all(isinstance(sentence, str) for sentence in sentences):
            raise DialogymError(f"findings() must give warnings and notes as lists of texts, not {sentences!r:.80}.")
    return record


def record_file(entry: Entry, queries: Queries, queries_file: object) -> SystemRecord:
    """JSON Lines with `query` and `response` in any order, or plain lines in the order of the queries."""
    if entry.source.lower().endswith(".txt"):
        responses = [line.strip() for _, line in Source(Path(entry.source)).raw_lines()]
        while len(responses) > len(queries) and not responses[-1]:
            responses.pop()
        if (count := len(responses)) != len(queries):
            raise DialogymError(f"{entry.source} has {count} lines, but {queries_file} has {len(queries)} queries.")
    else:
        responses = list(_matched(entry.source, queries, queries_file))
    return SystemRecord(entry.name, entry.source, [{"response": response} for response in responses])


def _matched(file: str, queries: Queries, queries_file: object) -> Iterator[str]:
    """A query that comes twice takes its responses in turn; one response serves every copy.

    The file may be a run's `samples.jsonl`, whose response is `after`.
    """
    exact: dict[str, list[str]] = {}
    for row in starmap(Line.parse, read_rows(file, ["response"])):
        exact.setdefault(row.turns[-1].strip(), []).append(row.text("after" if "after" in row.values else "response"))
    loose = {fingerprint(query): found for query, found in exact.items()}
    for line, query in enumerate((row["query"] for row in queries), 1):
        if not (found := exact.get(query) or loose.get(fingerprint(query))):
            raise DialogymError(f"{file} has no response to a query of {queries_file}, line {line}: {query!r}.")
        yield found.pop(0) if len(found) > 1 else found[0]
