"""Derivatives for a function that reverse mode refuses, such as one with a `while_loop`."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._jax.jaxprs import all_equations
from jaxgd._jax.staging import Staged

BATCH = 16  # directions pushed forward together


def refuses_reverse_mode(staged: Staged, params: PyTree) -> bool:
    """Whether `jax.grad` fails on the first item of the pair that `staged(params)` gives."""
    if not any(x.primitive.name == "while" for x in all_equations(staged.program.jaxpr)):
        return False
    try:
        jax.eval_shape(jax.grad(lambda params: jnp.sum(staged(params)[0])), params)
    except ValueError:
        return True
    return False


def by_forward_mode(staged: Callable[[PyTree], PyTree], params: PyTree) -> tuple[jax.Array, PyTree]:
    """`staged(params)`, in a form that both modes can differentiate. `staged` is a pytree.

    A derivative costs one evaluation for each entry of the inputs.
    """
    inputs, structure = jax.tree.flatten((staged, params))

    def call(*inputs: jax.Array) -> tuple[jax.Array, PyTree]:
        staged, params = jax.tree.unflatten(structure, inputs)
        return staged(params)

    aux = call(*lax.stop_gradient(inputs))[1]
    return _through_jacobian(lambda *inputs: call(*inputs)[0])(*inputs), aux


def _through_jacobian(fun: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`fun`, whose derivative is a product with its whole Jacobian, and so can be transposed.

    The Jacobian is wrapped in the same way, for higher derivatives.
    """
    wrapped = jax.custom_jvp(fun)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(
        inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        output = wrapped(*inputs)
        change = jnp.zeros_like(output)
        for index, tangent in enumerate(tangents):
            if is_inexact(tangent):  # not a symbolic zero
                rows = _through_jacobian(functools.partial(_jacobian, fun, index))(*inputs)
                change += jnp.tensordot(_real_entries(tangent), rows, 1).astype(output.dtype)
        return output, change

    return wrapped


def _jacobian(fun: Callable[..., jax.Array], index: int, *inputs: jax.Array) -> jax.Array:
    """The derivative along each real entry of one input."""
    x = jnp.asarray(inputs[index])

    def of_one_input(x: jax.Array) -> jax.Array:
        return fun(*inputs[:index], x, *inputs[index + 1 :])

    def along(entry: jax.Array) -> jax.Array:
        direction = (jnp.arange(x.size) == entry % x.size).astype(x.dtype).reshape(x.shape)
        if jnp.iscomplexobj(x):
            direction *= jnp.where(entry < x.size, 1, 1j).astype(x.dtype)
        return jax.jvp(of_one_input, (x,), (direction,))[1]

    entries = jnp.arange(_real_entries(x).size)
    if len(entries) <= BATCH:
        return jax.vmap(along)(entries)
    return lax.map(along, entries, batch_size=BATCH)


def _real_entries(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x.real.ravel(), x.imag.ravel()]) if jnp.iscomplexobj(x) else x.ravel()
