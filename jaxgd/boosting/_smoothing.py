"""A penalised block as orthonormal directions, each with a share of its fit that is kept.

In these coordinates (Demmler and Reinsch's) the hat matrix is diagonal, so fitting a block is a
product with `shrink`, and its degrees of freedom are a sum.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.optimize import brentq

from jaxgd._models.additive.term import Term

_UNSEEN = 1e-11  # a direction of which the data hold a smaller share than this is the penalty's


class Smoother(NamedTuple):
    """A block's directions, and the share `shrink` of each one's fit that is kept.

    Each column of `rotation` is a direction's coefficients, or zeros if it is unused. `penalty` is
    λK, at the strength that gives df.
    """

    rotation: np.ndarray
    shrink: np.ndarray
    penalty: np.ndarray | None = None


class LevelRidge(NamedTuple):
    """For a diagonal term, (XᵀWX + λK)⁻¹ is diag(`own`) + `common`·`common`ᵀ."""

    own: np.ndarray
    common: np.ndarray

    def solve(self, sums: np.ndarray) -> np.ndarray:
        """(XᵀWX + λK)⁻¹ times each column of `sums`."""
        solved = self.own[:, None] * sums
        return solved + np.outer(self.common, self.common @ sums) if self.common.any() else solved


def gram_of(columns: scipy.sparse.sparray, share: np.ndarray) -> scipy.sparse.sparray:
    """The weighted products of sparse columns with one another, sparse too."""
    return columns.T @ (scipy.sparse.diags_array(share) @ columns)


def smoother(term: Term, gram: np.ndarray | scipy.sparse.sparray) -> Smoother:
    """The directions of a term whose columns have the weighted products `gram`, dense or sparse."""
    if term.is_diagonal and not term.has_baseline:
        sizes = gram.diagonal()
        found = Smoother(np.diag(_inverse_root(sizes, sizes > 0)), _level_shrink(term, sizes))
    else:
        found = _dense(term, gram if isinstance(gram, np.ndarray) else gram.toarray())
    # On a constant column the block could only split the intercept.
    useful = term.by is not None or np.count_nonzero(found.shrink) > 1
    return found._replace(shrink=found.shrink * useful)


def level_ridge(term: Term, sizes: np.ndarray) -> LevelRidge:
    """The same fit as `smoother`'s, for a diagonal term whose columns have these mean squares."""
    useful = term.by is not None or np.count_nonzero(sizes) > 1
    if not (useful and term.has_baseline and term.df is not None):
        own = useful * _level_shrink(term, sizes) / np.where(sizes > 0, sizes, 1)
        return LevelRidge(own, np.zeros(len(sizes)))

    def at(log_strength: float) -> LevelRidge:
        # The system is an arrowhead, so the first level is eliminated last.
        strength = np.exp(log_strength)
        own = np.append(0, 1 / (sizes[1:] + strength))
        common = np.append(1, strength * own[1:])
        return LevelRidge(own * (sizes > 0), common / np.sqrt(sizes @ common + strength))

    def excess(log_strength: float) -> float:
        own, common = at(log_strength)
        diagonal, rank_one = sizes * own, sizes * common**2
        square = diagonal @ (diagonal + 2 * rank_one) + rank_one.sum() ** 2
        return 2 * (diagonal + rank_one).sum() - square - term.df

    weakest = np.log(1e-12 * sizes[sizes > 0].min())
    return at(brentq(excess, weakest, 200, xtol=1e-14) if excess(weakest) > 0 else weakest)


def shrink_at_stride(shrink: np.ndarray, stride: np.ndarray | float) -> np.ndarray:
    """The share of each direction's fit that is kept once the penalty is divided by `stride`."""
    return np.minimum(stride * shrink / (1 + (stride - 1) * shrink), 1)


def pooling(shrink: np.ndarray) -> np.ndarray:
    """The c for which diag(`shrink`) + c·cᵀ shrinks a factor's levels to their mean, not to 0."""
    total = shrink.sum(axis=-1, keepdims=True)
    return np.sqrt(shrink * (1 - shrink) / np.where(total > 0, total, 1))


def _level_shrink(term: Term, sizes: np.ndarray) -> np.ndarray:
    """The hat matrix's eigenvalue for each level of a diagonal term."""
    seen, shrink = sizes > 0, np.zeros(len(sizes))
    shrink[seen], _ = _shrink_to(term.df, sizes.max() / sizes[seen])
    return shrink


def _dense(term: Term, gram: np.ndarray) -> Smoother:
    """The smoother of any term, from a generalised eigenproblem."""
    copies, width, subspace = np.eye(term.copies), len(gram), term.subspace()
    if subspace is not None:
        subspace = np.kron(copies, subspace)
        gram = subspace.T @ gram @ subspace
    penalty = np.kron(copies, term.penalty())
    penalty *= np.trace(gram) / (np.trace(penalty) or 1)
    share, directions = _generalised_eigh(gram, gram + penalty)
    seen = share > _UNSEEN
    shares = share[seen]
    odds = ((1 - shares) / shares).clip(1e-16)
    # Rounding gives the unpenalised directions a little. Those of an absent level are not there.
    free = min(term.free * term.copies, int(np.count_nonzero(odds < 1e-6)))
    odds[len(odds) - free :] = 0
    rotation, shrink = directions * _inverse_root(share, seen), np.zeros(len(gram))
    shrink[seen], strength = _shrink_to(term.df, odds)
    if subspace is not None:
        rotation = np.pad(subspace @ rotation, ((0, 0), (0, width - len(gram))))
    return Smoother(rotation, np.pad(shrink, (0, width - len(gram))), strength * penalty)


def _generalised_eigh(part: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The share that `part` has of `whole` in each direction, rising, and those directions."""
    rank = scipy.linalg.lapack.dpstrf(whole, tol=1e-10 * whole.diagonal().max())[2]
    if rank == len(whole):
        return scipy.linalg.eigh(part, whole)
    # Some directions are neither seen nor penalised. Leaving them out takes twice as long.
    sizes, axes = np.linalg.eigh(whole)
    whiten = axes * _inverse_root(sizes, sizes > 1e-14 * sizes[-1])
    share, axes = np.linalg.eigh(whiten.T @ part @ whiten)
    return share, whiten @ axes


def _inverse_root(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return kept / np.sqrt(np.where(kept, values, 1))


def _shrink_to(df: float | None, odds: np.ndarray) -> tuple[np.ndarray, float]:
    """The hat matrix's eigenvalues h = 1 / (1 + λ·odds) with Σ(2h - h²) = df, and that λ."""
    if df is None or df >= len(odds):
        return np.ones(len(odds)), 0.0

    def shrink(log_strength: float) -> np.ndarray:
        return 1 / (1 + np.exp(log_strength) * odds)

    found = brentq(lambda x: np.sum(shrink(x) * (2 - shrink(x))) - df, -200, 200, xtol=1e-14)
    return shrink(found), float(np.exp(found))
