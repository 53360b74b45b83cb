"""Boosting for any family: fit the learners to the negative gradient, and step with the best."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.launch import launch
from jaxgd._core.products import dot
from jaxgd.boosting import _log
from jaxgd.boosting._parts import Part, choose, widened, with_winner
from jaxgd.boosting._shortlist import Bound, Shortlist
from jaxgd.boosting._step_length import Along, State
from jaxgd.families._base import Family, Sample

SHORTLIST = 32
SHORTLIST_GROWTH = 4
SHORTEST_RUN = 5  # steps; a bound that lasts no longer calls for a full pass
SMALLEST_TO_SKIP = 2**17  # entries of X; below this a full pass costs less than a launch

# XLA would hand each weighted sum to YNNPACK, which takes three times as long on one vector.
_CPU_OPTIONS = (("xla_cpu_experimental_ynn_fusion_type", ""),)


class GradientLoop:
    """The host's side: it renews the shortlist, lengthens it if it keeps failing, or drops it."""

    def __init__(
        self,
        family: Family,
        sample: Sample,
        parts: tuple[Any, ...],
        f: np.ndarray,
        rule: Any,
        rate: float,
        cpu_options: Any,
    ) -> None:
        self._cpu_options = cpu_options
        self._family, self._parts, self._rate = family, parts, np.float64(rate)
        self._rule, self._sample = rule, jax.device_put(sample)
        self._state = sample.launch(type(rule).start, rule, family, self._sample, f)
        self.first_risk, self.first_nuisance = float(self._state.risk), float(self._state.nuisance)
        self._columns = len(parts[0].values)
        worthwhile = parts[0].values.size >= SMALLEST_TO_SKIP and self._columns >= 2 * SHORTLIST
        self._size = SHORTLIST
        self._step, self._listed_at, self._plain_until = 0, 0, 0 if worthwhile else np.inf
        self._shortlist = Shortlist(parts[0], self._sample.share, cpu_options)
        self._listed = False

    def advance(self, count: int) -> np.ndarray:
        """The log of up to `count` more steps."""
        if self._step < self._plain_until:
            return self._run(self._parts, None, int(min(count, self._plain_until - self._step)))
        shortlist = self._shortlist
        if not self._listed:
            shortlist.choose(self._state.descent, self._size)
            self._listed, self._listed_at = True, self._step
        log = self._run((shortlist.lines, *self._parts[1:]), shortlist.bound, count)
        places = np.append(shortlist.kept, self._columns + np.arange(_blocks(self._parts)))
        log[:, _log.WINNER] = places[log[:, _log.WINNER].astype(int)]
        worth_renewing = len(log) > SHORTEST_RUN
        if len(log) < count and not (worth_renewing and shortlist.rebound(self._state.descent)):
            self._retire_shortlist()
        return log

    def _run(self, parts: tuple[Part, ...], bound: Bound | None, count: int) -> np.ndarray:
        fresh = np.bool_(self._step == self._listed_at)
        self._state, log, taken = launch(
            _steps,
            *(self._family, self._sample, parts, self._state, bound, fresh),
            *(self._rule, self._rate, np.int64(count)),
            cpu_options=_CPU_OPTIONS + self._cpu_options,
        )
        self._step += int(taken)
        return np.array(np.asarray(log)[: int(taken)])

    def _retire_shortlist(self) -> None:
        self._listed, lasted = False, self._step - self._listed_at
        if 2 * lasted * self._size >= self._columns and lasted > 2:
            return
        if 2 * SHORTLIST_GROWTH * self._size <= self._columns:
            self._size *= SHORTLIST_GROWTH
        elif lasted <= 2:  # only noise is left, or the columns are nearly alike: try again later
            self._plain_until = self._step + max(16, self._step // 4)


def _blocks(parts: tuple[Part, ...]) -> int:
    return sum(part.shape[0] for part in parts[1:])


def _steps(
    family: Family,
    sample: Sample,
    parts: tuple[Part, ...],
    state: State,
    bound: Bound | None,
    fresh: jax.Array,
    rule: Any,
    rate: jax.Array,
    count: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Take `count` steps, or stop where the bound fails. A `fresh` shortlist holds the winner."""

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, log, taken, _ = carry
        weighted = sample.share * state.descent
        z = [part.correlate(weighted) for part in parts]
        winner, score = choose(parts, z)
        certain = jnp.array(True)
        if bound is not None:
            beaten = score > bound.highest_left_out(state.descent, weighted)
            certain = beaten | (fresh & (taken == 0))

        def fit(k: int, j: jax.Array) -> tuple[jax.Array, ...]:
            coefficients = parts[k].shrunk(j, z[k][j])
            slope = dot(coefficients, z[k][j])
            return widened(parts, coefficients), parts[k].curve(j, coefficients), slope

        coefficients, curve, slope = with_winner(parts, winner, fit)
        # Rows without weight stay at the start, where their loss cannot overflow.
        along = Along(jnp.where(sample.share > 0, curve, 0), jnp.sum(coefficients**2), slope)
        whole = jnp.where(certain, rate, 0)
        after, length, used = rule.move(family, sample, state, along, whole)
        # Huber's threshold defines the loss, so a step is judged under the one that it began with.
        reached = (
            after.risk if family.has_likelihood else family.risk(sample, after.f, state.nuisance)
        )
        figures = after.risk, state.risk - reached, after.nuisance
        entry = _log.entry(winner, used, *figures, length * coefficients)
        log = lax.dynamic_update_index_in_dim(log, entry, taken, 0)
        return after, log, taken + certain, certain

    start = (state, _log.empty(parts), jnp.zeros_like(count), jnp.array(True))
    return lax.while_loop(lambda carry: carry[3] & (carry[2] < count), step, start)[:3]
