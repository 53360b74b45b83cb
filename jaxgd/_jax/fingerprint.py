"""Identify a traced program by its content. Equal fingerprints mean equal computations."""

import functools
import hashlib
import types
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxgd._core.trees import host_array

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_MATHEMATICS = tuple(
    str(Path(jax.__file__).parent / "_src" / part)
    for part in ("nn", "numpy", "lax/other.py", "scipy/special.py")
)


class Fingerprint:
    """Everything in a jaxpr that decides its result, bar the values of its top-level constants."""

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self.parts = parts
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and self.parts == other.parts


class Reading:
    """One walk over a jaxpr and the jaxprs nested in it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.has_custom_derivative = False
        self.equations = 0
        self.nested: list[Any] = []
        self.nested_constants: list[Any] = []
        self._seen: dict[int, int] = {}
        self._parts: list[Any] = []
        self._read_jaxpr(jaxpr)
        self.fingerprint = Fingerprint(tuple(self._parts))

    def _read_jaxpr(self, jaxpr: Jaxpr) -> None:
        add = self._parts.append
        number: dict[Any, int] = {}

        def define(variables: Any) -> None:
            add(len(variables))
            for variable in variables:
                number[variable] = len(number)
                add(variable.aval)

        def use(atoms: Any) -> None:
            add(tuple(_literal(x) if isinstance(x, Literal) else number[x] for x in atoms))

        define(jaxpr.constvars)
        define(jaxpr.invars)
        add(len(jaxpr.eqns))
        self.equations += len(jaxpr.eqns)
        for equation in jaxpr.eqns:
            add((equation.primitive, equation.ctx))
            use(equation.invars)
            params = equation.params
            if equation.primitive.name in _CUSTOM_DERIVATIVES:
                # The rule is a new closure on each trace. `stage` reads it by differentiating.
                rule = _name_of_fixed_rule(params)
                self.has_custom_derivative |= rule is None
                params = {"call_jaxpr": params["call_jaxpr"], "rule": rule}
            elif equation.primitive.name == "custom_vmap_call":
                # JAX wraps the rule anew on each trace. Only jaxgd's own are known to hold no data.
                rule = getattr(params["rule"], "__wrapped__", None)
                if getattr(rule, "__module__", "").startswith("jaxgd."):
                    params = {**params, "rule": rule}
            elif params.get("policy") is not None and "prevent_cse" in params:
                params = {**params, "policy": _policy(params["policy"])}
            for name, value in params.items():
                add(name)
                self._read_param(value)
            define(equation.outvars)
        use(jaxpr.outvars)

    def _read_param(self, value: Any) -> None:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self._read_nested(value)
        elif isinstance(value, tuple | list):
            self._parts.append((type(value), len(value)))
            for item in value:
                self._read_param(item)
        elif isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
            self._parts.append(content(value))
        else:
            try:
                hash(value)
            except TypeError:
                value = object()  # equal to nothing: when in doubt, compile
            self._parts.append((type(value), value))

    def _read_nested(self, nested: Any) -> None:
        if id(nested) in self._seen:
            self._parts.append(("repeat", self._seen[id(nested)]))
            return
        self._seen[id(nested)] = len(self._seen)
        self.nested.append(nested)
        # A function that the caller jitted keeps its data here, and it is compiled in.
        constants = getattr(nested, "consts", ())
        self.nested_constants.extend(constants)
        self._parts.append(tuple(map(content, constants)))
        self._read_jaxpr(getattr(nested, "jaxpr", nested))


def _literal(literal: Literal) -> Hashable:
    return literal.aval, content(literal.val)


def _name_of_fixed_rule(params: dict[str, Any]) -> str | None:
    """The derivative of a mathematical function of JAX's, such as `logaddexp`, never changes."""
    if "jvp_jaxpr_fun" not in params:
        return None
    rule = params["jvp_jaxpr_fun"].debug_info
    return rule.func_name if (rule.func_filename or "").startswith(_MATHEMATICS) else None


def _policy(value: Any) -> Any:
    """A checkpoint policy by its code and settings, since JAX's factories make new closures.

    Whatever else it reads can change only what is stored and what is recomputed, not the result.
    """
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        others = [x for x in cells if x is not value]
        return value.__code__, _policy([others, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, functools.partial):
        return _policy([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return _policy(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_policy, value))
    return frozenset(value) if isinstance(value, set) else value


def content(value: Any) -> Hashable:
    """The dtype, shape and bits of an array or a number."""
    if isinstance(value, jax.core.Tracer):
        return object()
    array = host_array(value)
    if array.size <= 1:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()
