"""The numbers behind one panel of `effects`."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxgd._models.additive.model import Model
from jaxgd._models.design.table import FeatureTable
from jaxgd.boosting import Bands

POINTS = {1: 200, 2: 60}  # along each axis of a curve, and of a map
MOST_CENTRING_ROWS = 10_000

Key: TypeAlias = tuple[str, ...]  # the columns of some terms, with any `by` last
ByValue: TypeAlias = str | float | None  # a level, one unit of a number, or `None` with no `by`


class Band(NamedTuple):
    """The ends of pointwise intervals."""

    lower: np.ndarray
    upper: np.ndarray


class Estimate(NamedTuple):
    """An effect at some points, and its band if the model has one."""

    values: np.ndarray
    band: Band | None


class PartialEffect:
    """What the terms of the columns `key` add to a model's predictor number `place`.

    Attributes:
        term: The spline, surface or random effect among them, if there is one.
        columns: The one or two columns to draw against, and `grids`, the values of each.
        by: The column that multiplies the term, if any.
        by_values: The values of `by` to draw: each level but the first, or one unit.
    """

    def __init__(
        self, model: Model, bands: Bands | None, table: FeatureTable | None, place: int, key: Key
    ) -> None:
        self.model, self._bands, self._table = model, bands, table
        self.parameter = model.parameters[place] if model.parameters else None
        for name in key:
            model.design.place(name)  # refuses an unknown name
        curves = model.predictors[place].curves_of(key)
        if len(key) > 1 and not curves:
            raise ValueError(f"the model has no term of just {key!r}")
        self.term = term = curves[0].term if curves else None
        self.key: Key = term.inputs if term else key
        self.columns: Key = term.columns if term else key
        self.by = term.by if term else None
        self.by_levels = model.design.levels.get(self.by or "", ())
        self.by_values: list[ByValue] = [*self.by_levels[1:]] or [1.0 if self.by else None]
        self.is_factor = self.columns[0] in model.design.levels
        self.grids = list(map(self._grid, self.columns))

    def _grid(self, name: str) -> np.ndarray:
        if name in self.model.design.levels:
            return np.array(self.model.design.levels[name], object)
        if self._table is not None:
            column = self._table.column(name)
            ends = float(column.min()), float(column.max())
        elif self.term is not None:
            ends = self.term.extents[self.columns.index(name)]
        else:
            raise ValueError(
                f"column {name!r} is linear, so effects needs X for the range to draw it on"
            )
        return np.linspace(*ends, POINTS[len(self.columns)])

    @property
    def is_in_link_units(self) -> bool:
        """Whether the panel's vertical axis is in the units of the predictor."""
        return len(self.columns) == 1 and (self.by is None or bool(self.by_levels))

    @property
    def label(self) -> str:
        """Words for the values, which name the link where that is not the identity."""
        if self.by_levels and len(self.columns) == 2:
            return f"{self.by} = {self.by_values[0]} against {self.by_levels[0]}"
        if self.by_levels:
            return f"against {self.by} = {self.by_levels[0]}"
        if self.by:
            return f"coefficient of {self.by}"
        link = getattr(self.model.family, "links", {}).get(self.parameter)
        if link == "identity":
            return f"partial effect on {self.parameter}"
        if link:
            return f"partial effect on {link}({self.parameter})"
        return "partial effect, log link" if self.model.family.has_log_link else "partial effect"

    def panels(self) -> list["PartialEffect"]:
        """This effect, in parts that each fit a panel: a map needs one for each level of `by`."""
        if len(self.columns) == 1:
            return [self]
        parts = [copy.copy(self) for _ in self.by_values]
        for part, value in zip(parts, self.by_values, strict=True):
            part.by_values = [value]
        return parts

    def some_rows(self, most: int) -> list[np.ndarray]:
        """The `columns` at up to `most` evenly spaced rows of X. Without X, the list is empty."""
        if self._table is None:
            return []
        stride = math.ceil(len(self._table) / most)
        return [self._table.column(name)[::stride] for name in self.columns]

    def at(self, x: list[np.ndarray], by: ByValue) -> Estimate:
        """The effect at values of the `columns`, less any level that belongs to the intercept."""
        fits = self._fits(x if by is None else [*x, by])
        # The level of a coefficient has a meaning, as has that of a contrast with a reference.
        has_reference = self.is_factor and not fits[0].all()
        if by is None and not has_reference and (rows := self._centring_rows()):
            means = self._fits(rows).mean(axis=1)
            fits = fits - means.reshape(-1, *[1] * (fits.ndim - 1))
        values, resampled = fits[0], fits[1:]
        return Estimate(values, Band(*self._bands.ends(resampled)) if self._bands else None)

    def _fits(self, x: Sequence[np.ndarray | ByValue]) -> np.ndarray:
        """Along the first axis, the model's effect and then that of each resample."""
        own = self.model.effect(self.key, tuple(x), parameter=self.parameter)[None]
        if self._bands is None:
            return own
        return np.concatenate(
            [own, self._bands.draws(self.key, tuple(x), parameter=self.parameter)]
        )

    def _centring_rows(self) -> list[np.ndarray]:
        """The values of the columns over which the effect is to average zero, if there are any."""
        if self._table is not None and not self.is_factor:
            return self.some_rows(MOST_CENTRING_ROWS)
        if not self.model.parameters:
            return []
        # Each predictor moves as the others are fitted, and its terms take up the shift.
        return [x.ravel() for x in np.meshgrid(*self.grids)]
