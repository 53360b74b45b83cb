"""Losses of the residual y - f."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgd._core.checks import number_between
from jaxgd.families._base import Family, Sample, mean, settings_only, weighted_quantile


@settings_only
class Gaussian(Family):
    """Squared error, (y - f)². The fit is the mean."""

    name = "gaussian"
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


class Kinked(Family):
    """A multiple of the pinball loss of the quantile `q`.

    Its gradient has no units, so `descent` takes those of the residuals.
    """

    q: float = 0.5
    has_likelihood = False

    def rounded(self, sample: Sample, f: jax.Array, nuisance: Any, width: jax.Array) -> jax.Array:
        return self.q - 0.5 + jnp.clip((sample.y - f) / width, -0.5, 0.5)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        return sample.mean(jnp.abs(sample.y - f))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        return weighted_quantile(sample.y - offset, sample.share, self.q)


@settings_only
class Laplace(Kinked):
    """Absolute error, |y - f|. The fit is the median."""

    name = "laplace"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.abs(y - f)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * jnp.sign(sample.y - f)


@settings_only
class Quantile(Kinked):
    """The pinball loss. The fit is the quantile `q`, between 0 and 1."""

    q: float = 0.5
    name = "quantile"

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", number_between("q", self.q, 0, 1))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return (y - f) * jnp.where(y >= f, self.q, self.q - 1)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * jnp.where(sample.y >= f, self.q, self.q - 1)


@settings_only
class Expectile(Family):
    """Squared error, weighted by `q` above the fit and 1 - `q` below. The fit is an expectile."""

    q: float = 0.5
    name = "expectile"
    has_likelihood = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", number_between("q", self.q, 0, 1))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return (y - f) ** 2 * jnp.where(y >= f, self.q, 1 - self.q)


@settings_only
class Huber(Family):
    """Half the squared error up to `delta`, and linear beyond it.

    With `delta=None` the threshold follows the fit: it is the median absolute residual. If
    most of y is one value, that median is over the other rows.
    """

    delta: float | None = None
    name = "huber"
    has_likelihood = False
    can_overshoot = False
    can_be_straight = True

    def __post_init__(self) -> None:
        if self.delta is not None:
            object.__setattr__(self, "delta", number_between("delta", self.delta, 0, np.inf))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        delta, size = self.delta or nuisance, jnp.abs(y - f)
        return jnp.where(size < delta, (y - f) ** 2 / 2, delta * (size - delta / 2))

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.clip(sample.y - f, -nuisance, nuisance)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        if self.delta is not None:
            return jnp.asarray(self.delta, f.dtype)
        size = jnp.abs(sample.y - f)
        # When most rows are fitted exactly, the median alone would freeze the fit of the others.
        middle = _median(size, sample)
        return jnp.where(middle > 0, middle, sample.mean(size))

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

    share: Any
    name = "huber"
    has_likelihood = False
    can_overshoot = False
    can_be_straight = True

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return Huber().loss(y, f, nuisance)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return Huber().descent(sample, f, nuisance)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        return Huber().fit_nuisance(dataclasses.replace(sample, share=self.share), f, previous)


def _median(size: jax.Array, sample: Sample) -> jax.Array:
    """The weighted median of non-negative numbers, by bisection on their bits: XLA sorts slowly."""
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{8 * size.dtype.itemsize}"))
    rounding = min(size.size * float(jnp.finfo(size.dtype).eps), 1e-6)

    def share_up_to(limit: jax.Array) -> jax.Array:
        return sample.mean((bits <= limit).astype(size.dtype))

    def narrow(ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = low + (high - low) // 2
        enough = share_up_to(middle) >= 0.5 - rounding
        return jnp.where(enough, low, middle + 1), jnp.where(enough, middle, high)

    found, _ = lax.while_loop(lambda ends: ends[0] < ends[1], narrow, (bits.min(), bits.max()))
    lower = lax.bitcast_convert_type(found, size.dtype)
    upper = jnp.min(jnp.where((size > lower) & (sample.share > 0), size, jnp.inf))
    return jnp.where(share_up_to(found) > 0.5 + rounding, lower, (lower + upper) / 2)
