"""Information criteria along a path."""

import dataclasses

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._core.status import warn_short
from jaxgd._models.additive.observations import Observations, read_observations
from jaxgd._models.additive.options import refuse_transformation
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd._models.design.reading import read_table
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._selection.degrees_of_freedom import degrees_of_freedom
from jaxgd.boosting._selection.optimum import first_minimum, warn_if_last
from jaxgd.families import Family
from jaxgd.families._base import risk_at

TITLES = {"corrected": "corrected AIC", "classical": "AIC", "gmdl": "gMDL"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Criterion:
    """An information criterion's `values` and degrees of freedom `df`, for steps 1 to the last.

    `judged_steps` are the first steps, among which `best_steps` lies. They are all of them, unless
    X has as many learners as rows and the curve has a minimum before the fit begins to interpolate.
    """

    method: str
    values: np.ndarray
    df: np.ndarray
    judged_steps: int | None = None

    @property
    def best_steps(self) -> int:
        """The number of steps at the first minimum."""
        return first_minimum(self.values[: self.judged_steps]) + 1

    def __repr__(self) -> str:
        best = self.best_steps
        return (
            f"{TITLES[self.method]}: lowest at step {best:,} of {len(self.values):,}, "
            f"{self.values[best - 1]:.6g} with df {self.df[best - 1]:.4g}"
        )


def aic(
    model: BoostedModel,
    X: Features,
    y: Target,
    weights: PerRow | None = None,
    offset: PerRow | None = None,
    *,
    strata: PerRow | None = None,
    method: str | None = None,
) -> Criterion:
    """An information criterion at each step of a model. It warns if the last step is the best.

    The degrees of freedom are the trace of the derivative of the fitted means with respect to y.
    For the gamma, negative binomial, Cox and custom families they are those of a Gaussian fit with
    the same learners and rate. For a `random`, `categorical` or mandatory factor of over 1,000
    levels, the trace is estimated from 64 fixed random vectors; with one such factor it is within
    about 0.3. Two large mandatory factors need a square matrix of the smaller one's levels.

    Weights count as repeated rows, trials or exposures. In the Gaussian and gamma families their
    scale is ignored, unless they are all whole numbers.

    It also warns if the best fit separates the classes or nearly interpolates y, or if the
    classical AIC's has fewer than two rows for each learner. Use cross-validation then.

    Args:
        model: What `fit` returned.
        X, y, weights, offset, strata: Those that the model was fitted on.
        method: "corrected" (the default) or "gmdl" for the Gaussian family, and "classical" for
            the other likelihoods.

    Returns:
        The curve, with its `values`, `df` and `best_steps`.
    """
    if not isinstance(model, BoostedModel):
        raise TypeError(f"model must come from jaxgd.boosting.fit, got {type(model).__name__}")
    refuse_transformation("aic")
    method = read_method(model.family, model.path.candidates, method)
    if not model.steps:
        raise ValueError("model has no steps, so there is nothing to choose among")
    if model.has_weights and weights is None:
        raise ValueError("the model was fitted with weights, so aic needs weights= too")
    if model.has_offset and offset is None:
        raise ValueError("the model was fitted with an offset, so aic needs offset= too")
    if model.strata and strata is None:
        raise ValueError("the model was fitted with strata, so aic needs strata= too")
    table = read_table(X, model.design)
    observations = read_observations(table, model.family, y, weights, offset, model.classes, strata)
    if not (kept := observations.weights > 0).all():
        table, observations = table.rows(kept), observations.rows(kept)
    with precision.scope(True):
        _check_same_data(model, table, observations)
    curve = criterion(model, table, observations, method)
    warn_if_last(curve.best_steps, model.steps, TITLES[method], "aic")
    warn_if_saturated(model.at(curve.best_steps), observations, stacklevel=4)
    return curve


def counted_rows(weights: np.ndarray) -> float:
    """The number of rows that the weights stand for.

    Whole numbers repeat rows. With any others, each row that has weight counts once.
    """
    are_whole = np.allclose(weights, np.round(weights), rtol=1e-9, atol=0)
    return float(weights.sum() if are_whole else np.count_nonzero(weights))


def _total_weight(family: Family, weights: np.ndarray) -> float:
    """What multiplies the mean loss to give the negative log-likelihood.

    An estimated dispersion takes up the scale of fractional weights, so they are rescaled, as in
    mboost. Without one that scale is information, such as a rate's exposure.
    """
    return counted_rows(weights) if family.has_dispersion else float(weights.sum())


def warn_if_saturated(best: BoostedModel, observations: Observations, stacklevel: int) -> None:
    """Warn if the AIC's choice memorises y, which it rewards when rows are few for the learners."""
    separated = bool(best.classes) and best.risk[-1] < 0.01 * best.risk[0]
    has_few_rows = len(np.unique(best.path.winners)) > counted_rows(observations.weights) / 2
    interpolates = _steps_before_interpolating(best, observations) < best.steps
    if interpolates or separated or (has_few_rows and not best.family.is_least_squares):
        warn_short(_cannot_judge(best, observations, separated), stacklevel=stacklevel)


def refuse_if_interpolating(best: BoostedModel, observations: Observations) -> None:
    """Refuse the AIC's choice if its curve only falls towards a fit that passes through every y."""
    if _steps_before_interpolating(best, observations) < best.steps:
        raise ValueError(_cannot_judge(best, observations, separated=False))


def _steps_before_interpolating(model: BoostedModel, observations: Observations) -> int:
    """The steps until a fit that could reach every y has two learners for every three rows.

    The degrees of freedom leave out the search among learners, so from there the AIC keeps falling.
    """
    rows = len(observations.weights)
    _, first_wins = np.unique(model.path.winners, return_index=True)
    is_wide = np.count_nonzero(model.path.candidates.widths) >= rows
    allowed = int(2 * counted_rows(observations.weights) // 3)
    if is_wide and len(first_wins) > allowed:
        return int(np.sort(first_wins)[allowed])
    return model.steps


def _cannot_judge(best: BoostedModel, observations: Observations, separated: bool) -> str:
    learners, rows = len(np.unique(best.path.winners)), counted_rows(observations.weights)
    return (
        f"the AIC is lowest at step {best.steps:,}, where the fit has {learners:,} learners for "
        f"{rows:,g} rows{' and separates the classes' if separated else ''}. AIC cannot judge "
        "such a fit; use steps='cv'."
    )


def read_method(family: Family, candidates: Candidates, method: str | None) -> str:
    """The caller's `method`, or the family's default. It refuses a model that has no AIC."""
    if not family.suits_glm or family.predicts_classes:
        raise ValueError(
            f"AIC has no degrees of freedom for the {family.name} family; cross-validate instead"
        )
    if any(term.is_constrained for term in candidates.blocks.values()):
        raise ValueError("AIC has no degrees of freedom for a monotone fit; cross-validate instead")
    if not family.has_likelihood:
        raise ValueError(
            f"AIC needs a likelihood, and the {family.name} loss is not one; cross-validate instead"
        )
    methods = ("corrected", "gmdl") if family.is_least_squares else ("classical",)
    method = methods[0] if method is None else method
    checks.choice(f"method, for the {family.name} family,", method, methods)
    return method


def criterion(
    model: BoostedModel, table: FeatureTable, observations: Observations, method: str
) -> Criterion:
    """The curve of `method` along the path of a model, which was fitted on these rows."""
    df = degrees_of_freedom(model.path, model.family, table, observations)
    rows, risk = _total_weight(model.family, observations.weights), model.risk[1:]
    if method == "classical":
        values = 2 * rows * risk + 2 * df
    else:
        risk = np.maximum(risk, np.finfo(float).tiny)  # a perfect fit
        squares = (observations.y - observations.offset) ** 2
        with np.errstate(divide="ignore", invalid="ignore"):
            if method == "corrected":
                values = _corrected_aic(risk, df, rows)
            else:
                values = _gmdl(risk, df, rows, np.average(squares, weights=observations.weights))
        if np.isposinf(values).all():
            raise ValueError(f"the {TITLES[method]} is undefined for so few rows: {rows:g}")
    return Criterion(method, values, df, _judged_steps(model, observations, values))


def _corrected_aic(risk: np.ndarray, df: np.ndarray, rows: float) -> np.ndarray:
    return np.where(df < rows - 2, np.log(risk) + (rows + df) / (rows - df - 2), np.inf)


def _gmdl(risk: np.ndarray, df: np.ndarray, rows: float, mean_square: float) -> np.ndarray:
    variance = rows * risk / (rows - df)
    values = np.log(variance) + df / rows * np.log(rows * (mean_square - risk) / df / variance)
    return np.where((df < rows) & ~np.isnan(values), values, np.inf)


def _judged_steps(model: BoostedModel, observations: Observations, values: np.ndarray) -> int:
    """On wide data, a minimum that is well before the fit interpolates beats any later one."""
    early = _steps_before_interpolating(model, observations)
    if early and first_minimum(values[:early]) < 0.8 * early:
        return early
    return model.steps


def _check_same_data(model: BoostedModel, table: FeatureTable, observations: Observations) -> None:
    """Refuse rows on which the model has another risk than it was fitted with."""
    sample = model.family.sample(observations.y, observations.weights)
    family, f = model.family.traced(sample), model._link(table) + observations.offset
    risk = risk_at(family, sample, f, model.nuisance) + family.constant(sample)
    if not abs(risk - model.risk[-1]) <= 1e-4 * (abs(model.risk[-1]) + abs(model.risk[0])) + 1e-20:
        raise ValueError(
            f"X, y, weights and offset must be those that the model was fitted on, but its risk "
            f"is {risk:.6g} on these and was {model.risk[-1]:.6g}"
        )
