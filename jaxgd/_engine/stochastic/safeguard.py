"""Notice a run that has gone wrong, and keep a point to fall back on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, in_half_precision
from jaxgd._methods.optax_rule import states_named

DIVERGED = (Cause.NOT_FINITE, Cause.BLOW_UP)
SCORED_STEPS = 32

_WORSE, _BLOW_UP = 0.5, 1e4  # rises of the loss, as multiples of its size at the start
_STEEPER, _EXPLODED = 3, 100  # factors of the gradient; a quadratic's grows as the loss's root
_SURGE = 10  # the last loss over the recent mean, as when a blow-up has only just begun
_BEYOND_ROUNDING = 1e-3
_FEWEST_SCORED_STEPS = 8


def skips_bad_steps(rule_state: PyTree) -> bool:
    """Whether the rule guards itself, so that a non-finite loss on one batch is no divergence."""
    guarded = any(states_named(rule_state, x) for x in ("ApplyIfFiniteState", "ZeroNansState"))
    return guarded or any(x.skip_state for x in states_named(rule_state, "MultiStepsState"))


def steps_since_update(rule_state: PyTree) -> int:
    """How long the rule has only been accumulating gradients; 0 if it does not do that."""
    counts = [x.mini_step for x in states_named(rule_state, "MultiStepsState")]
    counts += [x.count for x in states_named(rule_state, "ApplyEvery")]
    return min(map(int, counts), default=0)


def recent_steps(steps: int) -> int:
    """How many of a run's last batches make up its recent loss."""
    return min(max(steps // 10, 1), SCORED_STEPS)


class Rise(NamedTuple):
    """How far a run that stayed finite went uphill.

    It has `worsened` if the loss is clearly above the start's. That may be meant, as in a min-max
    problem, whose loss has no floor at zero. So a loss that did not start above zero, and whose
    size therefore says nothing, counts only if the gradient grew too.

    It has `blown_up` if the steps feed on themselves: the loss and the gradient have grown by
    orders of magnitude, and the parameters have left the start's scale. A run that climbs to a
    level and stays there has a gradient like that of its first tenth, however high the level.
    """

    worsened: Any
    blown_up: Any

    @classmethod
    def of(
        cls, before: Any, after: Any, steps: Any, grad_norms: Any, travel: Any, xp: Any = np
    ) -> "Rise":
        """From the loss at both ends, the history's records and `relative_travel`."""

        def rose_by(multiple: float) -> Any:
            return xp.logical_not(after <= before + multiple * abs(before))

        def steepened(factor: float, since: Any) -> Any:
            return xp.logical_not(grad_norms[-1] <= factor * since)

        early = (steps - steps[0] <= (steps[-1] - steps[0]) // 10) & xp.isfinite(grad_norms)
        opening = xp.max(xp.where(early, grad_norms, 0))
        uphill = rose_by(_WORSE) & ((before > 0) | steepened(_STEEPER, opening))
        return cls(
            uphill & (travel > _BEYOND_ROUNDING),
            rose_by(_BLOW_UP) & steepened(_EXPLODED, opening) & (travel > 1),
        )


def may_have_risen(
    first: Any, recent: Any, last: Any, steps: Any, grad_norms: Any, xp: Any = np
) -> Any:
    """Whether the first, recent and last batch losses call for a comparison on the same rows.

    Each is from before its step's update, so the end can be far worse than any of them.
    """
    seen = Rise.of(first, xp.maximum(recent, last), steps, grad_norms, np.inf, xp)
    return seen.worsened | seen.blown_up | (last > _SURGE * abs(recent))


def relative_travel(start: list[Any], end: list[Any], xp: Any = np) -> Any:
    """The largest move of a parameter, over the largest parameter at the start."""
    distances = [xp.max(abs(b - a), initial=0) for a, b in zip(start, end, strict=True)]
    sizes = [xp.max(abs(a), initial=0) for a in start]
    distance, size = (xp.max(xp.array(x, float)) for x in (distances, sizes))
    return distance / xp.maximum(size, 1e-30)


def is_frozen(start: list[Any], end: list[Any], xp: Any = np) -> Any:
    """Whether half precision has rounded every update away."""
    return in_half_precision(start) and xp.all(xp.array(list(map(xp.array_equal, start, end))))


class Fallback:
    """The point that was followed by the lowest mean loss, among those a few steps apart.

    A point is held as a function that gives it, since most are never needed.
    """

    def __init__(self, start: Any) -> None:
        self._best: Callable[[], Any] = lambda: start
        self._score = np.inf
        self._candidate: Callable[[], Any] | None = None
        self._losses: list[float] = []

    @property
    def is_judging(self) -> bool:
        return self._candidate is not None

    def point(self) -> Any:
        return self._best()

    def propose(self, point: Any) -> None:
        """Offer the point from which the next steps start."""
        self._candidate, self._losses = lambda: point, []

    def judge(
        self, step: int, losses: np.ndarray, point_after: Callable[[int], Any] | None
    ) -> None:
        """Take in the losses from `step` on. `point_after` offers each point on the way."""
        at = 0
        while at < len(losses):
            # Early on the loss falls quickly, and a long stretch would skip most of the progress.
            size = min(max((step + at) // 4, _FEWEST_SCORED_STEPS), SCORED_STEPS)
            if self._candidate is not None:
                more = losses[at : at + size - len(self._losses)]
                self._losses += more.tolist()
                at += len(more)
                if len(self._losses) == size:
                    self._consider(self._candidate, sum(self._losses) / size)
                    self._candidate = None
            elif point_after is None:
                return
            elif size == SCORED_STEPS and (count := (len(losses) - at) // size):
                with np.errstate(over="ignore", invalid="ignore"):
                    sums = np.einsum("ij->i", losses[at : at + count * size].reshape(count, size))
                best = int(np.where(np.isfinite(sums), sums, np.inf).argmin())
                self._consider(functools.partial(point_after, at + best * size), sums[best] / size)
                at += count * size
            else:
                self._candidate, self._losses = functools.partial(point_after, at), []

    def _consider(self, point: Callable[[], Any], score: float) -> None:
        if -np.inf < score < self._score:
            self._best, self._score = point, score
