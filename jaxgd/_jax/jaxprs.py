"""The types of a jaxpr and its parts, and what differs in them between releases of JAX.

Code outside `_jax` may import these names for its annotations. In newer releases `ClosedJaxpr`
and `Jaxpr` are one class.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxgd._core.trees import Array

__all__ = [
    "AbstractValue",
    "AnyJaxpr",
    "Atom",
    "ClosedJaxpr",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "ShapedArray",
    "Var",
    "all_equations",
    "array_type",
    "bodies_of",
    "constants_of",
    "opened",
    "without_constants",
]

Atom: TypeAlias = Var | Literal  # an operand of an equation
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


def opened(jaxpr: AnyJaxpr) -> Jaxpr:
    """The variables and equations of a jaxpr, closed or not."""
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def constants_of(jaxpr: AnyJaxpr) -> Sequence[Array]:
    """The arrays that a jaxpr captured. One that is not closed has none."""
    return jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else ()


def without_constants(closed: ClosedJaxpr) -> Jaxpr:
    """The code of `closed`, with no reference to its arrays for JAX's caches to hold on to."""
    return ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr


def bodies_of(equation: JaxprEqn) -> Iterator[Jaxpr]:
    """The jaxprs that an equation holds, such as a loop's body or the branches of a `cond`."""
    return jaxprs_in_params(equation.params)


def all_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr, each followed by those of its bodies."""
    for equation in jaxpr.eqns:
        yield equation
        for body in bodies_of(equation):
            yield from all_equations(body)


def array_type(atom: Atom) -> ShapedArray:
    """The shape and dtype of an operand or a result that is known to be an array."""
    return atom.aval  # type: ignore[return-value]
