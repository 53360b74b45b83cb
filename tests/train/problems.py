"""Small problems, and a plain NumPy loop to compare runs with."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._train.data.order import Order, seed_words


def regression(rows=103, columns=3, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    y = x @ np.arange(1.0, columns + 1) + 0.1 * rng.normal(size=rows)
    return x.astype(dtype), y.astype(dtype)


def squared_error(w, batch):
    x, y = batch
    return jnp.mean((x @ w - y) ** 2) / 2


def batches_of(rows, batch_size, steps, sampling="shuffle", seed=0):
    """The row numbers of each step."""
    order = Order(rows, batch_size, sampling)
    for step, indices in enumerate(order.indices(seed_words(seed), 0, steps)):
        is_short = order.short_size and (step + 1) % order.epoch_steps == 0
        yield indices[: order.short_size] if is_short else indices


def plain_sgd(data, rate, batches, start=None):
    """The iterates (the start first), losses and largest gradient entries of SGD in NumPy."""
    x, y = data
    path, losses, norms = [np.zeros(x.shape[1]) if start is None else start], [], []
    for rows in batches:
        error = x[rows] @ path[-1] - y[rows]
        grad = x[rows].T @ error / len(rows)
        losses.append(np.mean(error**2) / 2)
        norms.append(np.abs(grad).max())
        path.append(path[-1] - rate * grad)
    return np.array(path), np.array(losses), np.array(norms)


def untimed(history):
    """A history without its seconds, in which no two runs agree."""
    return dataclasses.replace(history, seconds=None)


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(x, y)
