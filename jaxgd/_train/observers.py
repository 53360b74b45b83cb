"""What looks at a run between its chunks of steps."""

import warnings
from collections.abc import Callable

from jaxgd._core.driver import asks_to_stop
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._train.mean_check import COUNTS_ERROR, LOSS_ERROR, STATISTICS_WARNING, MicrobatchTests
from jaxgd._train.run import Run
from jaxgd._train.stepper import BatchShapes
from jaxgd._train.validation import Validate

_COPIED_BYTES = 2**23  # for each chunk, on average, to keep a point to fall back on
_CHECK_GROWTH = 16  # microbatches are tested after 1, 16, 256 steps and so on


class Observer:
    """Looks at a run between two chunks of steps.

    The run pauses for it at each multiple of `period`, as well as about four times a second.
    """

    period: int | None = None

    def next_pause(self, step: int) -> int | None:
        """The first step after `step` at which the run must pause."""
        return self.period and (step // self.period + 1) * self.period

    def observe(self, run: Run) -> Cause | None:
        """Look at the run. To return a cause ends it."""
        raise NotImplementedError


class MicrobatchCheck(Observer):
    """Refuses a loss whose microbatches do not add up to their batch.

    The first rows or the untrained model may hide that, so the test is repeated, ever more seldom.
    """

    def __init__(self, run: Run) -> None:
        self._first_step = self._tested_at = run.progress.step
        self._checks: dict[BatchShapes, MicrobatchTests | None] = {}
        self._has_warned = False

    def observe(self, run: Run) -> None:
        taken, block = run.progress.step - self._first_step, run.block
        is_due = taken >= _CHECK_GROWTH * (self._tested_at - self._first_step) or run.is_at_budget
        if block is None or not is_due or run.progress.step == self._tested_at:
            return
        if (batch := block.batches.shapes(block.size)) not in self._checks:
            self._checks[batch] = MicrobatchTests.of(run.stepper, batch)
        if (check := self._checks[batch]) is None:
            return
        is_first, self._tested_at = self._tested_at == self._first_step, run.progress.step
        found = check(
            run.stepper.origin() if is_first else run.point, block.batches, block.count, taken
        )
        is_clear = found.is_no_mean or found.counts_differ or not found.is_flat
        if is_first and not is_clear:
            found = check(run.point, block.batches, block.count)
        is_other_loss = found.is_no_mean or (found.rows_interact and not check.has_statistics)
        if is_other_loss or found.counts_differ:
            run.failed = is_first  # a checkpoint of one wrong step would only be in the way
            raise ValueError(LOSS_ERROR if is_other_loss else COUNTS_ERROR)
        if found.rows_interact and not self._has_warned:
            self._has_warned = True
            warnings.warn(STATISTICS_WARNING, RuntimeWarning, stacklevel=2)


class Validation(Observer):
    """Validates the run when that is due, keeps the best point, and applies `patience`."""

    def __init__(
        self, run: Run, validator: Validate, keeps_best: bool, interrupted: Callable[[], bool]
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
                if patience:  # only then is this point returned, and perhaps trained further
                    validations.best_rule_state = run.kept(run.state.rule_state)
        return Cause.PATIENCE if patience and validations.checks_since_best >= patience else None

    def close(self, run: Run) -> None:
        """Validate the last point. It is kept apart, as a longer run would not have done so."""
        progress = run.progress
        if progress.validations.value_at(progress.step) is None:
            progress.closing = progress.closing or self.score(run.point)


class Callback(Observer):
    """Shows the result so far to the caller's `callback`, which may stop the run."""

    def __init__(self, run: Run, callback: Callable[[Result], object]) -> None:
        self._callback, self.period = callback, run.settings.record_every
        self._called_at = run.progress.step

    def observe(self, run: Run) -> Cause | None:
        step = run.progress.step
        is_due, self._called_at = step > self._called_at and step % (self.period or 1) == 0, step
        stops = is_due and asks_to_stop(self._callback(run.result(Cause.RUNNING)))
        return Cause.CALLBACK if stops else None


class Snapshots(Observer):
    """Offers points to fall back on: a resumed one, and some of a run that cannot retake steps."""

    def __init__(self) -> None:
        self._chunks = 0

    def observe(self, run: Run) -> None:
        stepper, chunk = run.stepper, self._chunks
        self._chunks += 1
        if run.is_at_budget or (run.settings.patience and run.progress.validations.best_point):
            return
        is_due = chunk % (1 + stepper.params_bytes // _COPIED_BYTES) == 0
        if chunk == 0 or (is_due and not (run.retakes_steps or run.fallback.is_judging)):
            snapshot = run.snapshot()
            run.fallback.propose(lambda: stepper.on_device(snapshot), is_start=chunk == 0)
