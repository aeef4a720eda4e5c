"""Old import paths, until their last users have moved."""

from dialogym.corpus.rows import Row, number_in

__all__ = ["Row", "number_in"]
