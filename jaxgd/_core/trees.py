"""Arithmetic on pytrees of arrays."""

import dataclasses
import functools
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgd._core import hardware

PyTree: TypeAlias = Any
Array: TypeAlias = jax.Array | np.ndarray | np.generic  # on a device or on the host
Shaped: TypeAlias = Array | jax.ShapeDtypeStruct  # anything with a shape and a dtype

WIDE_DTYPES = (np.float64, np.complex128, np.int64, np.uint64)
_MAX_IN_LAST_REDUCTION = 2**13  # numbers of each leaf, on an accelerator
_MAX_SKIPS_NAN = jax.__version_info__ < (0, 12, 2)  # on a CPU, among 4,096 numbers or more


def static() -> Any:
    """A dataclass field that is part of the compiled program rather than an input of it."""
    return dataclasses.field(metadata={"static": True})


def is_array(x: object) -> TypeGuard[Array]:
    """Whether `x` is an array of JAX's or NumPy's, or a NumPy scalar."""
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_inexact(x: object) -> bool:
    """Whether `x` is a floating or complex array."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def named_leaves(tree: PyTree, name: str) -> list[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `data['x']`."""
    return [(name + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


def total_bytes(tree: PyTree) -> int:
    """The size of a tree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def shapes_of(tree: PyTree) -> PyTree:
    """The tree with a `jax.ShapeDtypeStruct` in place of each array."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def unsharded(x: jax.Array) -> jax.Array:
    """Put all of `x` on each device. QR or an outer product refuses a split on an explicit axis."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def in_half_precision(tree: PyTree) -> bool:
    """Whether any leaf of a floating tree has fewer than 32 bits."""
    return any(jnp.finfo(x.dtype).bits < 32 for x in jax.tree.leaves(tree))


def max_abs(tree: PyTree) -> jax.Array:
    """The largest magnitude of any entry; NaN if any entry is NaN.

    Each reduction costs a kernel and its compilation, so leaves of one shape share one.
    """
    by_shape: dict[tuple[tuple[int, ...], np.dtype], list[jax.Array]] = {}
    for x in jax.tree.leaves(tree):
        by_shape.setdefault((jnp.shape(x), jnp.result_type(x)), []).append(jnp.abs(x))
    merged = [functools.reduce(jnp.maximum, sizes) for sizes in by_shape.values()]
    if hardware.on_cpu():
        return functools.reduce(jnp.maximum, map(_largest_on_cpu, merged))
    # A reduction of rows joins the kernel that makes them, and then all share the last.
    vectors = list(map(_row_maxima, merged))
    length = max(map(len, vectors))
    padded = (jnp.pad(x, (0, length - len(x))) for x in vectors)
    return jnp.max(functools.reduce(jnp.maximum, padded), initial=0)


def _largest_on_cpu(sizes: jax.Array) -> jax.Array:
    largest = jnp.max(sizes, initial=0)
    if not _MAX_SKIPS_NAN:
        return largest
    return jnp.where(jnp.isnan(jnp.sum(sizes, dtype=jnp.float32)), jnp.nan, largest)


def _row_maxima(x: jax.Array) -> jax.Array:
    """Reduce trailing axes until few numbers are left, and return those as a vector."""
    return _row_maxima(x.max(-1)) if x.size > _MAX_IN_LAST_REDUCTION else x.ravel()


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no floating leaf holds NaN or infinity."""
    checks = [jnp.all(jnp.isfinite(x)) for x in jax.tree.leaves(tree) if is_inexact(x)]
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))


def select(condition: ArrayLike, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where`, leaf by leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def conjugate(tree: PyTree) -> PyTree:
    """Turn JAX's gradient into the direction of steepest ascent, for complex leaves too."""
    return jax.tree.map(lambda x: jnp.conj(x) if jnp.iscomplexobj(x) else x, tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """Give each leaf the dtype of its counterpart, so that a loop's carry keeps its type."""
    return jax.tree.map(lambda x, y: x.astype(y.dtype) if _needs_cast(x, y) else x, tree, like)


def _needs_cast(x: Array, like: Shaped) -> bool:
    return x.dtype != like.dtype or getattr(x, "weak_type", False)


def strongly_typed(tree: PyTree) -> PyTree:
    """Make every leaf an array with a fixed dtype, as a loop's carry must be."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return cast_like(arrays, arrays)


def to_numpy(tree: PyTree) -> PyTree:
    """Copy JAX arrays to the host; 0-d ones become NumPy scalars, and PRNG keys are kept."""

    def convert(x: object) -> object:
        if isinstance(x, jax.Array) and not is_key(x):
            return np.array(x)[()]
        return x

    return jax.tree.map(convert, tree)


def host_array(x: Array | complex) -> np.ndarray:
    """Convert an array or a number to NumPy. A PRNG key gives its data."""
    return np.asarray(jax.random.key_data(x) if is_key(x) else x)


def is_key(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is a typed PRNG key, or an array of them."""
    return isinstance(x, jax.Array) and is_key_dtype(x.dtype)


def is_key_dtype(dtype: DTypeLike) -> bool:
    """Whether this is the dtype of a typed PRNG key."""
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def at_least_float32(x: jax.Array) -> jax.Array:
    """Promote half precision and integers to float32, and keep any wider dtype."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
