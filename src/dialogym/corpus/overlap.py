"""An old import path, until its last users have moved."""

from dialogym.corpus.splits import are_near_copies, without_dialogues, without_pairs_of

__all__ = ["are_near_copies", "without_dialogues", "without_pairs_of"]
