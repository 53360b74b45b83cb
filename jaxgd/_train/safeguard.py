"""Notice a run that has gone wrong, and keep a point to fall back on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import optax_rule
from jaxgd._core.optax_rule import states_named
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, in_half_precision, max_abs
from jaxgd._jax.launch import launch
from jaxgd._train.history import RECENT_STEPS, Records, Values
from jaxgd._train.state import Point

DIVERGED = (Cause.NOT_FINITE, Cause.BLOW_UP)

_WORSE, _BLOW_UP = 0.5, 1e4  # rises of the loss, as multiples of its size at the start
_STEEPER, _EXPLODED = 3, 100  # factors of the gradient; a quadratic's grows as the loss's root
_SURGE = 10  # the last loss over the recent mean, as when a blow-up has only just begun
_BEYOND_ROUNDING = 1e-3
_FEWEST_STEPS = 8
_POOLED_ROWS = 32  # the loss of fewer is mostly noise


def skips_bad_steps(rule_state: PyTree) -> bool:
    """Whether the rule guards itself, so that a non-finite loss on one batch is no divergence."""
    guarded = any(states_named(rule_state, x) for x in ("ApplyIfFiniteState", "ZeroNansState"))
    return guarded or any(x.skip_state for x in states_named(rule_state, "MultiStepsState"))


def steps_since_update(rule_state: PyTree) -> int:
    """`optax_rule.steps_since_update`, on the host."""
    return int(optax_rule.steps_since_update(rule_state))


class Rise(NamedTuple):
    """How far a run that stayed finite went uphill.

    It has `worsened` if the loss is clearly above the start's. That may be meant, as in a min-max
    problem, whose loss has no floor at zero. So a loss that did not start above zero, and whose
    size therefore says nothing, counts only if the gradient grew too.

    It has `blown_up` if the steps feed on themselves: the loss and the gradient have grown by
    orders of magnitude, and the parameters have left the start's scale. A run that climbs to a
    level and stays there has a gradient like that of its first tenth, however high the level.
    """

    worsened: Values
    blown_up: Values


def rise_of(
    records: Records,
    start: list[jax.Array],
    end: list[jax.Array],
    mean_losses: Callable[[], Values],
) -> Rise:
    """Judge whether a run has gone uphill.

    It takes trimmed records, the parameters at both ends, and their losses on the same rows.
    Single batches differ widely, so the records only raise a suspicion. Each of their losses is
    from before its step's update, so the end can be far worse than any of them.
    """
    xp, (steps, sums, diagnostics, _) = records.xp, records.columns
    first, recent, last = sums[0, 1], records.recent_loss(), records.recent_loss(1)
    norms = diagnostics[:, 0]
    early = (steps - steps[0] <= (steps[-1] - steps[0]) // 10) & xp.isfinite(norms)
    opening = xp.max(xp.where(early, norms, 0))

    def between(before: Values, after: Values, travel: Values) -> Rise:
        def rose_by(multiple: float) -> Values:
            return xp.logical_not(after <= before + multiple * abs(before))

        def steepened(factor: float) -> Values:
            return xp.logical_not(norms[-1] <= factor * opening)

        uphill = rose_by(_WORSE) & ((before > 0) | steepened(_STEEPER))
        exploded = rose_by(_BLOW_UP) & steepened(_EXPLODED)
        return Rise(uphill & (travel > _BEYOND_ROUNDING), exploded & (travel > 1))

    seen = between(first, xp.maximum(recent, _final_loss(records)), np.inf)
    is_suspect = seen.worsened | seen.blown_up | (last > _SURGE * abs(recent))
    if xp is np and not is_suspect:
        return Rise(False, False)
    before, after = mean_losses()
    found = between(xp.fmax(before, first), after, xp.asarray(launch(_travel, start, end)))
    return Rise(found.worsened & is_suspect, found.blown_up & is_suspect)


def _final_loss(records: Records) -> Values:
    """The mean over the last few rows of the epoch, unless the last batch is a new peak."""
    xp, (rows, totals) = records.xp, records.last_batches[::-1].T
    is_pooled = xp.cumsum(rows) - rows < xp.minimum(_POOLED_ROWS, records.epoch_sums[0])
    losses = xp.where(rows > 0, totals / xp.maximum(rows, 1), -np.inf)
    return records.recent_loss(xp.where(losses.argmax() == 0, 1, is_pooled.sum()))


def has_not_moved(records: Records, start: list[jax.Array], end: list[jax.Array]) -> Values:
    """Whether the parameters are where they began, although there is a gradient."""
    has_gradient = records.columns.diagnostics[-1, 0] > 0
    return has_gradient & (records.xp.asarray(launch(_travel, start, end)) == 0)


def verdict(
    records: Records, start: list[jax.Array], end: list[jax.Array], rise: Rise, cause: Cause
) -> Values:
    """The cause of the end of a run that stayed finite, and seemed to end for `cause`."""
    is_frozen = in_half_precision(start) and has_not_moved(records, start, end)
    ended = records.xp.where(is_frozen, int(Cause.NO_PROGRESS), int(cause))
    return records.xp.where(rise.blown_up, int(Cause.BLOW_UP), ended)


def _travel(start: list[jax.Array], end: list[jax.Array]) -> Values:
    """The largest move of a parameter, over the largest parameter at the start."""
    distance = max_abs([b - a for a, b in zip(start, end, strict=True)]).astype(float)
    return distance / jnp.maximum(max_abs(start).astype(float), 1e-30)


class Fallback:
    """The point that was followed by the lowest mean loss, among those a few steps apart.

    A point is held as a function that gives it, since most are never needed.
    """

    def __init__(self, start: Callable[[], Point]) -> None:
        self._best = start
        self._score = np.inf
        self._candidate: Callable[[], Point] | None = None
        self._losses: list[float] = []

    @property
    def is_judging(self) -> bool:
        """Whether a point is waiting for the losses that follow it."""
        return self._candidate is not None

    def point(self) -> Point:
        """The best point so far."""
        return self._best()

    def propose(self, point: Callable[[], Point], is_start: bool) -> None:
        """Offer the point from which the next steps start."""
        self._candidate, self._losses = point, []
        if is_start:
            self._best = point

    def judge(
        self, step: int, losses: np.ndarray, point_after: Callable[[int], Point] | None
    ) -> None:
        """Take in the losses from `step` on. `point_after` offers each point on the way."""
        at = 0
        while at < len(losses):
            # Early on the loss falls quickly, and a long stretch would skip most of the progress.
            size = min(max((step + at) // 4, _FEWEST_STEPS), RECENT_STEPS)
            if self._candidate is not None:
                more = losses[at : at + size - len(self._losses)]
                self._losses += more.tolist()
                at += len(more)
                if len(self._losses) == size:
                    self._consider(self._candidate, sum(self._losses) / size)
                    self._candidate = None
            elif point_after is None:
                return
            elif size == RECENT_STEPS and (count := (len(losses) - at) // size):
                sums = np.einsum("ij->i", losses[at : at + count * size].reshape(count, size))
                best = int(np.where(np.isfinite(sums), sums, np.inf).argmin())
                self._consider(functools.partial(point_after, at + best * size), sums[best] / size)
                at += count * size
            else:
                self._candidate, self._losses = functools.partial(point_after, at), []

    def _consider(self, point: Callable[[], Point], score: float) -> None:
        if -np.inf < score < self._score:
            self._best, self._score = point, score
