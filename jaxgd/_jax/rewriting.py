"""Compute a traced function with some of its operations replaced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxgd._core.trees import PyTree

# These hold Python functions, so they cannot be bound again. Only their bodies are computed.
_BODIES = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "closed_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}
_PRINTS = ("debug_callback", "debug_print")
# These depend on their operands' exact types, or run code that no jaxpr shows.
_OPAQUE = frozenset(
    """
    bitcast_convert_type call_exported custom_partitioning ffi_call io_callback nextafter
    pallas_call pure_callback random_gamma rng_uniform shard_map
    """.split()  # noqa: SIM905
)


def through_jaxpr(compute: Callable[[], PyTree], evaluate: Callable[[Any], list[Any]]) -> PyTree:
    """`compute()`, as `evaluate` computes its jaxpr."""
    try:
        closed, shape = jax.make_jaxpr(lambda: compute(), return_shape=True)()
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return compute()  # it reads its values, as `jax.disable_jit` allows, and has no jaxpr
    return jax.tree.unflatten(jax.tree.structure(shape), evaluate(closed))


def jaxpr_of(equations: Sequence[JaxprEqn], outputs: Sequence[Any], like: Any = None) -> Any:
    """A jaxpr with the inputs of `like`, or else with all that the equations read from outside."""
    made = {x for equation in equations for x in equation.outvars}
    read = (x for equation in equations for x in equation.invars if not isinstance(x, Literal))
    inputs = list(dict.fromkeys(x for x in read if x not in made))
    constants, inputs = ([], inputs) if like is None else (like.constvars, like.invars)
    origin = jax.api_util.debug_info("rewriting", jaxpr_of, (), {}).with_unknown_names()
    return Jaxpr(constants, inputs, outputs, equations, debug_info=origin)


class Rewriter:
    """Walks a jaxpr and those nested in it. A subclass says what changes.

    Custom derivative rules are dropped, so take any derivative before rewriting. So are prints.
    """

    def __init__(self) -> None:
        self._nested: dict[int, Any] = {}

    def __call__(self, compute: Callable[[], PyTree]) -> PyTree:
        return through_jaxpr(compute, self.evaluate)

    def constant(self, value: Any, aval: Any) -> Any:
        return value

    def type_of(self, aval: Any) -> Any:
        return aval

    def apply(self, equation: JaxprEqn, inputs: Sequence[Any]) -> Any:
        return equation.primitive.bind(*inputs, **self.params(equation))

    def unchanged(self, equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
        variables: list[Any] = [Var(x.aval) for x in equation.invars]
        alone = jaxpr_of([equation.replace(invars=variables)], equation.outvars)
        return jax.core.eval_jaxpr(alone, [], *inputs)

    def params(self, equation: JaxprEqn) -> dict[str, Any]:
        return {name: self._param(value) for name, value in equation.params.items()}

    def evaluate(self, closed: Any, *inputs: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
        values = {variable: self.constant(x, variable.aval) for variable, x in constants}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Any:
            return self.constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            if name in _PRINTS:
                continue
            with equation.ctx.manager:
                if name in _BODIES:
                    outputs = self.evaluate(equation.params[_BODIES[name]], *operands)
                elif name == "call_hi_primitive":
                    outputs = self.evaluate(_expansion(equation), *operands)
                elif name in _OPAQUE:
                    outputs = self.unchanged(equation, operands)
                else:
                    outputs = jax.tree.leaves(self.apply(equation, operands))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _param(self, value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
            return getattr(value, "_make", tuple)(map(self._param, value))
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        if id(value) not in self._nested:
            types = [self.type_of(x.aval) for x in getattr(value, "jaxpr", value).invars]
            closed = jax.make_jaxpr(lambda *inputs: self.evaluate(value, *inputs))(*types)
            self._nested[id(value)] = closed if isinstance(value, ClosedJaxpr) else closed.jaxpr
        return self._nested[id(value)]


def _expansion(equation: Any) -> Any:
    """The plain operations behind one of JAX's high-level ones, which keep their traced types."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
