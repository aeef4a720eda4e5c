"""An old import path, until its last users have moved."""

from dialogym.corpus.retrieval import Neighbours as Neighbours
from dialogym.corpus.retrieval import by_response as by_response
from dialogym.corpus.retrieval import every_pair as every_pair
from dialogym.corpus.retrieval import find_neighbours as find_neighbours
from dialogym.corpus.retrieval import find_quadruples as find_quadruples
from dialogym.corpus.retrieval import proxy_labels as proxy_labels
