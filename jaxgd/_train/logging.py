"""The observer that hands flat scalars to `log`, for each record and each validation."""

import bisect
from collections.abc import Callable

import numpy as np

from jaxgd._core.recording import MAX_RECORDS, default_stride
from jaxgd._core.scalars import metric_names
from jaxgd._train.batch_watch import RowCounter
from jaxgd._train.history import Records
from jaxgd._train.observers import Observer
from jaxgd._train.run import Run

_TIMES = ("seconds", "rows_per_second")
_SHORTEST_SECONDS = 1e-9

Entry = tuple[int, dict[str, float]]  # a step and its scalars


class Logger(Observer):
    """Hands each new record and validation to the caller's `log`.

    Attributes:
        row_counter: It must see the run's blocks.
    """

    def __init__(self, run: Run, log: Callable[[int, dict[str, float]], object]) -> None:
        self._log, self._thins = log, run.settings.record_every is None
        progress, hyperparameters = run.progress, run.stepper.hyperparameters
        taken = ("loss", "grad_l2", "validation", *_TIMES, *hyperparameters)
        self._means = ["loss", *metric_names(run.stepper.outcome.aux, taken)]
        self._names = [*self._means, "grad_l2", *hyperparameters, *_TIMES]
        self.row_counter = RowCounter(progress.step)
        # What an earlier call has logged is not logged again.
        self._step = progress.step if progress.records.used else -1
        self._validated = max(progress.validations.steps, default=-1)
        self._validated = progress.step if progress.closing else self._validated
        self._rows, self._seconds = 0.0, progress.records.elapsed  # at the last logged record

    def next_pause(self, step: int) -> int | None:
        """The last step before the history is thinned, so that no record goes unlogged."""
        return MAX_RECORDS * default_stride(step + 1) if self._thins else None

    def observe(self, run: Run, is_over: bool = False) -> None:
        if not run.progress.records.used:
            return
        entries = self._new_records(run, is_over) + self._new_validations(run)
        self.row_counter.forget_before(run.progress.step)
        if run.stepper.placement.lockstep.rank == 0:
            for step, scalars in sorted(entries, key=lambda entry: entry[0]):
                self._log(step, scalars)

    def _new_records(self, run: Run, is_over: bool) -> list[Entry]:
        records = run.records
        columns = records.columns
        is_open = not is_over and columns.step[-1] % run.progress.stride != 0
        new = slice(columns.step.searchsorted(self._step, "right"), len(columns.step) - is_open)
        if not (steps := columns.step[new].tolist()):
            return []
        self._step, sums = steps[-1], columns.sums[new]
        means = sums[:, 1 : 1 + len(self._means)] / sums[:, :1]
        times = records.seconds[new], self._throughput(records, new)
        table = np.column_stack([means, columns.diagnostics[new, 1:], *times]).tolist()
        scalars = (dict(zip(self._names, row, strict=True)) for row in table)
        return list(zip(steps, scalars, strict=True))

    def _throughput(self, records: Records, new: slice) -> np.ndarray:
        """The rows per second since the record before. Record 0 has those of the first steps."""
        steps, seconds = records.columns.step, records.seconds
        rows = np.append(self._rows, self.row_counter.rows_at(steps[new]))
        times = np.append(self._seconds, seconds[new])
        self._rows, self._seconds = rows[-1], times[-1]
        rates = np.diff(rows) / np.maximum(np.diff(times), _SHORTEST_SECONDS)
        if new.start == 0:
            rates[0] = self.row_counter.rows_at(steps[1]) / max(seconds[1], _SHORTEST_SECONDS)
        return rates

    def _new_validations(self, run: Run) -> list[Entry]:
        validations, entries = run.progress.validations, []
        for i in range(bisect.bisect(validations.steps, self._validated), len(validations.steps)):
            self._validated, (value, metrics) = validations.steps[i], validations.scores[i]
            named = {f"validation/{name}": x for name, x in metrics.items()}
            entries.append((self._validated, {"validation": value} | named))
        return entries
