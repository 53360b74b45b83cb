"""Queue blocks on the device a few ahead, and take their reports into the run's progress."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxgd._core.checks import fits_in_memory
from jaxgd._core.recording import default_stride
from jaxgd._data.block import Block
from jaxgd._engine.stochastic import safeguard
from jaxgd._engine.stochastic.block_loop import Report
from jaxgd._engine.stochastic.progress import Progress
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.stepper import Stepper

_LAUNCHES_AHEAD = 2  # the device always has work, and few blocks are alive at once
_END = object()


class Feed:
    def __init__(
        self, stepper: Stepper, progress: Progress, settings: Settings, fallback: safeguard.Fallback
    ) -> None:
        self._stepper, self._progress, self._settings = stepper, progress, settings
        self._fallback = fallback
        self._tolerant = safeguard.skips_bad_steps(stepper.carry.rule_state)
        self._pending: collections.deque[tuple[Block, int, int, Report, Any]] = collections.deque()
        self.block: Block | None = None
        self.largest_block: Block | None = None  # a fair sample of the data
        self.exhausted = False
        self.met_non_finite = False
        self.spoilt_state = False

    def run_until(
        self, target: int, blocks: Iterator[Block | None], interrupted: Callable[[], bool]
    ) -> None:
        """Take steps up to `target`, or fewer on Ctrl-C or if the source pauses, ends or fails."""
        try:
            self._queue(target, blocks, interrupted)
        finally:
            self._drain()

    def _queue(
        self, target: int, blocks: Iterator[Block | None], interrupted: Callable[[], bool]
    ) -> None:
        progress, records = self._progress, self._progress.records
        queued = progress.step
        while queued < target and not self.met_non_finite:
            block: Any = self.block
            if block is None or block.end == queued:
                block = next(blocks, _END)
            if block is _END:
                self.exhausted = True
                return
            if block is None:
                if queued > progress.step or interrupted():
                    return
                continue
            if block.count == 0:
                self._drain()
                progress.epoch, progress.epoch_start = progress.epoch + 1, queued
                records.epoch_is_over = True
                return
            self.block, largest = block, self.largest_block or block
            if block.count * block.size >= largest.count * largest.size:
                self.largest_block = block
            stop = self._room_in_history(queued, min(target, block.end))
            launched = self._stepper.advance(block, queued, stop, records.stride)
            self._pending.append((block, queued, stop, *launched))
            queued = stop
            if len(self._pending) > _LAUNCHES_AHEAD:
                self._absorb(*self._pending.popleft())
            # A stream's batches may have grown since the chunk's length was chosen.
            if interrupted() and not self._stepper.placement.spans_processes:
                return

    def _drain(self) -> None:
        while self._pending:
            self._absorb(*self._pending.popleft())

    def _room_in_history(self, step: int, stop: int) -> int:
        """How far toward `stop` the next launch may go. A default history is thinned first."""
        records, settings = self._progress.records, self._settings
        if settings.record_every is None and default_stride(stop) > records.stride:
            self._drain()
            records.coarsen(default_stride(stop))
        if not settings.record_params:
            return stop
        size = (step // records.stride + 2) * self._stepper.params_bytes
        fits_in_memory("record_params", size, "raise record_every")
        return min(stop, step + self._stepper.kept_capacity * records.stride)

    def _absorb(
        self, block: Block, start: int, stop: int, report: Report, point_after: Any
    ) -> None:
        if self.met_non_finite:
            return
        progress, records = self._progress, self._progress.records
        slots = slice(start - block.first, stop - block.first)
        figures = [np.asarray(x)[slots] for x in report.figures]
        norms = np.asarray(report.grad_norms)[slots]
        kept = [np.asarray(x) for x in report.kept]
        if not records.pieces:
            self._record_start(start, figures, norms)

        finite = np.isfinite(figures[0])
        sound = len(finite) if self._tolerant or finite.all() else int(finite.argmin())
        if report.spoilt is not None and (spoilt := int(report.spoilt) - slots.start) < sound:
            sound, self.spoilt_state = spoilt, True
        self._fallback.judge(start, figures[0][:sound], point_after)
        if sound < len(finite):
            taken = sound + 1
            stop, figures, norms = start + taken, [x[:taken] for x in figures], norms[:taken].copy()
            norms[-1], kept = np.nan, [x.copy() for x in kept]
            for x in kept:
                x[len(records.ends(start, stop)) - 1] = np.nan
            self.met_non_finite = True
        self.met_non_finite |= not np.asarray(report.finite)

        sizes = block.sizes(start, stop)
        records.add(start, sizes, figures, norms, kept, block.epoch_steps)
        if report.aux:
            shapes = jax.tree.leaves(self._stepper.aux_shapes(block, int(sizes[-1])))
            progress.aux = list(map(_trimmed, self._stepper.placement.local(report.aux), shapes))
        progress.step = stop

    def _record_start(self, step: int, figures: list[np.ndarray], norms: np.ndarray) -> None:
        # A run's first launch is one step, so its norm is there.
        for name, number in (("loss", figures[0][0]), ("gradient of the loss", norms[0])):
            if step == 0 and not (self._tolerant or np.isfinite(number)):
                raise ValueError(f"the {name} at x0 is not finite on the first batch: got {number}")
        params = self._fallback.point()[0] if self._settings.record_params else []
        first = np.array([x[0] for x in figures])
        self._progress.records.add_start(step, first, norms[0], list(map(np.asarray, params)))


def _trimmed(padded: jax.Array, like: Any) -> Any:
    if padded.shape == like.shape:
        return padded
    return np.asarray(padded)[tuple(map(slice, like.shape))]
