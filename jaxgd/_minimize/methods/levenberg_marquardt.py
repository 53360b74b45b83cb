"""Levenberg-Marquardt for a `SumOfSquares`, projected on to the bounds if there are any.

A step minimises |r + J d|² + damping |D d|², where D holds the largest length that each column of
J has had lately, so it does not depend on units. The damping follows how well steps are predicted.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import PyTree, all_finite, max_abs, select
from jaxgd._minimize.base import Iterate
from jaxgd._minimize.flat import DENSE_LIMIT, Evaluation, Flat, Vector, inner, or_one
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import termination
from jaxgd._minimize.methods.descent import Descent
from jaxgd._minimize.optimality.curvature import noise
from jaxgd._minimize.optimality.iterative_model import conjugate_gradients
from jaxgd._minimize.residuals import JACOBIAN_LIMIT, Linearised, SumOfSquares

FIRST_DAMPING = 1e-2
FADING = 0.5  # of D at each step, lest a column that was once huge hold its parameter back
FEW_PARAMETERS, QUICK_TO_FACTORISE = 6, 16
MAX_TRIALS = 20
PATIENCE = 3
LENGTH_SAMPLES = 4
MAX_ITERATIONS = 500  # of conjugate gradients, in one trial


class Damping(NamedTuple):
    strength: jax.Array
    lengths: Vector


class _State(NamedTuple):
    grad: Vector
    own: Damping
    monitor: termination.Monitor


class _DampedSystem(NamedTuple):
    """`step(strength)` gives the damped step, the fall that it promises, and its products."""

    step: Callable[[jax.Array], tuple[Vector, jax.Array, jax.Array | int]]
    lengths: Vector
    products: int


class _Trial(NamedTuple):
    best: Evaluation
    strength: jax.Array
    failures: jax.Array
    evaluations: jax.Array
    done: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(Descent):
    @property
    def _rows(self) -> int:
        assert isinstance(self.problem.objective, SumOfSquares)
        return self.problem.objective.rows

    def first_rule_state(self, params: PyTree) -> Damping:
        x = Flat(self.problem, params).ravel(params)
        return Damping(jnp.full((), FIRST_DAMPING, x.dtype), jnp.zeros_like(x))

    def init(self, params: PyTree, rule_state: Damping | None) -> Iterate:
        flat = Flat(self.problem, params)
        here = flat.evaluate(flat.ravel(params))
        own = self.first_rule_state(params) if rule_state is None else rule_state
        monitor = termination.first_monitor(here.x, here.value, 100)
        return flat.iterate(here, jnp.int32(1), _State(here.grad, own, monitor))

    def descend(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        flat = Flat(self.problem, iterate.params)
        grad, own, monitor = iterate.state
        x = flat.ravel(iterate.params)
        here = Evaluation(x, iterate.value.astype(flat.dtype), grad, iterate.metrics)
        is_small = flat.size <= DENSE_LIMIT and flat.size * self._rows <= JACOBIAN_LIMIT
        system = (_by_qr if is_small else _by_products)(
            Linearised(flat, x), ~flat.held(x, grad), own.lengths
        )
        # A larger factorisation hides the host's waits, and is too slow to repeat at each trial.
        flow = flow if flat.size <= QUICK_TO_FACTORISE else Flow()
        end = _search(flat, here, system, own.strength, monitor, flow)
        evaluations = iterate.evaluations + system.products + end.evaluations
        after = flat.iterate(end.best, evaluations, None)
        monitor, cause = termination.after_step(flat, monitor, iterate, after, last, PATIENCE)
        # A search that failed says nothing of the next one, which follows the test's advice.
        strength = jnp.where(jnp.all(end.best.x == x), own.strength, end.strength)
        state = _State(end.best.grad, Damping(strength, system.lengths), monitor)
        return after._replace(cause=cause, state=state)


def _search(
    flat: Flat,
    here: Evaluation,
    system: _DampedSystem,
    strength: jax.Array,
    monitor: termination.Monitor,
    flow: Flow,
) -> _Trial:
    """Damp the step more and more until it goes down. The test's advice is tried first."""
    # A sum of squares is rounded like its data, which are about as large as what the model fits.
    rounding = flat.tol.eps * jnp.sqrt(here.value) * max_abs(system.lengths * here.x)
    slack = termination.slack(flat, monitor, here.value, rounding)
    advised = monitor.jumps | (monitor.advice == termination.NEWTON)
    advice = jnp.where(monitor.jumps, monitor.move, here.x + monitor.move)

    def attempt(now: _Trial) -> _Trial:
        step, promised, products = system.step(now.strength)
        follows = advised & (now.evaluations == 0)
        trial = flat.evaluate(flat.feasible(jnp.where(follows, advice, here.x + step)))
        fall = here.value - trial.value
        accepted = all_finite(trial[:3]) & ((fall >= -slack) | (follows & monitor.jumps))
        gain = jnp.where(promised > slack, jnp.maximum(fall / promised, 0), 1)
        eased = jnp.maximum(1 / 5, 1 - (2 * gain - 1) ** 3)
        factor = jnp.where(accepted, eased, 2.0 ** (now.failures + 1).astype(flat.dtype))
        strength = jnp.clip(now.strength * jnp.where(follows, 1, factor), flat.tol.eps**2, 1e30)
        failures = now.failures + ~follows
        done = accepted | (failures >= MAX_TRIALS) | (~follows & jnp.all(trial.x == here.x))
        best = select(accepted, trial, here)
        return _Trial(best, strength, failures, now.evaluations + products + 1, done)

    start = _Trial(here, strength, jnp.int32(0), jnp.int32(0), jnp.array(False))
    return flow.while_loop(lambda now: ~now.done, attempt, start)


def _by_qr(linear: Linearised, free: jax.Array, lengths: Vector) -> _DampedSystem:
    """One QR of the Jacobian, then a small one for each damping."""
    columns = linear.columns()
    size, columns = len(columns), jnp.where(jnp.isfinite(columns), columns, 0)
    # The triangle's columns have the lengths and the angles of the Jacobian's and the residuals'.
    triangle = jnp.linalg.qr(jnp.vstack([columns, -linear.residuals]).T, mode="r").T
    columns, target = triangle[:size], triangle[size]
    largest = or_one(jnp.max(abs(columns), axis=1))
    lengths = jnp.maximum(
        FADING * lengths, largest * jnp.linalg.norm(columns / largest[:, None], axis=1)
    )
    scaled = jnp.vstack([columns * jnp.where(free, 1 / or_one(lengths), 0)[:, None], target])

    def step(strength: jax.Array) -> tuple[Vector, jax.Array, int]:
        solve = _damped_by_gram_schmidt if size <= FEW_PARAMETERS else _damped_by_qr
        move, fall = solve(scaled, jnp.sqrt(strength))
        return move / or_one(lengths), fall + strength * inner(move, move), 0

    return _DampedSystem(step, lengths, size)


def _with_ridge(rows: jax.Array, ridge: jax.Array) -> jax.Array:
    return jnp.hstack([rows, ridge * jnp.eye(len(rows), len(rows) - 1, dtype=rows.dtype)])


def _damped_by_qr(rows: jax.Array, ridge: jax.Array) -> tuple[Vector, jax.Array]:
    """The ridge regression of the last row on the others, and the fall in its objective."""
    size = len(rows) - 1
    damped = jnp.linalg.qr(_with_ridge(rows, ridge).T, mode="r")[:size]
    move = jax.scipy.linalg.solve_triangular(damped[:, :size], damped[:, size])
    return move, inner(damped[:, size], damped[:, size])


def _damped_by_gram_schmidt(rows: jax.Array, ridge: jax.Array) -> tuple[Vector, jax.Array]:
    """Likewise, with no library call, which costs microseconds for each lane of a `vmap`."""
    size, rest, fall = len(rows) - 1, _with_ridge(rows, ridge), jnp.zeros_like(ridge)
    for _ in range(size):
        products = jnp.sum(rest * rest[0], axis=1)
        shares = products[1:] / products[0]
        rest, fall = rest[1:] - shares[:, None] * rest[0], fall + shares[-1] * products[-1]
    # What is left is the regression's residual, which ends with the ridge's part.
    return -rest[0, -size:] / ridge, fall


def _by_products(linear: Linearised, free: jax.Array, lengths: Vector) -> _DampedSystem:
    """Conjugate gradients, with the columns' lengths estimated from random sums of the rows."""
    rows, dtype = linear.residuals.size, lengths.dtype
    sums = lax.map(
        lambda index: linear.transposed_times(noise(rows, dtype, index)),
        jnp.arange(LENGTH_SAMPLES, dtype=jnp.int32),
    )
    lengths = jnp.maximum(FADING * lengths, jnp.nan_to_num(jnp.mean(abs(sums), axis=0), posinf=0))
    units = jnp.where(free, 1 / or_one(lengths), 0)
    rhs = -units * linear.transposed_times(linear.residuals)
    size = or_one(max_abs(rhs))
    rhs /= size

    def step(strength: jax.Array) -> tuple[Vector, jax.Array, jax.Array]:
        def product(v: Vector) -> Vector:
            return units * linear.transposed_times(linear.times(units * v)) + strength * v

        enough = 1e-4 * inner(rhs, rhs)
        end = conjugate_gradients(product, rhs, lambda now: now.square > enough, MAX_ITERATIONS)
        promised = inner(end.solution, rhs + strength * end.solution) * size * size
        return size * units * end.solution, promised, end.iterations

    return _DampedSystem(step, lengths, LENGTH_SAMPLES + 1)
