"""An eager stochastic run: what happens between chunks, and how the run ends."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._core.result import Result
from jaxgd._core.status import Cause, Interrupted
from jaxgd._data.block import Block
from jaxgd._data.lockstep import agreed, failing_together
from jaxgd._data.prefetch import prefetch
from jaxgd._engine.driver import Driver, asks_to_stop
from jaxgd._engine.stochastic import safeguard
from jaxgd._engine.stochastic.feed import Feed
from jaxgd._engine.stochastic.progress import Progress
from jaxgd._engine.stochastic.records import Records
from jaxgd._engine.stochastic.report import report
from jaxgd._engine.stochastic.saving import Saver
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.stepper import Stepper
from jaxgd._engine.stochastic.validation import Scorer, Validator

_BLOW_UP_BATCHES = 1024
_COPIED_BYTES = 2**23  # for each chunk, on average, to keep a point to fall back on


class Run:
    def __init__(
        self,
        settings: Settings,
        stepper: Stepper,
        source: Any,
        validator: Validator | None,
        saver: Saver | None,
    ) -> None:
        self._settings, self._stepper, self._source = settings, stepper, source
        self._validator, self._saver = validator, saver
        self._start = stepper.point()
        fresh = Progress(Records(settings.record_every or 1))
        self._progress = saver.resume(fresh) if saver else fresh
        self._fallback = safeguard.Fallback(stepper.point() if saver else self._start)
        self._called_at = self._progress.step
        self._feed = Feed(stepper, self._progress, settings, self._fallback)

    def execute(self) -> Result:
        settings, progress, placement = self._settings, self._progress, self._stepper.placement
        total = None if settings.epochs else settings.steps
        shown = settings.progress if placement.leads else False
        with Driver(total, shown, first_step=progress.step) as driver:
            try:
                with self._blocks(driver) as blocks:
                    cause = self._take_chunks(driver, agreed(placement, blocks))
                cause = self._verdict(cause)
                if cause not in safeguard.DIVERGED:
                    self._save()
                result = self._result(cause, driver)
            except Exception as error:
                self._rescue(error)
                raise
        if cause == Cause.CTRL_C or (driver.interrupted and not placement.spans_processes):
            raise Interrupted(result)
        return result

    def _blocks(self, driver: Driver) -> contextlib.AbstractContextManager[Iterator[Block | None]]:
        progress, steps = self._progress, self._settings.steps
        blocks = self._source.blocks(progress.step, steps, progress.epoch, progress.epoch_start)
        if self._source.in_background(steps - progress.step):
            return prefetch(blocks, lambda: driver.interrupted)
        return contextlib.nullcontext(blocks)

    def _take_chunks(self, driver: Driver, blocks: Iterator[Block | None]) -> Cause:
        settings, progress, feed = self._settings, self._progress, self._feed
        stop_asked, chunks = False, itertools.count()
        chunks_apart = 1 + self._stepper.params_bytes // _COPIED_BYTES
        while True:
            if self._validation_is_due():
                self._validate(driver)
            with failing_together(self._stepper.placement):
                if settings.callback and self._callback_is_due():
                    stop_asked = asks_to_stop(settings.callback(self._report(Cause.RUNNING)))
            save_is_due = self._saver is not None and self._saver.is_due(progress.step)
            pause = self._next_pause(driver.start_chunk())
            votes = self._stepper.placement.gather(
                [driver.interrupted, stop_asked, save_is_due, pause]
            )
            if (cause := self._cause_to_end(any(votes[:, 0]), any(votes[:, 1]))) is not None:
                return cause
            if votes[0, 2]:
                self._save()

            if (chunk := next(chunks)) % chunks_apart == 0:
                self._fallback.propose(self._stepper.point() if chunk else self._fallback.point)
            driver.start_chunk()
            feed.run_until(int(votes[:, 3].min()), blocks, lambda: driver.interrupted)
            if feed.met_non_finite:
                return Cause.NOT_FINITE
            driver.end_chunk(progress.step, loss=progress.records.train_loss)

    def _save(self) -> None:
        if self._saver and not self._has_blown_up():
            with failing_together(self._stepper.placement):
                self._saver.save(self._progress)

    def _cause_to_end(self, interrupted: bool, stop_asked: bool) -> Cause | None:
        settings, progress = self._settings, self._progress
        if interrupted:
            return Cause.CTRL_C
        if settings.patience and progress.validation.checks_since_best >= settings.patience:
            return Cause.PATIENCE
        if progress.step == settings.steps or progress.epoch == settings.epochs:
            return Cause.BUDGET_USED
        if self._feed.exhausted:
            return Cause.DATA_ENDED
        return Cause.CALLBACK if stop_asked else None

    def _next_pause(self, length: int) -> int:
        settings, step = self._settings, self._progress.step
        periods = (
            settings.validate_every,
            settings.checkpoint_every,
            settings.record_every if settings.callback else None,
        )
        pauses = [(step // period + 1) * period for period in periods if period]
        return min(step + length, settings.steps, *pauses)

    def _callback_is_due(self) -> bool:
        step, every = self._progress.step, self._settings.record_every or 1
        is_new, self._called_at = step > self._called_at, step
        return is_new and step % every == 0

    def _validation_is_due(self) -> bool:
        progress, every = self._progress, self._settings.validate_every
        if self._validator is None or progress.validation.value_at(progress.step) is not None:
            return False
        return progress.step % every == 0 if every else progress.step == progress.epoch_start

    def _validate(self, driver: Driver) -> None:
        assert self._validator is not None
        point = self._stepper.point()
        value = self._validator(point, lambda: driver.interrupted)
        if value is not None:
            kept = point if self._settings.patience else None
            self._progress.validation.add(self._progress.step, value, kept)

    def _verdict(self, cause: Cause) -> Cause:
        """Look again at a run that seems to have ended well."""
        records = self._progress.records
        if cause not in (Cause.BUDGET_USED, Cause.DATA_ENDED) or not records.pieces:
            return cause
        if self._has_blown_up():
            return Cause.BLOW_UP
        params = jax.tree.leaves(self._stepper.carry.params)
        if records.columns()["grad_norm"][-1] > 0 and safeguard.is_frozen(self._start[0], params):
            return Cause.NO_PROGRESS
        return cause

    def _has_blown_up(self) -> bool:
        """Compare the start and the end on the same rows, as single batches may differ widely."""
        stepper, block = self._stepper, self._feed.largest_block
        if block is None:
            return False
        first_loss = self._progress.records.pieces[0]["sums"][0, 1]
        if not safeguard.far_above(self._feed.recent_loss, first_loss):
            return False
        end = stepper.point()
        if not safeguard.moved_far(*jax.device_get((self._start[0], end[0]))):
            return False
        scorer = Scorer(stepper, stepper.batch_structure, stepper.problem.value)
        before, after = (
            scorer.losses(point, block, 0, min(block.count, _BLOW_UP_BATCHES)).mean()
            for point in (self._start, end)
        )
        return not np.isfinite(after) or bool(safeguard.far_above(after, max(before, first_loss)))

    def _result(self, cause: Cause, driver: Driver) -> Result:
        log, step = self._progress.validation, self._progress.step
        if cause in safeguard.DIVERGED:
            if log.best_point is not None:
                return self._report(cause, log.best_point, log.values[log.best_index])
            point = self._fallback.point
            value = self._validator(point, lambda: driver.interrupted) if self._validator else None
            return self._report(cause, point, value)
        # This comes after the last save: a longer run would not have validated at this step.
        if self._validator and log.value_at(step) is None and cause != Cause.CTRL_C:
            self._validate(driver)
        if log.best_point is not None:
            return self._report(cause, log.best_point, log.values[log.best_index])
        return self._report(cause)

    def _report(self, cause: Cause, point: Any = None, value: float | None = None) -> Result:
        if point is None:
            point = self._stepper.point()
            value = self._progress.validation.value_at(self._progress.step)
        return report(self._stepper, self._progress, cause, point, value)

    def _rescue(self, error: Exception) -> None:
        """Keep the work of a run whose source, callback or disk failed."""
        progress = self._progress
        usable = not any(x.is_deleted() for x in self._stepper.leaves)
        if not (usable and progress.records.pieces) or self._feed.met_non_finite:
            return
        if isinstance(error, jax.errors.JaxRuntimeError):
            return  # the device's own results are lost
        error.result = self._report(Cause.ERROR)  # type: ignore[attr-defined]
        error.add_note(f"This exception's .result holds the run's first {progress.step:,} steps.")
        if self._saver:
            with contextlib.suppress(OSError):  # the disk may be the very cause
                self._saver.save(progress)
