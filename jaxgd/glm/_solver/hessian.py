"""The Hessian of the risk in the coefficients, in the form that suits the shape of X."""

from typing import Any

import numpy as np
from scipy import linalg

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature, Diagonal
from jaxgd.glm._solver.inverse import FLAT, Metric, column_scales

# With no more coefficients than these, a matrix is the quicker; or affordable, if it is needed.
SMALL, AFFORDABLE = 256, 4096
SQUARE_COPIES = 6  # the matrix, its factors and their temporaries
DAMPINGS = (0, *10.0 ** np.arange(-13, 4, 2))
FEEBLE_RIDGE = 1e10  # the curvature of the data over its own
OVERFLOW = "the products of the columns of X overflow; rescale X and y"


class Hessian:
    """`rank` is a bound on its rank. `is_exact` is false if `solve` iterates."""

    diagonal: np.ndarray
    rank: int
    is_exact = True

    def times(self, step: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The step of the `active` coefficients that the Hessian and ridge map to `target`."""
        raise NotImplementedError

    def metric(self, active: np.ndarray, level: float = FLAT) -> Metric | None:
        return None


class Explicit(Hessian):
    """A matrix, factored by Cholesky's method. `inflation` estimates the last one's condition."""

    def __init__(self, matrix: np.ndarray, rank: int) -> None:
        self.matrix, self.diagonal, self.rank = matrix, matrix.diagonal(), rank
        self._factored: tuple[bytes, np.ndarray] | None = None
        self.inflation = 1.0

    def times(self, step: np.ndarray) -> np.ndarray:
        return self.matrix @ step

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        places = np.flatnonzero(active)
        key = active.tobytes() + ridge.tobytes()
        if self._factored is None or self._factored[0] != key:
            system = self.matrix.take(places, 0).take(places, 1)
            diagonal = self.diagonal[places] + ridge[places]
            factor, self.inflation = _cholesky(system, diagonal, diagonal)
            self._factored = key, factor
        step = np.zeros(len(active))
        step[places] = _substitute(self._factored[1], target[places])
        return step

    def metric(self, active: np.ndarray, level: float = FLAT) -> Metric:
        return Metric.of(self.matrix[np.ix_(active, active)], level=level).among(active)

    def corrected(self, step: np.ndarray, change: np.ndarray, growth: float) -> "Explicit":
        """Scaled by `growth`, and then made to map `step` to the gradient's `change` (BFGS)."""
        bent = growth * self.times(step)
        before, after = bent @ step, change @ step
        if not 0.1 * before < after < 10 * before:
            return self
        pair = np.array([change / after**0.5, bent / before**0.5])
        return Explicit(growth * self.matrix + (pair.T * [1, -1]) @ pair, self.rank)


class Bordered(Hessian):
    """A large factor's own block is diagonal. That is eliminated, and the rest is factored."""

    def __init__(self, matrix: Matrix, weights: np.ndarray) -> None:
        every, self.rank = np.arange(matrix.shape[1]), len(weights)
        self._levels, self._others = every[matrix.disjoint], np.delete(every, matrix.disjoint)
        levels, self.diagonal = matrix.columns(self._levels), np.zeros(len(every))
        self._corner, self._border = np.zeros((0, 0)), np.zeros((len(self._levels), 0))
        if len(self._others):
            others = matrix.columns(self._others)
            self._corner = others.gram(weights)
            self._border = others.products_with(levels.weighted_columns(weights))
        self.diagonal[self._levels] = levels.squares(weights)
        self.diagonal[self._others] = self._corner.diagonal()

    def times(self, step: np.ndarray) -> np.ndarray:
        levels, others, product = step[self._levels], step[self._others], self.diagonal * step
        product[self._levels] += self._border @ others
        product[self._others] = self._corner @ others + levels @ self._border
        return product

    def _eliminate(self, active: np.ndarray, ridge: np.ndarray) -> tuple[np.ndarray, ...]:
        """The places of the other active columns, each level's variance, their border and Schur's
        complement."""
        own, diagonal = active[self._others], (self.diagonal + ridge)[self._levels]
        variance = active[self._levels] / column_scales(diagonal) ** 2
        border = self._border[:, own]
        weighted = border * np.sqrt(variance)[:, None]
        complement = self._corner[np.ix_(own, own)] - weighted.T @ weighted
        return self._others[own], variance, border, complement

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        others, variance, border, complement = self._eliminate(active, ridge)
        diagonal, whole = complement.diagonal() + ridge[others], (self.diagonal + ridge)[others]
        factor, step = _cholesky(complement, diagonal, whole)[0], np.zeros(len(active))
        step[others] = _substitute(
            factor, target[others] - (variance * target[self._levels]) @ border
        )
        step[self._levels] = variance * (target[self._levels] - border @ step[others])
        return step

    def metric(self, active: np.ndarray, level: float = FLAT) -> Metric:
        others, variance, border, complement = self._eliminate(active, np.zeros(len(active)))
        chosen = np.isin(np.arange(len(active)), others)
        small = Metric.of(complement, column_scales(self.diagonal[others]), level)
        frame, flat, variances, inflation = small.among(chosen)
        for directions in (frame, flat):
            directions[self._levels] = -variance[:, None] * (border @ directions[others])
        variances[self._levels] = variance
        return Metric(frame, flat, variances, inflation)


class Products(Hessian):
    """No matrix: a product with the Hessian is two passes over X."""

    def __init__(self, matrix: Matrix, curvature: Curvature) -> None:
        self._matrix, self._curvature = matrix, curvature
        self._shape = (*curvature.diagonal.shape[:-1], matrix.shape[1])
        self.diagonal, self.rank = (
            matrix.squares(curvature.diagonal).ravel(),
            curvature.diagonal.size,
        )

    def times(self, step: np.ndarray) -> np.ndarray:
        moves = self._matrix.times(step.reshape(self._shape))
        return self._matrix.transposed_times(self._curvature.times(moves)).ravel()


class Iterative(Products):
    """Conjugate gradients, with the diagonal as the preconditioner.

    They go further as the fit nears its minimum, in terms of the distances `unit` and `goal`.
    `fell_short` tells whether `most_steps` were ever too few.
    """

    is_exact = False
    unit, goal, most_steps, fell_short = 1.0, 0.0, 250, False

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        inverse = active / column_scales(self.diagonal + ridge) ** 2
        step, residual = np.zeros(len(active)), target.copy()
        direction = inverse * residual
        square = residual @ direction
        wanted = max(square * min(0.01, square**0.5 / self.unit), min(square, self.goal**2) / 100)
        for _ in range(self.most_steps):
            if not square > wanted:
                return step
            bent = self.times(direction) + ridge * direction
            if not (bend := direction @ bent) > FLAT * square:  # only a kink can end such a step
                return step + direction / FLAT**0.5 * (not step.any())
            step += square / bend * direction
            residual -= square / bend * bent
            scaled, before = inverse * residual, square
            square = residual @ scaled
            direction = scaled + square / before * direction
        self.fell_short = True
        return step


class RowSpace(Products):
    """With a ridge and more coefficients than rows, the unknowns are one for each row.

    A coefficient with no ridge keeps its own. `memory` holds what depends on the columns alone,
    from one Hessian to the next.
    """

    def __init__(self, matrix: Matrix, curvature: Curvature, memory: dict[Any, Any]) -> None:
        super().__init__(matrix, curvature)
        self._memory = memory

    def solve(self, active: np.ndarray, ridge: np.ndarray, target: np.ndarray) -> np.ndarray:
        inverse = np.where(active & (ridge > 0), 1 / ridge, 0)
        spared, (rows, width) = np.flatnonzero(active & (ridge == 0)), self._matrix.shape
        has_room = rows * width <= max(4 * self._matrix.entries, AFFORDABLE**2)
        if self.diagonal @ inverse > FEEBLE_RIDGE and has_room:
            return self._by_reflections(inverse, spared, target)
        return self._by_kernel(inverse, spared, target)

    def _by_kernel(self, inverse: np.ndarray, spared: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Woodbury's identity. It loses as many digits as the ridge is weaker than the data."""
        matrix, rows, fits = self._matrix, self.rank, self._curvature.diagonal.shape
        kernels = [unit * kernel for unit, kernel in self._remembered(_kernel, inverse)]
        # Scaled so that the blocks of the system are of one size.
        scale, balance = (
            column_scales(self.diagonal[spared]),
            self._curvature.diagonal.mean() ** 0.5,
        )
        columns = self._moves(spared) / scale[:, None]
        spread = matrix.times((inverse * target).reshape(self._shape)).ravel()
        bent = self._bent(
            np.vstack([linalg.block_diag(*kernels), -columns / balance, spread / balance])
        ).T
        system = np.block([[bent[:, :-1]], [balance * columns, FLAT * np.eye(len(spared))]])
        system[np.arange(rows), np.arange(rows)] += 1
        found = np.linalg.solve(system, np.append(bent[:, -1], target[spared] / scale))
        pulls = matrix.transposed_times(balance * found[:rows].reshape(fits)).ravel()
        step = inverse * (target - pulls)
        step[spared] = found[rows:] / scale
        return step

    def _by_reflections(
        self, inverse: np.ndarray, spared: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        """In orthonormal coordinates for the span of the rows. Beyond that only the ridge acts."""
        each = self._remembered(_span, inverse)
        span = linalg.block_diag(*(axes for _, (axes, _) in each))
        moves = linalg.block_diag(*(unit**0.5 * own for unit, (_, own) in each))
        moves, used, count = np.vstack([moves, self._moves(spared)]), inverse > 0, len(moves)
        system, scaled = moves @ self._bent(moves).T, np.sqrt(inverse[used]) * target[used]
        diagonal, along = system.diagonal() + (np.arange(len(moves)) < count), scaled @ span
        found = _substitute(
            _cholesky(system, diagonal, diagonal)[0], np.append(along, target[spared])
        )
        beyond, step = scaled - span @ along, np.zeros(len(target))
        beyond -= span @ (beyond @ span)  # what rounding left of the first pass
        step[used] = np.sqrt(inverse[used]) * (beyond + span @ found[:count])
        step[spared] = found[count:]
        return step

    def _bent(self, moves: np.ndarray) -> np.ndarray:
        stack = moves.reshape(len(moves), *self._curvature.diagonal.shape)
        return self._curvature.times(stack).reshape(moves.shape)

    def _moves(self, places: np.ndarray) -> np.ndarray:
        """How every predictor's fit changes with each of these coefficients."""
        rows, width = self._matrix.shape
        moves, (columns, which) = (
            np.zeros((len(places), self.rank // rows, rows)),
            np.unique(places % width, return_inverse=True),
        )
        moves[np.arange(len(places)), places // width] = (
            self._matrix.columns(columns).dense().T[which]
        )
        return moves.reshape(len(places), self.rank)

    def _remembered(self, make: Any, inverse: np.ndarray) -> list[tuple[float, Any]]:
        """For each predictor, a unit for its weights, and what is made of the columns in that unit.

        Along a ridge path only the unit changes.
        """
        found = []
        for predictor, weights in enumerate(inverse.reshape(-1, self._matrix.shape[1])):
            unit, known = weights.max() or 1.0, self._memory.get((make, predictor))
            if known is None or (abs(weights / unit - known[0]) > 1e-14 * known[0]).any():
                used = np.flatnonzero(weights)
                known = weights / unit, make(self._matrix.columns(used), weights[used] / unit)
                self._memory[make, predictor] = known
            found.append((unit, known[1]))
        return found


def _kernel(matrix: Matrix, weights: np.ndarray) -> np.ndarray:
    """`X @ diag(weights) @ X.T`."""
    kernel, each = np.zeros((matrix.shape[0],) * 2), np.split(weights, [matrix.parts[0].shape[1]])
    for part, own in zip(matrix.parts, each, strict=False):
        kernel += part.transposed().gram(own) if len(own) else 0
    return kernel


def _span(matrix: Matrix, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Axes for the rows of `X @ diag(weights ** 0.5)`, and how far each axis moves each row."""
    columns = (matrix.dense() * np.sqrt(weights)).T
    # Householder reflections keep the digits of small columns only if the large ones come first.
    order = np.argsort(-abs(columns).max(axis=1))
    axes, triangle = np.linalg.qr(columns[order])
    return axes[np.argsort(order)], triangle


def hessian_of(
    matrix: Matrix,
    curvature: Curvature,
    limit: int,
    samples: int | None = None,
    memory: dict[Any, Any] | None = None,
) -> Hessian:
    """A square matrix has no more than `limit` columns, or is not much larger than a dense X.

    The `memory` for a `RowSpace` is given if there is a ridge.
    """
    (rows, width), fits = matrix.shape, curvature.diagonal.size
    size, room = width * (fits // rows), max(4 * matrix.entries, limit**2)
    dense = sum(part.shape[1] for part in matrix.parts if not part.is_sparse)
    if memory is not None and size > 2 * fits and fits**2 <= room:
        refuse_large_square(fits)
        return RowSpace(matrix, curvature, memory)
    if isinstance(curvature, Diagonal) and size > SMALL:
        others = width - (matrix.disjoint.stop - matrix.disjoint.start)
        is_narrow = others <= min(max(limit, 2 * dense), 3 * width // 4)
        if is_narrow and others * width <= 2 * room:
            return Bordered(matrix, curvature.diagonal)
    if size > limit and not (2 * dense >= width and size**2 <= room):
        return Iterative(matrix, curvature)
    refuse_large_square(size)
    gram = curvature.gram(matrix, None if matrix.is_sparse else samples)
    if samples is not None and not gram.diagonal().all():  # a rare level may have gone unseen
        gram = curvature.gram(matrix)
    return Explicit(gram, fits)


def refuse_large_square(width: int) -> None:
    fits_in_memory(
        f"the {width:,} x {width:,} Gram matrix of X and its factors",
        SQUARE_COPIES * 8 * width**2,
        "use fewer columns, or method='batch' with an l1 that leaves few slopes",
    )


def _cholesky(
    system: np.ndarray, diagonal: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, float]:
    """The factor of `system` with this `diagonal`, and the most that a pivot fell below its size.

    A singular system is damped, so a step runs far along its flat directions, but not for ever.
    """
    sizes = np.where(sizes > 0, sizes, 1)
    for damping in DAMPINGS:
        np.fill_diagonal(system, diagonal + damping * sizes)
        try:
            factor = np.linalg.cholesky(system)
        except np.linalg.LinAlgError:
            continue
        inflation = (sizes / factor.diagonal() ** 2).max(initial=1)
        if damping or inflation < 1 / FLAT:
            return factor, inflation
    raise ValueError(OVERFLOW)


def _substitute(factor: np.ndarray, target: np.ndarray) -> np.ndarray:
    if not len(target):
        return target
    return linalg.blas.dtrsv(factor.T, linalg.blas.dtrsv(factor.T, target, trans=1))
