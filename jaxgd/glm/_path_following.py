"""The penalties of a path, and its fits one after another, each from the last."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._core.status import Cause, ConvergenceWarning
from jaxgd._models.additive.options import not_negative
from jaxgd.glm._fit import fit_inputs, model_of
from jaxgd.glm._options import FitInputs
from jaxgd.glm._regression import Estimate, Regression
from jaxgd.glm._solver.newton import NewtonSolver
from jaxgd.glm._solver.rounds import Rounds

# Before the last step, which leaves far less; unless a nuisance has yet to follow that step.
TOLERANCE, WITH_NUISANCE = 1e-6, 1e-9
LEAST_L1_RATIO = 1e-3  # a ridge never reaches 0, so as in glmnet it starts where this would


class Grid(NamedTuple):
    """The caller's choice of penalties: their `values`, or else just how many."""

    l1_ratio: float
    length: int
    values: np.ndarray | None
    min_ratio: float | None


def read_grid(l1_ratio: Any, penalties: Any, min_ratio: Any) -> Grid:
    if (l1_ratio := not_negative("l1_ratio", l1_ratio)) > 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, got {l1_ratio:g}")
    if min_ratio is not None:
        min_ratio = checks.number_between("min_ratio", min_ratio, 0, 1)
    if np.ndim(penalties) == 0:
        if isinstance(penalties, float | np.floating):
            raise ValueError(
                f"penalties must be a count or a list of values, got {penalties}; for that one "
                f"penalty write [{penalties}]"
            )
        return Grid(l1_ratio, checks.count("penalties", penalties), None, min_ratio)
    if np.ndim(penalties) > 1 or not len(penalties):
        raise ValueError(
            f"penalties must be a count or a list of values, got shape {np.shape(penalties)}"
        )
    if min_ratio is not None:
        raise ValueError("min_ratio goes with a count of penalties, not with their values")
    values = [not_negative(f"penalties[{k}]", x) for k, x in enumerate(penalties)]
    return Grid(l1_ratio, len(values), np.sort(values)[::-1], None)


class PathFollower:
    """Follows a fit down its penalties. Needs the `scope` of its inputs."""

    def __init__(self, inputs: FitInputs, l1_ratio: float) -> None:
        self.regression = Regression(inputs, l1_ratio, 1 - l1_ratio, for_path=True)
        self.warnings = self.regression.warnings
        self._start = self.regression.start_with_spared()

    def penalties(self, grid: Grid) -> np.ndarray:
        if grid.values is not None:
            return grid.values
        own, weights = self.regression, self.regression.inputs.observations.weights
        is_wide = np.count_nonzero(weights) < len(own.coding.table.design.terms)
        first = (1 + 1e-9) * own.largest_l1(self._start) / max(grid.l1_ratio, LEAST_L1_RATIO) or 1.0
        return np.geomspace(
            first, first * (grid.min_ratio or (0.01 if is_wide else 1e-4)), grid.length
        )

    def follow(
        self, penalties: np.ndarray, driver: Driver, done: int = 0
    ) -> Iterator[tuple[Estimate, Any]]:
        """Each fit, and a function that makes its model. Ctrl-C ends it early."""
        own, point, last, short = self.regression, self._start, np.inf, []
        solver, inputs = NewtonSolver(own.problem, len(penalties)), own.inputs
        tolerance = (
            WITH_NUISANCE
            if inputs.family.has_nuisance and own.problem.dtype == np.float64
            else TOLERANCE
        )
        for count, scale in enumerate(penalties.tolist(), done + 1):
            if scale:
                penalty = own.penalty.times(scale)
                point = own.approach(solver, point, scale, last)
                rounds = Rounds(own.problem, penalty, point, tolerance, on_path=True)
                estimate = own.estimate(rounds, penalty, rounds.run(solver, inputs.max_rounds))
                make: Any = functools.partial(model_of, own, rounds, estimate, scale)
                point, last = rounds.point, scale
            else:  # its terms may be collinear or separated, which only a plain fit looks for
                model, found = fit_inputs(inputs, 0, 0)
                estimate = Estimate(
                    model.predictors, model.nuisance, float(model.result.value), model.result
                )
                make = functools.partial(dataclasses.replace, model)
                self.warnings += [x for x in found if type(x) is not ConvergenceWarning]
            if estimate.result.cause == Cause.CTRL_C:
                raise KeyboardInterrupt
            if estimate.result.cause in (Cause.OUT_OF_ROUNDS, Cause.FIT_STALLED):
                short.append(f"{scale:g}: {estimate.result.message}")
            yield estimate, make
            driver.end_chunk(count)
            if driver.interrupted:
                break
        if short:
            self.warnings.append(
                ConvergenceWarning(
                    f"{len(short):,} of the path's fits fell short, first at the penalty {short[0]}"
                )
            )
