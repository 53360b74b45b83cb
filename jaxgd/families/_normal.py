"""A normal response whose mean and spread both depend on X."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample, mean


@settings_only
class Normal(Joint):
    """The normal likelihood, with predictors for the mean `mu` and for the log of `sigma`."""

    name = "normal"
    links = {"mu": "identity", "sigma": "log"}

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return _loss(y, f[0], f[1])

    def loss_with(self, y: jax.Array, fits: jax.Array, place: jax.Array, f: jax.Array) -> jax.Array:
        # With the predictors apart, XLA vectorises the derivatives, which halves a step's time.
        return _loss(y, jnp.where(place == 0, f, fits[0]), jnp.where(place == 1, f, fits[1]))

    def working_weights(self, sample: Sample, f: np.ndarray, place: int) -> np.ndarray:
        return np.exp(-2 * (f[1] - f[1].min()))

    def constant(self, sample: Sample) -> float:
        return float(np.log(2 * np.pi) / 2)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return f[0]

    def best_constant(self, sample: Sample, offset: np.ndarray) -> np.ndarray:
        residual = sample.y - offset
        if np.ptp(residual[sample.share > 0]) == 0:
            raise ValueError("y is the same in every row that is fitted, so no normal fit exists")
        mu = mean(sample, residual)
        return np.array([mu, np.log(mean(sample, (residual - mu) ** 2)) / 2])


def _loss(y: jax.Array, mu: jax.Array, log_sigma: jax.Array) -> jax.Array:
    return log_sigma + ((y - mu) * jnp.exp(-log_sigma)) ** 2 / 2
