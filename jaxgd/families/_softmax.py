"""The multinomial loss on the host, with its Hessian."""

import functools
import itertools

import numpy as np

from jaxgd._models.design.matrix import BLOCK_ENTRIES, Matrix
from jaxgd.families._curvature import Curvature, sampled_gram

NEARLY_SURE = 0.01  # the odds against a row's likeliest class, below which they need care
# With this many classes and no more columns, one product gives every pair of classes its block.
MANY_CLASSES, FEW_COLUMNS = 5, 64


class Softmax(Curvature):
    """The probabilities `p` at a fit, and the Hessian: each row's share of diag(p) - p·pᵀ.

    Where one class is nearly sure, 1 - p would lose its digits, so it is summed from the others.
    The arithmetic is in place, as fresh memory would cost a path more than the sums do.

    Attributes:
        risk, slope: The weighted mean loss, and its gradient.
    """

    def __init__(self, y: np.ndarray, share: np.ndarray, f: np.ndarray) -> None:
        gap = f - f.max(axis=0)
        own_gap = np.einsum("ki,ki->i", y, gap)
        odds = np.exp(gap, out=gap)
        total = odds.sum(axis=0)
        rows = np.flatnonzero(total < 1 + NEARLY_SURE)
        sure = odds[:, rows].argmax(axis=0), rows
        odds[sure] = 0
        others, log_total = odds[:, rows].sum(axis=0), np.log(total)
        odds[sure], log_total[rows] = 1, np.log1p(others)
        p, rest = np.multiply(odds, 1 / total, out=odds), others / total[rows]
        self._p, self._share, self._sure = p, share, sure
        self.risk = float(share @ (log_total - own_gap))
        self.slope = p - y
        self.slope[sure] = (1 - y[sure]) * p[sure] - y[sure] * rest
        self.slope *= share
        self.diagonal = 1 - p
        self.diagonal[sure] = rest
        self.diagonal *= p
        self.diagonal *= share

    @functools.cached_property
    def _weighted(self) -> np.ndarray:
        return self._share * self._p

    def times(self, moves: np.ndarray) -> np.ndarray:
        # From any sure class, so that a small curvature is no difference of large ones.
        classes, rows = self._sure
        origin = np.zeros_like(moves[..., :1, :])
        origin[..., 0, rows] = moves[..., classes, rows]
        moves = moves - origin
        return self._weighted * (moves - np.sum(self._p * moves, axis=-2, keepdims=True))

    def gram(self, matrix: Matrix, samples: int | None = None) -> np.ndarray:
        classes, (rows, width) = len(self._p), matrix.shape
        pairs = list(itertools.combinations(range(classes), 2))
        is_narrow = classes >= MANY_CLASSES and width <= FEW_COLUMNS and not matrix.is_sparse
        if is_narrow and (samples is None or rows <= 8 * samples):
            grams = iter(self._grams_of_all_pairs(matrix))
        else:
            grams = (
                sampled_gram(matrix, self._weighted[j] * self._p[k], samples) for j, k in pairs
            )
        blocks = np.zeros((classes, width, classes, width))
        for (j, k), pair in zip(pairs, grams, strict=True):
            blocks[j, :, k] = blocks[k, :, j] = -pair
            blocks[j, :, j] += pair
            blocks[k, :, k] += pair
        return blocks.reshape(classes * width, -1)

    def _grams_of_all_pairs(self, matrix: Matrix) -> np.ndarray:
        """XᵀWX for each pair of classes, from the products of each pair of columns."""
        (rows, width), classes = matrix.shape, len(self._p)
        first, second = np.triu_indices(width)
        sums = np.zeros((classes * (classes - 1) // 2, len(first)))
        length = max(64, BLOCK_ENTRIES // 2 // max(sums.shape))
        for start in range(0, rows, length):
            own = slice(start, start + length)
            x = np.ascontiguousarray(matrix.rows(own).dense().T, float)
            of_classes = _pair_products(self._weighted[:-1, own], self._p[1:, own])
            sums += of_classes @ _pair_products(x, x).T
        grams = np.empty((len(sums), width, width))
        grams[:, first, second] = grams[:, second, first] = sums
        return grams


def _pair_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left[j] * right[k]` for each j and each k from j on."""
    count, first = len(left), 0
    products = np.empty((count * (count + 1) // 2, left.shape[1]))
    for j in range(count):
        np.multiply(left[j], right[j:], out=products[first : first + count - j])
        first += count - j
    return products
