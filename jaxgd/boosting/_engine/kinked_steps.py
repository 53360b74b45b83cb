"""How far a step goes on a loss with a kink, whose gradient has no units and no curvature."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.boosting._engine.backtracking import MAX_HALVINGS
from jaxgd.boosting._engine.residuals import median_residual, outlying, untied, usual_residual
from jaxgd.boosting._engine.state import Along, State, refitted
from jaxgd.boosting._engine.step_length import Move, StepLength
from jaxgd.families._base import Family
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

    outlying: Any
    first_width: Any

    @classmethod
    def at(cls, sample: Sample, f: np.ndarray) -> "SearchedLength":
        # A width that reaches far past the residuals on one side would push the fit off them.
        limit = outlying(sample, f)
        nearer = min(median_residual(sample, f, side) or np.inf for side in (-1, 1))
        return cls(limit, np.clip(2 * nearer, limit / 40, limit / 2))

    def start(self, family: Family, sample: Sample, f: np.ndarray) -> State:
        return sample.launch(_rounded_state, family, sample, f, np.float64(1), self.first_width)

    def move(self, family: Family, sample: Sample, state: State, along: Along, rate: Any) -> Move:
        (h, square, slope), width = along, state.width
        pull = jnp.maximum(jnp.sqrt(sample.mean(state.descent**2)), 1e-150)
        unit = width / pull

        # On a parabola, Newton's step is the one that turns the slope by the mean square of h.
        def bisect(i: jax.Array, power: jax.Array) -> jax.Array:
            f = state.f + unit * 2**power * h
            turn = slope - sample.mean(h * family.rounded(sample, f, state.nuisance, width))
            return power + jnp.where(turn < (1 - 1e-9) * square, 1, -1) * POWERS / 2.0 ** (i + 2)

        length = rate * unit * 2 ** lax.fori_loop(0, BISECTIONS, bisect, LOWEST_POWER + POWERS / 2)
        f = state.f + length * h
        narrower = jnp.minimum(width, self._width(sample, f, jnp.sqrt(square) / pull))
        width = jnp.where(rate > 0, narrower, width)
        return Move(_rounded_state(family, sample, f, state.nuisance, width), length, rate)

    def _width(self, sample: Sample, f: jax.Array, correlation: Any) -> jax.Array:
        size = jnp.abs(sample.y - f) / self.outlying
        size = jnp.where(size <= 1, size, 0)
        # Weighted by itself, so that rows which are fitted exactly do not count.
        typical = jnp.nan_to_num(sample.mean(size * size) / sample.mean(size), nan=0.1)
        return self.outlying * jnp.maximum(WIDTH * typical * correlation, 1e-15)


def _rounded_state(family: Family, sample: Sample, f: Any, nuisance: Any, width: Any) -> State:
    nuisance = family.fit_nuisance(sample, f, nuisance)
    descent = family.rounded(sample, f, nuisance, width)
    return State(f, descent, family.risk(sample, f, nuisance), nuisance, width)


def is_straight(family: Family, sample: Sample, f: np.ndarray) -> bool:
    """Whether curvature accounts for next to none of the gradient, so that kinks must."""
    return bool(sample.launch(_is_straight, family, sample, untied(sample, f), f))


def _is_straight(family: Family, sample: Sample, rows: Sample, f: jax.Array) -> jax.Array:
    nuisance = family.fit_nuisance(sample, f, jnp.ones(()))
    descent, change = jax.jvp(lambda f: family.descent(sample, f, nuisance), (f,), (sample.y - f,))
    return rows.mean(jnp.abs(change)) < 0.05 * rows.mean(jnp.abs(descent))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ScaledGradientLength(StepLength):
    """mboost's step times the mean absolute residual, which one outlier can make absurd.

    It is halved while it passes the minimum, but not below the size that the other rows give it:
    there it would stall at a kink.
    """

    outlying: Any

    def move(self, family: Family, sample: Sample, state: State, along: Along, rate: Any) -> Move:
        h, usual = along.h, usual_residual(sample, state.f, self.outlying) / state.nuisance
        shortest = rate * jnp.maximum(usual, 0.5**MAX_HALVINGS)

        def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            length = carry[0]
            descent = family.descent(sample, state.f + length * h, state.nuisance)
            too_far = sample.mean(descent * h) < 0
            return jnp.where(too_far, length / 2, length), too_far & (length > 4 * shortest)

        length = lax.while_loop(lambda carry: carry[1], attempt, (rate, rate > 2 * shortest))[0]
        return Move(refitted(family, sample, state.f + length * h, state.nuisance), length, length)
