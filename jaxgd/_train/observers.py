"""What looks at a run between its chunks of steps."""

import bisect
from collections.abc import Callable

from jaxgd._core.driver import asks_to_stop
from jaxgd._core.recording import MAX_RECORDS, default_stride
from jaxgd._core.status import Cause
from jaxgd._train import logging
from jaxgd._train.run import Run
from jaxgd._train.validation import Validator

_COPIED_BYTES = 2**23  # for each chunk, on average, to keep a point to fall back on


class Observer:
    """The run pauses for it at each multiple of `period`, as well as about four times a second."""

    period: int | None = None

    def next_pause(self, step: int) -> int | None:
        return self.period and (step // self.period + 1) * self.period

    def observe(self, run: Run) -> Cause | None:
        """A cause ends the run."""
        raise NotImplementedError


class Validation(Observer):
    def __init__(
        self, run: Run, validator: Validator, keeps_best: bool, interrupted: Callable[[], bool]
    ) -> None:
        self.period, self._keeps_best = run.settings.validate_every, keeps_best
        self.score = lambda point: validator(point, interrupted)

    def observe(self, run: Run) -> Cause | None:
        progress, patience = run.progress, run.settings.patience
        step, validations = progress.step, progress.validations
        is_due = step % self.period == 0 if self.period else step == progress.epoch_start
        if is_due and validations.value_at(step) is None and (score := self.score(run.point)):
            progress.closing = None
            if validations.add(step, score, run.idle_steps) and self._keeps_best:
                validations.best_point = run.snapshot()
        return Cause.PATIENCE if patience and validations.checks_since_best >= patience else None

    def close(self, run: Run) -> None:
        """Validate the last point. It is kept apart, as a longer run would not have done so."""
        progress = run.progress
        if progress.validations.value_at(progress.step) is None:
            progress.closing = progress.closing or self.score(run.point)


class Logger(Observer):
    def __init__(self, run: Run, log: Callable[..., object]) -> None:
        self._log, self._thins = log, run.settings.record_every is None
        self._metrics = logging.metric_names(run.stepper.outcome.aux)
        progress = run.progress
        self._step = progress.step if progress.records.used else -1
        # What an earlier call has logged is not logged again.
        self._validated = max(progress.validations.steps, default=-1)
        self._validated = progress.step if progress.closing else self._validated

    def next_pause(self, step: int) -> int | None:
        """Before the history is thinned."""
        return MAX_RECORDS * default_stride(step + 1) if self._thins else None

    def observe(self, run: Run, is_over: bool = False) -> None:
        columns, validations = run.records.columns, run.progress.validations
        if not (count := len(columns.step)):
            return
        is_open = not is_over and columns.step[-1] % run.progress.stride != 0
        rows = slice(columns.step.searchsorted(self._step, "right"), count - is_open)
        settings = list(run.stepper.hyperparameters)
        entries = list(logging.record_scalars(columns, rows, self._metrics, settings))
        self._step = entries[-1][0] if entries else self._step
        for i in range(bisect.bisect(validations.steps, self._validated), len(validations.steps)):
            self._validated = validations.steps[i]
            entries.append((self._validated, logging.validation_scalars(*validations.scores[i])))
        for step, scalars in sorted(entries, key=lambda entry: entry[0]):
            if run.stepper.placement.lockstep.rank == 0:
                self._log(step, scalars)


class Callback(Observer):
    def __init__(self, run: Run, callback: Callable[..., object]) -> None:
        self._callback, self.period = callback, run.settings.record_every
        self._called_at = run.progress.step

    def observe(self, run: Run) -> Cause | None:
        step = run.progress.step
        is_due, self._called_at = step > self._called_at and step % (self.period or 1) == 0, step
        stops = is_due and asks_to_stop(self._callback(run.result(Cause.RUNNING)))
        return Cause.CALLBACK if stops else None


class Snapshots(Observer):
    """Offers points to fall back on: a resumed one, and some of a run that cannot replay steps."""

    def __init__(self) -> None:
        self._chunks = 0

    def observe(self, run: Run) -> None:
        stepper, chunk = run.stepper, self._chunks
        self._chunks += 1
        if run.is_at_budget or (run.settings.patience and run.progress.validations.best_point):
            return
        is_due = chunk % (1 + stepper.params_bytes // _COPIED_BYTES) == 0
        if chunk == 0 or (is_due and not (stepper.replays or run.fallback.is_judging)):
            snapshot = run.snapshot()
            run.fallback.propose(lambda: stepper.on_device(snapshot), is_start=chunk == 0)
