"""Trace a caller's optax rule, and find out what the loop may assume about it."""

import dataclasses
from typing import Any

import jax
from jax.extend.core import Literal

from jaxgd._core.optax_rule import apply_rule, init_rule, line_searches, states_named
from jaxgd._core.trees import PyTree, cast_like, static
from jaxgd._jax.staging import Staged, stage
from jaxgd._minimize.base import CompositeProblem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StagedRule:
    """`init(params)` gives a state; `update(params, state, value, grad)` new params and state."""

    init: Staged
    update: Staged
    ends_in_search: bool = static()  # so its state holds the value and gradient of the new params


def stage_rule(rule: Any, problem: CompositeProblem, params: PyTree) -> StagedRule:
    init = stage(lambda params: init_rule(rule, params), params)
    if problem.bounds is not None and states_named(init.out_shape, "ScheduleFreeState"):
        raise _ignores_bounds("a schedule-free rule keeps its own copy of the parameters")

    def value_fn(params: PyTree) -> jax.Array:
        if problem.bounds is not None and line_searches(init.out_shape):
            raise _ignores_bounds("its line search would evaluate fun outside them")
        return problem.value(params)

    def update(params: PyTree, state: PyTree, value: jax.Array, grad: PyTree) -> PyTree:
        params, new_state = apply_rule(rule, state, params, value, grad, value_fn)
        return params, cast_like(jax.tree.map(jax.numpy.asarray, new_state), state)

    staged = stage(update, params, init.out_shape, problem.objective.out_shape[0], params)
    return StagedRule(init, staged, _ends_in_search(staged))


def _ignores_bounds(reason: str) -> ValueError:
    return ValueError(f"bounds cannot be used with this rule: {reason}. Leave rule as None.")


def _ends_in_search(update: Staged) -> bool:
    """Whether the new params are the point that a line search accepted, with its gradient.

    A chain may rescale or delay the step after the search, and then the stored value is that of
    another point. So the program must end in `params + search.learning_rate * direction`.
    """
    searches = line_searches(update.out_shape[1])
    if len(searches) != 1 or searches[0].grad is None:
        return False
    jaxpr = update.program.jaxpr
    makers = {out: equation for equation in jaxpr.eqns for out in equation.outvars}

    def operands(variable: Any, name: str) -> list[Any]:
        maker = makers.get(variable)
        if maker is None or maker.primitive.name != name:
            return []
        return [source(x) for x in maker.invars if not isinstance(x, Literal)]

    def source(variable: Any) -> Any:
        return next(iter(operands(variable, "convert_element_type")), variable)

    outputs = [None if isinstance(x, Literal) else source(x) for x in jaxpr.outvars]
    leaves = jax.tree.leaves(update.out_shape)
    rate = next(x for x, leaf in zip(outputs, leaves, strict=True) if leaf is searches[0][0])
    count = len(jax.tree.leaves(update.out_shape[0]))
    return all(
        old in (terms := operands(new, "add")) and any(rate in operands(x, "mul") for x in terms)
        for old, new in zip(jaxpr.invars[:count], outputs, strict=False)
    )
