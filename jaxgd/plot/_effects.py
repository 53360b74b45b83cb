"""Pictures of what each column adds to a model's fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import blended_transform_factory

from jaxgd._design.reading import read_table
from jaxgd._design.table import Table
from jaxgd._model.model import Model
from jaxgd.plot._axes import VERBATIM, axes_or_new, label_axes, legend

MOST_PANELS, PANELS_ACROSS, MOST_TICKS, MOST_LEVEL_NAMES = 24, 3, 500, 30


def effects(
    model: Model, X: Any = None, columns: str | Sequence[str] | None = None, *, ax: Any = None
) -> Any:
    """Draw the partial effect of each column on the link scale, one panel a column.

    Args:
        model: A boosted model or a GLM.
        X: Rows whose values are marked along the axis. A model holds no rows, so a linear
            column takes its range from here; splines and factors need no X.
        columns: A name or several. The default is every column with an effect that can be drawn.
        ax: One axes for each column, or a single one to overlay them on. The default is a new
            figure.

    Returns:
        The axes, or an array of them if there are several panels.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a boosted model or a GLM, got {type(model).__name__}")
    if isinstance(X, str):
        raise TypeError(f"X must be an array or a data frame; did you mean columns={X!r}?")
    table = None if X is None else read_table(X, model.design)
    names = [columns] if isinstance(columns, str) else columns
    names = _default_columns(model, table) if names is None else list(names)
    grids = [_grid(model, table, name) for name in names]
    if isinstance(ax, Axes) and len(names) > 1:
        return _overlay(model, names, grids, ax)
    panels = _panels(len(names), ax)
    for panel, name, grid in zip(panels, names, grids, strict=True):
        _draw(model, table, name, grid, panel)
    return panels[0] if len(panels) == 1 else np.array(panels)


def _default_columns(model: Model, table: Table | None) -> list[str]:
    def has_effect(name: str) -> bool:
        if name in model.curves:
            return bool(model.curves[name].coefficients.any())
        return bool(model.slopes[model.design.span(name)].any())

    used = list(filter(has_effect, model.design.names))
    if table is None:  # with nothing else to draw, the first linear column will ask for X
        used = [x for x in used if x in model.curves or x in model.design.levels] or used[:1]
    if not 0 < len(used) <= MOST_PANELS:
        raise ValueError(
            f"the model has {len(used):,} columns with an effect, and from 1 to {MOST_PANELS} can "
            "be drawn; name some with columns="
        )
    return used


def _grid(model: Model, table: Table | None, name: str) -> Any:
    model.design.place(name)
    if name in model.design.levels:
        return list(model.design.levels[name])
    if table is not None:
        return np.linspace(float(table.column(name).min()), float(table.column(name).max()), 200)
    if name in model.curves:
        return np.linspace(model.curves[name].basis.lower, model.curves[name].basis.upper, 200)
    raise ValueError(f"column {name!r} is linear, so effects needs X for the range to draw it on")


def _panels(count: int, ax: Any) -> list[Axes]:
    if count == 0:
        raise ValueError("columns is empty; expected at least one name")
    if ax is None and count > 1:
        import matplotlib.pyplot as plt

        across = min(count, PANELS_ACROSS)
        down = -(-count // across)
        size = (3.3 * across, 2.8 * down)
        figure, grid = plt.subplots(down, across, figsize=size, layout="constrained", sharey=True)
        for spare in grid.flat[count:]:
            figure.delaxes(spare)
        return list(grid.flat[:count])
    given = np.ravel(np.array(ax, object))
    if len(given) != count:
        raise ValueError(f"ax must hold one axes for each of {count} columns, got {len(given)}")
    return [axes_or_new(panel) for panel in given]


def _draw(model: Model, table: Table | None, name: str, grid: Any, ax: Axes) -> None:
    effect = model.effect(name, grid)
    if name in model.design.levels:
        ax.plot(effect, "o")
        places = range(0, len(grid), -(-len(grid) // MOST_LEVEL_NAMES))
        labels = [grid[place] for place in places]
        ax.set_xticks(places, labels, rotation=90 * (sum(map(len, labels)) > 24), **VERBATIM)
        ax.set_xlim(-0.5, len(grid) - 0.5)
    else:
        # A line's level belongs to the intercept. Through zero it is comparable with the others.
        ax.plot(grid, effect if name in model.curves else effect - _mean_effect(model, table, name))
        if table is not None:
            marks = table.column(name)[:: -(-len(table) // MOST_TICKS)]
            along_bottom = blended_transform_factory(ax.transData, ax.transAxes)
            ax.plot(marks, np.full(len(marks), 0.02), "|", c="0.4", transform=along_bottom)
    ax.grid(axis="y", color="0.92")
    label_axes(ax, name, "partial effect")


def _mean_effect(model: Model, table: Any, name: str) -> float:
    return float(model.effect(name, table.column(name).mean(dtype=float)))


def _overlay(model: Model, names: list[str], grids: list[Any], ax: Axes) -> Axes:
    handles = []
    for name, grid in zip(names, grids, strict=True):
        effect, style = model.effect(name, grid), "o" if name in model.design.levels else "-"
        handles += ax.plot(np.linspace(0, 1, len(effect)), effect - effect.mean(), style)
    label_axes(ax, "share of the column's range", "partial effect")
    legend(ax, handles, names)
    return ax
