"""An eager run: its state on the devices and its progress on the host. Only it takes steps."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.recording import default_stride
from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import is_key
from jaxgd._train import safeguard
from jaxgd._train.data.block import Block, batch_sizes
from jaxgd._train.devices.shards import Shards
from jaxgd._train.history import Records
from jaxgd._train.loop import BlockReport
from jaxgd._train.progress import Progress
from jaxgd._train.report import result_of
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Leaves, Stepper
from jaxgd._train.validation import Scorer

_LAUNCHES_AHEAD = 2  # the device always has work, and few blocks are alive at once
_COMPARED_BATCHES = 1024
_END: Any = object()


class Run:
    def __init__(
        self, stepper: Stepper, settings: Settings, leaves: Leaves, progress: Progress
    ) -> None:
        self.stepper, self.settings = stepper, settings
        self.leaves, self.progress = leaves, progress
        self.fallback = safeguard.Fallback(stepper.origin)
        self.data_ended = self.failed = self.spoilt_state = False
        self._pending: collections.deque[tuple[Any, ...]] = collections.deque()
        self._block: Block | None = None
        self._sample: Block | None = None  # the largest block so far
        self._rise, self._measured_at = safeguard.Rise(progress.worsened, False), progress.step

    @property
    def point(self) -> Leaves:
        """The next steps may reuse its buffers."""
        return self.stepper.point(self.leaves)

    def snapshot(self) -> list[Shards]:
        """The point, in a form that lasts and takes no memory of the devices."""
        if self.progress.step == 0:
            return list(map(Shards.of, self.stepper.origin()))
        return [Shards.of(x).on_host() for x in self.point]

    @property
    def idle_steps(self) -> int:
        return safeguard.steps_since_update(
            self.stepper.structure.unflatten(self.leaves).rule_state
        )

    @property
    def is_at_budget(self) -> bool:
        progress, settings = self.progress, self.settings
        return progress.step == settings.steps or progress.epoch == settings.epochs

    def advance(self, target: int, blocks: Iterator[Any], interrupted: Callable[[], bool]) -> None:
        """Take steps up to `target`, or fewer on Ctrl-C or if the source pauses, ends or fails."""
        try:
            self._queue(target, blocks, interrupted)
        finally:
            self._drain()

    def _queue(self, target: int, blocks: Iterator[Any], interrupted: Callable[[], bool]) -> None:
        stepper, progress = self.stepper, self.progress
        queued = progress.step
        while queued < target and not self.failed:
            block = self._block if self._block and self._block.end > queued else next(blocks, _END)
            self.data_ended = block is _END
            if block is None and queued == progress.step and not interrupted():
                continue
            if block is None or self.data_ended:
                return
            if block.count == 0:
                self._drain()
                progress.epoch, progress.epoch_start = progress.epoch + 1, queued
                progress.position = block.positions[0]
                return
            self._block, sample = block, self._sample or block
            if block.count * block.size >= sample.count * sample.size:
                self._sample = block
            stop = min(target, block.end)
            stride = self.settings.record_every or max(progress.stride, default_stride(stop))
            stop = stepper.reach(block, queued, self._room_for_params(queued, stop, stride))
            before = self.leaves
            self.leaves, report = stepper.advance(before, block, queued, stop, stride)
            self._pending.append((before, block, queued, stop, stride, report))
            queued = stop
            if len(self._pending) > _LAUNCHES_AHEAD:
                self._absorb(*self._pending.popleft())
            # A stream's batches may have grown since the chunk's length was chosen.
            if interrupted() and not stepper.placement.spans_processes:
                return

    def _drain(self) -> None:
        while self._pending:
            self._absorb(*self._pending.popleft())

    def _room_for_params(self, step: int, stop: int, stride: int) -> int:
        """How far toward `stop` the next launch may go."""
        if not self.settings.record_params:
            return stop
        size = (step // stride + 2) * self.stepper.params_bytes
        checks.fits_in_memory("record_params", size, "raise record_every")
        return min(stop, step + self.stepper.plan.kept * stride)

    def _absorb(
        self, before: Leaves, block: Block, start: int, stop: int, stride: int, report: BlockReport
    ) -> None:
        """Take a launch's report into the progress, up to the step that failed if any did."""
        if self.failed:
            return
        stepper, progress = self.stepper, self.progress
        if stride > progress.stride:
            progress.stride, progress.records = stride, progress.records.coarsened(stride)
        aux, report = report.aux, jax.tree.map(np.asarray, report._replace(aux=[]))
        lo, hi = start - block.first, min(stop - block.first, int(report.failed) + 1)
        report = report._replace(rows=report.rows[lo:hi])
        if start == 0:
            self._check_start(report)
        self.failed = bool(report.failed < hi)
        self.spoilt_state = (
            self.failed and report.spoilt == hi - 1 and np.isfinite(report.rows[-1, 0])
        )
        if self.failed and block.first + hi < stop:  # these are of a later step
            report = jax.tree.map(np.array, report)
            report.rows[-1, stepper.outcome.figures.size :] = np.nan
            for x in report.kept:
                x[(block.first + hi - 1) // stride - start // stride + 1] = np.nan

        def point_after(steps: int) -> Leaves:
            return stepper.point(
                stepper.advance(before, block, start, start + steps, stride)[0] if steps else before
            )

        sound = report.rows[: hi - lo - self.failed, 0]
        self.fallback.judge(start, sound, point_after if stepper.replays else None)
        progress.step, progress.closing = block.first + hi, None
        sizes = batch_sizes(block, start, hi - lo)
        if block.epoch_steps:
            epoch_start = (progress.step - 1) // block.epoch_steps * block.epoch_steps
        else:
            epoch_start, progress.position = progress.epoch_start, block.positions[hi - 1]
        progress.records = progress.records.add(start, hi - lo, sizes, report, stride, epoch_start)
        if aux:
            local = [x.addressable_data(0) for x in aux]
            progress.aux = stepper.unpadded(local, block.batches.shapes(int(sizes[-1])))

    def _check_start(self, report: BlockReport) -> None:
        """A run's first launch is one step, so its gauges are there."""
        width = self.stepper.outcome.figures.size
        seen: Any = {"loss": report.rows[0, 0], "gradient of the loss": report.rows[0, width]}
        if report.failed > 0 and np.isfinite(list(seen.values())).all():
            return
        checks.finite("x0", self.stepper.unflatten_point(self.stepper.origin())[0])
        for name, number in seen.items():
            if not (self.stepper.plan.tolerant or np.isfinite(number)):
                raise ValueError(f"the {name} at x0 is not finite on the first batch: got {number}")

    @property
    def records(self) -> Records:
        return self.progress.records.trimmed(self.progress.records.used)

    @property
    def ends(self) -> tuple[Leaves, Leaves]:
        """The parameters at the start and now."""
        count = self.stepper.params_count
        return self.stepper.origin()[:count], self.point[:count]

    def rise(self) -> safeguard.Rise:
        def mean_losses() -> list[float]:
            block, scorer = self._sample, Scorer(self.stepper, self.stepper.schema, None)
            assert block is not None
            span = np.int32([0, count := min(block.count, _COMPARED_BATCHES)])
            points = self.stepper.origin(), self.point
            scores = (scorer.on_slots(x, block.batches, block.size, span) for x in points)
            return [np.asarray(x)[:count, 0].mean(dtype=float) for x in scores]

        if self.progress.step > self._measured_at:
            self._rise = safeguard.rise_of(self.records, *self.ends, mean_losses)
            self._measured_at = self.progress.step
            self.progress.worsened = bool(self._rise.worsened)
        return self._rise

    def result(self, cause: Cause, earlier: Leaves | None = None, value: Any = None) -> Result:
        """At the run's point, or at an `earlier` one whose validation loss is `value`."""
        stepper, progress, records = self.stepper, self.progress, self.records
        layout, is_running = stepper.step.layout, cause == Cause.RUNNING

        def exported(leaves: Leaves, shardings: list[Any]) -> Any:
            if is_running and not stepper.replays:  # the next steps reuse these buffers
                to_numpy = layout.returns_numpy  # which copies all but keys
                leaves = [x if to_numpy and not is_key(x) else jnp.copy(x) for x in leaves]
            return layout.export(list(map(stepper.placement.export, leaves, shardings)))

        if is_running:
            records = jax.tree.map(np.array, records)
        point = last = exported(earlier or self.point, stepper.point_shardings)
        if earlier and cause != Cause.NOT_FINITE:
            last = exported(self.point, stepper.point_shardings)
        rule_state = None
        # What a rule has learnt from a divergence is of no use at the point that is returned.
        if cause not in safeguard.DIVERGED:
            leaves, structure = jax.tree.flatten(stepper.shapes.rule_state)
            own = slice(stepper.params_count, stepper.params_count + len(leaves))
            rule_state = jax.tree.unflatten(
                structure, exported(self.leaves[own], stepper.shardings[own])
            )
        history = records.history(stepper.outcome.aux, stepper.shapes.params)
        result = result_of(
            stepper,
            records,
            progress.validations.joined_to(history),
            point,
            last,
            value=value if earlier else progress.validations.value_at(progress.step),
            steps=progress.step,
            cause=int(cause),
            rule_state=rule_state,
            aux=layout.export(progress.aux),
            worsened=progress.worsened and not earlier,
        )
        return dataclasses.replace(result, evaluations=int(result.evaluations))
