"""Counts whose variance is their mean."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from scipy import special

from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._curvature import Derivatives, Diagonal
from jaxgd.families._log_link import Counts
from jaxgd.families._sample import Sample


@settings_only
class Poisson(Counts):
    """Counts or rates whose variance is their mean. The fit is the log of the mean."""

    name = "poisson"

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.exp(f) - y * f

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return 2 * (xlogy(y, y) - y * f - y + jnp.exp(f))

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        y, share, mu = sample.y, sample.share, np.exp(f)
        risk = share @ (y * (np.log(np.maximum(y, 1e-300)) - f) + (mu - y))
        return Derivatives(float(risk), share * (mu - y), Diagonal(share * mu), nuisance)

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return np.exp(f)

    def log_likelihood(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        deviance: float,
        dispersion: float,
        nuisance: Nuisance,
    ) -> float:
        return float(weights @ (special.xlogy(y, y) - y - special.gammaln(y + 1))) - deviance / 2

    def excess_risk(self, risk: float, y: np.ndarray, weights: np.ndarray) -> float:
        return risk + self.log_likelihood(y, weights / weights.sum(), 0.0, 1.0, 1.0)

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (np.exp(f),) * 2
