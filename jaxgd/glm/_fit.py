"""`jaxgd.glm.fit`."""

import numpy as np

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.status import Cause, ConvergenceWarning, Interrupted
from jaxgd._models.additive.model import fitted_on, with_baseline_hazard
from jaxgd._models.additive.options import FamilyLike, not_negative
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.glm._estimate import Estimate, estimate_of
from jaxgd.glm._inference.figures import infer
from jaxgd.glm._model import GLM
from jaxgd.glm._options import FitInputs, PenaltyFactor, read_inputs, smooth_family
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.convergence import TOLERANCE
from jaxgd.glm._solver.newton import NewtonSolver
from jaxgd.glm._solver.rounds import Rounds, RoundSolver
from jaxgd.glm._solver.stochastic import StochasticSolver
from jaxgd.glm._starts import constant_start, infinite_penalty_start, warm_start
from jaxgd.glm._warnings import warn

FEW_ROWS, FEW_ROWS_TOLERANCE = 4096, 1e-13  # a smooth fit of no more can afford its last digits
LEAST_STOCHASTIC_TOLERANCE = 1e-6


def fit(
    X: Features,
    y: Target,
    *,
    family: FamilyLike = "gaussian",
    l1: float = 0.0,
    l2: float = 0.0,
    standardize: bool = False,
    penalty_factor: PenaltyFactor | None = None,
    intercept: bool = True,
    weights: PerRow | None = None,
    frequencies: bool = False,
    offset: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    method: str = "batch",
    seed: int = 0,
    max_rounds: int = 200,
) -> GLM:
    """Minimise the weighted mean of half the deviance, plus `l1 * |β|₁ + l2 / 2 * |β|²`.

    Scaling and preconditioning are internal: the coefficients are on the original scale of X. The
    intercept is never penalised. A penalty acts on every level of a factor, so the order of the
    levels does not matter. With an intercept, a factor of two levels has only one indicator. A
    level whose rows all have weight 0 gets the median effect of the others.

    A fit has converged when Newton's step would change it by a negligible share of a typical
    residual, so the test does not depend on the units. For `"batch"` that share is at most 1e-10,
    or 1e-6 for a float32 X; for `"stochastic"` it is 1e-6, or 1e-5. Once rounding stops all
    progress, 1e-7 or 1e-4 is accepted. A large fit uses the cores that other processes leave free,
    so on a busy machine its last digits can vary.

    Sparse columns stay sparse, unless they have entries in an eighth of the rows or the table is
    small. For accuracy, up to 64 columns that are nearly but not exactly collinear are also made
    dense; any more of those count as collinear. A Cox fit learns nothing from rows that are at risk
    at no event, so only the other rows decide whether a column is constant or collinear.

    Args:
        X: A 2-D array, a SciPy sparse matrix, or a pandas, polars or Arrow frame. Text and
            categories give indicators.
        y: The response; two classes or proportions for `"binomial"`, classes for `"multinomial"`
            and `"ordinal"`, and `(time, event)` or `(start, stop, event)` for `"cox"`.
        family: A name or an object of `jaxgd.families`, with a smooth loss.
        l1: The lasso's weight. It gives exact zeros.
        l2: The ridge's weight.
        standardize: Whether the penalty acts on each slope times its column's standard deviation,
            so that the units of X do not matter.
        penalty_factor: What to multiply both weights by, as a dict by column name or a number for
            each column. A column with 0 is not penalised, and one that is not named has 1.
        intercept: Whether to fit one. If so, a constant column of X gets the slope 0. If not,
            the first factor has a term for every level.
        weights: One for each row, not negative. In the Gaussian, gamma, Tweedie, Huber and
            expectile families they are precisions, so only their ratios matter. In the others they
            count as repeated rows.
        frequencies: Whether the weights count as repeated rows in every family. That changes the
            standard errors and the likelihood, not the coefficients.
        offset: A known term for each row, on the link scale, such as log exposure.
        strata: For `"cox"`, a label for each row. Each stratum has its own baseline hazard.
        groups: A label for each row, such as its patient. The standard errors are then
            cluster-robust: they hold however the rows of a group depend on one another. With
            `frequencies`, their small-sample factor takes the sum of the weights for the rows.
        method: `"batch"`, or `"stochastic"`, which makes no copy of an array or a memory map.
            Columns that stay sparse need no such copy, so with any of those it is `"batch"`.
        seed: Fixes the order of the rows for `"stochastic"`.
        max_rounds: The most rounds of descent; for `"batch"`, Newton steps. A few usually do.

    Returns:
        A `GLM`, whose `result` is the run. With no penalty it has standard errors.

    Raises:
        Interrupted: On Ctrl-C. Its `result` is the model after the last whole round.

    Warns:
        SeparationWarning: If no finite fit exists. It names the columns.
        CollinearityWarning: If columns were left out as combinations of earlier ones.
        ConvergenceWarning: If the fit fell short for another reason.
    """
    checks.choice("method", method, ("batch", "stochastic"))
    family, seed = smooth_family("glm.fit", family), checks.count("seed", seed, minimum=0)
    if method == "stochastic" and (family.is_coupled or family.predicts_classes):
        raise ValueError(f"method must be 'batch' for the {family.name} family")
    l1, l2 = not_negative("l1", l1), not_negative("l2", l2)
    inputs = read_inputs(
        "glm.fit",
        X,
        y,
        family=family,
        standardize=standardize,
        penalty_factor=penalty_factor,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        offset=offset,
        strata=strata,
        groups=groups,
        max_rounds=max_rounds,
    )
    return fit_and_warn(inputs, l1, l2, seed=seed if method == "stochastic" else None)


def fit_and_warn(inputs: FitInputs, l1: float, l2: float, *, seed: int | None = None) -> GLM:
    """The model, with its warnings given. Ctrl-C raises `Interrupted` with the model so far."""
    model, found = fit_inputs(inputs, l1, l2, seed=seed)
    warn(found)
    if model.result.cause == Cause.CTRL_C:
        raise Interrupted(model)
    return model


def fit_inputs(
    inputs: FitInputs, l1: float, l2: float, *, seed: int | None = None
) -> tuple[GLM, list[Warning]]:
    """The model, and what to warn of. A `seed` asks for the stochastic method."""
    with inputs.scope():
        regression = Regression(inputs, l1, l2, streamed=seed is not None)
        rounds, result = _descend(regression, seed)
        regression.note_separation(rounds.separation)
        estimate = estimate_of(regression, rounds, regression.penalty, result)
        model = model_of(regression, rounds, estimate)
    if result.cause in (Cause.OUT_OF_ROUNDS, Cause.FIT_STALLED):
        return model, [*regression.warnings, ConvergenceWarning(result.message)]
    return model, regression.warnings


def _descend(regression: Regression, seed: int | None) -> tuple[Rounds, Result]:
    """Run the solver from its start."""
    inputs, problem, penalty = regression.inputs, regression.problem, regression.penalty
    start = infinite_penalty_start if regression.is_penalised else constant_start
    tolerance = _tolerance(regression)
    solver: RoundSolver
    try:
        point = start(regression)
        if seed is not None and regression.is_streamed:
            solver = StochasticSolver(problem, regression.basis, penalty, seed)
        else:
            solver = NewtonSolver(problem)
            point = warm_start(regression, solver, point)
    except Interrupted as interruption:
        rounds = Rounds(problem, penalty, interruption.result, tolerance=tolerance)
        return rounds, rounds.result(Cause.CTRL_C)
    may_separate = inputs.family.separation is not None and not regression.is_penalised
    rounds = Rounds(problem, penalty, point, tolerance=tolerance, may_separate=may_separate)
    return rounds, rounds.run(solver, inputs.max_rounds)


def _tolerance(regression: Regression) -> float:
    dtype = regression.problem.dtype
    if regression.is_streamed:
        return max(10 * TOLERANCE[dtype.name], LEAST_STOCHASTIC_TOLERANCE)
    if dtype == np.float64 and len(regression.inputs.table) <= FEW_ROWS and not regression.l1:
        return FEW_ROWS_TOLERANCE
    return TOLERANCE[dtype.name]


def model_of(regression: Regression, rounds: Rounds, estimate: Estimate, scale: float = 1) -> GLM:
    """The model of a fit whose penalty was `scale` times that of `regression`."""
    inputs, coding = regression.inputs, regression.coding
    table, terms = coding.reported_table, coding.table.design.terms
    model = GLM(
        **fitted_on(inputs.family, table, inputs.observations),
        predictors=estimate.predictors,
        nuisance=estimate.nuisance,
        l1=scale * regression.l1,
        l2=scale * regression.l2,
        standardize=inputs.standardize,
        penalty_factor=inputs.penalty_factor,
        collinear=tuple(terms[x] for x in regression.collinear.terms),
        result=estimate.result,
        inference=infer(regression, rounds, estimate),
    )
    return with_baseline_hazard(model, table, inputs.observations, regression.response.sample)
