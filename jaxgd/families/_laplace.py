"""The median."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgd.families._base import settings_only
from jaxgd.families._kinked import Kinked
from jaxgd.families._sample import Sample


@settings_only
class Laplace(Kinked):
    """Absolute error, |y - f|. The fit is the median."""

    name = "laplace"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.abs(y - f)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * jnp.sign(sample.y - f)
