"""Quantiles, and the median among them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.checks import number_between
from jaxgd.families._base import Family, Sample, settings_only, weighted_quantile


class Kinked(Family):
    """A multiple of the pinball loss of the quantile `q`.

    Its gradient has no units, so `descent` takes those of the residuals.
    """

    q: float = 0.5
    has_likelihood = False
    is_kinked = True

    def rounded(self, sample: Sample, f: jax.Array, nuisance: Any, width: jax.Array) -> jax.Array:
        return self.q - 0.5 + jnp.clip((sample.y - f) / width, -0.5, 0.5)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        return sample.mean(jnp.abs(sample.y - f))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        return weighted_quantile(sample.y - offset, sample.share, self.q)


@settings_only
class Laplace(Kinked):
    """Absolute error, |y - f|. The fit is the median."""

    name = "laplace"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.abs(y - f)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * jnp.sign(sample.y - f)


@settings_only
class Quantile(Kinked):
    """The pinball loss. The fit is the quantile `q`, between 0 and 1."""

    q: float = 0.5
    name = "quantile"

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", number_between("q", self.q, 0, 1))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return (y - f) * jnp.where(y >= f, self.q, self.q - 1)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * jnp.where(sample.y >= f, self.q, self.q - 1)
