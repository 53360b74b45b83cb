"""How far a step on a smooth loss goes: by Newton's rule or mboost's, and less if it overshoots."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.boosting._engine.backtracking import backtrack
from jaxgd.boosting._engine.residuals import usual_residual
from jaxgd.boosting._engine.state import Along, State, refitted
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample

# The share of the fall that the gradient predicts which a step at rate 1 may lose to curvature.
# A parabola loses half. Merely not rising would still oscillate.
SLACK = 0.9


class Move(NamedTuple):
    """The fit has moved by `length` times h. `rate` is the caller's, after any halving."""

    state: State
    length: jax.Array
    rate: jax.Array


class StepLength:
    """A rule gives the state at the `start`, and makes each `move` along the winner's fit h."""

    def start(self, family: Family, sample: Sample, f: np.ndarray) -> State:
        """The state at step 0. It is called from the host."""
        return sample.launch(refitted, family, sample, f, np.float64(1))

    def move(
        self, family: Family, sample: Sample, state: State, along: Along, rate: jax.Array
    ) -> Move:
        """Move from `state` by the share `rate` of a whole step along h."""
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GradientLength(StepLength):
    """mboost's step, `rate` times h."""

    def move(
        self, family: Family, sample: Sample, state: State, along: Along, rate: jax.Array
    ) -> Move:
        if not family.can_overshoot:
            f = state.f + rate * along.h
            return Move(refitted(family, sample, f, state.nuisance), rate, rate)
        state, length = backtrack(
            family, sample, state, along, full=rate, slack=SLACK, at_kink=rate
        )
        return Move(state, length, length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class NewtonLength(StepLength):
    """`rate` times t·h, where t is the mean square of h over the risk's curvature along h.

    A loss that may have no curvature gives the size beyond which a residual is an outlier.
    """

    outlier_threshold: np.float64 | None

    def move(
        self, family: Family, sample: Sample, state: State, along: Along, rate: jax.Array
    ) -> Move:
        curvature = family.curvature(sample, state.f, state.nuisance, state.descent, along.h)
        t = along.square / curvature
        curved = (t > 0) & (t < jnp.inf)
        if self.outlier_threshold is None:
            t = flat = jnp.where(curved, t, 1)
        else:  # a straight loss bends somewhere within reach of the residuals
            usual = usual_residual(sample, state.f, self.outlier_threshold)
            flat = jnp.nan_to_num(2 * usual / sample.mean(jnp.abs(state.descent)), posinf=0)
            t = jnp.where(curved, jnp.minimum(t, 2.0**60 * jnp.where(flat > 0, flat, t)), flat)
        at_kink = rate * jnp.minimum(t, flat)
        state, length = backtrack(
            family, sample, state, along, full=rate * t, slack=rate * SLACK, at_kink=at_kink
        )
        return Move(state, length, jnp.where(t > 0, length / t, 0))
