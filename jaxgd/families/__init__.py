"""The losses that `jaxgd.boosting` and `jaxgd.glm` fit."""

from jaxgd.families._base import Family
from jaxgd.families._binomial import Binomial
from jaxgd.families._cox import Cox
from jaxgd.families._custom import Custom
from jaxgd.families._distribution import Distribution
from jaxgd.families._expectile import Expectile
from jaxgd.families._gamma import Gamma
from jaxgd.families._gaussian import Gaussian
from jaxgd.families._huber import Huber
from jaxgd.families._laplace import Laplace
from jaxgd.families._multinomial import Multinomial
from jaxgd.families._negative_binomial import NegativeBinomial
from jaxgd.families._normal import Normal
from jaxgd.families._ordinal import Ordinal
from jaxgd.families._poisson import Poisson
from jaxgd.families._quantile import Quantile
from jaxgd.families._tweedie import Tweedie
from jaxgd.families._zero_inflated_poisson import ZeroInflatedPoisson

__all__ = [
    "Binomial",
    "Cox",
    "Custom",
    "Distribution",
    "Expectile",
    "Family",
    "Gamma",
    "Gaussian",
    "Huber",
    "Laplace",
    "Multinomial",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Quantile",
    "Tweedie",
    "ZeroInflatedPoisson",
]
