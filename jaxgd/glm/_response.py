"""Half the mean deviance as a function of the fit `f`, with its derivatives in each row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._data.shards import empty_aligned
from jaxgd._model.observations import Observations
from jaxgd._model.padding import pad
from jaxgd.families import Family
from jaxgd.families._base import Sample

# A row without curvature, as in Huber's tails, gets this share of its secant's.
SECANT_SHARE = 0.1
COUPLED_COLUMNS = 8


class Rows(NamedTuple):
    """The risk at a fit, and its first and second derivatives with respect to each row's fit."""

    risk: float
    slope: np.ndarray
    curvature: np.ndarray
    nuisance: float


class Response:
    """A family with its data. Compiled code sees `length` rows, the extra ones without weight."""

    def __init__(self, family: Family, observed: Observations, length: int) -> None:
        self.count, self.length = len(observed.y), length
        self.coupled = family.is_coupled
        # Through exp, a fit near 0 is rounded as coarsely as a fit of this size.
        self.least_size = float(family.has_log_link)
        self.offset = observed.offset
        weights = pad(observed.weights / observed.weights.max(), length)
        self._idle, self._heaviest = weights == 0, np.argmax(weights)
        self.sample = jax.device_put(family.sample(self.padded(observed.y), weights))
        self._host_sample = jax.tree.map(np.asarray, self.sample)
        self.y, self.share = self._host_sample.y, self._host_sample.share[: self.count]
        self.family = family.traced(self._host_sample)

    def padded(self, values: np.ndarray) -> np.ndarray:
        """A row without weight borrows from one that has some, so that its loss is finite."""
        padded = empty_aligned((self.length, *values.shape[1:]), np.float64)
        padded[: self.count] = values
        padded[self._idle] = values[self._heaviest]
        return padded

    def best_constant(self) -> float:
        return self.family.best_constant(self._host_sample, self.padded(self.offset))

    def informative_share(self) -> np.ndarray:
        """`share`, but 0 for a row whose fit has no bearing on the risk."""
        if not self.coupled:
            return self.share
        return self.share * self.family.at_risk(self._host_sample)[: self.count]

    def at(self, f: np.ndarray, nuisance: float, refit: bool = True) -> Rows:
        """With `refit`, the nuisance is first estimated afresh for `f`."""
        given = self.padded(f), np.float64(nuisance), np.bool_(refit)
        risk, slope, curvature, found = jax.device_get(
            self.sample.launch(_derivatives, self.family, self.sample, *given, coupled=self.coupled)
        )
        return Rows(float(risk), slope[: self.count], curvature[: self.count], float(found))

    def coupled_hessian(self, f: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The Hessian of the risk in the coefficients of `columns`, for any family."""
        parts = []
        for first in range(0, columns.shape[1], COUPLED_COLUMNS):
            some = columns[:, first : first + COUPLED_COLUMNS].astype(np.float64)
            tangents = pad(some, self.length, COUPLED_COLUMNS)
            given = self.family, self.sample, self.padded(f), tangents
            bent = self.sample.launch(_hessian_products, *given)
            parts.append(columns.T @ np.asarray(bent)[: self.count, : some.shape[1]])
        hessian = np.hstack(parts)
        return (hessian + hessian.T) / 2


def risk_of(family: Family, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
    return family.mean_deviance(sample, f, nuisance) / 2


def _derivatives(
    family: Family, sample: Sample, f: jax.Array, nuisance: Any, refit: Any, coupled: bool
) -> tuple[jax.Array, ...]:
    nuisance = jnp.where(refit, family.fit_nuisance(sample, f, nuisance), nuisance)
    value_and_slope = jax.value_and_grad(lambda f: risk_of(family, sample, f, nuisance))
    if coupled:
        risk, slope = value_and_slope(f)
        return risk, slope, abs(slope), nuisance  # of the right size, which is all that is used
    (risk, slope), (_, curvature) = jax.jvp(value_and_slope, (f,), (jnp.ones_like(f),))
    gap = abs(sample.y - f)
    secant = jnp.where(gap > 0, SECANT_SHARE * abs(slope) / gap, 0)
    return risk, slope, jnp.where(curvature > 0, curvature, secant), nuisance


def _hessian_products(family: Family, sample: Sample, f: jax.Array, tangents: Any) -> jax.Array:
    _, product = jax.linearize(jax.grad(lambda f: risk_of(family, sample, f, 1.0)), f)
    return jax.vmap(product, 1, 1)(tangents)
