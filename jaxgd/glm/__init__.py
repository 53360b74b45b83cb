"""Generalised linear models: fits with standard errors, and paths of the lasso and the ridge."""

from jaxgd.glm._fit import fit
from jaxgd.glm._model import GLM
from jaxgd.glm._path import Path, path
from jaxgd.glm._selection.call import cross_validate
from jaxgd.glm._selection.result import CrossValidation
from jaxgd.glm._warnings import CollinearityWarning, SeparationWarning

__all__ = [
    "GLM",
    "CollinearityWarning",
    "CrossValidation",
    "Path",
    "SeparationWarning",
    "cross_validate",
    "fit",
    "path",
]
