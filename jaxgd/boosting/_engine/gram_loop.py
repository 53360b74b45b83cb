"""Gaussian boosting without residuals.

A step changes every learner's correlation with the residual by the winner's rows of the Gram
matrix, so it costs nothing for each row of X. Those rows are computed when a learner first wins,
for the likeliest columns together. Only lines and plain splines have them: the step of any other
learner makes one pass over the rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot
from jaxgd._jax.xla_options import PASS_OPTIONS, XlaOptions
from jaxgd.boosting._engine import gram_rows
from jaxgd.boosting._engine.log import Log, Summary, empty_buffer, write_row
from jaxgd.boosting._engine.parts import Parts, lines_of
from jaxgd.boosting._engine.strides import (
    PartStrides,
    Remainder,
    step_coefficients,
    strides_of_predictor,
)
from jaxgd.boosting._engine.winner import choose, widened, with_winner

BATCH = 48  # lines whose rows of the matrix are computed in one pass
FEW_ROWS = 512  # with no more, the rows of blocks take longer to compile than they save
SPARE_BYTES = 2**25  # the matrix may take this much more than the learners themselves


class GramState(NamedTuple):
    """The correlations `z`, and how far the coefficients `moved` since the residual was computed.

    Both hold all parts end to end.
    """

    z: jax.Array
    moved: jax.Array
    risk: jax.Array


class Carry(NamedTuple):
    """What one step hands to the next. `has_rows` turns false at a winner that has none yet."""

    state: GramState
    log: jax.Array
    taken: jax.Array
    has_rows: jax.Array


def suits(parts: Parts) -> bool:
    """Whether the matrix is small. With more columns than rows, the residual is the cheaper one."""
    values, bounds = lines_of(parts).values, gram_rows.bounds(parts)
    (columns, rows), with_rows = values.shape, gram_rows.parts_with_rows(parts)
    if rows <= FEW_ROWS and len(parts) > 1:
        return False
    if with_rows < len(parts) and not hardware.on_cpu():
        return False  # with no branches, each step would make a pass for every such part
    needed = bounds[with_rows] * bounds[-1] * values.dtype.itemsize
    return columns <= rows and needed <= total_bytes(parts) + SPARE_BYTES


class GramLoop:
    """Launches the compiled steps, fills the matrix, and renews the residual against rounding."""

    first_nuisance = np.ones(())
    first_mandatory = np.zeros(0)
    strides: PartStrides | None = None

    def __init__(
        self,
        share: np.ndarray,
        parts: Parts,
        residual: np.ndarray,
        rate: float,
        cpu_options: XlaOptions,
    ) -> None:
        self._launch = functools.partial(launch, cpu_options=cpu_options)
        with_rows = gram_rows.parts_with_rows(parts)
        self._step_options = cpu_options + PASS_OPTIONS if with_rows < len(parts) else cpu_options
        self._parts, self._rate = parts, np.float64(rate)
        self._share, self._residual = jax.device_put((share, residual))
        self._bounds, dtype = gram_rows.bounds(parts), lines_of(parts).values.dtype
        height, width = self._bounds[with_rows], self._bounds[-1]
        self._known = np.arange(width) >= height
        self._gram = self._launch(jnp.zeros, shape=(height, width), dtype=dtype)
        self._trusted_fall = float(np.finfo(dtype).eps) ** (1 / 3)
        self.first_risk = self._restart()

    def _restart(self) -> float:
        """Correlate every learner with the residual afresh, and return the risk."""
        self._state = self._launch(_correlate, self._parts, self._share, self._residual)
        self._floor = np.float64(self._state.risk) * self._trusted_fall
        return float(self._state.risk)

    def advance(self, count: int) -> Log:
        """Take up to `count` more steps, and perhaps none."""
        end = self._launch(
            _steps,
            *(self._parts, self._share, self._state, self._gram, self._known.copy()),
            *(self.strides, self._floor, self._rate, np.int64(count)),
            cpu_options=self._step_options,
        )
        self._state, taken = end.state, int(end.taken)
        log = Log.read(end.log, taken, self._parts)
        if float(self._state.risk) < self._floor:
            self._residual = self._launch(_subtract, self._parts, self._residual, self._state.moved)
            log.risk[-1] = self._restart()
        elif taken < count:
            self._fill(int(Log.read(end.log, taken + 1, self._parts).winners[-1]))
        return log

    def remainder(self, place: int) -> Remainder:
        """What is left to fit."""
        return Remainder(_split(self._parts, jax.device_get(self._state.z)), self._state.risk)

    def _fill(self, winner: int) -> None:
        """Compute the rows of the matrix that this winner lacks."""
        for k, part in enumerate(self._parts):
            if winner < part.count:
                return self._fill_block(k, winner) if k else self._fill_lines(winner)
            winner -= part.count

    def _fill_lines(self, winner: int) -> None:
        lines = slice(self._parts[0].count)
        wanted = np.where(self._known[lines], -1, abs(np.asarray(self._state.z))[lines])
        wanted[winner] = np.inf
        chosen = np.argsort(-wanted)[:BATCH]
        self._gram = self._launch(
            gram_rows.for_lines, self._gram, self._parts, self._share, chosen, donate=(0,)
        )
        self._known[chosen] = True

    def _fill_block(self, k: int, j: int) -> None:
        data = self._parts, self._share, self._known.copy(), np.int64(j)
        self._gram = self._launch(gram_rows.for_block, self._gram, *data, donate=(0,), k=k)
        width = self._parts[k].width
        first = self._bounds[k] + j * width
        self._known[first : first + width] = True


def _split(parts: Parts, flat: jax.Array) -> list[jax.Array]:
    """A vector that holds all parts end to end, as a matrix for each."""
    bounds = gram_rows.bounds(parts)
    return [flat[bounds[k] : bounds[k + 1]].reshape(part.shape) for k, part in enumerate(parts)]


def _correlate(parts: Parts, share: jax.Array, residual: jax.Array) -> GramState:
    z = jnp.concatenate([part.correlate(share * residual).ravel() for part in parts])
    return GramState(z, jnp.zeros_like(z), dot(share * residual, residual))


def _subtract(parts: Parts, residual: jax.Array, moved: jax.Array) -> jax.Array:
    each = zip(parts, _split(parts, moved), strict=True)
    return residual - sum(part.total(own) for part, own in each)


def _steps(
    parts: Parts,
    share: jax.Array,
    state: GramState,
    gram: jax.Array,
    known: jax.Array,
    strides: PartStrides | None,
    floor: jax.Array,
    rate: jax.Array,
    count: jax.Array,
) -> Carry:
    """Take `count` steps. Stop below the `floor` of risk, or log a winner that has no rows."""
    bounds, strides = gram_rows.bounds(parts), strides_of_predictor(strides, 0)

    def step(carry: Carry) -> Carry:
        state = carry.state
        z = _split(parts, state.z)
        winner, _ = choose(parts, z)

        def move(k: int, j: jax.Array) -> tuple[GramState, jax.Array, jax.Array]:
            part = parts[k]
            first = bounds[k] + j * part.width
            whole = step_coefficients(parts, strides, k, j, z[k][j])
            change = jnp.where(known[first], rate, 0) * whole
            if k < gram_rows.parts_with_rows(parts):
                rows = lax.dynamic_slice_in_dim(gram, first, part.width)
                explained = dot(change, rows) if k else change * rows[0]
                fall = jnp.sum(change * (2 * z[k][j] - change))
            else:
                explained = _correlate(parts, share, part.curve(j, change)).z
                fall = 2 * dot(change, z[k][j]) - part.square(j, change)
            moved = lax.dynamic_slice_in_dim(state.moved, first, part.width) + change
            after = GramState(
                z=state.z - explained,
                moved=lax.dynamic_update_slice_in_dim(state.moved, moved, first, 0),
                risk=state.risk - fall,
            )
            return after, widened(parts, change), known[first]

        after, change, has_rows = with_winner(parts, winner, move)
        summary = Summary(
            winner, predictor=0, rate=rate, risk=after.risk, fall=state.risk - after.risk
        )
        log = write_row(carry.log, carry.taken, summary, change, jnp.ones(1))
        return Carry(after, log, carry.taken + has_rows, has_rows)

    def unfinished(carry: Carry) -> jax.Array:
        return carry.has_rows & (carry.taken < count) & (carry.state.risk >= floor)

    log = empty_buffer(parts, carried=1)
    start = Carry(state, log, taken=jnp.zeros_like(count), has_rows=jnp.array(True))
    return hardware.while_loop(unfinished, step, start)
