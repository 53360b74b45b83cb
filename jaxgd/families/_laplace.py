"""The median."""

import jax
import jax.numpy as jnp

from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._kinked import Kinked
from jaxgd.families._sample import Sample


@settings_only
class Laplace(Kinked):
    """Absolute error, |y - f|. The fit is the median."""

    name = "laplace"

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.abs(y - f)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.sign(sample.y - f) * nuisance
