"""Negative log-likelihoods of binary, count and positive responses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from scipy import special

from jaxgd._core.checks import number_between
from jaxgd.families._base import Family, Sample, mean, refuse_rows, search_constant, settings_only
from jaxgd.families._special import log_less_digamma, sigmoid, softplus, stirling_error

# The range of an estimated gamma shape or negative binomial size. At the top, rounding error hides
# what sets the family apart from an exact fit, or from Poisson's.
SMALLEST_SHAPE, LARGEST_SHAPE, LARGEST_SIZE = 1e-8, 1e24, 1e10


@settings_only
class Binomial(Family):
    """Log loss for two classes, or for proportions. The fit is the log-odds of the second class."""

    name = "binomial"
    can_overshoot = False

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return softplus(f) - y * f

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        entropy = -xlogy(y, y) - xlogy(1 - y, 1 - y)
        return 2 * (y * softplus(-f) + (1 - y) * softplus(f) - entropy)

    def traced(self, sample: Sample) -> Family:
        return self if np.any((sample.y > 0) & (sample.y < 1)) else Bernoulli()

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return sample.y - sigmoid(f)

    def curvature(
        self, sample: Sample, f: jax.Array, nuisance: Any, descent: jax.Array, h: jax.Array
    ) -> jax.Array:
        # Read off the descent, which saves an exponential for each row.
        return sample.mean((sample.y - descent) * (1 - sample.y + descent) * h * h)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return special.expit(f)

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        small = np.exp(-np.abs(f))
        variance = small / (1 + small) ** 2
        return variance, -variance * np.sign(f) * (1 - small) / (1 + small)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        ones, zeros = mean(sample, sample.y), mean(sample, 1 - sample.y)
        if ones == 0 or zeros == 0:
            raise ValueError("y holds only one class in the rows that are fitted; it needs two")
        log_odds = float(np.log(ones / zeros))
        if not offset.any():
            return log_odds
        return search_constant(self, sample, offset, log_odds - mean(sample, offset), 1.0)


@settings_only
class Bernoulli(Binomial):
    """The binomial family where y is 0 or 1, whose deviance needs no logarithm of y."""

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return 2 * softplus((1 - 2 * y) * f)


class LogLink(Family):
    """A family whose fit is the logarithm of the mean."""

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return np.exp(f)


class Counts(LogLink):
    def check_response(self, y: np.ndarray) -> None:
        refuse_rows(self, y, y < 0, "at least 0")

    def constant(self, sample: Sample) -> float:
        return mean(sample, special.gammaln(sample.y + 1))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if (count := mean(sample, sample.y)) == 0:
            raise ValueError(f"y is 0 in every row that is fitted, so no {self.name} fit exists")
        return float(np.log(count) - special.logsumexp(offset, b=sample.share))


@settings_only
class Poisson(Counts):
    """Counts or rates whose variance is their mean. The fit is the log of the mean."""

    name = "poisson"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jnp.exp(f) - y * f

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return 2 * (xlogy(y, y) - y * f - y + jnp.exp(f))

    def variance(self, f: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (np.exp(f),) * 2


@settings_only
class NegativeBinomial(Counts):
    """Counts with variance μ + μ²/`size`. The fit is log μ.

    With `size=None` it is estimated beside the fit by maximum likelihood. Counts that vary no more
    than Poisson's have no finite size, and get 1e10.
    """

    size: float | None = None
    name = "negative_binomial"

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", number_between("size", self.size, 0, np.inf))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        size = jnp.asarray(self.size or nuisance, f.dtype)
        # log Γ(size) - log Γ(y + size) + y log size, with its large terms cancelled by hand.
        gammas = y - (y + size - 0.5) * jnp.log1p(y / size)
        gammas += stirling_error(size) - stirling_error(y + size)
        return (y + size) * softplus(f - jnp.log(size)) - y * f + gammas

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        size = self.size or nuisance
        excess = softplus(f - jnp.log(size)) - jnp.log1p(y / size)
        return 2 * (xlogy(y, y) - y * f + (y + size) * excess)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return sample.y - (sample.y + nuisance) * sigmoid(f - jnp.log(nuisance))

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        if self.size is not None:
            return jnp.asarray(self.size, f.dtype)
        y, mu = sample.y, jnp.exp(f)

        def score(size: jax.Array) -> jax.Array:
            gain = log_less_digamma(size) - log_less_digamma(y + size)
            gain += jnp.log1p(y / size) - jnp.log1p(mu / size)
            return sample.mean(gain + (mu - y) / (mu + size))

        return _best_shape(score, jnp.asarray(previous, f.dtype), LARGEST_SIZE)

    def given_nuisance(self) -> Family:
        return NegativeBinomial()

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        poisson = Counts.best_constant(self, sample, offset)
        return search_constant(self, sample, offset, poisson, 1.0) if offset.any() else poisson


@settings_only
class Gamma(LogLink):
    """Positive values whose spread grows with their mean. The fit is the log of the mean.

    The shape is estimated beside the fit by maximum likelihood.
    """

    name = "gamma"

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        shape = jnp.asarray(nuisance, f.dtype)
        spread = stirling_error(shape) + jnp.log(2 * np.pi / shape) / 2
        return spread + shape * self.deviance(y, f, shape) / 2

    def deviance(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        gap = jnp.log(y) - f
        return 2 * (jnp.expm1(gap) - gap)

    def descent(self, sample: Sample, f: jax.Array, nuisance: Any) -> jax.Array:
        return nuisance * (sample.y * jnp.exp(-f) - 1)

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        misfit = self.mean_deviance(sample, f, previous) / 2
        guess = jnp.asarray(previous, f.dtype)
        return _best_shape(lambda shape: log_less_digamma(shape) - misfit, guess, LARGEST_SHAPE)

    def check_response(self, y: np.ndarray) -> None:
        refuse_rows(self, y, y <= 0, "positive")

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        return float(special.logsumexp(np.log(sample.y) - offset, b=sample.share))


def _best_shape(
    score: Callable[[jax.Array], jax.Array], guess: jax.Array, largest: float
) -> jax.Array:
    """Where `score` turns from positive to negative: Newton's method on the log, in a bracket."""
    bottom, top = float(np.log(SMALLEST_SHAPE)), float(np.log(largest))
    tolerance = float(jnp.finfo(guess.dtype).eps) ** 0.5

    def improve(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        x, low, high, _, count = carry
        value, slope = jax.jvp(lambda x: score(jnp.exp(x)), (x,), (jnp.ones_like(x),))
        low, high = jnp.where(value > 0, x, low), jnp.where(value > 0, high, x)
        newton = jnp.clip(x - value / slope, bottom, top)
        inside = (slope < 0) & (newton >= low) & (newton <= high)
        new = jnp.where(inside, newton, jnp.clip((low + high) / 2, bottom, top))
        return new, low, high, jnp.abs(new - x), count + 1

    one = jnp.ones_like(guess)
    start = (jnp.clip(jnp.log(guess), bottom, top), one * (bottom - 1), one * (top + 1), one, 0)
    found = lax.while_loop(lambda carry: (carry[3] > tolerance) & (carry[4] < 100), improve, start)
    return jnp.exp(found[0])
