"""Classes in an order."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxgd._models.design import columns
from jaxgd._models.design.inputs import Target
from jaxgd.families._base import Classes, Family, Label, Nuisance, Reader, settings_only
from jaxgd.families._classes import class_indicators
from jaxgd.families._curvature import Derivatives, Diagonal, Profiled
from jaxgd.families._newton import MAX_HALVINGS, MAX_ROUNDS, minimum
from jaxgd.families._sample import Sample
from jaxgd.families._special import softplus

LONGEST_STEP = 30.0  # on the link scale; from the straight part of the loss, Newton's has no bound


@settings_only
class Ordinal(Family):
    """Proportional odds: class k or a lower one has the log-odds `thresholds[k] - f`.

    The thresholds are the nuisance, estimated beside the fit by maximum likelihood. `y` holds
    numbers, or has a categorical dtype whose categories are in order.
    """

    name = "ordinal"
    predicts_classes = True
    nuisance_name = "thresholds"
    ignores_constant = True
    separation = "The classes are separated"

    def read(self, y: Target, read: Reader, classes: Classes) -> tuple[np.ndarray, Classes]:
        column = read("y", y)
        if classes is None and isinstance(column, columns.Factor) and not column.has_order:
            raise ValueError(
                "y must have an order for the ordinal family, but it holds text such as "
                f"{column.values[0]!r}. Give it an ordered categorical dtype, or use numbers."
            )
        return class_indicators(self, column, classes)

    def balanced(self, y: np.ndarray, classes: Classes) -> np.ndarray:
        return y.argmax(axis=1)

    def describe_classes(self, classes: tuple[Label, ...]) -> str:
        return "classes " + " < ".join(map(repr, classes))

    def loss(self, y: jax.Array, f: jax.Array, nuisance: Nuisance) -> jax.Array:
        # σ(a) - σ(b) = σ(a)·σ(-b)·(1 - exp(b - a)), which keeps its digits far from the thresholds.
        above, below = y[:, :-1] @ nuisance, y[:, 1:] @ nuisance
        gaps = y[:, 1:-1] @ jnp.log(-jnp.expm1(-jnp.diff(nuisance)))
        return (1 - y[:, -1]) * softplus(f - above) + (1 - y[:, 0]) * softplus(below - f) - gaps

    def fit_nuisance(self, sample: Sample, f: jax.Array, previous: Nuisance) -> jax.Array:
        if jnp.ndim(previous) == 0:
            below = jnp.cumsum(sample.share @ sample.y)[:-1]
            previous = jnp.log(below / (1 - below)) + sample.mean(f)
        return minimum(lambda thresholds: self.risk(sample, f, thresholds), jnp.asarray(previous))

    def derivatives(self, sample: Sample, f: np.ndarray, nuisance: Nuisance) -> Derivatives:
        """The derivatives at the best thresholds for `f`, which Newton's method finds."""
        if np.ndim(nuisance) == 0:
            nuisance = special.logit(np.cumsum(sample.share @ sample.y)[:-1]) + sample.share @ f
        at, step, fall = _at_thresholds(sample, f, np.asarray(nuisance))
        for _ in range(MAX_ROUNDS if fall > 0 else 0):
            is_last, longest = fall <= 1e-13 * at.risk, min(1, LONGEST_STEP / abs(step).max())
            for length in longest * 0.5 ** np.arange(1 if is_last else MAX_HALVINGS):
                trial = _at_thresholds(sample, f, at.nuisance + length * step)
                if trial.derivatives.risk <= at.risk * (1 + 1e-11):
                    break
            else:
                break
            is_last |= trial.derivatives.risk >= at.risk
            at, step, fall = trial
            if is_last or not fall > 0:
                break
        return at

    def predict(self, f: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        edges = np.concatenate([[-np.inf], np.asarray(nuisance), [np.inf]])
        above, below = edges[1:] - f[:, None], edges[:-1] - f[:, None]
        return special.expit(above) * special.expit(-below) * -np.expm1(-np.diff(edges))

    def best_constant(self, sample: Sample, offset: np.ndarray) -> float:
        if not (present := sample.y[sample.share > 0].any(axis=0)).all():
            raise ValueError(
                f"class {np.argmin(present) + 1} of the {len(present)} in y is in none of the rows "
                "that are fitted; merge it with a neighbour"
            )
        return 0.0


class _Iterate(NamedTuple):
    """The `derivatives` at some thresholds, Newton's `step` from them, and its expected `fall`."""

    derivatives: Derivatives
    step: np.ndarray
    fall: float


def _at_thresholds(sample: Sample, f: np.ndarray, thresholds: np.ndarray) -> _Iterate:
    """The derivatives if these were the best thresholds, Newton's step to those, and its gain."""
    share, tops, bottoms = sample.share, sample.y[:, :-1].T, sample.y[:, 1:].T
    above, below = f - thresholds @ tops, thresholds @ bottoms - f
    upper, lower = share * (1 - sample.y[:, -1]), share * (1 - sample.y[:, 0])
    (over, under), gaps = special.expit([above, below]), np.diff(thresholds)
    inner_share, differences = (share @ sample.y)[1:-1], np.diff(np.eye(len(thresholds)), axis=0)
    risk = upper @ np.logaddexp(0, above) + lower @ np.logaddexp(0, below)
    risk -= inner_share @ np.log(-np.expm1(-gaps))
    if not np.isfinite(risk):  # as when the thresholds are out of order
        return _Iterate(Derivatives(np.inf, f, Diagonal(f), thresholds), 0 * thresholds, 0.0)
    push = 1 / np.expm1(gaps)
    gradient = bottoms @ (lower * under) - tops @ (upper * over) - inner_share * push @ differences
    upper_curvature = upper * over * special.expit(-above)
    lower_curvature = lower * under * special.expit(-below)
    cross = -(tops * upper_curvature + bottoms * lower_curvature)
    inner = differences.T * (inner_share * push * (1 + push)) @ differences

    def slopes() -> np.ndarray:
        of_gaps = (differences.T * push) @ (share * sample.y[:, 1:-1].T)
        return bottoms * (lower * under) - tops * (upper * over) - of_gaps

    curvature = Profiled(
        upper_curvature + lower_curvature, cross, inner - np.diag(cross.sum(axis=1)), slopes
    )
    found = Derivatives(float(risk), upper * over - lower * under, curvature, thresholds)
    half = gradient @ curvature.root
    return _Iterate(found, step=-curvature.root @ half, fall=float(half @ half) / 2)
