"""The record of a fit: which learner won each step, and what it added."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxgd._models.additive.predictor import Predictor
from jaxgd._models.additive.term import Curve
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.candidates import Candidates, Columns

_FOR_EACH_STEP = ("winners", "predictors", "centres", "spreads", "rates", "strides", "falls")
_FROM_STEP_ZERO = ("risk", "nuisance", "mandatory")
ARRAYS = ("start", "increments", "mandatory_spreads", *_FOR_EACH_STEP, *_FROM_STEP_ZERO)


@dataclasses.dataclass(frozen=True, eq=False)
class BoostingPath:
    """Every step of a fit, from which the model at any step can be rebuilt.

    A step adds its increment times `x - centre` for a linear learner, or a block's basis.
    `increments` holds the steps' coefficients end to end. `spreads` are the standard deviations of
    the linear winners' columns, and 1 for the others. `rates` are the rates after any halving, and
    `falls` are what each step took off the risk, leaving aside any change of the loss itself.
    `predictors` are the places of those that the steps changed; `start` has a constant for each, or
    is a scalar if there is just one. `mandatory` holds, as steps by predictors, the whole intercept
    and slopes of the mandatory columns. Their standard deviations are `mandatory_spreads`.
    `mandatory`, `risk` and `nuisance` begin at step 0.

    `strides` are what each winner's penalty was divided by. Above 1, a random effect's
    centre is the part of its increment that the model gives to the intercept or the line of `by`.
    """

    candidates: Candidates
    start: np.ndarray
    step_length: str
    winners: np.ndarray
    predictors: np.ndarray
    increments: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    rates: np.ndarray
    strides: np.ndarray
    falls: np.ndarray
    risk: np.ndarray
    nuisance: np.ndarray
    mandatory: np.ndarray
    mandatory_spreads: np.ndarray

    def __post_init__(self) -> None:
        for name in ARRAYS:
            getattr(self, name).setflags(write=False)

    def __len__(self) -> int:
        return len(self.winners)

    @functools.cached_property
    def _firsts(self) -> np.ndarray:
        """Where each step's coefficients begin in `increments`, and where the last one's end."""
        return np.append(0, np.cumsum(self.candidates.widths[self.winners]))

    def until(self, steps: int) -> "BoostingPath":
        """The path of the first `steps` steps."""
        arrays: dict[str, Any] = {name: getattr(self, name)[:steps] for name in _FOR_EACH_STEP}
        arrays |= {name: getattr(self, name)[: steps + 1] for name in _FROM_STEP_ZERO}
        return dataclasses.replace(
            self, increments=self.increments[: self._firsts[steps]], **arrays
        )

    def totals(self, values: np.ndarray | None = None) -> np.ndarray:
        """The sum of `values` over each learner's steps, or their count: predictors by numbers."""
        shape = self.start.size, len(self.candidates.widths)
        return np.bincount(self.choices, values, shape[0] * shape[1]).reshape(shape)

    @property
    def choices(self) -> np.ndarray:
        """Each step's predictor and winner, as one number."""
        return self.predictors.astype(int) * len(self.candidates.widths) + self.winners

    def by_learner(
        self, place: int, first: int, last: int
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each winner of a predictor among steps [first, last), its steps and their increments."""
        winners = np.where(self.predictors[first:last] == place, self.winners[first:last], -1)
        for number in np.unique(winners[winners >= 0]).tolist():
            steps = first + np.flatnonzero(winners == number)
            yield number, steps, self._increments(number, steps)

    def increment(self, step: int) -> np.ndarray:
        """What one step added to its winner's coefficients."""
        return self.increments[self._firsts[step] : self._firsts[step + 1]]

    def _increments(self, number: int, steps: np.ndarray) -> np.ndarray:
        """Steps by coefficients, for some steps that one learner won."""
        firsts, offsets = self._firsts[steps, None], np.arange(self.candidates.widths[number])
        places = firsts + offsets
        return self.increments[places]

    def _means(self, steps: np.ndarray) -> np.ndarray:
        """What each of a block's steps gave to a line or to the intercept."""
        return np.where(self.strides[steps] > 1, self.centres[steps], 0)

    def last_predictors(self) -> tuple[Predictor, ...]:
        """The predictors of the model at the end of the path."""
        return tuple(map(self._last_predictor, range(self.start.size)))

    def _last_predictor(self, place: int) -> Predictor:
        intercept, used = self.slopes_at(np.array([len(self)]), place)
        slopes = np.zeros(len(self.candidates.design.terms))
        slopes[list(used)] = [slope[0] for slope in used.values()]
        curves = []
        for number, term in self.candidates.blocks.items():
            if not term.as_slopes:
                steps = np.flatnonzero((self.winners == number) & (self.predictors == place))
                total = self._increments(number, steps).sum(axis=0)
                curves.append(Curve(term, total - self._means(steps).sum()))
        return Predictor(
            *self.candidates.design.contrasts(float(intercept[0]), slopes), tuple(curves)
        )

    def slopes_at(self, steps: np.ndarray, place: int) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The intercept after each of `steps`, and the slope of each term that has one."""
        candidates, design = self.candidates, self.candidates.design
        intercept = np.full(len(steps), self.start.flat[place])
        slopes: dict[int, np.ndarray] = {}

        def add(first: int, rows: np.ndarray) -> None:
            for term, row in enumerate(rows, first):
                slopes[term] = slopes[term] + row if term in slopes else row

        if candidates.mandatory:
            ones, *others = self.mandatory[steps, place].T
            intercept += ones
            slopes |= zip(candidates.terms_of(candidates.mandatory).tolist(), others, strict=True)
        for number, own, increments in self.by_learner(place, 0, len(self)):
            wins = np.searchsorted(own, steps)
            if (block := candidates.blocks.get(number)) and not block.as_slopes:
                if (means := self._means(own)).any():
                    given = np.append(0, np.cumsum(means))[wins]
                    if block.by is None:
                        intercept += given
                    else:
                        add(design.span(block.by).start, given[None])
                continue
            sums = np.where(wins > 0, increments.cumsum(axis=0)[wins - 1].T, 0)
            if not number:
                intercept += sums[0]
            elif not block:
                intercept -= np.append(0, np.cumsum(increments[:, 0] * self.centres[own]))[wins]
                add(number - 1, sums)
            elif design.skipped(name := block.columns[0]):
                intercept += sums[0]
                add(design.span(name).start, sums[1:] - sums[0])
            else:
                add(design.span(name).start, sums)
        return intercept, slopes

    def fits(self, table: FeatureTable, start: np.ndarray, length: int) -> Iterator[np.ndarray]:
        """The fit at steps 0 to the end, in arrays of `length` steps. `start` includes any offset.

        The last array is filled up by repeating the final fit.
        """
        f, candidates = np.atleast_2d(start), self.candidates

        @functools.lru_cache(16)
        def columns_of(number: int, centre: float) -> Columns:
            return candidates.columns(number, table, centre)

        mandatory = candidates.mandatory_columns(table) if candidates.mandatory else None
        for first in range(-1, len(self), length):
            fits = np.zeros((length, *f.shape))
            fits[0] = f
            for place in range(len(f)):
                for number, steps, increments in self.by_learner(
                    place, max(first, 0), first + length
                ):
                    centres = self.centres[steps, None]
                    columns = columns_of(number, centres[0, 0])
                    if columns.shape[1] > 1:
                        added = (columns @ increments.T).T
                    elif (centres == centres[0]).all():
                        added = increments * columns.T
                    else:
                        added = increments * (columns.T - (centres - centres[0]))
                    fits[steps - first, place] += added
            for before, row in zip(fits, fits[1:], strict=False):
                row += before
            f = fits[-1].copy()
            if mandatory is not None:
                own = self.mandatory[np.minimum(first + 1 + np.arange(length), len(self))]
                fits += (own.reshape(-1, own.shape[2]) @ mandatory).reshape(fits.shape)
            yield fits.reshape(length, *start.shape)
