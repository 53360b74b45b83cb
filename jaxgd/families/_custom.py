"""A loss written by the caller."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxgd._core import checks, precision
from jaxgd._jax.staging import Staged, stage
from jaxgd.families._base import Family, Nuisance, risk_at, search_constant
from jaxgd.families._sample import Sample, mean, weighted_quantile

RowLoss = Callable[[jax.Array, jax.Array], ArrayLike]
Response = Callable[[np.ndarray], ArrayLike]


@dataclasses.dataclass(frozen=True, init=False)
class Custom(Family):
    """Any loss: `loss(y, f)` is a JAX function of one row's response and fit, both scalars.

    Its gradient comes from `jax.grad`. `response(f)` turns an array of fits into predictions, as
    `jnp.exp` does for a log link; without it, predictions are `f` itself. Both are code, so a saved
    model holds neither, and one that had a `response` predicts only with `scale="link"`.
    """

    function: RowLoss
    response: Response | None
    name = "custom"
    separation = "The custom loss keeps falling, as when classes are separated,"

    def __init__(self, loss: RowLoss, response: Response | None = None) -> None:
        checks.function("loss", loss)
        if response is not None:
            checks.function("response", response)
        object.__setattr__(self, "function", loss)
        object.__setattr__(self, "response", response)

    def inverse_link(self, f: np.ndarray) -> np.ndarray:
        if self.response is None:
            return f
        with precision.scope(True):
            values = np.array(self.response(f), float)
        if values.shape != f.shape:
            raise ValueError(
                f"response must act on each fit by itself, but it turned shape {f.shape} into "
                f"{values.shape}"
            )
        return values

    def excess_risk(self, risk: float, y: np.ndarray, weights: np.ndarray) -> float:
        return np.inf  # the least value of the loss is not known

    def settings(self) -> dict[str, Any]:
        return {"has_response": self.response is not None}

    @classmethod
    def from_settings(cls, **settings: bool) -> Family:
        return cls(not_saved, _response_not_saved if settings.get("has_response") else None)

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jnp.asarray(jax.vmap(self.function)(y, f))

    def traced(self, sample: Sample) -> Family:
        def row_loss(f: jax.Array, y: jax.Array) -> jax.Array:
            return checks.real_scalar("the custom loss", self.function(y, f))

        scalar = jax.ShapeDtypeStruct((), sample.y.dtype)
        return TracedCustom(stage(row_loss, scalar, scalar, derivatives=2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TracedCustom(Family):
    """A custom loss with the values that it captured at the time of one call."""

    row_loss: Staged
    name = "custom"
    can_be_straight = True

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        return jax.vmap(lambda *row: self.row_loss(*row))(f, y)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        # The link is unknown, so begin at the best of a few likely places.
        residual = sample.y - offset
        guesses = [weighted_quantile(residual, sample.share, 0.5), mean(sample, residual), 0.0, 0.5]
        risks = np.array([risk_at(self, sample, offset + guess) for guess in guesses])
        best = int(np.argmin(np.where(np.isfinite(risks), risks, np.inf)))
        spread = mean(sample, np.abs(residual - guesses[0])) if best < 2 else 0.0
        return search_constant(self, sample, offset, guesses[best], spread or 1.0)


def not_saved(*_: object, **__: object) -> NoReturn:
    """Stands in for the caller's loss in a model that was loaded from a file."""
    raise ValueError("this model was loaded from a file, which does not hold its custom loss")


def _response_not_saved(f: np.ndarray) -> NoReturn:
    raise ValueError(
        "this model was loaded from a file, which does not hold its custom response; apply that "
        "to predict(X, scale='link')"
    )
