"""The losses that `jaxgd.boosting` and `jaxgd.glm` fit."""

from jaxgd.families._base import Family
from jaxgd.families._cox import Cox
from jaxgd.families._custom import Custom
from jaxgd.families._likelihood import Binomial, Gamma, NegativeBinomial, Poisson
from jaxgd.families._residual import Expectile, Gaussian, Huber, Laplace, Quantile

__all__ = [
    "Binomial",
    "Cox",
    "Custom",
    "Expectile",
    "Family",
    "Gamma",
    "Gaussian",
    "Huber",
    "Laplace",
    "NegativeBinomial",
    "Poisson",
    "Quantile",
]
