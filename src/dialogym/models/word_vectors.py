"""Word vectors from the corpus's own co-occurrences. They start every network's embeddings."""

from __future__ import annotations

import numpy as np
import scipy  # its parts load when first used, which only training does
import torch
from torch import Tensor, nn

from dialogym.corpus.corpus import Corpus
from dialogym.corpus.text import END, PAD
from dialogym.models.network import Network

VECTOR_NORM = 2.5
"""The length of an agent's word vectors before training."""


class WordVectors(Network):
    kind = "word-vectors"
    frequencies: Tensor

    def __init__(self, words: int, embedding_size: int) -> None:
        super().__init__()
        self.sizes = {"words": words, "embedding_size": embedding_size}
        self.weight = nn.Parameter(nn.functional.normalize(torch.randn(words, embedding_size)), False)
        self.register_buffer("frequencies", torch.ones(words))

    @classmethod
    def fit(cls, corpus: Corpus, embedding_size: int) -> WordVectors:
        """The truncated SVD of positive pointwise mutual information, on the training pairs.

        A word's contexts are its two neighbours, for grammar, and the other words of its pair, for topic.
        """
        words = len(corpus.vocabulary)
        pairs = corpus.critic_pairs
        responses = corpus.response_ids(pairs)
        both = np.concatenate([corpus.query_ids(pairs), responses], 1)
        bags = _counts(np.indices(both.shape)[0], both, (len(pairs), words)).sign()
        following = _counts(responses[:, :-1], responses[:, 1:], (words, words))
        contexts = scipy.sparse.hstack([_ppmi(bags.T @ bags), _ppmi(following), _ppmi(following.T)]).tocsr()
        rank = min(embedding_size, words - 1)
        left, strengths = _truncated_svd(contexts, rank)

        vectors = cls(words, embedding_size)
        found = torch.from_numpy((left * np.sqrt(strengths)).astype(np.float32))
        seen = torch.from_numpy(np.diff(contexts.indptr) > 0)
        vectors.weight[seen] = nn.functional.pad(
            nn.functional.normalize(found[seen] - found[seen].mean(0)), (0, embedding_size - rank)
        )
        counts = np.bincount(responses[responses != PAD], minlength=words) + 1.0
        counts[END] = len(pairs)
        vectors.frequencies.copy_(torch.from_numpy(counts / counts.sum()))
        return vectors

    def rarity(self) -> Tensor:
        """Near 1 for a rare word, near 0 for a common one and 0 for a special token: [words]."""
        weights = 1e-3 / (1e-3 + self.frequencies)
        weights[: END + 1] = 0
        return weights

    def embed(self, ids: Tensor) -> Tensor:
        """The unit vector of each row's words, rare ones counting most: [B, embedding_size]."""
        return nn.functional.normalize((self.weight[ids] * self.rarity()[ids][..., None]).sum(1))


def _truncated_svd(matrix: scipy.sparse.csr_array, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The left vectors, and their singular values."""
    try:
        return scipy.sparse.linalg.svds(
            matrix, rank, v0=np.ones(matrix.shape[0], np.float32), return_singular_vectors="u"
        )[:2]
    except scipy.sparse.linalg.ArpackError:  # many of the values are equal, as in a corpus that is made from a template
        cells = matrix.tocoo()
        places, values = torch.from_numpy(np.stack([cells.row, cells.col])), torch.from_numpy(cells.data)
        same = torch.sparse_coo_tensor(places, values, cells.shape, check_invariants=True)
        left, strengths, _ = torch.svd_lowrank(same, rank)
        return left.numpy(), strengths.numpy()


def _counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    real = columns != PAD
    return scipy.sparse.csr_array((np.ones(real.sum(), np.float32), (rows[real], columns[real])), shape=shape)


def _ppmi(counts: scipy.sparse.sparray) -> scipy.sparse.csr_array:
    # Raising the contexts' counts to 0.75 keeps rare ones from ruling the matrix.
    rows, columns = counts.sum(1), counts.sum(0) ** 0.75
    cells = counts.tocoo()
    values = np.log(cells.data * columns.sum() / (rows[cells.row] * columns[cells.col])).clip(min=0)
    matrix = scipy.sparse.csr_array((values.astype(np.float32), (cells.row, cells.col)), shape=counts.shape)
    matrix.eliminate_zeros()
    return matrix
