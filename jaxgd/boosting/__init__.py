"""Componentwise boosting: each step fits every learner and takes a small step with the best."""

from jaxgd.boosting._aic import Criterion, aic
from jaxgd.boosting._cross_validation import CrossValidation, cross_validate
from jaxgd.boosting._fit import fit
from jaxgd.boosting._learners import categorical, linear, spline
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._stability import Stability, stability

__all__ = [
    "BoostedModel",
    "Criterion",
    "CrossValidation",
    "Stability",
    "aic",
    "categorical",
    "cross_validate",
    "fit",
    "linear",
    "spline",
    "stability",
]
