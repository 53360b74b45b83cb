"""Descent by a caller's optax rule. The optimality test is jaxgd's own, whatever the rule."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, cast_like, max_abs, select
from jaxgd._methods.base import (
    EXAMINE,
    Goal,
    Iterate,
    Problem,
    first_that_holds,
    held,
    metrics_of,
    static,
)
from jaxgd._methods.optax_rule import evaluation_point, iterate_from, states_named
from jaxgd._methods.staged_rule import StagedRule, line_searches

# Steps without movement before a run is given up. A schedule may rest at zero for a while.
PATIENCE = 200
IDLE_BEFORE_EXAMINING = 8


class _Watch(NamedTuple):
    """Decides when the optimality test is worth its cost."""

    idle: jax.Array
    threshold: jax.Array  # of the gradient norm
    start: PyTree


class _State(NamedTuple):
    rule: PyTree
    grad: PyTree
    hidden: tuple[PyTree, jax.Array, PyTree] | None  # a schedule-free rule's own point
    watch: _Watch | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RuleMethod:
    problem: Problem
    rule: StagedRule
    goal: Goal = static()

    @property
    def examines(self) -> bool:
        return self.goal is Goal.PRECISION

    def init(self, params: PyTree, rule_state: PyTree) -> Iterate:
        rule_state = self.rule.init(params) if rule_state is None else rule_state
        value, grad, metrics = self.problem.evaluate(params)
        hidden = None
        if states_named(rule_state, "ScheduleFreeState"):
            own = iterate_from(rule_state, params)
            hidden = own, *self.problem.evaluate(own)[:2]
        grad_norm = self._grad_norm(params, grad)
        cause, watch = jnp.int32(Cause.RUNNING), None
        if self.goal is not Goal.BUDGET:
            watch = _Watch(jnp.int32(0), grad_norm * 1e-9, params)
        if self.examines:
            cause = first_that_holds((grad_norm == 0, EXAMINE), otherwise=cause)
        evaluations = jnp.int32(1 if hidden is None else 2)
        state = _State(rule_state, grad, hidden, watch)
        return Iterate(params, value, grad_norm, metrics, evaluations, cause, state)

    def step(self, iterate: Iterate, last: jax.Array) -> Iterate:
        old = iterate.state
        own, value, grad = old.hidden or (iterate.params, iterate.value, old.grad)
        own, rule_state = self.rule.update(own, old.rule, value, grad)
        params = evaluation_point(rule_state, self.problem.clip(own))
        searches = line_searches(rule_state)
        cost = sum(search.info.num_linesearch_steps for search in searches)
        if self.rule.ends_in_search:
            found = cast_like((searches[0].value, searches[0].grad), (value, grad))
            value, grad = select(searches[0].learning_rate > 0, found, (value, grad))
            metrics = iterate.metrics
            if metrics is not None:
                metrics = metrics_of(self.problem.objective(params)[1])
        else:
            value, grad, metrics = self.problem.evaluate(params)
            cost += 1
        hidden = None
        if old.hidden is not None:
            hidden = own, *self.problem.evaluate(own)[:2]
            cost += 1
        grad_norm = self._grad_norm(params, grad)
        cause, watch = jnp.int32(Cause.RUNNING), old.watch
        if watch is not None:
            watch = watch._replace(idle=_idle(watch.idle, iterate.params, params, rule_state))
            cause = self._cause(watch, grad_norm, last)
        evaluations = (iterate.evaluations + cost).astype(jnp.int32)
        state = _State(rule_state, grad, hidden, watch)
        return Iterate(params, value, grad_norm, metrics, evaluations, cause, state)

    def examine(self, iterate: Iterate, last: jax.Array) -> Iterate:
        passed = iterate.grad_norm <= iterate.state.watch.threshold
        return iterate._replace(cause=first_that_holds((passed, Cause.OPTIMAL), otherwise=0))

    def rule_state(self, iterate: Iterate) -> PyTree:
        return iterate.state.rule

    def _cause(self, watch: _Watch, grad_norm: jax.Array, last: jax.Array) -> jax.Array:
        due = (grad_norm < watch.threshold) | (watch.idle == IDLE_BEFORE_EXAMINING)
        return first_that_holds(
            (watch.idle >= PATIENCE, Cause.NO_PROGRESS),
            (due & self.examines, EXAMINE),
            otherwise=Cause.RUNNING,
        )

    def _grad_norm(self, params: PyTree, grad: PyTree) -> jax.Array:
        if self.problem.bounds is not None:
            pushed = jax.tree.map(held, params, grad, *self.problem.bounds)
            grad = jax.tree.map(lambda g, out: jnp.where(out, 0, g), grad, pushed)
        return max_abs(grad)


def _idle(idle: jax.Array, before: PyTree, after: PyTree, rule_state: PyTree) -> jax.Array:
    """How many steps in a row have moved nothing, bar those that only gather gradients."""
    changes = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.any(a != b), before, after))
    gathering = [state.mini_step > 0 for state in states_named(rule_state, "MultiStepsState")]
    counts = ~functools.reduce(jnp.logical_or, gathering, jnp.array(False))
    return jnp.where(functools.reduce(jnp.logical_or, changes), 0, idle + counts)
