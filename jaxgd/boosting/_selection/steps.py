"""Fit a model with the number of steps that the caller's `steps` asks for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted, warn_short
from jaxgd._models.additive.folds import Folds, FoldsLike, read_folds
from jaxgd._models.additive.model import fitted_on
from jaxgd._models.additive.units import Units
from jaxgd.boosting._engine.boost import boost
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._selection import aic, cross_validation
from jaxgd.boosting._selection.cross_validation import FOLDS, CrossValidation
from jaxgd.boosting._specification import Specification

DEFAULT_STEPS = 100
#: The lengths of path that a search tries in turn. The last is the cap.
SEARCHED_STEPS = (250, 1000, 4000, 10_000)
#: With fewer rows, the folds' choice is mostly chance, so the default does not ask them.
FEWEST_ROWS = 30
#: A fall is fast if it is over this share of the whole fall, or of the risk that is left to remove.
FAST_FALL = 0.01
#: A fall under this share of the whole is never fast, although an exact fit leaves still less.
NEGLIGIBLE_FALL = 1e-7

# The level of `fit`'s or `bands`' caller, seen from a function that `fit_steps` calls.
_CALLER = 5


class Search(NamedTuple):
    """The `best` number of steps on the longest path that was tried, which had this `length`."""

    best: int
    length: int

    @property
    def is_settled(self) -> bool:
        """Whether `best` is well before the end, where a dip may be a ripple on a falling curve."""
        return self.best <= 0.8 * self.length


def fit_steps(
    spec: Specification, steps: int | str | None, folds: FoldsLike | None, progress: bool | None
) -> BoostedModel:
    """The model of all rows. `steps` is a number, "aic", "cv", or `None` for the default."""
    if isinstance(steps, str):
        checks.choice("steps, unless it is a number,", steps, ("aic", "cv"))
    if folds is not None and steps is not None and steps != "cv":
        raise ValueError(f"folds choose the steps, so they go with steps='cv', not steps={steps!r}")
    given = None if folds is None else read_folds(spec, folds, "kfold", seed=0)
    if steps is None:
        return _fit_by_default(spec, given, progress)
    if not isinstance(steps, str):
        return _fit(spec, steps, progress)
    return _fit_by_aic(spec, progress) if steps == "aic" else _fit_by_folds(spec, given, progress)


def _fit(spec: Specification, steps: int, progress: bool | None) -> BoostedModel:
    steps, observations = spec.check_steps(steps), spec.observations
    with Driver(steps, progress) as driver:
        path = boost(spec, observations.weights, steps, driver)
    model = BoostedModel._at_end_of(path, **fitted_on(spec.family, spec.table, observations))
    if driver.interrupted:
        raise Interrupted(model)
    return model


def _fit_by_default(
    spec: Specification, folds: Folds | None, progress: bool | None
) -> BoostedModel:
    """`DEFAULT_STEPS` steps; or cross-validation's choice, if the risk is then falling fast."""
    model = _fit(spec, DEFAULT_STEPS, progress)
    is_tiny = aic.counted_rows(spec.observations.weights) < FEWEST_ROWS
    if spec.step_length == "gradient" or is_tiny:
        return model
    if not _falls_fast(spec, model.path.falls, model.risk[-1]):
        return model
    try:
        found, risks = _cross_validate(spec, folds, progress)
    except ValueError as error:
        warn_short(
            f"the risk was still falling fast after {DEFAULT_STEPS} steps, but cross-validation "
            f"could not choose their number: {error}. Give steps as a number.",
            stacklevel=_CALLER,
        )
        return model
    held_out = risks.risk.mean(axis=0)
    if not found.is_settled and _falls_fast(spec, -np.diff(held_out), held_out[-1]):
        warn_short(_at_cap(found, "cross-validated risk"), stacklevel=_CALLER)
    return model.at(found.best) if found.best <= model.steps else _fit(spec, found.best, progress)


def _falls_fast(spec: Specification, falls: np.ndarray, last_risk: float) -> bool:
    """Whether the last fifth of these steps gained much. The units of y do not matter."""
    recent, whole = falls[len(falls) * 4 // 5 :].sum(), falls.sum()
    left = spec.family.excess_risk(last_risk, spec.observations.y, spec.observations.weights)
    above_rounding = whole > 1e-13 * abs(last_risk)
    return above_rounding and recent > max(FAST_FALL * min(whole, left), NEGLIGIBLE_FALL * whole)


def _fit_by_folds(spec: Specification, folds: Folds | None, progress: bool | None) -> BoostedModel:
    found, _ = _cross_validate(spec, folds, progress)
    if not found.is_settled:
        warn_short(_at_cap(found, "cross-validated risk"), stacklevel=_CALLER)
    return _fit(spec, found.best, progress)


def _cross_validate(
    spec: Specification, folds: Folds | None, progress: bool | None
) -> tuple[Search, CrossValidation]:
    """The folds' choice, and their risks on the longest path that was tried."""
    if folds is None:
        units = Units.of(spec)
        units.require(2, "steps='cv'")
        folds = read_folds(spec, min(FOLDS, len(units)), "kfold", seed=0)
    tried = []

    def best_within(length: int) -> int:
        tried.append(cross_validation.run(spec, folds, length, progress))
        return tried[-1].best_steps

    # The curves of several predictors take turns, and are seldom done on the shortest path.
    is_slow = spec.predictor_count > 1 and bool(spec.candidates.blocks)
    first, *later = SEARCHED_STEPS
    return _search(best_within, (2 * first if is_slow else first, *later)), tried[-1]


def _fit_by_aic(spec: Specification, progress: bool | None) -> BoostedModel:
    method, tried = aic.read_method(spec.family, spec.candidates, None), []

    def best_within(length: int) -> int:
        tried.append(model := _fit(spec, length, progress))
        best = aic.criterion(model, spec.table, spec.observations, method).best_steps
        aic.refuse_if_interpolating(model.at(best), spec.observations)
        return best

    found = _search(best_within, SEARCHED_STEPS)
    if not found.is_settled:
        warn_short(_at_cap(found, "AIC"), stacklevel=_CALLER)
    best = tried[-1].at(found.best)
    aic.warn_if_saturated(best, spec.observations, stacklevel=_CALLER + 1)
    return best


def _search(best_within: Callable[[int], int], lengths: tuple[int, ...]) -> Search:
    """Try longer and longer paths, until the best step is well before the end or at the cap."""
    for length in lengths:
        if (found := Search(best_within(length), length)).is_settled:
            break
    return found


def _at_cap(found: Search, criterion: str) -> str:
    return (
        f"the {criterion} was still falling at the cap of {found.length:,} steps, or shortly "
        f"before: it is lowest at step {found.best:,}. Raise the rate, or give steps as a number."
    )
