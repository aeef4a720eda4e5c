"""An old import path, until its last users have moved."""

from dialogym.corpus.retrieval import (
    Neighbours,
    by_response,
    every_pair,
    find_neighbours,
    find_quadruples,
    proxy_labels,
)

__all__ = ["Neighbours", "by_response", "every_pair", "find_neighbours", "find_quadruples", "proxy_labels"]
