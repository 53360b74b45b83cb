"""Gaussian boosting without residuals.

A step changes every learner's correlation with the residual by the winner's rows of the Gram
matrix, so it costs nothing for each row of X. Those rows are computed when a learner first wins,
for the likeliest columns together. Only lines and plain splines have them: the step of any other
learner makes one pass over the rows.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.hardware import on_cpu
from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._jax.products import dot
from jaxgd._jax.xla_options import PASS_OPTIONS
from jaxgd.boosting import _log
from jaxgd.boosting._engine import gram_rows as _gram_rows
from jaxgd.boosting._engine.parts import Part
from jaxgd.boosting._engine.winner import choose, widened, with_winner

BATCH = 48
FEW_ROWS = 512  # with no more, the rows of blocks take longer to compile than they save
SPARE_BYTES = 2**25  # the matrix may take this much more than the learners themselves


class GramState(NamedTuple):
    """`z` and `moved`, the steps since the residual was computed, hold all parts end to end."""

    z: jax.Array
    moved: jax.Array
    risk: jax.Array


def suits(parts: tuple[Any, ...]) -> bool:
    """Whether the matrix is small. With more columns than rows, the residual is the cheaper one."""
    (columns, rows), ends = parts[0].values.shape, _gram_rows.ends(parts)
    needed = ends[_gram_rows.with_rows(parts)] * ends[-1] * parts[0].values.dtype.itemsize
    if rows <= FEW_ROWS and len(parts) > 1:
        return False
    if _gram_rows.with_rows(parts) < len(parts) and not on_cpu():
        return False  # with no branches, each step would make a pass for every such part
    return columns <= rows and needed <= total_bytes(parts) + SPARE_BYTES


class GramLoop:
    """The host's side: it fills the matrix, and renews the residual before rounding builds up."""

    first_carried = np.ones(1)
    nuisance_shape = ()

    def __init__(
        self,
        share: np.ndarray,
        parts: tuple[Any, ...],
        residual: np.ndarray,
        rate: float,
        cpu_options: Any,
    ) -> None:
        self._launch = functools.partial(launch, cpu_options=cpu_options)
        passes = _gram_rows.with_rows(parts) < len(parts)
        self._step_options = cpu_options + PASS_OPTIONS if passes else cpu_options
        self._parts, self._rate = parts, np.float64(rate)
        self._share, self._residual = jax.device_put((share, residual))
        self._ends, dtype = _gram_rows.ends(parts), parts[0].values.dtype
        height = self._ends[_gram_rows.with_rows(parts)]
        self._known = np.arange(self._ends[-1]) >= height
        self._gram = self._launch(jnp.zeros, shape=(height, self._ends[-1]), dtype=dtype)
        self._trusted_fall = float(np.finfo(dtype).eps) ** (1 / 3)
        self.first_risk = self._start()

    def _start(self) -> float:
        self._state = self._launch(_correlate, self._parts, self._share, self._residual)
        self._floor = np.float64(self._state.risk) * self._trusted_fall
        return float(self._state.risk)

    def advance(self, count: int) -> np.ndarray:
        """The log of up to `count` more steps."""
        self._state, log, taken = self._launch(
            _steps,
            *(self._parts, self._share, self._state, self._gram, self._known.copy()),
            *(self._floor, self._rate, np.int64(count)),
            cpu_options=self._step_options,
        )
        log, taken = np.asarray(log), int(taken)
        done = np.array(log[:taken])
        if float(self._state.risk) < self._floor:
            self._residual = self._launch(_subtract, self._parts, self._residual, self._state.moved)
            done[-1, _log.RISK] = self._start()
        elif taken < count:
            self._fill(int(log[taken, _log.WINNER]))
        return done

    def _fill(self, winner: int) -> None:
        for k, part in enumerate(self._parts):
            if winner < part.shape[0]:
                return self._fill_block(k, winner) if k else self._fill_lines(winner)
            winner -= part.shape[0]

    def _fill_lines(self, winner: int) -> None:
        lines = slice(self._ends[1])
        known, sizes = self._known[lines], abs(np.asarray(self._state.z))[lines]
        wanted = np.where(known, -1, sizes)
        wanted[winner] = np.inf
        chosen = np.argsort(-wanted)[:BATCH]
        self._gram = self._launch(
            _gram_rows.for_lines, self._gram, self._parts, self._share, chosen, donate=(0,)
        )
        self._known[chosen] = True

    def _fill_block(self, k: int, j: int) -> None:
        data = self._parts, self._share, self._known.copy(), np.int64(j)
        self._gram = self._launch(_gram_rows.for_block, self._gram, *data, donate=(0,), k=k)
        width = self._parts[k].shape[1]
        self._known[self._ends[k] + j * width :][:width] = True


def _split(parts: tuple[Part, ...], flat: jax.Array) -> list[jax.Array]:
    ends = _gram_rows.ends(parts)
    return [flat[ends[k] : ends[k + 1]].reshape(part.shape) for k, part in enumerate(parts)]


def _correlate(parts: tuple[Part, ...], share: jax.Array, residual: jax.Array) -> GramState:
    z = jnp.concatenate([part.correlate(share * residual).ravel() for part in parts])
    return GramState(z, jnp.zeros_like(z), dot(share * residual, residual))


def _subtract(parts: tuple[Any, ...], residual: jax.Array, moved: jax.Array) -> jax.Array:
    return residual - sum(p.total(own) for p, own in zip(parts, _split(parts, moved), strict=True))


def _steps(
    parts: tuple[Part, ...],
    share: jax.Array,
    state: GramState,
    gram: jax.Array,
    known: jax.Array,
    floor: jax.Array,
    rate: jax.Array,
    count: jax.Array,
) -> tuple[GramState, jax.Array, jax.Array]:
    """Take `count` steps. Stop below the `floor` of risk, or log a winner that has no rows."""
    ends = _gram_rows.ends(parts)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, log, taken, _ = carry
        z = _split(parts, state.z)
        winner, _ = choose(parts, z)

        def move(k: int, j: jax.Array) -> tuple[Any, ...]:
            width = parts[k].shape[1]
            first = ends[k] + j * width
            change = jnp.where(known[first], rate, 0) * parts[k].shrunk(j, z[k][j])
            if k < _gram_rows.with_rows(parts):
                rows = lax.dynamic_slice_in_dim(gram, first, width)
                explained = dot(change, rows) if k else change * rows[0]
                fall = jnp.sum(change * (2 * z[k][j] - change))
            else:
                explained = _correlate(parts, share, parts[k].curve(j, change)).z
                fall = 2 * dot(change, z[k][j]) - parts[k].square(j, change)
            moved = lax.dynamic_slice_in_dim(state.moved, first, width) + change
            after = GramState(
                state.z - explained,
                lax.dynamic_update_slice_in_dim(state.moved, moved, first, 0),
                state.risk - fall,
            )
            return after, widened(parts, change), known[first]

        after, change, moved = with_winner(parts, winner, move)
        entry = _log.entry(
            [winner, 0, rate, after.risk, state.risk - after.risk], change, jnp.ones(1)
        )
        return after, lax.dynamic_update_index_in_dim(log, entry, taken, 0), taken + moved, moved

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        state, _, taken, moved = carry
        return moved & (taken < count) & (state.risk >= floor)

    start = (state, _log.empty(parts, 1), jnp.zeros_like(count), jnp.array(True))
    return hardware.while_loop(unfinished, step, start)[:3]
