"""Pictures of a boosted model's learners: their coefficients by step, and their importance."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgd._model.summary import INTERCEPT
from jaxgd.boosting import BoostedModel
from jaxgd.plot._axes import MOST_LINES, axes_or_new, bars, count_axis, label_axes, legend


def coef_path(
    model: BoostedModel,
    *,
    intercept: bool = False,
    standardize: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw each linear and indicator coefficient against the step.

    The ten most important are labelled, in that order, and the rest are grey.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        intercept: Whether to draw the intercept too.
        standardize: Whether to draw a numeric column's effect for one standard deviation of it,
            so that columns in unlike units can be compared, or for one unit.
        ax: Where to draw. The default is a new figure.
    """
    _check_model(model)
    path, design = model.path, model.path.roster.design
    steps = np.unique(np.linspace(0, model.steps, 2000).round().astype(int))
    intercepts, slopes = path.slopes_at(steps)
    if not slopes and not intercept:
        hint = "; draw its splines with effects" if model.curves else ""
        raise ValueError(f"the model selected no linear or indicator term{hint}")
    spreads = dict(zip((path.winners - 1).tolist(), path.spreads.tolist(), strict=True))
    standardize &= not np.isnan(path.spreads).any()  # which older files lack
    paths = {INTERCEPT: intercepts} if intercept else {}
    for term in _by_importance(model, slopes):
        scaled = standardize and design.column_of(term)[0] not in design.levels
        paths[design.terms[term]] = slopes[term] * (spreads[term] if scaled else 1)
    named = list(paths)[:MOST_LINES]
    ax = axes_or_new(ax)
    handles = [ax.plot(steps, paths[name], zorder=3)[0] for name in named]
    if others := list(paths)[MOST_LINES:]:
        handles += ax.plot(steps, np.transpose([paths[x] for x in others]), c="0.75", lw=0.7)[:1]
        named.append(f"{len(others):,} more")
    ax.grid(axis="y", color="0.92")
    count_axis(ax)
    label_axes(ax, "step", "standardised coefficient" if standardize else "coefficient")
    legend(ax, handles, named)
    return ax


def _by_importance(model: BoostedModel, slopes: dict[int, np.ndarray]) -> list[int]:
    """The terms, most important first. A joint factor's levels share its importance by size."""
    design, by_learner = model.path.roster.design, model.importance()

    def importance_of(term: int) -> float:
        if design.terms[term] in by_learner:
            return by_learner[design.terms[term]]
        column = design.column_of(term)[0]
        squares = np.sum(model.slopes[model.design.span(column)] ** 2)
        return by_learner[column] * slopes[term][-1] ** 2 / (squares or 1)

    return sorted(slopes, key=importance_of, reverse=True)


def importance(model: BoostedModel, *, ax: Axes | None = None) -> Axes:
    """Draw by how much each selected learner lowered the risk; the first twenty if there are more.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        ax: Where to draw. The default is a new figure.
    """
    _check_model(model)
    return bars(model.importance(), "fall in risk", ax)


def _check_model(model: Any) -> None:
    if not isinstance(model, BoostedModel):
        raise TypeError(f"model must come from jaxgd.boosting.fit, got {type(model).__name__}")
