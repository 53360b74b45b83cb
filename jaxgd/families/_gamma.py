"""Positive values with a constant coefficient of variation."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd.families._base import Nuisance, refuse_rows, settings_only
from jaxgd.families._dispersion import Dispersed
from jaxgd.families._log_link import LARGEST_SHAPE, LogLink, best_shape
from jaxgd.families._sample import Sample
from jaxgd.families._special import log_less_digamma, stirling_error


@settings_only
class Gamma(LogLink, Dispersed):
    """Positive values whose spread grows with their mean. The fit is the log of the mean.

    The shape is estimated beside the fit by maximum likelihood.
    """

    name = "gamma"
    is_positive = True
    nuisance_name = "shape"

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        shape = jnp.asarray(nuisance, f.dtype)
        spread = stirling_error(shape) + jnp.log(2 * np.pi / shape) / 2
        return spread + shape * self.deviance(y, f, shape) / 2

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        gap = jnp.log(y) - f
        return 2 * (jnp.expm1(gap) - gap)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return nuisance * (sample.y * jnp.exp(-f) - 1)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        misfit = self.mean_deviance(sample, f, previous) / 2
        guess = jnp.asarray(previous, f.dtype)
        return best_shape(lambda shape: log_less_digamma(shape) - misfit, guess, LARGEST_SHAPE)

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return np.ones_like(f)

    def saturated_log_density(self, y: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        shape = 1 / dispersion
        exact = shape * (np.log(shape) - 1) - special.gammaln(shape)
        # For a large shape those terms cancel, and Stirling's series says what is left.
        series = np.log(shape / 2 / np.pi) / 2 - 1 / (12 * shape)
        return np.where(shape > 1e4, series, exact) - np.log(y)

    def check_response(self, y: np.ndarray) -> None:
        refuse_rows(self, y, y <= 0, "positive")

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        return float(special.logsumexp(np.log(sample.y) - offset, b=sample.share))
