"""Asymmetric least squares."""

import jax
import jax.numpy as jnp

from jaxgd._core.checks import number_between
from jaxgd.families._base import Family, Nuisance, settings_only


@settings_only
class Expectile(Family):
    """Squared error, weighted by `q` above the fit and 1 - `q` below. The fit is an expectile."""

    q: float = 0.5
    name = "expectile"
    has_likelihood = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", number_between("q", self.q, 0, 1))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return (y - f) ** 2 * jnp.where(y >= f, self.q, 1 - self.q)
