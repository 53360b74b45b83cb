"""Gaussian boosting without residuals.

A step changes every learner's correlation with the residual by the winner's rows of the Gram
matrix, so it costs nothing for each row of X. Those rows are computed when a learner first wins,
for the likeliest columns together, and kept in a cache of bounded size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.launch import launch
from jaxgd._core.trees import total_bytes
from jaxgd.boosting import _gram_rows, _log
from jaxgd.boosting._parts import Part, choose, dot, widened, with_winner

BATCH = 48
SPARE_BYTES = 2**26  # the cache may take this much more than the learners themselves


class State(NamedTuple):
    """`z` and `moved`, the steps since the residual was computed, hold all parts end to end."""

    z: jax.Array
    moved: jax.Array
    risk: jax.Array


def cache_rows(parts: tuple[Any, ...]) -> int:
    """How many rows the cache gets for linear learners; 0 if the blocks leave no room."""
    ends, columns = _gram_rows.ends(parts), len(parts[0].values)
    room = (total_bytes(parts) + SPARE_BYTES) // (ends[-1] * parts[0].values.dtype.itemsize)
    rows = min(columns, room - (ends[-1] - columns))
    return rows if rows >= min(columns, BATCH) else 0


class GramLoop:
    """The host's side: it fills the cache, and renews the residual before rounding builds up."""

    first_nuisance = 1.0

    def __init__(
        self, share: np.ndarray, parts: tuple[Any, ...], residual: np.ndarray, rate: float
    ) -> None:
        self._parts, self._rate = parts, np.float64(rate)
        self._share, self._residual = jax.device_put((share, residual))
        self._ends, dtype = _gram_rows.ends(parts), parts[0].values.dtype
        self._owners = np.full(cache_rows(parts), -1)  # the linear learner in each row, if any
        self._rows = np.full(self._ends[-1], -1)  # the row of each coefficient, if any
        shape = (len(self._owners) + self._ends[-1] - self._ends[1], self._ends[-1])
        self._cache = launch(jnp.zeros, shape=shape, dtype=dtype)
        self._trusted_fall = float(np.finfo(dtype).eps) ** (1 / 3)
        self.first_risk = self._start()

    def _start(self) -> float:
        self._state = launch(_correlate, self._parts, self._share, self._residual)
        self._floor = np.float64(self._state.risk) * self._trusted_fall
        return float(self._state.risk)

    def advance(self, count: int) -> np.ndarray:
        """The log of up to `count` more steps."""
        self._state, log, taken = launch(
            _steps,
            *(self._parts, self._state, self._cache, self._rows.copy()),
            *(self._floor, self._rate, np.int64(count)),
        )
        log, taken = np.asarray(log), int(taken)
        done = np.array(log[:taken])
        if float(self._state.risk) < self._floor:
            self._residual = launch(_subtract, self._parts, self._residual, self._state.moved)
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
        scores = np.abs(np.asarray(self._state.z)[: self._ends[1]])
        wanted = np.where(self._rows[: len(scores)] < 0, scores, -1)
        wanted[winner] = np.inf
        batch = min(BATCH, len(scores))
        chosen = np.argpartition(-wanted, batch - 1)[:batch]
        # A learner that is computed again keeps its row. The others take the least useful ones.
        rows = self._rows[chosen]
        useful = np.where(self._owners < 0, -1, scores[self._owners])
        useful[rows[rows >= 0]] = np.inf
        rows[rows < 0] = np.argsort(useful)[: np.count_nonzero(rows < 0)]
        evicted = self._owners[rows]
        self._rows[evicted[evicted >= 0]] = -1
        self._rows[chosen], self._owners[rows] = rows, chosen
        self._cache = launch(
            _gram_rows.for_lines, self._cache, self._parts, self._share, chosen, rows, donate=(0,)
        )

    def _fill_block(self, k: int, j: int) -> None:
        width = self._parts[k].shape[1]
        first = self._ends[k] + j * width
        row = len(self._owners) + first - self._ends[1]
        self._cache = launch(
            _gram_rows.for_block,
            *(self._cache, self._parts, self._share, self._rows.copy(), np.int64(j), np.int64(row)),
            donate=(0,),
            k=k,
        )
        self._rows[first : first + width] = row + np.arange(width)


def _split(parts: tuple[Part, ...], flat: jax.Array) -> list[jax.Array]:
    ends = _gram_rows.ends(parts)
    return [flat[ends[k] : ends[k + 1]].reshape(part.shape) for k, part in enumerate(parts)]


def _correlate(parts: tuple[Part, ...], share: jax.Array, residual: jax.Array) -> State:
    z = jnp.concatenate([part.correlate(share * residual).ravel() for part in parts])
    return State(z, jnp.zeros_like(z), dot(share * residual, residual))


def _subtract(parts: tuple[Part, ...], residual: jax.Array, moved: jax.Array) -> jax.Array:
    return residual - sum(p.total(own) for p, own in zip(parts, _split(parts, moved), strict=True))


def _steps(
    parts: tuple[Part, ...],
    state: State,
    cache: jax.Array,
    rows: jax.Array,
    floor: jax.Array,
    rate: jax.Array,
    count: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Take `count` steps. Stop below the `floor` of risk, or log a winner that has no rows."""
    ends = _gram_rows.ends(parts)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, log, taken, _ = carry
        z = _split(parts, state.z)
        winner, _ = choose(parts, z)

        def move(k: int, j: jax.Array) -> tuple[Any, ...]:
            width = parts[k].shape[1]
            first = ends[k] + j * width
            known = rows[first] >= 0
            change = jnp.where(known, rate, 0) * parts[k].shrunk(j, z[k][j])
            gram = lax.dynamic_slice_in_dim(cache, jnp.maximum(rows[first], 0), width)
            moved = lax.dynamic_slice_in_dim(state.moved, first, width) + change
            after = State(
                state.z - (dot(change, gram) if k else change * gram[0]),
                lax.dynamic_update_slice_in_dim(state.moved, moved, first, 0),
                state.risk - jnp.sum(change * (2 * z[k][j] - change)),
            )
            return after, widened(parts, change), known

        state, change, known = with_winner(parts, winner, move)
        entry = _log.entry(winner, rate, state.risk, 1, change)
        return state, lax.dynamic_update_index_in_dim(log, entry, taken, 0), taken + known, known

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        state, _, taken, known = carry
        return known & (taken < count) & (state.risk >= floor)

    start = (state, _log.empty(parts), jnp.zeros_like(count), jnp.array(True))
    return lax.while_loop(unfinished, step, start)[:3]
