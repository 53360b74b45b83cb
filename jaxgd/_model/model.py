"""A fitted additive model: what it predicts, and the part of its file that every kind has."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxgd._core import checks, storage
from jaxgd._design import columns
from jaxgd._design.design import Design
from jaxgd._design.reading import read_table, shared_index
from jaxgd._design.splines import Basis
from jaxgd._design.table import Table
from jaxgd._model.observations import Observations, read_numbers
from jaxgd.families import Family, _names


class Curve(NamedTuple):
    basis: Basis
    coefficients: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """An immutable fit. On the link scale it is `intercept` plus the `effect` of each column.

    Attributes:
        family: The family that was fitted.
        design: The names of the columns, and the levels of the factors.
        classes: The two labels of a binomial response, unless it is proportions. Predictions are
            for the second.
        has_weights, has_offset: Whether the fit had them, so that later calls need them too.
        intercept: On the original scale of X.
        slopes: One for each of `design.terms`; `coef` gives them by name.
        curves: The fitted splines, by column.
        nuisance: The gamma shape, negative binomial size or Huber threshold.
    """

    #: A subclass names its kind of file, and the newest version of it. `_load` lists the classes.
    KIND: ClassVar[str]
    VERSION: ClassVar[int]

    family: Family
    design: Design
    classes: tuple[Any, ...] | None
    has_weights: bool
    has_offset: bool
    intercept: float
    slopes: np.ndarray
    curves: Mapping[str, Curve] = dataclasses.field(default_factory=dict)
    nuisance: float = 1.0

    def __post_init__(self) -> None:
        for array in (self.slopes, *(curve.coefficients for curve in self.curves.values())):
            array.setflags(write=False)

    @property
    def coef(self) -> dict[str, float]:
        """The slope of each linear and indicator term, in column order, zeros included."""
        pairs = zip(self.design.terms, self.slopes.tolist(), strict=True)
        return {term: slope for term, slope in pairs if term not in self.curves}

    def predict(self, X: Any, offset: Any = None, scale: str = "response") -> np.ndarray:
        """The fit for each row.

        Args:
            X: A frame, whose columns are matched by name, or an array in the order of the fit.
            offset: A known term for each row, on the link scale. Needed if the fit had one.
            scale: "response" for means, probabilities or relative hazards, or "link".
        """
        checks.choice("scale", scale, ("response", "link"))
        if self.has_offset and offset is None:
            raise ValueError("the model was fitted with an offset, so predict needs offset= too")
        table = read_table(X, self.design)
        f = self._link(table)
        if offset is not None:
            shared_index({"offset": offset}, table.index, len(table))
            f += read_numbers("offset", offset, table)
        return self.family.inverse_link(f) if scale == "response" else f

    def _link(self, table: Table) -> np.ndarray:
        f = table.times(self.slopes) + self.intercept
        for name, (basis, coefficients) in self.curves.items():
            f += basis.curve(coefficients, table.column(name))
        return f

    def effect(self, name: str, x: Any) -> np.ndarray:
        """What one column adds to the fit on the link scale.

        Args:
            name: The column.
            x: Its values: numbers, or a factor's levels. A level with no term has the effect 0.
        """
        name = str(name)
        slopes, label = self.slopes[self.design.span(name)], f"x for column {name!r}"
        if np.ndim(x) == 0:
            return self.effect(name, [x])[0]
        column = columns.read_column(label, x)
        columns.refuse_missing(label, column)
        if name in self.design.levels:
            codes = columns.codes_in(label, column, self.design.levels[name])
            return self.design.level_effects(name, self.slopes)[codes]
        values = columns.as_numbers(label, column)
        if name in self.curves:
            return self.curves[name].basis.curve(self.curves[name].coefficients, values)
        return slopes * values

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path`, for `jaxgd.load`: safetensors, with no code and no rows."""
        description, arrays = self._contents()
        shared = {
            "family": _names.describe(self.family),
            "columns": self.design.names,
            "levels": self.design.levels,
            "named": self.design.named,
            "complete": sorted(self.design.complete),
            "classes": self.classes,
            "has_weights": self.has_weights,
            "has_offset": self.has_offset,
        }
        storage.write(path, self.KIND, self.VERSION, shared | description, arrays)

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The JSON and the arrays that are particular to a kind of model."""
        raise NotImplementedError

    @classmethod
    def _restore(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray], **shared: Any
    ) -> "Model":
        """The model with these `_contents`. `shared` are the fields that `shared_fields` gives."""
        raise NotImplementedError


def fitted_on(family: Family, table: Table, observed: Observations) -> dict[str, Any]:
    """The fields of `Model` that come from the input of a fit."""
    return {
        "family": family,
        "design": table.design,
        "classes": observed.classes,
        "has_weights": observed.has_weights,
        "has_offset": observed.has_offset,
    }


def shared_fields(description: dict[str, Any]) -> dict[str, Any]:
    """The fields that `fitted_on` gave, as `save` wrote them."""
    levels = {name: tuple(own) for name, own in description["levels"].items()}
    complete = frozenset(description.get("complete", ()))  # older formats have none
    return {
        "family": _names.restore(description["family"]),
        "design": Design(tuple(description["columns"]), levels, description["named"], complete),
        "classes": description["classes"] and tuple(description["classes"]),
        "has_weights": description["has_weights"],
        "has_offset": description["has_offset"],
    }
