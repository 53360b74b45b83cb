"""What the families of counts and of positive values share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

from jaxgd.families._base import Family, refuse_rows
from jaxgd.families._sample import Sample, mean

# The range of an estimated gamma shape or negative binomial size. At the top, rounding error hides
# what sets the family apart from an exact fit, or from Poisson's.
SMALLEST_SHAPE, LARGEST_SHAPE, LARGEST_SIZE = 1e-8, 1e24, 1e10
MAX_ROUNDS = 100


class LogLink(Family):
    """A family whose fit is the logarithm of the mean."""

    has_log_link = True

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        return np.exp(f)


class Counts(LogLink):
    """A family of counts or rates, whose loss leaves out log y!."""

    is_positive = True
    separation = "The rows where y is 0 are separated from the others"

    def check_response(self, y: np.ndarray) -> None:
        refuse_rows(self, y, y < 0, "at least 0")

    def constant(self, sample: Sample) -> float:
        return mean(sample, special.gammaln(sample.y + 1))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if (count := mean(sample, sample.y)) == 0:
            raise ValueError(f"y is 0 in every row that is fitted, so no {self.name} fit exists")
        return float(np.log(count) - special.logsumexp(offset, b=sample.share))


class _Bracketing(NamedTuple):
    """The log `x` of the shape, the bracket around it, and how far the last round `moved` it."""

    x: jax.Array
    low: jax.Array
    high: jax.Array
    moved: jax.Array
    rounds: jax.Array


def best_shape(
    score: Callable[[jax.Array], jax.Array], guess: jax.Array, largest: float
) -> jax.Array:
    """Where `score` turns from positive to negative: Newton's method on the log, in a bracket."""
    bottom, top = float(np.log(SMALLEST_SHAPE)), float(np.log(largest))
    tolerance = float(jnp.finfo(guess.dtype).eps) ** 0.5

    def improve(last: _Bracketing) -> _Bracketing:
        x = last.x
        value, slope = jax.jvp(lambda x: score(jnp.exp(x)), (x,), (jnp.ones_like(x),))
        low, high = jnp.where(value > 0, x, last.low), jnp.where(value > 0, last.high, x)
        newton = jnp.clip(x - value / slope, bottom, top)
        inside = (slope < 0) & (newton >= low) & (newton <= high)
        new = jnp.where(inside, newton, jnp.clip((low + high) / 2, bottom, top))
        return _Bracketing(new, low, high, moved=jnp.abs(new - x), rounds=last.rounds + 1)

    one = jnp.ones_like(guess)
    start = _Bracketing(
        x=jnp.clip(jnp.log(guess), bottom, top),
        low=one * (bottom - 1),
        high=one * (top + 1),
        moved=one,
        rounds=jnp.array(0),
    )
    end = lax.while_loop(lambda x: (x.moved > tolerance) & (x.rounds < MAX_ROUNDS), improve, start)
    return jnp.exp(end.x)
