"""Models of images, maps, patients and a fluid. `realistic` gives each its budget and target."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.problems import _real_data
from jaxgd.problems._data import Batch, split
from jaxgd.problems._layers import Layers, affine, convolve, cross_entropy, initialiser
from jaxgd.problems._task import Task


def convnet() -> Task:
    """Read a handwritten digit wherever it lies, with three convolutions of 3 × 3."""
    copies = 12

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        x, labels = batch
        for name, stride in (("first", 2), ("second", 1), ("third", 1)):
            x = jax.nn.relu(convolve(layers[name], x, stride))
        return cross_entropy(affine(layers["output"], x.mean((1, 2))), labels)

    start = initialiser(first=(9, 16), second=(9 * 16, 24), third=(9 * 24, 48), output=(48, 10))
    tables = split(_real_data.moved_digits(copies), 512 * copies)
    return Task(loss, start, batch_size=96, **tables)


def autoencoder() -> Task:
    """Redraw a handwritten digit from a code of 12 numbers, with two hidden layers on each side."""
    copies, pixels = 24, _real_data.CANVAS**2
    widths = (pixels, 128, 64, 12, 64, 128, pixels)
    shapes = {f"layer_{i}": shape for i, shape in enumerate(itertools.pairwise(widths))}
    linear = ("layer_2", "layer_5")  # the code and the output

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        (images,) = (x,) = batch
        for name in shapes:
            x = affine(layers[name], x)
            x = x if name in linear else jax.nn.silu(x)
        return jnp.mean((x - images) ** 2)

    images, _ = _real_data.moved_digits(copies)
    tables = split((images.reshape(-1, pixels),), 256 * copies)
    return Task(loss, initialiser(**shapes), batch_size=512, **tables)


def burgers() -> Task:
    """Solve Burgers' equation u_t + u u_x = 0.03 u_xx with a physics-informed network.

    At first u = -sin(πx), and u = 0 at x = ±1. A row is a random place and time.
    """
    width, hidden = 48, ("first", "second", "third")

    def speed(layers: Layers, x: jax.Array, t: jax.Array) -> jax.Array:
        features = jnp.stack([x, 2 * t - 1], axis=-1)
        for name in hidden:
            features = jnp.tanh(affine(layers[name], features))
        return affine(layers["output"], features)[:, 0]

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        x, t = batch
        ones = jnp.ones_like(x)

        def with_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.jvp(lambda x: speed(layers, x, t), (x,), (ones,))

        (u, u_x), (_, u_xx) = jax.jvp(with_slope, (x,), (ones,))
        _, u_t = jax.jvp(lambda t: speed(layers, x, t), (t,), (ones,))
        at_first = speed(layers, x, 0 * t) + jnp.sin(math.pi * x)
        at_ends = speed(layers, jnp.sign(x), t)
        return jnp.mean((u_t + u * u_x - 0.03 * u_xx) ** 2 + at_first**2 + at_ends**2)

    square = (width, width)
    start = initialiser(first=(2, width), second=square, third=square, output=(width, 1))
    x, t = np.random.RandomState(2).uniform(size=(2, 104_096))
    return Task(loss, start, batch_size=384, **split((2 * x - 1, t), 4096))


def completion() -> Task:
    """Fill the gaps of an elevation map with a matrix of rank 48, whose factors start near zero."""
    rank, entries = 48, _real_data.elevations()
    shapes = {"rows": (entries[0].max() + 1, rank), "columns": (entries[1].max() + 1, rank)}

    def loss(factors: dict[str, jax.Array], batch: Batch) -> jax.Array:
        rows, columns, heights = batch
        fitted = jnp.sum(factors["rows"][rows] * factors["columns"][columns], axis=-1)
        return jnp.mean((fitted - heights) ** 2)

    def start(key: jax.Array) -> dict[str, jax.Array]:
        keys = jax.random.split(key)
        return {
            name: 1e-3 * jax.random.normal(key, shape, jnp.float32)
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }

    return Task(loss, start, batch_size=8192, **split(entries, 8192))


def few_rows() -> Task:
    """Predict the progress of diabetes from 300 patients, with a network that soon overfits."""
    width = 256

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        x, progress = batch
        for name in ("first", "second"):
            x = jax.nn.relu(affine(layers[name], x))
        return jnp.mean((affine(layers["output"], x)[:, 0] - progress) ** 2)

    start = initialiser(first=(10, width), second=(width, width), output=(width, 1))
    return Task(loss, start, batch_size=100, **split(_real_data.patients(), 142))


def photograph() -> Task:
    """Give a pixel's colour from its place, through random Fourier features and three layers."""
    width, hidden = 96, ("first", "second", "third")
    frequencies = np.float32(12 * np.random.RandomState(3).normal(size=(2, width // 2)))

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        places, colours = batch
        angles = places @ frequencies
        x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
        for name in hidden:
            x = jax.nn.relu(affine(layers[name], x))
        return jnp.mean((affine(layers["output"], x) - colours) ** 2)

    start = initialiser(**dict.fromkeys(hidden, (width, width)), output=(width, 3))
    return Task(loss, start, batch_size=1024, **split(_real_data.pixels(), 8192))
