"""Tell a traced value from a concrete one."""

import jax


def is_tracer(value: object) -> bool:
    """Whether `value` stands for an array inside `jit`, `vmap`, `grad` or the like."""
    return isinstance(value, jax.core.Tracer)
