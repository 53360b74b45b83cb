"""Folds, as the number of times that each row is used for training. Unused rows are held out."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._models.additive.observations import Dataset, read_per_row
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
    seed, rows = checks.count("seed", seed, 0), len(data.table)
    given: Any = list(folds) if isinstance(folds, Iterator) else folds
    are_pairs = isinstance(given, list | tuple) and given and all(map(_is_pair, given))
    if (are_pairs or np.ndim(given) > 0) and sampling != "kfold":
        raise ValueError("folds must be a count when sampling is 'bootstrap'")
    if are_pairs:
        return _from_pairs(data, given)
    shared_index({"folds": given}, data.observations.index, len(data.whole))
    if np.ndim(given) == 2 and np.shape(given)[1] > 1:
        return _from_matrix(data, np.asarray(given, float))
    if np.ndim(given) > 0:
        return _from_labels(data, given)
    count = checks.count("folds", folds, 2)
    if count > rows and (sampling == "kfold" or rows < 3):
        raise ValueError(f"folds must be at most the number of rows, {rows:,}, got {count:,}")
    if sampling == "bootstrap":
        return Folds(count, lambda k: _bootstrap(data, np.random.default_rng([seed, k])))
    labels = _deal(data, count, np.random.default_rng(seed))
    return Folds(count, lambda k: labels != k)


def halves(data: Dataset, pairs: int, seed: int) -> Iterator[np.ndarray]:
    """Random halves of the rows, each followed by its complement."""
    rng = np.random.default_rng(seed)
    for _ in range(pairs):
        labels = _deal(data, 2, rng)
        yield from (labels == 0, labels == 1)


@contextlib.contextmanager
def naming(rows: str) -> Iterator[None]:
    """Say which rows were being fitted, since a fault of theirs need not be one of all the data."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {rows}, {error}") from error


def _strata(data: Dataset) -> np.ndarray:
    """Classes or events, which every fold should have its share of."""
    return data.family.balanced(data.observations.y, data.observations.classes)


def _deal(data: Dataset, count: int, rng: np.random.Generator) -> np.ndarray:
    """A random label under `count` for each row, so that each label has its share of each class."""
    order = rng.permutation(len(data.table))
    order = order[np.argsort(_strata(data)[order], kind="stable")]
    labels = np.empty(len(order), int)
    labels[order] = np.arange(len(order)) % count
    return labels


def resample(data: Dataset, rng: np.random.Generator) -> np.ndarray:
    """How often each row is drawn for a bootstrap sample."""
    strata = _strata(data)
    members = [np.flatnonzero(strata == value) for value in np.unique(strata)]
    drawn = np.concatenate([rng.choice(own, len(own)) for own in members])
    return np.bincount(drawn, minlength=len(strata))


def _bootstrap(data: Dataset, rng: np.random.Generator) -> np.ndarray:
    """A bootstrap sample that holds some row out."""
    if len(np.unique(_strata(data))) == len(data.table):
        raise ValueError("every class of y has one row, so no bootstrap sample can hold one out")
    while (uses := resample(data, rng)).all():  # a sample that holds no row out cannot be scored
        pass
    return uses


def _from_labels(data: Dataset, given: PerRow) -> Folds:
    """Folds that each hold out the rows of one label."""
    codes = columns.as_factor(read_per_row("folds", given, data.whole)).codes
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


def _from_matrix(data: Dataset, matrix: np.ndarray) -> Folds:
    """Folds from a matrix of rows by folds, with the times that each row is trained on."""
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
