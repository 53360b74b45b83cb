"""Least squares."""

import jax
import numpy as np

from jaxgd.families._base import Nuisance, settings_only
from jaxgd.families._curvature import Derivatives, Diagonal
from jaxgd.families._dispersion import Dispersed
from jaxgd.families._sample import Sample, mean


@settings_only
class Gaussian(Dispersed):
    """Squared error, (y - f)². The fit is the mean."""

    name = "gaussian"
    is_least_squares = True
    can_overshoot = False

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return (y - f) ** 2

    def deviance(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return (y - f) ** 2

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return sample.y - f

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        gap = f - sample.y
        slope = sample.share * gap
        return Derivatives(float(slope @ gap) / 2, slope, Diagonal(sample.share), nuisance)

    def information(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        return np.ones_like(f)

    def saturated_log_density(self, y: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        return -np.log(2 * np.pi * dispersion) / 2

    def log_likelihood_with_precisions(
        self, y: np.ndarray, weights: np.ndarray, deviance: float, dispersion: float
    ) -> float:
        # A path asks at every penalty, so only the weights that need one get a logarithm.
        counted = weights > 0
        rows, uneven = np.count_nonzero(counted), weights[counted & (weights != 1)]
        return float(np.log(uneven).sum() - rows * (np.log(2 * np.pi * deviance / rows) + 1)) / 2

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        residual = sample.y - offset
        rough = mean(sample, residual)
        return rough + mean(sample, residual - rough)
