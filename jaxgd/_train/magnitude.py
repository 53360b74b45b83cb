"""The largest entry of a gradient or of the parameters, found at a small share of a step's cost.

A CPU compares two arrays far quicker than it reduces one, so leaves are first folded on to
themselves. That is worth a tenth of a small MLP's step, and a third of a large table's.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax

from jaxgd._core.trees import max_abs
from jaxgd._train.devices.placement import Placement

_SMALL_FOLDS, _SMALL_SIZE = 16, 2**18
_LARGE_FOLDS = 8  # with more, XLA makes a copy of each part
_WORTH_FOLDING_ALONE = 2**12


def largest_entry(leaves: list[jax.Array], placement: Placement) -> jax.Array:
    """The largest magnitude in any of the leaves; NaN if any entry is NaN."""
    leaves = lax.stop_gradient(leaves)
    if not placement.hardware.is_host or placement.mesh is not None:
        return max_abs(leaves)
    leaves = [part for x in leaves for part in _made_small(x)]
    is_tiny = len(leaves) == 1 and leaves[0].size < _WORTH_FOLDING_ALONE
    if len(leaves) <= _SMALL_FOLDS and not is_tiny:
        leaves = [jnp.concatenate(list(map(_folded_if_even, leaves)))]
    return max_abs(leaves)


def _made_small(x: jax.Array) -> list[jax.Array]:
    """A few small arrays that have the largest magnitude of `x` among them."""
    if x.size <= _SMALL_SIZE:
        return [x]
    folded, rest = jnp.split(x.ravel(), [x.size - x.size % _LARGE_FOLDS])
    parts = _made_small(lax.optimization_barrier(_folded(folded, _LARGE_FOLDS)))
    return [*parts, rest] if rest.size else parts


def _folded_if_even(x: jax.Array) -> jax.Array:
    return _folded(x.ravel(), _SMALL_FOLDS if x.size and x.size % _SMALL_FOLDS**2 == 0 else 1)


def _folded(vector: jax.Array, folds: int) -> jax.Array:
    return reduce(jnp.maximum, map(abs, jnp.split(vector, folds)))
