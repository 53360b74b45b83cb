"""The standard errors of a model's predictions, by the delta method."""

import numpy as np

from jaxgd._models.design.table import FeatureTable
from jaxgd.families import Family
from jaxgd.families._base import Nuisance
from jaxgd.glm._inference.covariance import Covariance

DIFFERENCE_STEP = 1e-5


def errors_of_fit(
    covariance: Covariance, table: FeatureTable, f: np.ndarray, jacobian: np.ndarray | None = None
) -> np.ndarray:
    """The standard error of each of `f`; or of functions of it, whose `jacobian` is given."""
    split, predictors, errors = table.split(), len(np.atleast_2d(f)), []
    outputs = predictors if jacobian is None else len(jacobian)
    for chunk in table.row_chunks(covariance.root.shape[1] * outputs):
        rows = split.matrix.rows(chunk)
        loadings = covariance.loadings(rows, split.terms, predictors)
        if jacobian is None:
            loadings = loadings[:predictors]
        else:
            loadings = np.einsum("kci,kri->cri", jacobian[..., chunk], loadings)
        variance = np.einsum("kri,kri->ki", loadings, loadings)
        errors.append(np.sqrt(variance + covariance.level_variance(rows, split.terms, predictors)))
    if not errors:
        return np.zeros(f.shape if jacobian is None else jacobian.shape[1:])
    return np.hstack(errors)


def log_odds(family: Family, f: np.ndarray, nuisance: Nuisance) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds of each class against the rest, as classes by rows, and their Jacobian.

    The Jacobian's first axis has each predictor, and then each threshold.
    """
    predictors = len(np.atleast_2d(f))
    thresholds = np.size(nuisance) if np.ndim(nuisance) else 0
    step = min(DIFFERENCE_STEP, np.diff(np.ravel(nuisance)).min(initial=1) / 100)

    def at(change: np.ndarray) -> np.ndarray:
        moved = (f + change[:predictors, None]).reshape(f.shape)
        p = family.predict(moved, nuisance + change[predictors:] if thresholds else nuisance).T
        p = np.maximum(p, 1e-300)
        return np.log(p) - np.log((1 - np.eye(len(p))) @ p)

    changes = step * np.eye(predictors + thresholds)
    return at(np.zeros(len(changes))), np.array([(at(x) - at(-x)) / (2 * step) for x in changes])
