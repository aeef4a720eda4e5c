"""An old import path, until its last users have moved."""

from dialogym.corpus.text import jaccard as jaccard
from dialogym.corpus.text import proxy_skeleton as proxy_skeleton
from dialogym.corpus.text import skeleton_text as skeleton_text
