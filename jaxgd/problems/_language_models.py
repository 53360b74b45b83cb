"""Four models of a novel's text. `realistic` gives each its name, budget and target."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.problems import _real_data
from jaxgd.problems._data import Batch, split
from jaxgd.problems._layers import Layers, affine, cross_entropy, initialiser, normalised
from jaxgd.problems._task import Task

_LENGTH = 32  # the characters that a model reads


def transformer() -> Task:
    """Predict each next character, with two causal blocks of four heads."""
    width, heads, depth = 64, 4, 2
    (text,) = _real_data.characters(_LENGTH + 1)
    letters, visible = int(text.max()) + 1, np.tri(_LENGTH, dtype=bool)

    def attend(layers: Layers, block: int, x: jax.Array) -> jax.Array:
        query, key, value = (
            affine(layers[f"{part}_{block}"], x).reshape(*x.shape[:2], heads, -1)
            for part in ("query", "key", "value")
        )
        logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(width // heads)
        attention = jax.nn.softmax(jnp.where(visible, logits, -1e9))
        seen = jnp.einsum("bhqk,bkhd->bqhd", attention, value)
        return affine(layers[f"mix_{block}"], seen.reshape(x.shape))

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        (rows,) = batch
        x = layers["letters"]["weights"][rows[:, :-1]] + layers["places"]["weights"]
        for block in range(depth):
            x += attend(layers, block, normalised(x))
            hidden = jax.nn.relu(affine(layers[f"up_{block}"], normalised(x)))
            x += affine(layers[f"down_{block}"], hidden)
        return cross_entropy(affine(layers["output"], normalised(x)), rows[:, 1:])

    in_block = dict.fromkeys(("query", "key", "value", "mix"), (width, width))
    in_block |= {"up": (width, 4 * width), "down": (4 * width, width)}
    start = initialiser(
        letters=(letters, width),
        places=(_LENGTH, width),
        **{f"{part}_{i}": shape for i in range(depth) for part, shape in in_block.items()},
        output=(width, letters),
    )
    return Task(loss, start, batch_size=32, **split((text,), 512))


def gru() -> Task:
    """Predict each next character with a gated recurrent unit."""
    width, embedding = 96, 32
    (text,) = _real_data.characters(_LENGTH + 1)
    letters = int(text.max()) + 1

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        def read(hidden: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
            new, old = (jnp.split(x, 3, -1) for x in (inputs, affine(layers["recur"], hidden)))
            reset, keep = (jax.nn.sigmoid(new[gate] + old[gate]) for gate in (0, 1))
            hidden = keep * hidden + (1 - keep) * jnp.tanh(new[2] + reset * old[2])
            return hidden, hidden

        columns = batch[0].T
        inputs = affine(layers["read"], layers["letters"]["weights"][columns[:-1]])
        _, states = jax.lax.scan(read, jnp.zeros_like(inputs[0, :, :width]), inputs)
        return cross_entropy(affine(layers["output"], states), columns[1:])

    start = initialiser(
        letters=(letters, embedding),
        read=(embedding, 3 * width),
        recur=(width, 3 * width),
        output=(width, letters),
    )
    return Task(loss, start, batch_size=32, **split((text,), 512))


def wavenet() -> Task:
    """Predict each next character with gated causal convolutions, as in WaveNet."""
    width, dilations = 64, (1, 2, 4, 8)
    (text,) = _real_data.characters(_LENGTH + 1)
    letters = int(text.max()) + 1

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        (rows,) = batch
        x = layers["letters"]["weights"][rows[:, :-1]]
        for lag in dilations:
            now = normalised(x)
            earlier = jnp.pad(now[:, :-lag], ((0, 0), (lag, 0), (0, 0)))
            both = affine(layers[f"filter_{lag}"], jnp.concatenate([earlier, now], axis=-1))
            signal, gate = jnp.split(both, 2, axis=-1)
            x += affine(layers[f"mix_{lag}"], jnp.tanh(signal) * jax.nn.sigmoid(gate))
        return cross_entropy(affine(layers["output"], normalised(x)), rows[:, 1:])

    start = initialiser(
        letters=(letters, width),
        **{f"filter_{lag}": (2 * width, 2 * width) for lag in dilations},
        **{f"mix_{lag}": (width, width) for lag in dilations},
        output=(width, letters),
    )
    return Task(loss, start, batch_size=32, **split((text,), 512))


def word_model() -> Task:
    """Predict a word from the vectors of the three before it, as in Bengio and others (2003)."""
    vocabulary, context, embedding, width = 1200, 3, 24, 48

    def loss(layers: Layers, batch: Batch) -> jax.Array:
        (words,) = batch
        vectors = layers["words"]["weights"][words[:, :-1]].reshape(len(words), -1)
        hidden = jnp.tanh(affine(layers["hidden"], vectors))
        return cross_entropy(affine(layers["output"], hidden), words[:, -1])

    start = initialiser(
        words=(vocabulary, embedding),
        hidden=(context * embedding, width),
        output=(width, vocabulary),
    )
    tables = split(_real_data.phrases(context + 1, vocabulary), 8000)
    return Task(loss, start, batch_size=256, **tables)
