"""`jaxgd.glm.cross_validate`."""

import dataclasses
import inspect
from typing import Any

from jaxgd._core.status import Interrupted
from jaxgd._models.additive.folds import FoldsLike, read_folds
from jaxgd._models.additive.observations import weighted_rows
from jaxgd._models.additive.options import refuse_unknown
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.glm._grid import read_grid
from jaxgd.glm._options import read_inputs
from jaxgd.glm._path import path
from jaxgd.glm._selection.result import CrossValidation
from jaxgd.glm._selection.search import search_default_grid
from jaxgd.glm._selection.validator import Validator
from jaxgd.glm._warnings import warn


def cross_validate(
    X: Features,
    y: Target,
    folds: FoldsLike = 10,
    seed: int = 0,
    *,
    groups: PerRow | None = None,
    progress: bool | None = None,
    **path_options: Any,
) -> CrossValidation:
    """Fit a path, and score each of its penalties on rows that a fit has not seen.

    Each fold is standardised by its own training rows. Random folds keep the balance of classes or
    events. A Cox fold's score is what its rows add to the deviance of the training rows.
    An estimated negative binomial size or Huber threshold is held at the first penalty's for
    scoring, so that all fits are judged by one loss.

    Unless you give the values of the `penalties` or a `min_ratio`, the choice does not depend on
    the units of y. The grid then goes on while the risk is still falling at its edge, and an
    elastic net's ridge part is divided by the spread of y, as in glmnet: see `Path.y_scale`.
    If some columns are penalised over ten times as heavily as others, through `penalty_factor` or
    their scales, the grid is longer by that ratio. So it may have more than `penalties` values.

    Args:
        X, y: As for `path`.
        folds: How many; or a label for each row, so that rows with one label are held out
            together; or a matrix of rows by folds with the times that each row is trained on;
            or pairs of training and test positions, as a scikit-learn splitter's `split` gives.
        seed: Decides the random folds.
        groups: A label for each row, such as its patient. Random folds keep each group together,
            and folds that you give must do so.
        progress, **path_options: As for `path`.

    Returns:
        The `path`, the `risk`, and the models `best` and `one_standard_error`. After Ctrl-C, the
        `result` of `jaxgd.Interrupted` has the finished folds; if there are none, it is the path.
    """
    defaults = inspect.getfullargspec(path).kwonlydefaults or {}
    refuse_unknown((name for name in path_options if name not in defaults), "path")
    options = defaults | path_options
    del options["progress"]
    grid = read_grid(options.pop("l1_ratio"), options.pop("penalties"), options.pop("min_ratio"))
    inputs = read_inputs("glm.cross_validate", X, y, groups=groups, **options)
    if not inputs.observations.weights.all():
        inputs.table.check_finite()
    data = weighted_rows(inputs.table, inputs.observations, inputs.family)
    inputs = dataclasses.replace(inputs, table=data.table, observations=data.observations)
    validator = Validator(inputs, read_folds(data, folds, "kfold", seed), progress)
    try:
        with inputs.scope():
            if grid.is_default:
                result = search_default_grid(validator, grid)
            else:
                result = validator.run(grid)
    except Interrupted:
        warn(validator.warnings)
        raise
    warn(validator.warnings)
    return result
