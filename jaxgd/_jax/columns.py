"""Store an objective's tall matrices by columns, for the length of a loop.

A product with a matrix of few columns can use the CPU's vector instructions only along those
columns. XLA keeps the layout that it is given, and does not fold a transpose into such a product.
"""

import dataclasses
from typing import Any

import jax

from jaxgd._jax.staging import Staged

_TALL = 4  # rows for each column


def by_columns(function: Staged) -> Staged:
    """The same function. Call this while tracing, outside the loop that evaluates it."""
    jaxpr, constants = function.program.jaxpr, []
    for variable, x in zip(jaxpr.constvars, function.constants, strict=True):
        if x.ndim == 2 and x.shape[0] > _TALL * x.shape[1] and _only_multiplied(jaxpr, variable):
            x = jax.lax.optimization_barrier(x.T)
            jaxpr = jaxpr.replace(eqns=[_turned(equation, variable) for equation in jaxpr.eqns])
        constants.append(x)
    return Staged(tuple(constants), dataclasses.replace(function.program, jaxpr=jaxpr))


def _only_multiplied(jaxpr: Any, matrix: Any) -> bool:
    uses = [equation for equation in jaxpr.eqns if matrix in equation.invars]
    return all(map(_is_plain_product, uses)) and matrix not in jaxpr.outvars


def _is_plain_product(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    summed, batch = equation.params["dimension_numbers"]
    return len(summed[0]) == 1 and not batch[0]


def _turned(equation: Any, matrix: Any) -> Any:
    """`equation`, for when `matrix` holds its transpose."""
    if matrix not in equation.invars:
        return equation
    summed, batch = equation.params["dimension_numbers"]
    sides = zip(equation.invars, summed, strict=True)
    summed = tuple((1 - axis if x is matrix else axis,) for x, (axis,) in sides)
    return equation.replace(params=equation.params | {"dimension_numbers": (summed, batch)})
