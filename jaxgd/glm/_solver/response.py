"""Half the mean deviance as a function of the fit `f`, with its derivatives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._models.additive.observations import Observations
from jaxgd._models.additive.padding import coarse, next_size, pad
from jaxgd.families import Family
from jaxgd.families._curvature import Derivatives, Diagonal
from jaxgd.families._sample import Sample

# A row without curvature, as in Huber's tails, gets this share of its secant's.
SECANT_SHARE = 0.1
SMALL_ROWS = (512, 4096)


class Response:
    """A family with its data. A row without weight borrows from one that has some, so that its
    loss is finite. Compiled code sees more such rows, so that it needs few shapes.

    Attributes:
        total: The sum of the weights.
        least_size: Through exp, a fit near 0 is rounded as coarsely as a fit of this size.
    """

    def __init__(self, family: Family, observations: Observations) -> None:
        weights, self._count = (
            observations.weights / observations.weights.max(),
            len(observations.y),
        )
        self._heaviest, self._length = np.argmax(weights), self._count
        if not family.has_derivatives:
            is_small = self._count <= SMALL_ROWS[-1]
            self._length = (
                next_size(self._count, SMALL_ROWS) if is_small else coarse(self._count, 6)
            )
        own = (
            np.where(weights > 0, np.arange(self._count), self._heaviest)
            if not weights.all()
            else slice(None)
        )
        self.y, self.offset = observations.y[own], observations.offset[own]
        self.total = min(float(observations.weights.sum()), np.finfo(float).max)
        sample = family.sample(self._padded(self.y), pad(weights, self._length))
        self._sample = dataclasses.replace(sample, total=np.float64(self.total))
        self.share, self.family = sample.share[: self._count], family.traced(self._sample)
        self._on_device = None if family.has_derivatives else jax.device_put(self._sample)
        self.least_size = float(family.has_log_link)

    def _padded(self, values: np.ndarray) -> np.ndarray:
        if self._length == self._count:
            return values
        return np.append(values, np.full(self._length - self._count, values[self._heaviest]))

    def best_constant(self) -> Any:
        return self.family.best_constant(self._sample, self._padded(self.offset))

    def informative_share(self) -> np.ndarray:
        """`share`, but 0 for a row whose fit has no bearing on the risk."""
        return (
            self.share * self.family.at_risk(self._sample) if self.family.is_coupled else self.share
        )

    @property
    def holds_nuisance(self) -> bool:
        """Whether `at` can leave a nuisance as it is, and else would refit it."""
        return self._on_device is not None and self.family.has_nuisance

    def at(self, f: np.ndarray, nuisance: Any, refit: bool = True) -> Derivatives:
        """With `refit`, the nuisance is first estimated afresh for `f`. Thresholds always are."""
        if self._on_device is None:
            return self.family.derivatives(self._sample, f, nuisance)
        given = self._on_device, self._padded(f), np.float64(nuisance), np.bool_(refit)
        risk, *by_row, found = jax.device_get(
            self._sample.launch(_derivatives, self.family, *given)
        )
        slope, raised, exact = (x[: self._count] for x in by_row)
        return Derivatives(float(risk), slope, Diagonal(raised, exact), float(found))


def risk_of(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
    return family.mean_deviance(sample, f, nuisance) / 2


def _derivatives(
    family: Family, sample: Sample, f: jax.Array, nuisance: Any, refit: Any
) -> tuple[jax.Array, ...]:
    nuisance = jax.lax.cond(
        refit, lambda: family.fit_nuisance(sample, f, nuisance), lambda: nuisance
    )
    value_and_slope = jax.value_and_grad(lambda f: risk_of(family, sample, f, nuisance))
    (risk, slope), (_, curvature) = jax.jvp(value_and_slope, (f,), (jnp.ones_like(f),))
    gap = abs(sample.y - f)
    secant = jnp.where(gap > 0, SECANT_SHARE * abs(slope) / gap, 0)
    return risk, slope, jnp.where(curvature > 0, curvature, secant), curvature, nuisance
