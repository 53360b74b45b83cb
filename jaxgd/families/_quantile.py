"""Quantiles."""

import jax
import jax.numpy as jnp

from jaxgd._core.checks import number_between
from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._kinked import Kinked
from jaxgd.families._sample import Sample


@settings_only
class Quantile(Kinked):
    """The pinball loss. The fit is the quantile `q`, between 0 and 1."""

    q: float = 0.5
    name = "quantile"

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", number_between("q", self.q, 0, 1))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return (y - f) * jnp.where(y >= f, self.q, self.q - 1)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.where(sample.y >= f, self.q, self.q - 1) * nuisance
