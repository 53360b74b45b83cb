"""A loss written by the caller."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._core import checks
from jaxgd._core.staging import Staged, stage
from jaxgd.families._base import Family, Sample, mean, risk_at, search_constant, weighted_quantile


@dataclasses.dataclass(frozen=True, init=False)
class Custom(Family):
    """Any loss: `loss(y, f)` is a JAX function of one row's response and fit, both scalars.

    Its gradient comes from `jax.grad`. Predictions are `f` itself on either scale. A saved model
    predicts without the loss, which is code and so is not in the file.
    """

    function: Callable[[Any, Any], Any]
    name = "custom"

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        checks.function("loss", loss)
        object.__setattr__(self, "function", loss)

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jax.vmap(self.function)(y, f)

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

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        return jax.vmap(lambda *row: self.row_loss(*row))(f, y)

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        # The link is unknown, so begin at the best of a few likely places.
        residual = sample.y - offset
        guesses = [weighted_quantile(residual, sample.share, 0.5), mean(sample, residual), 0.0, 0.5]
        risks = np.array([risk_at(self, sample, offset + guess) for guess in guesses])
        best = int(np.argmin(np.where(np.isfinite(risks), risks, np.inf)))
        spread = mean(sample, np.abs(residual - guesses[0])) if best < 2 else 0.0
        return search_constant(self, sample, offset, guesses[best], spread or 1.0)


def loss_not_saved(y: Any, f: Any) -> Any:
    raise ValueError("this model was loaded from a file, which does not hold its custom loss")
