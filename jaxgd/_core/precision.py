"""The precision rule: float64 is switched on for one call, never for the process."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import call, debugging, transfers
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import WIDE_DTYPES


def x64_enabled() -> bool:
    """Whether this thread has 64-bit types on."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_wide(dtype: np.dtype) -> bool:
    """Whether JAX narrows this dtype unless 64-bit types are on."""
    return dtype in WIDE_DTYPES


@contextlib.contextmanager
def scope(float64: bool) -> Iterator[None]:
    """The context of a public call, which allows 64-bit types in this thread if `float64`."""
    with (
        call.begin(join=under_transformation()) as this,
        jax.enable_x64(float64 or x64_enabled()),
        debugging.deferred(this),
        transfers.explicit(),
    ):
        yield


def to_device(path: str, array: ArrayLike) -> jax.Array:
    """Copy an array to the default device in the run's precision, refusing values that it loses."""
    if isinstance(array, jax.Array):
        return array
    check_unmasked(path, array)
    return jax.device_put(narrowed(path, np.asarray(array), copy=True))


def check_unmasked(path: str, array: ArrayLike) -> None:
    """Refuse an array with masked entries, since a conversion would show what lies beneath."""
    if np.ma.is_masked(array):
        raise ValueError(
            f"{path} has {np.ma.count_masked(array):,} missing (masked) values; fill or drop them"
        )


def narrowed(path: str, array: np.ndarray, copy: bool = False) -> np.ndarray:
    """Return `array` in the dtype that JAX would give it now, refusing values that overflow."""
    if array.dtype.kind in "OUSMm":
        raise TypeError(f"{path} must hold numbers, got dtype {array.dtype}")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=copy)
    if dtype.itemsize < array.dtype.itemsize:
        lost = result != array if dtype.kind in "iu" else np.isinf(result)
        if lost.any():
            lost &= np.isfinite(array)  # an infinity that was there before is no loss
        if lost.any():
            raise ValueError(
                f"{path} holds {array[lost].flat[0]}, which does not fit the {dtype} of this "
                "32-bit run. Rescale it, or give x0 as NumPy float64 to run in 64 bits."
            )
    return result
