"""The record of a fit: which learner won each step, and what it added."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._design.table import Table
from jaxgd._model.model import Curve
from jaxgd.boosting._learners import Roster

ARRAYS = ("winners", "increments", "centres", "spreads", "rates", "falls", "risk", "nuisance")


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    """A step adds its increment times `x - centre` for a linear learner, or a block's basis.

    `increments` holds the steps' coefficients end to end. `spreads` are the standard deviations of
    the linear winners' columns, and 1 for the others. `rates` are the rates after any halving, and
    `falls` are what each step took off the risk, leaving aside any change of the loss itself.
    `risk` and `nuisance` begin at step 0, where the fit is `start`.
    """

    roster: Roster
    start: float
    step_length: str
    winners: np.ndarray
    increments: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    rates: np.ndarray
    falls: np.ndarray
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
        arrays += [x[:steps] for x in (self.centres, self.spreads, self.rates, self.falls)]
        arrays += [self.risk[: steps + 1], self.nuisance[: steps + 1]]
        return Path(self.roster, self.start, self.step_length, *arrays)

    def by_learner(self, first: int, last: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each winner among steps [first, last), with those steps and their increments."""
        winners = self.winners[first:last]
        for number in np.unique(winners).tolist():
            steps = first + np.flatnonzero(winners == number)
            yield number, steps, self._increments(number, steps)

    def increment(self, step: int) -> np.ndarray:
        return self.increments[self._firsts[step] : self._firsts[step + 1]]

    def _increments(self, number: int, steps: np.ndarray) -> np.ndarray:
        return self.increments[self._firsts[steps, None] + np.arange(self.roster.widths[number])]

    def coefficients(self) -> dict[str, Any]:
        """The `intercept`, `slopes` and `curves` of the model at the end of the path."""
        intercept, used = self.slopes_at(np.array([len(self)]))
        slopes = np.zeros(len(self.roster.design.terms))
        slopes[list(used)] = [slope[0] for slope in used.values()]
        curves = {}
        for number, (column, basis, *_) in self.roster.blocks.items():
            if basis.degree:
                steps = np.flatnonzero(self.winners == number)
                curves[column] = Curve(basis, self._increments(number, steps).sum(axis=0))
        constant, slopes = self.roster.design.contrasts(float(intercept[0]), slopes)
        return {"intercept": constant, "slopes": slopes, "curves": curves}

    def slopes_at(self, steps: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The intercept after each of `steps`, and the slope of each roster term that has one."""
        intercept = np.full(len(steps), self.start)
        slopes: dict[int, np.ndarray] = {}
        for number, own, increments in self.by_learner(0, len(self)):
            wins = np.searchsorted(own, steps)
            sums = np.where(wins > 0, increments.cumsum(axis=0)[wins - 1].T, 0)
            if number not in self.roster.blocks:
                intercept += sums[0] * (-self.centres[own[0]] if number else 1)
                slopes |= {number - 1: sums[0]} if number else {}
            elif not self.roster.blocks[number].basis.degree:
                intercept += sums[0]
                slopes |= dict(enumerate(sums[1:] - sums[0], number - 1))
        return intercept, slopes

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
