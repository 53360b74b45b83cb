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
    parameter: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each linear and indicator coefficient against the step.

    The ten most important are labelled, in that order, and the rest are grey.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        intercept: Whether to draw the intercept too.
        standardize: Whether to draw a numeric column's effect for one standard deviation of it,
            so that columns in unlike units can be compared, or for one unit.
        parameter: Which of the model's `parameters` to draw. The default is all.
        ax: Where to draw. The default is a new figure.
    """
    _check_model(model)
    path, design = model.path, model.path.roster.design
    steps = np.unique(np.linspace(0, model.steps, 2000).round().astype(int))
    places = range(len(model.predictors)) if parameter is None else [model._place(parameter)]
    standardize &= not np.isnan(path.spreads).any()  # which older files lack
    spreads = dict(zip((path.winners - 1).tolist(), path.spreads.tolist(), strict=True))
    spreads |= zip(
        path.roster.terms_of(path.roster.mandatory).tolist(), path.mandatory_spreads, strict=True
    )
    found = []
    for place in places:
        intercepts, slopes = path.slopes_at(steps, place)
        found += [(np.inf, place, 0, intercepts)] * intercept
        for term, weight in _importance_of(model, place, slopes).items():
            scaled = standardize and design.column_of(term)[0] not in design.levels
            found.append((weight, place, term + 1, slopes[term] * (spreads[term] if scaled else 1)))
    if not found:
        hint = "; draw its splines with effects" if model.predictors[0].curves else ""
        raise ValueError(f"the model selected no linear or indicator term{hint}")
    paths = {}
    for _, place, number, values in sorted(found, key=lambda own: -own[0]):
        name = design.terms[number - 1] if number else INTERCEPT
        paths[f"{model.parameters[place]}: {name}" if model.parameters else name] = values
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


def _importance_of(
    model: BoostedModel, place: int, slopes: dict[int, np.ndarray]
) -> dict[int, float]:
    """Mandatory terms come first. A joint factor's levels share its importance by size."""
    roster, gains = model.path.roster, model.path.totals(model.path.falls)[place]
    found = {term: 0.0 if term + 1 in roster.blocks else gains[term + 1] for term in slopes}
    for number, block in roster.blocks.items():
        terms = [
            x for x in roster.terms_of(block.columns).tolist() if block.as_slopes and x in slopes
        ]
        squares = sum(slopes[term][-1] ** 2 for term in terms)
        for term in terms:
            found[term] += gains[number] * slopes[term][-1] ** 2 / (squares or 1)
    return found | dict.fromkeys(roster.terms_of(roster.mandatory).tolist(), np.inf)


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
