"""Identify a traced program by its content. Equal fingerprints mean equal computations."""

import functools
import hashlib
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import Array, host_array
from jaxgd._jax.callbacks import CALLBACK_PRIMITIVES
from jaxgd._jax.fixed_rules import CUSTOM_DERIVATIVES, name_of_mathematical_rule
from jaxgd._jax.jaxprs import (
    AnyJaxpr,
    Atom,
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    constants_of,
    opened,
)

# What is assumed of the Python functions that an executable keeps, whose data cannot be measured.
UNKNOWN_BYTES = 2**22


class Fingerprint:
    """Everything in a jaxpr that decides its result, bar its callbacks and top-level constants.

    Attributes:
        embedded_bytes: The caller's data that each executable of the program would keep alive.
    """

    def __init__(self, parts: tuple[Hashable, ...], embedded_bytes: int = 0) -> None:
        self._parts = parts
        self._hash = hash(parts)
        self.embedded_bytes = embedded_bytes

    def extended(self, *parts: Hashable, embedded_bytes: int = 0) -> "Fingerprint":
        """A fingerprint that covers `parts` as well."""
        return Fingerprint((self, *parts), self.embedded_bytes + embedded_bytes)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return False
        if self._parts is not other._parts and self._parts != other._parts:
            return False
        other._parts = self._parts  # a large program is compared once, and not at every launch
        return True


class Reading:
    """What one walk finds in a jaxpr and in the jaxprs nested in it.

    Attributes:
        fingerprint: The jaxpr's.
        has_custom_derivative: Whether it has a derivative rule that the fingerprint does not cover.
        has_callbacks: Whether it has any. The fingerprint covers their places, and not their code.
        equation_count: Of the jaxpr and its bodies.
        bodies: The nested jaxprs, at any depth, each once.
        constants_of_bodies: The arrays that those captured. A function that the caller jitted keeps
            its data there, and XLA copies it into the executable.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.has_custom_derivative = self.has_callbacks = False
        self.equation_count = 0
        self.bodies: list[AnyJaxpr] = []
        self.constants_of_bodies: list[Array] = []
        self._holds_python = False
        self._body_numbers: dict[int, int] = {}  # by a body's id, the number of its content
        self._contents: dict[Fingerprint, int] = {}
        self._parts: list[Hashable] = []
        self._read_jaxpr(jaxpr)
        embedded = bytes_of(self.constants_of_bodies) + (UNKNOWN_BYTES if self._holds_python else 0)
        self.fingerprint = Fingerprint((*self._contents, *self._parts), embedded)

    def _read_jaxpr(self, jaxpr: Jaxpr) -> None:
        add = self._parts.append
        number: dict[Var, int] = {}

        def define(variables: Sequence[Var]) -> None:
            add(len(variables))
            for variable in variables:
                number[variable] = len(number)
                add(variable.aval)

        def use(atoms: Sequence[Atom]) -> None:
            add(tuple(_literal(x) if isinstance(x, Literal) else number[x] for x in atoms))

        define(jaxpr.constvars)
        define(jaxpr.invars)
        add(len(jaxpr.eqns))
        self.equation_count += len(jaxpr.eqns)
        for equation in jaxpr.eqns:
            add((equation.primitive, equation.ctx))
            use(equation.invars)
            for name, value in self._comparable_params(equation).items():
                add(name)
                self._read_param(value)
            define(equation.outvars)
        use(jaxpr.outvars)

    def _comparable_params(self, equation: JaxprEqn) -> Mapping[str, object]:
        """The parameters, without the closures that JAX makes anew on each trace."""
        name, params = equation.primitive.name, equation.params
        if name in CUSTOM_DERIVATIVES:
            # `stage` reads any other rule by differentiating.
            fixed_rule = name_of_mathematical_rule(equation)
            self.has_custom_derivative |= fixed_rule is None
            return {"call_jaxpr": params["call_jaxpr"], "rule": fixed_rule}
        if name == "custom_vmap_call":
            # Only jaxgd's own rules are known to hold no data.
            rule = getattr(params["rule"], "__wrapped__", None)
            if getattr(rule, "__module__", "").startswith("jaxgd."):
                return {**params, "rule": rule}
            self._holds_python = True
        elif params.get("policy") is not None and "prevent_cse" in params:
            return {**params, "policy": _comparable_policy(params["policy"])}
        elif name in CALLBACK_PRIMITIVES:
            self.has_callbacks = True
            return {**params, "callback": None}
        elif "callback" in params:
            self._holds_python = True
        return params

    def _read_param(self, value: object) -> None:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self._read_body(value)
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

    def _read_body(self, body: AnyJaxpr) -> None:
        """Name a body by its content. Whether equal ones are one object is up to JAX's caches."""
        if id(body) not in self._body_numbers:
            self.bodies.append(body)
            constants = constants_of(body)
            self.constants_of_bodies.extend(constants)
            outer, self._parts = self._parts, [tuple(map(content, constants))]
            self._read_jaxpr(opened(body))
            own, self._parts = Fingerprint(tuple(self._parts)), outer
            self._body_numbers[id(body)] = self._contents.setdefault(own, len(self._contents))
        self._parts.append(("body", self._body_numbers[id(body)]))


def content(value: Array | complex) -> Hashable:
    """The dtype, shape and bits of an array or a number. A tracer's is equal to nothing."""
    if is_tracer(value):
        return object()
    array = host_array(value)
    if array.size <= 1:
        return array.dtype, array.shape, array.tobytes()
    return array.dtype, array.shape, hashlib.sha256(array.ravel().view(np.uint8).data).digest()


def bytes_of(constants: Sequence[Array]) -> int:
    """The size of a jaxpr's constants, among which may be plain numbers."""
    return sum(x.size * x.dtype.itemsize for x in constants if hasattr(x, "size"))


def _literal(literal: Literal) -> Hashable:
    return literal.aval, content(literal.val)


def _comparable_policy(value: object) -> Any:
    """A checkpoint policy by its code and settings, since JAX's factories make new closures.

    Whatever else it reads can change only what is stored and what is recomputed, not the result.
    """
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        settings = [[x for x in cells if x is not value], value.__defaults__, value.__kwdefaults__]
        return value.__code__, _comparable_policy(settings)
    if isinstance(value, functools.partial):
        return _comparable_policy([value.func, value.args, value.keywords])
    if isinstance(value, dict):
        return _comparable_policy(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_comparable_policy, value))
    return frozenset(value) if isinstance(value, set) else value
