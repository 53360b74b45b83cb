"""`jaxgd.glm.fit`."""

import dataclasses
import gc
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.status import Cause, Interrupted, warn_short
from jaxgd._design.reading import read_table
from jaxgd._design.table import Table
from jaxgd._model.model import fitted_on, with_baseline_hazard
from jaxgd._model.observations import Observations, read_observations, refuse_transformation
from jaxgd._model.predictor import Predictor
from jaxgd.families import Family, _names
from jaxgd.glm._basis import NONE_COLLINEAR, Collinear, centred_basis, conditioned_basis
from jaxgd.glm._columns import Columns, StoredColumns, refuse_large_square
from jaxgd.glm._factors import fitted_terms, reported_terms
from jaxgd.glm._lasso import LassoSolver
from jaxgd.glm._model import GLM
from jaxgd.glm._problem import NullFit, Problem
from jaxgd.glm._response import Response
from jaxgd.glm._rounds import Descent, Solver
from jaxgd.glm._shapes import padded_shape
from jaxgd.glm._smooth import SmoothSolver
from jaxgd.glm._stochastic import StochasticSolver
from jaxgd.glm._warnings import warn_collinear, warn_separated


def fit(
    X: Any,
    y: Any,
    *,
    family: Any = "gaussian",
    l1: float = 0.0,
    l2: float = 0.0,
    intercept: bool = True,
    weights: Any = None,
    offset: Any = None,
    method: str = "batch",
    seed: int = 0,
    max_rounds: int = 200,
) -> GLM:
    """Minimise the weighted mean of half the deviance, plus `l1 * |β|₁ + l2 / 2 * |β|²`.

    Scaling and preconditioning are internal: the penalties and the coefficients are on the
    original scale of X. The intercept is never penalised. A penalty acts on every level of a
    factor, so the order of the levels does not matter.

    Args:
        X: A 2-D array, or a pandas, polars or Arrow frame. Text and categories give indicators.
        y: The response; two classes or proportions for `"binomial"`, and `(time, event)` for
            `"cox"`.
        family: A name or an object of `jaxgd.families`, with a smooth loss and one predictor.
        l1: The lasso's weight. It gives exact zeros.
        l2: The ridge's weight.
        intercept: Whether to fit one. If so, a constant column of X gets the slope 0. If not,
            the first factor has a term for every level.
        weights: One for each row, not negative. Only their ratios matter.
        offset: A known term for each row, on the link scale, such as log exposure.
        method: `"batch"`, or `"stochastic"`, which makes no copy of an array or a memory map.
        seed: Fixes the order of the rows for `"stochastic"`.
        max_rounds: The most rounds of descent, each from a fresh Hessian. A few usually do.

    Returns:
        A `GLM`, whose `result` is the run.

    Raises:
        Interrupted: On Ctrl-C. Its `result` is the model after the last whole round.

    Warns:
        SeparationWarning: If no finite fit exists. It names the columns.
        CollinearityWarning: If columns were left out as combinations of earlier ones.
        ConvergenceWarning: If the fit fell short for another reason.
    """
    checks.choice("method", method, ("batch", "stochastic"))
    if not isinstance(intercept, bool | np.bool_):
        raise TypeError(f"intercept must be True or False, got {intercept!r}")
    options = _Options(
        _smooth_family(family, method),
        _penalty("l1", l1),
        _penalty("l2", l2),
        bool(intercept),
        method == "stochastic",
        checks.count("seed", seed, minimum=0),
        checks.count("max_rounds", max_rounds),
    )
    refuse_transformation("glm.fit")
    table = read_table(X, check_finite=False)
    observed = read_observations(table, options.family, y, weights, offset)
    with precision.scope(True), np.errstate(all="ignore"):  # what is not finite is looked for
        model = _fit(table.referenced_by(observed.weights), observed, options)
    gc.collect(0)  # JAX lets go of the working copy of X only at a collection
    if model.result.cause == Cause.CTRL_C:
        raise Interrupted(model)
    if model.result.cause in (Cause.OUT_OF_ROUNDS, Cause.FIT_STALLED):
        warn_short(model.result.message)
    return model


@dataclasses.dataclass(frozen=True)
class _Options:
    family: Family
    l1: float
    l2: float
    intercept: bool
    stochastic: bool
    seed: int
    max_rounds: int


def _smooth_family(given: Any, method: str) -> Family:
    family = _names.resolve(given)
    if not family.suits_glm:
        raise ValueError(f"glm.fit cannot fit the {family.name} family; use jaxgd.boosting.fit")
    if family.is_kinked:
        raise ValueError(
            f"family must be smooth, but the {family.name} loss has a kink. Use Huber or "
            "Expectile, or jaxgd.boosting.fit."
        )
    if family.is_coupled and method == "stochastic":
        raise ValueError("method must be 'batch' for the cox family: its rows share risk sets")
    return family


def _penalty(name: str, weight: Any) -> float:
    number = checks.number_between(name, weight, -np.inf, np.inf)
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {weight!r}")
    return number


def _fit(table: Table, observed: Observations, options: _Options) -> GLM:
    family, penalised = options.family, bool(options.l1 or options.l2)
    free_level = options.intercept or family.is_coupled  # whose risk ignores a constant
    table = fitted_terms(table, observed.weights, penalised, free_level)
    terms = table.design.terms
    problem, solver, collinear = _prepare(table, observed, options)
    may_separate = family.separation is not None
    descent = Descent(problem, solver, may_separate and not penalised)
    result = descent.run(options.max_rounds)
    intercept, slopes = problem.columns.basis.original(descent.point.coefficients, len(terms))
    design, intercept, slopes = reported_terms(
        table, observed.weights, intercept if free_level else None, slopes
    )
    table = dataclasses.replace(table, design=design)
    if family.is_coupled:  # no intercept is estimated; this one keeps hazards in range
        mean_fit = float(problem.response.share @ table.times(slopes))
        intercept = -mean_fit if options.intercept else 0.0

    if collinear.terms:
        warn_collinear(collinear, terms, int(np.count_nonzero(problem.columns.share)))
    if descent.escape is not None:
        warn_separated(family, [terms[x] for x in problem.columns.terms_in(descent.escape)])
    model = GLM(
        **fitted_on(family, table, observed),
        predictors=(Predictor(intercept, slopes),),
        nuisance=descent.point.rows.nuisance,
        l1=options.l1,
        l2=options.l2,
        collinear=tuple(terms[x] for x in collinear.terms),
        result=result,
    )
    return with_baseline_hazard(model, table, observed)


def _prepare(
    table: Table, observed: Observations, options: _Options
) -> tuple[Problem, Solver, Collinear]:
    rows, terms, l1, l2 = len(table), len(table.design.terms), options.l1, options.l2
    if options.stochastic:
        refuse_large_square(terms)
    table = dataclasses.replace(table, data=table.matrix())  # a frame is slow to read by rows
    response = Response(options.family, observed, padded_shape(rows, min(terms, rows) + 1)[0])
    null, share, collinear = NullFit.of(response), response.informative_share(), NONE_COLLINEAR
    basis = centred_basis(table, share, ones=options.intercept or response.coupled)
    if not basis.width:
        raise ValueError("X is 0 in every row and intercept is False, so there is nothing to fit")
    if not l1:
        basis, collinear = conditioned_basis(Columns(table, basis, share), l2 / null.curvature)
    columns = Columns(table, basis, share)
    if options.stochastic:
        problem = Problem(columns, response, null, l1, l2)
        return problem, StochasticSolver(problem, options.seed), collinear
    shape = (rows, basis.width) if l1 else (response.length, padded_shape(rows, basis.width)[1])
    stored = StoredColumns(columns, shape)
    problem = Problem(stored, response, null, l1, l2)
    return problem, LassoSolver(problem) if l1 else SmoothSolver(problem, stored), collinear
