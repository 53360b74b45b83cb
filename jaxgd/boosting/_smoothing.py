"""A penalised block as orthonormal directions, each with a share of its fit that is kept.

In these coordinates (Demmler and Reinsch's) the hat matrix is diagonal, so fitting a block is a
product with `shrink`, and its degrees of freedom are a sum.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from jaxgd.boosting._learners import Block

_UNSEEN = 1e-11  # a direction of which the data hold a smaller share than this is the penalty's


class Smoother(NamedTuple):
    """Each column of `rotation` is a direction's coefficients. Unused ones are zero."""

    rotation: np.ndarray
    shrink: np.ndarray


def smoother(block: Block, gram: np.ndarray) -> Smoother:
    """The directions of a block whose columns have the weighted products `gram`."""
    if block.df is None:
        share = np.diag(gram)
        seen = share > 0
        rotation, shrink = np.diag(seen / np.sqrt(np.where(seen, share, 1))), 1.0 * seen
    else:
        penalty = _penalty(block)
        sizes, axes = np.linalg.eigh(gram + penalty * (np.trace(gram) / np.trace(penalty)))
        whiten = axes * _inverse_root(sizes, sizes > 1e-14 * sizes[-1])
        share, axes = np.linalg.eigh(whiten.T @ gram @ whiten)
        seen = share > _UNSEEN
        rotation, shrink = whiten @ axes * _inverse_root(share, seen), np.zeros(len(gram))
        shrink[seen] = _shrink_to(block.df, share[seen], free=2 if block.basis.degree else 0)
    # On a constant column the block could only split the intercept.
    return Smoother(rotation, shrink * (np.count_nonzero(seen) > 1))


def _inverse_root(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return kept / np.sqrt(np.where(kept, values, 1))


def _penalty(block: Block) -> np.ndarray:
    differences = np.eye(block.basis.width)
    if block.basis.degree:
        differences = np.diff(differences, 2, axis=0)
    elif block.baseline:
        differences[1:, 0] = -1
    return differences.T @ differences


def _shrink_to(df: float, share: np.ndarray, free: int) -> np.ndarray:
    """The eigenvalues h of the hat matrix, with Σ(2h - h²) = df. The last `free` are 1."""
    if df >= len(share):
        return np.ones(len(share))
    odds = np.maximum((1 - share) / share, 1e-16)
    odds[len(odds) - free :] = 0

    def shrink(log_strength: float) -> np.ndarray:
        return 1 / (1 + np.exp(log_strength) * odds)

    return shrink(brentq(lambda x: shrink(x) @ (2 - shrink(x)) - df, -200, 200, xtol=1e-14))
