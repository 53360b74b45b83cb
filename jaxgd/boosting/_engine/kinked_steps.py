"""How far a step goes on a loss with a kink, whose gradient has no units and no curvature."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.boosting._engine.backtracking import MAX_HALVINGS
from jaxgd.boosting._engine.residuals import (
    median_residual,
    outlier_threshold,
    untied,
    usual_residual,
)
from jaxgd.boosting._engine.state import Along, State, refitted
from jaxgd.boosting._engine.step_length import Move, StepLength
from jaxgd.families._base import Family, Nuisance
from jaxgd.families._sample import Sample

WIDTH = 2.0  # of the rounding, in typical residuals, if the winner fits the gradient exactly
LOWEST_POWER, POWERS, BISECTIONS = -16, 64, 13  # of 2; the search ends within 0.3%


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SearchedLength(StepLength):
    """Newton's step on the loss with its kinks rounded off, from a search along h.

    A search on the loss itself would stick wherever rows lie on a kink. So the loss is averaged
    over a `width`. That shrinks with the winner's correlation with the gradient, and so vanishes
    only as the fit becomes optimal for the loss itself.
    """

    outlier_threshold: np.float64
    first_width: np.float64

    @classmethod
    def at(cls, sample: Sample, f: np.ndarray) -> "SearchedLength":
        """The rule for a fit that begins at `f`."""
        # A width that reaches far past the residuals on one side would push the fit off them.
        limit = outlier_threshold(sample, f)
        nearer = min(median_residual(sample, f, side) or np.inf for side in (-1, 1))
        return cls(limit, np.clip(2 * nearer, limit / 40, limit / 2))

    def start(self, family: Family, sample: Sample, f: np.ndarray) -> State:
        return sample.launch(_rounded_state, family, sample, f, np.float64(1), self.first_width)

    def move(
        self, family: Family, sample: Sample, state: State, along: Along, rate: jax.Array
    ) -> Move:
        assert state.kink_width is not None
        (h, square, slope), width = along, state.kink_width
        gradient_size = jnp.maximum(jnp.sqrt(sample.mean(state.descent**2)), 1e-150)
        unit = width / gradient_size

        # On a parabola, Newton's step is the one that changes the slope by the mean square of h.
        def bisect(i: jax.Array, power: jax.Array) -> jax.Array:
            f = state.f + unit * 2**power * h
            slope_change = slope - sample.mean(h * family.rounded(sample, f, state.nuisance, width))
            return power + jnp.where(slope_change < (1 - 1e-9) * square, 1, -1) * POWERS / 2.0 ** (
                i + 2
            )

        length = rate * unit * 2 ** lax.fori_loop(0, BISECTIONS, bisect, LOWEST_POWER + POWERS / 2)
        f = state.f + length * h
        narrower = jnp.minimum(width, self._width(sample, f, jnp.sqrt(square) / gradient_size))
        width = jnp.where(rate > 0, narrower, width)
        return Move(_rounded_state(family, sample, f, state.nuisance, width), length, rate)

    def _width(self, sample: Sample, f: jax.Array, correlation: jax.Array) -> jax.Array:
        """The width for a winner that has this correlation with the gradient."""
        size = jnp.abs(sample.y - f) / self.outlier_threshold
        size = jnp.where(size <= 1, size, 0)
        # Weighted by itself, so that rows which are fitted exactly do not count.
        typical = jnp.nan_to_num(sample.mean(size * size) / sample.mean(size), nan=0.1)
        return self.outlier_threshold * jnp.maximum(WIDTH * typical * correlation, 1e-15)


def _rounded_state(
    family: Family, sample: Sample, f: jax.Array, nuisance: Nuisance, width: jax.Array
) -> State:
    """The state at `f`, with the gradient of the rounded loss and the risk of the true one."""
    nuisance = family.fit_nuisance(sample, f, nuisance)
    descent = family.rounded(sample, f, nuisance, width)
    return State(f, descent, family.risk(sample, f, nuisance), nuisance, kink_width=width)


def is_straight(family: Family, sample: Sample, f: np.ndarray) -> bool:
    """Whether curvature accounts for next to none of the gradient, so that kinks must."""
    return bool(sample.launch(_is_straight, family, sample, untied(sample, f), f))


def _is_straight(family: Family, sample: Sample, rows: Sample, f: jax.Array) -> jax.Array:
    nuisance = family.fit_nuisance(sample, f, jnp.ones(()))
    descent, change = jax.jvp(lambda f: family.descent(sample, f, nuisance), (f,), (sample.y - f,))
    return rows.mean(jnp.abs(change)) < 0.05 * rows.mean(jnp.abs(descent))


class _Halving(NamedTuple):
    length: jax.Array
    goes_on: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaledGradientLength(StepLength):
    """mboost's step times the mean absolute residual, which one outlier can make absurd.

    It is halved while it passes the minimum, but not below the size that the other rows give it:
    there it would stall at a kink.
    """

    outlier_threshold: np.float64

    def move(
        self, family: Family, sample: Sample, state: State, along: Along, rate: jax.Array
    ) -> Move:
        h, usual = along.h, usual_residual(sample, state.f, self.outlier_threshold) / state.nuisance
        shortest = rate * jnp.maximum(usual, 0.5**MAX_HALVINGS)

        def attempt(last: _Halving) -> _Halving:
            length = last.length
            descent = family.descent(sample, state.f + length * h, state.nuisance)
            too_far = sample.mean(descent * h) < 0
            return _Halving(
                jnp.where(too_far, length / 2, length), too_far & (length > 4 * shortest)
            )

        start = _Halving(rate, goes_on=rate > 2 * shortest)
        length = lax.while_loop(lambda x: x.goes_on, attempt, start).length
        return Move(refitted(family, sample, state.f + length * h, state.nuisance), length, length)
