"""One step for any family: fit the learners to the negative gradient, and move along the best."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._jax.products import dot
from jaxgd.boosting._engine.parts import Part
from jaxgd.boosting._engine.state import Along, State, state_at
from jaxgd.boosting._engine.step_length import StepLength
from jaxgd.boosting._engine.winner import choose, widened, with_winner
from jaxgd.families._base import Family
from jaxgd.families._sample import Sample


class Fit(NamedTuple):
    """The learner that fits a gradient best, counted through all the parts."""

    winner: jax.Array
    score: jax.Array
    coefficients: jax.Array
    along: Along


class Step(NamedTuple):
    """`change` is what the winner's coefficients gained, and `rate` is after any halving."""

    state: State
    winner: jax.Array
    predictor: Any
    rate: jax.Array
    change: jax.Array


def best_fit(
    parts: tuple[Part, ...], sample: Sample, descent: jax.Array, barred: Any = None
) -> Fit:
    z = [part.correlate(sample.share * descent) for part in parts]
    winner, score = choose(parts, z, barred)

    def fit(k: int, j: jax.Array) -> tuple[jax.Array, ...]:
        part = parts[k]
        own = part.shrunk(j, z[k][j])
        return widened(parts, own), part.curve(j, own), part.square(j, own), dot(own, z[k][j])

    coefficients, curve, square, slope = with_winner(parts, winner, fit)
    # Rows without weight stay at the start, where their loss cannot overflow.
    along = Along(jnp.where(sample.share > 0, curve, 0), square, slope)
    return Fit(winner, score, coefficients, along)


def step_along(
    family: Family, sample: Sample, state: State, fit: Fit, rule: StepLength, rate: Any
) -> Step:
    after, length, used = rule.move(family, sample, state, fit.along, rate)
    return Step(after, fit.winner, 0, used, length * fit.coefficients)


def joint_step(
    family: Family,
    sample: Sample,
    parts: tuple[Part, ...],
    barred: Any,
    state: State,
    rule: StepLength,
    rate: Any,
) -> Step:
    """Try each predictor's winner, and keep the step that lowers the risk most.

    This is the noncyclical scheme of Thomas, Mayr, Bischl, Schmid, Smith and Hofner (2018).
    """

    def attempt(place: jax.Array) -> tuple[Step, jax.Array]:
        search = jax.tree.map(lambda x: x[place], state.search)
        own = state._replace(f=state.f[place], descent=state.descent[place], search=search)
        fit = best_fit(parts, sample, own.descent, None if barred is None else barred[place])
        after, length, used = rule.move(
            OnePredictor(family, state.f, place), sample, own, fit.along, rate
        )
        # A fall too small for the risk to show is judged by the slope.
        fall, predicted = state.risk - after.risk, length * fit.along.slope
        gain = jnp.where(predicted > 1e-11 * jnp.abs(state.risk), fall, predicted)
        return Step(after, fit.winner, place, used, length * fit.coefficients), gain

    steps, gains = lax.map(attempt, jnp.arange(len(state.f)))
    best = jax.tree.map(lambda x: x[jnp.argmax(gains)], steps)
    f = state.f.at[best.predictor].set(best.state.f)
    after = state_at(family, sample, f, state.nuisance)
    return best._replace(state=after._replace(search=steps.state.search))


@dataclasses.dataclass(frozen=True, eq=False)
class OnePredictor(Family):
    """A joint family as a function of the predictor at `place`, with the others held at `fits`."""

    joint: Family
    fits: jax.Array
    place: jax.Array

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        own = jnp.arange(len(self.fits))[:, None] == self.place
        return self.joint.loss(y, jnp.where(own, f, self.fits), nuisance)

    def curvature(
        self, sample: Sample, f: jax.Array, nuisance: Any, descent: jax.Array, h: jax.Array
    ) -> jax.Array:
        # A likelihood need not be convex. The variance of its score has the curvature's units.
        observed = Family.curvature(self, sample, f, nuisance, descent, h)
        return jnp.where(observed > 0, observed, sample.mean((descent * h) ** 2))
