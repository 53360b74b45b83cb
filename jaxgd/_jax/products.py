"""Matrix products and sums whose precision does not depend on the device."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxgd._core import hardware
from jaxgd._jax.staging import Staged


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
    """A GPU adds in no fixed order, which changes a sum of floats but not one of integers.

    Each term is three digits of a large base, so a cell of tiny terms keeps its precision too.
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
def _sum_of_tangents(cells: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _sum_of_integers(*primals, cells), _scattered(tangents[0], primals[1], cells)


def in_full_precision() -> contextlib.AbstractContextManager[Any]:
    """Trace products at "highest", unless the caller chose. NVIDIA cards otherwise keep 10 bits."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def plain_on_cpu(staged: Staged) -> Staged:
    """The same function, without the requests for full precision that would slow a CPU down."""
    if not hardware.on_cpu():
        return staged
    program = dataclasses.replace(staged.program, jaxpr=_plain(staged.program.jaxpr))
    return Staged(staged.constants, program)


def _plain(value: Any) -> Any:
    """A jaxpr, or an equation's parameter. What holds no such request stays the same object."""
    if isinstance(value, Jaxpr):
        equations = list(map(_plain, value.eqns))
        return value if _same(equations, value.eqns) else value.replace(eqns=equations)
    if isinstance(value, ClosedJaxpr):
        return (
            value if (inner := _plain(value.jaxpr)) is value.jaxpr else value.replace(jaxpr=inner)
        )
    if isinstance(value, JaxprEqn):
        params = {name: _plain(x) for name, x in value.params.items()}
        return (
            value if _same(params.values(), value.params.values()) else value.replace(params=params)
        )
    if type(value) is tuple and not _same(items := tuple(map(_plain, value)), value):
        return items
    return lax.Precision.DEFAULT if value is lax.Precision.HIGHEST else value


def _same(these: Iterable[Any], those: Iterable[Any]) -> bool:
    return all(map(operator.is_, these, those))
