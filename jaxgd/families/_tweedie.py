"""Amounts that are 0 or positive, such as insurance claims."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd._core.checks import number_between
from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._dispersion import Dispersed
from jaxgd.families._log_link import Counts
from jaxgd.families._sample import Sample, mean
from jaxgd.families._tweedie_density import saturated_log_density

Values = TypeVar("Values", np.ndarray, jax.Array)


@settings_only
class Tweedie(Counts, Dispersed):
    """Values of at least 0 with variance proportional to μ^`power`. The fit is log μ.

    `power` lies between 1 (Poisson) and 2 (gamma). The loss is half the deviance.
    """

    power: float = 1.5
    name = "tweedie"
    has_likelihood = False  # the density is an infinite series, and needs the dispersion

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", number_between("power", self.power, 1, 2))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        a, b = 1 - self.power, 2 - self.power
        return jnp.exp(b * f) / b - y * jnp.exp(a * f) / a

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return 2 * (self.loss(y, f, nuisance) + self._saturated(y))

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return np.exp((2 - self.power) * f)

    def saturated_log_density(self, y: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return saturated_log_density(y, dispersion, self.power)

    def constant(self, sample: Sample) -> float:
        return mean(sample, self._saturated(sample.y))

    def _saturated(self, y: Values) -> Values:
        """What makes each row's loss 0 where its mean is y itself."""
        return y ** (2 - self.power) / ((1 - self.power) * (2 - self.power))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        Counts.best_constant(self, sample, offset)  # refuses a y of only zeros
        above = special.logsumexp((1 - self.power) * offset, b=sample.share * sample.y)
        return float(above - special.logsumexp((2 - self.power) * offset, b=sample.share))
