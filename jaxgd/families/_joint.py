"""Families with a predictor for each of several parameters."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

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

    @property
    def locations(self) -> list[int]:
        """The places of the predictors about which some rows may say far more than others.

        The information about a spread or a shape, on its log or logit scale, varies little.
        """
        return [k for k, link in enumerate(self.links.values()) if k == 0 or link == "identity"]

    def loss_with(self, y: jax.Array, fits: jax.Array, place: jax.Array, f: jax.Array) -> jax.Array:
        """`loss`, with `f` for the predictor at `place` and `fits` for the others."""
        return self.loss(y, jnp.where(jnp.arange(len(fits))[:, None] == place, f, fits), 1.0)

    def working_weights(self, sample: Sample, f: np.ndarray, place: int) -> np.ndarray:
        """Each row's information about the predictor at `place`, up to a common factor."""
        return np.asarray(sample.launch(_observed_information, self, sample, f, np.int64(place)))

    def refined(self, sample: Sample, offset: np.ndarray, guess: np.ndarray) -> np.ndarray:
        """The constants with the least risk, from a `guess` at which it is finite."""
        return guess + np.asarray(
            sample.launch(_best_shift, self, sample, self.fit_at(guess, offset))
        )


def _observed_information(
    family: Family, sample: Sample, f: jax.Array, place: jax.Array
) -> jax.Array:
    """Each row's curvature, or where that is not positive its squared score, of the same mean."""
    along = jnp.zeros_like(f).at[place].set(1)
    score, change = jax.jvp(lambda f: family.descent(sample, f, 1.0), (f,), (along,))
    return jnp.where(change[place] < 0, -change[place], score[place] ** 2)


def _best_shift(family: Family, sample: Sample, f: jax.Array) -> jax.Array:
    return minimum(lambda shift: family.risk(sample, f + shift[:, None], 1.0), jnp.zeros(len(f)))
