"""Derivatives for a function that reverse mode refuses, such as one with a `while_loop`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._jax.staging import Staged

BATCH = 16  # directions pushed forward together


def refuses_reverse_mode(staged: Staged, params: PyTree) -> bool:
    """`staged(params)` gives a pair, whose first item is the one to differentiate."""
    if not _has_while_loop(staged.program.jaxpr):
        return False
    try:
        jax.eval_shape(jax.grad(lambda params: jnp.sum(staged(params)[0])), params)
    except ValueError:
        return True
    return False


def by_forward_mode(staged: Staged, params: PyTree) -> tuple[jax.Array, PyTree]:
    """`staged(params)`, in a form that both modes pass, for one evaluation an input."""
    inputs, structure = jax.tree.flatten((staged, params))

    def call(*inputs: Any) -> tuple[jax.Array, PyTree]:
        staged, params = jax.tree.unflatten(structure, inputs)
        return staged(params)

    aux = call(*lax.stop_gradient(inputs))[1]
    return _through_jacobian(lambda *inputs: call(*inputs)[0])(*inputs), aux


def _through_jacobian(fun: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A derivative is then a product with the whole Jacobian, which is wrapped in the same way."""
    wrapped = jax.custom_jvp(fun)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(inputs: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        output = wrapped(*inputs)
        change = jnp.zeros_like(output)
        for index, tangent in enumerate(tangents):
            if is_inexact(tangent):  # not a symbolic zero
                rows = _through_jacobian(functools.partial(_jacobian, fun, index))(*inputs)
                change += jnp.tensordot(_real_entries(tangent), rows, 1).astype(output.dtype)
        return output, change

    return wrapped


def _jacobian(fun: Callable[..., jax.Array], index: int, *inputs: Any) -> jax.Array:
    """The derivative along each real entry of one input."""
    x = jnp.asarray(inputs[index])

    def along(entry: jax.Array) -> jax.Array:
        direction = (jnp.arange(x.size) == entry % x.size).astype(x.dtype).reshape(x.shape)
        if jnp.iscomplexobj(x):
            direction *= jnp.where(entry < x.size, 1, 1j).astype(x.dtype)
        moved = lambda x: fun(*inputs[:index], x, *inputs[index + 1 :])  # noqa: E731
        return jax.jvp(moved, (x,), (direction,))[1]

    entries = jnp.arange(_real_entries(x).size)
    return (
        jax.vmap(along)(entries)
        if len(entries) <= BATCH
        else lax.map(along, entries, batch_size=BATCH)
    )


def _real_entries(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x.real.ravel(), x.imag.ravel()]) if jnp.iscomplexobj(x) else x.ravel()


def _has_while_loop(jaxpr: Any) -> bool:
    return any(
        equation.primitive.name == "while"
        or any(map(_has_while_loop, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
