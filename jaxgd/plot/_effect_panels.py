"""Draw one panel of `effects`: a curve, the levels of a factor, or a map."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.lines import Line2D

from jaxgd.plot._axes import MOST_LINES, VERBATIM, label_axes, legend
from jaxgd.plot._partial_effect import ByValue, PartialEffect

MOST_TICKS, MOST_LEVEL_NAMES, MOST_DOTS = 500, 30, 2000
NAMES_OF_MANY = 10  # the levels that are named when there are too many to name all
LEVEL_CHARACTERS = 24  # that fit side by side under a panel


def draw_panel(ax: Axes, effect: PartialEffect) -> None:
    """Draw an effect. If its `by` is a factor, each level but the first has a line."""
    if len(effect.columns) == 2:
        _draw_map(ax, effect)
        return
    draw = _draw_levels if effect.is_factor else _draw_curve
    values = effect.by_values
    shown = values[:MOST_LINES]
    handles = [draw(ax, effect, by) for by in shown]
    if effect.by_levels:
        title = None if shown == values else f"first {len(shown)} of {len(values):,}"
        legend(ax, handles, shown, loc="best", title=title)
    ax.grid(axis="y", color="0.92")
    label_axes(ax, effect.columns[0], effect.label)


def _draw_curve(ax: Axes, effect: PartialEffect, by: ByValue) -> Line2D:
    """A line in its band, above a tick for each of some rows."""
    (grid,) = effect.grids
    values, band = effect.at([grid], by)
    (line,) = ax.plot(grid, values)
    if band:
        ax.fill_between(grid, band.lower, band.upper, color=line.get_color(), alpha=0.2, lw=0)
    if rows := effect.some_rows(MOST_TICKS):
        heights = np.full(len(rows[0]), 0.02)
        ax.plot(rows[0], heights, "|", c="0.4", transform=ax.get_xaxis_transform())
    return line


def _draw_levels(ax: Axes, effect: PartialEffect, by: ByValue) -> Line2D:
    """A dot for each level, with a bar for its band."""
    (levels,) = effect.grids
    values, band = effect.at([levels], by)
    count, many = len(levels), len(levels) > MOST_LEVEL_NAMES
    # Random effects have no order of their own, and sorted they show their spread.
    is_sorted = many and effect.term is not None and effect.by is None
    order = np.argsort(values) if is_sorted else np.arange(count)
    (dots,) = ax.plot(values[order], "o", ms=2 if many else 6)
    if band:
        lower, upper = band.lower[order], band.upper[order]
        ax.vlines(range(count), lower, upper, dots.get_color(), alpha=0.2 if many else 0.6)
    places = range(0, count, math.ceil(count / NAMES_OF_MANY) if many else 1)
    names = [str(levels[order[place]]) for place in places]
    rotation = 90 if sum(map(len, names)) > LEVEL_CHARACTERS else 0
    ax.set_xticks(places, names, rotation=rotation, **VERBATIM)
    ax.set_xlim(-0.5, count - 0.5)
    return dots


def _draw_map(ax: Axes, effect: PartialEffect) -> None:
    """Colours over two columns, hatched where the band holds zero, under a dot for some rows."""
    across, up = effect.grids
    values, band = effect.at([across, up[:, None]], effect.by_values[0])
    norm = CenteredNorm(halfrange=float(np.abs(values).max()) or 1)
    image = ax.pcolormesh(across, up, values, cmap="RdBu_r", norm=norm, rasterized=True)
    if band and (holds_zero := (band.lower <= 0) & (band.upper >= 0)).any():
        ax.contourf(across, up, 1.0 * holds_zero, [0.5, 1.5], colors="none", hatches=["//"])
    if rows := effect.some_rows(MOST_DOTS):
        ax.plot(*rows, ".", c="0.2", ms=1, alpha=0.4)
    ax.figure.colorbar(image, ax=ax).set_label(effect.label, **VERBATIM)
    label_axes(ax, *effect.columns)
