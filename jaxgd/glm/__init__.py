"""Generalised linear models that need no tuning, with ridge, lasso and elastic net."""

from jaxgd.glm._fit import fit
from jaxgd.glm._model import GLM
from jaxgd.glm._warnings import CollinearityWarning, SeparationWarning

__all__ = ["GLM", "CollinearityWarning", "SeparationWarning", "fit"]
