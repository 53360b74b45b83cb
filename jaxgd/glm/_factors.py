"""Fit factors so that no level is special, and report them against a reference level.

A penalty on contrasts with the first level would pull the other levels towards that one. So a
penalised fit has a term for every level. With no intercept, the first factor takes its place.
"""

import numpy as np

from jaxgd._design.design import Design
from jaxgd._design.table import Table


def fitted_terms(table: Table, weights: np.ndarray, penalised: bool, intercept: bool) -> Table:
    factors = list(table.design.levels)
    if not intercept:
        return table.completed(factors if penalised else factors[:1])
    # Of two levels, one contrast is the other's negative, and a penalty treats them alike.
    return table.completed(x for x in factors if penalised and table.seen(x, weights).sum() > 2)


def reported_terms(
    table: Table, weights: np.ndarray, intercept: float | None, slopes: np.ndarray
) -> tuple[Design, float, np.ndarray]:
    """The design, intercept and slopes of the model that was fitted on `table`."""
    design, slopes = table.design, slopes.copy()
    for name in design.levels:  # a level with no weight is taken for a typical one
        effects, seen = design.level_effects(name, slopes), table.seen(name, weights)
        effects[~seen] = np.median(effects[seen])
        slopes[design.span(name)] = effects[design.skipped(name) :]
    if intercept is not None or not design.levels:
        return design.completed(()), *design.contrasts(intercept or 0.0, slopes)
    first = next(iter(design.levels))
    baseline, slopes = design.contrasts(0.0, slopes)
    span = design.completed(()).span(first)
    slopes[span] += baseline
    return design.completed([first]), 0.0, np.insert(slopes, span.start, baseline)
