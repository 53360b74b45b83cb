"""The learners that compete in one model, with their numbers and names."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import scipy.sparse

from jaxgd._models.additive.summary import INTERCEPT
from jaxgd._models.additive.term import Term
from jaxgd._models.design.design import Design
from jaxgd._models.design.table import FeatureTable

#: A learner's rows by its coefficients: one dense column for a line, and sparse for a block.
Columns: TypeAlias = np.ndarray | scipy.sparse.csr_array


@dataclasses.dataclass(frozen=True, eq=False)
class Candidates:
    """Every learner of a model, by number.

    Number 0 is the intercept, and number k is the line of `design.terms[k - 1]`, unless its column
    is `without_lines`. `blocks` are the learners with several coefficients, under numbers that no
    line has. Unlike the model's own design, this one has a term for each first level that competes.
    If the predictors have different learners, `barred` marks, as predictors by numbers, those that
    each lacks.
    """

    design: Design
    blocks: dict[int, Term]
    without_lines: frozenset[str]
    mandatory: tuple[str, ...] = ()
    barred: np.ndarray | None = None

    @functools.cached_property
    def linear(self) -> np.ndarray:
        """The numbers of the intercept and of the linear learners."""
        every = np.arange(1 + len(self.design.terms))
        return np.delete(every, 1 + self.terms_of(self.without_lines))

    def terms_of(self, names: Iterable[str]) -> np.ndarray:
        """The positions of these columns' terms."""
        return np.r_[(slice(0), *map(self.design.span, names))].astype(int)

    @functools.cached_property
    def widths(self) -> np.ndarray:
        """How many coefficients each number has; 0 if it does not compete."""
        widths = np.zeros(1 + max([len(self.design.terms), *self.blocks]), int)
        widths[self.linear] = 1
        widths[list(self.blocks)] = [block.width for block in self.blocks.values()]
        return widths

    def competing(self, place: int) -> list[int]:
        """The numbers that compete for a predictor, in column order."""
        places = np.arange(len(self.widths), dtype=float)
        for number, block in self.blocks.items():
            places[number] = self.design.span(block.columns[0]).stop + 0.5
        numbers = np.flatnonzero(
            self.widths if self.barred is None else self.widths * ~self.barred[place]
        )
        return numbers[np.argsort(places[numbers], kind="stable")].tolist()

    @functools.cached_property
    def _block_names(self) -> list[dict[int, str]]:
        barred = [np.zeros(len(self.widths), bool)] if self.barred is None else self.barred
        return list(map(self._names_among, barred))

    def _names_among(self, barred: np.ndarray) -> dict[int, str]:
        """The names of the blocks that are not barred.

        A block goes by its columns. If others do too, it adds its kind, and then a count.
        """
        plain = {k: ":".join(block.inputs) for k, block in self.blocks.items() if not barred[k]}
        lines = [
            name
            for name in set(self.design.names) & set(plain.values()) - self.without_lines
            if not barred[1:][self.design.span(name)].any()
        ]
        uses, names = collections.Counter([*plain.values(), *lines, *self.mandatory]), {}
        for number, name in plain.items():
            if uses[name] > 1:
                name = f"{self.blocks[number].kind}({name})"
                uses[name] += 1
            names[number] = name if uses[name] == 1 else f"{name} #{uses[name]}"
        return names

    def name(self, number: int, place: int = 0) -> str:
        """A learner's name among those of the predictor at `place`."""
        if number in self.blocks:
            return self._block_names[0 if self.barred is None else place][number]
        return self.design.terms[number - 1] if number else INTERCEPT

    @property
    def without_slopes(self) -> frozenset[str]:
        """The columns that can get no slope, and so are left out of `coef`."""
        joint = (block.columns[0] for block in self.blocks.values() if block.as_slopes)
        return self.without_lines - {*joint, *self.mandatory}

    @property
    def open_factors(self) -> frozenset[str]:
        """The factors in which a new level can be taken to have no effect."""
        used_as_by = {block.by for block in self.blocks.values()}
        return frozenset(
            x for x in self.without_slopes & set(self.design.levels) if x not in used_as_by
        )

    @functools.cached_property
    def lines_of_means(self) -> np.ndarray:
        """For each random effect's number, that of the line which can hold its mean; else -1.

        It is 0 if that line need not compete, as the intercept and a mandatory column need not.
        """
        lines = np.full(len(self.widths), -1)
        for number, block in self.blocks.items():
            if not block.is_diagonal or block.as_slopes or block.by_levels:
                continue
            if block.by is None or block.by in self.mandatory:
                lines[number] = 0
            elif block.by not in self.without_lines:
                lines[number] = 1 + self.design.span(block.by).start
        return lines

    def columns(self, number: int, table: FeatureTable, centre: float) -> Columns:
        """A learner's columns on these rows. A line is centred on `centre`."""
        if number in self.blocks:
            return self.blocks[number].matrix(self.blocks[number].values_in(table))
        table = dataclasses.replace(table, design=self.design)
        values = table.term(number - 1) if number else np.ones(len(table))
        return np.subtract(values, centre, dtype=float)[:, None]

    def mandatory_columns(self, table: FeatureTable) -> scipy.sparse.csr_array:
        """Ones and the mandatory terms, by rows."""
        rows = np.arange(len(table))
        columns = [scipy.sparse.csr_array(np.ones((1, len(rows))))]
        for name in self.mandatory:
            if name in self.design.levels:
                entries = np.ones(len(rows)), (table.column(name), rows)
                shape = len(self.design.levels[name]), len(rows)
                columns.append(scipy.sparse.csr_array(entries, shape)[1:])
            else:
                columns.append(scipy.sparse.csr_array(table.column(name)[None].astype(float)))
        return scipy.sparse.vstack(columns, "csr")
