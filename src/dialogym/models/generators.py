"""The kinds of network that can be the cascade's second agent."""

from pathlib import Path

from dialogym.files import format_of
from dialogym.models.cascade import Generator
from dialogym.models.causal import CausalLm
from dialogym.models.language import Subwords, TextResponder
from dialogym.models.rgrw import Rgrw

AnyGenerator = Generator | TextResponder


def load_generator(folder: Path) -> AnyGenerator:
    kinds: dict[str | None, type[AnyGenerator]] = {f"dialogym-{kind.kind}": kind for kind in (CausalLm, Rgrw)}
    return kinds.get(format_of(folder / "model.json"), Generator).load(folder)


def subwords_of(generator: AnyGenerator) -> Subwords | None:
    """None for one that writes the corpus's words."""
    return generator.subwords if isinstance(generator, TextResponder) else None
