"""B-splines on equally spaced knots."""

import dataclasses
import functools
import math

import numpy as np


@functools.cache
def pieces(degree: int) -> np.ndarray:
    """The polynomial pieces of the B-splines of a degree.

    Entry (k, j) multiplies tᵏ in the j-th spline that is not zero, t of the way along a cell.
    """
    table = np.zeros((degree + 1, degree + 1))
    for power, j in np.ndindex(table.shape):
        table[power, j] = math.comb(degree, power) * sum(
            (-1) ** i * math.comb(degree + 1, i) * (degree - j - i) ** (degree - power)
            for i in range(degree - j + 1)
        )
    return table / math.factorial(degree)


@dataclasses.dataclass(frozen=True)
class BSplines:
    """Splines of one degree on `cells` equal intervals of [lower, upper].

    Degree 0 on [0, cells] is the indicators of a factor's codes.
    """

    lower: float
    upper: float
    cells: int
    degree: int

    @property
    def width(self) -> int:
        """How many splines there are."""
        return self.cells + self.degree

    def position(self, x: np.ndarray) -> np.ndarray:
        """`x` in cells from the lower end."""
        return (np.asarray(x, float) - self.lower) / ((self.upper - self.lower) / self.cells)

    def locate(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cell of each value, and how far along it the value lies, from 0 to 1."""
        inside = np.clip(self.position(x), 0, self.cells)
        cell = np.minimum(inside.astype(np.int32), self.cells - 1)
        return cell, inside - cell

    def band(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each value's cell, and the splines that are not zero there, with tangents at the ends."""
        cell, along = self.locate(x)
        powers = np.vander(along, self.degree + 1, increasing=True)
        beyond = self.position(x) - cell - along
        powers[:, 1:] += beyond[:, None] * np.arange(1, self.degree + 1) * powers[:, :-1]
        return cell, np.einsum("ik,kj->ij", powers, pieces(self.degree))

    def gram(self, cell: np.ndarray, along: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The weighted products of the splines with one another, over located rows."""
        moments, cell = [], cell.astype(np.intp)
        for _ in range(2 * self.degree + 1):
            moments.append(np.bincount(cell, weights, self.cells))
            weights = weights * along
        powers, table = np.arange(self.degree + 1), pieces(self.degree)
        by_cell = table.T @ np.transpose(moments)[:, powers[:, None] + powers] @ table
        gram, places = np.zeros((self.width, self.width)), np.arange(self.cells)[:, None] + powers
        np.add.at(gram, (places[:, :, None], places[:, None, :]), by_cell)
        return gram

    def curve(self, coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The weighted sum of the splines, continued along its tangent beyond either end."""
        cell, along = self.locate(x)
        windows = np.lib.stride_tricks.sliding_window_view(coefficients, self.degree + 1)
        value, slope = np.zeros_like(along), np.zeros_like(along)
        for by_cell in (pieces(self.degree) @ windows.T)[::-1]:
            value, slope = value * along + by_cell[cell], slope * along + value
        return value + slope * (self.position(x) - cell - along)
