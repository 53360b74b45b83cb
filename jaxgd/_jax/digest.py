"""A digest of what a traced function computes, equal in every process under the same JAX.

Each value is named by a hash of the operation and the values that made it. So the names of
variables and functions, the order of independent lines and unused results all drop out.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxgd._core import call
from jaxgd._core.trees import PyTree, is_array, is_inexact
from jaxgd._jax.tracing import trace

_HOST_CALLS = ("pure_callback", "io_callback")
_ON_A_MESH = ("shard_map", "sharding_constraint", "reshard")
_WRAPPERS = ("jit", "remat2")  # they change how their body runs, and not what it computes
_WITHOUT_ARITHMETIC = (jax.sharding.Sharding, jax.Device, jax.tree_util.PyTreeDef)


class Digest:
    """Traces `fun` for arguments like `examples`, and compiles nothing.

    Attributes:
        text: The digest. It covers the values of the arrays that `fun` captured.
        captured: The checksums of the floating arrays among those, which owe nothing to JAX.
        calls_host: Whether Python code runs inside it, which no trace can see.
        uses_mesh: Whether it has operations on a mesh, which differ on another one.
    """

    def __init__(
        self, fun: Callable[..., PyTree], *examples: PyTree, checksum: Callable[[Any], int]
    ) -> None:
        self.captured: set[int] = set()
        self.calls_host = self.uses_mesh = False
        self._checksum = checksum
        self._nested: dict[int, str] = {}
        # Switches of JAX's that change only how it computes are no part of the function.
        with jax.disable_jit(False), jax.default_matmul_precision(None), call.begin(True) as this:
            traced = trace(fun, examples, this)
        self.text = self._of_jaxpr(traced.jaxpr, traced.constants)

    def _of_jaxpr(self, jaxpr: Any, constants: Any) -> str:
        effects: list[str] = []
        inputs = [_hash(i, _kind(x)) for i, x in enumerate(jaxpr.invars)]
        return _hash(self._name_outputs(jaxpr, constants, inputs, effects), effects)

    def _name_outputs(
        self, jaxpr: Any, constants: Any, inputs: list[str], effects: list[str]
    ) -> list[str]:
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        names |= {x: self._of_array(c) for x, c in zip(jaxpr.constvars, constants, strict=True)}

        def name(x: Any) -> str:
            return self._of_array(x.val) + str(_kind(x)) if isinstance(x, Literal) else names[x]

        for equation in jaxpr.eqns:
            operation, operands = equation.primitive.name, list(map(name, equation.invars))
            if operation in _WRAPPERS:
                outputs = self._name_outputs(*_opened(equation.params["jaxpr"]), operands, effects)
                names.update(zip(equation.outvars, outputs, strict=True))
                continue
            self.calls_host |= operation in _HOST_CALLS
            self.uses_mesh |= operation in _ON_A_MESH
            params = [(k, self._of(x)) for k, x in sorted(equation.params.items()) if k != "name"]
            made = _hash(operation, params, operands)
            names |= {x: _hash(made, i, _kind(x)) for i, x in enumerate(equation.outvars)}
            # A write to a reference has no output. Printing changes nothing.
            if any("Debug" not in type(effect).__name__ for effect in equation.effects):
                effects.append(made)
        return list(map(name, jaxpr.outvars))

    def _of_array(self, x: Any) -> str:
        if not is_array(x):
            # A mutable reference, or else a number.
            x = x[...] if isinstance(x, jax.Ref) else np.asarray(x)
        checksum = self._checksum(x)
        if is_inexact(x) and x.size > 1:
            self.captured.add(checksum)
        return str(checksum)

    def _of(self, param: Any) -> Any:
        """A parameter of an operation, as text and lists."""
        if isinstance(param, Jaxpr | ClosedJaxpr):
            if id(param) not in self._nested:
                self._nested[id(param)] = self._of_jaxpr(*_opened(param))
            return self._nested[id(param)]
        if param is None or isinstance(param, str | int | float | np.dtype | type):
            return repr(param)
        if isinstance(param, tuple | list):
            return list(map(self._of, param))
        if isinstance(param, np.ndarray | jax.Array):
            return self._of_array(param)
        if callable(param) or isinstance(param, _WITHOUT_ARITHMETIC):
            return "None"  # a derivative's rule shows in the gradient, and a policy saves memory
        if dataclasses.is_dataclass(param):
            return [self._of(getattr(param, x.name)) for x in dataclasses.fields(param)]
        return _steady(repr(param))


def _opened(jaxpr: Any) -> tuple[Any, Any]:
    """A jaxpr, closed or not, and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _steady(text: str) -> str:
    """A `repr` without what varies between processes: addresses, and the order of a set."""
    text = re.sub(r"0x[0-9a-fA-F]+", "", text)
    return re.sub(r"\{([^{}]*)\}", lambda found: str(sorted(found[1].split(", "))), text)


def _kind(variable: Any) -> tuple[Any, ...]:
    return getattr(variable.aval, "shape", None), str(getattr(variable.aval, "dtype", None))


def _hash(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
