"""Find the best penalty when the caller has left their range open."""

import dataclasses

import numpy as np

from jaxgd._core.status import Interrupted
from jaxgd.glm._grid import LEAST_L1_RATIO, Grid, Mix, response_scale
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
    for _ in range(MAX_EXTENSIONS):
        penalties = _penalties_beyond_edge(result)
        if not penalties.size:
            break
        try:
            more = validator.run(Grid(grid.mix, len(penalties), values=penalties))
        except Interrupted:
            raise Interrupted(result) from None
        is_above = penalties[0] > result.path.penalties[0]
        result = _joined(more, result) if is_above else _joined(result, more)
    return result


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
