"""Tell traced values and traced code from concrete ones.

This is the one module outside `_jax` that uses `jax.core`, since the checks of input need it.
"""

import contextlib

import jax
from jax.extend.core import get_opaque_trace_state


def is_tracer(value: object) -> bool:
    """Whether `value` stands for an array inside `jit`, `vmap`, `grad` or the like."""
    return isinstance(value, jax.core.Tracer)


def under_transformation() -> bool:
    """Whether the caller is being traced by `jit`, `vmap`, `grad` or the like."""
    current = get_opaque_trace_state()
    with outside_transformations():
        return bool(current != get_opaque_trace_state())


def outside_transformations() -> contextlib.AbstractContextManager[None]:
    """A context in which operations on concrete arrays are computed at once, even under `jit`."""
    return jax.core.eval_context()
