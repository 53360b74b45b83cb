"""Compute a traced function with some of its operations replaced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.jaxprs import (
    AnyJaxpr,
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    ShapedArray,
    Var,
    array_type,
    constants_of,
    opened,
)

# These hold Python functions, so they cannot be bound again. Only the body that is in the
# parameter named is computed.
_BODY_PARAMS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",  # `jax.checkpoint`
}
_PRINTS = ("debug_callback", "debug_print")
# These depend on their operands' exact types, or run code that no jaxpr shows.
_OPAQUE = frozenset(
    """
    bitcast_convert_type call_exported custom_partitioning ffi_call io_callback nextafter
    pallas_call pure_callback random_gamma rng_uniform shard_map
    """.split()  # noqa: SIM905
)


def through_jaxpr(
    compute: Callable[[], PyTree], evaluate: Callable[[ClosedJaxpr], Sequence[Array]]
) -> PyTree:
    """Trace `compute`, and return its result as `evaluate` computes it from the jaxpr."""
    try:
        closed, shape = jax.make_jaxpr(lambda: compute(), return_shape=True)()
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return compute()  # it reads its values, as `jax.disable_jit` allows, and has no jaxpr
    return jax.tree.unflatten(jax.tree.structure(shape), evaluate(closed))


def jaxpr_of(
    equations: Sequence[JaxprEqn], outputs: Sequence[Atom], like: Jaxpr | None = None
) -> Jaxpr:
    """Make a jaxpr with the inputs of `like`, or else with all that the equations read."""
    if like is None:
        made = {x for equation in equations for x in equation.outvars}
        read = (x for equation in equations for x in equation.invars if isinstance(x, Var))
        constants, inputs = [], list(dict.fromkeys(x for x in read if x not in made))
    else:
        constants, inputs = like.constvars, like.invars
    origin = jax.api_util.debug_info("rewriting", jaxpr_of, (), {}).with_unknown_names()
    return Jaxpr(constants, inputs, outputs, equations, debug_info=origin)


class Rewriter:
    """Computes a function by walking its jaxpr and those nested in it.

    A subclass overrides the methods for what changes, most often `apply`. Then
    `Subclass()(compute)` gives the result of `compute()` with those changes.

    Custom derivative rules are dropped, so take any derivative before rewriting. So are prints.
    """

    def __init__(self) -> None:
        self._rewritten_bodies: dict[int, AnyJaxpr] = {}  # by the original's id

    def __call__(self, compute: Callable[[], PyTree]) -> PyTree:
        return through_jaxpr(compute, self.evaluate)

    def constant(self, value: Array, aval: ShapedArray) -> Array:
        """The value to use for a constant or a literal of the type `aval`."""
        return value

    def type_of(self, aval: ShapedArray) -> ShapedArray:
        """The type that a body's input has once it is rewritten."""
        return aval

    def params(self, equation: JaxprEqn) -> dict[str, Any]:
        """The parameters to bind an equation with. Its bodies are rewritten."""
        return {name: self._param(value) for name, value in equation.params.items()}

    def apply(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> PyTree:
        """Compute an equation. The result is an array, or a list if the primitive gives one."""
        return equation.primitive.bind(*inputs, **self.params(equation))

    def unchanged(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Compute an equation that cannot be rewritten, such as a callback."""
        variables: list[Atom] = [Var(x.aval) for x in equation.invars]
        alone = jaxpr_of([equation.replace(invars=variables)], equation.outvars)
        return jax.core.eval_jaxpr(alone, [], *inputs)

    def evaluate(self, closed: AnyJaxpr, *inputs: jax.Array) -> list[jax.Array]:
        """Compute the outputs of a jaxpr."""
        jaxpr = opened(closed)
        values: dict[Var, Any] = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants_of(closed), strict=True):
            values[variable] = self.constant(constant, array_type(variable))

        def read(atom: Atom) -> Any:
            if isinstance(atom, Literal):
                return self.constant(atom.val, array_type(atom))
            return values[atom]

        for equation in jaxpr.eqns:
            if equation.primitive.name not in _PRINTS:
                with equation.ctx.manager:
                    outputs = self._outputs_of(equation, list(map(read, equation.invars)))
                values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _outputs_of(self, equation: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        name = equation.primitive.name
        if name in _BODY_PARAMS:
            return self.evaluate(equation.params[_BODY_PARAMS[name]], *inputs)
        if name == "call_hi_primitive":
            return self.evaluate(_expansion(equation), *inputs)
        if name in _OPAQUE:
            return self.unchanged(equation, inputs)
        return jax.tree.leaves(self.apply(equation, inputs))

    def _param(self, value: object) -> object:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self._body(value)
        if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
            make = getattr(value, "_make", tuple)  # a named tuple keeps its type
            return make(map(self._param, value))
        return value

    def _body(self, body: AnyJaxpr) -> AnyJaxpr:
        if id(body) not in self._rewritten_bodies:
            types = [self.type_of(array_type(x)) for x in opened(body).invars]
            closed = jax.make_jaxpr(lambda *inputs: self.evaluate(body, *inputs))(*types)
            rewritten = closed if isinstance(body, ClosedJaxpr) else closed.jaxpr
            self._rewritten_bodies[id(body)] = rewritten
        return self._rewritten_bodies[id(body)]


def _expansion(equation: JaxprEqn) -> ClosedJaxpr:
    """The plain operations behind one of JAX's high-level ones, which keep their traced types."""
    primitive: Any = equation.primitive
    expand = functools.partial(primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
