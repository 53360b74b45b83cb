"""One panel of `effects`: a curve, the levels of a factor, or a map."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.transforms import blended_transform_factory

from jaxgd._models.additive.model import Model
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting import Bands
from jaxgd.plot._axes import MOST_LINES, VERBATIM, label_axes, legend

MOST_TICKS, MOST_LEVEL_NAMES, MOST_DOTS = 500, 30, 2000
MOST_CENTRING_ROWS = 10_000
POINTS = {1: 200, 2: 60}  # along each axis of a curve, and of a map


def effect_label(model: Model, parameter: object) -> str:
    """Words for an effect on a predictor, which name its link where that is not the identity."""
    links = getattr(model.family, "links", {})
    if parameter in links:
        link = links[parameter]
        return f"partial effect on {parameter if link == 'identity' else f'{link}({parameter})'}"
    return "partial effect, log link" if model.family.has_log_link else "partial effect"


class Panel:
    """What the terms of the columns `key` add to the predictor at `place`.

    With `by` a factor, a panel shows curves for every level but the first, or a map for `level`.
    """

    def __init__(
        self,
        model: Model,
        bands: Bands | None,
        table: FeatureTable | None,
        place: int,
        key: tuple[str, ...],
        level: str | None = None,
    ) -> None:
        self.model, self._bands, self._table, self._place = model, bands, table, place
        self.parameter = model.parameters[place] if model.parameters else None
        self._level = level
        for name in key:
            model.design.place(name)
        curves = model.predictors[place].curves_of(key)
        if len(key) > 1 and not curves:
            raise ValueError(f"the model has no term of just {key!r}")
        self._term = term = curves[0].term if curves else None
        self.key, self._by = (term.inputs, term.by) if term else (key, None)
        self._columns = term.columns if term else key
        self.grids = list(map(self._grid, self._columns))
        #: Whether the vertical axis is in the units of the predictor.
        self.shows_effect = len(self._columns) == 1 and self._by in (None, *model.design.levels)

    def separated(self) -> list["Panel"]:
        """Curves can share a panel, but maps need one for each level of `by`."""
        levels = self.model.design.levels.get(self._by or "", ())
        if len(self._columns) == 1 or not levels:
            return [self]
        given = self.model, self._bands, self._table, self._place, self.key
        return [Panel(*given, level) for level in levels[1:]]

    def _grid(self, name: str) -> Any:
        if name in self.model.design.levels:
            return list(self.model.design.levels[name])
        if self._table is not None:
            ends = float(self._table.column(name).min()), float(self._table.column(name).max())
        elif self._term is not None:
            ends = self._term.extents[self._columns.index(name)]
        else:
            raise ValueError(
                f"column {name!r} is linear, so effects needs X for the range to draw it on"
            )
        return np.linspace(*ends, POINTS[len(self._columns)])

    def draw(self, ax: Axes) -> None:
        levels = self.model.design.levels.get(self._by or "", ())
        # A term with `by` is drawn for each level that has one, or for one unit.
        settings: list[tuple[Any, ...]] = [(x,) for x in levels[1:]] or [(1.0,) if self._by else ()]
        label = effect_label(self.model, self.parameter)
        if self._by:
            label = f"against {self._by} = {levels[0]}" if levels else f"coefficient of {self._by}"
        if self._level is not None:
            return self._map(ax, (self._level,), f"{self._by} = {self._level} against {levels[0]}")
        if len(self._columns) == 2:
            return self._map(ax, settings[0], label)
        name, shown = self._columns[0], settings[:MOST_LINES]
        draw = self._levels if name in self.model.design.levels else self._curve
        handles = [draw(ax, by) for by in shown]
        if levels:
            title = None if shown == settings else f"first {len(shown)} of {len(settings):,}"
            legend(ax, handles, [by[0] for by in shown], loc="best", title=title)
        ax.grid(axis="y", color="0.92")
        label_axes(ax, name, label)

    def _effect(self, *x: Any) -> tuple[np.ndarray, Any]:
        """The effect, and the ends of its band if there is one."""
        effect = self.model.effect(self.key, x, parameter=self.parameter)
        return effect, self._bands and self._bands.effect(self.key, x, parameter=self.parameter)

    def _centred_effect(self, *x: Any) -> tuple[np.ndarray, Any]:
        """As `_effect`, less its mean, which belongs to the intercept. So is each resample."""
        rows = self._centring_rows()
        if rows is None:
            return self._effect(*x)
        effect, level = (
            self.model.effect(self.key, at, parameter=self.parameter) for at in (x, rows)
        )
        if self._bands is None:
            return effect - level.mean(), None
        draws, levels = (
            self._bands.draws(self.key, at, parameter=self.parameter) for at in (x, rows)
        )
        means = levels.mean(axis=1).reshape(-1, *[1] * effect.ndim)
        return effect - level.mean(), self._bands.ends(draws - means)

    def _centring_rows(self) -> tuple[np.ndarray, ...] | None:
        """The values of the columns over which the effect is to average zero, if it is to."""
        if self._by:  # the level of a coefficient or of a contrast has a meaning
            return None
        if self._columns[0] in self.model.design.levels:
            return (self.grids[0],)
        if self._table is not None:
            every = -(-len(self._table) // MOST_CENTRING_ROWS)
            return tuple(self._table.column(name)[::every] for name in self._columns)
        if not self.model.parameters:
            return None
        # Each predictor moves as the others are fitted, and its curves take up the shift.
        return tuple(x.ravel() for x in np.meshgrid(*self.grids))

    def _curve(self, ax: Axes, by: tuple[Any, ...]) -> Any:
        name, grid = self._columns[0], self.grids[0]
        column = None if self._table is None else self._table.column(name)
        effect, ends = self._centred_effect(grid, *by)
        line = ax.plot(grid, effect)[0]
        if ends:
            ax.fill_between(grid, *ends, color=line.get_color(), alpha=0.2, lw=0)
        if column is not None:
            marks = column[:: -(-len(column) // MOST_TICKS)]
            along_bottom = blended_transform_factory(ax.transData, ax.transAxes)
            ax.plot(marks, np.full(len(marks), 0.02), "|", c="0.4", transform=along_bottom)
        return line

    def _levels(self, ax: Axes, by: tuple[Any, ...]) -> Any:
        grid, name = self.grids[0], self._columns[0]
        effect, ends = self._effect(grid, *by)
        if self.model.parameters and effect.all():  # no level serves as the reference
            effect, ends = self._centred_effect(grid, *by)
        many = len(grid) > MOST_LEVEL_NAMES
        # Random effects have no order of their own, and sorted they show their spread.
        is_sorted = many and self._term and self.key == (name,)
        order = np.argsort(effect) if is_sorted else np.arange(len(grid))
        dots = ax.plot(effect[order], "o", ms=2 if many else 6)[0]
        if ends:
            lower, upper = (end[order] for end in ends)
            ax.vlines(range(len(grid)), lower, upper, dots.get_color(), alpha=0.2 if many else 0.6)
        places = range(0, len(grid), -(-len(grid) // (10 if many else MOST_LEVEL_NAMES)))
        labels = [grid[order[place]] for place in places]
        ax.set_xticks(places, labels, rotation=90 * (sum(map(len, labels)) > 24), **VERBATIM)
        ax.set_xlim(-0.5, len(grid) - 0.5)
        return dots

    def _map(self, ax: Axes, by: tuple[Any, ...], label: str) -> None:
        across, up = self.grids
        effect, ends = self._centred_effect(across, up[:, None], *by)
        norm = CenteredNorm(halfrange=float(np.abs(effect).max()) or 1)
        image = ax.pcolormesh(across, up, effect, cmap="RdBu_r", norm=norm, rasterized=True)
        if ends and (unsure := (ends[0] <= 0) & (ends[1] >= 0)).any():
            ax.contourf(across, up, 1.0 * unsure, [0.5, 1.5], colors="none", hatches=["//"])
        if self._table is not None:
            every = -(-len(self._table) // MOST_DOTS)
            rows = (self._table.column(name)[::every] for name in self._columns)
            ax.plot(*rows, ".", c="0.2", ms=1, alpha=0.4)
        ax.figure.colorbar(image, ax=ax).set_label(label, **VERBATIM)
        label_axes(ax, *self._columns)
