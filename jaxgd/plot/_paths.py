"""Pictures of coefficients along a path of steps or penalties."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxgd import glm
from jaxgd._models.additive.model import Model
from jaxgd._models.additive.summary import INTERCEPT
from jaxgd._models.design.columns import level_name
from jaxgd.boosting import BoostedModel
from jaxgd.plot._axes import MOST_LINES, axes_or_new, count_axis, label_axes, legend
from jaxgd.plot._penalty_axis import mark_choices, penalty_axis

MOST_GREY = 500
MOST_STEPS = 2000
HEADROOM = 1.75  # times the largest coefficient of the chosen model
LATE_WEIGHT = 1e-9  # slopes that enter after the best penalty rank behind all the others


class _Line(NamedTuple):
    """One coefficient along the path."""

    name: str
    values: np.ndarray
    importance: float


def coef_path(
    model: BoostedModel | glm.Path | glm.CrossValidation,
    *,
    intercept: bool = False,
    standardize: bool = True,
    parameter: Hashable = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each linear and indicator coefficient against the step, or against a falling penalty.

    The ten most important are labelled, in that order, and the rest are grey. For a
    cross-validation, both that order and the scale suit the best penalty.

    Args:
        model: What `jaxgd.boosting.fit`, `glm.path` or `glm.cross_validate` returned.
        intercept: Whether to draw the intercept too.
        standardize: Whether to draw a numeric column's effect for one standard deviation of it,
            so that columns in unlike units can be compared, or for one unit.
        parameter: Which of the model's `parameters` to draw. The default is all.
        ax: Where to draw. The default is a new figure.
    """
    if isinstance(model, BoostedModel):
        return _by_step(model, intercept, standardize, parameter, ax)
    if isinstance(model, glm.Path | glm.CrossValidation):
        return _by_penalty(model, intercept, standardize, parameter, ax)
    raise TypeError(
        "model must come from jaxgd.boosting.fit, or from jaxgd.glm's path or cross_validate, "
        f"got {type(model).__name__}"
    )


def _by_step(
    model: BoostedModel, intercept: bool, standardize: bool, parameter: Hashable, ax: Axes | None
) -> Axes:
    path, design = model.path, model.path.candidates.design
    steps = np.unique(np.linspace(0, model.steps, MOST_STEPS).round().astype(int))
    standardize &= not np.isnan(path.spreads).any()  # which older files lack
    mandatory = path.candidates.terms_of(path.candidates.mandatory).tolist()
    spreads = dict(zip((path.winners - 1).tolist(), path.spreads.tolist(), strict=True))
    spreads |= zip(mandatory, path.mandatory_spreads, strict=True)
    lines = []
    for place, prefix in _predictors(model, parameter):
        intercepts, slopes = path.slopes_at(steps, place)
        if intercept:
            lines.append(_Line(prefix + INTERCEPT, intercepts, importance=np.inf))
        for term, weight in _importance_of(model, place, slopes).items():
            scaled = standardize and design.column_of(term)[0] not in design.levels
            values = slopes[term] * (spreads[term] if scaled else 1)
            lines.append(_Line(prefix + design.terms[term], values, weight))
    if not lines:
        hint = "; draw its splines with effects" if model.predictors[0].curves else ""
        raise ValueError(f"the model selected no linear or indicator term{hint}")
    ax = axes_or_new(ax)
    legend(ax, *_draw(ax, steps, lines))
    count_axis(ax)
    label_axes(ax, "step", "standardised coefficient" if standardize else "coefficient")
    return ax


def _by_penalty(
    result: glm.Path | glm.CrossValidation,
    intercept: bool,
    standardize: bool,
    parameter: Hashable,
    ax: Axes | None,
) -> Axes:
    path = result if isinstance(result, glm.Path) else result.path
    first, count = path.models[0], len(path.models)
    slopes = path.slopes.reshape(count, len(first.predictors), -1)
    intercepts = path.intercepts.reshape(count, -1)
    units = np.where(standardize, path.spreads, 1.0)
    for name in first.design.levels:  # as for boosting, a level's effect is drawn whole
        units[first.design.span(name)] = 1
    chosen = _up_to_the_best(result)
    # The area under a curve rewards both entering early and growing large.
    areas = np.tensordot(np.where(chosen, 1, LATE_WEIGHT), abs(slopes), 1) * path.spreads
    lines = []
    for place, prefix in _predictors(first, parameter):
        if intercept:
            lines.append(_Line(prefix + INTERCEPT, intercepts[:, place], importance=np.inf))
        for term in np.flatnonzero(slopes[:, place].any(axis=0)):
            values = units[term] * slopes[:, place, term]
            lines.append(_Line(prefix + path.terms[term], values, areas[place, term]))
    if not lines:
        raise ValueError("every slope is 0 at each of the path's penalties; use smaller ones")
    ax = axes_or_new(ax)
    handles, labels = _draw(ax, path.penalties, lines)
    penalty_axis(ax, path, "standardised coefficient" if standardize else "coefficient")
    _frame(ax, np.array([line.values for line in lines]), chosen)
    marks, names = ([], []) if isinstance(result, glm.Path) else mark_choices(ax, result)
    legend(ax, handles + marks, labels + names)
    return ax


def _up_to_the_best(result: glm.Path | glm.CrossValidation) -> np.ndarray:
    """Which penalties come no later than the best. A plain path has none, so all of them do."""
    if isinstance(result, glm.Path):
        return np.ones(len(result.penalties), bool)
    return result.path.penalties >= result.best_penalty


def _frame(ax: Axes, values: np.ndarray, chosen: np.ndarray) -> None:
    """Let the overfitted end of the lines run out of view, if it would dwarf the `chosen` part."""
    reach = HEADROOM * np.abs(values[:, chosen]).max()
    if 0 < reach < np.abs(values).max():
        bottom, top = max(values.min(), -reach), min(values.max(), reach)
        margin = 0.05 * (top - bottom)
        ax.set_ylim(bottom - margin, top + margin)


def _predictors(model: Model, parameter: Hashable) -> list[tuple[int, str]]:
    """The place of each predictor to draw, and what its labels begin with."""
    places = range(len(model.predictors)) if parameter is None else [model._place(parameter)]
    return [(i, f"{level_name(model.parameters[i])}: " if model.parameters else "") for i in places]


def _draw(ax: Axes, x: np.ndarray, lines: list[_Line]) -> tuple[list[Line2D], list[str]]:
    """Draw the most important in colour and the rest in grey. Return what a legend needs."""
    lines = sorted(lines, key=lambda line: -line.importance)
    named, others = lines[:MOST_LINES], [line.values for line in lines[MOST_LINES:]]
    marker = "o" if len(x) == 1 else ""
    handles = [ax.plot(x, line.values, zorder=3, marker=marker)[0] for line in named]
    labels = [line.name for line in named]
    if others:
        handles += ax.plot(x, np.transpose(others[:MOST_GREY]), c="0.75", lw=0.7)[:1]
        more = f"{len(others):,} more"
        labels.append(f"{MOST_GREY} of {more}" if len(others) > MOST_GREY else more)
    ax.grid(axis="y", color="0.92")
    return handles, labels


def _importance_of(
    model: BoostedModel, place: int, slopes: dict[int, np.ndarray]
) -> dict[int, float]:
    """The importance of each term of `slopes`, which is infinite if it is mandatory.

    A joint factor's levels share its importance by their size.
    """
    candidates, gains = model.path.candidates, model.path.totals(model.path.falls)[place]
    found = {term: 0.0 if term + 1 in candidates.blocks else gains[term + 1] for term in slopes}
    for number, block in candidates.blocks.items():
        terms = [
            x
            for x in candidates.terms_of(block.columns).tolist()
            if block.as_slopes and x in slopes
        ]
        squares = sum(slopes[term][-1] ** 2 for term in terms)
        for term in terms:
            found[term] += gains[number] * slopes[term][-1] ** 2 / (squares or 1)
    return found | dict.fromkeys(candidates.terms_of(candidates.mandatory).tolist(), np.inf)
