"""The types of a jaxpr and its parts, and what differs in them between releases of JAX.

Code outside `_jax` may import these names for its annotations. In newer releases `ClosedJaxpr`
and `Jaxpr` are one class.
"""

from collections.abc import Callable, Iterator, Sequence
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
    "rebuilt",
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


def rebuilt(
    jaxpr: Jaxpr,
    of_equation: Callable[[JaxprEqn], JaxprEqn] = lambda x: x,
    of_constant: Callable[[Array], Array] = lambda x: x,
) -> Jaxpr:
    """`jaxpr`, with a function applied to each equation and to each body's constants, in order.

    Neither may change a type. A body in which nothing changes stays the same object.
    """

    def are_same(new: Sequence[object], old: Sequence[object]) -> bool:
        return all(a is b for a, b in zip(new, old, strict=True))

    def of_param(value: object) -> object:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            body = rebuilt(opened(value), of_equation, of_constant)
            constants = list(map(of_constant, constants_of(value)))
            if body is opened(value) and are_same(constants, constants_of(value)):
                return value
            return ClosedJaxpr(body, constants) if isinstance(value, ClosedJaxpr) else body
        if isinstance(value, tuple | list) and not are_same(
            items := [*map(of_param, value)], value
        ):
            return getattr(value, "_make", type(value))(items)  # a named tuple keeps its type
        return value

    def with_bodies(equation: JaxprEqn) -> JaxprEqn:
        params = {name: of_param(value) for name, value in equation.params.items()}
        is_same = are_same([*params.values()], [*equation.params.values()])
        return of_equation(equation if is_same else equation.replace(params=params))

    equations = list(map(with_bodies, jaxpr.eqns))
    return jaxpr if are_same(equations, jaxpr.eqns) else jaxpr.replace(eqns=equations)


def array_type(atom: Atom) -> ShapedArray:
    """The shape and dtype of an operand or a result that is known to be an array."""
    return atom.aval  # type: ignore[return-value]
