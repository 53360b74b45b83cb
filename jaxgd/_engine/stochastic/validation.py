"""The validation loss, its record over a run, and the best point so far."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.launch import launch
from jaxgd._core.staging import Staged, stage
from jaxgd._core.trees import PyTree, shapes_of
from jaxgd._data.block import Batches, Block
from jaxgd._data.lockstep import agreed
from jaxgd._data.placement import keep_replicated
from jaxgd._engine.driver import Pacer
from jaxgd._engine.stochastic.block_loop import repeat, write_slot
from jaxgd._engine.stochastic.step import at_least_float32
from jaxgd._engine.stochastic.stepper import Point, Stepper

_KEPT_BLOCKS_BYTES = 2**27


class Scorer:
    """Evaluates `loss(params, state, batch)` at a point, on blocks of batches."""

    def __init__(self, stepper: Stepper, structure: Any, loss: Callable[..., Any]) -> None:
        self._stepper, self._structure, self._loss = stepper, structure, loss
        self._staged: dict[Any, Staged] = {}

    def losses(self, point: Point, block: Block, lo: int, hi: int) -> np.ndarray:
        """The loss of each batch in the block's slots from `lo` up to `hi`."""
        placement = self._stepper.placement
        batch = block.batches.shapes(block.size)
        if batch not in self._staged:
            staged = stage(self._flat_loss, shapes_of(point), list(batch))
            self._staged[batch] = placement.replicate(staged)
        losses = launch(
            _block_losses,
            self._staged[batch],
            point,
            block.batches,
            np.array([lo, hi], np.int32),
            size=block.size,
            mesh=placement.mesh,
            on_cpu=placement.on_cpu,
        )
        return np.asarray(losses)[lo:hi].astype(np.float64)

    def _flat_loss(self, point: Point, rows: list[jax.Array]) -> jax.Array:
        params, state = self._stepper.unflatten_point(*point)
        return at_least_float32(self._loss(params, state, self._structure.unflatten(rows)))


def _block_losses(
    loss: Staged, point: Point, batches: Batches, span: Any, *, size: int, mesh: Any, on_cpu: bool
) -> jax.Array:
    def score(slot: jax.Array, losses: jax.Array) -> jax.Array:
        return write_slot(losses, loss(point, batches.read(slot, size, mesh)), slot)

    blank = jnp.zeros(batches.slots, loss.out_shape.dtype)
    return keep_replicated(mesh, repeat(span[0], span[1], score, blank, on_cpu))


class Validator:
    """The row-weighted mean of the validation loss over a source."""

    def __init__(self, stepper: Stepper, source: Any, loss: Callable[..., Any] | None) -> None:
        problem = stepper.problem

        def validation_loss(params: PyTree, state: PyTree, batch: PyTree) -> jax.Array:
            if loss is None:
                return problem.value(params, state, batch)
            options = {"state": state} if problem.stateful else {}
            value = loss(problem.model(params), batch, *problem.args, **options)
            return checks.validation_value(value)

        self._scorer = Scorer(stepper, source.structure, validation_loss)
        self.source, self.loss = source, validation_loss
        self._blocks: list[Block] | None = None
        self._pacer = Pacer()  # counts rows, as a short batch says little of a full one's time
        self._placement = stepper.placement

    def __call__(self, point: Point, interrupted: Callable[[], bool]) -> float | None:
        """`None` if the run is interrupted first."""
        losses, sizes, seen, seen_bytes = [], [], [], 0
        in_lockstep = self._placement.spans_processes
        for block in self._blocks or agreed(self._placement, self.source.one_pass()):
            seen_bytes += block.batches.own_bytes
            if seen_bytes <= _KEPT_BLOCKS_BYTES:
                seen.append(block)
            lo = 0
            while lo < block.count:
                if interrupted() and not in_lockstep:
                    return None
                hi = min(block.count, lo + max(1, self._pacer.start_chunk() // block.size))
                hi = block.count if in_lockstep else hi
                losses.append(self._scorer.losses(point, block, lo, hi))
                sizes.append(np.full(hi - lo, block.size))
                self._pacer.end_chunk((hi - lo) * block.size)
                lo = hi
        if not losses:
            raise ValueError("validation gave no batch this time; it must be able to start again")
        if seen_bytes <= _KEPT_BLOCKS_BYTES:
            self._blocks = seen
        with np.errstate(over="ignore", invalid="ignore"):
            return float(np.average(np.concatenate(losses), weights=np.concatenate(sizes)))


@dataclasses.dataclass
class ValidationLog:
    """A validation is `counted` against patience if the rule has made an update since the last."""

    steps: list[int] = dataclasses.field(default_factory=list)
    values: list[float] = dataclasses.field(default_factory=list)
    counted: list[bool] = dataclasses.field(default_factory=list)
    best_index: int = 0
    best_point: Point | None = None

    def add(self, step: int, value: float, point: Point | None, idle_steps: int = 0) -> None:
        """`point` is kept if it is the best; pass `None` when no best point is wanted."""
        best = self.values[self.best_index] if self.values else np.nan
        if value < (np.inf if np.isnan(best) else best):
            self.best_index, self.best_point = len(self.values), point
        self.counted.append(not self.steps or idle_steps < step - self.steps[-1])
        self.steps.append(step)
        self.values.append(value)

    def value_at(self, step: int) -> float | None:
        return self.values[-1] if self.steps and self.steps[-1] == step else None

    @property
    def checks_since_best(self) -> int:
        return sum(self.counted[self.best_index + 1 :])

    @property
    def longest_wait(self) -> int:
        """The most checks without improvement that the run has gone on after."""
        best, wait, longest = np.inf, -1, 0
        for value, counted in zip(self.values[:-1], self.counted, strict=False):
            best, wait = (value, 0) if value < best else (best, wait + counted)
            longest = max(longest, wait)
        return longest

    def warning(self) -> str | None:
        """An untrained model may well have no finite loss, so step 0 is let off."""
        pairs = zip(self.steps, self.values, strict=True)
        bad = [(step, value) for step, value in pairs if step and not np.isfinite(value)]
        if not bad:
            return None
        return (
            f"The validation loss was NaN or infinite at {len(bad):,} of {len(self.steps):,} "
            f"validations, first at step {bad[0][0]:,} ({bad[0][1]}). Such a point is never taken "
            "as the best. Check the validation data and validation_loss."
        )
