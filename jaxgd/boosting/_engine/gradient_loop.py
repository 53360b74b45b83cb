"""Boosting for any family and any learners, with the gradient of every row at every step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxgd._core import hardware
from jaxgd._core.hardware import on_cpu
from jaxgd._core.trees import total_bytes
from jaxgd._jax.launch import launch
from jaxgd._jax.xla_options import PASS_OPTIONS
from jaxgd.boosting import _log
from jaxgd.boosting._engine import mandatory as _mandatory
from jaxgd.boosting._engine.backtracking import once_done
from jaxgd.boosting._engine.mandatory import Mandatory
from jaxgd.boosting._engine.parts import Part
from jaxgd.boosting._engine.shortlist import Bound, Shortlist
from jaxgd.boosting._engine.state import Search, State
from jaxgd.boosting._engine.step import best_fit, joint_step, step_along
from jaxgd.boosting._engine.step_length import StepLength
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample

SHORTLIST = 32
SHORTLIST_GROWTH = 4
SHORTEST_RUN = 5  # steps; a bound that lasts no longer calls for a full pass
SMALLEST_TO_SKIP = 2**17  # entries of X; below this a full pass costs less than a launch
BRIEF_BYTES = 2**29  # an accelerator reads these in the time of a few waits for the host


class GradientLoop:
    """The host's side: it renews the shortlist, lengthens it if it keeps failing, or drops it."""

    def __init__(
        self,
        family: Family,
        sample: Sample,
        parts: tuple[Any, ...],
        f: np.ndarray,
        rule: StepLength,
        rate: float,
        mandatory: Mandatory | None,
        barred: np.ndarray | None,
        cpu_options: Any,
    ) -> None:
        self._cpu_options, self._barred = cpu_options, barred
        self._family, self._parts, self._rate = family, parts, np.float64(rate)
        self._rule, self._sample = rule, jax.device_put(sample)
        self._state = rule.start(family, self._sample, f)
        self._mandatory, self._fitted = jax.device_put(mandatory), np.zeros(0)
        if mandatory is not None:
            given = family, self._sample, self._mandatory, self._state
            self._state, self._fitted = sample.launch(_mandatory.refit, *given)
        self.first_risk, self.nuisance_shape = float(self._state.risk), self._state.nuisance.shape
        self.first_carried = np.append(self._state.nuisance, self._fitted)
        self._columns = len(parts[0].values)
        worthwhile = parts[0].values.size >= SMALLEST_TO_SKIP and self._columns >= 2 * SHORTLIST
        worthwhile &= f.ndim == 1  # the bound follows one gradient
        worthwhile &= not _is_brief(parts)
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
        self._state, self._fitted, log, taken = launch(
            _steps,
            *(self._family, self._sample, parts, self._state, bound, fresh),
            *(self._barred, self._mandatory, self._fitted, self._rule, self._rate, np.int64(count)),
            cpu_options=PASS_OPTIONS + self._cpu_options,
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


def _is_brief(parts: tuple[Part, ...]) -> bool:
    """Whether a pass over these is so quick that a wait for the host would add much to it."""
    return not on_cpu() and total_bytes(parts) <= BRIEF_BYTES


def _has_open_loop(jaxpr: Any) -> bool:
    return any(
        x.primitive.name == "while" or any(map(_has_open_loop, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


def _steps(
    family: Family,
    sample: Sample,
    parts: tuple[Part, ...],
    state: State,
    bound: Bound | None,
    fresh: jax.Array,
    barred: jax.Array | None,
    mandatory: Mandatory | None,
    fitted: jax.Array,
    rule: StepLength,
    rate: jax.Array,
    count: jax.Array,
) -> tuple[State, jax.Array, jax.Array, jax.Array]:
    """Take `count` steps, or stop where the bound fails. A `fresh` shortlist holds the winner.

    Brief turns run in groups, and each tries one length. A step that is halved takes several.
    """

    def turn(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, fitted, log, taken, _ = carry
        certain = jnp.array(True)
        if state.f.ndim > 1:
            made = joint_step(family, sample, parts, barred, state, rule, rate)
        else:
            fit = best_fit(parts, sample, state.descent)
            if bound is not None:
                left_out = bound.highest_left_out(state.descent, sample.share * state.descent)
                certain = (fit.score > left_out) | (fresh & (taken == 0))
            made = step_along(family, sample, state, fit, rule, jnp.where(certain, rate, 0))
        after, ended = once_done(state, made.state)
        if mandatory is not None:
            after, moved = _mandatory.refit(family, sample, mandatory, after)
            fitted += moved
        # Huber's threshold defines the loss, so a step is judged under the one that it began with.
        reached = after.risk
        if family.has_nuisance and not family.has_likelihood:
            reached = family.risk(sample, after.f, state.nuisance)
        figures = made.winner, made.predictor, made.rate, after.risk, state.risk - reached
        entry = _log.entry(figures, made.change, jnp.append(after.nuisance, fitted))
        log = lax.dynamic_update_index_in_dim(log, entry, taken, 0)
        return after, fitted, log, taken + (certain & ended), certain

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        return carry[4] & (carry[3] < count)

    log = _log.empty(parts, state.nuisance.size + fitted.size)
    rest = fitted, log, jnp.zeros_like(count), jnp.array(True)
    if _is_brief(parts) and mandatory is None:
        start = state._replace(search=Search.unbegun(state.f.shape[:-1])), *rest
        if not _has_open_loop(jax.make_jaxpr(turn)(start)):  # as one that estimates a shape has
            state, fitted, log, taken, _ = hardware.while_loop(unfinished, turn, start)
            return state._replace(search=None), fitted, log, taken
    return lax.while_loop(unfinished, turn, (state, *rest))[:4]
