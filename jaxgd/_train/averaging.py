"""The mean of the iterates: plain, or exponentially weighted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.trees import PyTree, at_least_float32

_PLAIN_UP_TO = 0.9999


@dataclasses.dataclass(frozen=True)
class Averaging:
    """`setting` is the whole number of first steps to leave out, or else the weights' decay.

    An average is a pair: the mean, and its rounding error. Without that error a float32 mean of
    very many terms would stop moving. A short memory does without, and saves a copy of the model.
    """

    setting: int | float

    def start(self, params: PyTree) -> tuple[PyTree, PyTree]:
        mean = jax.tree.map(at_least_float32, params)
        is_short = isinstance(self.setting, float) and self.setting <= _PLAIN_UP_TO
        return mean, None if is_short else jax.tree.map(jnp.zeros_like, mean)

    def extend(self, average: PyTree, point: PyTree, number: jax.Array) -> tuple[PyTree, PyTree]:
        """Take in the `point` that step `number` has reached."""
        mean, error = average
        is_first = number <= int(self.setting)

        def change(mean: jax.Array, x: jax.Array, error: jax.Array | None = None) -> jax.Array:
            step = (x - mean) / self._total_weight(number, jnp.finfo(mean.dtype).dtype)
            return step if error is None else step + error

        def lost(mean: jax.Array, change: jax.Array) -> jax.Array:
            return jnp.where(is_first, 0, change - ((mean + change) - mean))

        changes = jax.tree.map(change, mean, point, *(() if error is None else (error,)))
        moved = jax.tree.map(lambda a, b, x: jnp.where(is_first, x, a + b), mean, changes, point)
        return moved, None if error is None else jax.tree.map(lost, mean, changes)

    def _total_weight(self, number: jax.Array, dtype: np.dtype) -> jax.Array:
        """Of the iterates so far, where the newest weighs 1. The start weighs nothing."""
        if isinstance(self.setting, int):
            return jnp.maximum(number + 1 - self.setting, 1).astype(dtype)
        rate = float(np.log(self.setting))
        return jnp.expm1((number + 1).astype(dtype) * rate) / (self.setting - 1)
