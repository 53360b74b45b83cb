"""Counts that vary more than Poisson's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy
from scipy import special

from jaxgd._core.checks import number_between
from jaxgd.families._base import Family, Nuisance, search_constant, settings_only
from jaxgd.families._log_link import LARGEST_SIZE, Counts, best_shape
from jaxgd.families._sample import Sample
from jaxgd.families._special import log_less_digamma, sigmoid, softplus, stirling_error


@settings_only
class NegativeBinomial(Counts):
    """Counts with variance μ + μ²/`size`. The fit is log μ.

    With `size=None` it is estimated beside the fit by maximum likelihood. Counts that vary no more
    than Poisson's have no finite size, and get 1e10.
    """

    size: float | None = None
    name = "negative_binomial"
    nuisance_name = "size"

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", number_between("size", self.size, 0, np.inf))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        size = jnp.asarray(nuisance if self.size is None else self.size, f.dtype)
        # log Γ(size) - log Γ(y + size) + y log size, with its large terms cancelled by hand.
        gammas = y - (y + size - 0.5) * jnp.log1p(y / size)
        gammas += stirling_error(size) - stirling_error(y + size)
        return (y + size) * softplus(f - jnp.log(size)) - y * f + gammas

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        size = nuisance if self.size is None else self.size
        excess = softplus(f - jnp.log(size)) - jnp.log1p(y / size)
        return 2 * (xlogy(y, y) - y * f + (y + size) * excess)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return sample.y - (sample.y + nuisance) * sigmoid(f - jnp.log(nuisance))

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        if self.size is not None:
            return jnp.asarray(self.size, f.dtype)
        y, mu = sample.y, jnp.exp(f)

        def score(size: jax.Array) -> jax.Array:
            gain = log_less_digamma(size) - log_less_digamma(y + size)
            gain += jnp.log1p(y / size) - jnp.log1p(mu / size)
            return sample.mean(gain + (mu - y) / (mu + size))

        return best_shape(score, jnp.asarray(previous, f.dtype), LARGEST_SIZE)

    @property
    def estimates_its_deviance(self) -> bool:
        return self.size is None

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return nuisance * special.expit(f - np.log(nuisance))

    def log_likelihood(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        deviance: float,
        dispersion: float,
        nuisance: Nuisance,
    ) -> float:
        y, weights, size = y[y > 0], weights[y > 0], nuisance
        orders = -special.betaln(y, size) - np.log(y)
        saturated = orders - size * np.log1p(y / size) - y * np.log1p(size / y)
        return float(weights @ saturated) - deviance / 2

    def given_nuisance(self) -> Family:
        return NegativeBinomial()

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        poisson = Counts.best_constant(self, sample, offset)
        return search_constant(self, sample, offset, poisson, 1.0) if offset.any() else poisson
