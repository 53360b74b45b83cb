"""Typical sizes of the residuals, which give a step its units where the loss has no curvature."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgd.families._sample import Sample, weighted_quantile


def untied(sample: Sample, f: np.ndarray) -> Sample:
    """The sample, with no weight on a residual of 0 or on one that most rows share."""
    residual = sample.y - f
    tied = residual == weighted_quantile(residual, sample.share, 0.5)
    tied &= np.sum(sample.share[tied]) > 0.5
    return dataclasses.replace(sample, share=sample.share * (~tied & (residual != 0)))


def median_residual(sample: Sample, f: np.ndarray, side: int = 0) -> float:
    """The median size of the untied residuals, or of those with the sign `side`; 0 for none."""
    residual = sample.y - f
    share = untied(sample, f).share * (side * residual >= 0)
    return weighted_quantile(np.abs(residual), share / share.sum(), 0.5) if share.any() else 0.0


def outlier_threshold(sample: Sample, f: np.ndarray) -> np.float64:
    """The size beyond which a residual is an outlier."""
    return np.float64(10 * median_residual(sample, f) or np.abs(sample.y - f).max() or 1)


def usual_residual(sample: Sample, f: jax.Array, threshold: ArrayLike) -> jax.Array:
    """The mean absolute residual, to which one beyond `threshold` adds nothing."""
    size = jnp.abs(sample.y - f)
    return sample.mean(jnp.where(size <= threshold, size, 0))
