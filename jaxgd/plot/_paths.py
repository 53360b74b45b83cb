"""Pictures of a boosted model's learners: their coefficients by step, and their importance."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxgd._model.summary import INTERCEPT
from jaxgd.boosting import BoostedModel
from jaxgd.plot._axes import MOST_LINES, axes_or_new, bars, count_axis, label_axes, legend


def coef_path(model: BoostedModel, *, intercept: bool = False, ax: Axes | None = None) -> Axes:
    """Draw each linear and indicator coefficient against the step.

    The ten that end furthest from zero are labelled, and the rest are grey.

    Args:
        model: What `jaxgd.boosting.fit` returned.
        intercept: Whether to draw the intercept too.
        ax: Where to draw. The default is a new figure.
    """
    _check_model(model)
    steps = np.unique(np.linspace(0, model.steps, 2000).round().astype(int))
    intercepts, slopes = model.path.slopes_at(steps)
    paths = {model.design.terms[term]: values for term, values in slopes.items()}
    if not paths and not intercept:
        hint = "; draw its splines with effects" if model.curves else ""
        raise ValueError(f"the model selected no linear or indicator term{hint}")
    paths = {INTERCEPT: intercepts, **paths} if intercept else paths
    largest = sorted(paths, key=lambda name: -abs(paths[name][-1]))
    named = sorted(largest[:MOST_LINES], key=lambda name: -paths[name][-1])
    ax = axes_or_new(ax)
    handles = [ax.plot(steps, paths[name], zorder=3)[0] for name in named]
    if others := largest[MOST_LINES:]:
        handles += ax.plot(steps, np.transpose([paths[x] for x in others]), c="0.75", lw=0.7)[:1]
        named.append(f"{len(others):,} more")
    ax.grid(axis="y", color="0.92")
    count_axis(ax)
    label_axes(ax, "step", "coefficient")
    legend(ax, handles, named)
    return ax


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
