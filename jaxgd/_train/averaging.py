"""The mean of the iterates: plain, or exponentially weighted."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.trees import PyTree, at_least_float32, is_inexact

# Up to this decay, rounding holds a float32 mean back by at most 6 parts in a million.
_UNCOMPENSATED_DECAY = 0.99


class RunningMean(NamedTuple):
    """A mean, and the rounding error that is carried to its next update (Kahan summation).

    Without that error a float32 mean of many terms would stop moving. A mean with a short memory
    has `None`, and so saves a copy of the model.
    """

    mean: PyTree
    error: PyTree


@dataclasses.dataclass(frozen=True)
class Averaging:
    """How iterates are averaged: `setting` is a number of first steps to leave out, or a decay."""

    setting: int | float

    @classmethod
    def of(cls, average: bool | int | float) -> "Averaging | None":
        """From the caller's `average`."""
        if isinstance(average, bool | np.bool_):
            return cls(0) if average else None
        if isinstance(average, float | np.floating) and not (average > 1 and average % 1 == 0):
            return cls(checks.number_between("average, as a decay,", average, 0, 1))
        return cls(checks.count("average", average))

    @property
    def skipped_steps(self) -> int:
        return self.setting if isinstance(self.setting, int) else 0

    def start(self, tree: PyTree) -> RunningMean:
        """The mean before any step."""
        mean = jax.tree.map(at_least_float32, tree)
        if isinstance(self.setting, float) and self.setting <= _UNCOMPENSATED_DECAY:
            return RunningMean(mean, None)
        return RunningMean(mean, jax.tree.map(jnp.zeros_like, mean))

    def extend(self, old: RunningMean, iterate: PyTree, step: jax.Array) -> RunningMean:
        """The mean with the `iterate` that step number `step` has reached."""
        is_first = step <= self.skipped_steps

        def change_of(mean: jax.Array, x: jax.Array) -> jax.Array:
            return (x - mean) / self._total_weight(step, jnp.finfo(mean.dtype).dtype)

        # An infinite entry, as a running minimum has at first, makes its mean start again.
        def moved(mean: jax.Array, change: jax.Array, x: jax.Array) -> jax.Array:
            return jnp.where(is_first | ~jnp.isfinite(change), x, mean + change)

        def lost(mean: jax.Array, change: jax.Array) -> jax.Array:
            return jnp.where(is_first | ~jnp.isfinite(change), 0, change - ((mean + change) - mean))

        changes = jax.tree.map(change_of, old.mean, iterate)
        if old.error is None:
            return RunningMean(jax.tree.map(moved, old.mean, changes, iterate), None)
        changes = jax.tree.map(jnp.add, changes, old.error)
        mean = jax.tree.map(moved, old.mean, changes, iterate)
        return RunningMean(mean, jax.tree.map(lost, old.mean, changes))

    def _total_weight(self, step: jax.Array, dtype: np.dtype) -> jax.Array:
        """The weight of all iterates so far, where the newest weighs 1 and the start nothing."""
        if isinstance(self.setting, int):
            return jnp.maximum(step + 1 - self.setting, 1).astype(dtype)
        rate = float(np.log(self.setting))
        return jnp.expm1((step + 1).astype(dtype) * rate) / (self.setting - 1)


def averaged_leaves(state: PyTree) -> dict[int, jax.Array]:
    """The leaves of a model state whose mean is kept, by their index.

    An integer scalar is among them, since a state that starts from `0` may become floating.
    """
    return {
        index: x
        for index, x in enumerate(jax.tree.leaves(state))
        if is_inexact(x) or (x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.integer))
    }
