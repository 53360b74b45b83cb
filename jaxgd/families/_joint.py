"""Families with a predictor for each of several parameters."""

from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from jaxgd.families._base import Classes, Family, Label
from jaxgd.families._newton import minimum
from jaxgd.families._sample import Sample
from jaxgd.families._special import sigmoid


class Link(NamedTuple):
    """The inverse of a link function, for compiled code and for the host."""

    traced: Callable[[jax.Array], jax.Array]
    host: Callable[[np.ndarray], np.ndarray]


LINKS = {
    "identity": Link(jnp.asarray, np.asarray),
    "log": Link(jnp.exp, np.exp),
    "logit": Link(sigmoid, special.expit),
}


class Joint(Family):
    """A family with several predictors. `f` is parameters by rows, and the first has any offset."""

    suits_glm = False
    #: Some rows may hold far more information than others, so learners need `working_weights`.
    needs_scoring: ClassVar[bool] = True

    @property
    def links(self) -> Mapping[str, str]:
        """Each parameter's name, and that of its link."""
        raise NotImplementedError

    def parameters(self, classes: Classes) -> tuple[Label, ...]:
        return tuple(self.links)

    def parameter(self, f: np.ndarray, place: int) -> np.ndarray:
        return LINKS[list(self.links.values())[place]].host(f[place])

    def fit_at(self, start: ArrayLike, offset: np.ndarray) -> np.ndarray:
        f = np.repeat(np.asarray(start, float)[:, None], len(offset), axis=1)
        f[0] += offset
        return f

    def working_weights(self, sample: Sample, f: np.ndarray) -> np.ndarray:
        """Each row's Fisher information about each predictor, or an estimate, up to a factor."""
        return np.asarray(sample.launch(_estimated_information, self, sample, f))

    def refined(self, sample: Sample, offset: np.ndarray, guess: np.ndarray) -> np.ndarray:
        """The constants with the least risk, from a `guess` at which it is finite."""
        return guess + np.asarray(
            sample.launch(_best_shift, self, sample, self.fit_at(guess, offset))
        )


def _estimated_information(family: Family, sample: Sample, f: jax.Array) -> jax.Array:
    """The curvature plus the squared score. Each has the information as its mean.

    Either alone is 0 in some rows, and the curvature may be negative.
    """
    score, change = jax.linearize(lambda f: family.descent(sample, f, 1.0), f)
    places = jnp.arange(len(f))
    curvature = jax.vmap(lambda k: change(jnp.where(places[:, None] == k, jnp.ones_like(f), 0))[k])
    return jnp.abs(curvature(places)) + score**2


def _best_shift(family: Family, sample: Sample, f: jax.Array) -> jax.Array:
    return minimum(lambda shift: family.risk(sample, f + shift[:, None], 1.0), jnp.zeros(len(f)))
