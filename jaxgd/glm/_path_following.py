"""The fits of a path, one after another, each from the last."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd._core.status import Cause, ConvergenceWarning
from jaxgd.glm._estimate import Estimate, estimate_of
from jaxgd.glm._fit import fit_inputs, model_of
from jaxgd.glm._grid import Mix
from jaxgd.glm._model import GLM
from jaxgd.glm._options import FitInputs
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.newton import NewtonSolver
from jaxgd.glm._solver.rounds import Rounds
from jaxgd.glm._starts import infinite_penalty_start, warm_start

# Before the last step, which leaves far less; unless a nuisance has yet to follow that step.
TOLERANCE, TOLERANCE_WITH_NUISANCE = 1e-6, 1e-9


class PathFit(NamedTuple):
    """The fit at one penalty. Its model is made on demand, since a fold needs none."""

    estimate: Estimate
    make_model: Callable[[], GLM]


class PathFollower:
    """Follows a fit down its penalties. Needs the `scope` of its inputs.

    Attributes:
        start: The fit that an infinite penalty would give.
        warnings: What the caller is to be told of the fits so far.
    """

    def __init__(self, inputs: FitInputs, mix: Mix) -> None:
        self.regression = Regression(inputs, *mix.weights(), for_path=True)
        self.warnings = self.regression.warnings
        self.start = infinite_penalty_start(self.regression)

    def follow(self, penalties: np.ndarray, driver: Driver, done: int = 0) -> Iterator[PathFit]:
        """Yield each fit, until Ctrl-C. The progress bar has counted `done` fits before these."""
        failures = []
        fits = zip(penalties, self._fits(penalties), strict=True)
        for count, (penalty, fit) in enumerate(fits, done + 1):
            result = fit.estimate.result
            if result.cause == Cause.CTRL_C:
                raise KeyboardInterrupt
            if result.cause in (Cause.OUT_OF_ROUNDS, Cause.FIT_STALLED):
                failures.append(f"{penalty:g}: {result.message}")
            yield fit
            driver.end_chunk(count)
            if driver.interrupted:
                break
        if failures:
            self.warnings.append(
                ConvergenceWarning(
                    f"{len(failures):,} of the path's fits fell short, first at the penalty "
                    f"{failures[0]}"
                )
            )

    def _fits(self, penalties: np.ndarray) -> Iterator[PathFit]:
        regression, problem = self.regression, self.regression.problem
        solver = NewtonSolver(problem, len(penalties))
        tolerance = TOLERANCE
        if regression.inputs.family.has_nuisance and problem.dtype == np.float64:
            tolerance = TOLERANCE_WITH_NUISANCE
        point, last = self.start, np.inf
        for scale in penalties.tolist():
            if not scale:
                yield self._unpenalised_fit()
                continue
            penalty = regression.penalty.times(scale)
            point = warm_start(regression, solver, point, scale=scale, last_scale=last)
            rounds = Rounds(problem, penalty, point, tolerance=tolerance, on_path=True)
            result = rounds.run(solver, regression.inputs.max_rounds)
            estimate = estimate_of(regression, rounds, penalty, result)
            point, last = rounds.point, scale
            yield PathFit(
                estimate, functools.partial(model_of, regression, rounds, estimate, scale)
            )

    def _unpenalised_fit(self) -> PathFit:
        """The fit at the penalty 0. Only a plain fit looks for collinear or separated terms."""
        model, found = fit_inputs(self.regression.inputs, l1=0, l2=0)
        self.warnings += [x for x in found if type(x) is not ConvergenceWarning]
        estimate = Estimate(
            predictors=model.predictors,
            nuisance=model.nuisance,
            risk=float(model.result.value),
            result=model.result,
        )
        return PathFit(estimate, lambda: model)
