"""Matrix products and sums whose precision does not depend on the device."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core import hardware


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A product in full precision. The CPU always gives that, but far more slowly if asked."""
    if jnp.result_type(a, b) == jnp.float64:
        return jnp.matmul(a, b, precision="default")
    return lax.platform_dependent(
        cpu=lambda: jnp.matmul(a, b, precision="default"),
        default=lambda: jnp.matmul(a, b, precision="highest"),
    )


def sum_by_cell(terms: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
    """`segment_sum`, which gives the same bits each time. It needs 64-bit types to be on."""
    if hardware.on_cpu():
        return _scattered(terms, cell, cells)
    return _sum_of_integers(terms, cell, cells)


def _scattered(terms: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
    return jax.ops.segment_sum(terms, cell, cells, mode="promise_in_bounds")


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_of_integers(terms: jax.Array, cell: jax.Array, cells: int) -> jax.Array:
    """Sum the terms of each cell as integers.

    A GPU adds in no fixed order, which changes a sum of floats but not one of integers. Each
    term is three digits of a large base, so a cell of tiny terms keeps its precision too.
    """
    base = 2.0 ** (62 - len(terms).bit_length())
    largest = jnp.abs(terms).max(0, initial=0).astype(float)
    unit = jnp.ldexp(1.0, jnp.frexp(largest)[1])
    rest, digits = terms / unit, []
    for _ in range(3):
        digits.append(jnp.round(rest * base))
        rest = rest * base - digits[-1]
    high, middle, low = _scattered(jnp.stack(digits, 1).astype(int), cell, cells).swapaxes(0, 1)
    total = ((low / base + middle) / base + high) / base * unit
    return jnp.where(jnp.isfinite(largest), total, jnp.nan).astype(terms.dtype)


@_sum_of_integers.defjvp
def _sum_of_tangents(
    cells: int, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (terms, cell), (tangent, _) = primals, tangents
    return _sum_of_integers(terms, cell, cells), _scattered(tangent, cell, cells)


def in_full_precision() -> contextlib.AbstractContextManager[None]:
    """A context that traces an accelerator's products at "highest", unless the caller chose.

    NVIDIA cards otherwise keep 10 bits. A CPU keeps them all, and would only be slowed by asking.
    """
    if hardware.on_cpu():
        return contextlib.nullcontext()
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")
