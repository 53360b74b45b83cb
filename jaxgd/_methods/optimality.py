"""Is this point a minimum? A test that no choice of units can fool.

The Newton step says how far away the stationary point is, and how much lower. What the Hessian
cannot see (a saddle's way down, an inflection, a plateau, a kink) is found by trying points.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.status import Cause
from jaxgd._core.trees import max_abs
from jaxgd._methods.base import first_that_holds
from jaxgd._methods.curvature import Valley, Weakest, model_at, noise
from jaxgd._methods.flat import Flat, Vector, inner, or_one
from jaxgd._methods.lanes import when

PROBE_LENGTHS = 14  # each is half of the one before
SADDLE_LENGTHS = 100  # negative curvature proves a way down, however short
SMALL_FALL = 1e-5  # of the value; rounding alone can seem to promise a little
TRIAL_SHARE = 1 / 32  # of the Newton step


class Probe(NamedTuple):
    """`objection` is 0, or the cause that keeps a stationary point from counting as a minimum."""

    objection: jax.Array
    found_lower: jax.Array
    lowest: Vector
    step: Vector  # the best Newton step that is known
    products: jax.Array


class Inspection:
    """The quadratic model's account of the point `x`, where `value` includes the penalty.

    `extent` is the size that each parameter has had in this run, and `budget` bounds the work.
    """

    def __init__(
        self,
        flat: Flat,
        x: Vector,
        value: jax.Array,
        grad: Vector,
        extent: Vector,
        budget: jax.Array,
    ) -> None:
        self.flat, self.x, self.extent = flat, x, extent
        self.value = value = value.astype(flat.dtype)
        self.model = model = model_at(flat, x, value, grad, extent)
        tol = flat.tol
        scaled = jnp.where(model.curved, model.scale * x, 0)
        self._size = or_one(max_abs(scaled)) * jnp.linalg.norm(scaled / or_one(max_abs(scaled)))
        self.negligible = tol.value * abs(value) + (tol.grain * self._size) ** 2
        # A sum of squares is rounded like its data, which may be far larger than its residuals.
        self.value_noise = self.negligible + tol.value * jnp.sqrt(abs(value)) * self._size

        force = -flat.mapped_gradient(x, grad, model.steps)
        self._rhs, self._budget = model.right_side(force), budget
        solution = model.solve(self._rhs, self.negligible, budget)
        pinned = model.displacement(force, jnp.zeros_like(x))
        curved_fall = solution.fall + inner(force, pinned) / 2
        self.step = model.displacement(force, solution.step)
        self.fall, self._curved_fall = curved_fall + solution.flat_fall, curved_fall
        self.level = solution.flat_fall <= self.negligible + curved_fall  # in the flat directions
        flat_step = model.free(solution.flat_step / model.scale)
        self._bold_step = self.step + jnp.where(self.level, 0, flat_step)
        self.rounding = tol.grain * model.coupling / model.scale
        self.products = model.products + solution.products + 1
        # The value may be a small difference of terms this large, as in x**2 - 6 * x + 9.
        self.worst_noise = tol.value * (abs(value) + self._size**2)
        # Large residuals blur the gradient. A constant of the same size does not, and then the
        # slope follows the model over a small part of the step.
        trial = flat.sample(flat.feasible(x + TRIAL_SHARE * self.step))
        bend = abs(inner(trial.grad - grad, self.step)) / (2 * TRIAL_SHARE * curved_fall)
        self.sharp = abs(bend - 1) < 0.5
        # A large constant in the objective hides such a fall from the value, not from the gradient.
        blur = jnp.where(self.sharp, 0, tol.eps * self._size**2 + tol.value**2 * abs(value))
        unblurred = self.fall > blur + (tol.grain * self._size) ** 2
        self.hidden_fall = unblurred & (self.fall <= 4 * self.value_noise)
        self._stationary = jnp.all(force == 0)

    def probe(self, start: Vector, wanted: jax.Array) -> Probe:
        """Look for a lower point around a stationary one. `start` is where the run began."""
        nothing = Probe(jnp.int32(0), jnp.array(False), self.x, self._bold_step, jnp.int32(0))
        return when(wanted, lambda: self._probe(start), nothing)

    def _probe(self, start: Vector) -> Probe:
        flat, model, x = self.flat, self.model, self.x
        weakest = model.weakest()
        root_eps = flat.tol.eps**0.5
        saddle = weakest.curvature < -root_eps
        reach = or_one(self.extent)
        idle = ~model.curved | ((model.scale * reach) ** 2 <= root_eps * abs(self.value))
        idle &= model.free(jnp.ones_like(x)) != 0
        doubtful = (weakest.curvature < root_eps) | jnp.any(idle)
        lengths = jnp.where(saddle, SADDLE_LENGTHS, jnp.where(doubtful, PROBE_LENGTHS, 0))
        lowest, value, changed = self._try_points(weakest, idle, start, lengths)

        found_lower = value < self.value - 2 * self.fall - self.worst_noise
        unmoved = jnp.all(x == start) & self._stationary & ~jnp.any(model.curved)
        valley, falls_on = self._valley()
        # A bound may close the way down. In an exact fit, the residuals' rounding bends the value.
        open_saddle = saddle & (not flat.constrained) & (abs(self.value) > self.negligible)
        objection = first_that_holds(
            (found_lower | open_saddle, Cause.SADDLE),
            (falls_on, Cause.SHALLOW),
            (unmoved & ~changed & ~saddle, Cause.FLAT),
            otherwise=0,
        )
        deeper = valley.fall > jnp.where(falls_on, 0, 2 * self.fall)
        step = jnp.where(deeper, model.free(valley.step / model.scale), self._bold_step)
        return Probe(objection, found_lower, lowest, step, weakest.products + valley.products)

    def _valley(self) -> tuple[Valley, jax.Array]:
        """The Newton step with its weakest curvatures, and whether its fall matters."""
        value = abs(self.value)
        little = SMALL_FALL * value + (self.flat.tol.eps * self._size / 4) ** 2
        valley = self.model.valley(self._rhs, little, self._budget)
        # Where parameters cancel, a step that is only rounding to them can still show in the value.
        exact_fit = (value <= 4 * self.negligible) | (value <= 2 * self.fall)
        shows = ~exact_fit & (jnp.maximum(valley.fall, self._curved_fall) > 4 * little)
        return valley, shows | (valley.fall > 2 * self.fall + little)

    def _try_points(
        self, weakest: Weakest, idle: jax.Array, start: Vector, lengths: jax.Array
    ) -> tuple[Vector, jax.Array, jax.Array]:
        """The lowest of two points close by and `lengths` rounds of points in doubtful directions.

        Parameters that no longer matter are also led back towards zero and towards the start.
        """
        flat, x = self.flat, self.x
        close = flat.tol.eps**0.25

        def sized(scaled: Vector, reach: Vector) -> Vector:
            direction = self.model.free(scaled / self.model.scale)
            return direction / or_one(max_abs(direction / or_one(reach)))

        nearby = close * sized(noise(flat), abs(x) + close * self.extent)
        weak = [sized(scaled, self.extent) for scaled in (weakest.direction, weakest.mixture)]
        homes = [jnp.where(idle, 0, x), jnp.where(idle, start, x)]
        ways = 2 * len(weak) + 2 * len(homes)

        def attempt(index: jax.Array, carry: tuple[Vector, jax.Array, jax.Array]) -> tuple:
            length = 0.5 ** (index // ways).astype(x.dtype)
            points = [x + sign * length * way for way in weak for sign in (1, -1)]
            points += [
                home + share * (x - home) for home in homes for share in (length / 2, 1 - length)
            ]
            point = lax.select_n((index % ways).astype(jnp.int32), *points)
            point = jnp.where(index < 0, x + jnp.where(index == -1, nearby, -nearby), point)
            if flat.problem.penalty is not None and flat.problem.penalty.even_out is None:
                point = flat.prox(point, flat.tol.eps * self.model.steps)
            point = flat.feasible(point)
            value = flat.total(flat.smooth_value(point), point).astype(x.dtype)
            lower = jnp.isfinite(value) & (value < carry[1])
            changed = carry[2] | (value != self.value)
            return jnp.where(lower, point, carry[0]), jnp.where(lower, value, carry[1]), changed

        return lax.fori_loop(-2, ways * lengths, attempt, (x, self.value, jnp.array(False)))


def looks_settled(flat: Flat, x: Vector, value: jax.Array, descent: Vector) -> jax.Array:
    """A cheap hint that a start is a minimum already: a very short step down gains nothing."""
    length = 10 * flat.tol.loose * max_abs(x)
    point = flat.feasible(x + length * (descent / or_one(max_abs(descent))))
    no_gain = (flat.total(flat.smooth_value(point), point) >= value) & (length > 0)
    return no_gain | jnp.all(descent == 0)
