"""The precision of matrix products."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxgd._core import hardware
from jaxgd._core.staging import Staged


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A product in full precision. The CPU always gives that, but far more slowly if asked."""
    if jnp.result_type(a, b) == jnp.float64:
        return jnp.matmul(a, b, precision="default")
    return lax.platform_dependent(
        cpu=lambda: jnp.matmul(a, b, precision="default"),
        default=lambda: jnp.matmul(a, b, precision="highest"),
    )


def in_full_precision() -> contextlib.AbstractContextManager[Any]:
    """Trace products at "highest", unless the caller chose. NVIDIA cards otherwise keep 10 bits."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def plain_on_cpu(staged: Staged) -> Staged:
    """The same function, without the requests for full precision that would slow a CPU down."""
    if not hardware.of(hardware.default_device()).is_host:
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
