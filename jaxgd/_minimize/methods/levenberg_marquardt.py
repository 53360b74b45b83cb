"""Levenberg-Marquardt for a `SumOfSquares`, projected on to the bounds if there are any.

A step minimises |r + J d|² + damping |D d|², where D holds the largest length that each column of
J has had lately, so it does not depend on units. The damping follows how well steps are predicted.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree, max_abs, select
from jaxgd._minimize.base import Iterate
from jaxgd._minimize.flat import DENSE_LIMIT, Evaluation, Flat, Vector
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import termination
from jaxgd._minimize.methods.damped_system import DampedSystem, system_by_products, system_by_qr
from jaxgd._minimize.methods.descent import Descent
from jaxgd._minimize.methods.termination import Advice, Monitor
from jaxgd._minimize.residuals import JACOBIAN_LIMIT, Linearised, SumOfSquares

FIRST_DAMPING = 1e-2
QUICK_TO_FACTORISE = 16  # parameters
MAX_TRIALS = 20
PATIENCE = 3


class Damping(NamedTuple):
    """The damping and the diagonal of D, which a run hands on as `rule_state`."""

    strength: jax.Array
    lengths: Vector


class _State(NamedTuple):
    grad: Vector
    own: Damping
    monitor: Monitor


class _Trial(NamedTuple):
    best: Evaluation
    strength: jax.Array
    failures: jax.Array
    evaluations: jax.Array
    done: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LevenbergMarquardt(Descent):
    """The `Method` of `least_squares`."""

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
        make_system = system_by_qr if is_small else system_by_products
        system = make_system(Linearised(flat, x), ~flat.held(x, grad), own.lengths)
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
    system: DampedSystem,
    strength: jax.Array,
    monitor: Monitor,
    flow: Flow,
) -> _Trial:
    """Damp the step more and more until it goes down. The test's advice is tried first."""
    # A sum of squares is rounded like its data, which are about as large as what the model fits.
    rounding = flat.tol.eps * jnp.sqrt(here.value) * max_abs(system.lengths * here.x)
    allowed_rise = termination.allowed_rise(flat, monitor, here.value, rounding)
    advised = monitor.jumps | (monitor.advice == Advice.NEWTON)
    advice = jnp.where(monitor.jumps, monitor.move, here.x + monitor.move)

    def attempt(now: _Trial) -> _Trial:
        step, promised, products = system.step(now.strength)
        follows = advised & (now.evaluations == 0)
        trial = flat.evaluate(flat.feasible(jnp.where(follows, advice, here.x + step)))
        fall = here.value - trial.value
        accepted = trial.is_finite & ((fall >= -allowed_rise) | (follows & monitor.jumps))
        gain = jnp.where(promised > allowed_rise, jnp.maximum(fall / promised, 0), 1)
        eased = jnp.maximum(1 / 5, 1 - (2 * gain - 1) ** 3)
        factor = jnp.where(accepted, eased, 2.0 ** (now.failures + 1).astype(flat.dtype))
        strength = jnp.clip(now.strength * jnp.where(follows, 1, factor), flat.tol.eps**2, 1e30)
        failures = now.failures + ~follows
        done = accepted | (failures >= MAX_TRIALS) | (~follows & jnp.all(trial.x == here.x))
        best = select(accepted, trial, here)
        evaluations = now.evaluations + products + 1
        return _Trial(best, strength, failures=failures, evaluations=evaluations, done=done)

    start = _Trial(
        here, strength, failures=jnp.int32(0), evaluations=jnp.int32(0), done=jnp.array(False)
    )
    return flow.while_loop(lambda now: ~now.done, attempt, start)
