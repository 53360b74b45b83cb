"""Turn a function of jaxgd's into an executable that keeps none of its arguments alive."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxgd._core import call, hardware
from jaxgd._core.trees import Array, PyTree, Shaped, is_key
from jaxgd._jax import convolutions, tracing
from jaxgd._jax.xla_options import XlaOptions


class Executable(NamedTuple):
    """A compiled function from the leaves of its arguments to those of its result."""

    run: Callable[..., list[jax.Array]]
    out_structure: PyTreeDef


def lower(
    fun: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    static: Mapping[str, Hashable],
    donate: tuple[int, ...],
    cpu_options: XlaOptions,
) -> Callable[[], Executable]:
    """Trace and lower `fun(*args, **static)`, and return the function that has XLA compile it.

    Tracing reads this thread's settings, so only the function returned may run on another.
    """
    leaves, in_structure = jax.tree.flatten(args)
    packed_dtypes = {i: x.dtype for i, x in enumerate(leaves) if _is_packed(x)}
    # The structure of `args` holds the jaxprs of their staged functions. The executable may keep
    # `flat` alive, so `flat` reaches it only through this dict, from which it is then deleted.
    structures: dict[str, PyTreeDef] = {"in": in_structure}

    def unpacked(inputs: Sequence[Array]) -> list[Array]:
        return [x.astype(jnp.float32) if i in packed_dtypes else x for i, x in enumerate(inputs)]

    def flat(*given: jax.Array) -> list[jax.Array]:
        inputs = list(given)
        for i, dtype in packed_dtypes.items():
            inputs[i] = inputs[i].astype(dtype)
        result = fun(*jax.tree.unflatten(structures["in"], inputs), **static)
        outputs, structures["out"] = jax.tree.flatten(result)
        return outputs

    flat.__name__ = fun.__name__
    arg_of_leaf = [i for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    donated = [i for i, arg in enumerate(arg_of_leaf) if arg in donate and i not in packed_dtypes]
    with tracing.isolated(call.current()):  # the caller's derivative rules are traced here
        inputs = unpacked(leaves)
        traced = jax.jit(flat, donate_argnums=donated).trace(*inputs)
        if hardware.on_cpu(leaves) and convolutions.has_slow_convolution(traced.jaxpr):
            faster = convolutions.as_fast_function(traced.jaxpr)
            traced = jax.jit(faster, donate_argnums=donated).trace(*inputs)
        lowered = traced.lower()
    del structures["in"]
    options = dict(cpu_options) if cpu_options and hardware.on_cpu(leaves) else None

    def compile_() -> Executable:
        compiled = lowered.compile(options)
        if not packed_dtypes:
            return Executable(compiled, structures["out"])
        return Executable(lambda *inputs: compiled(*unpacked(inputs)), structures["out"])

    return compile_


def _is_packed(x: Shaped) -> bool:
    """Whether `x` is a 4-bit array whose layout an executable of this JAX would refuse."""
    if jax.__version_info__ >= (0, 11) or not isinstance(x, jax.Array) or is_key(x):
        return False
    return bool(jax.dtypes.itemsize_bits(x.dtype) < 8)
