"""Descent by a caller's optax rule. The optimality test is jaxgd's own, whatever the rule."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.detours import gradient_point, has_iterate, steps_since_sync
from jaxgd._core.lanes import when
from jaxgd._core.optax_rule import (
    evaluation_point,
    iterate_from,
    line_searches,
    search_trials,
    states_named,
    steps_since_update,
)
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, cast_like, in_half_precision, max_abs, select, static
from jaxgd._jax.hosting import outlined
from jaxgd._minimize.base import (
    EXAMINE,
    CompositeProblem,
    Goal,
    Iterate,
    first_that_holds,
    held,
    metrics_of,
)
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.flow import Flow
from jaxgd._minimize.methods import rule_termination
from jaxgd._minimize.methods.staged_rule import StagedRule
from jaxgd._minimize.optimality.probes import looks_settled


class _Base(NamedTuple):
    """The point that a rule steps from, with its value and gradient."""

    params: PyTree
    value: jax.Array
    grad: PyTree


class _Move(NamedTuple):
    """What one update leads to, and the evaluations that it took."""

    answer: _Base
    metrics: PyTree
    hidden: _Base | None
    rule_state: PyTree
    cost: jax.Array | int


class _State(NamedTuple):
    rule: PyTree
    grad: PyTree
    hidden: _Base | None  # for a rule that does not step from its answer
    monitor: rule_termination.RuleMonitor | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RuleMethod:
    """The `Method` that applies a caller's rule, and clips its steps to the bounds."""

    problem: CompositeProblem
    rule: StagedRule
    goal: Goal = static()
    descends = False

    @property
    def examines(self) -> bool:
        return self.goal is Goal.PRECISION

    def first_rule_state(self, params: PyTree) -> PyTree:
        return outlined(self.rule.init)(params)

    def init(self, params: PyTree, rule_state: PyTree) -> Iterate:
        rule_state = self.first_rule_state(params) if rule_state is None else rule_state
        value, grad, metrics = self.problem.evaluate(params)
        hidden = None
        if states_named(rule_state, "ScheduleFreeState") or has_iterate(rule_state):
            own = gradient_point(rule_state, iterate_from(rule_state, params))
            own_value, own_grad, _ = self.problem.evaluate(own)
            hidden = _Base(own, own_value, own_grad)
        grad_norm = max_abs(self._projected(params, grad))
        cause, monitor = jnp.int32(Cause.RUNNING), None
        if self.goal is not Goal.BUDGET:
            monitor = rule_termination.first_monitor(self.problem, params, value, grad_norm)
        if self.examines:
            settled = self._looks_settled(params, value, grad)
            cause = first_that_holds((settled, EXAMINE), otherwise=cause)
        evaluations = jnp.int32(1 if hidden is None else 2)
        state = _State(rule_state, grad, hidden, monitor)
        return Iterate(params, value, grad_norm, metrics, evaluations, cause, state)

    def step(self, iterate: Iterate, last: jax.Array, flow: Flow) -> Iterate:
        old = iterate.state
        move = self._detour if has_iterate(old.rule) else self._move
        (params, value, grad), metrics, hidden, rule_state, cost = move(iterate)
        grad_norm = max_abs(self._projected(params, grad))
        evaluations = (iterate.evaluations + cost).astype(jnp.int32)
        cause, monitor = jnp.int32(Cause.RUNNING), old.monitor
        if monitor is not None:
            monitor = rule_termination.after_step(
                monitor, iterate.params, params, grad_norm, rule_state
            )
            if has_iterate(rule_state):  # between two syncs the answer is meant to rest
                idle = jnp.where(steps_since_sync(rule_state) == 0, monitor.idle, old.monitor.idle)
                monitor = monitor._replace(idle=idle)
            cause = self._cause_after_step(
                monitor, grad_norm, last, bool(line_searches(rule_state))
            )
        state = _State(rule_state, grad, hidden, monitor)
        return Iterate(params, value, grad_norm, metrics, evaluations, cause, state)

    def _move(self, iterate: Iterate) -> _Move:
        """Apply the rule, and evaluate its new answer."""
        old, evaluate = iterate.state, self.problem.guarded(self.problem.evaluate)
        own, value, grad = old.hidden or _Base(iterate.params, iterate.value, old.grad)
        own, rule_state = self.rule.update(own, old.rule, value, grad)
        params = evaluation_point(rule_state, self.problem.clip(own))
        cost = search_trials(rule_state)
        if self.rule.ends_in_search:
            search = line_searches(rule_state)[0]
            found = cast_like((search.value, search.grad), (value, grad))
            value, grad = select(search.learning_rate > 0, found, (value, grad))
            metrics = iterate.metrics
            if metrics is not None:
                metrics = metrics_of(self.problem.objective(params)[1])
        else:
            value, grad, metrics = evaluate(params)
            cost += 1
        hidden = None
        if old.hidden is not None:
            own_value, own_grad, _ = evaluate(own)
            hidden = _Base(own, own_value, own_grad)
            cost += 1
        return _Move(_Base(params, value, grad), metrics, hidden, rule_state, cost)

    def _detour(self, iterate: Iterate) -> _Move:
        """The same for a rule whose answer moves only to meet its `gradient_point`."""
        old = iterate.state
        params, rule_state = self.rule.update(
            iterate.params, old.rule, old.hidden.value, old.hidden.grad
        )
        own = gradient_point(rule_state, params)
        found = self.problem.guarded(self.problem.evaluate)(own)
        value, grad, metrics = select(
            steps_since_sync(rule_state) == 0, found, (iterate.value, old.grad, iterate.metrics)
        )
        cost = 1 + search_trials(rule_state)
        return _Move(_Base(params, value, grad), metrics, _Base(own, *found[:2]), rule_state, cost)

    def examine(self, iterate: Iterate, last: jax.Array) -> Iterate:
        state = iterate.state
        monitor, iterate = rule_termination.examine(
            self.problem, state.monitor, iterate, state.grad, last
        )
        return iterate._replace(state=state._replace(monitor=monitor))

    def look_closely(self, iterate: Iterate) -> Iterate:
        state = iterate.state
        monitor, iterate = rule_termination.look_closely(
            self.problem, state.monitor, iterate, state.grad
        )
        return iterate._replace(state=state._replace(monitor=monitor))

    def is_frozen(self, iterate: Iterate, start: PyTree) -> jax.Array:
        """Whether a run with no optimality test has ended unable to move, far from a minimum."""
        params, value, state = iterate.params, iterate.value, iterate.state
        still = rule_termination.same(params, start)
        if in_half_precision(params):
            # Half precision can lose a step of any size, long before the minimum.
            moved, rule_state = outlined(self.rule.update)(params, state.rule, value, state.grad)
            still |= rule_termination.same(
                gradient_point(state.rule, params), gradient_point(rule_state, moved)
            )
        return when(still, lambda: ~self._looks_settled(params, value, state.grad), still)

    def has_updated(self, iterate: Iterate) -> jax.Array | bool:
        """Whether the last step could move the answer. Some rules do so only every few steps."""
        return steps_since_update(iterate.state.rule) == 0

    def rule_state(self, iterate: Iterate) -> PyTree:
        return iterate.state.rule

    def findings(self, iterate: Iterate, params: PyTree) -> dict[str, PyTree]:
        return {}

    def _cause_after_step(
        self,
        monitor: rule_termination.RuleMonitor,
        grad_norm: jax.Array,
        last: jax.Array,
        has_search: bool,
    ) -> jax.Array:
        """A stall if the params have rested for too long, or `EXAMINE` if a test is due."""
        patience = rule_termination.PATIENCE
        if has_search:  # a line search that has failed once will fail again
            patience = rule_termination.IDLE_BEFORE_TEST + 1
        due = self.examines and rule_termination.is_due(monitor, grad_norm, last)
        return first_that_holds(
            (monitor.idle >= patience, monitor.stall_cause), (due, EXAMINE), otherwise=Cause.RUNNING
        )

    def _looks_settled(self, params: PyTree, value: jax.Array, grad: PyTree) -> jax.Array:
        flat = Flat(self.problem, params)
        descent = -flat.ravel_grad(self._projected(params, grad))
        return looks_settled(flat, flat.ravel(params), value, descent)

    def _projected(self, params: PyTree, grad: PyTree) -> PyTree:
        """`grad`, with zeros for the entries that a bound holds."""
        if self.problem.bounds is None:
            return grad
        pushed = jax.tree.map(held, params, grad, *self.problem.bounds)
        return jax.tree.map(lambda g, out: jnp.where(out, 0, g), grad, pushed)
