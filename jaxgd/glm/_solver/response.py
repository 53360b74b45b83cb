"""Half the mean deviance as a function of the fit `f`, with its derivatives."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._models.additive.observations import Observations
from jaxgd._models.additive.padding import coarse, next_size, pad
from jaxgd.families import Family
from jaxgd.families._base import Nuisance
from jaxgd.families._curvature import Derivatives, Diagonal
from jaxgd.families._sample import Sample

# A row without curvature, as in Huber's tails, gets this share of its secant's.
SECANT_SHARE = 0.1
SMALL_ROWS = (512, 4096)


class Response:
    """A family with its data.

    A row without weight takes the y and the offset of the heaviest row, so that its loss is finite.
    Compiled code is padded with more such rows, so that it needs few shapes.

    Attributes:
        sample: The family's form of the data.
        total: The sum of the weights.
        least_size: Through exp, a fit near 0 is rounded as coarsely as a fit of this size.
    """

    def __init__(self, family: Family, observations: Observations) -> None:
        weights = observations.weights / observations.weights.max()
        self._rows, self._heaviest = len(weights), np.argmax(weights)
        self._padded_rows = self._rows if family.has_derivatives else _padded_length(self._rows)
        self.y, self.offset = observations.y, observations.offset
        if not weights.all():
            sources = np.where(weights > 0, np.arange(self._rows), self._heaviest)
            self.y, self.offset = self.y[sources], self.offset[sources]
        self.total = min(float(observations.weights.sum()), np.finfo(float).max)
        sample = family.sample(self._padded(self.y), pad(weights, self._padded_rows))
        self.sample = dataclasses.replace(sample, total=np.float64(self.total))
        self.share = sample.share[: self._rows]
        self.family = family.traced(self.sample)
        self._on_device = None if family.has_derivatives else jax.device_put(self.sample)
        self.least_size = 1.0 if family.has_log_link else 0.0

    def _padded(self, values: np.ndarray) -> np.ndarray:
        if self._padded_rows == self._rows:
            return values
        return np.append(values, np.full(self._padded_rows - self._rows, values[self._heaviest]))

    def best_constant(self) -> float | np.ndarray:
        """The constant fit with the least risk; one for each predictor if there are several."""
        return self.family.best_constant(self.sample, self._padded(self.offset))

    @functools.cached_property
    def linked_sets(self) -> np.ndarray:
        """The family's `linked_sets`, if it is coupled."""
        return self.family.linked_sets(self.y, self.share)

    def informative_share(self) -> np.ndarray:
        """`share`, but 0 for a row whose fit has no bearing on the risk."""
        if self.family.is_coupled:
            return self.share * (self.linked_sets >= 0)
        return self.share

    @property
    def can_hold_nuisance(self) -> bool:
        """Whether there is a nuisance that `at` refits only when it is asked to."""
        return self._on_device is not None and self.family.has_nuisance

    def at(self, f: np.ndarray, nuisance: Nuisance, refit: bool = True) -> Derivatives:
        """The risk and its derivatives at `f`.

        With `refit`, the nuisance is first estimated afresh. Ordinal thresholds always are.
        """
        if self._on_device is None:
            return self.family.derivatives(self.sample, f, nuisance)
        given = self._on_device, self._padded(f), np.float64(nuisance), np.bool_(refit)
        found = jax.device_get(self.sample.launch(_derivatives, self.family, *given))
        risk, *by_row, nuisance = found
        slope, raised, exact = (x[: self._rows] for x in by_row)
        return Derivatives(float(risk), slope, Diagonal(raised, exact), float(nuisance))

    def risk(self, f: np.ndarray, nuisance: Nuisance) -> float:
        """The risk alone, under this nuisance."""
        if self._on_device is None:
            return self.family.half_deviance(self.sample, f, nuisance)
        return self.at(f, nuisance, refit=False).risk


def _padded_length(rows: int) -> int:
    return next_size(rows, SMALL_ROWS) if rows <= SMALL_ROWS[-1] else coarse(rows, 6)


def risk_of(family: Family, sample: Sample, f: jax.Array, nuisance: jax.Array) -> jax.Array:
    """Half the mean deviance, in compiled code."""
    return family.mean_deviance(sample, f, nuisance) / 2


def _derivatives(
    family: Family, sample: Sample, f: jax.Array, nuisance: jax.Array, refit: jax.Array
) -> tuple[jax.Array, ...]:
    """The risk, each row's slope, its curvature made positive and as it is, and the nuisance."""
    nuisance = jax.lax.cond(
        refit, lambda: family.fit_nuisance(sample, f, nuisance), lambda: nuisance
    )
    value_and_slope = jax.value_and_grad(lambda f: risk_of(family, sample, f, nuisance))
    (risk, slope), (_, curvature) = jax.jvp(value_and_slope, (f,), (jnp.ones_like(f),))
    gap = abs(sample.y - f)
    secant = jnp.where(gap > 0, SECANT_SHARE * abs(slope) / gap, 0)
    return risk, slope, jnp.where(curvature > 0, curvature, secant), curvature, nuisance
