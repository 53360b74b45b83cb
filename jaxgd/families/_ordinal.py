"""Classes in an order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd._design import columns
from jaxgd.families._base import Classes, Family, Reader, Sample, class_indicators, settings_only
from jaxgd.families._newton import minimum
from jaxgd.families._special import softplus


@settings_only
class Ordinal(Family):
    """Proportional odds: class k or a lower one has the log-odds `thresholds[k] - f`.

    The thresholds are the nuisance, estimated beside the fit by maximum likelihood. `y` holds
    numbers, or has a categorical dtype whose categories are in order.
    """

    name = "ordinal"
    predicts_classes = True
    nuisance_name = "thresholds"
    suits_glm = False
    separation = "The classes are separated"

    def read(self, y: Any, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        column = read("y", y)
        if classes is None and isinstance(column, columns.Factor) and not column.has_order:
            raise ValueError(
                "y must have an order for the ordinal family, but it holds text such as "
                f"{column.values[0]!r}. Give it an ordered categorical dtype, or use numbers."
            )
        return class_indicators(self, column, classes)

    def strata(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y.argmax(axis=1)

    def describe_classes(self, classes: tuple[Any, ...]) -> str:
        return "classes " + " < ".join(map(repr, classes))

    def loss(self, y: Any, f: jax.Array, nuisance: Any) -> jax.Array:
        # σ(a) - σ(b) = σ(a)·σ(-b)·(1 - exp(b - a)), which keeps its digits far from the thresholds.
        above, below = y[:, :-1] @ nuisance, y[:, 1:] @ nuisance
        gaps = y[:, 1:-1] @ jnp.log(-jnp.expm1(-jnp.diff(nuisance)))
        return (1 - y[:, -1]) * softplus(f - above) + (1 - y[:, 0]) * softplus(below - f) - gaps

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Any) -> jax.Array:
        if jnp.ndim(previous) == 0:
            below = jnp.cumsum(sample.share @ sample.y)[:-1]
            previous = jnp.log(below / (1 - below)) + sample.mean(f)
        return minimum(lambda thresholds: self.risk(sample, f, thresholds), previous)

    def predict(self, f: np.ndarray, nuisance: Any) -> np.ndarray:
        edges = np.concatenate([[-np.inf], nuisance, [np.inf]])
        above, below = edges[1:] - f[:, None], edges[:-1] - f[:, None]
        return special.expit(above) * special.expit(-below) * -np.expm1(-np.diff(edges))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if not (present := sample.y[sample.share > 0].any(axis=0)).all():
            raise ValueError(
                f"class {np.argmin(present) + 1} of the {len(present)} in y is in none of the rows "
                "that are fitted; merge it with a neighbour"
            )
        return 0.0
