"""Pictures of coefficients along a path of steps or penalties, and of learners' importance."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgd import glm
from jaxgd._design.columns import level_name
from jaxgd._model.summary import INTERCEPT
from jaxgd.boosting import BoostedModel
from jaxgd.plot._axes import MOST_LINES, axes_or_new, bars, count_axis, label_axes, legend

MOST_GREY = 500


def coef_path(
    model: BoostedModel | glm.Path | glm.CrossValidation,
    *,
    intercept: bool = False,
    standardize: bool = True,
    parameter: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each linear and indicator coefficient against the step, or against a falling penalty.

    The ten most important are labelled, in that order, and the rest are grey.

    Args:
        model: What `jaxgd.boosting.fit`, `glm.path` or `glm.cross_validate` returned.
        intercept: Whether to draw the intercept too.
        standardize: Whether to draw a numeric column's effect for one standard deviation of it,
            so that columns in unlike units can be compared, or for one unit.
        parameter: Which of the model's `parameters` to draw. The default is all.
        ax: Where to draw. The default is a new figure.
    """
    if isinstance(model, glm.Path | glm.CrossValidation):
        return _by_penalty(model, intercept, standardize, parameter, ax)
    if not isinstance(model, BoostedModel):
        raise TypeError(
            "model must come from jaxgd.boosting.fit, or from jaxgd.glm's path or cross_validate, "
            f"got {type(model).__name__}"
        )
    path, design = model.path, model.path.candidates.design
    steps = np.unique(np.linspace(0, model.steps, 2000).round().astype(int))
    places = range(len(model.predictors)) if parameter is None else [model._place(parameter)]
    standardize &= not np.isnan(path.spreads).any()  # which older files lack
    spreads = dict(zip((path.winners - 1).tolist(), path.spreads.tolist(), strict=True))
    spreads |= zip(
        path.candidates.terms_of(path.candidates.mandatory).tolist(),
        path.mandatory_spreads,
        strict=True,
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
    ax = axes_or_new(ax)
    legend(ax, *_draw(ax, steps, paths))
    count_axis(ax)
    label_axes(ax, "step", "standardised coefficient" if standardize else "coefficient")
    return ax


def _draw(ax: Axes, x: np.ndarray, paths: dict[str, np.ndarray]) -> tuple[list[Any], list[str]]:
    """The first few in colour and the rest in grey. It returns what a legend needs."""
    named = list(paths)[:MOST_LINES]
    handles = [
        ax.plot(x, paths[name], zorder=3, marker="o" if len(x) == 1 else "")[0] for name in named
    ]
    if others := list(paths.values())[MOST_LINES:]:
        handles += ax.plot(x, np.transpose(others[:MOST_GREY]), c="0.75", lw=0.7)[:1]
        named.append(
            f"{len(others):,} more"
            if len(others) <= MOST_GREY
            else f"{MOST_GREY} of {len(others):,} more"
        )
    ax.grid(axis="y", color="0.92")
    return handles, named


def _by_penalty(
    result: glm.Path | glm.CrossValidation,
    intercept: bool,
    standardize: bool,
    parameter: Any,
    ax: Axes | None,
) -> Axes:
    path = result if isinstance(result, glm.Path) else result.path
    first, count = path.models[0], len(path.models)
    places = range(len(first.predictors)) if parameter is None else [first._place(parameter)]
    slopes, intercepts = (
        path.slopes.reshape(count, len(first.predictors), -1),
        path.intercepts.reshape(count, -1),
    )
    units = np.where(standardize, path.spreads, 1.0)
    for name in first.design.levels:  # as for boosting, a level's effect is drawn whole
        units[first.design.span(name)] = 1
    # The area under a curve rewards both entering early and growing large.
    areas, found = abs(slopes).sum(axis=0) * path.spreads, []
    for place in places:
        prefix = f"{level_name(first.parameters[place])}: " if first.parameters else ""
        found += [(np.inf, prefix + INTERCEPT, intercepts[:, place])] * intercept
        for term in np.flatnonzero(slopes[:, place].any(axis=0)):
            found.append(
                (
                    areas[place, term],
                    prefix + path.terms[term],
                    units[term] * slopes[:, place, term],
                )
            )
    if not found:
        raise ValueError("every slope is 0 at each of the path's penalties; use smaller ones")
    ax, found = axes_or_new(ax), sorted(found, key=lambda own: -own[0])
    handles, labels = _draw(ax, path.penalties, {name: values for _, name, values in found})
    penalty_axis(ax, path, "standardised coefficient" if standardize else "coefficient")
    marks, names = ([], []) if isinstance(result, glm.Path) else mark_choices(ax, result)
    legend(ax, handles + marks, labels + names)
    return ax


def penalty_axis(ax: Axes, path: glm.Path, label: str) -> None:
    """Falling from left to right, with the number of slopes in use along the top."""
    penalties, positive = path.penalties, path.penalties[path.penalties > 0]
    if len(positive) == len(penalties):
        ax.set_xscale("log")
    else:
        ax.set_xscale("symlog", linthresh=positive.min(initial=1), linscale=0.3)
    ax.xaxis.set_inverted(True)
    label_axes(ax, "penalty", label)
    places = np.unique(np.linspace(0, len(penalties) - 1, 8).astype(int))
    above: Any = {
        "xycoords": ("data", "axes fraction"),
        "textcoords": "offset points",
        "ha": "center",
    }
    for penalty, size in zip(penalties[places], path.sizes[places], strict=True):
        ax.annotate(f"{size:,}", (penalty, 1), (0, 4), annotation_clip=False, **above)
    ax.set_title("slopes in use", fontsize="medium", pad=19)


def mark_choices(ax: Axes, result: glm.CrossValidation) -> tuple[list[Any], list[str]]:
    chosen = {
        "best": (result.best_penalty, "--"),
        "one standard error": (result.one_standard_error_penalty, ":"),
    }
    handles = [ax.axvline(x, c="0.2", ls=style, lw=1) for x, style in chosen.values()]
    return handles, [f"{name}, {x:.3g}" for name, (x, _) in chosen.items()]


def _importance_of(
    model: BoostedModel, place: int, slopes: dict[int, np.ndarray]
) -> dict[int, float]:
    """Mandatory terms come first. A joint factor's levels share its importance by size."""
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


def importance(model: BoostedModel, *, ax: Axes | None = None) -> Axes:
    """Draw by how much each selected learner lowered the risk; the first twenty if there are more.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        ax: Where to draw. The default is a new figure.
    """
    if not isinstance(model, BoostedModel):
        raise TypeError(f"model must come from jaxgd.boosting.fit, got {type(model).__name__}")
    return bars(model.importance(), "fall in risk", ax)
