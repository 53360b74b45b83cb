"""FISTA with backtracking and restart, for a penalty that is not smooth.

Each optimality test that fails gives it a step length for each parameter, and a Newton step on
the parameters that are not zero, so neither poor scaling nor correlation slows its last digits.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, max_abs, select
from jaxgd._minimize.base import EXAMINE, Iterate, first_that_holds
from jaxgd._minimize.flat import DENSE_LIMIT, Evaluation, Flat, Vector, inner, or_one
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import termination
from jaxgd._minimize.methods.descent import Descent
from jaxgd._minimize.methods.termination import Advice, Monitor
from jaxgd._minimize.optimality.newton import NewtonStep
from jaxgd._minimize.optimality.probes import looks_settled

MAX_BACKTRACKS = 60
MAX_HALVINGS = 20  # of a Newton step
PATIENCE = 10


class ProximalState(NamedTuple):
    """What FISTA carries from step to step, and hands on as `rule_state`."""

    steps: Vector  # a length for each parameter
    velocity: Vector
    age: jax.Array  # steps since the momentum was restarted


class _State(NamedTuple):
    smooth_value: jax.Array
    grad: Vector
    own: ProximalState
    monitor: Monitor


class _Backtracking(NamedTuple):
    point: Evaluation
    steps: Vector
    trials: jax.Array
    done: jax.Array


class _Halving(NamedTuple):
    point: Evaluation
    trials: jax.Array
    done: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Proximal(Descent):
    """FISTA. Its momentum restarts when a step turns back, and after each test."""

    def first_rule_state(self, params: PyTree) -> ProximalState:
        zeros = jnp.zeros_like(Flat(self.problem, params).ravel(params))
        return ProximalState(zeros, zeros, jnp.int32(0))

    def init(self, params: PyTree, rule_state: ProximalState | None) -> Iterate:
        flat = Flat(self.problem, params)
        x = flat.ravel(params)
        outside = ~jnp.isfinite(flat.total(jnp.zeros(()), x))  # of the caller's own constraint
        here = flat.evaluate(jnp.where(outside, flat.prox(x, jnp.ones_like(x)), x))
        if rule_state is None:
            guess = jnp.full_like(x, or_one(max_abs(x)) / or_one(max_abs(here.grad)))
            rule_state = self.first_rule_state(params)._replace(steps=guess)
        interval = 10 + flat.size // 4 if flat.size <= DENSE_LIMIT else 50
        monitor = termination.first_monitor(here.x, flat.total(here.value, here.x), interval)
        iterate = _iterate(flat, here, jnp.int32(1), rule_state, monitor)
        descent = -_residual(flat, here, rule_state.steps)
        settled = looks_settled(flat, here.x, iterate.value, descent)
        return iterate._replace(cause=first_that_holds((settled, EXAMINE), otherwise=Cause.RUNNING))

    def descend(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        flat = Flat(self.problem, iterate.params)
        smooth_value, grad, own, monitor = iterate.state
        here = Evaluation(flat.ravel(iterate.params), smooth_value, grad, iterate.metrics)
        allowed_rise = termination.allowed_rise(flat, monitor, iterate.value.astype(flat.dtype))

        age = own.age.astype(flat.dtype)
        ahead = here.x + age / (age + 3) * own.velocity
        ahead = jnp.where(monitor.jumps, monitor.move, ahead)
        base, tried = _extrapolate(flat, here, ahead, monitor, iterate.value + allowed_rise, flow)

        there, steps, trials = _backtrack(flat, base, own.steps, allowed_rise, flow)
        velocity = there.x - here.x
        turned = inner((base.x - there.x) / steps, velocity) > 0
        restart = turned | (monitor.advice != Advice.NONE)
        own = ProximalState(steps, velocity, jnp.where(restart, 0, own.age + 1))
        after = _iterate(flat, there, iterate.evaluations + tried + trials, own, monitor)
        monitor, cause = termination.after_step(flat, monitor, iterate, after, last, PATIENCE)
        return after._replace(cause=cause, state=after.state._replace(monitor=monitor))

    def learn(self, own: ProximalState, newton: NewtonStep, monitor: Monitor) -> ProximalState:
        return own._replace(steps=newton.model.steps)


def _backtrack(
    flat: Flat, base: Evaluation, steps: Vector, allowed_rise: jax.Array, flow: Flow
) -> tuple[Evaluation, Vector, jax.Array]:
    """A proximal gradient step from `base`, the step lengths to try next, and the evaluations."""

    def attempt(now: _Backtracking) -> _Backtracking:
        steps = now.steps
        trial = flat.evaluate(flat.feasible(flat.prox(base.x - steps * base.grad, steps)))
        move = trial.x - base.x
        allowed = inner(move, move / steps)
        curvature = inner(trial.grad - base.grad, move) / or_one(allowed)
        # The gradients measure the curvature even where the values are only noise.
        excess = trial.value - base.value - inner(base.grad, move) - allowed / 2
        noise = allowed_rise + flat.tol.eps**0.5 * abs(base.value)
        fits = trial.is_finite & (curvature <= 1) & (excess <= noise)
        shrink = jnp.where(curvature > 1, jnp.clip(0.8 / curvature, 0.01, 0.5), 0.25)
        grow = jnp.where(curvature < 0.01, 4, jnp.where(curvature < 0.7, 1.1, 1))
        changed = steps * jnp.where(fits, jnp.where(allowed > 0, grow, 1), shrink)
        steps = jnp.where(jnp.all(jnp.isfinite(changed) & (changed > 0)), changed, steps)
        return _Backtracking(select(fits, trial, base), steps, now.trials + 1, done=fits)

    start = _Backtracking(base, steps, trials=jnp.int32(0), done=jnp.array(False))
    end = flow.while_loop(lambda now: ~now.done & (now.trials < MAX_BACKTRACKS), attempt, start)
    return end.point, end.steps, end.trials


def _extrapolate(
    flat: Flat,
    here: Evaluation,
    ahead: Vector,
    monitor: Monitor,
    ceiling: jax.Array,
    flow: Flow,
) -> tuple[Evaluation, jax.Array]:
    """The point to step from, or `here` if it is not finite; and the evaluations.

    It is `ahead`, unless a test advises a Newton step, which is halved until it is not higher.
    """
    follows, ahead = monitor.advice == Advice.NEWTON, flat.feasible(ahead)

    def attempt(now: _Halving) -> _Halving:
        move = 0.5 ** now.trials.astype(flat.dtype) * monitor.move
        trial = flat.evaluate(flow.when(follows, lambda: _within_model(flat, here.x, move), ahead))
        done = flow.when(follows, lambda: flat.total(trial.value, trial.x) <= ceiling, ~follows)
        return _Halving(select(done & trial.is_finite, trial, here), now.trials + 1, done)

    start = _Halving(here, trials=jnp.int32(0), done=~follows & jnp.all(ahead == here.x))
    end = flow.while_loop(lambda now: ~now.done & (now.trials < MAX_HALVINGS), attempt, start)
    return end.point, end.trials


def _within_model(flat: Flat, x: Vector, move: Vector) -> Vector:
    """`x + move`, brought back to where the penalty is smooth and finite."""
    penalty, point = flat.problem.penalty, x + move
    assert penalty is not None
    if penalty.even_out is None:
        return flat.feasible(flat.prox(point, jnp.full_like(x, jnp.finfo(x.dtype).tiny ** 0.5)))
    # The model holds only until a penalised entry reaches its kink at zero.
    pull = jax.grad(lambda x: flat.total(jnp.zeros(()), x))(x)
    return flat.feasible(jnp.where((pull != 0) & (point * jnp.sign(x) < 0), 0, point))


def _residual(flat: Flat, there: Evaluation, steps: Vector) -> Vector:
    """The proximal gradient. Long steps would flatter it, so it is taken with short ones."""
    penalty = flat.problem.penalty
    steps = jnp.minimum(steps, 1)
    if penalty is not None and penalty.even_out is not None:
        steps = steps * flat.tol.eps
    residual = flat.mapped_gradient(there.x, there.grad, steps, bounded=False)
    return jnp.where(flat.held(there.x, residual), 0, residual)


def _iterate(
    flat: Flat,
    there: Evaluation,
    evaluations: jax.Array,
    own: ProximalState,
    monitor: Monitor,
) -> Iterate:
    """The answer at `there`, whose `grad_norm` is that of the proximal gradient."""
    residual = max_abs(_residual(flat, there, own.steps))
    grad_norm = jnp.where(jnp.all(jnp.isfinite(there.grad)), residual, jnp.nan)
    state = _State(there.value, there.grad, own, monitor)
    return flat.iterate(there, evaluations, state)._replace(grad_norm=grad_norm)
