"""Descent by a caller's optax rule. The optimality test is jaxgd's own, whatever the rule."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.optax_rule import (
    evaluation_point,
    iterate_from,
    line_searches,
    search_trials,
    states_named,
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
from jaxgd._minimize.lanes import when
from jaxgd._minimize.methods import rule_termination
from jaxgd._minimize.methods.staged_rule import StagedRule
from jaxgd._minimize.optimality.probes import looks_settled


class _Base(NamedTuple):
    """The point that a rule steps from, with its value and gradient."""

    params: PyTree
    value: jax.Array
    grad: PyTree


class _State(NamedTuple):
    rule: PyTree
    grad: PyTree
    hidden: _Base | None  # a schedule-free rule's own point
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
        if states_named(rule_state, "ScheduleFreeState"):
            own = iterate_from(rule_state, params)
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
        old, evaluate = iterate.state, self.problem.guarded(self.problem.evaluate)
        own, value, grad = old.hidden or _Base(iterate.params, iterate.value, old.grad)
        own, rule_state = self.rule.update(own, old.rule, value, grad)
        params = evaluation_point(rule_state, self.problem.clip(own))
        searches = line_searches(rule_state)
        cost = search_trials(rule_state)
        if self.rule.ends_in_search:
            found = cast_like((searches[0].value, searches[0].grad), (value, grad))
            value, grad = select(searches[0].learning_rate > 0, found, (value, grad))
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
        grad_norm = max_abs(self._projected(params, grad))
        evaluations = (iterate.evaluations + cost).astype(jnp.int32)
        cause, monitor = jnp.int32(Cause.RUNNING), old.monitor
        if monitor is not None:
            monitor = rule_termination.after_step(
                monitor, iterate.params, params, grad_norm, rule_state
            )
            cause = self._cause_after_step(monitor, grad_norm, last, bool(searches))
        state = _State(rule_state, grad, hidden, monitor)
        return Iterate(params, value, grad_norm, metrics, evaluations, cause, state)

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
            moved = outlined(self.rule.update)(params, state.rule, value, state.grad)[0]
            still |= rule_termination.same(params, moved)
        return when(still, lambda: ~self._looks_settled(params, value, state.grad), still)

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
