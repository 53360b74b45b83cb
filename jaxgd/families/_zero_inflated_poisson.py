"""Counts with more zeros than Poisson's."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd.families._base import Classes, Nuisance, refuse_rows, settings_only
from jaxgd.families._joint import Joint
from jaxgd.families._sample import Sample, mean
from jaxgd.families._special import softplus

LEAST_ZERO = 0.01  # from a lower start, the gradient of `zero` would be too flat to leave it


@settings_only
class ZeroInflatedPoisson(Joint):
    """A count that is 0 with probability `zero`, and otherwise Poisson with mean `mu`.

    The predictors are the log of `mu` and the log-odds of `zero`.
    """

    name = "zero_inflated_poisson"
    is_positive = True
    links = {"mu": "log", "zero": "logit"}

    def check_response(self, y: np.ndarray) -> None:
        refuse_rows(self, y, (y < 0) | (y != np.round(y)), "a whole number of at least 0")

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y == 0

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        mu = jnp.exp(f[0])
        return softplus(f[1]) + jnp.where(y == 0, -f[1] - softplus(-mu - f[1]), mu - y * f[0])

    def constant(self, sample: Sample) -> float:
        return mean(sample, special.gammaln(sample.y + 1))

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return np.exp(f[0]) * special.expit(-f[1])

    def best_constant(self, sample: Sample, offset: np.ndarray) -> np.ndarray:
        if (count := mean(sample, sample.y)) == 0:
            raise ValueError(f"y is 0 in every row that is fitted, so no {self.name} fit exists")
        zero = max(mean(sample, sample.y == 0) / 2, LEAST_ZERO)
        log_mu = np.log(count / (1 - zero)) - special.logsumexp(offset, b=sample.share)
        best = self.refined(sample, offset, np.array([log_mu, special.logit(zero)]))
        return np.maximum(best, [-np.inf, special.logit(LEAST_ZERO)])
