"""What a comparison is asked for: its settings, and its systems by their names."""

import difflib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from dialogym.errors import DialogymError
from dialogym.settings import Settings

BUILT_IN = {
    "ir": ("skeleton_paper:Ir", "the response to the most similar training query, by BM25"),
    "ir-rerank": ("skeleton_paper:IrRerank", "an inverse model chooses among the retrieved responses"),
    "seq2seq": ("skeleton_paper:Seq2Seq", "an attention encoder-decoder"),
    "mmi": ("skeleton_paper:Mmi", "an inverse model chooses among seq2seq's best responses"),
    "editvec": ("skeleton_paper:Editvec", "rewrites the retrieved response by the edit vector"),
    "skp": ("skeleton_paper:Skp", "the generator, with the intact retrieved response as its skeleton"),
    "jnt": ("skeleton_paper:Jnt", "masker and generator as one network"),
    "cas": ("skeleton_paper:Cas", "the cascade, as a run trains and decodes it; brings the next three"),
    "cas-single": ("skeleton_paper:CasSingle", "the likeliest of the responses from several pairs"),
    "cas-multiple": ("skeleton_paper:CasMultiple", "one response from several pairs' skeletons"),
    "cas-critic": ("skeleton_paper:CasCritic", "its critic chooses among those responses"),
    "ts2s": ("ts2s:Ts2S", "a transformer encoder-decoder"),
    "copy": ("pointers:Copy", "an LSTM encoder-decoder that can copy from the query"),
    "gends": ("facts:Gends", "writes common words or entities; needs --knowledge, as do the next two"),
    "ccm": ("facts:Ccm", "static and dynamic attention over the facts of each word"),
    "conkadi": ("facts:Conkadi", "selects facts, and mixes common, copied and entity words"),
    "rgrw": ("rgrw:RgrwSystem", "BERT and a frozen GPT-2, joined by a plain and a weighted attention"),
    "rgrw-no-eda": ("rgrw:RgrwNoEda", "rgrw without the plain encoder-decoder attention"),
    "rgrw-no-rw": ("rgrw:RgrwNoRw", "rgrw without the response weight's attention"),
    "rgrw-low": ("rgrw:RgrwLow", "rgrw with the first third of GPT-2's blocks trained too"),
    "rgrw-high": ("rgrw:RgrwHigh", "rgrw with the last third of GPT-2's blocks trained too"),
}
"""Each name's class within `dialogym.systems`, and a line about it."""
RGRW_RIVALS = ("ts2s", "copy", "gends", "ccm", "conkadi")
KNOWING = ["gends", "ccm", "conkadi"]
SEVERAL = ("cas-single", "cas-multiple", "cas-critic")
OWN = "own"
"""As a judge, the critic that the comparison trains for that."""
_SIZES: dict[str, dict[str, Any]] = {
    "smoke": {"candidates": 10, "retrieved_pairs": 3, "test_queries": 100, "generator_steps": 100, "transe_steps": 40},
    "small": {"generator_steps": 1500, "inverse_steps": 600, "judge_steps": 700, "test_queries": 1000, "beam": 5},
    "paper": {"judge_steps": 20000, "test_queries": 1000, "facts": 160, "entity_size": 100, "transe_steps": 20000},
}
_STUDIES: dict[str, dict[str, Any]] = {
    "skeleton": {},
    "rgrw": {"systems": ["ts2s", "copy", "rgrw", "rgrw-no-eda", "rgrw-no-rw"], "min_words": 4, "max_words": 20},
}


class CompareGroup(BaseModel):
    """The comparison"""

    study: Literal["skeleton", "rgrw"] = Field(
        default="skeleton", description="whose systems and corpus filter to take: rgrw has turns of 4 to 20 words"
    )
    systems: list[str] = Field(
        default=["ir", "ir-rerank", "seq2seq", "mmi", "editvec", "skp", "jnt", "cas"],
        description="built-in systems, file.py:Class, module:Class, or a .jsonl or .txt file of responses",
    )
    seeds: int = Field(default=1, description="train each system with this many seeds, from --seed up", ge=1, le=100)
    judge: str = Field(default="", description="the critic that scores the systems: strong, lm, a folder, or own")
    also_judge: list[str] = Field(default=[], description="a further judge, shown beside it, or none; may repeat")
    judged_queries: int = Field(default=0, description="judge only this many of the test queries; 0 is all", ge=0)
    equal_pairs: bool = Field(default=False, description="train RGRW on as many pairs as its rivals, which is slow")
    exact_tuning: bool = Field(default=False, description="train RGRW without a sampled softmax or 8-bit products")
    word_vectors: str = Field(default="", description="for the embedding metrics: a GloVe or word2vec text file")
    candidates: int = Field(default=100, description="responses that mmi and ir-rerank choose among", ge=1, le=1000)
    retrieved_pairs: int = Field(default=5, description="pairs that cas-single and its kin use", ge=1, le=100)
    joint_weight: float = Field(default=1.0, description="weight of the skeleton's loss in jnt (Eq. 9)", ge=0)
    knowledge: str = Field(default="", description="triples for gends, ccm and conkadi, or ConceptNet's dump")
    knowledge_language: str = Field(default="en", description="the language to take from that dump")
    facts: int = Field(default=64, description="most candidate facts for a query", ge=1, le=160)
    entity_size: int = Field(default=32, description="width of TransE's vectors", ge=2, le=4096)
    transe_steps: int = Field(default=600, description="training steps of TransE", ge=1)

    @field_validator("systems")
    @classmethod
    def _split_at_commas(cls, given: list[str]) -> list[str]:
        return list(dict.fromkeys(name.strip() for item in given for name in item.split(",") if name.strip()))

    @field_validator("judge")
    @classmethod
    def _own_is_the_default(cls, given: str) -> str:
        return "" if given == OWN else given

    @field_validator("also_judge")
    @classmethod
    def _none_is_no_judge(cls, given: list[str]) -> list[str]:
        return [name for name in given if name not in ("", "none")]

    @property
    def judges(self) -> list[str]:
        """The main one first. The comparison's own has the empty name."""
        return list(dict.fromkeys([self.judge, *("" if name == OWN else name for name in self.also_judge)]))


class CompareSettings(CompareGroup, Settings):
    @classmethod
    def _presets(cls, chosen: Any) -> dict[str, Any]:
        presets: dict[str, Any] = super()._presets(chosen) | _SIZES[chosen.size] | _STUDIES[chosen.study]
        presets |= {"from_scratch": True, "search": "words"}  # the retrieval that every rewriting system learns from
        if chosen.study == "rgrw" and chosen.knowledge:
            presets["systems"] = [*presets["systems"][:2], *KNOWING, *presets["systems"][2:]]
        pretrained = chosen.study == "rgrw" or any(name.startswith("rgrw") for name in chosen.systems)
        return presets | ({"test_queries": 24, "beam": 1} if pretrained and chosen.size == "smoke" else {})


@dataclass(frozen=True)
class Entry:
    name: str
    source: str
    """What finds it again: a built-in's name, `file.py:Class`, `module:Class` or a file of responses."""

    @property
    def is_file(self) -> bool:
        return self.source.lower().endswith((".jsonl", ".txt"))


def parse_systems(specs: list[str]) -> list[Entry]:
    """Each is a source, or `NAME=source`."""
    if not specs:
        raise DialogymError(f"The list of systems is empty. Choose from {', '.join(BUILT_IN)}.")
    entries: dict[str, Entry] = {}
    for entry in (parse_system(item) for spec in specs for item in (spec, *(SEVERAL if spec.lower() == "cas" else ()))):
        if entries.setdefault(entry.name, entry) != entry:
            raise DialogymError(f"Two systems are called {entry.name}. Name one, as in other={entry.source}.")
    return list(entries.values())


def parse_system(spec: str) -> Entry:
    if spec.lower() in BUILT_IN:
        return Entry(spec.lower(), spec.lower())
    name, _, source = spec.partition("=") if "=" in spec and not Path(spec).is_file() else ("", "", spec)
    if Entry(name, source).is_file:
        name, source = name or Path(source).stem, str(Path(source).expanduser().resolve())
    elif ":" in source:
        place, _, kind = source.rpartition(":")
        name, source = name or kind, f"{Path(place).expanduser().resolve()}:{kind}" if place.endswith(".py") else source
    else:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(spec, BUILT_IN, n=1))
        raise DialogymError(
            f"There is no system called {spec!r}.{guess} Choose from {', '.join(BUILT_IN)}; or give your own as "
            "file.py:Class, or as a .jsonl or .txt file of its responses."
        )
    if name.lower() in (*BUILT_IN, "human"):
        raise DialogymError(f"The name {name} is taken. Give yours another, as in mine={spec.rpartition('=')[2]}.")
    return Entry(name, source)
