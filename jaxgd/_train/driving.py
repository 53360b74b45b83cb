"""Drive an eager run: a chunk of steps, then each observer, until something ends it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from jaxgd._core.driver import Driver
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._train import safeguard
from jaxgd._train.checkpoint.saving import Saver
from jaxgd._train.data.prefetch import prefetch
from jaxgd._train.devices.consensus import agreed
from jaxgd._train.observers import Callback, Logger, Observer, Snapshots, Validation
from jaxgd._train.run import Run
from jaxgd._train.validation import Validator

# Of several at once, the first counts.
_ENDS = (Cause.CTRL_C, Cause.PATIENCE, Cause.BUDGET_USED, Cause.DATA_ENDED, Cause.CALLBACK, None)
_FALLS_SHORT = (*safeguard.DIVERGED, Cause.DATA_ENDED, Cause.NO_PROGRESS)


class TrainDriver(Driver):
    def __init__(
        self, run: Run, source: Any, validator: Validator | None, saver: Saver | None
    ) -> None:
        settings, self._lockstep = run.settings, run.stepper.placement.lockstep
        shown = settings.progress if self._lockstep.rank == 0 else False
        total = None if settings.epochs else settings.steps
        super().__init__(total, shown, run.progress.step, saves=saver is not None)
        self._run, self._source, self._saver = run, source, saver
        me = weakref.proxy(self)  # a cycle would hold the run's device memory after it has returned
        self._in_a_hurry = lambda: me.interrupted
        keeps_best = bool(settings.patience or saver)
        self._validation = validator and Validation(run, validator, keeps_best, self._in_a_hurry)
        self._logger = Logger(run, settings.log) if settings.log else None
        callback = Callback(run, settings.callback) if settings.callback else None
        every = self._validation, Snapshots(), self._logger, callback, saver
        self._observers: list[Observer] = [x for x in every if isinstance(x, Observer)]

    def execute(self) -> Result:
        with self:
            try:
                with self._lockstep.failing_together():
                    with self._blocks() as blocks:
                        cause = self._take_chunks(agreed(self._lockstep, blocks))
                    result = self._conclude(self._verdict(cause))
                self.finish(result.cause not in (*_FALLS_SHORT, Cause.CTRL_C))
                return result
            except Exception as error:
                self._rescue(error)
                raise

    def warnings(self, result: Result) -> list[str]:
        """What the caller must hear about the run that gave `result`."""
        run = self._run
        worsened = result.worsened and result.cause != Cause.CALLBACK  # which has seen the loss
        found = [result.message] if result.cause in _FALLS_SHORT or worsened else []
        if result.cause == Cause.BLOW_UP:
            found.append("The last point is in last_params.")
        if result.cause in safeguard.DIVERGED:
            where = "It first appeared in the model state, while the loss was finite."
            return [*found, where] if run.spoilt_state else found
        if warning := run.progress.validations.warning():
            found.append(warning)
        is_early = result.cause == Cause.PATIENCE or run.idle_steps >= result.steps > 0
        if is_early and run.records.used and safeguard.has_not_moved(run.records, *run.ends):
            found.append(
                f"The run ended after {result.steps:,} steps, before any update had changed the "
                "parameters. Allow more steps or more patience, or check the rate."
            )
        return found

    def _blocks(self) -> contextlib.AbstractContextManager[Iterator[Any]]:
        progress, steps = self._run.progress, self._run.settings.steps
        blocks = self._source.blocks(progress.step, steps, progress.epoch, progress.epoch_start)
        if self._source.in_background(steps - progress.step):
            return prefetch(blocks, self._in_a_hurry)
        return contextlib.nullcontext(blocks)

    def _take_chunks(self, blocks: Iterator[Any]) -> Cause:
        run, progress = self._run, self._run.progress
        while not run.failed:
            ends = [observer.observe(run) for observer in self._observers]
            ends += [Cause.CTRL_C] * self.interrupted + [Cause.DATA_ENDED] * run.data_ended
            ends += [Cause.BUDGET_USED] * run.is_at_budget
            pauses = filter(None, (x.next_pause(progress.step) for x in self._observers))
            pause = min(progress.step + self.start_chunk(), run.settings.steps, *pauses)
            votes = self._lockstep.vote(min(map(_ENDS.index, ends)), pause, not self.terminated)
            end, pause, goes_on = votes.min(axis=0)
            if not goes_on:
                self.terminate()
            if (cause := _ENDS[end]) is not None:
                return cause
            run.advance(int(pause), blocks, self._in_a_hurry)
            self.end_chunk(progress.step, loss=progress.records.recent_loss())
        return Cause.NOT_FINITE

    def _verdict(self, cause: Cause) -> Cause:
        """Look again at a run that seems to have ended well."""
        run = self._run
        if cause in (Cause.NOT_FINITE, Cause.CTRL_C) or not run.records.used:
            return cause
        rise = run.rise()
        if cause in (Cause.PATIENCE, Cause.CALLBACK):
            return cause
        return Cause(int(safeguard.verdict(run.records, *run.ends, rise, cause)))

    def _conclude(self, cause: Cause) -> Result:
        run, progress, validations = self._run, self._run.progress, self._run.progress.validations
        diverged = cause in safeguard.DIVERGED
        if self._validation and not (diverged or cause == Cause.CTRL_C):
            self._validation.close(run)
        if self._saver and not diverged:
            self._saver.save(run)
        self._saver = None  # the closing validation must not reach the checkpoint's own list
        if progress.closing:
            validations.add(progress.step, progress.closing)
        if self._logger:
            self._logger.observe(run, is_over=True)
        best = validations.best_point if run.settings.patience else None
        if best and (diverged or validations.steps[validations.best_index] < progress.step):
            value = validations.scores[validations.best_index].value
            return run.result(cause, run.stepper.on_device(best), value)
        if not diverged:
            return run.result(cause)
        self._lockstep.vote()
        point = run.fallback.point()
        score = self._validation and self._validation.score(point)
        return run.result(cause, point, score.value if score else None)

    def _rescue(self, error: Exception) -> None:
        """Keep the work of a run whose source, logger, callback or disk failed."""
        run = self._run
        is_lost = isinstance(error, jax.errors.JaxRuntimeError) or run.failed
        if is_lost or any(x.is_deleted() for x in run.leaves) or not run.records.used:
            return
        if self._saver:
            # The disk may be the very cause.
            with contextlib.suppress(OSError, RuntimeError), self._lockstep.failing_together():
                self._saver.save(run)
        error.result = run.result(Cause.ERROR)  # type: ignore[attr-defined]
        error.add_note(
            f"This exception's .result holds the run's first {run.progress.step:,} steps."
        )
