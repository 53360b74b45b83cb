"""What the Laplace and quantile losses share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.families._base import Family, Nuisance
from jaxgd.families._sample import Sample, weighted_quantile


class Kinked(Family):
    """A multiple of the pinball loss of the quantile `q`.

    Its gradient has no units, so `descent` takes those of the residuals.
    """

    q: float = 0.5
    has_likelihood = False
    is_kinked = True

    def rounded(
        self, sample: Sample, f: jax.Array, nuisance: Nuisance, width: jax.Array
    ) -> jax.Array:
        return self.q - 0.5 + jnp.clip((sample.y - f) / width, -0.5, 0.5)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        return sample.mean(jnp.abs(sample.y - f))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        return weighted_quantile(sample.y - offset, sample.share, self.q)
