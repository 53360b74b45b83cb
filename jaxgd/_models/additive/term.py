"""A term: functions of a few columns, as a basis with a penalty.

A kind of term gives its `band`, and the rest follows from that: products with the rows,
predictions, `by=`, and what a file holds.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import numpy as np
import scipy.sparse

from jaxgd._models.design.constants import is_constant
from jaxgd._models.design.splines import BSplines
from jaxgd._models.design.table import FeatureTable

T = TypeVar("T")
_KINDS: dict[str, type["Term"]] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
def term_kind(cls: type[T]) -> type[T]:
    """Make a subclass of `Term` an immutable value that files can name."""
    _KINDS[cls.kind] = cls  # type: ignore[attr-defined, assignment]
    return dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Term:
    """The caller's options, and once it is put `on` columns, what it remembers of them.

    Attributes:
        df: tr(2H - H²) of one penalised fit, or `None` for no penalty.
        by: A column that multiplies the basis. A factor gives a copy for each level but the first.
        columns: Those that the basis is a function of.
        extents: The range of each of them; for a factor, 0 and the number of levels.
        by_levels: How many levels `by` has, or 0 for numbers.
    """

    kind: ClassVar[str]
    #: How many columns it takes, and whether they are factors.
    arity: ClassVar[int] = 1
    of_levels: ClassVar[bool] = False
    #: Its coefficients are a factor's level effects, which a model reports among its slopes.
    as_slopes: ClassVar[bool] = False

    df: float | None = None
    by: str | None = None
    columns: tuple[str, ...] = ()
    extents: tuple[tuple[float, float], ...] = ()
    by_levels: int = 0

    @property
    def size(self) -> int:
        """How many functions the basis has."""
        raise NotImplementedError

    @property
    def offsets(self) -> tuple[int, ...]:
        """The places of the functions that are not zero in a row, counted from the first."""
        raise NotImplementedError

    def band(self, *x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first function that is not zero, and the values of those at `offsets`."""
        raise NotImplementedError

    @property
    def is_diagonal(self) -> bool:
        """Whether a row meets one function and the penalty is a ridge, so no matrix is needed."""
        return False

    @property
    def has_baseline(self) -> bool:
        """Whether that ridge acts on the first coefficient and on the contrasts with it."""
        return False

    def penalty(self) -> np.ndarray:
        """The matrix of the quadratic penalty, unless it is a plain ridge."""
        raise NotImplementedError

    @property
    def free(self) -> int:
        """How many directions the penalty leaves alone."""
        return 0

    def subspace(self) -> np.ndarray | None:
        """A matrix that makes the coefficients from fewer, on which the penalty acts; or `None`."""
        return None

    @property
    def is_constrained(self) -> bool:
        """Whether the coefficients must lie in `cone`."""
        return False

    def cone(self) -> np.ndarray:
        """A matrix that makes the coefficients from numbers, all but the first at least 0."""
        raise NotImplementedError

    @property
    def has_polynomials(self) -> bool:
        """Whether `polynomials` describes the term, which allows faster products."""
        return self.by is None and type(self).polynomials is not Term.polynomials

    def polynomials(self, *x: np.ndarray) -> tuple[BSplines, np.ndarray]:
        """The plain B-splines that the basis consists of, and their argument."""
        raise NotImplementedError

    def as_in_mboost(self) -> "Term":
        """The term for `step_length="gradient"`, where that differs."""
        return self

    def on(self, table: FeatureTable, columns: tuple[str, ...]) -> Self:
        """The term for these columns of the rows that are fitted."""
        design = table.design
        if len(columns) != self.arity or len(set(columns)) < self.arity:
            needed = "one column" if self.arity == 1 else f"a tuple of {self.arity} columns"
            raise ValueError(f"{self.kind}() takes {needed}, got {', '.join(map(repr, columns))}")
        for name in columns:
            if name in design.levels and not self.of_levels:
                raise ValueError(
                    f"{self!r} needs numbers, but column {name!r} of X holds categories"
                )
        by_levels = 0
        if self.by is not None:
            design.place(self.by, f" for by= of {columns[0]!r}")
            if self.by in columns:
                raise ValueError(f"by= of {self.by!r} must name another column")
            if (by_levels := len(design.levels.get(self.by, ()))) == 1:
                raise ValueError(
                    f"by={self.by!r} needs two levels or more, and that column has one"
                )
        extents = tuple(_extent(table, name) for name in columns)
        term = dataclasses.replace(self, columns=columns, extents=extents, by_levels=by_levels)
        if term.df is not None and term.df <= (free := term.free * term.copies):
            raise ValueError(
                f"df of the {self.kind} of {columns[0]!r} must be above {free}, got {term.df:g}: "
                f"it is shared by {term.copies} levels of {self.by!r}, and {term.free} for each "
                "are not penalised"
            )
        return term

    @property
    def inputs(self) -> tuple[str, ...]:
        """Every column that the term depends on."""
        return self.columns if self.by is None else (*self.columns, self.by)

    @property
    def copies(self) -> int:
        """How many copies of the basis `by` gives."""
        return max(self.by_levels - 1, 1)

    @property
    def width(self) -> int:
        """How many coefficients the term has."""
        return self.size * self.copies

    def values_in(self, table: FeatureTable) -> list[np.ndarray]:
        """The values of each of `inputs`."""
        return [table.column(name) for name in self.inputs]

    def rows(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """`band`, with `by` applied."""
        first, values = self.band(*inputs[: self.arity])
        if self.by is None:
            return first, values
        by = inputs[-1]
        if self.by_levels:
            first, by = first + self.size * np.maximum(by - 1, 0), by > 0
        return first, values * by[:, None]

    def matrix(self, inputs: Sequence[np.ndarray]) -> scipy.sparse.csr_array:
        """Rows by coefficients."""
        return self.sparse(*self.rows(inputs))

    def sparse(self, first: np.ndarray, values: np.ndarray) -> scipy.sparse.csr_array:
        """What `rows` gave, as a matrix of rows by coefficients."""
        places, ends = first[:, None] + self.offsets, values.shape[1] * np.arange(len(first) + 1)
        shape = len(first), self.width
        return scipy.sparse.csr_array((values.ravel(), places.ravel(), ends), shape)

    def predict(self, coefficients: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """What the term adds to each row's fit."""
        if self.has_polynomials and not self.of_levels:
            basis, x = self.polynomials(*inputs)
            return basis.curve(coefficients, x)
        return self.matrix(inputs) @ coefficients

    def describe(self) -> dict[str, Any]:
        """The term as JSON, for `restore`."""
        return {"kind": self.kind, **dataclasses.asdict(self)}

    def __repr__(self) -> str:
        own = (x for x in dataclasses.fields(self) if x.name not in _LEARNT)
        given = (x.name for x in own if getattr(self, x.name) != x.default)
        return f"{self.kind}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


_LEARNT = ("columns", "extents", "by_levels")


class Curve(NamedTuple):
    """A term with its coefficients."""

    term: Term
    coefficients: np.ndarray


def restore(description: dict[str, Any]) -> Term:
    """The term that `Term.describe` gave this JSON for."""
    fields = {name: _as_tuples(value) for name, value in description.items()}
    return _KINDS[fields.pop("kind")](**fields)


def read_by(by: object) -> str | None:
    """The name of the column that a caller's `by=` means."""
    if by is not None and (isinstance(by, bool) or not isinstance(by, str | int)):
        raise TypeError(f"by must be the name of a column of X, got {type(by).__name__}")
    return None if by is None else str(by)


def _as_tuples(value: object) -> Any:
    """A JSON value with its lists as tuples."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _extent(table: FeatureTable, name: str) -> tuple[float, float]:
    """The range of a column, widened if constant; for a factor, 0 and its count of levels."""
    if name in table.design.levels:
        return 0, len(table.design.levels[name])
    lower, upper = float(table.column(name).min()), float(table.column(name).max())
    return lower, lower + abs(lower) + 1 if is_constant(table.column(name)) else upper
