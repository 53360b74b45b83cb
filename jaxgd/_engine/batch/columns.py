"""Store an objective's tall matrices by columns, for the length of a loop.

A product with a matrix of few columns can use the CPU's vector instructions only along those
columns. XLA keeps the layout that it is given, and does not fold a transpose into such a product.
"""

import dataclasses
from typing import Any

import jax

from jaxgd._core.staging import Staged

_TALL = 4  # rows for each column


def by_columns(objective: Staged) -> Staged:
    """The same function. Call this while tracing, outside the loop that evaluates it."""
    jaxpr = objective.program.jaxpr
    turned = {
        variable
        for variable, x in zip(jaxpr.constvars, objective.constants, strict=True)
        if x.ndim == 2 and x.shape[0] > _TALL * x.shape[1] and _only_multiplied(jaxpr, variable)
    }
    if not turned:
        return objective

    def rewritten(equation: Any) -> Any:
        flips = [any(operand is variable for variable in turned) for operand in equation.invars]
        if not any(flips):
            return equation
        summed, batch = equation.params["dimension_numbers"]
        summed = tuple(
            (1 - axes[0],) if flip else axes for axes, flip in zip(summed, flips, strict=True)
        )
        return equation.replace(params=equation.params | {"dimension_numbers": (summed, batch)})

    constants = tuple(
        jax.lax.optimization_barrier(x.T) if variable in turned else x
        for variable, x in zip(jaxpr.constvars, objective.constants, strict=True)
    )
    jaxpr = jaxpr.replace(eqns=[rewritten(equation) for equation in jaxpr.eqns])
    return Staged(constants, dataclasses.replace(objective.program, jaxpr=jaxpr))


def _only_multiplied(jaxpr: Any, variable: Any) -> bool:
    def is_plain_product(equation: Any) -> bool:
        if equation.primitive.name != "dot_general":
            return False
        summed, batch = equation.params["dimension_numbers"]
        return len(summed[0]) == 1 and not batch[0]

    uses = [equation for equation in jaxpr.eqns if any(x is variable for x in equation.invars)]
    return all(map(is_plain_product, uses)) and not any(x is variable for x in jaxpr.outvars)
