"""The record of a fit: which learner won each step, and what it added."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._design.table import Table
from jaxgd._model.model import Curve
from jaxgd.boosting._learners import Roster

ARRAYS = ("winners", "increments", "centres", "rates", "risk", "nuisance")


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """Step m adds `increment * (x - centre)` for a linear learner, or a block's basis times its own.

    `increments` holds the steps' coefficients end to end. `rates` are the rates after any
    halving. `risk` and `nuisance` begin at step 0, where the fit is `start`.
    """

    roster: Roster
    start: float
    winners: np.ndarray
    increments: np.ndarray
    centres: np.ndarray
    rates: np.ndarray
    risk: np.ndarray
    nuisance: np.ndarray

    def __post_init__(self) -> None:
        for name in ARRAYS:
            getattr(self, name).setflags(write=False)

    def __len__(self) -> int:
        return len(self.winners)

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        return np.append(0, np.cumsum(self.roster.widths[self.winners]))

    def until(self, steps: int) -> "Path":
        arrays = [self.winners[:steps], self.increments[: self._firsts[steps]]]
        arrays += [self.centres[:steps], self.rates[:steps]]
        arrays += [self.risk[: steps + 1], self.nuisance[: steps + 1]]
        return Path(self.roster, self.start, *arrays)

    def by_learner(self, first: int, last: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each winner among steps [first, last), with those steps and their increments."""
        winners = self.winners[first:last]
        for number in np.unique(winners).tolist():
            steps = first + np.flatnonzero(winners == number)
            places = self._firsts[steps, None] + np.arange(self.roster.widths[number])
            yield number, steps, self.increments[places]

    def coefficients(self) -> dict[str, Any]:
        """The `intercept`, `slopes` and `curves` of the model at the end of the path."""
        blocks, design = self.roster.blocks, self.roster.design
        firsts = self.increments[self._firsts[:-1]] * ~np.isin(self.winners, list(blocks))
        sums = np.bincount(self.winners, firsts, len(self.roster.widths)).astype(float)
        intercept, slopes = self.start + sums[0] - np.sum(firsts * self.centres), sums[1:]
        curves = {}
        for number, (column, basis, _) in blocks.items():
            places = self._firsts[:-1][self.winners == number, None] + np.arange(basis.width)
            total = self.increments[places].sum(axis=0)
            if basis.degree:
                curves[column] = Curve(basis, total)
            else:
                intercept += total[0]
                slopes[design.span(column)] = total[1:] - total[0]
        return {"intercept": float(intercept), "slopes": slopes, "curves": curves}

    def fits(self, table: Table, offset: np.ndarray, length: int) -> Iterator[np.ndarray]:
        """The fit of each row at steps 0 to the end, as arrays of `length` steps by rows.

        The last array is filled up by repeating the final fit.
        """
        f = offset + self.start
        for first in range(-1, len(self), length):
            changes = np.zeros((length, len(table)))
            changes[0] = f
            for number, steps, increments in self.by_learner(max(first, 0), first + length):
                columns = self.roster.columns(number, table, self.centres[steps[0]])
                changes[steps - first] += (
                    (columns @ increments.T).T if columns.shape[1] > 1 else increments * columns.T
                )
            for before, row in zip(changes, changes[1:], strict=False):
                row += before
            f = changes[-1].copy()
            yield changes
