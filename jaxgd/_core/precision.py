"""The precision rule: float64 is switched on for one call, never for the process."""

import contextlib
import contextvars
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

_traced_in_scope: contextvars.ContextVar[list[weakref.ref] | None] = contextvars.ContextVar(
    "traced_in_scope", default=None
)


def under_transformation() -> bool:
    """Whether the caller is being traced by `jit`, `vmap`, `grad` or the like."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != get_opaque_trace_state())


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def is_wide(dtype: Any) -> bool:
    """Whether JAX narrows this dtype unless 64-bit types are on."""
    return dtype in (np.float64, np.complex128, np.int64, np.uint64)


@contextlib.contextmanager
def scope(float64: bool) -> Iterator[None]:
    """Allow 64-bit types in this thread, if `float64`; otherwise keep the ambient setting.

    Do the work in a function called from the `with` block, so that what it traced is gone by the
    time the block ends.
    """
    if not float64 or x64_enabled():
        yield
        return
    traced: list[weakref.ref] = []
    token = _traced_in_scope.set(traced)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _traced_in_scope.reset(token)
        _forget(traced)


def note_traced(arrays: Iterable[np.ndarray]) -> None:
    """Record JAX's 64-bit views of a caller's arrays, which must not outlive the scope."""
    if (traced := _traced_in_scope.get()) is not None:
        traced.extend(map(weakref.ref, arrays))


def _forget(views: list[weakref.ref]) -> None:
    # JAX reuses a live view at any precision, which would break the caller's next float32 trace.
    # A view survives when one of the caller's own jitted functions has cached it.
    for release in (lambda: gc.collect(1), gc.collect, drop_jax_caches):
        if all(view() is None for view in views):
            return
        release()


def drop_jax_caches() -> None:
    jax.clear_caches()
    gc.collect()


def to_device(path: str, array: Any) -> jax.Array:
    """Copy an array to the default device in the run's precision, refusing values that it loses."""
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(narrowed(path, np.asarray(array), copy=True))


def narrowed(path: str, array: np.ndarray, copy: bool = False) -> np.ndarray:
    """`array` in the dtype that JAX gives it under the current setting."""
    if array.dtype.kind in "OUSMm":
        raise TypeError(f"{path} must hold numbers, got dtype {array.dtype}")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=copy)
    if dtype.itemsize < array.dtype.itemsize:
        lost = result != array if dtype.kind in "iu" else np.isinf(result)
        if lost.any() and (lost := lost & np.isfinite(array)).any():
            raise ValueError(
                f"{path} holds {array[lost].flat[0]}, which does not fit the {dtype} of this "
                "32-bit run. Rescale it, or give x0 as NumPy float64 to run in 64 bits."
            )
    return result
