"""`jaxgd.glm.path`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core import checks
from jaxgd._core.status import Cause, ConvergenceWarning, Interrupted
from jaxgd._engine.driver import Driver
from jaxgd._model.summary import table
from jaxgd.glm._fit import fit_task, model_of
from jaxgd.glm._model import GLM
from jaxgd.glm._newton import NewtonSolver
from jaxgd.glm._options import FitInputs, not_negative, read_task
from jaxgd.glm._regression import Estimate, Regression
from jaxgd.glm._rounds import Rounds
from jaxgd.glm._warnings import warn

# Before the last step, which leaves far less; unless a nuisance has yet to follow that step.
TOLERANCE, WITH_NUISANCE = 1e-6, 1e-9
LEAST_L1_RATIO = 1e-3  # a ridge never reaches 0, so as in glmnet it starts where this would
SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path:
    """What `jaxgd.glm.path` returns: a fit for each of `penalties`, which fall.

    Attributes:
        models: The `GLM` of each.
        spreads: The standard deviation of each of `terms`.
    """

    penalties: np.ndarray
    l1_ratio: float
    models: tuple[GLM, ...]
    spreads: np.ndarray
    _task: FitInputs | None
    _checksums: np.ndarray

    @property
    def terms(self) -> tuple[str, ...]:
        return self.models[0].design.terms

    @functools.cached_property
    def slopes(self) -> np.ndarray:
        """Penalties by terms, on the original scale; by classes and terms if it is multinomial."""
        return np.stack([model.slopes for model in self.models])

    @property
    def intercepts(self) -> np.ndarray:
        """One for each penalty; for each penalty and class if it is multinomial."""
        each = np.array([[own.intercept for own in model.predictors] for model in self.models])
        return each if self.models[0].parameters else each[:, 0]

    @property
    def deviances(self) -> np.ndarray:
        """Those of the training rows."""
        return np.array([model.deviance for model in self.models])

    @property
    def sizes(self) -> np.ndarray:
        """How many terms have a slope that is not 0."""
        return np.array(
            [np.count_nonzero(np.atleast_2d(x.slopes).any(axis=0)) for x in self.models]
        )

    def at(self, penalty: float) -> GLM:
        """The fit for a penalty. One that is not among `penalties` is fitted now, not interpolated.

        For that the path refers to X. A copy or a pickle of it does not, and has only `penalties`.
        """
        penalty = not_negative("penalty", penalty)
        nearest = int(np.argmin(abs(self.penalties - penalty)))
        if abs(self.penalties[nearest] - penalty) <= 1e-12 * penalty:
            return self.models[nearest]
        if self._task is None or self._has_changed(self._task):
            cause = "X has changed since" if self._task else "a copy of a path holds no rows"
            raise ValueError(
                f"the path has no fit for the penalty {penalty:g}, and {cause}; the nearest that "
                f"it has is penalties[{nearest}]"
            )
        model, found = fit_task(self._task, self.l1_ratio * penalty, (1 - self.l1_ratio) * penalty)
        warn(found)
        if model.result.cause == Cause.CTRL_C:
            raise Interrupted(model)
        return model

    def _has_changed(self, task: FitInputs) -> bool:
        with task.scope():
            now = _checksums(Regression(task, self.l1_ratio, 1 - self.l1_ratio, for_path=True))
        return not np.allclose(now, self._checksums, rtol=1e-9, atol=0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_task": None}

    def __repr__(self) -> str:
        first, sizes = self.models[0], self.sizes
        places = np.unique(np.linspace(0, len(self.models) - 1, SHOWN).round().astype(int))
        rows = [
            (str(k), f"{self.penalties[k]:.4g}", f"{sizes[k]:,}", f"{self.models[k].deviance:.6g}")
            for k in places
        ]
        headline = (
            f"GLM path: {first.family.name}, l1_ratio={self.l1_ratio:g}, {len(self.models):,} "
            f"penalties, {len(self.terms):,} terms"
        )
        if short := sum(not model.result.converged for model in self.models):
            headline += f", {short:,} NOT CONVERGED"
        return "\n".join([headline, *table([("", "penalty", "slopes", "deviance"), *rows])])


def _checksums(regression: Regression) -> np.ndarray:
    """One for each term. They tell if the caller has changed X, which the task shares."""
    matrix = regression.source.matrix
    return matrix.transposed_times(np.random.default_rng(0).random(matrix.shape[0]))


def path(
    X: Any,
    y: Any,
    *,
    family: Any = "gaussian",
    l1_ratio: float = 1.0,
    penalties: Any = 100,
    min_ratio: float | None = None,
    standardize: bool = True,
    penalty_factor: Any = None,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    strata: Any = None,
    max_rounds: int = 200,
    progress: bool | None = None,
) -> Path:
    """Fit the elastic net for many penalties, each from the last one's answer, as glmnet does.

    For a penalty λ it is the fit of `glm.fit` with `l1=λ * l1_ratio` and `l2=λ * (1 - l1_ratio)`.

    Args:
        X, y, family: As for `fit`.
        l1_ratio: From 0 for the ridge to 1 for the lasso.
        penalties: The values, which are put in falling order; or how many. Those then run evenly
            on a log scale, from the least that leaves every penalised slope at 0.
        min_ratio: With a count of penalties, the last over the first. The default is 1e-4, or 0.01
            if there are fewer rows than terms.
        standardize: Whether the penalty acts on each slope times its column's standard deviation.
            The slopes come back on the original scale either way.
        penalty_factor, intercept, weights, offset, strata, max_rounds: As for `fit`.
        progress: Whether to show a bar. `None` shows one after two seconds in a terminal.

    Returns:
        The `penalties`, `slopes` and `intercepts`, and `at` for a `GLM`. After Ctrl-C, the
        finished part is the `result` of `jaxgd.Interrupted`.
    """
    grid = read_grid(l1_ratio, penalties, min_ratio)
    given = {"weights": weights, "offset": offset, "strata": strata, "intercept": intercept}
    given |= {"standardize": standardize, "penalty_factor": penalty_factor}
    task = read_task("glm.path", X, y, family=family, max_rounds=max_rounds, **given)
    with task.scope(), Driver(grid.length, progress, unit="fit") as driver:
        result, found = whole_path(task, grid, driver)
    warn(found)
    if result is None or len(result.models) < grid.length:
        raise Interrupted(result)
    return result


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


class Tracer:
    """Follows a task down its penalties. Needs the task's `scope`."""

    def __init__(self, task: FitInputs, l1_ratio: float) -> None:
        self.regression = Regression(task, l1_ratio, 1 - l1_ratio, for_path=True)
        self.warnings = self.regression.warnings
        self._start = self.regression.start_with_spared()

    def penalties(self, grid: Grid) -> np.ndarray:
        if grid.values is not None:
            return grid.values
        own, weights = self.regression, self.regression.task.observed.weights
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
        solver, task = NewtonSolver(own.problem, len(penalties)), own.task
        tolerance = (
            WITH_NUISANCE
            if task.family.has_nuisance and own.problem.dtype == np.float64
            else TOLERANCE
        )
        for count, scale in enumerate(penalties.tolist(), done + 1):
            if scale:
                penalty = own.penalty.times(scale)
                point = own.approach(solver, point, scale, last)
                descent = Rounds(own.problem, penalty, point, tolerance, on_path=True)
                solution = own.solution(descent, penalty, descent.run(solver, task.max_rounds))
                make: Any = functools.partial(model_of, own, descent, solution, scale)
                point, last = descent.point, scale
            else:  # its terms may be collinear or separated, which only a plain fit looks for
                model, found = fit_task(task, 0, 0)
                solution = Estimate(
                    model.predictors, model.nuisance, float(model.result.value), model.result
                )
                make = functools.partial(dataclasses.replace, model)
                self.warnings += [x for x in found if type(x) is not ConvergenceWarning]
            if solution.result.cause == Cause.CTRL_C:
                raise KeyboardInterrupt
            if solution.result.cause in (Cause.OUT_OF_ROUNDS, Cause.FIT_STALLED):
                short.append(f"{scale:g}: {solution.result.message}")
            yield solution, make
            driver.end_chunk(count)
            if driver.interrupted:
                break
        if short:
            self.warnings.append(
                ConvergenceWarning(
                    f"{len(short):,} of the path's fits fell short, first at the penalty {short[0]}"
                )
            )


def whole_path(task: FitInputs, grid: Grid, driver: Driver) -> tuple[Path | None, list[Warning]]:
    """As far as it gets before Ctrl-C, and what to warn of."""
    checks.fits_in_memory(
        f"a path of {grid.length:,} penalties for {task.table.describe_size()}",
        16 * grid.length * len(task.table.design.terms),
        "use fewer penalties",
    )
    try:
        tracer, models = Tracer(task, grid.l1_ratio), []
    except KeyboardInterrupt:
        return None, []
    own, penalties = tracer.regression, tracer.penalties(grid)
    if grid.values is None and task.penalty_factor and not own.is_penalised:
        raise ValueError("penalty_factor is 0 for every column, so there is no path; use glm.fit")
    try:
        for _, make in tracer.follow(penalties, driver):
            models.append(make())
    except KeyboardInterrupt:
        driver.interrupted = True
    if not models:
        return None, tracer.warnings
    spreads = own.coding.reported_spreads(own.moments[1], own.response.share)
    finished = penalties[: len(models)]
    result = Path(finished, grid.l1_ratio, tuple(models), spreads, task, _checksums(own))
    return result, tracer.warnings
