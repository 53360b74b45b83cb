"""Coordinates in which a Hessian is the identity, so that distances have no units."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

EPS = float(np.finfo(np.float64).eps)
FLAT = 1e-14  # a curvature this small, beside a unit diagonal, is rounding error


class Metric(NamedTuple):
    """The inverse of a Hessian, as `frame @ frame.T + diag(variance)`.

    Attributes:
        flat: The directions without curvature, as columns. `frame` gives them a little.
        variance: Not 0 only for the levels of a large factor, which need no columns of `frame`.
        inflation: The largest variance inflation factor, leaving `flat` aside.
    """

    frame: np.ndarray
    flat: np.ndarray
    variance: np.ndarray
    inflation: float

    @classmethod
    def of(
        cls, hessian: np.ndarray, scale: np.ndarray | None = None, level: float = FLAT
    ) -> "Metric":
        """A direction is flat if its curvature is under `level`, in units of `scale`."""
        scale = (column_scales(np.diag(hessian)) if scale is None else scale)[:, None]
        unit = hessian / scale / scale.T
        frame, flat = _inverse_factor(unit), unit[:, :0]
        if frame is None or not _inflation(frame) < 1 / level:
            values, vectors = linalg.eigh(unit, driver="evd")
            frame, flat = vectors / np.sqrt(np.maximum(values, level)), vectors[:, values < level]
        inflation = _inflation(frame[:, flat.shape[1] :])
        return cls(frame / scale, flat / scale, np.zeros(len(unit)), inflation)

    def among(self, chosen: np.ndarray) -> "Metric":
        """The same for more coefficients, of which only the `chosen` can move."""
        if chosen.all():
            return self
        frame, flat, variance = (np.zeros((len(chosen), *x.shape[1:])) for x in self[:3])
        frame[chosen], flat[chosen], variance[chosen] = self[:3]
        return Metric(frame, flat, variance, self.inflation)

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return -self.frame @ (gradient @ self.frame) - self.variance * gradient


def column_scales(diagonal: np.ndarray) -> np.ndarray:
    """What to divide each row and column by for a unit diagonal; 1 where there is no curvature."""
    return np.sqrt(np.where(diagonal > 0, diagonal, 1))


def _inverse_factor(unit: np.ndarray) -> np.ndarray | None:
    if not unit.size:
        return unit
    factor, failed = linalg.lapack.dpotrf(unit)
    return None if failed else linalg.lapack.dtrtri(factor, overwrite_c=True)[0]


def _inflation(frame: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", frame, frame).max(initial=1))
