"""The flat scalars that `log` gets for each record."""

import time
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jaxgd._core.result import History
from jaxgd._core.scalars import is_metric, metric_names

Log: TypeAlias = Callable[[int, dict[str, float]], object]

_OWN_NAMES = ("loss", "grad_norm", "evaluations", "seconds")


class Logger:
    """Passes each record after the start to the caller's `log`, once."""

    def __init__(self, log: Log) -> None:
        self._log, self._step, self._began = log, 0, time.perf_counter()

    def send(self, table: History) -> None:
        """Log the rows of `table` that are new."""
        seconds = time.perf_counter() - self._began
        columns = {"loss": table.value, "grad_norm": table.grad_norm}
        row = jax.tree.map(lambda x: x[0], table.metrics)
        metrics = [x for x in jax.tree.leaves(table.metrics) if is_metric(x[0])]
        columns |= dict(zip(metric_names(row, _OWN_NAMES), metrics, strict=True))
        columns["evaluations"] = table.evaluations
        rows = np.column_stack([np.asarray(x, np.float64) for x in columns.values()]).tolist()
        for step, values in zip(table.step.tolist(), rows, strict=True):
            if step > self._step:
                self._step = step
                self._log(step, dict(zip(columns, values, strict=True), seconds=seconds))
