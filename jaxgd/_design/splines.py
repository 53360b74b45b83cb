"""B-splines on equally spaced knots."""

import dataclasses
import functools
import math

import numpy as np


@functools.cache
def pieces(degree: int) -> np.ndarray:
    """Entry (k, j) multiplies tᵏ in the j-th spline that is not zero, t of the way along a cell."""
    table = np.zeros((degree + 1, degree + 1))
    for power, j in np.ndindex(table.shape):
        table[power, j] = math.comb(degree, power) * sum(
            (-1) ** i * math.comb(degree + 1, i) * (degree - j - i) ** (degree - power)
            for i in range(degree - j + 1)
        )
    return table / math.factorial(degree)


@dataclasses.dataclass(frozen=True)
class Basis:
    """Splines of one degree on `cells` equal intervals of [lower, upper].

    Degree 0 on [0, cells] is the indicators of a factor's codes.
    """

    lower: float
    upper: float
    cells: int
    degree: int

    @property
    def width(self) -> int:
        return self.cells + self.degree

    def position(self, x: np.ndarray) -> np.ndarray:
        """`x` in cells from the lower end."""
        return (np.asarray(x, float) - self.lower) / ((self.upper - self.lower) / self.cells)

    def _locate(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inside = np.clip(position, 0, self.cells)
        cell = np.minimum(inside.astype(np.intp), self.cells - 1)
        return cell, inside - cell

    def matrix(self, x: np.ndarray) -> np.ndarray:
        """Rows by splines, for `x` within the range."""
        cell, along = self._locate(self.position(x))
        matrix = np.zeros((len(cell), self.width))
        band = np.vander(along, self.degree + 1, increasing=True) @ pieces(self.degree)
        np.put_along_axis(matrix, cell[:, None] + np.arange(self.degree + 1), band, axis=1)
        return matrix

    def curve(self, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The weighted sum of the splines, continued along its tangent beyond either end."""
        position = self.position(x)
        cell, along = self._locate(position)
        windows = np.lib.stride_tricks.sliding_window_view(coefficients, self.degree + 1)
        value, slope = np.zeros_like(along), np.zeros_like(along)
        for by_cell in (pieces(self.degree) @ windows.T)[::-1]:
            value, slope = value * along + by_cell[cell], slope * along + value
        return value + slope * (position - cell - along)
