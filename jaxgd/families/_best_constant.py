"""The search for the constant with the least risk, where no formula gives it."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgd.families._sample import Sample

if TYPE_CHECKING:
    from jaxgd.families._base import Family


def search_constant(
    family: "Family", sample: Sample, offset: np.ndarray, guess: float, stride: float
) -> float:
    """Walk downhill from `guess` until the slope changes sign, then find its root."""
    from scipy.optimize import brentq

    data = jax.device_put((sample, offset))

    def slope(constant: float) -> float:
        if family.has_derivatives:
            return -float(family.derivatives(sample, offset + constant, 1.0).slope.sum())
        return float(sample.launch(_mean_descent, family, *data, np.float64(constant)))

    direction = np.sign(slope(guess))
    if direction == 0 or stride == 0:
        return guess
    for _ in range(200):
        further = guess + direction * stride
        ahead = direction * slope(further)
        if not np.isfinite(ahead):
            stride /= 4
        elif ahead > 0:
            guess, stride = further, 2 * stride
        else:
            return float(brentq(slope, guess, further, xtol=1e-16 * stride, maxiter=500))
    raise ValueError(
        f"no constant minimises the {family.name} loss on this y, or its gradient is not finite"
    )


def _mean_descent(family: "Family", sample: Sample, offset: jax.Array, constant: Any) -> jax.Array:
    f = offset + constant
    return sample.mean(family.descent(sample, f, family.fit_nuisance(sample, f, 1.0)))
