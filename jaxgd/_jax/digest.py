"""A digest of what a traced function computes, equal in every process under the same JAX.

Each value is named by a hash of the operation and the values that made it. So the names of
variables and functions, the order of independent lines and unused results all drop out.

Checkpoints store these digests, so any change to what is hashed makes old runs look like others.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxgd._core import call
from jaxgd._core.trees import Array, PyTree, is_array, is_inexact
from jaxgd._jax.jaxprs import Atom, ClosedJaxpr, Jaxpr, Literal, constants_of, opened
from jaxgd._jax.tracing import trace

_HOST_CALLS = ("pure_callback", "io_callback")
_ON_A_MESH = ("shard_map", "sharding_constraint", "reshard")
_WRAPPERS = ("jit", "remat2")  # they change how their body runs, and not what it computes
_WITHOUT_ARITHMETIC = (jax.sharding.Sharding, jax.Device, jax.tree_util.PyTreeDef)


class Digest:
    """What `fun` computes for arguments like `examples`, found with no compilation.

    `checksum` gives the number that stands for an array.

    Attributes:
        text: The digest. It covers the values of the arrays that `fun` captured.
        captured: The checksums of the floating arrays among those, which owe nothing to JAX.
        calls_host: Whether Python code runs inside it, which no trace can see.
        uses_mesh: Whether it has operations on a mesh, which differ on another one.
    """

    def __init__(
        self, fun: Callable[..., PyTree], *examples: PyTree, checksum: Callable[[Array], int]
    ) -> None:
        self.captured: set[int] = set()
        self.calls_host = self.uses_mesh = False
        self._checksum = checksum
        self._body_digests: dict[int, str] = {}  # by id
        # Switches of JAX's that change only how it computes are no part of the function.
        with (
            jax.disable_jit(False),
            jax.default_matmul_precision(None),
            call.begin(join=True) as this,
        ):
            traced = trace(fun, examples, this)
        self.text = self._of_jaxpr(traced.jaxpr, traced.constants)

    def _of_jaxpr(self, jaxpr: Jaxpr, constants: Sequence[Array]) -> str:
        effects: list[str] = []
        inputs = [_hash(i, _shape_and_dtype(x)) for i, x in enumerate(jaxpr.invars)]
        return _hash(self._name_outputs(jaxpr, constants, inputs, effects), effects)

    def _name_outputs(
        self, jaxpr: Jaxpr, constants: Sequence[Array], inputs: list[str], effects: list[str]
    ) -> list[str]:
        """Return the names of the outputs, and add those of the side effects to `effects`."""
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        names |= {x: self._of_array(c) for x, c in zip(jaxpr.constvars, constants, strict=True)}

        def name(x: Atom) -> str:
            if isinstance(x, Literal):
                return self._of_array(x.val) + str(_shape_and_dtype(x))
            return names[x]

        for equation in jaxpr.eqns:
            operation, operands = equation.primitive.name, list(map(name, equation.invars))
            if operation in _WRAPPERS:
                body = equation.params["jaxpr"]
                outputs = self._name_outputs(opened(body), constants_of(body), operands, effects)
                names.update(zip(equation.outvars, outputs, strict=True))
                continue
            self.calls_host |= operation in _HOST_CALLS
            self.uses_mesh |= operation in _ON_A_MESH
            params = [
                (key, self._of_param(x))
                for key, x in sorted(equation.params.items())
                if key != "name"
            ]
            made = _hash(operation, params, operands)
            names |= {
                x: _hash(made, i, _shape_and_dtype(x)) for i, x in enumerate(equation.outvars)
            }
            # A write to a reference has no output. Printing changes nothing.
            if any("Debug" not in type(effect).__name__ for effect in equation.effects):
                effects.append(made)
        return list(map(name, jaxpr.outvars))

    def _of_array(self, value: Array | jax.Ref | complex) -> str:
        if is_array(value):
            array = value
        elif isinstance(value, jax.Ref):
            array = value[...]
        else:
            array = np.asarray(value)
        checksum = self._checksum(array)
        if is_inexact(array) and array.size > 1:
            self.captured.add(checksum)
        return str(checksum)

    def _of_param(self, param: object) -> str | list:
        """A parameter of an operation, as text and lists."""
        if isinstance(param, Jaxpr | ClosedJaxpr):
            if id(param) not in self._body_digests:
                self._body_digests[id(param)] = self._of_jaxpr(opened(param), constants_of(param))
            return self._body_digests[id(param)]
        if param is None or isinstance(param, str | int | float | np.dtype | type):
            return repr(param)
        if isinstance(param, tuple | list):
            return list(map(self._of_param, param))
        if isinstance(param, np.ndarray | jax.Array):
            return self._of_array(param)
        if callable(param) or isinstance(param, _WITHOUT_ARITHMETIC):
            return "None"  # a derivative's rule shows in the gradient, and a policy saves memory
        if dataclasses.is_dataclass(param):
            return [self._of_param(getattr(param, x.name)) for x in dataclasses.fields(param)]
        return _reproducible(repr(param))


def _reproducible(text: str) -> str:
    """A `repr` without what varies between processes: addresses, and the order of a set."""
    text = re.sub(r"0x[0-9a-fA-F]+", "", text)
    return re.sub(r"\{([^{}]*)\}", lambda found: str(sorted(found[1].split(", "))), text)


def _shape_and_dtype(variable: Atom) -> tuple[tuple[int, ...] | None, str]:
    return getattr(variable.aval, "shape", None), str(getattr(variable.aval, "dtype", None))


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()
