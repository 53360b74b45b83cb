"""Loaders whose batches are row numbers, and a run that tells which rows it was given."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax

import jaxgd

ROWS, SIZE = 64, 8
RULE = optax.sgd(0.1)


def loss(p, batch, state):
    """The state is the rows of the last 40 batches, so that equal states mean equal orders."""
    numbers, y = (batch["number"], batch["y"]) if isinstance(batch, dict) else batch
    return jnp.mean((p - y) ** 2), jnp.concatenate([state[1:], numbers[None].astype(state.dtype)])


def run(data, folder=None, **options):
    options = {"state": np.full((40, SIZE), -1), "checkpoint": folder} | options
    with warnings.catch_warnings(action="ignore", category=jaxgd.ConvergenceWarning):
        return jaxgd.train(loss, 0.0, data, RULE, **options)


def seen(result):
    """The row numbers of each step."""
    return result.state[-result.steps :]


def assert_same_run(a, b):
    assert (a.steps, a.params, a.value) == (b.steps, b.params, b.value)
    np.testing.assert_array_equal(a.state, b.state)


def batch(epoch, index, sign=1):
    numbers = np.arange(ROWS) * (2 * epoch + 1) % ROWS  # an order for each epoch
    return numbers[SIZE * index :][:SIZE], sign * numbers[SIZE * index :][:SIZE] / 8


class ByEpoch:
    """It has no state, and its order changes only through `set_epoch`."""

    def __init__(self):
        self.epoch, self.calls = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.calls.append(epoch)

    def __iter__(self):
        return (batch(self.epoch, index) for index in range(ROWS // SIZE))


class Stateful:
    """It keeps to the contract of `get_state` and `set_state`."""

    def __init__(self, sign=1):
        self.epoch, self.index, self.sign = 0, 0, sign

    def get_state(self):
        return self.epoch, self.index

    def set_state(self, state):
        self.epoch, self.index = state

    def __iter__(self):
        while self.index < ROWS // SIZE:
            self.index += 1
            yield batch(self.epoch, self.index - 1, self.sign)
        self.epoch, self.index = self.epoch + 1, 0
