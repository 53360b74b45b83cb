"""Sums over risk sets, in compiled code and on the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from scipy.linalg import lapack

from jaxgd._jax.products import sum_by_cell
from jaxgd._models.design.matrix import Matrix
from jaxgd.families._curvature import Curvature, column_blocks
from jaxgd.families._risk_sets import Survival

LEAST_TOTAL = 1e-140  # of a risk set's hazard in one unit for all, so that its square is a float
CACHED = 2**15  # numbers that stay in the cache through the passes of a sum


def at_risk(y: Survival, share: jax.Array, f: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`f` shifted so that it cannot overflow, and the hazard at risk at each of `y.case`."""
    f = jnp.where(share > 0, f, -jnp.inf)
    top = jnp.max(f)
    if y.stratum is not None:
        top = jax.ops.segment_max(f, y.stratum, len(f))[y.stratum]
    log_hazard = jnp.where(share > 0, f - lax.stop_gradient(top), 0)
    later = running_sum(y.share * jnp.exp(log_hazard)[y.owner], y.run, reverse=True)
    total = jnp.sum(_parts(y) * later[y.tails], axis=0)
    return log_hazard, jnp.where(y.mass > 0, total, 1)


def exposure(y: Survival, jumps: jax.Array) -> jax.Array:
    """For each row, the sum of `jumps` over the risk sets that it is in."""
    entering = sum_by_cell(jnp.ravel(_parts(y) * jumps), jnp.ravel(y.tails), len(y.owner))
    return jnp.sum(running_sum(entering, y.run, reverse=False)[y.pieces], axis=0)


def _parts(y: Survival) -> jax.Array:
    whole = len(y.tails) - len(y.last_parts)
    return jnp.pad(y.last_parts, ((whole, 0), (0, 0)), constant_values=1)


def running_sum(values: jax.Array, run: np.ndarray | None, reverse: bool) -> jax.Array:
    """The cumulative sum of `values`, which starts again in each run.

    It is made by doubling, since differences of one long sum would lose the small ones.
    """
    if run is None:
        return lax.cumsum(values, reverse=reverse)

    labels = jnp.asarray(run)

    def double(k: jax.Array, sums: jax.Array) -> jax.Array:
        other = jnp.arange(len(sums)) + (1 << k) * (1 if reverse else -1)
        within = jnp.clip(other, 0, len(sums) - 1)
        return sums + jnp.where((other == within) & (labels[within] == labels), sums[within], 0)

    return lax.fori_loop(0, (len(values) - 1).bit_length(), double, values)


class RiskSets(Curvature):
    """The same sums on the host, with the Hessian of the partial likelihood.

    If the hazards are too far apart for one unit, each sum is kept in units of its largest. From
    one piece to the next it is then multiplied by a ratio and added to, which LAPACK does as a
    banded solve. A ratio of 0 begins a run.

    Attributes:
        log_total: For each of `y.events`, the log of the hazard at risk.
    """

    gram_cost = 128

    def __init__(self, y: Survival, f: np.ndarray) -> None:
        self._y, self._events = y, y.events
        unit = self._in_one_unit(f)
        if not self._total.min(initial=1) > LEAST_TOTAL:
            unit = self._in_own_units(f)
        self.log_total = np.log(self._total) + unit

    def _in_one_unit(self, f: np.ndarray) -> np.ndarray:
        """Set the hazards and their totals, and return the log of the unit that they are in."""
        y, unit = self._y, f.max()
        self._hazard = np.exp(f - unit).take(y.owner)
        self._hazard *= y.share
        self._band = None if y.run is None else _band(y.run[1:] == y.run[:-1])
        self._parts = self._events.parts
        self._total = self._sums(self._hazard)
        return unit

    def _in_own_units(self, f: np.ndarray) -> np.ndarray:
        """As `_in_one_unit`, with a unit for each risk set."""
        y, counted, events = self._y, self._y.share > 0, self._events
        logs = np.log(np.where(counted, y.share, 1)) + f[y.owner]
        logs[~counted] = logs[counted].min()
        run = np.zeros(len(logs)) if y.run is None else y.run
        lift = run * (np.ptp(logs) + 1)
        unit = np.maximum.accumulate((logs - lift)[::-1])[::-1] + lift
        self._hazard = counted * np.exp(logs - unit)
        self._band = _band(np.exp(np.where(np.diff(run) == 0, np.diff(unit), -np.inf)))
        of_tails = unit[events.tails]
        largest = of_tails.max(axis=0)
        self._parts = events.parts * np.exp(of_tails - largest)
        self._total = self._sums(self._hazard)
        return largest

    @functools.cached_property
    def diagonal(self) -> np.ndarray:  # type: ignore[override]
        return self._spread(self._events.mass / self._total)

    def _running(self, values: np.ndarray, reverse: bool) -> np.ndarray:
        """Cumulative sums in each run, along the last axis."""
        if self._band is None:
            sums, step = np.empty(values.shape), -1 if reverse else 1
            np.cumsum(values[..., ::step], axis=-1, out=sums[..., ::step])
            return sums
        columns, direction = values.reshape(-1, values.shape[-1]).T, "N" if reverse else "T"
        return lapack.dtbtrs(self._band, columns, "U", direction, "U")[0].T.reshape(values.shape)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """The sum over each risk set of a value for each piece."""
        later = self._running(values, reverse=True)
        each = zip(self._parts, self._events.tails, strict=True)
        return functools.reduce(np.add, (part * later.take(tail, -1) for part, tail in each))

    def _spread(self, jumps: np.ndarray) -> np.ndarray:
        """Each row's hazard times the sum of `jumps` over the risk sets that it is in."""
        if jumps.ndim > 1:
            return np.array([self._spread(own) for own in jumps])
        parts, tails = (self._parts * jumps).ravel(), self._events.tails.ravel()
        by_piece = self._running(np.bincount(tails, parts, len(self._hazard)), reverse=False)
        by_piece *= self._hazard
        return functools.reduce(np.add, map(by_piece.take, self._y.pieces))

    def _means(self, values: np.ndarray) -> np.ndarray:
        """The mean over each risk set of a value for each row, weighted by the hazards."""
        return self._sums(self._hazard * values.take(self._y.owner, -1)) / self._total

    def times(self, moves: np.ndarray) -> np.ndarray:
        jumps = self._events.mass / self._total
        return self.diagonal * moves - self._spread(self._means(moves) * jumps)

    def gram(self, matrix: Matrix, samples: int | None = None) -> np.ndarray:
        if matrix.is_sparse:
            return super().gram(matrix)
        means, first = np.empty((matrix.shape[1], len(self._total))), 0
        for block in column_blocks(matrix):
            for columns in np.array_split(block, min(len(block), 1 + block.size // CACHED)):
                means[first : first + len(columns)] = self._means(columns)
                first += len(columns)
        means *= np.sqrt(self._events.mass)
        return matrix.gram(self.diagonal) - means @ means.T

    def group_gradients(
        self, matrix: Matrix, slope: np.ndarray, members: scipy.sparse.csr_array
    ) -> np.ndarray:
        """Sums of the score residuals (Lin and Wei, 1989), in which a row meets its risk sets."""
        y, events = self._y, self._events
        # Events with the same tails tie. By Efron's rule each gets the mean of their means.
        is_new = np.append(True, np.diff(events.tails, axis=1).any(axis=0))
        firsts, tie = np.flatnonzero(is_new), np.cumsum(is_new) - 1
        weights = y.share[y.pieces[:, events.case]].max(axis=0) / np.bincount(tie)[tie]

        def of_means(columns: np.ndarray) -> np.ndarray:
            means = self._means(columns)
            by_row = -self._spread(means * (events.mass / self._total))
            by_row[:, events.case] += weights * np.add.reduceat(means, firsts, axis=1)[:, tie]
            return members @ by_row.T

        own = super().group_gradients(matrix, slope, members)
        return own + np.hstack([of_means(block) for block in column_blocks(matrix)])


def _band(ratios: np.ndarray) -> np.ndarray:
    """The bidiagonal system whose solution adds each sum, times its ratio, to the one before."""
    band = np.zeros((2, len(ratios) + 1), order="F")
    band[0, 1:] = -1.0 * ratios
    return band
