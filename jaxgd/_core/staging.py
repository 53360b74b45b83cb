"""Trace a caller's function afresh on each call, so that no captured value is ever stale."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxgd._core import precision
from jaxgd._core.fingerprint import Fingerprint, Reading, content
from jaxgd._core.trees import PyTree, static


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The code of a traced function, without the arrays that it captured."""

    jaxpr: Any
    out_shape: PyTree
    fingerprint: Fingerprint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A function as a pytree whose leaves are the arrays that it captured.

    Call it with arguments of the shapes and dtypes that it was staged for. It can be
    differentiated and mapped like the original, with respect to the captured arrays too.
    """

    constants: tuple[Any, ...]
    program: Program = static()

    @property
    def out_shape(self) -> PyTree:
        return self.program.out_shape

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, self.constants, *jax.tree.leaves(args))
        # An output that does not depend on the inputs comes back as a plain number.
        return jax.tree.unflatten(jax.tree.structure(self.out_shape), map(jnp.asarray, outputs))


def stage(fun: Callable[..., PyTree], *examples: PyTree, derivatives: int = 0) -> Staged:
    """Trace `fun` for arguments like `examples` (arrays or `jax.ShapeDtypeStruct`s).

    `derivatives` is how many times compiled code will differentiate the result with respect to
    its first argument, so that custom derivative rules count in its fingerprint.
    """
    closed, out_shape, reading = _trace_in_this_precision(fun, examples)
    precision.note_traced(
        x for x in _host_constants(closed, reading) if precision.is_wide(x.dtype) and _is_view(x)
    )
    constants = tuple(closed.consts)
    if not precision.under_transformation():  # an outer `stage` must see the arrays themselves
        constants = tuple(
            jax.device_put(np.array(x)) if isinstance(x, np.ndarray) else x for x in constants
        )
    parts = (reading.fingerprint, jax.tree.structure(examples), jax.tree.structure(out_shape))
    # Newer JAX keeps the constants inside the jaxpr, where its caches would hold on to them.
    jaxpr = ClosedJaxpr(closed.jaxpr, [None] * len(constants)).jaxpr
    staged = Staged(constants, Program(jaxpr, out_shape, Fingerprint(parts)))
    if derivatives and reading.has_custom_derivative and not precision.under_transformation():
        rules = _derivative_fingerprints(staged, examples, derivatives)
        return Staged(constants, Program(jaxpr, out_shape, Fingerprint(parts + rules)))
    return staged


def _trace(fun: Callable[..., PyTree], examples: tuple[PyTree, ...]) -> tuple[Any, PyTree, Reading]:
    # The new lambda defeats JAX's own cache, which is keyed on the function's identity.
    closed, out_shape = jax.make_jaxpr(lambda *args: fun(*args), return_shape=True)(*examples)
    return closed, out_shape, Reading(closed.jaxpr)


def _trace_in_this_precision(
    fun: Callable[..., PyTree], examples: tuple[PyTree, ...]
) -> tuple[Any, PyTree, Reading]:
    """Trace `fun`, making sure that captured NumPy arrays arrive in the current precision.

    While a jitted function that captured a NumPy array lives, JAX hands its converted copy to
    every trace, whatever the precision. Only clearing JAX's caches lets go of it.
    """
    if precision.under_transformation():
        return _trace(fun, examples)
    try:
        traced = _trace(fun, examples)
        if not _holds_other_precision(fun, examples, _host_constants(traced[0], traced[2])):
            return traced
        del traced
    except TypeError as error:
        if not ("32" in str(error) and "64" in str(error)):
            raise
    precision.drop_jax_caches()
    return _trace(fun, examples)


def _host_constants(closed: Any, reading: Reading) -> list[np.ndarray]:
    return [x for x in (*closed.consts, *reading.nested_constants) if isinstance(x, np.ndarray)]


def _holds_other_precision(
    fun: Callable[..., PyTree], examples: tuple[PyTree, ...], constants: list[np.ndarray]
) -> bool:
    if not precision.x64_enabled():
        return any(precision.is_wide(x.dtype) for x in constants)
    narrow = (np.float32, np.complex64, np.int32)
    suspects = {id(x) for x in constants if x.dtype in narrow and not _is_view(x)}
    if not suspects:
        return False
    # An array made inside `fun` is new on each trace; a remembered copy comes back.
    closed, _, reading = _trace(fun, examples)
    return any(id(x) in suspects for x in _host_constants(closed, reading))


def _is_view(constant: np.ndarray) -> bool:
    """Whether JAX's constant shares an array that someone else holds, or is its private copy."""
    private = np.empty(1)[:]
    return sys.getrefcount(constant.base) > sys.getrefcount(private.base)


def _derivative_fingerprints(
    staged: Staged, examples: tuple[PyTree, ...], order: int
) -> tuple[Any, ...]:
    def total(tree: PyTree) -> Any:
        leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum((jnp.sum(jnp.real(x)) for x in leaves), 0.0)

    def differentiate(fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return jax.grad(lambda *args: total(fun(*args)), argnums=1)

    def call(constants: tuple[Any, ...], *args: PyTree) -> PyTree:
        return Staged(constants, staged.program)(*args)

    derivative: Callable[..., PyTree] = call
    parts: list[Any] = []
    for _ in range(order):
        derivative = differentiate(derivative)
        try:
            closed, _, reading = _trace(derivative, (staged.constants, *examples))
        except (ValueError, TypeError, NotImplementedError):
            return (object(),)  # some rule has no reverse mode here: when in doubt, compile
        parts += [reading.fingerprint, *map(content, closed.consts)]
        if not reading.has_custom_derivative:
            break
    return tuple(parts)
