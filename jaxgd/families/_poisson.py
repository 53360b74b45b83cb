"""Counts whose variance is their mean."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

from jaxgd.families._base import settings_only
from jaxgd.families._log_link import Counts


@settings_only
class Poisson(Counts):
    """Counts or rates whose variance is their mean. The fit is the log of the mean."""

    name = "poisson"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.exp(f) - y * f

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return 2 * (xlogy(y, y) - y * f - y + jnp.exp(f))

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (np.exp(f),) * 2
