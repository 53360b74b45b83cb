"""One step for any family: fit the learners to the negative gradient, and move along the best."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgd._jax.products import dot
from jaxgd.boosting._engine.parts import Parts
from jaxgd.boosting._engine.scoring import WeightedFields, parts_of_predictor
from jaxgd.boosting._engine.state import Along, State, state_at
from jaxgd.boosting._engine.step_length import StepLength
from jaxgd.boosting._engine.strides import PartStrides, step_coefficients, strides_of_predictor
from jaxgd.boosting._engine.winner import choose, widened, with_winner
from jaxgd.families._base import Family, Nuisance
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample


class Fit(NamedTuple):
    """The learner that fits a gradient best, counted through all the parts."""

    winner: jax.Array
    score: jax.Array
    coefficients: jax.Array
    along: Along


class Step(NamedTuple):
    """A step: the new `state`, the `change` in the winner's coefficients, and the `rate` used."""

    state: State
    winner: jax.Array
    predictor: ArrayLike
    rate: jax.Array
    change: jax.Array


def best_fit(
    parts: Parts,
    sample: Sample,
    descent: jax.Array,
    strides: PartStrides | None,
    barred: jax.Array | None = None,
) -> Fit:
    """Fit every learner that is not `barred` to `descent`, and return the best."""
    z = [part.correlate(sample.share * descent) for part in parts]
    winner, score = choose(parts, z, barred)

    def fit(k: int, j: jax.Array) -> tuple[jax.Array, ...]:
        part = parts[k]
        own = step_coefficients(parts, strides, k, j, z[k][j])
        return widened(parts, own), part.curve(j, own), part.square(j, own), dot(own, z[k][j])

    coefficients, curve, square, slope = with_winner(parts, winner, fit)
    # Rows without weight stay at the start, where their loss cannot overflow.
    along = Along(jnp.where(sample.share > 0, curve, 0), square, slope)
    return Fit(winner, score, coefficients, along)


def step_along(
    family: Family, sample: Sample, state: State, fit: Fit, rule: StepLength, rate: jax.Array
) -> Step:
    """Move a family with one predictor along `fit`, as far as `rule` says."""
    move = rule.move(family, sample, state, fit.along, rate)
    change = move.length * fit.coefficients
    return Step(move.state, fit.winner, predictor=0, rate=move.rate, change=change)


def joint_step(
    family: Joint,
    sample: Sample,
    parts: Parts,
    state: State,
    rule: StepLength,
    rate: jax.Array,
    barred: ArrayLike | None,
    fields: WeightedFields | None,
    strides: PartStrides | None,
) -> Step:
    """Try each predictor's winner, and keep the step that lowers the risk most.

    This is the noncyclical scheme of Thomas, Mayr, Bischl, Schmid, Smith and Hofner (2018).
    `barred` marks the learners that each predictor lacks, and `fields` gives each its own weights.
    """

    def attempt(place: jax.Array) -> tuple[Step, jax.Array]:
        search = jax.tree.map(lambda x: x[place], state.search)
        own = state._replace(f=state.f[place], descent=state.descent[place], search=search)
        own_parts = parts if fields is None else parts_of_predictor(parts, fields, place)
        own_barred = None if barred is None else jnp.asarray(barred)[place]
        fit = best_fit(
            own_parts, sample, own.descent, strides_of_predictor(strides, place), own_barred
        )
        move = rule.move(OnePredictor(family, state.f, place), sample, own, fit.along, rate)
        # A fall too small for the risk to show is judged by the slope.
        fall, predicted = state.risk - move.state.risk, move.length * fit.along.slope
        gain = jnp.where(predicted > 1e-11 * jnp.abs(state.risk), fall, predicted)
        return Step(move.state, fit.winner, place, move.rate, move.length * fit.coefficients), gain

    steps, gains = lax.map(attempt, jnp.arange(len(state.f)))
    best = jax.tree.map(lambda x: x[jnp.argmax(gains)], steps)
    f = state.f.at[best.predictor].set(best.state.f)
    after = state_at(family, sample, f, state.nuisance)
    return best._replace(state=after._replace(search=steps.state.search))


@dataclasses.dataclass(frozen=True, eq=False)
class OnePredictor(Family):
    """A joint family as a function of the predictor at `place`, with the others held at `fits`."""

    joint: Joint
    fits: jax.Array
    place: jax.Array

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return self.joint.loss_with(y, self.fits, self.place, f)

    def curvature(
        self, sample: Sample, f: jax.Array, nuisance: Nuisance, descent: jax.Array, h: jax.Array
    ) -> jax.Array:
        # A likelihood need not be convex. The variance of its score has the curvature's units.
        observed = Family.curvature(self, sample, f, nuisance, descent, h)
        return jnp.where(observed > 0, observed, sample.mean((descent * h) ** 2))
