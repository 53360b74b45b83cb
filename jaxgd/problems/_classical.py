"""Problems with no hidden layers. The suite gives each its name, budget and target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.problems import _data
from jaxgd.problems._problem import Problem


def quadratic(name: str, budget: int, target: float) -> Problem:
    """A quadratic of condition 10⁴, rotated so that no scaling of coordinates helps."""
    size = 64
    root = np.float32(np.geomspace(0.03, 3, size)[:, None] * _data.rotation(size))

    def objective(x: jax.Array) -> jax.Array:
        return jnp.sum((root @ (x - 0.05)) ** 2) / 2

    return Problem(
        objective, lambda key: 0.05 * _normal(key, size), name=name, budget=budget, target=target
    )


def valley(name: str, budget: int, target: float) -> Problem:
    """Eight of Rosenbrock's valleys, each from near its usual start, on the scale of weights."""

    def objective(point: jax.Array) -> jax.Array:
        x, y = 10 * point.reshape(2, 8)
        return jnp.mean(100 * (y - x**2) ** 2 + (1 - x) ** 2) / 1000

    usual = np.repeat(np.array([-1.2, 1], np.float32), 8)
    return Problem(
        objective,
        lambda key: (usual + 0.3 * _normal(key, 16)) / 10,
        name=name,
        budget=budget,
        target=target,
    )


def logistic(name: str, budget: int, target: float) -> Problem:
    """Logistic regression on 32 correlated features of unequal scales."""

    def loss(params: dict[str, jax.Array], batch: _data.Batch) -> jax.Array:
        features, labels = batch
        logits = features @ params["slopes"] + params["intercept"]
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    def start(key: jax.Array) -> dict[str, jax.Array]:
        return {"slopes": 0.01 * _normal(key, 32), "intercept": jnp.zeros((), jnp.float32)}

    tables = _data.split(_data.labelled_rows(2**14, 32), 1024)
    return Problem(
        loss,
        start,
        batch_size=64,
        validate_every=10,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def factorisation(name: str, budget: int, target: float) -> Problem:
    """Complete a matrix of rank 4 from half of its entries, with factors of rank 6."""
    shape = 64, 48

    def loss(factors: tuple[jax.Array, ...], batch: _data.Batch) -> jax.Array:
        (left, right), (i, j, entry) = factors, batch
        return jnp.mean((jnp.sum(left[i] * right[j], axis=1) - entry) ** 2)

    def start(key: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jnp.split(0.1 * _normal(key, sum(shape), 6), shape[:1]))

    tables = _data.split(_data.matrix_entries(shape, 4, 2048), 512)
    return Problem(
        loss,
        start,
        batch_size=64,
        validate_every=20,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def _normal(key: jax.Array, *shape: int) -> jax.Array:
    return jax.random.normal(key, shape, jnp.float32)
