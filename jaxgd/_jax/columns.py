"""Store an objective's narrow matrices by columns, for the length of a loop.

A product with a matrix of few columns can use the CPU's vector instructions only along those
columns. XLA keeps the layout that it is given, and does not fold a transpose into such a product.
"""

import dataclasses
from typing import TypeVar

import jax

from jaxgd._core.trees import Array
from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, Var
from jaxgd._jax.staging import Staged

_WIDEST_ROW_BYTES = 64  # a longer row fills the vector registers by itself
_LEAST_ROWS_PER_COLUMN = 4
_LARGEST_COPY_BYTES = 2**27  # beyond this, a loop may be too few steps to repay its copy

_Tree = TypeVar("_Tree")


def by_columns(tree: _Tree) -> _Tree:
    """`tree`, where each `Staged` function holds the transposes of its narrow matrices.

    The functions compute the same. Call this while tracing, outside the loop that evaluates them.
    """

    def is_staged(node: object) -> bool:
        return isinstance(node, Staged)

    return jax.tree.map(lambda x: _transposed(x) if is_staged(x) else x, tree, is_leaf=is_staged)


def _transposed(function: Staged) -> Staged:
    jaxpr, constants = function.program.jaxpr, []
    for variable, x in zip(jaxpr.constvars, function.constants, strict=True):
        if _is_narrow(x) and _is_only_multiplied(variable, jaxpr):
            x = jax.lax.optimization_barrier(x.T)
            jaxpr = jaxpr.replace(eqns=[_for_transpose(eqn, variable) for eqn in jaxpr.eqns])
        constants.append(x)
    return Staged(tuple(constants), dataclasses.replace(function.program, jaxpr=jaxpr))


def _is_narrow(x: Array) -> bool:
    if x.ndim != 2:
        return False
    rows, columns = x.shape
    row_bytes = columns * x.dtype.itemsize
    is_tall = rows > _LEAST_ROWS_PER_COLUMN * columns
    return is_tall and row_bytes <= _WIDEST_ROW_BYTES and rows * row_bytes <= _LARGEST_COPY_BYTES


def _is_only_multiplied(matrix: Var, jaxpr: Jaxpr) -> bool:
    uses = [equation for equation in jaxpr.eqns if matrix in equation.invars]
    return all(map(_is_plain_product, uses)) and matrix not in jaxpr.outvars


def _is_plain_product(equation: JaxprEqn) -> bool:
    """Whether it is a product that sums over one axis, and has no batch axis."""
    if equation.primitive.name != "dot_general":
        return False
    (summed_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    return len(summed_axes) == 1 and not batch_axes


def _for_transpose(equation: JaxprEqn, matrix: Var) -> JaxprEqn:
    """`equation`, for when `matrix` holds its transpose."""
    if matrix not in equation.invars:
        return equation
    summed, batch = equation.params["dimension_numbers"]
    sides = zip(equation.invars, summed, strict=True)
    summed = tuple((1 - axis if x is matrix else axis,) for x, (axis,) in sides)
    return equation.replace(params=equation.params | {"dimension_numbers": (summed, batch)})
