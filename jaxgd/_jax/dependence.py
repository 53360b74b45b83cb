"""How a function's results depend on its argument, as far as its jaxpr shows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, Literal, array_type, bodies_of

_LOOPS = ("scan", "while")
_LINEAR = frozenset(
    """
    add add_any broadcast_in_dim convert_element_type copy name neg real reduce_sum reshape
    reshard sharding_constraint squeeze stop_gradient sub
    """.split()  # noqa: SIM905
)


class Dependence(NamedTuple):
    """What tracing a function of one argument has shown.

    Attributes:
        shapes: Those of its result.
        depends: For each leaf of the result, whether the argument's values may change it.
        nonlinear_dtypes: The dtypes of the scalars that are made from the argument and then used
            other than linearly, as a masked mean uses its count. A plain mean has none.
    """

    shapes: PyTree
    depends: PyTree
    nonlinear_dtypes: set[np.dtype]


def trace_dependence(fun: Callable[[PyTree], PyTree], argument: PyTree) -> Dependence:
    """Trace `fun(argument)`, and compute nothing."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(argument)
    dtypes: set[np.dtype] = set()
    depends = _follow(closed.jaxpr, [True] * len(closed.jaxpr.invars), dtypes)
    return Dependence(shapes, jax.tree.unflatten(jax.tree.structure(shapes), depends), dtypes)


def _follow(jaxpr: Jaxpr, chosen: list[bool], dtypes: set[np.dtype]) -> list[bool]:
    """Which outputs depend on the `chosen` inputs. It adds to `dtypes` what `Dependence` describes."""
    dependent = {x for x, is_chosen in zip(jaxpr.invars, chosen, strict=True) if is_chosen}
    for equation in jaxpr.eqns:
        operands = [not isinstance(x, Literal) and x in dependent for x in equation.invars]
        if not any(operands):
            continue
        if (body := _called_body(equation)) is not None:
            results = _follow(body, operands, dtypes)
        else:
            results = [True] * len(equation.outvars)
            dtypes |= _nonlinear_dtypes(equation, operands)
        dependent |= {x for x, depends in zip(equation.outvars, results, strict=True) if depends}
    return [not isinstance(x, Literal) and x in dependent for x in jaxpr.outvars]


def _called_body(equation: JaxprEqn) -> Jaxpr | None:
    """The body of an equation that only calls it, as `jit` and `checkpoint` do."""
    bodies = list(bodies_of(equation))
    if len(bodies) != 1 or equation.primitive.name in _LOOPS:
        return None
    matches = len(bodies[0].invars) == len(equation.invars)
    return bodies[0] if matches and len(bodies[0].outvars) == len(equation.outvars) else None


def _nonlinear_dtypes(equation: JaxprEqn, dependent: list[bool]) -> set[np.dtype]:
    operands = [x for x, depends in zip(equation.invars, dependent, strict=True) if depends]
    if not any(getattr(x.aval, "size", 0) == 1 for x in operands):
        return set()
    name, results = equation.primitive.name, [array_type(x) for x in equation.outvars]
    is_scaling = (name == "mul" and len(operands) == 1) or (name == "div" and not dependent[1])
    if (name in _LINEAR or is_scaling) and all(x.size == 1 for x in results):
        return set()
    return {x.dtype for x in results if jnp.issubdtype(x.dtype, jnp.floating)}
