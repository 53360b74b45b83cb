"""Problems on which to race rules, and optax's rules to race against. See `jaxgd.benchmark`."""

from jaxgd.problems._baselines import baselines
from jaxgd.problems._problem import Problem
from jaxgd.problems._realistic import realistic
from jaxgd.problems._suite import suite

__all__ = ["Problem", "baselines", "realistic", "suite"]
