"""Arrays of any dtype, PRNG keys among them, in the form that `storage` writes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import host_array, is_key


def pack(x: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Add `x` to `arrays`, and return the JSON from which `unpack` makes it again."""
    array, name = np.asarray(host_array(x), order="C"), str(len(arrays))
    entry: dict[str, Any] = {"array": name}
    if is_key(x):
        entry["key"] = str(jax.random.key_impl(x))
    elif array.dtype.kind not in "biuf" or array.dtype.isbuiltin != 1:
        entry |= {"dtype": array.dtype.name, "shape": array.shape}
        array = array.reshape(-1).view(np.uint8)
    arrays[name] = array
    return entry


def unpack(entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    array = arrays[entry["array"]]
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=entry["key"])
    if "dtype" in entry:
        return array.view(jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    return array
