"""Arrays of any dtype, and PRNG keys, in the few dtypes that safetensors has.

A complex array gains a last axis of (real, imaginary). Float8 and 4-bit numbers take a `uint8`
each. Any other dtype that safetensors lacks gains a last axis of its bytes. A key is its data.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import Array, host_array, is_key

Entry: TypeAlias = dict[str, Any]  # the JSON that names a packed array and says what it was

SAFETENSORS_DTYPES: dict[str, np.dtype] = {
    **{f"{x.upper()}{8 * size}": np.dtype(f"{x}{size}") for x in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(jnp.bfloat16),
    "BOOL": np.dtype(bool),
}


def stored_type(dtype: np.dtype) -> tuple[np.dtype, tuple[int, ...]]:
    """The dtype in which a file holds `dtype`, and the axes that it adds to the shape."""
    if dtype in SAFETENSORS_DTYPES.values():
        return dtype, ()
    if dtype in (np.complex64, np.complex128):
        return np.finfo(dtype).dtype, (2,)
    return np.dtype(np.uint8), () if dtype.itemsize == 1 else (dtype.itemsize,)


def encode(x: np.ndarray) -> np.ndarray:
    """A view of `x` in its `stored_type`."""
    stored, added_axes = stored_type(x.dtype)
    return (x[..., None] if added_axes else x).view(stored)


def decode(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The inverse of `encode`. A floating array is converted if `dtype` has another width."""
    expected, added_axes = stored_type(dtype)
    values = np.asarray(stored, expected).view(dtype)
    return values[..., 0] if added_axes else values


def pack(x: Array | complex, arrays: dict[str, np.ndarray]) -> Entry:
    """Add `x` to `arrays` under a new name, and return the JSON with which `unpack` rebuilds it."""
    array, name = np.asarray(host_array(x), order="C"), str(len(arrays))
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    arrays[name] = encode(array)
    if isinstance(x, jax.Array) and is_key(x):
        return {"array": name, "key": str(jax.random.key_impl(x))}
    if arrays[name].dtype != array.dtype:
        return {"array": name, "dtype": array.dtype.name, "shape": array.shape}
    return {"array": name}


def unpack(entry: Entry, arrays: dict[str, np.ndarray]) -> np.ndarray | jax.Array:
    """The array or the key for which `pack` returned `entry`."""
    array = arrays[entry["array"]]
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    if "dtype" in entry:
        return array.view(jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    return array
