"""Wald tests and intervals for a model's parameters."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxgd._core import checks


class Wald(NamedTuple):
    """Estimates with their standard errors. Their ratios follow Student's t with `residual_df`."""

    estimates: np.ndarray
    errors: np.ndarray
    residual_df: float

    @property
    def statistics(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(np.isfinite(self.errors), self.estimates / self.errors, np.nan)

    @property
    def p_values(self) -> np.ndarray:
        """Those of two-sided tests for 0."""
        return 2 * special.stdtr(self.residual_df, -abs(self.statistics))

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper ends."""
        level = checks.number_between("level", level, 0, 1)
        margin = self.errors * float(special.stdtrit(self.residual_df, (1 + level) / 2))
        return self.estimates - margin, self.estimates + margin
