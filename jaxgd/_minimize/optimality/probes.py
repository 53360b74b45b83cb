"""Evaluate the objective around a point, for what its derivatives there cannot show."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.lanes import when
from jaxgd._core.trees import max_abs, select
from jaxgd._jax.hosting import outlined_map
from jaxgd._jax.products import dot
from jaxgd._jax.saturation import without_saturation
from jaxgd._minimize.flat import Flat, Vector, or_one
from jaxgd._minimize.optimality.curvature import ValleyFloor, Weakest, fixed_noise
from jaxgd._minimize.optimality.newton import NewtonStep, TestedPoint

SCATTER_SAMPLES = 6
TRIAL_LENGTHS = 14  # each is half of the one before
VALLEY_MOVE = 1 / 16  # of the parameters' size
VALLEY_CORRECTIONS = 6
SADDLE_LENGTHS = 100  # negative curvature proves a way down, however short


class Scatter(NamedTuple):
    """What the last bits of the parameters do, through the objective and through its rounding."""

    value: jax.Array  # the largest change
    grads: jax.Array  # one row for each sample
    meets_nan: jax.Array  # whether the value or the gradient is not finite a little further off


def scatter_around(flat: Flat, candidate: TestedPoint) -> Scatter:
    """Measure the rounding of the value and the gradient, by moving the point's last bits."""
    x, eps = candidate.x, flat.tol.eps

    def sample(index: jax.Array) -> tuple[jax.Array, Vector, jax.Array]:
        further = eps ** (1 / 3) * (abs(x) + eps ** (1 / 3) * or_one(candidate.extent))
        reach = jnp.where(index < SCATTER_SAMPLES, 1.5 * eps * abs(x), further)
        sign, pattern = 1 - index % 2 * 2, fixed_noise(flat.size, flat.dtype, index // 2)
        there = flat.evaluate(flat.feasible(x + sign * reach * pattern))
        finite = there.is_finite
        change = abs(flat.total(there.value, there.x) - candidate.value).astype(x.dtype)
        return jnp.where(finite, change, 0), jnp.where(finite, there.grad, candidate.grad), finite

    changes, grads, finite = lax.map(sample, jnp.arange(SCATTER_SAMPLES + 2, dtype=jnp.int32))
    return Scatter(jnp.max(changes[:SCATTER_SAMPLES]), grads[:SCATTER_SAMPLES], ~jnp.all(finite))


def underflowed_slope(flat: Flat, x: Vector) -> Vector:
    """The part of the gradient that is lost where `exp`, `tanh` and the like saturate."""

    def gradient() -> Vector:
        return flat.evaluate(x).grad

    lost = without_saturation(gradient) - gradient()
    return jnp.where(jnp.isfinite(lost), lost, 0)


def value_at(newton: NewtonStep, point: Vector) -> tuple[Vector, jax.Array]:
    """The nearest point that the problem allows, and its value; infinite if that is not finite."""
    point = _allowed(newton, point)
    return point, _total(newton.flat, newton.flat.smooth_value(point), point)


def values_confirm(newton: NewtonStep, weakest: Weakest) -> jax.Array:
    """Whether values nearby agree that the point is a strict minimum.

    A kink can hide a way down from the derivatives. And in a narrow dtype, the rounding of a sum
    over many rows can pass for the weakest curvature.
    """
    moves = [_random_move(newton)]
    rise = abs(newton.value) / 100 + 100 * newton.worst_noise
    if newton.flat.is_narrow:
        scaled = weakest.direction / jnp.linalg.norm(weakest.direction)
        moves.append(scaled / newton.model.scale * jnp.sqrt(2 * rise / weakest.curvature))
    points = jnp.stack([newton.x + sign * move for move in moves for sign in (1, -1)])
    changes = lax.map(lambda point: value_at(newton, point)[1], points) - newton.value
    curved = jnp.max(changes[2:]) >= rise / 4 if newton.flat.is_narrow else True
    return jnp.all(changes >= -2 * newton.fall - newton.excusable(newton.worst_noise)) & curved


def weak_lines(
    newton: NewtonStep, weakest: Weakest, floor: ValleyFloor | None, has_grown: jax.Array
) -> jax.Array:
    """Two moves along the weakest curvatures, each as long as the parameters' own size."""
    first = weakest.direction
    if floor is not None:
        # Among huge parameters, the first eigenvectors are too rough for so long a move.
        is_better = has_grown & jnp.any(floor.direction != 0) & ~weakest.negative
        first = jnp.where(is_better, floor.direction, first)
    ways = first, weakest.mixture
    return jnp.stack([_within_reach(newton, way, newton.candidate.extent) for way in ways])


def follow_valley(newton: NewtonStep, floor: ValleyFloor) -> tuple[Vector, jax.Array]:
    """The lower of two points on the floor of a valley that may bend, and its value.

    Each is a move along the valley, then Newton steps across it. A straight line would climb the
    walls. And the least rounding of `x` puts it on a wall, whose curvature hides the floor's.
    """
    flat, model = newton.flat, newton.model
    line = _within_reach(newton, floor.direction, flat.units(newton.x))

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
    """What the points of `try_points` have shown."""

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
    origins = [jnp.where(idle, origin, x) for origin in (0, newton.candidate.start)]
    turns = jnp.arange(x.size, dtype=jnp.int32) % TRIAL_LENGTHS
    sideways = _random_move(newton)

    def targets(turn: jax.Array) -> list[Vector]:
        length = 0.5 ** jnp.asarray(turn, x.dtype)
        along = [x + sign * length * line for line in (*lines, sideways) for sign in (1, -1)]
        back = [
            origin + share * (x - origin)
            for origin in origins
            for share in (length / 2, 1 - length)
        ]
        axes = jnp.where(turns == turn, newton.force * model.steps / 2, 0)
        return [*along, *back, x + axes, x + length * step]

    def attempt(turn: jax.Array, so_far: Trials) -> Trials:
        wanted = jnp.stack(targets(turn))
        points, values = outlined_map(lambda x: value_at(newton, x), wanted)
        # Bounds and penalties bend a line, and then its ends say nothing of the objective.
        ends = slice(2 * len(lines))
        straight = jnp.max(abs(points[ends] - wanted[ends]) / or_one(extent), axis=1) < 1e-3
        counts = straight & (turn == 0) & (flat.problem.penalty is None)
        changes = jnp.where(counts, abs(values[ends] - newton.value), 0).reshape(-1, 2)
        lowest, value = _lowest_with_gradient(flat, points, values, so_far.lowest, so_far.value)
        return Trials(
            lowest=lowest,
            value=value,
            changed=so_far.changed | jnp.any(values != newton.value),
            line_changes=jnp.maximum(so_far.line_changes, jnp.max(changes, axis=1)),
            along_step=jnp.minimum(so_far.along_step, values[-1]),
        )

    lengths = jnp.where(saddle, SADDLE_LENGTHS, TRIAL_LENGTHS).astype(jnp.int32)
    start = Trials(
        lowest=x,
        value=newton.value,
        changed=jnp.array(False),
        line_changes=jnp.zeros(len(lines), x.dtype),
        along_step=newton.value,
    )
    return lax.fori_loop(jnp.int32(0), lengths, attempt, start)


class _Selection(NamedTuple):
    point: Vector
    value: jax.Array
    unchecked: Vector  # the points' values, with infinity for those that have been looked at


def _lowest_with_gradient(
    flat: Flat, points: jax.Array, values: Vector, best: Vector, best_value: jax.Array
) -> tuple[Vector, jax.Array]:
    """The lowest of `points` from which a method could go on, unless `best` is no higher."""

    def check_lowest(now: _Selection) -> _Selection:
        index, value = jnp.argmin(now.unchecked), jnp.min(now.unchecked)
        point = lax.dynamic_index_in_dim(points, index, keepdims=False)
        grad = flat.evaluate(point).grad
        usable = jnp.all(jnp.isfinite(grad) | flat.held(point, grad))
        rest = jnp.where(jnp.arange(len(values)) == index, jnp.inf, now.unchecked)
        point, value = select(usable, (point, value), (now.point, now.value))
        return _Selection(point, value, rest)

    start = _Selection(best, best_value, unchecked=values)
    end = lax.while_loop(lambda now: jnp.min(now.unchecked) < now.value, check_lowest, start)
    return end.point, end.value


def looks_settled(flat: Flat, x: Vector, value: jax.Array, descent: Vector) -> jax.Array:
    """Whether a very short step down gains nothing: a cheap hint that `x` is a minimum."""
    length = 10 * flat.tol.loose * max_abs(x)
    point = flat.feasible(x + length * (descent / or_one(max_abs(descent))))
    no_gain = (flat.total(flat.smooth_value(point), point) >= value) & (length > 0)
    return no_gain | jnp.all(descent == 0)


def _allowed(newton: NewtonStep, point: Vector) -> Vector:
    """The nearest point within the bounds, and within the set of a caller's own prox."""
    flat, penalty = newton.flat, newton.flat.problem.penalty
    if penalty is not None and penalty.even_out is None:
        point = flat.prox(point, flat.tol.eps * newton.model.steps)
    return flat.feasible(point)


def _total(flat: Flat, smooth_value: jax.Array, point: Vector) -> jax.Array:
    value = flat.total(smooth_value, point).astype(flat.dtype)
    return jnp.where(jnp.isfinite(value), value, jnp.inf)


def _within_reach(newton: NewtonStep, scaled: Vector, reach: Vector) -> Vector:
    """A direction in scaled units as a move that takes no parameter beyond its reach."""
    direction = newton.model.free(scaled / newton.model.scale)
    return direction / or_one(max_abs(direction / or_one(reach)))


def _random_move(newton: NewtonStep) -> Vector:
    """A short move with no pattern, of about the fourth root of the rounding."""
    close = newton.flat.tol.eps**0.25
    reach = abs(newton.x) + close * newton.candidate.extent
    return close * _within_reach(newton, fixed_noise(newton.flat.size, newton.flat.dtype), reach)
