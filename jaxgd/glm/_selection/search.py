"""Find the best penalty when the caller has left their range open."""

import dataclasses

import numpy as np

from jaxgd._core.status import Interrupted
from jaxgd.glm._grid import LEAST_L1_RATIO, Grid, Mix, response_scale
from jaxgd.glm._options import FitInputs
from jaxgd.glm._path import Path
from jaxgd.glm._selection.result import CrossValidation
from jaxgd.glm._selection.validator import Validator

# A default grid goes on, by a factor of 10 at a time, while the last such factor gained this much.
MAX_EXTENSIONS = 12
SHARE_OF_RISK, SHARE_OF_RANGE = 1e-3, 1e-5


def search_default_grid(validator: Validator, grid: Grid) -> CrossValidation:
    """Cross-validate a default grid, and go on past its edge while the best penalty lies there."""
    if 0 < grid.mix.l1_ratio < 1:
        grid = grid._replace(mix=Mix(grid.mix.l1_ratio, response_scale(validator.inputs)))
    result = validator.run(grid)
    if (penalties := _penalties_for_uneven_columns(result.path, validator.inputs)).size:
        result = _extended(result, validator, grid.mix, penalties)
    for _ in range(MAX_EXTENSIONS):
        if not (penalties := _penalties_beyond_edge(result)).size:
            break
        result = _extended(result, validator, grid.mix, penalties)
    return result


def _extended(
    result: CrossValidation, validator: Validator, mix: Mix, penalties: np.ndarray
) -> CrossValidation:
    """`result` with more penalties, which lie all above or all below its own."""
    try:
        more = validator.run(Grid(mix, len(penalties), values=penalties))
    except Interrupted:
        raise Interrupted(result) from None
    is_above = penalties[0] > result.path.penalties[0]
    return _joined(more, result) if is_above else _joined(result, more)


def _penalties_for_uneven_columns(path: Path, inputs: FitInputs) -> np.ndarray:
    """Smaller penalties, until the most heavily penalised column has had a whole grid too.

    The most lightly penalised column sets the grid's start. If the others are far behind it, the
    risk is level in between, and says nothing of what they will add.
    """
    factors = np.ones(len(path.terms))
    for name, factor in inputs.penalty_factor.items():
        factors[path.models[0].design.span(name)] = factor
    penalised = (factors > 0) & (path.spreads > 0)
    if len(path.penalties) < 2 or not penalised.any():
        return np.empty(0)
    log_factors = np.log(factors[penalised])
    log_spreads = 0.0 if inputs.standardize else np.log(path.spreads[penalised])
    lasso, ridge = (np.ptp(log_factors - power * log_spreads) for power in (1, 2))
    log_range = max(lasso if path.l1_ratio > 0 else 0, ridge if path.l1_ratio < 1 else 0)
    if log_range <= np.log(10):
        return np.empty(0)
    log_step = np.log(path.penalties[0] / path.penalties[1])
    penalties = path.penalties[-1] * np.exp(-log_step * np.arange(1, log_range / log_step + 1))
    return penalties[penalties > 0]


def _penalties_beyond_edge(result: CrossValidation) -> np.ndarray:
    """Those of the next factor of 10, at the grid's spacing. None if the risk has levelled out."""
    penalties, risk = result.path.penalties, result.mean_risk
    best, last = int(np.argmin(risk)), len(risk) - 1
    can_shrink_more = best == 0 and result.path.l1_ratio < LEAST_L1_RATIO
    if not last or not (best == last or can_shrink_more):
        return np.empty(0)
    step = penalties[0] / penalties[1]
    count = max(1, round(np.log(10) / np.log(step)))
    inward = max(last - count, 0) if best == last else min(count, last)
    extent = np.max(risk, where=np.isfinite(risk), initial=risk[best]) - risk[best]
    worthwhile = max(SHARE_OF_RISK * min(abs(risk[best]), extent), SHARE_OF_RANGE * extent)
    if not risk[inward] - risk[best] > worthwhile:
        return np.empty(0)
    factors = step ** np.arange(1, count + 1)
    return penalties[last] / factors if best == last else penalties[0] * factors[::-1]


def _joined(larger: CrossValidation, smaller: CrossValidation) -> CrossValidation:
    """One cross-validation from those of larger and of smaller penalties."""
    whole = dataclasses.replace(
        larger.path,
        penalties=np.append(larger.path.penalties, smaller.path.penalties),
        models=larger.path.models + smaller.path.models,
    )
    return CrossValidation(whole, np.hstack([larger.risk, smaller.risk]), larger.fold_weights)
