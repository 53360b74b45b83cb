"""Move along a direction, by a shorter step if the whole one would overshoot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd.families._base import Family, Sample

SUFFICIENT = 0.1  # of the fall that the gradient predicts; merely not rising still oscillates
_MAX_HALVINGS = 200


class State(NamedTuple):
    f: jax.Array
    descent: jax.Array
    risk: jax.Array
    nuisance: jax.Array


class Trial(NamedTuple):
    state: State
    length: jax.Array
    whole_turn: jax.Array  # how much the whole step changed the slope
    is_last: jax.Array
    done: jax.Array


def evaluate(family: Family, sample: Sample, f: jax.Array, nuisance: jax.Array) -> State:
    """The state at `f`, with the nuisance fitted afresh."""
    return _state(family, sample, f, family.fit_nuisance(sample, f, nuisance))


def _state(family: Family, sample: Sample, f: jax.Array, nuisance: jax.Array) -> State:
    return State(f, family.descent(sample, f, nuisance), family.risk(sample, f, nuisance), nuisance)


def move(
    family: Family,
    sample: Sample,
    state: State,
    direction: jax.Array,
    slope: jax.Array,
    rate: jax.Array,
    outlying: jax.Array | None,
) -> tuple[State, jax.Array]:
    """The state after a step, and the step's length: `rate`, halved until the risk falls enough.

    The risk falls at `slope` along `direction`, which is also about the direction's mean square.
    A kinked loss gives the size of an `outlying` residual.
    """
    if outlying is not None:
        rate = _despite_outliers(family, sample, state, direction, rate, outlying)
    if not family.can_overshoot:
        return evaluate(family, sample, state.f + rate * direction, state.nuisance), rate
    rounding = 1e-13 * jnp.sqrt(sample.mean(state.f**2) / slope)
    shortest = jnp.maximum(rounding, rate * 0.5**_MAX_HALVINGS)

    def attempt(trial: Trial) -> Trial:
        length = trial.length
        moved = _state(family, sample, state.f + length * direction, state.nuisance)
        turn = slope - sample.mean(moved.descent * direction)
        whole_turn = jnp.where(length == rate, turn, trial.whole_turn)
        # A fall too small for the risk to show is judged by the slope, as it is for a parabola.
        done = trial.is_last | jnp.where(
            length * slope > 1e-10 * jnp.abs(state.risk),
            moved.risk <= state.risk - SUFFICIENT * length * slope,
            turn <= 2 * (1 - SUFFICIENT) * slope,
        )
        # If the shortest step turns the slope as the whole one does, the loss has a kink here.
        # Halving would stall there for good, so the whole step is taken.
        last_resort = jnp.where(turn > 0.01 * whole_turn, rate, 0)
        is_last = ~(length > shortest)
        shorter = jnp.where(is_last, last_resort, length / 2)
        return Trial(moved, jnp.where(done, length, shorter), whole_turn, is_last, done)

    first = Trial(state, rate, slope, jnp.array(False), jnp.array(False))
    moved, length, *_ = lax.while_loop(lambda trial: ~trial.done, attempt, first)
    if family.has_nuisance:
        moved = evaluate(family, sample, moved.f, moved.nuisance)
    return moved, length


def _despite_outliers(
    family: Family,
    sample: Sample,
    state: State,
    direction: jax.Array,
    rate: jax.Array,
    outlying: jax.Array,
) -> jax.Array:
    """A kinked step has the size of the mean residual, which one outlier can make absurd.

    It is halved while it passes the minimum, but not below the size that the other rows give it:
    there it would stall at a kink.
    """
    size = jnp.abs(sample.y - state.f)
    usual = sample.mean(jnp.where(size <= outlying, size, 0)) / state.nuisance
    shortest = rate * jnp.maximum(usual, 0.5**_MAX_HALVINGS)

    def attempt(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length = carry[0]
        descent = family.descent(sample, state.f + length * direction, state.nuisance)
        too_far = sample.mean(descent * direction) < 0
        return jnp.where(too_far, length / 2, length), too_far & (length > 4 * shortest)

    return lax.while_loop(lambda carry: carry[1], attempt, (rate, rate > 2 * shortest))[0]
