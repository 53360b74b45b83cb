"""Fit a boosted model."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxgd._core import precision
from jaxgd._core.status import warn_short
from jaxgd._models.additive.folds import FoldsLike
from jaxgd._models.additive.model import with_baseline_hazard
from jaxgd._models.design.columns import first_few
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.boosting._model import BoostedModel
from jaxgd.boosting._requests import Learners
from jaxgd.boosting._selection.steps import fit_steps
from jaxgd.boosting._specification import Specification, read_specification
from jaxgd.families import Family
from jaxgd.families._base import Label

#: Odds or rates further apart than this, on the log scale, are those of separated rows.
SEPARATED = 23.0


def fit(
    X: Features,
    y: Target,
    *,
    family: str | Family = "gaussian",
    steps: int | str | None = None,
    rate: float = 0.1,
    step_length: str = "newton",
    weights: PerRow | None = None,
    offset: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    folds: FoldsLike | None = None,
    start: float | Mapping[Label, float] | None = None,
    learners: Learners = None,
    mandatory: Sequence[str] = (),
    progress: bool | None = None,
) -> BoostedModel:
    """Boost componentwise: each step adds a little of the learner that best fits the gradient.

    X is copied once, in float32 if it is float32 and otherwise in float64, and any folds share that
    copy. A factor takes a column for each level. If it is mandatory or has over 256 levels, it is
    kept as codes instead, and costs only its rows plus its levels.

    Args:
        X: A data frame; or an array or sparse matrix, whose columns are called x0, x1 and so on.
        y: One response for each row; `(time, event)` or `(start, stop, event)` for the Cox family.
        family: A name such as "binomial", or an object of `jaxgd.families`.
        steps: How many steps to take. "aic" and "cv" choose it, up to 10,000. `None`
            takes 100, and acts as "cv" if the last 20 still lower the risk by over 1% of its
            whole fall, or of what is left. With `step_length="gradient"` or under 30 rows, it is
            always 100. The units of y do not change the folds' choice, though on the Laplace and
            quantile losses rounding can move it by a few percent.
        rate: The share of a whole step that is taken, above 0 and at most 1.
        step_length: With "newton" a whole step is Newton's along the winner's fit, so that `rate`
            means the same for every family and unit of y. With "gradient" it is the winner's fit
            itself, and a factor's first level is a baseline: that gives mboost's numbers.
        weights: Case weights: 0 drops a row and 3 repeats it. Their scale does not change a fit
            of a given length.
        offset: A known term for each row on the link scale, such as log exposure. `predict`
            and `aic` then need one too.
        strata: For the Cox family, a label for each row. Each stratum has its own baseline hazard.
            `survival` and `aic` then need the labels too.
        groups: A label for each row, such as its patient. Folds keep each group together.
        folds: The folds that choose `steps`, as for `cross_validate`. The default is 10 random
            ones, or one for each row or group if there are fewer.
        start: The constant to begin from, in place of the family's best one. For a family with
            several predictors, a dict of them on the link scale.
        learners: By column name, a learner such as `spline()`, or a list of learners that compete.
            Other columns are linear. Without the dict, they go to every column that they suit.
            A dict by the family's parameters gives each of them its own.
        mandatory: Columns that do not compete. Their slopes are refitted in full at every step,
            with the intercept and in every predictor. It warns if they separate the classes.
        progress: Whether to show a bar. `None` shows one after two seconds in a terminal.

    Returns:
        The model. After Ctrl-C, the `result` of `jaxgd.Interrupted` is the model so far, or the
        finished folds if it came during cross-validation.
    """
    with precision.scope(True):
        spec = read_specification(
            X,
            y,
            family=family,
            rate=rate,
            step_length=step_length,
            weights=weights,
            offset=offset,
            strata=strata,
            groups=groups,
            start=start,
            learners=learners,
            mandatory=mandatory,
        )
        model = fit_steps(spec, steps, folds, progress)
    _warn_if_separated(model, spec)
    return with_baseline_hazard(model, spec.table, spec.observations)


def _warn_if_separated(model: BoostedModel, spec: Specification) -> None:
    """Warn if the mandatory columns separate y. Stopping early keeps only other slopes finite."""
    if spec.candidates.mandatory and model.family.separation:
        fits = model.path.mandatory[0] @ spec.candidates.mandatory_columns(spec.table)
        if np.ptp(fits, axis=1).max() > SEPARATED and (model.classes or model.family.has_log_link):
            warn_short(
                f"{model.family.separation}, or nearly, by the mandatory columns "
                f"{first_few(spec.candidates.mandatory)}, so the size of their slopes means "
                "nothing. Let them compete instead.",
                stacklevel=4,
            )
