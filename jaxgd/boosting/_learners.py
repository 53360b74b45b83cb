"""The base learners that a caller can ask for, and the roster of those in one model."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgd._core import checks
from jaxgd._design.design import Design
from jaxgd._design.splines import Basis
from jaxgd._design.table import Table
from jaxgd._model.summary import INTERCEPT

MAX_DEGREE = 10


@dataclasses.dataclass(frozen=True)
class Learner:
    """What `linear`, `spline` and `categorical` return."""

    kind: str
    df: float | None = None
    knots: int = 0
    degree: int = 0


def linear() -> Learner:
    """A straight line, which is the default. Each level of a factor competes by itself."""
    return Learner("linear")


def spline(knots: int = 20, degree: int = 3, df: float = 4) -> Learner:
    """A P-spline: B-splines with a penalty on the second differences of their coefficients.

    Args:
        knots: The number of interior knots, equally spaced over the range of the column.
        degree: The degree of the polynomial pieces.
        df: The flexibility of one step, as tr(2H - H²). A straight line has 2.
    """
    knots, degree = checks.count("knots", knots), checks.count("degree", degree)
    if degree > MAX_DEGREE:
        raise ValueError(f"degree must be at most {MAX_DEGREE}, got {degree}")
    return Learner("spline", checks.number_between("df", df, 2, np.inf), knots, degree)


def categorical(df: float | None = None) -> Learner:
    """All levels of a factor, fitted jointly. Each value of a numeric column becomes a level.

    Args:
        df: Shrink each step, by a ridge on every level, to this tr(2H - H²), so that a factor
            with many levels is not favoured over other learners. `None` fits the level means.
    """
    return Learner("categorical", df if df is None else checks.number_between("df", df, 0, np.inf))


class Block(NamedTuple):
    """A learner with several coefficients: a spline, or with degree 0 the levels of a factor.

    With `baseline`, a factor's ridge is mboost's: on the first level and the contrasts with it.
    """

    column: str
    basis: Basis
    df: float | None
    baseline: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Roster:
    """Every learner of a model, by number.

    Number 0 is the intercept, and number k belongs to `design.terms[k - 1]`. A block takes the
    number of its column's first term, and that column's other terms do not compete. Unlike the
    model's own design, this one has a term for each first level that competes.
    """

    design: Design
    blocks: dict[int, Block]

    @functools.cached_property
    def linear(self) -> np.ndarray:
        """The numbers of the intercept and of the linear learners."""
        alone = np.ones(1 + len(self.design.terms), bool)
        for block in self.blocks.values():
            alone[1:][self.design.span(block.column)] = False
        return np.flatnonzero(alone)

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """How many coefficients each number has; 0 if it does not compete."""
        widths = np.zeros(1 + len(self.design.terms), int)
        widths[self.linear] = 1
        widths[list(self.blocks)] = [block.basis.width for block in self.blocks.values()]
        return widths

    def name(self, number: int) -> str:
        if number in self.blocks:
            return self.blocks[number].column
        return self.design.terms[number - 1] if number else INTERCEPT

    def by_name(self, values: np.ndarray) -> dict[str, float]:
        """A value for each number as a dict of the learners that compete, in column order."""
        return {self.name(k): float(values[k]) for k in np.flatnonzero(self.widths).tolist()}

    def columns(self, number: int, table: Table, centre: float) -> Any:
        """A learner's rows by its coefficients; sparse for a block."""
        if number in self.blocks:
            column, basis, *_ = self.blocks[number]
            return basis.matrix(table.column(column))
        table = dataclasses.replace(table, design=self.design)
        values = table.term(number - 1) if number else np.ones(len(table))
        return np.subtract(values, centre, dtype=float)[:, None]


def read_learners(learners: Any) -> dict[str, Learner]:
    expected = "jaxgd.boosting.linear(), spline() or categorical()"
    if learners is None:
        return {}
    if not isinstance(learners, Mapping):
        raise TypeError(f"learners must be a dict from column name to {expected}, got {learners!r}")
    for name, learner in learners.items():
        if not isinstance(learner, Learner):
            raise TypeError(f"learners[{name!r}] must be {expected}, got {learner!r}")
    return {str(name): learner for name, learner in learners.items()}


def make_roster(table: Table, learners: dict[str, Learner], baseline: bool) -> Roster:
    """With `baseline`, a factor's first level has no linear learner, as in mboost."""
    joint = {name for name, learner in learners.items() if learner.kind != "linear"}
    # Once centred, the indicators of two levels are the same learner.
    several = {name for name, levels in table.design.levels.items() if len(levels) > 2}
    design, blocks = table.design.completed(() if baseline else several - joint), {}
    if INTERCEPT in design.terms:
        raise ValueError(f"X has a column called {INTERCEPT!r}; rename it or leave it out")
    for name in sorted(learners, key=design.place):
        learner, terms = learners[name], design.span(name)
        if learner.kind == "spline":
            blocks[terms.start + 1] = Block(name, _spline_basis(table, name, learner), learner.df)
        elif learner.kind == "categorical" and (levels := len(design.levels[name])) > 1:
            blocks[terms.start + 1] = Block(name, Basis(0, levels, levels, 0), learner.df, baseline)
    return Roster(design, blocks)


def _spline_basis(table: Table, name: str, learner: Learner) -> Basis:
    if name in table.design.levels:
        raise ValueError(f"a spline needs numbers, but column {name!r} of X holds categories")
    lower, upper = float(table.column(name).min()), float(table.column(name).max())
    upper = upper if upper > lower else lower + abs(lower) + 1
    return Basis(lower, upper, learner.knots + 1, learner.degree)
