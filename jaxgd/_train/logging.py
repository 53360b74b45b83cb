"""The flat scalars that `log` gets, for each record and each validation."""

from collections.abc import Iterator

import numpy as np

from jaxgd._train.history import Columns

OWN_NAMES = ("loss", "grad_l2", "validation", "seconds", "rows_per_second")


def record_scalars(
    columns: Columns, rows: slice, metrics: list[str], hyperparameters: list[str]
) -> Iterator[tuple[int, dict[str, float]]]:
    """The step and the scalars of each record among `rows`."""
    names, sums = ["loss", *metrics, "grad_l2", *hyperparameters], columns.sums[rows]
    means = sums[:, 1 : 2 + len(metrics)] / sums[:, :1]
    values = np.column_stack([means, columns.diagnostics[rows, 1:]]).tolist()
    for step, row in zip(columns.step[rows].tolist(), values, strict=True):
        yield step, dict(zip(names, row, strict=True))


def validation_scalars(value: float, metrics: dict[str, float]) -> dict[str, float]:
    """The scalars of one validation."""
    return {"validation": value} | {f"validation/{name}": x for name, x in metrics.items()}
