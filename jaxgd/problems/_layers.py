"""The layers of the built-in networks, in plain JAX."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

Layers = dict[str, dict[str, jax.Array]]


def initialiser(**shapes: tuple[int, int]) -> Callable[[jax.Array], Layers]:
    """The function that draws layers of these shapes: LeCun's normal weights, and zero biases."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def start(key: jax.Array) -> Layers:
        draws = np.split(np.asarray(jax.random.normal(key, (ends[-1],), jnp.float32)), ends[:-1])
        return {
            name: {
                "weights": jnp.asarray(x.reshape(inputs, outputs) / math.sqrt(inputs)),
                "bias": jnp.asarray(np.zeros(outputs, np.float32)),
            }
            for (name, (inputs, outputs)), x in zip(shapes.items(), draws, strict=True)
        }

    return start


def affine(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """A dense layer on the last axis."""
    return x @ layer["weights"] + layer["bias"]


def convolve(layer: dict[str, jax.Array], images: jax.Array, stride: int) -> jax.Array:
    """A 3 × 3 convolution, as a product with patches: it maps well, and Muon sees a matrix."""
    span = images.shape[1] - 2
    corners = itertools.product(range(3), repeat=2)
    patches = [images[:, i : i + span : stride, j : j + span : stride] for i, j in corners]
    return affine(layer, jnp.concatenate(patches, axis=-1))


def normalised(x: jax.Array) -> jax.Array:
    """`x` with a root mean square of 1 along its last axis."""
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The mean loss of a softmax."""
    chosen = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return optax.softmax_cross_entropy(logits, chosen).mean()
