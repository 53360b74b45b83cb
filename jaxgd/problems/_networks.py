"""Small neural networks in plain JAX. The suite gives each its name, budget and target."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd.problems import _data
from jaxgd.problems._problem import Problem

_Layers = dict[str, dict[str, jax.Array]]


def mlp(name: str, budget: int, target: float) -> Problem:
    """Tell three interleaved spirals apart."""

    def loss(layers: _Layers, batch: _data.Batch) -> jax.Array:
        points, arms = batch
        x = jax.nn.relu(_affine(layers["first"], points))
        x = jax.nn.relu(_affine(layers["second"], x))
        return _cross_entropy(_affine(layers["output"], x), arms)

    start = _initialiser(first=(2, 32), second=(32, 32), output=(32, 3))
    tables = _data.split(_data.spirals(4608, 3), 512)
    return Problem(
        loss,
        start,
        batch_size=32,
        validate_every=10,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def autoencoder(name: str, budget: int, target: float) -> Problem:
    """Pass images of 64 pixels through a code of 4 numbers."""

    def loss(layers: _Layers, batch: _data.Batch) -> jax.Array:
        (images,) = batch
        pixels = images.reshape(len(images), -1)
        code = _affine(layers["code"], jax.nn.relu(_affine(layers["encoder"], pixels)))
        copy = _affine(layers["output"], jax.nn.relu(_affine(layers["decoder"], code)))
        return 10 * jnp.mean((copy - pixels) ** 2)

    start = _initialiser(encoder=(64, 32), code=(32, 4), decoder=(4, 32), output=(32, 64))
    tables = _data.split(_data.strokes(4352, 1, noise=0.0)[:1], 256)
    return Problem(
        loss,
        start,
        batch_size=32,
        validate_every=20,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def convnet(name: str, budget: int, target: float) -> Problem:
    """Classify a stroke's angle in a noisy image, with two convolutions of 3 × 3."""

    def loss(layers: _Layers, batch: _data.Batch) -> jax.Array:
        images, angles = batch
        x = jax.nn.relu(_convolve(layers["first"], images[..., None], stride=1))
        x = jax.nn.relu(_convolve(layers["second"], x, stride=3))
        return _cross_entropy(_affine(layers["output"], x.mean((1, 2))), angles)

    start = _initialiser(first=(9, 8), second=(72, 16), output=(16, 6))
    tables = _data.split(_data.strokes(4352, 6, noise=0.1), 256)
    return Problem(
        loss,
        start,
        batch_size=32,
        validate_every=10,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def transformer(name: str, budget: int, target: float) -> Problem:
    """Sort digits by predicting each next one, with one causal block of two heads."""
    width, heads, length = 24, 2, _data.LENGTH
    positions = 2 * length - 1
    # Only the sorted half can be predicted, so only its places ask.
    visible = np.tri(positions, dtype=bool)[-length:]

    def loss(layers: _Layers, batch: _data.Batch) -> jax.Array:
        (digits,) = batch
        x = _affine(layers["digits"], jax.nn.one_hot(digits[:, :-1], _data.DIGITS, dtype="float32"))
        x += layers["places"]["weights"] + layers["places"]["bias"]
        seen, x = _normalised(x), x[:, -length:]
        q, k, v = (
            _affine(layers[part], rows).reshape(len(x), -1, heads, width // heads)
            for part, rows in (("query", seen[:, -length:]), ("key", seen), ("value", seen))
        )
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width // heads)
        attention = jax.nn.softmax(jnp.where(visible, logits, -1e9))
        x += _affine(layers["mix"], jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape))
        x += _affine(layers["down"], jax.nn.relu(_affine(layers["up"], _normalised(x))))
        return _cross_entropy(_affine(layers["output"], _normalised(x)), digits[:, length:])

    start = _initialiser(
        digits=(_data.DIGITS, width),
        places=(positions, width),
        **dict.fromkeys(("query", "key", "value", "mix"), (width, width)),
        up=(width, 2 * width),
        down=(2 * width, width),
        output=(width, _data.DIGITS),
    )
    tables = _data.split(_data.sorted_digits(4224), 128)
    return Problem(
        loss,
        start,
        batch_size=16,
        validate_every=10,
        name=name,
        budget=budget,
        target=target,
        **tables,
    )


def _initialiser(**shapes: tuple[int, int]) -> Callable[[jax.Array], _Layers]:
    """The function that draws layers of these shapes: LeCun's normal weights, and zero biases."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def start(key: jax.Array) -> _Layers:
        draws = np.split(np.asarray(jax.random.normal(key, (ends[-1],), jnp.float32)), ends[:-1])
        return {
            name: {
                "weights": jnp.asarray(x.reshape(inputs, outputs) / math.sqrt(inputs)),
                "bias": jnp.asarray(np.zeros(outputs, np.float32)),
            }
            for (name, (inputs, outputs)), x in zip(shapes.items(), draws, strict=True)
        }

    return start


def _affine(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    return x @ layer["weights"] + layer["bias"]


def _convolve(layer: dict[str, jax.Array], images: jax.Array, stride: int) -> jax.Array:
    """A 3 × 3 convolution, as a product with patches: it maps well, and Muon sees a matrix."""
    span = images.shape[1] - 2
    corners = itertools.product(range(3), repeat=2)
    patches = [images[:, i : i + span : stride, j : j + span : stride] for i, j in corners]
    return _affine(layer, jnp.concatenate(patches, axis=-1))


def _normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return optax.softmax_cross_entropy(logits, chosen).mean()
