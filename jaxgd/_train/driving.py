"""Drive an eager run: a chunk of steps, then each observer, until something ends it."""

import contextlib
import time
import weakref
from collections.abc import Iterator

import jax

from jaxgd._core.driver import Driver
from jaxgd._core.result import Result
from jaxgd._core.shards import Shards
from jaxgd._core.status import Cause
from jaxgd._train import safeguard
from jaxgd._train.batch_watch import warning_of_many_shapes
from jaxgd._train.checkpoint.saving import Saver
from jaxgd._train.data.arrays import ArraySource
from jaxgd._train.data.block import Block
from jaxgd._train.data.prefetch import prefetch
from jaxgd._train.data.source import Source
from jaxgd._train.devices.consensus import agreed
from jaxgd._train.logging import Logger
from jaxgd._train.observers import (
    Callback,
    MicrobatchCheck,
    Observer,
    Snapshots,
    Validation,
)
from jaxgd._train.run import EarlierPoint, Run
from jaxgd._train.validation import Validator
from jaxgd._train.validation_function import FunctionValidator

# Of several at once, the first counts.
_ENDS = (Cause.CTRL_C, Cause.PATIENCE, Cause.BUDGET_USED, Cause.DATA_ENDED, Cause.CALLBACK, None)
_FALLS_SHORT = (*safeguard.DIVERGED, Cause.DATA_ENDED, Cause.NO_PROGRESS)


class TrainDriver(Driver):
    """Takes an eager run from its first chunk of steps to its result.

    Args:
        began: When the call began, by `time.perf_counter`.
    """

    def __init__(
        self,
        run: Run,
        source: Source,
        validator: Validator | FunctionValidator | None,
        saver: Saver | None,
        began: float,
    ) -> None:
        settings, self._lockstep = run.settings, run.stepper.placement.lockstep
        shown = settings.progress if self._lockstep.rank == 0 else False
        total = None if settings.epochs else settings.steps
        super().__init__(total, shown, run.progress.step, saves=saver is not None)
        self._run, self._source, self._saver = run, source, saver
        self._function = validator if isinstance(validator, FunctionValidator) else None
        self._time_zero = began - run.progress.records.elapsed
        if isinstance(source, ArraySource):
            run.reread = source.blocks
        me = weakref.proxy(self)  # a cycle would hold the run's device memory after it has returned
        self._in_a_hurry = lambda: me.interrupted
        keeps_best = bool(settings.patience or saver)
        self._validation = validator and Validation(run, validator, keeps_best, self._in_a_hurry)
        self._logger = Logger(run, settings.log) if settings.log else None
        callback = Callback(run, settings.callback) if settings.callback else None
        microbatches = MicrobatchCheck(run) if run.stepper.step.microbatch else None
        every = microbatches, self._validation, Snapshots(), self._logger, callback, saver
        self._observers: list[Observer] = [x for x in every if isinstance(x, Observer)]

    def execute(self) -> Result:
        """Run to the end. An error carries the work done so far, which is also saved."""
        with self:
            try:
                with self._lockstep.failing_together("the end of the run"):
                    with self._blocks() as blocks:
                        cause = self._take_chunks(self._watched(blocks))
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
            return [*found, where] if run.state_failed else found
        if warning := run.progress.validations.warning():
            found.append(warning)
        averaging = run.stepper.step.averaging
        if (
            averaging
            and result.steps <= averaging.skipped_steps
            and result.cause == Cause.BUDGET_USED
        ):
            found.append(
                f"The data ended after {result.steps:,} steps, before the average was to begin, so "
                "the last parameters are returned. Lower average."
            )
        is_early = result.cause == Cause.PATIENCE or run.idle_steps >= result.steps > 0
        if is_early and run.records.used and safeguard.has_not_moved(run.records, *run.ends):
            found.append(
                f"The run ended after {result.steps:,} steps, before any update had changed the "
                "parameters. Allow more steps or more patience, or check the rate."
            )
        return found

    def _blocks(self) -> contextlib.AbstractContextManager[Iterator[Block | None]]:
        """The blocks of the steps that remain, read ahead by a thread if that pays."""
        progress, steps = self._run.progress, self._run.settings.steps
        blocks = self._source.blocks(progress.step, steps, progress.epoch, progress.epoch_start)
        if self._source.in_background(steps - progress.step):
            return prefetch(blocks, self._in_a_hurry)
        return contextlib.nullcontext(blocks)

    def _watched(self, blocks: Iterator[Block | None]) -> Iterator[Block | None]:
        """The blocks on which all processes agree, with their shapes and rows noted."""
        blocks = warning_of_many_shapes(agreed(self._lockstep, blocks))
        return self._logger.row_counter.counting(blocks) if self._logger else blocks

    def _take_chunks(self, blocks: Iterator[Block | None]) -> Cause:
        """Alternate between the observers and a chunk of steps, and return what ended that."""
        run, progress = self._run, self._run.progress
        while not run.failed:
            end = self._reason_to_end([observer.observe(run) for observer in self._observers])
            pauses = filter(None, (x.next_pause(progress.step) for x in self._observers))
            pause = min(progress.step + self.start_chunk(), run.settings.steps, *pauses)
            # All processes take the first of their reasons, and the shortest of their chunks.
            ballot = _ENDS.index(end), pause, not self.terminated
            reason, pause, lives_on = self._lockstep.vote(*ballot, tag="the next chunk").min(axis=0)
            if not lives_on:
                self.terminate()
            if (cause := _ENDS[reason]) is not None:
                return cause
            self._advance(int(pause), blocks)
            self.end_chunk(progress.step, loss=progress.records.recent_loss())
        return Cause.NOT_FINITE

    def _advance(self, target: int, blocks: Iterator[Block | None]) -> None:
        """Take a chunk of steps, and time its records even if an error cuts it short."""
        progress = self._run.progress
        first, began = progress.step, time.perf_counter() - self._time_zero
        try:
            self._run.advance(target, blocks, self._in_a_hurry)
        finally:
            now = time.perf_counter() - self._time_zero
            progress.records.set_seconds((first, progress.step), (began, now))

    def _reason_to_end(self, of_observers: list[Cause | None]) -> Cause | None:
        reasons = [*of_observers]
        if self.interrupted:
            reasons.append(Cause.CTRL_C)
        if self._run.data_ended:
            reasons.append(Cause.DATA_ENDED)
        if self._run.is_at_budget:
            reasons.append(Cause.BUDGET_USED)
        return min(reasons, key=_ENDS.index)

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
        """Validate, save and log for the last time, and make the result."""
        run, progress, validations = self._run, self._run.progress, self._run.progress.validations
        diverged = cause in safeguard.DIVERGED
        if self._validation and not (diverged or cause == Cause.CTRL_C):
            self._validation.close(run)
        if self._saver and diverged:
            self._saver.wait()
        elif self._saver:
            self._saver.save(run)
        self._saver = None  # the closing validation must not reach the checkpoint's own list
        if progress.closing:
            validations.add(progress.step, progress.closing)
        if self._logger:
            self._logger.observe(run, is_over=True)
        return run.result(cause, self._point_to_return(diverged))

    def _point_to_return(self, diverged: bool) -> EarlierPoint | None:
        """The best validated point, or one from before a divergence, or `None` for the last."""
        run, stepper, validations = self._run, self._run.stepper, self._run.progress.validations
        best = validations.best_point if run.settings.patience else None
        if best and (diverged or validations.steps[validations.best_index] < run.progress.step):
            rule_state = None
            if validations.best_rule_state is not None and not diverged:
                like = stepper.shapes.flat().rule_state, stepper.shardings.rule_state
                rule_state = list(map(Shards.to_device, validations.best_rule_state, *like))
            value = validations.scores[validations.best_index].value
            return EarlierPoint(stepper.on_device(best), value, rule_state)
        if not diverged:
            return None
        self._lockstep.vote(tag="a point to fall back on")
        point = run.fallback_point()
        score = self._validation.score(point) if self._validation else None
        return EarlierPoint(point, score.value if score else None)

    def _rescue(self, error: Exception) -> None:
        """Keep the work of a run whose source, validation, logger, callback or disk failed."""
        run = self._run
        is_callers = self._function is not None and self._function.has_raised
        is_lost = run.failed or (isinstance(error, jax.errors.JaxRuntimeError) and not is_callers)
        if (
            is_lost
            or any(x.is_deleted() for x in jax.tree.leaves(run.state))
            or not run.records.used
        ):
            return
        if self._saver:
            # The disk may be the very cause.
            with (
                contextlib.suppress(OSError, RuntimeError),
                self._lockstep.failing_together("a save after an error"),
            ):
                self._saver.save(run)
        error.result = run.result(Cause.ERROR)  # type: ignore[attr-defined]
        error.add_note(
            f"This exception's .result holds the run's first {run.progress.step:,} steps."
        )
