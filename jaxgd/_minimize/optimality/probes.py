"""Evaluate the objective around a point, for what its derivatives there cannot show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import all_finite, max_abs, select
from jaxgd._jax.hosting import outlined_map
from jaxgd._jax.products import dot
from jaxgd._jax.rewriting import Rewriter
from jaxgd._minimize.flat import Flat, Vector, or_one
from jaxgd._minimize.lanes import when
from jaxgd._minimize.optimality.curvature import ValleyFloor, Weakest, noise
from jaxgd._minimize.optimality.newton import NewtonStep, TestedPoint

SCATTER_SAMPLES = 6
TRIAL_LENGTHS = 14  # each is half of the one before
VALLEY_MOVE = 1 / 16  # of the parameters' size
VALLEY_CORRECTIONS = 6
SADDLE_LENGTHS = 100  # negative curvature proves a way down, however short

# Inputs beyond which a function is within about 3e-7 of its limit.
_UNSATURATED = {
    "exp": (-15.0, jnp.inf),
    "expm1": (-15.0, jnp.inf),
    "exp2": (-22.0, jnp.inf),
    "logistic": (-15.0, 15.0),
    "tanh": (-7.0, 7.0),
    "erf": (-3.6, 3.6),
    "erfc": (-3.6, 3.6),
}


class Scatter(NamedTuple):
    """What the last bits of the parameters do, through the objective and through its rounding."""

    value: jax.Array  # the largest change
    grads: jax.Array  # one row for each sample
    meets_nan: jax.Array  # whether the value or the gradient is not finite a little further off


def scatter_around(flat: Flat, candidate: TestedPoint) -> Scatter:
    x, eps = candidate.x, flat.tol.eps

    def sample(index: jax.Array) -> tuple[jax.Array, Vector, jax.Array]:
        further = eps ** (1 / 3) * (abs(x) + eps ** (1 / 3) * or_one(candidate.extent))
        reach = jnp.where(index < SCATTER_SAMPLES, 1.5 * eps * abs(x), further)
        there = flat.evaluate(
            flat.feasible(
                x + (1 - index % 2 * 2) * reach * noise(flat.size, flat.dtype, index // 2)
            )
        )
        finite = all_finite(there[:3])
        change = abs(flat.total(there.value, there.x) - candidate.value).astype(x.dtype)
        return jnp.where(finite, change, 0), jnp.where(finite, there.grad, candidate.grad), finite

    changes, grads, finite = lax.map(sample, jnp.arange(SCATTER_SAMPLES + 2, dtype=jnp.int32))
    return Scatter(jnp.max(changes[:SCATTER_SAMPLES]), grads[:SCATTER_SAMPLES], ~jnp.all(finite))


class _Unsaturated(Rewriter):
    """Keeps each saturating function just short of its limit."""

    def apply(self, equation: Any, inputs: Sequence[Any]) -> Any:
        limits = _UNSATURATED.get(equation.primitive.name)
        if limits is not None and not jnp.iscomplexobj(x := inputs[0]):
            inputs = [jnp.where(jnp.isfinite(x), jnp.clip(x, *limits), x)]  # -inf is a mask
        return super().apply(equation, inputs)


def underflowed_slope(flat: Flat, x: Vector) -> Vector:
    """The part of the gradient that is lost where `exp`, `tanh` and the like saturate."""

    def gradient() -> Vector:
        return flat.evaluate(x).grad

    lost = _Unsaturated()(gradient) - gradient()
    return jnp.where(jnp.isfinite(lost), lost, 0)


def value_at(newton: NewtonStep, point: Vector) -> tuple[Vector, jax.Array]:
    """The nearest point that the problem allows, and its value; infinite if that is not finite."""
    point = _allowed(newton, point)
    return point, _total(newton.flat, newton.flat.smooth_value(point), point)


def bears_out(newton: NewtonStep, weakest: Weakest) -> jax.Array:
    """Whether values nearby agree that the point is a strict minimum.

    A kink can hide a way down from the derivatives. And in a narrow dtype, the rounding of a sum
    over many rows can pass for the weakest curvature.
    """
    moves = [_aside(newton)]
    rise = abs(newton.value) / 100 + 100 * newton.worst_noise
    if newton.flat.is_narrow:
        scaled = weakest.direction / jnp.linalg.norm(weakest.direction)
        moves.append(scaled / newton.model.scale * jnp.sqrt(2 * rise / weakest.curvature))
    points = jnp.stack([newton.x + sign * move for move in moves for sign in (1, -1)])
    changes = lax.map(lambda point: value_at(newton, point)[1], points) - newton.value
    curved = jnp.max(changes[2:]) >= rise / 4 if newton.flat.is_narrow else True
    return jnp.all(changes >= -2 * newton.fall - newton.excusable(newton.worst_noise)) & curved


def weak_lines(newton: NewtonStep, weakest: Weakest, floor: ValleyFloor | None) -> jax.Array:
    """Two moves along the weakest curvatures, each as long as the parameters' own size."""
    first = weakest.direction
    if floor is not None:
        first = jnp.where(jnp.any(floor.direction != 0) & ~weakest.negative, floor.direction, first)
    ways = first, weakest.mixture
    return jnp.stack([_sized(newton, way, newton.candidate.extent) for way in ways])


def follow_valley(newton: NewtonStep, floor: ValleyFloor) -> tuple[Vector, jax.Array]:
    """The lower of two points on the floor of a valley that may bend, and its value.

    Each is a move along the valley, then Newton steps across it. A straight line would climb the
    walls. And the least rounding of `x` puts it on a wall, whose curvature hides the floor's.
    """
    flat, model = newton.flat, newton.model
    line = _sized(newton, floor.direction, flat.units(newton.x))

    def correct(_: jax.Array, point: Vector) -> Vector:
        slope = model.free(flat.evaluate(point).grad) / model.scale
        moved = point - model.free(dot(floor.inverse, slope) / model.scale)
        # Steps that have begun to diverge must not take the objective to absurd points.
        stays_near = jnp.all(abs(moved - point) <= flat.units(newton.candidate.extent))
        return flat.feasible(jnp.where(stays_near, moved, point))

    def visit(share: jax.Array) -> tuple[Vector, jax.Array]:
        start = flat.feasible(newton.x + share * line)
        return value_at(newton, lax.fori_loop(0, VALLEY_CORRECTIONS, correct, start))

    def search() -> tuple[Vector, jax.Array]:
        points, values = lax.map(visit, jnp.array([VALLEY_MOVE, -VALLEY_MOVE], flat.dtype))
        return lax.dynamic_index_in_dim(points, jnp.argmin(values), keepdims=False), jnp.min(values)

    return when(jnp.any(line != 0), search, (newton.x, newton.value))


def falls_with_no_slope(newton: NewtonStep, scatter: Scatter) -> jax.Array:
    """Whether doubling the parameters that have no slope and no curvature lowers the value.

    The slope of a power underflows long before its value does.
    """
    x = newton.x
    blind = jnp.all(scatter.grads == 0, axis=0) & ~newton.model.curved

    def compare() -> jax.Array:
        points = jnp.stack([x, jnp.where(blind, 2 * x, x)])
        here, further = lax.map(lambda point: value_at(newton, point)[1], points)
        return (further >= 0) & (further < 0.9 * here)

    return when(jnp.any(blind), compare, jnp.array(False))


class Trials(NamedTuple):
    lowest: Vector
    value: jax.Array
    changed: jax.Array  # whether any point had another value
    line_changes: jax.Array  # the larger change at the two ends of each weak line
    along_step: jax.Array  # the lowest value along the Newton step


def try_points(newton: NewtonStep, step: Vector, lines: jax.Array, saddle: jax.Array) -> Trials:
    """Try ever shorter moves: along `lines`, close by and along `step`; and some axes alone.

    Parameters that no longer matter are also led back towards zero and towards the start.
    """
    flat, model, x, extent = newton.flat, newton.model, newton.x, newton.candidate.extent
    effect = model.curvature * or_one(extent) ** 2
    idle = (effect <= flat.tol.eps**0.5 * abs(newton.value)) & (model.free(jnp.ones_like(x)) != 0)
    homes = [jnp.where(idle, home, x) for home in (0, newton.candidate.start)]
    turns = jnp.arange(x.size, dtype=jnp.int32) % TRIAL_LENGTHS
    aside = _aside(newton)

    def targets(turn: jax.Array) -> list[Vector]:
        length = 0.5 ** jnp.asarray(turn, x.dtype)
        along = [x + sign * length * line for line in (*lines, aside) for sign in (1, -1)]
        back = [home + share * (x - home) for home in homes for share in (length / 2, 1 - length)]
        axes = jnp.where(turns == turn, newton.force * model.steps / 2, 0)
        return [*along, *back, x + axes, x + length * step]

    def attempt(turn: jax.Array, so_far: Trials) -> Trials:
        wanted = jnp.stack(targets(turn))
        points, values = outlined_map(lambda x: value_at(newton, x), wanted)
        # Bounds and penalties bend a line, and then its ends say nothing of the objective.
        ends = slice(2 * len(lines))
        straight = jnp.max(abs(points[ends] - wanted[ends]) / or_one(extent), axis=1) < 1e-3
        telling = straight & (turn == 0) & (flat.problem.penalty is None)
        changes = jnp.where(telling, abs(values[ends] - newton.value), 0).reshape(-1, 2)
        return Trials(
            *_lowest_with_gradient(flat, points, values, so_far.lowest, so_far.value),
            so_far.changed | jnp.any(values != newton.value),
            jnp.maximum(so_far.line_changes, jnp.max(changes, axis=1)),
            jnp.minimum(so_far.along_step, values[-1]),
        )

    lengths = jnp.where(saddle, SADDLE_LENGTHS, TRIAL_LENGTHS).astype(jnp.int32)
    start = Trials(x, newton.value, jnp.array(False), jnp.zeros(len(lines), x.dtype), newton.value)
    return lax.fori_loop(jnp.int32(0), lengths, attempt, start)


def _lowest_with_gradient(
    flat: Flat, points: jax.Array, values: Vector, best: Vector, best_value: jax.Array
) -> tuple[Vector, jax.Array]:
    """The lowest of `points` from which a method could go on, unless `best` is no higher."""

    def check_lowest(state: tuple[Vector, jax.Array, Vector]) -> tuple[Vector, jax.Array, Vector]:
        index, value = jnp.argmin(state[2]), jnp.min(state[2])
        point = lax.dynamic_index_in_dim(points, index, keepdims=False)
        grad = flat.evaluate(point).grad
        usable = jnp.all(jnp.isfinite(grad) | flat.held(point, grad))
        rest = jnp.where(jnp.arange(len(values)) == index, jnp.inf, state[2])
        point, value = select(usable, (point, value), state[:2])
        return point, value, rest

    start = best, best_value, values
    return lax.while_loop(lambda state: jnp.min(state[2]) < state[1], check_lowest, start)[:2]


def looks_settled(flat: Flat, x: Vector, value: jax.Array, descent: Vector) -> jax.Array:
    """A cheap hint that a start is a minimum already: a very short step down gains nothing."""
    length = 10 * flat.tol.loose * max_abs(x)
    point = flat.feasible(x + length * (descent / or_one(max_abs(descent))))
    no_gain = (flat.total(flat.smooth_value(point), point) >= value) & (length > 0)
    return no_gain | jnp.all(descent == 0)


def _allowed(newton: NewtonStep, point: Vector) -> Vector:
    flat, penalty = newton.flat, newton.flat.problem.penalty
    if penalty is not None and penalty.even_out is None:
        point = flat.prox(point, flat.tol.eps * newton.model.steps)
    return flat.feasible(point)


def _total(flat: Flat, smooth_value: jax.Array, point: Vector) -> jax.Array:
    value = flat.total(smooth_value, point).astype(flat.dtype)
    return jnp.where(jnp.isfinite(value), value, jnp.inf)


def _sized(newton: NewtonStep, scaled: Vector, reach: Vector) -> Vector:
    """A direction in scaled units as a move that takes no parameter beyond its reach."""
    direction = newton.model.free(scaled / newton.model.scale)
    return direction / or_one(max_abs(direction / or_one(reach)))


def _aside(newton: NewtonStep) -> Vector:
    close = newton.flat.tol.eps**0.25
    reach = abs(newton.x) + close * newton.candidate.extent
    return close * _sized(newton, noise(newton.flat.size, newton.flat.dtype), reach)
