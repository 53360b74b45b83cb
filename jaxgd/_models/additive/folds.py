"""Folds, as the number of times that each row is used for training. Unused rows are held out."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._models.additive.observations import Dataset, read_per_row
from jaxgd._models.additive.units import Units
from jaxgd._models.design import columns
from jaxgd._models.design.inputs import PerRow
from jaxgd._models.design.source import shared_index

#: A count; a label for each row; a matrix of rows by folds; or pairs of training and test rows.
FoldsLike: TypeAlias = int | PerRow | Iterable[tuple[ArrayLike, ArrayLike]]


class Folds(NamedTuple):
    """The folds, made on demand so that only one is in memory at a time.

    Attributes:
        uses: For fold k, how many times each row is trained on.
        tests: For fold k, the rows to score, where those are not simply all the unused ones.
    """

    number: int
    uses: Callable[[int], np.ndarray]
    tests: Callable[[int], np.ndarray] | None = None

    def held_out(self, k: int) -> np.ndarray:
        """The positions of the rows that fold k is scored on."""
        return np.flatnonzero(self.uses(k) == 0 if self.tests is None else self.tests(k))


def read_folds(data: Dataset, folds: FoldsLike, sampling: str, seed: int) -> Folds:
    """The folds that a caller asks for. A count gives random ones, by `sampling`."""
    checks.choice("sampling", sampling, ("kfold", "bootstrap"))
    seed = checks.count("seed", seed, 0)
    if hasattr(folds, "get_n_splits"):
        raise TypeError(
            f"folds must be a splitter's output, not the {type(folds).__name__} itself; pass its "
            "split(X, y)"
        )
    given: Any = list(folds) if isinstance(folds, Iterator) else folds
    if isinstance(given, list | tuple) and not given:
        raise ValueError("folds is empty; a splitter's output can be read only once")
    are_pairs = isinstance(given, list | tuple) and all(map(_is_pair, given))
    if not are_pairs and np.ndim(given) == 0:
        return _random_folds(Units.of(data), checks.count("folds", folds, 2), sampling, seed)
    if sampling != "kfold":
        raise ValueError("folds must be a count when sampling is 'bootstrap'")
    if are_pairs:
        found = _from_pairs(data, given)
    else:
        shared_index({"folds": given}, data.observations.index, len(data.whole))
        is_matrix = np.ndim(given) == 2 and np.shape(given)[1] > 1
        found = _from_matrix(data, given) if is_matrix else _from_labels(data, given)
    _refuse_split_groups(data, found)
    return found


def _random_folds(units: Units, count: int, sampling: str, seed: int) -> Folds:
    if count > len(units) and (sampling == "kfold" or len(units) < 3):
        raise ValueError(
            f"folds must be at most the number of {units.name}, {len(units):,}, got {count:,}"
        )
    if sampling == "bootstrap":
        return Folds(count, lambda k: units.resample_holding_out(np.random.default_rng([seed, k])))
    labels = units.deal(count, np.random.default_rng(seed))
    return Folds(count, lambda k: labels != k)


def _refuse_split_groups(data: Dataset, folds: Folds) -> None:
    """Refuse a caller's folds that would be scored on groups which they were trained on."""
    if (groups := data.observations.groups) is None:
        return
    for k in range(folds.number):
        held_out = folds.held_out(k)
        if (is_split := np.isin(groups[held_out], groups[folds.uses(k) > 0])).any():
            position = np.flatnonzero(data.kept)[held_out[np.argmax(is_split)]]
            raise ValueError(
                f"folds must keep each of the groups together, but fold {k + 1} of {folds.number} "
                f"holds out the row at position {position:,} and trains on others of its group. "
                "Give a count of folds, or leave out groups to use these folds as they are."
            )


@contextlib.contextmanager
def naming(rows: str) -> Iterator[None]:
    """Say which rows were being fitted, since a fault of theirs need not be one of all the data."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {rows}, {error}") from error


def _from_labels(data: Dataset, given: PerRow) -> Folds:
    """Folds that each hold out the rows of one label."""
    column = read_per_row("folds", columns.dates_as_labels("folds", given), data.whole)
    codes = columns.as_factor(column).codes
    values, labels = np.unique(codes[data.kept], return_inverse=True)
    if len(values) < 2:
        raise ValueError("folds must hold at least two different labels, got one")
    return Folds(len(values), lambda k: labels != k)


def _is_pair(fold: object) -> bool:
    return isinstance(fold, list | tuple) and len(fold) == 2 and np.ndim(fold[0]) == 1


def _from_pairs(data: Dataset, pairs: Sequence[Sequence[ArrayLike]]) -> Folds:
    """Folds from the positions of training and test rows, as scikit-learn's splitters give."""

    def counts(k: int, side: int) -> np.ndarray:
        rows, total = np.asarray(pairs[k][side]), len(data.kept)
        are_positions = rows.dtype.kind in "iu" and ((rows >= 0) & (rows < total)).all()
        if are_positions and (found := np.bincount(rows, minlength=total)[data.kept]).any():
            return found
        raise ValueError(
            f"folds[{k}] must be the positions, from 0 to {total - 1:,}, of some training rows and "
            "of some test rows with weight"
        )

    for k, side in itertools.product(range(len(pairs)), (0, 1)):
        counts(k, side)
    return Folds(len(pairs), lambda k: counts(k, 0), lambda k: counts(k, 1))


def _from_matrix(data: Dataset, given: ArrayLike) -> Folds:
    """Folds from a matrix of rows by folds, with the times that each row is trained on."""
    matrix = np.asarray(given, float)
    if len(matrix) != len(data.kept):
        raise ValueError(f"X has {len(data.kept):,} rows, but folds has {len(matrix):,}")
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise ValueError("a matrix of folds must hold finite numbers that are at least 0")
    used = matrix[data.kept] > 0
    if not (usable := used.any(axis=0) & ~used.all(axis=0)).all():
        raise ValueError(
            f"column {np.argmin(usable)} of folds must have both zeros, which hold rows out, and "
            "positive numbers"
        )
    return Folds(matrix.shape[1], lambda k: matrix[data.kept, k])
