"""What a compiled loop writes down: a row for each step, in a buffer of fixed length.

After the winner's coefficients come the numbers that are `carried` from step to step: the
nuisance, and then the mandatory coefficients.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.boosting._engine.parts import Part
from jaxgd.boosting._engine.winner import widest

WINNER, PREDICTOR, RATE, RISK, FALL, COEFFICIENTS = range(6)
_MOST_STEPS, _MOST_ENTRIES = 1024, 2**18


def length(parts: Sequence[Part], carried: int) -> int:
    """The steps for each launch, so that no program depends on the number of steps."""
    return max(1, min(_MOST_STEPS, _MOST_ENTRIES // max(widest(parts), carried)))


def empty(parts: Sequence[Part], carried: int) -> jax.Array:
    return jnp.zeros((length(parts, carried), COEFFICIENTS + widest(parts) + carried))


def entry(figures: Sequence[Any], change: jax.Array, carried: jax.Array) -> jax.Array:
    """`figures` are the columns before `COEFFICIENTS`."""
    return jnp.concatenate([jnp.array(figures, float), change, carried])
