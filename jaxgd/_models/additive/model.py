"""A fitted additive model: what it predicts, and the part of its file that every kind has."""

import dataclasses
import os
from collections.abc import Hashable
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np

from jaxgd._core import checks, storage
from jaxgd._models.additive.observations import Observations, read_numbers, read_per_row
from jaxgd._models.additive.predictor import ColumnNames, ColumnValues, Predictor, read_values
from jaxgd._models.additive.survival import survival_curves
from jaxgd._models.design import columns
from jaxgd._models.design.design import Design
from jaxgd._models.design.inputs import Features, PerRow
from jaxgd._models.design.reading import read_table
from jaxgd._models.design.source import shared_index
from jaxgd._models.design.table import FeatureTable
from jaxgd.families import Family, _names
from jaxgd.families._sample import Sample

T = TypeVar("T")
M = TypeVar("M", bound="Model")
#: The JSON of a model's file.
Description: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    """An immutable fit. On the link scale it is `intercept` plus the `effect` of each column.

    Attributes:
        family: The family that was fitted.
        design: The names of the columns, and the levels of the factors.
        classes: The labels of a response that has classes. Binomial predictions are for the second.
        has_weights, has_offset: Whether the fit had them, so that later calls need them too.
        rows: How many rows with weight were fitted. Files of the first release do not say.
        predictors: One, or one for each of `parameters`.
        nuisance: The gamma shape, negative binomial size, Huber threshold or ordinal thresholds.
        baseline_hazard: For a Cox model, the event times and the log of the cumulative hazard.
            If it has `strata`, which are their labels, a third row says whose each event is.
    """

    #: A subclass names its kind of file, and the newest version of it. `_load` lists the classes.
    KIND: ClassVar[str]
    VERSION: ClassVar[int]

    family: Family
    design: Design
    classes: tuple[Any, ...] | None
    has_weights: bool
    has_offset: bool
    rows: int | None
    predictors: tuple[Predictor, ...]
    nuisance: Any = 1.0
    baseline_hazard: np.ndarray | None = None
    strata: tuple[str, ...] | None = None

    @property
    def parameters(self) -> tuple[Any, ...]:
        """The names of the predictors, for a family that has several."""
        return self.family.parameters(self.classes)

    @property
    def intercept(self) -> Any:
        """The constant, on the original scale of X. With `parameters`, a dict of one for each."""
        return self._by_parameter([predictor.intercept for predictor in self.predictors])

    @property
    def slopes(self) -> np.ndarray:
        """The slope of each of `design.terms`. With `parameters`, a row of them for each."""
        slopes = [predictor.slopes for predictor in self.predictors]
        return np.stack(slopes) if self.parameters else slopes[0]

    @property
    def coef(self) -> dict[Any, Any]:
        """The slope of each linear and indicator term, in column order, zeros included.

        With `parameters`, there is such a dict for each.
        """
        return self._by_parameter([self._coef(predictor) for predictor in self.predictors])

    def _coef(self, predictor: Predictor) -> dict[str, float]:
        coef = dict(zip(self.design.terms, predictor.slopes.tolist(), strict=True))
        for name in self._without_slopes:
            for term in self.design.terms[self.design.span(name)]:
                del coef[term]
        return coef

    @property
    def _without_slopes(self) -> frozenset[str]:
        """The columns that could get no slope."""
        return frozenset()

    def _by_parameter(self, values: list[T]) -> Any:
        """A value for each predictor, as a dict by `parameters`, or alone if there are none."""
        return dict(zip(self.parameters, values, strict=True)) if self.parameters else values[0]

    def _place(self, parameter: Hashable) -> int:
        """Which predictor a caller's `parameter` means."""
        if parameter is None and len(self.predictors) == 1:
            return 0
        if not self.parameters:
            raise ValueError(
                f"the {self.family.name} family has one predictor, so leave out parameter="
            )
        names = list(map(columns.level_name, self.parameters))
        if parameter is None or columns.level_name(parameter) not in names:
            shown = columns.first_few(self.parameters, 10)
            raise ValueError(f"parameter must be one of {shown}, got {parameter!r}")
        return names.index(columns.level_name(parameter))

    def predict(
        self,
        X: Features,
        offset: PerRow | None = None,
        scale: str = "response",
        *,
        parameter: Hashable = None,
    ) -> np.ndarray:
        """The fit for each row.

        Args:
            X: A frame, whose columns are matched by name, or an array in the order of the fit.
            offset: A known term for each row, on the link scale. Needed if the fit had one.
            scale: "response" for means, probabilities or relative hazards, or "link". The
                probabilities of the multinomial and ordinal families are rows by classes, and
                "link" with several predictors is rows by `parameters`.
            parameter: One of `parameters`, to get that alone.
        """
        checks.choice("scale", scale, ("response", "link"))
        _, f = self._read_rows("predict", X, offset)
        if parameter is None:
            return self.family.predict(f, self.nuisance) if scale == "response" else f.T
        place = self._place(parameter)
        return self.family.parameter(f, place) if scale == "response" else f[place]

    def _read_rows(
        self, caller: str, X: Features, offset: PerRow | None
    ) -> tuple[FeatureTable, np.ndarray]:
        """New rows, and their fit on the link scale."""
        if self.has_offset and offset is None:
            raise ValueError(f"the model was fitted with an offset, so {caller} needs offset= too")
        if offset is not None and not self.family.takes_offset:
            raise ValueError(f"the {self.family.name} family takes no offset")
        table = read_table(X, self.design)
        f = self._link(table)
        if offset is not None:
            shared_index({"offset": offset}, table.index, len(table))
            np.atleast_2d(f)[0] += read_numbers("offset", offset, table)
        return table, f

    def _link(self, table: FeatureTable) -> np.ndarray:
        """The fit of each row on the link scale, with no offset; predictors by rows if several."""
        fits = [predictor.at(table) for predictor in self.predictors]
        return np.stack(fits) if self.parameters else fits[0]

    def effect(
        self, name: ColumnNames, x: ColumnValues, *, parameter: Hashable = None
    ) -> np.ndarray:
        """What the terms of one column, or of just these columns, add on the link scale.

        Args:
            name: The column; or a tuple of the columns of a surface, or of a column and its `by`.
            x: Its values: numbers, or a factor's levels. A level with no term has the effect 0.
                For a tuple, a tuple of values that broadcast, a frame, or rows by columns.
            parameter: Which of `parameters`, for a family that has several.
        """
        values, shape = self._read_effect(name, x)
        predictor = self.predictors[self._place(parameter)]
        return predictor.effect(self.design, values).reshape(shape)[()]

    def _read_effect(
        self, name: ColumnNames, x: ColumnValues
    ) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
        """`read_values`, for columns that have a term of their own in the model."""
        values, shape = read_values(self.design, name, x)
        predictor, first = self.predictors[0], next(iter(values))
        if predictor.curves_of(values) or (len(values) == 1 and first not in self._without_slopes):
            return values, shape
        joint = [term.inputs for term, _ in predictor.curves if first in term.inputs]
        if joint or len(values) > 1:
            asked = tuple(values) if len(values) > 1 else first
            hint = f"; ask for {joint[0]!r}, with values for each" if joint else ""
            raise ValueError(f"the model has no term of just {asked!r}{hint}")
        return values, shape

    def survival(
        self, X: Features, times: PerRow, offset: PerRow | None = None, strata: PerRow | None = None
    ) -> np.ndarray:
        """For a Cox model, each row's probability of no event up to each time, as rows by times.

        The baseline hazard is Breslow's, or Efron's if the ties were, so the curves are steps, and
        flat after the last event. If the fit had `strata`, give each row's.
        """
        if not self.family.is_coupled:
            raise ValueError(f"survival needs the cox family, not the {self.family.name} family")
        if self.baseline_hazard is None:
            raise ValueError(
                "the baseline hazard comes from the training rows, so a model from at() or from a "
                "file of jaxgd 0.1 has none. Fit it again, with steps= in place of at()."
            )
        is_scalar = np.asarray(times).ndim == 0
        column = columns.read_column("times", [times] if is_scalar else times)
        columns.refuse_missing("times", column)
        table, f = self._read_rows("survival", X, offset)
        at_times = columns.as_numbers("times", column)
        return survival_curves(self.baseline_hazard, f, self._read_strata(strata, table), at_times)

    def _read_strata(self, strata: PerRow | None, table: FeatureTable) -> np.ndarray:
        """Each row's place among the model's strata."""
        if self.strata is None:
            if strata is not None:
                raise ValueError("the model was fitted with no strata, so leave out strata=")
            return np.zeros(len(table))
        if strata is None:
            raise ValueError("the model was fitted with strata, so survival needs strata= too")
        shared_index({"strata": strata}, table.index, len(table))
        return columns.codes_in("strata", read_per_row("strata", strata, table), self.strata)

    def _facts(self) -> list[str]:
        """What a printed model says of its data and of what it estimated beside the fit."""
        facts = [f"{self.rows:,} rows"] if self.rows else []
        if self.strata:
            facts.append(f"{len(self.strata):,} {'strata' if len(self.strata) > 1 else 'stratum'}")
        if self.classes:
            facts.append(self.family.describe_classes(self.classes))
        if self.family.nuisance_name:
            values = ", ".join(f"{x:.6g}" for x in np.ravel(self.nuisance))
            facts.append(f"{self.family.nuisance_name} {values}")
        return ["  " + "; ".join(facts)] if facts else []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path`, for `jaxgd.load`: safetensors, with no code and no rows."""
        description, arrays = self._contents()
        shared = {
            "family": _names.describe(self.family),
            "columns": self.design.names,
            "levels": self.design.levels,
            "named": self.design.named,
            "complete": sorted(self.design.complete),
            "open": sorted(self.design.open),
            "rows": self.rows,
            "classes": self.classes,
            "strata": self.strata,
            "has_weights": self.has_weights,
            "has_offset": self.has_offset,
        }
        if self.baseline_hazard is not None:
            arrays["baseline_hazard"] = self.baseline_hazard
        storage.write(path, self.KIND, self.VERSION, shared | description, arrays)

    def _contents(self) -> tuple[Description, dict[str, np.ndarray]]:
        """The JSON and the arrays that are particular to a kind of model."""
        raise NotImplementedError

    @classmethod
    def _restore(
        cls, description: Description, arrays: dict[str, np.ndarray], **shared: Any
    ) -> "Model":
        """The model with these `_contents`. `shared` are the fields that `shared_fields` gives."""
        raise NotImplementedError


def fitted_on(family: Family, table: FeatureTable, observations: Observations) -> dict[str, Any]:
    """The fields of `Model` that come from the input of a fit."""
    return {
        "family": family,
        "design": table.design,
        "classes": observations.classes,
        "strata": observations.strata,
        "has_weights": observations.has_weights,
        "has_offset": observations.has_offset,
        "rows": int(np.count_nonzero(observations.weights)),
    }


def with_baseline_hazard(
    model: M, table: FeatureTable, observations: Observations, sample: Sample | None = None
) -> M:
    """The model with what its survival curves need, if its family has them.

    `sample` is the family's for these `observations`, if that is at hand.
    """
    if not model.family.is_coupled:
        return model
    f = model._link(table) + observations.offset
    y, weights = observations.y, observations.weights
    sample = sample or model.family.sample(y, weights / weights.max())
    hazard = model.family.baseline_hazard(y, sample, f)
    return dataclasses.replace(model, baseline_hazard=hazard)


def shared_fields(description: Description, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """The fields that `save` wrote for every kind. The first release lacks those with a default."""
    levels = {name: tuple(own) for name, own in description["levels"].items()}
    design = Design(
        names=tuple(description["columns"]),
        levels=levels,
        named=description["named"],
        complete=frozenset(description.get("complete", ())),
        open=frozenset(description.get("open", ())),
    )
    return {
        "family": _names.restore(description["family"]),
        "design": design,
        "classes": tuple(description["classes"] or ()) or None,
        "strata": tuple(description.get("strata") or ()) or None,
        "has_weights": description["has_weights"],
        "has_offset": description["has_offset"],
        "rows": description.get("rows"),
        "baseline_hazard": arrays.pop("baseline_hazard", None),
    }
