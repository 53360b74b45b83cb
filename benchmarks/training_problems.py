"""Data and losses of the stochastic workloads."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax


def line_data(rows):
    x = np.random.default_rng(0).uniform(1, 100, rows)
    return x, 5 + 4 * x


def line_loss(line, batch):
    x, y = batch
    return jnp.mean((line[0] + line[1] * x - y) ** 2) / 2


def logistic_data(rows, columns, seed=0):
    weights = np.random.default_rng(99).standard_normal(columns, np.float32) / columns**0.5
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, columns), np.float32)
    return x, (x @ (2 * weights) > rng.logistic(size=rows)).astype(np.float32)


def logistic_loss(w, batch):
    x, y = batch
    return optax.sigmoid_binary_cross_entropy(x @ w, y).mean()


def classes_data(rows, columns, classes=10):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), np.float32)
    return x, (x @ rng.standard_normal((columns, classes), np.float32)).argmax(1).astype(np.int32)


def mlp_start(widths):
    rng = np.random.default_rng(1)
    return [
        (jnp.float32(rng.normal(0, inputs**-0.5, (inputs, outputs))), jnp.zeros(outputs))
        for inputs, outputs in itertools.pairwise(widths)
    ]


def mlp_loss(layers, batch):
    x, y = batch
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    logits = x @ layers[-1][0] + layers[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def residual_loss(layers, batch):
    x, y = batch
    for weights, bias in layers:
        x += jnp.tanh(x @ weights + bias)
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def equally_good(loss, start, data, share=0.03):
    """Contenders shuffle differently, so they agree if they gain the same share of the loss."""
    sample = [x[:8192] for x in data]

    def agree(ours, theirs):
        first, our_loss, their_loss = (float(loss(x, sample)) for x in (start, ours, theirs))
        return our_loss < first and abs(our_loss - their_loss) <= share * (first - our_loss)

    return agree
