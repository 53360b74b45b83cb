"""An eager run: its state on the devices and its progress on the host. Only it takes steps."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxgd._core import checks
from jaxgd._core.recording import default_stride
from jaxgd._core.result import Result
from jaxgd._core.shards import Shards
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, total_bytes
from jaxgd._train import keeping, safeguard
from jaxgd._train.bad_start import check_start
from jaxgd._train.data.block import Block, batch_sizes
from jaxgd._train.exporting import Exporter
from jaxgd._train.history import Records
from jaxgd._train.loop import BlockReport
from jaxgd._train.progress import Progress
from jaxgd._train.report import result_of
from jaxgd._train.scoring import Scorer, means
from jaxgd._train.settings import Settings
from jaxgd._train.state import FlatState, Point
from jaxgd._train.stepper import Stepper
from jaxgd._train.validation import check_weights

_LAUNCHES_AHEAD = 2  # the device always has work, and few blocks are alive at once
_COMPARED_BATCHES = 1024
_SPILLED_BYTES = 2**28
_RETAKEN_SECONDS = 30.0  # the most of a run that is done again to regain a point


class EarlierPoint(NamedTuple):
    """A point to return in place of the last, with its validation loss and rule state if known."""

    point: Point[jax.Array]
    value: float | None
    rule_state: list[jax.Array] | None = None


class _Launch(NamedTuple):
    """Steps from `start` up to `stop` that are queued on the devices."""

    state_before: FlatState[jax.Array]
    block: Block
    start: int
    stop: int
    stride: int
    report: BlockReport


class Run:
    """Queues the steps of an eager run, and takes what they report into its progress.

    Attributes:
        failed: Whether the run cannot go on from its state, which is then not to be saved.
        state_failed: Whether the model state was the first thing not to be finite.
        block: The block from which the last step has read.
        reread: Gives the blocks from one step up to another, if the data can be read again.
    """

    def __init__(
        self, stepper: Stepper, settings: Settings, state: FlatState[jax.Array], progress: Progress
    ) -> None:
        self.stepper, self.settings = stepper, settings
        self.state, self.progress = state, progress
        self.fallback = safeguard.Fallback(stepper.origin)
        self.data_ended = self.failed = self.state_failed = False
        self.block: Block | None = None
        self.reread: Callable[[int, int], Iterator[Block]] | None = None
        self._retakes_until = time.monotonic() + _RETAKEN_SECONDS if progress.step == 0 else -np.inf
        self._exporter = Exporter(stepper)
        self._largest_block: Block | None = None
        self._pending: collections.deque[_Launch] = collections.deque()
        self._rise = safeguard.Rise(worsened=progress.worsened, blown_up=False)
        self._rise_step = progress.step

    @property
    def point(self) -> Point[jax.Array]:
        """The model that the run would return now. The next steps may reuse its buffers."""
        return self.stepper.point(self.state)

    def snapshot(self) -> Point[Shards]:
        """The point, in a form that lasts and takes no memory of the devices."""
        if self.progress.step == 0:
            return jax.tree.map(Shards.of, self.stepper.origin())
        return self.kept(self.point)

    def kept(self, arrays: PyTree) -> PyTree:
        """Copies of this process's shards of each array, which outlive its buffers."""
        keep = keeping.in_a_file if self.keeps_copies_in_files else keeping.in_memory
        return jax.tree.map(keep, arrays)

    @property
    def keeps_copies_in_files(self) -> bool:
        """Whether it has tables or a large state on a CPU, which may fill most of the memory."""
        is_large = bool(self.stepper.tables) or total_bytes(self.state) > _SPILLED_BYTES
        return is_large and self.stepper.placement.hardware.is_host

    @property
    def retakes_steps(self) -> bool:
        """Whether the run regains an earlier point by taking steps again, and so needs no copies.

        A small state is kept from the start of each launch. A run with tables takes many steps in
        the time of one copy, so while it is young it would rather begin anew.
        """
        stepper = self.stepper
        can_begin_anew = self.reread is not None and not stepper.placement.spans_processes
        is_young = time.monotonic() < self._retakes_until
        return stepper.replays or (bool(stepper.tables) and can_begin_anew and is_young)

    @property
    def idle_steps(self) -> int:
        """The steps since the rule last made an update, if it accumulates gradients."""
        return safeguard.steps_since_update(self.stepper.rule_state_of(self.state.rule_state))

    @property
    def is_at_budget(self) -> bool:
        progress, settings = self.progress, self.settings
        return progress.step == settings.steps or progress.epoch == settings.epochs

    def advance(
        self, target: int, blocks: Iterator[Block | None], interrupted: Callable[[], bool]
    ) -> None:
        """Take steps up to `target`, or fewer on Ctrl-C or if the source pauses, ends or fails.

        A `None` among the blocks says that the next is not ready yet.
        """
        try:
            self._queue(target, blocks, interrupted)
        finally:
            self._drain()

    def _queue(
        self, target: int, blocks: Iterator[Block | None], interrupted: Callable[[], bool]
    ) -> None:
        queued = self.progress.step
        while queued < target and not self.failed:
            block = self._block_for(queued, blocks)
            if block is None:
                has_taken_steps = queued > self.progress.step
                if self.data_ended or has_taken_steps or interrupted():
                    return
            elif block.count == 0:
                self._end_epoch(block, queued)
                return
            else:
                queued = self._launch(block, queued, min(target, block.end))
                # A stream's batches may have grown since the chunk's length was chosen.
                if interrupted() and not self.stepper.placement.spans_processes:
                    return

    def _block_for(self, step: int, blocks: Iterator[Block | None]) -> Block | None:
        """The block that holds a step's batch, or `None` if the source has paused or ended."""
        if self.block is not None and step < self.block.end:
            return self.block
        try:
            return next(blocks)
        except StopIteration:
            self.data_ended = True
            return None

    def _end_epoch(self, marker: Block, step: int) -> None:
        self._drain()
        progress = self.progress
        progress.epoch, progress.epoch_start = progress.epoch + 1, step
        progress.position = marker.positions[0]

    def _launch(self, block: Block, start: int, stop: int) -> int:
        """Queue steps from `start` towards `stop`, and return how far they go."""
        self.block, largest = block, self._largest_block or block
        if block.count * block.size >= largest.count * largest.size:
            self._largest_block = block
        stride = self.settings.record_every or max(self.progress.stride, default_stride(stop))
        stop = self.stepper.reach(block, start, self._room_for_params(start, stop, stride))
        before = self.state
        self.state, report = self.stepper.advance(before, block, start, stop, stride)
        self._pending.append(_Launch(before, block, start, stop, stride, report))
        if len(self._pending) > _LAUNCHES_AHEAD:
            self._absorb(self._pending.popleft())
        return stop

    def _drain(self) -> None:
        while self._pending:
            self._absorb(self._pending.popleft())

    def _room_for_params(self, step: int, stop: int, stride: int) -> int:
        """How far toward `stop` a launch may go, for the parameters that it would record."""
        if not self.settings.record_params:
            return stop
        size = (step // stride + 2) * self.stepper.params_bytes
        checks.fits_in_memory("record_params", size, "raise record_every")
        return min(stop, step + self.stepper.plan.max_records * stride)

    def _absorb(self, launch: _Launch) -> None:
        """Wait for a launch, and take its report into the progress, up to any step that failed."""
        if self.failed:
            return
        stepper, progress = self.stepper, self.progress
        before, block, start, _, stride, _ = launch
        if stride > progress.stride:
            progress.stride, progress.records = stride, progress.records.coarsened(stride)
        report = self._checked_report(launch)
        taken = len(report.table)

        def point_after(steps: int) -> Point[jax.Array]:
            if steps == 0:
                return stepper.point(before)
            return stepper.point(stepper.advance(before, block, start, start + steps, stride)[0])

        regain: Callable[[int], Point[jax.Array]] | None = point_after if stepper.replays else None
        if regain is None and self.reread is not None and self.retakes_steps:
            regain = functools.partial(keeping.point_from_scratch, stepper, self.reread, start)
        losses = np.asarray(report.table[:, 0])
        finite_losses = losses[:-1] if self.failed else losses
        self.fallback.judge(start, finite_losses, regain)
        progress.step, progress.closing = start + taken, None
        if block.epoch_steps:
            epoch_start = (progress.step - 1) // block.epoch_steps * block.epoch_steps
        else:
            epoch_start = progress.epoch_start
            progress.position = block.positions[progress.step - block.first - 1]
        sizes = batch_sizes(block, start, taken)
        weights = sizes if report.weights is None else report.weights
        progress.records = progress.records.add(start, taken, weights, report, stride, epoch_start)
        if launch.report.aux:
            local = [x.addressable_data(0) for x in launch.report.aux]
            progress.aux = stepper.unpadded(local, block.batches.shapes(int(sizes[-1])))

    def _checked_report(self, launch: _Launch) -> BlockReport:
        """A launch's report on the host, cut to the steps that count. It sets `failed`."""
        report = jax.device_get(launch.report._replace(aux=[]))
        first, stride = launch.block.first, launch.stride
        stop = min(launch.stop, first + int(report.failed_at) + 1)
        taken = slice(launch.start - first, stop - first)
        weights = None if report.weights is None else report.weights[taken]
        report = report._replace(table=report.table[taken], weights=weights)
        self.failed = bool(first + report.failed_at < stop)
        if weights is not None and np.isnan(weights).any():
            self.failed = True
            check_weights(
                weights, f"the batch of step {launch.start + np.isnan(weights).argmax():,}"
            )
        if launch.start == 0:
            check_start(self.stepper, report, self.state.params)
        if not self.failed:
            return report
        is_loss_finite = np.isfinite(report.table[-1, 0])
        self.state_failed = bool(report.state_failed_at == report.failed_at and is_loss_finite)
        if stop < launch.stop:  # the loop went on, so these are of a later step
            report = jax.tree.map(np.array, report)
            report.table[-1, self.stepper.outcome.scalars.size :] = np.nan
            for x in report.params:
                x[(stop - 1) // stride - launch.start // stride + 1] = np.nan
        return report

    def fallback_point(self) -> Point[jax.Array]:
        """The point to return from a run that has diverged. A failed run's state is given up."""
        if self.failed and not self.stepper.replays:
            for x in jax.tree.leaves(self.state):
                x.delete()
        return self.fallback.point()

    @property
    def records(self) -> Records:
        return self.progress.records.trimmed(self.progress.records.used)

    @property
    def ends(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The parameters at the start and now."""
        return self.stepper.origin().params, self.point.params

    def rise(self) -> safeguard.Rise:
        """How far the run has gone uphill. It is judged once for each step."""

        def mean_losses() -> list[float]:
            block, scorer = self._largest_block, Scorer(self.stepper, self.stepper.schema, None)
            assert block is not None
            span = np.array([0, min(block.count, _COMPARED_BATCHES)], np.int32)
            points = self.stepper.origin(), self.point
            scores = (scorer.on_batches(x, block.batches, block.size, span) for x in points)
            return [means(np.asarray(x, float))[0] for x in scores]

        if self.progress.step > self._rise_step:
            self._rise = safeguard.rise_of(self.records, *self.ends, mean_losses)
            self._rise_step = self.progress.step
            self.progress.worsened = bool(self._rise.worsened)
        return self._rise

    def result(self, cause: Cause, earlier: EarlierPoint | None = None) -> Result:
        """The result at the run's point, or at an `earlier` one."""
        stepper, progress, records = self.stepper, self.progress, self.records
        layout, is_running = stepper.step.loss.layout, cause == Cause.RUNNING

        def exported(arrays: PyTree, shardings: PyTree) -> PyTree:
            return self._exporter.exported(arrays, shardings, is_running, is_own=not earlier)

        if is_running:
            records = jax.tree.map(np.array, records)
        else:
            stepper.free_gradient_buffers()
        value = progress.validations.value_at(progress.step)
        chosen = earlier or EarlierPoint(self.point, value, self.state.rule_state)
        point = last = exported(chosen.point, stepper.shardings.iterate)
        if earlier and cause != Cause.NOT_FINITE:
            last = exported(self.point, stepper.shardings.iterate)
        rule_state = None
        if chosen.rule_state is not None:
            leaves = exported(chosen.rule_state, stepper.shardings.rule_state)
            rule_state = stepper.rule_state_of(leaves)
        history = records.history(stepper.outcome.aux, stepper.shapes.params)
        result = result_of(
            stepper,
            records,
            progress.validations.joined_to(history),
            point,
            last,
            value=chosen.value,
            steps=progress.step,
            cause=int(cause),
            rule_state=rule_state,
            aux=layout.export(progress.aux),
            worsened=progress.worsened and not earlier,
        )
        return dataclasses.replace(result, evaluations=int(result.evaluations))
