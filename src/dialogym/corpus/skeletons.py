"""An old import path, until its last users have moved."""

from dialogym.corpus.text import jaccard, proxy_skeleton, skeleton_text

__all__ = ["jaccard", "proxy_skeleton", "skeleton_text"]
