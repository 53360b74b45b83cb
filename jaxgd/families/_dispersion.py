"""What the families with a dispersion share: a likelihood, under either meaning of weights."""

import numpy as np

from jaxgd.families._base import Family, Nuisance


class Dispersed(Family):
    """The variance of y is known up to a factor, the dispersion.

    A row's log-density is `saturated_log_density`, less its deviance over twice its dispersion.
    """

    has_dispersion = True

    def saturated_log_density(self, y: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log-density where its mean is y itself, given each row's dispersion."""
        raise NotImplementedError

    def log_likelihood(
        self,
        y: np.ndarray,
        weights: np.ndarray,
        deviance: float,
        dispersion: float,
        nuisance: Nuisance,
    ) -> float:
        """The sum over the rows, where each is repeated as often as its weight says."""
        return self._sum(y, weights, np.ones(len(y)), deviance, dispersion)

    def log_likelihood_with_precisions(
        self, y: np.ndarray, weights: np.ndarray, deviance: float, dispersion: float
    ) -> float:
        """The sum over the rows, where each weight divides its row's dispersion."""
        counted = weights > 0
        repeats = np.ones(np.count_nonzero(counted))
        return self._sum(y[counted], repeats, weights[counted], deviance, dispersion)

    def _sum(
        self,
        y: np.ndarray,
        repeats: np.ndarray,
        precisions: np.ndarray,
        deviance: float,
        dispersion: float,
    ) -> float:
        rows = repeats.sum()
        if self.is_least_squares:  # at the dispersion of maximum likelihood, as in R
            dispersion, scaled_deviance = deviance / rows, rows
        else:
            scaled_deviance = deviance / np.float64(dispersion)
        saturated = repeats @ self.saturated_log_density(y, dispersion / precisions)
        return float(saturated - scaled_deviance / 2)
