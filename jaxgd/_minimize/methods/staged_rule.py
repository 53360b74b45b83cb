"""Trace a caller's optax rule, and find out what the loop may assume about it."""

import dataclasses

import jax
import optax

from jaxgd._core.detours import DetourState
from jaxgd._core.optax_rule import apply_rule, init_rule, line_searches, states_named
from jaxgd._core.trees import PyTree, cast_like, static
from jaxgd._jax.scaled_steps import ends_in_scaled_step
from jaxgd._jax.staging import Staged, stage
from jaxgd._minimize.base import CompositeProblem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagedRule:
    """A traced optax rule.

    `init(params)` gives a state, and `update(params, state, value, grad)` the new params and state.
    """

    init: Staged
    update: Staged
    ends_in_search: bool = static()  # so its state holds the value and gradient of the new params


def stage_rule(
    rule: optax.GradientTransformation, problem: CompositeProblem, params: PyTree
) -> StagedRule:
    """Trace `rule` for `problem`. One that would step outside the bounds is refused."""
    init = stage(lambda params: init_rule(rule, params), params)
    if problem.bounds is not None and states_named(init.out_shape, "ScheduleFreeState"):
        raise _ignores_bounds("a schedule-free rule keeps its own copy of the parameters")
    if problem.bounds is not None and isinstance(init.out_shape, DetourState):
        raise _ignores_bounds("lookahead and sam take gradients at points of their own")

    def value_fn(params: PyTree) -> jax.Array:
        if problem.bounds is not None and line_searches(init.out_shape):
            raise _ignores_bounds("its line search would evaluate fun outside them")
        return problem.value(params)

    def grad_fn(params: PyTree) -> PyTree:
        return problem.guarded(problem.evaluate)(params)[1]

    def update(params: PyTree, state: PyTree, value: jax.Array, grad: PyTree) -> PyTree:
        params, new_state = apply_rule(rule, state, params, value, grad, value_fn, grad_fn)
        return params, cast_like(jax.tree.map(jax.numpy.asarray, new_state), state)

    staged = stage(update, params, init.out_shape, problem.objective.out_shape[0], params)
    return StagedRule(init, staged, _ends_in_search(staged))


def _ignores_bounds(reason: str) -> ValueError:
    return ValueError(f"bounds cannot be used with this rule: {reason}. Leave rule as None.")


def _ends_in_search(update: Staged) -> bool:
    """Whether the new params are the point that a line search accepted, with its gradient.

    If so, that point need not be evaluated again, which nearly halves the cost of `optax.lbfgs`.
    A chain may rescale or delay the step after the search, and then the stored value is that of
    another point. So the program must end in `params + search.learning_rate * direction`.
    """
    searches = line_searches(update.out_shape[1])
    if len(searches) != 1 or searches[0].grad is None:
        return False
    outputs, count = jax.tree.leaves(update.out_shape), len(jax.tree.leaves(update.out_shape[0]))
    rate_output = next(i for i, x in enumerate(outputs) if x is searches[0].learning_rate)
    return ends_in_scaled_step(update.program.jaxpr, count, rate_output)
