"""Least squares."""

from typing import Any

import jax
import numpy as np

from jaxgd.families._base import Family, Sample, mean, settings_only


@settings_only
class Gaussian(Family):
    """Squared error, (y - f)². The fit is the mean."""

    name = "gaussian"
    is_least_squares = True
    can_overshoot = False

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return (y - f) ** 2

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return (y - f) ** 2

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return sample.y - f

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        residual = sample.y - offset
        rough = mean(sample, residual)
        return rough + mean(sample, residual - rough)
