"""An old import path, until its last users have moved."""

from dialogym.corpus.splits import are_near_copies as are_near_copies
from dialogym.corpus.splits import without_dialogues as without_dialogues
from dialogym.corpus.splits import without_pairs_of as without_pairs_of
