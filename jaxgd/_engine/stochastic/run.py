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
from jaxgd._engine.stochastic.stepper import Point, Stepper
from jaxgd._engine.stochastic.validation import Scorer, Validator

_FALLS_SHORT = (*safeguard.DIVERGED, Cause.DATA_ENDED, Cause.NO_PROGRESS)
_COMPARED_BATCHES = 1024
_COPIED_BYTES = 2**23  # for each chunk, on average, to keep a point to fall back on


class Run:
    def __init__(
        self,
        settings: Settings,
        stepper: Stepper,
        source: Any,
        validator: Validator | None,
        saver: Saver | None,
        start: Point,
        resumed: Progress | None,
    ) -> None:
        self._settings, self._stepper, self._source = settings, stepper, source
        self._validator, self._saver = validator, saver
        self._start = start
        self._progress = resumed or Progress(Records(settings.record_every or 1))
        self._fallback = safeguard.Fallback(stepper.point() if resumed else start)
        self._called_at = self._measured_at = self._progress.step
        self._rise = safeguard.Rise(self._progress.worsened, False)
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

    def warnings(self, result: Result) -> list[str]:
        """What the caller must hear about the run that gave `result`."""
        worsened = result.worsened and result.cause != Cause.CALLBACK  # which has seen the loss
        found = [result.message] if result.cause in _FALLS_SHORT or worsened else []
        if result.cause == Cause.BLOW_UP:
            found.append("The last point is in last_params.")
        if result.cause in safeguard.DIVERGED:
            where = "It first appeared in the model state, while the loss was finite."
            return [*found, where] if self._feed.spoilt_state else found
        if warning := self._progress.validation.warning():
            found.append(warning)
        waiting = safeguard.steps_since_update(self._stepper.carry.rule_state) >= result.steps > 0
        if (result.cause == Cause.PATIENCE or waiting) and self._has_not_moved():
            found.append(
                f"The run ended after {result.steps:,} steps, before any update had changed the "
                "parameters. Allow more steps or more patience, or check the rate."
            )
        return found

    def _has_not_moved(self) -> bool:
        params = jax.tree.leaves(self._stepper.carry.params)
        records = self._progress.records
        has_gradient = bool(records.pieces) and records.columns()["grad_norm"][-1] > 0
        return has_gradient and all(map(np.array_equal, self._start[0], params))

    def _blocks(self, driver: Driver) -> contextlib.AbstractContextManager[Iterator[Block | None]]:
        progress, steps = self._progress, self._settings.steps
        blocks = self._source.blocks(progress.step, steps, progress.epoch, progress.epoch_start)
        if self._source.in_background(steps - progress.step):
            return prefetch(blocks, lambda: driver.interrupted)
        return contextlib.nullcontext(blocks)

    def _take_chunks(self, driver: Driver, blocks: Iterator[Block | None]) -> Cause:
        settings, progress, feed = self._settings, self._progress, self._feed
        stop_asked, chunks = False, itertools.count()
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

            self._offer_fallback(next(chunks))
            driver.start_chunk()
            feed.run_until(int(votes[:, 3].min()), blocks, lambda: driver.interrupted)
            if feed.met_non_finite:
                return Cause.NOT_FINITE
            driver.end_chunk(progress.step, loss=progress.records.recent_loss)

    def _offer_fallback(self, chunk: int) -> None:
        """A run that cannot replay its steps copies a point now and then."""
        stepper, fallback = self._stepper, self._fallback
        is_due = chunk % (1 + stepper.params_bytes // _COPIED_BYTES) == 0
        if is_due and not (stepper.replays or fallback.is_judging):
            fallback.propose(stepper.point() if chunk else fallback.point())

    def _save(self) -> None:
        if self._saver and not self._measure_rise().blown_up:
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
            idle_steps = safeguard.steps_since_update(self._stepper.carry.rule_state)
            self._progress.validation.add(self._progress.step, value, kept, idle_steps)

    def _verdict(self, cause: Cause) -> Cause:
        """Look again at a run that seems to have ended well."""
        records = self._progress.records
        if cause in (Cause.NOT_FINITE, Cause.CTRL_C) or not records.pieces:
            return cause
        rise = self._measure_rise()
        if cause in (Cause.PATIENCE, Cause.CALLBACK):
            return cause
        if rise.blown_up:
            return Cause.BLOW_UP
        params = jax.tree.leaves(self._stepper.carry.params)
        if records.columns()["grad_norm"][-1] > 0 and safeguard.is_frozen(self._start[0], params):
            return Cause.NO_PROGRESS
        return cause

    def _measure_rise(self) -> safeguard.Rise:
        progress = self._progress
        if progress.step > self._measured_at:
            self._rise, self._measured_at = self._compare_with_start(), progress.step
            progress.worsened = bool(self._rise.worsened)
        return self._rise

    def _compare_with_start(self) -> safeguard.Rise:
        """Single batches differ widely, so a rise in the history is checked on the same rows."""
        stepper, block, records = self._stepper, self._feed.largest_block, self._progress.records
        assert block is not None
        columns = records.columns()
        first_loss, gradients = columns["sums"][0, 1], (columns["step"], columns["grad_norm"])
        with np.errstate(over="ignore", invalid="ignore"):
            losses = first_loss, records.recent_loss, records.last_batches[-1, 1]
            if not safeguard.may_have_risen(*losses, *gradients):
                return safeguard.Rise(False, False)
            end = stepper.point()
            travel = safeguard.relative_travel(*jax.device_get((self._start[0], end[0])))
            scorer = Scorer(stepper, stepper.batch_structure, stepper.problem.value)
            before, after = (
                scorer.losses(point, block, 0, min(block.count, _COMPARED_BATCHES)).mean()
                for point in (self._start, end)
            )
            return safeguard.Rise.of(np.fmax(before, first_loss), after, *gradients, travel)

    def _result(self, cause: Cause, driver: Driver) -> Result:
        log, step = self._progress.validation, self._progress.step
        if cause in safeguard.DIVERGED:
            if log.best_point is not None:
                return self._report(cause, log.best_point, log.values[log.best_index])
            point = self._fallback.point()
            value = self._validator(point, lambda: driver.interrupted) if self._validator else None
            return self._report(cause, point, value)
        # This comes after the last save: a longer run would not have validated at this step.
        if self._validator and log.value_at(step) is None and cause != Cause.CTRL_C:
            self._validate(driver)
        if log.best_point is not None:
            return self._report(cause, log.best_point, log.values[log.best_index])
        return self._report(cause)

    def _report(self, cause: Cause, point: Point | None = None, value: Any = None) -> Result:
        stepper, progress = self._stepper, self._progress
        if point is None:
            value = progress.validation.value_at(progress.step)
            return report(stepper, progress, cause, stepper.point(), value, None)
        last = None if cause == Cause.NOT_FINITE else stepper.point()
        return report(stepper, progress, cause, point, value, last)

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
