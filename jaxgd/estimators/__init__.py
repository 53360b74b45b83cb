"""Boosting and GLMs as scikit-learn estimators."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "jaxgd.estimators needs scikit-learn: run pip install '.[sklearn]' in a clone of jaxgd",
        name="sklearn",
    )

from jaxgd.estimators._boosting import BoostingClassifier, BoostingRegressor
from jaxgd.estimators._glm import GLMClassifier, GLMClassifierCV, GLMRegressor, GLMRegressorCV

__all__ = [
    "BoostingClassifier",
    "BoostingRegressor",
    "GLMClassifier",
    "GLMClassifierCV",
    "GLMRegressor",
    "GLMRegressorCV",
]
