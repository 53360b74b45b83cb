"""A pytree of parameters as one vector, and the first step of a rule that has no rate."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxgd._core.trees import PyTree

PROBE = 1e-3  # length of a first step, as a share of `distance_scale`


def scalar(value: ArrayLike, params: PyTree) -> jax.Array:
    """`value` in the dtype of a rule's own numbers: real, and never narrower than float32."""
    reals = (jnp.finfo(jnp.result_type(x)).dtype for x in jax.tree.leaves(params))
    return jnp.asarray(value, functools.reduce(jnp.promote_types, reals, jnp.dtype("float32")))


def inner(a: PyTree, b: PyTree) -> jax.Array:
    """The real inner product of two trees, summed in at least float32."""

    def widened(x: ArrayLike) -> jax.Array:
        return jnp.asarray(x, jnp.promote_types(jnp.result_type(x), jnp.float32))

    return jnp.real(optax.tree.vdot(jax.tree.map(widened, a), jax.tree.map(widened, b)))


def norm(a: PyTree) -> jax.Array:
    """The Euclidean norm of a tree."""
    square = inner(a, a)
    # The inner `where` keeps derivatives finite at zero, for gradients through a run.
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def ratio(top: jax.Array, bottom: jax.Array, otherwise: ArrayLike) -> jax.Array:
    """`top / bottom` where `bottom` is positive, and elsewhere `otherwise`."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)


def scaled(factor: ArrayLike, tree: PyTree) -> PyTree:
    """`factor * tree`, with each leaf keeping its dtype."""
    return jax.tree.map(lambda x: (factor * x).astype(jnp.result_type(x)), tree)


def distance_scale(params: PyTree) -> jax.Array:
    """A guess at the distance to a minimum, before anything is known of the objective."""
    return jnp.maximum(norm(params), 1)


def probe_rate(params: PyTree, grad_norm: jax.Array) -> jax.Array:
    """The rate of a short first step, whose only job is to measure the curvature."""
    return ratio(PROBE * distance_scale(params), grad_norm, 0)


def require(rule: str, **arguments: object) -> None:
    """Refuse a call of `update` that lacks what the rule needs."""
    if missing := [name for name, value in arguments.items() if value is None]:
        example = ", ".join(f"{name}={name}" for name in arguments)
        raise ValueError(
            f"{rule} needs {' and '.join(missing)}; call update(grads, state, {example})"
        )
