"""Componentwise boosting: each step fits every learner and takes a small step with the best."""

from jaxgd.boosting._fit import fit
from jaxgd.boosting._learners.categorical import categorical
from jaxgd.boosting._learners.linear import linear
from jaxgd.boosting._learners.random import random
from jaxgd.boosting._learners.spline import spline
from jaxgd.boosting._learners.surface import surface
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._selection.aic import Criterion, aic
from jaxgd.boosting._selection.bands import Bands, bands
from jaxgd.boosting._selection.cross_validation import CrossValidation, cross_validate
from jaxgd.boosting._selection.stability import Stability, stability

__all__ = [
    "Bands",
    "BoostedModel",
    "Criterion",
    "CrossValidation",
    "Stability",
    "aic",
    "bands",
    "categorical",
    "cross_validate",
    "fit",
    "linear",
    "random",
    "spline",
    "stability",
    "surface",
]
