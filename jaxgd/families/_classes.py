"""A response of classes, read as codes or as indicators."""

import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._models.design import columns
from jaxgd.families._base import Classes, Family, Label


def class_codes(column: columns.Column, classes: Classes) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Each row's place among the classes, which are the column's own unless they are given."""
    factor = columns.as_factor(column)
    if classes is not None:
        return columns.codes_in("y", factor, tuple(map(columns.level_name, classes))), classes
    plain = (x.item() if isinstance(x, np.generic) else x for x in factor.values)
    return factor.codes, tuple(x if isinstance(x, int | float | str) else str(x) for x in plain)


def class_indicators(
    family: Family, column: columns.Column, classes: Classes
) -> tuple[np.ndarray, Classes]:
    """Rows by classes, with 1 at each row's own."""
    codes, classes = class_codes(column, classes)
    if len(classes) < 2:
        raise ValueError(
            f"y must hold at least two classes for the {family.name} family, got only one class: "
            f"{classes[0]!r}"
        )
    if isinstance(column, np.ndarray) and len(classes) > max(20, len(codes) / 2):
        raise ValueError(
            f"y must hold classes for the {family.name} family, but it holds {len(classes):,} "
            f"different numbers in {len(codes):,} rows"
        )
    size = 8 * len(codes) * len(classes)
    fits_in_memory(f"y, with {len(classes):,} classes,", 6 * size, "merge some classes")
    return 1.0 * (codes[:, None] == np.arange(len(classes))), classes
