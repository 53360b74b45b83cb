"""Pictures of what each column adds to a model's fit."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from jaxgd._models.additive.model import Model
from jaxgd._models.design.inputs import Features
from jaxgd._models.design.reading import read_table
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting import Bands
from jaxgd.plot._axes import VERBATIM, axes_or_new, label_axes, legend
from jaxgd.plot._effect_panels import draw_panel
from jaxgd.plot._partial_effect import Key, PartialEffect

MOST_PANELS, PANELS_ACROSS = 24, 3

GivenAxes: TypeAlias = Axes | Sequence[Axes] | np.ndarray


def effects(
    model: Model | Bands,
    X: Features | None = None,
    columns: Hashable | Iterable[Hashable] = None,
    *,
    parameter: Hashable = None,
    ax: GivenAxes | None = None,
) -> Any:
    """Draw the partial effect of each column on the link scale, one panel a column.

    A surface is a map, and a term with `by=` has a panel of its own. A model with several
    predictors gets a row of panels for each. Curves and maps average zero over the rows of `X`.
    Without `X`, those of several predictors average zero over their range.

    Args:
        model: A boosted model or a GLM; or what `boosting.bands` returned, to draw its bands too.
        X: Rows whose values are marked along the axis. A model holds no rows, so a linear
            column takes its range from here; splines and factors need no X.
        columns: A name, or a list of names and of tuples as for `effect`. The default is every
            one with an effect that can be drawn.
        parameter: One of the model's `parameters`, to draw that alone.
        ax: One axes for each panel, or a single one to overlay the columns on. The default is a
            new figure.

    Returns:
        The axes, or an array of them if there are several panels: predictors by columns if there
        are several predictors.
    """
    model, bands = (model.model, model) if isinstance(model, Bands) else (model, None)
    if not isinstance(model, Model):
        raise TypeError(f"model must be a boosted model or a GLM, got {type(model).__name__}")
    if isinstance(X, str):
        raise TypeError(f"X must be an array or a data frame; did you mean columns={X!r}?")
    table = None if X is None else read_table(X, model.design)
    places = range(len(model.predictors)) if parameter is None else [model._place(parameter)]
    keys = _default_keys(model, places, table) if columns is None else _read_keys(model, columns)
    rows = []
    for place in places:
        whole = [PartialEffect(model, bands, table, place, key) for key in keys]
        rows.append([panel for effect in whole for panel in effect.panels()])
    if ax is None and columns is None and len(rows[0]) > MOST_PANELS:
        raise ValueError(
            f"the model's effects need {len(rows[0]):,} panels; name some with columns="
        )
    panels = [panel for row in rows for panel in row]
    if isinstance(ax, Axes) and len(panels) > 1:
        return _overlay(panels, ax)
    axes = _new_axes(rows) if ax is None and len(panels) > 1 else _given_axes(len(panels), ax)
    for panel, own in zip(panels, axes, strict=True):
        draw_panel(own, panel)
        if model.parameters:
            own.set_title(str(panel.parameter), loc="left", **VERBATIM)
    if len(axes) == 1:
        return axes[0]
    return np.array(axes).reshape(len(rows), -1) if len(rows) > 1 else np.array(axes)


def _read_keys(model: Model, columns: object) -> list[Key]:
    """The key of each effect that the caller's `columns` name."""
    if isinstance(columns, tuple) and model.predictors[0].curves_of(columns):
        given = [columns]  # one term of several columns
    elif isinstance(columns, Iterable) and not isinstance(columns, str):
        given = list(columns)
    else:
        return [(str(columns),)]
    if not given:
        raise ValueError("columns is empty; expected at least one name")
    return [tuple(map(str, key)) if isinstance(key, tuple) else (str(key),) for key in given]


def _default_keys(model: Model, places: Sequence[int], table: FeatureTable | None) -> list[Key]:
    """The keys of all effects that are not zero and can be drawn, in the order of the columns."""
    design, predictors = model.design, [model.predictors[place] for place in places]
    curved = [term.inputs for own in predictors for term, values in own.curves if values.any()]
    linear = [
        (x,) for x in design.names if any(own.slopes[design.span(x)].any() for own in predictors)
    ]
    unique = {frozenset(key): key for key in curved + linear}.values()
    used = sorted(unique, key=lambda key: list(map(design.place, key)))
    if table is None:  # with nothing else to draw, the first linear column will ask for X
        used = [key for key in used if key in curved or key[0] in design.levels] or used[:1]
    if not 0 < len(used) <= MOST_PANELS:
        raise ValueError(
            f"the model has {len(used):,} columns with an effect, and from 1 to {MOST_PANELS} can "
            "be drawn; name some with columns="
        )
    return used


def _new_axes(rows: list[list[PartialEffect]]) -> list[Axes]:
    """Axes for each panel on a new figure. Those in the units of one predictor share a scale."""
    import matplotlib.pyplot as plt

    count = len(rows) * len(rows[0])
    across = len(rows[0]) if len(rows) > 1 else min(count, PANELS_ACROSS)
    down = math.ceil(count / across)
    figure = plt.figure(figsize=(3.3 * across, 2.8 * down), layout="constrained")
    axes: list[Axes] = []
    for row in rows:
        first: Axes | None = None
        for panel in row:
            shared = first if panel.is_in_link_units else None
            axes.append(figure.add_subplot(down, across, len(axes) + 1, sharey=shared))
            if first is None and panel.is_in_link_units:
                first = axes[-1]
    return axes


def _given_axes(count: int, ax: GivenAxes | None) -> list[Axes]:
    """The caller's axes as a flat list, or new ones for a single panel."""
    given = np.ravel(np.array(ax, object))
    if len(given) != count:
        raise ValueError(f"ax must hold one axes for each of {count} columns, got {len(given)}")
    return [axes_or_new(panel) for panel in given]


def _overlay(panels: list[PartialEffect], ax: Axes) -> Axes:
    """Draw all effects on one axes, each centred and against the share of its column's range."""
    handles, labels = [], []
    for panel in panels:
        if len(panel.key) > 1:
            raise ValueError(f"{panel.key!r} needs a panel of its own; give one axes for each")
        effect = panel.model.effect(panel.key[0], panel.grids[0], parameter=panel.parameter)
        style = "o" if panel.is_factor else "-"
        handles += ax.plot(np.linspace(0, 1, len(effect)), effect - effect.mean(), style)
        prefix = "" if panel.parameter is None else f"{panel.parameter}: "
        labels.append(prefix + panel.key[0])
    label_axes(ax, "share of the column's range", "partial effect")
    legend(ax, handles, labels)
    return ax
