"""Huber's robust loss."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core import hardware
from jaxgd._core.checks import number_between
from jaxgd._core.trees import Array
from jaxgd.families._base import Family, Nuisance, settings_only
from jaxgd.families._sample import Sample, weighted_quantile


@settings_only
class Huber(Family):
    """Half the squared error up to `delta`, and linear beyond it.

    With `delta=None` the threshold follows the fit: it is the median absolute residual. If
    most of y is one value, that median is over the other rows. With few rows for each
    column, a GLM's threshold can shrink to 0, which gives the fit of least absolute error; a
    `delta` prevents that.
    """

    delta: float | None = None
    name = "huber"
    nuisance_name = "threshold"
    has_likelihood = False
    can_overshoot = False
    can_be_straight = True

    def __post_init__(self) -> None:
        if self.delta is not None:
            object.__setattr__(self, "delta", number_between("delta", self.delta, 0, np.inf))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        delta, size = nuisance if self.delta is None else self.delta, jnp.abs(y - f)
        return jnp.where(size < delta, (y - f) ** 2 / 2, delta * (size - delta / 2))

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.clip(sample.y - f, -nuisance, nuisance)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        if self.delta is not None:
            return jnp.asarray(self.delta, f.dtype)
        size = jnp.abs(sample.y - f)
        # When most rows are fitted exactly, the median alone would freeze the fit of the others.
        middle = _median(size, sample)
        return jnp.where(middle > 0, middle, sample.mean(size))

    @property
    def estimates_its_deviance(self) -> bool:
        return self.delta is None

    def given_nuisance(self) -> Family:
        return Huber()

    def traced(self, sample: Sample) -> Family:
        if self.delta is not None:
            return self
        others = sample.share * (sample.y != weighted_quantile(sample.y, sample.share, 0.5))
        return TiedHuber(others / others.sum()) if 0 < others.sum() < 0.5 else self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TiedHuber(Family):
    """Huber's loss where most of y is one value, which would draw the threshold to 0.

    `share` weights the other rows, which alone set the threshold.
    """

    share: Array
    name = "huber"
    has_likelihood = False
    can_overshoot = False
    can_be_straight = True

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return Huber().loss(y, f, nuisance)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return Huber().descent(sample, f, nuisance)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        return Huber().fit_nuisance(dataclasses.replace(sample, share=self.share), f, previous)


class _Bracket(NamedTuple):
    low: jax.Array
    high: jax.Array


def _median(size: jax.Array, sample: Sample) -> jax.Array:
    """The weighted median of non-negative numbers, by bisection on their bits: XLA sorts slowly."""
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * size.dtype.itemsize}"))
    rounding = min(size.size * float(jnp.finfo(size.dtype).eps), 1e-6)

    def share_up_to(limit: jax.Array) -> jax.Array:
        return sample.mean((bits <= limit).astype(size.dtype))

    def narrow(ends: _Bracket) -> _Bracket:
        low, high = ends
        middle = low + (high - low) // 2
        enough = share_up_to(middle) >= 0.5 - rounding
        return _Bracket(jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high))

    start = _Bracket(bits.min(), bits.max())
    found = hardware.while_loop(lambda ends: ends.low < ends.high, narrow, start).low
    lower = lax.bitcast_convert_type(found, size.dtype)
    upper = jnp.min(jnp.where((size > lower) & (sample.share > 0), size, jnp.inf))
    return jnp.where(share_up_to(found) > 0.5 + rounding, lower, (lower + upper) / 2)
