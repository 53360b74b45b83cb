"""`minimize` and `least_squares`: descent on the whole objective.

Other folders import only the names that are exported here.
"""

from jaxgd._minimize.call import minimize
from jaxgd._minimize.constraints import Constraint
from jaxgd._minimize.least_squares_call import least_squares
from jaxgd._minimize.uncertainty.call import Uncertainty

__all__ = ["Constraint", "Uncertainty", "least_squares", "minimize"]
