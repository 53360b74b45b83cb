"""Wald intervals for a model's predictions."""

from typing import Any

import numpy as np

from jaxgd._models.design.table import FeatureTable
from jaxgd.families import Family
from jaxgd.glm._inference.covariance import Covariance

NUDGE = 1e-5


def errors_of_fit(
    covariance: Covariance, table: FeatureTable, f: np.ndarray, slopes: np.ndarray | None = None
) -> np.ndarray:
    """The standard error of each of `f`; or of functions of it, with `slopes` as `log_odds` has."""
    split, predictors, found = table.split(), len(np.atleast_2d(f)), []
    for own in table.row_chunks(
        covariance.root.shape[1] * (predictors if slopes is None else len(slopes))
    ):
        rows = split.matrix.rows(own)
        loadings = covariance.loadings(rows, split.terms, predictors)
        if slopes is None:
            loadings = loadings[:predictors]
        else:
            loadings = np.einsum("kci,kri->cri", slopes[..., own], loadings)
        variance = np.einsum("kri,kri->ki", loadings, loadings)
        found.append(np.sqrt(variance + covariance.own_variance(rows, split.terms, predictors)))
    return np.hstack(found) if found else np.zeros(f.shape if slopes is None else slopes.shape[1:])


def log_odds(family: Family, f: np.ndarray, nuisance: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those of each class against the rest, as classes by rows, and their derivatives.

    The first axis of the derivatives has each predictor, and then each threshold.
    """
    predictors, count = len(np.atleast_2d(f)), np.size(nuisance) * np.ndim(nuisance)
    nudge = min(NUDGE, np.diff(np.ravel(nuisance)).min(initial=1) / 100)

    def at(change: np.ndarray) -> np.ndarray:
        moved = (f + change[:predictors, None]).reshape(f.shape)
        p = family.predict(moved, nuisance + change[predictors:] if count else nuisance).T
        p = np.maximum(p, 1e-300)
        return np.log(p) - np.log((1 - np.eye(len(p))) @ p)

    changes = nudge * np.eye(predictors + count)
    return at(0 * changes[0]), np.array([(at(x) - at(-x)) / (2 * nudge) for x in changes])
