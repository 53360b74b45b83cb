"""How far a step on a smooth loss goes: by Newton's rule or mboost's, and less if it overshoots.

A rule gives the state at the `start`, and makes each `move` along the winner's fit h.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd.families._base import Family, Sample, weighted_quantile

# The share of the fall that the gradient predicts which a step at rate 1 may lose to curvature.
# A parabola loses half. Merely not rising would still oscillate.
SLACK = 0.9
MAX_HALVINGS = 200


class State(NamedTuple):
    f: jax.Array
    descent: jax.Array
    risk: jax.Array
    nuisance: jax.Array
    width: Any = None  # over which a kink is rounded


class Along(NamedTuple):
    """The winner's fit `h`, its mean `square`, and the `slope` at which the risk falls along it."""

    h: jax.Array
    square: jax.Array
    slope: jax.Array


class Move(NamedTuple):
    """The fit has moved by `length` times h. `rate` is the caller's, after any halving."""

    state: State
    length: jax.Array
    rate: jax.Array


def state_at(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> State:
    return State(f, family.descent(sample, f, nuisance), family.risk(sample, f, nuisance), nuisance)


def refitted(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> State:
    """The state at `f`, with the nuisance estimated afresh."""
    return state_at(family, sample, f, family.fit_nuisance(sample, f, nuisance))


def untied(sample: Sample, f: np.ndarray) -> Sample:
    """The sample, with no weight on a residual of 0 or on one that most rows share."""
    residual = sample.y - f
    tied = residual == weighted_quantile(residual, sample.share, 0.5)
    tied &= np.sum(sample.share[tied]) > 0.5
    return dataclasses.replace(sample, share=sample.share * (~tied & (residual != 0)))


def median_residual(sample: Sample, f: np.ndarray, side: int = 0) -> float:
    """The median size of the untied residuals, or of those with the sign `side`; 0 for none."""
    residual = sample.y - f
    share = untied(sample, f).share * (side * residual >= 0)
    return weighted_quantile(np.abs(residual), share / share.sum(), 0.5) if share.any() else 0.0


def outlying(sample: Sample, f: np.ndarray) -> np.float64:
    """The size beyond which a residual is an outlier."""
    return np.float64(10 * median_residual(sample, f) or np.abs(sample.y - f).max() or 1)


def usual_residual(sample: Sample, f: jax.Array, outlying: Any) -> jax.Array:
    """The mean absolute residual, to which one beyond `outlying` adds nothing."""
    size = jnp.abs(sample.y - f)
    return sample.mean(jnp.where(size <= outlying, size, 0))


class GradientStep(NamedTuple):
    """mboost's step, `rate` times h."""

    def start(self, family: Family, sample: Sample, f: jax.Array) -> State:
        return refitted(family, sample, f, jnp.ones(()))

    def move(self, family: Family, sample: Sample, state: State, along: Along, rate: Any) -> Move:
        if not family.can_overshoot:
            f = state.f + rate * along.h
            return Move(refitted(family, sample, f, state.nuisance), rate, rate)
        state, length = _backtrack(family, sample, state, along, rate, SLACK, at_kink=rate)
        return Move(state, length, length)


class NewtonStep(NamedTuple):
    """`rate` times t·h, where t is the mean square of h over the risk's curvature along h.

    A loss that may have no curvature gives the size of an `outlying` residual.
    """

    outlying: Any

    def start(self, family: Family, sample: Sample, f: jax.Array) -> State:
        return refitted(family, sample, f, jnp.ones(()))

    def move(self, family: Family, sample: Sample, state: State, along: Along, rate: Any) -> Move:
        curvature = family.curvature(sample, state.f, state.nuisance, state.descent, along.h)
        t = along.square / curvature
        curved = (t > 0) & (t < jnp.inf)
        if self.outlying is None:
            t = flat = jnp.where(curved, t, 1)
        else:  # a straight loss bends somewhere within reach of the residuals
            usual = usual_residual(sample, state.f, self.outlying)
            flat = jnp.nan_to_num(2 * usual / sample.mean(jnp.abs(state.descent)), posinf=0)
            t = jnp.where(curved, jnp.minimum(t, 2.0**60 * jnp.where(flat > 0, flat, t)), flat)
        at_kink = rate * jnp.minimum(t, flat)
        state, length = _backtrack(family, sample, state, along, rate * t, rate * SLACK, at_kink)
        return Move(state, length, jnp.where(t > 0, length / t, 0))


class Trial(NamedTuple):
    descent: jax.Array
    risk: jax.Array
    length: jax.Array
    whole_turn: jax.Array  # how much the whole step changed the slope
    is_last: jax.Array
    done: jax.Array


def _backtrack(
    family: Family,
    sample: Sample,
    state: State,
    along: Along,
    whole: jax.Array,
    slack: Any,
    at_kink: jax.Array,
) -> tuple[State, jax.Array]:
    """Halve the length `whole` until the risk falls by all but `slack` of what the slope says."""
    h, _, slope = along

    def attempt(trial: Trial) -> Trial:
        moved = state_at(family, sample, state.f + trial.length * h, state.nuisance)
        predicted, finite = trial.length * slope, jnp.isfinite(moved.risk)
        shows = slack * predicted > 1e-10 * jnp.abs(state.risk)
        falls = shows & (moved.risk <= state.risk - (1 - slack) * predicted)
        verdict = lax.cond(
            (finite & (falls | trial.is_last)) | (trial.length == 0),
            lambda: (trial.length, trial.whole_turn, trial.is_last, jnp.array(True)),
            lambda: look_closer(trial, moved.descent, finite & ~shows),
        )
        return Trial(moved.descent, moved.risk, *verdict)

    def look_closer(trial: Trial, descent: jax.Array, slight: jax.Array) -> tuple[Any, ...]:
        length, turn = trial.length, slope - sample.mean(descent * h)
        whole_turn = jnp.where(length == whole, turn, trial.whole_turn)
        # A fall too small for the risk to show is judged by the slope, as it is for a parabola.
        done = slight & (turn <= 2 * slack * slope)
        # If the shortest step turns the slope as the whole one does, the loss has a kink here.
        # Halving would stall there for good, so the step goes through it.
        last_resort = jnp.where(~trial.is_last & (turn > 0.01 * whole_turn), at_kink, 0)
        rounding = 1e-13 * jnp.sqrt(sample.mean(state.f**2) / slope)
        is_last = trial.is_last | ~(length > jnp.maximum(rounding, whole * 0.5**MAX_HALVINGS))
        shorter = jnp.where(is_last, last_resort, length / 2)
        return jnp.where(done, length, shorter), whole_turn, is_last, done

    first = Trial(state.descent, state.risk, whole, slope, jnp.array(False), jnp.array(False))
    descent, risk, length, *_ = lax.while_loop(lambda trial: ~trial.done, attempt, first)
    f = state.f + length * h
    if family.has_nuisance:
        return refitted(family, sample, f, state.nuisance), length
    return State(f, descent, risk, state.nuisance), length
