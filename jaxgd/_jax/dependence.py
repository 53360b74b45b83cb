"""How a function's results depend on its argument, as far as its jaxpr shows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import Jaxpr, JaxprEqn, Literal, array_type, bodies_of
from jaxgd._jax.rewriting import Rewriter

_CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_STACKING = ("concatenate", "stack")
_LINEAR = frozenset(
    """
    add add_any broadcast_in_dim convert_element_type copy name neg real reduce_sum reshape
    reshard sharding_constraint squeeze stop_gradient sub
    """.split()  # noqa: SIM905
)

_Operands = dict[int, list[int]]  # by the id of an equation, the indices of some of its operands


class Dependence(NamedTuple):
    """What tracing a function of one argument has shown.

    Attributes:
        shapes: Those of its result.
        depends: For each leaf of the result, whether the argument's values may change it.
        has_normalisers: Whether `normalisers` would find any.
    """

    shapes: PyTree
    depends: PyTree
    has_normalisers: bool


def trace_dependence(fun: Callable[[PyTree], PyTree], argument: PyTree) -> Dependence:
    """Trace `fun(argument)`, and compute nothing."""
    closed, shapes = jax.make_jaxpr(fun, return_shape=True)(argument)
    found: _Operands = {}
    depends = _follow(closed.jaxpr, [True] * len(closed.jaxpr.invars), found)
    return Dependence(shapes, jax.tree.unflatten(jax.tree.structure(shapes), depends), bool(found))


def normalisers(fun: Callable[[PyTree], PyTree], argument: PyTree) -> list[jax.Array]:
    """The scalars that `fun` makes from its argument, and then uses other than linearly.

    A masked mean's count of tokens is one. A plain mean has none. Once it is compiled, this
    computes only as much of `fun` as they need.
    """
    closed = jax.make_jaxpr(fun)(argument)
    found: _Operands = {}
    _follow(closed.jaxpr, [True] * len(closed.jaxpr.invars), found)
    collector = _Collector(found)
    collector.evaluate(closed, *jax.tree.leaves(argument))
    return collector.values


class _Collector(Rewriter):
    """Computes a jaxpr with its calls inlined, and keeps the values of some operands."""

    def __init__(self, operands: _Operands) -> None:
        super().__init__()
        self.values: list[jax.Array] = []
        self._operands = operands

    def apply(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> PyTree:
        if equation.primitive.name == "jit":
            return self.evaluate(equation.params["jaxpr"], *inputs)
        self.values += [jnp.ravel(inputs[i]) for i in self._operands.get(id(equation), ())]
        return self.unchanged(equation, inputs)


def _follow(jaxpr: Jaxpr, chosen: list[bool], found: _Operands) -> list[bool]:
    """Which outputs depend on the `chosen` inputs. Normalisers on the way are added to `found`."""
    dependent = {x for x, is_chosen in zip(jaxpr.invars, chosen, strict=True) if is_chosen}
    for equation in jaxpr.eqns:
        operands = [not isinstance(x, Literal) and x in dependent for x in equation.invars]
        if not any(operands):
            continue
        if equation.primitive.name in _CALLS:
            results = _follow(next(bodies_of(equation)), operands, found)
        else:
            results = [True] * len(equation.outvars)
            if indices := _normalising_operands(equation, operands):
                found[id(equation)] = indices
        dependent |= {x for x, depends in zip(equation.outvars, results, strict=True) if depends}
    return [not isinstance(x, Literal) and x in dependent for x in jaxpr.outvars]


def _normalising_operands(equation: JaxprEqn, dependent: list[bool]) -> list[int]:
    """The indices of the `dependent` scalars that an equation uses other than linearly."""
    name, sizes = equation.primitive.name, [getattr(x.aval, "size", 0) for x in equation.invars]
    scalars = [i for i, size in enumerate(sizes) if size == 1 and dependent[i]]
    if not scalars or name in _STACKING:
        return []
    results = [array_type(x) for x in equation.outvars]
    if not any(jnp.issubdtype(x.dtype, jnp.floating) for x in results):
        return []
    if any(x.size != 1 for x in results):
        return scalars
    if name in _LINEAR or (name == "mul" and len(scalars) == 1):
        return []
    # These two are linear in all but the divisor and the condition.
    deciding = {"div": 1, "select_n": 0}.get(name)
    return scalars if deciding is None else [i for i in scalars if i == deciding]
