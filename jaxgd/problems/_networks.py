"""Small neural networks in plain JAX. The suite gives each its name, budget and target."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.problems import _data
from jaxgd.problems._layers import Layers, affine, convolve, cross_entropy, initialiser, normalised
from jaxgd.problems._problem import Problem


def mlp(name: str, budget: int, target: float) -> Problem:
    """Tell three interleaved spirals apart."""

    def loss(layers: Layers, batch: _data.Batch) -> jax.Array:
        points, arms = batch
        x = jax.nn.relu(affine(layers["first"], points))
        x = jax.nn.relu(affine(layers["second"], x))
        return cross_entropy(affine(layers["output"], x), arms)

    start = initialiser(first=(2, 32), second=(32, 32), output=(32, 3))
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

    def loss(layers: Layers, batch: _data.Batch) -> jax.Array:
        (images,) = batch
        pixels = images.reshape(len(images), -1)
        code = affine(layers["code"], jax.nn.relu(affine(layers["encoder"], pixels)))
        copy = affine(layers["output"], jax.nn.relu(affine(layers["decoder"], code)))
        return 10 * jnp.mean((copy - pixels) ** 2)

    start = initialiser(encoder=(64, 32), code=(32, 4), decoder=(4, 32), output=(32, 64))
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

    def loss(layers: Layers, batch: _data.Batch) -> jax.Array:
        images, angles = batch
        x = jax.nn.relu(convolve(layers["first"], images[..., None], stride=1))
        x = jax.nn.relu(convolve(layers["second"], x, stride=3))
        return cross_entropy(affine(layers["output"], x.mean((1, 2))), angles)

    start = initialiser(first=(9, 8), second=(72, 16), output=(16, 6))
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

    def loss(layers: Layers, batch: _data.Batch) -> jax.Array:
        (digits,) = batch
        x = affine(layers["digits"], jax.nn.one_hot(digits[:, :-1], _data.DIGITS, dtype="float32"))
        x += layers["places"]["weights"] + layers["places"]["bias"]
        seen, x = normalised(x), x[:, -length:]
        q, k, v = (
            affine(layers[part], rows).reshape(len(x), -1, heads, width // heads)
            for part, rows in (("query", seen[:, -length:]), ("key", seen), ("value", seen))
        )
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width // heads)
        attention = jax.nn.softmax(jnp.where(visible, logits, -1e9))
        x += affine(layers["mix"], jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape))
        x += affine(layers["down"], jax.nn.relu(affine(layers["up"], normalised(x))))
        return cross_entropy(affine(layers["output"], normalised(x)), digits[:, length:])

    start = initialiser(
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
