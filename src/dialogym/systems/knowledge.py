"""A knowledge graph: reading its triples, linking a query's words to facts, and TransE's vectors of them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dialogym.corpus.corpus import reading_arrays
from dialogym.corpus.records import raw_rows
from dialogym.corpus.sources import Source
from dialogym.corpus.text import tokenize
from dialogym.errors import DialogymError
from dialogym.files import read_manifest, write_manifest
from dialogym.models.fitting import Batches, fit
from dialogym.models.network import Network
from dialogym.progress import SILENT, Progress

WHERE_TO_GET = (
    "Get ConceptNet's assertions dump from https://github.com/commonsense/conceptnet5/wiki/Downloads, "
    "or use any file with a relation, a head and a tail on each line, with tabs between them."
)
_COLUMNS = ("relation", "head", "tail")
_LONGEST_MENTION = 4
_FEW_RELATIONS = 20
_MARGIN, _BATCH, _RATE = 0.5, 4096, 0.05  # of TransE


class Fact(NamedTuple):
    """A triple, as seen from the end that the query has."""

    place: int
    """Of the last token of that end, in the query."""
    source: int
    relation: int
    target: int
    is_reversed: bool
    """Whether the query has the tail."""


@dataclass(frozen=True)
class Graph:
    entities: list[str]
    """Each as its tokens, with spaces between them."""
    relations: list[str]
    triples: np.ndarray
    """Rows of (head, relation, tail)."""

    def link(self, words: Sequence[str], most: int, stop_words: Collection[str] = ()) -> list[Fact]:
        """The facts about runs of `words`. The entities take turns, so that each has some among the `most`.

        Stop words are linked only if nothing else is.
        """
        spans = [
            (end - 1, self._ids[phrase], all(word in stop_words for word in words[start:end]))
            for start in range(len(words))
            for end in range(start + 1, min(start + _LONGEST_MENTION, len(words)) + 1)
            if (phrase := " ".join(words[start:end])) in self._ids
        ]
        mentions = {entity: place for place, entity, is_common in spans if not is_common}
        mentions = mentions or {entity: place for place, entity, _ in spans}
        turns = zip_longest(*(self._facts_of(entity, place, most) for entity, place in mentions.items()))
        return list(islice(filter(None, chain.from_iterable(turns)), most))

    def is_same(self, other: "Graph") -> bool:
        names = (self.entities, self.relations) == (other.entities, other.relations)
        return names and np.array_equal(self.triples, other.triples)

    def describe(self, fact: Fact) -> str:
        head, tail = (fact.target, fact.source) if fact.is_reversed else (fact.source, fact.target)
        return f"{self.entities[head]} {self.relations[fact.relation]} {self.entities[tail]}"

    def is_useful(self, fact: Fact, query: Sequence[str], response: Sequence[str]) -> bool:
        """Whether its other end is in the response, and not in the query already."""
        target = f" {self.entities[fact.target]} "
        return target in f" {' '.join(response)} " and target not in f" {' '.join(query)} "

    def _facts_of(self, entity: int, place: int, most: int) -> Iterator[Fact]:
        edges, starts = self._edges
        rows = edges[starts[entity] : starts[entity + 1]][:most].tolist()
        return (Fact(place, source, relation, target, bool(back)) for source, relation, target, back in rows)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {entity: number for number, entity in enumerate(self.entities)}

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Both ways, by source. The shortest targets come first, as a response is likeliest to have those."""
        ways = [
            np.pad(rows, ((0, 0), (0, 1)), constant_values=back)
            for back, rows in enumerate((self.triples, self.triples[:, ::-1]))
        ]
        edges, sizes = np.stack(ways, 1).reshape(-1, 4), np.array([entity.count(" ") for entity in self.entities])
        edges = edges[np.lexsort((sizes[edges[:, 2]], edges[:, 0]))]
        return edges, np.searchsorted(edges[:, 0], np.arange(len(self.entities) + 1))

    def save(self, folder: Path) -> None:
        np.save(folder / "triples.npy", self.triples)
        write_manifest(folder / "graph.json", "graph", 1, entities=self.entities, relations=self.relations)

    @classmethod
    def load(cls, folder: Path) -> "Graph":
        manifest = read_manifest(folder / "graph.json", "graph", 1)
        with reading_arrays(folder / "triples.npy") as path:
            return cls(manifest["entities"], manifest["relations"], np.load(path))


def read_graph(file: str, language: str = "en", progress: Progress = SILENT) -> Graph:
    """Of ConceptNet's dump, the triples whose ends are both in `language`. Repeats and loops are dropped."""
    source = Source(Path(file).expanduser())
    if not source.file.is_file():
        raise DialogymError(f"There is no knowledge file {file}. {WHERE_TO_GET}")
    entities, relations = defaultdict[str, int](count().__next__), defaultdict[str, int](count().__next__)
    triples = {
        (entities[head], relations[relation], entities[tail]): None
        for relation, head, tail in _triples(source, language, progress)
        if head != tail
    }
    if not triples:
        raise DialogymError(f"{file} holds no triple. Of ConceptNet's dump, --knowledge-language {language} is read.")
    if len(relations) > max(_FEW_RELATIONS, 2 * len({head for head, _, _ in triples})):
        raise DialogymError(
            f"{file} has {len(relations):,} relations and far fewer heads, so its columns seem to be in another order. "
            "Name them in a first line, such as head, relation and tail, with tabs between them."
        )
    return Graph(list(entities), list(relations), np.array(list(triples), dtype=np.int32))


def _triples(source: Source, language: str, progress: Progress) -> Iterator[tuple[str, str, str]]:
    order = [0, 1, 2]
    for number, row in progress.track("Read the knowledge", raw_rows(source.lines(), "\t"), 0):
        cells = [cell.strip() for cell in "\t".join(row).rstrip().split("\t")]
        if cells[0].startswith("/a/") and len(cells) >= 4:
            if not all(end.startswith(f"/c/{language}/") for end in cells[2:4]):
                continue
            cells = cells[1:4]
        elif sorted(names := [cell.lower() for cell in cells[:3]]) == sorted(_COLUMNS):
            order = [*map(names.index, _COLUMNS)]
            continue
        has_weight = len(cells) == 4 and cells[3].replace(".", "", 1).isdecimal()
        if not (len(cells) == 3 or has_weight) or not all(cells):
            raise DialogymError(
                f"{source}, line {number}: expected a relation, a head and a tail, with tabs between them, "
                f"and found {cells!r:.100}."
            )
        relation, head, tail = (cells[place] for place in order)
        yield relation.removeprefix("/r/"), _entity(head), _entity(tail)


def _entity(name: str) -> str:
    """`Ice cream`, `ice_cream` and `/c/en/ice_cream/n` are one."""
    name = name.split("/")[3] if name.startswith("/c/") and name.count("/") > 2 else name
    return " ".join(tokenize(name.replace("_", " ")))


class TransE(Network):
    """Bordes et al. (2013): vectors in which a triple's head plus its relation lies near its tail."""

    kind = "transe"

    def __init__(self, entities: int, relations: int, size: int) -> None:
        super().__init__()
        self.sizes = {"entities": entities, "relations": relations, "size": size}
        self.entities, self.relations = nn.Embedding(entities, size), nn.Embedding(relations, size)
        self.entities.weight.data *= 0.1
        self.relations.weight.data /= size**0.5

    def entity(self, ids: Tensor) -> Tensor:
        """Of unit length."""
        return nn.functional.normalize(self.entities(ids), dim=-1)

    def loss(self, triples: Tensor, others: Tensor, replaces_head: Tensor) -> Tensor:
        """The margin loss of triples [B, 3], against each with its head or its tail replaced by one of `others`."""
        head, tail, other = self.entity(torch.stack([triples[:, 0], triples[:, 2], others]))
        relation = self.relations(triples[:, 1])
        false = torch.where(replaces_head[:, None], other - tail, head - other) + relation
        return (_MARGIN + (head + relation - tail).norm(dim=-1) - false.norm(dim=-1)).relu().mean()

    @classmethod
    def fit(cls, graph: Graph, size: int, steps: int, device: torch.device, progress: Progress) -> "TransE":
        network, rng = cls(len(graph.entities), len(graph.relations), size).to(device), np.random.default_rng(0)
        draws, triples = Batches(np.zeros(len(graph.triples)), _BATCH, rng), torch.from_numpy(graph.triples).long()

        def loss() -> Tensor:
            drawn = triples[next(draws)].to(device)
            others = torch.randint(len(graph.entities), (len(drawn),), device=device)
            return network.loss(drawn, others, torch.rand(len(drawn), device=device) < 0.5)

        fit(network, loss, draws, stage="Train TransE", steps=steps, rate=_RATE, clip_norm=5, progress=progress)
        return network
