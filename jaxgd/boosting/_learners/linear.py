"""A straight line."""

import numpy as np

from jaxgd._models.additive.term import Term, read_by, term_kind
from jaxgd._models.design.splines import BSplines


def linear(by: str | None = None) -> Term:
    """A straight line, which is the default. Each level of a factor competes by itself.

    Args:
        by: A column z, to fit (a + b·x)·z. A factor gets a line for each level but the first.
    """
    return Linear(by=read_by(by))


@term_kind
class Linear(Term):
    """A line. Without `by` it is no block of coefficients: it competes as centred columns."""

    kind = "linear"
    size, offsets, free = 2, (0, 1), 2

    def band(self, *x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return BSplines(*self.extents[0], cells=1, degree=1).band(*x)

    def penalty(self) -> np.ndarray:
        return np.zeros((2, 2))
